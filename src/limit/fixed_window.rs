//! A total that returns to zero at the end of each window.
//!
//! Windows are counted from the epoch, or are months in UTC. On any other calendar the caller says
//! where they end, and the meter keeps its own end in `rest`, in seconds. So a change of calendar
//! cannot cut a window short. That end is kept for half a period longer, so that the window after a
//! change is not a short one either.

use jiff::Timestamp;
use jiff::tz::Offset;

use super::{Algorithm, Meter, Quota, Time};

const SECOND: u64 = 1_000_000;

/// The ends of the current window and of the next, in seconds on the wall clock. Zeros stand for
/// the plain calendar.
pub(crate) type Ends = [u32; 2];

/// Marks ends as a guess, which gives way at once to ends that are known. Real windows end on a whole
/// minute, so the mark is one second more.
pub(crate) fn provisional(ends: Ends) -> Ends {
    ends.map(|end| end.saturating_add(1))
}

fn is_provisional(end: u64) -> bool {
    end % 60 == 1
}

pub fn advance(meter: &mut Meter, quota: &Quota, now: Time) {
    if meter.is_idle() {
        return;
    }
    let end = own_end(meter, quota);
    if meter.at < end && now >= end {
        meter.used = 0;
    }
    if meter.rest > 0 && now >= end + quota.period() / 2 {
        (meter.used, meter.rest) = (0, 0);
    }
}

/// Has a meter whose window has ended, or has not begun, start one on the caller's calendar.
pub fn align(meter: &mut Meter, quota: &Quota, ends: Ends) {
    let is_plain = ends[0] == 0;
    if is_plain && meter.rest == 0 {
        return;
    }
    let wall = meter.at.shifted(quota.skew);
    let plain = calendar_end(quota, wall);
    let [end, next] = if is_plain {
        [plain, calendar_end(quota, plain)].map(|end| end.as_micros() / SECOND)
    } else {
        ends.map(u64::from)
    };
    let (now, period) = (wall.as_micros() / SECOND, quota.period / SECOND);
    let old = if meter.rest == 0 && meter.used > 0 {
        plain.as_micros() / SECOND
    } else {
        meter.rest
    };
    meter.rest = if old > next + period {
        // It was set on a clock that was fast.
        end
    } else if old > now && is_provisional(old) && !is_provisional(end) {
        end
    } else if old > now {
        old
    } else if end <= now || end < old + period / 2 {
        next
    } else if is_plain {
        0
    } else {
        end
    };
}

/// `units` do not fit in the current window.
pub fn free_at(meter: &Meter, quota: &Quota, units: u64) -> Time {
    let later_windows = (meter.used.min(quota.capacity).saturating_add(units) - 1) / quota.capacity;
    own_end(meter, quota)
        .plus(u128::from(later_windows.saturating_sub(1)) * u128::from(quota.period))
}

/// Follows a step of the calendar. A step forward into another window starts that afresh. After a
/// step back, what was used counts in the window that the calendar now shows.
pub fn convert(meter: &mut Meter, from: &Quota, to: &Quota) {
    if meter.rest > 0 {
        if (own_end(meter, to)..own_end(meter, from)).contains(&meter.at) {
            meter.used = 0;
        }
        return;
    }
    let [before, after] = [from, to].map(|quota| calendar_end(quota, meter.at.shifted(quota.skew)));
    if after > before {
        meter.used = 0;
    }
    // Just back across its window's start, it stays in that window, which would otherwise be given
    // twice.
    if after < before && from.skew.abs_diff(to.skew) <= to.period / 2 {
        meter.at = own_end(meter, to);
    }
}

/// The end of the meter's window, on the caller's clock.
fn own_end(meter: &Meter, quota: &Quota) -> Time {
    let end = match meter.rest {
        0 => calendar_end(quota, meter.at.shifted(quota.skew)),
        seconds => Time::from_micros(seconds.saturating_mul(SECOND)),
    };
    end.shifted(-quota.skew)
}

/// The end of the plain window that holds `at`, both as the calendar has them.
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
