//! Relays a request and its answer over one connection, and tells the permit how it goes.

use std::time::Duration;

use http::{Method, StatusCode};

use super::coding::{self, Coding};
use super::encoder::Encoder;
use super::failure::Failure;
use super::pipe::Pipe;
use super::request_head::{self, Outbound};
use super::{edits, quota, response_head, withhold};
use crate::clock;
use crate::engine::Permit;
use crate::limit::Time;
use crate::policy::{Answer, Facts};
use crate::request::MAX_BODY;
use crate::seldom::seldom;
use crate::server::Client;
use crate::upstream::Event;
use crate::wire::Fields;

/// Informational heads before the final one.
const MAX_INTERIM: usize = 16;
/// An answer whose body takes longer than this is left to a `Stream`.
const LONG: Duration = Duration::from_secs(1);

/// A body of no stated length whose first kibibyte takes longer than this is taken for a stream.
const PROMPT: Duration = Duration::from_millis(10);

/// For the start of an answer that holds a login's verdict.
const VERDICT_DEADLINE: Duration = Duration::from_secs(10);

/// One try of a request.
pub struct Exchange<'a, 'e> {
    client: &'a mut Client,
    permit: &'a mut Permit<'e>,
    pipe: Pipe,
    outbound: Outbound<'a>,

    interim_heads: usize,
    /// When the try began, and then when its answer did.
    now: Time,
}

impl<'a, 'e> Exchange<'a, 'e> {
    pub fn new(
        client: &'a mut Client,
        permit: &'a mut Permit<'e>,
        pipe: Pipe,
        outbound: Outbound<'a>,

        now: Time,
    ) -> Exchange<'a, 'e> {
        Exchange {
            client,
            permit,
            pipe,
            outbound,
            interim_heads: 0,
            now,
        }
    }

    /// Finishes the permit, or gives the pipe of a tunnel or of an answer that is still going on
    /// after a while.
    pub async fn run(mut self) -> Result<Option<Box<Pipe>>, Failure> {
        self.begin().await?;
        loop {
            let pause = if self.pipe.is_answering {
                self.now + LONG
            } else {
                Time::NEVER
            };
            let Some(event) = self.pipe.receive(self.client, pause).await? else {
                break;
            };
            let is_last = event.is_last();
            self.relay(event).await?;
            if is_last {
                self.pipe
                    .release(self.client, self.outbound.server, self.now)
                    .await;
                return Ok(None);
            }
            if self.pipe.is_tunnel || (pause != Time::NEVER && clock::now() >= pause) {
                break;
            }
        }
        Ok(Some(Box::new(self.pipe)))
    }

    /// Sends the head, and as much of the body as has been read.
    async fn begin(&mut self) -> Result<(), Failure> {
        let has_body = self.client.has_body();
        self.client.source_buffers = self.pipe.connection.buffers();
        let unsent = |error: Box<pingora::Error>| Failure::of_sending_head(&error);
        let mut fields = self
            .outbound
            .fields(self.client, self.permit, &self.pipe.connection);
        let route = self.permit.route();
        let facts = self
            .outbound
            .refuser
            .facts(self.client, self.permit.findings());
        edits::apply(&route.handling.request_headers, &facts, &mut fields);
        if self.permit.reads_answer() {
            fields.remove(&["accept-encoding"]);
            fields.add("Accept-Encoding", "identity");
        }
        let mut target = request_head::target(&facts, route);
        if let Some(keys) = self
            .outbound
            .refuser
            .policy
            .api_keys
            .as_ref()
            .filter(|keys| keys.is_withheld)
        {
            target = withhold::from_query(keys, &target).into();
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
            seldom(|| self.pipe.send_start(self.client)).await?;
        }
        Ok(())
    }

    /// Passes a part of the answer on to the client.
    async fn relay(&mut self, event: Event) -> Result<(), Failure> {
        match event {
            Event::Head { status, is_last } => {
                self.check_head(status)?;
                self.outbound.upstream.credit(self.outbound.server);
                if status == StatusCode::SWITCHING_PROTOCOLS {
                    self.pipe.open_tunnel();
                    self.client.upload.max_body = None;
                }
                self.relay_head(status, is_last).await
            }
            Event::Body(piece) => {
                self.permit.observe(&piece.bytes);
                if piece.is_last {
                    self.free_slots().await;
                }
                self.pipe.outflow.write_body(self.client, piece).await
            }
            Event::Trailers(trailers) => {
                self.free_slots().await;
                seldom(|| self.pipe.outflow.write_trailers(self.client, trailers)).await
            }
        }
    }

