//! Keeps, settles and expires the holds that the decision API gives out.
//!
//! The instance that took a hold owns it. With Redis it also stores a description there, so that any instance
//! can settle it. In an upgrade the new process becomes the owner.

use std::time::Duration;

use super::hold_table::{ApiHold, HoldId, Part, Place, Record, State, Terms, from_json, to_json};
use super::take_request::TakeOrder;
use crate::engine::fair::claims::FairClaims;
use crate::engine::holds::{RedisHolds, end_hold};
use crate::engine::{Engine, EngineState, Permit};
use crate::limit::Time;
use crate::store::{Hold, Unsaved, random_id};

/// How long a settlement by another instance stays in Redis for the hold's owner to find.
const SETTLEMENT_LASTS: Duration = Duration::from_secs(600);

/// Why a hold was not settled.
pub enum SettleError {
    Unknown,
    /// The list of units must have one number, or this many.
    WrongCount(usize),
    RedisDown,
}

fn name_in_redis(id: HoldId) -> String {
    format!("api:hold:{id:032x}")
}

/// The units in a hold's record in Redis, if the record says that the hold is settled.
fn settled_units(record: &[u8]) -> Option<Vec<u64>> {
    match from_json(record)?.state {
        State::Settled(units) => Some(units),
        State::Open { .. } => None,
    }
}

/// `units` may be empty for "as held", or have one number for all, or one for each entry.
fn check_count(units: &[u64], entries: usize) -> Result<(), SettleError> {
    (units.len() <= 1 || units.len() == entries)
        .then_some(())
        .ok_or(SettleError::WrongCount(entries))
}

impl ApiHold {
    fn describe(&self, state: &EngineState) -> State {
        let place = |part: &Part| match part.hold {
            Hold::Memory(key) => Some(Place::Memory(key)),
            Hold::Redis(id) => self.redis.as_ref()?.describe_hold(id).map(Place::Redis),
            Hold::Deferred { .. } => None,
        };
        State::Open {
            expires: state.memory.wall(self.expires).as_micros(),
            entries: self.entries,
            parts: self
                .parts
                .iter()
                .filter_map(|part| Some((part.terms, place(part)?)))
                .collect(),
        }
    }

    /// Ends its parts in memory, and returns those that need a call to Redis.
    fn end_in_memory(&mut self, state: &EngineState, units: &[u64], now: Time) -> RedisHolds {
        self.claims.vacate();
        let mut in_redis = RedisHolds::new();
        for Part { terms, table, hold } in &self.parts {
            let spent = terms.spent(units);
            match end_hold(
                *hold,
                (table, terms.cell()),
                [terms.units, spent],
                self.redis.as_deref(),
                now,
            ) {
                Some(id) => in_redis.push((id, spent)),
                None => state.queues.wake(terms.cell(), None),
            }
        }
        in_redis
    }

    async fn end(mut self, state: &EngineState, units: &[u64], now: Time) {
        let in_redis = self.end_in_memory(state, units, now);
        if let Some(redis) = self.redis.as_ref().filter(|_| !in_redis.is_empty()) {
            redis.settle(&in_redis, now).await;
            self.parts
                .iter()
                .for_each(|part| state.queues.wake(part.terms.cell(), None));
        }
    }
}

impl EngineState {
    /// Makes the process that has taken over the owner of every hold. It does nothing before an upgrade.
    pub fn hand_over_api_holds(&self, now: Time) {
        while self.memory.is_handed_over()
            && let Some(id) = self.api_holds.first_expired(Time::NEVER)
        {
            let Some(mut hold) = self.api_holds.remove(id) else {
                continue;
            };
            let record = to_json(id, hold.describe(self));
            // A hold that was taken while Redis was down cannot be described, and counts as spent.
            hold.parts.retain(
                |Part {
                     terms,
                     table,
                     hold: own,
                 }| {
                    match (*own, &hold.redis) {
                        (Hold::Memory(key), _) => {
                            self.memory.disown(table, terms.cell, key, terms.units)
                        }
                        (Hold::Redis(id), Some(redis)) => redis.forget_hold(id),
                        _ => return true,
                    }
                    false
                },
            );
            hold.end_in_memory(self, &[], now);
            self.memory.hand_over(Unsaved::ApiHold(record));
        }
    }

    /// Counts every hold that has expired by `until` as spent.
    pub async fn expire_api_holds(&self, until: Time, now: Time) {
        while let Some(id) = self.api_holds.first_expired(until) {
            self.end_api_hold(id, &[], now).await;
        }
    }

    /// Ends a hold that this instance owns. If another instance has settled it, that settlement's units apply
    /// in place of `units`. Returns whether `units` were applied.
    async fn end_api_hold(&self, id: HoldId, units: &[u64], now: Time) -> bool {
        let _turn = self.api_holds.turns.lock(id).await;
        // The hold stays in the table during this call, so that it is not lost if the caller is dropped.
        let stored = match self.api_holds.redis_of(id) {
            Some(redis) => redis.kv.take(&name_in_redis(id)).await.ok().flatten(),
            None => None,
        };
        let earlier = stored.and_then(|text| settled_units(&text));
        let Some(hold) = self.api_holds.remove(id) else {
            return false;
        };
        hold.end(self, earlier.as_deref().unwrap_or(units), now)
            .await;
        earlier.is_none()
    }
}

