//! The format of a day's file, and how it is read. `docs/stored-data.md` describes it for operators.
//!
//! A file is a heading, then rows that are sorted by payer, then a tail of rows in the order in
//! which they were appended. Each row starts with a newline, so a row that a crash has cut short
//! harms no other.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::day_totals::DayTotals;
use crate::store::usage_rows::{Labels, Payer, Row, Selection, Source, Totals};

/// A binary search stops when this few bytes are left, and reads them in order.
const SEARCH_UNTIL: u64 = 4 << 10;

/// The version of a file's format. Each has its own file names, because in an upgrade the old
/// process still appends to version 1 while the new one appends to version 2.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    V1 = 1,
    V2 = 2,
}

/// A file's first line.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Heading {
    pub version: u32,
    /// The length in bytes of the rows that the last compaction wrote.
    pub summed: u64,
    /// Whether those rows are sorted. Earlier releases did not sort them.
    pub sorted: bool,
    pub source: Source,
    /// How many bytes had ever been appended at the last compaction.
    pub appended: u64,
}

/// A row in version 1: the kind of payer, its name and the totals.
#[derive(Deserialize)]
struct LineV1<'a>(Payer, #[serde(borrow)] Cow<'a, str>, Totals);

/// A row in version 2: the kind of payer, its name, the route, the model, the tenant and the totals.
#[derive(Deserialize)]
struct LineV2<'a>(
    Payer,
    #[serde(borrow)] Cow<'a, str>,
    #[serde(borrow)] Cow<'a, str>,
    #[serde(borrow)] Cow<'a, str>,
    #[serde(borrow)] Cow<'a, str>,
    Totals,
);

impl Format {
    pub fn write(self, text: &mut Vec<u8>, row: Row<'_>) -> io::Result<()> {
        let Row {
            payer,
            name,
            labels,
            totals,
        } = row;
        text.push(b'\n');
        Ok(match self {
            Format::V1 => {
                serde_json::to_writer(text, &(payer, name, &<[u64; 7]>::from(totals)[..5]))
            }
            Format::V2 => serde_json::to_writer(
                text,
                &(
                    payer,
                    name,
                    labels.route,
                    labels.model,
                    labels.tenant,
                    totals,
                ),
            ),
        }?)
    }

    /// Passes a line's row to `found`. `None` if the line is not a whole row.
    fn parse<T>(self, line: &[u8], found: impl FnOnce(Row<'_>) -> T) -> Option<T> {
        Some(match self {
            Format::V1 => {
                let LineV1(payer, name, totals) = serde_json::from_slice(line).ok()?;
                found(Row {
                    payer,
                    name: &name,
                    labels: Labels::default(),
                    totals,
                })
            }
            Format::V2 => {
                let LineV2(payer, name, route, model, tenant, totals) =
                    serde_json::from_slice(line).ok()?;
                let labels = Labels {
                    route: &route,
                    model: &model,
                    tenant: &tenant,
                };
                found(Row {
                    payer,
                    name: &name,
                    labels,
                    totals,
                })
            }
        })
    }
}

/// A file as it was when it was opened. Files are only appended to or replaced, so it can be read
/// without a lock for as long as it takes.
pub(super) struct Snapshot {
    pub file: File,
    pub format: Format,
    pub heading: Heading,
    /// Where the heading ends.
    start: u64,
    pub length: u64,
}

impl Snapshot {
    /// Opens a day's file. Returns `None` if the file is missing or empty. The caller holds the folder's
    /// lock, so that the length includes no append that may yet be undone.
    pub fn open(path: &Path, format: Format) -> io::Result<Option<Snapshot>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let length = file.metadata()?.len();
        if length == 0 {
            return Ok(None);
        }
        let mut line = Vec::new();
        BufReader::with_capacity(256, &file).read_until(b'\n', &mut line)?;
        let line = line.strip_suffix(b"\n").unwrap_or(&line);
        let heading: Heading = serde_json::from_slice(line).unwrap_or_default();
        let refuse = |why: &str| {
            let name = path.file_name().unwrap_or_default().display();
            Err(io::Error::other(format!(
                "{name} {why}, and is left untouched"
            )))
        };
        if heading.version > format as u32 {
            return refuse("is from a later Weir");
        }
        if format == Format::V2 && heading.source == 0 {
            return refuse("has a damaged first line");
        }
        Ok(Some(Snapshot {
            file,
            format,
            heading,
            start: line.len() as u64,
            length,
        }))
    }

