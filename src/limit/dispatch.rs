//! Sends each question about a [`Meter`] to the file of its quota's algorithm.

use super::{Algorithm, Meter, Quota, Time};
use super::{fixed_window, sliding_log, sliding_window, token_bucket};

impl Meter {
    /// Lets the time up to `now` pass.
    #[inline]
    pub fn advance(&mut self, quota: &Quota, now: Time) {
        if now <= self.at {
            return;
        }
        match quota.algorithm {
            Algorithm::TokenBucket => token_bucket::advance(self, quota, now),
            Algorithm::SlidingWindow => sliding_window::advance(self, quota, now),
            Algorithm::SlidingLog => sliding_log::advance(self, quota, now),
            Algorithm::FixedWindow | Algorithm::Month => fixed_window::advance(self, quota, now),
            Algorithm::Concurrency => {}
        }
        self.at = now;
    }

    /// The units that count against the capacity. Debt, or smaller numbers after a reload, can put
    /// it above.
    pub fn occupied(&self, quota: &Quota) -> u64 {
        match quota.algorithm {
            Algorithm::TokenBucket => self.used + u64::from(self.rest > 0),
            Algorithm::SlidingWindow => sliding_window::occupied(self, quota),
            _ => self.used,
        }
    }

    /// Spends without asking. Debt stops at one capacity.
    pub fn spend(&mut self, quota: &Quota, units: u64) {
        let units = units.min((2 * quota.capacity).saturating_sub(self.occupied(quota)));
        if units == 0 || quota.is_concurrency() {
            return;
        }
        self.used += units;
        if quota.algorithm == Algorithm::SlidingLog {
            sliding_log::record(self, units);
        }
    }

    /// The first moment at which `units` more fit. For more than the capacity, as in a queue, it is
    /// when the last of them would be admitted if each were taken as soon as it fitted.
    #[inline]
    pub fn free_at(&self, quota: &Quota, units: u64) -> Time {
        if self.occupied(quota).saturating_add(units) <= quota.capacity {
            return self.at;
        }
        let in_rounds = |free_at: fn(&Meter, &Quota, u64) -> Time| {
            let rounds = units.saturating_sub(1) / quota.capacity;
            free_at(self, quota, units - rounds * quota.capacity)
                .plus(u128::from(rounds) * u128::from(quota.period))
        };
        match quota.algorithm {
            Algorithm::TokenBucket => token_bucket::free_at(self, quota, units),
            Algorithm::SlidingWindow => in_rounds(sliding_window::free_at),
            Algorithm::SlidingLog => in_rounds(sliding_log::free_at),
            Algorithm::FixedWindow | Algorithm::Month => fixed_window::free_at(self, quota, units),
            Algorithm::Concurrency => self.at,
        }
    }

    /// Restates the use for other numbers of the same [shape](Quota::shape), rounding against the
    /// client.
    pub fn convert(&mut self, from: &Quota, to: &Quota) {
        if to.algorithm == Algorithm::TokenBucket {
            token_bucket::convert(self, from, to);
        } else if from.skew != to.skew {
            fixed_window::convert(self, from, to);
        }
    }

    /// Moves a bucket on to `now` through rates that have changed, and have together given back
    /// `refill / period` units.
    pub fn skip_to(&mut self, quota: &Quota, refill: u128, now: Time) {
        if quota.algorithm == Algorithm::TokenBucket {
            token_bucket::refill(self, quota, refill);
            self.at = now;
        }
    }

    /// Whether forgetting this meter would change no later decision.
    pub fn is_idle(&self) -> bool {
        self.used == 0 && self.rest == 0
    }
}
