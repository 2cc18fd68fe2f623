//! One exchange with a server, the same over HTTP/1 and HTTP/2. Pingora does the parsing and
//! framing.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::{Reason, SendStream};
use http::header::HOST;
use http::{HeaderMap, HeaderName, Method, StatusCode, Uri};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::Stream;
use pingora::protocols::http::v1::client::HttpSession;
use pingora::protocols::http::v2::client::Http2Session;
use pingora::{Error, ErrorType, OrErr, Result};

use super::idle_pool::Idle;
use crate::boxed_futures::cold_boxed;
use crate::limit::Time;
use crate::request::list_items;
use crate::wire::{self, Backlog, Chunk, Coalescer, HeaderBuf};

/// The size in which Pingora reads a body.
const HTTP1_BUFFER: usize = 64 << 10;
/// The HTTP/2 flow-control window: how much of one response a server may send before any of it is read.
pub(super) const STREAM_WINDOW: u32 = 1 << 20;

/// An HTTP/1 connection or an HTTP/2 stream to an upstream server, for one request and its response.
pub struct Connection {
    session: UpstreamSession,
    has_final_head: bool,
    coalescer: Coalescer,
}

/// Pingora's client session, in either version of HTTP.
enum UpstreamSession {
    Http1(Box<HttpSession>),
    Http2(Box<Http2Session>, Box<RequestStream>),
}

/// The sending half of an HTTP/2 stream.
struct RequestStream {
    is_tls: bool,
    stream: Option<SendStream<Bytes>>,
    /// The part of the current chunk that flow control has not let through yet.
    rest: Chunk,
}

/// The next part of a response.
pub enum Event {
    /// A response head, whose headers [`Connection::head`] returns. There may be informational heads before
    /// the final one.
    Head {
        status: StatusCode,
        is_last: bool,
    },
    Body(Chunk),
    Trailers(HeaderMap),
}

impl Event {
    /// Whether the response ends with it.
    pub fn is_last(&self) -> bool {
        match self {
            Event::Head { is_last, .. } | Event::Body(Chunk { is_last, .. }) => *is_last,
            Event::Trailers(_) => true,
        }
    }
}

/// The outcome of waiting for a chunk of the request's body to be sent.
pub enum Sending {
    Sent,
    /// The server accepts no more of the body. It may still have responded.
    Cut,
    /// Part of the response has arrived while the chunk is still being sent.
    Response(Event),
}

impl Connection {
    pub(super) fn http1(stream: Stream) -> Connection {
        Connection {
            session: UpstreamSession::Http1(Box::new(HttpSession::new(stream))),
            has_final_head: false,
            coalescer: Coalescer::default(),
        }
    }

    /// Reuses an idle connection. Returns `None` if it has expired, or the server has closed it.
    pub fn revive(idle: Idle, now: Time) -> Option<Connection> {
        idle.into_stream(now).map(Connection::http1)
    }

