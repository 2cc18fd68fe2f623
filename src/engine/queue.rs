//! Requests that wait for an allowance, in order of arrival.
//!
//! A waiter holds no units. It is woken when it comes to the front, and then tries all its limits
//! afresh.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Admission, Refusal, State, Verdict};
use crate::limit::{Cause, Time};

const MAX_WAITERS: usize = 10_000;
/// How long a request waits when only holds fill a limit, and how many may do so for one key.
const HOLD_WAIT: Duration = Duration::from_secs(5);
const HOLD_QUEUE: usize = 1_000;
/// Another instance's holds end without notice, so the first waiter asks this often.
const POLL: Duration = Duration::from_millis(50);
/// Each waiter ahead is admitted a timer's tick late. One that was promised a turn is not refused
/// for that.
const TIMER_SLACK: Duration = Duration::from_millis(100);

/// Names an allowance. See `Charge::cell`.
type Cell = (u64, u64);

#[derive(Default)]
pub struct Queues {
    queues: Mutex<HashMap<Cell, VecDeque<Place>>>,
    waiters: AtomicUsize,
    arrivals: AtomicU64,
}

struct Place {
    arrival: u64,
    units: u64,
    bell: Arc<Bell>,
}

#[derive(Default)]
struct Bell {
    rung: AtomicBool,
    waker: AtomicWaker,
}

/// A request's places, which it gives up when this is dropped.
pub(super) struct Waiter {
    state: Arc<State>,
    /// Kept when the request moves between queues, so that it is never sent to the back.
    arrival: u64,
    since: Time,
    bell: Arc<Bell>,
    cells: SmallVec<[Cell; 2]>,
}

impl Queues {
    /// The units that wait for `cell` and arrived before `waiter`.
    pub(super) fn ahead(&self, cell: Cell, waiter: Option<&Waiter>) -> u64 {
        if self.waiters.load(SeqCst) == 0 {
            return 0;
        }
        let arrival = waiter.map_or(u64::MAX, |waiter| waiter.arrival);
        let queues = self.queues.lock();
        queues
            .get(&cell)
            .into_iter()
            .flatten()
            .take_while(|place| place.arrival < arrival)
            .map(|place| place.units)
            .sum()
    }

    /// Wakes the first waiter for `cell`, unless it is `caller`.
    pub(super) fn wake(&self, cell: Cell, caller: Option<&Waiter>) {
        if self.waiters.load(SeqCst) > 0
            && let Some(first) = self.queues.lock().get(&cell).and_then(VecDeque::front)
            && caller.is_none_or(|caller| caller.arrival != first.arrival)
        {
            first.bell.ring();
        }
    }

    /// How many requests wait for the limit whose table has this id.
    pub fn depth(&self, table: u64) -> usize {
        self.queues
            .lock()
            .iter()
            .filter(|(cell, _)| cell.0 == table)
            .map(|(_, queue)| queue.len())
            .sum()
    }

    fn leave(&self, cell: Cell, arrival: u64) {
        let mut queues = self.queues.lock();
        let Some(queue) = queues.get_mut(&cell) else {
            return;
        };
        let Ok(position) = queue.binary_search_by_key(&arrival, |place| place.arrival) else {
            return;
        };
        queue.remove(position);
        match queue.front() {
            Some(next) if position == 0 => next.bell.ring(),
            Some(_) => {}
            None => drop(queues.remove(&cell)),
        }
    }
}

impl Bell {
    fn ring(&self) {
        self.rung.store(true, SeqCst);
        self.waker.wake();
    }
}

impl Waiter {
    fn new(state: &Arc<State>, now: Time) -> Option<Waiter> {
        let queues = &state.queues;
        queues
            .waiters
            .fetch_update(SeqCst, SeqCst, |count| {
                (count < MAX_WAITERS).then_some(count + 1)
            })
            .ok()?;
        let arrival = queues.arrivals.fetch_add(1, SeqCst);
        Some(Waiter {
            state: state.clone(),
            arrival,
            since: now,
            bell: Arc::default(),
            cells: SmallVec::new(),
        })
    }

