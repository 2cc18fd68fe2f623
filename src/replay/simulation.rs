//! Drives the engine through a log's requests, with their waits and their time in flight.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::HeaderMap;

use super::missing_fields::Gaps;
use super::record::{Format, Record};
use crate::engine::{Agenda, DecisionInfo, Engine, LoggedRequest, Pending, Permit, Phase, Refusal};
use crate::limit::Time;
use crate::policy::{ApiKey, Credential, Identity, Policy, UpstreamResponse};
use crate::request::{Request, Scheme, Target};

/// A request whose fate is known.
pub struct Decided<'a> {
    pub policy: &'a Policy,
    pub record: &'a Record,
    /// `None` if its path is invalid.
    pub request: Option<Request<'a>>,
    pub info: &'a DecisionInfo<'a>,
    /// `None` if it is forwarded.
    pub refusal: Option<&'a Refusal>,
    pub delay: Duration,
    /// The limit for which it last waited.
    pub waited_for: Option<usize>,
}

type Report<'r> = &'r mut dyn FnMut(Decided<'_>);

pub struct Simulation<'e> {
    engine: &'e Engine,
    pub gaps: Gaps<'e>,
    agenda: Agenda<'e, Line, Rc<Record>>,
    arrivals: u64,
}

/// One line of the log, on its way through the engine.
struct Line {
    number: u64,
    record: Rc<Record>,
    ip: std::net::IpAddr,
    target: Target,
    /// The limit for which it last waited.
    waited_for: Option<usize>,
}

/// Without Redis, nothing in the engine waits.
fn at_once<T>(work: impl Future<Output = T>) -> T {
    work.now_or_never()
        .expect("an engine in memory never waits")
}

impl Line {
    fn request(&self) -> Request<'_> {
        Request {
            head: self.record.head(),
            ip: self.ip,
            target: &self.target,
            body: None,
        }
    }
}

