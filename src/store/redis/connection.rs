//! The connection to Redis, with its deadline and circuit breaker.
//!
//! A Redis that is down must not cost each request its whole deadline. So after a few failures no
//! request calls it, until a probe from the background has shown that it works.
//!
//! ```text
//! up --three failures in a row, or a failed probe--> down --a probe succeeds--> up
//! ```

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;

use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ErrorKind, FromRedisValue,
    IntoConnectionInfo, RedisError, RedisResult, ServerErrorKind,
};
use tokio::time::timeout;
use tracing::{info, warn};

use super::call_timeout::Deadlines;
use super::cluster::Cluster;
use super::script::Call;
use super::sentinel::Sentinels;
use super::settings::{BACKGROUND_TIMEOUT, RedisSettings, Topology};

/// Failures in a row after which Redis is not called until a probe succeeds.
const TRIP_AFTER: u32 = 3;

/// Redis did not answer in time, or answered with an error. The cause is logged when an outage
/// starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

/// An open connection to one server or to a Cluster.
enum Connection {
    /// A connection to one server, with that server's address.
    One(MultiplexedConnection, ConnectionAddr),
    Cluster(ClusterConnection),
}

/// The shared connection to Redis, and its circuit breaker. All calls are pipelined over one connection, or
/// on Cluster over one for each node.
pub struct RedisLink {
    pub settings: RedisSettings,
    connection: ArcSwapOption<Connection>,
    /// Held while connecting, so that one attempt serves everyone who waits.
    finder: tokio::sync::Mutex<Finder>,
    /// Whether a call may have the keys of only one Cluster slot.
    has_slots: AtomicBool,
    /// The failures in a row of scripts and of plain commands. They are counted apart, since a Redis that is
    /// full, or a Cluster that has lost a node, fails scripts while plain commands go on working.
    failed_calls: AtomicU32,
    failed_commands: AtomicU32,
    is_down: AtomicBool,
    /// The cause of the outage, while there is one.
    outage: Mutex<Option<String>>,
    deadlines: Deadlines,
    pub errors: AtomicU64,
}

/// What is known of where the servers are.
#[derive(Default)]
struct Finder {
    sentinels: Sentinels,
    cluster: Cluster,
    /// The count of errors when the Cluster was last asked.
    errors_seen: u64,
}

