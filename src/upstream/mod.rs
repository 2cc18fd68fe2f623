//! The servers behind Weir: finding them, choosing one, and keeping connections to them.

mod connection;
mod fetch;
mod health;
mod resolve;
mod server;
mod settings;
mod tls;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

pub use connection::{Connection, Event, Sending, describe, is_declined};
pub use fetch::fetch;
pub use health::maintain;
pub use server::{Needs, Server};
pub use settings::{Endpoint, HealthCheck, HostHeader, Scheme, Settings, UpstreamTls, parse_url};

use crate::clock;

use crate::limit::Time;
use crate::telemetry::log::Throttle;
use resolve::addresses;
use server::Fault;
use tls::Tls;

const RESOLVE_EVERY: Duration = Duration::from_secs(5);
/// After a failure to connect, names are resolved again this soon.
const RESOLVE_SOON: Duration = Duration::from_millis(500);

pub struct Upstream {
    pub settings: Settings,
    tls: Option<Arc<Tls>>,
    /// One for each address of each endpoint.
    servers: ArcSwap<Vec<Arc<Server>>>,
    turn: AtomicUsize,
    trouble: Notify,
    /// Carried through reloads, or frequent ones would put the next refresh off for ever.
    refreshed: Mutex<Time>,
    unresolved: Throttle,
    /// For what goes wrong with single requests.
    pub errors: Throttle,
}

impl Upstream {
    /// Takes over the servers, with their connections and health, that `previous` has in common
    /// with `settings`.
    pub fn new(settings: Settings, previous: Option<&Upstream>) -> Result<Upstream, String> {
        let previous = previous.filter(|previous| previous.settings.tls == settings.tls);
        let tls = match previous.and_then(|previous| previous.tls.clone()) {
            _ if settings
                .servers
                .iter()
                .all(|endpoint| endpoint.scheme != Scheme::Https) =>
            {
                None
            }
            Some(tls) => Some(tls),
            None => {
                Some(Arc::new(Tls::new(&settings.tls).map_err(|cause| {
                    format!("upstream `{}`: {cause}", settings.name)
                })?))
            }
        };
        let mut servers = previous
            .map(|previous| previous.servers().to_vec())
            .unwrap_or_default();
        servers.retain(|server| settings.servers.contains(&server.endpoint));
        Ok(Upstream {
            settings,
            tls,
            servers: ArcSwap::from_pointee(servers),
            turn: AtomicUsize::new(0),
            trouble: Notify::new(),
            refreshed: Mutex::new(
                previous.map_or_else(clock::now, |previous| *previous.refreshed.lock()),
            ),
            unresolved: Throttle::new(),
            errors: Throttle::new(),
        })
    }

    pub fn servers(&self) -> Arc<Vec<Arc<Server>>> {
        self.servers.load_full()
    }

    pub fn is_healthy(&self, server: &Server) -> bool {
        self.settings.health_check.is_none() || server.passes_checks()
    }

    /// The next healthy server in turn that is not among `tried`. One that has lately failed is a
    /// last resort.
    pub fn pick(&self, tried: &[Arc<Server>], now: Time) -> Option<Arc<Server>> {
        let servers = self.servers.load();
        let healthy = servers.iter().filter(|server| {
            self.is_healthy(server) && !tried.iter().any(|other| Arc::ptr_eq(other, server))
        });
        let mut good = healthy.clone().filter(|server| !server.is_ejected(now));
        let choice = match good.clone().count() {
            0 => healthy.min_by_key(|server| server.failures()),
            1 => good.next(),
            count => good.nth(self.turn.fetch_add(1, Relaxed) % count),
        };
        choice.cloned()
    }

    /// A new connection to one of its servers.
    pub async fn connect(&self, server: &Server, needs: Needs) -> io::Result<Connection> {
        server
            .connect(
                needs,
                self.settings.connect_timeout,
                self.settings.response_timeout,
            )
            .await
    }

    /// Counts against `server` that a request could not be sent to it.
    pub fn blame_unreachable(&self, server: &Server, cause: &str, now: Time) {
        self.blame(server, Fault::Unreachable, cause, now);
    }

    /// Counts against `server` that it did not answer a request.
    pub fn blame_unanswered(&self, server: &Server, cause: &str, now: Time) {
        self.blame(server, Fault::Unanswered, cause, now);
    }

    /// Its name may have moved, so that is resolved again soon.
    fn blame(&self, server: &Server, fault: Fault, cause: &str, now: Time) {
        if server.failed(fault, now) {
            warn!(
                "upstream `{}`: {server} is failing, and is passed over while others work: {cause}",
                self.settings.name
            );
        }
        self.trouble.notify_one();
    }

    pub fn credit(&self, server: &Server) {
        if server.succeeded() {
            info!("upstream `{}`: {server} works again", self.settings.name);
        }
    }

    /// Looks up the names that have no address yet.
    pub async fn resolve_new(&self) {
        self.resolve(|known| known.is_empty()).await;
    }

    /// Looks up each name that `is_due`, given its servers so far. A name that fails keeps them.
    async fn resolve(&self, is_due: impl Fn(&[Arc<Server>]) -> bool) {
        let known = self.servers();
        let of = |endpoint: &Endpoint| {
            known
                .iter()
                .filter(|server| server.endpoint == *endpoint)
                .cloned()
                .collect::<Vec<_>>()
        };
        let lookups = self.settings.servers.iter().map(async |endpoint| {
            let known = of(endpoint);
            if !is_due(&known) {
                return known;
            }
            let server = |address| {
                let same = known
                    .iter()
                    .find(|server| server.address == address)
                    .cloned();
                same.unwrap_or_else(|| {
                    Arc::new(Server::new(endpoint.clone(), address, self.tls.clone()))
                })
            };
            match addresses(endpoint).await {
                Ok(addresses) => addresses.into_iter().map(server).collect(),
                Err(cause) => {
                    if self
                        .unresolved
                        .allows(Duration::from_secs(60), clock::now())
                    {
                        warn!("upstream `{}`: {cause}", self.settings.name);
                    }
                    known
                }
            }
        });
        self.servers
            .store(Arc::new(join_all(lookups).await.concat()));
    }

    /// Keeps names resolved and stale connections closed, until it is dropped.
    async fn refresh(&self) {
        loop {
            let last = *self.refreshed.lock();
            let until = |span| (last + span).since(clock::now());
            sleep(until(RESOLVE_SOON)).await;
            if !self.servers().is_empty() {
                let _ = timeout(until(RESOLVE_EVERY), self.trouble.notified()).await;
            }
            self.resolve(|_| true).await;
            *self.refreshed.lock() = clock::now();
            for server in self.servers().iter() {
                server.close_stale(clock::now());
            }
        }
    }
}
