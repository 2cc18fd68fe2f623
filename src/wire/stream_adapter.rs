//! A socket or TLS stream, in the form that Pingora's sessions take.
//!
//! Pingora's own stream has a 64 KiB read buffer, and no timeout on headers or flushes. This one
//! keeps no read buffer, joins a head with the start of its body in one write, and gives up on a peer
//! that stops reading.
//!
//! A session cannot read while it waits to write. So a stream can instead take every write at once,
//! and send it on as it is read from. Whoever writes must then wait for the [`Backlog`] to clear.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use pingora::protocols::{Shutdown, Stream};
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::Sleep;

use super::pingora_traits::without_digests;
use super::{ChunkCheck, write_batching};

/// The most that is copied to make one write of two.
pub const JOIN_UP_TO: usize = 8 * 1024;

/// The size of Pingora's first read of a response, and the size of the read that Weir makes for it.
const HEAD_BUFFER: usize = 4 << 10;
const READ_AHEAD: usize = 16 << 10;

/// How every HTTP/1 response starts, so that it can be [sent ahead](send_ahead).
pub const AHEAD: &[u8; 7] = b"HTTP/1.";

/// Any byte stream that a connection can run over, such as a TCP, Unix or TLS stream.
pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static> Transport for T {}

/// Weir's implementation of Pingora's `Stream`: a transport, with write buffering and a write timeout.
pub(super) struct Socket {
    inner: Box<dyn Transport>,
    /// Bytes that were already read from `inner`, and that the next read returns first.
    unread: Bytes,
    /// The write buffer. Its bytes go out with the next write, flush or read.
    held: Vec<u8>,
    /// Bytes that Weir adds to what the session writes. A session lends its stream only by a shared
    /// reference, so they are behind a lock.
    extra: Mutex<ExtraBytes>,
    /// The validator for chunk sizes, once a request on this connection has had a chunked body.
    chunk_check: Mutex<Option<ChunkCheck>>,
    /// Whether the next flush is that of a head, which is to wait for the start of its body.
    expects_body: AtomicBool,
    /// Whether the next read is to send another byte of [`AHEAD`], and how many have been sent.
    owes_probe: AtomicBool,
    sent_ahead: u8,
    /// Whether the next write is the first since a flush.
    is_first_write: bool,
    /// The write timeout. With `None`, writes never wait but are buffered, and only then is `backlog` of use.
    timeout: Option<Duration>,
    stalled: Option<Pin<Box<Sleep>>>,
    backlog: Backlog,
    /// Whether the buffered bytes wait until the task has [yielded](write_batching) once.
    owes_turn: bool,
    home: u8,
}

/// Bytes that Weir has for a stream, beside those that its session writes.
#[derive(Default)]
pub(super) enum ExtraBytes {
    #[default]
    Nothing,
    /// Header lines, which go after the first line of the next write. Pingora writes a head in one write.
    Fields(Vec<u8>),
    /// A request line and header lines, which replace the first line of the next write.
    Start(Vec<u8>),
    /// Bytes that are sent as they are, with the next flush or read.
    Queued(Vec<u8>),
}

/// Whether all that was written to a stream has been sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Backlog {
    Clear,
    Waiting,
    /// The peer accepts no more bytes. It may still have sent something to read.
    Failed,
}

/// Makes a Pingora stream from a transport. Reads start with `unread`. A write that makes no progress for
/// `timeout` fails; with none, no write waits.
pub fn wrap(inner: Box<dyn Transport>, unread: Bytes, timeout: Option<Duration>) -> Stream {
    Box::new(Socket {
        inner,
        unread,
        held: Vec::new(),
        extra: Mutex::default(),
        chunk_check: Mutex::default(),
        expects_body: AtomicBool::new(false),
        owes_probe: AtomicBool::new(false),
        sent_ahead: 0,
        is_first_write: true,
        timeout,
        stalled: None,
        backlog: Backlog::Clear,
        owes_turn: false,
        home: this_thread(),
    })
}

