//! This instance's own usage, on its way from the journal to a day file, or to [`DayTotals`] in memory if
//! there is no disk for it.
//!
//! Each row is in exactly one of the journal, `unwritten`, a day file and diskless totals. Rows move only
//! under the lock on [`LocalState`], so a reader that holds it sees each row once. All that takes that lock
//! may block.

use std::collections::BTreeMap;
use std::io;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::day_file::{Format, Snapshot};
use super::day_totals::{Accounts, DayTotals, new_source};
use super::folder::Folder;
use super::storage::UsageStorage;
use super::write_buffer::Journal;
use crate::store::redis::usage::{Changes, Versions};
use crate::store::usage_rows::{Day, Row, Selection, Source};

/// This instance's usage: the journal that requests add to, and the totals that it is moved into.
#[derive(Default)]
pub(super) struct Local {
    pub journal: Journal,
    state: Mutex<LocalState>,
    /// What the process before this one has handed over, until it is taken into `state`.
    adopted: Mutex<Vec<Unstored>>,
}

/// This instance's rows that have left the journal.
#[derive(Default)]
struct LocalState {
    /// Rows that neither the disk nor Redis could take yet.
    unwritten: BTreeMap<Day, Accounts>,
    /// The content of the day files that are being appended to.
    files: BTreeMap<Day, DayTotals>,
    diskless: Vec<Diskless>,
}

/// Usage that goes to Redis without a file: there is no `state_dir`, or its disk is full.
#[derive(Serialize, Deserialize)]
struct Diskless {
    day: Day,
    totals: DayTotals,
    /// The version that Redis was last known to have.
    in_redis: u64,
}

/// The usage that is in memory alone, as a process hands it to its successor.
#[derive(Serialize, Deserialize)]
struct Unstored {
    unwritten: BTreeMap<Day, Accounts>,
    diskless: Vec<Diskless>,
}

impl Local {
    /// Moves the journal's rows to the day files, or else to diskless totals for Redis. Rows that can go to
    /// neither stay in memory, and the error says why.
    pub fn write(&self, storage: &UsageStorage) -> io::Result<()> {
        let state = &mut *self.state.lock();
        self.collect(state);
        let is_redis_up = storage
            .redis
            .as_ref()
            .is_some_and(|redis| redis.outage().is_none());
        let mut outcome = Ok(());
        for (day, accounts) in std::mem::take(&mut state.unwritten) {
            let written = match storage.folder() {
                Some(folder) => state.append(folder, day, &accounts),
                None => Err(io::Error::other(
                    "Redis is down, and there is no `state_dir`",
                )),
            };
            match written {
                Ok(()) => {}
                Err(_) if is_redis_up => state.add_diskless(day, &accounts),
                Err(error) => {
                    state.unwritten.insert(day, accounts);
                    outcome = Err(error);
                }
            }
        }
        outcome
    }

