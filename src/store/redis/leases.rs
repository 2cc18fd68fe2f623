//! Batches of units that this instance has checked out of Redis.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};

use super::script::Item;
use crate::limit::{Reading, Time};
use crate::store::Charge;

const GOOD_FOR: Duration = Duration::from_secs(1);
const SHARDS: usize = 16;
/// Past this, further keys are served as `shared`.
const MAX_PER_SHARD: usize = 8_192;

#[derive(Default)]
struct Lease {
    /// Names the batch in Redis.
    id: u64,
    /// The numbers under which it was checked out.
    numbers: u32,
    left: u64,
    expires: Time,
    /// How to return the batch, while Redis has a record of one.
    receipt: Option<Item>,
    /// What Redis had left at the checkout.
    reading: Reading,
    /// Units asked for in the second that ends at `second_ends`, and in the one before.
    demand: (u64, u64),
    second_ends: Time,
    /// Until when a checkout is taken to be under way. A request that is dropped never reports
    /// back.
    checking_out: Time,
}

/// How a leased charge is to be met.
#[derive(Clone, Copy)]
pub enum Source {
    /// The units were taken from the batch.
    Batch,
    /// Ask Redis for the charge and up to `want` more, returning `back` of the last batch.
    Checkout { id: u64, want: u64, back: u64 },
    /// Ask Redis for the charge alone.
    Redis,
}

#[derive(Default)]
pub struct Leases([Mutex<HashMap<(u64, u64), Lease>>; SHARDS]);

impl Leases {
    fn shard(&self, charge: &Charge<'_>) -> MutexGuard<'_, HashMap<(u64, u64), Lease>> {
        self.0[charge.subject as usize % SHARDS].lock()
    }

    /// `new_id` names the lease if the key has none yet.
    pub fn draw(&self, charge: &mut Charge<'_>, new_id: impl FnOnce() -> u64, now: Time) -> Source {
        let (quota, units) = (&charge.numbers.quota, charge.ask.units);
        let mut shard = self.shard(charge);
        if units == 0
            || charge.ask.ahead > 0
            || (shard.len() >= MAX_PER_SHARD && !shard.contains_key(&charge.cell()))
        {
            return Source::Redis;
        }
        let lease = shard.entry(charge.cell()).or_insert_with(|| Lease {
            id: new_id(),
            ..Lease::default()
        });
        if now >= lease.second_ends {
            let previous = if now < lease.second_ends + GOOD_FOR {
                lease.demand.0
            } else {
                0
            };
            (lease.demand, lease.second_ends) = ((0, previous), now + GOOD_FOR);
        }
        let recent = lease.demand.0.max(lease.demand.1);
        lease.demand.0 += units;
        if now < lease.expires && lease.left >= units && lease.numbers == charge.numbers.id {
            lease.left -= units;
            charge.reading = Reading {
                remaining: lease.reading.remaining + lease.left,
                ..lease.reading
            };
            return Source::Batch;
        }
        let refills = u128::from(quota.count) * GOOD_FOR.as_micros() / u128::from(quota.period);
        let want = recent.min(
            u64::try_from(refills)
                .unwrap_or(u64::MAX)
                .saturating_sub(units),
        );
        if now < lease.checking_out || (want < units && lease.receipt.is_none()) {
            return Source::Redis;
        }
        (lease.checking_out, lease.receipt) = (now + GOOD_FOR, None);
        Source::Checkout {
            id: lease.id,
            want,
            back: std::mem::take(&mut lease.left),
        }
    }

    /// Undoes [`Source::Batch`], for a request that another limit refused. The units are lost if
    /// the batch has ended.
    pub fn put_back(&self, charge: &Charge<'_>, drawn: Time) {
        if let Some(lease) = self.shard(charge).get_mut(&charge.cell())
            && lease.receipt.is_some()
            && lease.expires <= drawn + GOOD_FOR
        {
            lease.left += charge.ask.units;
        }
    }

    /// Ends a [`Source::Checkout`] that was sent at `sent` and brought `batch` units.
    pub fn checked_out(&self, charge: &Charge<'_>, receipt: &Item, batch: u64, sent: Time) {
        if let Some(lease) = self.shard(charge).get_mut(&charge.cell()) {
            (lease.left, lease.expires, lease.checking_out) = (batch, sent + GOOD_FOR, Time::EPOCH);
            (lease.numbers, lease.reading) = (
                charge.numbers.id,
                Reading {
                    refused: None,
                    ..charge.reading
                },
            );
            lease.receipt = (batch > 0).then(|| receipt.clone());
        }
    }

    /// Ends the batches that are out of date, and gives the items that return them.
    pub fn expire(&self, new_id: impl Fn() -> u64, now: Time) -> Vec<Item> {
        let mut returns = Vec::new();
        for shard in &self.0 {
            shard.lock().retain(|_, lease| {
                if let Some(receipt) = lease.receipt.take_if(|_| now >= lease.expires) {
                    returns.push(receipt.back(std::mem::take(&mut lease.left)));
                    // The return must not end a later batch that overtakes it.
                    lease.id = new_id();
                }
                lease.receipt.is_some()
                    || now < lease.checking_out
                    || now < lease.second_ends + GOOD_FOR
            });
        }
        returns
    }
}
