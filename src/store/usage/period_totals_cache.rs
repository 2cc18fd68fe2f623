//! One payer's totals for its billing period, as `respond: usage` shows them.
//!
//! Clients can ask as often as they like. So each payer has at most one read under way, only a few
//! payers are read at once, and the sum of a payer's earlier days is cached for a short time.

use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::instance_totals::Local;
use super::storage::{UsageStorage, redis_is_down};
use crate::limit::Time;
use crate::store::usage_rows::{Day, Payer, Selection, Totals, day_of};

const READS_AT_ONCE: usize = 4;
/// How many days one read asks Redis for at once.
const DAYS_AT_ONCE: usize = 8;
const CACHED_FOR_MICROS: u64 = 5_000_000;
/// When the cache has this many payers, it drops all that are not being read.
const MAX_CACHED: usize = 10_000;

/// A payer's cached sum. Its lock is held for the whole of a read.
type Slot = Arc<tokio::sync::Mutex<Option<EarlierDays>>>;

/// Reads payers' totals for their billing periods, with a cache and a cap on concurrent reads.
pub(super) struct Periods {
    slots: Mutex<HashMap<(Payer, String), Slot>>,
    reads: Semaphore,
}

/// A payer's cached sum, from the first day of its period up to yesterday.
#[derive(Clone, Copy)]
struct EarlierDays {
    first: Day,
    read_at: Time,
    totals: Totals,
}

impl Default for Periods {
    fn default() -> Periods {
        Periods {
            slots: Mutex::default(),
            reads: Semaphore::new(READS_AT_ONCE),
        }
    }
}

impl Periods {
    /// The totals from the day `first` until now.
    pub async fn read(
        &self,
        local: &Arc<Local>,
        storage: &Arc<UsageStorage>,
        (payer, name): (Payer, &str),
        first: Day,
        wall: Time,
    ) -> Result<Totals, String> {
        let today = day_of(wall);
        let selection = Selection {
            payer,
            name: Some(name.to_owned()),
        };
        let slot = self.slot(payer, name);
        let mut cached = slot.lock().await;
        let _turn = self.reads.acquire().await;
        let fresh = cached.filter(|earlier| {
            let age = wall.as_micros().abs_diff(earlier.read_at.as_micros());
            earlier.first == first && day_of(earlier.read_at) == today && age < CACHED_FOR_MICROS
        });
        let mut totals = match fresh {
            Some(earlier) => earlier.totals,
            None if first >= today => Totals::default(),
            None => {
                let totals = sum(local, storage, &selection, first..=today - 1).await?;
                *cached = Some(EarlierDays {
                    first,
                    read_at: wall,
                    totals,
                });
                totals
            }
        };
        totals.add(sum(local, storage, &selection, today..=today).await?);
        Ok(totals)
    }

    fn slot(&self, payer: Payer, name: &str) -> Slot {
        let mut slots = self.slots.lock();
        if slots.len() >= MAX_CACHED {
            slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        }
        slots.entry((payer, name.to_owned())).or_default().clone()
    }
}

/// The selected rows of `days` added up, over all instances.
pub(super) async fn sum(
    local: &Arc<Local>,
    storage: &Arc<UsageStorage>,
    selection: &Selection,
    days: RangeInclusive<Day>,
) -> Result<Totals, String> {
    let (local, wanted) = (local.clone(), selection.clone());
    let own = storage.blocking(move |storage| {
        let (mut totals, mut sources) = (Totals::default(), Vec::new());
        for day in days {
            sources.push((
                day,
                local.read(storage, day, &wanted, &mut |row| totals.add(row.totals))?,
            ));
        }
        Ok((totals, sources))
    });
    let (mut totals, sources) = own.await?;
    if let Some(redis) = &storage.redis {
        let reads = sources.into_iter().map(|(day, own)| async move {
            let mut totals = Totals::default();
            redis
                .ledger
                .read(day, selection, &own, |row| totals.add(row.totals))
                .await
                .map(|()| totals)
        });
        let mut reads: Vec<_> = reads.collect();
        while !reads.is_empty() {
            let some = reads.split_off(reads.len().saturating_sub(DAYS_AT_ONCE));
            for more in futures_util::future::try_join_all(some)
                .await
                .map_err(redis_is_down)?
            {
                totals.add(more);
            }
        }
    }
    Ok(totals)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_keeps_only_the_payers_that_are_being_read() {
        let periods = Periods::default();
        let being_read = periods.slot(Payer::Tenant, "acme");
        for number in 0..100_000 {
            periods.slot(Payer::Tenant, &number.to_string());
            assert!(periods.slots.lock().len() <= 10_000);
        }
        assert!(Arc::ptr_eq(
            &being_read,
            &periods.slot(Payer::Tenant, "acme")
        ));
    }
}