    pub(super) fn http2(session: Http2Session, is_tls: bool) -> Connection {
        let outflow = Box::new(RequestStream {
            is_tls,
            stream: None,
            rest: Default::default(),
        });
        Connection {
            session: UpstreamSession::Http2(Box::new(session), outflow),
            has_final_head: false,
            coalescer: Coalescer::default(),
        }
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.session, UpstreamSession::Http2(..))
    }

    /// The most of a response that can wait in this connection's buffers while it is not read.
    pub fn buffers(&self) -> usize {
        match self.session {
            UpstreamSession::Http1(_) => HTTP1_BUFFER,
            UpstreamSession::Http2(..) => STREAM_WINDOW as usize,
        }
    }

    /// Sends the request's head, without waiting for the server. `fields` are in their HTTP/1.1 form.
    pub async fn send_head(
        &mut self,
        method: &Method,
        target: &[u8],
        fields: HeaderBuf,
        is_last: bool,
    ) -> Result<()> {
        // Pingora must know of a body, of a tunnel, and of a response that will have no body.
        let is_bare =
            fields.framing.is_unstated() && fields.upgrade.is_none() && method != Method::HEAD;
        match &mut self.session {
            UpstreamSession::Http1(session) if is_bare => {
                wire::queue(session.stream(), fields.into_request(method, target)?);
                session.finish_body().await.map(drop)
            }
            _ => cold_boxed(|| self.have_head_written(method, target, fields, is_last)).await,
        }
    }

    async fn have_head_written(
        &mut self,
        method: &Method,
        target: &[u8],
        mut fields: HeaderBuf,
        is_last: bool,
    ) -> Result<()> {
        match &mut self.session {
            UpstreamSession::Http1(session) => {
                let upgrade = fields.upgrade.take();
                let framing = fields.for_http1_request(method, target, session.stream())?;
                let head = match upgrade {
                    Some(protocol) => upgrade_head(method, &framing, protocol)?,
                    None => head(method, Uri::default(), framing),
                };
                if !is_last {
                    wire::expect_body(session.stream());
                }
                session.write_request_header(head).await.map(drop)
            }
            UpstreamSession::Http2(session, outflow) => {
                let mut headers = fields.for_http2()?;
                let authority = headers
                    .remove(HOST)
                    .unwrap_or(http::HeaderValue::from_static("localhost"));
                let uri = Uri::builder()
                    .scheme(if outflow.is_tls { "https" } else { "http" })
                    .authority(authority.as_bytes())
                    .path_and_query(percent_encode(target, NOT_IN_A_URI).to_string())
                    .build()
                    .or_err(ErrorType::InvalidHTTPHeader, "the target")?;
                session.write_request_header(head(method, uri, headers), is_last)?;
                outflow.stream = session.take_request_body_writer();
                Ok(())
            }
        }
    }

    /// Starts to send a chunk of the body, without waiting for the server. The caller must await
    /// [`Connection::until_sent`] before it gives the next chunk.
    pub async fn send_body(&mut self, chunk: Chunk) -> Result<()> {
        match &mut self.session {
            UpstreamSession::Http1(session) => {
                session.maybe_upgrade_body_writer();
                // An empty chunk would end a chunked body.
                if !chunk.bytes.is_empty() {
                    session.write_body(&chunk.bytes).await?;
                }
                if chunk.is_last && session.was_upgraded() {
                    // Ending the body would end the tunnel's other direction too.
                    cold_boxed(|| session.shutdown()).await;
                } else if chunk.is_last {
                    session.finish_body().await?;
                }
            }
            UpstreamSession::Http2(_, outflow) => outflow.rest = chunk,
        }
        Ok(())
    }

    /// Waits until the last chunk has been sent. It reads the response meanwhile, since a server may respond
    /// first and read the body later, or never. It is safe to cancel.
    pub async fn until_sent(&mut self) -> Result<Sending> {
        poll_fn(|task| {
            // Over HTTP/1 it is reading that moves the backlog on.
            let is_sent = |this: &mut Connection, task: &mut Context<'_>| match &mut this.session {
                UpstreamSession::Http1(session) => match wire::backlog(session.stream()) {
                    Backlog::Waiting => Poll::Pending,
                    backlog => Poll::Ready(backlog == Backlog::Clear),
                },
                UpstreamSession::Http2(_, outflow) => {
                    outflow.poll_send(task).map(|sent| sent.is_some())
                }
            };
            if is_sent(self, task).is_pending()
                && let Poll::Ready(event) = pin!(self.receive()).poll(task)
            {
                return Poll::Ready(event.map(Sending::Response));
            }
            is_sent(self, task)
                .map(|is_sent| Ok(if is_sent { Sending::Sent } else { Sending::Cut }))
        })
        .await
    }

    /// Reads the next part of the response. It is safe to cancel, and must not be called after the last
    /// event.
    pub async fn receive(&mut self) -> Result<Event> {
        match &mut self.session {
            UpstreamSession::Http1(session) if self.has_final_head => {
                let bytes = self.coalescer.read(&mut **session).await?;
                let is_last = bytes.is_none() || self.coalescer.is_done(&mut **session);
                Ok(Event::Body(Chunk {
                    bytes: bytes.unwrap_or_default(),
                    is_last,
                }))
            }
            UpstreamSession::Http1(session) => {
                session.read_response().await?;
                let status = session.get_status().ok_or_else(headless)?;
                if status == StatusCode::SWITCHING_PROTOCOLS && !session.was_upgraded() {
                    return Err(Error::new(ErrorType::InvalidHTTPHeader));
                }
                self.has_final_head = !status.is_informational() || session.was_upgraded();
                let is_last = self.has_final_head && session.is_body_done();
                Ok(Event::Head { status, is_last })
            }
            UpstreamSession::Http2(session, _) if self.has_final_head => {
                cold_boxed(|| receive_http2_body(session)).await
            }
            UpstreamSession::Http2(session, _) => {
                cold_boxed(|| session.read_response_header()).await?;
                self.has_final_head = true;
                let status = session.response_header().ok_or_else(headless)?.status;
                let is_last = session.check_response_end_or_error()?;
                Ok(Event::Head { status, is_last })
            }
        }
    }

    /// The response head of the latest [`Event::Head`].
    pub fn head(&self) -> Result<&ResponseHeader> {
        match &self.session {
            UpstreamSession::Http1(session) => session.resp_header().ok_or_else(headless),
            UpstreamSession::Http2(session, _) => session.response_header().ok_or_else(headless),
        }
    }

    /// Keeps further requests off a shared connection that may be dead.
    pub fn retire(&self) {
        if let UpstreamSession::Http2(session, _) = &self.session {
            session.conn.mark_shutdown();
        }
    }

    /// The stream of a tunnel in which the server has no more to say.
    pub fn into_tunnel(self) -> Option<Stream> {
        match self.session {
            UpstreamSession::Http1(session) => Some(session.into_inner()),
            UpstreamSession::Http2(..) => None,
        }
    }

    /// An HTTP/1 connection whose exchange is complete, if it can carry another.
    pub async fn into_idle(self, now: Time) -> Option<Idle> {
        let UpstreamSession::Http1(mut session) = self.session else {
            return None;
        };
        session.respect_keepalive();
        if !session.will_keepalive() || wire::backlog(session.stream()) != Backlog::Clear {
            return None;
        }
        let stated = session
            .resp_header()
            .and_then(|head| stated_keep_alive(&head.headers));
        Some(Idle::new(session.reuse().await?, stated, now))
    }
}

