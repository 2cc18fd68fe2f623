//! Finds a server for an admitted request, tries again where that is safe, and answers if none
//! will.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;
use tracing::warn;

use super::answer::{Problem, grpc_code};
use super::call::Call;
use super::exchange::{Failure, Timing};
use crate::clock;
use crate::engine::Answer;
use crate::upstream::{Server, Upstream};

/// Connections that one request may try.
const MAX_TRIES: usize = 4;
/// A kept connection that ends within this was being closed as the request went out. Later, the
/// request is the cause.
const CLOSING_RACE: Duration = Duration::from_millis(500);

impl Call<'_> {
    pub(super) async fn forward(&mut self) {
        let snapshot = self.snapshot;
        let Some(upstream) = self
            .admission
            .route()
            .and_then(|route| snapshot.upstreams.get(route.upstream?))
        else {
            return;
        };
        if let Err(failure) = self.try_servers(upstream).await {
            Box::pin(self.fail(upstream, failure)).await;
        }
    }

    async fn try_servers(&mut self, upstream: &Upstream) -> Result<(), Failure> {
        let settings = &upstream.settings;
        let is_grpc = self.client.is_grpc();
        let mut tried = SmallVec::<[Arc<Server>; 2]>::new();
        let (mut failure, mut may_reuse) = (Failure::NoServer, true);
        for _ in 0..MAX_TRIES {
            let Some(server) = upstream.pick(&tried, self.now) else {
                break;
            };
            let reused = if may_reuse {
                server.reuse(is_grpc).await
            } else {
                None
            };
            let was_reused = reused.is_some();
            let connection = match reused {
                Some(connection) => Ok(connection),
                None => {
                    Box::pin(server.connect(
                        is_grpc,
                        settings.connect_timeout,
                        settings.response_timeout,
                    ))
                    .await
                }
            };
            let outcome = match connection {
                Ok(connection) => self.exchange(upstream, &server, connection).await,
                Err(error) if error.kind() == std::io::ErrorKind::TimedOut => Err(Failure::Unsent(
                    "connecting timed out".to_owned(),
                    Timing::TimedOut,
                )),
                Err(error) => Err(Failure::Unsent(error.to_string(), Timing::Failed)),
            };
            let Err(failed) = outcome else { return Ok(()) };
            let began = std::mem::replace(&mut self.now, clock::now());
            let was_stale = was_reused && self.now < began + CLOSING_RACE;

            // A kept connection that the server closed just as it was reused says nothing of the
            // server's health.
            let method = &self.client.request().method;
            let (cause, is_harmless) = match &failed {
                Failure::Unsent(cause, _) => (cause, true),
                Failure::Declined(cause) if self.status.is_none() => (cause, true),
                Failure::Upstream(cause, Timing::Failed) if self.status.is_none() => (
                    cause,
                    method.is_safe() || (was_stale && method.is_idempotent()),
                ),
                _ => return Err(failed),
            };
            if !was_reused && !matches!(failed, Failure::Declined(_)) {
                upstream.blame(
                    &server,
                    matches!(failed, Failure::Unsent(..)),
                    cause,
                    self.now,
                );
                tried.push(server);
            }
            if !is_harmless || self.client.kept().is_none() {
                return Err(failed);
            }
            (failure, may_reuse) = (failed, !was_reused && may_reuse);
        }
        Err(failure)
    }

    async fn fail(&mut self, upstream: &Upstream, failure: Failure) {
        self.now = clock::now();
        let name = &upstream.settings.name;
        let (problem, cause) = match &failure {
            Failure::NoServer => (
                Problem::new(503, "the upstream has no healthy server"),
                Some("it has no healthy server"),
            ),
            Failure::Unsent(cause, Timing::TimedOut)
            | Failure::Upstream(cause, Timing::TimedOut) => (
                Problem::new(504, "the upstream took too long"),
                Some(cause.as_str()),
            ),
            Failure::Unsent(cause, _)
            | Failure::Upstream(cause, _)
            | Failure::Declined(cause)
            | Failure::Unusable(cause) => (
                Problem::new(502, "the upstream failed"),
                Some(cause.as_str()),
            ),
            Failure::ClientSilent => (Problem::new(408, "the body took too long"), None),
            Failure::ClientBroken => (
                Problem::new(400, "the request is cut short or malformed"),
                None,
            ),
            Failure::ClientGone => return self.client.abort(),
        };
        if let Some(cause) = cause {
            self.proxy
                .gateway
                .process
                .telemetry
                .metrics
                .upstream_errors
                .with_label_values(&[name])
                .inc();
            if upstream.errors.allows(Duration::from_secs(1), self.now) {
                warn!("upstream `{name}` failed request {}: {cause}", self.id());
            }
        }
        if self.status.is_some() {
            if self.client.is_grpc() {
                let trailers = HeaderMap::from_iter([(
                    HeaderName::from_static("grpc-status"),
                    grpc_code(problem.status).into(),
                )]);
                if self.client.write_trailers(trailers).await.is_ok() {
                    return;
                }
            }
            return self.client.abort();
        }
        if cause.is_some() {
            let answer = Answer {
                status: problem.status,
                headers: &HeaderMap::new(),
                judgement: None,
            };
            self.admission.answered(&answer, false, self.now).await;
        } else {
            self.client.close_after();
        }
        self.admission.finish(self.now).await;
        self.answer(&problem).await;
    }
}
