//! The adaptive concurrency limit behind `max_in_flight: auto`.
//!
//! There is no limit until responses are slower than their own routes' usual times. A probe then
//! tells a queue from a backend that has merely become slower. After it, the limit is kept about a third
//! above throughput times usual time, which keeps every worker busy and the backend's queue short.

mod decisions;

use std::time::Duration;

use super::probe::{Cause, Probe};
use super::round::Round;
use super::routes::RouteTimes;
use super::saved::{Saved, VERSION};
use crate::limit::{Time, micros};

/// The limit, as a multiple of the slots that the backend keeps busy.
const HEADROOM: f64 = 1.25;
/// The shortest default wait.
const MIN_WAIT: Duration = Duration::from_secs(3);
/// This many rounds of usual times confirm the first usual times.
const STEADY_ROUNDS: u32 = 3;

/// How a request's wait for its response's head ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The head came, and its time says how busy the backend is.
    Timed,
    /// A 5xx, a timeout or a broken connection.
    Failed,
    /// An upload, a tunnel or a cancelled request, whose time says nothing about the backend.
    Untimed,
}

/// Why the limit is what it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    /// The backend keeps up, so the limit is the configured maximum.
    KeepingUp,
    /// The limit is lowered for a moment, to time the backend without a queue.
    Measuring {
        /// How many times longer than usual responses took before.
        slowdown: f64,
    },
    /// More requests at once would only queue in the backend.
    AtCapacity {
        /// The requests that the backend works on at once.
        capacity: u32,
        /// How many times longer than usual responses take.
        slowdown: f64,
    },
    /// No request has had to wait lately. The limit is lifted if that lasts.
    Recovering,
}

/// A request in flight. Give it back to [`Controller::released`].
#[derive(Debug)]
pub struct Flight {
    route: usize,
    started: Time,
    first: bool,
    /// The number of the probe whose cohort it is in.
    probe: Option<u32>,
    answered: bool,
    /// Its route's usual time when it started, in microseconds.
    usual: u64,
    /// The time that it lost in the backend's queue before the limit took effect.
    delay: Duration,
}

enum State {
    Open,
    Probing(Probe),
    Limited,
}

/// Finds one upstream's limit. Routes are numbered in the order in which they were named.
pub struct Controller {
    min: u32,
    max: u32,
    routes: Vec<RouteTimes>,
    state: State,
    round: Round,
    in_flight: u32,
    /// The requests in flight whose head has come.
    answered: u32,
    /// The sum of the usual times of the other requests in flight, in microseconds.
    expected: u64,
    last_event: Time,
    next_check: Time,
    /// The slots that the backend keeps busy.
    capacity: f64,
    /// What `capacity` has been over a longer time, which shows when it moves.
    settled: f64,
    slowdown: f64,
    /// The usual time of the routes on which the backend spends its time, in microseconds.
    typical: f64,
    /// The slowest route's usual time, in microseconds.
    slowest: f64,
    /// The factor by which the usual times have been raised since the last routine probe. The
    /// cause may have been another instance's requests, so that probe comes sooner and cuts deeper.
    unconfirmed: f64,
    /// Whether a request has been refused since the last probe ended.
    refusing: bool,
    /// Rounds without a limit in which times were usual. A few show that they can be trusted.
    steady_rounds: u32,
    /// Rounds in a row in which some request waited.
    short_rounds: u32,
    /// Rounds in a row in which none did.
    calm_rounds: u32,
    /// When a request last waited or was refused, or when the limit was set if that is later.
    last_short: Time,
    probes: u32,
    next_probe: Time,
    limit: u32,
    wait: Duration,
}

impl Controller {
    /// A controller that starts open, and keeps its limit from `min` to `max`.
    pub fn new(
        min: u32,
        max: u32,
        routes: impl IntoIterator<Item = String>,
        now: Time,
    ) -> Controller {
        let max = max.max(1);
        Controller {
            min: min.clamp(1, max),
            max,
            routes: routes.into_iter().map(RouteTimes::named).collect(),
            state: State::Open,
            round: Round::new(now),
            in_flight: 0,
            answered: 0,
            expected: 0,
            last_event: now,
            next_check: now,
            capacity: 0.0,
            settled: 0.0,
            slowdown: 1.0,
            typical: 0.0,
            slowest: 0.0,
            unconfirmed: 1.0,
            refusing: false,
            steady_rounds: 0,
            short_rounds: 0,
            calm_rounds: 0,
            last_short: now,
            probes: 0,
            next_probe: now,
            limit: max,
            wait: MIN_WAIT,
        }
    }

    /// Changes the range of the limit, and keeps what has been learned.
    pub fn set_range(&mut self, min: u32, max: u32, now: Time) {
        let max = max.max(1);
        let min = min.clamp(1, max);
        if (min, max) == (self.min, self.max) {
            return;
        }
        (self.min, self.max) = (min, max);
        if let State::Probing(probe) = &mut self.state {
            probe.limit = probe.limit.clamp(min, max);
        }
        self.publish(now);
    }

    /// Gives a number to a route of which nothing is known yet. The number may be in use, or new.
    pub fn reset_route(&mut self, route: usize, name: &str) {
        let count = self.routes.len().max(route + 1);
        self.routes.resize_with(count, RouteTimes::default);
        self.routes[route] = RouteTimes::named(name.to_owned());
    }

    /// The most requests that may be in flight now.
    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// The limit to estimate waits with, which leaves out a probe's brief dip.
    pub fn lasting_limit(&self) -> u32 {
        match &self.state {
            State::Probing(probe) if probe.cause != Cause::Schedule => self
                .within_range(self.capacity * self.slowdown.max(HEADROOM))
                .max(self.limit),
            State::Probing(_) => self.steady_limit(),
            State::Open | State::Limited => self.limit,
        }
    }

