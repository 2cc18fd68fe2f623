//! Reads logs as one stream of requests in order of time.
//!
//! A load balancer writes a small file every few minutes, so there may be thousands. Weir first finds the
//! time at which each file starts. It then opens a file only when the stream reaches that time, and
//! closes it at its end.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};

use super::formats::LogFormat;
use super::log_file::{DISORDER, LogFile, Reading, Unreadable, regular_size, source};
use super::record::Record;
use crate::limit::Time;

/// Lines that are held to be put in order, divided among the open files. In a denser log, less disorder
/// is mended.
const MAX_HELD: usize = 250_000;
/// Open files that keep a descriptor. Any others are opened anew for each read.
const MAX_DESCRIPTORS: usize = 32;

/// The logs that a command was given.
pub struct Input {
    pub paths: Vec<PathBuf>,
    pub format: Option<Arc<LogFormat>>,
}

pub struct Logs<'i> {
    input: &'i Input,
    /// The start and the index of each file that has not been opened yet. The earliest is last.
    waiting: Vec<(Time, usize)>,
    /// By the time of its next request, and then by its index.
    open: BTreeMap<(Time, usize), Box<LogFile>>,
    /// The first file that turned out to have no request, and to be in no known format.
    unreadable: Option<Unreadable>,
    has_request: bool,
    progress: ProgressBar,
    reading: Reading,
    clock: Time,
}

fn cannot_read(name: impl std::fmt::Display, error: io::Error) -> String {
    format!("cannot read {name}: {error}")
}

impl Input {
    fn open(
        &self,
        file: usize,
        may_hold_descriptor: bool,
        progress: &ProgressBar,
    ) -> Result<LogFile, String> {
        let path = &self.paths[file];
        source(path, may_hold_descriptor)
            .and_then(|source| {
                LogFile::new(
                    path.display().to_string(),
                    file,
                    source,
                    self.format.clone(),
                    progress,
                )
            })
            .map_err(|error| cannot_read(path.display(), error))
    }

    /// The time of a file's earliest request. A pipe cannot be read twice, and a single file need not be, so
    /// these count as starting at once.
    fn start_of(&self, file: usize) -> Result<Time, String> {
        if self.paths.len() == 1 || regular_size(&self.paths[file]).is_none() {
            return Ok(Time::EPOCH);
        }
        let mut log = self.open(file, true, &ProgressBar::hidden())?;
        log.fill(MAX_HELD, &mut Reading::default())
            .map_err(|error| cannot_read(&log.name, error))?;
        Ok(log.earliest().unwrap_or(Time::EPOCH))
    }
}

impl<'i> Logs<'i> {
    pub fn open(input: &'i Input) -> Result<Logs<'i>, String> {
        let paths = &input.paths;
        let total: Option<u64> = paths.iter().map(|path| regular_size(path)).sum();
        let template = if total.is_some() {
            "{wide_bar} {bytes} of {total_bytes}, {eta} left"
        } else {
            "{spinner} {bytes}"
        };
        let progress = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
        progress
            .set_style(ProgressStyle::with_template(template).map_err(|error| error.to_string())?);
        if paths.iter().filter(|path| *path == Path::new("-")).count() > 1 {
            return Err("standard input can be read only once".into());
        }
        let starts = (0..paths.len()).map(|file| Ok((input.start_of(file)?, file)));
        let mut waiting: Vec<(Time, usize)> = starts.collect::<Result<_, String>>()?;
        waiting.sort_by_key(|start| Reverse(*start));
        Ok(Logs {
            input,
            waiting,
            open: BTreeMap::new(),
            unreadable: None,
            has_request: false,
            progress,
            reading: Reading::default(),
            clock: Time::EPOCH,
        })
    }

    /// The earliest request of any file, so files may overlap or be given in any order.
    pub fn next(&mut self) -> Result<Option<Record>, String> {
        self.open_due_files()?;
        let Some((_, mut log)) = self.open.pop_first() else {
            return Ok(None);
        };
        let record = log.take();
        self.refill(log, self.open.len() + 1)?;
        Ok(record.map(|mut record| {
            self.has_request = true;
            self.reading.late += u64::from(record.time < self.clock);
            self.clock = self.clock.max(record.time);
            record.time = self.clock;
            record
        }))
    }

    /// Opens every file that could have the next request.
    fn open_due_files(&mut self) -> Result<(), String> {
        while let Some(&(start, file)) = self.waiting.last()
            && self
                .open
                .first_key_value()
                .is_none_or(|((next, _), _)| start <= *next)
        {
            // The files that are about to be opened get their part of `MAX_HELD` too.
            let later = self
                .waiting
                .partition_point(|(other, _)| *other > start + DISORDER);
            let sharers = self.open.len() + self.waiting.len() - later;
            self.waiting.pop();
            let log = self
                .input
                .open(file, self.open.len() < MAX_DESCRIPTORS, &self.progress)?;
            self.refill(Box::new(log), sharers)?;
        }
        Ok(())
    }

    /// Reads on in a file, as one of `sharers` open files. Drops the file if it has no further request.
    fn refill(&mut self, mut log: Box<LogFile>, sharers: usize) -> Result<(), String> {
        log.fill(MAX_HELD.div_ceil(sharers), &mut self.reading)
            .map_err(|error| cannot_read(&log.name, error))?;
        match log.earliest() {
            Some(time) => drop(self.open.insert((time, log.place.file), log)),
            None if log.place.ordinal == 0 && self.unreadable.is_none() => {
                self.unreadable = log.first_bad
            }
            None => {}
        }
        Ok(())
    }

    /// Shows `visit` every request.
    pub fn for_each(input: &Input, mut visit: impl FnMut(&Record)) -> Result<Reading, String> {
        let mut logs = Logs::open(input)?;
        while let Some(record) = logs.next()? {
            visit(&record);
        }
        logs.finish()
    }

    pub fn finish(self) -> Result<Reading, String> {
        self.progress.finish_and_clear();
        // Among other files, one may be empty after a rotation, or have only its heading.
        if self.has_request && self.unreadable.is_none() {
            return Ok(self.reading);
        }
        let (name, why) = match self.unreadable.as_ref().or(self.reading.unreadable.first()) {
            Some(bad) => (
                bad.file.clone(),
                format!(
                    " (line {}: {})\n  {}",
                    bad.line,
                    bad.reason,
                    crate::text::printable(&bad.text)
                ),
            ),
            None => {
                let first = self.input.paths.first();
                (
                    first
                        .map(|path| path.display().to_string())
                        .unwrap_or_default(),
                    String::new(),
                )
            }
        };
        Err(format!(
            "{name} has no line that is a request{why}\nhelp: give its format as --log-format \
             '$remote_addr [$time_local] \"$request\" $status', in the notation of nginx's log_format. Without that, Weir \
             reads JSON lines with `time` and `ip`, such as its own access log; the Common and Combined formats; the JSON \
             of Caddy, nginx, Traefik, Cloudflare and CloudFront; the logs of HAProxy, Envoy and AWS ALB; and the W3C \
             extended format",
        ))
    }
}
