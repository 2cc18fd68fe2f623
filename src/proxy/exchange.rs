//! Relays a request and its answer over one connection, and tells the permit how it goes.

use std::time::Duration;

use http::StatusCode;

use super::failure::Failure;
use super::pipe::Pipe;
use super::request_head::{self, Outbound};
use super::{Dialect, quota, response_head};
use crate::clock;
use crate::engine::{Answer, Permit};
use crate::limit::Time;
use crate::server::Client;
use crate::upstream::Event;
use crate::wire::Piece;

/// Informational heads before the final one.
const MAX_INTERIM: usize = 16;
/// An answer whose body takes longer than this is left to a `Stream`.
const LONG: Duration = Duration::from_secs(1);

/// One try of a request.
pub struct Exchange<'a, 'e> {
    client: &'a mut Client,
    permit: &'a mut Permit<'e>,
    pipe: Pipe,
    outbound: Outbound<'a>,
    dialects: &'a [Dialect],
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
        dialects: &'a [Dialect],
        now: Time,
    ) -> Exchange<'a, 'e> {
        Exchange {
            client,
            permit,
            pipe,
            outbound,
            dialects,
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
        let fields = self
            .outbound
            .fields(self.client, self.permit, &self.pipe.connection);
        let target = request_head::target(&self.client.head(), self.permit.route());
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
            let bytes = self.client.kept().unwrap_or_default();
            let is_last = self.client.is_body_read();
            Box::pin(self.pipe.send(Piece { bytes, is_last })).await;
        }
        Ok(())
    }

    /// Passes a part of the answer on to the client.
    async fn relay(&mut self, event: Event) -> Result<(), Failure> {
        let written = match event {
            Event::Head { status, is_last } => {
                self.check_head(status)?;
                self.outbound.upstream.credit(self.outbound.server);
                if status == StatusCode::SWITCHING_PROTOCOLS {
                    self.pipe.open_tunnel();
                }
                self.relay_head(status, is_last).await
            }
            Event::Body(piece) => {
                if piece.is_last {
                    self.free_slots().await;
                }
                self.client.write_body(piece).await
            }
            Event::Trailers(trailers) => {
                self.free_slots().await;
                self.client.write_trailers(trailers).await
            }
        };
        written.map_err(|_| Failure::ClientGone)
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
    async fn relay_head(&mut self, status: StatusCode, is_last: bool) -> pingora::Result<()> {
        if status == StatusCode::CONTINUE
            || (status.is_informational() && !response_head::takes_interim(self.client))
        {
            return Ok(());
        }
        let head = self.pipe.connection.head()?;
        let mut fields = response_head::fields(self.client, head, is_last);
        if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS {
            self.now = clock::now();
            self.pipe.is_answering = true;
            let answer = Answer {
                status: status.as_u16(),
                headers: &head.headers,
                judgement: None,
            };
            let scheme = self.outbound.caller.scheme;
            if let Some(cookie) = self.permit.answered(&answer, scheme, self.now).await {
                fields.add("Set-Cookie", cookie);
            }
            let verdicts = &self.permit.findings().verdicts;
            quota::add(
                &mut fields,
                &head.headers,
                verdicts,
                self.dialects,
                self.now,
            );
        }
        if is_last {
            self.permit.finish(self.now).await;
        }
        self.client
            .write_head(status, head.get_reason_phrase(), fields, is_last)
            .await
    }

    /// Done before the last bytes go, so that the client's next request is sure to find the slots
    /// free.
    async fn free_slots(&mut self) {
        self.permit.finish(self.now).await;
    }
}
