//! Whether a request that does not fit may wait, for how long, and when it tries again.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::queue::{Position, Queues, Waiter};
use super::{Engine, Refusal, Verdict, Verdicts};
use crate::limit::{Cause, Time};
use crate::policy::Limit;
use crate::store::CellId;

/// How long a request waits when only holds fill a limit, and how many may do so for one key.
const HOLD_WAIT: Duration = Duration::from_secs(5);
const HOLD_QUEUE: usize = 1_000;
/// Another instance's holds end without notice, so the first waiter asks this often.
const POLL: Duration = Duration::from_millis(50);
/// Each waiter ahead is admitted a timer's tick late. One that was promised a turn is not refused
/// for that.
const TIMER_SLACK: Duration = Duration::from_millis(100);

/// One request's time to wait, and its places in queues.
pub(super) struct Patience {
    arrived: Time,
    waiter: Option<Waiter>,
}

impl Patience {
    pub fn new(arrived: Time) -> Patience {
        Patience {
            arrived,
            waiter: None,
        }
    }

    /// Set from the request's first wait until it leaves the queues.
    pub fn waiter(&self) -> Option<&Waiter> {
        self.waiter.as_ref()
    }

    pub fn leave_queues(&mut self) {
        self.waiter = None;
    }

    /// How much longer the request may wait for `limit`.
    pub fn left(&self, limit: &Limit, now: Time) -> Duration {
        limit.wait.map_or(Duration::ZERO, |wait| {
            (self.arrived + wait.up_to).since(now)
        })
    }

    /// The units that others wait for in `cell`, and that this request must not overtake.
    pub fn ahead(&self, queues: &Queues, limit: &Limit, cell: CellId) -> u64 {
        if limit.wait.is_none() || limit.shadow {
            return 0;
        }
        queues.ahead(cell, self.waiter())
    }

    /// When the request must give up on a limit that refuses. `None` if it is not to wait for it at
    /// all.
    pub fn deadline(&self, verdict: &Verdict<'_>, now: Time) -> Option<Time> {
        let by_wait = verdict.limit.wait.map(|wait| self.arrived + wait.up_to);
        let deadline = match verdict.reading.refused? {
            Cause::Held | Cause::Queued if verdict.quota.is_concurrency() => by_wait?,
            Cause::Held => {
                let for_holds = self.waiter().map_or(now, Waiter::since) + HOLD_WAIT;
                for_holds.max(by_wait.unwrap_or_default())
            }
            Cause::Used | Cause::Queued => {
                let with_slack = by_wait? + TIMER_SLACK;
                let must_fit_by = if self.waiter.is_some() {
                    with_slack
                } else {
                    by_wait?
                };
                if now + verdict.reading.after > must_fit_by {
                    return None;
                }
                with_slack
            }
            Cause::Locked | Cause::Never => return None,
        };
        (now < deadline).then_some(deadline)
    }

    /// Joins the queue of each limit that refuses, if the request may wait for them all. Gives the
    /// time of its next try.
    pub fn join_queues(
        &mut self,
        engine: &Engine,
        verdicts: &Verdicts<'_>,
        now: Time,
    ) -> Result<(&Waiter, Time), Refusal> {
        let mut deadline = Time::NEVER;
        let mut cells = SmallVec::<[CellId; 2]>::new();
        for verdict in verdicts.refusing() {
            let own = self
                .deadline(verdict, now)
                .ok_or_else(|| verdicts.refusal())?;
            deadline = deadline.min(own);
            cells.push(verdict.cell);
        }

        let waiter = self.waiter_or_new(&engine.state.queues, now)?;
        waiter.stay_only_in(&cells);
        let mut ready = now;
        for verdict in verdicts.refusing() {
            let room = verdict.limit.wait.map_or(HOLD_QUEUE, |wait| wait.queue);
            let position = waiter
                .join(verdict.cell, verdict.units, room)
                .ok_or_else(|| verdicts.refusal())?;
            let must_poll = verdict.reading.refused == Some(Cause::Held)
                && engine.redis_for(verdict.limit).is_some();
            let after = match position {
                // It is woken when it comes to the front.
                Position::Behind => Duration::MAX,
                Position::Front if must_poll => verdict.reading.after.min(POLL),
                Position::Front => verdict.reading.after,
            };
            ready = ready.max(now + after);
        }
        Ok((waiter, ready.min(deadline)))
    }

    fn waiter_or_new(&mut self, queues: &Arc<Queues>, now: Time) -> Result<&mut Waiter, Refusal> {
        let waiter = match self.waiter.take() {
            Some(waiter) => waiter,
            None => Waiter::new(queues, now).ok_or(Refusal::Full("waiting requests"))?,
        };
        Ok(self.waiter.insert(waiter))
    }
}
