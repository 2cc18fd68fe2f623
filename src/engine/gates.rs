//! Keeps an upstream within `max_in_flight`, turning away the least important routes first.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::policy::{Priority, Route};

/// How much one upstream can take.
#[derive(Clone, Debug)]
pub struct Capacity {
    /// Requests in flight are counted by this name, so they stay counted through a reload.
    pub upstream: String,
    pub max_in_flight: Option<u64>,
}

/// Requests in flight, by the upstream's name.
#[derive(Default)]
pub(super) struct InFlight(Mutex<HashMap<String, Arc<AtomicU64>>>);

/// One route's way to its upstream.
pub(super) struct Gate {
    in_flight: Arc<AtomicU64>,
    /// The route's requests enter while fewer than this are in flight.
    level: u64,
}

pub(super) struct Slot<'e>(&'e AtomicU64);

impl InFlight {
    /// A gate for each route whose upstream has a cap.
    pub fn gates(&self, routes: &[Route], upstreams: &[Capacity]) -> Vec<Option<Gate>> {
        let mut counts = self.0.lock();
        counts.retain(|name, _| upstreams.iter().any(|upstream| upstream.upstream == *name));
        let critical: Vec<_> = routes
            .iter()
            .filter(|route| route.priority == Priority::Critical)
            .map(|route| route.upstream)
            .collect();
        let gate = |route: &Route| {
            let upstream = upstreams.get(route.upstream?)?;
            let percent = match route.priority {
                Priority::Low => 70,
                Priority::Normal if critical.contains(&route.upstream) => 90,
                Priority::Normal | Priority::Critical => 100,
            };
            let level = (upstream.max_in_flight? * percent / 100).max(1);
            Some(Gate {
                in_flight: counts.entry(upstream.upstream.clone()).or_default().clone(),
                level,
            })
        };
        routes.iter().map(gate).collect()
    }
}

impl Gate {
    pub fn enter(&self) -> Option<Slot<'_>> {
        let entered = self.in_flight.fetch_update(Relaxed, Relaxed, |count| {
            (count < self.level).then_some(count + 1)
        });
        entered.ok().map(|_| Slot(&self.in_flight))
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
