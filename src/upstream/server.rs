//! One address of an upstream: its idle connections and its health.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pingora::connectors::http::v2::{ConnectionRef, H2HandshakeSettings, handshake};
use pingora::protocols::Stream;

use tokio::net::{TcpStream, UnixStream};

use super::connection::STREAM_WINDOW;
use super::idle_pool::{Idle, IdlePools, KEEP_IDLE};
use super::passive_health::PassiveHealth;
use super::tls::Tls;
use super::{Connection, Endpoint, Scheme, describe};
use crate::boxed_futures::cold_boxed;
use crate::limit::Time;
use crate::{clock, wire};

/// Health checks in a row that must fail.
const UNHEALTHY_AFTER: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// The protocol that a request needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Any,
    /// For an upgrade, or credentials that are for the connection.
    Http1,
    /// For gRPC.
    Http2,
}

pub struct Server {
    pub endpoint: Endpoint,
    /// Its URL, and its address if the URL has a host name.
    name: String,
    /// Its host and port, as a `Host` header.
    pub authority: http::HeaderValue,
    pub(super) address: Address,
    tls: Option<Arc<Tls>>,
    idle: IdlePools,
    /// HTTP/2 connections, and when each was last seen in use.
    multiplexed: Mutex<Vec<(ConnectionRef, Time)>>,
    pub(super) passive_state: PassiveHealth,
    failed_checks: AtomicU32,
    in_flight: AtomicU32,
}

/// A server that one request is using. The request counts as in flight there until this is dropped.
pub struct ServerInUse(Arc<Server>);

impl ServerInUse {
    pub fn new(server: Arc<Server>) -> ServerInUse {
        server.in_flight.fetch_add(1, Relaxed);
        ServerInUse(server)
    }
}

impl Deref for ServerInUse {
    type Target = Arc<Server>;

    fn deref(&self) -> &Arc<Server> {
        &self.0
    }
}

impl Drop for ServerInUse {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}

impl Server {
    /// Whether it is on the internet, and not on this machine or in a private network.
    pub fn is_public(&self) -> bool {
        matches!(self.address, Address::Tcp(address) if !crate::request::is_private(address.ip()))
    }

    pub(super) fn new(endpoint: Endpoint, address: Address, tls: Option<Arc<Tls>>) -> Server {
        Server {
            name: match &address {
                Address::Tcp(address) if endpoint.host.parse() != Ok(address.ip()) => {
                    format!("{endpoint} ({})", address.ip())
                }
                _ => endpoint.to_string(),
            },
            authority: endpoint
                .authority()
                .parse()
                .unwrap_or(http::HeaderValue::from_static("localhost")),
            tls: tls.filter(|_| endpoint.scheme == Scheme::Https),
            endpoint,
            address,
            idle: IdlePools::default(),
            multiplexed: Mutex::default(),
            passive_state: PassiveHealth::default(),
            failed_checks: AtomicU32::new(0),
            in_flight: AtomicU32::new(0),
        }
    }

    /// How logs and metrics name it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The requests that it has from this process, with streams and tunnels.
    pub fn in_flight(&self) -> u32 {
        self.in_flight.load(Relaxed)
    }

    /// Unless the request needs otherwise, only an `h2c` server is spoken to in HTTP/2.
    fn speaks_h2(&self, needs: Needs) -> bool {
        match self.endpoint.scheme {
            Scheme::H2c => needs != Needs::Http1,
            Scheme::Http => false,
            Scheme::Https | Scheme::Unix(_) => needs == Needs::Http2,
        }
    }

    /// A connection that is open already, and as far as can be told still good.
    pub async fn reuse(&self, needs: Needs, now: Time) -> Option<Connection> {
        if self.speaks_h2(needs) {
            return cold_boxed(|| self.reuse_h2(now)).await;
        }
        loop {
            let idle = self.idle.take()?;
            if let Some(connection) = Connection::revive(idle, now) {
                return Some(connection);
            }
        }
    }

    fn shared_connection(&self, now: Time) -> Option<ConnectionRef> {
        let mut multiplexed = self.multiplexed.lock();
        let (connection, used) = multiplexed
            .iter_mut()
            .find(|(connection, _)| !connection.is_closed() && connection.more_streams_allowed())?;
        *used = now;
        Some(connection.clone())
    }

