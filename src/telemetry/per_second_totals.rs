//! Turns the counters that requests increment anyway into each second's totals for the history.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use prometheus::IntCounter;

use super::{Outcome, Top};
use crate::history::{Counts, Totals};
use crate::limit::Time;

/// What one counter counts.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Series {
    /// `route` is empty for requests that have none.
    Requests { route: String, outcome: Outcome },
    Class {
        class: &'static str,
        is_served: bool,
    },
}

#[derive(Default)]
pub struct Sampler {
    /// Each counter, with its value at the last sample.
    counters: Mutex<HashMap<Series, (IntCounter, u64)>>,
    last_sample: Mutex<Option<Time>>,
}

impl Sampler {
    /// Adds a counter, unless it is there from an earlier config.
    pub(super) fn watch(&self, series: Series, counter: &IntCounter) {
        let mut counters = self.counters.lock();
        counters
            .entry(series)
            .or_insert_with(|| (counter.clone(), counter.get()));
    }

    /// The traffic since the last call.
    pub fn sample(&self, top: &Top, now: Time) -> Totals {
        let mut totals = Totals::default();
        for (series, (counter, last)) in self.counters.lock().iter_mut() {
            let value = counter.get();
            let requests = value - std::mem::replace(last, value);
            if requests > 0 {
                series.add_to(&mut totals, requests);
            }
        }
        top.take_new_counts(&mut totals);
        // A sample that is late covers more than a second.
        let last = self.last_sample.lock().replace(now).unwrap_or(now);
        let span = now.since(last).max(Duration::from_secs(1));
        totals.peak = (totals.requests as f64 / span.as_secs_f64()).round() as u64;
        totals
    }
}

impl Series {
    fn add_to(&self, totals: &mut Totals, requests: u64) {
        let counts = |is_refused: bool| Counts {
            requests,
            refused: if is_refused { requests } else { 0 },
            over_share: 0,
        };
        match self {
            Series::Requests { route, outcome } => {
                let counts = counts(outcome.is_turned_away());
                totals.requests += requests;
                totals.refused += counts.refused;
                *totals
                    .outcomes
                    .entry(outcome.word().to_owned())
                    .or_default() += requests;
                totals
                    .routes
                    .add(if route.is_empty() { "(none)" } else { route }, counts);
            }
            Series::Class { class, is_served } => totals.classes.add(class, counts(!is_served)),
        }
    }
}
