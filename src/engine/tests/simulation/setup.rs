//! What a seed turns on: a random mix of rules and features, as data for the model and as YAML for
//! the engine.

use std::time::Duration;

use fastrand::Rng;

use super::credentials;
use super::credentials::SECRET;
use super::request::Path;
use super::rule::{COST, Key, Rule, Stage, Store, Unit, one_in, rate, resized};

/// How the use of `/dear` is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metering {
    Fixed,
    CostInHeader,
    CostInBody,
    Tokens,
}

/// What the login's budgets guard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guessed {
    /// A password that Weir does not look at.
    Secret,
    /// One that it knows the place of, and whose repeats count once.
    Password,
    /// A second factor. Each visit comes with a new ticket.
    Code,
}

/// The stores that a run may use.
#[derive(Clone, Copy, PartialEq)]
pub enum Stores {
    Both,
    Memory,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub rules: Vec<Rule>,
    pub metering: Metering,
    pub guessed: Guessed,
    /// Whether `/other` has `buffer_body`.
    pub buffers_body: bool,
    /// Whether `/other` has `auth`, with a service.
    pub has_auth: bool,
    /// The routes that have `challenge: always`.
    pub challenged: Vec<Path>,
    pub max_in_flight: Option<u64>,
    pub is_upstream_fair: bool,
    /// Whether a fair upstream with a `wait` is shared among classes of visitors, and not among addresses.
    pub has_visitors: bool,
    /// The upstream's `wait`.
    pub slot_wait: Option<Duration>,
    /// Whether an upstream with a `wait` has `auto`, in a range of one value so that the model knows the limit.
    pub is_auto: bool,
    pub reloads: usize,
}

impl Setup {
    pub fn any(stores: Stores, random: &mut Rng) -> Setup {
        use Metering::{CostInBody, CostInHeader, Fixed, Tokens};
        let metering = random
            .choice([Fixed, Fixed, CostInHeader, CostInBody, Tokens])
            .unwrap();
        let unit = if metering == Tokens {
            Unit::Tokens
        } else {
            Unit::Cost
        };
        let mut rules: Vec<Rule> = (0..random.usize(1..6))
            .map(|at| Rule::any(&format!("l{at}"), unit, random))
            .collect();
        if stores == Stores::Both && one_in(random, 6) {
            rules.push(Rule::leased(random));
        }
        let mut guessed = Guessed::Secret;
        if random.bool() {
            rules.extend(Rule::budgets(random));
            guessed = random
                // A repeated password is a rare event, so most runs have passwords.
                .choice([
                    Guessed::Secret,
                    Guessed::Password,
                    Guessed::Password,
                    Guessed::Password,
                    Guessed::Code,
                ])
                .unwrap();
        }
        if stores == Stores::Memory {
            rules.iter_mut().for_each(|rule| rule.store = Store::Local);
        }
        // Such a limit is asked again after a sign-in if it has refused, and the engine shows only the last verdict.
        let is_asked_twice = |rule: &Rule| {
            rule.key == Key::Ip
                && rule.shadow
                && (rule.counts_failures || rule.quota.is_concurrency())
        };
        Setup {
            has_auth: random.bool() && !rules.iter().any(is_asked_twice),
            rules,
            metering,
            guessed,
            buffers_body: one_in(random, 4),
            max_in_flight: one_in(random, 4).then(|| random.u64(1..5)),
            is_upstream_fair: random.bool(),
            slot_wait: random
                .bool()
                .then(|| Duration::from_millis(random.u64(100..2_000))),
            is_auto: !one_in(random, 3),
            has_visitors: random.bool(),
            challenged: [Path::Dear, Path::Other, Path::File]
                .into_iter()
                .filter(|_| random.bool())
                .collect(),
            reloads: 0,
        }
    }

    /// Changes one rule's numbers.
    pub fn change(&mut self, random: &mut Rng) {
        self.reloads += 1;
        let rule = random.choice(&mut self.rules).unwrap();
        if !matches!(rule.store, Store::Leased(_)) {
            rule.quota = resized(rule.quota, random.u64(COST..8));
        }
    }

    pub fn has(&self, stage: Stage) -> bool {
        self.rules.iter().any(|rule| rule.stage() == stage)
    }

    /// Whether the upstream has `auto`.
    pub fn has_auto(&self) -> bool {
        self.is_auto && self.max_in_flight.is_some() && self.slot_wait.is_some()
    }

