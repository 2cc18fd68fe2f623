//! The engine under real configs, on a fake clock.

mod accounts;
mod keys;
mod login;
mod simulation;
mod waiting;

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::{Admission, Answer, Engine, Refusal, State, Step};
use crate::limit::Time;
use crate::policy::Secret;
use crate::request::{Body, Head, Request, Target};
use crate::store::RedisStore;
use crate::store::tests::START;

fn engine(policy: &str) -> Engine {
    build(policy, Arc::default(), None, Time::EPOCH)
}

fn build(policy: &str, state: Arc<State>, redis: Option<Arc<RedisStore>>, now: Time) -> Engine {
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
        &config.settings.upstreams,
        Secret::new("test"),
        state,
        redis,
        now,
    )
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
        }
    }

    /// One step, or two if the engine asks for the body.
    async fn drive(&self, admission: &mut Admission<'_>, now: Time) -> Step {
        let target = Target::parse(self.head().path()).unwrap();
        let request = Request {
            head: self.head(),
            ip: self.ip,
            target: &target,
            body: None,
        };
        match (
            admission.step(&request, now).await,
            Body::parse(&self.headers, self.body.clone()),
        ) {
            (Step::NeedBody(_), Ok(body)) => {
                admission
                    .step(
                        &Request {
                            body: Some(&body),
                            ..request
                        },
                        now,
                    )
                    .await
            }
            (Step::NeedBody(_), Err(invalid)) => {
                admission.refuse(invalid.status, now).await;
                Step::Refuse(invalid.into())
            }
            (step, _) => step,
        }
    }

    /// The first step alone, as when the body has not come.
    fn without_body<'e>(&self, engine: &'e Engine) -> (Admission<'e>, Step) {
        let (mut admission, target) = (
            Admission::new(engine, START),
            Target::parse(self.head().path()).unwrap(),
        );
        let step = admission
            .step(
                &Request {
                    head: self.head(),
                    ip: self.ip,
                    target: &target,
                    body: None,
                },
                START,
            )
            .now_or_never();
        (admission, step.unwrap())
    }

    fn step(&self, admission: &mut Admission<'_>, now: Time) -> Step {
        self.drive(admission, now).now_or_never().unwrap()
    }

    fn start<'e>(&self, engine: &'e Engine, now: Time) -> (Admission<'e>, Step) {
        let mut admission = Admission::new(engine, now);
        let step = self.step(&mut admission, now);
        (admission, step)
    }

    /// The status that the client gets, if the upstream would answer `status`.
    fn answered(&self, engine: &Engine, status: u16, now: Time) -> u16 {
        match self.start(engine, now) {
            (mut admission, Step::Forward) => {
                answer(&mut admission, status, now);
                status
            }
            (_, Step::Refuse(refusal)) => refusal.status(),
            (_, step) => panic!("{step:?}"),
        }
    }

    fn status(&self, engine: &Engine) -> u16 {
        self.answered(engine, 200, START)
    }
}

/// Ends a forwarded request, and returns the cookie that it is given, as the client would send it
/// back.
fn answer(admission: &mut Admission<'_>, status: u16, now: Time) -> Option<String> {
    admission.sent();
    let cookie = admission
        .answered(
            &Answer {
                status,
                headers: &HeaderMap::new(),
                judgement: None,
            },
            false,
            now,
        )
        .now_or_never()
        .unwrap();
    admission.finish(now).now_or_never().unwrap();
    Some(cookie?.to_str().unwrap().split(';').next()?.to_owned())
}

fn is_woken(admission: &Admission<'_>) -> bool {
    admission
        .poll_woken(&mut Context::from_waker(Waker::noop()))
        .is_ready()
}

fn limited(wait: Duration) -> Step {
    Step::Refuse(Refusal::Limited {
        retry_after: Some(wait),
    })
}
