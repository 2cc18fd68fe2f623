//! Counts in Redis, shared between instances.
//!
//! Redis decides, by one Lua script on its own clock, so that instances need not agree on anything. The
//! trouble is that it is far away, and can fail at any point of a call. The files here each take one part of
//! that:
//!
//! | File | Sees to it that |
//! |---|---|
//! | `connection` | No request waits past its timeout, and a Redis that is down is not called |
//! | `call_limiter`, `call_timeout` | This instance's own backlog is not taken for an outage |
//! | `take` | A stage is charged all or nothing, even over several Cluster slots |
//! | `refusal_cache`, `leases` | A flood or a hot limit does not cost a call for each request |
//! | `holds`, `pending_settlements` | A hold whose call has failed is ended all the same, once |
//! | `quota_balances` | A long limit stays right while Redis is down, and after it has lost its data |
//! | `backlog` | Pending settlements and balances outlast a reload, an upgrade and a restart |
//! | `sentinel`, `cluster` | The servers are found, and a failover is followed |
//! | `broadcast` | Operators' blocks and resets reach every instance |
//! | `usage` | Usage is written as whole totals, so a write can be repeated |
//! | `kv` | Instances share certificates and the decision API's records, and take locks |
//!
//! The invariant: whatever this instance has claimed in Redis runs out by itself. A hold lasts only while
//! [`RedisStore::maintain`] renews it, so an instance that dies leaves nothing behind for long.

mod backlog;
mod broadcast;
mod call_limiter;
mod call_timeout;
mod cluster;
mod connection;
mod holds;
mod ids;
mod key_index;
mod kv;
mod leases;
mod pending_settlements;
mod quota_balances;
mod refusal_cache;
mod script;
mod sentinel;
mod settings;
mod take;
#[cfg(test)]
mod tests;
pub(super) mod usage;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::StreamExt;
use parking_lot::Mutex;
use prometheus::{Histogram, HistogramOpts};
use smallvec::SmallVec;
use tokio::sync::Semaphore;

pub use backlog::RedisBacklog;
pub use connection::Unavailable;
pub use kv::Lock as RedisLock;
pub use settings::{RedisSettings, Topology};

use super::known_addresses::{KNOWN_FOR, PER_ACCOUNT};
use super::{Charge, ExpiringEntry, KnownAddress, Mode};
use crate::clock;
use crate::limit::{Time, micros};
use broadcast::Broadcast;
use connection::RedisLink;
use ids::Ids;
use script::{Balance, Call, Item, Operands, Operation};

/// The most background calls, which no request waits for, that may run at once.
const MAX_IN_BACKGROUND: usize = 4_096;
/// How long a hold lasts in Redis unless it is renewed, which happens three times in this span. The holds of
/// a killed instance therefore last no longer.
const HOLD_LASTS: Duration = Duration::from_secs(24);
/// The pause between rounds of [`RedisStore::maintain`].
const TICK: Duration = Duration::from_millis(250);
/// For work in the background: the most items in one call, and the most calls at once.
const ITEMS_PER_CALL: usize = 32;
const PARALLEL_CALLS: usize = 8;

/// The Redis store: the connection, and everything that this instance tracks about its calls and holds.
pub struct RedisStore {
    link: Arc<RedisLink>,
    pub broadcast: Broadcast,
    pub key_index: key_index::RedisKeyIndex,
    pub kv: kv::RedisKv,
    pub(super) ledger: usage::Ledger,
    refusals: refusal_cache::Refusals,
    leases: leases::Leases,
    /// The holds of requests in flight, by id.
    holds: Mutex<HashMap<u64, Item>>,
    /// The holds of requests in flight that were admitted during an outage, by id.
    deferred: Mutex<HashMap<u64, Item>>,
    backlog: Arc<RedisBacklog>,
    renewed: Mutex<Time>,
    ids: Ids,
    limiter: call_limiter::CallLimiter,
    in_background: Semaphore,
    /// Whether the script runs on the callers' clock instead of Redis's.
    simulated: bool,
    hold_lasts: Duration,
    pub latency: Histogram,
}

impl RedisStore {
    /// Tries Redis once, and then maintains it for as long as anything uses the store.
    pub async fn start(settings: RedisSettings, backlog: Arc<RedisBacklog>) -> Arc<RedisStore> {
        let store = Arc::new(RedisStore::new(settings, backlog));
        store.probe(clock::now()).await;
        let weak = Arc::downgrade(&store);
        tokio::spawn(async move {
            while let Some(store) = weak.upgrade() {
                tokio::time::sleep(TICK).await;
                store.maintain(clock::now()).await;
            }
        });
        store
    }

