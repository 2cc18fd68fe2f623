//! The client's side of one request, the same over HTTP/1 and HTTP/2.
//!
//! A body can be read only once, but it may be wanted twice: for a decision and then for the
//! upstream, or for a second try. So its start is kept while it is small. The invariant: what is
//! kept is all that has been read, or nothing.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, Method, StatusCode, Version};
use pingora::Result;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::Stream;
use pingora::protocols::http::ServerSession;
use tokio::time::timeout;

use super::alarm::Alarm;
use super::connections::Seat;
use super::occupancy::Occupancy;
use super::{Buffered, Problem};
use crate::request::{Body, Head, Invalid, MAX_BODY, split_absolute};
use crate::wire::{Fields, Piece};

/// The request line and all headers, in bytes.
pub(super) const MAX_HEAD: usize = 64 * 1024;

/// What an HTTP/2 client may send of one body before any of it is read.
pub(super) const STREAM_WINDOW: usize = 256 << 10;
/// The last piece of an HTTP/1 answer is not counted as buffered if it is this small. Most answers
/// are.
const SMALL_PIECE: usize = 8 << 10;
/// In total, for a body that Weir must have before it can decide.
const BODY_DEADLINE: Duration = Duration::from_secs(10);
/// For reading the rest of a body that nobody wants.
const DISCARD_DEADLINE: Duration = Duration::from_secs(1);

pub struct Client {
    session: ServerSession,
    pub occupancy: Occupancy,
    /// The most that can wait behind each piece of the answer, in the buffers of whatever it comes
    /// from.
    pub source_buffers: usize,
    /// The connection's, lent for this request.
    pub alarm: Alarm,
    /// How long the client may be silent while its body is due.
    pub patience: Duration,
    /// All of the body that has been read. `None` once some of it has been let go.
    kept: Option<BytesMut>,
    kept_count: Option<Buffered>,
    /// Whether it has been sent `100 Continue`.
    has_continued: bool,
    /// Whether the body was cut short, or its framing broken.
    is_broken: bool,
    /// Whether the answer has been sent whole.
    is_answered: bool,
}

/// Whether a piece of the body may be needed again.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    WhileSmall,
    No,
}

impl Client {
    pub(super) fn new(
        session: ServerSession,
        seat: &Arc<Seat>,
        alarm: Alarm,
        patience: Duration,
    ) -> Client {
        Client {
            session,
            occupancy: Occupancy::new(seat),
            source_buffers: 0,
            kept_count: None,
            alarm,
            patience,
            kept: Some(BytesMut::new()),
            has_continued: false,
            is_broken: false,
            is_answered: false,
        }
    }

    /// Has Pingora parse the HTTP/1 head at the start of `buffer`, and says whether it is valid.
    pub(super) fn parse_head(&mut self, buffer: BytesMut) -> bool {
        self.session.set_read_timeout(None);
        self.session.set_pipelining_enabled(true);
        // Pingora would mend a target that has a space or a fragment, and the backend would not get
        // what was sent.
        let line = &buffer[..memchr::memchr(b'\n', &buffer).unwrap_or(0)];
        let is_proper = memchr::memchr2_iter(b' ', b'#', line).nth(2).is_none();
        self.session.set_pipelined_prefix(buffer);
        // The head is whole, so the parser has no reason to wait for more.
        let is_valid = is_proper
            && matches!(
                tokio::task::unconstrained(self.session.read_request()).now_or_never(),
                Some(Ok(true))
            );
        if !is_valid {
            self.close_after();
        }
        is_valid
    }

    pub fn request(&self) -> &RequestHeader {
        self.session.req_header()
    }

