//! A request's part in each of the fair limits and upstreams that it meets.
//!
//! A request may make many passes, but it is counted as asked for only once, and as had only if it
//! is admitted. Its slots are counted for its client from before they are taken, so that parallel
//! requests see each other.

use std::sync::Arc;
use std::time::Duration;

use super::{FairClient, Shares};
use crate::engine::Verdicts;
use crate::engine::queue::order::Turns;
use crate::fair_cap::Ticket;
use crate::limit::{Cause, Quota, RESERVE_PARTS, Time};
use crate::policy::Limit;

/// In a queue, this many of a page's assets take one turn together.
const FOLLOW_UPS_A_TURN: u64 = 100;

/// The reserves reach their full size in the time that the bucket takes to refill this many times. They grow
/// in steps, so that Redis's refusal of one request holds for the next.
const REFILLS_TO_GROW: f64 = 2.0;
const GROWTH_STEPS: f64 = 64.0;
/// Covers the rounding of a wait that is worked out in floating point.
const ROUNDING: Duration = Duration::from_millis(1);

/// What is shared.
#[derive(Clone, Copy, PartialEq)]
pub enum FairPool {
    /// The limit at this index.
    Limit(usize),
    Upstream,
}

/// How a client is held to its share.
#[derive(Clone, Copy, PartialEq)]
pub enum FairMode {
    Reserve,
    /// The limit has `wait`, and its queue serves clients in turn. Only slots need a reserve as
    /// well, since they may stay taken for longer than anyone can wait.
    Turns,
}

/// What a fair share adds to a charge.
#[derive(Clone, Copy, Default)]
pub struct FairTerms {
    /// As [`Ask::reserve`](crate::limit::Ask).
    pub reserve: u64,
    /// Is added to the wait that a refusal gives.
    pub margin: Duration,
    pub turns: Option<Turns>,
}

/// Units that a request wants of something that is shared.
pub struct FairClaim {
    pool: FairPool,
    shares: Arc<Shares>,
    quota: Quota,
    units: u64,
    member: FairClient,
    turns: Option<Turns>,
    /// Set while its slots are counted.
    ticket: Option<Ticket>,
    /// The [margin](FairTerms::margin) of its latest terms.
    margin: Duration,
    /// Set once it has been let wait at the start of a shortage.
    waits_early: bool,
}

#[derive(Default)]
pub struct FairClaims(Vec<FairClaim>);

impl FairMode {
    pub fn of(limit: &Limit) -> FairMode {
        if limit.has_queue() {
            FairMode::Turns
        } else {
            FairMode::Reserve
        }
    }
}

impl FairClaim {
    pub fn new(
        pool: FairPool,
        shares: &Arc<Shares>,
        member: FairClient,
        quota: Quota,
        units: u64,
    ) -> FairClaim {
        FairClaim {
            pool,
            shares: shares.clone(),
            quota,
            units,
            member,
            turns: None,
            ticket: None,
            margin: Duration::ZERO,
            waits_early: false,
        }
    }

    /// The terms that a request would get now. Nothing is counted.
    pub fn terms(&self, mode: FairMode, now: Time) -> FairTerms {
        let mut terms = self.terms_in_shortage(mode, now);
        let short_since = self
            .shares
            .shortages
            .short_since(self.member.allowance, now);
        if self.quota.is_concurrency() {
            let applies = short_since.is_some() && self.member.follow_ups.is_none();
            terms.reserve *= u64::from(applies);
            return terms;
        }
        // Under `fair: visitor`, the classes that do not flood have no reserve to begin with.
        if short_since.is_some() && self.member.group.is_some() {
            return terms;
        }
        // A shortage starts with an empty bucket. The reserves grow as it refills, or at first they would
        // keep out the light clients too.
        let seconds_per_unit = self.quota.period().as_secs_f64() / self.quota.count as f64;
        let refilled = short_since.map_or(0.0, |since| {
            now.since(since).as_secs_f64() / seconds_per_unit
        });
        let grown = refilled / (REFILLS_TO_GROW * self.quota.capacity as f64);
        let waived = terms.reserve
            - (terms.reserve as f64 * (GROWTH_STEPS * grown.min(1.0)).ceil() / GROWTH_STEPS) as u64;
        if waived > 0 {
            terms.reserve -= waived;
            // If this request is refused, its next try may meet the whole reserve.
            let units = waived as f64 / RESERVE_PARTS as f64;
            terms.margin += Duration::from_secs_f64(units * seconds_per_unit) + ROUNDING;
        }
        terms
    }

