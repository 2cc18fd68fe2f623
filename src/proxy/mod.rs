//! One proxied request, in three steps that each have their own inputs.
//!
//! `decide` drives the engine until it admits or refuses. A refusal and a route's own reply each make a
//! `Response`. Otherwise `retry_loop` finds a server, `upstream_exchange` gets the head of its response,
//! and `relay` passes that on.
//! Last, the request is recorded.
//!
//! Weir drives Pingora's HTTP sessions itself rather than through its `ProxyHttp` hooks. A request
//! is then one function with its permit on the stack, and every protocol shares the same headers,
//! timeouts and retries.

mod acme_and_https_redirect;
mod admission_loop;
mod admitted;
mod body_read_limiter;
mod buffer_body;
mod challenge;
mod challenge_page;
mod client_info;
mod compression;
mod content_encoding;
mod context;
mod decision_api;
mod decision_api_calls;
mod decision_listener;
mod direct_response;
mod error_page;
mod error_response;
mod file_body;
mod file_conditions;
mod file_response;
mod forward_auth;
mod forwarded_headers;
mod grpc;
mod header_edits;
mod hop_by_hop;
mod if_match_rewrite;
mod llm_sdk_errors;
mod llm_usage_edits;
mod local_reply;
mod login_probe;
mod long_response;
mod original_request;
mod pinned_connections;
mod rate_limit_headers;
mod relay;
mod repeated_asks;
mod request_head;
mod response_body;
mod response_head;
mod retry_loop;
mod settings;
mod slot_release;
mod strip_api_key;
mod upstream_exchange;
mod upstream_failure;
mod upstream_io;
mod usage_response;
mod visitor_cookie;

use std::sync::{Arc, OnceLock};

pub use challenge::is_due as is_challenge_due;
pub use challenge_page::{ChallengePage, ChallengeText};
pub use decision_api_calls::{TakeEntry, TakeReply};
pub use forward_auth::auth_service;
pub use settings::{Dialect, Settings};
#[cfg(any(test, feature = "internals"))]
pub use {
    decision_api_calls::{TakeCall, parse_settlement},
    original_request::rebuild as rebuild_request,
};

use crate::acme::CertStore;
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::engine::{DecisionInfo, Engine, Permit, Refusal, Refused};
use crate::limit::Time;
use crate::server::{Downstream, Listener, Peer};
use crate::telemetry::{Outcome, Record, Recorder};
use crate::upstream::Upstream;
use admission_loop::{BodyIntake, Decision};
use body_read_limiter::BodyReaders;
use buffer_body::Disk;
use client_info::{Caller, Callers};
use compression::Encoders;
use context::RequestContext;
use local_reply::Response;
use long_response::LongResponse;

/// All that serves requests under one config.
pub struct Proxy {
    pub engine: Engine,
    /// In the order in which routes name them.
    pub upstreams: Vec<Arc<Upstream>>,
    pub recorder: Recorder,
    pub settings: Settings,
    /// The listeners that are running.
    pub listeners: Vec<Listener>,
    pub state: Arc<ProxyState>,
}

/// What outlives a reload.
#[derive(Default)]
pub struct ProxyState {
    callers: Callers,
    body_readers: BodyReaders,
    disk: Disk,
    repeats: repeated_asks::RepeatedAsks,
    setup_warnings: crate::telemetry::log::Throttle,
    encoders: Arc<Encoders>,
    pub certificates: Arc<CertStore>,
    /// That of the first listener with TLS, once it is bound.
    pub https_port: OnceLock<u16>,
}

/// How a request has ended.
struct End<'a> {
    info: &'a DecisionInfo<'a>,
    outcome: Outcome,
    refusal: Option<&'a Refusal>,
    /// `None` if the client left before any response.
    status: Option<u16>,
    decided: Time,
}

impl<'a> End<'a> {
    fn abandoned(info: &'a DecisionInfo<'a>, decided: Time) -> End<'a> {
        End {
            info,
            outcome: Outcome::Abandoned,
            refusal: None,
            status: None,
            decided,
        }
    }

    fn admitted(permit: &'a Permit<'_>, status: Option<u16>, decided: Time) -> End<'a> {
        let info = permit.info();
        End {
            info,
            outcome: if info.was_delayed {
                Outcome::Delayed
            } else {
                Outcome::Allowed
            },
            refusal: None,
            status,
            decided,
        }
    }
}

impl Proxy {
    /// Responds to the request whose head `client` has read. If that takes long, the caller must run
    /// the rest.
    pub async fn handle(&self, client: &mut Downstream, peer: Peer) -> Option<LongResponse> {
        let caller = match peer.decide {
            None => (self.state.callers).identify(&self.engine.policy.client_ip, client, peer),
            Some(decide) => cold_boxed(|| self.prepare_decision(client, peer, decide)).await?,
        };
        client.set_scheme_and_port(caller.scheme, peer.port);
        if peer.decide.is_none()
            && let Some(early) = self.early_response(client, &caller)
            && client.leave_fast_path().is_ok()
        {
            cold_boxed(|| self.respond_early(client, &caller, early)).await;
            return None;
        }
        if peer.decide.is_none()
            && challenge::has_solution(&self.engine.policy, client)
            && !self.is_blocked(&caller)
            && client.leave_fast_path().is_ok()
        {
            cold_boxed(|| self.redeem(client, &caller)).await;
            return None;
        }
        let is_proxied = caller.is_peer_trusted();
        if is_proxied {
            client.guard().is_for(caller.ip);
        }
        // A block ends a client's own connections. A proxy's must stay, so there it ends the
        // request.
        tokio::select! {
            biased;
            () = self.engine.state.memory.blocks.until_blocked(caller.ip, clock::now), if is_proxied => {}
            stream = self.serve(client, &caller) => return stream,
        }
        client.abort();
        let info = &DecisionInfo::default();
        let end = End {
            info,
            outcome: Outcome::Blocked,
            refusal: None,
            status: None,
            decided: caller.arrived,
        };
        self.record(client, &caller, end);
        None
    }

