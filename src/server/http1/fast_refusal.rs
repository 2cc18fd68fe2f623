//! A cheaper session, for a request that will probably be refused.
//!
//! Building Pingora's session and header maps is much of a refusal's cost. So while an address is
//! being refused, its plainest heads are parsed here: HTTP/1.1, a path, one host and no body. The
//! same engine and the same code for refusals then run, which is why the responses are the same.
//!
//! The invariant: this session only ever refuses. For anything else the same bytes
//! [go to Pingora](Session::hand_over), and the request goes on only if that reads the same head.

use std::hash::BuildHasher;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Bytes, BytesMut};
use foldhash::fast::RandomState;
use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HOST, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use pingora::http::RequestHeader;
use pingora::protocols::Stream;
use pingora::{ErrorType, OrErr, Result};

use tokio::io::AsyncWriteExt;

use super::{raw_target, session};
use crate::wire::{self, Chunk, HeaderBuf};

const MAX_HEADERS: usize = 48;
const SUSPECTS: usize = 4_096;

/// A fixed table that guesses whether an address's last request was refused. Addresses may share a slot,
/// since a wrong guess costs only time.
pub struct RefusedAddresses {
    places: Box<[AtomicBool]>,
    hasher: RandomState,
}

/// A head that is plain enough to be read here.
pub struct Plain {
    request: RequestHeader,
    bytes: Bytes,
    /// The bytes that have been read after the head.
    rest: BytesMut,
    stays_open: bool,
}

/// A session that can only write a refusal, or hand its request over to Pingora.
pub struct Session {
    head: Plain,
    /// The connection, or `None` once it has been handed over to Pingora.
    stream: Option<Stream>,
}

impl RefusedAddresses {
    pub fn new() -> RefusedAddresses {
        RefusedAddresses {
            places: (0..SUSPECTS).map(|_| AtomicBool::new(false)).collect(),
            hasher: RandomState::default(),
        }
    }

    pub fn place(&self, ip: IpAddr) -> &AtomicBool {
        &self.places[self.hasher.hash_one(ip) as usize % SUSPECTS]
    }

    /// Records whether a request was refused. It writes only a change, so that threads can share the slot's
    /// cache line.
    pub fn note(place: &AtomicBool, was_refused: bool) {
        if place.load(Relaxed) != was_refused {
            place.store(was_refused, Relaxed);
        }
    }
}

impl Plain {
    /// Parses the whole head at the start of `buffer`. If that is not plain, the error gives all the bytes
    /// back.
    pub fn parse(mut buffer: BytesMut, head_length: usize) -> Result<Plain, BytesMut> {
        // Nearly every buffer is one head. Otherwise that is split off, so that the rest is not copied.
        let rest = if head_length < buffer.len() {
            buffer.split_off(head_length)
        } else {
            BytesMut::new()
        };
        let bytes = buffer.freeze();
        match read(&bytes).filter(|(_, length, _)| *length == bytes.len()) {
            Some((request, _, stays_open)) => Ok(Plain {
                request,
                bytes,
                rest,
                stays_open,
            }),
            None => {
                let mut buffer = BytesMut::from(bytes);
                buffer.unsplit(rest);
                Err(buffer)
            }
        }
    }
}

/// The head, its length, and whether its connection may stay open.
fn read(bytes: &Bytes) -> Option<(RequestHeader, usize, bool)> {
    let mut space = [MaybeUninit::uninit(); MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut []);
    let httparse::Status::Complete(length) =
        parsed.parse_with_uninit_headers(bytes, &mut space).ok()?
    else {
        return None;
    };
    let target = parsed.path?.as_bytes();
    let method = Method::from_bytes(parsed.method?.as_bytes()).ok()?;
    let is_path = target.starts_with(b"/") && target.iter().all(raw_target::is_plain);
    if parsed.version != Some(1) || !is_path || method == Method::CONNECT {
        return None;
    }

    let mut headers = HeaderMap::with_capacity(parsed.headers.len());
    let (mut hosts, mut stays_open) = (0, None);
    for header in &*parsed.headers {
        let name = HeaderName::from_bytes(header.name.as_bytes()).ok()?;
        match name {
            HOST if !header.value.contains(&b'@') => hosts += 1,
            CONNECTION if stays_open.is_none() && header.value.eq_ignore_ascii_case(b"close") => {
                stays_open = Some(false)
            }
            CONNECTION
                if stays_open.is_none() && header.value.eq_ignore_ascii_case(b"keep-alive") =>
            {
                stays_open = Some(true)
            }
            HOST | CONNECTION | CONTENT_LENGTH | TRANSFER_ENCODING | UPGRADE | EXPECT => {
                return None;
            }
            _ => {}
        }
        headers.append(
            name,
            HeaderValue::from_maybe_shared(bytes.slice_ref(header.value)).ok()?,
        );
    }

    let (mut parts, ()) = http::Request::new(()).into_parts();
    parts.method = method;
    parts.uri = Uri::from_maybe_shared(bytes.slice_ref(target)).ok()?;
    parts.headers = headers;
    (hosts == 1).then(|| (parts.into(), length, stays_open.unwrap_or(true)))
}

