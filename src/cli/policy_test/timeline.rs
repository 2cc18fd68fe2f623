//! Drives the engine through one test. It does for each request what the proxy would, on the test's clock.
//!
//! A step does not wait for the requests before it. They stay in their queues or in flight until their time
//! has come, so a test can fill a concurrency limit or a queue.

use super::identity;
use super::judge::{self, Decision};
use crate::cli::explain::read_whole_body;
use crate::config::{Config, PolicyTest, TestRequest, TestResponse, TestStep};
use crate::engine::{Agenda, DecisionInfo, Engine, Pending, Permit, Phase, Refusal, Refused};
use crate::limit::Time;
use crate::policy::{Action, UpstreamResponse};
use crate::request::{Body, Head, MAX_BODY, Request, Scheme, Target, stated_scheme};

/// The most requests that may be waiting or in flight at one moment.
const MAX_PENDING: usize = 200_000;

/// The report of a test's first failure.
type Failed = String;

/// One request, until it is decided.
struct Sent<'t> {
    /// Tells it from the test's other requests, in the order of their arrivals.
    id: u64,
    step: &'t TestStep,
    /// Its number within its step, from 1.
    number: u64,
    arrived: Time,
    message: TestRequest,
    /// Its parsed path. A request with an invalid path is refused at once, and has `/` here.
    target: Target,
    /// Set once the engine has asked for it.
    body: Option<Body>,
}

struct Timeline<'t> {
    test: &'t PolicyTest,
    engine: &'t Engine,
    config: &'t Config,
    agenda: Agenda<'t, Sent<'t>, (&'t TestResponse, Scheme)>,
}

/// Runs a test until it ends or a request is not as expected.
pub async fn run(test: &PolicyTest, engine: &Engine, config: &Config) -> Result<(), Failed> {
    let mut timeline = Timeline {
        test,
        engine,
        config,
        agenda: Agenda::new(),
    };
    let requests = test.steps.iter();
    let requests = requests.flat_map(|step| (1..=step.repeat).map(move |number| (step, number)));
    for ((step, number), id) in requests.zip(0..) {
        let now = step.at + step.every.saturating_mul(number as u32 - 1);
        timeline.run_until(now).await?;
        timeline.arrive(id, step, number, now).await?;
        timeline.agenda.retry_woken_at(now);
    }
    timeline.run_until(Time::NEVER).await
}

impl Sent<'_> {
    /// The request as the engine sees it, with the client and the scheme that a trusted proxy has stated.
    fn request(&self, engine: &Engine) -> Request<'_> {
        let (head, peer) = (self.message.head(), self.message.peer);
        let client_ip = &engine.policy.client_ip;
        let (ip, _) = client_ip.resolve(peer, head.headers);
        let stated = stated_scheme(head.headers, ip).filter(|_| client_ip.trusted.contains(peer));
        Request {
            head: Head {
                scheme: stated.unwrap_or(head.scheme),
                ..head
            },
            ip,
            target: &self.target,
            body: self.body.as_ref(),
        }
    }
}

impl<'t> Timeline<'t> {
    /// Ends and retries the requests that are due by `until`, in order.
    async fn run_until(&mut self, until: Time) -> Result<(), Failed> {
        while let Some((now, pending)) = self.agenda.take_due(until) {
            match pending {
                Pending::Waiting(sent, waiting) => {
                    let phase = waiting.retry(&sent.request(self.engine), now).await;
                    self.enter(sent, phase, now).await?;
                }
                Pending::InFlight((response, scheme), permit) => {
                    respond(*permit, response, scheme, now).await
                }
            }
            self.agenda.retry_woken_at(now);
        }
        Ok(())
    }

