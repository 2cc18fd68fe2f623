//! A report that is read a step at a time, so that its size does not decide its memory.
//!
//! This instance's own usage is read from its files and memory, and the other instances' from Redis.
//! No lock is held between steps, or while a file is scanned.

use std::collections::{BTreeMap, btree_map};
use std::ops::RangeInclusive;
use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

use super::instance_totals::Local;
use super::redis_replica::{Replica, has_lost};
use super::report_groups::{Groups, Key, Query};
use super::storage::{UsageStorage, redis_is_down};
use crate::store::redis::usage::Versions;
use crate::store::usage_rows::{Day, Totals};

/// The memory for one report's sums. It is enough for 100,000 tenants in one pass.
const MAX_GROUP_BYTES: usize = 20 << 20;
const ROWS_PER_STEP: usize = 256;

/// One row of a report. It has a day only in a daily report.
pub struct ReportRow {
    pub day: Option<Day>,
    pub key: Key,
    pub totals: Totals,
}

/// A usage report in progress, which yields its rows through [`Report::step`].
pub struct Report {
    /// The days for which Redis has lost usage that this instance cannot make up for.
    pub incomplete_days: Vec<Day>,
    local: Arc<Local>,
    storage: Arc<UsageStorage>,
    query: Arc<Query>,
    /// What Redis had of each day when the report began.
    versions: BTreeMap<Day, Versions>,
    /// The pass that is under way. `None` after the last.
    pass: Option<Pass>,
    /// The sums of the last pass that are not handed out yet, and their day.
    ready: (Option<Day>, btree_map::IntoIter<Key, Totals>),
    _turn: Option<OwnedSemaphorePermit>,
}

/// One reading of the days that are summed together: one day in a daily report, and otherwise all.
struct Pass {
    days: RangeInclusive<Day>,
    next_day: Day,
    groups: Groups,
}

impl Report {
    /// Starts a report. It fails at once if a file cannot be opened or Redis is down.
    pub(super) async fn open(
        local: Arc<Local>,
        replica: &Replica,
        storage: Arc<UsageStorage>,
        query: Query,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Result<Report, String> {
        let (days, reader) = (query.days.clone(), local.clone());
        let sources = storage.blocking(move |storage| {
            days.map(|day| Ok((day, reader.sources(storage, day)?)))
                .collect()
        });
        let sources: Vec<(Day, Vec<_>)> = sources.await?;
        let (mut versions, mut incomplete_days) = (BTreeMap::new(), Vec::new());
        if let Some(redis) = &storage.redis {
            replica.load(&storage).await;
            replica.deliver_outbox(&storage).await?;
            for (day, own) in sources {
                let highest = replica.highest(day);
                let now = replica.versions(redis, day).await?;
                if has_lost(&highest, &now, &own) {
                    incomplete_days.push(day);
                }
                versions.insert(day, now);
            }
        }
        let mut report = Report {
            incomplete_days,
            local,
            storage,
            query: Arc::new(query),
            versions,
            pass: None,
            ready: (None, BTreeMap::new().into_iter()),
            _turn: turn,
        };
        report.pass = report.pass_from(*report.query.days.start(), None);
        Ok(report)
    }

    /// The next rows, in order of day and then of key, or `None` at the end. A step that only reads
    /// a day gives no rows, which lets the caller show its client that the report is alive.
    ///
    /// It blocks while it reads files, so the caller must give the report a thread of its own.
    pub async fn step(&mut self) -> Result<Option<Vec<ReportRow>>, String> {
        let (day, sums) = &mut self.ready;
        if sums.len() > 0 {
            let rows = sums.take(ROWS_PER_STEP).map(|(key, totals)| ReportRow {
                day: *day,
                key,
                totals,
            });
            return Ok(Some(rows.collect()));
        }
        let Some(Pass {
            days,
            next_day,
            groups,
        }) = self.pass.take()
        else {
            return Ok(None);
        };
        let groups = self.read(next_day, groups).await?;
        if next_day < *days.end() {
            self.pass = Some(Pass {
                days,
                next_day: next_day + 1,
                groups,
            });
        } else {
            let (sums, after) = groups.finish();
            self.ready = (self.query.is_daily.then_some(next_day), sums.into_iter());
            let first = if after.is_some() {
                *days.start()
            } else {
                next_day + 1
            };
            self.pass = self.pass_from(first, after);
        }
        Ok(Some(Vec::new()))
    }

    fn pass_from(&self, first: Day, after: Option<Key>) -> Option<Pass> {
        let last = *self.query.days.end();
        (first <= last).then(|| Pass {
            days: first..=if self.query.is_daily { first } else { last },
            next_day: first,
            groups: Groups::new(self.query.clone(), after, MAX_GROUP_BYTES),
        })
    }

    /// Adds a day's rows to `groups`.
    async fn read(&self, day: Day, mut groups: Groups) -> Result<Groups, String> {
        let selection = self.query.selection();
        let own = self
            .local
            .read(&self.storage, day, &selection, &mut |row| groups.add(row));
        let own = own.map_err(|error| self.storage.describe(&error))?;
        let (Some(redis), Some(before)) = (&self.storage.redis, self.versions.get(&day)) else {
            return Ok(groups);
        };
        let mut now = redis.ledger.versions(day).await.map_err(redis_is_down)?;
        if now.keys().any(|source| !own.contains(source)) {
            let read = redis
                .ledger
                .read(day, &selection, &own, |row| groups.add(row));
            read.await.map_err(redis_is_down)?;
            now = redis.ledger.versions(day).await.map_err(redis_is_down)?;
        }
        if has_lost(before, &now, &own) {
            return Err("Redis lost usage while it was being read".to_owned());
        }
        Ok(groups)
    }
}
