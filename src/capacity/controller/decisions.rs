//! The controller's decisions: when to start a limit, how to move it, and when to probe.

use std::time::Duration;

use super::{Controller, HEADROOM, MIN_WAIT, STEADY_ROUNDS, State};
use crate::capacity::probe::{Cause, Probe};
use crate::capacity::round::Round;
use crate::limit::Time;

/// This times the square root of those slots is added. That lets a small limit grow, and evens out
/// instances that share a backend.
const EXTRA_SLOTS: f64 = 0.45;
/// A probe's limit, as a multiple of the slots that the backend keeps busy.
const PROBE_DEPTH: f64 = 0.65;
/// The same for the first probe after a cold start.
const DEEP_PROBE: f64 = 0.4;
/// Routine probes are at least this many usual times apart, and at least `MIN_PROBE_PERIOD`.
const PROBE_PERIOD: f64 = 48.0;
const MIN_PROBE_PERIOD: f64 = 4e6;
/// The slowdown that starts a limit. Few samples must show a greater one.
const SLOWDOWN: f64 = 1.6;
/// With no more requests than this in flight, a slowdown is not due to a queue that a limit could shorten.
const FEW_IN_FLIGHT: u32 = 2;
/// The effective samples that end a round.
const ROUND_SAMPLES: f64 = 20.0;
/// The shortest round, in microseconds, so that a brief stall is not taken for overload.
const MIN_ROUND: f64 = 50e3;
/// The limit is lifted after this many rounds in a row in which no request waited.
const CALM_ROUNDS: u32 = 6;
/// It is also lifted when no request has waited for this many response times, and for at least `MIN_CALM`.
const CALM_RESPONSES: f64 = 12.0;
const MIN_CALM: Duration = Duration::from_secs(10);
/// A queue that lasts this many rounds is an overload, even if nobody has been refused.
const LASTING_ROUNDS: u32 = 24;
const MAX_WAIT: Duration = Duration::from_secs(30);

impl Controller {
    pub(super) fn decide(&mut self, now: Time) {
        let decided = match self.state {
            State::Open => self.watch(now),
            State::Probing(_) => self.conclude_probe(now),
            State::Limited => self.adjust(now),
        };
        if decided {
            self.publish(now);
        }
    }

    /// The least length of a round. It covers the requests still in flight, or a round might see
    /// only fast responses while slow ones fill the slots.
    fn round_length(&self) -> f64 {
        let awaited = f64::from(self.in_flight.saturating_sub(self.answered).max(1));
        self.round
            .typical()
            .max(self.expected as f64 / awaited)
            .max(MIN_ROUND)
    }

    /// Looks for a slowdown while there is no limit. Returns whether the round is over.
    fn watch(&mut self, now: Time) -> bool {
        let round = &self.round;
        if round.count < 6.0 || round.elapsed(now) < self.round_length() {
            return false;
        }
        // A backend that answers 5xx when its backlog is full never gets much slower.
        let least = if round.failures > 0.25 * round.count {
            1.0
        } else {
            SLOWDOWN
        };
        // After a cold start the usual times may include a queue, so a pile-up counts too.
        let needed = round.needed(now);
        let piling_up = self.is_cold() && f64::from(self.in_flight) > 3.0 * needed + 12.0;
        let least = if piling_up {
            1.3
        } else {
            least + 2.5 / round.samples().sqrt()
        };
        let slow = round.slowdown() > least;
        if !slow && round.samples() < ROUND_SAMPLES && round.count < 400.0 {
            return false;
        }
        self.slowdown = round.slowdown();
        self.typical = round.typical();
        if slow {
            // Responses pause when a backend slows down, so the earlier throughput counts too.
            self.capacity = self.capacity.max(needed);
            if self.round.peak <= FEW_IN_FLIGHT {
                self.follow_slowdown();
            } else {
                self.last_short = now;
                self.probe(Cause::Slowdown, now);
            }
        } else {
            self.capacity += 0.3 * (needed - self.capacity);
            self.steady_rounds = self
                .steady_rounds
                .saturating_add(u32::from(self.slowdown < 1.2));
            self.follow_speedup();
        }
        true
    }

    /// Takes the round's slower times as the usual ones. So few requests were in flight that a probe would
    /// measure the same times, and its limit would hold back the next burst for nothing.
    fn follow_slowdown(&mut self) {
        // One stall can make a whole round slow. A lasting rise is followed over several rounds.
        let change = self.slowdown.clamp(1.0, SLOWDOWN);
        self.routes.iter_mut().for_each(|route| route.scale(change));
        self.typical *= change;
        self.unconfirmed = (self.unconfirmed * change).min(8.0);
    }

