//! Finds a server for an admitted request, tries again where that is safe, and responds with an error if no
//! server does.
//!
//! The invariant: a request that may have had an effect is never sent twice.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use smallvec::SmallVec;

use super::compression::Encoders;
use super::context::RequestContext;
use super::error_response;
use super::grpc;
use super::llm_usage_edits::BodyEditor;
use super::pinned_connections;
use super::relay::{Reporter, ResponseHead, report};
use super::request_head::{Outbound, upgrade};
use super::upstream_exchange::Exchange;
use super::upstream_failure::{Failure, Timing};
use super::upstream_io::Pipe;
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::engine::Permit;
use crate::limit::Time;
use crate::policy::UpstreamResponse;
use crate::server::Downstream;
use crate::telemetry::Telemetry;
use crate::upstream::{
    Choice, Connection, Fault, Needs, Repeatable, Server, ServerInUse, Upstream,
};

/// How often one request may be sent. Servers that cannot be reached do not count.
const MAX_SENDS: usize = 4;

/// A client that leaves after waiting this long has found the server silent. Otherwise clients with
/// a shorter timeout than Weir's would keep it from ever finding that out.
const GIVES_UP_AFTER: Duration = Duration::from_secs(2);
/// A kept connection that ends within this was being closed as the request went out. Later, the
/// request is the cause.
const CLOSING_RACE: Duration = Duration::from_millis(500);

/// Takes one request to its upstream.
pub struct Forwarder<'a> {
    pub upstream: &'a Upstream,
    pub telemetry: &'a Telemetry,
    pub context: RequestContext<'a>,
    pub encoders: &'a Arc<Encoders>,
}

/// A request that a server has received.
pub struct Forwarded {
    pub pipe: Box<Pipe>,
    pub server: ServerInUse,
    /// `None` if the client has left before the response, which must still be awaited for its usage or
    /// for the request's slot.
    pub head: Option<ResponseHead>,
}

/// One try of a request: the server, and a connection to it that is open already.
struct Try {
    choice: Choice,
    kept: Option<Connection>,
    /// Whether the connection is, or is to be, this client's alone.
    is_pinned: bool,
}

/// What one request has tried so far.
struct History {
    failed: SmallVec<[Arc<Server>; 2]>,
    sends: usize,
    may_reuse: bool,
    /// Cleared when a server has refused to be asked for usage.
    asks_usage: bool,
}