    async fn arrive(
        &mut self,
        id: u64,
        step: &'t TestStep,
        number: u64,
        now: Time,
    ) -> Result<(), Failed> {
        if self.agenda.count() >= MAX_PENDING {
            let message = format!("more than {MAX_PENDING} requests are waiting or in flight");
            return Err(judge::at_step(step, message));
        }
        let message = step.request.fill(number);
        let message = message.map_err(|(_, cause)| judge::at_step(step, cause))?;
        let (target, invalid) = match Target::parse(message.head().path()) {
            Ok(target) => (target, None),
            Err(invalid) => (Target::parse(b"/").expect("`/` is a path"), Some(invalid)),
        };
        let sent = Sent {
            id,
            step,
            number,
            arrived: now,
            message,
            target,
            body: None,
        };
        let engine = self.engine;
        let phase = match invalid {
            Some(invalid) => Phase::Refused(Refused::from(Refusal::from(invalid))),
            None => {
                let request = sent.request(engine);
                let assumed = identity::assume(&engine.policy, &sent.message.names, &request, now);
                engine.admit_assumed(&request, assumed, now).await
            }
        };
        self.enter(sent, phase, now).await
    }

    /// Gives a request its body if it is asked for it. Then judges the request if it is decided, and
    /// schedules its next event if it has one.
    async fn enter(
        &mut self,
        mut sent: Sent<'t>,
        mut phase: Phase<'t>,
        now: Time,
    ) -> Result<(), Failed> {
        let engine = self.engine;
        loop {
            match phase {
                Phase::NeedsBody(needing) => {
                    let (request, bytes) = (sent.request(engine), sent.message.body.clone());
                    phase = match read_whole_body(
                        needing.pipeline(),
                        &request,
                        needing.identity(),
                        bytes,
                    ) {
                        Ok(body) => {
                            sent.body = Some(body.unwrap_or_default());
                            needing.resume(&sent.request(engine), now).await
                        }
                        Err(invalid) => Phase::Refused(needing.refuse(invalid.into(), now).await),
                    };
                    continue;
                }
                Phase::Waiting(waiting) => self.agenda.add_waiting(sent.id, sent, waiting, now),
                Phase::Refused(Refused { refusal, info }) => {
                    self.judge(&sent, &info, Err(&refusal), now)?;
                }
                Phase::Admitted(permit) => {
                    let response = &sent.step.response;
                    self.judge(&sent, permit.info(), Ok(status_of(&permit, response)), now)?;
                    let scheme = sent.request(engine).head.scheme;
                    let ends = now + response.takes;
                    self.agenda
                        .add_in_flight(sent.id, (response, scheme), permit, ends);
                }
            }
            return Ok(());
        }
    }

    fn judge(
        &self,
        sent: &Sent<'_>,
        info: &DecisionInfo<'_>,
        result: Result<u16, &Refusal>,
        now: Time,
    ) -> Result<(), Failed> {
        let decision = Decision {
            request: sent.request(self.engine),
            message: &sent.message,
            number: sent.number,
            info,
            result,
            arrived: sent.arrived,
            decided: now,
        };
        judge::check(&decision, sent.step, self.test, self.config)
    }
}

/// The status of an admitted request: its route's own, or else the upstream's.
fn status_of(permit: &Permit<'_>, response: &TestResponse) -> u16 {
    match &permit.route().action {
        Action::Reply(reply) => reply.status(),
        _ => response.status,
    }
}

/// Gives an admitted request its response, and settles what depends on that.
async fn respond(mut permit: Permit<'_>, response: &TestResponse, scheme: Scheme, now: Time) {
    let body = response.body.as_bytes();
    let head = UpstreamResponse {
        body: Some(&body[..body.len().min(MAX_BODY)]),
        // The upstream is taken to have checked the request's Basic credentials, if it has any.
        needed_credentials: true,
        ..UpstreamResponse::new(status_of(&permit, response), &response.headers)
    };
    permit.sent();
    permit.responded(&head, scheme, now).await;
    let mut settlement = permit.detach(now);
    settlement.read_chunk(body);
    settlement.finish(now).await;
}
