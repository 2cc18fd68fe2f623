//! Settlements that Redis has yet to apply.
//!
//! A settlement becomes pending in three ways. The call that settles a hold fails. The call that takes a hold
//! times out, and Redis may run it all the same, even after the first try to end it. Or a long limit is used
//! during an outage, with no hold in Redis at all. The script applies each settlement once, however often it
//! is sent.

use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::script::Item;
use crate::limit::Time;

/// The most pending settlements that are kept. Only those of customers' quotas may take the second half, so
/// that a flood of addresses cannot crowd them out.
const MAX_PENDING: usize = 262_144;
/// The pause before a settlement whose call has failed is sent again.
const RETRY: Duration = Duration::from_millis(200);
/// The pauses between the releases of a hold whose own call may yet be run.
const PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(8)];
const DAY: u64 = 86_400_000_000;

/// One settlement that waits for Redis, and when to send it next.
struct PendingSettlement {
    item: Item,
    due: Time,
    /// Whether Redis may have applied the settlement, in which case its amount must not change any more.
    is_sent: bool,
    /// How many times Redis has replied to the settlement.
    responded: usize,
}

/// All pending settlements, by the key of their cell.
#[derive(Default)]
pub struct PendingSettlements {
    by_key: HashMap<String, SmallVec<[PendingSettlement; 1]>>,
    count: usize,
    /// The number of settlements that were dropped because there was no room.
    pub dropped: u64,
}

impl PendingSettlements {
    pub fn len(&self) -> usize {
        self.count
    }

    /// Adds a settlement that Redis may have seen.
    pub fn add(&mut self, item: Item) {
        self.push(item, true);
    }

    /// Adds use during an outage. All the use of one allowance on one day makes one settlement.
    pub fn add_unsent(&mut self, item: Item) {
        let is_same = |settlement: &&mut PendingSettlement| {
            let day = |item: &Item| item.ended.as_micros() / DAY;
            !settlement.is_sent
                && settlement.item.ask.ends == item.ask.ends
                && day(&settlement.item) == day(&item)
        };
        let pending = self.by_key.get_mut(&item.key);
        match pending.and_then(|pending| pending.iter_mut().find(is_same)) {
            Some(settlement) => settlement.item.amount += item.amount,
            None => self.push(item, false),
        }
    }

    fn push(&mut self, item: Item, is_sent: bool) {
        let is_quota = item.is_long && item.is_released_if_lost;
        if self.count
            >= if is_quota {
                MAX_PENDING
            } else {
                MAX_PENDING / 2
            }
        {
            self.dropped += 1;
            return;
        }
        self.count += 1;
        let pending = self.by_key.entry(item.key.clone()).or_default();
        pending.push(PendingSettlement {
            item,
            due: Time::EPOCH,
            is_sent,
            responded: 0,
        });
    }

    /// The units that are still to be spent in the cell at `key`.
    pub fn unapplied_units(&self, key: &str) -> u64 {
        let pending = self.by_key.get(key).into_iter().flatten();
        pending.map(|settlement| settlement.item.amount).sum()
    }

    /// Up to `most` settlements that are due, among those whose key starts with `prefix`. They stay until
    /// [`PendingSettlements::responded`] is told of them.
    pub fn due(&mut self, prefix: &str, most: usize, now: Time) -> Vec<Item> {
        let pending = self.by_key.values_mut().flatten();
        let due = pending
            .filter(|settlement| settlement.due <= now && settlement.item.key.starts_with(prefix));
        let send = |settlement: &mut PendingSettlement| {
            (settlement.is_sent, settlement.due) = (true, now + RETRY);
            settlement.item.clone()
        };
        due.take(most).map(send).collect()
    }

    /// Makes every settlement that has had no reply due at once, when an outage has ended.
    pub fn retry_now(&mut self) {
        let pending = self.by_key.values_mut().flatten();
        pending
            .filter(|settlement| settlement.responded == 0)
            .for_each(|settlement| settlement.due = Time::EPOCH);
    }

    /// Records that Redis has run a settlement, and removes it. One that spends nothing is first repeated
    /// after each of the [`PAUSES`].
    pub fn responded(&mut self, item: &Item, now: Time) {
        let Some(pending) = self.by_key.get_mut(&item.key) else {
            return;
        };
        let before = pending.len();
        pending.retain(|settlement| {
            if settlement.item.id != item.id {
                return true;
            }
            let pause = PAUSES
                .get(settlement.responded)
                .filter(|_| settlement.item.amount == 0);
            settlement.responded += 1;
            pause
                .inspect(|pause| settlement.due = now + **pause)
                .is_some()
        });
        self.count -= before - pending.len();
        if pending.is_empty() {
            self.by_key.remove(&item.key);
        }
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.by_key
            .values()
            .flatten()
            .map(|settlement| &settlement.item)
    }
}
