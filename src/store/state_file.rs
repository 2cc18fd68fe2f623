//! The contents of [`Memory`] as bytes. `docs/stored-data.md` gives the format.

use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::sync::Arc;

use foldhash::HashMap;

use super::memory::{Extent, PredecessorServer};
use super::{ClientRule, ExpiringEntry, KnownAddress, Memory, Table};
use crate::limit::{Algorithm, Cell, Lock, Meter, Quota, Time};

const MAGIC: &[u8; 8] = b"WEIRSTAT";
const VERSION: u64 = 1;

const END: u64 = 0;
const TABLE: u64 = 1;
const TIER: u64 = 2;
const CELL: u64 = 3;
const KNOWN: u64 = 4;
const BLOCK: u64 = 5;
/// The tag of a cell's held units. It occurs only in the last round of a handover, after that cell.
const HELD: u64 = 6;
/// The tag of a login ticket. It occurs only in the last round of a handover.
const TICKET: u64 = 7;

/// How far back, in microseconds, a round of a handover looks for known addresses. An address is stamped with
/// a time from a little before it is stored.
const LAG: i64 = 60_000_000;

/// Why a state file cannot be restored.
#[derive(Debug, PartialEq, Eq)]
pub enum StateError {
    Damaged,
    /// Written by a later release, in this version of the format.
    Newer(u64),
}

impl Memory {
    /// Writes the state file a shard at a time, so traffic goes on. A process that reads the file will never
    /// hear how the holds ended, so they are written as lost ones.
    pub fn save(&self, out: impl Write, now: Time) -> io::Result<()> {
        self.write(out, Extent::All, Time::EPOCH, now).map(drop)
    }

    /// Writes that `extent` of the keys, and the addresses that became known `since`. Gives the
    /// number of keys.
    pub(super) fn write(
        &self,
        out: impl Write,
        extent: Extent,
        since: Time,
        now: Time,
    ) -> io::Result<usize> {
        // A file is read by the wall clock, and a new process goes on with the steady one.
        let skew = if extent == Extent::All {
            self.skew()
        } else {
            0
        };
        let mut keys = 0;
        let mut out = Encoder {
            out,
            buffer: MAGIC.to_vec(),
            checksum: crc32fast::Hasher::new(),
        };
        out.numbers(&[VERSION])?;
        for table in self.tables() {
            out.text(TABLE, table.identity())?;
            let mut quotas = HashMap::default();
            for (key, tier, mut cell) in table.export(extent, now) {
                if let Entry::Vacant(unwritten) = quotas.entry(tier) {
                    let (name, quota) = table.tier(tier);
                    out.text(TIER, &name)?;
                    out.numbers(&[tier.into()])?;
                    out.numbers(&quota.to_numbers())?;
                    unwritten.insert(quota);
                }
                if extent == Extent::All {
                    cell.settle(&quotas[&tier], cell.held, table.spent_if_lost(cell.held));
                    if cell.is_idle() {
                        continue;
                    }
                }
                keys += 1;
                cell.shift(skew);
                out.cell(key, tier, &cell)?;
                if extent == Extent::Rest && cell.held > 0 {
                    out.numbers(&[HELD, key, tier.into(), cell.held])?;
                }
            }
        }
        for (pair, at) in self
            .known
            .export(now)
            .filter(|(_, at)| *at >= since.shifted(-LAG))
        {
            out.numbers(&[
                KNOWN,
                pair.account,
                pair.address,
                at.shifted(skew).as_micros(),
            ])?;
        }
        for block in self.blocks.records() {
            out.text(BLOCK, &serde_json::to_string(&block.shifted(skew))?)?;
        }
        if extent == Extent::Rest {
            for ExpiringEntry {
                key,
                client,
                expires,
                value,
            } in self.tickets.all(now)
            {
                out.text(TICKET, &hex::encode(value))?;
                out.numbers(&[(key >> 64) as u64, key as u64, client, expires.as_micros()])?;
            }
        }
        out.finish()?;
        Ok(keys)
    }

    /// Takes in what [`Memory::save`] wrote, for the limits that exist now. A file that fails its
    /// checksum changes nothing. Times that are still to come were read from a fast clock, and
    /// count as `now`.
    pub fn restore(&self, bytes: &[u8], now: Time) -> Result<(), StateError> {
        self.read(bytes, now).map(drop)
    }

    /// As [`Memory::restore`], and gives the holds that the last round of a handover has.
    pub(super) fn read(&self, bytes: &[u8], now: Time) -> Result<PredecessorServer, StateError> {
        let version = Decoder(bytes.strip_prefix(MAGIC).ok_or(StateError::Damaged)?).number();
        if let Some(newer) = version.filter(|&version| version > VERSION) {
            return Err(StateError::Newer(newer));
        }
        let (content, checksum) = bytes.split_last_chunk().ok_or(StateError::Damaged)?;
        let sound =
            version == Some(VERSION) && crc32fast::hash(content) == u32::from_le_bytes(*checksum);
        let records = content.get(MAGIC.len() + 1..).filter(|_| sound);
        records
            .and_then(|records| self.restore_records(Decoder(records), now))
            .ok_or(StateError::Damaged)
    }

