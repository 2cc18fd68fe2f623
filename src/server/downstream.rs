//! The client's side of one request, the same over HTTP/1 and HTTP/2.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, EXPECT, HOST};
use http::{HeaderMap, Method, StatusCode, Version};
use pingora::Result;
use pingora::http::RequestHeader;

use tokio::time::timeout;

use super::connection::registry::ConnectionPermit;
use super::connection::request_guard::RequestGuard;
use super::connection::timer::ConnectionTimer;
use super::request_body::{BodyFault, Keep, Upload};
use super::session::Session;
use super::{Buffered, framing_checks};
use crate::cold_boxed::cold_boxed;
use crate::request::{Body, Head, Invalid, MAX_BODY, Scheme};
use crate::wire::{Chunk, HeaderBuf, JOIN_UP_TO};

/// The request line and all headers, in bytes.
pub(super) const MAX_HEAD: usize = 64 * 1024;

/// What an HTTP/2 client may send of one body before any of it is read.
pub(super) const STREAM_WINDOW: usize = 256 << 10;
/// In total, for a body that Weir must have before it can decide.
const BODY_DEADLINE: Duration = Duration::from_secs(10);
/// For reading the rest of a body that nobody wants.
const DISCARD_DEADLINE: Duration = Duration::from_secs(1);

/// What becomes of an HTTP/1 connection after a request.
pub(super) enum WindDown {
    /// It carries another request, unless either side has said `Connection: close`.
    Reuse,
    /// The client may still be sending, so it gets a [lingering close](super::http1::lingering_close).
    Linger,
    Close,
}

pub struct Downstream {
    session: Session,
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
    upload: Upload,
    has_body: bool,
    /// Of the response's body.
    bytes_sent: u64,
    /// Whether it has been sent `100 Continue`.
    has_continued: bool,

    /// Whether the response has been sent whole.
    has_responded: bool,
    pub(super) was_refused: bool,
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
            session,
            guard: RequestGuard::new(permit),
            source_buffers: 0,
            connection_timer,
            timeout,
            scheme: Scheme::Http,
            upload: Upload::new(),
            bytes_sent: 0,
            has_continued: false,
            has_responded: false,
            was_refused: false,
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

    /// Sets the scheme that a trusted proxy has stated.
    pub fn set_scheme(&mut self, scheme: Scheme) {
        self.scheme = scheme;
    }

    pub fn set_source_buffers(&mut self, bytes: usize) {
        self.source_buffers = bytes;
    }

    /// Has the next request from this peer read by the fast path for refusals.
    pub fn note_refused(&mut self) {
        self.was_refused = true;
    }

    pub fn request(&self) -> &RequestHeader {
        self.session.request()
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
        let (target, authority) = self.session.target();
        Head {
            method: request.method.as_str(),
            target,
            authority: authority.or_else(host).unwrap_or_default(),
            headers: &request.headers,
            scheme: self.scheme,
            is_upload: self.has_body && !self.is_grpc(),
        }
    }

    /// Refuses what servers disagree about.
    pub fn check_framing(&mut self) -> Result<(), Invalid> {
        let Some(fault) = framing_checks::fault(&self.head(), self.request().version) else {
            return Ok(());
        };
        self.close_after();
        Err(Invalid::new(400, fault))
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.session, Session::Http2(_))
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