    fn check_head(&mut self, status: StatusCode) -> Result<(), Failure> {
        self.interim_heads += usize::from(status.is_informational());
        if self.interim_heads > MAX_INTERIM {
            return Err(Failure::Unusable(
                "it sent too many informational answers".into(),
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

    /// A final head also settles the permit, and gets Weir's own fields.
    async fn relay_head(&mut self, status: StatusCode, is_last: bool) -> Result<(), Failure> {
        if status == StatusCode::CONTINUE
            || (status.is_informational() && !response_head::takes_interim(self.client))
        {
            return Ok(());
        }
        let mut fields = response_head::fields(self.client, self.pipe.head()?, is_last);
        if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS {
            self.now = clock::now();
            self.pipe.is_answering = true;
            self.client.upload.release_if_sent();
            let mut body = None;
            if self.permit.needs_start() && !self.pipe.is_tunnel {
                body = seldom(|| self.read_start(&fields, is_last)).await;
            }
            self.settle(status, &mut fields, body.as_deref()).await?;
            if self.permit.route().handling.compress {
                seldom(|| self.compress(status, &mut fields, is_last)).await;
            }
        }
        if is_last {
            self.permit.finish(self.now).await;
        }
        let reason = self.pipe.head()?.get_reason_phrase();
        let written = self
            .client
            .write_head(status, reason, fields, is_last)
            .await;
        written.map_err(|_| Failure::ClientGone)
    }

    /// The first 64 KiB of the answer's body. `None` if they are encoded, or do not come.
    async fn read_start(&mut self, fields: &Fields, is_last: bool) -> Option<Vec<u8>> {
        if coding::is_encoded(fields) {
            return None;
        }
        if !is_last {
            self.pipe
                .read_ahead(self.client, MAX_BODY as u64, self.now + VERDICT_DEADLINE)
                .await;
        }
        let outflow = &self.pipe.outflow;
        let start: Vec<u8> = outflow
            .pieces_ahead()
            .flatten()
            .copied()
            .take(MAX_BODY)
            .collect();
        (is_last || outflow.is_all_ahead() || start.len() == MAX_BODY).then_some(start)
    }

    /// Tells the permit of the answer, and adds the fields that follow from that.
    async fn settle(
        &mut self,
        status: StatusCode,
        fields: &mut Fields,
        body: Option<&[u8]>,
    ) -> Result<(), Failure> {
        let refuser = self.outbound.refuser;
        let headers = &self.pipe.head()?.headers;
        let answer = Answer {
            body,
            ..Answer::new(status.as_u16(), headers)
        };
        let cookie = self
            .permit
            .answered(&answer, refuser.caller.scheme, self.now)
            .await;
        let findings = self.permit.findings();
        quota::add(
            fields,
            headers,
            &findings.verdicts,
            &refuser.settings.dialects,
            self.now,
        );
        let edits = &self.permit.route().handling.response_headers;
        if !edits.is_empty() {
            let facts = Facts {
                status: Some(status.as_u16()),
                ..refuser.facts(self.client, findings)
            };
            edits::apply(edits, &facts, fields);
        }
        if let Some(cookie) = cookie {
            fields.add("Set-Cookie", cookie);
        }
        Ok(())
    }

    /// Has the body compressed if it is fit for that, and makes `fields` say so.
    async fn compress(&mut self, status: StatusCode, fields: &mut Fields, is_last: bool) {
        let declared = fields.framing.length;
        if !coding::is_compressible(status, fields) {
            return;
        }
        if status == StatusCode::NOT_MODIFIED {
            coding::vary(fields);
            return coding::confirm_copy(fields, self.client.request());
        }
        if declared.is_some_and(|length| length < coding::LEAST) {
            return;
        }
        coding::vary(fields);
        let Some(wanted) = Coding::wanted_by(self.client.request()) else {
            return;
        };
        if declared.is_none() && !is_last {
            self.pipe
                .read_ahead(self.client, coding::LEAST, self.now + PROMPT)
                .await;
        }
        if declared.unwrap_or(self.pipe.outflow.bytes_ahead()) < coding::LEAST {
            return;
        }
        if self.client.request().method != Method::HEAD {
            let refuser = self.outbound.refuser;
            let client = refuser.policy.client_ip.id(refuser.caller.ip);
            self.pipe.outflow.encoder = Encoder::start(self.outbound.encoders, client, wanted);
            if self.pipe.outflow.encoder.is_none() {
                return;
            }
        }
        wanted.announce(fields, self.client.request().version);
    }

    /// Done before the last bytes go, so that the client's next request is sure to find the slots
    /// free.
    async fn free_slots(&mut self) {
        self.permit.finish(self.now).await;
    }
}