impl Engine {
    /// Keeps what `permit` holds for `order` until it is settled, or for `span`. Returns the hold's id.
    pub async fn keep_holds(
        &self,
        permit: &mut Permit<'_>,
        order: &TakeOrder<'_>,
        span: Duration,
        now: Time,
    ) -> HoldId {
        let (holds, claims) = permit.take_holds();
        let parts = holds.into_iter().map(|open| {
            let verdict = permit
                .info()
                .verdicts
                .iter()
                .find(|verdict| verdict.cell == open.cell);
            let is_own = |take: &super::take_request::Take<'_>| {
                take.index == open.index
                    && verdict
                        .is_none_or(|verdict| verdict.subject == take.subject.digest(&self.secret))
            };
            let terms = Terms {
                position: order.takes.iter().position(is_own).unwrap_or(0),
                units: open.units,
                is_slot: self.policy.limits[open.index].quota().is_concurrency(),
                table: open.cell.table,
                cell: open.cell.key,
            };
            Part {
                terms,
                table: open.table,
                hold: open.hold,
            }
        });
        let hold = ApiHold {
            expires: now + span,
            entries: order.takes.len(),
            parts: parts.collect(),
            redis: self.redis.clone(),
            claims,
        };
        let id = u128::from(random_id()) << 64 | u128::from(random_id());
        let record = hold
            .is_in_redis()
            .then(|| to_json(id, hold.describe(&self.state)));
        self.state.api_holds.insert(id, hold);
        self.state.hand_over_api_holds(now);
        if let Some((redis, record)) = self.redis.as_ref().zip(record) {
            // If this fails, only this instance can settle the hold.
            let _ = redis
                .kv
                .put(&name_in_redis(id), record.as_bytes(), span)
                .await;
        }
        id
    }

    /// Ends a hold, and spends `units` in its place.
    pub async fn settle(&self, id: HoldId, units: &[u64], now: Time) -> Result<(), SettleError> {
        if self.state.memory.hand_over(Unsaved::ApiHold(to_json(
            id,
            State::Settled(units.to_vec()),
        ))) {
            return Ok(());
        }
        self.take_in_holds(now).await;
        self.state.expire_api_holds(now, now).await;
        let Some(entries) = self.state.api_holds.entries_of(id) else {
            return self.settle_for_owner(id, units, now).await;
        };
        check_count(units, entries)?;
        let is_applied = self.state.end_api_hold(id, units, now).await;
        is_applied.then_some(()).ok_or(SettleError::Unknown)
    }

    /// Settles the shared parts of another instance's hold, and leaves word for that instance.
    async fn settle_for_owner(
        &self,
        id: HoldId,
        units: &[u64],
        now: Time,
    ) -> Result<(), SettleError> {
        let redis = self.redis.as_ref().ok_or(SettleError::Unknown)?;
        let name = name_in_redis(id);
        let stored = redis
            .kv
            .get(&name)
            .await
            .map_err(|_| SettleError::RedisDown)?;
        let stored = stored.ok_or(SettleError::Unknown)?;
        let Some(State::Open { entries, parts, .. }) =
            from_json(&stored).map(|record| record.state)
        else {
            return Err(SettleError::Unknown);
        };
        check_count(units, entries)?;
        // Of several calls that settle the hold at once, only one replaces its record.
        let settled = to_json(id, State::Settled(units.to_vec()));
        let replacing = redis
            .kv
            .replace(&name, &stored, settled.as_bytes(), SETTLEMENT_LASTS);
        if !replacing.await.map_err(|_| SettleError::RedisDown)? {
            return Err(SettleError::Unknown);
        }
        let shared = parts.iter().filter_map(|(terms, place)| match place {
            Place::Redis(text) => Some((redis.adopt_hold(text)?, terms.spent(units))),
            Place::Memory(_) => None,
        });
        redis.settle(&shared.collect::<RedisHolds>(), now).await;
        Ok(())
    }

    /// One round of background work: ends the holds that have expired, or that another instance has settled.
    pub async fn maintain_api_holds(&self, now: Time) {
        self.take_in_holds(now).await;
        self.state.expire_api_holds(now, now).await;
        let Some(redis) = &self.redis else { return };
        for id in self.state.api_holds.next_to_check() {
            let Ok(stored) = redis.kv.get(&name_in_redis(id)).await else {
                return;
            };
            if let Some(units) = stored.and_then(|text| settled_units(&text)) {
                self.state.end_api_hold(id, &units, now).await;
            }
        }
    }

    /// Becomes the owner of the holds that the process before this one has handed over.
    pub async fn take_in_holds(&self, now: Time) {
        let inherited = self.state.api_holds.take_inherited();
        let mut settled = Vec::new();
        for Record { id, state, .. } in inherited {
            match state {
                State::Settled(units) => settled.push((id, units)),
                State::Open {
                    expires,
                    entries,
                    parts,
                } => {
                    let part = |(terms, place): (Terms, Place)| {
                        let hold = match place {
                            Place::Memory(key) => Hold::Memory(key),
                            Place::Redis(text) => {
                                Hold::Redis(self.redis.as_ref()?.adopt_hold(&text)?)
                            }
                        };
                        Some(Part {
                            terms,
                            hold,
                            table: self.state.memory.table_by_id(terms.table)?,
                        })
                    };
                    let expires =
                        now + Time::from_micros(expires).since(self.state.memory.wall(now));
                    let parts = parts.into_iter().filter_map(part).collect();
                    let hold = ApiHold {
                        expires,
                        entries,
                        parts,
                        redis: self.redis.clone(),
                        claims: FairClaims::default(),
                    };
                    self.state.api_holds.insert(id, hold);
                }
            }
        }
        for (id, units) in settled {
            if !self.state.end_api_hold(id, &units, now).await {
                let _ = self.settle_for_owner(id, &units, now).await;
            }
        }
    }
}
