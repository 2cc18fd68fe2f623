//! Writes the response to a client, and ends the exchange.

use super::{Downstream, WindDown};
use crate::boxed_futures::cold_boxed;
use crate::server::session::Session;
use crate::wire::{Chunk, HeaderBuf, JOIN_UP_TO};
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use pingora::Result;
use std::pin::pin;
use std::time::Duration;
use tokio::time::timeout;

/// For reading the rest of a body that nobody wants.
const DISCARD_DEADLINE: Duration = Duration::from_secs(1);

impl Downstream {
    /// `Date` is added to a final head, and over HTTP/1 `Connection`.
    pub async fn write_head(
        &mut self,
        status: StatusCode,
        reason: Option<&str>,
        fields: HeaderBuf,
        is_last: bool,
    ) -> Result<()> {
        if self.is_grpc() {
            self.grpc_status = fields.values("grpc-status").next().and_then(grpc_status);
        }
        self.session
            .write_head(status, reason, fields, is_last)
            .await?;
        self.has_responded = is_last;
        Ok(())
    }

    pub async fn write_body(&mut self, Chunk { mut bytes, is_last }: Chunk) -> Result<()> {
        self.bytes_sent += bytes.len() as u64;
        let mut waiting = self.source_buffers + self.unread_buffers();
        // Most responses are small, and are not worth counting as buffered.
        let is_small_end = !self.is_http2() && is_last && bytes.len() <= JOIN_UP_TO;
        if self.is_http2() {
            bytes = self.guard.counted(bytes);
        } else {
            waiting += bytes.len();
        }
        let write = pin!(self.session.write_body(Chunk { bytes, is_last }));
        if is_small_end {
            write.await?;
        } else {
            self.guard.write(waiting, write).await?;
        }
        self.has_responded = is_last;
        Ok(())
    }

    /// Over HTTP/1 they only end the body.
    pub async fn write_trailers(&mut self, trailers: HeaderMap) -> Result<()> {
        if let Some(status) = trailers.get("grpc-status").filter(|_| self.is_grpc()) {
            self.grpc_status = grpc_status(status.as_bytes());
        }
        self.session.write_trailers(trailers).await?;
        self.has_responded = true;
        Ok(())
    }

    /// Ends a tunnel's direction toward the client. The other goes on.
    pub async fn close_sending(&mut self) {
        if let Session::Http1(session) = &mut self.session {
            session.close_sending().await;
        }
    }

    /// Sends a whole response of Weir's own. A small request body is read first, so that the
    /// connection can stay open.
    pub async fn respond(&mut self, status: u16, mut fields: HeaderBuf, body: Bytes) {
        if !self.is_body_read() && self.is_body_worth_discarding() {
            let _ = cold_boxed(|| timeout(DISCARD_DEADLINE, self.fill())).await;
        }
        // curl hangs if it is told of a success while it is still uploading.
        if self.is_http2() && status < 400 && !self.is_grpc() && !self.awaits_continue() {
            cold_boxed(|| self.discard()).await;
        }
        let is_last = body.is_empty() || self.request().method == Method::HEAD;
        if !self.is_grpc() && !matches!(status, 204 | 304) {
            fields.framing.length = Some(body.len() as u64);
        }
        if matches!(&self.session, Session::FastRefusal(session) if !session.may_stay_open()) {
            self.guard.sends_last_response();
        }
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if self.write_head(status, None, fields, is_last).await.is_ok() && !is_last {
            let _ = self.write_body(Chunk::last(body)).await;
        }
    }

    /// Whether the rest of the body is small and on its way, so that reading it saves the
    /// connection.
    fn is_body_worth_discarding(&self) -> bool {
        let may_stay_open =
            matches!(&self.session, Session::Http1(session) if session.may_stay_open());
        may_stay_open && !self.awaits_continue() && !self.is_declared_too_large()
    }

    /// Shows the client that the response is cut short. An HTTP/1 connection is closed by not being
    /// reused.
    pub fn abort(&mut self) {
        if self.has_responded {
            return;
        }
        match &mut self.session {
            Session::Http1(session) => session.send_held_head(),
            Session::Http2(session) => session.reset(),
            Session::FastRefusal(_) => {}
        }
    }

    /// Discards the rest of an HTTP/2 body for a moment. Leaving it unread would reset the stream,
    /// and some clients then lose the response.
    pub(in crate::server) async fn linger(&mut self) {
        if self.has_responded {
            self.discard().await;
        }
    }

    async fn discard(&mut self) {
        if !self.is_body_read() {
            let discard = async { while let Ok(Some(_)) = self.session.read_body().await {} };
            let _ = timeout(DISCARD_DEADLINE, discard).await;
        }
    }

    /// Ends an HTTP/1 exchange.
    pub(in crate::server) async fn wind_down(&mut self) -> WindDown {
        if !self.has_responded {
            return WindDown::Close;
        }
        // Pingora counts a malformed body as read.
        if !self.is_body_read() || self.upload.fault.is_some() {
            return WindDown::Linger;
        }
        let may_stay_open = match &mut self.session {
            Session::FastRefusal(session) => session.wind_down().await,
            Session::Http1(_) | Session::Http2(_) => true,
        };
        if may_stay_open {
            WindDown::Reuse
        } else {
            WindDown::Close
        }
    }
}

fn grpc_status(value: &[u8]) -> Option<u8> {
    std::str::from_utf8(value).ok()?.parse().ok()
}
