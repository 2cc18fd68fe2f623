//! The requests of an HTTP/1 connection, one after another.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use futures_util::future::Fuse;
use pingora::protocols::Stream;
use pingora::protocols::http::ServerSession;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::time::timeout;

use super::alarm::Alarm;
use super::{Client, Handler, Peer, Service, answer, http2};
use crate::clock;
use crate::limit::Time;
use crate::wire;

/// The request line and all headers, in bytes.
pub const MAX_HEAD: usize = 64 * 1024;
/// While draining, a connection is kept this long after its last use. A busy client's next request
/// may already be on its way, and is answered with `Connection: close` rather than lost.
const DRAIN_GRACE: Duration = Duration::from_secs(1);
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";

/// Why a connection has no further request.
enum End {
    Closed,
    /// The client is to be told so, with this status.
    Fault(u16, &'static str),
}

pub async fn serve<H: Handler>(
    service: &Arc<Service<H>>,
    mut stream: Stream,
    peer: Peer,
    accepted: Time,
) {
    let mut drained = pin!(service.drained().fuse());
    let (mut buffer, mut alarm) = (BytesMut::new(), Alarm::default());
    // The first head is due from the moment of the accept, and each later one from its first byte.
    let mut first = Some(accepted);
    loop {
        match read_head(
            service,
            &mut stream,
            &mut buffer,
            first,
            &mut alarm,
            drained.as_mut(),
        )
        .await
        {
            Ok(()) => {}
            Err(End::Closed) => return,
            Err(End::Fault(status, detail)) => {
                return Box::pin(reject(stream, status, detail)).await;
            }
        }
        if first.take().is_some() && buffer.starts_with(HTTP2_PREFACE) {
            let stream = wire::wrap(stream, buffer.freeze(), Some(service.timeouts().body));
            return Box::pin(http2::serve(service, stream, peer)).await;
        }
        // Boxed, so that an idle connection does not keep room for a request.
        let Some(rest) = Box::pin(serve_request(service, stream, buffer, &mut alarm, peer)).await
        else {
            return;
        };
        (stream, buffer) = rest;
    }
}

/// `buffer` holds a whole head. Returns the connection and what has been read of the next request,
/// if there may be one.
async fn serve_request<H: Handler>(
    service: &Service<H>,
    stream: Stream,
    buffer: BytesMut,
    alarm: &mut Alarm,
    peer: Peer,
) -> Option<(Stream, BytesMut)> {
    let mut client = Client::new(ServerSession::new_http1(stream), std::mem::take(alarm));
    // A client that sends requests back to back must not keep the thread to itself.
    tokio::task::consume_budget().await;
    if !client.parse_head(buffer) {
        Box::pin(answer::malformed(client)).await;
        return None;
    }
    if service.draining_since().is_some() {
        client.close_after();
    }
    service.handler.handle(&mut client, peer).await;
    *alarm = std::mem::take(&mut client.alarm);
    client.into_reusable().await
}

/// Reads by way of the stack, so that a connection has no buffer while it waits.
fn poll_more(stream: &mut Stream, buffer: &mut BytesMut, task: &mut Context<'_>) -> Poll<bool> {
    let mut space = [MaybeUninit::uninit(); 16 * 1024];
    let mut read = ReadBuf::uninit(&mut space);
    let is_open =
        ready!(Pin::new(stream).poll_read(task, &mut read)).is_ok() && !read.filled().is_empty();
    buffer.extend_from_slice(read.filled());
    Poll::Ready(is_open)
}

/// Reads until `buffer` holds a whole head. Pingora's own reading has no total deadline, and allows
/// a megabyte.
async fn read_head<H: Handler>(
    service: &Service<H>,
    stream: &mut Stream,
    buffer: &mut BytesMut,
    mut started: Option<Time>,
    alarm: &mut Alarm,
    mut drained: Pin<&mut Fuse<impl Future<Output = ()>>>,
) -> Result<(), End> {
    let (timeouts, idle_since) = (service.timeouts(), clock::now());
    let mut searched = 0_usize;
    loop {
        // Empty lines may come before a request, but they do not hold off its deadline.
        let has_begun = !buffer.is_empty();
        buffer.advance(
            buffer
                .iter()
                .take_while(|byte| b"\r\n".contains(byte))
                .count(),
        );
        let unsearched = &buffer[searched.saturating_sub(2)..buffer.len().min(MAX_HEAD)];
        if memchr::memchr_iter(b'\n', unsearched)
            .any(|at| matches!(unsearched[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
        {
            return Ok(());
        }
        searched = buffer.len();
        if buffer.len() >= MAX_HEAD {
            let is_in_target = !buffer[..MAX_HEAD].contains(&b'\n');
            return Err(End::Fault(
                if is_in_target { 414 } else { 431 },
                "the request's head is over 64 KiB",
            ));
        }
        if buffer.first().is_some_and(|byte| !byte.is_ascii_graphic()) {
            return Err(End::Fault(
                400,
                "this port speaks plain HTTP, and the request is not",
            ));
        }
        started = started.or_else(|| has_begun.then(clock::now));
        let mut deadline = started.map_or(idle_since + timeouts.idle, |started| {
            started + timeouts.header
        });
        if let Some(draining) = service.draining_since().filter(|_| buffer.is_empty()) {
            deadline = deadline.min(draining.min(idle_since) + DRAIN_GRACE);
        }
        tokio::select! {
            biased;
            is_open = poll_fn(|task| poll_more(stream, buffer, task)) => if !is_open {
                return Err(End::Closed);
            },
            () = &mut drained => {}
            () = alarm.at(deadline) => {
                return Err(if buffer.is_empty() { End::Closed } else { End::Fault(408, "the request's head took too long") });
            }
        }
    }
}

/// Closing with input unread would reset the connection and could destroy the answer, so some is
/// read first.
async fn reject(mut stream: Stream, status: u16, detail: &str) {
    let farewell = async {
        stream
            .write_all(answer::raw(status, detail).as_bytes())
            .await?;
        AsyncWriteExt::shutdown(&mut stream).await?;
        tokio::io::copy(&mut (&mut stream).take(1 << 20), &mut tokio::io::sink()).await
    };
    let _ = timeout(Duration::from_secs(1), farewell).await;
}