impl Session {
    pub fn new(head: Plain, stream: Stream) -> Session {
        Session {
            head,
            stream: Some(stream),
        }
    }

    pub fn request(&self) -> &RequestHeader {
        &self.head.request
    }

    pub fn may_stay_open(&self) -> bool {
        self.head.stays_open
    }

    pub fn close_after(&mut self) {
        self.head.stays_open = false;
    }

    /// Pingora's session for the same bytes. `None` if it reads another head in them; this session
    /// must then refuse, and closes.
    pub fn hand_over(&mut self) -> Option<session::Session> {
        let Plain {
            request,
            bytes,
            rest,
            stays_open,
        } = &self.head;
        let mut buffer = BytesMut::from(&bytes[..]);
        buffer.extend_from_slice(rest);
        let mut session = session::Session::new(self.stream.take()?);
        let is_same = session.parse_head(buffer, bytes.len()).is_ok()
            && session.target() == (request.raw_path(), None)
            && session.request().method == request.method
            && session.request().headers == request.headers
            && session.is_body_empty();
        if !is_same {
            self.stream = Some(session.into_stream());
            self.close_after();
            return None;
        }
        if !stays_open {
            session.close_after();
        }
        Some(session)
    }

    fn stream(&mut self) -> Result<&mut Stream> {
        self.stream
            .as_mut()
            .ok_or_else(|| pingora::Error::new(ErrorType::WriteError))
    }

    /// Writes the head of a refusal, whose body must have a `Content-Length`.
    pub async fn write_head(
        &mut self,
        status: StatusCode,
        fields: HeaderBuf,
        is_last: bool,
    ) -> Result<()> {
        let head = fields.into_response(status, None, self.head.stays_open);
        wire::queue(self.stream()?, head);
        if is_last {
            self.flush().await?;
        }
        Ok(())
    }

    pub async fn write_body(&mut self, chunk: Chunk) -> Result<()> {
        wire::queue(self.stream()?, &chunk.bytes[..]);
        self.flush().await
    }

    async fn flush(&mut self) -> Result<()> {
        let flushed = self.stream()?.flush().await;
        flushed.or_err(ErrorType::WriteError, "a refusal")
    }

    /// Closes the connection unless it may stay open, and says which.
    pub async fn wind_down(&mut self) -> bool {
        if let Some(stream) = self.stream.as_mut().filter(|_| !self.head.stays_open) {
            let _ = AsyncWriteExt::shutdown(stream).await;
        }
        self.head.stays_open
    }

    /// The connection, and any bytes of the next request.
    pub fn into_reusable(self) -> Option<(Stream, BytesMut)> {
        Some((self.stream?, self.head.rest))
    }
}

/// Checks that Pingora parses any head that is accepted here in the same way, and leaves the same bytes for
/// the next request.
#[cfg(any(test, feature = "internals"))]
pub fn agrees_with_pingora(input: &[u8]) {
    use futures_util::FutureExt;

    let start = input
        .iter()
        .take_while(|byte| b"\r\n".contains(byte))
        .count();
    let Some(head_length) = raw_target::head_length(&input[start..]) else {
        return;
    };
    let head = match Plain::parse(input[start..].into(), head_length) {
        Ok(head) => head,
        Err(bytes) => return assert_eq!(bytes, input[start..]),
    };
    let (stays_open, rest) = (head.stays_open, head.rest.clone());
    let stream = wire::wrap(Box::new(tokio::io::empty()), Bytes::new(), None);
    let mut shortcut = Session::new(
        Plain {
            stays_open: true,
            ..head
        },
        stream,
    );
    let session = shortcut.hand_over().expect("Pingora reads the same head");
    assert_eq!(session.may_stay_open(), stays_open);
    let reused = tokio::task::unconstrained(session.into_reusable())
        .now_or_never()
        .flatten();
    assert_eq!(reused.map(|(_, next)| next), stays_open.then_some(rest));
}
