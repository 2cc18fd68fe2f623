//! Takes a stage's charges from Redis, all or nothing.
//!
//! One call is atomic, and on a single server a stage is one call. On Cluster each subject is in a
//! slot of its own, so a stage is several calls at once. If one refuses or fails, what the others
//! committed is undone afterwards.

use std::sync::Arc;

use futures_util::future::join_all;
use smallvec::{SmallVec, smallvec};

use super::leases::Source;
use super::script::{self, Item, Operation};
use super::{RedisStore, Unavailable};
use crate::fair_cap::{Cap, ClientId};
use crate::limit::Time;
use crate::store::{Charge, Hold, Mode, Taken};

/// A charge on its way to Redis.
struct Sent<'c, 'a> {
    charge: &'c mut Charge<'a>,
    item: Item,
    /// Charges with the same number go in one call.
    call: u64,
    /// Set if the call committed the charge: the size of the batch, or the mark for a refund.
    committed: Option<u64>,
}

/// A guard for holds whose call has had no reply yet. It releases them if the call fails or the request goes
/// away.
struct Pending<'a> {
    store: &'a Arc<RedisStore>,
    holds: Vec<Item>,
    now: Time,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.store
            .run_later(Operation::Settle, std::mem::take(&mut self.holds), self.now);
    }
}

impl Sent<'_, '_> {
    fn is_hold(&self) -> bool {
        self.item.mode == Mode::Hold && self.item.ask.units > 0
    }
}

