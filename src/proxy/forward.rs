//! Finds a server for an admitted request, tries again where that is safe, and answers if none
//! will.
//!
//! The invariant: a request that may have had an effect is never sent twice.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, Method};
use smallvec::SmallVec;
use tracing::warn;

use super::exchange::Exchange;
use super::failure::{Failure, Timing};
use super::pipe::Pipe;
use super::refuse::{Refuser, grpc_code};
use super::request_head::Outbound;
use crate::clock;
use crate::engine::{Answer, Permit};
use crate::limit::Time;
use crate::server::Client;
use crate::telemetry::Telemetry;
use crate::upstream::{Needs, Server, Upstream};

/// Connections that one request may try.
const MAX_TRIES: usize = 4;
/// A kept connection that ends within this was being closed as the request went out. Later, the
/// request is the cause.
const CLOSING_RACE: Duration = Duration::from_millis(500);

/// Takes one request to its upstream.
pub struct Forwarder<'a> {
    pub upstream: &'a Upstream,
    pub telemetry: &'a Telemetry,
    pub refuser: Refuser<'a>,
}

/// An answer that is still going on.
pub struct Unfinished {
    pub pipe: Box<Pipe>,
    pub server: Arc<Server>,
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
            Err(failure) => (Box::pin(self.fail(client, permit, failure)).await, None),
        }
    }

    async fn try_servers(
        &self,
        client: &mut Client,
        permit: &mut Permit<'_>,
        mut now: Time,
    ) -> Result<Option<Unfinished>, Failure> {
        let upstream = self.upstream;
        let Refuser {
            policy,
            settings,
            caller,
        } = self.refuser;
        let needs = if client.is_grpc() {
            Needs::Http2
        } else {
            Needs::Any
        };
        let mut tried = SmallVec::<[Arc<Server>; 2]>::new();
        let mut last_failure = Failure::NoServer;
        let mut may_reuse = true;
        for _ in 0..MAX_TRIES {
            let Some(server) = upstream.pick(&tried, now) else {
                break;
            };
            let kept = if may_reuse {
                server.reuse(needs).await
            } else {
                None
            };
            let was_kept = kept.is_some();
            let connection = match kept {
                Some(connection) => Ok(connection),
                None => Box::pin(upstream.connect(&server, needs)).await,
            };
            let outcome = match connection {
                Ok(connection) => {
                    let address_header = &policy.client_ip.header;
                    let outbound = Outbound {
                        caller,
                        address_header,
                        upstream,
                        server: &server,
                    };
                    Exchange::new(
                        client,
                        permit,
                        connection,
                        outbound,
                        &settings.dialects,
                        now,
                    )
                    .run()
                    .await
                }
                Err(error) => Err(Failure::of_connecting(&error)),
            };
            let failure = match outcome {
                Ok(pipe) => return Ok(pipe.map(|pipe| Unfinished { pipe, server })),
                Err(failure) => failure,
            };
            if permit.status().is_some() {
                return Err(failure);
            }

            let began = std::mem::replace(&mut now, clock::now());
            // A kept connection that the server closed just as it was reused says nothing of the
            // server's health.
            if was_kept {
                may_reuse = false;
            } else if self.blame(&server, &failure, now) {
                tried.push(server);
            }
            let was_stale = was_kept && now < began + CLOSING_RACE;
            if !is_safe_to_repeat(&failure, &client.request().method, was_stale)
                || client.kept().is_none()
            {
                return Err(failure);
            }
            last_failure = failure;
        }
        Err(last_failure)
    }

    /// Counts a failure on a new connection against its server, and says whether it was the
    /// server's fault.
    fn blame(&self, server: &Server, failure: &Failure, now: Time) -> bool {
        match failure {
            Failure::Unsent(cause, _) => self.upstream.blame_unreachable(server, cause, now),
            Failure::Upstream(cause, Timing::Failed) => {
                self.upstream.blame_unanswered(server, cause, now)
            }
            _ => return false,
        }
        true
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
            let answer = Answer {
                status,
                headers: &HeaderMap::new(),
                judgement: None,
            };
            permit
                .answered(&answer, self.refuser.caller.peer.scheme, now)
                .await;
        } else {
            client.close_after();
        }
        permit.finish(now).await;
        self.refuser.fail(client, status, detail).await;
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

/// Whether sending the request again can do no harm. `was_stale` says that its connection was being
/// closed anyway.
fn is_safe_to_repeat(failure: &Failure, method: &Method, was_stale: bool) -> bool {
    match failure {
        Failure::Unsent(..) | Failure::Declined(_) => true,
        Failure::Upstream(_, Timing::Failed) => {
            method.is_safe() || (was_stale && method.is_idempotent())
        }
        _ => false,
    }
}

/// Ends an answer that has begun and cannot be completed. A gRPC client that is still there is told
/// the `status`.
pub async fn cut_short(client: &mut Client, status: Option<u16>) {
    if let Some(status) = status.filter(|_| client.is_grpc()) {
        let trailer = (
            HeaderName::from_static("grpc-status"),
            grpc_code(status).into(),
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