    /// Passes this instance's rows for a day to `found`. Returns their sources, which the caller
    /// must skip in Redis.
    pub fn read(
        &self,
        storage: &UsageStorage,
        day: Day,
        selection: &Selection,
        found: &mut impl FnMut(Row<'_>),
    ) -> io::Result<Vec<Source>> {
        let mut state = self.state.lock();
        let mut file = storage.open(day, Format::V2)?;
        let sources = state.sources(day, file.as_ref());
        if selection.name.is_none() {
            self.collect(&mut state);
        } else {
            self.take_adopted(&mut state);
            self.journal.read(day, selection, found);
            // The tail of a file that is being appended to is long, so its totals in memory are faster to
            // read.
            if let Some(totals) = state.files.get_mut(&day)
                && let Some(file) = file.take()
            {
                file.update(totals)?;
                totals.accounts.read(selection, found);
            }
        }
        let diskless = state.diskless_of(day).map(|totals| &totals.accounts);
        for accounts in diskless.chain(state.unwritten.get(&day)) {
            accounts.read(selection, found);
        }
        drop(state);
        for file in [file, storage.open(day, Format::V1)?].into_iter().flatten() {
            file.read(selection, found)?;
        }
        Ok(sources)
    }

    /// The sources that [`Local::read`] would return. It fails if a file cannot be opened.
    pub fn sources(&self, storage: &UsageStorage, day: Day) -> io::Result<Vec<Source>> {
        storage.open(day, Format::V1)?;
        let file = storage.open(day, Format::V2)?;
        Ok(self.state.lock().sources(day, file.as_ref()))
    }

    /// Loads today's file, if there is one, and lists the days that have totals in memory.
    pub fn open_days(&self, storage: &UsageStorage, today: Day) -> Vec<Day> {
        let mut state = self.state.lock();
        // Whoever appends to the file or reads it reports its errors.
        if let Ok(Some(file)) = storage.open(today, Format::V2) {
            let _ = file.update(state.files.entry(today).or_default());
        }
        let diskless = state.diskless.iter().map(|diskless| diskless.day);
        let mut days: Vec<Day> = state.files.keys().copied().chain(diskless).collect();
        days.sort_unstable();
        days.dedup();
        days
    }

    /// The changes to a day's totals that Redis lacks, if it has `versions`.
    pub fn changes(&self, storage: &UsageStorage, day: Day, versions: &Versions) -> Vec<Changes> {
        let in_redis = |totals: &DayTotals| versions.get(&totals.source).copied().unwrap_or(0);
        let state = &mut *self.state.lock();
        let mut changes = Vec::new();
        if let Some(totals) = state.files.get_mut(&day)
            && let Ok(Some(file)) = storage.open(day, Format::V2)
            && file.update(totals).is_ok()
        {
            changes.extend(totals.changes(day, in_redis(totals)));
        }
        for diskless in state
            .diskless
            .iter_mut()
            .filter(|diskless| diskless.day == day)
        {
            diskless.in_redis = in_redis(&diskless.totals);
            changes.extend(diskless.totals.changes(day, diskless.in_redis));
        }
        changes
    }

    /// Records the versions that Redis has confirmed, and frees the stored totals of every day but today.
    /// Returns whether some totals in memory are still the only copy of their rows.
    pub fn settle(&self, confirmed: &Versions, today: Day) -> bool {
        let mut state = self.state.lock();
        state.files.retain(|&day, _| day == today);
        for diskless in &mut state.diskless {
            diskless.in_redis = *confirmed
                .get(&diskless.totals.source)
                .unwrap_or(&diskless.in_redis);
        }
        state
            .diskless
            .retain(|diskless| diskless.day == today || diskless.is_unsent());
        state.diskless.iter().any(Diskless::is_unsent)
    }

    /// Offers all that is in memory alone to `send`, and forgets it if `send` returns true.
    pub fn hand_over(&self, send: impl FnOnce(String) -> bool) {
        let state = &mut *self.state.lock();
        self.collect(state);
        let unstored = Unstored {
            unwritten: std::mem::take(&mut state.unwritten),
            diskless: state
                .diskless
                .extract_if(.., |diskless| diskless.is_unsent())
                .collect(),
        };
        let is_empty = unstored.unwritten.is_empty() && unstored.diskless.is_empty();
        if !is_empty && !serde_json::to_string(&unstored).is_ok_and(send) {
            state.unwritten = unstored.unwritten;
            state.diskless.extend(unstored.diskless);
        }
    }

    /// Takes in the text from [`Local::hand_over`]. It does not block.
    pub fn adopt(&self, text: &str) -> serde_json::Result<()> {
        let unstored = serde_json::from_str(text)?;
        self.adopted.lock().push(unstored);
        Ok(())
    }

    /// Empties the journal into `unwritten`.
    fn collect(&self, state: &mut LocalState) {
        self.take_adopted(state);
        state.add_unwritten(self.journal.take());
    }

    fn take_adopted(&self, state: &mut LocalState) {
        let adopted = std::mem::take(&mut *self.adopted.lock());
        for unstored in adopted {
            state.add_unwritten(unstored.unwritten);
            state.diskless.extend(unstored.diskless);
        }
    }
}

impl LocalState {
    fn add_unwritten(&mut self, days: BTreeMap<Day, Accounts>) {
        if self.unwritten.is_empty() {
            self.unwritten = days;
            return;
        }
        for (day, accounts) in days {
            let mut sums = self.unwritten.remove(&day).unwrap_or_default();
            // The caps are for all days together, so that an outage of any length has a bound.
            let other_days = self.unwritten.values().map(Accounts::row_count).sum();
            accounts
                .rows()
                .for_each(|row| sums.add_capped(row, None, other_days));
            self.unwritten.insert(day, sums);
        }
    }

    fn append(&mut self, folder: Folder<'_>, day: Day, accounts: &Accounts) -> io::Result<()> {
        let totals = self.files.entry(day).or_default();
        if let Some(file) = folder.open(day, Format::V2)? {
            file.update(totals)?;
        }
        folder.append(day, &accounts.capped_for(&totals.accounts))
    }

    fn add_diskless(&mut self, day: Day, accounts: &Accounts) {
        let index = self
            .diskless
            .iter()
            .position(|diskless| diskless.day == day)
            .unwrap_or_else(|| {
                let totals = DayTotals {
                    source: new_source(),
                    ..DayTotals::default()
                };
                self.diskless.push(Diskless {
                    day,
                    totals,
                    in_redis: 0,
                });
                self.diskless.len() - 1
            });
        let totals = &mut self.diskless[index].totals;
        totals.version += 1;
        for row in accounts.capped_for(&totals.accounts).rows() {
            totals.accounts.add(row, totals.version);
        }
    }

    fn diskless_of(&self, day: Day) -> impl Iterator<Item = &DayTotals> {
        self.diskless
            .iter()
            .filter(move |diskless| diskless.day == day)
            .map(|diskless| &diskless.totals)
    }

    fn sources(&self, day: Day, file: Option<&Snapshot>) -> Vec<Source> {
        let diskless = self.diskless_of(day).map(|totals| totals.source);
        diskless
            .chain(file.map(|file| file.heading.source))
            .collect()
    }
}

impl Diskless {
    fn is_unsent(&self) -> bool {
        self.in_redis < self.totals.version
    }
}
