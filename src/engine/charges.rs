//! A request's charges: taken a stage at a time, and then committed or given back.
//!
//! A refused request must be charged to no limit, but its stages are taken one after another, and
//! from two stores. Spending and then refunding would be wrong: a bucket refills meanwhile, so the
//! refund would mint units. So units are spent outright only when nothing can refuse the request
//! any more. Until then they are held.
//!
//! ```text
//!          take              commit
//! added ---------> held ---------------> spent
//!   |               |                      ^
//!   |               +---- settle ----------+ or given back, as the request's `Ending` says
//!   +--- take, as the last hurdle ---------+
//! ```
//!
//! The invariant: every hold is ended exactly once. Those that are left when [`Charges`] is dropped
//! end then.

use std::net::IpAddr;
use std::time::Duration;

use smallvec::SmallVec;

use super::bound::BoundTier;
use super::gates::Slot;
use super::refusal::Stop;
use super::retained::{Retained, RetainedHold};
use super::stakes::Stakes;
use super::tab::Tab;
use super::waiters::Waiter;
use super::{Engine, Refusal, Verdict, Verdicts};
use crate::clock;
use crate::limit::{Ask, Reading, Time};
use crate::policy::{Amounts, Judgement, Limit, OnStoreError, Placement, Wording};
use crate::seldom::seldom;
use crate::store::{Charge, Hold, Memory, Mode, Taken, Unavailable};

/// A charge, with what the engine knows of it beyond what a store does.
#[derive(Clone, Copy)]
pub(super) struct Entry<'e> {
    pub charge: Charge<'e>,
    /// Among the policy's limits.
    pub index: usize,
    pub limit: &'e Limit,
    wording: &'e Wording,
    /// Whether the answer, or the request's end, decides what is spent. Any other hold is there
    /// only because a later stage may refuse.
    pub awaits_answer: bool,
    /// Whether that is only known at the end of the answer's body.
    pub awaits_body: bool,
    /// Is added to the wait that a refusal gives.
    pub margin: Duration,
    /// Whether it stands from an earlier pass, and so is not taken again.
    is_paid: bool,
}

/// Whether anything after a stage can still refuse the request.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hurdle {
    Last,
    NotLast,
}

/// How a request has ended, as far as that decides what its holds spend.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// Weir answered it with this status, or with none since the client left.
    NotForwarded(Option<u16>),
    Forwarded {
        /// `None` if there was no answer.
        status: Option<u16>,
        /// Whether the upstream may have seen it.
        was_sent: bool,
        used: Option<Amounts>,
        judgement: Option<Judgement>,
    },
}

pub(super) struct Charges<'e> {
    engine: &'e Engine,
    entries: Vec<Entry<'e>>,
    /// How many of the entries a store has judged. The others are the stage that is being put
    /// together.
    judged: usize,
    /// Whether limits by address stay charged, whatever happens next.
    address_pays: bool,
    /// The request's number in the queues, if it has waited. What it gives back is no news to
    /// itself.
    arrival: Option<u64>,
}

/// Holds in Redis that are to be ended in one call: each one's id, and the units to spend.
type RedisHolds = SmallVec<[(u64, u64); 4]>;

