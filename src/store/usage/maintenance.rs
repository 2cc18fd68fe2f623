//! Work on stored usage that can take long, and so runs beside the storing of new usage: compacting
//! files, restoring earlier days to Redis, and removing days that are too old.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::day_file::Format;
use super::redis_replica::Replica;
use super::storage::{UsageStorage, redis_is_down};
use crate::store::RedisStore;
use crate::store::usage_rows::Day;

/// Today's file is compacted when its tail is this much longer than its sorted rows, in bytes.
const TODAYS_SLACK: u64 = 1 << 20;
/// Any other file is compacted when its tail is longer than this, since `respond: usage` reads all
/// of the tail.
const SHORT_TAIL: u64 = 16 << 10;
/// A billing period never starts more than this many days ago.
const PERIOD_DAYS: u32 = 31;
/// Rounds are about a second apart. Work that is seldom needed is done once in this many.
const ROUNDS_PER_FULL_PASS: u32 = 10;

/// The state that one round of maintenance leaves for the next.
#[derive(Default)]
pub(super) struct Maintenance {
    rounds: u32,
    files_pruned: Option<Day>,
    /// The storage and the day for which all days in Redis were last checked.
    checked: Option<(Arc<UsageStorage>, Day)>,
}

impl Maintenance {
    /// Runs one round of maintenance. Whatever fails is tried again in a later round, and loses nothing
    /// meanwhile.
    pub async fn round(&mut self, replica: &Replica, storage: &Arc<UsageStorage>, today: Day) {
        let is_due = self.rounds.is_multiple_of(ROUNDS_PER_FULL_PASS);
        self.rounds = self.rounds.wrapping_add(1);
        if let Some(redis) = &storage.redis {
            replica.load(storage).await;
            if self
                .check_redis(replica, storage, redis, today)
                .await
                .is_err()
            {
                self.checked = None;
            }
            replica.save(storage, is_due).await;
        }
        let must_prune = self.files_pruned.replace(today) != Some(today);
        let days_back = if is_due || must_prune { PERIOD_DAYS } else { 0 };
        let tidied = storage.blocking(move |storage| {
            for day in (today.saturating_sub(days_back)..=today).rev() {
                compact(storage, day, today);
            }
            let folder = storage.folder().filter(|_| must_prune);
            folder.map_or(Ok(()), |folder| folder.prune(today, storage.days))
        });
        let _ = tidied.await;
    }

    /// Checks all days after a start, a reload, midnight, an outage or a loss. Otherwise it checks
    /// one day in turn, and the newest, which is the first to show that Redis has lost data.
    async fn check_redis(
        &mut self,
        replica: &Replica,
        storage: &Arc<UsageStorage>,
        redis: &RedisStore,
        today: Day,
    ) -> Result<(), String> {
        replica.versions(redis, today).await?;
        if let Some(newest) = replica.newest_day().filter(|&day| day != today) {
            replica.versions(redis, newest).await?;
        }
        // A report fails for as long as the outbox cannot be delivered, and says why.
        let _ = replica.deliver_outbox(storage).await;
        let is_checked = self
            .checked
            .as_ref()
            .is_some_and(|(checked, day)| Arc::ptr_eq(checked, storage) && *day == today);
        // Today's file is sent each time that usage is stored.
        let other_days = storage.kept_days(today).rev().filter(|&day| day != today);
        if !replica.is_in_doubt.swap(false, Relaxed) && is_checked {
            let day = other_days
                .clone()
                .nth((self.rounds % (storage.days + 1)) as usize);
            return replica.restore(storage, redis, day.unwrap_or(today)).await;
        }
        for day in other_days {
            replica.restore(storage, redis, day).await?;
        }
        redis
            .ledger
            .prune(today, storage.days)
            .await
            .map_err(redis_is_down)?;
        replica.prune(today, storage.days);
        self.checked = Some((storage.clone(), today));
        Ok(())
    }
}

/// Compacts those of a day's files whose tails are too long. A file that cannot be compacted, as on
/// a full disk, stays correct and is only slower to read.
fn compact(storage: &UsageStorage, day: Day, today: Day) {
    let Some(folder) = storage.folder() else {
        return;
    };
    for format in [Format::V2, Format::V1] {
        let Ok(Some(file)) = folder.open(day, format) else {
            continue;
        };
        let longest = if day == today && format == Format::V2 {
            file.heading.summed.saturating_add(TODAYS_SLACK)
        } else {
            SHORT_TAIL
        };
        if file.tail_length() > longest {
            let _ = folder.compact(day, &file);
        }
    }
}