    /// Lifts a limit that no request has met for a while. Rounds are counted in responses, so on a quiet site they
    /// alone would keep a low limit for hours, and the next burst would meet it.
    pub(super) fn lift_unused_limit(&mut self, now: Time) {
        if matches!(self.state, State::Open) || 2 * self.in_flight >= self.limit {
            return;
        }
        let response = self.slowest * self.slowdown.max(1.0);
        let calm = Duration::from_micros((CALM_RESPONSES * response) as u64).max(MIN_CALM);
        if now.since(self.last_short) >= calm {
            self.state = State::Open;
            self.publish(now);
        }
    }

    /// Shortens the usual times if the round was clearly faster, which no queue can explain.
    /// Returns the factor by which they changed.
    fn follow_speedup(&mut self) -> f64 {
        let change = self.slowdown;
        let caution = if self.unconfirmed > 1.2 || self.steady_rounds < STEADY_ROUNDS {
            1.0
        } else {
            1.6
        };
        if change.ln() > -0.05 - caution / self.round.samples().sqrt() {
            return 1.0;
        }
        self.routes.iter_mut().for_each(|route| route.scale(change));
        self.typical *= change;
        self.capacity *= change;
        self.unconfirmed = (self.unconfirmed * change).max(1.0);
        change
    }

    /// Moves the limit toward what the backend keeps busy. Returns whether the round is over.
    fn adjust(&mut self, now: Time) -> bool {
        if now >= self.next_probe {
            // An instance whose usual times are too long sees no overload, and starves the others.
            let unproven =
                self.probes < 4 && self.steady_rounds < STEADY_ROUNDS && self.capacity > 6.0;
            if unproven || (self.is_overloaded() && self.slowdown > 1.1) {
                self.probe(Cause::Schedule, now);
                return true;
            }
            self.schedule_probe(now);
        }
        let round = &self.round;
        let elapsed = round.elapsed(now);
        let enough = round.samples() >= ROUND_SAMPLES || round.count >= 400.0;
        if !enough || elapsed < self.round_length() * round.slowdown().max(1.0) {
            return false;
        }
        self.slowdown = round.slowdown();
        self.typical += 0.25 * (round.typical() - self.typical);
        let short = round.short;
        // Throughput falls for a moment when slow requests start, so occupancy must fall too.
        let occupied = (round.slot_time / elapsed / self.slowdown).min(self.capacity);
        let busy = round.needed(now).max(occupied) * self.follow_speedup();
        if !short {
            self.calm_rounds += 1;
            self.short_rounds = 0;
            self.capacity = self.capacity.max(busy);
            if self.calm_rounds >= CALM_ROUNDS {
                self.state = State::Open;
            }
            return true;
        }
        self.calm_rounds = 0;
        self.short_rounds = self.short_rounds.saturating_add(1);
        // A limit that was reached only in bursts is not lowered while responses are quick.
        let mut target = if self.slowdown < HEADROOM {
            busy.max(self.capacity)
        } else {
            busy
        };
        if self.slowdown < 1.15 - 0.5 / self.round.samples().sqrt() {
            // Nothing queues in the backend, so it has more workers than are in use.
            target *= 1.2;
        }
        let gain = self.round.samples() / (self.round.samples() + ROUND_SAMPLES);
        self.capacity += gain * (target - self.capacity);
        let fell = self.capacity < 0.7 * self.settled - 1.0 || self.slowdown > 2.0 * HEADROOM;
        let rose = self.capacity > 1.5 * self.settled + 1.0 && self.slowdown > 1.2;
        if fell || (rose && self.is_overloaded()) {
            self.capacity = busy;
            self.probe(Cause::Doubt, now);
        }
        true
    }

    /// Whether neither a probe nor a steady time has confirmed the first usual times.
    fn is_cold(&self) -> bool {
        self.probes == 0 && self.steady_rounds < STEADY_ROUNDS
    }

    /// Whether the shortage is more than a passing queue, which a probe would only lengthen.
    fn is_overloaded(&self) -> bool {
        self.calm_rounds == 0 && (self.refusing || self.short_rounds >= LASTING_ROUNDS)
    }

