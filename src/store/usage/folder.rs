//! The `usage` folder in `state_dir`: appending to day files, compacting them and removing them.
//!
//! Two processes write here during an upgrade, so each change is made under a lock on the folder.
//! Nothing that takes long holds that lock. An append that fails is undone, so it can be repeated.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::day_file::{Format, Heading, Section, Snapshot};
use super::day_totals::{Accounts, DayTotals, new_source};
use crate::atomic_file::{self, DRAFT_PREFIX, Draft};
use crate::store::usage_rows::{Batch, Day, Row, date_of, day_at, expired};

/// The file of batches that version 1 could not send to Redis.
const OUTBOX: &str = "outbox.jsonl";

/// The path of the `usage` folder, with the operations on its files.
#[derive(Clone, Copy)]
pub(super) struct Folder<'a>(pub &'a Path);

impl Folder<'_> {
    pub fn open(self, day: Day, format: Format) -> io::Result<Option<Snapshot>> {
        self.open_path(&self.day_path(day, format), format)
    }

    /// Appends to a day's file, which is created if need be, and waits until the rows are on disk.
    pub fn append(self, day: Day, accounts: &Accounts) -> io::Result<()> {
        let mut text = Vec::new();
        for row in accounts.rows() {
            Format::V2.write(&mut text, row)?;
        }
        let path = self.day_path(day, Format::V2);
        let _lock = self.lock()?;
        if Snapshot::open(&path, Format::V2)?.is_none() {
            let heading = Heading {
                version: Format::V2 as u32,
                source: new_source(),
                ..Heading::default()
            };
            atomic_file::write(&path, &serde_json::to_vec(&heading)?)?;
        }
        let mut file = OpenOptions::new().append(true).open(path)?;
        let before = file.metadata()?.len();
        file.write_all(&text)
            .and_then(|()| file.sync_data())
            .inspect_err(|_| drop(file.set_len(before)))
    }

    /// Replaces a day's file with one in which the rows of `snapshot` are summed and sorted. What
    /// was appended after the snapshot becomes the new file's tail.
    pub fn compact(self, day: Day, snapshot: &Snapshot) -> io::Result<()> {
        let mut totals = DayTotals::default();
        snapshot.update(&mut totals)?;
        let mut rows: Vec<Row<'_>> = totals.accounts.rows().collect();
        rows.sort_unstable_by_key(|row| (row.payer, row.name));
        let mut text = Vec::new();
        for row in rows {
            snapshot.format.write(&mut text, row)?;
        }
        let heading = Heading {
            version: snapshot.format as u32,
            summed: text.len() as u64,
            sorted: true,
            source: snapshot.heading.source,
            appended: snapshot.version(),
        };
        let mut draft = Draft::new(self.0)?;
        draft.file().write_all(&serde_json::to_vec(&heading)?)?;
        draft.file().write_all(&text)?;
        // Most of the wait for the disk comes before the lock is taken.
        draft.file().sync_all()?;

        let path = self.day_path(day, snapshot.format);
        let _lock = self.lock()?;
        let current = path.metadata()?;
        // The other process in an upgrade has compacted it meanwhile.
        if current.ino() != snapshot.file.metadata()?.ino() {
            return Ok(());
        }
        let mut tail = Section {
            file: &snapshot.file,
            range: snapshot.length..current.len(),
        };
        io::copy(&mut tail, draft.file())?;
        draft.commit(&path)
    }

    /// Removes the days that are more than `keep` days old, and drafts that a crash has left.
    pub fn prune(self, today: Day, keep: u32) -> io::Result<()> {
        let _lock = self.lock()?;
        let names: Vec<String> = fs::read_dir(self.0)?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        let day_of = |name: &String| {
            let stem = name.strip_suffix(".jsonl")?;
            Some(day_at(
                stem.strip_suffix(".v2").unwrap_or(stem).parse().ok()?,
            ))
        };
        let old = expired(names.iter().filter_map(day_of), today, keep);
        names
            .iter()
            .filter(|name| {
                name.starts_with(DRAFT_PREFIX) || day_of(name).is_some_and(|day| old.contains(&day))
            })
            .try_for_each(|name| fs::remove_file(self.0.join(name)))
    }

    /// Replaces a small file in one step.
    pub fn save(self, name: &str, content: &[u8]) -> io::Result<()> {
        let _lock = self.lock()?;
        atomic_file::write(&self.0.join(name), content)
    }

    /// Passes each batch of a version 1 outbox to `send`, and removes the outbox if all are sent.
    /// Returns whether there was one.
    pub fn deliver_outbox(self, mut send: impl FnMut(&Batch) -> bool) -> io::Result<bool> {
        let path = self.0.join(OUTBOX);
        let Some(outbox) = self.open_path(&path, Format::V1)? else {
            return Ok(false);
        };
        let mut is_sent = true;
        outbox.lines(outbox.sorted().start..outbox.length, |line| {
            is_sent = serde_json::from_slice(line)
                .ok()
                .is_none_or(|batch| send(&batch));
            if is_sent {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        if !is_sent {
            return Err(io::Error::other("Redis is down"));
        }
        let _lock = self.lock()?;
        // If the old process has added to it, it is sent again later. Redis adds each batch once.
        let sent = (outbox.file.metadata()?.ino(), outbox.length);
        if path
            .metadata()
            .is_ok_and(|file| (file.ino(), file.len()) == sent)
        {
            fs::remove_file(path)?;
        }
        Ok(true)
    }

    fn open_path(self, path: &Path, format: Format) -> io::Result<Option<Snapshot>> {
        if !path.try_exists().or_else(absent_if_no_folder)? {
            return Ok(None);
        }
        let lock = File::open(self.0)?;
        lock.lock_shared()?;
        Snapshot::open(path, format)
    }

    /// Locks the folder, which is created if need be, until the result is dropped.
    fn lock(self) -> io::Result<File> {
        atomic_file::create_private_folder(self.0)?;
        let handle = File::open(self.0)?;
        handle.lock()?;
        Ok(handle)
    }

    fn day_path(self, day: Day, format: Format) -> PathBuf {
        let date = date_of(day);
        self.0.join(match format {
            Format::V1 => format!("{date}.jsonl"),
            Format::V2 => format!("{date}.v2.jsonl"),
        })
    }
}

/// Treats a day's file as absent if there is a plain file in the folder's place. That stops writing, but what
/// waits in memory can still be read.
fn absent_if_no_folder(error: io::Error) -> io::Result<bool> {
    if error.kind() == io::ErrorKind::NotADirectory {
        Ok(false)
    } else {
        Err(error)
    }
}
