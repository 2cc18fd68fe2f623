//! The type for a moment, in which all the arithmetic is done.

use std::ops::Add;
use std::time::Duration;

/// A moment, in microseconds since the Unix epoch.
///
/// Windows align to the epoch. A caller that uses only buckets and logs may count from any origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// Midnight UTC at the start of 1970.
    pub const EPOCH: Time = Time(0);
    /// Later than every real moment. Sums stop here.
    pub(crate) const NEVER: Time = Time(u64::MAX);

    /// The moment that is `micros` microseconds after the epoch.
    pub const fn from_micros(micros: u64) -> Time {
        Time(micros)
    }

    /// Microseconds since the epoch.
    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// The moment that is `seconds` seconds after the epoch, or [`Time::NEVER`] if that is too late.
    pub(crate) const fn from_secs(seconds: u64) -> Time {
        Time(seconds.saturating_mul(1_000_000))
    }

    /// Whole seconds since the epoch, rounded down.
    pub(crate) const fn as_secs(self) -> u64 {
        self.0 / 1_000_000
    }

    /// Whole seconds since the epoch, rounded to the nearest.
    pub(crate) const fn nearest_secs(self) -> u64 {
        self.0.saturating_add(500_000) / 1_000_000
    }

    /// The time from `earlier` to this moment, or zero if `earlier` is the later one.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// Later by `micros`, which may be negative.
    pub(crate) fn shifted(self, micros: i64) -> Time {
        Time(self.0.saturating_add_signed(micros))
    }

    pub(crate) fn plus(self, micros: u128) -> Time {
        Time(u64::try_from(u128::from(self.0).saturating_add(micros)).unwrap_or(u64::MAX))
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, span: Duration) -> Time {
        self.plus(span.as_micros())
    }
}

/// A duration in whole microseconds, saturating.
pub(crate) fn micros(span: Duration) -> u64 {
    u64::try_from(span.as_micros()).unwrap_or(u64::MAX)
}
