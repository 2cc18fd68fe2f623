//! Usage in Redis: a hash for each day, with a field for each payer. `docs/stored-data.md` gives
//! the format.
//!
//! A field holds each source's whole totals and never an increment, so a write can be repeated, and
//! restoring lost data is the same as writing it. No hash has an expiry, because the `volatile`
//! eviction policies would then be free to drop it.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::cmd;

use super::connection::RedisLink;
use super::{Unavailable, script};
use crate::store::usage_rows::{
    Batch, Day, Labels, Part, Payer, Row, Selection, Source, Totals, date_of, expired,
};

const WRITE: &str = include_str!("lua/usage_write.lua");
const VERSIONS: &str = include_str!("lua/usage_versions.lua");
const ADD_BATCH: &str = include_str!("lua/ledger.lua");

/// How long Redis remembers that it has added a batch, in seconds.
const BATCH_MARK_LASTS: u64 = 30 * 86_400;

/// The sizes of pages, and the pause between them. Rate limits share the connection and the server with these
/// calls, so each call is kept short.
const FIELDS_PER_WRITE: usize = 100;
const BYTES_PER_WRITE: usize = 64 << 10;
const FIELDS_PER_SCAN: usize = 128;
const PAUSE: Duration = Duration::from_millis(1);

/// Stands for the version 1 hash among a day's sources. Its version is its number of fields.
const VERSION_1: Source = 0;

/// Tells this process's unfinished writes from those of another with the same `state_dir`.
static WRITER: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));

/// For each source of one day, the version up to which Redis has all of its totals. The manual calls this
/// version the offset, to tell it from the version of a format.
pub type Versions = BTreeMap<Source, u64>;

/// The payers of one source whose totals have changed after version `since`.
pub struct Changes {
    pub day: Day,
    pub source: Source,
    pub since: u64,
    pub version: u64,
    /// Each payer's field, and its parts as JSON.
    pub fields: Vec<(String, String)>,
}

impl Changes {
    pub fn add(&mut self, payer: Payer, name: &str, parts: &[Part]) {
        let parts = serde_json::to_string(parts).unwrap_or_default();
        self.fields.push((field(payer, name), parts));
    }
}

/// Reads and writes the daily usage totals in Redis.
pub struct Ledger(pub(super) Arc<RedisLink>);

impl Ledger {
    pub async fn versions(&self, day: Day) -> Result<Versions, Unavailable> {
        let mut call = cmd("EVAL");
        call.arg(VERSIONS)
            .arg(3)
            .arg(self.hash(day))
            .arg(self.old_hash(day))
            .arg(self.days())
            .arg(day);
        let (sources, old_fields): (String, u64) = self.0.command(&call).await?;
        let versions = lines(&sources).map(|(source, version, _)| (source, version));
        Ok(versions
            .chain((old_fields > 0).then_some((VERSION_1, old_fields)))
            .collect())
    }

    /// Writes a source's changed totals, a page at a time. This also fails if Redis loses data meanwhile, and
    /// the caller then asks for the versions again.
    pub async fn write(&self, changes: &Changes) -> Result<(), Unavailable> {
        let mut rest = &changes.fields[..];
        for number in 0_u64.. {
            let mut bytes = 0;
            let fitting = rest.iter().take(FIELDS_PER_WRITE).take_while(|(_, parts)| {
                let has_room = bytes < BYTES_PER_WRITE;
                bytes += parts.len();
                has_room
            });
            let page;
            (page, rest) = rest.split_at(fitting.count());
            let mut call = cmd("EVAL");
            call.arg(WRITE)
                .arg(2)
                .arg(self.hash(changes.day))
                .arg(self.days());
            call.arg(changes.day)
                .arg(changes.source)
                .arg(changes.since)
                .arg(changes.version);
            call.arg(format!("writing:{}:{}", changes.source, *WRITER));
            call.arg(number).arg(u8::from(rest.is_empty())).arg(page);
            if !self.0.command::<bool>(&call).await? {
                return Err(Unavailable);
            }
            if rest.is_empty() {
                break;
            }
            tokio::time::sleep(PAUSE).await;
        }
        Ok(())
    }

