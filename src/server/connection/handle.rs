//! One client connection, as other tasks see it and can end it.
//!
//! ```text
//! Open --dismiss--> Dismissed --a moment later--> gone
//!   |                   |
//!   +------ abort ------+--> Aborted: every read and write fails, so its requests end as if the client had left
//! ```

use std::any::Any;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::boxed_futures::cold_boxed;
use crate::limit::Time;
use crate::server::listener::lazy_socket::Socket;

/// How long a connection that has been told to end may take to do so, before its task is dropped.
const GRACE: Duration = Duration::from_secs(1);

/// Whether a connection is open, is closing gracefully, or has been aborted.
enum ConnectionState {
    Open,
    Dismissed,
    Aborted,
}

/// The shared handle on one client connection, by which other tasks can inspect it, wake it and close it.
pub struct Connection {
    /// A [`ConnectionState`] as a number. It only ever moves to a later state.
    state: AtomicU8,
    task: AtomicWaker,
    /// When to wake the connection, in microseconds. A [parked](crate::server::http1::idle_parking)
    /// connection has no timer of its own.
    wake_at: AtomicU64,
    /// The number of requests in flight: those whose head has been read and whose response has not ended.
    pub requests: AtomicUsize,
    /// Whether the connection closes as soon as the current response is written.
    pub is_response_last: AtomicBool,
    /// The bytes that are buffered in memory for the connection.
    pub buffered: AtomicUsize,
    /// The client that the connection counts against: its peer, or if that is a trusted proxy, the client of
    /// its latest request.
    client: Mutex<(IpAddr, Carries)>,
    /// A value that a handler keeps from one request on the connection to the next.
    pub kept: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Whose requests a connection brings.
#[derive(Clone, Copy, PartialEq)]
pub enum Carries {
    Itself,
    /// Its peer is a trusted proxy.
    Others,
}

/// A socket that fails once its connection is aborted.
pub struct Abortable {
    pub socket: Socket,
    pub connection: Arc<Connection>,
}

impl Connection {
    pub fn new(peer: IpAddr) -> Connection {
        Connection {
            state: AtomicU8::new(ConnectionState::Open as u8),
            task: AtomicWaker::new(),
            wake_at: AtomicU64::new(u64::MAX),
            requests: AtomicUsize::new(0),
            is_response_last: AtomicBool::new(false),
            buffered: AtomicUsize::new(0),
            client: Mutex::new((peer, Carries::Itself)),
            kept: Mutex::new(None),
        }
    }

    pub fn set_peer(&self, ip: IpAddr, carries: Carries) {
        *self.client.lock() = (ip, carries);
    }

    pub fn client(&self) -> IpAddr {
        self.client.lock().0
    }

    /// The peer's address, or `None` if the peer is a trusted proxy.
    pub fn peer(&self) -> Option<IpAddr> {
        let (ip, carries) = *self.client.lock();
        (carries == Carries::Itself).then_some(ip)
    }

    /// Whether the connection has no request in flight. A head that is still arriving does not count.
    pub fn is_idle(&self) -> bool {
        self.requests.load(Relaxed) == 0
    }

    /// The file descriptors that the connection may hold: its own, and one toward the upstream for each
    /// request.
    pub fn descriptors(&self) -> usize {
        1 + self.requests.load(Relaxed)
    }

    pub fn is_ending(&self) -> bool {
        self.state.load(SeqCst) != ConnectionState::Open as u8
    }

    /// Closes the connection gracefully, once its responses have had a moment to be sent.
    pub fn dismiss(&self) {
        self.enter(ConnectionState::Dismissed);
    }

    pub fn wake(&self) {
        self.task.wake();
    }

    /// Registers `waker` in place of the waker of the connection's task.
    pub fn set_waker(&self, waker: &Waker) {
        self.task.register(waker);
    }

    pub fn wake_at(&self, time: Time) {
        self.wake_at.store(time.as_micros(), Relaxed);
    }

    pub fn wake_if_due(&self, now: Time) {
        if self.wake_at.load(Relaxed) <= now.as_micros() {
            self.wake_at.store(u64::MAX, Relaxed);
            self.wake();
        }
    }

    pub fn abort(&self) {
        self.enter(ConnectionState::Aborted);
    }

    /// Returns when the connection is told to end.
    pub async fn ending(&self) {
        poll_fn(|task| {
            self.task.register(task.waker());
            if self.is_ending() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    /// Returns when the connection's task must be dropped, since it was told to end and has not.
    pub async fn overdue(&self) {
        self.ending().await;
        // Boxed, so that an idle connection keeps no room for a timer.
        cold_boxed(|| tokio::time::sleep(GRACE)).await;
    }

    fn enter(&self, state: ConnectionState) {
        self.state.fetch_max(state as u8, SeqCst);
        self.task.wake();
    }
}

impl Abortable {
    fn socket(&mut self) -> io::Result<Pin<&mut Socket>> {
        if self.connection.state.load(Relaxed) == ConnectionState::Aborted as u8 {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(Pin::new(&mut self.socket))
    }
}

impl AsyncRead for Abortable {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.socket()?.poll_read(task, buffer)
    }
}

impl AsyncWrite for Abortable {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.connection.is_response_last.load(Relaxed) {
            return self.socket()?.poll_write_last(task, bytes);
        }
        self.socket()?.poll_write(task, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.socket()?.poll_write_vectored(task, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket()?.poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket()?.poll_shutdown(task)
    }
}
