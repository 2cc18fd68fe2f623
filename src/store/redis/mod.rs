//! Counts in Redis, shared between instances.

mod board;
mod leases;
mod link;
mod refusals;
mod script;
mod sentinel;
mod take;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::StreamExt;
use parking_lot::Mutex;
use prometheus::{Histogram, HistogramOpts};
use smallvec::SmallVec;
use tokio::sync::Semaphore;

use super::known::{KNOWN_FOR, PER_ACCOUNT};
use super::{Charge, KnownAddress};
use crate::clock;
use crate::config::{Redis, Topology};
use crate::limit::{Time, micros};
use link::Link;
use script::{Call, Item, Subject};

const MAX_IN_FLIGHT: usize = 4_096;
/// A hold is renewed three times within this, so the holds of a killed instance last no longer.
const HOLD_LASTS: Duration = Duration::from_secs(24);

/// Redis did not answer in time, or answered with an error. The cause is logged when an outage
/// starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

pub struct RedisStore {
    link: Arc<Link>,
    refusals: refusals::Refusals,
    leases: leases::Leases,
    /// The holds of requests in flight, by id.
    holds: Mutex<HashMap<u64, Item>>,
    renewed: Mutex<Time>,
    next_id: AtomicU64,
    in_flight: Semaphore,
    seen: tokio::sync::Mutex<board::Seen>,
    unpublished: AtomicBool,
    /// Whether the script runs on the callers' clock instead of Redis's.
    simulated: bool,
    hold_lasts: Duration,
    pub latency: Histogram,
}

impl RedisStore {
    /// Does no I/O. [`RedisStore::probe`] connects, as does the first call.
    pub fn new(settings: Redis) -> RedisStore {
        let buckets = vec![
            0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
        ];
        let options =
            HistogramOpts::new("weir_store_call_seconds", "Time that calls to Redis took.")
                .buckets(buckets);
        RedisStore {
            link: Arc::new(Link::new(settings)),
            refusals: refusals::Refusals::default(),
            leases: leases::Leases::default(),
            holds: Mutex::default(),
            renewed: Mutex::default(),
            next_id: AtomicU64::new(getrandom::u64().unwrap_or_else(|_| fastrand::u64(..))),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            seen: tokio::sync::Mutex::default(),
            unpublished: AtomicBool::new(false),
            simulated: false,
            hold_lasts: HOLD_LASTS,
            latency: Histogram::with_opts(options).expect("the name and buckets are valid"),
        }
    }

    /// On the time that callers pass in, with holds that last `hold_lasts` of it.
    #[cfg(test)]
    pub fn simulated(settings: Redis, hold_lasts: Duration) -> RedisStore {
        RedisStore {
            simulated: true,
            hold_lasts,
            ..RedisStore::new(settings)
        }
    }

    pub fn settings(&self) -> &Redis {
        &self.link.settings
    }

    /// Why Redis is not being used, while it is not.
    pub fn outage(&self) -> Option<String> {
        self.link.outage()
    }

    /// Calls that failed or timed out.
    pub fn errors(&self) -> u64 {
        self.link.errors.load(Relaxed)
    }

    /// Ends holds that [`RedisStore::take`] made, each given as its id and the units to spend.
    pub async fn settle(&self, holds: &[(u64, u64)], now: Time) {
        let _ = self.run_each("settle", &self.release(holds), now).await;
    }

    /// As [`RedisStore::settle`], without waiting.
    pub fn settle_later(self: &Arc<Self>, holds: &[(u64, u64)], now: Time) {
        self.run_later("settle", self.release(holds), now);
    }

    fn release(&self, holds: &[(u64, u64)]) -> Vec<Item> {
        let mut live = self.holds.lock();
        holds
            .iter()
            .filter_map(|(id, actual)| Some(live.remove(id)?.amount(*actual)))
            .collect()
    }

