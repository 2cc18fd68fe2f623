//! Each spend is remembered for one period. An entry that is exactly one period old is gone.

use super::{Meter, Quota, Time};

pub fn advance(meter: &mut Meter, quota: &Quota, now: Time) {
    while let Some(&(at, units)) = meter.log.front()
        && at + quota.period() <= now
    {
        meter.used -= units;
        meter.log.pop_front();
    }
}

pub fn record(meter: &mut Meter, units: u64) {
    match meter.log.back_mut() {
        Some((at, spent)) if *at == meter.at => *spent += units,
        _ => meter.log.push_back((meter.at, units)),
    }
}

/// `units` is at most the capacity.
pub fn free_at(meter: &Meter, quota: &Quota, units: u64) -> Time {
    let mut excess = (meter.used + units).saturating_sub(quota.capacity);
    let mut free = meter.at;
    for &(at, spent) in &meter.log {
        if excess == 0 {
            break;
        }
        excess = excess.saturating_sub(spent);
        free = at + quota.period();
    }
    free
}
