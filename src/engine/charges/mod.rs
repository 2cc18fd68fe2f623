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

mod redis_fallback;

use std::net::IpAddr;
use std::time::Duration;

use super::bound_limit::BoundTier;
use super::holds::{HoldTerms, OpenHold, RedisHolds, end_hold};
use super::queue::waiters::Waiter;
use super::refusal::Stop;
use super::{Engine, Refusal, Verdict, Verdicts};
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::limit::{Ask, Time};
use crate::policy::{Bill, Limit, LimitText, OnStoreError, StoreKind};
use crate::store::{Charge, Memory, Mode, Taken, Unavailable};

/// One limit's charge on a request: the store's [`Charge`], and what the engine needs to settle and report
/// it.
#[derive(Clone, Copy)]
pub(super) struct LimitCharge<'e> {
    pub charge: Charge<'e>,
    /// The index of the limit in the policy.
    pub index: usize,
    pub limit: &'e Limit,
    wording: &'e LimitText,
    /// Whether the response, or the request's end, decides what is spent. Any other hold is there
    /// only because a later stage may refuse.
    pub awaits_response: bool,
    /// Whether the units depend on the request's bill, which may be known only when the response ends.
    pub awaits_bill: bool,
    /// Whether the allowance is a customer's quota.
    pub is_sold: bool,
    /// Whether the limit was skipped, because Redis is down and it has `on_store_error: open`. The charge
    /// then has no verdict. It is kept only so that the units used can be added in Redis later.
    is_unchecked: bool,
    /// Extra time that is added to the wait which a refusal reports.
    pub margin: Duration,
    /// Whether the charge still stands from an earlier pass, and so is not taken again.
    is_paid: bool,
}

/// Whether anything after a stage can still refuse the request.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StagePosition {
    Last,
    NotLast,
}

/// How a forwarded request has gone, as far as that decides which limits count it.
pub(super) struct Ending {
    /// The status of the response, or `None` if there was no response.
    pub status: Option<u16>,
    /// Whether the upstream may have seen the request.
    pub was_sent: bool,
    /// The indexes of the limits that are budgets of a login which the request has failed.
    pub failed_budgets: Vec<usize>,
}

/// All the charges of one request. It owns their holds, and ends any that are left when it is dropped.
pub(super) struct Charges<'e> {
    engine: &'e Engine,
    entries: Vec<LimitCharge<'e>>,
    /// How many of the entries a store has judged. The others are the stage that is being put
    /// together.
    judged: usize,
    /// Whether limits by address stay charged, whatever happens next.
    address_pays: bool,
    /// The request's number as a waiter, if it has waited. It lets the request release its own holds without
    /// waking itself.
    arrival: Option<u64>,
}

impl<'e> LimitCharge<'e> {
    /// A charge that will hold `ask` from the limit at `index`.
    pub fn new(
        engine: &'e Engine,
        index: usize,
        tier: &'e BoundTier,
        subject: u64,
        ask: Ask,
    ) -> LimitCharge<'e> {
        let limit = &engine.policy.limits[index];
        let mut charge = Charge::new(
            &engine.bound[index].table,
            &tier.numbers,
            subject,
            ask,
            Mode::Hold,
        );
        charge.shadow = limit.shadow;
        charge.is_long = limit.is_long(&tier.numbers.quota);
        LimitCharge {
            charge,
            index,
            limit,
            wording: &tier.wording,
            awaits_response: false,
            awaits_bill: false,
            is_sold: false,
            is_unchecked: false,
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

    /// Makes the charge spend its units instead of holding them, unless it may have to be taken back.
    fn spend_outright(&mut self) {
        // If the call to Redis timed out, the request would be refused and yet charged, which could lock its
        // client out.
        let must_be_revocable =
            self.limit.lockout.is_some() && self.limit.on_store_error == OnStoreError::Closed;
        // If the call to Redis timed out, the units would be counted twice: by that call, and as use during
        // an outage.
        let is_shared_quota = self.charge.is_long && self.limit.placement == StoreKind::Shared;
        if self.awaits_response
            || must_be_revocable
            || is_shared_quota
            || self.charge.mode == Mode::Peek
        {
            return;
        }
        self.charge.mode = match self.limit.placement {
            StoreKind::Leased => Mode::Lease,
            StoreKind::Local | StoreKind::Shared => Mode::Spend,
        };
    }

    /// Whether the limit's `count_if` lets the request count. With no status, `otherwise` decides.
    fn counts_status(&self, status: Option<u16>, otherwise: bool) -> bool {
        match (&self.limit.count_if, status) {
            (None, _) => true,
            (Some(statuses), Some(status)) => statuses.contains(status),
            (Some(_), None) => otherwise,
        }
    }

    /// Whether this is a per-address charge that stands even if the request is refused or abandoned.
    fn is_owed(&self, address_pays: bool) -> bool {
        address_pays && self.limit.is_per_address() && self.limit.budget.is_none()
    }

    fn terms(&self, ending: &Ending, address_pays: bool) -> HoldTerms {
        let counts = match self.limit.budget {
            Some(_) => ending.failed_budgets.contains(&self.index),
            None => {
                self.counts_status(ending.status, ending.was_sent || self.is_owed(address_pays))
            }
        };
        HoldTerms {
            counts,
            unit: self.limit.unit,
            is_sold: self.is_sold,
        }
    }
}

impl<'e> AsMut<Charge<'e>> for LimitCharge<'e> {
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