    async fn reuse_h2(&self, now: Time) -> Option<Connection> {
        let connection = self.shared_connection(now)?;
        let session = connection
            .spawn_stream()
            .await
            .inspect_err(|_| connection.mark_shutdown());
        session
            .ok()
            .flatten()
            .map(|session| Connection::http2(session, self.tls.is_some()))
    }

    /// A new connection. One that is shared, over HTTP/2, fails if a write stalls for `write_timeout`.
    pub async fn connect(
        &self,
        needs: Needs,
        connect_timeout: Duration,
        write_timeout: Duration,
    ) -> io::Result<Connection> {
        let h2 = self.speaks_h2(needs);
        let connecting = async {
            let stream = self.open(h2, write_timeout).await?;
            if !h2 {
                return Ok(Connection::http1(stream));
            }
            let mut settings = H2HandshakeSettings::new();
            settings.max_streams = 100;
            settings.stream_window_size = Some(STREAM_WINDOW);
            // Each stream's unread window must fit, or one slow client would hold up the others.
            settings.connection_window_size = Some(128 << 20);
            let connection = handshake(stream, settings)
                .await
                .map_err(|error| io::Error::other(describe(&error)))?;
            let session = connection
                .spawn_stream()
                .await
                .map_err(|error| io::Error::other(describe(&error)))?;
            self.multiplexed.lock().push((connection, clock::now()));
            Ok(Connection::http2(
                session.ok_or(io::ErrorKind::ConnectionAborted)?,
                self.tls.is_some(),
            ))
        };
        tokio::time::timeout(connect_timeout, connecting).await?
    }

    /// Whether it takes a connection within a second. Nothing is sent on it.
    pub async fn is_listening(&self) -> bool {
        let connect = async {
            match &self.address {
                Address::Tcp(address) => tokio::net::TcpStream::connect(address).await.is_ok(),
                Address::Unix(path) => UnixStream::connect(path).await.is_ok(),
            }
        };
        tokio::time::timeout(Duration::from_secs(1), connect).await == Ok(true)
    }

    async fn open(&self, h2: bool, timeout: Duration) -> io::Result<Stream> {
        let timeout = h2.then_some(timeout);
        let transport: Box<dyn wire::Transport> = match &self.address {
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Address::Tcp(address) => {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                match &self.tls {
                    Some(tls) => Box::new(tls.connect(&self.endpoint.host, h2, socket).await?),
                    None => Box::new(socket),
                }
            }
        };
        Ok(wire::wrap(transport, Bytes::new(), timeout))
    }

    /// Keeps a connection for any other request.
    pub fn keep(&self, connection: Idle) {
        self.idle.put(connection);
    }

    /// Closes the HTTP/1 connections that are not in use, to free their file descriptors.
    pub(super) fn close_idle(&self) {
        self.idle.close_stale(Time::NEVER);
    }

    pub(super) fn close_stale(&self, now: Time) {
        self.idle.close_stale(now);
        self.multiplexed.lock().retain_mut(|(connection, used)| {
            if !connection.is_idle() {
                *used = now;
            }
            !connection.is_closed() && !connection.is_shutting_down() && now < *used + KEEP_IDLE
        });
    }

    /// Whether it has been ejected, and has not worked since.
    pub fn is_failing(&self) -> bool {
        self.passive_state.is_failing()
    }

    pub(super) fn passes_checks(&self) -> bool {
        self.failed_checks.load(Relaxed) < UNHEALTHY_AFTER
    }

    /// Counts a health check that has passed. Returns whether that brings the server back into use.
    pub(super) fn check_passed(&self) -> bool {
        let failed_before = self.failed_checks.swap(0, Relaxed);
        let was_ejected = self.passive_state.check_passed(failed_before > 0);
        was_ejected || failed_before >= UNHEALTHY_AFTER
    }

    /// Counts a health check that has failed. Returns whether that takes the server out of use.
    pub(super) fn check_failed(&self) -> bool {
        let failed = self.failed_checks.load(Relaxed).saturating_add(1);
        self.failed_checks.store(failed, Relaxed);
        failed == UNHEALTHY_AFTER
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
