//! One proxied request, in three steps that each have their own inputs.
//!
//! `decide` drives the engine until it admits or refuses. Then either `refuse` answers, or
//! `forward` finds a server and `exchange` relays. Last, the request is recorded.
//!
//! Weir drives Pingora's HTTP sessions itself rather than through its `ProxyHttp` hooks. A request
//! is then one function with its permit on the stack, and every protocol shares the same headers,
//! timeouts and retries.

mod bodies;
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
use crate::engine::{Engine, Findings, Refusal, Refused};
use crate::limit::Time;
use crate::server::{Client, Peer};
use crate::telemetry::{Outcome, Record, Recorder};
use crate::upstream::Upstream;
use bodies::BodyReaders;
use caller::{Caller, Callers};
use decide::Decision;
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
    refusal: Option<&'a Refusal>,
    /// `None` if the client left before any answer.
    status: Option<u16>,
    decided: Time,
}

impl Proxy {
    /// Answers the request whose head `client` has read.
    pub async fn handle(&self, client: &mut Client, peer: Peer) {
        let caller = self
            .state
            .callers
            .meet(&self.engine.policy.client_ip, client, peer);
        let is_proxied = caller.is_peer_trusted();
        if is_proxied {
            client.occupancy.is_for(caller.ip);
        }
        // A block ends a client's own connections. A proxy's must stay, so there it ends the
        // request.
        tokio::select! {
            biased;
            () = self.engine.state.memory.blocks.until_blocked(caller.ip, clock::now), if is_proxied => {}
            () = self.serve(client, &caller) => return,
        }
        client.abort();
        let findings = &Findings::default();
        let end = End {
            findings,
            outcome: Outcome::Blocked,
            refusal: None,
            status: None,
            decided: caller.arrived,
        };
        self.record(client, &caller, end);
    }

    async fn serve(&self, client: &mut Client, caller: &Caller) {
        let refuser = Refuser {
            policy: &self.engine.policy,
            settings: &self.settings,
            caller,
        };
        let (decision, decided) =
            decide::decide(&self.engine, &self.state.body_readers, client, caller).await;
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
                    caller,
                    End {
                        findings,
                        outcome,
                        refusal: None,
                        status,
                        decided,
                    },
                );
            }
            Decision::Refused(refused) => {
                let Refused { refusal, findings } = &refused;
                if *refusal == Refusal::Blocked && self.is_peer_blocked(caller) {
                    client.close_after();
                    client.occupancy.dismiss();
                }
                let outcome = Outcome::of(refusal);
                let end = End {
                    findings,
                    outcome,
                    refusal: Some(refusal),
                    status: Some(refusal.status()),
                    decided,
                };
                refuser.refuse(client, &refused, decided).await;
                self.record(client, caller, end);
            }
            Decision::Abandoned(findings) => {
                let end = End {
                    findings: &findings,
                    outcome: Outcome::Abandoned,
                    refusal: None,
                    status: None,
                    decided,
                };
                self.record(client, caller, end);
            }
        }
    }

    fn is_peer_blocked(&self, caller: &Caller) -> bool {
        let blocks = &self.engine.state.memory.blocks;
        !caller.is_peer_trusted() && blocks.find_address(caller.ip, caller.arrived).is_some()
    }

    fn record(&self, client: &Client, caller: &Caller, end: End<'_>) {
        self.recorder.record(&Record {
            id: caller.request_id(),
            ip: caller.ip,
            client: self.engine.policy.client_ip.client(caller.ip),
            head: client.head(),
            findings: end.findings,
            outcome: end.outcome,
            refusal: end.refusal,
            status: end.status,
            started: caller.arrived,
            delay: end.decided.since(caller.arrived),
            duration: clock::now().since(caller.arrived),
        });
    }
}