/// Undoes [`wrap`], for a stream that is between two requests and so holds no bytes.
pub fn unwrap(stream: Stream) -> Box<dyn Transport> {
    let socket = stream.into_any().downcast::<Socket>();
    socket.expect("every stream is made by `wrap`").inner
}

/// Has `bytes` sent with the next flush or read. The session must write nothing more.
pub fn queue(stream: &Stream, bytes: impl AsRef<[u8]> + Into<Vec<u8>>) {
    match &mut *Socket::of(stream).extra.lock() {
        ExtraBytes::Queued(earlier) => earlier.extend_from_slice(bytes.as_ref()),
        extra => *extra = ExtraBytes::Queued(bytes.into()),
    }
}

/// Keeps the head that is written next from being flushed. It goes with the next write or read.
pub fn expect_body(stream: &Stream) {
    Socket::of(stream).expects_body.store(true, Relaxed);
}

/// Passes all that is read from now on through `check`. Reads fail once it finds a fault.
pub fn check_chunks(stream: &Stream, check: Option<ChunkCheck>) {
    *Socket::of(stream).chunk_check.lock() = check;
}

/// A small number that identifies the current thread. Threads get their numbers in the order in which they
/// first ask.
pub fn this_thread() -> u8 {
    static NEXT: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(0);
    thread_local! {
        static OWN: u8 = NEXT.fetch_add(1, Relaxed);
    }
    OWN.with(|own| *own)
}

/// The number of the thread that made the stream, and whose reactor it is registered with.
pub fn home(stream: &Stream) -> u8 {
    Socket::of(stream).home
}

/// Whether all that was written has been sent, as of the stream's last read or flush.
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

