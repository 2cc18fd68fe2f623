//! What a long answer still holds. It borrows nothing, so a stream does not keep its config in
//! memory.

use std::sync::Arc;

use super::State;
use super::gates::Slot;
use super::stakes::Stakes;
use crate::clock;
use crate::limit::Time;
use crate::store::{CellId, Hold, RedisStore, Table};

/// The slots of a request that has been answered. They are freed when this is dropped, if not
/// before.
pub struct Retained {
    pub(super) state: Arc<State>,
    pub(super) redis: Option<Arc<RedisStore>>,
    pub(super) holds: Vec<RetainedHold>,
    pub(super) slot: Option<Slot>,
    pub(super) stakes: Stakes,
}

pub(super) struct RetainedHold {
    pub table: Arc<Table>,
    pub cell: CellId,
    pub hold: Hold,
    pub units: u64,
}

impl Retained {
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
        self.slot = None;
        self.stakes.vacate();
        let mut in_redis = Vec::new();
        for RetainedHold {
            table,
            cell,
            hold,
            units,
        } in self.holds.drain(..)
        {
            match hold {
                Hold::Memory(key) => {
                    table.settle(cell.key, key, units, 0, now);
                    self.state.queues.wake(cell, None);
                }
                Hold::Redis(id) => in_redis.push((id, 0)),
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
