//! Relays a request and its answer over one connection, streaming both ways.
//!
//! Either side may stop reading while it writes, and a server may answer before it has the whole
//! request. So the answer is listened for at all times, while the request's body moves a piece at a
//! time:
//!
//! ```text
//! Reading --a piece--> Sending --sent--> Reading, or Done after the last
//!                         |
//!                         +--the server takes no more--> Cut
//! ```
//!
//! The invariant: at most one piece is held in each direction, so a slow side slows the other and
//! fills no memory.

use std::time::Duration;

use http::StatusCode;

use super::failure::{Failure, Timing};
use super::request_head::Outbound;
use super::{Dialect, quota, response_head};
use crate::clock;
use crate::engine::{Answer, Permit};
use crate::limit::Time;
use crate::server::{Client, Keep};
use crate::upstream::{Connection, Event, Sending};
use crate::wire::Piece;

/// Informational heads before the final one.
const MAX_INTERIM: usize = 16;

/// One try of a request.
pub struct Exchange<'a, 'e> {
    client: &'a mut Client,
    permit: &'a mut Permit<'e>,
    connection: Connection,
    outbound: Outbound<'a>,
    dialects: &'a [Dialect],
    upload: Upload,
    /// Of the last piece that was sent.
    piece_length: usize,
    interim_heads: usize,
    /// When the try began, and then when its answer did.
    now: Time,
}

/// How far the request's body has got.
#[derive(Clone, Copy, PartialEq)]
enum Upload {
    /// The next piece is awaited from the client.
    Reading,
    /// A piece is on its way to the server.
    Sending {
        is_last: bool,
    },
    Done,
    /// The server stopped reading. It may still have answered.
    Cut,
}

/// The next thing to happen, on either side.
enum Next {
    Answer(Event),
    Request(Piece),
    Upload(Upload),
}

/// The side whose fault it is if nothing happens.
#[derive(Clone, Copy)]
enum Awaited {
    Client,
    Server,
}

impl<'a, 'e> Exchange<'a, 'e> {
    pub fn new(
        client: &'a mut Client,
        permit: &'a mut Permit<'e>,
        connection: Connection,
        outbound: Outbound<'a>,
        dialects: &'a [Dialect],
        now: Time,
    ) -> Exchange<'a, 'e> {
        Exchange {
            client,
            permit,
            connection,
            outbound,
            dialects,
            upload: Upload::Done,
            piece_length: 0,
            interim_heads: 0,
            now,
        }
    }

    /// If it succeeds, the permit is finished.
    pub async fn run(mut self) -> Result<(), Failure> {
        self.begin().await?;
        loop {
            match self.next().await? {
                Next::Request(piece) => Box::pin(self.send(piece)).await,
                Next::Upload(upload) => self.upload = upload,
                Next::Answer(event) => {
                    let is_last = event.is_last();
                    self.relay(event).await?;
                    if is_last {
                        break;
                    }
                }
            }
        }
        if matches!(
            self.upload,
            Upload::Done | Upload::Sending { is_last: true }
        ) {
            self.outbound
                .server
                .release(self.connection, self.now)
                .await;
        }
        Ok(())
    }

