//! The new process's side of an upgrade: it takes and settles charges for the old process, until that exits.
//!
//! The invariant: every hold of the old process ends. Holds that are unsettled when it exits are given back
//! or count as spent, as [`Table::releases_lost_holds`] says.

use std::io::{self, BufRead, Write};
use std::sync::Arc;

use foldhash::HashMap;

use super::handover_old_process::{Call, ChargeRequest, TakeReply, Unsaved};
use super::{BoundQuota, Memory, Table, handover_charges};
use crate::clock;
use crate::limit::{Cause, Quota, Time};
use crate::store::{CellId, Charge, ExpiringEntry, Hold, KnownAddress, Taken};

/// Serves the old process's calls, and tracks the holds that it has in this process's tables.
#[derive(Default)]
pub struct PredecessorServer {
    /// The units that are held, by the table's id, the key that chooses the shard, and the cell's own key.
    holds: HashMap<(u64, u64, u64), (Arc<Table>, u64)>,
    /// The old process's numbers, by table and tier.
    numbers: HashMap<(u64, String, [u64; 4]), BoundQuota>,
}

/// An event from the old process's calls, which the rest of this process must act on.
pub enum PredecessorEvent {
    /// A hold in this allowance has ended.
    Freed(CellId),
    /// A request in the old process waits for this many units of this allowance.
    Awaited(CellId, u64),
    Unsaved(Unsaved),
}

impl PredecessorServer {
    pub(in crate::store) fn add_hold(
        &mut self,
        table: &Arc<Table>,
        home: u64,
        key: u64,
        units: u64,
    ) {
        self.holds
            .entry((table.id(), home, key))
            .or_insert_with(|| (table.clone(), 0))
            .1 += units;
    }

    /// Answers calls until the old process has gone.
    pub fn serve(
        mut self,
        memory: &Memory,
        calls: impl BufRead,
        mut answers: impl Write,
        notify: impl Fn(PredecessorEvent),
    ) {
        let _ = calls.lines().try_for_each(|line| {
            let granted = self.run(memory, serde_json::from_str(&line?)?, &notify, clock::now());
            answers.write_all((serde_json::to_string(&granted)? + "\n").as_bytes())?;
            io::Result::Ok(())
        });
        for ((id, home, key), (table, units)) in self.holds {
            table.settle(home, key, units, table.spent_if_lost(units), clock::now());
            notify(PredecessorEvent::Freed(CellId {
                table: id,
                key: home,
            }));
        }
    }

    fn run(
        &mut self,
        memory: &Memory,
        call: Call,
        notify: &impl Fn(PredecessorEvent),
        now: Time,
    ) -> Option<TakeReply> {
        match call {
            Call::Take(wanted) => return Some(self.take(memory, &wanted, notify, now)),
            Call::Settle {
                table: id,
                home,
                key,
                held,
                spent,
            } => {
                let (table, units) = self.holds.remove(&(id, home, key))?;
                table.settle(home, key, held.min(units), spent, now);
                if units > held {
                    self.add_hold(&table, home, key, units - held);
                }
                notify(PredecessorEvent::Freed(CellId {
                    table: id,
                    key: home,
                }));
            }
            Call::Disown {
                table: id,
                home,
                key,
                held,
            } => {
                let (table, units) = self.holds.remove(&(id, home, key))?;
                if units > held {
                    self.add_hold(&table, home, key, units - held);
                }
            }
            Call::Ticket {
                key,
                client,
                expires,
                sealed,
            } => {
                let entry = ExpiringEntry {
                    key: u128::from_le_bytes(key),
                    client,
                    expires: Time::from_micros(expires),
                    value: sealed,
                };
                memory.note_ticket(entry, now);
            }
            Call::Adopt(unsaved) => notify(PredecessorEvent::Unsaved(unsaved)),
            Call::Reset { table, key } => memory.table_by_id(table)?.clear(key),
            Call::Remember { account, address } => {
                memory.remember(KnownAddress { account, address }, now)
            }
        }
        None
    }

    fn take(
        &mut self,
        memory: &Memory,
        wanted: &[ChargeRequest],
        notify: &impl Fn(PredecessorEvent),
        now: Time,
    ) -> TakeReply {
        let bound: Vec<_> = wanted
            .iter()
            .map(|wanted| self.bind(memory, wanted, now))
            .collect();
        let known = wanted
            .iter()
            .zip(&bound)
            .filter_map(|(wanted, bound)| Some((wanted, bound.as_ref()?)));
        let mut charges: Vec<Charge<'_>> = known
            .map(|(wanted, (table, numbers))| handover_charges::charge(wanted, table, numbers))
            .collect();
        let taken = Memory::take(&mut charges, now);

        for charge in &charges {
            if charge.reading.refused == Some(Cause::Held) && !charge.ask.max_wait.is_zero() {
                notify(PredecessorEvent::Awaited(charge.cell(), charge.ask.units));
            }
        }
        let mut charges = charges.iter();
        let mut answer = |table: &Arc<Table>| {
            let charge = charges.next()?;
            if let Some(Hold::Memory(key)) = charge.hold {
                self.add_hold(table, charge.cell().key, key, charge.ask.units);
            }
            Some(handover_charges::answer(charge))
        };
        let answers = bound
            .iter()
            .map(|bound| answer(&bound.as_ref()?.0))
            .collect();
        TakeReply {
            is_full: matches!(taken, Taken::Full(_)),
            answers,
        }
    }

    /// Finds the table and the numbers for a charge of the old process. Returns `None` if this process has no
    /// such limit.
    fn bind(
        &mut self,
        memory: &Memory,
        wanted: &ChargeRequest,
        now: Time,
    ) -> Option<(Arc<Table>, BoundQuota)> {
        let table = memory.table_by_id(wanted.table)?;
        let quota = Quota::from_numbers(wanted.quota)?;
        let name = (table.serial(), wanted.tier.clone(), wanted.quota);
        let numbers = self
            .numbers
            .entry(name)
            .or_insert_with(|| table.adopt(&wanted.tier, quota, now))
            .clone();
        Some((table, numbers))
    }
}
