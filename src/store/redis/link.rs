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
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ErrorKind, FromRedisValue,
    IntoConnectionInfo, RedisError, RedisResult, ServerErrorKind,
};
use tokio::time::timeout;
use tracing::{info, warn};

use super::deadline::Deadlines;
use super::script::Call;
use super::sentinel::Sentinels;
use super::settings::{PATIENT, RedisSettings, Topology};

/// Failures in a row after which Redis is not called until a probe succeeds.
const TRIP_AFTER: u32 = 3;

/// Redis did not answer in time, or answered with an error. The cause is logged when an outage
/// starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

enum Connection {
    /// With the server's address.
    One(MultiplexedConnection, ConnectionAddr),
    Cluster(ClusterConnection),
}

/// All requests are pipelined over one connection, or on Cluster one for each node.
pub struct Link {
    pub settings: RedisSettings,
    connection: ArcSwapOption<Connection>,
    /// Held while connecting, so that one attempt serves everyone who waits.
    sentinels: tokio::sync::Mutex<Sentinels>,
    /// In a row. They are counted apart, since a Redis that is full, or a Cluster that has lost a
    /// node, fails scripts while plain commands go on working.
    failed_calls: AtomicU32,
    failed_commands: AtomicU32,
    is_down: AtomicBool,
    /// The cause of the outage, while there is one.
    outage: Mutex<Option<String>>,
    deadlines: Deadlines,
    pub errors: AtomicU64,
}

impl Link {
    pub fn new(settings: RedisSettings) -> Link {
        Link {
            settings,
            connection: ArcSwapOption::empty(),
            sentinels: tokio::sync::Mutex::default(),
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
            PATIENT.max(self.settings.timeout),
            self.send(command),
        )
        .await
    }

    /// Ends an outage if `call` succeeds as quickly as a request needs it to, and starts one if it
    /// does not.
    pub async fn probe(self: &Arc<Self>, call: &Call<'_>) {
        let attempt = async {
            self.connection().await.map_err(|error| describe(&error))?;
            self.within(self.settings.timeout, self.run(call)).await
        };
        match attempt.await {
            Ok(_) => {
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

    /// Follows a failover that Sentinel has made. The old primary takes writes for a while yet, so
    /// no error would tell.
    pub async fn follow_sentinel(&self) {
        let topology = &self.settings.topology;
        let Some(current) = self.connection.load_full() else {
            return;
        };
        let Connection::One(_, address) = &*current else {
            return;
        };
        // Whoever has the lock is connecting, and so asks the sentinels anyway.
        let Ok(mut sentinels) = self.sentinels.try_lock() else {
            return;
        };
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
        match self.send(&call.by_digest()).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.send(&call.with_source()).await
            }
            outcome => outcome,
        }
    }

    /// A connection that was closed, or whose server has become a replica, is replaced, and the
    /// command sent once more. If it had run just before the close, a spend counts twice; a hold
    /// does not.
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
        // A task of its own, so that a handshake can take longer than the request that began it may
        // wait.
        let link = self.clone();
        let connecting = tokio::spawn(timeout(2 * PATIENT, async move {
            let mut sentinels = link.sentinels.lock().await;
            if let Some(connection) = link.connection.load_full() {
                return Ok(connection);
            }
            let connection = Arc::new(link.connect(&mut sentinels).await?);
            link.connection.store(Some(connection.clone()));
            Ok(connection)
        }));
        connecting
            .await
            .map_err(std::io::Error::other)?
            .map_err(std::io::Error::from)?
    }

    async fn connect(&self, sentinels: &mut Sentinels) -> RedisResult<Connection> {
        let tcp = TcpSettings::default().set_nodelay(true);
        let server = match &self.settings.topology {
            Topology::Single(url) => url.as_str().into_connection_info()?,
            topology @ Topology::Sentinel { .. } => sentinels
                .primary(topology)
                .await?
                .get_connection_info()
                .clone(),
            Topology::Cluster(urls) => {
                let builder =
                    ClusterClientBuilder::new(urls.iter().map(String::as_str)).tcp_settings(tcp);
                // Enough to follow a slot that is moving, within a request's deadline.
                let builder = builder
                    .connection_timeout(PATIENT)
                    .retries(4)
                    .min_retry_wait(1)
                    .max_retry_wait(10);
                return builder
                    .build()?
                    .get_async_connection()
                    .await
                    .map(Connection::Cluster);
            }
        };
        let address = server.addr().clone();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENT))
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
        (_, Some("MOVED" | "CROSSSLOT")) => "it is a Cluster node: use `redis.cluster`".to_owned(),
        _ => error.to_string(),
    }
}
