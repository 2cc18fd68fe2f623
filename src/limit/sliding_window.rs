//! Use is estimated as `floor(previous window × the share of it still within one period) + current
//! window`.

use super::{Meter, Quota, Time};

pub fn advance(meter: &mut Meter, quota: &Quota, now: Time) {
    match now.as_micros() / quota.period - meter.at.as_micros() / quota.period {
        0 => {}
        1 => (meter.rest, meter.used) = (meter.used, 0),
        _ => (meter.rest, meter.used) = (0, 0),
    }
}

pub fn occupied(meter: &Meter, quota: &Quota) -> u64 {
    let left = quota.period - meter.at.as_micros() % quota.period;
    meter.used + (u128::from(meter.rest) * u128::from(left) / u128::from(quota.period)) as u64
}

/// `units` is at most the capacity.
pub fn free_at(meter: &Meter, quota: &Quota, units: u64) -> Time {
    let period = u128::from(quota.period);
    let start = Time::from_micros(meter.at.as_micros() - meter.at.as_micros() % quota.period);
    // If the current total leaves no room, the wait runs into the next window, where that total is
    // the one that fades.
    let (start, fading, room) = match (quota.capacity - units).checked_sub(meter.used) {
        Some(room) => (start, meter.rest, room),
        None => (start.plus(period), meter.used, quota.capacity - units),
    };
    if fading <= room {
        return start.max(meter.at);
    }
    // floor(fading × left / period) ≤ room exactly when fading × left < (room + 1) × period.
    let left = (u128::from(room + 1) * period).div_ceil(u128::from(fading)) - 1;
    start.plus(period - left).max(meter.at)
}
