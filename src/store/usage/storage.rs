//! Where usage is kept.

use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use super::day_file::{Format, Snapshot};
use super::folder::Folder;
use crate::store::usage_rows::Day;
use crate::store::{RedisStore, Unavailable};

/// Where totals are kept, and for how many days.
pub struct UsageStorage {
    pub days: u32,
    pub folder: Option<PathBuf>,
    pub redis: Option<Arc<RedisStore>>,
}

impl UsageStorage {
    /// The days whose usage is kept. Tomorrow is among them, since another instance's clock may be ahead.
    pub(super) fn kept_days(&self, today: Day) -> RangeInclusive<Day> {
        today.saturating_sub(self.days)..=today + 1
    }

    pub(super) fn folder(&self) -> Option<Folder<'_>> {
        self.folder.as_deref().map(Folder)
    }

    /// Opens a day's file. Returns `None` if there is no folder, or no such file in it.
    pub(super) fn open(&self, day: Day, format: Format) -> io::Result<Option<Snapshot>> {
        self.folder()
            .map_or(Ok(None), |folder| folder.open(day, format))
    }

    /// Runs `work` on a thread that may block. An error names the folder.
    pub(super) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&UsageStorage) -> io::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let storage = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&storage)).await;
        done.unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| self.describe(&error))
    }

    /// An error from the folder, with the folder's path.
    pub(super) fn describe(&self, error: &io::Error) -> String {
        match &self.folder {
            Some(path) => format!("{}: {error}", path.display()),
            None => error.to_string(),
        }
    }
}

pub(super) fn redis_is_down(_: Unavailable) -> String {
    "Redis is down".to_owned()
}
