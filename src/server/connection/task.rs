//! The task that serves a connection after its handshake. A connection that is parked gets a new task when it
//! wakes.

use std::sync::Arc;

use bytes::Bytes;
use pingora::protocols::Stream;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::pacing::Pacer;
use super::registry::ConnectionPermit;
use crate::boxed_futures::cold_boxed;
use crate::limit::Time;
use crate::server::http1::idle_parking;
use crate::server::http1::idle_parking::Resume;
use crate::server::http1::request_loop;
use crate::server::http1::request_loop::{CloseMode, Since};
use crate::server::http2::stream_loop;
use crate::server::{Handler, Peer, Service};
use crate::wire::{self, Transport};

/// What a task needs to serve one connection.
pub struct ConnectionTask<H> {
    pub service: Arc<Service<H>>,
    pub permit: Arc<ConnectionPermit>,
    pub peer: Peer,
    pub pacer: Pacer,
    /// Keeps the service from counting as idle.
    pub _busy: watch::Receiver<()>,
}

/// The state of an idle connection while it is parked, and has no task.
struct ParkedConnection<H> {
    task: ConnectionTask<H>,
    idle_since: Time,
}

impl<H: Handler> ConnectionTask<H> {
    /// Returns when the connection has ended, or has been parked.
    pub async fn serve(mut self, stream: Stream, since: Since) {
        let ConnectionTask {
            service,
            permit,
            peer,
            pacer,
            ..
        } = &mut self;
        let (service, permit, peer) = (&*service, &*permit, &*peer);
        let requests = async {
            match request_loop::serve(service, stream, permit, peer, pacer, since).await {
                CloseMode::Closed => None,
                CloseMode::Idle(stream, rest) => Some((stream, rest)),
                CloseMode::Http2(stream) => {
                    cold_boxed(|| stream_loop::serve(service, stream, permit, *peer)).await;
                    None
                }
            }
        };
        // `overdue` comes first, so that a drain which begins meanwhile can wake the task.
        let idle = tokio::select! {
            biased;
            () = permit.connection.overdue() => None,
            idle = requests => idle,
        };
        if let Some((stream, rest)) = idle {
            let (service, connection) = (service.clone(), permit.connection.clone());
            let may_park = || {
                connection.wake_at(rest.until);
                !service.is_draining() && !connection.is_ending()
            };
            let parked = ParkedConnection {
                task: self,
                idle_since: rest.since,
            };
            if idle_parking::park(parked, wire::unwrap(stream), &connection, may_park)
                && let Some(counter) = &service.connections_parked
            {
                counter.inc();
            }
        }
    }
}

impl<H: Handler> Resume for ParkedConnection<H> {
    fn resume(self, transport: Box<dyn Transport>, unread: Bytes, worker: &Handle) {
        worker.spawn(async move {
            let timeout = Some(self.task.service.timeouts().body);
            let stream = wire::wrap(transport, unread, timeout);
            self.task.serve(stream, Since::Idle(self.idle_since)).await;
        });
    }
}
