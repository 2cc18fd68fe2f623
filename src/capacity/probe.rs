//! A probe lowers the limit until the backend's queue is empty, and measures the usual times again.
//!
//! It times a cohort of requests that is chosen as they start, and waits for the slow ones too.

use super::routes::RouteTimes;
use crate::limit::{Time, micros};

const MIN_COHORT: u32 = 16;
const MAX_COHORT: u32 = 400;
/// A probe stops waiting for requests after this many times the slowest recent response time.
const TIMEOUT_FACTOR: f64 = 8.0;

/// One route's part of the cohort. Times are in microseconds.
#[derive(Clone, Copy, Default)]
struct Cohort {
    timed: f64,
    total: f64,
    pending: f64,
    /// The sum of the pending requests' starts, counted from the probe's.
    pending_starts: f64,
}

impl Cohort {
    /// The sum and the number of its times when the probe is `age` old. A request that is still
    /// pending counts with the time that it has taken so far.
    fn measured(&self, age: f64) -> (f64, f64) {
        (
            self.total + self.pending * age - self.pending_starts,
            self.timed + self.pending,
        )
    }
}

/// Why a probe was started.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    /// Responses turned slow while there was no limit.
    Slowdown,
    /// The capacity seems to have changed, or the last probe still found a queue.
    Doubt,
    Schedule,
}

/// A probe in progress.
pub(super) struct Probe {
    pub cause: Cause,
    /// The limit while it lasts.
    pub limit: u32,
    /// The slots that the backend was thought to keep busy, by the old usual times.
    pub capacity: f64,
    began: Time,
    first_start: Option<f64>,
    last_start: f64,
    /// The cohort is taken over at least this time.
    span: f64,
    enrolled: u32,
    /// Whether the cohort is complete.
    pub closed: bool,
    routes: Vec<Cohort>,
}

impl Probe {
    pub fn new(
        cause: Cause,
        limit: u32,
        capacity: f64,
        span: f64,
        routes: usize,
        now: Time,
    ) -> Probe {
        Probe {
            cause,
            limit,
            capacity,
            began: now,
            first_start: None,
            last_start: 0.0,
            span,
            enrolled: 0,
            closed: false,
            routes: vec![Cohort::default(); routes],
        }
    }

    fn age(&self, now: Time) -> f64 {
        micros(now.since(self.began)) as f64
    }

    /// Adds a request that starts to the cohort, unless the cohort is complete.
    pub fn enroll(&mut self, route: usize, now: Time) -> bool {
        let age = self.age(now);
        let Some(cohort) = self.routes.get_mut(route).filter(|_| !self.closed) else {
            return false;
        };
        cohort.pending += 1.0;
        cohort.pending_starts += age;
        self.enrolled += 1;
        self.last_start = age;
        let spanned = age - *self.first_start.get_or_insert(age) >= self.span;
        self.closed = self.enrolled >= MAX_COHORT || (self.enrolled >= MIN_COHORT && spanned);
        true
    }

    /// Records the end of a request of the cohort, with its time if it could be timed.
    pub fn finish(&mut self, route: usize, started: Time, time: Option<f64>) {
        let start = self.age(started);
        let Some(cohort) = self.routes.get_mut(route) else {
            return;
        };
        cohort.pending -= 1.0;
        cohort.pending_starts -= start;
        if let Some(time) = time {
            cohort.timed += 1.0;
            cohort.total += time;
        }
    }

    /// Whether nine tenths of each route's cohort have finished, or the rest is overdue.
    pub fn is_done(&self, slowest: f64, now: Time) -> bool {
        let finished = |cohort: &Cohort| cohort.pending <= 0.1 * cohort.timed;
        let overdue = self.age(now) - self.last_start > TIMEOUT_FACTOR * slowest;
        (self.closed && self.routes.iter().all(finished)) || (overdue && self.enrolled > 0)
    }

    /// The cohort's times so far as a multiple of the usual ones, and how much of a difference
    /// from 1 could be chance.
    pub fn change(&self, routes: &[RouteTimes], now: Time) -> (f64, f64) {
        let age = self.age(now);
        let (mut found, mut expected, mut squares) = (0.0, 0.0, 0.0);
        for (route, cohort) in routes.iter().zip(&self.routes) {
            if route.known && cohort.timed > 0.0 {
                let (total, count) = cohort.measured(age);
                found += total;
                expected += count * route.usual;
                squares += count * route.usual * route.usual;
            }
        }
        let change = if expected > 0.0 {
            found.max(1.0) / expected
        } else {
            1.0
        };
        (change, 0.1 + squares.sqrt() / expected.max(1.0))
    }

    /// Updates the usual times, and returns the factor by which they were found to differ.
    pub fn conclude(&self, routes: &mut [RouteTimes], now: Time) -> f64 {
        let age = self.age(now);
        let (change, noise) = self.change(routes, now);
        // Another instance may have kept the backend's queue full, so a routine probe is slow to
        // believe that times have risen.
        let routine = self.cause == Cause::Schedule && change > 1.0;
        // A usual time that is too long does more harm than one that is too short.
        let changed =
            (change.ln() > noise || change.ln() < -0.6 * noise) && !(routine && change < 1.6);
        let trust = if routine && !changed {
            (1.15 / change).min(1.0)
        } else {
            1.0
        };
        for (route, cohort) in routes.iter_mut().zip(&self.routes) {
            if changed && route.known {
                route.scale(change);
                route.weight = 4.0;
            }
            if cohort.timed > 0.0 {
                let (total, count) = cohort.measured(age);
                route.average_in(total * trust, count);
                route.known |= route.weight >= 4.0;
            }
        }
        if changed && change > 1.8 && self.cause == Cause::Slowdown {
            // A small cohort may understate a large rise, which would starve a backend that
            // copes. An overstatement is corrected by the next rounds.
            let margin = 1.0 + 0.4 * noise;
            routes.iter_mut().for_each(|route| route.scale(margin));
            return change * margin;
        }
        if changed { change } else { 1.0 }
    }
}
