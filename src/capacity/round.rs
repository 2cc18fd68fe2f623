//! The totals of one round of measurement. Times are in microseconds.

use crate::limit::{Time, micros};

/// What happened between two of the controller's decisions.
#[derive(Default)]
pub(super) struct Round {
    pub began: Time,
    /// Responses that were timed.
    pub count: f64,
    /// The sum of their times.
    pub time: f64,
    /// The sum of their routes' usual times.
    pub usual: f64,
    /// The sum of the squares of those usual times.
    usual_squared: f64,
    pub failures: f64,
    /// Slot time that is not in `time`: bodies, uploads, errors and routes with no usual time yet.
    pub other_time: f64,
    /// Slots in use, summed over time.
    pub slot_time: f64,
    /// The most requests that were in flight at once.
    pub peak: u32,
    /// Whether any request had to wait or was refused.
    pub short: bool,
}

impl Round {
    pub fn new(began: Time) -> Round {
        Round {
            began,
            ..Round::default()
        }
    }

    pub fn add(&mut self, time: f64, usual: f64) {
        self.count += 1.0;
        self.time += time;
        self.usual += usual;
        self.usual_squared += usual * usual;
    }

    pub fn elapsed(&self, now: Time) -> f64 {
        micros(now.since(self.began)).max(1) as f64
    }

    /// How many times longer than usual the responses took. A change in the mix of routes does
    /// not move it, because each response is compared with its own route.
    pub fn slowdown(&self) -> f64 {
        self.time.max(1.0) / self.usual.max(1.0)
    }

    /// The effective sample size, which is small when a few slow responses dominate the sums.
    pub fn samples(&self) -> f64 {
        self.usual * self.usual / self.usual_squared.max(1.0)
    }

    /// The usual time of the routes on which the backend spent its time.
    pub fn typical(&self) -> f64 {
        self.usual_squared / self.usual.max(1.0)
    }

    /// The slots that this round's throughput needs if nothing queues, by Little's law.
    pub fn needed(&self, now: Time) -> f64 {
        (self.usual + self.other_time) / self.elapsed(now)
    }
}
