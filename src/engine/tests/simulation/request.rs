//! One random request, and what the model knows of it.

use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::credentials::{Holder, SESSION};
use super::ledger::Claim;
use super::rule::{COST, Key, Rule, Stage, Unit};
use super::setup::{Metering, Setup};
use crate::engine::Who;
use crate::engine::tests::{Call, call};
use crate::limit::Time;
use crate::policy::{Secret, StoredCookie, VisitorCookie};

/// How many addresses there are, and as many organisations and users.
pub const CLIENTS: u32 = 3;
/// How many kinds of [`Path`] there are.
pub const PATHS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Dear,
    Login,
    Other,
    /// A file, on a route that also has the upstream.
    File,
}

#[derive(Debug)]
pub struct Visit {
    /// Counts up in order of arrival.
    pub number: usize,
    pub arrived: Time,
    pub client: u32,
    org: Option<u32>,
    user: u32,
    password: u32,
    pub holder: Holder,
    pub path: Path,
    /// Whether it gets there by a rewrite or by an override of its method.
    pub is_disguised: bool,
    /// Whether its password is known to be wrong. That is settled when it first reaches the login.
    pub is_repeat: Option<bool>,
    /// The config that it arrived under.
    pub setup: Rc<Setup>,
    pub has_body: bool,
    /// Whether the sign-on service would let it in.
    pub has_session: bool,
    /// Whether the sign-on service has been asked about it.
    pub has_met_service: bool,
    /// The rules by address that it paid before it signed in, or before its body was read.
    pub paid: Vec<usize>,
    pub holds: Vec<Claim>,
    /// Whether it has a slot at the upstream.
    pub has_slot: bool,
    /// Since when it has been waiting.
    pub waiting_since: Option<Time>,
    /// Its number among all who have waited.
    pub ticket: Option<usize>,
}

/// One of the many that a client has.
pub fn address(client: u32, host: u16) -> IpAddr {
    Ipv6Addr::new(0x2001, 0xdb8, 0, client as u16, 0, 0, 0, host).into()
}

impl Visit {
    pub fn any(number: usize, setup: &Rc<Setup>, now: Time, random: &mut Rng) -> Visit {
        Visit {
            number,
            arrived: now,
            client: random.u32(..CLIENTS),
            org: random.bool().then(|| random.u32(..CLIENTS)),
            user: random.u32(..CLIENTS),
            password: (random.u32(..6) == 0).into(),
            holder: if setup.has_identities() {
                Holder::any(random)
            } else {
                Holder::Nobody
            },
            is_repeat: None,
            is_disguised: setup.allows_disguises() && random.bool(),
            path: match random.u8(..10) {
                0..3 => Path::Dear,
                3..6 => Path::Login,
                6..9 => Path::Other,
                _ => Path::File,
            },
            setup: setup.clone(),
            has_body: false,
            has_session: random.u8(..4) > 0,
            has_met_service: false,
            paid: Vec::new(),
            holds: Vec::new(),
            has_slot: false,
            waiting_since: None,
            ticket: None,
        }
    }