    fn probe(&mut self, cause: Cause, now: Time) {
        let depth = match cause {
            // The first usual times may have been taken in an overload, and be far too long.
            _ if self.is_cold() => DEEP_PROBE,
            Cause::Schedule if self.refusing => PROBE_DEPTH / self.unconfirmed,
            Cause::Schedule | Cause::Slowdown | Cause::Doubt => PROBE_DEPTH,
        };
        let limit = self.within_range((self.capacity * depth).ceil());
        self.probes = self.probes.wrapping_add(1);
        let probe = Probe::new(
            cause,
            limit,
            self.capacity,
            self.typical,
            self.routes.len(),
            now,
        );
        self.state = State::Probing(probe);
    }

    /// Ends the probe if it has its samples, and returns whether it had.
    fn conclude_probe(&mut self, now: Time) -> bool {
        let State::Probing(probe) = &self.state else {
            return false;
        };
        if !probe.is_done((self.slowest * self.slowdown.max(1.0)).max(MIN_ROUND), now) {
            // Times that are long even now are not due to a queue, so the cut was too deep.
            let (change, noise) = probe.change(&self.routes, now);
            if probe.cause != Cause::Schedule && change > 1.2 + noise {
                let depth = if probe.closed { HEADROOM } else { PROBE_DEPTH };
                self.limit = self
                    .limit
                    .max(self.within_range(probe.capacity * change * depth));
                self.wait = self.wait.max(self.stretched_wait(1.5 * change));
            }
            return false;
        }
        let change = probe.conclude(&mut self.routes, now);
        let capacity = probe.capacity * change;
        self.typical *= change;
        let earlier = if probe.cause == Cause::Schedule {
            1.0
        } else {
            self.unconfirmed
        };
        self.unconfirmed = (earlier * change).clamp(1.0, 8.0);
        // Times that fell along with the limit show that the backend may still have had a queue.
        if change < 0.8 && probe.limit > self.min {
            self.capacity = capacity;
            self.probe(Cause::Doubt, now);
        } else {
            self.limit_to(capacity, now);
        }
        true
    }

    pub(super) fn limit_to(&mut self, capacity: f64, now: Time) {
        self.state = State::Limited;
        self.capacity = capacity;
        self.settled = capacity;
        self.calm_rounds = 0;
        self.refusing = false;
        self.schedule_probe(now);
    }

    /// Routine probes start at multiples of a power of two on the wall clock. So instances that
    /// share a backend empty its queue together, without talking to each other.
    fn schedule_probe(&mut self, now: Time) {
        let haste = if self.unconfirmed > 1.2 {
            3.0 * self.unconfirmed
        } else {
            1.0
        };
        let period = (self.typical * PROBE_PERIOD / haste).clamp(MIN_PROBE_PERIOD, 1e10) as u64;
        let period = period.next_power_of_two();
        let earliest = now.as_micros().saturating_add(period / 8);
        self.next_probe = Time::from_micros((earliest / period + 1).saturating_mul(period));
    }

    /// Works out the limit and the wait after a decision, and begins the next round.
    pub(super) fn publish(&mut self, now: Time) {
        self.round = Round::new(now);
        self.slowest = self
            .routes
            .iter()
            .map(|route| route.usual)
            .fold(0.0, f64::max);
        let excess = f64::from(self.in_flight) / self.capacity.max(1.0);
        let (limit, stretch) = match &self.state {
            State::Open => (self.max, 1.0),
            // No slot is free until the backend's queue has drained, and the slower times may be
            // the new usual ones. Waiters are given the time for both.
            State::Probing(probe) if probe.cause != Cause::Schedule => {
                (probe.limit, self.slowdown.max(1.0) + excess / 4.0)
            }
            State::Probing(probe) => (probe.limit, 1.0),
            State::Limited => (self.steady_limit(), 1.0),
        };
        self.limit = limit;
        // The wait shrinks by steps, so that the queue that it allowed can be served.
        self.wait = self.stretched_wait(stretch).max(self.wait.mul_f64(0.85));
    }

    fn stretched_wait(&self, stretch: f64) -> Duration {
        Duration::from_micros((4.0 * self.slowest * stretch) as u64).clamp(MIN_WAIT, MAX_WAIT)
    }

    pub(super) fn steady_limit(&self) -> u32 {
        self.within_range(self.capacity * HEADROOM + EXTRA_SLOTS * self.capacity.sqrt() + 0.4)
    }

    pub(super) fn within_range(&self, slots: f64) -> u32 {
        (slots.round() as u32).clamp(self.min, self.max)
    }
}