impl RedisStore {
    /// Takes all the charges or none, in one call, or on Cluster in one for each subject. `now` is used only
    /// for what this instance remembers, and `client` only if the call must queue.
    pub async fn take<'a>(
        self: &Arc<Self>,
        charges: &mut [impl AsMut<Charge<'a>>],
        client: impl FnOnce() -> ClientId,
        now: Time,
    ) -> Result<Taken, Unavailable> {
        if self.link.is_down() {
            return Err(Unavailable);
        }
        if self.refusals.repeat(charges, now) {
            return Ok(Taken::Refused);
        }
        let mut from_batch = SmallVec::<[&Charge<'_>; 4]>::new();
        let mut sent = Vec::new();
        for charge in charges {
            let charge = charge.as_mut();
            let source = match charge.mode {
                Mode::Lease => self.leases.draw(charge, &self.ids, now),
                Mode::Peek | Mode::Spend | Mode::Hold => Source::Redis,
            };
            match source {
                Source::Batch => from_batch.push(charge),
                Source::Checkout { .. } | Source::Redis => {
                    sent.push(self.prepare(charge, source, now))
                }
            }
        }
        if sent.is_empty() {
            return Ok(Taken::All);
        }
        let outcome = match self.limiter.turn(client).await {
            Some(_turn) => Box::pin(self.exchange(sent, now)).await,
            None => Ok(Taken::Full(Cap::RedisCalls)),
        };
        if outcome != Ok(Taken::All) {
            for charge in from_batch {
                self.leases.put_back(charge, now);
            }
        }
        outcome
    }

    fn prepare<'c, 'a>(
        &self,
        charge: &'c mut Charge<'a>,
        source: Source,
        now: Time,
    ) -> Sent<'c, 'a> {
        let item = self.item(charge, now);
        let item = match (source, charge.mode) {
            (Source::Checkout { id, want, back }, _) => Item {
                id,
                amount: want,
                back,
                ..item
            },
            (_, Mode::Lease) => Item {
                mode: Mode::Spend,
                ..item
            },
            (_, Mode::Hold) => Item {
                id: self.ids.next(),
                ..item
            },
            (_, Mode::Peek | Mode::Spend) => item,
        };
        let call = if self.link.has_slots() {
            charge.subject
        } else {
            0
        };
        Sent {
            charge,
            item,
            call,
            committed: None,
        }
    }

    async fn exchange(
        self: &Arc<Self>,
        mut sent: Vec<Sent<'_, '_>>,
        now: Time,
    ) -> Result<Taken, Unavailable> {
        let holds = sent
            .iter()
            .filter(|one| one.is_hold())
            .map(|one| one.item.clone())
            .collect();
        let mut pending = Pending {
            store: self,
            holds,
            now,
        };

        sent.sort_by_key(|one| one.call);
        let calls = sent
            .chunk_by_mut(|a, b| a.call == b.call)
            .map(|group| self.send(group, now));
        let replies = join_all(calls.collect::<SmallVec<[_; 1]>>()).await;
        let has_failed = replies.iter().any(Result::is_err);
        let is_admitted = !has_failed && !sent.iter().any(|one| one.charge.refuses());

        if is_admitted {
            sent.into_iter().for_each(|one| self.keep(one, now));
            pending.holds.clear();
            return Ok(Taken::All);
        }
        let undoing: Vec<_> = sent
            .into_iter()
            .filter_map(|one| self.undo(one, now))
            .collect();
        if has_failed {
            // A call that has timed out may yet be run.
            self.queue_settlements(pending.holds.iter().cloned());
            for (operation, item) in undoing {
                self.run_later(operation, vec![item], now);
            }
            return Err(Unavailable);
        }
        pending.holds.clear();
        join_all(
            undoing
                .iter()
                .map(|(operation, item)| self.run(*operation, smallvec![item], now)),
        )
        .await;
        Ok(Taken::Refused)
    }

    /// Makes one call, and fills in its charges' readings.
    async fn send(&self, group: &mut [Sent<'_, '_>], now: Time) -> Result<(), Unavailable> {
        let items = group.iter().map(|one| &one.item).collect();
        let reply = self.run(Operation::Take, items, now).await?;
        let (replies, _) = reply.as_chunks();
        let long = group.iter().filter(|one| one.item.is_long).count();
        let balances =
            script::balances(&reply, long).filter(|_| replies.len() == group.len() + long);
        let long = group.iter_mut().filter(|one| one.item.is_long);
        for (one, balance) in long.zip(balances.ok_or(Unavailable)?) {
            one.item.held_in = balance.origin;
        }
        for (one, numbers) in group.iter_mut().zip(replies) {
            let (reading, extra) = script::reading(*numbers);
            one.charge.reading = reading;
            if one.charge.mode == Mode::Peek {
                one.charge.used = extra;
            } else if reading.refused.is_none() {
                one.committed = Some(extra);
            }
            self.refusals.learn(one.charge, now);
        }
        if group.iter().any(|one| one.charge.refuses()) {
            group.iter_mut().for_each(|one| one.committed = None);
        }
        Ok(())
    }

    /// Takes note of what a charge of an admitted request has claimed.
    fn keep(&self, one: Sent<'_, '_>, now: Time) {
        if one.item.mode == Mode::Lease {
            let batch = one.committed.unwrap_or(0);
            self.leases.checked_out(one.charge, &one.item, batch, now);
            one.charge.reading.remaining += batch;
        } else if one.is_hold() && one.committed.is_some() {
            one.charge.hold = Some(Hold::Redis(one.item.id));
            self.holds.lock().insert(one.item.id, one.item);
        }
    }

    /// The call that gives back a charge of a request which is not admitted, if it needs one.
    fn undo(&self, one: Sent<'_, '_>, now: Time) -> Option<(Operation, Item)> {
        let units = one.item.ask.units;
        if one.item.mode == Mode::Lease {
            // The units that were spent for the request join the batch.
            let batch = one.committed.map_or(0, |batch| batch + units);
            self.leases.checked_out(one.charge, &one.item, batch, now);
            one.charge.reading.remaining += one.committed.unwrap_or(0);
            return None;
        }
        let mark = one.committed.filter(|_| units > 0)?;
        if one.is_hold() {
            Some((Operation::Settle, one.item))
        } else {
            Some((
                Operation::Refund,
                Item {
                    amount: mark,
                    ..one.item
                },
            ))
        }
    }
}
