//! Whether a request that does not fit may wait, for how long, and when it tries again.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::order::{Arrival, QueuedRequest, Turns};
use super::waiters::{Displaced, Position, Queues, Waiter};
use crate::engine::fair::claims::FairClaims;
use crate::engine::{DecisionInfo, Engine, Refusal, Verdict, Verdicts};
use crate::fair_cap::{Cap, ClientId};
use crate::limit::{Cause, Time};
use crate::policy::{Class, Limit};
use crate::store::CellId;

/// How long a request waits when only holds fill a limit, and how many may do so for one key.
const HOLD_WAIT: Duration = Duration::from_secs(5);
const HOLD_QUEUE: usize = 1_000;
/// How long an asset of an admitted page may wait for a fair limit.
const FOLLOW_UP_WAIT: Duration = Duration::from_secs(5);
/// How long a light client may wait at the start of a shortage, for `fair` to build up its reserve.
const EARLY_WAIT: Duration = Duration::from_secs(5);
/// The least time over which the retries of requests that are in no queue are spread.
const RETRY_SPREAD: Duration = Duration::from_millis(20);
/// Multiplying by this spreads consecutive numbers evenly.
const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
/// How often the first waiter polls Redis, since nothing announces the end of another instance's holds.
const POLL_REDIS: Duration = Duration::from_millis(50);
/// How often the first waiter polls during an upgrade. The other process is cheaper to ask than Redis.
const POLL_UPGRADE: Duration = Duration::from_millis(5);
/// Extra time that a waiter gets beyond its deadline. Each waiter ahead of it is admitted a timer's tick
/// late, and it should not be refused for that.
const TIMER_SLACK: Duration = Duration::from_millis(100);

/// The waiting state of one request: when it arrived, and its places in queues.
pub struct WaitState {
    arrived: Time,
    /// The request's sequence number as a waiter. It is given at the first wait, and kept when the request
    /// leaves the queues.
    number: Option<u64>,
    waiter: Option<Waiter>,
    /// The wait that a call of the decision API has asked for. It replaces each limit's own.
    pub own_wait: Option<Duration>,
}

impl WaitState {
    pub fn new(arrived: Time) -> WaitState {
        WaitState {
            arrived,
            number: None,
            waiter: None,
            own_wait: None,
        }
    }

    fn arrival(&self) -> Arrival {
        (self.arrived, self.number.unwrap_or(u64::MAX))
    }

    /// The request's waiter, which exists from its first wait until it leaves the queues.
    pub fn waiter(&self) -> Option<&Waiter> {
        self.waiter.as_ref()
    }

    pub fn leave_queues(&mut self) {
        self.waiter = None;
    }

    /// Leaves the limits' queues to wait for an upstream. If the request comes back, it is ahead of those that
    /// arrived at the same moment and began to wait later.
    pub fn wait_elsewhere(&mut self, queues: &Queues) {
        self.number.get_or_insert_with(|| queues.next_number());
        self.leave_queues();
    }

    /// How much longer the request may wait for `limit`.
    pub fn left(&self, limit: &Limit, now: Time) -> Duration {
        let wait = self.own_wait.or(limit.wait.map(|wait| wait.up_to));
        wait.map_or(Duration::ZERO, |wait| (self.arrived + wait).since(now))
    }

    /// The units that others wait for in `cell`, and that this request must not overtake.
    pub fn ahead(
        &self,
        queues: &Queues,
        limit: &Limit,
        cell: CellId,
        turns: Option<Turns>,
        now: Time,
    ) -> u64 {
        if !limit.has_queue() && self.own_wait.is_none() {
            return 0;
        }
        queues.ahead(cell, self.arrival(), turns, self.waiter())
            + queues.inherited_waiters.ahead(cell, now)
    }

