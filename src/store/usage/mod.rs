//! Daily totals of what each API key, tenant and user has used, by route and model.
//!
//! ```text
//! journal --each second--> the day's file ----------------> Redis
//!                     \--> without a disk, totals in memory --^
//! ```
//!
//! | File | Its job |
//! |---|---|
//! | `journal`, `day_totals` | Totals in memory, and their caps |
//! | `day_file`, `folder` | Totals on disk |
//! | `instance_totals` | Moves this instance's rows between those, so that each is in one place |
//! | `redis_replica` | Copies them to Redis, and notices what Redis has lost |
//! | `maintenance` | Compacts, restores and prunes in the background |
//! | `report`, `report_groups` | `weir usage` |
//! | `period_totals_cache` | `respond: usage` |

mod day_file;
mod day_totals;
mod folder;
mod instance_totals;
mod maintenance;
mod period_totals_cache;
mod redis_replica;
mod report;
mod report_groups;
mod storage;
#[cfg(test)]
mod tests;
mod write_buffer;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::{error, info, warn};

use super::redis::usage::Versions;
pub use super::usage_rows::{Counts, Day, Payer, Totals, date_of, day_at, day_of};
use super::{Memory, Unsaved};
use crate::limit::Time;
use instance_totals::Local;
use maintenance::Maintenance;
use period_totals_cache::Periods;
use redis_replica::Replica;
pub use report::{Report, ReportRow};
pub use report_groups::{Column, Query};
pub use storage::UsageStorage;
pub use write_buffer::Entry;

/// Reports of more than one payer that may run at once, and how long another waits for its turn.
const REPORTS_AT_ONCE: usize = 2;
const REPORT_QUEUE_TIMEOUT: Duration = Duration::from_secs(30);

/// How often new usage is written to disk while Redis is being waited for.
const WRITE_WHILE_WAITING: Duration = Duration::from_millis(500);

/// The entry point for recording, storing and reporting usage. It lasts as long as the process.
pub struct Ledger {
    is_on: AtomicBool,
    /// The storage that was last configured. It is kept so that pending usage is stored even if `usage` is
    /// removed from the config.
    storage: ArcSwapOption<UsageStorage>,
    local: Arc<Local>,
    replica: Arc<Replica>,
    /// Locked while usage is being stored or handed over.
    storing: tokio::sync::Mutex<()>,
    /// Locked while a round of maintenance runs.
    maintenance_state: Arc<tokio::sync::Mutex<Maintenance>>,
    reports: Arc<Semaphore>,
    periods: Periods,
    failure: parking_lot::Mutex<Option<String>>,
}

impl Default for Ledger {
    fn default() -> Ledger {
        Ledger {
            is_on: AtomicBool::new(false),
            storage: ArcSwapOption::empty(),
            local: Arc::default(),
            replica: Arc::default(),
            storing: tokio::sync::Mutex::default(),
            maintenance_state: Arc::default(),
            reports: Arc::new(Semaphore::new(REPORTS_AT_ONCE)),
            periods: Periods::default(),
            failure: parking_lot::Mutex::default(),
        }
    }
}

