//! The requests of an HTTP/1 connection, one after another.
//!
//! Pingora's own reading of a head has no total deadline, allows a megabyte, and keeps a buffer
//! while it waits. So the bytes of each head are gathered here, and Pingora is given them only once
//! the head is whole.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::Pin;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};

use pingora::protocols::Stream;

use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::time::timeout;

use super::fast_refusal;
use super::fast_refusal::{Plain, RefusedAddresses};
use super::idle_parking;
use super::idle_parking::PARK_AFTER;
use super::lingering_close;
use super::lingering_close::LINGER_TIME;
use super::{raw_target, session};
use crate::boxed_futures::{boxed, cold_boxed};
use crate::clock;
use crate::limit::Time;
use crate::server::connection::pacing::{PAUSE, Pacer};
use crate::server::connection::registry::ConnectionPermit;
use crate::server::connection::timer::ConnectionTimer;
use crate::server::downstream::{MAX_HEAD, WindDown};
use crate::server::session::Session;
use crate::server::{Downstream, Handler, Peer, Problem, Service};
use crate::wire;

/// The grace period for idle connections. While draining, a connection is kept this long after its last use.
/// A busy client's next request may already be on its way, and is answered with `Connection: close` rather
/// than lost.
const DRAIN_GRACE: Duration = Duration::from_secs(1);
/// A parked connection gets a task again this long before its idle time is up, so that it is closed
/// on time.
const WAKE_EARLY: Duration = idle_parking::ROUND.saturating_mul(2);

/// The write timeout for the response to a head that is rejected.
const REJECT_TIMEOUT: Duration = Duration::from_secs(1);

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";

/// Why a connection has no further request.
enum End {
    Closed,
    Idle(Rest),
    /// The head is rejected, with this status and explanation.
    Fault(u16, &'static str),
}

/// The time for which an idle connection is [parked](super::idle_parking).
#[derive(Clone, Copy)]
pub struct Rest {
    pub since: Time,
    pub until: Time,
}

/// When the wait for a head began, which decides its timeout.
#[derive(Clone, Copy)]
pub enum Since {
    /// The first head is due from the moment of the accept.
    Accepted(Time),
    /// Each later one is due from its first byte.
    Idle(Time),
}

/// What becomes of a connection when the HTTP/1 request loop ends.
pub enum CloseMode {
    Closed,
    /// The client speaks HTTP/2. None of its bytes have been consumed.
    Http2(Stream),
    Idle(Stream, Rest),
}

pub async fn serve<H: Handler>(
    service: &Service<H>,
    mut stream: Stream,
    permit: &Arc<ConnectionPermit>,
    peer: &Peer,
    pacer: &mut Pacer,
    mut since: Since,
) -> CloseMode {
    let mut buffer = BytesMut::new();
    let mut connection_timer = ConnectionTimer::default();
    loop {
        let head_length = match read_head(
            service,
            permit,
            &mut stream,
            &mut buffer,
            since,
            &mut connection_timer,
        )
        .await
        {
            Ok(length) => length,
            Err(End::Closed) => return CloseMode::Closed,
            Err(End::Idle(rest)) => return CloseMode::Idle(stream, rest),
            Err(End::Fault(status, detail)) => {
                service.note_unserved(peer.ip, detail);
                cold_boxed(|| reject(stream, status, detail)).await;
                return CloseMode::Closed;
            }
        };
        if matches!(since, Since::Accepted(_)) && buffer.starts_with(HTTP2_PREFACE) {
            let timeout = Some(service.timeouts().body);
            return CloseMode::Http2(wire::wrap(wire::unwrap(stream), buffer.freeze(), timeout));
        }
        let (timer, mut was_told_to_wait) = (&mut connection_timer, false);
        let request = boxed(|| {
            serve_request(
                service,
                permit,
                stream,
                (buffer, head_length),
                timer,
                peer,
                &mut was_told_to_wait,
            )
        });
        let Some(reusable) = request.await else {
            return CloseMode::Closed;
        };
        (stream, buffer) = reusable;
        let mut now = clock::now();
        if was_told_to_wait && service.pauses_after_refusal(pacer, now) && !service.is_draining() {
            let _pipelined = permit.buffer(buffer.capacity());
            now = now + PAUSE;
            connection_timer.at(now).await;
        }
        since = Since::Idle(now);
    }
}

/// Serves the request whose whole head is in `buffer`. Returns the connection and what has been read of the
/// next request, if there may be one.
async fn serve_request<H: Handler>(
    service: &Service<H>,
    permit: &Arc<ConnectionPermit>,
    stream: Stream,
    (buffer, head_length): (BytesMut, usize),
    connection_timer: &mut ConnectionTimer,
    peer: &Peer,
    was_told_to_wait: &mut bool,
) -> Option<(Stream, BytesMut)> {
    // A client that sends requests back to back must not keep the thread to itself.
    tokio::task::consume_budget().await;
    let suspect = service.refused_addresses.place(peer.ip);
    let mut client = 'read: {
        let (stream, fault) = match session_for(stream, buffer, head_length, suspect.load(Relaxed))
        {
            Ok(session) => {
                break 'read Downstream::new(
                    session,
                    permit,
                    std::mem::take(connection_timer),
                    service.timeouts().body,
                );
            }
            Err(unreadable) => unreadable,
        };
        service.note_unserved(peer.ip, fault);
        cold_boxed(|| reject(stream, 400, fault)).await;
        return None;
    };
    if service.is_draining() {
        client.close_after();
    }
    service.handler.handle(&mut client, *peer).await;
    RefusedAddresses::note(suspect, client.was_refused);
    if let Some(counter) = &service.fast_refusals
        && client.is_on_fast_path()
    {
        counter.inc();
    }
    *was_told_to_wait = client.was_told_to_wait;
    *connection_timer = std::mem::take(client.timer());
    match (client.wind_down().await, client.into_session()) {
        (WindDown::Reuse, Session::Http1(session)) => session.into_reusable().await,
        (WindDown::Reuse, Session::FastRefusal(session)) => session.into_reusable(),
        (WindDown::Linger, Session::Http1(session)) => {
            // The request has ended, so the connection counts as idle, and gives way first at a cap.
            cold_boxed(|| lingering_close::close(session.into_stream(), LINGER_TIME)).await;
            None
        }
        _ => None,
    }
}

