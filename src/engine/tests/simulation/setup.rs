//! What a seed turns on: a random mix of limits and features, as data for the model and as YAML for
//! the engine.

use std::time::Duration;

use fastrand::Rng;

use crate::limit::{Algorithm, Quota};
use crate::store::tests::SECOND;

/// What the route `/dear` costs, or is estimated to.
pub const COST: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Global,
    Ip,
    Org,
    IpAndRoute,
    /// A field of the body, on `/dear` alone.
    Field,
    LoginAccountIp,
    LoginAccount,
    LoginIp,
}

/// In the order in which a request meets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Head,
    Body,
    Login,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Local,
    Shared(OnError),
    Leased(OnError),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnError {
    Local,
    Open,
    Closed,
}

/// A limit, or a budget of the login.
#[derive(Clone, Debug)]
pub struct Rule {
    pub name: String,
    pub key: Key,
    pub quota: Quota,
    pub by_cost: bool,
    /// Whether it has `count_if: { status: 401 }`.
    pub counts_failures: bool,
    pub shadow: bool,
    pub wait: Option<Duration>,
    /// Whether it has `fair: ip`.
    pub fair: bool,
    /// The first term.
    pub lockout: Option<Duration>,
    pub store: Store,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub rules: Vec<Rule>,
    /// Whether the answer gives the cost of `/dear`.
    pub settles_cost: bool,
    /// Whether it gives that in its body, and not in a header.
    pub is_cost_in_body: bool,
    pub max_in_flight: Option<u64>,
    pub is_upstream_fair: bool,
    pub reloads: usize,
}

fn one_in(random: &mut Rng, chances: u8) -> bool {
    random.u8(..chances) == 0
}

impl Store {
    fn any(random: &mut Rng) -> Store {
        if random.bool() {
            return Store::Local;
        }
        Store::Shared(
            random
                .choice([OnError::Local, OnError::Open, OnError::Closed])
                .unwrap(),
        )
    }

    pub fn on_error(self) -> Option<OnError> {
        match self {
            Store::Local => None,
            Store::Shared(on_error) | Store::Leased(on_error) => Some(on_error),
        }
    }

    fn yaml(self) -> String {
        match self {
            Store::Local => "store: local".to_owned(),
            Store::Shared(on_error) => {
                format!("store: shared, on_store_error: {on_error:?}").to_lowercase()
            }
            Store::Leased(on_error) => {
                format!("store: leased, on_store_error: {on_error:?}").to_lowercase()
            }
        }
    }
}

impl Rule {
    fn plain(name: &str, key: Key, quota: Quota, store: Store) -> Rule {
        let name = name.to_owned();
        Rule {
            name,
            key,
            quota,
            by_cost: false,
            counts_failures: false,
            shadow: false,
            wait: None,
            fair: false,
            lockout: None,
            store,
        }
    }

    fn any(name: &str, random: &mut Rng) -> Rule {
        use Algorithm::{Concurrency, FixedWindow, SlidingLog, SlidingWindow, TokenBucket};
        let key = random
            .choice([
                Key::Global,
                Key::Ip,
                Key::Ip,
                Key::Org,
                Key::IpAndRoute,
                Key::Field,
            ])
            .unwrap();
        let algorithms = [
            TokenBucket,
            TokenBucket,
            SlidingWindow,
            SlidingLog,
            FixedWindow,
            Concurrency,
        ];
        let algorithm = random.choice(algorithms).unwrap();
        let count = random.u64(COST..8);
        let capacity = if algorithm == TokenBucket {
            random.u64(COST..8)
        } else {
            count
        };
        let quota = Quota::new(algorithm, count, random.u32(1..4) * SECOND, capacity).unwrap();

        let mut rule = Rule::plain(name, key, quota, Store::any(random));
        rule.by_cost = random.bool();
        rule.counts_failures = algorithm != Concurrency && one_in(random, 4);
        rule.shadow = one_in(random, 6);
        if one_in(random, 3) {
            rule.wait = Some(random.u32(1..3) * SECOND);
        }
        if algorithm != Concurrency && key != Key::Global && one_in(random, 5) {
            rule.lockout = Some(SECOND);
        }
        rule.fair = matches!(algorithm, TokenBucket | Concurrency)
            && rule.lockout.is_none()
            && one_in(random, 3);
        rule
    }

    /// Large enough for a batch to be checked out.
    fn leased(random: &mut Rng) -> Rule {
        let quota = Quota::token_bucket(random.u64(2..5), SECOND, random.u64(10..31)).unwrap();
        Rule {
            fair: random.bool(),
            ..Rule::plain("leased", Key::Global, quota, Store::Leased(OnError::Local))
        }
    }

    fn budgets(random: &mut Rng) -> Vec<Rule> {
        let store = Store::any(random);
        let lockout = random.bool().then_some(SECOND);
        let budgets = [
            ("per_account_ip", Key::LoginAccountIp),
            ("per_account", Key::LoginAccount),
            ("per_ip", Key::LoginIp),
        ];
        let budget = |(field, key)| {
            let quota = Quota::sliding_log(random.u64(1..4), random.u32(2..6) * SECOND).unwrap();
            let lockout = lockout.filter(|_| key != Key::LoginAccount);
            Rule {
                lockout,
                ..Rule::plain(&format!("login.{field}"), key, quota, store)
            }
        };
        budgets.map(budget).into()
    }

