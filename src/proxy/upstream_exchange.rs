//! Sends a request over one connection, and prepares the head of its response for the client.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Method, StatusCode};

use super::client_info::Caller;
use super::compression::Encoder;
use super::content_encoding;
use super::content_encoding::Coding;
use super::context::Origin;
use super::llm_usage_edits::rejects_usage_option;
use super::relay::ResponseHead;
use super::request_head::Outbound;
use super::slot_release::QUIET;
use super::upstream_failure::Failure;
use super::upstream_io::Pipe;
use super::{login_probe, response_head};
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::engine::Permit;
use crate::limit::Time;
use crate::policy::UpstreamResponse;
use crate::request::MAX_BODY;
use crate::server::Downstream;
use crate::upstream::Event;
use crate::wire::{Framing, HeaderBuf};

/// Informational heads before the final one.
const MAX_INTERIM: usize = 16;
/// A request that waits longer than this for a head, or for the end of a body, counts as a long one.
pub const LONG: Duration = Duration::from_secs(1);

/// A body of no stated length whose first kibibyte takes longer than this is taken for a stream.
const PROMPT: Duration = Duration::from_millis(10);

/// For the start of a response that holds a login's verdict.
const VERDICT_DEADLINE: Duration = Duration::from_secs(10);

/// One try of a request.
pub struct Exchange<'a, 'e> {
    client: &'a mut Downstream,
    permit: &'a mut Permit<'e>,
    pipe: &'a mut Pipe,
    outbound: Outbound<'a>,
    interim_heads: usize,
    /// Whether the server is ejected, and the request can go to another if this one is still unavailable.
    pub is_repeatable_trial: bool,
    /// When the try began, and then when its response did.
    now: Time,
}

/// Has `pipe` fail as soon as the request's credentials are no longer good.
pub fn watch_credentials(
    pipe: &mut Pipe,
    client: &Downstream,
    caller: &Caller,
    permit: &Permit<'_>,
) {
    if pipe.revocation.is_none() {
        pipe.revocation = until_revoked(client, caller, permit);
    }
}

/// A future that ends when the request's credentials are no longer good. `None` if it has none.
pub fn until_revoked(
    client: &Downstream,
    caller: &Caller,
    permit: &Permit<'_>,
) -> Option<BoxFuture<'static, ()>> {
    let identity = Some(&permit.info().identity).filter(|identity| identity.is_anyone())?;
    caller.with_request(client, |request| {
        permit.engine().until_revoked(request, identity).boxed()
    })
}

impl<'a, 'e> Exchange<'a, 'e> {
    pub fn new(
        client: &'a mut Downstream,
        permit: &'a mut Permit<'e>,
        pipe: &'a mut Pipe,
        outbound: Outbound<'a>,
        now: Time,
    ) -> Exchange<'a, 'e> {
        Exchange {
            client,
            permit,
            pipe,
            outbound,
            interim_heads: 0,
            is_repeatable_trial: false,
            now,
        }
    }

    /// Returns when the response's final head has come, and the permit has been told of it.
    pub async fn run(&mut self) -> Result<ResponseHead, Failure> {
        self.begin().await?;
        let has_credentials = self.permit.info().identity.is_anyone();
        let mut pause = if has_credentials {
            self.now + LONG
        } else {
            Time::NEVER
        };
        if !self.pipe.is_request_sent() && self.permit.has_adaptive_slot() {
            cold_boxed(|| self.upload_untimed()).await?;
        }
        loop {
            let Some(event) = self.pipe.receive(self.client, pause).await? else {
                watch_credentials(
                    self.pipe,
                    self.client,
                    self.outbound.context.caller,
                    self.permit,
                );
                pause = Time::NEVER;
                continue;
            };
            let Event::Head { status, is_last } = event else {
                return Err(Failure::Unusable("it sent a body before any head".into()));
            };
            self.check_head(status)?;
            self.judge_server(status)?;
            if status == StatusCode::SWITCHING_PROTOCOLS {
                self.pipe.open_tunnel();
                self.client.upload_mut().set_max_body(None);
            } else if status.is_informational() {
                cold_boxed(|| self.relay_interim(status)).await?;
                continue;
            }
            return self.prepare_head(status, is_last).await;
        }
    }