    /// When the request must give up on a limit that refuses. `None` if it is not to wait for it at
    /// all.
    pub fn deadline(&self, verdict: &Verdict<'_>, now: Time) -> Option<Time> {
        let wait = verdict
            .limit
            .wait
            .filter(|_| verdict.limit.shadow || verdict.limit.has_queue());
        let wait = self.own_wait.or(wait.map(|wait| wait.up_to));
        let by_wait = wait
            .filter(|wait| !wait.is_zero())
            .map(|wait| self.arrived + wait);
        let deadline = match verdict.reading.refused? {
            Cause::Held | Cause::Queued | Cause::Share if verdict.quota.is_concurrency() => {
                by_wait?
            }
            Cause::Held if self.own_wait.is_some() => by_wait?,
            Cause::Held => {
                let for_holds = self.waiter().map_or(now, Waiter::since) + HOLD_WAIT;
                for_holds.max(by_wait.unwrap_or_default())
            }
            Cause::Used | Cause::Queued => {
                let with_slack = by_wait? + TIMER_SLACK;
                let must_fit_by = if self.number.is_some() {
                    with_slack
                } else {
                    by_wait?
                };
                if now + verdict.reading.after > must_fit_by {
                    return None;
                }
                with_slack
            }
            Cause::Share if self.own_wait.is_some() => by_wait?,
            Cause::Locked | Cause::Never | Cause::Share => return None,
        };
        (now < deadline).then_some(deadline)
    }

    /// When the request must give up, or its 429 if it may not wait for every limit that refuses.
    pub fn deadline_for_all(&self, verdicts: &Verdicts<'_>, now: Time) -> Result<Time, Refusal> {
        let earliest = verdicts
            .refusing()
            .map(|verdict| self.deadline(verdict, now))
            .min();
        earliest.flatten().ok_or_else(|| verdicts.refusal())
    }

    /// Joins the queues of the limits that refuse, and returns the waiter and the time of its next try.
    ///
    /// No request may be held up by another client's limit. So a request stays out of a queue in which its
    /// turn would come while another limit still refuses it. It also retries as soon as any of its turns
    /// comes, so that it leaves a queue which it would block.
    pub fn join_queues(
        &mut self,
        engine: &Engine,
        verdicts: &Verdicts<'_>,
        address: ClientId,
        claims: &FairClaims,
        now: Time,
    ) -> Result<(&Waiter, Time), Refusal> {
        let mut next_try = Time::NEVER;

        let longest = verdicts.refusing().filter_map(known_wait).max();
        let awaited = || {
            verdicts
                .refusing()
                .filter(|verdict| known_wait(verdict).is_none_or(|wait| Some(wait) == longest))
        };

        let waiter = self.waiter_or_new(&engine.state.queues, address, now)?;
        match waiter.displaced() {
            Some(Displaced::FromQueue) => return Err(verdicts.refusal()),
            Some(Displaced::FromInstance) => return Err(Refusal::Full(Cap::Waiters)),
            None => {}
        }
        waiter.stay_only_in(
            &awaited()
                .map(|verdict| verdict.cell)
                .collect::<SmallVec<[CellId; 2]>>(),
        );
        for verdict in awaited() {
            let room = verdict.limit.wait.map_or(HOLD_QUEUE, |wait| wait.queue);
            let queued = QueuedRequest {
                address,
                units: verdict.units,
                turns: claims.turns(verdict.index),
            };
            let position = waiter
                .join(verdict.cell, queued, room)
                .ok_or_else(|| verdicts.refusal())?;
            let after = match position {
                // The waiter is woken when it comes to the front.
                Position::Behind => Duration::MAX,
                Position::Front => verdict.reading.after.min(time_to_poll(engine, verdict)),
            };
            next_try = next_try.min(now + after);
        }
        Ok((waiter, next_try))
    }

