//! Random configs, traffic, hang-ups, reloads and Redis outages, held to the promises by a model
//! that shares no code with the engine. `WEIR_SIMULATION_SEEDS` makes it longer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use http::HeaderMap;

use super::{Answer, Call, Engine, Flight, Refusal, Step, build, call};
use crate::limit::{Algorithm, Quota, Time};
use crate::request::Scheme;
use crate::store::RedisStore;
use crate::store::tests::model::Model;
use crate::store::tests::{HOUR, SECOND, START, process, runtime, simulated};

const STEPS: usize = 150;
const CLIENTS: u32 = 3;
const COST: u64 = 2;
/// Run every time. In these, a reload shrinks a limit under its holds, and settling them reaches
/// the cap on debt.
const RARE_SEEDS: [u64; 2] = [1_992, 2_360];

#[derive(Clone, Copy)]
struct Rule {
    key: &'static str,
    quota: Quota,
    by_cost: bool,
    counts_failures: bool,
    shadow: bool,
    /// The `on_store_error` of a limit that is in Redis.
    in_redis: Option<&'static str>,
}

/// A rule, whose allowance it is, and whether it is the stand-in that is used during an outage.
type Allowance = (usize, String, bool);

#[derive(Default)]
struct Book {
    spent: Model,
    held: u64,
}

/// What the model expects of one request.
#[derive(Debug, PartialEq)]
enum Expected {
    Forward(Vec<(Allowance, u64)>),
    /// With the wait of each limit that refuses; `None` where only holds fill it.
    Limited {
        waits: Vec<Option<Duration>>,
        in_redis: bool,
    },
    StoreDown,
}

fn any_rule(random: &mut Rng) -> Rule {
    let algorithm = Algorithm::from_code(*random.choice(&[1, 1, 2, 3, 4, 6]).unwrap()).unwrap();
    let count = random.u64(COST..8);
    let capacity = if algorithm == Algorithm::TokenBucket {
        random.u64(COST..8)
    } else {
        count
    };
    Rule {
        key: random
            .choice(["global", "ip", "header.X-Org", "[ip, route]"])
            .unwrap(),
        quota: Quota::new(algorithm, count, random.u32(1..4) * SECOND, capacity).unwrap(),
        by_cost: random.bool(),
        counts_failures: algorithm != Algorithm::Concurrency && random.u8(..4) == 0,
        shadow: random.u8(..6) == 0,
        in_redis: random
            .choice([
                None,
                None,
                None,
                Some("local"),
                Some("open"),
                Some("closed"),
            ])
            .unwrap(),
    }
}

fn config(rules: &[Rule]) -> String {
    let limit = |(index, rule): (usize, &Rule)| {
        let rate = format!(
            "rate: {}/{}s",
            rule.quota.count,
            rule.quota.period().as_secs()
        );
        let numbers = match rule.quota.algorithm {
            Algorithm::TokenBucket => format!("{rate}, burst: {}", rule.quota.capacity),
            Algorithm::Concurrency => format!("concurrency: {}", rule.quota.count),
            Algorithm::SlidingLog => format!("{rate}, algorithm: sliding_log"),
            Algorithm::SlidingWindow => format!("{rate}, algorithm: sliding_window"),
            _ => format!("{rate}, algorithm: fixed_window"),
        };
        let options = [
            (rule.by_cost, ", unit: cost"),
            (rule.counts_failures, ", count_if: { status: 401 }"),
            (rule.shadow, ", mode: shadow"),
        ];
        let options: String = options
            .into_iter()
            .filter(|(on, _)| *on)
            .map(|(_, text)| text)
            .collect();
        let store = rule.in_redis.map_or("store: local".to_owned(), |policy| {
            format!("on_store_error: {policy}")
        });
        format!(
            "  l{index}: {{ key: {}, {numbers}{options}, {store} }}\n",
            rule.key
        )
    };
    let limits: String = rules.iter().enumerate().map(limit).collect();
    format!(
        "redis: {{ url: 'redis://127.0.0.1:1' }}\nroutes: [{{ path: /dear, cost: {COST} }}, {{ path: /* }}]\nlimits:\n{limits}"
    )
}

struct World {
    rules: Vec<Rule>,
    books: HashMap<Allowance, Book>,
    is_down: bool,
    now: Time,
}

