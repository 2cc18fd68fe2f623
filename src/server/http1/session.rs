//! One HTTP/1 request, on Pingora's session.
//!
//! A client that has only closed its sending side, and waits for its response, looks the same as one that has
//! gone. Only a write tells them apart, since the latter's system answers it with a reset. Every response
//! starts with `HTTP/1.`, so those bytes are sent ahead, one at a time, as probes.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use http::header::TRANSFER_ENCODING;
use http::{Method, StatusCode};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::Stream;
use pingora::protocols::http::v1::server::HttpSession;
use pingora::{Error, ErrorType, Result};
use tokio::time::sleep;

use super::raw_target;
use super::raw_target::Typed;
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::limit::Time;
use crate::wire::{self, Chunk, ChunkCheck, Coalescer, HeaderBuf, JOIN_UP_TO};

/// When each probe is sent, in milliseconds after the client has closed. A reset shows at the next.
const PROBES: [u64; wire::AHEAD.len()] = [0, 2, 25, 250, 1_000, 5_000, 30_000];

/// A close that is seen this soon after a response's head may have been sent before it.
const LATE_CLOSE: Duration = Duration::from_millis(200);

/// An HTTP/1 session with a client, for one request and its response.
pub struct Session {
    /// Pingora's session. It is boxed because it is large, and this struct is moved several times.
    inner: Box<HttpSession>,
    coalescer: Coalescer,
    writer: Writer,
    /// The original target, if Pingora was given `/` in its place.
    typed: Option<Box<Typed>>,
    /// When the head of a response with a body was sent.
    responded: Option<Time>,
    closing: Closing,
    /// Whether the chunks that came together with the head are malformed.
    has_malformed_chunks: bool,
}

/// Who writes the response.
#[derive(Clone, Copy)]
enum Writer {
    Pingora,
    /// The response is small and needs no coding, so it is queued on the stream as it is. That saves building
    /// a head for Pingora to take apart. `due` is the number of bytes of its body that are still to be
    /// written.
    Weir {
        due: usize,
    },
}

/// What is known of the client's sending side.
#[derive(Clone, Copy)]
enum Closing {
    Open,
    /// The client half-closed the connection at `at`, before the response, and `probes` probes have been sent
    /// since.
    Early {
        at: Time,
        probes: usize,
    },
    /// The client half-closed the connection as the response began. The client has gone unless the response
    /// keeps flowing.
    Doubtful,
    Gone,
}

impl Session {
    pub fn new(stream: Stream) -> Session {
        let mut inner = Box::write(Box::new_uninit(), HttpSession::new(stream));
        inner.set_read_timeout(None);
        inner.set_pipelining_enabled(true);
        Session {
            inner,
            coalescer: Coalescer::default(),
            writer: Writer::Pingora,
            typed: None,
            responded: None,
            closing: Closing::Open,
            has_malformed_chunks: false,
        }
    }