    fn terms_in_shortage(&self, mode: FairMode, now: Time) -> FairTerms {
        let FairClaim {
            shares,
            quota,
            units,
            member,
            ..
        } = self;
        let turns = |load| {
            Some(Turns {
                client: member.competes_as,
                weight: member.weight * member.follow_ups.map_or(1, |_| FOLLOW_UPS_A_TURN),
                load,
            })
        };
        match (mode, quota.is_concurrency()) {
            (FairMode::Turns, true) => {
                let slots = shares.slot_reserve(member, quota.capacity, *units, now);
                FairTerms {
                    reserve: slots * RESERVE_PARTS,
                    margin: Duration::ZERO,
                    turns: turns(slots),
                }
            }
            (FairMode::Turns, false) => {
                let reserve = shares.bucket_reserve(member, quota, *units, now);
                FairTerms {
                    turns: turns(reserve.load),
                    ..FairTerms::default()
                }
            }
            (FairMode::Reserve, true) => {
                let slots = shares.slot_reserve(member, quota.capacity, *units, now);
                FairTerms {
                    reserve: slots * RESERVE_PARTS,
                    ..FairTerms::default()
                }
            }
            (FairMode::Reserve, false) => {
                let reserve = shares.bucket_reserve(member, quota, *units, now);
                FairTerms {
                    reserve: reserve.parts,
                    margin: reserve.margin,
                    turns: None,
                }
            }
        }
    }

    /// Whether the request may wait for the reserve to build up. Once it may, that holds for its later passes.
    fn may_wait_early(&mut self, now: Time) -> bool {
        // A limit with a queue decides by itself who waits.
        self.waits_early = self.waits_early
            || (self.turns.is_none()
                && (self.shares).grant_early_wait(&self.member, &self.quota, self.units, now));
        self.waits_early
    }

    fn vacate(&mut self, refused: Option<Time>) {
        if let Some(ticket) = self.ticket.take() {
            self.shares
                .vacate(&self.member, self.units, ticket, refused);
        }
    }
}

impl FairClaims {
    /// The terms for this pass. `claim` is kept only if the request has none in that pool yet.
    pub fn claim(&mut self, mut claim: FairClaim, mode: FairMode, now: Time) -> FairTerms {
        let follow_ups = claim.member.follow_ups;
        let index = self
            .0
            .iter()
            .position(|own| own.pool == claim.pool)
            .unwrap_or_else(|| {
                claim.member = claim
                    .shares
                    .meet(claim.member, &claim.quota, claim.units, now);
                self.0.push(claim);
                self.0.len() - 1
            });
        let claim = &mut self.0[index];
        claim.member.follow_ups = follow_ups;
        claim.vacate(None);
        let terms = claim.terms(mode, now);
        claim.turns = terms.turns;
        claim.margin = terms.margin;
        if claim.quota.is_concurrency() {
            claim.ticket = Some(claim.shares.occupy(&claim.member, claim.units));
        }
        terms
    }

    /// Whether every token bucket with `fair: visitor` that refuses the request lets it wait for a moment.
    pub fn deserves_wait(&self, verdicts: &Verdicts<'_>, now: Time) -> bool {
        verdicts.refusing().all(|verdict| {
            let claim = self
                .0
                .iter()
                .find(|claim| claim.pool == FairPool::Limit(verdict.index));
            claim.is_some_and(|claim| {
                !claim.quota.is_concurrency()
                    && claim.shares.deserves_wait(&claim.member, &claim.quota, now)
            })
        })
    }

