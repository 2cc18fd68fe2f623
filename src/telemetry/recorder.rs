//! Records each finished request in the metrics, the access log and the list of heaviest clients.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use prometheus::{Histogram, IntCounter};
use tracing::warn;

use super::Telemetry;
use crate::config::{Access, Settings};
use crate::engine::{Admission, Refusal, Verdict};
use crate::limit::Time;
use crate::policy::{Judgement, Policy};
use crate::request::Head;

/// Logins in a row with one result, from a config's start, that suggest a wrong `success`. Real
/// users mistype, so never failing takes longer to be suspect.
const SUSPECT_FAILURES: u64 = 30;
const SUSPECT_SUCCESSES: u64 = 100;

/// What became of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allowed,
    Delayed,
    Refused,
    Blocked,
    Denied,
    Unauthenticated,
    Invalid,
    NoRoute,
    Shed,
    Unavailable,
    /// The client left before there was a decision.
    Abandoned,
}

/// What one limit decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Allowed,
    /// Allowed, at or past `warn_at`.
    Soft,
    Refused,
    ShadowRefused,
}

/// What is known of a request when it has ended.
pub struct Finished<'a, 'e> {
    pub id: &'a str,
    pub ip: std::net::IpAddr,
    pub head: Head<'a>,
    pub admission: &'a Admission<'e>,
    pub outcome: Outcome,
    /// `None` if the client left before any answer.
    pub status: Option<u16>,
    pub started: Time,
    pub delay: Duration,
    pub duration: Duration,
}

/// The counters of one config, looked up once.
pub struct Recorder {
    telemetry: Arc<Telemetry>,
    /// One for each route, and a last for requests that have none.
    routes: Vec<RouteCounters>,
    decisions: Vec<[IntCounter; 4]>,
    access: Access,
    /// Nothing can read the heaviest clients without an admin listener.
    tracks_top: bool,
}

struct RouteCounters {
    name: String,
    /// Made on first use, so that a route has only the series that it needs.
    requests: [OnceLock<IntCounter>; Outcome::Abandoned as usize + 1],
    duration: OnceLock<Histogram>,
    logins: Option<[IntCounter; 3]>,
    /// Successes and failures since this config took effect.
    judged: [AtomicU64; 2],
}

impl Outcome {
    pub fn word(self) -> &'static str {
        match self {
            Outcome::Allowed => "allowed",
            Outcome::Delayed => "delayed",
            Outcome::Refused => "refused",
            Outcome::Blocked => "blocked",
            Outcome::Denied => "denied",
            Outcome::Unauthenticated => "unauthenticated",
            Outcome::Invalid => "invalid",
            Outcome::NoRoute => "no_route",
            Outcome::Shed => "shed",
            Outcome::Unavailable => "unavailable",
            Outcome::Abandoned => "abandoned",
        }
    }

    pub fn is_forwarded(self) -> bool {
        matches!(self, Outcome::Allowed | Outcome::Delayed)
    }

    pub fn of(refusal: &Refusal) -> Outcome {
        match refusal {
            Refusal::Limited { .. } => Outcome::Refused,
            Refusal::Invalid(_) => Outcome::Invalid,
            Refusal::NoRoute => Outcome::NoRoute,
            Refusal::Denied(_) => Outcome::Denied,
            Refusal::Blocked => Outcome::Blocked,
            Refusal::Unauthenticated => Outcome::Unauthenticated,
            Refusal::Shed => Outcome::Shed,
            Refusal::StoreDown | Refusal::Full(_) => Outcome::Unavailable,
        }
    }
}

impl Decision {
    const WORDS: [&str; 4] = ["allowed", "soft", "refused", "shadow_refused"];

    /// `None` where the limit had room, but the request was not forwarded and so not charged.
    pub fn of(verdict: &Verdict<'_>, outcome: Outcome) -> Option<Decision> {
        match verdict.reading.refused {
            Some(_) if verdict.limit.shadow => Some(Decision::ShadowRefused),
            Some(_) => (outcome == Outcome::Refused).then_some(Decision::Refused),
            None => outcome.is_forwarded().then(|| {
                if verdict.warns() {
                    Decision::Soft
                } else {
                    Decision::Allowed
                }
            }),
        }
    }
}