    fn restore_records(&self, mut input: Decoder<'_>, now: Time) -> Option<PredecessorServer> {
        let mut predecessor_server = PredecessorServer::default();
        let tables = self.tables();
        let mut table: Option<&Arc<Table>> = None;
        let mut tiers = HashMap::default();
        let mut blocks = Vec::new();
        loop {
            match input.number()? {
                TABLE => {
                    let identity = input.text()?;
                    table = tables.iter().find(|table| table.identity() == identity);
                    tiers.clear();
                }
                TIER => {
                    let name = input.text()?;
                    let id = input.number()?;
                    let quota = Quota::from_numbers(input.numbers()?)?;
                    tiers.insert(
                        id,
                        (
                            quota,
                            table.map_or(0, |table| table.adopt(name, quota, now).id),
                        ),
                    );
                }
                CELL => {
                    let [key, tier] = input.numbers()?;
                    let (quota, tier) = tiers.get(&tier).filter(|_| key != 0)?;
                    let mut cell = input.cell(quota)?;
                    cell.rewind(quota, now);
                    if let Some(table) = table {
                        table.import(key, *tier, cell, now);
                    }
                }
                HELD => {
                    let [key, tier, units] = input.numbers()?;
                    let (_, tier) = tiers.get(&tier).filter(|_| key != 0 && units < 1 << 44)?;
                    if let Some(table) = table {
                        table.import_hold(key, *tier, units, now);
                        predecessor_server.add_hold(table, key, key, units);
                    }
                }
                KNOWN => {
                    let [account, address, at] = input.numbers()?;
                    self.known.remember(
                        KnownAddress { account, address },
                        Time::from_micros(at).min(now),
                    );
                }
                BLOCK => {
                    let block: ClientRule = serde_json::from_str(input.text()?).ok()?;
                    let ahead = i64::try_from(block.stamp.saturating_sub(now.as_micros())).ok()?;
                    blocks.push(block.shifted(-ahead));
                }
                TICKET => {
                    let value = hex::decode(input.text()?).ok()?;
                    let [high, low, client, expires] = input.numbers()?;
                    let key = u128::from(high) << 64 | u128::from(low);
                    self.tickets.put(
                        ExpiringEntry {
                            key,
                            client,
                            expires: Time::from_micros(expires),
                            value,
                        },
                        now,
                    );
                }
                END => break,
                _ => return None,
            }
        }
        self.blocks.merge(blocks, now);
        Some(predecessor_server)
    }
}

/// Writes the records of a state file, and keeps a running checksum.
struct Encoder<W> {
    out: W,
    buffer: Vec<u8>,
    checksum: crc32fast::Hasher,
}

impl<W: Write> Encoder<W> {
    /// Writes numbers as unsigned LEB128.
    fn numbers(&mut self, numbers: &[u64]) -> io::Result<()> {
        for mut number in numbers.iter().copied() {
            while number >= 0x80 {
                self.buffer.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.buffer.push(number as u8);
        }
        if self.buffer.len() >= 1 << 16 {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn cell(&mut self, key: u64, tier: u32, Cell { meter, lock, .. }: &Cell) -> io::Result<()> {
        self.numbers(&[
            CELL,
            key,
            tier.into(),
            meter.at.as_micros(),
            meter.used,
            meter.rest,
        ])?;
        self.numbers(&[
            lock.until.as_micros(),
            lock.strikes.into(),
            meter.log.len() as u64,
        ])?;
        meter
            .log
            .iter()
            .try_for_each(|(at, units)| self.numbers(&[at.as_micros(), *units]))
    }

    fn text(&mut self, tag: u64, text: &str) -> io::Result<()> {
        self.numbers(&[tag, text.len() as u64])?;
        self.buffer.extend_from_slice(text.as_bytes());
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.checksum.update(&self.buffer);
        self.out
            .write_all(&self.buffer)
            .map(|()| self.buffer.clear())
    }

    fn finish(mut self) -> io::Result<()> {
        self.numbers(&[END])?;
        self.flush()?;
        self.out
            .write_all(&self.checksum.finalize().to_le_bytes())?;
        self.out.flush()
    }
}

/// Reads the records of a state file from a slice.
struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    fn number(&mut self) -> Option<u64> {
        let length = self.0.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
        let bytes = self.0.split_off(..length)?;
        Some(
            bytes
                .iter()
                .rev()
                .fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)),
        )
    }

    fn numbers<const N: usize>(&mut self) -> Option<[u64; N]> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            *number = self.number()?;
        }
        Some(numbers)
    }

    fn text(&mut self) -> Option<&'a str> {
        let length = usize::try_from(self.number()?).ok()?;
        std::str::from_utf8(self.0.split_off(..length)?).ok()
    }

    /// Reads a cell. Returns `None` unless it is one that the arithmetic could have produced.
    fn cell(&mut self, quota: &Quota) -> Option<Cell> {
        let [at, used, rest, until, strikes, entries] = self.numbers()?;
        let entry = |_| {
            self.numbers()
                .map(|[at, units]| (Time::from_micros(at), units))
        };
        let log: std::collections::VecDeque<_> = (0..entries).map(entry).collect::<Option<_>>()?;
        let logged = log
            .iter()
            .try_fold(0_u64, |sum, (_, units)| sum.checked_add(*units))?;
        let sound = match quota.algorithm {
            Algorithm::TokenBucket => rest < quota.period && log.is_empty(),
            Algorithm::SlidingLog => rest == 0 && logged == used,
            _ => rest < 1 << 44 && log.is_empty(),
        };
        let lock = Lock {
            until: Time::from_micros(until),
            strikes: u32::try_from(strikes).ok()?,
        };
        (sound && used < 1 << 44).then_some(Cell {
            meter: Meter {
                at: Time::from_micros(at),
                used,
                rest,
                log,
            },
            held: 0,
            lock,
        })
    }
}