    /// Closes an HTTP/1 connection after the response.
    pub fn close_after(&mut self) {
        match &mut self.session {
            Session::Http1(session) => session.close_after(),
            Session::FastRefusal(session) => session.close_after(),
            Session::Http2(_) => {}
        }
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

    /// Goes back to the body's start, and gives as much of it as is in memory. [`Downstream::read`] has
    /// the rest.
    pub fn reread(&mut self) -> Chunk {
        if let Some(spill) = self.upload.spill() {
            spill.rewind();
            return Chunk::default();
        }
        Chunk {
            bytes: self.upload.kept().unwrap_or_default(),
            is_last: self.is_body_read(),
        }
    }

    /// Whether the client is holding its body back until it is told to go on.
    fn awaits_continue(&self) -> bool {
        let expects = self
            .request()
            .headers
            .get(EXPECT)
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        expects && !self.has_continued && self.request().version != Version::HTTP_10
    }

    pub async fn invite_body(&mut self) -> Result<()> {
        if self.awaits_continue() {
            self.has_continued = true;
            cold_boxed(|| {
                self.write_head(
                    StatusCode::CONTINUE,
                    None,
                    HeaderBuf::default(),
                    Chunk::MORE,
                )
            })
            .await?;
        }
        Ok(())
    }

    /// The next piece of the body. Safe to cancel.
    pub async fn read(&mut self, keep: Keep) -> Result<Chunk, BodyFault> {
        if let Some(spill) = self.upload.spill() {
            let read = cold_boxed(|| spill.read()).await;
            let is_last = spill.is_read();
            return read
                .map(|bytes| Chunk { bytes, is_last })
                .map_err(|_| self.fail(BodyFault::Lost));
        }
        let Ok(bytes) = self.session.read_body().await else {
            return Err(self.fail(BodyFault::Broken));
        };
        let is_last = bytes.is_none() || self.session.is_body_done();
        let bytes = bytes.unwrap_or_default();
        self.upload.add(&bytes, keep, &self.guard);
        match self.upload.fault() {
            Some(fault) => Err(self.fail(fault)),
            None => Ok(Chunk { bytes, is_last }),
        }
    }

    fn fail(&mut self, fault: BodyFault) -> BodyFault {
        self.upload.fault = Some(fault);
        self.close_after();
        fault
    }

    /// Reads and keeps the body, until it ends or is too large to keep. Safe to cancel.
    async fn fill(&mut self) -> Result<(), BodyFault> {
        while !self.is_body_read() && self.upload.can_keep_more() {
            if self.read(Keep::WhileSmall).await?.is_last {
                break;
            }
        }
        Ok(())
    }

    fn declared_length(&self) -> Option<u64> {
        self.head().declared_length()
    }

    pub fn is_declared_too_large(&self) -> bool {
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
        self.guard.hold_up(head + unread + more)
    }

    /// The whole of a small body, or else its start. That is also kept to be forwarded.
    pub async fn read_start(&mut self) -> Result<Body, Invalid> {
        let cut = self.fill_in_time().await?;
        Ok(self.body_so_far(cut))
    }

    /// Gives the reason, if only the body's start could be kept.
    async fn fill_in_time(&mut self) -> Result<Option<Invalid>, Invalid> {
        let read = timeout(BODY_DEADLINE, async {
            self.invite_body().await.map_err(|_| BodyFault::Broken)?;
            self.fill().await
        });
        match read.await {
            Ok(Ok(())) => Ok((self.upload.received() > MAX_BODY as u64).then(Body::too_large)),
            Ok(Err(fault)) => Err(fault.into()),
            Err(_) => {
                self.close_after();
                Ok(Some(Invalid::new(408, "the body took too long")))
            }
        }
    }

    /// The whole of a small body.
    pub async fn read_whole(&mut self) -> Result<Bytes, Invalid> {
        if self.is_declared_too_large() {
            return Err(Body::too_large());
        }
        match self.fill_in_time().await? {
            Some(cut) => Err(cut),
            None => Ok(self.upload.kept().unwrap_or_default()),
        }
    }

    /// `cut` says why that is not all of it.
    pub fn body_so_far(&self, cut: Option<Invalid>) -> Body {
        Body::new(
            &self.request().headers,
            self.upload.kept().unwrap_or_default(),
            cut,
        )
    }

    /// Returns when the client has gone, once its body has been read. Safe to cancel.
    pub async fn gone(&mut self) {
        self.session.gone().await;
    }

    /// As [`Downstream::gone`], for a request that waits with its body unread. Over HTTP/1 the end of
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

    /// `Date` is added to a final head, and over HTTP/1 `Connection`.
    pub async fn write_head(
        &mut self,
        status: StatusCode,
        reason: Option<&str>,
        fields: HeaderBuf,
        is_last: bool,
    ) -> Result<()> {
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

    /// Whether the response has been sent whole.
    pub(super) fn has_responded(&self) -> bool {
        self.has_responded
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
    pub(super) async fn linger(&mut self) {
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
    pub(super) async fn wind_down(&mut self) -> WindDown {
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

    pub(super) fn into_session(self) -> Session {
        self.session
    }
}
