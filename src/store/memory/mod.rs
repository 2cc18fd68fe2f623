//! Counts in this process's memory.

mod handover_charges;
mod handover_new_process;
mod handover_old_process;
mod hash_table;
mod limit_changes;
mod shard;
mod table;
mod take;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicIsize, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;

pub use handover_new_process::{PredecessorEvent, PredecessorServer};
pub use handover_old_process::Unsaved;
pub use limit_changes::BoundQuota;
pub use shard::Extent;
pub(super) use shard::cell_key;
pub use table::Table;

use super::known_addresses::Known;
use super::{Blocks, ExpiringEntry, ExpiringMap, KnownAddress};
use crate::limit::Time;
use handover_old_process::{Call, SuccessorClient};

/// The in-memory store. It outlives a reload, and the state file saves it.
#[derive(Default)]
pub struct Memory {
    /// Each limit's table, by the limit's identity.
    tables: Mutex<HashMap<String, Arc<Table>>>,
    log_entries: Arc<AtomicIsize>,
    pub(super) successor: Arc<SuccessorClient>,
    /// By how many microseconds the calendar is ahead of the times that are passed in.
    skew: AtomicI64,
    pub known: Known,
    /// For each ticket that a login has handed out, the names of its accounts, encrypted.
    pub tickets: ExpiringMap<Vec<u8>, 100_000, 10_000>,
    pub blocks: Blocks,
}

impl Memory {
    /// The table with this identity, made if there is none. `one_key` must follow from the
    /// identity.
    pub fn table(&self, identity: &str, max_keys: usize, one_key: bool) -> Arc<Table> {
        let mut tables = self.tables.lock();
        let make = || {
            let table = Table::new(
                identity,
                max_keys,
                one_key,
                self.log_entries.clone(),
                self.successor.clone(),
            );
            table
                .tiers
                .write()
                .follow_calendar(self.skew(), Time::EPOCH);
            Arc::new(table)
        };
        let table = tables.entry(identity.to_owned()).or_insert_with(make);
        // Plans with windows of different lengths give even a global limit several cells.
        table.max_keys.store(
            if one_key { usize::MAX } else { max_keys },
            Ordering::Relaxed,
        );
        table.clone()
    }

    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.tables.lock().values().cloned().collect()
    }

    pub fn table_by_id(&self, id: u64) -> Option<Arc<Table>> {
        self.tables
            .lock()
            .values()
            .find(|table| table.id() == id)
            .cloned()
    }

    /// Whether a new process has taken the counts over.
    pub fn is_handed_over(&self) -> bool {
        self.successor.is_present()
    }

    /// Sends data to the process that has taken over. Returns whether that process received it.
    pub fn hand_over(&self, unsaved: Unsaved) -> bool {
        self.is_handed_over() && self.successor.ask::<()>(&Call::Adopt(unsaved)).is_some()
    }

    /// Tells the process that has taken over that this one will not settle a hold, so that it lasts when this one
    /// exits. `home` is the key of its allowance.
    pub fn disown(&self, table: &Table, home: u64, key: u64, held: u64) {
        let table = table.id();
        self.successor.ask::<()>(&Call::Disown {
            table,
            home,
            key,
            held,
        });
    }

    /// Notes that an account has logged in from an address.
    pub fn remember(&self, pair: KnownAddress, now: Time) {
        self.known.remember(pair, now);
        if self.is_handed_over() {
            self.successor.ask::<()>(&Call::Remember {
                account: pair.account,
                address: pair.address,
            });
        }
    }

    pub fn note_ticket(&self, entry: ExpiringEntry<Vec<u8>>, now: Time) {
        if self.is_handed_over() {
            let ExpiringEntry {
                key,
                client,
                expires,
                ref value,
            } = entry;
            self.successor.ask::<()>(&Call::Ticket {
                key: key.to_le_bytes(),
                client,
                expires: expires.as_micros(),
                sealed: value.clone(),
            });
        }
        self.tickets.put(entry, now);
    }

    /// Has fixed windows turn by a calendar that is `skew` microseconds ahead, from `now` on.
    pub fn follow_calendar(&self, skew: i64, now: Time) {
        let tables = self.tables.lock();
        if self.skew.swap(skew, Ordering::Relaxed) != skew {
            tables
                .values()
                .for_each(|table| table.tiers.write().follow_calendar(skew, now));
        }
    }

    pub(super) fn skew(&self) -> i64 {
        self.skew.load(Ordering::Relaxed)
    }

    /// The wall-clock time that corresponds to `time`.
    pub fn wall(&self, time: Time) -> Time {
        time.shifted(self.skew())
    }

    /// Lets go of the tables that `keep` does not want. Requests in flight can still settle in
    /// them.
    pub fn retain(&self, keep: impl Fn(&str) -> bool) {
        self.tables.lock().retain(|identity, _| keep(identity));
    }
}
