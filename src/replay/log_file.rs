//! Reads one log file, and puts its lines in order of time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use serde::Serialize;

use super::formats::{LogFormat, Parser, is_usual_reason};
use super::record::{LinePosition, Record};
use crate::limit::Time;
use crate::text::without_byte_order_mark;

/// How far out of order a line may be and still be put back.
pub const DISORDER: Duration = Duration::from_secs(120);
const MAX_LINE: u64 = 1 << 20;
const BUFFER: usize = 1 << 15;
const EXAMPLES: usize = 5;

/// What was found besides requests.
#[derive(Clone, Default, Serialize)]
pub struct Reading {
    pub skipped: u64,
    /// The first few lines that were skipped.
    pub unreadable: Vec<Unreadable>,
    /// Requests that were too far out of order, and were replayed at the time of those around them.
    pub late: u64,
    /// Compressed files that end early.
    pub truncated: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct Unreadable {
    pub file: String,
    pub line: u64,
    pub reason: &'static str,
    pub text: String,
}

pub struct LogFile {
    pub name: String,
    /// `None` at its end.
    input: Option<Box<dyn BufRead>>,
    /// The position of the next line.
    pub place: LinePosition,
    /// The requests that have been read and not yet taken, by time and line.
    held: BTreeMap<(Time, u64), Box<Record>>,
    /// The time of the line that was read last.
    latest: Time,
    line: Vec<u8>,
    parser: Parser,
    /// The first line that was skipped although a log in a known format would not have it.
    pub first_bad: Option<Unreadable>,
}

/// A regular file that is opened anew for each read, so that it holds no descriptor in between.
struct ReopenedFile {
    path: PathBuf,
    inode: u64,
    offset: u64,
}

impl Read for ReopenedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let file = File::open(&self.path)?;
        if file.metadata()?.ino() != self.inode {
            return Err(io::Error::other("it was replaced while Weir read it"));
        }
        let count = file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// The size of a regular file. Anything else, such as a pipe, can be read only once.
pub fn regular_size(path: &Path) -> Option<u64> {
    let file = path.metadata().ok().filter(|_| path != Path::new("-"))?;
    file.is_file().then_some(file.len())
}

/// The bytes of a log. Unless `may_hold_descriptor`, a regular file is closed between reads.
pub fn source(path: &Path, may_hold_descriptor: bool) -> io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") {
        Box::new(io::stdin())
    } else if may_hold_descriptor || regular_size(path).is_none() {
        Box::new(File::open(path)?)
    } else {
        Box::new(ReopenedFile {
            path: path.to_owned(),
            inode: path.metadata()?.ino(),
            offset: 0,
        })
    })
}

/// Gzip and a byte order mark are known by their first bytes, whatever the file is called.
fn decode(source: Box<dyn Read>, progress: &ProgressBar) -> io::Result<Box<dyn BufRead>> {
    let mut input: Box<dyn BufRead> =
        Box::new(BufReader::with_capacity(BUFFER, progress.wrap_read(source)));
    if input.fill_buf()?.starts_with(b"\x1f\x8b") {
        input = Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(input)));
    }
    match input.fill_buf() {
        Ok([0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => {
            Err(io::Error::other("it is UTF-16; save it as UTF-8"))
        }
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(input),
    }
}

impl LogFile {
    /// `file` is its index among the logs that were given.
    pub fn new(
        name: String,
        file: usize,
        source: Box<dyn Read>,
        format: Option<Arc<LogFormat>>,
        progress: &ProgressBar,
    ) -> io::Result<LogFile> {
        Ok(LogFile {
            name,
            input: Some(decode(source, progress)?),
            place: LinePosition {
                file,
                line: 1,
                ordinal: 0,
            },
            held: BTreeMap::new(),
            latest: Time::EPOCH,
            line: Vec::new(),
            parser: Parser::new(format),
            first_bad: None,
        })
    }

    /// The time of the request that [`LogFile::take`] would return.
    pub fn earliest(&self) -> Option<Time> {
        self.held.first_key_value().map(|((time, _), _)| *time)
    }

    pub fn take(&mut self) -> Option<Record> {
        self.held.pop_first().map(|(_, record)| *record)
    }

    /// Reads until the earliest request that is held can no longer be overtaken, or until it holds `most`.
    pub fn fill(&mut self, most: usize, reading: &mut Reading) -> io::Result<()> {
        while self.held.len() < most
            && self
                .earliest()
                .is_none_or(|time| time + DISORDER >= self.latest)
        {
            let is_whole = match self.read_line() {
                Ok(Some(is_whole)) => is_whole,
                Ok(None) => break,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    reading.truncated.push(self.name.clone());
                    self.input = None;
                    break;
                }
                Err(error) => return Err(error),
            };
            let line = without_byte_order_mark(&self.line).trim_ascii();
            let parsed = match memchr::memchr(b'\r', line) {
                Some(_) => Err("it holds a carriage return; lines must end in LF or CRLF"),
                None if !is_whole => Err("it is over 1 MiB long"),
                None => self.parser.read(line),
            };
            match parsed {
                Ok(record) => {
                    self.latest = record.time;
                    self.held.insert(
                        (record.time, self.place.line),
                        Box::new(Record {
                            place: self.place,
                            ..record
                        }),
                    );
                    self.place.ordinal += 1;
                }
                Err(reason) => {
                    reading.skipped += 1;
                    let is_example = reading.unreadable.len() < EXAMPLES;
                    if !line.is_empty() && (is_example || self.first_bad.is_none()) {
                        let bad = Unreadable {
                            file: self.name.clone(),
                            line: self.place.line,
                            reason,
                            text: String::from_utf8_lossy(&line[..line.len().min(100)])
                                .into_owned(),
                        };
                        reading.unreadable.extend(is_example.then(|| bad.clone()));
                        if !is_usual_reason(reason) {
                            self.first_bad.get_or_insert(bad);
                        }
                    }
                }
            }
            self.place.line += 1;
        }
        Ok(())
    }

    /// Whether the line fitted, or `None` at the end.
    fn read_line(&mut self) -> io::Result<Option<bool>> {
        let Some(input) = &mut self.input else {
            return Ok(None);
        };
        self.line.clear();
        match input.take(MAX_LINE).read_until(b'\n', &mut self.line)? as u64 {
            0 => {
                self.input = None;
                Ok(None)
            }
            MAX_LINE if !self.line.ends_with(b"\n") => input.skip_until(b'\n').map(|_| Some(false)),
            _ => Ok(Some(true)),
        }
    }
}
