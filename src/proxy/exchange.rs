//! Relays a request and its answer over one connection, streaming both ways.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use pingora::ErrorType;
use pingora::http::ResponseHeader;

use super::call::Call;
use super::{headers, quota};
use crate::clock;
use crate::engine::Answer;
use crate::upstream::{Connection, Event, Sending, Server, Upstream, describe, is_declined};
use crate::wire::Fields;

/// Informational heads before the final one.
const MAX_INTERIM: usize = 16;

/// How an exchange went wrong.
pub enum Failure {
    NoServer,
    /// The server cannot have seen the request.
    Unsent(String, Timing),
    /// The server says that it did nothing with the request, as it does when it retires a
    /// connection.
    Declined(String),
    /// The request was sent, and the answer did not come or was cut short.
    Upstream(String, Timing),
    /// The server works, but its answer cannot be passed on.
    Unusable(String),
    ClientGone,
    /// Its body is cut short, or its framing broken.
    ClientBroken,
    ClientSilent,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    Failed,
    TimedOut,
}

/// How far an exchange has got.
#[derive(Clone, Copy, PartialEq)]
enum Upload {
    /// The next piece is awaited from the client.
    Going,
    /// A piece, which may be the last, is on its way to the server.
    Sending(bool),
    Done,
    /// The server stopped reading. It may still have answered.
    Cut,
}

enum Next {
    Answer(Event),
    /// A piece of the request's body, and whether it is the last.
    Request(Bytes, bool),
    Upload(Upload),
}

impl Failure {
    fn of(error: &pingora::Error, otherwise: fn(String, Timing) -> Failure) -> Failure {
        if is_declined(error) {
            Failure::Declined(describe(error))
        } else {
            otherwise(describe(error), Timing::Failed)
        }
    }
}