    fn new(settings: RedisSettings, backlog: Arc<RedisBacklog>) -> RedisStore {
        let buckets = vec![
            0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
        ];
        let options =
            HistogramOpts::new("weir_store_call_seconds", "Time that calls to Redis took.")
                .buckets(buckets);
        let link = Arc::new(RedisLink::new(settings));
        RedisStore {
            broadcast: Broadcast::new(link.clone()),
            key_index: key_index::RedisKeyIndex(link.clone()),
            kv: kv::RedisKv::new(link.clone()),
            ledger: usage::Ledger(link.clone()),
            limiter: call_limiter::CallLimiter::new(link.settings.timeout),
            link,
            refusals: refusal_cache::Refusals::default(),
            leases: leases::Leases::default(),
            holds: Mutex::default(),
            deferred: Mutex::default(),
            backlog,
            renewed: Mutex::default(),
            ids: Ids::new(),
            in_background: Semaphore::new(MAX_IN_BACKGROUND),
            simulated: false,
            hold_lasts: HOLD_LASTS,
            latency: Histogram::with_opts(options).expect("the name and buckets are valid"),
        }
    }

    /// A store for tests. It runs on the time that callers pass in, and its holds last `hold_lasts` of that
    /// time.
    #[cfg(test)]
    pub fn simulated(
        settings: RedisSettings,
        hold_lasts: Duration,
        backlog: Arc<RedisBacklog>,
    ) -> RedisStore {
        RedisStore {
            simulated: true,
            hold_lasts,
            ..RedisStore::new(settings, backlog)
        }
    }

    /// Returns when the calls that were left to the background have been answered.
    pub async fn quiet(&self) {
        tokio::task::yield_now().await;
        drop(
            self.in_background
                .acquire_many(MAX_IN_BACKGROUND as u32)
                .await,
        );
    }

    /// Makes the next request ask Redis, whatever it has refused before.
    #[cfg(test)]
    pub fn forget_refusals(&self) {
        self.refusals.clear();
    }

    pub fn settings(&self) -> &RedisSettings {
        &self.link.settings
    }

    /// The cause of the outage, while Redis is down.
    pub fn outage(&self) -> Option<String> {
        self.link.outage()
    }

    /// The number of calls that have failed or timed out.
    pub fn errors(&self) -> u64 {
        self.link.errors.load(Relaxed)
    }

    fn item(&self, charge: &Charge<'_>, now: Time) -> Item {
        Item::new(&self.settings().prefix, charge, now)
    }

    /// Runs an operation on the items. If a settlement fails, it is queued to be sent again. Any other
    /// operation is tried only once.
    async fn run_or_queue(&self, operation: Operation, items: Vec<Item>, now: Time) {
        if self.run_each(operation, &items, now).await.is_err() && operation == Operation::Settle {
            self.queue_settlements(items);
        }
    }

