//! Records each finished request in the metrics, the access log and the list of heaviest clients.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use prometheus::{Histogram, IntCounter};
use strum::VariantNames;
use tracing::warn;

use super::access_line::{Line, line};
use super::limit_event_detector::{self, Deferred, LimitNotices};
use super::per_second_totals::Series;
use super::{Access, Outcome, Record, Telemetry};
use crate::engine::{Capacity, Refusal, Verdict};
use crate::limit::Time;
use crate::policy::{Bill, Class, Limit, LoginResult, Policy, Route};

/// Logins in a row with one result, from a config's start, that suggest a wrong `success`. Real
/// users mistype, so never failing takes longer to be suspect.
const SUSPECT_FAILURES: u64 = 30;
const SUSPECT_SUCCESSES: u64 = 100;

/// What one limit decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Allowed,
    /// Allowed, at or past `warn_at`.
    Soft,
    Refused,
    ShadowRefused,
}

/// The counters of one config, looked up once.
pub struct Recorder {
    telemetry: Arc<Telemetry>,
    /// The counters of each route, and last those of requests that have no route.
    routes: Vec<RouteCounters>,
    decisions: Vec<[IntCounter; 4]>,
    /// For each limit that is fair.
    over_share: Vec<Option<IntCounter>>,
    /// For each limit that can make events, the number that tells its notices apart.
    limit_ids: Vec<Option<u64>>,
    /// The requests that were refused and served, for each [`Class`] that the config can tell.
    classes: Vec<[IntCounter; 2]>,
    access: Access,
    tracks_top: bool,
}

/// What is left to record of a request whose response goes on.
pub struct OpenRecord {
    telemetry: Arc<Telemetry>,
    requests: IntCounter,
    duration: Histogram,
    started: Time,
    request_id: String,
    /// `None` if the request is not logged.
    line: Option<Line<'static>>,
    model: Option<ModelCounters>,
    notices: Vec<Deferred>,
}

/// The counters of a route to a model.
#[derive(Clone)]
struct ModelCounters {
    input_tokens: IntCounter,
    output_tokens: IntCounter,
    estimated: IntCounter,
}

struct RouteCounters {
    name: String,
    /// Made on first use, so that a route has only the series that it needs.
    requests: [OnceLock<IntCounter>; Outcome::Abandoned as usize + 1],
    /// By the first digit of the status.
    responses: [OnceLock<IntCounter>; 10],
    duration: OnceLock<Histogram>,
    logins: Option<[IntCounter; 3]>,
    model: OnceLock<ModelCounters>,
    /// Its upstream's, if that is fair.
    over_share: Option<IntCounter>,
    /// Successes and failures since this config took effect.
    judged: [AtomicU64; 2],
}

impl Decision {
    const WORDS: [&str; 4] = ["allowed", "soft", "refused", "shadow_refused"];

