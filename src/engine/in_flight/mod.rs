//! Keeps each upstream within its `max_in_flight`.
//!
//! An upstream that has the setting has one [`SlotPool`], which lasts through reloads. Each of its routes
//! has a [`RouteSlots`] to that pool. A request holds a [`Slot`] while the upstream works on it, and a
//! [`SlotWait`] while it waits for one.

mod demoted_visitors;
mod pool;
mod report;
mod settings;
mod shortage;
mod slot;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub(super) use pool::Conditions;
pub use report::CapacityReport;
pub use settings::{Capacity, MaxInFlight};
pub(super) use slot::{Entry, Slot, SlotWait};

use super::fair::Shares;
use crate::limit::{Quota, Time};
use crate::policy::{Fair, Priority, Route};
use pool::{Learned, SlotPool};

/// The slots of each upstream that has `max_in_flight`, by the upstream's name.
#[derive(Default)]
pub struct InFlight(Mutex<BTreeMap<String, Arc<SlotPool>>>);

/// An upstream's slots, as one of its routes uses them.
pub(super) struct RouteSlots {
    pool: Arc<SlotPool>,
    /// The route's number in the pool.
    pub route: usize,
    pub fair: Option<Fair>,
    pub sharing: Sharing,
}

/// How an upstream's slots are shared when there are too few.
pub(super) enum Sharing {
    /// Requests wait, and the queue decides their order. With no `wait`, the pool's default applies.
    Queue { wait: Option<Duration> },
    /// Requests do not wait, so some slots are kept free for those that deserve them more.
    Reserve {
        /// The route's requests enter while fewer than this are in flight.
        level: Quota,
        /// The slots above that level, which are for routes of higher priority.
        for_priority: u32,
        /// The recent use of the clients, if the upstream has `fair`.
        shares: Option<Arc<Shares>>,
    },
}

impl InFlight {
    /// Puts the upstreams' settings in force, and returns the slots of each route whose upstream has
    /// `max_in_flight`.
    pub(super) fn route_slots(
        &self,
        routes: &[Route],
        upstreams: &[Capacity],
        shares: impl Fn(&str, &Fair) -> Arc<Shares>,
        now: Time,
    ) -> Vec<Option<RouteSlots>> {
        let mut pools = self.0.lock();
        let mut running = std::mem::take(&mut *pools);
        let mut route_slots: Vec<Option<RouteSlots>> = routes.iter().map(|_| None).collect();
        for (index, upstream) in upstreams.iter().enumerate() {
            let Some(max_in_flight) = upstream.max_in_flight else {
                continue;
            };
            let own: Vec<(usize, &Route)> = (routes.iter().enumerate())
                .filter(|(_, route)| route.upstream() == Some(index))
                .collect();
            let names: Vec<&str> = own.iter().map(|(_, route)| route.name.as_str()).collect();
            let has_critical = (own.iter()).any(|(_, route)| route.priority == Priority::Critical);
            let pool = running.remove(&upstream.upstream).unwrap_or_default();
            let numbers = pool.configure(max_in_flight, &names, now);
            for ((position, route), number) in own.into_iter().zip(numbers) {
                let percent = match route.priority {
                    Priority::Low => 70,
                    Priority::Normal if has_critical => 90,
                    Priority::Normal | Priority::Critical => 100,
                };
                route_slots[position] =
                    sharing(upstream, percent, &shares).map(|sharing| RouteSlots {
                        pool: pool.clone(),
                        route: number,
                        fair: upstream.fair.clone(),
                        sharing,
                    });
            }
            pools.insert(upstream.upstream.clone(), pool);
        }
        route_slots
    }

    /// The state of the named upstream's slots. `None` if it has no `max_in_flight`.
    pub fn report(&self, upstream: &str, now: Time) -> Option<CapacityReport> {
        Some(self.0.lock().get(upstream)?.report(now))
    }

    /// The names of the upstreams that have lately refused a request.
    pub fn short_upstreams(&self, now: Time) -> Vec<String> {
        let pools = self.0.lock();
        let short = pools.iter().filter(|(_, pool)| pool.report(now).is_short);
        short.map(|(name, _)| name.clone()).collect()
    }

    /// What has been learned about the upstreams, as JSON for the process that takes over. `None` if there
    /// is nothing to pass on.
    pub fn export(&self) -> Option<String> {
        let pools = self.0.lock();
        let learned: BTreeMap<&String, Learned> = (pools.iter())
            .filter_map(|(name, pool)| Some((name, pool.export()?)))
            .collect();
        serde_json::to_string(&learned)
            .ok()
            .filter(|_| !learned.is_empty())
    }

    /// Takes in what [`InFlight::export`] gave in the process before this one. If another release has
    /// written it in a form that is not understood, learning starts again.
    pub fn import(&self, text: &str, now: Time) {
        let learned: BTreeMap<String, Learned> = serde_json::from_str(text).unwrap_or_default();
        let pools = self.0.lock();
        for (name, learned) in learned {
            if let Some(pool) = pools.get(&name) {
                pool.import(learned, now);
            }
        }
    }
}

/// How `upstream` shares its slots with a route that may use `percent` of them if it cannot wait.
fn sharing(
    upstream: &Capacity,
    percent: u64,
    shares: impl Fn(&str, &Fair) -> Arc<Shares>,
) -> Option<Sharing> {
    let slots = match upstream.max_in_flight? {
        MaxInFlight::Fixed(slots) if !upstream.has_queue() => slots,
        _ => {
            let wait = upstream.wait;
            return Some(Sharing::Queue { wait });
        }
    };
    let level = (u64::from(slots) * percent / 100).max(1);
    let name = format!("upstream {}", upstream.upstream);
    Some(Sharing::Reserve {
        level: Quota::concurrency(level).ok()?,
        for_priority: slots - level as u32,
        shares: upstream.fair.as_ref().map(|fair| shares(&name, fair)),
    })
}

impl RouteSlots {
    /// Takes a slot if nobody waits for one, and `reserve` slots would stay free.
    pub fn try_enter(&self, reserve: u32, now: Time) -> Option<Box<Slot>> {
        let held = self.pool.try_enter(self.route, reserve, now)?;
        Some(Slot::new(&self.pool, held))
    }

    /// Joins the queue. `describe` says who asks and how long it may wait, given the queue's conditions.
    pub fn enqueue(
        &self,
        describe: impl FnOnce(Conditions) -> crate::capacity::Request,
        now: Time,
    ) -> Entry {
        slot::enqueue(&self.pool, describe, now)
    }

    /// Counts a request that has got no slot. Returns the percentage of strangers' recent requests that
    /// were refused.
    pub fn note_refusal(&self, is_stranger: bool, now: Time) -> u8 {
        self.pool.note_refusal(is_stranger, now)
    }
}
