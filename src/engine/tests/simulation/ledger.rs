//! What each allowance has been charged, kept by the rules in docs/limits.md. It shares no code with the engine.

use std::collections::HashMap;
use std::time::Duration;

use super::rule::resized;
use crate::limit::{Quota, Time};
use crate::store::tests::HOUR;
use crate::store::tests::model::Model;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Memory,
    Redis,
    /// In memory, for a limit whose Redis is down.
    StandIn,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Allowance {
    pub rule: usize,
    pub whose: String,
    pub place: Place,
}

/// Units that one request takes from one allowance.
#[derive(Clone, Debug)]
pub struct Claim {
    pub allowance: Allowance,
    pub units: u64,
    /// Set if the request's client has another capacity than the rule.
    pub capacity: Option<u64>,
}

/// Why an allowance has no room.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// What is spent, for this long.
    Spent(Duration),
    Locked(Duration),
    Holds,
}

#[derive(Default)]
pub struct Book {
    spent: Model,
    pub held: u64,
    /// The [`Claim::capacity`] of the last request that was judged by it.
    pub last_capacity: Option<u64>,
    locked_until: Time,
    lockouts: u32,
}

#[derive(Default)]
pub struct Ledger(HashMap<Allowance, Book>);

impl Ledger {
    pub fn book(&mut self, allowance: &Allowance) -> &mut Book {
        self.0.entry(allowance.clone()).or_default()
    }
}

impl Book {
    pub fn obstacle(&self, quota: &Quota, units: u64, now: Time) -> Option<Obstacle> {
        let free = self.spent.free_at(quota, units, now);
        if self.locked_until > now {
            return Some(Obstacle::Locked(self.locked_until.max(free).since(now)));
        }
        if free > now {
            return Some(Obstacle::Spent(free.since(now)));
        }
        if !self.spent.fits(quota, units + self.held, now) {
            return Some(Obstacle::Holds);
        }
        None
    }

    /// That of the next lockout: `term`, doubled for each earlier one, and at least `wait`.
    pub fn next_term(&self, term: Duration, wait: Duration) -> Duration {
        let doubled = term.saturating_mul(2_u32.saturating_pow(self.lockouts));
        doubled.min(24 * HOUR).max(wait)
    }

    pub fn lock(&mut self, term: Duration, wait: Duration, now: Time) {
        self.locked_until = now + self.next_term(term, wait);
        self.lockouts += 1;
    }

    /// Ends a hold of `held` units, and spends `due`.
    pub fn settle(&mut self, quota: &Quota, held: u64, due: u64, now: Time) {
        self.held -= held;
        if !quota.is_concurrency() {
            self.spent.settle(quota, due, now);
        }
    }

    /// The units that are spent or held: the smallest capacity that has room for them all.
    pub fn used(&self, quota: &Quota, now: Time) -> u64 {
        let has_room = |capacity: &u64| self.spent.fits(&resized(*quota, *capacity), 0, now);
        (0..u64::MAX).find(has_room).unwrap() + self.held
    }

    /// The most units that would fit.
    pub fn remaining(&self, quota: &Quota, now: Time) -> u64 {
        (1..=quota.capacity)
            .rev()
            .find(|units| self.spent.fits(quota, units + self.held, now))
            .unwrap_or(0)
    }
}
