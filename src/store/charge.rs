//! Charges: what a request asks of a store, and the result that the store fills in.

use super::memory::cell_key;
use super::{BoundQuota, Table};
use crate::fair_cap::Cap;
use crate::limit::{Ask, Reading};

/// Identifies a cell, which holds the counts of one allowance: one key in one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CellId {
    /// The [id](Table::id) of its limit's table.
    pub table: u64,
    pub key: u64,
}

/// A store takes charges in whatever their caller wraps them in.
impl<'a> AsMut<Charge<'a>> for Charge<'a> {
    fn as_mut(&mut self) -> &mut Charge<'a> {
        self
    }
}

/// How a charge takes its units. The discriminants are sent to the Lua script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Only read the allowance, and take nothing.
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
    /// The limit's table, which identifies the limit and holds its counts when they are in memory.
    pub table: &'a Table,
    pub numbers: &'a BoundQuota,
    /// The digest of the subject whose allowance is charged.
    pub subject: u64,
    pub ask: Ask,
    pub mode: Mode,
    /// Whether the limit is in shadow mode. Its refusal is recorded in `reading` and spends nothing, but does
    /// not stop the other charges.
    pub shadow: bool,
    /// Whether its limit is a long one, whose count in Redis is kept right through outages.
    pub is_long: bool,
    pub reading: Reading,
    /// Set by a [peek](Mode::Peek): the units that are spent or held. Unlike what is left, this also shows
    /// use beyond the capacity, and use under a lockout.
    pub used: u64,
    pub hold: Option<Hold>,
}

/// Where held units are, so that they can be settled.
#[derive(Clone, Copy, Debug)]
pub enum Hold {
    /// The cell's key in its shard.
    Memory(u64),
    /// The hold's id in the cell.
    Redis(u64),
    /// A long limit's hold that was taken while Redis is down.
    Deferred {
        id: u64,
        /// The key of the cell that stands in for Redis, unless the limit is `open`.
        in_memory: Option<u64>,
    },
}

/// The outcome of taking a stage's charges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    All,
    /// Nothing was charged. The readings say which refused.
    Refused,
    /// Nothing was charged, because the named cap on this instance is reached.
    Full(Cap),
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
            is_long: false,
            reading: Reading::default(),
            used: 0,
            hold: None,
        }
    }

    /// Whether this charge refuses the request. A charge in shadow mode never does.
    pub fn refuses(&self) -> bool {
        self.reading.refused.is_some() && !self.shadow
    }

    /// The cell of the allowance that this charge draws on.
    pub fn cell(&self) -> CellId {
        CellId {
            table: self.table.id(),
            key: cell_key(self.subject, &self.numbers.quota),
        }
    }
}
