//! Requests that wait for an allowance, in order of arrival.
//!
//! A waiter holds no units, so it keeps nothing from anyone. It stands in the queue of each
//! allowance that refused it, is woken when it comes to the front of one, and then tries all its
//! limits afresh. Newcomers are told how many units wait ahead of them, so they do not overtake.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::{Context, Poll};

use foldhash::HashMap;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::limit::Time;
use crate::store::CellId;

const MAX_WAITERS: usize = 10_000;

#[derive(Default)]
pub struct Queues {
    queues: Mutex<HashMap<CellId, VecDeque<Place>>>,
    waiters: AtomicUsize,
    arrivals: AtomicU64,
}

struct Place {
    arrival: u64,
    units: u64,
    bell: Arc<Bell>,
}

/// Tells a waiter that its turn may have come.
#[derive(Default)]
struct Bell {
    rung: AtomicBool,
    waker: AtomicWaker,
}

/// A request's places, which it gives up when this is dropped.
pub(super) struct Waiter {
    queues: Arc<Queues>,
    /// Kept when the request moves between queues, so that it is never sent to the back.
    arrival: u64,
    since: Time,
    bell: Arc<Bell>,
    cells: SmallVec<[CellId; 2]>,
}

/// Where a waiter stands in one queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Position {
    Front,
    Behind,
}

impl Queues {
    /// The units that wait for `cell` and arrived before `waiter`.
    pub(super) fn ahead(&self, cell: CellId, waiter: Option<&Waiter>) -> u64 {
        if self.waiters.load(SeqCst) == 0 {
            return 0;
        }
        let arrival = waiter.map_or(u64::MAX, Waiter::arrival);
        let queues = self.queues.lock();
        let places = queues.get(&cell).into_iter().flatten();
        places
            .take_while(|place| place.arrival < arrival)
            .map(|place| place.units)
            .sum()
    }

    /// Wakes the first waiter for `cell`, unless its arrival is `except`.
    pub(super) fn wake(&self, cell: CellId, except: Option<u64>) {
        if self.waiters.load(SeqCst) > 0
            && let Some(first) = self.queues.lock().get(&cell).and_then(VecDeque::front)
            && except != Some(first.arrival)
        {
            first.bell.ring();
        }
    }

    /// How many requests wait for the limit whose table has this id.
    pub fn depth(&self, table: u64) -> usize {
        let queues = self.queues.lock();
        queues
            .iter()
            .filter(|(cell, _)| cell.table == table)
            .map(|(_, queue)| queue.len())
            .sum()
    }

    fn leave(&self, cell: CellId, arrival: u64) {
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
    /// `None` at the cap on waiters.
    pub fn new(queues: &Arc<Queues>, now: Time) -> Option<Waiter> {
        let one_more = |count| (count < MAX_WAITERS).then_some(count + 1);
        queues.waiters.fetch_update(SeqCst, SeqCst, one_more).ok()?;
        let arrival = queues.arrivals.fetch_add(1, SeqCst);
        Some(Waiter {
            queues: queues.clone(),
            arrival,
            since: now,
            bell: Arc::default(),
            cells: SmallVec::new(),
        })
    }

    /// Its number among all who have waited.
    pub fn arrival(&self) -> u64 {
        self.arrival
    }

    /// When it began to wait.
    pub fn since(&self) -> Time {
        self.since
    }

    pub fn poll_woken(&self, task: &mut Context<'_>) -> Poll<()> {
        self.bell.waker.register(task.waker());
        if self.bell.rung.swap(false, SeqCst) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Stands in the queue for `cell`. `None` if `room` others are there before it.
    pub fn join(&mut self, cell: CellId, units: u64, room: usize) -> Option<Position> {
        let mut queues = self.queues.queues.lock();
        let queue = queues.entry(cell).or_default();
        let index = match queue.binary_search_by_key(&self.arrival, |place| place.arrival) {
            Ok(index) => index,
            Err(index) if index >= room => return None,
            Err(index) => {
                queue.insert(
                    index,
                    Place {
                        arrival: self.arrival,
                        units,
                        bell: self.bell.clone(),
                    },
                );
                self.cells.push(cell);
                // Whatever the request waits for may have ended before it was in the queue to be
                // told.
                if index == 0 {
                    self.bell.ring();
                }
                index
            }
        };
        Some(if index == 0 {
            Position::Front
        } else {
            Position::Behind
        })
    }

    pub fn stay_only_in(&mut self, cells: &[CellId]) {
        for cell in self.cells.iter().filter(|cell| !cells.contains(cell)) {
            self.queues.leave(*cell, self.arrival);
        }
        self.cells.retain(|cell| cells.contains(cell));
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.stay_only_in(&[]);
        self.queues.waiters.fetch_sub(1, SeqCst);
    }
}