    /// The charges that a store has judged so far.
    pub fn judged(&self) -> &[LimitCharge<'e>] {
        &self.entries[..self.judged]
    }

    pub fn verdicts(&self) -> Verdicts<'e> {
        let mut verdicts = Vec::with_capacity(self.judged);
        let checked = self.judged().iter().filter(|entry| !entry.is_unchecked);
        verdicts.extend(checked.map(LimitCharge::verdict));
        Verdicts(verdicts)
    }

    pub fn is_holding(&self) -> bool {
        self.entries.iter().any(|entry| entry.charge.hold.is_some())
    }

    /// Whether the request holds a slot of a concurrency limit that is in force.
    pub fn holds_slot(&self) -> bool {
        self.entries.iter().any(|LimitCharge { charge, .. }| {
            charge.hold.is_some() && !charge.shadow && charge.numbers.quota.is_concurrency()
        })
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
        self.entries.retain(|entry| {
            entry.is_paid && (!entry.awaits_response || entry.charge.hold.is_some())
        });
        self.judged = self.entries.len();
    }

    /// Adds a charge to the stage that [`Charges::take`] takes next.
    pub fn add(&mut self, entry: LimitCharge<'e>) {
        self.entries.push(entry);
    }

    /// Takes the stage that has been added: first what is in memory, and then what is in Redis.
    pub async fn take(
        &mut self,
        stage_position: StagePosition,
        ip: IpAddr,
        now: Time,
    ) -> Result<(), Stop> {
        let engine = self.engine;
        let is_in_redis = |entry: &LimitCharge<'_>| engine.redis_for(entry.limit).is_some();
        let stage = &mut self.entries[self.judged..];
        if engine.redis.is_some() {
            stage.sort_by_key(is_in_redis);
        }
        let (in_memory, in_redis) =
            stage.split_at_mut(stage.partition_point(|entry| !is_in_redis(entry)));
        if stage_position == StagePosition::Last {
            let last = if in_redis.is_empty() {
                &mut *in_memory
            } else {
                &mut *in_redis
            };
            last.iter_mut().for_each(LimitCharge::spend_outright);
        }

        self.judged += in_memory.len();
        outcome(Memory::take(in_memory, now))?;
        let Some(redis) = engine.redis.as_ref().filter(|_| !in_redis.is_empty()) else {
            return Ok(());
        };
        let client = || engine.policy.client_ip.id(ip);
        match cold_boxed(|| redis.take(in_redis, client, now)).await {
            Ok(taken) => {
                self.judged = self.entries.len();
                outcome(taken)
            }
            Err(Unavailable) => self.fall_back(redis, now),
        }
    }

    /// Spends the units that were held only because a later stage might have refused the request.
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
        let spent = |entry: &LimitCharge<'_>| {
            let is_decided = !entry.awaits_response && is_wanted(entry.limit);
            is_decided.then_some(entry.charge.ask.units)
        };
        let in_redis = self.end_holds(0, spent, now);
        self.end_in_redis_later(&in_redis, now);
    }

    /// Gives back every hold of a request that is to wait as `waiter`.
    pub async fn give_back(&mut self, waiter: &Waiter, now: Time) {
        self.arrival = Some(waiter.number());
        self.give_back_all(now).await;
    }

    /// Gives back every hold of a request that is to wait.
    pub async fn give_back_all(&mut self, now: Time) {
        let in_redis = self.end_holds(0, |_| Some(0), now);
        self.end_in_redis(&in_redis, now).await;
    }

    /// Gives back every hold but those that [`Charges::commit_address`] has made to stand.
    pub async fn give_back_unpaid(&mut self, now: Time) {
        let in_redis = self.end_holds(0, |entry| (!entry.is_paid).then_some(0), now);
        self.end_in_redis(&in_redis, now).await;
    }

    /// Gives back the charges from `start` on, and takes them off the request.
    pub async fn withdraw(&mut self, start: usize, now: Time) -> Vec<LimitCharge<'e>> {
        let in_redis = self.end_holds(start, |_| Some(0), now);
        self.end_in_redis(&in_redis, now).await;
        self.judged = start;
        self.entries.split_off(start)
    }

    /// Spends the charges from `start` on or gives them back, and takes them off the request.
    pub async fn settle_from(&mut self, start: usize, is_spent: bool, now: Time) {
        let spent = |entry: &LimitCharge<'_>| Some(entry.charge.ask.units * u64::from(is_spent));
        let in_redis = self.end_holds(start, spent, now);
        self.end_in_redis(&in_redis, now).await;
        self.judged = start;
        self.entries.truncate(start);
    }

    /// Puts back charges that were withdrawn, so that their verdicts are reported.
    pub fn restore(&mut self, withdrawn: Vec<LimitCharge<'e>>) {
        self.entries.extend(withdrawn);
        self.judged = self.entries.len();
    }

    /// Ends every hold of a request that Weir responds to itself with `status`, or whose client has left.
    pub async fn settle_unforwarded(&mut self, status: Option<u16>, now: Time) {
        let in_redis = self.end_unforwarded(status, now);
        self.end_in_redis(&in_redis, now).await;
    }

    /// Ends the holds that the response's head decides. Slots are kept, and so are the holds that
    /// depend on the bill, unless that is final and given.
    pub async fn settle_at_head(&mut self, ending: &Ending, bill: Option<&Bill>, now: Time) {
        let address_pays = self.address_pays;
        let spent = |entry: &LimitCharge<'_>| {
            let terms = entry.terms(ending, address_pays);
            match bill {
                _ if entry.charge.numbers.quota.is_concurrency() => None,
                _ if !entry.awaits_bill => Some(entry.charge.ask.units * u64::from(terms.counts)),
                bill => Some(terms.spent(bill?)),
            }
        };
        let in_redis = self.end_holds(0, spent, now);
        self.end_in_redis(&in_redis, now).await;
    }

    /// Takes out the holds that are left, for a [`Settlement`](super::Settlement) to end.
    pub fn take_holds(&mut self, ending: &Ending) -> Vec<OpenHold> {
        let (engine, address_pays) = (self.engine, self.address_pays);
        let open = |entry: &mut LimitCharge<'_>| {
            Some(OpenHold {
                hold: entry.charge.hold.take()?,
                index: entry.index,
                table: engine.bound[entry.index].table.clone(),
                cell: entry.charge.cell(),
                units: entry.charge.ask.units,
                terms: entry.terms(ending, address_pays),
            })
        };
        self.entries.iter_mut().filter_map(open).collect()
    }

    fn end_unforwarded(&mut self, status: Option<u16>, now: Time) -> RedisHolds {
        let address_pays = self.address_pays;
        let spent = |entry: &LimitCharge<'_>| {
            let counts = entry.is_owed(address_pays) && entry.counts_status(status, true);
            Some(entry.charge.ask.units * u64::from(counts))
        };
        self.end_holds(0, spent, now)
    }

    /// Ends each hold from `start` on for which `spent` gives the units to spend. Holds in Redis are
    /// returned, for the caller to end in one call.
    fn end_holds(
        &mut self,
        start: usize,
        spent: impl Fn(&LimitCharge<'e>) -> Option<u64>,
        now: Time,
    ) -> RedisHolds {
        let mut in_redis = RedisHolds::new();
        for entry in &mut self.entries[start..] {
            let Some(hold) = entry.charge.hold else {
                continue;
            };
            let Some(spent) = spent(entry) else { continue };
            let charge = &mut entry.charge;
            let redis = self.engine.redis.as_deref();
            match end_hold(
                hold,
                (charge.table, charge.cell()),
                [charge.ask.units, spent],
                redis,
                now,
            ) {
                Some(id) => in_redis.push((id, spent)),
                None => self.engine.state.queues.wake(charge.cell(), self.arrival),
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
        cold_boxed(|| redis.settle(holds, now)).await;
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
            let now = clock::now();
            let in_redis = self.end_unforwarded(None, now);
            self.end_in_redis_later(&in_redis, now);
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
