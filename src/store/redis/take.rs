//! Takes a stage's charges from Redis, all or nothing.

use std::sync::Arc;

use futures_util::future::join_all;
use smallvec::SmallVec;

use super::leases::Source;
use super::script::{self, Item};
use super::{RedisStore, Unavailable};
use crate::limit::Time;
use crate::store::{Charge, Hold, Mode, Taken};

/// A charge on its way to Redis.
struct Sent {
    /// Among the stage's charges.
    position: usize,
    item: Item,
    /// Which call carries it.
    group: usize,
    hold: Option<u64>,
    is_checkout: bool,
    /// Set if its call committed it: the size of the batch, or the mark for a refund.
    committed: Option<u64>,
}

/// Holds whose call has not been answered. If it never is, or the request goes away, they are
/// released.
struct Pending<'a> {
    redis: &'a Arc<RedisStore>,
    holds: Vec<Item>,
    now: Time,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.redis
            .run_later("settle", std::mem::take(&mut self.holds), self.now);
    }
}

impl RedisStore {
    /// One call, or on Cluster one for each subject. `now` is used only for what this instance
    /// remembers.
    pub async fn take(
        self: &Arc<Self>,
        charges: &mut [Charge<'_>],
        now: Time,
    ) -> Result<Taken, Unavailable> {
        if self.link.is_down() {
            return Err(Unavailable);
        }
        if self.refusals.repeat(charges, now) {
            return Ok(Taken::Refused);
        }
        let mut from_batch = SmallVec::<[usize; 4]>::new();
        let mut sent = Vec::new();
        for position in 0..charges.len() {
            let charge = &mut charges[position];
            let source = if charge.mode == Mode::Lease {
                self.leases.draw(charge, || self.new_id(), now)
            } else {
                Source::Redis
            };
            if matches!(source, Source::Batch) {
                from_batch.push(position);
            } else {
                sent.push(self.prepare(charges, position, source, now));
            }
        }
        let outcome = if sent.is_empty() {
            Ok(Taken::All)
        } else {
            Box::pin(self.exchange(charges, sent, now)).await
        };
        if outcome != Ok(Taken::All) {
            from_batch
                .into_iter()
                .for_each(|position| self.leases.put_back(&charges[position], now));
        }
        outcome
    }

    fn prepare(&self, charges: &[Charge<'_>], position: usize, source: Source, now: Time) -> Sent {
        let charge = &charges[position];
        let hold = (charge.mode == Mode::Hold && charge.ask.units > 0).then(|| self.new_id());
        let item = Item::new(&self.link.settings.prefix, charge, now);
        let item = match source {
            Source::Checkout { id, want, back } => item.id(id).amount(want).back(back),
            _ if charge.mode == Mode::Lease => item.mode(Mode::Spend),
            _ => item.id(hold.unwrap_or(0)),
        };
        let same_slot = |other: &Charge<'_>| !self.is_cluster() || other.subject == charge.subject;
        let group = charges.iter().position(same_slot).unwrap_or(position);
        Sent {
            position,
            item,
            group,
            hold,
            is_checkout: matches!(source, Source::Checkout { .. }),
            committed: None,
        }
    }

    async fn exchange(
        self: &Arc<Self>,
        charges: &mut [Charge<'_>],
        mut sent: Vec<Sent>,
        now: Time,
    ) -> Result<Taken, Unavailable> {
        let Ok(_place) = self.in_flight.try_acquire() else {
            return Ok(Taken::Full("calls in flight to Redis"));
        };
        let holds = sent
            .iter()
            .filter(|one| one.hold.is_some())
            .map(|one| one.item.clone())
            .collect();
        let mut pending = Pending {
            redis: self,
            holds,
            now,
        };

        sent.sort_by_key(|one| one.group);
        let calls = sent
            .chunk_by(|a, b| a.group == b.group)
            .map(|group| self.run("take", group.iter().map(|one| &one.item).collect(), now));
        let replies = join_all(calls.collect::<SmallVec<[_; 1]>>()).await;

        let mut failed = false;
        for (group, reply) in sent.chunk_by_mut(|a, b| a.group == b.group).zip(replies) {
            let Some(reply) = reply.ok().filter(|reply| reply.len() == 4 * group.len()) else {
                failed = true;
                continue;
            };
            for (one, numbers) in group.iter_mut().zip(reply.as_chunks().0) {
                let (charge, (reading, extra)) =
                    (&mut charges[one.position], script::reading(*numbers));
                charge.reading = reading;
                one.committed =
                    (reading.refused.is_none() && charge.mode != Mode::Peek).then_some(extra);
                self.refusals.learn(charge, now);
            }
            if group.iter().any(|one| charges[one.position].refuses()) {
                group.iter_mut().for_each(|one| one.committed = None);
            }
        }

        let admitted = !failed && !charges.iter().any(Charge::refuses);
        let mut refunds = Vec::new();
        for one in sent {
            let charge = &mut charges[one.position];
            match (one.committed, one.hold) {
                (batch, _) if one.is_checkout => {
                    // Units that were spent for a request which another slot refused join the
                    // batch.
                    let unused = if admitted { 0 } else { charge.ask.units };
                    self.leases.checked_out(
                        charge,
                        &one.item,
                        batch.map_or(0, |batch| batch + unused),
                        now,
                    );
                    charge.reading.remaining += batch.unwrap_or(0);
                }
                (Some(_), Some(id)) if admitted => {
                    charge.hold = Some(Hold::Redis(id));
                    self.holds.lock().insert(id, one.item);
                }
                (Some(_), Some(_)) => refunds.push(("settle", one.item)),
                (Some(mark), None) if !admitted && charge.ask.units > 0 => {
                    refunds.push(("refund", one.item.amount(mark)))
                }
                _ => {}
            }
        }
        if failed {
            refunds
                .into_iter()
                .for_each(|(operation, item)| self.run_later(operation, vec![item], now));
            return Err(Unavailable);
        }
        pending.holds.clear();
        join_all(
            refunds
                .iter()
                .map(|(operation, item)| self.run(operation, smallvec::smallvec![item], now)),
        )
        .await;
        Ok(if admitted { Taken::All } else { Taken::Refused })
    }
}