/// Has the next read first send one byte of the next response's head, and fail if it cannot. That may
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

    pub(super) fn set_extra(&self, bytes: ExtraBytes) {
        *self.extra.lock() = bytes;
    }

    /// Accepts a head for writing. It keeps its own buffer, which has room for a small body.
    fn hold(&mut self, mut head: Vec<u8>) {
        if self.sent_ahead > 0 {
            head.drain(..usize::from(std::mem::take(&mut self.sent_ahead)));
        }
        if self.held.is_empty() {
            self.held = head;
        } else {
            self.held.append(&mut head);
        }
        self.is_first_write = false;
        self.backlog = Backlog::Waiting;
        self.owes_turn = write_batching::is_busy();
    }

    fn hold_queued(&mut self) {
        if let ExtraBytes::Queued(bytes) = self.extra.get_mut() {
            let bytes = std::mem::take(bytes);
            *self.extra.get_mut() = ExtraBytes::Nothing;
            self.hold(bytes);
        }
    }

    /// Sends what is held and then `slices`, in one call if it can. Returns how many bytes of `slices` were
    /// sent.
    fn poll_send_after_held(
        &mut self,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        while !self.held.is_empty() {
            let mut all = SmallVec::<[IoSlice<'_>; 4]>::new();
            all.push(IoSlice::new(&self.held));
            all.extend_from_slice(slices);
            let sent = ready!(Pin::new(&mut self.inner).poll_write_vectored(task, &all))?;
            drop(all);
            self.stalled = None;
            match sent.checked_sub(self.held.len()) {
                _ if sent == 0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                None => drop(self.held.drain(..sent)),
                Some(0) => self.held = Vec::new(),
                Some(beyond) => {
                    self.held = Vec::new();
                    return Poll::Ready(Ok(beyond));
                }
            }
        }
        Pin::new(&mut self.inner).poll_write_vectored(task, slices)
    }

    fn timed<R>(
        &mut self,
        task: &mut Context<'_>,
        progress: Poll<io::Result<R>>,
    ) -> Poll<io::Result<R>> {
        let Some(timeout) = self.timeout.filter(|_| progress.is_pending()) else {
            self.stalled = None;
            return progress;
        };
        ready!(
            self.stalled
                .get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout)))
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

    fn poll_read_unchecked(
        &mut self,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return match buffer.remaining() {
                HEAD_BUFFER if self.timeout.is_none() => self.poll_read_ahead(task, buffer),
                _ => Pin::new(&mut self.inner).poll_read(task, buffer),
            };
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }

    /// Reads more than `buffer` has room for, and keeps the rest for the next read. A page then takes one
    /// system call, where its head and its body would take two.
    #[inline(never)]
    fn poll_read_ahead(
        &mut self,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut space = [MaybeUninit::uninit(); READ_AHEAD];
        let mut read = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.inner).poll_read(task, &mut read))?;
        let (wanted, rest) = (read.filled()).split_at(read.filled().len().min(buffer.remaining()));
        buffer.put_slice(wanted);
        if !rest.is_empty() {
            self.unread = Bytes::copy_from_slice(rest);
        }
        Poll::Ready(Ok(()))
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
        self.hold_queued();
        // The peer may be waiting for what is held. If it cannot be sent, the next write says so.
        let _ = match self.timeout {
            None if self.backlog == Backlog::Waiting => self.poll_clear(task),
            _ => self.poll_send_held(task),
        };
        let start = buffer.filled().len();
        ready!(self.poll_read_unchecked(task, buffer))?;
        if let Some(check) = self.chunk_check.get_mut() {
            check.feed(&buffer.filled()[start..]);
            if check.is_malformed() {
                buffer.set_filled(start);
                return Poll::Ready(Err(io::ErrorKind::InvalidData.into()));
            }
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
        let split = || bytes.split_at(memchr::memchr(b'\n', bytes).map_or(0, |end| end + 1));
        self.hold_queued();
        let head = match std::mem::take(self.extra.get_mut()) {
            ExtraBytes::Nothing | ExtraBytes::Queued(_) => {
                return self.poll_write_vectored(task, &[IoSlice::new(bytes)]);
            }
            ExtraBytes::Fields(mut head) => {
                let (first_line, rest) = split();
                head.extend_from_slice(first_line);
                head.rotate_right(first_line.len());
                head.extend_from_slice(rest);
                head
            }
            ExtraBytes::Start(mut head) => {
                head.extend_from_slice(split().1);
                head
            }
        };
        self.hold(head);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        // A large write does not yield, since its bytes would have left the processor's caches by its turn.
        if length <= JOIN_UP_TO {
            ready!(self.poll_turn(task));
        }
        let is_first = std::mem::take(&mut self.is_first_write);
        self.backlog = Backlog::Waiting;
        let joins = (is_first || !self.held.is_empty()) && self.held.len() + length <= JOIN_UP_TO;
        if !joins {
            let progress = self.poll_send_after_held(task, slices);
            if progress.is_ready() || self.timeout.is_some() {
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
        if std::mem::take(self.expects_body.get_mut()) {
            return Poll::Ready(Ok(()));
        }
        self.hold_queued();
        ready!(self.poll_turn(task));
        let progress = self.poll_clear(task);
        self.is_first_write = progress.is_ready();
        if progress.is_pending() && self.timeout.is_none() {
            Poll::Ready(Ok(()))
        } else {
            progress
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.hold_queued();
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

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn a_servers_page_is_read_at_once_and_comes_out_whole() {
        let (near, mut far) = tokio::io::duplex(4 * READ_AHEAD);
        let page: Vec<u8> = (0..20_000_u32).map(|at| (at % 251) as u8).collect();
        far.write_all(&page).await.unwrap();
        drop(far);
        let mut stream = wrap(Box::new(near), Bytes::new(), None);
        let mut read = vec![0; HEAD_BUFFER];
        stream.read_exact(&mut read).await.unwrap();
        assert_eq!(Socket::of(&stream).unread.len(), READ_AHEAD - HEAD_BUFFER);
        stream.read_to_end(&mut read).await.unwrap();
        assert_eq!(read, page);
    }
}
