//! What a long answer still holds. It borrows nothing, so a stream does not keep its config in
//! memory.

use std::sync::Arc;

use super::State;
use super::gates::Slot;
use super::stakes::Stakes;
use super::tab::Tab;
use crate::clock;
use crate::limit::Time;
use crate::policy::{Amounts, Unit};
use crate::store::{CellId, Hold, RedisStore, Table};

/// The slots of a request that has been answered, and the holds that await the answer's end. They
/// are settled when this is dropped, if not before.
pub struct Retained {
    pub(super) state: Arc<State>,
    pub(super) redis: Option<Arc<RedisStore>>,
    pub(super) holds: Vec<RetainedHold>,
    pub(super) slot: Option<Slot>,
    pub(super) stakes: Stakes,
    pub(super) tab: Option<Tab>,
    /// What the answer has said was used, once it has ended.
    pub used: Option<Amounts>,
}

pub(super) struct RetainedHold {
    /// Among the policy's limits.
    pub index: usize,
    pub table: Arc<Table>,
    pub cell: CellId,
    pub hold: Hold,
    pub units: u64,
    /// In which it spends what was used. `None` if it spends nothing.
    pub unit: Option<Unit>,
}

impl Retained {
    /// Takes a piece of the answer's body.
    pub fn observe(&mut self, piece: &[u8]) {
        if let Some(tab) = &mut self.tab {
            tab.gauge.feed(piece);
        }
    }

    /// A second call does nothing.
    pub async fn free(&mut self, now: Time) {
        let cells: Vec<CellId> = self.holds.iter().map(|held| held.cell).collect();
        let in_redis = self.free_in_memory(now);
        if let Some(redis) = &self.redis {
            redis.settle(&in_redis, now).await;
            cells
                .into_iter()
                .for_each(|cell| self.state.queues.wake(cell, None));
        }
    }

    /// Gives the holds that are in Redis.
    fn free_in_memory(&mut self, now: Time) -> Vec<(u64, u64)> {
        if let Some(Tab { gauge, payers }) = self.tab.take() {
            let used = *self.used.insert(gauge.read());
            self.state
                .count_use(payers.each_ref().map(Option::as_deref), used, now);
            let unit = |index| self.holds.iter().find(|held| held.index == index)?.unit;
            self.stakes
                .settled(|index| Some(unit(index)?.of(used)), now);
        }
        self.slot = None;
        self.stakes.vacate();
        let mut in_redis = Vec::new();
        for held in self.holds.drain(..) {
            let spent = held
                .unit
                .zip(self.used)
                .map_or(0, |(unit, used)| unit.of(used));
            match held.hold {
                Hold::Memory(key) => {
                    held.table
                        .settle(held.cell.key, key, held.units, spent, now);
                    self.state.queues.wake(held.cell, None);
                }
                Hold::Redis(id) => in_redis.push((id, spent)),
            }
        }
        in_redis
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        let now = clock::now();
        let in_redis = self.free_in_memory(now);
        if let Some(redis) = &self.redis {
            redis.settle_later(&in_redis, now);
        }
    }
}
