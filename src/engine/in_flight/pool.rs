//! One upstream's scheduler and controller under one lock, and the requests that wait for them.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::demoted_visitors::{DemotedVisitors, heavy_at};
use super::report::CapacityReport;
use super::settings::MaxInFlight;
use super::shortage::SlotShortage;
use crate::capacity::{
    self, Admission, Controller, Flight, Group, Outcome, Request, Saved, Scheduler, WaiterId,
};
use crate::limit::Time;
use crate::policy::Class;

/// The most requests that wait for one upstream.
const MAX_WAITERS: usize = 10_000;
/// The default wait of a fixed limit that has a queue for its classes of visitors.
const FIXED_WAIT: Duration = Duration::from_secs(3);

/// The returning visitors who are served last: those whose cookies were issued during the shortage, and heavy
/// clients.
const LAST_BAND: Group = Group {
    id: Class::BANDS as u8 - 1,
    rank: Class::BANDS as u8 - 1,
    weight: 1,
};

/// One upstream's slots.
pub struct SlotPool(Mutex<State>);

struct State {
    scheduler: Scheduler,
    /// Made when the upstream first has `auto`. It stays after that, because flights must return to it.
    controller: Option<Controller>,
    is_auto: bool,
    /// The name of the route that has each number. A number that is not in use has an empty name.
    routes: Vec<String>,
    waiters: HashMap<WaiterId, Waiter>,
    shortage: SlotShortage,
    demoted: DemotedVisitors,
    /// The latest time that the pool has been given. It stands in for the clock when a slot is dropped.
    latest: Time,
}

/// A request in the queue, until it has collected its [`Turn`].
#[derive(Default)]
struct Waiter {
    /// Set once the request has a slot, or has lost its place.
    turn: Option<Turn>,
    waker: Option<Waker>,
}

/// What has become of a request for a slot.
pub enum Turn {
    Granted(capacity::Slot),
    /// It waits under this name, until this time at the latest.
    Waiting(WaiterId, Time),
    Refused {
        /// Whether its client has other requests in the queue.
        is_heavy: bool,
    },
}

/// The facts on which a request's place in the queue and its wait depend.
#[derive(Clone, Copy)]
pub struct Conditions {
    /// The wait of an upstream that has no `wait` of its own.
    pub default_wait: Duration,
    pub is_short: bool,
    /// On the steady clock.
    pub shortage_began: Time,
}

/// What a pool passes on in an upgrade.
#[derive(Serialize, Deserialize)]
pub struct Learned {
    controller: Option<Saved>,
    shortage: SlotShortage,
}

impl Default for SlotPool {
    fn default() -> SlotPool {
        SlotPool(Mutex::new(State {
            scheduler: Scheduler::new(1, 0, MAX_WAITERS),
            controller: None,
            is_auto: false,
            routes: Vec::new(),
            waiters: HashMap::default(),
            shortage: SlotShortage::default(),
            demoted: DemotedVisitors::default(),
            latest: Time::EPOCH,
        }))
    }
}

impl SlotPool {
    /// Puts a config's limit and routes in force, and returns the number of each route.
    pub fn configure(&self, max_in_flight: MaxInFlight, routes: &[&str], now: Time) -> Vec<usize> {
        let state = &mut *self.0.lock();
        let numbers = state.number_routes(routes);
        state.is_auto = matches!(max_in_flight, MaxInFlight::Auto { .. });
        match (max_in_flight, &mut state.controller) {
            (MaxInFlight::Fixed(slots), _) => state.scheduler.set_limit(slots, slots),
            (MaxInFlight::Auto { min, max }, Some(controller)) => {
                controller.set_range(min, max, now)
            }
            (MaxInFlight::Auto { min, max }, none) => {
                *none = Some(Controller::new(min, max, state.routes.clone(), now));
            }
        }
        state.grant(now);
        numbers
    }

    pub fn try_enter(&self, route: usize, reserve: u32, now: Time) -> Option<capacity::Slot> {
        let mut state = self.0.lock();
        state.latest = now;
        state.scheduler.try_admit(route, reserve, now)
    }

