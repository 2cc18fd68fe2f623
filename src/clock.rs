//! The only reader of the system's time.
#![expect(clippy::disallowed_methods, reason = "this is the one place that may")]

use std::sync::LazyLock;

use nix::time::{ClockId, clock_gettime};

use crate::limit::Time;

/// What turns the monotonic clock into the wall clock.
static OFFSET: LazyLock<i64> =
    LazyLock::new(|| micros(ClockId::CLOCK_REALTIME) - micros(ClockId::CLOCK_MONOTONIC));

/// Read directly, since the arithmetic of `Instant` costs as much again as the reading.
#[allow(
    clippy::useless_conversion,
    reason = "the fields have 32 bits on some targets"
)]
fn micros(clock: ClockId) -> i64 {
    clock_gettime(clock).map_or(0, |time| {
        i64::from(time.tv_sec()) * 1_000_000 + i64::from(time.tv_nsec()) / 1_000
    })
}

/// The wall clock as it stood at the first call, plus the monotonic time since. Setting the
/// system's clock does not move it.
pub fn now() -> Time {
    Time::from_micros((*OFFSET + micros(ClockId::CLOCK_MONOTONIC)).max(0) as u64)
}

/// RFC 3339 in UTC, with `digits` decimals.
pub fn format(time: Time, digits: usize) -> String {
    let stamp = i64::try_from(time.as_micros())
        .ok()
        .and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
    format!("{:.digits$}", stamp.unwrap_or(jiff::Timestamp::MAX))
}
