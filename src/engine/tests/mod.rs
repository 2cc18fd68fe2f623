//! The engine under real configs, on a fake clock.

mod accounts;
mod aliases;
mod botnet;
mod calendars;
mod capacity;
mod caps;
mod decision_api;
mod fair;
mod keys;
mod login;
mod metering;
mod password_guessing;
mod simulation;
mod traffic;
mod waiting;

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::{
    AssumedIdentity, DecisionInfo, Engine, EngineState, Phase, Refusal, Verdict, Visibility,
};
use crate::limit::{Cell, Meter, Time};
use crate::policy::{Attempt, BodyNeed, Limit, Route, Secret, UpstreamResponse};
use crate::request::{Body, Head, Request, Scheme, Target};
use crate::store::tests::START;
use crate::store::{RedisStore, Table};

fn engine(policy: &str) -> Engine {
    build(policy, Arc::default(), None, Time::EPOCH)
}

fn build(
    policy: &str,
    state: Arc<EngineState>,
    redis: Option<Arc<RedisStore>>,
    now: Time,
) -> Engine {
    let upstreams = if policy.contains("upstreams:") {
        ""
    } else {
        "upstreams: { app: 'http://127.0.0.1:1' }"
    };
    let config = crate::config::parse(
        "test",
        &format!("listen: 127.0.0.1:0\n{upstreams}\n{policy}"),
    )
    .unwrap_or_else(|errors| panic!("{errors}"));
    Engine::new(
        config.policy,
        &config.settings.capacities(),
        Secret::new("test"),
        state,
        redis,
        now,
    )
}

/// A request's phase, in a form that can be compared.
#[derive(Clone, Debug, PartialEq)]
enum Step {
    Forward,
    Refuse(Refusal),
    Wait(Time),
    NeedBody(BodyNeed),
}

/// A request in whichever phase it has reached, so that a test can keep it in one variable.
struct Flight<'e> {
    engine: &'e Engine,
    /// `None` before its first step.
    phase: Option<Phase<'e>>,
    /// Once the engine has asked for it.
    body: Option<Body>,
    /// Whether the real time that a sign-in takes is left out.
    ignores_real_time: bool,
}

impl<'e> Flight<'e> {
    fn new(engine: &'e Engine) -> Flight<'e> {
        Flight {
            engine,
            phase: None,
            body: None,
            ignores_real_time: false,
        }
    }

    fn step(&self) -> Step {
        match self.phase.as_ref().unwrap() {
            Phase::Admitted(_) => Step::Forward,
            Phase::Refused(refused) => Step::Refuse(refused.refusal.clone()),
            Phase::Waiting(waiting) => Step::Wait(waiting.until),
            Phase::NeedsBody(needing) => Step::NeedBody(needing.need),
        }
    }

    fn info(&self) -> &DecisionInfo<'e> {
        match self.phase.as_ref().unwrap() {
            Phase::Admitted(permit) => permit.info(),
            Phase::Refused(refused) => &refused.info,
            Phase::Waiting(waiting) => waiting.info(),
            Phase::NeedsBody(needing) => needing.info(),
        }
    }

    fn route(&self) -> Option<&'e Route> {
        Some(&self.engine.policy.routes[self.info().route?.route])
    }

    fn attempt(&self) -> Option<&Attempt> {
        self.info().attempt.as_ref()
    }

    fn verdicts(&self) -> impl Iterator<Item = &Verdict<'e>> {
        self.info().verdicts.iter()
    }

    fn permit(&mut self) -> &mut super::Permit<'e> {
        match &mut self.phase {
            Some(Phase::Admitted(permit)) => permit,
            _ => panic!("it was not admitted"),
        }
    }
}

#[derive(Clone)]
struct Call {
    method: String,
    target: String,
    ip: IpAddr,
    headers: HeaderMap,
    body: Bytes,
}

/// From `METHOD TARGET`.
fn call(line: &str) -> Call {
    let (method, target) = line.split_once(' ').unwrap();
    Call {
        method: method.into(),
        target: target.into(),
        ip: address(1),
        headers: HeaderMap::new(),
        body: Bytes::new(),
    }
}

/// Each number is in a /24 of its own.
fn address(number: u32) -> IpAddr {
    std::net::Ipv4Addr::from_bits(10 << 24 | number << 8 | 1).into()
}

impl Call {
    fn from(self, number: u32) -> Call {
        Call {
            ip: address(number),
            ..self
        }
    }

    fn header(mut self, name: &str, value: &str) -> Call {
        self.headers
            .append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        self
    }

    fn body(self, body: impl AsRef<[u8]>) -> Call {
        Call {
            body: Bytes::copy_from_slice(body.as_ref()),
            ..self
        }
    }