impl<'e> Simulation<'e> {
    pub fn new(engine: &'e Engine) -> Simulation<'e> {
        Simulation {
            engine,
            gaps: Gaps::new(&engine.policy),
            agenda: Agenda::new(),
            arrivals: 0,
        }
    }

    /// Runs up to the record's time and then takes it in. `None` runs to the end.
    pub fn feed(&mut self, record: Option<Rc<Record>>, report: Report<'_>) {
        let until = record.as_ref().map_or(Time::NEVER, |record| record.time);
        while let Some((now, pending)) = self.agenda.take_due(until) {
            match pending {
                Pending::Waiting(line, waiting) => {
                    let phase = at_once(waiting.retry(&line.request(), now));
                    self.enter(line, phase, now, report);
                }
                Pending::InFlight(record, permit) => end(&record, *permit, now),
            }
            self.agenda.retry_woken_at(now);
        }
        if let Some(record) = record {
            self.arrive(record, report);
            self.agenda.retry_woken_at(until);
        }
    }

    fn arrive(&mut self, record: Rc<Record>, report: Report<'_>) {
        let engine = self.engine;
        let target = match Target::parse(record.head().path()) {
            Ok(target) => target,
            Err(invalid) => {
                return report(Decided {
                    policy: &engine.policy,
                    record: &record,
                    request: None,
                    info: &DecisionInfo::default(),
                    refusal: Some(&Refusal::Invalid(invalid)),
                    delay: Duration::ZERO,
                    waited_for: None,
                });
            }
        };
        self.arrivals += 1;
        let line = Line {
            number: self.arrivals,
            ip: record.client(&engine.policy.client_ip),
            record,
            target,
            waited_for: None,
        };
        let record = &line.record;
        let key = engine
            .policy
            .api_keys
            .as_ref()
            .and_then(|keys| match &record.api_key {
                Some(id) => Some(match keys.by_id(id) {
                    // The service cannot be asked by an id, so the log's word stands.
                    Credential::None if keys.verify.is_some() => {
                        let [tenant, plan] =
                            record.key_terms.as_deref().cloned().unwrap_or_default();
                        Credential::Verified(Arc::new(ApiKey {
                            id: id.clone(),
                            tenant: tenant.unwrap_or_else(|| id.clone()),
                            plan,
                            ..ApiKey::default()
                        }))
                    }
                    key => key,
                }),
                None if record.format == Format::Weir => None,
                None => {
                    let request = line.request();
                    keys.find(
                        engine.policy.key_places(keys, &request),
                        &request,
                        record.time,
                    )
                    .ok()
                }
            });
        let claims = record.claims.as_deref().cloned().map(Arc::new);
        let mut identity = Identity {
            sign_in: None,
            visitor: None,
            key: key.unwrap_or_default(),
            claims,
        };
        engine
            .state
            .crawlers
            .identify(&engine.policy, &line.request(), &mut identity, record.time);
        // Lists and geo files change, so what the log says about that moment comes first.
        if let (Some(found), Some(logged)) = (&mut identity.visitor, &record.visitor) {
            found.cookie = logged.cookie;
            found.is_returning = logged.is_returning;
            found.crawler = logged.crawler.clone().or(found.crawler.take());
            found.asn = logged.asn.or(found.asn);
            found.country = logged.country.or(found.country);
        }
        let has_key = record.api_key.is_some() || identity.api_key().is_some();
        let recorded = LoggedRequest {
            account: record.account.clone().map(String::into_bytes),
            may_be_attempt: !record.was_no_attempt,
            is_attempt: record.login.is_some() || record.account.is_some(),
            has_basic: record.basic_user.is_some() || record.status == Some(401),
            was_unauthorized: record.status == Some(401) && record.claims.is_none(),
            cost: record.cost,
            tokens: record.tokens.as_deref().copied(),
            model: record.model.clone(),
            skip: self.gaps.skips(record, has_key),
        };
        let now = record.time;
        // Without a class in the log, everyone would pass for a stranger. The report then names the route.
        if record.has_class
            && let Ok(Some(pipeline)) = engine.policy.pipeline(&line.request(), &identity)
            && pipeline.refuses_stranger(&line.request(), &identity)
        {
            let info = DecisionInfo {
                identity,
                route: Some(pipeline.found),
                ..DecisionInfo::default()
            };
            return report(Decided {
                policy: &engine.policy,
                record,
                request: Some(line.request()),
                info: &info,
                refusal: Some(&Refusal::Stranger),
                delay: Duration::ZERO,
                waited_for: None,
            });
        }
        let phase = at_once(engine.admit_recorded(&line.request(), identity, recorded, now));
        self.enter(line, phase, now, report);
    }

    /// Reports a request that is decided, and puts one that is not over on the agenda.
    fn enter(&mut self, mut line: Line, phase: Phase<'e>, now: Time, report: Report<'_>) {
        let mut decided = |info: &DecisionInfo<'_>, refusal: Option<&Refusal>| {
            report(Decided {
                policy: &self.engine.policy,
                record: &line.record,
                request: Some(line.request()),
                info,
                refusal,
                delay: now.since(line.record.time),
                waited_for: line.waited_for,
            });
        };
        match phase {
            Phase::NeedsBody(_) => unreachable!("a recorded request is never asked for its body"),
            Phase::Refused(refused) => decided(&refused.info, Some(&refused.refusal)),
            Phase::Admitted(permit) => {
                decided(permit.info(), None);
                if permit.is_holding() {
                    let end = now + line.record.duration.unwrap_or_default();
                    self.agenda
                        .add_in_flight(line.number, line.record, permit, end);
                }
            }
            Phase::Waiting(waiting) => {
                line.waited_for = waiting
                    .info()
                    .verdicts
                    .decisive()
                    .map(|verdict| verdict.index);
                self.agenda.add_waiting(line.number, line, waiting, now);
            }
        }
    }
}

/// Gives a request the response that the log has for it. A line with no status is a client that hung
/// up.
fn end(record: &Record, mut permit: Permit<'_>, now: Time) {
    permit.sent();
    if record.status.is_some() || record.cost.is_some() {
        let headers = HeaderMap::new();
        let status = record.status.unwrap_or_default();
        permit.set_login_results(|login| {
            record
                .login
                .unwrap_or_else(|| login.judge_by_status(status))
        });
        at_once(permit.responded(&UpstreamResponse::new(status, &headers), Scheme::Http, now));
    }
    at_once(permit.finish(now));
}