    /// `None` where the limit had room, but the request was not forwarded and so not charged.
    pub fn of(verdict: &Verdict<'_>, outcome: Outcome) -> Option<Decision> {
        match verdict.reading.refused {
            Some(_) if verdict.limit.shadow => Some(Decision::ShadowRefused),
            Some(_) => outcome.is_refusal().then_some(Decision::Refused),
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
    /// `tracks_top` says whether to keep the list of heaviest clients, and to notice events.
    pub fn new(
        telemetry: Arc<Telemetry>,
        policy: &Policy,
        upstreams: &[Capacity],
        access: Access,
        tracks_top: bool,
    ) -> Recorder {
        let metrics = &telemetry.metrics;
        for upstream in upstreams {
            metrics
                .upstream_errors
                .with_label_values(&[&upstream.upstream]);
        }
        let route = |route: Option<&Route>| {
            let name = route.map_or("", |route| &route.name);
            let is_login = route.is_some_and(|route| route.login.is_some());
            let upstream = route.and_then(|route| upstreams.get(route.upstream()?));
            let fair = upstream.filter(|upstream| upstream.fair.is_some());
            RouteCounters {
                name: name.to_owned(),
                requests: Default::default(),
                responses: Default::default(),
                duration: OnceLock::new(),
                model: OnceLock::new(),
                logins: is_login.then(|| {
                    LoginResult::ALL
                        .map(|result| metrics.logins.with_label_values(&[name, result.word()]))
                }),
                over_share: fair.map(|upstream| {
                    metrics
                        .over_share
                        .with_label_values(&["", &upstream.upstream])
                }),
                judged: Default::default(),
            }
        };
        let routes = policy.routes.iter().map(Some).chain([None]);
        let over_share = |limit: &Limit| {
            limit
                .fair
                .as_ref()
                .map(|_| metrics.over_share.with_label_values(&[&limit.name, ""]))
        };
        let decisions = |name: &str| {
            Decision::WORDS.map(|outcome| metrics.decisions.with_label_values(&[name, outcome]))
        };
        let class_count = match policy.visitors {
            Some(_) => Class::COUNT,
            None => usize::from(policy.api_keys.is_some() || policy.jwt.is_some()),
        };
        let class_counters = |&class: &&'static str| {
            [(false, "refused"), (true, "served")].map(|(is_served, result)| {
                let counter = metrics.classes.with_label_values(&[class, result]);
                telemetry
                    .sampler
                    .watch(Series::Class { class, is_served }, &counter);
                counter
            })
        };
        let limit_id = |limit| limit_event_detector::limit_id(limit).filter(|_| tracks_top);
        Recorder {
            limit_ids: policy.limits.iter().map(limit_id).collect(),
            classes: Class::VARIANTS[..class_count]
                .iter()
                .map(class_counters)
                .collect(),
            routes: routes.map(route).collect(),
            decisions: policy
                .limits
                .iter()
                .map(|limit| decisions(&limit.name))
                .collect(),
            over_share: policy.limits.iter().map(over_share).collect(),
            access,
            tracks_top,
            telemetry,
        }
    }

    pub fn record(&self, request: &Record<'_>) {
        let route = self.route(request);
        self.requests(route, request.outcome).inc();
        if request.outcome.is_forwarded() {
            self.duration(route).observe(request.duration.as_secs_f64());
        }
        if let Some(bill) = request
            .info
            .bill
            .as_ref()
            .filter(|bill| bill.model.is_some())
        {
            self.model(route).count(bill);
        }
        if self.count_decisions(route, request) {
            self.telemetry
                .access
                .write(line(request, route.name(request)));
        }
    }

    /// For a forwarded request whose response goes on. What was decided is counted now, and the rest
    /// at its end.
    pub fn open(&self, request: &Record<'_>) -> OpenRecord {
        let route = self.route(request);
        let is_logged = self.count_decisions(route, request);
        let verdicts = request.info.verdicts.iter().filter(|_| request.info.is_llm);
        let notices = verdicts.filter_map(|verdict| {
            Some(LimitNotices::defer(
                request,
                verdict,
                self.limit_ids[verdict.index]?,
            ))
        });
        OpenRecord {
            notices: notices.flatten().collect(),
            telemetry: self.telemetry.clone(),
            requests: self.requests(route, request.outcome).clone(),
            duration: self.duration(route).clone(),
            started: request.started,
            request_id: request.id.to_owned(),
            model: request.info.is_llm.then(|| self.model(route).clone()),
            line: is_logged.then(|| line(request, route.name(request)).into_owned()),
        }
    }

    pub fn telemetry(&self) -> &Telemetry {
        &self.telemetry
    }

    fn route(&self, request: &Record<'_>) -> &RouteCounters {
        &self.routes[request
            .info
            .route
            .map_or(self.routes.len() - 1, |found| found.route)]
    }

    fn requests<'a>(&self, route: &'a RouteCounters, outcome: Outcome) -> &'a IntCounter {
        let all = &self.telemetry.metrics.requests;
        route.requests[outcome as usize].get_or_init(|| {
            let counter = all.with_label_values(&[&route.name, outcome.word()]);
            let route = route.name.clone();
            self.telemetry
                .sampler
                .watch(Series::Requests { route, outcome }, &counter);
            counter
        })
    }

    fn model<'a>(&self, route: &'a RouteCounters) -> &'a ModelCounters {
        let metrics = &self.telemetry.metrics;
        route.model.get_or_init(|| ModelCounters {
            input_tokens: metrics.tokens.with_label_values(&[&route.name, "input"]),
            output_tokens: metrics.tokens.with_label_values(&[&route.name, "output"]),
            estimated: metrics.estimated.with_label_values(&[&route.name]),
        })
    }

    fn duration<'a>(&self, route: &'a RouteCounters) -> &'a Histogram {
        route.duration.get_or_init(|| {
            self.telemetry
                .metrics
                .duration
                .with_label_values(&[&route.name])
        })
    }

    /// Says whether the request gets a line in the access log.
    fn count_decisions(&self, route: &RouteCounters, request: &Record<'_>) -> bool {
        let Record { info, outcome, .. } = *request;
        if let Some(class) = request
            .status
            .map(|status| usize::from(status / 100).min(9))
        {
            let all = &self.telemetry.metrics.responses;
            route.responses[class]
                .get_or_init(|| all.with_label_values(&[&route.name, &format!("{class}xx")]))
                .inc();
        }
        let mut shadowed = false;
        for verdict in info.verdicts.iter() {
            if let Some(decision) = Decision::of(verdict, outcome) {
                self.decisions[verdict.index][decision as usize].inc();
                shadowed |= decision == Decision::ShadowRefused;
                if let Some(counter) = self.over_share[verdict.index]
                    .as_ref()
                    .filter(|_| verdict.is_over_share())
                {
                    counter.inc();
                }
                if let Some(limit_id) = self.limit_ids[verdict.index] {
                    self.telemetry.notices.examine(request, verdict, limit_id);
                }
            }
        }
        if !self.classes.is_empty() {
            self.count_class(request);
        }
        if let Some(Refusal::Full(cap)) = request.refusal {
            self.telemetry.caps.reached(*cap);
        }
        if let (Some(Refusal::OverShare), Some(counter)) = (request.refusal, &route.over_share) {
            counter.inc();
        }
        for attempt in &info.logins {
            if let Some(result) = attempt.result {
                self.routes[attempt.route].count_login(result);
            }
        }
        if self.tracks_top {
            self.telemetry.top.count(request);
        }
        let turned_away = !outcome.is_forwarded()
            && !matches!(
                outcome,
                Outcome::Abandoned | Outcome::Answered | Outcome::Solved
            );
        match self.access {
            Access::All => true,
            Access::Refused => {
                (turned_away || shadowed || request.is_gateway_error)
                    && self.telemetry.access.is_sampled(request)
            }
            Access::Off => false,
        }
    }

    /// Counts a request that was served, or that was not for lack of room. Errors of the client count as neither.
    fn count_class(&self, request: &Record<'_>) {
        let is_served = request.outcome.is_forwarded();
        let is_unserved = request.outcome.is_turned_away()
            || matches!(request.outcome, Outcome::Unavailable | Outcome::Abandoned);
        let counters = self.classes.get(request.info.identity.class() as usize);
        if let Some(counters) = counters.filter(|_| is_served || is_unserved) {
            counters[usize::from(is_served)].inc();
        }
    }

    /// How often the limit at `index` has made `decision`, since the process started.
    pub fn decisions(&self, index: usize, decision: Decision) -> u64 {
        self.decisions[index][decision as usize].get()
    }

    /// How many attempts on the route at `index` were judged so, since the process started.
    pub fn logins(&self, index: usize, result: LoginResult) -> u64 {
        self.routes[index]
            .logins
            .as_ref()
            .map_or(0, |counters| counters[result as usize].get())
    }
}

