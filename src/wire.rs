//! A socket or TLS stream, in the form that Pingora's sessions take.
//!
//! Pingora's own stream has a 64 KiB read buffer, and no timeout on headers or flushes. This one has no read buffer,
//! joins a head with the start of its body in one write, and gives up on a peer that stops reading.

use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use pingora::protocols::raw_connect::ProxyDigest;
use pingora::protocols::{
    GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl, Stream, TimingDigest, UniqueID,
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::Sleep;

/// The most that is copied to make one write of two.
const JOIN_UP_TO: usize = 8 * 1024;

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static> Transport for T {}

pub struct Wire<T> {
    inner: T,
    /// Already read from `inner`, and to be read again.
    unread: Bytes,
    /// Accepted for writing. It goes out with the next write, flush or read.
    held: Vec<u8>,
    /// Whether the next write is the first since a flush.
    is_first_write: bool,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl<T: Transport> Wire<T> {
    /// Reads start with `unread`. A write that makes no progress for `patience` fails.
    pub fn new(inner: T, unread: Bytes, patience: Duration) -> Wire<T> {
        Wire { inner, unread, held: Vec::new(), is_first_write: true, patience, stalled: None }
    }

    pub fn boxed(self) -> Stream {
        Box::new(self)
    }

    fn timed<R>(&mut self, task: &mut Context<'_>, progress: Poll<io::Result<R>>) -> Poll<io::Result<R>> {
        if progress.is_ready() {
            self.stalled = None;
            return progress;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.patience))).as_mut().poll(task));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_send_held(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.held.is_empty() {
            let progress = Pin::new(&mut self.inner).poll_write(task, &self.held);
            match ready!(self.timed(task, progress))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => drop(self.held.drain(..sent)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: Transport> AsyncRead for Wire<T> {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        // The peer may be waiting for what is held. If it cannot be sent, the next write says so.
        if !self.held.is_empty() {
            let _ = self.poll_send_held(task);
        }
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

impl<T: Transport> AsyncWrite for Wire<T> {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        let is_first = std::mem::take(&mut self.is_first_write);
        if (is_first || !self.held.is_empty()) && self.held.len() + length <= JOIN_UP_TO {
            slices.iter().for_each(|slice| self.held.extend_from_slice(slice));
            if !is_first && let Poll::Ready(Err(error)) = self.poll_send_held(task) {
                return Poll::Ready(Err(error));
            }
            return Poll::Ready(Ok(length));
        }
        ready!(self.poll_send_held(task))?;
        let progress = Pin::new(&mut self.inner).poll_write_vectored(task, slices);
        self.timed(task, progress)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_held(task))?;
        let progress = Pin::new(&mut self.inner).poll_flush(task);
        self.is_first_write = progress.is_ready();
        self.timed(task, progress)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_held(task))?;
        let progress = Pin::new(&mut self.inner).poll_shutdown(task);
        self.timed(task, progress)
    }
}

#[async_trait]
impl<T: Transport> Shutdown for Wire<T> {
    async fn shutdown(&mut self) {
        let _ = AsyncWriteExt::shutdown(self).await;
    }
}

// Pingora's pools and digests are not used, so they get nothing.

impl<T> UniqueID for Wire<T> {
    fn id(&self) -> i32 {
        0
    }
}

impl<T> Ssl for Wire<T> {}

impl<T: Transport> Peek for Wire<T> {}

impl<T> GetTimingDigest for Wire<T> {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl<T> GetProxyDigest for Wire<T> {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl<T> GetSocketDigest for Wire<T> {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        None
    }
}

impl<T> fmt::Debug for Wire<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Wire")
    }
}
