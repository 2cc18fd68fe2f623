//! A socket or TLS stream, in the form that Pingora's sessions take.
//!
//! Pingora's own stream has a 64 KiB read buffer, and no timeout on headers or flushes. This one
//! has no read buffer, joins a head with the start of its body in one write, and gives up on a peer
//! that stops reading.
//!
//! A session cannot read while it waits to write. So a stream can instead take every write at once,
//! and send it on as it is read from. Whoever writes must then wait for the [`Backlog`] to clear.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use pingora::protocols::{Shutdown, Stream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::Sleep;

use super::batching;
use super::digests::without_digests;

/// The most that is copied to make one write of two.
const JOIN_UP_TO: usize = 8 * 1024;

/// How every HTTP/1 answer starts, so that it can be [sent ahead](send_ahead).
pub const AHEAD: &[u8; 7] = b"HTTP/1.";

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static> Transport for T {}

pub(super) struct Socket {
    inner: Box<dyn Transport>,
    /// Already read from `inner`, and to be read again.
    unread: Bytes,
    /// Accepted for writing. It goes out with the next write, flush or read.
    held: Vec<u8>,
    /// Lines for the head that is written next. A session lends its stream only by a shared
    /// reference.
    lines: Mutex<Vec<u8>>,
    /// Whether `lines` start with a first line, which takes the place of the session's.
    replaces_first_line: AtomicBool,
    /// Whether the next read is to send another byte of [`AHEAD`], and how many have been sent.
    owes_probe: AtomicBool,
    sent_ahead: u8,
    /// Whether the next write is the first since a flush.
    is_first_write: bool,
    /// `None` if writes do not wait. Only then is `backlog` of use.
    patience: Option<Duration>,
    stalled: Option<Pin<Box<Sleep>>>,
    backlog: Backlog,
    /// Whether what is held waits for the [other tasks](batching) once.
    owes_turn: bool,
    home: u8,
}

/// What has become of all that was written.
#[derive(Clone, Copy, PartialEq)]
pub enum Backlog {
    Clear,
    Waiting,
    /// The peer takes no more. It may still have something to say.
    Failed,
}

/// Reads start with `unread`. A write that makes no progress for `patience` fails; with none, no
/// write waits.
pub fn wrap(inner: impl Transport, unread: Bytes, patience: Option<Duration>) -> Stream {
    Box::new(Socket {
        inner: Box::new(inner),
        unread,
        held: Vec::new(),
        lines: Mutex::default(),
        replaces_first_line: AtomicBool::new(false),
        owes_probe: AtomicBool::new(false),
        sent_ahead: 0,
        is_first_write: true,
        patience,
        stalled: None,
        backlog: Backlog::Clear,
        owes_turn: false,
        home: this_thread(),
    })
}

/// A small number. Threads get them in turn, as they first ask.
pub fn this_thread() -> u8 {
    static NEXT: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(0);
    thread_local! {
        static OWN: u8 = NEXT.fetch_add(1, Relaxed);
    }
    OWN.with(|own| *own)
}

/// The thread that has made the stream, and whose reactor hears of it.
pub fn home(stream: &Stream) -> u8 {
    Socket::of(stream).home
}

/// As of the stream's last read or flush.
pub fn backlog(stream: &Stream) -> Backlog {
    Socket::of(stream).backlog
}

/// Waits until all that was written has gone, on a stream that has nothing more to be read.
pub async fn clear_backlog(stream: &mut Stream) -> Backlog {
    poll_fn(|task| {
        let _ = Pin::new(&mut *stream).poll_read(task, &mut ReadBuf::new(&mut [0]));
        match backlog(stream) {
            Backlog::Waiting => Poll::Pending,
            outcome => Poll::Ready(outcome),
        }
    })
    .await
}

/// Has the next read first send one byte of the next answer's head, and fail if it cannot. That may
/// be done once for each byte of [`AHEAD`].
pub fn send_ahead(stream: &Stream) {
    Socket::of(stream).owes_probe.store(true, Relaxed);
}

impl Socket {
    pub(super) fn of(stream: &Stream) -> &Socket {
        (**stream)
            .as_any()
            .downcast_ref()
            .expect("every stream is made by `wrap`")
    }

    /// Pingora writes a head whole, so `lines` can go after the first line of the next write.
    pub(super) fn add_to_next_head(&self, lines: Vec<u8>) {
        *self.lines.lock() = lines;
    }

