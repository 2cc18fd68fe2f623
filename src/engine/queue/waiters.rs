//! Requests that wait for allowances.
//!
//! A waiter holds no units, so it keeps nothing from anyone. It stands in the [`Queue`] of an
//! allowance that refused it, is woken when it comes to the front, and then tries all its limits
//! afresh. Newcomers are told how many units wait ahead of them, so they do not overtake. When a
//! queue or the instance is full, the heaviest client gives way.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::{Context, Poll};

use foldhash::HashMap;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::inherited_waiters::InheritedWaiters;
use super::order::{Arrival, Order, Queue, QueuedRequest, Turns};
use crate::fair_cap::{ClientId, FairCap, Ticket};
use crate::limit::Time;
use crate::store::CellId;

const MAX_WAITERS: usize = 10_000;

/// All the wait queues of this instance, one for each allowance that has waiters.
#[derive(Default)]
pub struct Queues {
    pub inherited_waiters: InheritedWaiters,
    queues: Mutex<HashMap<CellId, Queue<Arc<Wakeup>>>>,
    everyone: Mutex<FairCap<Arc<Wakeup>>>,
    /// The number of waiters. While it is zero, a request skips the locks.
    waiters: AtomicUsize,
    numbers: AtomicU64,
}

/// Tells a waiter that its turn may have come, or that it has lost its place.
struct Wakeup {
    number: u64,
    is_woken: AtomicBool,
    displaced: Mutex<Option<Displaced>>,
    waker: AtomicWaker,
}

/// Why a waiter was evicted: its queue was full, or the instance had too many waiters.
#[derive(Clone, Copy)]
pub enum Displaced {
    FromQueue,
    FromInstance,
}

/// A waiting request's places in queues. Dropping it gives them up.
pub struct Waiter {
    queues: Arc<Queues>,
    arrival: Arrival,
    since: Time,
    ticket: Ticket,
    wakeup: Arc<Wakeup>,
    places: SmallVec<[(CellId, Order); 2]>,
}

/// Where a waiter stands in one queue.
#[derive(Clone, Copy, PartialEq)]
pub enum Position {
    Front,
    Behind,
}

impl Queues {
    /// The units that are served from `cell` before a request, which may be a `waiter` already.
    pub(in crate::engine) fn ahead(
        &self,
        cell: CellId,
        arrival: Arrival,
        turns: Option<Turns>,
        waiter: Option<&Waiter>,
    ) -> u64 {
        if self.waiters.load(SeqCst) == 0 {
            return 0;
        }
        let queues = self.queues.lock();
        let Some(queue) = queues.get(&cell) else {
            return 0;
        };
        let place = waiter.and_then(|waiter| waiter.place_in(cell));
        queue.ahead(place.unwrap_or_else(|| queue.order_for(arrival, turns)))
    }

    /// Wakes the first waiter for `cell`, unless its number is `except`.
    pub fn wake(&self, cell: CellId, except: Option<u64>) {
        if self.waiters.load(SeqCst) > 0
            && let Some((_, first)) = self.queues.lock().get(&cell).and_then(Queue::front)
            && except != Some(first.number)
        {
            first.wake();
        }
    }

    /// Wakes the first waiter of every queue.
    pub fn wake_all(&self) {
        for (_, first) in self.queues.lock().values().filter_map(Queue::front) {
            first.wake();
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

    /// The next sequence number, for a request that is about to wait for the first time.
    pub(in crate::engine) fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, SeqCst)
    }

    fn leave(&self, cell: CellId, order: Order) {
        let mut queues = self.queues.lock();
        let Some(queue) = queues.get_mut(&cell) else {
            return;
        };
        remove(queue, order);
        if queue.front().is_none() {
            queues.remove(&cell);
        }
    }
}