    pub(super) fn poll_woken(&self, task: &mut Context<'_>) -> Poll<()> {
        self.bell.waker.register(task.waker());
        if self.bell.rung.swap(false, SeqCst) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Stands in the queue for `cell`, and says whether at its front. `None` if `room` others are
    /// there before.
    fn join(&mut self, cell: Cell, units: u64, room: usize) -> Option<bool> {
        let mut queues = self.state.queues.queues.lock();
        let queue = queues.entry(cell).or_default();
        match queue.binary_search_by_key(&self.arrival, |place| place.arrival) {
            Ok(position) => Some(position == 0),
            Err(position) if position >= room => None,
            Err(position) => {
                queue.insert(
                    position,
                    Place {
                        arrival: self.arrival,
                        units,
                        bell: self.bell.clone(),
                    },
                );
                self.cells.push(cell);
                // Whatever the request waits for may have ended before it was in the queue to be
                // told.
                if position == 0 {
                    self.bell.ring();
                }
                Some(position == 0)
            }
        }
    }

    fn stay_only_in(&mut self, wanted: impl Fn(&Cell) -> bool) {
        for cell in self.cells.iter().filter(|cell| !wanted(cell)) {
            self.state.queues.leave(*cell, self.arrival);
        }
        self.cells.retain(|cell| wanted(cell));
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.stay_only_in(|_| false);
        self.state.queues.waiters.fetch_sub(1, SeqCst);
    }
}

impl Admission<'_> {
    /// When a refusing limit's patience runs out. `None` if the request is not to wait for it at
    /// all.
    pub(super) fn deadline(&self, verdict: &Verdict<'_>, now: Time) -> Option<Time> {
        let by_wait = verdict.limit.wait.map(|wait| self.started + wait.up_to);
        let deadline = match verdict.reading.refused? {
            Cause::Held | Cause::Queued if verdict.quota.is_concurrency() => by_wait?,
            Cause::Held => by_wait
                .unwrap_or_default()
                .max(self.waiter.as_ref().map_or(now, |waiter| waiter.since) + HOLD_WAIT),
            Cause::Used | Cause::Queued => {
                let deadline = by_wait?;
                let predicted_by = if self.waiter.is_some() {
                    deadline + TIMER_SLACK
                } else {
                    deadline
                };
                (now + verdict.reading.after <= predicted_by).then_some(deadline + TIMER_SLACK)?
            }
            Cause::Locked | Cause::Never => return None,
        };
        (now < deadline).then_some(deadline)
    }

    /// Joins the queue of each limit that refuses, and gives the time of the next try, if the
    /// request may wait for them all.
    pub(super) fn queue_up(&mut self, now: Time) -> Result<Time, Refusal> {
        let refusal = Refusal::Limited {
            retry_after: self.decisive().and_then(|verdict| verdict.retry_after()),
        };
        let cells = self
            .charges
            .iter()
            .zip(&self.notes)
            .filter(|(_, note)| note.judged)
            .map(|(charge, _)| charge.cell());
        let refusing = self
            .verdicts()
            .zip(cells)
            .filter(|(verdict, _)| verdict.refuses());
        let waits =
            refusing.map(|(verdict, cell)| Some((verdict, cell, self.deadline(&verdict, now)?)));
        let Some(waits) = waits
            .collect::<Option<SmallVec<[_; 2]>>>()
            .filter(|_| self.found.is_some())
        else {
            return Err(refusal);
        };

        let waiter = self
            .waiter
            .take()
            .or_else(|| Waiter::new(&self.engine.state, now));
        let waiter = self
            .waiter
            .insert(waiter.ok_or(Refusal::Full("waiting requests"))?);
        waiter.stay_only_in(|cell| waits.iter().any(|(_, wanted, _)| wanted == cell));
        let (mut ready, mut deadline) = (now, Time::NEVER);
        for (verdict, cell, own_deadline) in waits {
            let room = verdict.limit.wait.map_or(HOLD_QUEUE, |wait| wait.queue);
            let first = waiter
                .join(cell, verdict.units, room)
                .ok_or_else(|| refusal.clone())?;
            let after = match verdict.reading.refused {
                _ if !first => Duration::MAX,
                Some(Cause::Held) if self.engine.redis_for(verdict.limit).is_some() => {
                    verdict.reading.after.min(POLL)
                }
                _ => verdict.reading.after,
            };
            (ready, deadline) = (ready.max(now + after), deadline.min(own_deadline));
        }
        self.progress.delayed = true;
        Ok(ready.min(deadline))
    }
}