async fn receive_http2_body(session: &mut Http2Session) -> Result<Event> {
    if let Some(bytes) = session.read_response_body().await? {
        return Ok(Event::Body(Chunk {
            bytes,
            is_last: Chunk::MORE,
        }));
    }
    let trailers = session.read_trailers().await?;
    Ok(trailers.map_or(Event::Body(Chunk::last(Bytes::new())), Event::Trailers))
}

/// What clients send unescaped over HTTP/1, and the `http` crate does not let into HTTP/2.
const NOT_IN_A_URI: &AsciiSet = &CONTROLS.add(b'"').add(b'<').add(b'>').add(b'`');

fn head(method: &Method, uri: Uri, headers: HeaderMap) -> Box<RequestHeader> {
    let (mut parts, ()) = http::Request::new(()).into_parts();
    parts.method = method.clone();
    parts.uri = uri;
    parts.headers = headers;
    Box::new(parts.into())
}

/// Builds the head of an upgrade request. Only a head that is built by name keeps the letter case of
/// `Upgrade`, which some small servers need.
fn upgrade_head(
    method: &Method,
    framing: &HeaderMap,
    protocol: http::HeaderValue,
) -> Result<Box<RequestHeader>> {
    let mut head = RequestHeader::build(method, b"/", None)?;
    head.append_header("Upgrade", protocol)?;
    for (name, value) in framing {
        head.append_header(name, value)?;
    }
    Ok(Box::new(head))
}

/// The time in `Keep-Alive: timeout=5`, after which the server closes an idle connection.
fn stated_keep_alive(headers: &HeaderMap) -> Option<Duration> {
    list_items(headers, HeaderName::from_static("keep-alive")).find_map(|item| {
        let (name, seconds) = std::str::from_utf8(item).ok()?.split_once('=')?;
        let seconds = seconds.trim().parse().ok()?;
        name.trim()
            .eq_ignore_ascii_case("timeout")
            .then(|| Duration::from_secs(seconds))
    })
}

impl RequestStream {
    /// Sends the rest of the current chunk, as flow control allows. Gives `None` if the stream is closed.
    fn poll_send(&mut self, task: &mut Context<'_>) -> Poll<Option<()>> {
        let Some(stream) = &mut self.stream else {
            return Poll::Ready(None);
        };
        let Chunk { bytes, is_last } = &mut self.rest;
        while !bytes.is_empty() || *is_last {
            stream.reserve_capacity(bytes.len());
            while !bytes.is_empty() && stream.capacity() == 0 {
                let Some(Ok(_)) = ready!(stream.poll_capacity(task)) else {
                    return Poll::Ready(None);
                };
            }
            let chunk = bytes.split_to(stream.capacity().min(bytes.len()));
            if stream
                .send_data(chunk, bytes.is_empty() && std::mem::take(is_last))
                .is_err()
            {
                self.stream = None;
                return Poll::Ready(None);
            }
        }
        Poll::Ready(Some(()))
    }
}

/// Whether an HTTP/2 server has said that it did nothing with the request (RFC 9113, section 8.7).
pub fn is_declined(error: &Error) -> bool {
    let cause = error
        .root_cause()
        .downcast_ref::<h2::Error>()
        .filter(|cause| cause.is_remote());
    // Only streams after the last one that a GOAWAY names end with it as their error.
    cause.is_some_and(|cause| cause.is_go_away() || cause.reason() == Some(Reason::REFUSED_STREAM))
}

fn headless() -> Box<Error> {
    Error::explain(ErrorType::InternalError, "no head")
}

/// An error's kind and root cause. Pingora's own description can quote the bytes of a request or a response.
pub fn describe(error: &Error) -> String {
    let cause = error.root_cause();
    match (
        cause.downcast_ref::<std::io::Error>(),
        cause.downcast_ref::<h2::Error>(),
        error.etype(),
    ) {
        (Some(cause), ..) => cause.to_string(),
        (_, Some(cause), _) => cause.to_string(),
        (.., ErrorType::ConnectionClosed) => "the connection was closed".to_owned(),
        (.., ErrorType::InvalidHTTPHeader) => "it is not valid HTTP".to_owned(),
        (.., kind) => kind.as_str().to_owned(),
    }
}
