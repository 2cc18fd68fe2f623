//! Lines of JSON, kept by day for a week, with a cap on each day's size.
//!
//! With a folder, each day is a file that only grows, so an old and a new process can both append to it during
//! an upgrade. Lines stay in memory until they are written. Without a folder they stay there for good.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::atomic_file;
use crate::store::usage::{Day, date_of, day_at};

/// A day is kept for this many days after its end.
pub const DAYS_KEPT: Day = 7;

pub struct Journal {
    /// What follows the date in a file's name. It has the format's version.
    suffix: &'static str,
    /// It is held during reads and writes, so that a reader never misses a line on its way to the disk.
    folder: Mutex<Option<PathBuf>>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    unwritten: BTreeMap<Day, String>,
    /// The bytes that each day has outside of `unwritten`.
    written: BTreeMap<Day, usize>,
}

impl Journal {
    pub fn new(suffix: &'static str) -> Journal {
        Journal {
            suffix,
            folder: Mutex::default(),
            memory: Mutex::default(),
        }
    }

    /// Adds whole lines, unless the day would then have over `max_bytes`. It never waits for the disk.
    pub fn append(&self, day: Day, lines: &str, max_bytes: usize) -> bool {
        let memory = &mut *self.memory.lock();
        let written = memory.written.get(&day).copied().unwrap_or(0);
        let unwritten = memory.unwritten.entry(day).or_default();
        let fits = written + unwritten.len() + lines.len() <= max_bytes;
        if fits {
            unwritten.push_str(lines);
        }
        fits
    }

    pub fn has_unwritten(&self) -> bool {
        self.memory
            .lock()
            .unwritten
            .values()
            .any(|text| !text.is_empty())
    }

    /// Removes and returns the lines that are only in memory.
    pub fn take_unwritten(&self) -> BTreeMap<Day, String> {
        let _no_write = self.folder.lock();
        std::mem::take(&mut self.memory.lock().unwritten)
    }

    /// Keeps the lines in `folder` from now on, and drops the days that are too old.
    pub fn maintain(&self, folder: Option<&Path>, today: Day) {
        let mut current = self.folder.lock();
        *current = folder.map(Path::to_owned);
        let is_kept = |day: Day| day + DAYS_KEPT >= today;
        let mut written = BTreeMap::new();
        let entries = folder.and_then(|folder| fs::read_dir(folder).ok());
        for entry in entries.into_iter().flatten().flatten() {
            let name = entry.file_name();
            let date = name
                .to_str()
                .and_then(|name| name.strip_suffix(self.suffix));
            match date.and_then(|date| date.parse().ok()).map(day_at) {
                Some(day) if is_kept(day) => {
                    written.insert(day, entry.metadata().map_or(0, |file| file.len() as usize));
                }
                Some(_) => drop(fs::remove_file(entry.path())),
                None => {}
            }
        }
        let mut memory = self.memory.lock();
        memory.written = written;
        memory.unwritten.retain(|day, _| is_kept(*day));
    }

    /// Moves the lines in memory to their files. After an error they are still in memory.
    pub fn write(&self) -> io::Result<()> {
        let folder = self.folder.lock();
        let Some(folder) = folder.as_deref() else {
            return Ok(());
        };
        let days = self.memory.lock().unwritten.clone();
        for (day, text) in days.into_iter().filter(|(_, text)| !text.is_empty()) {
            atomic_file::create_private_folder(folder)?;
            let size = append_to(&self.path(folder, day), &text)?;
            let mut memory = self.memory.lock();
            memory.written.insert(day, size);
            if let Some(unwritten) = memory.unwritten.get_mut(&day) {
                *unwritten = unwritten.split_off(text.len());
            }
        }
        Ok(())
    }

    /// All the lines of one day. After a crash, one of them may be incomplete.
    pub fn read(&self, day: Day) -> io::Result<String> {
        let folder = self.folder.lock();
        let mut text = match folder
            .as_deref()
            .map(|folder| fs::read(self.path(folder, day)))
        {
            Some(Ok(bytes)) => String::from_utf8_lossy(&bytes).into_owned() + "\n",
            Some(Err(error)) if !is_absent(&error) => return Err(error),
            _ => String::new(),
        };
        text += self
            .memory
            .lock()
            .unwritten
            .get(&day)
            .map_or("", String::as_str);
        Ok(text)
    }

    fn path(&self, folder: &Path, day: Day) -> PathBuf {
        folder.join(format!("{}{}", date_of(day), self.suffix))
    }
}

/// Whether the error says that there is no such file.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
    )
}

/// Appends all of `text` or none of it, and returns the file's new size.
fn append_to(path: &Path, text: &str) -> io::Result<usize> {
    let mut options = File::options();
    let mut file = options
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    let size = file.metadata()?.len();
    let mut last = [b'\n'];
    if size > 0 {
        file.read_exact_at(&mut last, size - 1)?;
    }
    // A crash may have left half a line, which must not swallow the next one.
    let text = [if last == [b'\n'] { "" } else { "\n" }, text].concat();
    file.write_all(text.as_bytes())
        .inspect_err(|_| drop(file.set_len(size)))?;
    Ok(size as usize + text.len())
}
