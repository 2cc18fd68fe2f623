//! Each algorithm as its definition, over the whole list of what was spent. It shares no code with
//! the real one.

use crate::limit::{Algorithm, Quota, Time};

#[derive(Clone, Default)]
pub struct Model(pub Vec<(Time, u64)>);

impl Model {
    pub fn fits(&self, quota: &Quota, units: u64, now: Time) -> bool {
        let [count, period, capacity, units, now] = [
            quota.count,
            quota.period,
            quota.capacity,
            units,
            now.as_micros(),
        ]
        .map(u128::from);
        let spent = self
            .0
            .iter()
            .map(|&(at, units)| (u128::from(at.as_micros()), u128::from(units)));
        let total = |wanted: &dyn Fn(u128) -> bool| {
            spent
                .clone()
                .filter(|(at, _)| wanted(*at))
                .map(|(_, units)| units)
                .sum::<u128>()
        };
        let in_window = |back: u128| total(&|at| at / period + back == now / period);
        match quota.algorithm {
            // Never more than burst + rate × time, over any span that ends now.
            Algorithm::TokenBucket => {
                let mut since = units;
                let within = |(at, units)| {
                    since += units;
                    since * period <= capacity * period + count * (now - at)
                };
                units <= capacity && spent.rev().all(within)
            }
            Algorithm::SlidingLog => total(&|at| now - at < period) + units <= count,
            Algorithm::FixedWindow => in_window(0) + units <= count,
            Algorithm::SlidingWindow => {
                in_window(1) * (period - now % period) / period + in_window(0) + units <= count
            }
            Algorithm::Concurrency => units <= count,
            Algorithm::Month => unreachable!("months are tested as timelines"),
        }
    }

    /// Spends as many of the units as leave a debt of at most one capacity.
    pub fn settle(&mut self, quota: &Quota, units: u64, now: Time) {
        let capacity = 2 * quota.capacity;
        let count = if quota.algorithm == Algorithm::TokenBucket {
            quota.count
        } else {
            capacity
        };
        let with_debt = Quota {
            count,
            capacity,
            ..*quota
        };
        let most = (1..=units)
            .rev()
            .find(|&units| self.fits(&with_debt, units, now));
        self.0.extend(most.map(|units| (now, units)));
    }

    /// The first moment from `now` at which the units fit, found by bisection.
    pub fn free_at(&self, quota: &Quota, units: u64, now: Time) -> Time {
        if self.fits(quota, units, now) {
            return now;
        }
        let (mut low, mut high) = (now.as_micros(), 1 << 62);
        while low < high {
            let middle = low.midpoint(high);
            if self.fits(quota, units, Time::from_micros(middle)) {
                high = middle
            } else {
                low = middle + 1
            }
        }
        Time::from_micros(low)
    }
}
