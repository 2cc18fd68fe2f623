//! The engine among everything at once: each seed turns on a random mix of features, and drives it
//! with traffic, slow bodies, clients that leave, reloads and Redis outages. [`Audit`] checks the
//! promises after every step.
//!
//! `WEIR_SIMULATION_SEEDS` makes it longer. A failure prints its seed, config and history.

mod audit;
mod ledger;
mod setup;
mod visit;
mod why;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use http::HeaderMap;

use super::{Answer, Call, Engine, Flight, Phase, Refusal, Step, build, is_woken};
use crate::limit::Time;
use crate::request::{Invalid, Scheme};
use crate::store::RedisStore;
use crate::store::tests::{HOUR, START, process, runtime, simulated};
use audit::{Audit, Knowledge, Reply};
use setup::Setup;
use visit::{CLIENTS, Visit};

const STEPS: usize = 150;
/// How many kinds of event are noted in [`Audit::seen`]. Each must come up often, or the run has
/// not tested it.
const KINDS: usize = 12;

/// A request that has not ended.
struct Live<'e> {
    visit: Visit,
    call: Call,
    flight: Flight<'e>,
}

struct World<'e> {
    random: Rng,
    server: &'e process::Redis,
    redis: Arc<RedisStore>,
    engine: &'e Engine,
    /// Requests borrow the engine that admitted them, so each one is kept to the end.
    spare_engines: std::slice::Iter<'e, OnceCell<Engine>>,
    live: Vec<Live<'e>>,
    audit: Audit,
    history: Vec<String>,
}