impl Recorder {
    pub fn new(telemetry: Arc<Telemetry>, policy: &Policy, settings: &Settings) -> Recorder {
        let metrics = &telemetry.metrics;
        for upstream in &settings.upstreams {
            metrics.upstream_errors.with_label_values(&[&upstream.name]);
        }
        let route = |(name, is_login): (&str, bool)| RouteCounters {
            name: name.to_owned(),
            requests: Default::default(),
            duration: OnceLock::new(),
            logins: is_login.then(|| {
                Judgement::ALL
                    .map(|result| metrics.logins.with_label_values(&[name, result.word()]))
            }),
            judged: Default::default(),
        };
        let routes = policy
            .routes
            .iter()
            .map(|route| (route.name.as_str(), route.login.is_some()))
            .chain([("", false)]);
        let decisions = |name: &str| {
            Decision::WORDS.map(|outcome| metrics.decisions.with_label_values(&[name, outcome]))
        };
        Recorder {
            routes: routes.map(route).collect(),
            decisions: policy
                .limits
                .iter()
                .map(|limit| decisions(&limit.name))
                .collect(),
            access: settings.log.access,
            tracks_top: settings.admin.is_some(),
            telemetry,
        }
    }

    pub fn record(&self, request: &Finished<'_, '_>) {
        let Finished {
            admission, outcome, ..
        } = *request;
        let metrics = &self.telemetry.metrics;
        let route = &self.routes[admission.route_index().unwrap_or(self.routes.len() - 1)];
        route.requests[outcome as usize]
            .get_or_init(|| {
                metrics
                    .requests
                    .with_label_values(&[&route.name, outcome.word()])
            })
            .inc();
        if outcome.is_forwarded() {
            route
                .duration
                .get_or_init(|| metrics.duration.with_label_values(&[&route.name]))
                .observe(request.duration.as_secs_f64());
        }
        let mut shadowed = false;
        for verdict in admission.verdicts() {
            if let Some(decision) = Decision::of(&verdict, outcome) {
                self.decisions[verdict.index][decision as usize].inc();
                shadowed |= decision == Decision::ShadowRefused;
            }
        }
        if let Some(judgement) = admission.judgement() {
            route.count_login(judgement);
        }
        if self.tracks_top {
            self.telemetry.top.count(request);
        }
        let turned_away = !outcome.is_forwarded() && outcome != Outcome::Abandoned;
        match self.access {
            Access::All => self.telemetry.access.write(request),
            Access::Refused if turned_away || shadowed => self.telemetry.access.sample(request),
            _ => {}
        }
    }

    /// How often the limit at `index` has made `decision`, since the process started.
    pub fn decisions(&self, index: usize, decision: Decision) -> u64 {
        self.decisions[index][decision as usize].get()
    }

    /// How many attempts on the route at `index` were judged so, since the process started.
    pub fn logins(&self, index: usize, judgement: Judgement) -> u64 {
        self.routes[index]
            .logins
            .as_ref()
            .map_or(0, |counters| counters[judgement as usize].get())
    }
}

impl RouteCounters {
    fn count_login(&self, judgement: Judgement) {
        self.logins
            .iter()
            .for_each(|counters| counters[judgement as usize].inc());
        let [successes, failures] = &self.judged;
        let name = &self.name;
        match judgement {
            Judgement::Success
                if successes.fetch_add(1, Relaxed) + 1 == SUSPECT_SUCCESSES
                    && failures.load(Relaxed) == 0 =>
            {
                warn!(
                    "all {SUSPECT_SUCCESSES} logins on the route `{name}` matched `success`. If a wrong password gets the same \
                 answer, nothing is protected"
                )
            }
            Judgement::Failure
                if failures.fetch_add(1, Relaxed) + 1 == SUSPECT_FAILURES
                    && successes.load(Relaxed) == 0 =>
            {
                warn!(
                    "none of {SUSPECT_FAILURES} logins on the route `{name}` matched `success`. If some had the right \
                 password, `success` is wrong and those users will be locked out"
                )
            }
            _ => {}
        }
    }
}