    /// For a light client's request at the start of a shortage: the least time until the limits that refuse it
    /// can have room. `None` if it may not wait for each of them.
    pub fn early_wait(&mut self, verdicts: &Verdicts<'_>, now: Time) -> Option<Duration> {
        let mut longest = Duration::ZERO;
        for verdict in verdicts.refusing() {
            let claim = self.find(FairPool::Limit(verdict.index))?;
            let after = match verdict.reading.refused? {
                Cause::Locked | Cause::Never => return None,
                // Nobody knows when a slot will be freed.
                _ if claim.quota.is_concurrency() => Duration::ZERO,
                // The margin is for a client that is refused, and comes back with a new request.
                Cause::Used | Cause::Share => verdict.reading.after.saturating_sub(claim.margin),
                // A request waits for other requests' holds in the limit's queue.
                Cause::Held | Cause::Queued => return None,
            };
            if !claim.may_wait_early(now) {
                return None;
            }
            longest = longest.max(after);
        }
        Some(longest)
    }

    /// As [`FairClaims::early_wait`], for a request that has found no slot at its upstream.
    pub fn may_wait_early_for_upstream(&mut self, now: Time) -> bool {
        self.find(FairPool::Upstream)
            .is_some_and(|claim| claim.may_wait_early(now))
    }

    fn find(&mut self, pool: FairPool) -> Option<&mut FairClaim> {
        self.0.iter_mut().find(|claim| claim.pool == pool)
    }

    /// How the request takes turns in the queue of the limit at `index`, if that is fair.
    pub fn turns(&self, index: usize) -> Option<Turns> {
        self.0
            .iter()
            .find(|claim| claim.pool == FairPool::Limit(index))?
            .turns
    }

    /// Notes that `pool` has no slots for the request.
    pub fn refused(&mut self, pool: FairPool, now: Time) {
        if let Some(claim) = self.find(pool) {
            claim
                .shares
                .shortages
                .note_refusal(claim.member.allowance, now);
            // One that waits needs nothing kept for it.
            let waits = claim.turns.is_some() || claim.waits_early;
            claim.vacate((!waits).then_some(now));
        }
    }

    /// Notes the limits that refuse, in shadow or not.
    pub fn judged(&mut self, verdicts: &Verdicts<'_>, now: Time) {
        if self.0.is_empty() {
            return;
        }
        for verdict in verdicts
            .iter()
            .filter(|verdict| verdict.reading.refused.is_some())
        {
            self.refused(FairPool::Limit(verdict.index), now);
        }
    }

    /// For a request that only limits with `fair: visitor` refuse: how much of its group they refuse, in
    /// percent.
    pub fn shortage(&self, verdicts: &Verdicts<'_>, now: Time) -> Option<u8> {
        let percents = verdicts.refusing().map(|verdict| {
            let pool = FairPool::Limit(verdict.index);
            let claim = self.0.iter().find(|claim| claim.pool == pool)?;
            claim
                .shares
                .refused_percent(&claim.member, &claim.quota, now)
        });
        percents.min().flatten()
    }

    /// Counts an admitted request's units as had. A shadow limit that would have refused it does
    /// not.
    pub fn admitted(&mut self, verdicts: &Verdicts<'_>, now: Time) {
        let is_refused = |pool| {
            verdicts.iter().any(|verdict| {
                pool == FairPool::Limit(verdict.index) && verdict.refuses_in_shadow()
            })
        };
        self.0.retain(|claim| !is_refused(claim.pool));
        for claim in self.0.iter().filter(|claim| !claim.quota.is_concurrency()) {
            claim
                .shares
                .credit(&claim.member, &claim.quota, claim.units as f64, now);
        }
    }

    /// Corrects what was had from the limits that charged an estimate. `spent` has the true figure for
    /// the index of each of those.
    pub fn settled(&self, spent: impl Fn(usize) -> Option<u64>, now: Time) {
        for claim in self.0.iter().filter(|claim| !claim.quota.is_concurrency()) {
            if let FairPool::Limit(index) = claim.pool
                && let Some(units) = spent(index)
            {
                let more = units.min(2 * claim.quota.capacity) as f64 - claim.units as f64;
                claim.shares.credit(&claim.member, &claim.quota, more, now);
            }
        }
    }

    /// Stops counting the request's slots.
    pub fn vacate(&mut self) {
        for claim in &mut self.0 {
            claim.vacate(None);
        }
    }
}

impl Drop for FairClaim {
    fn drop(&mut self) {
        self.vacate(None);
    }
}
