//! Refusals that Redis has given, repeated from memory so that a flood does not become load on it.

use std::time::Duration;

use crate::bounded_map::BoundedMap;
use crate::limit::{Cause, Reading, Time};
use crate::store::{CellId, Charge, KnownAddress, Mode};

/// How long a refusal is believed before Redis is asked again, so that a reset takes effect
/// everywhere.
const RECHECK: Duration = Duration::from_secs(1);
/// An exhausted leased limit is left alone this long, or each unit that refills would cost a call.
const LEASED_PAUSE: Duration = Duration::from_millis(25);

/// A cell, the id of its numbers, and the units and the reserve that were refused.
type Key = (CellId, u32, u64, u64);

struct Refusal {
    reading: Reading,
    until: Time,
    recheck: Time,
}

#[derive(Default)]
pub struct Refusals {
    refusals: BoundedMap<Key, Refusal, 131_072>,
    /// Addresses that were not known for an account, and until when that is believed.
    strangers: BoundedMap<KnownAddress, Time, 8_192>,
}

fn key(charge: &Charge<'_>) -> Option<Key> {
    let repeatable = !charge.shadow && charge.mode != Mode::Peek && charge.ask.ahead == 0;
    repeatable.then(|| {
        (
            charge.cell(),
            charge.numbers.id,
            charge.ask.units,
            charge.ask.reserve,
        )
    })
}

impl Refusals {
    /// Fills in the readings of the charges that are known to refuse, and says whether there are
    /// any.
    pub fn repeat<'a>(&self, charges: &mut [impl AsMut<Charge<'a>>], now: Time) -> bool {
        let mut any_refuses = false;
        let mut must_recheck = false;
        for charge in charges {
            let charge = charge.as_mut();
            let Some(key) = key(charge) else { continue };
            self.refusals.update(key, |refusal| {
                if now >= refusal.until {
                    return;
                }
                // This request asks on behalf of all, which go on being refused meanwhile.
                if now >= refusal.recheck {
                    refusal.recheck = now + RECHECK;
                    must_recheck = true;
                }
                charge.reading = Reading {
                    after: refusal.until.since(now),
                    ..refusal.reading
                };
                any_refuses = true;
            });
        }
        any_refuses && !must_recheck
    }

    /// Takes note of Redis's answer to a call that was sent at `sent`.
    pub fn learn(&self, charge: &Charge<'_>, sent: Time) {
        let Some(key) = key(charge) else { return };
        let will_last = match charge.reading.refused {
            Some(Cause::Used | Cause::Locked) => true,
            Some(Cause::Share) => !charge.numbers.quota.is_concurrency(),
            _ => false,
        };
        if !will_last {
            self.refusals.remove(key);
        } else {
            let may_pause = charge.mode == Mode::Lease && charge.ask.max_wait.is_zero();
            let until = sent
                + charge.reading.after.max(if may_pause {
                    LEASED_PAUSE
                } else {
                    Duration::ZERO
                });
            self.refusals.put(
                key,
                Refusal {
                    reading: charge.reading,
                    until,
                    recheck: sent + RECHECK,
                },
            );
        }
    }

    pub fn is_stranger(&self, pair: KnownAddress, now: Time) -> bool {
        self.strangers.get(pair).is_some_and(|until| now < until)
    }

    pub fn learn_stranger(&self, pair: KnownAddress, now: Time) {
        self.strangers.put(pair, now + RECHECK);
    }

    pub fn sweep(&self, now: Time) {
        self.refusals
            .retain(|refusal| now < refusal.until.min(refusal.recheck + RECHECK));
        self.strangers.retain(|until| now < *until);
    }

    pub fn clear(&self) {
        self.sweep(Time::NEVER);
    }
}
