//! What this instance must remember for Redis: its pending settlements, and its balances of long limits.
//!
//! It lasts as long as the process, whatever a reload does to the connection. It is saved in `state_dir` and
//! handed over in an upgrade, as lines of JSON. `docs/stored-data.md` has the format.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::pending_settlements::PendingSettlements;
use super::quota_balances::Balances;
use super::script::{Balance, Item};
use crate::limit::{Ask, Ends, Quota, Time};
use crate::store::{Memory, Mode, Unsaved};

const VERSION: u32 = 1;
/// The most lines in one message to a new process. The old process's requests wait while a message is sent.
const LINES_PER_MESSAGE: usize = 2_000;

/// The settlements that Redis has yet to apply, and the last known balances of long limits.
#[derive(Default)]
pub struct RedisBacklog {
    pending: Mutex<PendingSettlements>,
    balances: Mutex<Balances>,
    has_changed: AtomicBool,
}

/// One pending settlement or balance, as it is stored.
#[derive(Serialize, Deserialize)]
pub(super) struct Line {
    version: u32,
    key: String,
    quota: [u64; 4],
    ends: Ends,
    long: bool,
    released_if_lost: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    debt: Option<StoredSettlement>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    balance: Option<Balance>,
}

/// The fields of a stored line that only a pending settlement has.
#[derive(Serialize, Deserialize)]
struct StoredSettlement {
    id: u64,
    units: u64,
    held_in: u64,
    ended: u64,
}

impl Line {
    fn of_balance(item: &Item) -> Line {
        Line {
            version: VERSION,
            key: item.key.clone(),
            quota: item.quota.to_numbers(),
            ends: item.ask.ends,
            long: item.is_long,
            released_if_lost: item.is_released_if_lost,
            debt: None,
            balance: item.balance,
        }
    }

    pub(super) fn of_settlement(item: &Item) -> Line {
        let debt = StoredSettlement {
            id: item.id,
            units: item.amount,
            held_in: item.held_in,
            ended: item.ended.as_micros(),
        };
        Line {
            debt: Some(debt),
            balance: None,
            ..Line::of_balance(item)
        }
    }

    pub(super) fn into_item(self) -> Option<Item> {
        let debt = self.debt.as_ref();
        Some(Item {
            key: self.key,
            quota: Quota::from_numbers(self.quota).filter(|_| self.version == VERSION)?,
            age: Duration::ZERO,
            ask: Ask {
                ends: self.ends,
                ..Ask::default()
            },
            mode: Mode::Hold,
            shadow: false,
            id: debt.map_or(0, |debt| debt.id),
            amount: debt.map_or(0, |debt| debt.units),
            back: 0,
            is_released_if_lost: self.released_if_lost,
            is_long: self.long,
            balance: self.balance,
            held_in: debt.map_or(0, |debt| debt.held_in),
            ended: Time::from_micros(debt.map_or(0, |debt| debt.ended)),
        })
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

impl RedisBacklog {
    pub(super) fn pending(&self) -> MutexGuard<'_, PendingSettlements> {
        self.pending.lock()
    }

    pub(super) fn balances(&self) -> MutexGuard<'_, Balances> {
        self.balances.lock()
    }

    /// Marks the backlog as changed, so that it is saved again.
    pub fn note_change(&self) {
        self.has_changed.store(true, Relaxed);
    }

    /// The number of settlements that wait for Redis.
    pub fn waiting(&self) -> usize {
        self.pending().len()
    }

    /// The number of settlements that were dropped because too many were waiting.
    pub fn dropped(&self) -> u64 {
        self.pending().dropped
    }

    /// The whole backlog as lines of JSON, if it has changed since the last call.
    pub fn export(&self) -> Option<String> {
        if !self.has_changed.swap(false, Relaxed) {
            return None;
        }
        let mut lines: Vec<Line> = self.pending().items().map(Line::of_settlement).collect();
        lines.extend(self.balances().items().map(Line::of_balance));
        Some(lines.iter().map(|line| line.to_json() + "\n").collect())
    }

    /// Takes in what [`RedisBacklog::export`] or an earlier process has written.
    pub fn import(&self, text: &str, now: Time) {
        let lines = text
            .lines()
            .filter_map(|line| serde_json::from_str::<Line>(line).ok());
        for item in lines.filter_map(Line::into_item) {
            match item.balance {
                Some(balance) => self.balances().learn(&item, balance, now),
                None => self.pending().add(item),
            }
        }
        self.balances().check_all_soon();
        self.note_change();
    }

    /// Gives the balances to the process that has taken over.
    pub fn share_balances(&self, memory: &Memory) {
        let lines: Vec<Line> = self.balances().items().map(Line::of_balance).collect();
        for message in lines.chunks(LINES_PER_MESSAGE) {
            send(message, memory);
        }
    }

    /// Moves the pending settlements to the process that has taken over. If there is none, they stay here.
    pub fn hand_over_pending(&self, memory: &Memory) {
        if !memory.is_handed_over() {
            return;
        }
        let pending = std::mem::take(&mut *self.pending());
        let items: Vec<&Item> = pending.items().collect();
        for message in items.chunks(LINES_PER_MESSAGE) {
            let lines: Vec<Line> = message
                .iter()
                .map(|item| Line::of_settlement(item))
                .collect();
            if !send(&lines, memory) {
                message
                    .iter()
                    .for_each(|item| self.pending().add((*item).clone()));
            }
        }
    }
}

fn send(lines: &[Line], memory: &Memory) -> bool {
    let text: Vec<String> = lines.iter().map(Line::to_json).collect();
    memory.hand_over(Unsaved::RedisBacklog(text.join("\n")))
}
