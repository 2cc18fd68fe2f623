//! One seed's run: the engine, its clients and its surroundings, each doing something at random.

mod upstream;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use http::HeaderMap;

use super::audit::{Audit, Grant, Knowledge, Reply};
use super::credentials;
use super::credentials::Holder;
use super::request::{CLIENTS, PATHS, Path, Visit};
use super::rule::Tier;
use super::setup::{Guessed, Setup, Stores};
use super::{decide, why};
use crate::engine::tests::{Call, Flight, Step, build, is_woken};
use crate::engine::{Engine, EngineState, Phase, Refusal, Verdict};
use crate::limit::Time;
use crate::policy::UpstreamResponse;
use crate::request::{Invalid, Scheme};
use crate::store::RedisStore;
use crate::store::tests::{HOUR, SECOND, START, process, simulated};

pub const STEPS: usize = 150;

/// Puts an event into words. That is only done for a run that fails.
type Event<'e> = Box<dyn Fn() -> String + 'e>;

/// A request that has not ended.
struct Live<'e> {
    visit: Visit,
    call: Call,
    flight: Flight<'e>,
}

pub struct World<'e> {
    random: Rng,
    redis: Option<(&'e process::Redis, Arc<RedisStore>)>,
    engine: &'e Engine,
    /// Requests borrow the engine that admitted them, so each one is kept to the end.
    spare_engines: std::slice::Iter<'e, OnceCell<Engine>>,
    live: Vec<Live<'e>>,
    pub audit: Audit,
    /// Those who have had a request decided. Until then `why` knows nothing of a token.
    introduced: Vec<Holder>,
    history: Vec<(Time, Event<'e>)>,
}

fn engine_for(
    setup: &Setup,
    state: Arc<EngineState>,
    redis: Option<&(&process::Redis, Arc<RedisStore>)>,
    now: Time,
) -> Engine {
    let redis = redis.map(|(_, store)| store.clone());
    Engine {
        key_service: Some(credentials::key_service()),
        auth_service: Some(credentials::auth_service()),
        ..build(&setup.yaml(), state, redis, now)
    }
}

impl<'e> World<'e> {
    pub async fn new(
        seed: u64,
        server: Option<&'e process::Redis>,
        engines: &'e [OnceCell<Engine>],
    ) -> World<'e> {
        let redis = server.map(|server| {
            server.query::<()>("FLUSHALL");
            server.query::<()>("ACL SETUSER default +@scripting");
            (server, simulated(server, HOUR))
        });
        let mut random = Rng::with_seed(seed);
        let stores = if redis.is_some() {
            Stores::Both
        } else {
            Stores::Memory
        };
        let setup = Setup::any(stores, &mut random);
        let state = Arc::<EngineState>::default();
        if setup.has_identities() {
            credentials::introduce(state.clone()).await;
        }
        let mut world = World {
            random,
            engine: engines[0].get_or_init(|| engine_for(&setup, state, redis.as_ref(), START)),
            redis,
            spare_engines: engines[1..].iter(),
            live: Vec::new(),
            introduced: vec![Holder::Nobody],
            history: Vec::new(),
            audit: Audit::new(setup, START),
        };
        world.note_setup();
        world
    }

    pub fn history(&self) -> String {
        let line =
            |(at, event): &(Time, Event<'_>)| format!("{:?}: {}\n", at.since(START), event());
        self.history.iter().map(line).collect()
    }

    pub async fn run(&mut self) {
        for number in 0..STEPS {
            let pause = Duration::from_millis(self.random.u64(..400).saturating_sub(150));
            self.pass_time(self.audit.now + pause).await;
            match self.random.u8(..50) {
                0 => self.reload().await,
                1 => self.toggle_outage().await,
                2 => self.sweep().await,
                3..5 => self.grant(),
                5..24 if !self.live.is_empty() => {
                    let index = self.random.usize(..self.live.len());
                    self.move_on(index).await;
                }
                46 => self.hand_over_capacity(),
                47.. if !self.live.is_empty() => {
                    let index = self.random.usize(..self.live.len());
                    self.stream(index);
                }
                _ => self.arrive(number).await,
            }
            let most_keys = (CLIENTS * CLIENTS.max(PATHS)) as usize;
            assert!(
                self.engine
                    .tables()
                    .all(|(_, table)| table.keys() <= most_keys),
                "respellings made keys"
            );
        }
        self.check_for_leaks().await;
    }

    fn note(&mut self, event: impl Fn() -> String + 'e) {
        self.history.push((self.audit.now, Box::new(event)));
    }

    fn note_setup(&mut self) {
        let setup = self.audit.setup.clone();
        self.note(move || format!("the config is\n{}", setup.yaml()));
    }

    fn forget_refusals(&self) {
        if let Some((_, redis)) = &self.redis {
            redis.forget_refusals();
        }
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
        if visit.path == Path::Login && visit.setup.guessed == Guessed::Code {
            self.hand_out_ticket(&call, number).await;
        }
        if visit.setup.challenged.contains(&visit.path) {
            decide::never_skips_a_challenge(self.engine, &call, self.audit.now).await;
            self.audit.seen.insert("a decision that meets a challenge");
        }
        let can_ask = !self.audit.is_redis_down && self.introduced.contains(&visit.holder);
        if can_ask {
            why::shows_true_use(self.engine, &mut self.audit, &visit).await;
        }
        // With nothing else under way, what `why` says of a client is what its request gets.
        let is_alone = can_ask && self.live.is_empty() && !visit.is_challenged();
        let (mut foreseen, mut is_doomed) = (Vec::new(), false);
        if is_alone {
            self.forget_refusals();
            foreseen = why::foresee(self.engine, &self.audit, &visit).await;
            is_doomed = visit.path == Path::Other
                && why::foresees_a_refusal(self.engine, call.ip, self.audit.now).await;
        }
        if foreseen.iter().any(|usage| usage.reading.refused.is_some()) {
            self.audit.seen.insert("a refusal that `why` has foreseen");
        }
        let mut flight = Flight::new(self.engine);
        flight.ignores_real_time = visit.needs_sign_in();
        self.live.push(Live {
            visit,
            call,
            flight,
        });
        let (step, verdicts) = self.advance(self.live.len() - 1).await;
        assert!(
            !is_doomed || step != Step::Forward,
            "`why` said that it would be refused"
        );
        why::has_foreseen(&foreseen, &verdicts);
    }

    /// Takes the client of `second_step` through the first, which gives it `ticket`.
    async fn hand_out_ticket(&mut self, second_step: &Call, ticket: usize) {
        let now = self.audit.now;
        let mut first_step = Call {
            method: "POST".into(),
            target: "/password".into(),
            ..second_step.clone()
        };
        first_step.headers.remove("x-http-method-override");
        let mut flight = Flight::new(self.engine);
        while first_step.advance(&mut flight, now).await != Step::Forward {}
        let headers = HeaderMap::from_iter([("x-ticket".parse().unwrap(), ticket.into())]);
        flight.permit().sent();
        flight
            .permit()
            .responded(&UpstreamResponse::new(200, &headers), Scheme::Http, now)
            .await;
        flight.permit().finish(now).await;
        self.audit.seen.insert("a ticket");
    }

    /// Gives some client other numbers for a while.
    fn grant(&mut self) {
        let setup = self.audit.setup.clone();
        let index = self.random.usize(..setup.rules.len());
        let rule = &setup.rules[index];
        let visit = Visit::any(0, &setup, self.audit.now, &mut self.random);
        let Some(who) = visit.who(rule).filter(|_| rule.is_personal()) else {
            return;
        };
        let (tier, span) = (Tier::any(&mut self.random), self.random.u32(1..4) * SECOND);
        let limit = self
            .engine
            .policy
            .limits
            .iter()
            .find(|limit| limit.name == rule.name)
            .unwrap();
        self.engine
            .grant(&who, limit, tier.of(rule), span, None, self.audit.now)
            .unwrap();
        self.audit.grants.push(Grant {
            who: who.clone(),
            rule: index,
            tier,
            until: self.audit.now + span,
        });
        self.note(move || format!("{who:?} is granted {tier:?} in {} for {span:?}", limit.name));
    }

    /// One pass of the engine over the request at `index`.
    async fn advance(&mut self, index: usize) -> (Step, Vec<Verdict<'e>>) {
        let now = self.audit.now;
        let knowledge = self
            .random
            .choice([Knowledge::Fresh, Knowledge::Remembered])
            .unwrap();
        if knowledge == Knowledge::Fresh {
            self.forget_refusals();
        }
        let mut live = self.live.remove(index);
        let step = live.call.advance(&mut live.flight, now).await;
        if let Some((_, redis)) = &self.redis {
            redis.quiet().await;
        }
        let verdicts: Vec<_> = live.flight.verdicts().copied().collect();
        if matches!(step, Step::Refuse(Refusal::Limited { .. })) && knowledge == Knowledge::Fresh {
            why::explains(self.engine, &verdicts, now).await;
        }
        let Visit {
            number,
            client,
            holder,
            path,
            is_disguised,
            ..
        } = live.visit;
        let (noted, seen) = (step.clone(), verdicts.clone());
        self.note(move || {
            let readings: Vec<_> = seen.iter().map(|verdict| (&verdict.limit.name, verdict.reading)).collect();
            let disguise = if is_disguised { " in disguise" } else { "" };
            format!("#{number} from {client} as {holder:?} to {path:?}{disguise}: {noted:?} {readings:?}")
        });
        if matches!(step, Step::Forward | Step::Refuse(_)) && !self.introduced.contains(&holder) {
            self.introduced.push(holder);
        }
        let has_met_service = live.flight.info().identity.sign_in.is_some()
            || matches!(step, Step::Refuse(Refusal::NotSignedIn(_)));
        if live.visit.is_challenged() {
            self.audit
                .challenged(&live.visit, &step, &verdicts, has_met_service);
        } else if live.visit.needs_sign_in() && has_met_service {
            self.audit
                .sign_in(&mut live.visit, &step, &verdicts, knowledge);
        } else {
            self.audit
                .pass(&mut live.visit, &step, &verdicts, knowledge);
        }
        if let Some(Phase::NeedsBody(needing)) = &mut live.flight.phase {
            needing.step_aside();
        }
        if !matches!(step, Step::Refuse(_)) {
            self.live.insert(index, live);
        }
        (step, verdicts)
    }

    /// The client or the upstream does the next thing for the request at `index`.
    async fn move_on(&mut self, index: usize) {
        let leaves = self.random.u8(..5) == 0;
        match self.live[index].flight.step() {
            Step::NeedBody(_) if !leaves => drop(self.advance(index).await),
            Step::Wait(_) if !leaves => {}
            _ => self.end(index).await,
        }
    }

    async fn end(&mut self, index: usize) {
        let now = self.audit.now;
        let Live {
            mut visit, flight, ..
        } = self.live.remove(index);
        let number = visit.number;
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
                self.note(move || format!("#{number} gets {reply:?}"));
                if !matches!(reply, Reply::NeverSent) {
                    permit.sent();
                }
                let mut body = String::new();
                if let Reply::Status(status, cost) = reply {
                    let headers = HeaderMap::from_iter(
                        cost.map(|cost| ("x-cost".parse().unwrap(), cost.into())),
                    );
                    permit
                        .responded(&UpstreamResponse::new(status, &headers), Scheme::Http, now)
                        .await;
                    body = cost.map_or("{}".to_owned(), |cost| {
                        let (input, output) = (cost - cost / 2, cost / 2);
                        format!(r#"{{"cost":{cost},"usage":{{"prompt_tokens":{input},"completion_tokens":{output}}}}}"#)
                    });
                }
                let mut settlement = permit.detach(now);
                let (start, rest) = body.as_bytes().split_at(self.random.usize(..=body.len()));
                settlement.read_chunk(start);
                settlement.read_chunk(rest);
                settlement.finish(now).await;
                self.audit.ended(&mut visit, reply);
            }
            Phase::Refused(_) => unreachable!("it ended when it was refused"),
        }
        self.note(move || format!("#{number} ends"));
    }

    async fn reload(&mut self) {
        Rc::make_mut(&mut self.audit.setup).change(&mut self.random);
        let state = self.engine.state.clone();
        let next = engine_for(
            &self.audit.setup,
            state,
            self.redis.as_ref(),
            self.audit.now,
        );
        self.engine = self.spare_engines.next().unwrap().get_or_init(|| next);
        self.forget_refusals();
        self.note_setup();
    }

    async fn toggle_outage(&mut self) {
        let Some((server, redis)) = self.redis.clone() else {
            return;
        };
        self.audit.toggle_outage();
        let is_down = self.audit.is_redis_down;
        let sign = if is_down { '-' } else { '+' };
        server.query::<()>(&format!("ACL SETUSER default {sign}@scripting"));
        redis.probe(self.audit.now).await;
        redis.send_pending_settlements(self.audit.now).await;
        self.note(move || format!("Redis is down: {is_down}"));
    }

    async fn sweep(&mut self) {
        self.engine.sweep(self.audit.now);
        if let Some((_, redis)) = &self.redis {
            redis.return_leases(self.audit.now, self.audit.now).await;
        }
    }

    async fn check_for_leaks(&mut self) {
        while !self.live.is_empty() {
            self.end(0).await;
        }
        if let Some(report) = self.engine.state.in_flight.report("app", self.audit.now) {
            assert_eq!(
                (report.in_flight, report.waiting),
                (0, 0),
                "a leak in the upstream"
            );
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