    /// As [`Socket::add_to_next_head`], for `lines` that start with the first line.
    pub(super) fn begin_next_head(&self, lines: Vec<u8>) {
        self.replaces_first_line.store(true, Relaxed);
        self.add_to_next_head(lines);
    }

    fn timed<R>(
        &mut self,
        task: &mut Context<'_>,
        progress: Poll<io::Result<R>>,
    ) -> Poll<io::Result<R>> {
        let Some(patience) = self.patience.filter(|_| progress.is_pending()) else {
            self.stalled = None;
            return progress;
        };
        ready!(
            self.stalled
                .get_or_insert_with(|| Box::pin(tokio::time::sleep(patience)))
                .as_mut()
                .poll(task)
        );
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    /// Lets the other tasks go first, once for each head.
    fn poll_turn(&mut self, task: &mut Context<'_>) -> Poll<()> {
        if std::mem::take(&mut self.owes_turn) && !self.held.is_empty() {
            task.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    fn poll_clear(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        let progress = match ready!(self.poll_send_held(task)) {
            Ok(()) => Pin::new(&mut self.inner).poll_flush(task),
            failed => Poll::Ready(failed),
        };
        let cleared = ready!(self.timed(task, progress));
        self.backlog = if cleared.is_ok() {
            Backlog::Clear
        } else {
            Backlog::Failed
        };
        Poll::Ready(cleared)
    }

    fn poll_send_held(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.held.is_empty() {
            let progress = Pin::new(&mut self.inner).poll_write(task, &self.held);
            match ready!(self.timed(task, progress))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                // An idle connection keeps no buffer.
                sent if sent == self.held.len() => self.held = Vec::new(),
                sent => drop(self.held.drain(..sent)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if std::mem::take(self.owes_probe.get_mut()) {
            let byte = AHEAD[usize::from(self.sent_ahead)];
            self.held.push(byte);
            self.sent_ahead += 1;
            let _ = self.poll_clear(task)?;
        }
        // The peer may be waiting for what is held. If it cannot be sent, the next write says so.
        let _ = match self.patience {
            None if self.backlog == Backlog::Waiting => self.poll_clear(task),
            _ => self.poll_send_held(task),
        };
        if self.unread.is_empty() {
            return Pin::new(&mut self.inner).poll_read(task, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.sent_ahead > 0 {
            return Poll::Ready(Ok(std::mem::take(&mut self.sent_ahead).into()));
        }
        if self.lines.get_mut().is_empty() {
            return self.poll_write_vectored(task, &[IoSlice::new(bytes)]);
        }
        let (first, rest) = bytes.split_at(memchr::memchr(b'\n', bytes).map_or(0, |end| end + 1));
        let first = if std::mem::take(self.replaces_first_line.get_mut()) {
            &[]
        } else {
            first
        };
        // The lines' own buffer has room for the rest, and for a small body.
        let mut head = std::mem::take(self.lines.get_mut());
        if !first.is_empty() {
            head.extend_from_slice(first);
            head.rotate_right(first.len());
        }
        head.extend_from_slice(rest);
        if self.held.is_empty() {
            self.held = head;
        } else {
            self.held.append(&mut head);
        }
        self.is_first_write = false;
        self.backlog = Backlog::Waiting;
        self.owes_turn = batching::is_busy();
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_turn(task));
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        let is_first = std::mem::take(&mut self.is_first_write);
        self.backlog = Backlog::Waiting;
        let joins = (is_first || !self.held.is_empty()) && self.held.len() + length <= JOIN_UP_TO;
        if !joins {
            let progress = match self.poll_send_held(task)? {
                Poll::Ready(()) => Pin::new(&mut self.inner).poll_write_vectored(task, slices),
                Poll::Pending => Poll::Pending,
            };
            if progress.is_ready() || self.patience.is_some() {
                return self.timed(task, progress);
            }
        }
        slices
            .iter()
            .for_each(|slice| self.held.extend_from_slice(slice));
        if joins && !is_first {
            let _ = self.poll_send_held(task)?;
        }
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_turn(task));
        let progress = self.poll_clear(task);
        self.is_first_write = progress.is_ready();
        if progress.is_pending() && self.patience.is_none() {
            Poll::Ready(Ok(()))
        } else {
            progress
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_held(task))?;
        let progress = Pin::new(&mut self.inner).poll_shutdown(task);
        self.timed(task, progress)
    }
}

#[async_trait]
impl Shutdown for Socket {
    async fn shutdown(&mut self) {
        let _ = AsyncWriteExt::shutdown(self).await;
    }
}

without_digests!(Socket);

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Socket")
    }
}