    /// Puts a request in the queue, unless it cannot get a slot in time. Also returns its description.
    pub fn enqueue(
        &self,
        describe: impl FnOnce(Conditions) -> Request,
        now: Time,
    ) -> (Turn, Request) {
        let mut state = self.0.lock();
        let default_wait =
            (state.auto()).map_or(FIXED_WAIT, |controller| controller.default_wait());
        let mut request = describe(Conditions {
            default_wait,
            is_short: state.shortage.times.is_short(now),
            shortage_began: state.shortage.times.began(now),
        });
        let is_returning = request.class == Class::Returning as u8;
        let was_heavy = is_returning && state.demoted.note_queued(request.client, now);
        if was_heavy {
            request.group = LAST_BAND;
        }
        let turn = match state.scheduler.request(&request, now) {
            Admission::Admitted(slot) => Turn::Granted(slot),
            Admission::Refused => state.refusal(&request),
            Admission::Queued {
                id,
                deadline,
                displaced,
            } => {
                if let Some(controller) = state.auto() {
                    controller.queued();
                }
                state.waiters.insert(id, Waiter::default());
                if let Some(displaced) = displaced {
                    state.decide(displaced, Turn::Refused { is_heavy: true });
                }
                Turn::Waiting(id, deadline)
            }
        };
        if is_returning && !request.follow_up {
            let is_heavy = match turn {
                Turn::Refused { is_heavy } => is_heavy || was_heavy,
                _ => state.scheduler.requests_like(&request) >= heavy_at(state.scheduler.limit()),
            };
            if is_heavy {
                state.demoted.demote(request.client, now);
            }
        }
        (turn, request)
    }