/// Takes a waiter out, and wakes whoever that brings to the front.
fn remove(queue: &mut Queue<Arc<Wakeup>>, order: Order) -> Option<Arc<Wakeup>> {
    let wakeup = queue.remove(order)?;
    if let Some((first, next)) = queue.front()
        && order < first
    {
        next.wake();
    }
    Some(wakeup)
}

impl Wakeup {
    fn wake(&self) {
        self.is_woken.store(true, SeqCst);
        self.waker.wake();
    }

    fn displace(&self, from: Displaced) {
        *self.displaced.lock() = Some(from);
        self.wake();
    }
}

impl Waiter {
    /// Registers a waiter, and evicts another if the instance is full. Returns `None` if it is full and no
    /// address has more waiters than this one.
    pub fn new(
        queues: &Arc<Queues>,
        address: ClientId,
        arrival: Arrival,
        now: Time,
    ) -> Option<Waiter> {
        let mut everyone = queues.everyone.lock();
        if everyone.len() >= MAX_WAITERS {
            everyone
                .displace_newest(address)?
                .displace(Displaced::FromInstance);
        }
        let wakeup = Arc::new(Wakeup {
            number: arrival.1,
            is_woken: AtomicBool::new(false),
            displaced: Mutex::new(None),
            waker: AtomicWaker::new(),
        });
        let ticket = everyone.enter(address, wakeup.clone());
        queues.waiters.fetch_add(1, SeqCst);
        Some(Waiter {
            queues: queues.clone(),
            arrival,
            since: now,
            ticket,
            wakeup,
            places: SmallVec::new(),
        })
    }

    /// The waiter's sequence number.
    pub fn number(&self) -> u64 {
        self.wakeup.number
    }

    /// When it began to wait.
    pub fn since(&self) -> Time {
        self.since
    }

    /// Why the waiter was evicted, if it has been.
    pub fn displaced(&self) -> Option<Displaced> {
        *self.wakeup.displaced.lock()
    }

    pub fn poll_woken(&self, task: &mut Context<'_>) -> Poll<()> {
        self.wakeup.waker.register(task.waker());
        if self.wakeup.is_woken.swap(false, SeqCst) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Joins the queue for `cell`. Returns `None` if that already has `room` waiters, and none can be
    /// evicted.
    pub fn join(&mut self, cell: CellId, queued: QueuedRequest, room: usize) -> Option<Position> {
        let mut queues = self.queues.queues.lock();
        let position = |queue: &Queue<_>, order| match queue.front() {
            Some((first, _)) if first == order => Position::Front,
            _ => Position::Behind,
        };
        if let Some(order) = self.place_in(cell) {
            return Some(position(queues.get(&cell)?, order));
        }

        let queue = queues.entry(cell).or_default();
        let order = queue.order_for(self.arrival, queued.turns);
        if queue.len() >= room {
            match queue.loser_to(&queued, order) {
                Some(loser) => remove(queue, loser)?.displace(Displaced::FromQueue),
                // The request has waited elsewhere, and keeps the rank of its arrival.
                None if queue.is_within(order, room) => {}
                None => return None,
            }
        }
        queue.insert(order, queued, self.wakeup.clone());
        self.places.push((cell, order));
        // Whatever the request waits for may have ended before it was in the queue to be told.
        if position(queue, order) == Position::Front {
            self.wakeup.wake();
        }
        Some(position(queue, order))
    }

    pub fn stay_only_in(&mut self, cells: &[CellId]) {
        for (cell, order) in self.places.iter().filter(|(cell, _)| !cells.contains(cell)) {
            self.queues.leave(*cell, *order);
        }
        self.places.retain(|(cell, _)| cells.contains(cell));
    }

    fn place_in(&self, wanted: CellId) -> Option<Order> {
        self.places
            .iter()
            .find(|(cell, _)| *cell == wanted)
            .map(|(_, order)| *order)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.stay_only_in(&[]);
        self.queues.everyone.lock().leave(self.ticket);
        self.queues.waiters.fetch_sub(1, SeqCst);
    }
}
