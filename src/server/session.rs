//! One request and its response on the wire, in either version of HTTP.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use pingora::Result;
use pingora::http::RequestHeader;

use super::http1::fast_refusal;
use super::{http1, http2};
use crate::boxed_futures::cold_boxed;
use crate::wire::{Chunk, HeaderBuf};

/// A session with a client, for one request, in whichever protocol serves it.
pub(super) enum Session {
    Http1(http1::session::Session),
    Http2(http2::session::Session),
    /// The cheap session for an HTTP/1 request with no body. It is used until the request turns out not to be
    /// refused.
    FastRefusal(fast_refusal::Session),
}

/// Calls the same method on the session of either HTTP version. The fast-refusal session has its own
/// expression.
macro_rules! either {
    ($session:expr, $inner:ident => $call:expr, $fast:pat => $otherwise:expr) => {
        match $session {
            Session::Http1($inner) => $call,
            Session::Http2($inner) => $call,
            Session::FastRefusal($fast) => $otherwise,
        }
    };
}

impl Session {
    pub fn request(&self) -> &RequestHeader {
        either!(self, session => session.request(), fast => fast.request())
    }

    /// The path and query as the client wrote them, and the authority if the target has one.
    pub fn target(&self) -> (&[u8], Option<&[u8]>) {
        either!(self, session => session.target(), fast => (fast.request().raw_path(), None))
    }

    pub fn is_body_empty(&mut self) -> bool {
        either!(self, session => session.is_body_empty(), _ => true)
    }

    pub fn is_body_done(&mut self) -> bool {
        either!(self, session => session.is_body_done(), _ => true)
    }

    /// Reads the next chunk of the body, or `None` after its end. It is safe to cancel.
    pub async fn read_body(&mut self) -> Result<Option<Bytes>> {
        either!(self, session => session.read_body().await, _ => Ok(None))
    }

    /// Returns when the client has gone. Over HTTP/1 its body must have been read. Safe to cancel.
    pub async fn gone(&mut self) {
        either!(self, session => session.gone().await, _ => std::future::pending().await)
    }

    pub async fn write_head(
        &mut self,
        status: StatusCode,
        reason: Option<&str>,
        fields: HeaderBuf,
        is_last: bool,
    ) -> Result<()> {
        match self {
            Session::Http1(session) => session.write_head(status, reason, fields, is_last).await,
            Session::Http2(session) => session.write_head(status, fields, is_last),
            Session::FastRefusal(session) => session.write_head(status, fields, is_last).await,
        }
    }

    pub async fn write_body(&mut self, chunk: Chunk) -> Result<()> {
        either!(self, session => session.write_body(chunk).await, fast => fast.write_body(chunk).await)
    }

    /// Pingora cannot send trailers over HTTP/1, so there they only end the body.
    pub async fn write_trailers(&mut self, trailers: HeaderMap) -> Result<()> {
        match self {
            Session::Http2(session) => session.write_trailers(trailers),
            _ => cold_boxed(|| self.write_body(Chunk::last(Bytes::new()))).await,
        }
    }
}
