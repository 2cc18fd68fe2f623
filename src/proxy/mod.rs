//! One proxied request, in three steps that each have their own inputs.
//!
//! `decide` drives the engine until it admits or refuses. Then either `refuse` answers, or
//! `forward` finds a server and `exchange` relays. Last, the request is recorded.
//!
//! Weir drives Pingora's HTTP sessions itself rather than through its `ProxyHttp` hooks. A request
//! is then one function with its permit on the stack, and every protocol shares the same headers,
//! timeouts and retries.

mod caller;
mod decide;
mod exchange;
mod failure;
mod forward;
mod hop;
mod quota;
mod refuse;
mod request_head;
mod response_head;
mod settings;

use std::sync::Arc;

pub use settings::{Dialect, Settings};

use crate::clock;
use crate::engine::{Engine, Findings};
use crate::limit::Time;
use crate::server::{Client, Peer};
use crate::telemetry::{Outcome, Record, Recorder};
use crate::upstream::Upstream;
use caller::{Caller, Callers};
use decide::{BodyReaders, Decision};
use forward::Forwarder;
use refuse::Refuser;

/// All that serves requests under one config.
pub struct Proxy {
    pub engine: Engine,
    /// In the order in which routes name them.
    pub upstreams: Vec<Arc<Upstream>>,
    pub recorder: Recorder,
    pub settings: Settings,
    pub state: Arc<State>,
}

/// What outlives a reload.
#[derive(Default)]
pub struct State {
    callers: Callers,
    body_readers: BodyReaders,
}

/// How a request has ended.
struct End<'a> {
    findings: &'a Findings<'a>,
    outcome: Outcome,
    /// `None` if the client left before any answer.
    status: Option<u16>,
    decided: Time,
}

impl Proxy {
    /// Answers the request whose head `client` has read.
    pub async fn handle(&self, client: &mut Client, peer: Peer) {
        let policy = &self.engine.policy;
        let caller = self.state.callers.meet(&policy.client_ip, client, peer);
        let refuser = Refuser {
            policy,
            settings: &self.settings,
            caller: &caller,
        };
        let (decision, decided) =
            decide::decide(&self.engine, &self.state.body_readers, client, &caller).await;
        match decision {
            Decision::Admitted(mut permit) => {
                let upstream = permit
                    .route()
                    .upstream
                    .expect("only a route that denies has no upstream");
                let forwarder = Forwarder {
                    upstream: &self.upstreams[upstream],
                    recorder: &self.recorder,
                    refuser,
                };
                let status = forwarder.forward(client, &mut permit, decided).await;
                let findings = permit.findings();
                let outcome = if findings.was_delayed {
                    Outcome::Delayed
                } else {
                    Outcome::Allowed
                };
                self.record(
                    client,
                    &caller,
                    End {
                        findings,
                        outcome,
                        status,
                        decided,
                    },
                );
            }
            Decision::Refused(refused) => {
                refuser.refuse(client, &refused, decided).await;
                let outcome = Outcome::of(&refused.refusal);
                let status = Some(refused.refusal.status());
                self.record(
                    client,
                    &caller,
                    End {
                        findings: &refused.findings,
                        outcome,
                        status,
                        decided,
                    },
                );
            }
            Decision::Abandoned(findings) => {
                let end = End {
                    findings: &findings,
                    outcome: Outcome::Abandoned,
                    status: None,
                    decided,
                };
                self.record(client, &caller, end);
            }
        }
    }

    fn record(&self, client: &Client, caller: &Caller, end: End<'_>) {
        self.recorder.record(&Record {
            id: caller.request_id(),
            ip: caller.ip,
            client: self.engine.policy.client_ip.client(caller.ip),
            head: client.head(),
            findings: end.findings,
            outcome: end.outcome,
            status: end.status,
            started: caller.arrived,
            delay: end.decided.since(caller.arrived),
            duration: clock::now().since(caller.arrived),
        });
    }
}