impl World {
    /// Memory is judged before Redis, and a refusal there leaves Redis unasked.
    fn expect(&mut self, client: u32, org: Option<u32>, is_dear: bool) -> Expected {
        let mut charged = Vec::new();
        for in_redis in [false, true] {
            let stage = self
                .rules
                .iter()
                .enumerate()
                .filter(|(_, rule)| rule.in_redis.is_some() == in_redis);
            let falls_back = in_redis && self.is_down;
            if falls_back
                && stage
                    .clone()
                    .any(|(_, rule)| rule.in_redis == Some("closed") && !rule.shadow)
            {
                return Expected::StoreDown;
            }
            let mut waits = Vec::new();
            for (index, rule) in
                stage.filter(|(_, rule)| !falls_back || rule.in_redis == Some("local"))
            {
                let whose = match (rule.key, org) {
                    ("global", _) => String::new(),
                    ("header.X-Org", Some(org)) => format!("org {org}"),
                    ("[ip, route]", _) => format!("{client} {is_dear}"),
                    _ => client.to_string(),
                };
                let (allowance, units) = (
                    (index, whose, falls_back),
                    if rule.by_cost && is_dear { COST } else { 1 },
                );
                let book = self.books.entry(allowance.clone()).or_default();
                if book.spent.fits(&rule.quota, units + book.held, self.now) {
                    charged.push((allowance, units));
                } else if !rule.shadow {
                    let wait = book
                        .spent
                        .free_at(&rule.quota, units, self.now)
                        .since(self.now);
                    waits.push((!wait.is_zero()).then_some(wait));
                }
            }
            if !waits.is_empty() {
                return Expected::Limited { waits, in_redis };
            }
        }
        Expected::Forward(charged)
    }

    fn is_held(&self, (index, ..): &Allowance) -> bool {
        self.rules[*index].counts_failures || self.rules[*index].quota.is_concurrency()
    }

    fn forward(&mut self, charged: &[(Allowance, u64)]) {
        for (allowance, units) in charged {
            let (is_held, book) = (
                self.is_held(allowance),
                self.books.get_mut(allowance).unwrap(),
            );
            if is_held {
                book.held += units
            } else {
                book.spent.0.push((self.now, *units))
            }
        }
    }

    /// A hold in Redis cannot be ended during an outage, and here lasts longer than the run.
    fn end(&mut self, charged: &[(Allowance, u64)], then: &[Rule], counts: bool) {
        for (allowance, units) in charged {
            let rule = self.rules[allowance.0];
            let in_redis = rule.in_redis.is_some() && !allowance.2;
            if self.is_held(allowance) && !(self.is_down && in_redis) {
                let book = self.books.get_mut(allowance).unwrap();
                book.held -= units;
                if counts && rule.counts_failures {
                    // Redis is told the numbers that the request was admitted under.
                    let quota = if in_redis {
                        then[allowance.0].quota
                    } else {
                        rule.quota
                    };
                    book.spent.settle(&quota, *units, self.now);
                }
            }
        }
    }
}

/// The same client, route and key under any of their spellings.
fn any_request(random: &mut Rng) -> (Call, u32, Option<u32>, bool) {
    let (client, org, is_dear) = (
        random.u32(..CLIENTS),
        random.bool().then(|| random.u32(..CLIENTS)),
        random.bool(),
    );
    let path = if is_dear {
        random.choice(["/dear", "/DEAR/", "//d%65ar;x"]).unwrap()
    } else {
        "/other"
    };
    let mut request = call(&format!("GET {path}"));
    request.ip =
        std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, client as u16, 0, 0, 0, random.u16(..)).into();
    (
        org.into_iter().fold(request, |request, org| {
            request.header("x-org", &org.to_string())
        }),
        client,
        org,
        is_dear,
    )
}

