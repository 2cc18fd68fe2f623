//! The bucket's shortfall is measured in `1 / period` of a unit. It then falls by exactly `count`
//! each microsecond, so no rate is rounded and none drifts.

use super::{Meter, Quota, Time};

fn shortfall(meter: &Meter, quota: &Quota) -> u128 {
    u128::from(meter.used) * u128::from(quota.period) + u128::from(meter.rest)
}

/// The quotient and remainder. Dividing 128 bits is slow, and seldom needed.
fn divide(dividend: u128, divisor: u64) -> (u128, u64) {
    match u64::try_from(dividend) {
        Ok(small) => ((small / divisor).into(), small % divisor),
        Err(_) => (
            dividend / u128::from(divisor),
            (dividend % u128::from(divisor)) as u64,
        ),
    }
}

fn set_shortfall(meter: &mut Meter, quota: &Quota, shortfall: u128) {
    let (used, rest) = divide(shortfall, quota.period);
    (meter.used, meter.rest) = (used as u64, rest);
}

pub fn advance(meter: &mut Meter, quota: &Quota, now: Time) {
    let elapsed = u128::from(now.as_micros() - meter.at.as_micros());
    refill(meter, quota, elapsed * u128::from(quota.count));
}

#[inline]
pub fn refill(meter: &mut Meter, quota: &Quota, refill: u128) {
    match u128::from(meter.rest).checked_sub(refill) {
        Some(rest) => meter.rest = rest as u64,
        None => set_shortfall(meter, quota, shortfall(meter, quota).saturating_sub(refill)),
    }
}

pub fn free_at(meter: &Meter, quota: &Quota, units: u64) -> Time {
    let period = u128::from(quota.period);
    let wanted = shortfall(meter, quota) + u128::from(units) * period;
    let (micros, rest) = divide(
        wanted.saturating_sub(u128::from(quota.capacity) * period),
        quota.count,
    );
    meter.at.plus(micros + u128::from(rest > 0))
}

pub fn convert(meter: &mut Meter, from: &Quota, to: &Quota) {
    meter.rest =
        (u128::from(meter.rest) * u128::from(to.period)).div_ceil(u128::from(from.period)) as u64;
    set_shortfall(meter, to, shortfall(meter, to));
}