impl<'e> Entry<'e> {
    /// A hold of `ask` from the limit at `index`.
    pub fn new(
        engine: &'e Engine,
        index: usize,
        tier: &'e BoundTier,
        subject: u64,
        ask: Ask,
    ) -> Entry<'e> {
        let limit = &engine.policy.limits[index];
        let mut charge = Charge::new(
            &engine.bound[index].table,
            &tier.numbers,
            subject,
            ask,
            Mode::Hold,
        );
        charge.shadow = limit.shadow;
        Entry {
            charge,
            index,
            limit,
            wording: &tier.wording,
            awaits_answer: false,
            awaits_body: false,
            margin: Duration::ZERO,
            is_paid: false,
        }
    }

    pub fn verdict(&self) -> Verdict<'e> {
        let mut reading = self.charge.reading;
        if reading.refused.is_some() {
            reading.after = reading.after.saturating_add(self.margin);
        }
        Verdict {
            index: self.index,
            limit: self.limit,
            quota: &self.charge.numbers.quota,
            wording: self.wording,
            subject: self.charge.subject,
            cell: self.charge.cell(),
            units: self.charge.ask.units,
            reading,
        }
    }

    /// Has its units spent rather than held, unless the answer decides them.
    fn spend_outright(&mut self) {
        // If its call timed out, the request would be refused and yet charged, and that could lock
        // its client out.
        let must_be_revocable =
            self.limit.lockout.is_some() && self.limit.on_store_error == OnStoreError::Closed;
        if self.awaits_answer || must_be_revocable {
            return;
        }
        self.charge.mode = match self.limit.placement {
            Placement::Leased => Mode::Lease,
            Placement::Local | Placement::Shared => Mode::Spend,
        };
    }

    /// The units that its hold spends at `ending`.
    fn due(&self, ending: Ending, address_pays: bool) -> u64 {
        let limit = self.limit;
        let units = self.charge.ask.units;
        let is_owed = address_pays && limit.is_per_address() && limit.budget.is_none();
        let counts_status =
            |status: Option<u16>, without_answer: bool| match (&limit.count_if, status) {
                (None, _) => true,
                (Some(statuses), Some(status)) => statuses.contains(status),
                (Some(_), None) => without_answer,
            };
        match ending {
            Ending::NotForwarded(status) if is_owed && counts_status(status, is_owed) => units,
            Ending::NotForwarded(_) => 0,
            Ending::Forwarded {
                status,
                was_sent,
                used,
                judgement,
            } => {
                let counts = match limit.budget {
                    Some(_) => judgement == Some(Judgement::Failure),
                    None => counts_status(status, was_sent || is_owed),
                };
                if counts {
                    used.map_or(units, |used| limit.unit.of(used))
                } else {
                    0
                }
            }
        }
    }
}

impl<'e> AsMut<Charge<'e>> for Entry<'e> {
    fn as_mut(&mut self) -> &mut Charge<'e> {
        &mut self.charge
    }
}

impl<'e> Charges<'e> {
    pub fn new(engine: &'e Engine) -> Charges<'e> {
        Charges {
            engine,
            entries: Vec::new(),
            judged: 0,
            address_pays: false,
            arrival: None,
        }
    }

    pub fn engine(&self) -> &'e Engine {
        self.engine
    }

    /// Those that a store has judged.
    pub fn judged(&self) -> &[Entry<'e>] {
        &self.entries[..self.judged]
    }

