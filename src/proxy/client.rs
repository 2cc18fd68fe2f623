//! The client's side of one request, the same over HTTP/1 and HTTP/2.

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
use crate::request::{Body, Head, Invalid, MAX_BODY, split_absolute};
use crate::wire::Fields;

/// In total, for a body that Weir must have before it can decide.
const BODY_DEADLINE: Duration = Duration::from_secs(10);
/// For reading the rest of a body that nobody wants.
const DISCARD_DEADLINE: Duration = Duration::from_secs(1);

pub struct Client {
    session: ServerSession,
    /// The connection's, lent for this request.
    pub(super) alarm: Alarm,
    /// The start of the body, where it has been read but is still needed.
    kept: BytesMut,
    /// Whether `kept` holds all that has been read.
    kept_all: bool,
    has_continued: bool,
    is_broken: bool,
    /// Whether the answer has been sent whole.
    is_answered: bool,
}

impl Client {
    pub(super) fn new(session: ServerSession, alarm: Alarm) -> Client {
        Client {
            session,
            alarm,
            kept: BytesMut::new(),
            kept_all: true,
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
    pub(super) fn check_framing(&mut self) -> Result<(), Invalid> {
        let (request, head) = (self.request(), self.head());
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

    pub(super) fn is_grpc(&self) -> bool {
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
    pub(super) fn close_after(&mut self) {
        self.session.set_keepalive(None);
    }

    pub(super) fn has_body(&mut self) -> bool {
        !self.kept.is_empty() || !self.kept_all || !self.session.is_body_empty()
    }

    pub(super) fn is_body_read(&mut self) -> bool {
        self.session.is_body_done()
    }

    /// Whether the body was cut short, or its framing broken.
    pub(super) fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// All of the body that has been read so far. `None` if some of it is gone.
    pub(super) fn kept(&self) -> Option<Bytes> {
        self.kept_all.then(|| Bytes::copy_from_slice(&self.kept))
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

    pub(super) async fn invite_body(&mut self) -> Result<()> {
        if self.awaits_continue() {
            self.has_continued = true;
            Box::pin(self.write_head(StatusCode::CONTINUE, None, Fields::default(), false)).await?;
        }
        Ok(())
    }

    /// The next piece of the body, and whether it is the last. With `keep`, it is kept while the
    /// body is small. Safe to cancel.
    pub(super) async fn read(&mut self, keep: bool) -> Result<(Bytes, bool)> {
        let piece = self.session.read_request_body().await.inspect_err(|_| {
            self.is_broken = true;
            self.close_after();
        })?;
        let is_last = piece.is_none() || self.session.is_body_done();
        let piece = piece.unwrap_or_default();
        if keep && self.kept_all && self.kept.len() <= MAX_BODY {
            self.kept.extend_from_slice(&piece);
        } else if !piece.is_empty() {
            (self.kept, self.kept_all) = (BytesMut::new(), false);
        }
        Ok((piece, is_last))
    }

    /// Reads the body into `kept`, until it ends or is over the cap. Safe to cancel.
    async fn fill(&mut self) -> Result<()> {
        while !self.is_body_read()
            && self.kept_all
            && self.kept.len() <= MAX_BODY
            && !self.read(true).await?.1
        {}
        Ok(())
    }

    fn is_declared_too_large(&self) -> bool {
        let declared = self
            .request()
            .headers
            .get(CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        declared.is_some_and(|length| length > MAX_BODY as u64)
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
    pub(super) async fn gone(&mut self) {
        while self
            .session
            .read_body_or_idle(true)
            .await
            .is_ok_and(|piece| piece.is_some())
        {}
    }

    /// As [`Client::gone`], for a request that waits with its body unread. Over HTTP/1 the end of
    /// the connection is behind the body, so it cannot be seen past one that is too large to keep.
    pub(super) async fn gone_while_waiting(&mut self) {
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
    pub(super) async fn write_head(
        &mut self,
        status: StatusCode,
        reason: Option<&str>,
        fields: Fields,
        is_last: bool,
    ) -> Result<()> {
        let head = |headers| {
            let (mut parts, ()) = http::Response::new(()).into_parts();
            (parts.status, parts.headers) = (status, headers);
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

    pub(super) async fn write_body(&mut self, bytes: Bytes, is_last: bool) -> Result<()> {
        match &mut self.session {
            ServerSession::H2(session) if is_last || !bytes.is_empty() => {
                session.write_body(bytes, is_last).await?
            }
            ServerSession::H1(session) => {
                if !bytes.is_empty() {
                    session.write_body(&bytes).await?;
                }
                if is_last {
                    session.finish_body().await?;
                }
            }
            _ => {}
        }
        self.is_answered = is_last;
        Ok(())
    }

    /// Pingora cannot send trailers over HTTP/1, so there they only end the body.
    pub(super) async fn write_trailers(&mut self, trailers: HeaderMap) -> Result<()> {
        if let ServerSession::H2(session) = &mut self.session {
            session.write_trailers(trailers)?;
            self.is_answered = true;
            return Ok(());
        }
        Box::pin(self.write_body(Bytes::new(), true)).await
    }

    /// Sends a whole answer of Weir's own. A small request body is read first, so that the
    /// connection can stay open.
    pub async fn respond(&mut self, status: u16, mut fields: Fields, body: Bytes) {
        let may_come = |this: &Client| {
            !this.is_http2() && !this.awaits_continue() && !this.is_declared_too_large()
        };
        if !self.is_body_read() && may_come(self) && self.session.get_keepalive().is_some() {
            let _ = Box::pin(timeout(DISCARD_DEADLINE, self.fill())).await;
        }
        let is_last = body.is_empty() || self.request().method == Method::HEAD;
        if !self.is_grpc() {
            fields.framing.insert(CONTENT_LENGTH, body.len().into());
        }
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if self.write_head(status, None, fields, is_last).await.is_ok() && !is_last {
            let _ = self.write_body(body, true).await;
        }
    }

    /// Answers a request whose head could not be parsed.
    pub(super) async fn respond_blind(&mut self, mut fields: Fields, body: Bytes) {
        fields.framing.insert(CONTENT_LENGTH, body.len().into());
        if self
            .write_head(StatusCode::BAD_REQUEST, None, fields, false)
            .await
            .is_ok()
        {
            let _ = self.write_body(body, true).await;
        }
    }

    /// Shows an HTTP/2 client that the answer is cut short. An HTTP/1 connection is closed by not
    /// being reused.
    pub(super) fn abort(&mut self) {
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
