//! The requests of an HTTP/1 connection, one after another.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use futures_util::future::Fuse;
use pingora::protocols::Stream;
use pingora::protocols::http::ServerSession;
use pingora::time::timeout;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Client, Handler, Peer, Service, answer, http2};
use crate::clock;
use crate::limit::Time;
use crate::wire::Wire;

/// The request line and all headers, in bytes.
pub const MAX_HEAD: usize = 64 * 1024;
/// While draining, a connection is kept this long after its last use. A busy client's next request may already be on
/// its way, and is answered with `Connection: close` rather than lost.
const DRAIN_GRACE: Duration = Duration::from_secs(1);
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";

/// Why a connection has no further request.
enum End {
    Closed,
    /// The client is to be told so, with this status.
    Fault(u16, &'static str),
}

pub async fn serve<H: Handler>(service: &Arc<Service<H>>, mut stream: Stream, peer: Peer, accepted: Time) {
    let mut drained = pin!(service.drained().fuse());
    let mut buffer = BytesMut::new();
    // The first head is due from the moment of the accept, and each later one from its first byte.
    let mut first = Some(accepted);
    loop {
        match read_head(service, &mut stream, &mut buffer, first, drained.as_mut()).await {
            Ok(()) => {}
            Err(End::Closed) => return,
            Err(End::Fault(status, detail)) => return Box::pin(reject(stream, status, detail)).await,
        }
        let timeouts = service.timeouts();
        if first.take().is_some() && buffer.starts_with(HTTP2_PREFACE) {
            return Box::pin(http2::serve(service, Wire::new(stream, buffer.freeze(), timeouts.body).boxed(), peer))
                .await;
        }
        let mut session = ServerSession::new_http1(stream);
        session.set_read_timeout(None);
        session.set_pipelining_enabled(true);
        session.set_pipelined_prefix(buffer);
        // The head is whole, so this does not wait for the client.
        let is_valid = matches!(timeout(timeouts.header, session.read_request()).await, Ok(Ok(true)));
        if !is_valid || service.draining_since().is_some() {
            session.set_keepalive(None);
        }
        let mut client = Client::new(session);
        if !is_valid {
            return Box::pin(answer::malformed(client)).await;
        }
        service.handler.handle(&mut client, peer).await;
        let Some(rest) = client.into_reusable().await else { return };
        (stream, buffer) = rest;
    }
}

/// Reads until `buffer` holds a whole head. Pingora's own reading has no total deadline, and allows a megabyte.
async fn read_head<H: Handler>(
    service: &Service<H>,
    stream: &mut Stream,
    buffer: &mut BytesMut,
    mut started: Option<Time>,
    mut drained: Pin<&mut Fuse<impl Future<Output = ()>>>,
) -> Result<(), End> {
    let (timeouts, idle_since) = (service.timeouts(), clock::now());
    let (mut now, mut searched) = (idle_since, 0_usize);
    loop {
        // Empty lines may come before a request, but they do not hold off its deadline.
        started = started.or((!buffer.is_empty()).then_some(now));
        buffer.advance(buffer.iter().take_while(|byte| b"\r\n".contains(byte)).count());
        let unsearched = &buffer[searched.saturating_sub(2)..buffer.len().min(MAX_HEAD)];
        if memchr::memchr_iter(b'\n', unsearched)
            .any(|at| matches!(unsearched[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
        {
            return Ok(());
        }
        searched = buffer.len();
        if buffer.len() >= MAX_HEAD {
            let is_in_target = !buffer[..MAX_HEAD].contains(&b'\n');
            return Err(End::Fault(if is_in_target { 414 } else { 431 }, "the request's head is over 64 KiB"));
        }
        if buffer.first().is_some_and(|byte| !byte.is_ascii_graphic()) {
            return Err(End::Fault(400, "this port speaks plain HTTP, and the request is not"));
        }
        let mut deadline = started.map_or(idle_since + timeouts.idle, |started| started + timeouts.header);
        if let Some(draining) = service.draining_since().filter(|_| buffer.is_empty()) {
            deadline = deadline.min(draining.min(idle_since) + DRAIN_GRACE);
        }
        buffer.reserve(2_048);
        let read = async {
            tokio::select! {
                biased;
                read = stream.read_buf(buffer) => Some(read),
                () = &mut drained => None,
            }
        };
        match timeout(deadline.since(now), read).await {
            Ok(Some(Ok(1..)) | None) => {}
            Err(_) if !buffer.is_empty() => return Err(End::Fault(408, "the request's head took too long")),
            _ => return Err(End::Closed),
        }
        now = clock::now();
    }
}

/// Closing with input unread would reset the connection and could destroy the answer, so some is read first.
async fn reject(mut stream: Stream, status: u16, detail: &str) {
    let farewell = async {
        stream.write_all(answer::raw(status, detail).as_bytes()).await?;
        AsyncWriteExt::shutdown(&mut stream).await?;
        tokio::io::copy(&mut (&mut stream).take(1 << 20), &mut tokio::io::sink()).await
    };
    let _ = timeout(Duration::from_secs(1), farewell).await;
}