/// Parses the head into a session, the cheap one if the request will probably be refused. The error gives the
/// connection back, and says what is wrong with the head.
fn session_for(
    stream: Stream,
    mut buffer: BytesMut,
    head_length: usize,
    is_suspect: bool,
) -> Result<Session, (Stream, &'static str)> {
    if is_suspect {
        match Plain::parse(buffer, head_length) {
            Ok(head) => {
                return Ok(Session::FastRefusal(fast_refusal::Session::new(
                    head, stream,
                )));
            }
            Err(bytes) => buffer = bytes,
        }
    }
    let mut session = session::Session::new(stream);
    match session.parse_head(buffer, head_length) {
        Ok(()) => Ok(Session::Http1(session)),
        Err(fault) => Err((session.into_stream(), fault)),
    }
}

/// Reads by way of the stack, so that a connection has no buffer while it waits. Inlined, it would
/// have its caller touch those pages at every poll.
#[inline(never)]
fn poll_more(stream: &mut Stream, buffer: &mut BytesMut, task: &mut Context<'_>) -> Poll<bool> {
    let mut space = [MaybeUninit::uninit(); 16 * 1024];
    let mut read = ReadBuf::uninit(&mut space);
    let is_open =
        ready!(Pin::new(stream).poll_read(task, &mut read)).is_ok() && !read.filled().is_empty();
    buffer.extend_from_slice(read.filled());
    Poll::Ready(is_open)
}

/// Reads until `buffer` holds a whole head, and returns the head's length.
async fn read_head<H: Handler>(
    service: &Service<H>,
    permit: &Arc<ConnectionPermit>,
    stream: &mut Stream,
    buffer: &mut BytesMut,
    since: Since,
    connection_timer: &mut ConnectionTimer,
) -> Result<usize, End> {
    let (mut started, idle_since) = match since {
        Since::Accepted(accepted) => (Some(accepted), accepted),
        Since::Idle(since) => (None, since),
    };
    // A new connection's grace in a drain starts now, since its TLS handshake may have been slow.
    let opened = started.map(|_| clock::now());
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
        let start = searched.saturating_sub(2);
        if let Some(length) = raw_target::head_length(&buffer[start..buffer.len().min(MAX_HEAD)]) {
            return Ok(start + length);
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
        if has_begun && started.is_none() {
            started = Some(clock::now());
        }
        let deadline = match started {
            Some(started) => started + service.timeouts().header,
            None => idle_since + service.timeouts().idle,
        };
        let _unfinished = (!buffer.is_empty()).then(|| permit.buffer(buffer.capacity()));
        let mut may_park = started.is_none();
        let (stream, buffer, connection_timer) =
            (&mut *stream, &mut *buffer, &mut *connection_timer);
        poll_fn(move |task| {
            if let Poll::Ready(is_open) = poll_more(stream, buffer, task) {
                return Poll::Ready(if is_open { Ok(()) } else { Err(End::Closed) });
            }
            if !buffer.is_empty() {
                let late = End::Fault(408, "the request's head took too long");
                return connection_timer.poll_at(deadline, task).map(|()| Err(late));
            }
            // A drain wakes every connection.
            let drained = service.draining_since().map_or(Time::NEVER, |since| {
                opened.unwrap_or(since.min(idle_since)) + DRAIN_GRACE
            });
            let deadline = deadline.min(drained);
            if may_park && drained == Time::NEVER && !permit.connection.is_ending() {
                ready!(connection_timer.poll_at(deadline.min(idle_since + PARK_AFTER), task));
                let until = Time::EPOCH + deadline.since(Time::EPOCH + WAKE_EARLY);
                if clock::now() < until {
                    return Poll::Ready(Err(End::Idle(Rest {
                        since: idle_since,
                        until,
                    })));
                }
                may_park = false;
            }
            connection_timer
                .poll_at(deadline, task)
                .map(|()| Err(End::Closed))
        })
        .await?;
    }
}

/// Responds to a head that cannot be served, and closes the connection.
async fn reject(mut stream: Stream, status: u16, detail: &str) {
    let problem = Problem::new(status, detail);
    let body = problem.json();
    let head = format!(
        "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        problem.status,
        problem.title,
        Problem::CONTENT_TYPE,
        body.len()
    );
    let response = [head.as_bytes(), &body].concat();
    // A client that has used up its time for the head gets no further time to send.
    let linger_time = if status == 408 {
        REJECT_TIMEOUT
    } else {
        LINGER_TIME
    };
    if let Ok(Ok(())) = timeout(REJECT_TIMEOUT, stream.write_all(&response)).await {
        lingering_close::close(stream, linger_time).await;
    }
}
