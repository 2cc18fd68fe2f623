//! Ends holds in Redis, now or after an outage, and keeps long limits right through one.

use std::sync::Arc;

use super::backlog::Line;
use super::script::{Item, Operation};
use super::{RedisStore, script};
use crate::clock;
use crate::limit::Time;
use crate::store::{Charge, Hold};

/// The most pending settlements or balances that one round of background work sends.
const PER_ROUND: usize = 256;
/// The most rounds in one call, so that holds are renewed in time.
const MAX_ROUNDS: usize = 16;
/// The balances that are looked at in each round while nothing is known to be lost.
const ROUTINE_CHECKS: usize = 16;

impl RedisStore {
    /// Ends holds that [`RedisStore::take`] made, each given as its id and the units to spend.
    pub async fn settle(&self, holds: &[(u64, u64)], now: Time) {
        self.run_or_queue(Operation::Settle, self.stop_renewing(holds, now), now)
            .await;
    }

    /// As [`RedisStore::settle`], without waiting.
    pub fn settle_later(self: &Arc<Self>, holds: &[(u64, u64)], now: Time) {
        self.run_later(Operation::Settle, self.stop_renewing(holds, now), now);
    }

    /// Stops renewing these holds, and returns the items that settle them.
    fn stop_renewing(&self, holds: &[(u64, u64)], now: Time) -> Vec<Item> {
        let mut live = self.holds.lock();
        let settling = |&(id, amount): &(u64, u64)| {
            Some(Item {
                amount,
                ended: clock::wall(now),
                ..live.remove(&id)?
            })
        };
        holds.iter().filter_map(settling).collect()
    }

    /// Makes a hold for a long limit's charge that was admitted while Redis is down. `in_memory` is
    /// the key of the cell that holds its units meanwhile, if one does.
    pub fn defer(&self, charge: &Charge<'_>, in_memory: Option<u64>, now: Time) -> Hold {
        let id = self.ids.next();
        self.deferred.lock().insert(
            id,
            Item {
                id,
                ..self.item(charge, now)
            },
        );
        Hold::Deferred { id, in_memory }
    }

    /// Ends a hold that [`RedisStore::defer`] made. The units are added in Redis when it returns.
    pub fn settle_deferred(&self, id: u64, amount: u64, now: Time) {
        let Some(item) = self.deferred.lock().remove(&id).filter(|_| amount > 0) else {
            return;
        };
        let ended = clock::wall(now);
        self.backlog.pending().add_unsent(Item {
            amount,
            ended,
            ..item
        });
        self.backlog.note_change();
    }

    /// Sets the use of a long limit's cell in memory to what this instance last knew of it, with what
    /// it has used since. An allowance that it has not seen is taken to have a tenth left, and then
    /// the result is `false`.
    pub fn copy_to_memory(&self, charge: &Charge<'_>, now: Time) -> bool {
        let mut item = self.item(charge, now);
        item.balance = self.backlog.balances().get(&item.key);
        let capacity = item.quota.capacity;
        let known = match item.balance {
            Some(_) => item.used_at(clock::wall(now)),
            None => capacity - capacity.div_ceil(10),
        };
        let used = known + self.backlog.pending().unapplied_units(&item.key);
        charge
            .table
            .set_used(charge.subject, charge.numbers, charge.ask.ends, used, now);
        item.balance.is_some()
    }

    /// Forgets the balance of an allowance that has been reset.
    pub fn forget_balance(&self, charge: &Charge<'_>, now: Time) {
        self.backlog.balances().forget(&self.item(charge, now).key);
        self.backlog.note_change();
    }

    pub(super) fn queue_settlements(&self, items: impl IntoIterator<Item = Item>) {
        let mut pending = self.backlog.pending();
        items.into_iter().for_each(|item| pending.add(item));
        self.backlog.note_change();
    }

    /// Sends the pending settlements that are due.
    pub async fn send_pending_settlements(&self, now: Time) {
        let prefix = script::key_prefix(&self.settings().prefix);
        for _ in 0..MAX_ROUNDS {
            if self.link.is_down() {
                return;
            }
            let due = self.backlog.pending().due(&prefix, PER_ROUND, now);
            if due.is_empty() || self.run_each(Operation::Settle, &due, now).await.is_err() {
                return;
            }
            let mut pending = self.backlog.pending();
            due.iter().for_each(|item| pending.responded(item, now));
            self.backlog.note_change();
        }
    }

    /// Compares some balances with Redis, which puts back the use of any cell that it has lost.
    pub async fn check_balances(&self, now: Time) {
        let prefix = script::key_prefix(&self.settings().prefix);
        for _ in 0..MAX_ROUNDS {
            if self.link.is_down() {
                return;
            }
            let is_urgent = self.backlog.balances().is_urgent();
            let most = if is_urgent { PER_ROUND } else { ROUTINE_CHECKS };
            let due = self
                .backlog
                .balances()
                .due(&prefix, most, clock::wall(now), now);
            if self.run_each(Operation::Restore, &due, now).await.is_err() || !is_urgent {
                return;
            }
        }
    }
}

impl RedisStore {
    /// An open hold as text, by which another process can [adopt](Self::adopt_hold) it.
    pub fn describe_hold(&self, id: u64) -> Option<String> {
        let item = self.holds.lock().get(&id)?.clone();
        Some(
            Line::of_settlement(&Item {
                amount: item.ask.units,
                ..item
            })
            .to_json(),
        )
    }

    /// Renews another process's hold from now on, so that this one can settle it. Returns its id.
    pub fn adopt_hold(&self, text: &str) -> Option<u64> {
        let mut item = serde_json::from_str::<Line>(text).ok()?.into_item()?;
        item.ask.units = std::mem::take(&mut item.amount);
        let id = item.id;
        self.holds.lock().insert(id, item);
        Some(id)
    }

    /// Stops renewing a hold that another process has adopted.
    pub fn forget_hold(&self, id: u64) {
        self.holds.lock().remove(&id);
    }
}