    /// The request, under any of the spellings of its address and route.
    pub fn call(&self, random: &mut Rng) -> Call {
        let is_disguised = self.is_disguised;
        let request = match self.path {
            Path::Dear if is_disguised => call("POST /old"),
            Path::Dear => call(
                random
                    .choice(["POST /dear", "POST /DEAR/", "POST //d%65ar;x"])
                    .unwrap(),
            ),
            Path::Login if is_disguised => {
                call("PUT /login").header("x-http-method-override", "POST")
            }
            Path::Login => call("POST /login"),
            Path::Other => call("POST /other"),
            Path::File => call("GET /site/status-page.png"),
        };
        let Visit {
            user,
            password,
            number,
            ..
        } = self;
        let body = format!(r#"{{"user":"u{user}","password":"p{password}","ticket":"{number}"}}"#);
        let mut request = self
            .holder
            .sign(request)
            .header("content-type", "application/json")
            .body(body);
        // Client 0 is a returning visitor, and client 1 a new one.
        if let Some(&issued) = [Time::EPOCH, self.arrived].get(self.client as usize) {
            let contents = VisitorCookie {
                id: self.client.into(),
                issued,
                account: None,
                has_waited: false,
            };
            let cookie = StoredCookie {
                contents,
                renewed: self.arrived,
            }
            .encode(&Secret::new("test"));
            request = request.header("cookie", &format!("weir_visitor={cookie}"));
        }
        if self.has_session {
            request = request.header(SESSION, "1");
        }
        request.ip = address(self.client, random.u16(..));
        match self.org {
            Some(org) => request.header("x-org", &org.to_string()),
            None => request,
        }
    }

    /// Its account, address and password.
    pub fn guess(&self) -> [u32; 3] {
        [self.user, self.client, self.password]
    }

    /// Its client, as an operator would name it for `rule`.
    pub fn who(&self, rule: &Rule) -> Option<Who> {
        match rule.key {
            Key::Ip => Some(Who::Ip(address(self.client, 0).into())),
            key => self.holder.name(key),
        }
    }

    /// Its rank in a queue that is served by arrival.
    pub fn order(&self) -> (Time, usize) {
        (self.arrived, self.ticket.unwrap_or(usize::MAX))
    }

    /// The indexes of the rules that cover it.
    pub fn rules(&self) -> Vec<usize> {
        let covers = |rule: &Rule| match rule.stage() {
            _ if rule.key.is_identity() && self.who(rule).is_none() => false,
            Stage::Head => true,
            Stage::Body => self.path == Path::Dear,
            Stage::Login => self.path == Path::Login,
        };
        (0..self.setup.rules.len())
            .filter(|&index| covers(&self.setup.rules[index]))
            .collect()
    }

    /// Whether it is a stranger's request on a route with `challenge: always`. Only client 2 has no cookie.
    pub fn is_challenged(&self) -> bool {
        self.setup.challenged.contains(&self.path)
            && self.client == 2
            && self.holder == Holder::Nobody
    }

    /// Whether it has still to sign in. Until then it meets only the limits by address.
    pub fn needs_sign_in(&self) -> bool {
        self.path == Path::Other && self.setup.has_auth && !self.has_met_service
    }

    /// Whether it has caused work for which its address pays, even if it is not forwarded.
    pub fn has_caused_work(&self) -> bool {
        self.has_body || self.has_met_service
    }

    pub fn needs_body(&self) -> bool {
        match self.path {
            Path::Dear => self.setup.has(Stage::Body) || self.setup.metering == Metering::Tokens,
            Path::Login => self.setup.has(Stage::Login),
            Path::Other => self.setup.buffers_body,
            Path::File => false,
        }
    }

    /// Whose allowance it draws on.
    pub fn whose(&self, rule: &Rule) -> String {
        let Visit {
            client, user, path, ..
        } = self;
        match (rule.key, self.org) {
            (Key::Global, _) => String::new(),
            (Key::Api | Key::Tenant | Key::User, _) => format!("{:?}", self.who(rule)),
            (Key::Org, Some(org)) => format!("org {org}"),
            (Key::Org | Key::Ip | Key::LoginIp, _) => format!("address {client}"),
            (Key::IpAndRoute, _) => format!("address {client} on {path:?}"),
            (Key::Field | Key::LoginAccount, _) => format!("user {user}"),
            (Key::LoginAccountIp, _) => format!("user {user} from {client}"),
        }
    }

    pub fn units(&self, rule: &Rule) -> u64 {
        if rule.unit != Unit::Requests && self.path == Path::Dear {
            COST
        } else {
            1
        }
    }

    pub fn is_cost_settled(&self, rule: &Rule) -> bool {
        rule.unit != Unit::Requests
            && self.path == Path::Dear
            && self.setup.metering != Metering::Fixed
    }

    /// Whether the rule's units stay held while the upstream has the request.
    pub fn awaits_response(&self, rule: &Rule) -> bool {
        rule.quota.is_concurrency()
            || rule.counts_failures
            || rule.stage() == Stage::Login
            || self.is_cost_settled(rule)
    }

    /// How much longer it may wait for the rule.
    pub fn max_wait(&self, rule: &Rule, now: Time) -> Duration {
        rule.wait
            .map_or(Duration::ZERO, |wait| (self.arrived + wait).since(now))
    }
}