    pub fn verdicts(&self) -> Verdicts<'e> {
        Verdicts(self.judged().iter().map(Entry::verdict).collect())
    }

    pub fn is_holding(&self) -> bool {
        self.entries.iter().any(|entry| entry.charge.hold.is_some())
    }

    /// Whether the limit at `index` was paid in an earlier pass.
    pub fn has_paid(&self, index: usize) -> bool {
        self.address_pays
            && self
                .entries
                .iter()
                .any(|entry| entry.is_paid && entry.index == index)
    }

    /// Forgets the charges of an earlier pass, which have all been given back, except those that
    /// stay paid.
    pub fn start_pass(&mut self) {
        // A hold that was given back for a wait must be taken again.
        self.entries
            .retain(|entry| entry.is_paid && (!entry.awaits_answer || entry.charge.hold.is_some()));
        self.judged = self.entries.len();
    }

    /// Adds to the stage that [`Charges::take`] takes next.
    pub fn add(&mut self, entry: Entry<'e>) {
        self.entries.push(entry);
    }

    /// Takes the stage that has been added: first what is in memory, and then what is in Redis.
    pub async fn take(&mut self, hurdle: Hurdle, ip: IpAddr, now: Time) -> Result<(), Stop> {
        let engine = self.engine;
        let is_in_redis = |entry: &Entry<'_>| engine.redis_for(entry.limit).is_some();
        let stage = &mut self.entries[self.judged..];
        if engine.redis.is_some() {
            stage.sort_by_key(is_in_redis);
        }
        let (in_memory, in_redis) =
            stage.split_at_mut(stage.partition_point(|entry| !is_in_redis(entry)));
        if hurdle == Hurdle::Last {
            let last = if in_redis.is_empty() {
                &mut *in_memory
            } else {
                &mut *in_redis
            };
            last.iter_mut().for_each(Entry::spend_outright);
        }

        self.judged += in_memory.len();
        outcome(Memory::take(in_memory, now))?;
        let Some(redis) = engine.redis.as_ref().filter(|_| !in_redis.is_empty()) else {
            return Ok(());
        };
        let client = || engine.policy.client_ip.id(ip);
        match seldom(|| redis.take(in_redis, client, now)).await {
            Ok(taken) => {
                self.judged = self.entries.len();
                outcome(taken)
            }
            Err(Unavailable) => self.fall_back(now),
        }
    }

    /// Takes the charges that Redis could not, each as its `on_store_error` says.
    fn fall_back(&mut self, now: Time) -> Result<(), Stop> {
        let start = self.judged;
        let stage = self.entries.split_off(start);
        let is_closed = |entry: &Entry<'_>| {
            entry.limit.on_store_error == OnStoreError::Closed && !entry.limit.shadow
        };
        if stage.iter().any(is_closed) {
            return Err(Refusal::StoreDown.into());
        }
        for mut entry in stage {
            if !matches!(entry.limit.on_store_error, OnStoreError::Local(_)) {
                continue;
            }
            if let Some(fallback) = &self.engine.bound[entry.index].fallback {
                let [before, after] = [entry.charge.numbers, &fallback.numbers]
                    .map(|numbers| u128::from(numbers.quota.capacity));
                entry.charge.ask.reserve =
                    (u128::from(entry.charge.ask.reserve) * after / before) as u64;
                if entry.awaits_body {
                    entry.charge.ask.units =
                        entry.charge.ask.units.min(fallback.numbers.quota.capacity);
                }
                entry.charge.numbers = &fallback.numbers;
                entry.wording = &fallback.wording;
            }
            entry.charge.reading = Reading::default();
            self.entries.push(entry);
        }
        self.judged = self.entries.len();
        outcome(Memory::take(&mut self.entries[start..], now))
    }

    /// Spends what was held only in case a later stage refused.
    pub fn commit(&mut self, now: Time) {
        self.commit_where(|_| true, now);
    }

    /// Makes the charges of limits by address stand, even if the request is refused.
    pub fn commit_address(&mut self, now: Time) {
        self.commit_where(Limit::is_per_address, now);
        self.address_pays = true;
        for entry in &mut self.entries {
            entry.is_paid = entry.limit.is_per_address();
        }
    }

    fn commit_where(&mut self, is_wanted: impl Fn(&Limit) -> bool, now: Time) {
        let spent = |entry: &Entry<'_>| {
            let is_decided = !entry.awaits_answer && is_wanted(entry.limit);
            is_decided.then_some(entry.charge.ask.units)
        };
        let in_redis = self.end_holds(0, spent, now);
        self.end_in_redis_later(&in_redis, now);
    }

    /// Gives back every hold of a request that is to wait as `waiter`.
    pub async fn give_back(&mut self, waiter: &Waiter, now: Time) {
        self.arrival = Some(waiter.number());
        let in_redis = self.end_holds(0, |_| Some(0), now);
        self.end_in_redis(&in_redis, now).await;
    }

    /// Gives back every hold but those that [`Charges::commit_address`] has made to stand.
    pub async fn give_back_unpaid(&mut self, now: Time) {
        let in_redis = self.end_holds(0, |entry| (!entry.is_paid).then_some(0), now);
        self.end_in_redis(&in_redis, now).await;
    }

    /// Gives back the charges from `start` on, and takes them off the request.
    pub async fn withdraw(&mut self, start: usize, now: Time) -> Vec<Entry<'e>> {
        let in_redis = self.end_holds(start, |_| Some(0), now);
        self.end_in_redis(&in_redis, now).await;
        self.judged = start;
        self.entries.split_off(start)
    }

    /// Puts back charges that were withdrawn, for their verdicts.
    pub fn restore(&mut self, withdrawn: Vec<Entry<'e>>) {
        self.entries.extend(withdrawn);
        self.judged = self.entries.len();
    }

    /// Ends every hold, as `ending` says.
    pub async fn settle(&mut self, ending: Ending, now: Time) {
        let in_redis = self.end_as(ending, now);
        self.end_in_redis(&in_redis, now).await;
    }

    /// As [`Charges::settle`], without waiting for Redis.
    pub fn settle_later(&mut self, ending: Ending, now: Time) {
        let in_redis = self.end_as(ending, now);
        self.end_in_redis_later(&in_redis, now);
    }

    /// As [`Charges::settle`], but slots and what awaits the body are kept, since the answer is still
    /// on its way.
    pub async fn settle_counts(&mut self, ending: Ending, now: Time) {
        let address_pays = self.address_pays;
        let spent = |entry: &Entry<'_>| {
            let is_slot = entry.charge.numbers.quota.is_concurrency();
            (!is_slot && !entry.awaits_body).then(|| entry.due(ending, address_pays))
        };
        let in_redis = self.end_holds(0, spent, now);
        self.end_in_redis(&in_redis, now).await;
    }

    /// Takes the holds that are left out of a request that has been answered with `status`.
    pub fn retain(
        &mut self,
        slot: Option<Slot>,
        stakes: Stakes,
        tab: Option<Tab>,
        status: u16,
    ) -> Retained {
        let engine = self.engine;
        let retained = |entry: &mut Entry<'_>| {
            let counts = entry.awaits_body
                && entry
                    .limit
                    .count_if
                    .as_ref()
                    .is_none_or(|statuses| statuses.contains(status));
            Some(RetainedHold {
                index: entry.index,
                unit: counts.then_some(entry.limit.unit),
                hold: entry.charge.hold.take()?,
                table: engine.bound[entry.index].table.clone(),
                cell: entry.charge.cell(),
                units: entry.charge.ask.units,
            })
        };
        let holds = self.entries.iter_mut().filter_map(retained).collect();
        Retained {
            state: engine.state.clone(),
            redis: engine.redis.clone(),
            holds,
            slot,
            stakes,
            tab,
            used: None,
        }
    }

    fn end_as(&mut self, ending: Ending, now: Time) -> RedisHolds {
        let address_pays = self.address_pays;
        self.end_holds(0, |entry| Some(entry.due(ending, address_pays)), now)
    }

    /// Ends each hold from `start` on for which `spent` gives the units to spend. Those in Redis
    /// are returned.
    fn end_holds(
        &mut self,
        start: usize,
        spent: impl Fn(&Entry<'e>) -> Option<u64>,
        now: Time,
    ) -> RedisHolds {
        let mut in_redis = RedisHolds::new();
        for entry in &mut self.entries[start..] {
            let Some(hold) = entry.charge.hold else {
                continue;
            };
            let Some(spent) = spent(entry) else { continue };
            let charge = &mut entry.charge;
            match hold {
                Hold::Memory(key) => {
                    Memory::settle(charge, key, spent, now);
                    self.engine.state.queues.wake(charge.cell(), self.arrival);
                }
                Hold::Redis(id) => in_redis.push((id, spent)),
            }
            charge.reading.remaining =
                (charge.reading.remaining + charge.ask.units).saturating_sub(spent);
            charge.hold = None;
        }
        in_redis
    }

    async fn end_in_redis(&self, holds: &RedisHolds, now: Time) {
        let Some(redis) = self.engine.redis.as_ref().filter(|_| !holds.is_empty()) else {
            return;
        };
        seldom(|| redis.settle(holds, now)).await;
        for entry in &self.entries {
            self.engine
                .state
                .queues
                .wake(entry.charge.cell(), self.arrival);
        }
    }

    fn end_in_redis_later(&self, holds: &RedisHolds, now: Time) {
        if let Some(redis) = self.engine.redis.as_ref().filter(|_| !holds.is_empty()) {
            redis.settle_later(holds, now);
        }
    }
}

impl Drop for Charges<'_> {
    fn drop(&mut self) {
        if self.is_holding() {
            self.settle_later(Ending::NotForwarded(None), clock::now());
        }
    }
}

fn outcome(taken: Taken) -> Result<(), Stop> {
    match taken {
        Taken::All => Ok(()),
        Taken::Refused => Err(Stop::Limited),
        Taken::Full(cap) => Err(Refusal::Full(cap).into()),
    }
}