impl Ledger {
    pub fn configure(&self, storage: Option<UsageStorage>) {
        let is_on = storage.is_some();
        if let Some(storage) = storage {
            self.storage.store(Some(Arc::new(storage)));
        }
        self.is_on.store(is_on, Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn add(&self, entry: Entry<'_>, wall: Time) {
        if self.is_on() && entry.payers.iter().any(Option::is_some) {
            self.local.journal.add(day_of(wall), &entry);
        }
    }

    /// Gives what this process could not store to the one that has taken over from it.
    pub async fn hand_over(&self, memory: &Memory) {
        let _storing = self.storing.lock().await;
        self.local
            .hand_over(|text| memory.hand_over(Unsaved::Usage(text)));
    }

    /// Takes in what the process before this one could not store.
    pub fn adopt(&self, text: &str) {
        if let Err(cause) = self.local.adopt(text) {
            error!(
                "the usage that the old process could not store is lost, since it cannot be read: {cause}"
            );
        }
    }

    /// The error that keeps some usage in memory alone, for as long as it does.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    /// Stores what has been added. It fails if some usage is then in memory alone. A failure is
    /// logged when it starts and when it ends.
    pub async fn store(&self, wall: Time) -> Result<(), String> {
        let Some(storage) = self.storage.load_full() else {
            return Ok(());
        };
        let _storing = self.storing.lock().await;
        let today = day_of(wall);
        let written = self.write(&storage).await;
        let pushed = self.push(&storage, today).await;
        self.start_maintenance(storage, today);
        let stored = written
            .and(pushed)
            .map_err(|cause| format!("cannot store usage, so it waits in memory: {cause}"));
        let earlier = std::mem::replace(&mut *self.failure.lock(), stored.clone().err());
        match (&stored, earlier) {
            (Err(failure), None) => warn!("{failure}"),
            (Ok(()), Some(_)) => info!("usage is stored again"),
            _ => {}
        }
        stored
    }

    async fn write(&self, storage: &Arc<UsageStorage>) -> Result<(), String> {
        let local = self.local.clone();
        storage.blocking(move |storage| local.write(storage)).await
    }

    /// Sends the totals that are in memory to Redis. This fails only if totals that have no file are left
    /// unsent, since a file can be sent at any later time.
    async fn push(&self, storage: &Arc<UsageStorage>, today: Day) -> Result<(), String> {
        let local = self.local.clone();
        let days = storage
            .blocking(move |storage| Ok(local.open_days(storage, today)))
            .await?;
        let mut confirmed = Versions::new();
        let pushed = {
            let mut push = pin!(
                self.replica
                    .push(&self.local, storage, &days, &mut confirmed)
            );
            loop {
                match timeout(WRITE_WHILE_WAITING, &mut push).await {
                    Ok(pushed) => break pushed,
                    // The next `store` meets the same error, and reports it.
                    Err(_) => drop(self.write(storage).await),
                }
            }
        };
        if pushed.is_err() {
            self.replica.is_in_doubt.store(true, Relaxed);
        }
        let local = self.local.clone();
        let has_unsent = storage
            .blocking(move |_| Ok(local.settle(&confirmed, today)))
            .await?;
        if has_unsent { pushed } else { Ok(()) }
    }

    /// Starts a round of maintenance, unless the last one is still running.
    fn start_maintenance(&self, storage: Arc<UsageStorage>, today: Day) {
        if self.is_on()
            && let Ok(mut maintenance_state) = self.maintenance_state.clone().try_lock_owned()
        {
            let replica = self.replica.clone();
            tokio::spawn(async move { maintenance_state.round(&replica, &storage, today).await });
        }
    }

    /// Returns when the round of maintenance that is running has ended.
    #[cfg(test)]
    pub async fn finish_maintenance(&self) {
        drop(self.maintenance_state.lock().await);
    }

    /// Starts a report of all that is stored, and of what this instance has yet to store.
    pub async fn report(&self, mut query: Query, wall: Time) -> Result<Report, String> {
        let storage = self.storage()?;
        let kept = storage.kept_days(day_of(wall));
        query.days = *kept.start().max(query.days.start())..=*kept.end().min(query.days.end());
        let mut turn = None;
        if query.selection().name.is_none() {
            let waited = timeout(REPORT_QUEUE_TIMEOUT, self.reports.clone().acquire_owned()).await;
            turn = waited
                .map_err(|_| {
                    format!("{REPORTS_AT_ONCE} other reports are running; try again later")
                })?
                .ok();
        }
        Report::open(self.local.clone(), &self.replica, storage, query, turn).await
    }

    /// One payer's totals from the day `first` until now. Earlier days may be a few seconds stale.
    pub async fn period(
        &self,
        payer: Payer,
        name: &str,
        first: Day,
        wall: Time,
    ) -> Result<Totals, String> {
        let storage = self.storage()?;
        let first = first.max(*storage.kept_days(day_of(wall)).start());
        let payer = (payer, write_buffer::stored_name(name));
        self.periods
            .read(&self.local, &storage, payer, first, wall)
            .await
    }

    /// One payer's totals over all the days that are kept, with what is not stored yet.
    #[cfg(test)]
    pub async fn totals_of(&self, payer: Payer, name: &str, wall: Time) -> Result<Totals, String> {
        let storage = self.storage()?;
        let selection = super::usage_rows::Selection {
            payer,
            name: Some(write_buffer::stored_name(name).to_owned()),
        };
        period_totals_cache::sum(
            &self.local,
            &storage,
            &selection,
            storage.kept_days(day_of(wall)),
        )
        .await
    }

    fn storage(&self) -> Result<Arc<UsageStorage>, String> {
        let storage = self.storage.load_full().filter(|_| self.is_on());
        storage.ok_or_else(|| "the config has no `usage`".to_owned())
    }
}
