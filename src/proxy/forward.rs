//! Finds a server for an admitted request, tries again where that is safe, and answers if none
//! will.
//!
//! The invariant: a request that may have had an effect is never sent twice.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;
use tracing::warn;

use super::encoder::Encoders;
use super::exchange::Exchange;
use super::failure::{Failure, Timing};
use super::grpc;
use super::pinned;
use super::pipe::Pipe;
use super::refuse::Refuser;
use super::request_head::{Outbound, upgrade};
use crate::clock;
use crate::engine::Permit;
use crate::limit::Time;
use crate::policy::Answer;
use crate::seldom::seldom;
use crate::server::Client;
use crate::telemetry::Telemetry;
use crate::upstream::{Choice, Connection, Fault, Needs, Repeatable, Server, Upstream};

/// How often one request may be sent. Servers that cannot be reached do not count.
const MAX_SENDS: usize = 4;

/// A client that leaves after waiting this long has found the server silent. Otherwise clients with
/// less patience than Weir would keep it from ever finding that out.
const GIVES_UP_AFTER: Duration = Duration::from_secs(2);
/// A kept connection that ends within this was being closed as the request went out. Later, the
/// request is the cause.
const CLOSING_RACE: Duration = Duration::from_millis(500);

/// Takes one request to its upstream.
pub struct Forwarder<'a> {
    pub upstream: &'a Upstream,
    pub telemetry: &'a Telemetry,
    pub refuser: Refuser<'a>,
    pub encoders: &'a Arc<Encoders>,
}

/// An answer that is still going on.
pub struct Unfinished {
    pub pipe: Box<Pipe>,
    pub server: Arc<Server>,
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
}