    /// Forgets the use and lockouts of the charges' cells.
    pub async fn reset(&self, charges: &[Charge<'_>], now: Time) -> Result<(), Unavailable> {
        let items: Vec<Item> = charges
            .iter()
            .map(|charge| self.item(charge, now))
            .collect();
        let outcome = self.run_each(Operation::Reset, &items, now).await;
        self.refusals.clear();
        outcome
    }

    /// Whether the account has logged in from the address, through any instance.
    pub async fn is_known(&self, pair: KnownAddress, now: Time) -> bool {
        if self.refusals.is_stranger(pair, now) {
            return false;
        }
        let is_known = self.on_account(Operation::Known, pair, now).await;
        if !is_known {
            self.refusals.learn_stranger(pair, now);
        }
        is_known
    }

    pub async fn remember(&self, pair: KnownAddress, now: Time) {
        self.on_account(Operation::Remember, pair, now).await;
    }

    /// Remembers the address if its account's set has room. Returns whether the address is known afterwards.
    pub async fn remember_if_room(&self, pair: KnownAddress, now: Time) -> bool {
        self.on_account(Operation::Reserve, pair, now).await
    }

    /// Runs an operation on an account's set of known addresses. Returns whether the address is known
    /// afterwards, and `false` if Redis cannot be reached.
    async fn on_account(&self, operation: Operation, pair: KnownAddress, now: Time) -> bool {
        let Some(_turn) = self.limiter.turn(|| pair.address).await else {
            return false;
        };
        let key = script::key(
            &self.settings().prefix,
            format_args!("{:016x}", pair.account),
            "known",
        );
        let arguments = [pair.address, micros(KNOWN_FOR), PER_ACCOUNT as u64];
        let keys = [key];
        let call = self.call(operation, Operands::Keys(&keys, &arguments), now);
        self.link.call(&call).await.is_ok_and(|reply| reply == [1])
    }

    /// Lets every instance find a ticket's sealed accounts. It is tried once.
    pub async fn note_ticket(&self, entry: &ExpiringEntry<Vec<u8>>, now: Time) {
        let lasts = entry.expires.since(now);
        let command = script::set_expiring(&self.ticket_key(entry.key), &entry.value, lasts);
        if let Some(_turn) = self.limiter.turn(|| entry.client).await {
            let _ = self.link.command::<()>(&command).await;
        }
    }

    /// A ticket's encrypted accounts. Returns `None` if there is no such ticket, or Redis cannot be reached.
    pub async fn find_ticket(&self, key: u128, client: u64) -> Option<Vec<u8>> {
        let _turn = self.limiter.turn(|| client).await?;
        self.link
            .command(redis::cmd("GET").arg(self.ticket_key(key)))
            .await
            .ok()?
    }

    fn ticket_key(&self, key: u128) -> String {
        script::key(
            &self.settings().prefix,
            format_args!("{key:032x}"),
            "ticket",
        )
    }

    /// Finds out whether Redis can be used, connecting if need be.
    pub async fn probe(&self, now: Time) {
        let keys =
            ["board", "elsewhere"].map(|slot| script::key(&self.settings().prefix, slot, "probe"));
        let [call, across] = [&keys[..1], &keys]
            .map(|keys| self.call(Operation::Probe, Operands::Keys(keys, &[]), now));
        let was_down = self.link.is_down();
        self.link.probe(&call, &across).await;
        if was_down && !self.link.is_down() {
            self.backlog.pending().retry_now();
            self.backlog.balances().check_all_soon();
        }
    }

    /// To be called a few times a second: probes during an outage, renews holds and returns stale
    /// batches.
    pub async fn maintain(&self, now: Time) {
        self.refusals.sweep(now);
        if self.link.is_down() {
            self.probe(now).await;
        }
        self.link.follow_failover().await;
        self.send_pending_settlements(now).await;
        self.check_balances(now).await;
        self.return_leases(now, now).await;
        let renewal_due = *self.renewed.lock() + self.hold_lasts / 3;
        if now >= renewal_due {
            let holds: Vec<Item> = self.holds.lock().values().cloned().collect();
            if self.run_each(Operation::Renew, &holds, now).await.is_ok() {
                *self.renewed.lock() = now;
            }
        }
    }

    /// Returns what is left of the batches that end by `time`.
    pub async fn return_leases(&self, time: Time, now: Time) {
        let returns = self.leases.expire(&self.ids, time);
        let _ = self.run_each(Operation::Return, &returns, now).await;
    }

    fn call<'a>(&self, operation: Operation, operands: Operands<'a>, now: Time) -> Call<'a> {
        Call {
            operation,
            clock: self.simulated.then_some(now),
            wall: clock::wall(now),
            hold_lasts: self.hold_lasts,
            operands,
        }
    }

    /// Makes one call of the script. On Cluster, the items must share a slot. The reply ends with the balance
    /// of each item that is long.
    async fn run(
        &self,
        operation: Operation,
        items: SmallVec<[&Item; 4]>,
        now: Time,
    ) -> Result<Vec<i64>, Unavailable> {
        let long = || items.iter().filter(|item| item.is_long);
        let known: SmallVec<[Balance; 4]> = long()
            .map(|item| self.backlog.balances().get(&item.key).unwrap_or_default())
            .collect();
        let started = clock::now();
        let call = self.call(operation, Operands::Cells(&items, &known), now);
        let reply = self.link.call(&call).await?;
        self.latency
            .observe(clock::now().since(started).as_secs_f64());
        let balances = script::balances(&reply, known.len()).ok_or(Unavailable)?;
        for (item, balance) in long().zip(balances) {
            // A peek saves nothing, so the use that it has restored to a lost cell is not there afterwards.
            if item.mode != Mode::Peek || operation != Operation::Take {
                self.backlog.balances().learn(item, balance, now);
                self.backlog.note_change();
            }
        }
        Ok(reply)
    }

    /// Runs an operation on items that do not depend on each other, in as many calls as that takes.
    async fn run_each(
        &self,
        operation: Operation,
        items: &[Item],
        now: Time,
    ) -> Result<(), Unavailable> {
        if items.is_empty() {
            return Ok(());
        }
        let per_call = if self.link.has_slots() {
            1
        } else {
            ITEMS_PER_CALL
        };
        let calls: Vec<_> = items
            .chunks(per_call)
            .map(|chunk| self.run(operation, chunk.iter().collect(), now))
            .collect();
        let replies: Vec<_> = futures_util::stream::iter(calls)
            .buffer_unordered(PARALLEL_CALLS)
            .collect()
            .await;
        replies.into_iter().try_for_each(|reply| reply.map(drop))
    }

    /// As [`RedisStore::run_or_queue`], in the background.
    fn run_later(self: &Arc<Self>, operation: Operation, items: Vec<Item>, now: Time) {
        if items.is_empty() {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return;
        };
        let store = self.clone();
        runtime.spawn(async move {
            match store.in_background.try_acquire() {
                Ok(_place) => store.run_or_queue(operation, items, now).await,
                Err(_) if operation == Operation::Settle => store.queue_settlements(items),
                Err(_) => {}
            }
        });
    }
}