impl OpenRecord {
    pub fn telemetry(&self) -> &Telemetry {
        &self.telemetry
    }

    pub fn request_id(&self) -> &str {
        &self.request_id
    }

    /// Notes the status of a gRPC call, which comes only at its end.
    pub fn set_grpc_status(&mut self, status: Option<u8>) {
        if let Some(line) = &mut self.line {
            line.grpc_status = status;
        }
    }

    /// Records the end of the response, whose body had so many `bytes`. Call it once.
    pub fn close(&mut self, bytes: u64, bill: Option<&Bill>, now: Time) {
        if let Some((counters, bill)) = self.model.as_ref().zip(bill) {
            counters.count(bill);
            for notice in std::mem::take(&mut self.notices) {
                self.telemetry.notices.examine_bill(notice, bill, now);
            }
        }
        let duration = now.since(self.started);
        self.requests.inc();
        self.duration.observe(duration.as_secs_f64());
        if let Some(mut line) = self.line.take() {
            line.complete(bytes, bill, duration);
            self.telemetry.access.write(line);
        }
    }
}

impl ModelCounters {
    fn count(&self, bill: &Bill) {
        self.input_tokens.inc_by(bill.amounts.input);
        self.output_tokens.inc_by(bill.amounts.output);
        self.estimated.inc_by(bill.is_estimated().into());
    }
}

impl RouteCounters {
    fn name(&self, request: &Record<'_>) -> Option<&str> {
        request.info.route.map(|_| self.name.as_str())
    }
    fn count_login(&self, result: LoginResult) {
        self.logins
            .iter()
            .for_each(|counters| counters[result as usize].inc());
        let [successes, failures] = &self.judged;
        let name = &self.name;
        match result {
            LoginResult::Success
                if successes.fetch_add(1, Relaxed) + 1 == SUSPECT_SUCCESSES
                    && failures.load(Relaxed) == 0 =>
            {
                warn!(
                    "all {SUSPECT_SUCCESSES} logins on the route `{name}` matched `success`. If a wrong password gets the same \
                 answer, nothing is protected"
                )
            }
            LoginResult::Failure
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