    /// Has Pingora parse the whole head at the start of `buffer`. The error says what is wrong.
    pub fn parse_head(
        &mut self,
        mut buffer: BytesMut,
        head_length: usize,
    ) -> Result<(), &'static str> {
        let after_head = buffer.len() - head_length;
        self.typed = raw_target::set_aside(&mut buffer)?;
        // Pingora keeps the bytes after the head, so they are checked before it is known whether
        // they are chunks.
        let mut check = ChunkCheck::default();
        check.feed(&buffer[buffer.len() - after_head..]);
        self.inner.set_pipelined_prefix(buffer);
        // The head is whole, so the parser has no reason to wait for more.
        match tokio::task::unconstrained(self.inner.read_request()).now_or_never() {
            Some(Ok(Some(_))) => {}
            Some(Err(error)) => return Err(describe(&error)),
            _ => return Err(NOT_HTTP),
        }
        if !self.is_body_empty() && self.request().headers.contains_key(TRANSFER_ENCODING) {
            self.has_malformed_chunks = check.is_malformed();
            wire::check_chunks(self.inner.stream(), Some(check));
        }
        Ok(())
    }

    pub fn request(&self) -> &RequestHeader {
        self.inner.req_header()
    }

    pub fn target(&self) -> (&[u8], Option<&[u8]>) {
        match &self.typed {
            Some(typed) => (&typed.target, typed.authority.as_deref()),
            None => (self.request().raw_path(), None),
        }
    }

    /// Closes the connection after the response.
    pub fn close_after(&mut self) {
        self.inner.set_server_keepalive(None);
    }

    pub fn may_stay_open(&self) -> bool {
        self.inner.will_keepalive()
    }

    pub fn is_body_empty(&mut self) -> bool {
        self.inner.is_body_empty()
    }

    pub fn is_body_done(&mut self) -> bool {
        self.coalescer.is_done(&mut *self.inner)
    }

    pub async fn read_body(&mut self) -> Result<Option<Bytes>> {
        if self.has_malformed_chunks {
            return Error::e_explain(ErrorType::ReadError, "a chunk's size line is malformed");
        }
        self.coalescer.read(&mut *self.inner).await
    }

    pub async fn gone(&mut self) {
        if matches!(self.closing, Closing::Open) {
            self.closing = self.closed().await;
        }
        // Boxed, so that other requests keep no room for a timer.
        match self.closing {
            Closing::Early { .. } => cold_boxed(|| self.probe()).await,
            Closing::Doubtful => cold_boxed(|| sleep(LATE_CLOSE)).await,
            Closing::Open | Closing::Gone => {}
        }
    }

    /// Waits until the client closes its sending side.
    async fn closed(&mut self) -> Closing {
        let keepalive = self.inner.get_keepalive_timeout();
        let expects_no_body = true;
        while let Ok(Some(_)) = self.inner.read_body_or_idle(expects_no_body).await {}
        if !self.inner.is_half_closed() {
            return Closing::Gone;
        }
        let now = clock::now();
        match self.responded {
            None => {
                // Further requests may have come before the close.
                self.inner.set_server_keepalive(keepalive);
                Closing::Early { at: now, probes: 0 }
            }
            Some(responded) if now < responded + LATE_CLOSE => Closing::Doubtful,
            Some(_) => Closing::Gone,
        }
    }

    /// Returns when a probe fails. Once the response has begun, its own writes are the probes.
    async fn probe(&mut self) {
        while let Closing::Early { at, probes } = self.closing
            && let Some(&delay) = PROBES.get(probes)
            && self.responded.is_none()
        {
            sleep((at + Duration::from_millis(delay)).since(clock::now())).await;
            self.closing = Closing::Early {
                at,
                probes: probes + 1,
            };
            wire::send_ahead(self.inner.stream());
            if self.inner.idle().await.is_err() {
                self.closing = Closing::Gone;
                return;
            }
        }
        std::future::pending().await
    }

    /// Writes a response head. `Date` and `Connection` are added to a final one.
    pub async fn write_head(
        &mut self,
        status: StatusCode,
        reason: Option<&str>,
        fields: HeaderBuf,
        is_last: bool,
    ) -> Result<()> {
        let is_final = !status.is_informational();
        // A response that comes before the body's end closes the connection.
        if is_final && !self.is_body_done() {
            self.close_after();
        }
        self.writer = self.writer_for(status, &fields);
        if let Writer::Weir { .. } = self.writer {
            let head = fields.into_response(status, reason, self.may_stay_open());
            wire::queue(self.inner.stream(), head);
        } else {
            // With neither a length nor chunks, only a close can end the body.
            if is_final && fields.framing.length.is_none() && !fields.framing.is_chunked() {
                self.close_after();
            }
            if status == StatusCode::SWITCHING_PROTOCOLS {
                wire::check_chunks(self.inner.stream(), None);
            }
            cold_boxed(|| self.have_head_written(status, reason, fields)).await?;
        }
        if is_last {
            self.inner.finish_body().await?;
        } else if is_final {
            self.responded = Some(clock::now());
        }
        Ok(())
    }

    async fn have_head_written(
        &mut self,
        status: StatusCode,
        reason: Option<&str>,
        fields: HeaderBuf,
    ) -> Result<()> {
        let (mut parts, ()) = http::Response::new(()).into_parts();
        parts.status = status;
        parts.headers = fields.for_http1(self.inner.stream());
        let mut head = Box::new(ResponseHeader::from(parts));
        head.set_reason_phrase(reason)?;
        // Otherwise an informational head would close the connection.
        let closes_early = false;
        self.inner
            .set_close_on_response_before_downstream_finish(closes_early);
        self.inner.write_response_header(head).await
    }

    fn writer_for(&self, status: StatusCode, fields: &HeaderBuf) -> Writer {
        if status.is_informational() || !fields.framing.codings.is_empty() {
            return Writer::Pingora;
        }
        let is_bodiless = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
            || self.request().method == Method::HEAD;
        match fields.framing.length {
            _ if is_bodiless => Writer::Weir { due: 0 },
            Some(length) if length <= JOIN_UP_TO as u64 => Writer::Weir {
                due: length as usize,
            },
            _ => Writer::Pingora,
        }
    }

    pub async fn write_body(&mut self, Chunk { bytes, is_last }: Chunk) -> Result<()> {
        if let Writer::Weir { due } = &mut self.writer {
            let length = bytes.len().min(*due);
            *due -= length;
            let is_short = is_last && *due > 0;
            wire::queue(self.inner.stream(), &bytes[..length]);
            // With no head of its own, the session only flushes.
            self.inner.finish_body().await?;
            if is_short {
                return Error::e_explain(
                    ErrorType::WriteError,
                    "the body is shorter than its length",
                );
            }
            return Ok(());
        }
        if !bytes.is_empty() {
            cold_boxed(|| self.inner.write_body(&bytes)).await?;
        }
        if is_last {
            self.inner.finish_body().await?;
        }
        Ok(())
    }

    /// Sends a head that was waiting for the start of its body. A client that sees a close with no
    /// head takes it for that of an idle connection, and may send its request again.
    pub fn send_held_head(&mut self) {
        // A read first sends what the stream holds.
        let _ = tokio::task::unconstrained(self.inner.idle()).now_or_never();
    }

    /// Closes the connection's sending side. The client can still be read.
    pub async fn close_sending(&mut self) {
        self.inner.shutdown().await;
    }

    /// The connection, when it can carry no further request.
    pub fn into_stream(self) -> Stream {
        self.inner.into_inner()
    }

    /// The connection, and any bytes of the next request, if it can carry one.
    pub async fn into_reusable(self) -> Option<(Stream, BytesMut)> {
        let (stream, next) = self.inner.reuse().await.ok()??.into_parts();
        Some((stream, next.unwrap_or_default()))
    }
}

const NOT_HTTP: &str = "the request is not valid HTTP";

/// Why Pingora has rejected a head. Pingora's own message is not used, because it can quote the request.
fn describe(error: &pingora::Error) -> &'static str {
    let context = error
        .context
        .as_ref()
        .map_or("", |context| context.as_str());
    let mentions = |word| context.to_ascii_lowercase().contains(word);
    match error.root_cause().downcast_ref::<httparse::Error>() {
        Some(httparse::Error::HeaderName) => "a header's name is malformed, or its line is folded",
        Some(httparse::Error::HeaderValue) => "a header's value has a control character",
        Some(httparse::Error::TooManyHeaders) => "the request has over 256 headers",
        Some(httparse::Error::Version) => "the request's version is not HTTP/1.0 or HTTP/1.1",
        Some(_) => NOT_HTTP,
        None if mentions("host") => "the request must name one valid host",
        None if mentions("content-length") => "the request must have one Content-Length",
        None if mentions("transfer-encoding") => {
            "the only transfer coding that is served is `chunked`, over HTTP/1.1"
        }
        None => NOT_HTTP,
    }
}