    /// The bytes of the sorted rows.
    pub fn sorted(&self) -> Range<u64> {
        let length = if self.heading.sorted {
            self.heading.summed
        } else {
            0
        };
        self.start..self.start.saturating_add(length).min(self.length)
    }

    pub fn tail_length(&self) -> u64 {
        self.length - self.sorted().end
    }

    /// The file's version: how many bytes have ever been appended. Compaction does not change it.
    pub fn version(&self) -> u64 {
        self.heading.appended.saturating_add(self.tail_length())
    }

    /// Brings `totals` up to this file's version, reading only the new rows if it can.
    pub fn update(&self, totals: &mut DayTotals) -> io::Result<()> {
        let (sorted, version) = (self.sorted(), self.version());
        let is_in_tail = (self.heading.appended..=version).contains(&totals.version);
        let from = if totals.source == self.heading.source && totals.version > 0 && is_in_tail {
            sorted.end + (totals.version - self.heading.appended)
        } else {
            *totals = DayTotals {
                source: self.heading.source,
                ..DayTotals::default()
            };
            sorted.start
        };
        // If reading fails half way, the next update starts again from nothing.
        totals.version = 0;
        self.scan(from..self.length, b"", &mut |row| {
            totals.accounts.add(row, version)
        })?;
        totals.version = version;
        Ok(())
    }

    /// Passes the selected rows to `found`. The same payer and labels may come several times.
    pub fn read(&self, selection: &Selection, found: &mut impl FnMut(Row<'_>)) -> io::Result<()> {
        let payer = selection.payer;
        let Some(name) = selection.name.as_deref() else {
            return self.scan(
                self.start..self.length,
                payer.word().as_bytes(),
                &mut |row| {
                    if row.payer == payer {
                        found(row);
                    }
                },
            );
        };
        let wanted = (payer, name);
        let mut pass_on = |row: Row<'_>| {
            let order = (row.payer, row.name).cmp(&wanted);
            if order.is_eq() {
                found(row);
            }
            order
        };
        let sorted = self.sorted();
        self.lines(self.search(wanted)?..sorted.end, |line| {
            match self.format.parse(line, &mut pass_on) {
                Some(order) if order.is_gt() => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            }
        })?;
        self.scan(
            sorted.end..self.length,
            &serde_json::to_vec(name)?,
            &mut |row| {
                pass_on(row);
            },
        )
    }

    /// An offset in the sorted rows that is shortly before the first row of `wanted`.
    fn search(&self, wanted: (Payer, &str)) -> io::Result<u64> {
        let sorted = self.sorted();
        let Range {
            start: mut low,
            end: mut high,
        } = sorted;
        while high - low > SEARCH_UNTIL {
            let middle = low + (high - low) / 2;
            let (mut is_partial, mut is_before) = (true, false);
            self.lines(middle..sorted.end, |line| {
                if std::mem::take(&mut is_partial) {
                    return ControlFlow::Continue(());
                }
                is_before = self
                    .format
                    .parse(line, |row| (row.payer, row.name) < wanted)
                    == Some(true);
                ControlFlow::Break(())
            })?;
            if is_before {
                low = middle;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }

    /// Passes on the rows in `range`. To save time, only lines that contain `needle` are parsed.
    fn scan(
        &self,
        range: Range<u64>,
        needle: &[u8],
        found: &mut impl FnMut(Row<'_>),
    ) -> io::Result<()> {
        let finder = memchr::memmem::Finder::new(needle);
        self.lines(range, |line| {
            if finder.find(line).is_some() {
                self.format.parse(line, &mut *found);
            }
            ControlFlow::Continue(())
        })
    }

    pub fn lines(
        &self,
        range: Range<u64>,
        mut found: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let mut reader = BufReader::new(Section {
            file: &self.file,
            range,
        });
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line)? > 0 && found(&line).is_continue() {
            line.clear();
        }
        Ok(())
    }
}

/// Reads a range of a file, whatever the file's own position is.
pub(super) struct Section<'a> {
    pub file: &'a File,
    pub range: Range<u64>,
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = self
            .range
            .end
            .saturating_sub(self.range.start)
            .min(buffer.len() as u64);
        let count = self
            .file
            .read_at(&mut buffer[..most as usize], self.range.start)?;
        self.range.start += count as u64;
        Ok(count)
    }
}