    /// The time of the next try, for a request that waits for fair limits in no queue. `None` if it may
    /// not wait for each limit that refuses it, or has waited for long enough. With `is_favoured` it may wait as long as
    /// a page's asset.
    pub fn next_try(&self, info: &DecisionInfo<'_>, is_favoured: bool, now: Time) -> Option<Time> {
        let is_stranger = info.identity.class() == Class::Stranger;
        let time_for = |verdict: &Verdict<'_>| {
            let limit = verdict.limit;
            let fair = limit.fair.as_ref().filter(|_| !limit.has_queue())?;
            // A stranger is better served by a challenge at once.
            let by_wait = limit.wait.filter(|_| fair.is_by_visitor() && !is_stranger);
            let for_assets = (info.is_follow_up || is_favoured).then_some(FOLLOW_UP_WAIT);
            let deadline = self.arrived + by_wait.map(|wait| wait.up_to).max(for_assets)?;
            let after = match verdict.reading.refused? {
                Cause::Locked | Cause::Never => return None,
                _ if verdict.quota.is_concurrency() => Duration::ZERO,
                _ => verdict.reading.after,
            };
            self.spread_try(after, deadline, now)
        };
        let times: Option<SmallVec<[Time; 2]>> = info.verdicts.refusing().map(time_for).collect();
        times?.into_iter().max()
    }

    /// The time of the next try, for a light client that waits at the start of a shortage and cannot fit sooner
    /// than `after`. `None` if that is too late.
    pub fn next_early_try(&self, after: Duration, now: Time) -> Option<Time> {
        self.spread_try(after, self.arrived + EARLY_WAIT, now)
    }

    /// A time shortly after `after` has passed. `None` if the deadline comes first.
    fn spread_try(&self, after: Duration, deadline: Time, now: Time) -> Option<Time> {
        // Requests that were refused together must not all come back for the same unit.
        let spread = RETRY_SPREAD.max(now.since(self.arrived) / 8);
        let part = self
            .number
            .unwrap_or(now.as_micros())
            .wrapping_mul(GOLDEN_RATIO)
            >> 56;
        let next = now + after + spread * (part as u32 + 1) / 256;
        (now + after < deadline).then_some(next.min(deadline))
    }

    /// Counts the request among those that wait, with no place in any queue.
    pub fn wait_unqueued(
        &mut self,
        engine: &Engine,
        address: ClientId,
        now: Time,
    ) -> Result<&Waiter, Refusal> {
        let waiter = self.waiter_or_new(&engine.state.queues, address, now)?;
        if waiter.displaced().is_some() {
            return Err(Refusal::Full(Cap::Waiters));
        }
        waiter.stay_only_in(&[]);
        Ok(waiter)
    }

    fn waiter_or_new(
        &mut self,
        queues: &Arc<Queues>,
        address: ClientId,
        now: Time,
    ) -> Result<&mut Waiter, Refusal> {
        self.number.get_or_insert_with(|| queues.next_number());
        let waiter = match self.waiter.take() {
            Some(waiter) => waiter,
            None => Waiter::new(queues, address, self.arrival(), now)
                .ok_or(Refusal::Full(Cap::Waiters))?,
        };
        Ok(self.waiter.insert(waiter))
    }
}

/// How soon the first waiter must retry, in the cases where nothing would wake it when its turn comes.
fn time_to_poll(engine: &Engine, verdict: &Verdict<'_>) -> Duration {
    let awaits_holds = matches!(verdict.reading.refused, Some(Cause::Held | Cause::Share));
    if engine.state.queues.inherited_waiters.are_present() {
        POLL_UPGRADE
    } else if awaits_holds && engine.redis_for(verdict.limit).is_some() {
        POLL_REDIS
    } else if awaits_holds && engine.state.memory.is_handed_over() {
        POLL_UPGRADE
    } else {
        Duration::MAX
    }
}

/// How long until a refusing limit has room. Returns `None` if that depends on when other requests end.
fn known_wait(verdict: &Verdict<'_>) -> Option<Duration> {
    let is_by_time = matches!(verdict.reading.refused, Some(Cause::Used | Cause::Queued));
    Some(verdict.reading.after).filter(|after| is_by_time && !after.is_zero())
}
