//! A handler, and what all its connections share: settings, a count, and whether they are to end.
//!
//! ```text
//! serving --drain--> draining --the last connection closes--> idle
//!    ^                   |
//!    +------ resume -----+
//! ```

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arc_swap::Guard;
use prometheus::IntCounter;
use tokio::sync::watch;
use tracing::info;

use super::connection::pacing::Pacer;
use super::connection::registry::Connections;
use super::listener::defer_accept::Deferral;
use super::live_settings::Configured;
use super::{Downstream, LiveSettings, Role, Timeouts};
use crate::clock;
use crate::limit::Time;
use crate::request::Scheme;
use crate::telemetry::Telemetry;
use crate::telemetry::log::Throttle;

/// The other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peer {
    /// The socket's peer, or the client that a PROXY header names.
    pub ip: IpAddr,
    pub scheme: Scheme,
    /// Whether its listener has `redirect_to_https`.
    pub is_sent_to_https: bool,
    /// The port of its listener, as the config has it.
    pub port: u16,
    /// Set if its listener has `decide`, with that listener's index in the config.
    pub decide: Option<(super::Asker, u8)>,
}

impl Peer {
    pub fn new(ip: IpAddr, scheme: Scheme) -> Peer {
        Peer {
            ip,
            scheme,
            is_sent_to_https: false,
            port: 0,
            decide: None,
        }
    }
}

/// The application behind a [`Service`], which is called once for each request.
pub trait Handler: Send + Sync + 'static {
    /// Responds to the request whose head `client` has read.
    fn handle(&self, client: &mut Downstream, peer: Peer) -> impl Future<Output = ()> + Send;
}

/// An HTTP service: a handler, with the state that all its listeners and connections share.
pub struct Service<H> {
    pub(super) handler: H,
    configuration: Arc<LiveSettings>,
    pub(super) connections: Arc<Connections>,
    draining: watch::Sender<bool>,
    /// When the drain began, in microseconds, or 0 if there is none. Each request reads it, so it is behind
    /// no lock.
    draining_since: AtomicU64,
    /// Each connection's task has a receiver, so this is closed when there is none.
    tasks: watch::Sender<()>,
    pub(super) refused_addresses: super::http1::fast_refusal::RefusedAddresses,
    pub(super) deferral: Deferral,
    /// These metrics are `None` for the admin service, whose connections are not counted.
    pub(super) fast_refusals: Option<IntCounter>,
    pub(super) connections_parked: Option<IntCounter>,
    paced_refusals: Option<IntCounter>,
    complaints: Throttle,
    unserved: Throttle,
}

impl<H: Handler> Service<H> {
    pub fn new(
        handler: H,
        role: Role,
        configuration: Arc<LiveSettings>,
        telemetry: Arc<Telemetry>,
    ) -> Arc<Service<H>> {
        let metrics = (role == Role::Public).then_some(&telemetry.metrics);
        let deferring = metrics.map(|metrics| metrics.accepts_deferred.clone());
        Arc::new(Service {
            handler,
            fast_refusals: metrics.map(|metrics| metrics.fast_refusals.clone()),
            connections_parked: metrics.map(|metrics| metrics.connections_parked.clone()),
            paced_refusals: metrics.map(|metrics| metrics.paced_refusals.clone()),
            connections: Arc::new(Connections::new(role, configuration.clone(), telemetry)),
            configuration,
            draining: watch::Sender::new(false),
            draining_since: AtomicU64::new(0),
            tasks: watch::Sender::new(()),
            refused_addresses: super::http1::fast_refusal::RefusedAddresses::new(),
            deferral: Deferral::new(deferring),
            complaints: Throttle::new(),
            unserved: Throttle::new(),
        })
    }

    /// Waits for the connections that the kernel [holds back](super::listener::defer_accept), if there may be any.
    /// Closing their port would reset them. Half of `timeouts.drain` is left for their requests.
    pub async fn accept_held(&self) {
        if let Some(wait) = self.deferral.stop() {
            info!("accepting the connections that a flood has held back");
            tokio::time::sleep(wait.min(self.timeouts().drain / 2)).await;
        }
    }

    /// Stops accepting, and closes each connection after its current request.
    pub fn drain(&self) {
        self.deferral.stop();
        self.draining_since.store(clock::now().as_micros(), SeqCst);
        self.draining.send_replace(true);
        self.connections.wake_all();
    }

    /// Undoes [`Service::drain`]. The listeners must be given to [`super::listener::accept`] again.
    pub fn resume(&self) {
        self.draining_since.store(0, SeqCst);
        self.draining.send_replace(false);
    }

    pub fn is_draining(&self) -> bool {
        self.draining_since().is_some()
    }

    /// Returns when no connection is open, and none can be accepted.
    pub async fn idle(&self) {
        self.tasks.closed().await;
    }

    /// Ends the connections of the addresses that are picked, with their requests. Trusted proxies
    /// keep theirs.
    pub fn disconnect(&self, is_picked: impl Fn(IpAddr) -> bool) {
        self.connections.abort_where(is_picked);
    }

    /// Ends every connection, with its requests.
    pub fn disconnect_all(&self) {
        self.connections.abort_all();
    }

    pub(super) fn draining_since(&self) -> Option<Time> {
        let micros = self.draining_since.load(SeqCst);
        (micros > 0).then(|| Time::from_micros(micros))
    }

    /// Returns when the service starts to drain.
    pub async fn drained(&self) {
        let _ = self
            .draining
            .subscribe()
            .wait_for(|draining| *draining)
            .await;
    }

    pub(super) fn configured(&self) -> Guard<Arc<Configured>> {
        self.configuration.current()
    }

    pub(super) fn timeouts(&self) -> Timeouts {
        self.configured().settings.timeouts
    }

    /// Counts a refusal on a connection, and returns whether the connection must now pause.
    pub(super) fn pauses_after_refusal(&self, pacer: &mut Pacer, now: Time) -> bool {
        let pauses = pacer.count_refusal(now) && self.configured().settings.pace_refusals;
        if pauses && let Some(counter) = &self.paced_refusals {
            counter.inc();
        }
        pauses
    }

    /// Logs a warning that traffic can cause, at most once in ten seconds.
    pub(super) fn complain(&self, complaint: impl FnOnce()) {
        if self
            .complaints
            .allows(Duration::from_secs(10), clock::now())
        {
            complaint();
        }
    }

    /// Logs why a request got no further than its head, at most once a second. It has no line in
    /// the access log.
    pub(super) fn note_unserved(&self, peer: IpAddr, cause: &str) {
        if self.unserved.allows(Duration::from_secs(1), clock::now()) {
            info!("a request from {peer} is not served: {cause}");
        }
    }

    /// Keeps [`Service::idle`] waiting until what it gives is dropped.
    pub(super) fn busy(&self) -> watch::Receiver<()> {
        self.tasks.subscribe()
    }
}
