//! Counts the light clients' requests that wait in the first moments of a shortage.
//!
//! Until a limit has refused a request, `fair` keeps nothing in reserve. So a flood takes the whole bucket or
//! every slot, and a reserve exists only after units have refilled or requests have ended. A light client that
//! arrives before then cannot be admitted without exceeding the limit, but it need not be refused: it can wait.

use std::time::Duration;

use crate::bounded_map::BoundedMap;
use crate::limit::Time;

/// For how long after the start of a shortage a request may begin to wait.
const FIRST_MOMENTS: Duration = Duration::from_secs(5);
/// The most requests that wait at the start of one shortage. In a botnet, every client looks light.
const MAX_WAITS: u32 = 200;
const MAX_ALLOWANCES: usize = 65_536;

/// For each allowance: the start of a shortage, and how many requests have been let wait in it.
#[derive(Default)]
pub struct EarlyWaits(BoundedMap<u64, (Time, u32), MAX_ALLOWANCES>);

impl EarlyWaits {
    /// Counts one more wait in the shortage that started at `since`, unless it is too late or there
    /// have been too many.
    pub fn take(&self, allowance: u64, since: Time, now: Time) -> bool {
        if now >= since + FIRST_MOMENTS {
            return false;
        }
        self.0
            .lock_if_room(allowance, || (since, 0))
            .map(|mut entry| {
                let waits = if entry.0 == since { entry.1 } else { 0 };
                *entry = (since, MAX_WAITS.min(waits + 1));
                waits < MAX_WAITS
            })
            .unwrap_or_else(|| {
                // The map is full, and this drops its oldest entries.
                self.0.put(allowance, (since, 1));
                true
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::tests::{START, at};

    #[test]
    fn each_shortage_lets_200_wait_however_many_allowances_are_short() {
        let waits = EarlyWaits::default();
        assert!((1..100_000).all(|allowance| waits.take(allowance, START, START)));
        assert!(waits.0.count() <= 65_536);
        let taken = |since, now| (0..2_000).filter(|_| waits.take(0, since, now)).count();
        assert_eq!(taken(START, at(4_999)), 200);
        assert_eq!(taken(at(60_000), at(65_000)), 0);
        assert_eq!(taken(at(90_000), at(90_000)), 200);
    }
}