    /// An ACME challenge is answered even to an address that is blocked.
    fn early_response(&self, client: &Downstream, caller: &Caller) -> Option<Response> {
        if self.state.certificates.has_challenges()
            && let Some(response) =
                acme_and_https_redirect::challenge(&client.head(), &self.state.certificates)
        {
            return Some(response);
        }
        if !caller.peer.is_sent_to_https || self.is_blocked(caller) {
            return None;
        }
        acme_and_https_redirect::redirect(&client.head(), self.state.https_port.get().copied())
    }

    async fn respond_early(&self, client: &mut Downstream, caller: &Caller, response: Response) {
        let (info, status) = (&DecisionInfo::default(), response.status);
        // The response does not depend on the framing, but the next request on the connection would.
        let _ = client.check_framing();
        let context = self.context(caller);
        context
            .respond(client, info, |_| response, caller.arrived)
            .await;
        let end = End {
            info,
            outcome: Outcome::Answered,
            refusal: None,
            status: Some(status),
            decided: caller.arrived,
        };
        self.record(client, caller, end);
    }

    /// Responds to a request that brings the solution of a challenge.
    async fn redeem(&self, client: &mut Downstream, caller: &Caller) {
        // The response does not depend on the framing, but the next request on the connection would.
        let _ = client.check_framing();
        let (status, outcome) = challenge::redeem(self.context(caller), client).await;
        if status == 429 && !caller.is_peer_trusted() {
            client.note_told_to_wait();
        }
        let end = End {
            info: &DecisionInfo::default(),
            outcome,
            refusal: None,
            status: Some(status),
            decided: caller.arrived,
        };
        self.record(client, caller, end);
    }

    fn context<'a>(&'a self, caller: &'a Caller) -> RequestContext<'a> {
        RequestContext {
            engine: &self.engine,
            settings: &self.settings,
            caller,
        }
    }

    async fn serve(&self, client: &mut Downstream, caller: &Caller) -> Option<LongResponse> {
        let (decision, decided) =
            admission_loop::decide(&self.engine, self.body_intake(), client, caller).await;
        match decision {
            Decision::Admitted(mut permit) => {
                return self.admit(client, caller, &mut permit, decided).await;
            }
            Decision::Refused(refused) => {
                client.note_refused();
                let Refused { refusal, info } = &refused;
                if *refusal == Refusal::Blocked && self.is_peer_blocked(caller) {
                    client.close_after();
                    client.guard().dismiss();
                }
                self.warn_of_wrong_setup(refusal, decided);
                let outcome = Outcome::of(refusal);
                let mut end = End {
                    info,
                    outcome,
                    refusal: Some(refusal),
                    status: Some(refusal.status()),
                    decided,
                };
                let context = self.context(caller);
                if challenge::is_due(&self.engine.policy, &client.head(), info, refusal) {
                    (end.outcome, end.status) = (Outcome::Challenged, Some(challenge::STATUS));
                    challenge::issue(context, client, info, decided).await;
                } else {
                    context
                        .respond(
                            client,
                            info,
                            |request| error_response::of_refusal(request, refusal),
                            decided,
                        )
                        .await;
                }
                // A trusted proxy's connection also carries the requests of other clients.
                if matches!(end.status, Some(429 | 503)) && !caller.is_peer_trusted() {
                    client.note_told_to_wait();
                }
                self.record(client, caller, end);
            }
            Decision::Abandoned(info) => {
                let end = End::abandoned(&info, decided);
                self.record(client, caller, end);
            }
        }
        None
    }

    fn body_intake(&self) -> BodyIntake<'_> {
        BodyIntake {
            readers: &self.state.body_readers,
            disk: &self.state.disk,
            max_spilled: self.settings.max_spilled,
        }
    }

    fn is_peer_blocked(&self, caller: &Caller) -> bool {
        !caller.is_peer_trusted() && self.is_blocked(caller)
    }

    fn is_blocked(&self, caller: &Caller) -> bool {
        let blocks = &self.engine.state.memory.blocks;
        blocks.find_address(caller.ip, caller.arrived).is_some()
    }

    fn record(&self, client: &Downstream, caller: &Caller, end: End<'_>) {
        self.recorder.record(&self.describe(client, caller, end));
    }

    fn describe<'a>(
        &'a self,
        client: &'a Downstream,
        caller: &'a Caller,
        end: End<'a>,
    ) -> Record<'a> {
        let route = end.info.route.filter(|_| end.outcome.is_forwarded());
        let upstream = route.and_then(|found| self.engine.policy.routes[found.route].upstream());
        Record {
            engine: &self.engine,
            version: client.request().version,
            bytes: client.bytes_sent(),
            upstream: upstream.map(|index| self.upstreams[index].settings.name.as_str()),
            server: None,
            upstream_time: end
                .info
                .responded
                .map(|responded| responded.since(end.decided)),
            id: caller.request_id(),
            ip: caller.ip,
            client: self.engine.policy.client_ip.client(caller.ip),
            head: client.head(),
            info: end.info,
            outcome: end.outcome,
            refusal: end.refusal,
            status: end.status,
            grpc_status: client.grpc_status(),
            is_gateway_error: false,
            started: caller.arrived,
            delay: end.decided.since(caller.arrived),
            duration: clock::now().since(caller.arrived),
        }
    }
}
