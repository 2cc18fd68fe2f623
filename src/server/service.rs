//! A handler, and what all its connections share: settings, a count, and whether they are to end.
//!
//! ```text
//! serving --drain--> draining --the last connection closes--> idle
//!    ^                   |
//!    +------ resume -----+
//! ```

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use tokio::sync::watch;
use tracing::warn;

use super::configuration::Configured;
use super::{Client, Configuration, Timeouts};
use crate::clock;
use crate::limit::Time;
use crate::request::Scheme;
use crate::telemetry::Telemetry;
use crate::telemetry::log::Throttle;

/// The other end of a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    /// The socket's peer, or the client that a PROXY header names.
    pub ip: IpAddr,
    pub scheme: Scheme,
}

pub trait Handler: Send + Sync + 'static {
    /// Answers the request whose head `client` has read.
    fn handle(&self, client: &mut Client, peer: Peer) -> impl Future<Output = ()> + Send;
}

/// Whom a service is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The gateway's clients. Their connections are capped by `max_connections`, and shown in the
    /// metrics.
    Public,
    /// Anyone else, with a cap of its own.
    Private { max_connections: usize },
}

pub struct Service<H> {
    pub(super) handler: H,
    role: Role,
    configuration: Arc<Configuration>,
    telemetry: Arc<Telemetry>,
    /// Since when the service has been draining.
    draining: watch::Sender<Option<Time>>,
    connections: watch::Sender<usize>,
    complaints: Throttle,
}

/// Counts one connection while it lives.
pub(super) struct Open<H: Handler>(pub Arc<Service<H>>);

impl<H: Handler> Service<H> {
    pub fn new(
        handler: H,
        role: Role,
        configuration: Arc<Configuration>,
        telemetry: Arc<Telemetry>,
    ) -> Arc<Service<H>> {
        Arc::new(Service {
            handler,
            role,
            configuration,
            telemetry,
            draining: watch::Sender::new(None),
            connections: watch::Sender::new(0),
            complaints: Throttle::new(),
        })
    }

    /// Stops accepting, and closes each connection after its current request.
    pub fn drain(&self) {
        self.draining.send_replace(Some(clock::now()));
    }

    /// Undoes [`Service::drain`]. The listeners must be given to [`super::accept`] again.
    pub fn resume(&self) {
        self.draining.send_replace(None);
    }

    /// Returns when no connection is open.
    pub async fn idle(&self) {
        let _ = self
            .connections
            .subscribe()
            .wait_for(|open| *open == 0)
            .await;
    }

    pub(super) fn draining_since(&self) -> Option<Time> {
        *self.draining.borrow()
    }

    /// Returns when the service starts to drain.
    pub(super) async fn drained(&self) {
        let _ = self.draining.subscribe().wait_for(Option::is_some).await;
    }

    pub(super) fn configured(&self) -> Guard<Arc<Configured>> {
        self.configuration.current()
    }

    pub(super) fn timeouts(&self) -> Timeouts {
        self.configured().settings.timeouts
    }

    /// Logs something that traffic can cause, unless that was done lately.
    pub(super) fn complain(&self, complaint: impl FnOnce()) {
        if self
            .complaints
            .allows(Duration::from_secs(10), clock::now())
        {
            complaint();
        }
    }

    /// Counts a new connection. `None` at the cap.
    pub(super) fn open(self: &Arc<Self>) -> Option<Open<H>> {
        let cap = match self.role {
            Role::Public => self.configured().settings.max_connections,
            Role::Private { max_connections } => max_connections,
        };
        let has_room = self.connections.send_if_modified(|open| {
            let has_room = *open < cap;
            *open += usize::from(has_room);
            has_room
        });
        if !has_room {
            self.telemetry.metrics.connections_refused.inc();
            self.complain(|| {
                warn!("{cap} connections are open, which is the cap, so new ones are closed")
            });
            return None;
        }
        if self.role == Role::Public {
            self.telemetry.metrics.connections.inc();
        }
        Some(Open(self.clone()))
    }
}

impl<H: Handler> Drop for Open<H> {
    fn drop(&mut self) {
        let service = &self.0;
        service.connections.send_modify(|open| *open -= 1);
        if service.role == Role::Public {
            service.telemetry.metrics.connections.dec();
        }
    }
}
