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
mod body_read_limiter;
mod buffer_body;
mod challenge;
mod challenge_page;
mod client_info;
mod compression;
mod content_encoding;
mod context;
mod decide;
mod direct_response;
mod error_response;
mod etags;
mod file_body;
mod file_conditions;
mod file_response;
mod forward_auth;
mod forwarded_headers;
mod grpc;
mod header_edits;
mod hop_by_hop;
mod llm_sdk_errors;
mod llm_usage_edits;
mod local_reply;
mod login_probe;
mod long_response;
mod pinned_connections;
mod rate_limit_headers;
mod relay;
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

pub use challenge_page::{ChallengePage, ChallengeText};
pub use forward_auth::auth_service;
pub use settings::{Dialect, Settings};

use crate::acme::CertStore;
use crate::clock;
use crate::cold_boxed::cold_boxed;
use crate::engine::{DecisionInfo, Engine, Permit, Refusal, Refused};
use crate::limit::Time;
use crate::policy::{Action, Files};
use crate::server::{Downstream, Peer};
use crate::telemetry::{Outcome, Record, Recorder};
use crate::upstream::Upstream;
use body_read_limiter::BodyReaders;
use buffer_body::Disk;
use client_info::{Caller, Callers};
use compression::Encoders;
use context::RequestContext;
use decide::{BodyIntake, Decision};
use file_response::{Begun, FileResponder};
use local_reply::Response;
use long_response::{BlockWatch, LongDownload, LongRelay, LongResponse};
use relay::{Progress, Relay};
use retry_loop::{Forwarded, Forwarder};
use upstream_exchange::{LONG, watch_credentials};

/// All that serves requests under one config.
pub struct Proxy {
    pub engine: Engine,
    /// In the order in which routes name them.
    pub upstreams: Vec<Arc<Upstream>>,
    pub recorder: Recorder,
    pub settings: Settings,
    pub state: Arc<ProxyState>,
}

/// What outlives a reload.
#[derive(Default)]
pub struct ProxyState {
    callers: Callers,
    body_readers: BodyReaders,
    disk: Disk,
    encoders: Arc<Encoders>,
    pub certificates: Arc<CertStore>,
    /// That of the first listener with TLS, once it is bound.
    pub https_port: OnceLock<u16>,
}

/// A route with both `files` and `upstream` has no file for the request.
struct NoFile;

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
        let caller = self
            .state
            .callers
            .identify(&self.engine.policy.client_ip, client, peer);
        client.set_scheme_and_port(caller.scheme, peer.port);
        if let Some(early) = self.early_response(client, &caller)
            && client.leave_fast_path().is_ok()
        {
            cold_boxed(|| self.respond_early(client, &caller, early)).await;
            return None;
        }
        if challenge::has_solution(&self.engine.policy, client)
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

    /// Replies to an admitted request, or forwards it.
    async fn admit(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        permit: &mut Permit<'_>,
        decided: Time,
    ) -> Option<LongResponse> {
        let context = self.context(caller);
        if let Some(files) = &permit.route().files
            && let Ok(rest) =
                cold_boxed(|| self.serve_file(client, caller, permit, files, decided)).await
        {
            return rest;
        }
        let upstream = match &permit.route().action {
            Action::Forward(index) => &self.upstreams[*index],
            Action::Reply(reply) => {
                cold_boxed(|| direct_response::send(context, client, permit, reply, decided)).await;
                self.record(
                    client,
                    caller,
                    End::admitted(permit, Some(reply.status()), decided),
                );
                return None;
            }
            Action::ServeFiles => unreachable!("a route with only files has responded"),
            Action::Deny(_) => unreachable!("a route that denies admits nothing"),
        };
        let forwarder = Forwarder {
            upstream,
            telemetry: self.recorder.telemetry(),
            context,
            encoders: &self.state.encoders,
        };
        let mut last_failed = None;
        let Forwarded { pipe, server, head } = match forwarder
            .forward(client, permit, &mut last_failed, decided)
            .await
        {
            Ok(forwarded) => forwarded,
            Err(failure) => {
                let status = cold_boxed(|| forwarder.fail(client, permit, failure)).await;
                self.recorder.record(&Record {
                    is_gateway_error: status >= Some(502),
                    server: last_failed.as_ref().map(|server| server.name()),
                    ..self.describe(client, caller, End::admitted(permit, status, decided))
                });
                return None;
            }
        };

        let status = head.as_ref().map(|head| head.status.as_u16());
        let now = permit.info().responded.unwrap_or(decided);
        let settlement = permit.detach(now);
        let mut relay = Relay::new(pipe, server, settlement, now);
        let outcome = relay.start(client, head, now + LONG, now).await;
        if matches!(outcome, Ok(Progress::Complete)) {
            permit.note_end(&mut relay.settlement);
            let server = relay.release(client, now).await;
            self.recorder.record(&Record {
                server: Some(server.name()),
                ..self.describe(client, caller, End::admitted(permit, status, decided))
            });
            return None;
        }
        watch_credentials(&mut relay.pipe, client, caller, permit);
        let record = self.recorder.open(&Record {
            server: Some(relay.server.name()),
            ..self.describe(client, caller, End::admitted(permit, status, decided))
        });
        Some(LongResponse::Relay(Box::new(LongRelay {
            relay,
            failure: outcome.err(),
            upstream: upstream.clone(),
            record,
            block: self.block_watch(caller),
        })))
    }

    /// Responds to an admitted request with a file. The error says that the request is for the route's upstream.
    async fn serve_file(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        permit: &mut Permit<'_>,
        files: &Arc<Files>,
        now: Time,
    ) -> Result<Option<LongResponse>, NoFile> {
        let responder = FileResponder {
            context: self.context(caller),
            encoders: &self.state.encoders,
            client,
            permit,
            now,
        };
        let Begun { status, body } = responder.begin(files).await.ok_or(NoFile)?;
        match body {
            Some(body) if body.is_in_memory() => body.send(client).await,
            Some(body) => {
                let record =
                    self.describe(client, caller, End::admitted(permit, Some(status), now));
                return Ok(Some(LongResponse::Download(Box::new(LongDownload {
                    body,
                    record: self.recorder.open(&Record {
                        upstream: None,
                        ..record
                    }),
                    settlement: permit.detach(now),
                    block: self.block_watch(caller),
                }))));
            }
            None => {}
        }
        permit.finish(now).await;
        let record = self.describe(client, caller, End::admitted(permit, Some(status), now));
        self.recorder.record(&Record {
            upstream: None,
            ..record
        });
        Ok(None)
    }

    fn block_watch(&self, caller: &Caller) -> BlockWatch {
        BlockWatch {
            state: self.engine.state.clone(),
            proxied: caller.is_peer_trusted().then_some(caller.ip),
        }
    }

    async fn serve(&self, client: &mut Downstream, caller: &Caller) -> Option<LongResponse> {
        let intake = BodyIntake {
            readers: &self.state.body_readers,
            disk: &self.state.disk,
            max_spilled: self.settings.max_spilled,
        };
        let (decision, decided) = decide::decide(&self.engine, intake, client, caller).await;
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
                self.record(client, caller, end);
            }
            Decision::Abandoned(info) => {
                let end = End {
                    info: &info,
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
            is_gateway_error: false,
            started: caller.arrived,
            delay: end.decided.since(caller.arrived),
            duration: clock::now().since(caller.arrived),
        }
    }
}