    /// Sends the head, and as much of the body as has been read.
    async fn begin(&mut self) -> Result<(), Failure> {
        let has_body = self.client.has_body();
        self.client.source_buffers = self.connection.buffers();
        let unsent = |error: Box<pingora::Error>| Failure::of_sending_head(&error);
        let (line, fields) = self
            .outbound
            .head(self.client, self.permit, &self.connection)
            .map_err(unsent)?;
        self.connection
            .send_head(line, fields, !has_body)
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
            Box::pin(self.send(Piece { bytes, is_last })).await;
        }
        Ok(())
    }

    async fn send(&mut self, piece: Piece) {
        let is_last = piece.is_last;
        self.piece_length = piece.bytes.len();
        self.upload = match self.connection.send_body(piece).await {
            Ok(()) => Upload::Sending { is_last },
            Err(_) => Upload::Cut,
        };
    }

    /// Waits for either side. The answer comes first, so that a server which echoes is not left
    /// unable to write.
    async fn next(&mut self) -> Result<Next, Failure> {
        let (patience, awaited) = self.patience();
        let may_be_repeated =
            self.client.request().method.is_idempotent() || self.connection.is_http2();
        let keep = if may_be_repeated {
            Keep::WhileSmall
        } else {
            Keep::No
        };
        // While the server takes no more of the body, the client's next pieces pile up.
        let is_stuck = matches!(self.upload, Upload::Sending { .. } | Upload::Cut);
        let _held_up = is_stuck.then(|| self.client.hold_up(self.piece_length));
        let mut alarm = std::mem::take(&mut self.client.alarm);
        // In a block, so that the clock is read only if neither side is ready.
        let silence = async { alarm.at(clock::now() + patience).await };
        let next = tokio::select! {
            biased;
            next = from_server(&mut self.connection, self.upload) => next,
            next = from_client(self.client, self.upload, keep) => next,
            () = silence => Err(match awaited {
                Awaited::Client => Failure::ClientSilent,
                Awaited::Server => Failure::Upstream(format!("silent for {patience:?}"), Timing::TimedOut),
            }),
        };
        self.client.alarm = alarm;
        if matches!(next, Err(Failure::Upstream(_, Timing::TimedOut))) {
            self.connection.retire();
        }
        next
    }

    /// How long both sides may be silent.
    fn patience(&self) -> (Duration, Awaited) {
        let settings = &self.outbound.upstream.settings;
        let is_answering = self.permit.status().is_some();
        match self.upload {
            Upload::Sending { .. } => (settings.response_timeout, Awaited::Server),
            _ if is_answering => (settings.idle_timeout, Awaited::Server),
            // A gRPC stream may be quiet for long before its first answer.
            Upload::Reading if self.client.is_grpc() => (settings.idle_timeout, Awaited::Server),
            Upload::Reading => (self.client.patience, Awaited::Client),
            Upload::Done | Upload::Cut => (settings.response_timeout, Awaited::Server),
        }
    }

    /// Passes a part of the answer on to the client.
    async fn relay(&mut self, event: Event) -> Result<(), Failure> {
        let written = match event {
            Event::Head { status, is_last } => {
                self.check_head(status)?;
                self.outbound.upstream.credit(self.outbound.server);
                if status == StatusCode::SWITCHING_PROTOCOLS {
                    self.upload = Upload::Reading;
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
        let head = self.connection.head()?;
        let mut fields = response_head::fields(self.client, head, is_last);
        if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS {
            self.now = clock::now();
            let answer = Answer {
                status: status.as_u16(),
                headers: &head.headers,
                judgement: None,
            };
            let scheme = self.outbound.caller.scheme(&self.client.request().headers);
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

async fn from_server(connection: &mut Connection, upload: Upload) -> Result<Next, Failure> {
    let failure = |error: Box<pingora::Error>| Failure::of_receiving(&error);
    let Upload::Sending { is_last } = upload else {
        return connection
            .receive()
            .await
            .map(Next::Answer)
            .map_err(failure);
    };
    Ok(
        match Box::pin(connection.until_sent()).await.map_err(failure)? {
            Sending::Answer(event) => Next::Answer(event),
            Sending::Sent if is_last => Next::Upload(Upload::Done),
            Sending::Sent => Next::Upload(Upload::Reading),
            Sending::Cut => Next::Upload(Upload::Cut),
        },
    )
}

async fn from_client(client: &mut Client, upload: Upload, keep: Keep) -> Result<Next, Failure> {
    match upload {
        Upload::Reading => client
            .read(keep)
            .await
            .map(Next::Request)
            .map_err(|_| Failure::ClientBroken),
        // Over HTTP/1 the end of the connection is behind the rest of the body.
        Upload::Sending { is_last: false } | Upload::Cut if !client.is_http2() => {
            std::future::pending().await
        }
        _ => {
            client.gone().await;
            Err(Failure::ClientGone)
        }
    }
}
