//! What is done with a request once it is admitted: a file, a reply of the route's own, or the upstream's response.

use super::client_info::Caller;
use super::file_response::{Begun, FileResponder};
use super::long_response::{BlockWatch, LongDownload, LongRelay, LongResponse};
use super::relay::{Progress, Relay};
use super::retry_loop::{Forwarded, Forwarder};
use super::upstream_exchange::{LONG, until_revoked, watch_credentials};
use super::{End, Proxy, direct_response};
use crate::boxed_futures::cold_boxed;
use crate::engine::{Permit, Refusal};
use crate::limit::Time;
use crate::policy::{Action, Files};
use crate::server::Downstream;
use crate::telemetry::Record;
use std::sync::Arc;

/// A route with both `files` and `upstream` has no file for the request.
struct NoFile;

impl Proxy {
    /// Replies to an admitted request, or forwards it.
    pub(super) async fn admit(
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
            Action::Forward(_) | Action::Allow if caller.peer.decide.is_some() => {
                cold_boxed(|| self.allow(client, caller, permit, decided)).await;
                return None;
            }
            // A reload has removed every upstream, and this listener stays until a restart.
            Action::Allow => {
                cold_boxed(|| self.refuse_call(client, caller, Refusal::NoRoute)).await;
                return None;
            }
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
                    revocation: until_revoked(client, caller, permit),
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
}