impl<'e> World<'e> {
    fn new(seed: u64, server: &'e process::Redis, engines: &'e [OnceCell<Engine>]) -> World<'e> {
        server.query::<()>("FLUSHALL");
        server.query::<()>("ACL SETUSER default +@scripting");
        let redis = simulated(server, HOUR);
        let mut random = Rng::with_seed(seed);
        let setup = Setup::any(&mut random);
        let engine = engines[0]
            .get_or_init(|| build(&setup.yaml(), Arc::default(), Some(redis.clone()), START));
        World {
            random,
            server,
            redis,
            engine,
            spare_engines: engines[1..].iter(),
            live: Vec::new(),
            history: vec![setup.yaml()],
            audit: Audit::new(setup, START),
        }
    }

    async fn run(&mut self) {
        for number in 0..STEPS {
            let pause = Duration::from_millis(self.random.u64(..400).saturating_sub(150));
            self.pass_time(self.audit.now + pause).await;
            match self.random.u8(..44) {
                0 => self.reload().await,
                1 => self.toggle_outage().await,
                2 => self.sweep().await,
                3..22 if !self.live.is_empty() => {
                    let index = self.random.usize(..self.live.len());
                    self.move_on(index).await;
                }
                _ => self.arrive(number).await,
            }
            let most_keys = (CLIENTS * CLIENTS) as usize;
            assert!(
                self.engine
                    .tables()
                    .all(|(_, table)| table.keys() <= most_keys),
                "respellings made keys"
            );
        }
        self.check_for_leaks().await;
    }

    fn note(&mut self, event: String) {
        self.history
            .push(format!("{:?}: {event}", self.audit.now.since(START)));
    }

    /// Retries each waiter when it is woken or due, as the proxy does, up to `end`.
    async fn pass_time(&mut self, end: Time) {
        loop {
            if let Some(index) = self.live.iter().position(|live| is_woken(&live.flight)) {
                self.advance(index).await;
                continue;
            }
            let due =
                self.live
                    .iter()
                    .enumerate()
                    .filter_map(|(index, live)| match live.flight.step() {
                        Step::Wait(until) => Some((until, index)),
                        _ => None,
                    });
            let next = due.min().filter(|(until, _)| *until <= end);
            if next.is_none_or(|(until, _)| until > self.audit.now) {
                for live in self
                    .live
                    .iter()
                    .filter(|live| matches!(live.flight.step(), Step::Wait(_)))
                {
                    self.audit.still_waits(&live.visit);
                }
            }
            let Some((until, index)) = next else { break };
            self.audit.now = self.audit.now.max(until);
            self.advance(index).await;
        }
        self.audit.now = end;
    }

    async fn arrive(&mut self, number: usize) {
        let visit = Visit::any(number, &self.audit.setup, self.audit.now, &mut self.random);
        let call = visit.call(&mut self.random);
        // With nothing else under way, what `why` says of the address is what its request gets.
        let is_alone =
            self.live.is_empty() && visit.path == visit::Path::Other && !self.audit.is_redis_down;
        if is_alone && why::foresees_a_refusal(self.engine, call.ip, self.audit.now).await {
            self.live.push(Live {
                visit,
                call,
                flight: Flight::new(self.engine),
            });
            self.advance(0).await;
            let is_admitted =
                |live: &Live<'_>| matches!(live.flight.phase, Some(Phase::Admitted(_)));
            assert!(
                !self.live.iter().any(is_admitted),
                "`why` said that it would be refused"
            );
            return;
        }
        self.live.push(Live {
            visit,
            call,
            flight: Flight::new(self.engine),
        });
        self.advance(self.live.len() - 1).await;
    }

    /// One pass of the engine over the request at `index`.
    async fn advance(&mut self, index: usize) {
        let now = self.audit.now;
        let knowledge = self
            .random
            .choice([Knowledge::Fresh, Knowledge::Remembered])
            .unwrap();
        if knowledge == Knowledge::Fresh {
            self.redis.forget_refusals();
        }
        let mut live = self.live.remove(index);
        let step = live.call.advance(&mut live.flight, now).await;
        self.redis.quiet().await;
        let verdicts: Vec<_> = live.flight.verdicts().copied().collect();
        if matches!(step, Step::Refuse(Refusal::Limited { .. })) && knowledge == Knowledge::Fresh {
            why::explains(self.engine, &verdicts, now).await;
        }
        let readings: Vec<_> = verdicts
            .iter()
            .map(|verdict| (&verdict.limit.name, verdict.reading))
            .collect();
        let Visit {
            number,
            client,
            path,
            ..
        } = live.visit;
        self.note(format!(
            "#{number} from {client} to {path:?}: {step:?} {readings:?}"
        ));
        self.audit
            .pass(&mut live.visit, &step, &verdicts, knowledge);
        if let Some(Phase::NeedsBody(needing)) = &mut live.flight.phase {
            needing.step_aside();
        }
        if !matches!(step, Step::Refuse(_)) {
            self.live.insert(index, live);
        }
    }

    /// The client or the upstream does the next thing for the request at `index`.
    async fn move_on(&mut self, index: usize) {
        let leaves = self.random.u8(..5) == 0;
        match self.live[index].flight.step() {
            Step::NeedBody(_) if !leaves => self.advance(index).await,
            Step::Wait(_) if !leaves => {}
            _ => self.end(index).await,
        }
    }

    async fn end(&mut self, index: usize) {
        let now = self.audit.now;
        let Live {
            mut visit, flight, ..
        } = self.live.remove(index);
        match flight.phase.unwrap() {
            Phase::Waiting(waiting) => {
                waiting.leave(now).await;
                self.audit.not_forwarded(&mut visit, None);
                self.audit.seen.insert("a waiter that leaves");
            }
            Phase::NeedsBody(needing) => {
                needing
                    .refuse(Refusal::Invalid(Invalid::new(408, "")), now)
                    .await;
                self.audit.not_forwarded(&mut visit, Some(408));
            }
            Phase::Admitted(mut permit) => {
                let reply = self.any_reply();
                self.note(format!("#{} gets {reply:?}", visit.number));
                if !matches!(reply, Reply::NeverSent) {
                    permit.sent();
                }
                if let Reply::Status(status, cost) = reply {
                    let headers = HeaderMap::from_iter(
                        cost.map(|cost| ("x-cost".parse().unwrap(), cost.into())),
                    );
                    permit
                        .answered(&Answer::new(status, &headers), Scheme::Http, now)
                        .await;
                    let body = serde_json::json!({ "cost": cost }).to_string();
                    let (start, rest) = body.as_bytes().split_at(self.random.usize(..body.len()));
                    permit.observe(start);
                    // An answer that takes long leaves its permit behind.
                    if self.random.bool() {
                        let mut retained = permit.retain();
                        retained.observe(rest);
                        retained.free(now).await;
                    }
                    permit.observe(rest);
                }
                permit.finish(now).await;
                self.audit.ended(&mut visit, reply);
            }
            Phase::Refused(_) => unreachable!("it ended when it was refused"),
        }
        self.note(format!("#{} ends", visit.number));
    }

    fn any_reply(&mut self) -> Reply {
        let cost = self.random.bool().then(|| self.random.u64(..6));
        match self.random.u8(..10) {
            0 => Reply::NeverSent,
            1 => Reply::HungUp,
            2 => Reply::Status(502, None),
            3..7 => Reply::Status(401, cost),
            _ => Reply::Status(200, cost),
        }
    }

    async fn reload(&mut self) {
        self.audit.setup.change(&mut self.random);
        let yaml = self.audit.setup.yaml();
        let (state, redis) = (self.engine.state.clone(), Some(self.redis.clone()));
        self.engine = self
            .spare_engines
            .next()
            .unwrap()
            .get_or_init(|| build(&yaml, state, redis, self.audit.now));
        self.redis.forget_refusals();
        self.note(format!("a reload\n{yaml}"));
    }

    async fn toggle_outage(&mut self) {
        self.audit.toggle_outage();
        let sign = if self.audit.is_redis_down { '-' } else { '+' };
        self.server
            .query::<()>(&format!("ACL SETUSER default {sign}@scripting"));
        self.redis.probe(self.audit.now).await;
        self.redis.pay_debts(self.audit.now).await;
        self.note(format!("Redis is down: {}", self.audit.is_redis_down));
    }

    async fn sweep(&mut self) {
        self.engine.sweep(self.audit.now);
        self.redis
            .return_leases(self.audit.now, self.audit.now)
            .await;
    }

    async fn check_for_leaks(&mut self) {
        while !self.live.is_empty() {
            self.end(0).await;
        }
        // A lockout is remembered for a day after its end.
        for _ in 0..32 {
            self.engine.sweep(self.audit.now + 72 * HOUR);
        }
        for (limit, table) in self.engine.tables() {
            let waiters = self.engine.state.queues.depth(table.id());
            assert_eq!((table.keys(), waiters), (0, 0), "a leak in {}", limit.name);
        }
    }
}

#[test]
fn the_promises_hold() {
    let seeds = std::env::var("WEIR_SIMULATION_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    let server = process::Redis::start("save ''", &[]);
    let runtime = runtime();
    let mut seen = BTreeMap::<&str, u64>::new();
    for seed in 0..seeds {
        let engines: Vec<OnceCell<Engine>> = (0..=STEPS).map(|_| OnceCell::new()).collect();
        let mut world = World::new(seed, &server, &engines);
        let outcome = runtime.block_on(AssertUnwindSafe(world.run()).catch_unwind());
        assert!(
            outcome.is_ok(),
            "seed {seed}:\n{}",
            world.history.join("\n")
        );
        for kind in &world.audit.seen {
            *seen.entry(kind).or_default() += 1;
        }
    }
    assert_eq!(
        seen.values().filter(|count| **count >= seeds / 20).count(),
        KINDS,
        "{seen:?}"
    );
}
