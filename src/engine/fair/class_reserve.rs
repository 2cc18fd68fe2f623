//! A visitor's reserve in a token bucket, under `fair: visitor`.
//!
//! The reserve is a part of the bucket. It has two terms:
//!
//! - The *group's* term is zero while the group asks for no more than its share. Beyond that it grows with
//!   the logarithm of what the group has lately had, over its share. In a flood the bucket sinks to the
//!   reserve of the groups that ask for too much, so they end up with equal multiples of their shares,
//!   and the other groups find the bucket open. What one group leaves is therefore lent to the others.
//! - The *client's* term compares it with the clients that its class has lately served. It is zero on
//!   average, so it does not move capacity between classes.
//!
//! A group is a class, or a band of one. A band of returning visitors counts the requests of older bands
//! together with its own, and not that of younger ones. So the older are served first.

use std::ops::Range;

use crate::policy::{Class, Identity, VisitorSettings};

/// The term of a group that floods and has had just its share, what is added when that grows by a factor of
/// `e`, and the range of the term.
const AT_SHARE: f64 = 0.55;
const PER_E_FOLD: f64 = 0.1;
const GROUP_TERM: (f64, f64) = (0.4, 0.8);
/// The client's term, for each unit by which its load (0 to 1) exceeds the typical one, and its range.
const PER_LOAD: f64 = 0.5;
const CLIENT_TERM: (f64, f64) = (-0.25, 0.1);
/// The part of the share of `new` that belongs to cookies which were earned by waiting.
const PART_FOR_WAITERS: f64 = 0.25;

/// The group that a request belongs to.
#[derive(Clone, Copy)]
pub struct Group {
    pub class: Class,
    band: usize,
    /// Its part of the capacity, from 0 to 1.
    pub share: f64,
}

impl Group {
    /// `band` is from [`Visitor::band`](crate::policy::Visitor::band).
    pub fn new(identity: &Identity<'_>, band: usize, settings: &VisitorSettings) -> Group {
        let class = identity.class();
        let part = match (class, band) {
            (Class::New, 0) => 1.0 - PART_FOR_WAITERS,
            (Class::New, _) => PART_FOR_WAITERS,
            _ => 1.0,
        };
        let total: u64 = settings.shares.iter().sum();
        Group {
            class,
            band: if class == Class::Known { 0 } else { band },
            share: part * settings.shares[class as usize] as f64 / total as f64,
        }
    }

    /// Whether a flood cannot have made its members: they are known, or crawlers, or have cookies from before it.
    pub fn is_established(&self) -> bool {
        matches!(self.class, Class::Known | Class::Returning | Class::Crawler)
            && self.band < Class::BANDS - 1
    }

    /// A number that no other group has.
    pub fn index(&self) -> usize {
        self.class as usize * Class::BANDS + self.band
    }

    /// The indexes of the groups whose use counts against this one's share.
    pub fn counted(&self) -> Range<usize> {
        let older = if self.class == Class::Returning {
            self.band
        } else {
            0
        };
        self.index() - older..self.index() + 1
    }

    /// The part of the bucket that must be left. `asked` and `used` are parts of the rate: what the group
    /// asks for now, and what it has lately had. `lead` is by how much the client's load exceeds that
    /// of its class's typical request.
    pub fn reserve(&self, asked: f64, used: f64, lead: f64) -> f64 {
        let flooding = (asked / self.share - 1.0).clamp(0.0, 1.0);
        let by_use = AT_SHARE + PER_E_FOLD * (used / self.share).ln();
        let of_client = (PER_LOAD * lead).clamp(CLIENT_TERM.0, CLIENT_TERM.1);
        flooding * (by_use.clamp(GROUP_TERM.0, GROUP_TERM.1) + of_client)
    }
}
