//! The client's side of one request, the same over HTTP/1 and HTTP/2.

mod head_summary;
mod read_body;
mod write_response;

use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use pingora::Result;
use pingora::http::RequestHeader;

use super::connection::registry::ConnectionPermit;
use super::connection::request_guard::RequestGuard;
use super::connection::timer::ConnectionTimer;
use super::framing_checks;
use super::request_body::Upload;
use super::session::Session;
use crate::request::{Head, Invalid, Scheme};
use head_summary::HeadSummary;

/// The request line and all headers, in bytes.
pub(super) const MAX_HEAD: usize = 64 * 1024;

/// What an HTTP/2 client may send of one body before any of it is read.
pub(super) const STREAM_WINDOW: usize = 256 << 10;

/// The bytes of a request's target and headers.
pub(super) fn head_size(request: &RequestHeader) -> usize {
    let fields = (request.headers.iter()).map(|(name, value)| name.as_str().len() + value.len());
    fields.sum::<usize>() + request.raw_path().len()
}

/// What becomes of an HTTP/1 connection after a request.
pub(super) enum WindDown {
    /// It carries another request, unless either side has said `Connection: close`.
    Reuse,
    /// The client may still be sending, so it gets a [lingering close](super::http1::lingering_close).
    Linger,
    Close,
}

/// A request as its visitor sent it to another proxy. That proxy passes its headers on unchanged.
pub struct OriginalRequest {
    pub method: http::Method,
    pub target: Vec<u8>,
    pub authority: Vec<u8>,
}

/// One request from a client, and the way to respond to it.
pub struct Downstream {
    session: Session,
    summary: HeadSummary,
    guard: RequestGuard,
    /// The most that can wait behind each piece of the response, in the buffers of whatever it comes
    /// from.
    source_buffers: usize,
    /// The connection's, lent for this request.
    connection_timer: ConnectionTimer,
    /// How long the client may be silent while its body is due.
    timeout: Duration,
    /// That of the client's own connection, which may be to a trusted proxy.
    scheme: Scheme,
    /// The port of its listener.
    port: u16,
    /// On a `decide` listener, the request that the other proxy asks about.
    original: Option<Box<OriginalRequest>>,
    upload: Upload,
    has_body: bool,
    /// Of the response's body.
    bytes_sent: u64,
    /// The `grpc-status` that a gRPC call has been sent, in its head or its trailers.
    grpc_status: Option<u8>,
    /// Whether it has been sent `100 Continue`.
    has_continued: bool,

    /// Whether the response has been sent whole.
    has_responded: bool,
    pub(super) was_refused: bool,
    pub(super) was_told_to_wait: bool,
}

impl Downstream {
    pub(super) fn new(
        mut session: Session,
        permit: &Arc<ConnectionPermit>,
        connection_timer: ConnectionTimer,
        timeout: Duration,
    ) -> Downstream {
        Downstream {
            has_body: !session.is_body_empty(),
            summary: HeadSummary::of(&session.request().headers),
            session,
            guard: RequestGuard::new(permit),
            source_buffers: 0,
            connection_timer,
            timeout,
            scheme: Scheme::Http,
            port: 0,
            original: None,
            upload: Upload::new(),
            bytes_sent: 0,
            grpc_status: None,
            has_continued: false,
            has_responded: false,
            was_refused: false,
            was_told_to_wait: false,
        }
    }

    pub fn guard(&self) -> &RequestGuard {
        &self.guard
    }

    /// What has become of the request's body so far.
    pub fn upload(&self) -> &Upload {
        &self.upload
    }

    pub fn upload_mut(&mut self) -> &mut Upload {
        &mut self.upload
    }

    pub fn body_timeout(&self) -> Duration {
        self.timeout
    }

    pub fn timer(&mut self) -> &mut ConnectionTimer {
        &mut self.connection_timer
    }

    /// Sets the listener's port, and the scheme, which a trusted proxy may have stated.
    pub fn set_scheme_and_port(&mut self, scheme: Scheme, port: u16) {
        (self.scheme, self.port) = (scheme, port);
    }

    /// Has [`Downstream::head`] describe `original` from now on.
    pub fn set_original(&mut self, original: OriginalRequest) {
        self.original = Some(Box::new(original));
    }

    pub fn set_source_buffers(&mut self, bytes: usize) {
        self.source_buffers = bytes;
    }

    /// Has the next request from this peer read by the fast path for refusals.
    pub fn note_refused(&mut self) {
        self.was_refused = true;
    }

    /// Counts the response toward a [pause](super::connection::pacing) of its connection.
    pub fn note_told_to_wait(&mut self) {
        self.was_told_to_wait = true;
    }

    pub fn summary(&self) -> &HeadSummary {
        &self.summary
    }

    pub fn request(&self) -> &RequestHeader {
        self.session.request()
    }

    /// A target in absolute form is reduced to its path and query, and its host wins over the
    /// `Host` header.
    #[inline]
    pub fn head(&self) -> Head<'_> {
        let request = self.request();
        if let Some(original) = &self.original {
            return Head {
                method: original.method.as_str(),
                target: &original.target,
                authority: &original.authority,
                headers: &request.headers,
                scheme: self.scheme,
                port: self.port,
                is_upload: false,
            };
        }
        let host = || self.summary.host.as_ref().map(http::HeaderValue::as_bytes);
        let (target, authority) = self.session.target();
        Head {
            method: request.method.as_str(),
            target,
            authority: authority.or_else(host).unwrap_or_default(),
            headers: &request.headers,
            scheme: self.scheme,
            port: self.port,
            is_upload: self.has_body && !self.is_grpc(),
        }
    }

    /// Refuses what servers disagree about.
    pub fn check_framing(&mut self) -> Result<(), Invalid> {
        let Some(fault) = framing_checks::fault(
            &self.head(),
            self.request().version,
            self.summary.has_framing,
        ) else {
            return Ok(());
        };
        self.close_after();
        Err(Invalid::new(400, fault))
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.session, Session::Http2(_))
    }

    #[inline]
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

    /// Closes an HTTP/1 connection after the response.
    pub fn close_after(&mut self) {
        match &mut self.session {
            Session::Http1(session) => session.close_after(),
            Session::FastRefusal(session) => session.close_after(),
            Session::Http2(_) => {}
        }
    }

    pub(super) fn is_on_fast_path(&self) -> bool {
        matches!(self.session, Session::FastRefusal(_))
    }

    /// A handler that calls [`Downstream::note_refused`] must call this before it does anything but refuse.
    pub fn leave_fast_path(&mut self) -> Result<(), Invalid> {
        if let Session::FastRefusal(fast) = &mut self.session {
            let session = fast.hand_over();
            self.session = Session::Http1(
                session.ok_or_else(|| Invalid::new(400, "the request is not valid HTTP"))?,
            );
        }
        Ok(())
    }

    pub fn has_body(&mut self) -> bool {
        self.upload.received() > 0 || !self.session.is_body_empty()
    }

    pub fn is_body_read(&mut self) -> bool {
        self.session.is_body_done()
    }

    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    pub fn grpc_status(&self) -> Option<u8> {
        self.grpc_status
    }

    /// Whether the response has been sent whole.
    pub(super) fn has_responded(&self) -> bool {
        self.has_responded
    }

    pub(super) fn into_session(self) -> Session {
        self.session
    }
}
