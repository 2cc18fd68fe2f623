//! One random limit or budget, as data for the model and as YAML for the engine.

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
    /// These three skip a request that lacks them.
    Api,
    Tenant,
    User,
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
pub enum Unit {
    Requests,
    Cost,
    Tokens,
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

/// What a plan, a key or a grant gives in place of a rule's own numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    Capacity(u64),
    Unlimited,
}

/// A limit, or a budget of the login.
#[derive(Clone, Debug)]
pub struct Rule {
    pub name: String,
    pub key: Key,
    pub quota: Quota,
    /// For the plan `gold`.
    pub gold: Option<Tier>,
    /// For the API key `k1`.
    pub own: Option<Tier>,
    pub unit: Unit,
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

pub fn one_in(random: &mut Rng, chances: u8) -> bool {
    random.u8(..chances) == 0
}

/// The model has no history of rates, so a bucket changes only its burst.
pub fn resized(mut quota: Quota, capacity: u64) -> Quota {
    quota.capacity = capacity;
    if quota.algorithm != Algorithm::TokenBucket {
        quota.count = capacity;
    }
    quota
}

impl Key {
    pub fn is_identity(self) -> bool {
        matches!(self, Key::Api | Key::Tenant | Key::User)
    }
}

impl Tier {
    pub fn any(random: &mut Rng) -> Tier {
        if one_in(random, 4) {
            Tier::Unlimited
        } else {
            Tier::Capacity(random.u64(COST..8))
        }
    }

    /// `None` is `unlimited`.
    pub fn of(self, rule: &Rule) -> Option<Quota> {
        match self {
            Tier::Capacity(capacity) => Some(resized(rule.quota, capacity)),
            Tier::Unlimited => None,
        }
    }

    pub fn yaml(self, rule: &Rule) -> String {
        self.of(rule).map_or("unlimited".to_owned(), |quota| {
            format!("{{ {} }}", numbers(&quota))
        })
    }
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

    pub fn yaml(self) -> String {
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

pub fn rate(quota: &Quota) -> String {
    format!("{}/{}s", quota.count, quota.period().as_secs())
}

fn numbers(quota: &Quota) -> String {
    match quota.algorithm {
        Algorithm::TokenBucket => format!("rate: {}, burst: {}", rate(quota), quota.capacity),
        Algorithm::Concurrency => format!("concurrency: {}", quota.count),
        _ => format!("rate: {}", rate(quota)),
    }
}

impl Rule {
    fn plain(name: &str, key: Key, quota: Quota, store: Store) -> Rule {
        Rule {
            name: name.to_owned(),
            key,
            quota,
            gold: None,
            own: None,
            unit: Unit::Requests,
            counts_failures: false,
            shadow: false,
            wait: None,
            fair: false,
            lockout: None,
            store,
        }
    }

    /// `dear` is the unit in which `/dear` is metered.
    pub fn any(name: &str, dear: Unit, random: &mut Rng) -> Rule {
        use Algorithm::{Concurrency, FixedWindow, SlidingLog, SlidingWindow, TokenBucket};
        let keys = [
            Key::Global,
            Key::Ip,
            Key::Ip,
            Key::Org,
            Key::IpAndRoute,
            Key::Field,
            Key::Api,
            Key::Tenant,
            Key::User,
        ];
        let key = random.choice(keys).unwrap();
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
        let quota = match algorithm {
            Concurrency => Quota::concurrency(count).unwrap(),
            _ => Quota::new(algorithm, count, random.u32(1..4) * SECOND, capacity).unwrap(),
        };
        let mut rule = Rule::plain(name, key, quota, Store::any(random));
        if random.bool() && (dear == Unit::Cost || algorithm != Concurrency) {
            rule.unit = dear;
        }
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
        if key.is_identity() && !rule.fair {
            rule.gold = random.bool().then(|| Tier::any(random));
            rule.own = (key == Key::Api && random.bool()).then(|| Tier::any(random));
        }
        rule
    }

    /// Large enough for a batch to be checked out.
    pub fn leased(random: &mut Rng) -> Rule {
        let quota = Quota::token_bucket(random.u64(2..5), SECOND, random.u64(10..31)).unwrap();
        Rule {
            fair: random.bool(),
            ..Rule::plain("leased", Key::Global, quota, Store::Leased(OnError::Local))
        }
    }

    pub fn budgets(random: &mut Rng) -> Vec<Rule> {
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
            Key::LoginAccountIp | Key::LoginAccount | Key::LoginIp => Stage::Login,
            Key::Field => Stage::Body,
            _ if self.unit == Unit::Tokens => Stage::Body,
            _ => Stage::Head,
        }
    }

    /// Its place within a stage and store, as docs/limits.md gives the order.
    pub fn rank(&self) -> u8 {
        match self.key {
            _ if self.unit != Unit::Requests => 4,
            Key::Global => 0,
            Key::Ip | Key::LoginIp => 1,
            Key::Api => 2,
            _ => 3,
        }
    }

    /// Whether an operator's name for a client says all about the client's allowance here.
    pub fn is_personal(&self) -> bool {
        (self.key == Key::Ip || self.key.is_identity()) && !self.fair
    }

    pub fn yaml(&self) -> String {
        let key = match self.key {
            Key::Global => "global",
            Key::Ip => "ip",
            Key::Org => "header.X-Org",
            Key::IpAndRoute => "[ip, route]",
            Key::Api => "api_key, missing: skip",
            Key::Tenant => "tenant, missing: skip",
            Key::User => "user, missing: skip",
            _ => "json.user, routes: dear",
        };
        let mut fields = vec![
            format!("key: {key}"),
            numbers(&self.quota),
            self.store.yaml(),
        ];
        match self.quota.algorithm {
            Algorithm::SlidingLog => fields.push("algorithm: sliding_log".into()),
            Algorithm::SlidingWindow => fields.push("algorithm: sliding_window".into()),
            Algorithm::FixedWindow => fields.push("algorithm: fixed_window".into()),
            _ => {}
        }
        if self.unit != Unit::Requests {
            fields.push(format!("unit: {:?}", self.unit).to_lowercase());
        }
        if let Some(gold) = self.gold {
            fields.push(format!("plans: {{ gold: {} }}", gold.yaml(self)));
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