    /// Forgets the use and lockouts of the charges' cells.
    pub async fn reset(&self, charges: &[Charge<'_>], now: Time) -> Result<(), Unavailable> {
        let items: Vec<_> = charges
            .iter()
            .map(|charge| Item::new(&self.link.settings.prefix, charge, now))
            .collect();
        let outcome = self.run_each("reset", &items, now).await;
        self.refusals.clear();
        outcome
    }

    pub async fn is_known(&self, pair: KnownAddress, now: Time) -> bool {
        if self.refusals.is_stranger(pair, now) {
            return false;
        }
        let known = self.on_account("known", pair, now).await;
        if !known {
            self.refusals.learn_stranger(pair, now);
        }
        known
    }

    pub async fn remember(&self, pair: KnownAddress, now: Time) {
        self.on_account("remember", pair, now).await;
    }

    async fn on_account(&self, operation: &'static str, pair: KnownAddress, now: Time) -> bool {
        let Ok(_place) = self.in_flight.try_acquire() else {
            return false;
        };
        let key = script::key(
            &self.link.settings.prefix,
            format_args!("{:016x}", pair.account),
            "known",
        );
        let arguments = [pair.address, micros(KNOWN_FOR), PER_ACCOUNT as u64];
        let call = self.call(operation, Subject::Key(&key, &arguments), now);
        self.link
            .call(&call, self.link.settings.timeout)
            .await
            .is_ok_and(|reply| reply == [1])
    }

    /// Finds out whether Redis can be used, connecting if need be.
    pub async fn probe(&self, now: Time) {
        let key = script::key(&self.link.settings.prefix, "board", "probe");
        self.link
            .probe(&self.call("probe", Subject::Key(&key, &[]), now))
            .await;
    }

    /// To be called a few times a second: probes during an outage, renews holds and returns stale
    /// batches.
    pub async fn maintain(&self, now: Time) {
        self.refusals.sweep(now);
        if self.link.is_down() {
            self.probe(now).await;
        }
        self.link.follow_sentinel().await;
        self.return_leases(now, now).await;
        if now >= *self.renewed.lock() + self.hold_lasts / 3 {
            let holds: Vec<Item> = self.holds.lock().values().cloned().collect();
            if self.run_each("renew", &holds, now).await.is_ok() {
                *self.renewed.lock() = now;
            }
        }
    }

    /// Returns what is left of the batches that end by `time`.
    pub async fn return_leases(&self, time: Time, now: Time) {
        let _ = self
            .run_each("return", &self.leases.expire(|| self.new_id(), time), now)
            .await;
    }

    fn is_cluster(&self) -> bool {
        matches!(self.link.settings.topology, Topology::Cluster(_))
    }

    /// Nonzero, exact as a Lua number, and all but surely unique among instances.
    fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed) % (1 << 52) + 1
    }

    fn call<'a>(&self, operation: &'static str, subject: Subject<'a>, now: Time) -> Call<'a> {
        Call {
            operation,
            clock: self.simulated.then_some(now),
            hold_lasts: self.hold_lasts,
            subject,
        }
    }

    /// On Cluster, the items must share a slot.
    async fn run(
        &self,
        operation: &'static str,
        items: SmallVec<[&Item; 4]>,
        now: Time,
    ) -> Result<Vec<i64>, Unavailable> {
        let started = clock::now();
        let reply = self
            .link
            .call(
                &self.call(operation, Subject::Cells(&items), now),
                self.link.settings.timeout,
            )
            .await?;
        self.latency
            .observe(clock::now().since(started).as_secs_f64());
        Ok(reply)
    }

    /// For items that do not depend on each other.
    async fn run_each(
        &self,
        operation: &'static str,
        items: &[Item],
        now: Time,
    ) -> Result<(), Unavailable> {
        let calls = items
            .chunks(if self.is_cluster() { 1 } else { 32 })
            .map(|chunk| self.run(operation, chunk.iter().collect(), now));
        let replies: Vec<_> = futures_util::stream::iter(calls.collect::<Vec<_>>())
            .buffer_unordered(8)
            .collect()
            .await;
        replies.into_iter().try_for_each(|reply| reply.map(drop))
    }

    /// If this fails, or the cap on calls is reached, a hold lasts until it expires.
    fn run_later(self: &Arc<Self>, operation: &'static str, items: Vec<Item>, now: Time) {
        if let (false, Ok(runtime)) = (items.is_empty(), tokio::runtime::Handle::try_current()) {
            let redis = self.clone();
            runtime.spawn(async move {
                let _place = redis.in_flight.try_acquire().map_err(|_| Unavailable)?;
                redis.run_each(operation, &items, now).await
            });
        }
    }
}
