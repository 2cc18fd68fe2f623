//! The bucket's shortfall is measured in `1 / period` of a unit. It then falls by exactly `count` each microsecond,
//! so no rate is rounded and none drifts.

use super::{Meter, Quota, Time};

fn shortfall(meter: &Meter, quota: &Quota) -> u128 {
    u128::from(meter.used) * u128::from(quota.period) + u128::from(meter.rest)
}

fn set_shortfall(meter: &mut Meter, quota: &Quota, shortfall: u128) {
    (meter.used, meter.rest) = match u64::try_from(shortfall) {
        Ok(small) => (small / quota.period, small % quota.period),
        Err(_) => ((shortfall / u128::from(quota.period)) as u64, (shortfall % u128::from(quota.period)) as u64),
    };
}

pub fn advance(meter: &mut Meter, quota: &Quota, now: Time) {
    let refill = u128::from(now.as_micros() - meter.at.as_micros()) * u128::from(quota.count);
    set_shortfall(meter, quota, shortfall(meter, quota).saturating_sub(refill));
}

pub fn free_at(meter: &Meter, quota: &Quota, units: u64) -> Time {
    let period = u128::from(quota.period);
    let wanted = shortfall(meter, quota) + u128::from(units) * period;
    meter.at.plus(wanted.saturating_sub(u128::from(quota.capacity) * period).div_ceil(u128::from(quota.count)))
}

pub fn convert(meter: &mut Meter, from: &Quota, to: &Quota) {
    meter.rest = (u128::from(meter.rest) * u128::from(to.period)).div_ceil(u128::from(from.period)) as u64;
    set_shortfall(meter, to, shortfall(meter, to));
}
