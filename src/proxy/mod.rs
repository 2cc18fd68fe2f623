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
mod forwarding;
mod grpc;
mod hop;
mod pinned;
mod pipe;
mod quota;
mod refuse;
mod request_head;
mod response_head;
mod settings;
mod stream;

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
use stream::Stream;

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
    /// Answers the request whose head `client` has read. If that takes long, the caller must run
    /// the rest.
    pub async fn handle(&self, client: &mut Client, peer: Peer) -> Option<Box<Stream>> {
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
            stream = self.serve(client, &caller) => return stream,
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
        None
    }

    async fn serve(&self, client: &mut Client, caller: &Caller) -> Option<Box<Stream>> {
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
                let upstream = &self.upstreams[upstream];
                let forwarder = Forwarder {
                    upstream,
                    telemetry: self.recorder.telemetry(),
                    refuser,
                };
                let (status, unfinished) = forwarder.forward(client, &mut permit, decided).await;
                let unfinished = unfinished.map(|unfinished| (unfinished, permit.retain()));
                let findings = permit.findings();
                let outcome = if findings.was_delayed {
                    Outcome::Delayed
                } else {
                    Outcome::Allowed
                };
                let end = End {
                    findings,
                    outcome,
                    refusal: None,
                    status,
                    decided,
                };
                if let Some((unfinished, slots)) = unfinished {
                    return Some(Box::new(Stream {
                        unfinished,
                        upstream: upstream.clone(),
                        slots,
                        record: self.recorder.open(&self.describe(client, caller, end)),
                        request_id: caller.request_id().to_owned(),
                        state: self.engine.state.clone(),
                        proxied: caller.is_peer_trusted().then_some(caller.ip),
                    }));
                }
                self.record(client, caller, end);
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
        None
    }

    fn is_peer_blocked(&self, caller: &Caller) -> bool {
        let blocks = &self.engine.state.memory.blocks;
        !caller.is_peer_trusted() && blocks.find_address(caller.ip, caller.arrived).is_some()
    }

    fn record(&self, client: &Client, caller: &Caller, end: End<'_>) {
        self.recorder.record(&self.describe(client, caller, end));
    }

    fn describe<'a>(&self, client: &'a Client, caller: &'a Caller, end: End<'a>) -> Record<'a> {
        Record {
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
        }
    }
}
