//! A total that returns to zero at the end of each window, or of each UTC month.

use jiff::Timestamp;
use jiff::tz::Offset;

use super::{Algorithm, Meter, Quota, Time};

pub fn advance(meter: &mut Meter, quota: &Quota, now: Time) {
    if meter.used > 0 && now >= window_end(quota, meter.at) {
        meter.used = 0;
    }
}

/// `units` do not fit in the current window.
pub fn free_at(meter: &Meter, quota: &Quota, units: u64) -> Time {
    let later_windows = (meter.used.min(quota.capacity).saturating_add(units) - 1) / quota.capacity;
    window_end(quota, meter.at)
        .plus(u128::from(later_windows.saturating_sub(1)) * u128::from(quota.period))
}

/// Follows a step of the calendar. A step forward into another window starts that afresh. After a
/// step back, what was used counts in the window that the calendar now shows.
pub fn convert(meter: &mut Meter, from: &Quota, to: &Quota) {
    let [before, after] = [from, to].map(|quota| calendar_end(quota, meter.at.shifted(quota.skew)));
    if after > before {
        meter.used = 0;
    }
    // Just back across its window's start, it stays in that window, which would otherwise be given
    // twice.
    if after < before && from.skew.abs_diff(to.skew) <= to.period / 2 {
        meter.at = window_end(to, meter.at);
    }
}

fn window_end(quota: &Quota, at: Time) -> Time {
    calendar_end(quota, at.shifted(quota.skew)).shifted(-quota.skew)
}

/// The end of the window that holds `at`, both as the calendar has them.
fn calendar_end(quota: &Quota, at: Time) -> Time {
    if quota.algorithm == Algorithm::Month {
        return month_end(at).unwrap_or(Time::NEVER);
    }
    at.plus(u128::from(quota.period - at.as_micros() % quota.period))
}

/// `None` past the year 9999.
fn month_end(at: Time) -> Option<Time> {
    let moment = Timestamp::from_microsecond(i64::try_from(at.as_micros()).ok()?).ok()?;
    let next = Offset::UTC
        .to_datetime(moment)
        .date()
        .last_of_month()
        .tomorrow()
        .ok()?;
    let end = Offset::UTC.to_timestamp(next.at(0, 0, 0, 0)).ok()?;
    Some(Time::from_micros(u64::try_from(end.as_microsecond()).ok()?))
}
