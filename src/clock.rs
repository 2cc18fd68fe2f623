//! The only reader of the system's time.
//!
//! Limits run on a steady clock, which nobody can set: a wall clock that stepped would refill them
//! or freeze them. What must follow the calendar adds the *skew*, by which the wall clock has moved
//! away from the steady one.
#![expect(clippy::disallowed_methods, reason = "this is the one place that may")]

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering};

use nix::time::{ClockId, clock_gettime};

use crate::limit::Time;

/// Smaller changes of the skew, in microseconds, are noise.
const LEAST_STEP: u64 = 100_000;

/// What turns the time since boot into the steady clock.
static ORIGIN: OnceLock<i64> = OnceLock::new();
static SKEW: AtomicI64 = AtomicI64::new(0);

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

/// The steady clock's reading at boot, in microseconds since the epoch.
pub fn origin() -> i64 {
    *ORIGIN.get_or_init(|| micros(ClockId::CLOCK_REALTIME) - micros(ClockId::CLOCK_BOOTTIME))
}

/// Goes on with another process's steady clock. Must come before the first reading.
pub fn adopt(origin: i64) {
    let _ = ORIGIN.set(origin);
}

/// The wall clock as it stood at the first call, plus the time since, that of a suspend included.
pub fn now() -> Time {
    Time::from_micros((origin() + micros(ClockId::CLOCK_BOOTTIME)).max(0) as u64)
}

/// Looks at the wall clock, and gives the skew in microseconds.
pub fn measure_skew() -> i64 {
    let before = now();
    let wall = micros(ClockId::CLOCK_REALTIME);
    let was_interrupted = now().as_micros() - before.as_micros() > LEAST_STEP / 4;
    let skew = wall - before.as_micros() as i64;
    if !was_interrupted && skew.abs_diff(SKEW.load(Ordering::Relaxed)) > LEAST_STEP {
        SKEW.store(skew, Ordering::Relaxed);
    }
    SKEW.load(Ordering::Relaxed)
}

/// What the wall clock shows at `time`.
pub fn wall(time: Time) -> Time {
    time.shifted(SKEW.load(Ordering::Relaxed))
}

/// What the wall clock shows now.
pub fn wall_now() -> Time {
    wall(now())
}

/// RFC 3339 in UTC, with `digits` decimals.
pub fn format(time: Time, digits: usize) -> String {
    let stamp = i64::try_from(time.as_micros())
        .ok()
        .and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
    format!("{:.digits$}", stamp.unwrap_or(jiff::Timestamp::MAX))
}
