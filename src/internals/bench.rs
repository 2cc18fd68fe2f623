//! The memory store, as the benchmarks need it.

use std::net::Ipv4Addr;
use std::sync::Arc;

use crate::clock;
use crate::limit::{Ask, Quota};
use crate::policy::{Secret, Subject, Value};
use crate::request::mask;
use crate::store::{BoundQuota, Charge, Memory, Mode, Table, Taken};

/// A per-IP limit, or a global one.
pub struct Limit {
    memory: Memory,
    table: Arc<Table>,
    numbers: BoundQuota,
    secret: Secret,
    is_global: bool,
}

impl Limit {
    /// `None` for `max_keys` makes it global.
    pub fn new(quota: Quota, max_keys: Option<usize>) -> Limit {
        let memory = Memory::default();
        let table = memory.table("bench", max_keys.unwrap_or(1), max_keys.is_none());
        let numbers = table.declare("", quota, clock::now());
        Limit {
            memory,
            table,
            numbers,
            secret: Secret::new(""),
            is_global: max_keys.is_none(),
        }
    }

    /// A whole decision, as for a request: the clock, the key's digest and the charge.
    pub fn admits(&self, address: u32) -> bool {
        let own = || {
            Subject::of(Value::Network(mask(
                Ipv4Addr::from_bits(address).into(),
                32,
                64,
            )))
        };
        let subject = if self.is_global {
            Subject::default()
        } else {
            own()
        }
        .digest(&self.secret);
        let charge = Charge::new(
            &self.table,
            &self.numbers,
            subject,
            Ask {
                units: 1,
                ..Ask::default()
            },
            Mode::Spend,
        );
        Memory::take(&mut [charge], clock::now()) == Taken::All
    }

    /// Sweeps the whole table, and then saves it to nowhere.
    pub fn sweep_and_save(&self) {
        (0..32).for_each(|_| self.table.sweep(clock::now()));
        let _ = self.memory.save(std::io::sink(), clock::now());
    }
}