    pub fn stage(&self) -> Stage {
        match self.key {
            Key::Global | Key::Ip | Key::Org | Key::IpAndRoute => Stage::Head,
            Key::Field => Stage::Body,
            Key::LoginAccountIp | Key::LoginAccount | Key::LoginIp => Stage::Login,
        }
    }

    /// Its place within a stage and store, as docs/limits.md gives the order.
    pub fn rank(&self) -> u8 {
        match self.key {
            _ if self.by_cost => 3,
            Key::Global => 0,
            Key::Ip | Key::LoginIp => 1,
            _ => 2,
        }
    }

    fn rate(&self) -> String {
        format!("{}/{}s", self.quota.count, self.quota.period().as_secs())
    }

    fn yaml(&self) -> String {
        let key = match self.key {
            Key::Global => "global",
            Key::Ip => "ip",
            Key::Org => "header.X-Org",
            Key::IpAndRoute => "[ip, route]",
            _ => "json.user, routes: dear",
        };
        let rate = self.rate();
        let numbers = match self.quota.algorithm {
            Algorithm::TokenBucket => format!("rate: {rate}, burst: {}", self.quota.capacity),
            Algorithm::Concurrency => format!("concurrency: {}", self.quota.count),
            Algorithm::SlidingLog => format!("rate: {rate}, algorithm: sliding_log"),
            Algorithm::SlidingWindow => format!("rate: {rate}, algorithm: sliding_window"),
            _ => format!("rate: {rate}, algorithm: fixed_window"),
        };
        let mut fields = vec![format!("key: {key}"), numbers, self.store.yaml()];
        if self.by_cost {
            fields.push("unit: cost".into());
        }
        if self.counts_failures {
            fields.push("count_if: { status: 401 }".into());
        }
        if self.fair {
            fields.push("fair: ip".into());
        }
        if self.shadow {
            fields.push("mode: shadow".into());
        }
        if let Some(wait) = self.wait {
            fields.push(format!("wait: {wait:?}"));
        }
        if let Some(term) = self.lockout {
            fields.push(format!("lockout: {{ for: {term:?} }}"));
        }
        format!("  {}: {{ {} }}\n", self.name, fields.join(", "))
    }
}

impl Setup {
    pub fn any(random: &mut Rng) -> Setup {
        let mut rules: Vec<Rule> = (0..random.usize(1..5))
            .map(|at| Rule::any(&format!("l{at}"), random))
            .collect();
        if one_in(random, 6) {
            rules.push(Rule::leased(random));
        }
        if one_in(random, 3) {
            rules.extend(Rule::budgets(random));
        }
        let max_in_flight = one_in(random, 4).then(|| random.u64(1..5));
        Setup {
            rules,
            settles_cost: one_in(random, 3),
            is_cost_in_body: random.bool(),
            max_in_flight,
            is_upstream_fair: random.bool(),
            reloads: 0,
        }
    }

    /// Changes one rule's numbers. The model has no history of rates, so a bucket changes only its
    /// burst.
    pub fn change(&mut self, random: &mut Rng) {
        self.reloads += 1;
        let rule = random.choice(&mut self.rules).unwrap();
        if matches!(rule.store, Store::Leased(_)) {
            return;
        }
        rule.quota.capacity = random.u64(COST..8);
        if rule.quota.algorithm != Algorithm::TokenBucket {
            rule.quota.count = rule.quota.capacity;
        }
    }

    pub fn has(&self, stage: Stage) -> bool {
        self.rules.iter().any(|rule| rule.stage() == stage)
    }

    pub fn yaml(&self) -> String {
        let limits: String = self
            .rules
            .iter()
            .filter(|rule| rule.stage() != Stage::Login)
            .map(Rule::yaml)
            .collect();
        let fair = if self.is_upstream_fair {
            ", fair: ip"
        } else {
            ""
        };
        let cap = self
            .max_in_flight
            .map(|cap| format!("max_in_flight: {cap}{fair}"))
            .unwrap_or_default();
        let cost = if self.settles_cost {
            let place = if self.is_cost_in_body {
                "json.cost"
            } else {
                "header.X-Cost"
            };
            format!("{{ estimate: {COST}, from: {place} }}")
        } else {
            COST.to_string()
        };
        [
            "redis: { url: 'redis://127.0.0.1:1' }",
            &format!("upstreams: {{ app: {{ servers: ['http://127.0.0.1:1'], {cap} }} }}"),
            "secret: 0123456789abcdef0123456789abcdef",
            "routes:",
            &format!("  - {{ name: dear, path: /dear, cost: {cost} }}"),
            &format!(
                "  - {{ name: login, path: /login, methods: POST, {} }}",
                self.login_yaml()
            ),
            "  - { name: rest, path: /* }",
            "limits:",
            &limits,
        ]
        .join("\n")
    }

    fn login_yaml(&self) -> String {
        let budgets: Vec<&Rule> = self
            .rules
            .iter()
            .filter(|rule| rule.stage() == Stage::Login)
            .collect();
        let Some(first) = budgets.first() else {
            return String::new();
        };
        let lockout = first
            .lockout
            .map_or("off".to_owned(), |term| format!("{{ for: {term:?} }}"));
        let rate = |rule: &&Rule| {
            format!(
                "{}: {}, ",
                rule.name.trim_start_matches("login."),
                rule.rate()
            )
        };
        format!(
            "login: {{ account: json.user, success: {{ status: 200 }}, remember: false, per_network: off, \
             {}lockout: {lockout}, {} }}",
            budgets.iter().map(rate).collect::<String>(),
            first.store.yaml()
        )
    }
}
