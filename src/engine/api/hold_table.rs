//! The table of the decision API's open holds, and the JSON that describes a hold in Redis and in the handover.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::engine::fair::claims::FairClaims;
use crate::keyed_lock::KeyedLock;
use crate::limit::Time;
use crate::store::{CellId, Hold, RedisStore, Table};

const VERSION: u32 = 1;

const MAX_HOLDS: usize = 100_000;

/// How many holds are looked up in Redis at each round, to find those that another instance has settled.
const CHECKS_PER_ROUND: usize = 64;

/// A random number, which only the caller that took the hold knows.
pub type HoldId = u128;

/// The open holds. They outlive a reload.
#[derive(Default)]
pub struct ApiHolds {
    open: Mutex<OpenHolds>,
    /// Makes the calls that end one hold take turns, since only the first finds its record in Redis.
    pub(super) turns: KeyedLock,
}

#[derive(Default)]
struct OpenHolds {
    by_id: BTreeMap<HoldId, ApiHold>,
    by_expiry: BTreeSet<(Time, HoldId)>,
    /// What the process before this one has handed over, and this one has not taken in yet.
    inherited: Vec<Record>,
    /// The id after which the next round of checks begins.
    checked_up_to: HoldId,
}

/// All that one call holds.
pub(super) struct ApiHold {
    pub expires: Time,
    /// The number of entries in the call.
    pub entries: usize,
    pub parts: Vec<Part>,
    pub redis: Option<Arc<RedisStore>>,
    pub claims: FairClaims,
}

/// What a call holds of one allowance.
pub(super) struct Part {
    pub terms: Terms,
    pub table: Arc<Table>,
    pub hold: Hold,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Terms {
    /// Its place in the call's list.
    pub position: usize,
    pub units: u64,
    /// Whether it is of a concurrency limit, and so spends nothing.
    pub is_slot: bool,
    pub table: u64,
    pub cell: u64,
}

/// A hold, or its end, as JSON for Redis and for the handover.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub version: u32,
    pub id: HoldId,
    pub state: State,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    /// `expires` is in microseconds, by the wall clock.
    Open {
        expires: u64,
        entries: usize,
        parts: Vec<(Terms, Place)>,
    },
    Settled(Vec<u64>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Place {
    Memory(u64),
    Redis(String),
}

pub(super) fn to_json(id: HoldId, state: State) -> String {
    serde_json::to_string(&Record {
        version: VERSION,
        id,
        state,
    })
    .unwrap_or_default()
}

pub(super) fn from_json(text: &[u8]) -> Option<Record> {
    serde_json::from_slice(text)
        .ok()
        .filter(|record: &Record| record.version == VERSION)
}

impl Terms {
    pub(super) fn spent(&self, units: &[u64]) -> u64 {
        let stated = units.get(self.position).or(units.first());
        if self.is_slot {
            0
        } else {
            stated.copied().unwrap_or(self.units)
        }
    }

    pub(super) fn cell(&self) -> CellId {
        CellId {
            table: self.table,
            key: self.cell,
        }
    }
}

impl ApiHolds {
    pub fn is_full(&self) -> bool {
        self.count() >= MAX_HOLDS
    }

    pub fn count(&self) -> usize {
        self.open.lock().by_id.len()
    }

    /// Takes in a hold, or its end, from the process before this one.
    pub fn import(&self, text: &str) {
        self.open
            .lock()
            .inherited
            .extend(from_json(text.as_bytes()));
    }

    /// The number of entries in the call that took the hold.
    pub(super) fn entries_of(&self, id: HoldId) -> Option<usize> {
        self.open.lock().by_id.get(&id).map(|hold| hold.entries)
    }

    pub(super) fn take_inherited(&self) -> Vec<Record> {
        std::mem::take(&mut self.open.lock().inherited)
    }

    pub(super) fn insert(&self, id: HoldId, hold: ApiHold) {
        let mut open = self.open.lock();
        open.by_expiry.insert((hold.expires, id));
        open.by_id.insert(id, hold);
    }

    pub(super) fn remove(&self, id: HoldId) -> Option<ApiHold> {
        let mut open = self.open.lock();
        let hold = open.by_id.remove(&id)?;
        open.by_expiry.remove(&(hold.expires, id));
        Some(hold)
    }

    /// One hold whose time is up at `now`.
    pub(super) fn first_expired(&self, now: Time) -> Option<HoldId> {
        let (expires, id) = *self.open.lock().by_expiry.first()?;
        (expires <= now).then_some(id)
    }

    /// The Redis in which the hold is described, if it is.
    pub(super) fn redis_of(&self, id: HoldId) -> Option<Arc<RedisStore>> {
        let open = self.open.lock();
        open.by_id
            .get(&id)
            .filter(|hold| hold.is_in_redis())?
            .redis
            .clone()
    }

    /// The next few holds that are described in Redis.
    pub(super) fn next_to_check(&self) -> Vec<HoldId> {
        let mut open = self.open.lock();
        let next: Vec<_> = open
            .by_id
            .range(open.checked_up_to..)
            .take(CHECKS_PER_ROUND)
            .collect();
        let up_to = next.get(CHECKS_PER_ROUND - 1).map_or(0, |(id, _)| **id);
        let shared = next
            .iter()
            .filter(|(_, hold)| hold.is_in_redis())
            .map(|(id, _)| **id)
            .collect();
        open.checked_up_to = up_to;
        shared
    }
}

impl ApiHold {
    pub(super) fn is_in_redis(&self) -> bool {
        self.parts
            .iter()
            .any(|part| matches!(part.hold, Hold::Redis(_)))
    }
}