    /// Passes a day's rows to `found`, except those of the sources in `skipped`.
    pub async fn read(
        &self,
        day: Day,
        selection: &Selection,
        skipped: &[Source],
        mut found: impl FnMut(Row<'_>),
    ) -> Result<(), Unavailable> {
        let payer = selection.payer;
        let mut read_field = |name: &str, text: &str| {
            for (_, _, parts) in lines(text).filter(|(source, ..)| !skipped.contains(source)) {
                for part in serde_json::from_str::<Vec<Part>>(parts).unwrap_or_default() {
                    found(part.row(payer, name));
                }
            }
        };
        match &selection.name {
            Some(name) => {
                let mut call = cmd("HGET");
                call.arg(self.hash(day)).arg(field(payer, name));
                let text: Option<String> = self.0.command(&call).await?;
                read_field(name, &text.unwrap_or_default());
            }
            None => self.scan(&self.hash(day), payer, read_field).await?,
        }
        self.read_version_1(day, selection, found).await
    }

    /// Passes on a day's rows from the version 1 hash, which has a field for each count, named
    /// `KIND:INDEX:NAME`.
    async fn read_version_1(
        &self,
        day: Day,
        selection: &Selection,
        mut found: impl FnMut(Row<'_>),
    ) -> Result<(), Unavailable> {
        let payer = selection.payer;
        let mut pass_on = |name: &str, counts: [u64; 5]| {
            found(Row {
                payer,
                name,
                labels: Labels::default(),
                totals: Totals::from(counts),
            });
        };
        if let Some(name) = &selection.name {
            let fields: Vec<String> = (0..5)
                .map(|index| field(payer, &format!("{index}:{name}")))
                .collect();
            let counts: [Option<u64>; 5] = self
                .0
                .command(cmd("HMGET").arg(self.old_hash(day)).arg(fields))
                .await?;
            if counts[0].is_some() {
                pass_on(name, counts.map(Option::unwrap_or_default));
            }
            return Ok(());
        }
        self.scan(&self.old_hash(day), payer, |field, number| {
            if let Some((index, name)) = field.split_once(':')
                && let (Ok(index @ 0..5), Ok(number)) = (index.parse::<usize>(), number.parse())
            {
                let mut counts = [0; 5];
                counts[index] = number;
                pass_on(name, counts);
            }
        })
        .await
    }

    /// Passes each field of a kind of payer to `found` once, without its `KIND:`, and with its value.
    async fn scan(
        &self,
        hash: &str,
        payer: Payer,
        mut found: impl FnMut(&str, &str),
    ) -> Result<(), Unavailable> {
        let prefix = field(payer, "");
        // HSCAN may return a field twice. Hashes of the names take far less memory than the names.
        let (hasher, mut returned) = (RandomState::new(), HashSet::new());
        let mut cursor = 0;
        loop {
            let mut call = cmd("HSCAN");
            call.arg(hash)
                .arg(cursor)
                .arg("MATCH")
                .arg(format!("{prefix}*"))
                .arg("COUNT")
                .arg(FIELDS_PER_SCAN);
            let (next, fields): (u64, Vec<(String, String)>) = self.0.command(&call).await?;
            for (field, value) in &fields {
                if let Some(name) = field.strip_prefix(&prefix)
                    && returned.insert(hasher.hash_one(name))
                {
                    found(name, value);
                }
            }
            if next == 0 {
                return Ok(());
            }
            cursor = next;
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Removes the days that are more than `keep` days old.
    pub async fn prune(&self, today: Day, keep: u32) -> Result<(), Unavailable> {
        let stored: Vec<Day> = self.0.command(cmd("SMEMBERS").arg(self.days())).await?;
        for day in expired(stored, today, keep) {
            self.0
                .command::<()>(cmd("UNLINK").arg(self.hash(day)).arg(self.old_hash(day)))
                .await?;
            self.0
                .command::<()>(cmd("SREM").arg(self.days()).arg(day))
                .await?;
        }
        Ok(())
    }

    /// Adds a batch from a version 1 outbox, unless it has been added before.
    pub async fn add_batch(&self, batch: &Batch) -> Result<(), Unavailable> {
        let mark = self.key(format_args!("batch:{:016x}", batch.id));
        let mut call = cmd("EVAL");
        call.arg(ADD_BATCH)
            .arg(2)
            .arg(mark)
            .arg(self.old_hash(batch.day))
            .arg(BATCH_MARK_LASTS);
        for (payer, name, totals) in &batch.rows {
            call.arg(payer.word())
                .arg(name)
                .arg(&<[u64; 7]>::from(*totals)[..5]);
        }
        self.0.command(&call).await
    }

    fn hash(&self, day: Day) -> String {
        self.key(format_args!("v2:{}", date_of(day)))
    }

    fn old_hash(&self, day: Day) -> String {
        self.key(date_of(day))
    }

    /// The set of days that have a hash.
    fn days(&self) -> String {
        self.key("days")
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        script::key(&self.0.settings.prefix, "usage", name)
    }
}

fn field(payer: Payer, name: &str) -> String {
    format!("{}:{name}", payer.word())
}

/// The source, the version and the rest of each line in a field.
fn lines(text: &str) -> impl Iterator<Item = (Source, u64, &str)> {
    text.split('\n').filter_map(|line| {
        let (source, line) = line.split_once(' ')?;
        let (version, rest) = line.split_once(' ')?;
        Some((source.parse().ok()?, version.parse().ok()?, rest))
    })
}