    fn head(&self) -> Head<'_> {
        let authority = self
            .headers
            .get("host")
            .map_or(&b"example.test"[..], HeaderValue::as_bytes);
        Head {
            method: &self.method,
            target: self.target.as_bytes(),
            authority,
            headers: &self.headers,
            scheme: Scheme::Http,
            port: 0,
            is_upload: !self.body.is_empty(),
        }
    }

    /// Moves the request on by one phase: admits it, retries it, or gives it its body.
    async fn advance(&self, flight: &mut Flight<'_>, now: Time) -> Step {
        let target = Target::parse(self.head().path()).unwrap();
        let request = Request {
            head: self.head(),
            ip: self.ip,
            target: &target,
            body: None,
        };
        let phase = match flight.phase.take() {
            None if flight.ignores_real_time => {
                let nothing = AssumedIdentity {
                    key: None,
                    claims: None,
                    user: None,
                };
                flight.engine.admit_assumed(&request, nothing, now).await
            }
            None => {
                flight
                    .engine
                    .admit(&request, Visibility::WholeExchange, now)
                    .await
            }
            Some(Phase::Waiting(waiting)) => {
                waiting
                    .retry(
                        &Request {
                            body: flight.body.as_ref(),
                            ..request
                        },
                        now,
                    )
                    .await
            }
            Some(Phase::NeedsBody(needing)) => {
                match Body::parse(&self.headers, self.body.clone()) {
                    Ok(body) => {
                        needing
                            .resume(
                                &Request {
                                    body: Some(flight.body.insert(body)),
                                    ..request
                                },
                                now,
                            )
                            .await
                    }
                    Err(invalid) => Phase::Refused(needing.refuse(invalid.into(), now).await),
                }
            }
            Some(Phase::Admitted(_) | Phase::Refused(_)) => panic!("it is decided"),
        };
        flight.phase = Some(phase);
        flight.step()
    }

    /// The first step alone, as when the body has not come.
    fn without_body<'e>(&self, engine: &'e Engine) -> (Flight<'e>, Step) {
        let mut flight = Flight::new(engine);
        let step = self.advance(&mut flight, START).now_or_never().unwrap();
        (flight, step)
    }

    /// One step, or two if the engine asks for the body.
    fn step(&self, flight: &mut Flight<'_>, now: Time) -> Step {
        match self.advance(flight, now).now_or_never().unwrap() {
            Step::NeedBody(_) => self.step(flight, now),
            step => step,
        }
    }

    fn start<'e>(&self, engine: &'e Engine, now: Time) -> (Flight<'e>, Step) {
        let mut flight = Flight::new(engine);
        let step = self.step(&mut flight, now);
        (flight, step)
    }

    /// The status that the client gets, if the upstream would answer `status`.
    fn responded(&self, engine: &Engine, status: u16, now: Time) -> u16 {
        match self.start(engine, now) {
            (mut admission, Step::Forward) => {
                response(&mut admission, status, now);
                status
            }
            (_, Step::Refuse(refusal)) => refusal.status(),
            (_, step) => panic!("{step:?}"),
        }
    }

    fn status(&self, engine: &Engine) -> u16 {
        self.responded(engine, 200, START)
    }
}

/// Ends a forwarded request, and returns the cookie that it is given, as the client would send it
/// back.
fn response(flight: &mut Flight<'_>, status: u16, now: Time) -> Option<String> {
    let permit = flight.permit();
    permit.sent();
    let headers = HeaderMap::new();
    let response = UpstreamResponse::new(status, &headers);
    let cookie = permit
        .responded(&response, Scheme::Http, now)
        .now_or_never()
        .unwrap();
    permit.finish(now).now_or_never().unwrap();
    Some(cookie?.to_str().unwrap().split(';').next()?.to_owned())
}

fn is_woken(flight: &Flight<'_>) -> bool {
    let Some(Phase::Waiting(waiting)) = &flight.phase else {
        return false;
    };
    waiting
        .poll_woken(&mut Context::from_waker(Waker::noop()))
        .is_ready()
}

fn limited(wait: Duration) -> Step {
    Step::Refuse(Refusal::Limited {
        retry_after: Some(wait),
    })
}

/// Gives a sliding log's table one key with this many entries, to bring the table near its cap.
fn fill_log(limit: &Limit, table: &Table, entries: usize) {
    let meter = Meter {
        at: START,
        used: entries as u64,
        rest: 0,
        log: vec![(START, 1); entries].into(),
    };
    let cell = Cell {
        meter,
        ..Cell::default()
    };
    table.import(
        u64::MAX,
        table.adopt("", *limit.quota(), START).id,
        cell,
        START,
    );
}
