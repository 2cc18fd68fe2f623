//! The new streams of an HTTP/2 connection that is [paused](crate::server::connection::pacing).
//!
//! The connection is still read, since its other streams need their bodies and window updates. But its client
//! gets no response to a waiting stream, and so soon has no stream left to open.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::session::Session;
use crate::clock;
use crate::limit::Time;
use crate::server::connection::pacing::{PAUSE, Pacer};
use crate::server::connection::registry::{Buffered, ConnectionPermit};
use crate::server::downstream::{STREAM_WINDOW, head_size};
use crate::server::{Handler, Service};

/// How many streams start together when a pause ends.
const BATCH: usize = 16;
/// The time from one batch to the next, in which a refusal of the first can start another pause.
const BATCH_GAP: Duration = Duration::from_millis(50);
/// A client that opens no stream for this long after a refusal has obeyed it. It is a little under a pause, since
/// the client's clock starts apart from Weir's.
const OBEYED_AFTER: Duration = Duration::from_millis(900);
/// About what a stream takes in memory, apart from its headers and its body.
const STREAM_SIZE: usize = 1_024;

/// The streams that wait, in order of arrival. Each counts against `max_buffered`.
#[derive(Default)]
pub struct PacedStreams {
    pacer: Pacer,
    /// When the latest refusal was sent, if no stream has been opened since.
    latest_refusal: Option<Time>,
    waiting: VecDeque<(Session, Buffered)>,
    /// When the next batch may start. `None` if new streams start at once.
    next_batch: Option<Time>,
}

impl PacedStreams {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn next_batch(&self) -> Option<Time> {
        self.next_batch
    }

    /// Counts a refusal that has been sent, which may start a pause.
    pub fn count_refusal(&mut self, service: &Service<impl Handler>, now: Time) {
        self.latest_refusal = Some(now);
        if service.pauses_after_refusal(&mut self.pacer, now) {
            self.next_batch = Some(now + PAUSE);
        }
    }

    /// Keeps a new stream for a later batch, or gives it back if it may start now.
    pub fn offer(&mut self, stream: Session, permit: &Arc<ConnectionPermit>) -> Option<Session> {
        // A client sends many streams before it sees the first refusal. If it then waits, they do not count.
        if let Some(refused) = self.latest_refusal.take()
            && self.waiting.is_empty()
            && clock::now() >= refused + OBEYED_AFTER
        {
            *self = PacedStreams::default();
        }
        if self.next_batch.is_none() {
            return Some(stream);
        }
        let head = head_size(stream.request());
        let body = if stream.is_body_empty() {
            0
        } else {
            STREAM_WINDOW
        };
        self.waiting
            .push_back((stream, permit.buffer(STREAM_SIZE + head + body)));
        None
    }

    /// Takes the streams that start now. If there are none, pacing ends until the next pause.
    pub fn take_batch(&mut self, now: Time) -> impl Iterator<Item = Session> {
        let count = self.waiting.len().min(BATCH);
        self.next_batch = (count > 0).then(|| now + BATCH_GAP);
        self.waiting.drain(..count).map(|(stream, _)| stream)
    }

    /// Takes every stream, so that a drain is not held up.
    pub fn take_all(&mut self) -> impl Iterator<Item = Session> {
        self.next_batch = None;
        self.waiting.drain(..).map(|(stream, _)| stream)
    }
}