    /// Ready once the waiter has a slot, or has lost its place.
    pub fn poll_turn(&self, id: WaiterId, task: &mut Context<'_>) -> Poll<()> {
        let mut state = self.0.lock();
        match state.waiters.get_mut(&id) {
            Some(waiter) if waiter.turn.is_none() => {
                waiter.waker = Some(task.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    /// What has become of a waiter. Unless it is still waiting, the pool then forgets it.
    pub fn collect(&self, id: WaiterId, request: &Request, deadline: Time, now: Time) -> Turn {
        let mut state = self.0.lock();
        state.latest = now;
        let is_pending = (state.waiters.get(&id)).is_some_and(|waiter| waiter.turn.is_none());
        if is_pending && now < deadline {
            return Turn::Waiting(id, deadline);
        }
        state.scheduler.cancel(id);
        let turn = state.waiters.remove(&id).and_then(|waiter| waiter.turn);
        turn.unwrap_or_else(|| state.refusal(request))
    }

    /// Takes a waiter out of the queue. If it has just been given a slot, that goes to the next waiter.
    pub fn leave(&self, id: WaiterId) {
        let mut state = self.0.lock();
        state.scheduler.abandon(id);
        if let Some(Turn::Granted(slot)) = state.waiters.remove(&id).and_then(|waiter| waiter.turn)
        {
            state.give_back(slot);
        }
    }

    /// Frees a slot whose request was never forwarded.
    pub fn give_back(&self, slot: capacity::Slot) {
        self.0.lock().give_back(slot);
    }

    /// Counts a refusal, and returns the percentage of strangers' recent requests that were refused.
    pub fn note_refusal(&self, is_stranger: bool, now: Time) -> u8 {
        let mut state = self.0.lock();
        if let Some(controller) = state.auto() {
            controller.refused();
        }
        state.shortage.times.note_refusal(now);
        if is_stranger {
            state.shortage.note_stranger(true);
        }
        state.shortage.percent_refused()
    }

    /// Counts a request that is admitted. Under `auto`, returns the flight by which it is timed.
    pub fn start(&self, route: usize, is_stranger: bool, now: Time) -> Option<Flight> {
        let mut state = self.0.lock();
        if is_stranger {
            state.shortage.note_stranger(false);
        }
        state.demoted.note_served(now);
        let controller = state.auto()?;
        let flight = controller.started(route, now);
        if controller.limit() != state.scheduler.limit() {
            state.grant(now);
        }
        Some(flight)
    }

    /// Ends `flight` without a time, and returns another that starts now.
    pub fn restart(&self, flight: Flight, route: usize, now: Time) -> Option<Flight> {
        let mut state = self.0.lock();
        let controller = state.controller.as_mut()?;
        controller.released(flight, now);
        Some(controller.started(route, now))
    }

    pub fn answered(&self, flight: &mut Flight, outcome: Outcome, now: Time) {
        let mut state = self.0.lock();
        if let Some(controller) = &mut state.controller {
            controller.answered(flight, outcome, now);
        }
        state.grant(now);
    }

    /// Frees the slot of a request that was admitted. With no `now`, the latest known time is used.
    pub fn release(&self, slot: capacity::Slot, flight: Option<Flight>, now: Option<Time>) {
        let mut state = self.0.lock();
        let now = now.unwrap_or(state.latest);
        let delay = (state.controller.as_mut().zip(flight))
            .map(|(controller, flight)| controller.released(flight, now));
        state
            .scheduler
            .release(slot, delay.unwrap_or_default(), now);
        state.grant(now);
    }

    pub fn report(&self, now: Time) -> CapacityReport {
        let mut state = self.0.lock();
        CapacityReport {
            limit: state.scheduler.limit(),
            in_flight: state.scheduler.in_flight(),
            waiting: state.scheduler.waiting(),
            is_short: state.shortage.times.is_short(now),
            reason: state.auto().map(|controller| controller.reason()),
        }
    }

    /// `None` unless the upstream has `auto` or `fair: visitor`. An older release knows neither, and could
    /// not read the message.
    pub fn export(&self) -> Option<Learned> {
        let mut state = self.0.lock();
        let controller = state.auto().map(|controller| controller.export());
        let shortage = state.shortage;
        (controller.is_some() || shortage.has_refused_strangers()).then_some(Learned {
            controller,
            shortage,
        })
    }

    pub fn import(&self, learned: Learned, now: Time) {
        let mut state = self.0.lock();
        state.shortage = learned.shortage;
        if let Some((controller, saved)) = state.auto().zip(learned.controller) {
            controller.import(&saved, now);
        }
        state.grant(now);
    }
}

impl State {
    /// The controller, while it sets the limit.
    fn auto(&mut self) -> Option<&mut Controller> {
        self.controller.as_mut().filter(|_| self.is_auto)
    }

    /// Gives each route a number. A route keeps its number through a reload, and with it what has been
    /// learned about it. The numbers of routes that are gone are used again.
    fn number_routes(&mut self, names: &[&str]) -> Vec<usize> {
        let wanted: HashSet<&str> = names.iter().copied().collect();
        let mut numbers: HashMap<&str, usize> = HashMap::default();
        let mut unused = Vec::new();
        for number in 0..self.routes.len() {
            if let Some(name) = wanted.get(self.routes[number].as_str()) {
                numbers.insert(name, number);
            } else {
                self.name_route(number, "");
                unused.push(number);
            }
        }
        let mut all = Vec::new();
        for name in names {
            all.push(*numbers.entry(name).or_insert_with(|| {
                let number = unused.pop().unwrap_or(self.routes.len());
                self.name_route(number, name);
                number
            }));
        }
        all
    }

    /// Gives `number` to a route of which nothing is known yet.
    fn name_route(&mut self, number: usize, name: &str) {
        if number == self.routes.len() {
            self.routes.push(String::new());
        }
        name.clone_into(&mut self.routes[number]);
        self.scheduler.reset_route(number);
        if let Some(controller) = &mut self.controller {
            controller.reset_route(number, name);
        }
    }

    fn refusal(&self, request: &Request) -> Turn {
        Turn::Refused {
            is_heavy: self.scheduler.requests_like(request) > 0,
        }
    }

    fn give_back(&mut self, slot: capacity::Slot) {
        self.scheduler.give_back(slot);
        self.grant(self.latest);
    }

    /// Applies the controller's limit, and gives the free slots to the waiters whose turn it is.
    fn grant(&mut self, now: Time) {
        self.latest = now;
        if let Some(controller) = self.controller.as_ref().filter(|_| self.is_auto) {
            self.scheduler
                .set_limit(controller.limit(), controller.lasting_limit());
        }
        while let Some((id, slot)) = self.scheduler.grant(now) {
            if let Some(controller) = self.auto() {
                controller.queued();
            }
            self.decide(id, Turn::Granted(slot));
        }
    }

    /// Leaves `turn` for a waiter to collect, and wakes it.
    fn decide(&mut self, id: WaiterId, turn: Turn) {
        let waiter = self.waiters.entry(id).or_default();
        waiter.turn = Some(turn);
        if let Some(waker) = waiter.waker.take() {
            waker.wake();
        }
    }
}