    /// How long a request may wait for a slot, unless the upstream has a `wait` of its own.
    pub fn default_wait(&self) -> Duration {
        self.wait
    }

    /// A route's usual time to the head of a response, once it is known.
    #[cfg(test)]
    pub fn usual_time(&self, route: usize) -> Option<Duration> {
        let route = self.routes.get(route).filter(|route| route.known)?;
        Some(Duration::from_micros(route.usual as u64))
    }

    /// Why the limit is what it is.
    pub fn reason(&self) -> Reason {
        let slowdown = self.slowdown;
        match self.state {
            State::Open => Reason::KeepingUp,
            State::Probing(_) => Reason::Measuring { slowdown },
            State::Limited if self.calm_rounds > 0 => Reason::Recovering,
            State::Limited => Reason::AtCapacity {
                capacity: self.capacity.round() as u32,
                slowdown,
            },
        }
    }

    /// Notes that a request had to wait for a slot. Call it when it is queued, and when granted.
    pub fn queued(&mut self) {
        self.round.short = true;
        self.last_short = self.last_short.max(self.last_event);
    }

    /// Notes that a request was refused a slot.
    pub fn refused(&mut self) {
        self.queued();
        self.refusing = true;
    }

    /// Notes that a request has got a slot. This can lift the limit.
    pub fn started(&mut self, route: usize, now: Time) -> Flight {
        self.advance(now);
        self.lift_unused_limit(now);
        self.in_flight += 1;
        let enrolled = match &mut self.state {
            State::Probing(probe) => probe.enroll(route, now),
            State::Open | State::Limited => false,
        };
        let usual = self.routes.get(route).map_or(0, |route| route.usual as u64);
        self.expected += usual;
        Flight {
            route,
            usual,
            started: now,
            first: !enrolled && self.routes.get_mut(route).is_some_and(RouteTimes::start),
            probe: enrolled.then_some(self.probes),
            answered: false,
            delay: Duration::ZERO,
        }
    }

    /// Notes that a response's head has come, or never will. Only the first call counts.
    pub fn answered(&mut self, flight: &mut Flight, outcome: Outcome, now: Time) {
        if std::mem::replace(&mut flight.answered, true) {
            return;
        }
        self.advance(now);
        self.answered += 1;
        self.expected = self.expected.saturating_sub(flight.usual);
        let taken = micros(now.since(flight.started)) as f64;
        let time = (outcome == Outcome::Timed).then_some(taken);
        self.round.failures += f64::from(outcome == Outcome::Failed);
        if let Some(route) = self.routes.get_mut(flight.route) {
            if route.known && !matches!(self.state, State::Limited) {
                flight.delay = Duration::from_micros((taken - 3.0 * route.usual) as u64);
            }
            if flight.first {
                route.finish_first(time);
            }
            if let Some(time) = time.filter(|_| route.known && !flight.first) {
                if self.typical == 0.0 {
                    // The first round leaves out the time in which no response could have come.
                    self.typical = route.usual;
                    self.round = Round::new(now);
                }
                self.round.add(time, route.usual);
                if matches!(self.state, State::Open) && self.slowdown < 1.5 {
                    route.refine(time, 0.05 / f64::from(self.in_flight.max(12)));
                }
            } else {
                self.round.other_time += if route.known {
                    taken.min(route.usual)
                } else {
                    taken
                };
            }
        }
        if let State::Probing(probe) = &mut self.state
            && flight.probe == Some(self.probes)
        {
            probe.finish(flight.route, flight.started, time);
        }
        if now >= self.next_check {
            self.next_check = now + Duration::from_millis(2);
            self.decide(now);
        }
    }

    /// Notes that a request has given up its slot. Returns the delay for `Scheduler::release`.
    pub fn released(&mut self, mut flight: Flight, now: Time) -> Duration {
        self.answered(&mut flight, Outcome::Untimed, now);
        self.advance(now);
        self.in_flight = self.in_flight.saturating_sub(1);
        self.answered = self.answered.saturating_sub(1);
        flight.delay
    }

    /// What has been learned so far.
    pub fn export(&self) -> Saved {
        let known = self.routes.iter().filter(|route| route.known);
        Saved {
            version: VERSION,
            capacity: (!matches!(self.state, State::Open)).then_some(self.capacity),
            typical_micros: self.typical as u64,
            usual_micros: known
                .map(|route| (route.name.clone(), route.usual as u64))
                .collect(),
        }
    }

    /// Gives a new controller what an earlier one learned.
    pub fn import(&mut self, saved: &Saved, now: Time) {
        if saved.version != VERSION {
            return;
        }
        for route in &mut self.routes {
            if let Some(&usual) = saved.usual_micros.get(&route.name) {
                route.restore(usual.max(1) as f64);
            }
        }
        self.typical = saved.typical_micros as f64;
        if self.routes.iter().any(|route| route.known) {
            self.steady_rounds = STEADY_ROUNDS;
        }
        if let Some(capacity) = saved
            .capacity
            .filter(|slots| slots.is_finite() && *slots > 0.0)
        {
            self.last_short = now;
            self.limit_to(capacity, now);
        }
        self.publish(now);
    }

    /// Adds the time since the last event to the round's totals.
    fn advance(&mut self, now: Time) {
        let elapsed = now.as_micros().saturating_sub(self.last_event.as_micros()) as f64;
        self.last_event = self.last_event.max(now);
        self.round.peak = self.round.peak.max(self.in_flight);
        self.round.slot_time += elapsed * f64::from(self.in_flight);
        self.round.other_time += elapsed * f64::from(self.answered);
    }
}
