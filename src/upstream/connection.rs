//! One exchange with a server, the same over HTTP/1 and HTTP/2. Pingora does the parsing and framing.

use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, UPGRADE};
use http::{HeaderMap, StatusCode, Uri};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::Stream;
use pingora::protocols::http::v1::client::HttpSession;
use pingora::protocols::http::v2::client::Http2Session;
use pingora::{Error, ErrorType, OrErr, Result};

use crate::wire::Fields;

pub struct Connection {
    session: Session,
    has_final_head: bool,
}

enum Session {
    Http1(Box<HttpSession>),
    /// With whether it runs over TLS.
    Http2(Box<Http2Session>, bool),
}

/// The next part of an answer. `true` means that nothing follows it.
pub enum Event {
    /// [`Connection::head`] has the rest of it. There may be informational heads before the final one.
    Head(StatusCode, bool),
    Body(Bytes, bool),
    Trailers(HeaderMap),
}

impl Connection {
    pub(super) fn http1(stream: Stream) -> Connection {
        Connection { session: Session::Http1(Box::new(HttpSession::new(stream))), has_final_head: false }
    }

    pub(super) fn http2(session: Http2Session, is_tls: bool) -> Connection {
        Connection { session: Session::Http2(Box::new(session), is_tls), has_final_head: false }
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.session, Session::Http2(..))
    }

    /// `head` has only the request line, and `fields` are as HTTP/1.1 has them. `patience` bounds a wait for HTTP/2
    /// flow control.
    pub async fn send_head(
        &mut self,
        mut head: Box<RequestHeader>,
        fields: Fields,
        is_last: bool,
        patience: Duration,
    ) -> Result<()> {
        let mut fill = |headers: &HeaderMap| {
            headers.iter().try_for_each(|(name, value)| {
                // Pingora would write it in lower case, which some small servers miss.
                if name == UPGRADE { head.append_header("Upgrade", value) } else { head.append_header(name, value) }
                    .map(drop)
            })
        };
        match &mut self.session {
            Session::Http1(session) => {
                fill(&fields.for_http1(session.stream())?)?;
                session.write_request_header(head).await.map(drop)
            }
            Session::Http2(session, is_tls) => {
                let mut headers = fields.for_http2()?;
                let authority = headers.remove(HOST).unwrap_or(http::HeaderValue::from_static("localhost"));
                fill(&headers)?;
                let uri = Uri::builder().scheme(if *is_tls { "https" } else { "http" }).authority(authority.as_bytes());
                let uri =
                    uri.path_and_query(head.raw_path()).build().or_err(ErrorType::InvalidHTTPHeader, "the target")?;
                head.set_uri(uri);
                session.write_timeout = Some(patience);
                session.write_request_header(head, is_last)
            }
        }
    }

    pub async fn send_body(&mut self, bytes: Bytes, is_last: bool) -> Result<()> {
        match &mut self.session {
            Session::Http1(session) => {
                session.maybe_upgrade_body_writer();
                // An empty chunk would end a chunked body.
                if !bytes.is_empty() {
                    session.write_body(&bytes).await?;
                }
                if is_last { session.finish_body().await.map(drop) } else { Ok(()) }
            }
            Session::Http2(session, _) if bytes.is_empty() => {
                if is_last {
                    session.finish_request_body()
                } else {
                    Ok(())
                }
            }
            Session::Http2(session, _) => session.write_request_body(bytes, is_last).await,
        }
    }

    /// Safe to cancel. It must not be called after the last event.
    pub async fn receive(&mut self) -> Result<Event> {
        match &mut self.session {
            Session::Http1(session) if self.has_final_head => {
                let bytes = session.read_body_bytes().await?;
                let is_last = bytes.is_none() || session.is_body_done();
                Ok(Event::Body(bytes.unwrap_or_default(), is_last))
            }
            Session::Http1(session) => {
                session.read_response().await?;
                let status = session.get_status().ok_or_else(headless)?;
                self.has_final_head = !status.is_informational() || session.was_upgraded();
                Ok(Event::Head(status, self.has_final_head && session.is_body_done()))
            }
            Session::Http2(session, _) if self.has_final_head => Ok(match session.read_response_body().await? {
                Some(bytes) => Event::Body(bytes, false),
                None => session.read_trailers().await?.map_or(Event::Body(Bytes::new(), true), Event::Trailers),
            }),
            Session::Http2(session, _) => {
                session.read_response_header().await?;
                self.has_final_head = true;
                let status = session.response_header().ok_or_else(headless)?.status;
                Ok(Event::Head(status, session.check_response_end_or_error()?))
            }
        }
    }

    /// That of the latest [`Event::Head`].
    pub fn head(&self) -> Result<&ResponseHeader> {
        match &self.session {
            Session::Http1(session) => session.resp_header().ok_or_else(headless),
            Session::Http2(session, _) => session.response_header().ok_or_else(headless),
        }
    }

    pub(super) async fn into_reusable(self) -> Option<Stream> {
        let Session::Http1(mut session) = self.session else { return None };
        session.respect_keepalive();
        if session.will_keepalive() { session.reuse().await } else { None }
    }
}

fn headless() -> Box<Error> {
    Error::explain(ErrorType::InternalError, "no head")
}

/// An error's kind and root cause. Pingora's own description can quote the bytes of a request or an answer.
pub fn describe(error: &Error) -> String {
    let cause = error.root_cause();
    match (cause.downcast_ref::<std::io::Error>(), cause.downcast_ref::<h2::Error>(), error.etype()) {
        (Some(cause), ..) => cause.to_string(),
        (_, Some(cause), _) => cause.to_string(),
        (.., ErrorType::ConnectionClosed) => "the connection was closed".to_owned(),
        (.., ErrorType::InvalidHTTPHeader) => "it is not valid HTTP".to_owned(),
        (.., kind) => kind.as_str().to_owned(),
    }
}
