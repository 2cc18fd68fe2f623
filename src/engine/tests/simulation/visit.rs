//! One random request, and what the model knows of it.

use std::net::Ipv6Addr;
use std::time::Duration;

use fastrand::Rng;

use super::ledger::Claim;
use super::setup::{COST, Key, Rule, Setup, Stage};
use crate::engine::tests::{Call, call};
use crate::limit::Time;

/// How many addresses there are, and as many organisations and users.
pub const CLIENTS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Dear,
    Login,
    Other,
}

#[derive(Debug)]
pub struct Visit {
    /// Counts up in order of arrival.
    pub number: usize,
    pub arrived: Time,
    pub client: u32,
    org: Option<u32>,
    user: u32,
    pub path: Path,
    /// The config that it arrived under.
    pub setup: Setup,
    pub has_body: bool,
    /// The rules by address that it paid before its body was read.
    pub paid: Vec<usize>,
    pub holds: Vec<Claim>,
    /// Since when it has been waiting.
    pub waiting_since: Option<Time>,
    /// Its number among all who have waited.
    pub ticket: Option<usize>,
}

impl Visit {
    pub fn any(number: usize, setup: &Setup, now: Time, random: &mut Rng) -> Visit {
        Visit {
            number,
            arrived: now,
            client: random.u32(..CLIENTS),
            org: random.bool().then(|| random.u32(..CLIENTS)),
            user: random.u32(..CLIENTS),
            path: random
                .choice([Path::Dear, Path::Login, Path::Other])
                .unwrap(),
            setup: setup.clone(),
            has_body: false,
            paid: Vec::new(),
            holds: Vec::new(),
            waiting_since: None,
            ticket: None,
        }
    }

    /// The request, under any of the spellings of its address and route.
    pub fn call(&self, random: &mut Rng) -> Call {
        let path = match self.path {
            Path::Dear => random.choice(["/dear", "/DEAR/", "//d%65ar;x"]).unwrap(),
            Path::Login => "/login",
            Path::Other => "/other",
        };
        let mut request = call(&format!("POST {path}"))
            .header("content-type", "application/json")
            .body(format!(r#"{{"user":"u{}"}}"#, self.user));
        request.ip = Ipv6Addr::new(
            0x2001,
            0xdb8,
            0,
            self.client as u16,
            0,
            0,
            0,
            random.u16(..),
        )
        .into();
        match self.org {
            Some(org) => request.header("x-org", &org.to_string()),
            None => request,
        }
    }

    /// Its rank in a queue that is served by arrival.
    pub fn order(&self) -> (Time, usize) {
        (self.arrived, self.ticket.unwrap_or(usize::MAX))
    }

    /// The indexes of the rules that cover it.
    pub fn rules(&self) -> Vec<usize> {
        let covers = |rule: &Rule| match rule.stage() {
            Stage::Head => true,
            Stage::Body => self.path == Path::Dear,
            Stage::Login => self.path == Path::Login,
        };
        (0..self.setup.rules.len())
            .filter(|&index| covers(&self.setup.rules[index]))
            .collect()
    }

    pub fn needs_body(&self) -> bool {
        match self.path {
            Path::Dear => self.setup.has(Stage::Body),
            Path::Login => self.setup.has(Stage::Login),
            Path::Other => false,
        }
    }

    /// Whose allowance it draws on.
    pub fn whose(&self, rule: &Rule) -> String {
        let Visit {
            client, user, path, ..
        } = self;
        match (rule.key, self.org) {
            (Key::Global, _) => String::new(),
            (Key::Org, Some(org)) => format!("org {org}"),
            (Key::Org | Key::Ip | Key::LoginIp, _) => format!("address {client}"),
            (Key::IpAndRoute, _) => format!("address {client} on {path:?}"),
            (Key::Field | Key::LoginAccount, _) => format!("user {user}"),
            (Key::LoginAccountIp, _) => format!("user {user} from {client}"),
        }
    }

    pub fn units(&self, rule: &Rule) -> u64 {
        if rule.by_cost && self.path == Path::Dear {
            COST
        } else {
            1
        }
    }

    pub fn is_cost_settled(&self, rule: &Rule) -> bool {
        rule.by_cost && self.path == Path::Dear && self.setup.settles_cost
    }

    /// Whether the rule's units stay held while the upstream has the request.
    pub fn awaits_answer(&self, rule: &Rule) -> bool {
        rule.quota.is_concurrency()
            || rule.counts_failures
            || rule.stage() == Stage::Login
            || self.is_cost_settled(rule)
    }

    /// How much longer it may wait for the rule.
    pub fn patience(&self, rule: &Rule, now: Time) -> Duration {
        rule.wait
            .map_or(Duration::ZERO, |wait| (self.arrived + wait).since(now))
    }
}
