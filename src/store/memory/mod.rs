//! Counts in this process's memory.

mod shard;
mod slots;
mod table;
mod take;
mod tiers;

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;

pub(super) use shard::cell_key;
pub use table::Table;
pub use tiers::BoundQuota;

use super::Blocks;
use super::known::Known;

/// Everything that outlives a reload, and that the state file saves.
#[derive(Default)]
pub struct Memory {
    /// By identity.
    tables: Mutex<HashMap<String, Arc<Table>>>,
    log_entries: Arc<AtomicIsize>,
    pub known: Known,
    pub blocks: Blocks,
}

impl Memory {
    /// The table with this identity, made if there is none. `one_key` must follow from the
    /// identity.
    pub fn table(&self, identity: &str, max_keys: usize, one_key: bool) -> Arc<Table> {
        let mut tables = self.tables.lock();
        let make = || {
            Arc::new(Table::new(
                identity,
                max_keys,
                one_key,
                self.log_entries.clone(),
            ))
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

    /// Lets go of the tables that `keep` does not want. Requests in flight can still settle in
    /// them.
    pub fn retain(&self, keep: impl Fn(&str) -> bool) {
        self.tables.lock().retain(|identity, _| keep(identity));
    }
}