    /// Sends the head, and as much of the body as has been read.
    async fn begin(&mut self) -> Result<(), Failure> {
        let has_body = self.client.has_body();
        self.client
            .set_source_buffers(self.pipe.connection.buffers());
        let unsent = |error: Box<pingora::Error>| Failure::of_sending_head(&error);
        let (target, mut fields) =
            self.outbound
                .head(self.client, self.permit, &self.pipe.connection, &[]);
        if let Some(editor) = &self.pipe.editor {
            fields.framing =
                Framing::of_length(editor.edited_length(self.client.upload().received()));
        }
        let method = &self.client.request().method;
        self.pipe
            .connection
            .send_head(method, &target, fields, !has_body)
            .await
            .map_err(unsent)?;
        self.permit.sent();
        if has_body {
            self.client
                .invite_body()
                .await
                .map_err(|_| Failure::ClientGone)?;
            cold_boxed(|| self.pipe.send_start(self.client)).await?;
        }
        Ok(())
    }

    /// Sends the rest of the body under `max_in_flight: auto`, which must not take the client's time for the
    /// backend's. Returns when the body is sent, a response has begun, or the upload has given up its slot.
    async fn upload_untimed(&mut self) -> Result<(), Failure> {
        self.permit.upload_began(clock::now());
        watch_credentials(
            self.pipe,
            self.client,
            self.outbound.context.caller,
            self.permit,
        );
        self.pipe.pauses_when_sent = true;
        let event = self.pipe.receive(self.client, self.now + QUIET).await;
        self.pipe.pauses_when_sent = false;
        match event? {
            Some(event) => self.pipe.outflow.ahead.push_front(event),
            None if self.pipe.is_request_sent() => self.permit.upload_ended(clock::now()),
            None => self.permit.release_adaptive_slot(clock::now()),
        }
        Ok(())
    }

    /// Counts a head for or against the server's health. A trial that fails is sent to another server.
    fn judge_server(&mut self, status: StatusCode) -> Result<(), Failure> {
        let Outbound {
            upstream,
            server,
            context,
            ..
        } = self.outbound;
        match status.as_u16() {
            502..=504 => {
                let client = context.policy().client_ip.id(context.caller.ip);
                let is_ejected = upstream.note_unavailable(server, client, clock::now());
                if is_ejected && self.is_repeatable_trial && self.client.upload().can_read_again() {
                    return Err(Failure::Declined(format!(
                        "it still responds with {status}"
                    )));
                }
            }
            100 | 102..200 => {}
            _ => upstream.note_success(server),
        }
        Ok(())
    }

    fn check_head(&mut self, status: StatusCode) -> Result<(), Failure> {
        self.interim_heads += usize::from(status.is_informational());
        if self.interim_heads > MAX_INTERIM {
            return Err(Failure::Unusable(
                "it sent too many informational responses".into(),
            ));
        }
        if self
            .pipe
            .connection
            .head()
            .is_ok_and(|head| !response_head::is_coding_relayable(self.client, head))
        {
            return Err(Failure::Unusable(
                "it used a transfer coding other than `chunked`".into(),
            ));
        }
        Ok(())
    }

    async fn relay_interim(&mut self, status: StatusCode) -> Result<(), Failure> {
        if status == StatusCode::CONTINUE || !response_head::takes_interim(self.client) {
            return Ok(());
        }
        let head = self.pipe.head()?;
        let fields = response_head::fields(self.client, head, false);
        let written = self
            .client
            .write_head(status, head.get_reason_phrase(), fields, false);
        written.await.map_err(|_| Failure::ClientGone)
    }

    /// Tells the permit of the final head, and adds Weir's own fields to it.
    async fn prepare_head(
        &mut self,
        status: StatusCode,
        is_last: bool,
    ) -> Result<ResponseHead, Failure> {
        let mut fields = response_head::fields(self.client, self.pipe.head()?, is_last);
        self.now = clock::now();
        self.pipe.is_responding = true;
        if self.pipe.editor.is_some() {
            cold_boxed(|| self.undo_usage_request(status, &mut fields, is_last)).await?;
        }
        self.client.upload_mut().release_if_sent();
        let mut body = None;
        if self.permit.needs_start() && !self.pipe.is_tunnel {
            body = cold_boxed(|| self.read_start(&fields, is_last)).await;
        }
        self.settle(status, &mut fields, body.as_deref()).await?;
        if self.permit.route().options.compress {
            cold_boxed(|| self.compress(status, &mut fields, is_last)).await;
        }
        Ok(ResponseHead {
            status,
            fields,
            is_last,
        })
    }

