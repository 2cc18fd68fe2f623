//! Two instances that share Redis sell tokens while things fail around them. After each seed's run, the
//! limits, the stored usage and the bills that go to the access log must all agree.
//!
//! An instance is killed just after it has saved, since what it has not saved is the stated bound.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use http::HeaderMap;
use tempfile::TempDir;

use crate::engine::tests::keys::sha256;
use crate::engine::tests::{Flight, Step, build, call};
use crate::engine::{AllowanceQuery, Engine, EngineState, Settlement, Who};
use crate::limit::Time;
use crate::policy::UpstreamResponse;
use crate::request::Scheme;
use crate::store::tests::{HOUR, MINUTE, SECOND, START, process, runtime};
use crate::store::usage::{Payer, Totals, UsageStorage};
use crate::store::{RedisSettings, RedisStore, Topology};

const STEPS: usize = 60;
const HOLD_LASTS: Duration = Duration::from_secs(24);
const TENANTS: [&str; 2] = ["a", "b"];
const PROMPT: &str = r#"{"model":"m","max_tokens":500,"messages":[]}"#;

struct Instance {
    engine: Engine,
    folder: PathBuf,
    is_disk_full: bool,
    /// The requests in flight: the index of each one's tenant, and the body that it will get.
    live: Vec<(usize, Settlement, String)>,
}

struct Fleet<'s> {
    random: Rng,
    server: &'s process::Redis,
    instances: Vec<Instance>,
    now: Time,
    is_redis_down: bool,
    /// Whether Redis has lost data that the instances have had no chance to put back.
    is_loss_open: bool,
    /// For each tenant, the sum of its bills.
    logged: [Totals; 2],
    history: Vec<String>,
    _folder: TempDir,
}

/// Connects to Redis anew, as a reload that changes `redis` does.
async fn start_engine(
    server: &process::Redis,
    state: Arc<EngineState>,
    folder: &std::path::Path,
    now: Time,
) -> Engine {
    let settings = RedisSettings {
        topology: Topology::Single(server.url()),
        prefix: "weir".into(),
        timeout: MINUTE,
    };
    let backlog = state.redis_backlog.clone();
    let redis = Arc::new(RedisStore::simulated(settings, HOLD_LASTS, backlog));
    redis.probe(now).await;
    state.usage.configure(Some(UsageStorage {
        days: 400,
        folder: Some(folder.join("usage")),
        redis: Some(redis.clone()),
    }));
    let [a, b] = TENANTS.map(sha256);
    let config = format!(
        "redis: {{ url: '{}' }}
api_keys: {{ keys: {{ a: {{ sha256: '{a}' }}, b: {{ sha256: '{b}' }} }} }}
limits:
  tokens: {{ key: tenant, rate: 100000000/month, unit: tokens }}
  spend: {{ key: tenant, rate: 100000000/month, unit: cost }}
  calls: {{ key: tenant, rate: 100000/month }}
routes: [{{ llm: {{ prices: {{ m: {{ input: 3, output: 15 }} }} }} }}]",
        server.url()
    );
    build(&config, state, Some(redis), now)
}

impl Instance {
    fn redis(&self) -> &RedisStore {
        self.engine.redis.as_ref().unwrap()
    }

    /// One round of the daemon's background work.
    async fn maintain(&self, now: Time) {
        self.redis().maintain(now).await;
        let _ = self.engine.state.usage.store(now).await;
        self.engine.state.usage.finish_maintenance().await;
    }

    /// A file in the folder's place makes every write fail.
    fn set_disk_full(&mut self, is_full: bool) {
        let aside = self.folder.with_extension("aside");
        match (self.is_disk_full, is_full) {
            (false, true) => {
                fs::rename(&self.folder, aside).unwrap();
                fs::write(&self.folder, "").unwrap();
            }
            (true, false) => {
                fs::remove_file(&self.folder).unwrap();
                fs::rename(aside, &self.folder).unwrap();
            }
            _ => {}
        }
        self.is_disk_full = is_full;
    }
}

