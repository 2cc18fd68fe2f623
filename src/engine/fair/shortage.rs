//! Remembers when each allowance of a fair limit has last refused a request.
//!
//! Until then `fair` keeps no reserve, so an idle site refuses nothing that its limit would admit.

use crate::bounded_map::BoundedMap;
use crate::engine::shortage::Shortage;
use crate::limit::Time;

const MAX_ALLOWANCES: usize = 65_536;

/// Each allowance's shortage, and when its reserves last started to apply.
#[derive(Default)]
pub struct Shortages(BoundedMap<u64, (Shortage, Time), MAX_ALLOWANCES>);

impl Shortages {
    pub fn note_refusal(&self, allowance: u64, now: Time) {
        let (mut shortage, resumed) = self.0.get(allowance).unwrap_or_default();
        let resumed = if shortage.is_short(now) { resumed } else { now };
        shortage.note_refusal(now);
        self.0.put(allowance, (shortage, resumed));
    }

    /// Since when the reserves have applied. `None` if they do not.
    pub fn short_since(&self, allowance: u64, now: Time) -> Option<Time> {
        let (shortage, resumed) = self.0.get(allowance)?;
        shortage.is_short(now).then_some(resumed)
    }

    /// When the present shortage began, or `now` if there is none.
    pub fn began(&self, allowance: u64, now: Time) -> Time {
        let found = self.0.get(allowance);
        found.map_or(now, |(shortage, _)| shortage.began(now))
    }
}