    /// Keeps from the client what follows from Weir's asking for usage: an extra event, or an error.
    async fn undo_usage_request(
        &mut self,
        status: StatusCode,
        fields: &mut HeaderBuf,
        is_last: bool,
    ) -> Result<(), Failure> {
        if !self
            .permit
            .meter()
            .llm_call()
            .is_some_and(|call| call.hides_usage_event)
        {
            return Ok(());
        }
        if matches!(status.as_u16(), 400 | 422) {
            let body = self.read_start(fields, is_last).await;
            if body.is_some_and(|body| rejects_usage_option(&body)) {
                return Err(Failure::UsageOptionRejected);
            }
        }
        let is_events = fields
            .values("content-type")
            .any(|kind| kind.starts_with(b"text/event-stream"));
        if is_events && !is_last && !content_encoding::is_encoded(fields) {
            self.pipe.outflow.usage_filter = Some(Box::default());
            let is_chunked = self.client.request().version == http::Version::HTTP_11;
            fields.framing = if is_chunked {
                Framing::chunked()
            } else {
                Framing::default()
            };
        }
        Ok(())
    }

    /// The first 64 KiB of the response's body. `None` if they are encoded, or do not come.
    async fn read_start(&mut self, fields: &HeaderBuf, is_last: bool) -> Option<Vec<u8>> {
        if content_encoding::is_encoded(fields) {
            return None;
        }
        if !is_last {
            self.pipe
                .read_ahead(self.client, MAX_BODY as u64, self.now + VERDICT_DEADLINE)
                .await;
        }
        let outflow = &self.pipe.outflow;
        let start: Vec<u8> = outflow
            .chunks_ahead()
            .flatten()
            .copied()
            .take(MAX_BODY)
            .collect();
        (is_last || outflow.is_all_ahead() || start.len() == MAX_BODY).then_some(start)
    }

    /// Tells the permit of the response, and adds the fields that follow from that.
    async fn settle(
        &mut self,
        status: StatusCode,
        fields: &mut HeaderBuf,
        body: Option<&[u8]>,
    ) -> Result<(), Failure> {
        let context = self.outbound.context;
        let headers = &self.pipe.head()?.headers;
        let mut response = UpstreamResponse {
            body,
            ..UpstreamResponse::new(status.as_u16(), headers)
        };
        if self.permit.needs_probe(&response, self.now) {
            let mut head_without = |dropped| {
                self.outbound
                    .head(self.client, self.permit, &self.pipe.connection, dropped)
            };
            let (target, without) = head_without(&["authorization", "cookie"]);
            let heads = [without, head_without(&["cookie"]).1];
            let backend = (self.outbound.upstream, &**self.outbound.server);
            let (method, status) = (&self.client.request().method, response.status);
            response.needed_credentials = cold_boxed(|| {
                login_probe::needs_credentials(backend, method, &target, heads, status)
            })
            .await;
        }
        let cookie = self
            .permit
            .responded(&response, context.caller.scheme, self.now)
            .await;
        let request = context.decided(self.client, self.permit.info());
        request.add_headers(
            fields,
            Origin::Route(Some(headers)),
            (status.as_u16(), None),
            self.now,
        );
        if let Some(cookie) = cookie {
            fields.add("Set-Cookie", cookie);
        }
        Ok(())
    }

    /// Has the body compressed if it is fit for that, and makes `fields` say so.
    async fn compress(&mut self, status: StatusCode, fields: &mut HeaderBuf, is_last: bool) {
        self.outbound
            .encoders
            .etags
            .note(&self.client.head(), fields);
        let declared = fields.framing.length;
        if !content_encoding::is_compressible(status, fields) {
            return;
        }
        if status == StatusCode::NOT_MODIFIED {
            content_encoding::vary(fields);
            return content_encoding::confirm_copy(fields, self.client.request());
        }
        if declared.is_some_and(|length| length < content_encoding::LEAST) {
            return;
        }
        content_encoding::vary(fields);
        let Some(wanted) = Coding::wanted_by(self.client.request()) else {
            return;
        };
        if declared.is_none() && !is_last {
            self.pipe
                .read_ahead(self.client, content_encoding::LEAST, self.now + PROMPT)
                .await;
        }
        if declared.unwrap_or(self.pipe.outflow.bytes_ahead()) < content_encoding::LEAST {
            return;
        }
        if self.client.request().method != Method::HEAD {
            let context = self.outbound.context;
            let client = context.policy().client_ip.id(context.caller.ip);
            self.pipe.outflow.encoder =
                Encoder::start(self.outbound.encoders, client, self.client.guard(), wanted);
            if self.pipe.outflow.encoder.is_none() {
                return;
            }
        }
        wanted.announce(fields, self.client.request().version);
    }
}