impl RedisLink {
    pub fn new(settings: RedisSettings) -> RedisLink {
        RedisLink {
            has_slots: AtomicBool::new(matches!(settings.topology, Topology::Cluster(_))),
            settings,
            connection: ArcSwapOption::empty(),
            finder: tokio::sync::Mutex::default(),
            failed_calls: AtomicU32::new(0),
            failed_commands: AtomicU32::new(0),
            is_down: AtomicBool::new(false),
            outage: Mutex::default(),
            deadlines: Deadlines::default(),
            errors: AtomicU64::new(0),
        }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    /// Whether a call may have the keys of only one slot. That is true of a Cluster, and of a service that
    /// hides one behind one address, once it has refused a call with `CROSSSLOT`.
    pub fn has_slots(&self) -> bool {
        self.has_slots.load(Relaxed)
    }

    pub fn outage(&self) -> Option<String> {
        self.outage.lock().clone()
    }

    /// Runs the script, unless Redis is known to be down.
    pub async fn call(self: &Arc<Self>, call: &Call<'_>) -> Result<Vec<i64>, Unavailable> {
        self.guarded(&self.failed_calls, self.settings.timeout, self.run(call))
            .await
    }

    /// Sends a plain command, unless Redis is known to be down.
    pub async fn command<T: FromRedisValue>(
        self: &Arc<Self>,
        command: &Cmd,
    ) -> Result<T, Unavailable> {
        self.guarded(
            &self.failed_commands,
            BACKGROUND_TIMEOUT.max(self.settings.timeout),
            self.send(command),
        )
        .await
    }

    /// Ends an outage if `call` succeeds as quickly as a request needs it to, and starts one if it
    /// does not. `across` has keys of two slots, to find out whether the server takes such calls.
    pub async fn probe(self: &Arc<Self>, call: &Call<'_>, across: &Call<'_>) {
        let attempt = async {
            self.connection().await.map_err(|error| describe(&error))?;
            self.within(self.settings.timeout, self.run(call)).await?;
            if !self.has_slots() {
                let _ = self.within(BACKGROUND_TIMEOUT, self.run(across)).await;
            }
            Ok(())
        };
        match attempt.await {
            Ok(()) => {
                self.failed_calls.store(0, Relaxed);
                self.failed_commands.store(0, Relaxed);
                self.is_down.store(false, Relaxed);
                if self.outage.lock().take().is_some() {
                    info!("Redis is back: limits are shared again");
                }
            }
            Err(cause) => self.trip(cause),
        }
    }

    /// Follows a failover that no error would tell of: under Sentinel the old primary takes writes
    /// for a while yet, and in a Cluster it may only be silent.
    pub async fn follow_failover(&self) {
        let topology = &self.settings.topology;
        let Some(current) = self.connection.load_full() else {
            return;
        };
        // Whoever has the lock is connecting, and so asks anyway.
        let Ok(mut finder) = self.finder.try_lock() else {
            return;
        };
        if let Topology::Cluster(urls) = topology {
            let errors = self.errors.load(Relaxed);
            if std::mem::replace(&mut finder.errors_seen, errors) != errors
                && finder.cluster.has_failed_over(urls).await
            {
                info!("the Redis Cluster has a new primary");
                self.connection.store(None);
            }
        }
        let Connection::One(_, address) = &*current else {
            return;
        };
        let sentinels = &mut finder.sentinels;
        if sentinels.still_names(topology, address).await {
            return;
        }
        let Ok(primary) = sentinels.primary(topology).await else {
            return;
        };
        let primary = primary.get_connection_info().addr();
        if primary != address {
            info!("Redis has a new primary: {primary}");
            self.connection.store(None);
        }
    }

    async fn guarded<T>(
        &self,
        failures: &AtomicU32,
        deadline: Duration,
        work: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, Unavailable> {
        if self.is_down() {
            return Err(Unavailable);
        }
        let outcome = self.within(deadline, work).await;
        // A success resets the count but does not end an outage: only a probe does.
        match &outcome {
            Ok(_) if failures.load(Relaxed) > 0 => failures.store(0, Relaxed),
            Ok(_) => {}
            Err(cause) => {
                self.errors.fetch_add(1, Relaxed);
                if failures.fetch_add(1, Relaxed) + 1 == TRIP_AFTER {
                    self.trip(cause.clone());
                }
            }
        }
        outcome.map_err(|_| Unavailable)
    }

    async fn within<T>(
        &self,
        deadline: Duration,
        work: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, String> {
        match self.deadlines.within(deadline, work).await {
            Some(outcome) => outcome.map_err(|error| describe(&error)),
            None => Err(format!("no answer within {deadline:?}")),
        }
    }

    fn trip(&self, cause: String) {
        self.is_down.store(true, Relaxed);
        self.connection.store(None);
        if self.outage.lock().replace(cause.clone()).is_none() {
            warn!(
                "Redis is unavailable at {}: {cause}. Each limit follows its `on_store_error`",
                self.settings
            );
        }
    }

    async fn run(self: &Arc<Self>, call: &Call<'_>) -> RedisResult<Vec<i64>> {
        let mut outcome = self.send(&call.by_digest()).await;
        if outcome
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::Server(ServerErrorKind::NoScript))
        {
            outcome = self.send(&call.with_source()).await;
        }
        if outcome
            .as_ref()
            .is_err_and(|error| error.code() == Some("CROSSSLOT"))
            && !self.has_slots.swap(true, Relaxed)
        {
            info!(
                "Redis keeps its keys in slots, so a request makes one call for each of its keys"
            );
        }
        outcome
    }

    /// Sends a command. A connection that was closed, or whose server has become a replica, is replaced, and
    /// the command sent once more. If it had run just before the close, a spend counts twice; a hold does
    /// not.
    async fn send<T: FromRedisValue>(self: &Arc<Self>, command: &Cmd) -> RedisResult<T> {
        let connection = self.connection().await?;
        match connection.query(command).await {
            Err(error)
                if error.is_unrecoverable_error()
                    || error.kind() == ErrorKind::Server(ServerErrorKind::ReadOnly) =>
            {
                self.connection.compare_and_swap(&Some(connection), None);
                self.connection().await?.query(command).await
            }
            outcome => outcome,
        }
    }

    async fn connection(self: &Arc<Self>) -> RedisResult<Arc<Connection>> {
        if let Some(connection) = self.connection.load_full() {
            return Ok(connection);
        }
        // Connecting gets a task of its own, so that a handshake can outlast the timeout of the request that
        // began it.
        let link = self.clone();
        // The task is not on the caller's runtime, where a flood could hold up every thread's calls.
        let connecting = self
            .deadlines
            .home()
            .spawn(timeout(2 * BACKGROUND_TIMEOUT, async move {
                let mut finder = link.finder.lock().await;
                if let Some(connection) = link.connection.load_full() {
                    return Ok(connection);
                }
                let connection = Arc::new(link.connect(&mut finder).await?);
                link.connection.store(Some(connection.clone()));
                Ok(connection)
            }));
        connecting
            .await
            .map_err(std::io::Error::other)?
            .map_err(std::io::Error::from)?
    }

    async fn connect(&self, finder: &mut Finder) -> RedisResult<Connection> {
        let tcp = TcpSettings::default().set_nodelay(true);
        let server = match &self.settings.topology {
            Topology::Single(url) => url.as_str().into_connection_info()?,
            topology @ Topology::Sentinel { .. } => finder
                .sentinels
                .primary(topology)
                .await?
                .get_connection_info()
                .clone(),
            Topology::Cluster(urls) => {
                return finder.cluster.connect(urls).await.map(Connection::Cluster);
            }
        };
        let address = server.addr().clone();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(BACKGROUND_TIMEOUT))
            .set_response_timeout(None);
        let client = Client::open(server.set_tcp_settings(tcp))?;
        let connection = client
            .get_multiplexed_async_connection_with_config(&config.set_pipeline_buffer_size(1_024))
            .await?;
        Ok(Connection::One(connection, address))
    }
}

impl Connection {
    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self {
            Connection::One(connection, _) => command.query_async(&mut connection.clone()).await,
            Connection::Cluster(connection) => command.query_async(&mut connection.clone()).await,
        }
    }
}

fn describe(error: &RedisError) -> String {
    match (error.kind(), error.code()) {
        (ErrorKind::AuthenticationFailed, _) | (_, Some("WRONGPASS")) => {
            "the password or user name is wrong".to_owned()
        }
        (_, Some("NOAUTH")) => "it needs a password".to_owned(),
        (_, Some("MOVED")) => "it is a Cluster node: use `redis.cluster`".to_owned(),
        _ => error.to_string(),
    }
}
