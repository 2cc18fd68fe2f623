//! A connection from its handshake to its end, through each task that has it.

use std::sync::Arc;

use bytes::Bytes;
use pingora::protocols::Stream;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::connections::Seat;
use super::http1::{self, Parting, Since};
use super::parking::{self, Resume};
use super::{Handler, Peer, Service, http2};
use crate::limit::Time;
use crate::seldom::seldom;
use crate::wire::{self, Transport};

pub(super) struct Tenure<H> {
    pub service: Arc<Service<H>>,
    pub seat: Arc<Seat>,
    pub peer: Peer,
    /// Keeps the service from counting as idle.
    pub _busy: watch::Receiver<()>,
}

/// One that is parked.
struct Resting<H> {
    tenure: Tenure<H>,
    idle_since: Time,
}

impl<H: Handler> Tenure<H> {
    /// Returns when the connection has ended, or has been parked.
    pub async fn serve(self, stream: Stream, since: Since) {
        let Tenure {
            service,
            seat,
            peer,
            ..
        } = &self;
        let requests = async {
            match http1::serve(service, stream, seat, peer, since).await {
                Parting::Closed => None,
                Parting::Idle(stream, rest) => Some((stream, rest)),
                Parting::Http2(stream) => {
                    seldom(|| http2::serve(service, stream, seat, *peer)).await;
                    None
                }
            }
        };
        // `overdue` comes first, so that a drain which begins meanwhile can wake the task.
        let idle = tokio::select! {
            biased;
            () = seat.connection.overdue() => None,
            idle = requests => idle,
        };
        if let Some((stream, rest)) = idle {
            let (service, connection) = (service.clone(), seat.connection.clone());
            let may_rest = || {
                connection.wake_at(rest.until);
                !service.is_draining() && !connection.is_ending()
            };
            let resting = Resting {
                tenure: self,
                idle_since: rest.since,
            };
            parking::park(resting, wire::unwrap(stream), &connection, may_rest);
        }
    }
}

impl<H: Handler> Resume for Resting<H> {
    fn resume(self, transport: Box<dyn Transport>, unread: Bytes, worker: &Handle) {
        worker.spawn(async move {
            let patience = Some(self.tenure.service.timeouts().body);
            let stream = wire::wrap(transport, unread, patience);
            self.tenure
                .serve(stream, Since::Idle(self.idle_since))
                .await;
        });
    }
}
