//! An HTTP/1 connection between two requests.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use pingora::protocols::Stream;
use tokio::io::{AsyncRead, ReadBuf};

use crate::limit::Time;

/// The longest that a connection is kept unused. Firewalls and balancers forget silent ones without
/// telling either end.
pub(super) const KEEP_IDLE: Duration = Duration::from_secs(30);

/// How long before the time that a server states its connection is given up.
const MARGIN: Duration = Duration::from_secs(1);

pub struct Idle {
    stream: Stream,
    until: Time,
}

impl Idle {
    /// `stated` is how long the server says that it keeps the connection.
    pub(super) fn new(stream: Stream, stated: Option<Duration>, now: Time) -> Idle {
        let life = stated.map_or(KEEP_IDLE, |stated| stated - MARGIN.min(stated / 2));
        Idle {
            stream,
            until: now + life.min(KEEP_IDLE),
        }
    }

    /// One with something to read has been closed, or is out of step.
    pub(super) fn is_good(&mut self, now: Time) -> bool {
        let mut task = Context::from_waker(Waker::noop());
        now < self.until
            && Pin::new(&mut self.stream)
                .poll_read(&mut task, &mut ReadBuf::new(&mut [0]))
                .is_pending()
    }

    /// The connection, if as far as can be told it is still good.
    pub(super) fn into_stream(mut self, now: Time) -> Option<Stream> {
        self.is_good(now).then_some(self.stream)
    }
}