impl Call<'_> {
    pub(super) async fn exchange(
        &mut self,
        upstream: &Upstream,
        server: &Server,
        mut connection: Connection,
    ) -> Result<(), Failure> {
        let settings = &upstream.settings;
        // A head that cannot be written down is no fault of the server's.
        let unsent = |error: Box<pingora::Error>| match error.etype() {
            ErrorType::InvalidHTTPHeader => Failure::ClientBroken,
            _ => Failure::of(&error, Failure::Unsent),
        };
        let has_body = self.client.has_body();
        let (head, fields) =
            headers::request(self, has_body, settings, server, connection.is_http2())
                .map_err(unsent)?;
        connection
            .send_head(head, fields, !has_body)
            .await
            .map_err(unsent)?;
        self.admission.sent();

        let mut upload = Upload::Done;
        if has_body {
            self.client
                .invite_body()
                .await
                .map_err(|_| Failure::ClientGone)?;
            let (kept, is_last) = (
                self.client.kept().unwrap_or_default(),
                self.client.is_body_read(),
            );
            upload = Box::pin(send(&mut connection, kept, is_last)).await;
        }
        let keeps_body = self.client.request().method.is_idempotent() || connection.is_http2();
        let mut interim = 0;
        loop {
            let event = match self
                .next(upstream, &mut connection, upload, keeps_body)
                .await?
            {
                Next::Answer(event) => event,
                Next::Request(piece, is_last) => {
                    upload = Box::pin(send(&mut connection, piece, is_last)).await;
                    continue;
                }
                Next::Upload(now) => {
                    upload = now;
                    continue;
                }
            };
            let is_last = matches!(
                event,
                Event::Head(_, true) | Event::Body(_, true) | Event::Trailers(_)
            );
            let is_upgrade = matches!(event, Event::Head(StatusCode::SWITCHING_PROTOCOLS, _));
            if let Event::Head(status, _) = event {
                interim += usize::from(status.is_informational());
                let fault = match connection.head() {
                    _ if interim > MAX_INTERIM => Some("it sent too many informational answers"),
                    Ok(head) if !headers::is_coding_relayable(self.client, head) => {
                        Some("it used a transfer coding other than `chunked`")
                    }
                    _ => None,
                };
                fault.map_or(Ok(()), |fault| Err(Failure::Unusable(fault.into())))?;
                upstream.credit(server);
            }
            self.relay(event, &connection, is_last)
                .await
                .map_err(|_| Failure::ClientGone)?;
            if is_upgrade {
                upload = Upload::Going;
            }
            if is_last {
                break;
            }
        }
        if matches!(upload, Upload::Done | Upload::Sending(true)) {
            server.release(connection, self.now).await;
        }
        Ok(())
    }

    /// Waits for either side. The answer comes first, so that a server which echoes is not left
    /// unable to write.
    async fn next(
        &mut self,
        upstream: &Upstream,
        connection: &mut Connection,
        upload: Upload,
        keeps_body: bool,
    ) -> Result<Next, Failure> {
        let (patience, waits_for_client) = self.patience(upstream, upload);
        let mut alarm = std::mem::take(&mut self.client.alarm);
        let client = &mut *self.client;
        let from_client = async {
            match upload {
                Upload::Going => client
                    .read(keeps_body)
                    .await
                    .map_err(|_| Failure::ClientBroken),
                // Over HTTP/1 the end of the connection is behind the rest of the body.
                Upload::Sending(false) | Upload::Cut if !client.is_http2() => {
                    std::future::pending().await
                }
                _ => {
                    client.gone().await;
                    Err(Failure::ClientGone)
                }
            }
        };
        let from_server = async {
            let Upload::Sending(is_last) = upload else {
                return connection.receive().await.map(Next::Answer);
            };
            Ok(match Box::pin(connection.until_sent()).await? {
                Sending::Answer(event) => Next::Answer(event),
                Sending::Sent => Next::Upload(if is_last { Upload::Done } else { Upload::Going }),
                Sending::Cut => Next::Upload(Upload::Cut),
            })
        };
        let next = tokio::select! {
            biased;
            next = from_server => next.map_err(|error| Failure::of(&error, Failure::Upstream)),
            piece = from_client => piece.map(|(piece, is_last)| Next::Request(piece, is_last)),
            () = async { alarm.at(clock::now() + patience).await } => Err(match waits_for_client {
                true => Failure::ClientSilent,
                false => Failure::Upstream(format!("silent for {patience:?}"), Timing::TimedOut),
            }),
        };
        self.client.alarm = alarm;
        if matches!(next, Err(Failure::Upstream(_, Timing::TimedOut))) {
            connection.retire();
        }
        next
    }

    /// How long both sides may be silent, and whether it is then the client's fault.
    fn patience(&self, upstream: &Upstream, upload: Upload) -> (Duration, bool) {
        match (self.status, upload) {
            (_, Upload::Sending(_)) => (upstream.settings.response_timeout, false),
            (Some(_), _) => (upstream.settings.idle_timeout, false),
            // A gRPC stream may be quiet for long before its first answer.
            (None, Upload::Going) if self.client.is_grpc() => {
                (upstream.settings.idle_timeout, false)
            }
            (None, Upload::Going) => (self.snapshot.settings.timeouts.body, true),
            (None, _) => (upstream.settings.response_timeout, false),
        }
    }

    async fn relay(
        &mut self,
        event: Event,
        connection: &Connection,
        is_last: bool,
    ) -> pingora::Result<()> {
        match event {
            Event::Head(..) => self.relay_head(connection.head()?, is_last).await,
            Event::Body(bytes, _) => {
                self.before_writing(is_last).await;
                self.client.write_body(bytes, is_last).await
            }
            Event::Trailers(trailers) => {
                self.before_writing(true).await;
                self.client.write_trailers(trailers).await
            }
        }
    }

    async fn relay_head(&mut self, head: &ResponseHeader, is_last: bool) -> pingora::Result<()> {
        let status = head.status;
        if status == StatusCode::CONTINUE
            || (status.is_informational() && !headers::takes_interim(self.client))
        {
            return Ok(());
        }
        let mut fields = headers::response(self.client, head, is_last);
        if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS {
            self.settle(head, &mut fields).await;
        }
        self.before_writing(is_last).await;
        self.client
            .write_head(status, head.get_reason_phrase(), fields, is_last)
            .await
    }

    /// Slots are freed before the last bytes go, so that the client's next request is sure to find
    /// them.
    async fn before_writing(&mut self, is_last: bool) {
        if is_last {
            self.admission.finish(self.now).await;
        }
    }

    /// Tells the engine of the answer, and adds Weir's own fields to it.
    async fn settle(&mut self, head: &ResponseHeader, fields: &mut Fields) {
        (self.now, self.status) = (clock::now(), Some(head.status.as_u16()));
        let answer = Answer {
            status: head.status.as_u16(),
            headers: &head.headers,
            judgement: None,
        };
        let is_secure = headers::is_https(self);
        if let Some(cookie) = self.admission.answered(&answer, is_secure, self.now).await {
            fields.add("Set-Cookie", cookie);
        }
        quota::add(
            fields,
            &head.headers,
            &self.admission,
            &self.snapshot.settings.response.dialects,
            self.now,
        );
    }
}

async fn send(connection: &mut Connection, piece: Bytes, is_last: bool) -> Upload {
    connection
        .send_body(piece, is_last)
        .await
        .map_or(Upload::Cut, |()| Upload::Sending(is_last))
}