impl Forwarder<'_> {
    /// Gives the status of the answer, or `None` if the client left before there was one. The
    /// permit is finished, unless the answer is not.
    pub async fn forward(
        &self,
        client: &mut Client,
        permit: &mut Permit<'_>,
        now: Time,
    ) -> (Option<u16>, Option<Unfinished>) {
        match self.try_servers(client, permit, now).await {
            Ok(unfinished) => (permit.status(), unfinished),
            Err(failure) => (seldom(|| self.fail(client, permit, failure)).await, None),
        }
    }

    async fn try_servers(
        &self,
        client: &mut Client,
        permit: &mut Permit<'_>,
        mut now: Time,
    ) -> Result<Option<Unfinished>, Failure> {
        // Some of the body may have been read while the request waited.
        client.upload.max_body = permit.route().handling.max_body;
        if let Some(fault) = client.upload.fault() {
            return Err(Failure::ClientBroken(fault));
        }
        let binds = pinned::binds_connection(&client.request().headers);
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
        };
        let mut last_failure = Failure::NoServer;

        while history.sends < MAX_SENDS
            && let Some(mut next) = self.choose(client, &history, needs, now).await
        {
            next.is_pinned |= binds;
            let was_kept = next.kept.is_some();
            let failure = match self.send(client, permit, &mut next, needs, now).await {
                Ok(pipe) => {
                    return Ok(pipe.map(|pipe| Unfinished {
                        pipe,
                        server: next.choice.server,
                    }));
                }
                Err(failure) => failure,
            };
            if permit.status().is_some() {
                return Err(failure);
            }

            let began = std::mem::replace(&mut now, clock::now());
            let waited = now.since(began);
            if let Some(fault) = fault(&failure, client, was_kept, waited) {
                let cause = failure
                    .cause()
                    .unwrap_or("clients give up before it answers");
                self.upstream.blame(&next.choice.server, fault, cause, now);
                history.failed.push(next.choice.server);
            } else if matches!(failure, Failure::ClientGone | Failure::Overdue)
                && client.is_body_read()
            {
                self.upstream.doubt(&next.choice.server, now);
            }
            history.may_reuse &= !was_kept;
            history.sends += usize::from(was_kept || !matches!(failure, Failure::Unsent(..)));

            let method = &client.request().method;
            let is_safe_to_repeat = match &failure {
                Failure::Unsent(..) | Failure::Declined(_) => true,
                Failure::Upstream(_, Timing::TimedOut) => next.choice.is_trial && method.is_safe(),
                Failure::Upstream(_, Timing::Failed) => {
                    let was_stale = was_kept && waited < CLOSING_RACE;
                    method.is_safe() || (was_stale && method.is_idempotent())
                }
                _ => false,
            };
            if !is_safe_to_repeat || !client.upload.can_read_again() {
                return Err(failure);
            }
            last_failure = failure;
        }
        Err(last_failure)
    }

    /// `None` if no server is left to try.
    async fn choose(
        &self,
        client: &Client,
        history: &History,
        needs: Needs,
        now: Time,
    ) -> Option<Try> {
        if needs != Needs::Http2
            && let Some((server, connection)) =
                pinned::take(client, self.refuser.caller.ip, self.upstream, now)
        {
            let choice = Choice {
                server,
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
        let choice = self.upstream.pick(&history.failed, repeatable, now)?;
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

    async fn send(
        &self,
        client: &mut Client,
        permit: &mut Permit<'_>,
        next: &mut Try,
        needs: Needs,
        now: Time,
    ) -> Result<Option<Box<Pipe>>, Failure> {
        let caller = self.refuser.caller;
        let server = &next.choice.server;
        let connection = match next.kept.take() {
            Some(connection) => connection,
            None => seldom(|| self.upstream.connect(server, needs))
                .await
                .map_err(|error| Failure::of_connecting(&error))?,
        };
        let mut pipe = Pipe::new(
            connection,
            &self.upstream.settings,
            &permit.route().handling,
        );
        pipe.owner = next.is_pinned.then_some(caller.ip);
        if needs == Needs::Http2 {
            pipe.await_grpc(grpc::deadline(&client.request().headers, caller.arrived));
        }
        let outbound = Outbound {
            refuser: self.refuser,
            encoders: self.encoders,
            upstream: self.upstream,
            server,
        };
        Exchange::new(client, permit, pipe, outbound, now)
            .run()
            .await
    }

    /// Tells the permit, the log and the client of a failure.
    async fn fail(
        &self,
        client: &mut Client,
        permit: &mut Permit<'_>,
        failure: Failure,
    ) -> Option<u16> {
        let now = clock::now();
        if let Some(cause) = failure.cause() {
            report(
                self.upstream,
                self.telemetry,
                self.refuser.caller.request_id(),
                cause,
                now,
            );
        }
        let answer = failure.answer();
        let (Some((status, detail)), None) = (answer, permit.status()) else {
            permit.finish(now).await;
            cut_short(client, answer.map(|(status, _)| status)).await;
            return permit.status();
        };
        if failure.cause().is_some() {
            let headers = HeaderMap::new();
            let answer = Answer::new(status, &headers);
            permit
                .answered(&answer, self.refuser.caller.peer.scheme, now)
                .await;
        } else {
            client.close_after();
        }
        permit.finish(now).await;
        self.refuser
            .fail(client, permit.findings(), status, detail)
            .await;
        Some(status)
    }
}

/// Counts and logs that an upstream has failed a request.
pub fn report(
    upstream: &Upstream,
    telemetry: &Telemetry,
    request_id: &str,
    cause: &str,
    now: Time,
) {
    let name = &upstream.settings.name;
    telemetry
        .metrics
        .upstream_errors
        .with_label_values(&[name])
        .inc();
    if upstream.errors.allows(Duration::from_secs(1), now) {
        warn!("upstream `{name}` failed request {request_id}: {cause}");
    }
}

/// What a try that failed after `waited` says of its server. A kept connection that was closed says
/// nothing.
fn fault(
    failure: &Failure,
    client: &mut Client,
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

/// Ends an answer that has begun and cannot be completed. A gRPC client that is still there is told
/// the `status`.
pub async fn cut_short(client: &mut Client, status: Option<u16>) {
    if let Some(status) = status.filter(|_| client.is_grpc()) {
        let trailer = (
            HeaderName::from_static("grpc-status"),
            grpc::code(status).into(),
        );
        if client
            .write_trailers(HeaderMap::from_iter([trailer]))
            .await
            .is_ok()
        {
            return;
        }
    }
    client.abort();
}
