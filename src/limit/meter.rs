//! The count that every algorithm keeps for one key.

use std::collections::VecDeque;

use super::Time;

/// One key's settled use. It holds units rather than a rate-scaled time, so it stays true when the
/// numbers change.
///
/// Every method but [`Meter::advance`] speaks of the moment `at`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Meter {
    pub at: Time,
    /// Whole units: missing from the bucket, spent in this window, or summed over the log.
    pub used: u64,
    /// Token bucket: a further part of a unit, in `1 / period`. Sliding window: the previous
    /// window's total. Fixed window: its end, if that is on a calendar of its own.
    pub rest: u64,
    /// Sliding log: when units were spent and how many, oldest first.
    pub log: VecDeque<(Time, u64)>,
}
