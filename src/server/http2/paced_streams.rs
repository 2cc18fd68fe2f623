//! The new streams of an HTTP/2 connection that is [paused](crate::server::connection::pacing).
//!
//! The connection is still read, since its other streams need their bodies and window updates. But its client
//! gets no response to a waiting stream, and so soon has no stream left to open.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::session::Session;
use crate::limit::Time;
use crate::server::connection::pacing::PAUSE;
use crate::server::connection::registry::{Buffered, ConnectionPermit};
use crate::server::downstream::STREAM_WINDOW;

/// How many streams start together when a pause ends.
const BATCH: usize = 16;
/// The time from one batch to the next, in which a refusal of the first can start another pause.
const BATCH_GAP: Duration = Duration::from_millis(50);
/// About what a stream takes in memory, apart from its headers and its body.
const STREAM_SIZE: usize = 1_024;

/// The streams that wait, in order of arrival. Each counts against `max_buffered`.
#[derive(Default)]
pub struct PacedStreams {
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

    pub fn pause(&mut self, now: Time) {
        self.next_batch = Some(now + PAUSE);
    }

    /// Keeps a new stream for a later batch, or gives it back if it may start now.
    pub fn offer(&mut self, stream: Session, permit: &Arc<ConnectionPermit>) -> Option<Session> {
        if self.next_batch.is_none() {
            return Some(stream);
        }
        let request = stream.request();
        let fields =
            (request.headers.iter()).map(|(name, value)| name.as_str().len() + value.len());
        let head = fields.sum::<usize>() + request.raw_path().len();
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
