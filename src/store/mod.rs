//! Where counts are kept: in this process's memory, or in Redis.
//!
//! Both take a stage's [`Charge`]s all or nothing, and later settle those that were holds.

mod blocks;
mod known;
mod memory;
mod redis;
mod state_file;
#[cfg(test)]
pub mod tests;

pub use self::redis::{RedisStore, Unavailable};
pub use blocks::{Block, Blocked, Blocks};
pub use known::KnownAddress;
pub use memory::{Memory, Table};
pub use state_file::StateError;

use crate::limit::{Ask, Quota, Reading, Time};

/// A quota, as one [`Table`] knows it.
#[derive(Clone, Copy, Debug)]
pub struct BoundQuota {
    /// Unique within the table.
    pub id: u32,
    pub quota: Quota,
    /// When the config that holds these numbers took effect.
    pub since: Time,
}

/// The numbers are those of the Redis script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Only read the answer.
    Peek = 0,
    Spend = 1,
    /// Occupy the units until they are settled.
    Hold = 2,
    /// Spend, from a batch that this instance checks out of Redis.
    Lease = 3,
}

/// What one request takes from one key's allowance. The store fills in `reading` and `hold`.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    /// Names the limit, and holds its counts while they are in memory.
    pub table: &'a Table,
    pub numbers: &'a BoundQuota,
    /// The digest of whose allowance it is.
    pub subject: u64,
    pub ask: Ask,
    pub mode: Mode,
    /// A refusal is recorded in `reading` and spends nothing, but does not refuse the others.
    pub shadow: bool,
    pub reading: Reading,
    pub hold: Option<Hold>,
}

/// Where held units are, so that they can be settled.
#[derive(Clone, Copy, Debug)]
pub enum Hold {
    /// The cell's key in its shard.
    Memory(u64),
    /// The hold's id in the cell.
    Redis(u64),
}

/// The outcome of taking a stage's charges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    All,
    /// Nothing was charged. The readings say which refused.
    Refused,
    /// Nothing was charged, because the named cap on this instance is reached.
    Full(&'static str),
}

impl<'a> Charge<'a> {
    pub fn new(
        table: &'a Table,
        numbers: &'a BoundQuota,
        subject: u64,
        ask: Ask,
        mode: Mode,
    ) -> Charge<'a> {
        Charge {
            table,
            numbers,
            subject,
            ask,
            mode,
            shadow: false,
            reading: Reading::default(),
            hold: None,
        }
    }

    /// Whether this charge keeps the request out.
    pub fn refuses(&self) -> bool {
        self.reading.refused.is_some() && !self.shadow
    }

    /// Tells this allowance from every other in the process.
    pub fn cell(&self) -> (u64, u64) {
        (
            self.table.id(),
            memory::cell_key(self.subject, &self.numbers.quota),
        )
    }
}
