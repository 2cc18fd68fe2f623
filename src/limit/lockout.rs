//! Lockouts: how long a key stays refused after it has reached its limit.

use std::time::Duration;

use super::{Time, micros};

/// A lockout that starts within this long of the previous one's end is a repeat.
const REPEAT_WITHIN: Duration = Duration::from_secs(86_400);

/// How long a refused key stays refused: `term`, doubled for each repeat, up to `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lockout {
    pub term: Duration,
    pub max: Duration,
}

/// One key's lockout, kept for a day after it ends so that a repeat can be told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lock {
    pub until: Time,
    /// Lockouts in a row. Zero means that there is nothing to remember.
    pub strikes: u32,
}

impl Lock {
    pub fn advance(&mut self, now: Time) {
        if self.strikes > 0 && now >= self.until + REPEAT_WITHIN {
            *self = Lock::default();
        }
    }

    /// Locks until the later of the term's end and `free`, the allowance's return.
    pub fn start(&mut self, lockout: &Lockout, now: Time, free: Time) {
        let term =
            (u128::from(micros(lockout.term)) << self.strikes.min(48)).min(lockout.max.as_micros());
        *self = Lock {
            until: now.plus(term).max(free),
            strikes: self.strikes.saturating_add(1),
        };
    }
}
