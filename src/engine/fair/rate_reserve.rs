//! A client's reserve in a token bucket.
//!
//! Its *load* is what it has lately had, plus a bounded term for what it has asked for. Heavy
//! clients all reach that bound, so they end up with equal shares however hard each pushes. Among
//! thousands of small clients nobody has had enough to tell them apart, and there the term decides:
//! those that ask for less come first.
//!
//! The reserve grows with the logarithm of the load, so the bucket's level tells apart clients
//! that differ by a few percent, whether they have had five units or five million.

use std::time::Duration;

use super::client_usage::Scale;
use crate::limit::{Quota, RESERVE_PARTS};

/// The part of the bucket that is closed to the heaviest client there can be.
const MOST: f64 = 0.8;
/// How much a unit that was asked for weighs, beside one that was had.
const ASKING: f64 = 4.0;
/// The part of the bucket by which a page's assets go ahead of new pages.
const FOLLOW_UP_LEAD: f64 = 0.08;
/// Reserves come in this many steps, so that Redis's refusal of one request holds for the next.
const STEPS: f64 = 1_024.0;

#[derive(Clone, Copy, Default)]
pub struct Reserve {
    /// As [`Ask::reserve`](crate::limit::Ask).
    pub parts: u64,
    /// The reserve, in steps.
    pub load: u64,
    /// Asking raises a small client's reserve. The wait that it is told allows for that.
    pub margin: Duration,
}

impl Reserve {
    /// `had` is in units and `demand` in units a second, both for each of the client's weight.
    pub(super) fn new(had: f64, demand: f64, scale: &Scale, quota: &Quota, units: u64) -> Reserve {
        let part = |demand| MOST * load(had, demand, scale, quota);
        Reserve::of_part(
            part(demand),
            part(demand.max(scale.heavy)),
            scale,
            quota,
            units,
        )
    }

    /// The reserve that is this `part` of the bucket, for a client whose next request may meet `later`.
    pub(super) fn of_part(
        part: f64,
        later: f64,
        scale: &Scale,
        quota: &Quota,
        units: u64,
    ) -> Reserve {
        let [now, at_most] = [part, later].map(|part| (STEPS * part / MOST).round());
        let units_per_step = MOST * quota.capacity.saturating_sub(units) as f64 / STEPS;
        Reserve {
            parts: (now * units_per_step * RESERVE_PARTS as f64) as u64,
            load: now as u64,
            margin: Duration::try_from_secs_f64((at_most - now) * units_per_step / scale.rate)
                .unwrap_or_default(),
        }
    }

    /// The reserve of a request that follows a page, where the page would have had this one.
    pub(super) fn for_follow_up(self, scale: &Scale, quota: &Quota, units: u64) -> Reserve {
        let part = (MOST * self.load as f64 / STEPS - FOLLOW_UP_LEAD).max(0.0);
        Reserve::of_part(part, part, scale, quota, units)
    }
}

/// From 0 for a client that has had nothing, to 1 for one that has had all there is.
pub(super) fn load(had: f64, demand: f64, scale: &Scale, quota: &Quota) -> f64 {
    let of =
        |had: f64, demand: f64| (had + ASKING * scale.memory * demand.min(scale.heavy)).ln_1p();
    let highest = of(
        scale.rate * scale.memory + quota.capacity as f64,
        scale.heavy,
    );
    (of(had, demand) / highest).min(1.0)
}