    pub fn has_identities(&self) -> bool {
        self.rules.iter().any(|rule| rule.key.is_identity())
    }

    /// Whether a request may come by a rewrite or an override. It then has two routes, and the model
    /// has one allowance for each rule.
    pub fn allows_disguises(&self) -> bool {
        self.rules.iter().all(|rule| rule.key != Key::IpAndRoute)
    }

    pub fn yaml(&self) -> String {
        let limits = self
            .rules
            .iter()
            .filter(|rule| rule.stage() != Stage::Login);
        let mut limits: String = limits.map(Rule::yaml).collect();
        let fair = if self.is_upstream_fair && self.has_visitors && self.slot_wait.is_some() {
            ", fair: visitor"
        } else if self.is_upstream_fair {
            ", fair: ip"
        } else {
            ""
        };
        let cap = self
            .max_in_flight
            .map(|cap| match self.slot_wait {
                Some(wait) if self.is_auto => {
                    format!("max_in_flight: {{ auto: {{ min: {cap}, max: {cap} }} }}, wait: {wait:?}{fair}")
                }
                Some(wait) => format!("max_in_flight: {cap}, wait: {wait:?}{fair}"),
                None => format!("max_in_flight: {cap}{fair}"),
            })
            .unwrap_or_default();
        let metering = match self.metering {
            Metering::Fixed => format!("cost: {COST}"),
            Metering::CostInHeader => format!("cost: {{ estimate: {COST}, from: header.X-Cost }}"),
            Metering::CostInBody => format!("cost: {{ estimate: {COST}, from: json.cost }}"),
            // The prompt counts as one token.
            Metering::Tokens => format!("llm: {{ max_output: {} }}", COST - 1),
        };
        let auth = if self.has_auth { ", auth: sso" } else { "" };
        let [on_dear, on_other, on_file] = [Path::Dear, Path::Other, Path::File].map(|path| {
            if self.challenged.contains(&path) {
                ", challenge: always"
            } else {
                ""
            }
        });
        let site = concat!(env!("CARGO_MANIFEST_DIR"), "/docs");
        let mut first_step = "";
        if self.guessed == Guessed::Code {
            limits = limits.replace("{ key:", "{ except: { route: password }, key:");
            first_step = "  - { name: password, path: /password, methods: POST, upstream: door, login: { account: json.user, \
                success: { status: 200 }, ticket: header.X-Ticket, per_account_ip: off, per_account: off, per_ip: off, \
                per_network: off } }";
        }
        [
            "redis: { url: 'redis://127.0.0.1:1' }",
            &format!("upstreams: {{ app: {{ servers: ['http://127.0.0.1:1'], {cap} }}, door: 'http://127.0.0.1:1' }}"),
            &format!("secret: {SECRET}"),
            &if self.has_identities() { credentials::yaml(&self.rules) } else { String::new() },
            "auth: { sso: { forward: 'http://127.0.0.1:1' } }",
            "routes:",
            first_step,
            &format!("  - {{ name: dear, path: /dear, upstream: app, {metering}{on_dear} }}"),
            "  - { name: old, path: /old, upstream: app, rewrite: /dear }",
            &format!("  - {{ name: login, path: /login, methods: POST, upstream: app, {} }}", self.login_yaml()),
            &format!("  - {{ name: other, path: /other, upstream: app, max_body: 1MiB, buffer_body: {}{auth}{on_other} }}", self.buffers_body),
            &format!("  - {{ name: site, path: /site/*, strip_prefix: true, files: '{site}', upstream: app{on_file} }}"),
            "  - { name: rest, path: /*, upstream: app }",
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
        let account = match self.guessed {
            Guessed::Secret => "account: json.user",
            Guessed::Password => "account: json.user, password: json.password",
            Guessed::Code => "account: json.ticket, after: password",
        };
        let lockout = first
            .lockout
            .map_or("off".to_owned(), |term| format!("{{ for: {term:?} }}"));
        let budget = |rule: &&Rule| {
            format!(
                "{}: {}, ",
                rule.name.trim_start_matches("login."),
                rate(&rule.quota)
            )
        };
        format!(
            "login: {{ {account}, success: {{ status: 200 }}, remember: false, per_network: off, {}lockout: {lockout}, {} }}",
            budgets.iter().map(budget).collect::<String>(),
            first.store.yaml()
        )
    }
}
