//! Accounts for one request on its connection: the connection counts as active, and the request's buffers
//! count against `max_buffered`.

use std::any::Any;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use bytes::Bytes;

use super::handle::Carries;
use super::registry::ConnectionPermit;
use crate::server::Buffered;

/// What a request's task and sessions take, apart from their buffers.
const REQUEST_SIZE: usize = 16 << 10;

/// A guard that marks the connection as active until it is dropped.
pub struct RequestGuard {
    permit: Arc<ConnectionPermit>,
}

/// Bytes that count against `max_buffered` for as long as anything keeps them.
struct Counted {
    bytes: Bytes,
    _buffered: Buffered,
}

impl RequestGuard {
    pub(in crate::server) fn new(permit: &Arc<ConnectionPermit>) -> RequestGuard {
        permit.connection.requests.fetch_add(1, Relaxed);
        RequestGuard {
            permit: permit.clone(),
        }
    }

    /// Says for whom a trusted proxy has sent the request, so that its bytes count for that client.
    pub fn is_for(&self, client: IpAddr) {
        self.permit.connection.set_peer(client, Carries::Others);
    }

    /// Closes the connection once the response has had a moment to go.
    pub fn dismiss(&self) {
        self.permit.connection.dismiss();
    }

    /// Keeps `value` for a later request on the connection, in place of any other.
    pub fn keep(&self, value: impl Any + Send) {
        *self.permit.connection.kept.lock() = Some(Box::new(value));
    }

    /// Takes what an earlier request has kept, if it is wanted.
    pub fn take_kept<T: Any>(&self, is_wanted: impl FnOnce(&T) -> bool) -> Option<Box<T>> {
        let mut slot = self.permit.connection.kept.lock();
        let kept = slot.take_if(|kept| kept.downcast_ref().is_some_and(is_wanted))?;
        kept.downcast().ok()
    }

    pub(in crate::server) fn sends_last_response(&self) {
        self.permit.connection.is_response_last.store(true, Relaxed);
    }

    /// Whether Weir itself has ended the connection, at a cap or for a block.
    pub fn is_cut_off(&self) -> bool {
        self.permit.connection.is_ending()
    }

    /// The setting `max_buffered`, in bytes.
    pub fn max_buffered(&self) -> usize {
        self.permit.max_buffered()
    }

    /// The part of `max_buffered` that is in use, in bytes.
    pub fn total_buffered(&self) -> usize {
        self.permit.total_buffered()
    }

    /// Counts `bytes` against `max_buffered`.
    pub fn buffer(&self, bytes: usize) -> Buffered {
        self.permit.buffer(bytes)
    }

    /// Counts a stalled request against `max_buffered`: its own size, and the `bytes` in its buffers.
    pub(in crate::server) fn hold_up(&self, bytes: usize) -> Buffered {
        self.buffer(REQUEST_SIZE + bytes)
    }

    /// Wraps `bytes` so that they count against `max_buffered` until they are freed. HTTP/2 needs this, since
    /// it queues what it is given, and may keep it long after the request has ended.
    pub(in crate::server) fn counted(&self, bytes: Bytes) -> Bytes {
        if bytes.is_empty() {
            return bytes;
        }
        Bytes::from_owner(Counted {
            _buffered: self.buffer(bytes.len()),
            bytes,
        })
    }

    /// Runs `write`. If the client makes it wait, the request is held up with `bytes` meanwhile.
    pub(in crate::server) async fn write<T>(
        &self,
        bytes: usize,
        mut write: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        if let Poll::Ready(written) = poll_fn(|task| Poll::Ready(write.as_mut().poll(task))).await {
            return written;
        }
        let _held_up = self.hold_up(bytes);
        write.await
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.permit.connection.requests.fetch_sub(1, Relaxed);
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
