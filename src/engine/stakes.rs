//! A request's part in each of the fair limits and upstreams that it meets.
//!
//! A request may make many passes, but it is counted as asked for only once, and as had only if it
//! is admitted. Its slots are counted for its client from before they are taken, so that parallel
//! requests see each other.

use std::sync::Arc;
use std::time::Duration;

use super::Verdicts;
use super::queue::Turns;
use super::shares::{Member, Shares};
use crate::crowd::Ticket;
use crate::limit::{Quota, RESERVE_PARTS, Time};
use crate::policy::Limit;

/// What is shared.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pool {
    /// The limit at this index.
    Limit(usize),
    Upstream,
}

/// How a client is held to its share.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    Reserve,
    /// The limit has `wait`, and its queue serves clients in turn. Only slots need a reserve as
    /// well, since they may stay taken for longer than anyone can wait.
    Turns,
}

/// What a fair share adds to a charge.
#[derive(Clone, Copy, Default)]
pub(super) struct Terms {
    /// As [`Ask::reserve`](crate::limit::Ask).
    pub reserve: u64,
    /// Is added to the wait that a refusal gives.
    pub margin: Duration,
    pub turns: Option<Turns>,
}

/// Units that a request wants of something that is shared.
pub(super) struct Stake {
    pool: Pool,
    shares: Arc<Shares>,
    quota: Quota,
    units: u64,
    member: Member,
    turns: Option<Turns>,
    /// Set while its slots are counted.
    ticket: Option<Ticket>,
}

#[derive(Default)]
pub(super) struct Stakes(Vec<Stake>);

impl Manner {
    pub fn of(limit: &Limit) -> Manner {
        if limit.wait.is_some() && !limit.shadow {
            Manner::Turns
        } else {
            Manner::Reserve
        }
    }
}

impl Stake {
    pub fn new(
        pool: Pool,
        shares: &Arc<Shares>,
        member: Member,
        quota: Quota,
        units: u64,
    ) -> Stake {
        Stake {
            pool,
            shares: shares.clone(),
            quota,
            units,
            member,
            turns: None,
            ticket: None,
        }
    }

    /// The terms that a request would get now. Nothing is counted.
    pub fn terms(&self, manner: Manner, now: Time) -> Terms {
        let Stake {
            shares,
            quota,
            units,
            member,
            ..
        } = self;
        let turns = |standing| {
            Some(Turns {
                client: member.competes_as,
                weight: member.weight,
                standing,
            })
        };
        match (manner, quota.is_concurrency()) {
            (Manner::Turns, true) => {
                let slots = shares.slot_reserve(member, quota.capacity, *units, now);
                Terms {
                    reserve: slots * RESERVE_PARTS,
                    margin: Duration::ZERO,
                    turns: turns(slots),
                }
            }
            (Manner::Turns, false) => {
                let reserve = shares.bucket_reserve(member, quota, *units, now);
                Terms {
                    turns: turns(reserve.standing),
                    ..Terms::default()
                }
            }
            (Manner::Reserve, true) => {
                let slots = shares.slot_reserve(member, quota.capacity, *units, now);
                Terms {
                    reserve: slots * RESERVE_PARTS,
                    ..Terms::default()
                }
            }
            (Manner::Reserve, false) => {
                let reserve = shares.bucket_reserve(member, quota, *units, now);
                Terms {
                    reserve: reserve.parts,
                    margin: reserve.margin,
                    turns: None,
                }
            }
        }
    }

    fn vacate(&mut self, refused: Option<Time>) {
        if let Some(ticket) = self.ticket.take() {
            self.shares
                .vacate(&self.member, self.units, ticket, refused);
        }
    }
}

impl Stakes {
    /// The terms for this pass. `stake` is kept only if the request has none in that pool yet.
    pub fn claim(&mut self, mut stake: Stake, manner: Manner, now: Time) -> Terms {
        let index = self
            .0
            .iter()
            .position(|own| own.pool == stake.pool)
            .unwrap_or_else(|| {
                stake.member = stake
                    .shares
                    .meet(stake.member, &stake.quota, stake.units, now);
                self.0.push(stake);
                self.0.len() - 1
            });
        let stake = &mut self.0[index];
        stake.vacate(None);
        let terms = stake.terms(manner, now);
        stake.turns = terms.turns;
        if stake.quota.is_concurrency() {
            stake.ticket = Some(stake.shares.occupy(&stake.member, stake.units));
        }
        terms
    }

    /// How the request takes turns in the queue of the limit at `index`, if that is fair.
    pub fn turns(&self, index: usize) -> Option<Turns> {
        self.0
            .iter()
            .find(|stake| stake.pool == Pool::Limit(index))?
            .turns
    }

    /// Notes that `pool` has no slots for the request.
    pub fn refused(&mut self, pool: Pool, now: Time) {
        if let Some(stake) = self.0.iter_mut().find(|stake| stake.pool == pool) {
            // One that waits needs nothing kept for it.
            stake.vacate(stake.turns.is_none().then_some(now));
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
            self.refused(Pool::Limit(verdict.index), now);
        }
    }

    /// Counts an admitted request's units as had. A shadow limit that would have refused it does
    /// not.
    pub fn admitted(&mut self, verdicts: &Verdicts<'_>, now: Time) {
        let is_refused = |pool| {
            verdicts
                .iter()
                .any(|verdict| pool == Pool::Limit(verdict.index) && verdict.refuses_in_shadow())
        };
        self.0.retain(|stake| !is_refused(stake.pool));
        for stake in self.0.iter().filter(|stake| !stake.quota.is_concurrency()) {
            stake
                .shares
                .credit(&stake.member, &stake.quota, stake.units as f64, now);
        }
    }

    /// Corrects what was had from the limits that charged an estimate. `spent` has the true figure for
    /// the index of each of those.
    pub fn settled(&self, spent: impl Fn(usize) -> Option<u64>, now: Time) {
        for stake in self.0.iter().filter(|stake| !stake.quota.is_concurrency()) {
            if let Pool::Limit(index) = stake.pool
                && let Some(units) = spent(index)
            {
                let more = units.min(2 * stake.quota.capacity) as f64 - stake.units as f64;
                stake.shares.credit(&stake.member, &stake.quota, more, now);
            }
        }
    }

    /// Stops counting the request's slots.
    pub fn vacate(&mut self) {
        for stake in &mut self.0 {
            stake.vacate(None);
        }
    }
}

impl Drop for Stake {
    fn drop(&mut self) {
        self.vacate(None);
    }
}