async fn simulate(seed: u64, server: &process::Redis, redis: Arc<RedisStore>) -> [usize; 3] {
    let random = &mut Rng::with_seed(seed);
    let rules = (0..random.usize(1..5)).map(|_| any_rule(random)).collect();
    let mut world = World {
        rules,
        books: HashMap::new(),
        is_down: false,
        now: START,
    };
    // Requests in flight borrow the engine that admitted them, so each one is kept to the end.
    let engines: Vec<std::cell::OnceCell<Engine>> =
        (0..=STEPS).map(|_| std::cell::OnceCell::new()).collect();
    let mut engine = engines[STEPS].get_or_init(|| {
        build(
            &config(&world.rules),
            Arc::default(),
            Some(redis.clone()),
            START,
        )
    });
    let mut in_flight: Vec<(Flight<'_>, Vec<_>, Vec<Rule>)> = Vec::new();
    let mut seen = [0; 3];
    for slot in &engines[..STEPS] {
        world.now = world.now + Duration::from_millis(random.u64(..400).saturating_sub(150));
        let now = world.now;
        match random.u8(..40) {
            0 => {
                // The model has no history of rates, so a bucket keeps its rate and changes its
                // burst.
                let quota = &mut random.choice(world.rules.iter_mut()).unwrap().quota;
                quota.capacity = random.u64(COST..8);
                quota.count = if quota.algorithm == Algorithm::TokenBucket {
                    quota.count
                } else {
                    quota.capacity
                };
                redis.reset(&[], now).await.unwrap();
                let state = engine.state.clone();
                engine = slot
                    .get_or_init(|| build(&config(&world.rules), state, Some(redis.clone()), now));
            }
            1 => {
                world.is_down = !world.is_down;
                server.query::<()>(if world.is_down {
                    "ACL SETUSER default -@scripting"
                } else {
                    "ACL SETUSER default +@scripting"
                });
                redis.probe(now).await;
            }
            2 => engine.sweep(now),
            3..16 if !in_flight.is_empty() => {
                let (mut admission, charged, then) =
                    in_flight.swap_remove(random.usize(..in_flight.len()));
                let status = random.choice([None, Some(200), Some(401)]).unwrap();
                if let Some(status) = status {
                    admission
                        .permit()
                        .answered(
                            &Answer {
                                status,
                                headers: &HeaderMap::new(),
                                judgement: None,
                            },
                            Scheme::Http,
                            now,
                        )
                        .await;
                }
                admission.permit().finish(now).await;
                world.end(&charged, &then, status != Some(200));
            }
            _ => {
                let (request, client, org, is_dear) = any_request(random);
                let (mut admission, asks_redis) = (Flight::new(engine), random.bool());
                if asks_redis {
                    redis.reset(&[], now).await.unwrap();
                }
                match (
                    world.expect(client, org, is_dear),
                    request.advance(&mut admission, now).await,
                ) {
                    (Expected::Forward(charged), Step::Forward) => {
                        world.forward(&charged);
                        admission.permit().sent();
                        in_flight.push((admission, charged, world.rules.clone()));
                        seen[0] += 1;
                    }
                    (
                        Expected::Limited { waits, in_redis },
                        Step::Refuse(Refusal::Limited {
                            retry_after: Some(wait),
                        }),
                    ) => {
                        let longest = waits
                            .into_iter()
                            .map(|wait| wait.unwrap_or(SECOND))
                            .max()
                            .unwrap();
                        // A refusal that is repeated from memory has not heard of what was spent
                        // since.
                        let may_be_short = in_redis && !asks_redis;
                        assert!(
                            wait == longest || (may_be_short && wait < longest),
                            "seed {seed}: {wait:?}, not {longest:?}"
                        );
                        seen[1] += 1;
                    }
                    // It waits for holds, and then leaves.
                    (Expected::Limited { waits, .. }, Step::Wait(_))
                        if waits.iter().all(Option::is_none) => {}
                    (Expected::StoreDown, Step::Refuse(Refusal::StoreDown)) => seen[2] += 1,
                    (expected, step) => {
                        panic!(
                            "seed {seed}: {step:?}, but the model has {expected:?}\n{}",
                            config(&world.rules)
                        )
                    }
                }
            }
        }
        assert!(
            engine
                .tables()
                .all(|(_, table)| table.keys() <= 2 * CLIENTS as usize),
            "seed {seed}: respellings made keys"
        );
    }
    for (admission, ..) in &mut in_flight {
        admission.permit().finish(world.now).await;
    }
    (0..32).for_each(|_| engine.sweep(world.now + HOUR));
    assert!(
        engine
            .tables()
            .all(|(_, table)| table.keys() == 0 && engine.state.queues.depth(table.id()) == 0),
        "seed {seed}: a leak"
    );
    seen
}

#[test]
fn the_promises_hold() {
    let seeds = std::env::var("WEIR_SIMULATION_SEEDS").map_or(150, |seeds| seeds.parse().unwrap());
    let (server, runtime) = (process::Redis::start("save ''", &[]), runtime());
    let mut seen = [0; 3];
    for seed in (0..seeds).chain(RARE_SEEDS) {
        server.query::<()>("FLUSHALL");
        server.query::<()>("ACL SETUSER default +@scripting");
        let counts = runtime.block_on(simulate(seed, &server, simulated(&server, HOUR)));
        seen = [0, 1, 2].map(|kind| seen[kind] + counts[kind]);
    }
    assert!(
        seen.iter().all(|count| *count as u64 > seeds),
        "forwarded, limited and 503: {seen:?}"
    );
}
