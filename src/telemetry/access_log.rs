//! The access log: one JSON object a line, written by a thread of its own.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntCounter;
use tracing::warn;

use super::Record;
use super::access_line::Line;
use super::log::Throttle;
use super::log_writer::LogWriter;
use crate::clock;

/// Bytes that may wait for the disk. Further lines are dropped and counted.
const MAX_BACKLOG: usize = 8 << 20;
/// Under `access: refused`, lines in one second.
const SAMPLE: u64 = 100;

pub struct AccessLog {
    writer: Arc<LogWriter>,
    next_destination: Arc<Mutex<Option<Destination>>>,
    /// The current second above 20 bits, and the lines written in it below.
    sampled: AtomicU64,
    unsampled: AtomicU64,
}

/// A file, or else standard output.
#[derive(Default)]
pub struct Destination(Option<(PathBuf, File)>);

impl Destination {
    pub fn open(path: Option<&Path>) -> Result<Destination, String> {
        let Some(path) = path else {
            return Ok(Destination(None));
        };
        let file = append(path)
            .map_err(|error| format!("cannot open the access log {}: {error}", path.display()))?;
        Ok(Destination(Some((path.to_owned(), file))))
    }

    /// Follows a rotation: a file that was renamed or removed is made anew.
    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        let Some((path, file)) = &mut self.0 else {
            return io::stdout().write_all(lines);
        };
        if path.metadata().map(|named| named.ino()).ok() != Some(file.metadata()?.ino()) {
            *file = append(path)?;
        }
        file.write_all(lines)
    }
}

fn append(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o640)
        .open(path)
}

impl AccessLog {
    pub(super) fn start(dropped: IntCounter) -> io::Result<AccessLog> {
        let next_destination = Arc::<Mutex<Option<Destination>>>::default();
        let next = next_destination.clone();
        let mut destination = Destination::default();
        let warnings = Throttle::new();
        let write = move |lines: &[u8]| {
            if let Some(next) = next.lock().take() {
                destination = next;
            }
            let written = destination.write(lines);
            if let Err(error) = &written
                && warnings.allows(Duration::from_secs(60), clock::now())
            {
                warn!("cannot write the access log, so lines are dropped: {error}");
            }
            // Lets lines gather, so that a busy gateway makes few writes and few wake-ups.
            std::thread::sleep(Duration::from_millis(10));
            written
        };
        let writer = LogWriter::start("access-log", MAX_BACKLOG, dropped, write)?;
        Ok(AccessLog {
            writer,
            next_destination,
            sampled: AtomicU64::new(0),
            unsampled: AtomicU64::new(0),
        })
    }

    pub fn send_to(&self, destination: Destination) {
        *self.next_destination.lock() = Some(destination);
    }

    /// Waits a moment for the backlog to be written.
    pub fn flush(&self) {
        self.writer.flush(Duration::from_secs(2));
    }

    /// True for the first requests of each second. The rest are counted into the next line that is
    /// written.
    pub(super) fn is_sampled(&self, request: &Record<'_>) -> bool {
        let second = (request.started + request.duration).as_secs();
        let next = |state: u64| {
            if state >> 20 < second {
                Some(second << 20 | 1)
            } else {
                (state % (1 << 20) < SAMPLE).then_some(state + 1)
            }
        };
        let is_sampled = self.sampled.fetch_update(Relaxed, Relaxed, next).is_ok();
        if !is_sampled {
            self.unsampled.fetch_add(1, Relaxed);
        }
        is_sampled
    }

    pub(super) fn write(&self, mut line: Line<'_>) {
        line.unlogged = (self.unsampled.load(Relaxed) > 0).then(|| self.unsampled.swap(0, Relaxed));
        let mut text = Vec::with_capacity(384);
        serde_json::to_writer(&mut text, &line).expect("text and numbers can always be written");
        // JSON leaves the C1 controls as they are, and some terminals obey them.
        if let Some(unescaped) = std::str::from_utf8(&text)
            .ok()
            .filter(|text| text.contains(char::is_control))
        {
            let escape = |letter: char| {
                if letter.is_control() {
                    format!("\\u{:04x}", u32::from(letter))
                } else {
                    letter.into()
                }
            };
            text = unescaped
                .chars()
                .map(escape)
                .collect::<String>()
                .into_bytes();
        }
        text.push(b'\n');
        self.writer.push(&text);
    }
}
