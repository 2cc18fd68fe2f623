//! The requests that are waiting or in flight on a simulated clock, in the order in which they are due.
//!
//! The proxy has a task for each request. `weir replay` and `weir test` have this list instead.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Permit, Waiting};
use crate::limit::Time;

/// A request that has not ended. `W` and `F` are what the driver needs in order to go on with it.
pub enum Pending<'e, W, F> {
    Waiting(W, Waiting<'e>),
    InFlight(F, Box<Permit<'e>>),
}

/// Each request has an id, which rises with the order of arrival and breaks ties.
pub struct Agenda<'e, W, F> {
    /// By id, each with the time of its entry in `order`.
    pending: HashMap<u64, (Time, Box<Pending<'e, W, F>>)>,
    order: BTreeSet<(Time, Due, u64)>,
    /// The ids of waiting requests whose turn may have come.
    woken: Arc<Mutex<Vec<u64>>>,
}

/// At one moment, requests end before others try again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    End,
    Retry,
}

/// A waker that adds a request's id to [`Agenda::woken`].
struct RequestWaker(u64, Arc<Mutex<Vec<u64>>>);

impl Wake for RequestWaker {
    fn wake(self: Arc<Self>) {
        self.1.lock().push(self.0);
    }
}

impl<'e, W, F> Agenda<'e, W, F> {
    pub fn new() -> Self {
        Agenda {
            pending: HashMap::default(),
            order: BTreeSet::new(),
            woken: Arc::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.pending.len()
    }

    /// Adds a request that is due when its wait is over, or when it is woken.
    pub fn add_waiting(&mut self, id: u64, request: W, waiting: Waiting<'e>, now: Time) {
        let waker = Waker::from(Arc::new(RequestWaker(id, self.woken.clone())));
        let turn = waiting.poll_woken(&mut Context::from_waker(&waker));
        let time = if turn.is_ready() { now } else { waiting.until };
        self.add((time, Due::Retry, id), Pending::Waiting(request, waiting));
    }

    /// Adds a request that has been admitted, and is due when it `ends`.
    pub fn add_in_flight(&mut self, id: u64, request: F, permit: Permit<'e>, ends: Time) {
        self.add(
            (ends, Due::End, id),
            Pending::InFlight(request, Box::new(permit)),
        );
    }

    fn add(&mut self, (time, due, id): (Time, Due, u64), pending: Pending<'e, W, F>) {
        self.order.insert((time, due, id));
        self.pending.insert(id, (time, Box::new(pending)));
    }

    /// Removes the next request, if it is due by `until`. Returns it with the time at which it is due.
    pub fn take_due(&mut self, until: Time) -> Option<(Time, Pending<'e, W, F>)> {
        self.order.first().filter(|(time, ..)| *time <= until)?;
        let (_, _, id) = self.order.pop_first()?;
        let (time, pending) = self.pending.remove(&id)?;
        Some((time, *pending))
    }

    /// Makes each waiting request that has been woken due at `now`. Call it after each step of the engine.
    pub fn retry_woken_at(&mut self, now: Time) {
        for id in std::mem::take(&mut *self.woken.lock()) {
            if let Some((time, _)) = self.pending.get_mut(&id)
                && self.order.remove(&(*time, Due::Retry, id))
            {
                *time = now;
                self.order.insert((now, Due::Retry, id));
            }
        }
    }
}