impl Forwarder<'_> {
    /// Tries the upstream's servers until one responds. After a failure, call [`Forwarder::fail`].
    /// `last_failed` is set to the server of the latest try that has failed.
    pub async fn forward(
        &self,
        client: &mut Downstream,
        permit: &mut Permit<'_>,
        last_failed: &mut Option<Arc<Server>>,
        mut now: Time,
    ) -> Result<Forwarded, Failure> {
        // Some of the body may have been read while the request waited.
        client
            .upload_mut()
            .set_max_body(permit.route().options.max_body);
        if let Some(fault) = client.upload().fault() {
            return Err(Failure::ClientBroken(fault));
        }
        let binds = client.summary().has_authorization
            && pinned_connections::binds_connection(&client.request().headers);
        let needs = if client.is_grpc() {
            Needs::Http2
        } else if binds || upgrade(client, permit.route()).is_some() {
            Needs::Http1
        } else {
            Needs::Any
        };
        let mut history = History {
            failed: SmallVec::new(),
            sends: 0,
            may_reuse: true,
            asks_usage: true,
        };
        let mut last_failure = Failure::NoServer;

        while history.sends < MAX_SENDS
            && let Some(mut next) = self.choose(client, permit, &history, needs, now).await
        {
            next.is_pinned |= binds;
            let was_kept = next.kept.is_some();
            let failure = match self.open(client, permit, &mut next, needs, &history).await {
                Err(failure) => failure,
                Ok(mut pipe) => {
                    let outbound = Outbound {
                        context: self.context,
                        encoders: self.encoders,
                        upstream: self.upstream,
                        server: &next.choice.server,
                    };
                    let is_repeatable_trial =
                        next.choice.is_trial && client.request().method.is_safe();
                    let mut exchange = Exchange::new(client, permit, &mut pipe, outbound, now);
                    exchange.is_repeatable_trial = is_repeatable_trial;
                    match exchange.run().await {
                        Ok(head) => {
                            let (server, head) = (next.choice.server, Some(head));
                            return Ok(Forwarded { pipe, server, head });
                        }
                        Err(Failure::ClientGone) if goes_on_without_client(permit, &pipe) => {
                            pipe.outlasts_client = permit.outlasts_client();
                            if !permit.meter().reads_body() && !client.guard().is_cut_off() {
                                self.judge(
                                    &Failure::ClientGone,
                                    client,
                                    &next.choice,
                                    was_kept,
                                    now,
                                );
                            }
                            let (server, head) = (next.choice.server, None);
                            return Ok(Forwarded { pipe, server, head });
                        }
                        Err(failure) => failure,
                    }
                }
            };
            *last_failed = Some(Arc::clone(&next.choice.server));
            if permit.meter().status().is_some() || client.guard().is_cut_off() {
                return Err(failure);
            }

            if self.judge(&failure, client, &next.choice, was_kept, now) {
                history.failed.push(Arc::clone(&next.choice.server));
            }
            let began = std::mem::replace(&mut now, clock::now());
            let waited = now.since(began);
            history.may_reuse &= !was_kept;
            history.asks_usage &= !matches!(failure, Failure::UsageOptionRejected);
            history.sends += usize::from(was_kept || !matches!(failure, Failure::Unsent(..)));

            let method = &client.request().method;
            let is_safe_to_repeat = match &failure {
                Failure::Unsent(..) | Failure::Declined(_) | Failure::UsageOptionRejected => true,
                Failure::Upstream(_, Timing::TimedOut) => next.choice.is_trial && method.is_safe(),
                Failure::Upstream(_, Timing::Failed) => {
                    let was_stale = was_kept && waited < CLOSING_RACE;
                    method.is_safe() || (was_stale && method.is_idempotent())
                }
                _ => false,
            };
            if !is_safe_to_repeat || !client.upload().can_read_again() {
                return Err(failure);
            }
            last_failure = failure;
        }
        Err(last_failure)
    }

    /// Counts a failed try against its server, if it says anything of that. Returns whether the server is at
    /// fault.
    #[cold]
    fn judge(
        &self,
        failure: &Failure,
        client: &mut Downstream,
        choice: &Choice,
        was_kept: bool,
        began: Time,
    ) -> bool {
        let now = clock::now();
        let fault = fault(failure, client, was_kept, now.since(began));
        if let Some(fault) = fault {
            let cause = failure
                .cause()
                .unwrap_or("clients give up before it answers");
            self.upstream
                .note_failure(&choice.server, fault, cause, now);
        } else if matches!(failure, Failure::ClientGone | Failure::Overdue) && client.is_body_read()
        {
            self.upstream.note_abandoned(&choice.server, now);
        }
        fault.is_some()
    }

    /// `None` if no server is left to try.
    async fn choose(
        &self,
        client: &Downstream,
        permit: &Permit<'_>,
        history: &History,
        needs: Needs,
        now: Time,
    ) -> Option<Try> {
        if needs != Needs::Http2
            && let Some((server, connection)) =
                pinned_connections::take(client, self.context.caller.ip, self.upstream, now)
        {
            let choice = Choice {
                server: ServerInUse::new(server),
                is_trial: false,
            };
            return Some(Try {
                choice,
                kept: Some(connection),
                is_pinned: true,
            });
        }
        let repeatable = if client.request().method.is_safe() {
            Repeatable::Yes
        } else {
            Repeatable::No
        };
        let key = self.upstream.settings.balance.hash_key().and_then(|key| {
            (self.context.caller).with_request(client, |request| permit.digest_of(key, request))?
        });
        let choice = self.upstream.pick(&history.failed, repeatable, key, now)?;
        let kept = if history.may_reuse {
            choice.server.reuse(needs, now).await
        } else {
            None
        };
        Some(Try {
            choice,
            kept,
            is_pinned: false,
        })
    }

    /// Connects, unless the try has a connection, and prepares the pipe for this request.
    async fn open(
        &self,
        client: &Downstream,
        permit: &Permit<'_>,
        next: &mut Try,
        needs: Needs,
        history: &History,
    ) -> Result<Box<Pipe>, Failure> {
        let caller = self.context.caller;
        let server = &next.choice.server;
        let connection = match next.kept.take() {
            Some(connection) => connection,
            None => cold_boxed(|| self.upstream.connect(server, needs))
                .await
                .map_err(|error| Failure::of_connecting(&error))?,
        };
        let mut pipe = Box::new(Pipe::new(
            connection,
            &self.upstream.settings,
            &permit.route().options,
            permit.info().is_llm,
        ));
        let call = permit
            .meter()
            .llm_call()
            .filter(|call| history.asks_usage && !call.usage_edits.is_empty());
        pipe.editor = call.map(|call| Box::new(BodyEditor::new(&call.usage_edits)));
        pipe.owner = next.is_pinned.then_some(caller.ip);
        if needs == Needs::Http2 {
            pipe.await_grpc(grpc::deadline(&client.request().headers, caller.arrived));
        }
        Ok(pipe)
    }

    pub fn reporter(&self) -> Reporter<'_> {
        Reporter {
            upstream: self.upstream,
            telemetry: self.telemetry,
            request_id: self.context.caller.request_id(),
        }
    }

    /// Tells the permit, the log and the client that no response will come. Gives the status that the
    /// client is sent, or `None` if it has left.
    pub async fn fail(
        &self,
        client: &mut Downstream,
        permit: &mut Permit<'_>,
        failure: Failure,
    ) -> Option<u16> {
        let now = clock::now();
        if let Some(cause) = failure.cause() {
            report(self.reporter(), cause, now);
        }
        let Some((status, detail)) = failure.response() else {
            permit.finish(now).await;
            client.abort();
            return None;
        };
        // A gRPC client's own deadline is no error of the server's.
        if status >= 500 && !matches!(failure, Failure::Overdue) {
            let headers = HeaderMap::new();
            let response = UpstreamResponse::new(status, &headers);
            permit
                .responded(&response, self.context.caller.peer.scheme, now)
                .await;
        }
        if failure.cause().is_none() {
            client.close_after();
        }
        permit.finish(now).await;
        let (context, info) = (self.context, permit.info());
        context
            .respond(
                client,
                info,
                |request| error_response::of_status(request, status, detail),
                now,
            )
            .await;
        Some(status)
    }
}

/// Whether the response must be awaited although the client has left: for its usage, or because the request
/// holds a slot while the backend works on it.
fn goes_on_without_client(permit: &Permit<'_>, pipe: &Pipe) -> bool {
    let is_sent = permit.meter().is_sent() && pipe.is_request_sent();
    is_sent && (permit.meter().reads_body() || permit.outlasts_client())
}

/// What a try that failed after `waited` says of its server. A kept connection that was closed says
/// nothing.
fn fault(
    failure: &Failure,
    client: &mut Downstream,
    was_kept: bool,
    waited: Duration,
) -> Option<Fault> {
    match failure {
        Failure::Upstream(_, Timing::TimedOut) => Some(Fault::Silent),
        Failure::ClientGone | Failure::Overdue
            if waited >= GIVES_UP_AFTER && client.is_body_read() =>
        {
            Some(Fault::Silent)
        }
        _ if was_kept => None,
        Failure::Unsent(_, Timing::Failed) => Some(Fault::Refused),
        Failure::Unsent(_, Timing::TimedOut) => Some(Fault::Unreachable),
        Failure::Upstream(_, Timing::Failed) => Some(Fault::Dropped),
        _ => None,
    }
}