impl<'s> Fleet<'s> {
    async fn new(seed: u64, server: &'s process::Redis) -> Fleet<'s> {
        server.query::<()>("ACL SETUSER default +@all");
        server.query::<()>("FLUSHALL");
        let root = TempDir::new().unwrap();
        let mut instances = Vec::new();
        for name in ["first", "second"] {
            let folder = root.path().join(name);
            fs::create_dir(&folder).unwrap();
            instances.push(Instance {
                engine: start_engine(server, Arc::default(), &folder, START).await,
                folder,
                is_disk_full: false,
                live: Vec::new(),
            });
        }
        Fleet {
            random: Rng::with_seed(seed),
            server,
            instances,
            now: START + HOUR,
            is_redis_down: false,
            is_loss_open: false,
            logged: Default::default(),
            history: Vec::new(),
            _folder: root,
        }
    }

    async fn run(&mut self) {
        // Usage that no disk took and that Redis then loses is gone, so a run has only one of these.
        let can_lose_data = self.random.bool();
        for _ in 0..STEPS {
            self.now = self.now + Duration::from_millis(self.random.u64(1..3_000));
            let index = self.random.usize(..2);
            let event = match self.random.u8(..40) {
                0..3 => self.set_outage(!self.is_redis_down),
                3..5 if can_lose_data => self.lose_data().await,
                3..5 => {
                    let instance = &mut self.instances[index];
                    instance.set_disk_full(!instance.is_disk_full);
                    format!("its disk is full: {}", instance.is_disk_full)
                }
                5 => self.reload(index).await,
                6 | 7 => self.restart(index).await,
                8 => {
                    self.now = self.now + self.random.u32(1..200) * MINUTE;
                    "hours pass".to_owned()
                }
                9..15 => {
                    self.instances[index].maintain(self.now).await;
                    "background work".to_owned()
                }
                15..27 if !self.instances[index].live.is_empty() => self.end(index).await,
                _ => self.arrive(index).await,
            };
            let since = self.now.since(START);
            self.history.push(format!("{since:?} at {index}: {event}"));
        }
        for index in 0..2 {
            self.instances[index].set_disk_full(false);
            self.end_all(index).await;
        }
        self.now = self.now + 2 * HOLD_LASTS;
        self.catch_up().await;
    }

    async fn arrive(&mut self, index: usize) -> String {
        let tenant = self.random.usize(..2);
        let request = call("POST /v1/chat/completions")
            .header("x-api-key", TENANTS[tenant])
            .body(PROMPT);
        let Instance { engine, live, .. } = &mut self.instances[index];
        let mut flight = Flight::new(engine);
        let mut step = request.advance(&mut flight, self.now).await;
        while matches!(step, Step::NeedBody(_)) {
            step = request.advance(&mut flight, self.now).await;
        }
        assert_eq!(step, Step::Forward);
        let (input, output) = (self.random.u64(1..900), self.random.u64(..900));
        let report =
            format!(r#"{{"usage":{{"prompt_tokens":{input},"completion_tokens":{output}}}}}"#);
        let (status, body) = match self.random.u8(..8) {
            0 => (503, "{}".to_owned()),
            1 => (200, r#"{"choices":[{"text":"no usage"}]}"#.to_owned()),
            _ => (200, report),
        };
        let permit = flight.permit();
        permit.sent();
        permit
            .responded(
                &UpstreamResponse::new(status, &HeaderMap::new()),
                Scheme::Http,
                self.now,
            )
            .await;
        let event = format!("{} is admitted, for {status} {body}", TENANTS[tenant]);
        live.push((tenant, permit.detach(self.now), body));
        event
    }

    async fn end(&mut self, index: usize) -> String {
        let live = &mut self.instances[index].live;
        let (tenant, mut settlement, body) = live.remove(self.random.usize(..live.len()));
        settlement.read_chunk(body.as_bytes());
        settlement.finish(self.now).await;
        let bill = settlement.bill.take().unwrap();
        let (sum, charged) = (&mut self.logged[tenant], bill.charged());
        sum.requests += 1;
        sum.errors += u64::from(bill.is_error);
        sum.estimated += u64::from(bill.is_estimated());
        sum.cost += charged.cost;
        sum.input_tokens += charged.input;
        sum.output_tokens += charged.output;
        format!("{} gets {body}", TENANTS[tenant])
    }

    async fn end_all(&mut self, index: usize) {
        while !self.instances[index].live.is_empty() {
            let event = self.end(index).await;
            self.history.push(format!("  at {index}: {event}"));
        }
    }

    fn set_outage(&mut self, is_down: bool) -> String {
        self.is_redis_down = is_down;
        let rules = match is_down {
            true => "-@scripting -@hash -@set -@string",
            false => "+@all",
        };
        self.server
            .query::<()>(&format!("ACL SETUSER default {rules}"));
        format!("Redis is down: {is_down}")
    }

    /// Redis restarts empty, or evicts some of the keys that have an expiry.
    async fn lose_data(&mut self) -> String {
        if std::mem::replace(&mut self.is_loss_open, true) {
            self.catch_up().await;
        }
        if self.random.bool() {
            self.server.query::<()>("FLUSHALL");
            return "Redis is empty".to_owned();
        }
        let mut keys: Vec<String> = self.server.query("KEYS *");
        keys.sort();
        keys.retain(|key| !key.contains("{usage}") && self.random.bool());
        for key in &keys {
            self.server.query::<()>(&format!("DEL {key}"));
        }
        format!("Redis evicts {keys:?}")
    }

    /// Ends any outage, and leaves time for the background work.
    async fn catch_up(&mut self) {
        self.history.push("  both catch up".to_owned());
        self.set_outage(false);
        for _ in 0..3 {
            self.now = self.now + 6 * SECOND;
            for instance in &self.instances {
                instance.maintain(self.now).await;
            }
        }
    }

    async fn reload(&mut self, index: usize) -> String {
        let instance = &mut self.instances[index];
        let state = instance.engine.state.clone();
        instance.engine = start_engine(self.server, state, &instance.folder, self.now).await;
        "a reload".to_owned()
    }

    /// The next process has only what was saved. A killed one never ends its requests.
    async fn restart(&mut self, index: usize) -> String {
        self.instances[index].set_disk_full(false);
        let is_killed = self.random.bool();
        if !is_killed {
            self.end_all(index).await;
        }
        let instance = &mut self.instances[index];
        for (tenant, settlement, _) in instance.live.drain(..) {
            // An error is billed at its head, so it is in usage already.
            if settlement.bill.is_some() {
                self.logged[tenant].requests += 1;
                self.logged[tenant].errors += 1;
            }
            std::mem::forget(settlement);
        }
        let old = instance.engine.state.clone();
        old.usage.store(self.now).await.unwrap();
        old.usage.finish_maintenance().await;
        old.redis_backlog.note_change();
        let state = Arc::<EngineState>::default();
        let saved = old.redis_backlog.export().unwrap();
        state.redis_backlog.import(&saved, self.now);
        instance.engine = start_engine(self.server, state, &instance.folder, self.now).await;
        format!("a restart; killed: {is_killed}")
    }

    /// For each tenant, what the bills add up to and what `instance` says: the totals in usage, and
    /// then the use of each limit.
    async fn books(&self, instance: &Instance) -> Vec<[(Totals, Vec<u64>); 2]> {
        let mut books = Vec::new();
        for (name, logged) in TENANTS.into_iter().zip(self.logged) {
            let usage = &instance.engine.state.usage;
            let stored = usage.totals_of(Payer::Tenant, name, self.now).await;
            let question = AllowanceQuery {
                who: Some(Who::Tenant(name.to_owned())),
                ..AllowanceQuery::default()
            };
            let limits = instance.engine.why(&question, 1, self.now).await;
            let used = limits.iter().map(|limit| limit.used).collect();
            let tokens = logged.input_tokens + logged.output_tokens;
            let due = vec![logged.requests - logged.errors, logged.cost, tokens];
            books.push([(logged, due), (stored.unwrap(), used)]);
        }
        books
    }
}

#[test]
#[ignore = "needs redis-server"]
fn the_limits_the_usage_and_the_log_agree_after_any_fault() {
    let server = process::Redis::start("save ''", &[]);
    runtime().block_on(async {
        for seed in super::seeds(24) {
            let mut fleet = Fleet::new(seed, &server).await;
            fleet.run().await;
            for instance in &fleet.instances {
                for [logged, found] in fleet.books(instance).await {
                    assert_eq!(found, logged, "seed {seed}:\n{}", fleet.history.join("\n"));
                }
            }
        }
    });
}
