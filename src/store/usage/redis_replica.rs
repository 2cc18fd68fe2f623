//! Keeps Redis's copy of this instance's usage up to date, and notices when Redis has lost usage.
//!
//! Redis records the version that it has of each source. An instance remembers the highest versions
//! that it has seen, of all instances' sources. If Redis later has a lower one, it has lost data.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tracing::warn;

use super::day_file::Format;
use super::day_totals::DayTotals;
use super::instance_totals::Local;
use super::storage::{UsageStorage, redis_is_down};
use crate::store::RedisStore;
use crate::store::redis::usage::{Changes, Versions};
use crate::store::usage_rows::{Day, Source, expired};

/// The file in which the versions that were seen survive a restart.
const SEEN: &str = "seen.json";

/// Sends this instance's usage to Redis, and tracks which versions Redis has had.
#[derive(Default)]
pub(super) struct Replica {
    seen: Mutex<Seen>,
    loaded: tokio::sync::OnceCell<()>,
    /// Set when Redis may lack some of any day, until a check of all days starts.
    pub is_in_doubt: AtomicBool,
}

/// The versions of each day that this instance has seen in Redis.
#[derive(Default)]
struct Seen {
    highest: BTreeMap<Day, Versions>,
    /// What Redis had at the last look. One loss then starts one check, even if nobody restores it.
    latest: BTreeMap<Day, Versions>,
    has_new_source: bool,
    has_new_version: bool,
}

/// Whether `now` lacks some of `before`, apart from the sources in `own`.
pub(super) fn has_lost(before: &Versions, now: &Versions, own: &[Source]) -> bool {
    before
        .iter()
        .any(|(source, version)| !own.contains(source) && now.get(source) < Some(version))
}

impl Replica {
    /// Asks Redis what it has of a day, and remembers it.
    pub async fn versions(&self, redis: &RedisStore, day: Day) -> Result<Versions, String> {
        let versions = redis.ledger.versions(day).await.map_err(redis_is_down)?;
        let mut seen = self.seen.lock();
        seen.raise(day, &versions);
        let before = seen.latest.insert(day, versions.clone());
        if before.is_some_and(|before| has_lost(&before, &versions, &[])) {
            self.is_in_doubt.store(true, Relaxed);
        }
        Ok(versions)
    }

    /// The highest versions of a day that Redis is known to have had.
    pub fn highest(&self, day: Day) -> Versions {
        self.seen
            .lock()
            .highest
            .get(&day)
            .cloned()
            .unwrap_or_default()
    }

    /// The last day for which Redis is known to have had usage.
    pub fn newest_day(&self) -> Option<Day> {
        self.seen.lock().highest.keys().next_back().copied()
    }

    /// Sends what has changed in the totals of `days`. Each version that Redis confirms is put in
    /// `confirmed`, also if a later write fails.
    pub async fn push(
        &self,
        local: &Arc<Local>,
        storage: &Arc<UsageStorage>,
        days: &[Day],
        confirmed: &mut Versions,
    ) -> Result<(), String> {
        let Some(redis) = &storage.redis else {
            return Ok(());
        };
        for &day in days {
            let (local, versions) = (local.clone(), self.versions(redis, day).await?);
            for changes in storage
                .blocking(move |storage| Ok(local.changes(storage, day, &versions)))
                .await?
            {
                self.write(redis, &changes).await?;
                confirmed.insert(changes.source, changes.version);
            }
        }
        Ok(())
    }

    /// Sends a day's file to Redis, if Redis lacks some of it.
    pub async fn restore(
        &self,
        storage: &Arc<UsageStorage>,
        redis: &RedisStore,
        day: Day,
    ) -> Result<(), String> {
        let versions = self.versions(redis, day).await?;
        let lacking = storage.blocking(move |storage| {
            let Some(file) = storage.open(day, Format::V2)? else {
                return Ok(None);
            };
            let since = versions.get(&file.heading.source).copied().unwrap_or(0);
            let mut totals = DayTotals::default();
            if since < file.version() {
                file.update(&mut totals)?;
            }
            Ok(totals.changes(day, since))
        });
        // A file that cannot be read must not keep other days from being restored. Reports name it.
        match lacking.await {
            Ok(Some(changes)) => self.write(redis, &changes).await,
            Ok(None) | Err(_) => Ok(()),
        }
    }

    async fn write(&self, redis: &RedisStore, changes: &Changes) -> Result<(), String> {
        redis.ledger.write(changes).await.map_err(redis_is_down)?;
        let mut seen = self.seen.lock();
        seen.raise(
            changes.day,
            &Versions::from([(changes.source, changes.version)]),
        );
        seen.latest
            .entry(changes.day)
            .or_default()
            .insert(changes.source, changes.version);
        Ok(())
    }

    /// Sends what a version 1 outbox holds, if there is one.
    pub async fn deliver_outbox(&self, storage: &Arc<UsageStorage>) -> Result<(), String> {
        let runtime = tokio::runtime::Handle::current();
        let delivered = storage.blocking(move |storage| match (storage.folder(), &storage.redis) {
            (Some(folder), Some(redis)) => folder
                .deliver_outbox(|batch| runtime.block_on(redis.ledger.add_batch(batch)).is_ok()),
            _ => Ok(false),
        });
        if delivered.await? {
            self.is_in_doubt.store(true, Relaxed);
        }
        Ok(())
    }

    /// Reads what earlier processes have seen. Only the first call does anything.
    pub async fn load(&self, storage: &Arc<UsageStorage>) {
        let load = async || {
            let saved = storage.blocking(|storage| {
                match storage.folder.as_ref().map(|path| path.join(SEEN)) {
                    Some(path) if path.exists() => {
                        Ok(serde_json::from_slice(&std::fs::read(path)?)?)
                    }
                    _ => Ok(BTreeMap::<Day, Versions>::new()),
                }
            });
            match saved.await {
                Ok(saved) => saved
                    .iter()
                    .for_each(|(&day, versions)| self.seen.lock().raise(day, versions)),
                Err(cause) => warn!(
                    "cannot read {SEEN}, so an earlier loss of usage in Redis goes unnoticed: {cause}"
                ),
            }
        };
        self.loaded.get_or_init(load).await;
    }

    /// Saves what was seen if there is a new source. New versions come each second, so they are
    /// saved only if `is_due`.
    pub async fn save(&self, storage: &Arc<UsageStorage>, is_due: bool) {
        let highest = {
            let mut seen = self.seen.lock();
            if !(seen.has_new_source || is_due && seen.has_new_version) {
                return;
            }
            (seen.has_new_source, seen.has_new_version) = (false, false);
            seen.highest.clone()
        };
        let saved = storage.blocking(move |storage| match storage.folder() {
            Some(folder) => folder.save(SEEN, &serde_json::to_vec(&highest)?),
            None => Ok(()),
        });
        if saved.await.is_err() {
            self.seen.lock().has_new_version = true;
        }
    }

    /// Forgets the days that are more than `keep` days old.
    pub fn prune(&self, today: Day, keep: u32) {
        let mut seen = self.seen.lock();
        for day in expired(seen.highest.keys().copied(), today, keep) {
            seen.highest.remove(&day);
        }
        seen.latest
            .retain(|day, _| day.saturating_add(keep) >= today);
    }
}

impl Seen {
    fn raise(&mut self, day: Day, versions: &Versions) {
        for (&source, &version) in versions {
            let highest = self
                .highest
                .entry(day)
                .or_default()
                .entry(source)
                .or_default();
            self.has_new_source |= *highest == 0;
            self.has_new_version |= *highest < version;
            *highest = version.max(*highest);
        }
    }
}
