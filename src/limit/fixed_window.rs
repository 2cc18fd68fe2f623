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

fn window_end(quota: &Quota, at: Time) -> Time {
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