    /// A target in absolute form is reduced to its path and query, and its host wins over the
    /// `Host` header.
    pub fn head(&self) -> Head<'_> {
        let request = self.request();
        // It nearly always comes first, so a search is quicker than a hash.
        let host = || {
            request
                .headers
                .iter()
                .find(|(name, _)| *name == HOST)
                .map(|(_, host)| host.as_bytes())
        };
        let named = request
            .uri
            .authority()
            .map(|authority| authority.as_str().as_bytes())
            .or_else(host);
        let target = request.raw_path();
        let (authority, target) =
            split_absolute(target).unwrap_or((named.unwrap_or_default(), target));
        Head {
            method: request.method.as_str(),
            target,
            authority,
            headers: &request.headers,
        }
    }

    /// Refuses what servers disagree about, where Pingora has let it through.
    pub fn check_framing(&mut self) -> Result<(), Invalid> {
        let request = self.request();
        let head = self.head();
        let only = |name, test: fn(&[u8]) -> bool| {
            let mut values = request.headers.get_all(name).iter();
            values.next().is_none_or(|value| test(value.as_bytes())) && values.next().is_none()
        };
        let fault = if request.method == Method::CONNECT {
            "CONNECT is not served"
        } else if !only(TRANSFER_ENCODING, |coding| {
            coding.eq_ignore_ascii_case(b"chunked")
        }) {
            "the only transfer coding that is served is `chunked`"
        } else if !only(CONTENT_LENGTH, |length| {
            length.iter().all(u8::is_ascii_digit)
        }) {
            "the request must have one Content-Length"
        } else if !head.has_valid_authority()
            || (head.authority.is_empty() && request.version != Version::HTTP_10)
        {
            "the request must name one valid host"
        } else if head.target == b"*" && request.method != Method::OPTIONS {
            "only OPTIONS can have the target `*`"
        } else {
            return Ok(());
        };
        self.close_after();
        Err(Invalid::new(400, fault))
    }

    pub fn is_http2(&self) -> bool {
        self.session.is_http2()
    }

    pub fn is_grpc(&self) -> bool {
        let rest = || {
            self.request()
                .headers
                .get(CONTENT_TYPE)?
                .as_bytes()
                .strip_prefix(b"application/grpc")
        };
        self.is_http2()
            && rest().is_some_and(|rest| matches!(rest.first(), None | Some(b'+' | b';')))
    }

    /// Closes an HTTP/1 connection after the answer.
    pub fn close_after(&mut self) {
        self.session.set_keepalive(None);
    }

    pub fn has_body(&mut self) -> bool {
        let has_read_some = self.kept.as_ref().is_none_or(|kept| !kept.is_empty());
        has_read_some || !self.session.is_body_empty()
    }

    pub fn is_body_read(&mut self) -> bool {
        self.session.is_body_done()
    }

    /// Whether the body was cut short, or its framing broken.
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// All of the body that has been read so far. `None` if some of it is gone.
    pub fn kept(&self) -> Option<Bytes> {
        self.kept.as_deref().map(Bytes::copy_from_slice)
    }

    fn can_keep_more(&self) -> bool {
        self.kept
            .as_ref()
            .is_some_and(|kept| kept.len() <= MAX_BODY)
    }

    /// Whether the client is holding its body back until it is told to go on.
    fn awaits_continue(&self) -> bool {
        let expects = self
            .request()
            .headers
            .get(EXPECT)
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        expects && !self.has_continued && self.request().version == Version::HTTP_11
    }

    pub async fn invite_body(&mut self) -> Result<()> {
        if self.awaits_continue() {
            self.has_continued = true;
            Box::pin(self.write_head(StatusCode::CONTINUE, None, Fields::default(), Piece::MORE))
                .await?;
        }
        Ok(())
    }

    /// The next piece of the body. Safe to cancel.
    pub async fn read(&mut self, keep: Keep) -> Result<Piece> {
        let bytes = self.session.read_request_body().await.inspect_err(|_| {
            self.is_broken = true;
            self.close_after();
        })?;
        let is_last = bytes.is_none() || self.session.is_body_done();
        let bytes = bytes.unwrap_or_default();
        let keeps = keep == Keep::WhileSmall && self.can_keep_more();
        match &mut self.kept {
            Some(kept) if keeps || bytes.is_empty() => kept.extend_from_slice(&bytes),
            _ => self.kept = None,
        }
        self.kept_count = None;
        if let Some(kept) = self.kept.as_ref().filter(|kept| !kept.is_empty()) {
            self.kept_count = Some(self.occupancy.buffer(kept.capacity()));
        }
        Ok(Piece { bytes, is_last })
    }

    /// Reads the body into `kept`, until it ends or is over the cap. Safe to cancel.
    async fn fill(&mut self) -> Result<()> {
        while !self.is_body_read() && self.can_keep_more() {
            if self.read(Keep::WhileSmall).await?.is_last {
                break;
            }
        }
        Ok(())
    }

    fn declared_length(&self) -> Option<u64> {
        self.request()
            .headers
            .get(CONTENT_LENGTH)?
            .to_str()
            .ok()?
            .parse()
            .ok()
    }

    fn is_declared_too_large(&self) -> bool {
        self.declared_length()
            .is_some_and(|length| length > MAX_BODY as u64)
    }

    /// The most of the body that can pile up in memory while it is not read. Over HTTP/1 the kernel
    /// has that.
    fn unread_buffers(&mut self) -> usize {
        if !self.is_http2() || self.is_body_read() {
            return 0;
        }
        self.declared_length()
            .unwrap_or(u64::MAX)
            .min(STREAM_WINDOW as u64) as usize
    }

    /// Counts the request against `max_buffered` while it waits, with `more` bytes that are kept
    /// for it.
    pub fn hold_up(&mut self, more: usize) -> Buffered {
        let fields = self
            .request()
            .headers
            .iter()
            .map(|(name, value)| name.as_str().len() + value.len());
        let head = fields.sum::<usize>() + self.request().raw_path().len();
        let unread = self.unread_buffers();
        self.occupancy.hold_up(head + unread + more)
    }

    /// The whole of a small body, which is also kept to be forwarded.
    pub async fn read_whole(&mut self) -> Result<Bytes, Invalid> {
        if self.is_declared_too_large() {
            return Err(Body::too_large());
        }
        let read = timeout(BODY_DEADLINE, async {
            self.invite_body().await?;
            self.fill().await
        });
        match read.await {
            Ok(Ok(())) => self
                .kept()
                .filter(|body| body.len() <= MAX_BODY)
                .ok_or_else(Body::too_large),
            Ok(Err(_)) => Err(Invalid::new(400, "the body is cut short or malformed")),
            Err(_) => {
                self.close_after();
                Err(Invalid::new(408, "the body took too long"))
            }
        }
    }

    /// Returns when the client has gone, once its body has been read. Safe to cancel.
    pub async fn gone(&mut self) {
        let expects_no_body = true;
        while let Ok(Some(_)) = self.session.read_body_or_idle(expects_no_body).await {}
    }

    /// As [`Client::gone`], for a request that waits with its body unread. Over HTTP/1 the end of
    /// the connection is behind the body, so it cannot be seen past one that is too large to keep.
    pub async fn gone_while_waiting(&mut self) {
        if !self.is_http2() && self.fill().await.is_err() {
            return;
        }
        if self.is_http2() || self.is_body_read() {
            self.gone().await
        } else {
            std::future::pending().await
        }
    }

    /// Pingora adds `Date` and `Connection` to a final head.
    pub async fn write_head(
        &mut self,
        status: StatusCode,
        reason: Option<&str>,
        fields: Fields,
        is_last: bool,
    ) -> Result<()> {
        let head = |headers| {
            let (mut parts, ()) = http::Response::new(()).into_parts();
            parts.status = status;
            parts.headers = headers;
            Box::new(ResponseHeader::from(parts))
        };
        match &mut self.session {
            ServerSession::H2(session) => {
                session.write_response_header(head(fields.for_http2()?), is_last)?
            }
            ServerSession::H1(session) => {
                let mut head = head(fields.for_http1(session.stream()));
                head.set_reason_phrase(reason)?;
                // An answer that comes before the body's end closes the connection. An interim one
                // should not.
                session.set_close_on_response_before_downstream_finish(!status.is_informational());
                session.write_response_header(head).await?;
                if is_last {
                    session.finish_body().await?;
                }
            }
            _ => {}
        }
        self.is_answered = is_last;
        Ok(())
    }

    pub async fn write_body(&mut self, Piece { bytes, is_last }: Piece) -> Result<()> {
        let behind = self.source_buffers + self.unread_buffers();
        match &mut self.session {
            ServerSession::H2(session) if is_last || !bytes.is_empty() => {
                let write = pin!(session.write_body(self.occupancy.counted(bytes), is_last));
                self.occupancy.write(behind, write).await?;
            }
            ServerSession::H1(session) => {
                let write = pin!(async {
                    if !bytes.is_empty() {
                        session.write_body(&bytes).await?;
                    }
                    if is_last {
                        session.finish_body().await?;
                    }
                    Result::<()>::Ok(())
                });
                if is_last && bytes.len() <= SMALL_PIECE {
                    write.await?;
                } else {
                    self.occupancy.write(behind + bytes.len(), write).await?;
                }
            }
            _ => {}
        }
        self.is_answered = is_last;
        Ok(())
    }

    /// Pingora cannot send trailers over HTTP/1, so there they only end the body.
    pub async fn write_trailers(&mut self, trailers: HeaderMap) -> Result<()> {
        if let ServerSession::H2(session) = &mut self.session {
            session.write_trailers(trailers)?;
            self.is_answered = true;
            return Ok(());
        }
        Box::pin(self.write_body(Piece::last(Bytes::new()))).await
    }

    /// Sends a whole answer of Weir's own. A small request body is read first, so that the
    /// connection can stay open.
    pub async fn respond(&mut self, status: u16, mut fields: Fields, body: Bytes) {
        if !self.is_body_read() && self.is_body_worth_discarding() {
            let _ = Box::pin(timeout(DISCARD_DEADLINE, self.fill())).await;
        }
        let is_last = body.is_empty() || self.request().method == Method::HEAD;
        if !self.is_grpc() {
            fields.framing.insert(CONTENT_LENGTH, body.len().into());
        }
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if self.write_head(status, None, fields, is_last).await.is_ok() && !is_last {
            let _ = self.write_body(Piece::last(body)).await;
        }
    }

    /// Whether the rest of the body is small and on its way, so that reading it saves the
    /// connection.
    fn is_body_worth_discarding(&self) -> bool {
        let may_stay_open = !self.is_http2() && self.session.get_keepalive().is_some();
        may_stay_open && !self.awaits_continue() && !self.is_declared_too_large()
    }

    /// Answers a request whose head Pingora could not parse.
    pub(super) async fn respond_to_malformed(mut self) {
        let body = Problem::new(400, "the request is not valid HTTP").json();
        let mut fields = Fields::default();
        fields.add("Content-Type", Problem::CONTENT_TYPE);
        fields.framing.insert(CONTENT_LENGTH, body.len().into());
        if self
            .write_head(StatusCode::BAD_REQUEST, None, fields, Piece::MORE)
            .await
            .is_ok()
        {
            let _ = self.write_body(Piece::last(body.into())).await;
        }
    }

    /// Shows an HTTP/2 client that the answer is cut short. An HTTP/1 connection is closed by not
    /// being reused.
    pub fn abort(&mut self) {
        if let ServerSession::H2(session) = &mut self.session {
            session.shutdown();
        }
    }

    /// Discards the rest of the body for a moment. Leaving it unread would reset the connection or
    /// the stream, and some clients then lose the answer.
    pub(super) async fn linger(&mut self) {
        if self.is_answered && !self.is_body_read() {
            let _ = timeout(DISCARD_DEADLINE, self.session.drain_request_body()).await;
        }
    }

    /// The connection, and any bytes of the next request, if it can carry one.
    pub(super) async fn into_reusable(mut self) -> Option<(Stream, BytesMut)> {
        if !self.is_answered {
            return None;
        }
        if !self.is_body_read() {
            Box::pin(self.session.shutdown()).await;
            Box::pin(self.linger()).await;
            return None;
        }
        let ServerSession::H1(session) = self.session else {
            return None;
        };
        let (stream, next) = session.reuse().await.ok()??.into_parts();
        Some((stream, next.unwrap_or_default()))
    }
}
