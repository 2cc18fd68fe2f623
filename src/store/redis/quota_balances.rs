//! What this instance last learned from Redis about each allowance of a long limit.
//!
//! That has two uses. While Redis is down, it tells how much of a quota is left. And if Redis loses a
//! cell, by a restart or by eviction, the next call on that cell puts the use back.

use std::time::Duration;

use foldhash::HashMap;

use super::script::{Balance, Item};
use crate::limit::{Meter, Time};

/// The most balances that are kept. Only those of customers' quotas may take the second half.
const MAX_BALANCES: usize = 524_288;
/// A balance that no request has brought up to date for this long is compared with Redis.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// One allowance's balance, and when this instance learned it.
struct Entry {
    /// Names the cell and its numbers, and has the balance.
    item: Item,
    learned: Time,
}

/// The last known balance of each allowance of a long limit.
#[derive(Default)]
pub struct Balances {
    /// The balances, in the order in which they are compared with Redis.
    entries: Vec<Entry>,
    /// Indexes into `entries`, by the key of the cell.
    by_key: HashMap<String, usize>,
    next: usize,
    /// How many entries must still be compared without delay, since Redis is known to have lost a cell.
    urgent: usize,
}

impl Balances {
    pub fn get(&self, key: &str) -> Option<Balance> {
        self.entries[*self.by_key.get(key)?].item.balance
    }

    /// Takes in the state in which a call has left the cell of `item`.
    pub fn learn(&mut self, item: &Item, balance: Balance, now: Time) {
        let Some(&index) = self.by_key.get(&item.key) else {
            return self.insert(item.clone(), balance, now);
        };
        let total = self.entries.len();
        let entry = &mut self.entries[index];
        let known = entry.item.balance.unwrap_or_default();
        // Replies can be taken in out of order.
        if known.origin == balance.origin && known.at > balance.at {
            return;
        }
        if known.used > 0
            && balance.origin != 0
            && known.origin != balance.origin
            && self.urgent == 0
        {
            self.urgent = total;
        }
        entry.learned = now;
        (entry.item.quota, entry.item.balance) = (item.quota, Some(balance));
    }

    fn insert(&mut self, item: Item, balance: Balance, now: Time) {
        let most = if item.is_released_if_lost {
            MAX_BALANCES
        } else {
            MAX_BALANCES / 2
        };
        if self.entries.len() < most {
            self.by_key.insert(item.key.clone(), self.entries.len());
            let item = Item {
                balance: Some(balance),
                ..item
            };
            self.entries.push(Entry { item, learned: now });
        }
    }

    pub fn forget(&mut self, key: &str) {
        let Some(index) = self.by_key.remove(key) else {
            return;
        };
        self.entries.swap_remove(index);
        if let Some(moved) = self.entries.get(index) {
            self.by_key.insert(moved.item.key.clone(), index);
        }
    }

    /// Has every balance compared with Redis soon, since an outage may have hidden a restart.
    pub fn check_all_soon(&mut self) {
        self.urgent = self.entries.len();
    }

    /// The next balances to compare with Redis, among up to `most` whose key starts with `prefix`.
    /// Those that have run down to nothing are forgotten instead, once a period has passed.
    pub fn due(&mut self, prefix: &str, most: usize, wall: Time, now: Time) -> Vec<Item> {
        let mut due = Vec::new();
        let is_urgent = self.urgent > 0;
        for _ in 0..most.min(self.entries.len()) {
            self.urgent = self.urgent.saturating_sub(1);
            self.next = (self.next + 1) % self.entries.len();
            let Entry { item, learned } = &self.entries[self.next];
            if item.used_at(wall) == 0 {
                if now.since(*learned) > item.quota.period() {
                    self.forget(&item.key.clone());
                }
            } else if (is_urgent || now.since(*learned) >= FRESH_FOR)
                && item.key.starts_with(prefix)
            {
                due.push(item.clone());
            }
        }
        due
    }

    pub fn is_urgent(&self) -> bool {
        self.urgent > 0
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.entries.iter().map(|entry| &entry.item)
    }
}

impl Item {
    /// The number of units that the item's balance says are in use at `wall`. A sliding log's entries are not
    /// known, so they all count as if they were the newest.
    pub fn used_at(&self, wall: Time) -> u64 {
        let Balance { at, used, rest, .. } = self.balance.unwrap_or_default();
        let at = Time::from_micros(at);
        if self.quota.algorithm == crate::limit::Algorithm::SlidingLog {
            return if wall < at + self.quota.period() {
                used
            } else {
                0
            };
        }
        let quota = self.quota.with_skew(0);
        let mut meter = Meter {
            at,
            used,
            rest,
            ..Meter::default()
        };
        meter.advance(&quota, wall);
        meter.occupied(&quota)
    }
}
