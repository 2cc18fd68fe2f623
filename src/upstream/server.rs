//! One address of an upstream: its idle connections and its health.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pingora::connectors::http::v2::{ConnectionRef, H2HandshakeSettings, handshake};
use pingora::protocols::Stream;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use super::connection::STREAM_WINDOW;
use super::tls::Tls;
use super::{Connection, Endpoint, Scheme, describe};
use crate::limit::Time;
use crate::wire;

const MAX_IDLE: usize = 1_024;
const KEEP_IDLE: Duration = Duration::from_secs(30);
/// Requests in a row that get no answer before a server that still accepts connections is ejected.
const EJECT_AFTER: u32 = 3;
const EJECT_FOR: Duration = Duration::from_secs(2);
/// Health checks in a row that must fail.
const UNHEALTHY_AFTER: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// The protocol that a request needs. gRPC needs HTTP/2.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Any,
    Http2,
}

/// How a server has failed a request.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    Unreachable,
    Unanswered,
}

pub struct Server {
    pub endpoint: Endpoint,
    /// As a `Host` header.
    pub authority: http::HeaderValue,
    pub(super) address: Address,
    tls: Option<Arc<Tls>>,
    /// HTTP/1 connections and since when they have been idle, oldest first.
    idle: Mutex<Vec<(Stream, Time)>>,
    multiplexed: Mutex<Vec<ConnectionRef>>,
    failures: AtomicU32,
    ejected_until: AtomicU64,
    failed_checks: AtomicU32,
}

impl Server {
    pub(super) fn new(endpoint: Endpoint, address: Address, tls: Option<Arc<Tls>>) -> Server {
        Server {
            authority: endpoint
                .authority()
                .parse()
                .unwrap_or(http::HeaderValue::from_static("localhost")),
            tls: tls.filter(|_| endpoint.scheme == Scheme::Https),
            endpoint,
            address,
            idle: Mutex::default(),
            multiplexed: Mutex::default(),
            failures: AtomicU32::new(0),
            ejected_until: AtomicU64::new(0),
            failed_checks: AtomicU32::new(0),
        }
    }

    /// Unless the request needs it, only an `h2c` server is spoken to in HTTP/2.
    fn speaks_h2(&self, needs: Needs) -> bool {
        match self.endpoint.scheme {
            Scheme::H2c => true,
            Scheme::Http => false,
            Scheme::Https | Scheme::Unix(_) => needs == Needs::Http2,
        }
    }

    /// A connection that is open already, and as far as can be told still good.
    pub async fn reuse(&self, needs: Needs) -> Option<Connection> {
        if self.speaks_h2(needs) {
            return Box::pin(self.reuse_h2()).await;
        }
        loop {
            let (mut stream, _) = self.idle.lock().pop()?;
            if is_quiet(&mut stream) {
                return Some(Connection::http1(stream));
            }
        }
    }

    async fn reuse_h2(&self) -> Option<Connection> {
        let usable = |connection: &&ConnectionRef| {
            !connection.is_closed() && connection.more_streams_allowed()
        };
        let connection = self.multiplexed.lock().iter().find(usable).cloned()?;
        let session = connection
            .spawn_stream()
            .await
            .inspect_err(|_| connection.mark_shutdown());
        session
            .ok()
            .flatten()
            .map(|session| Connection::http2(session, self.tls.is_some()))
    }

    /// A new connection. One that is shared, over HTTP/2, fails if a write stalls for `patience`.
    pub async fn connect(
        &self,
        needs: Needs,
        within: Duration,
        patience: Duration,
    ) -> io::Result<Connection> {
        let h2 = self.speaks_h2(needs);
        let connecting = async {
            let stream = self.open(h2, patience).await?;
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
            self.multiplexed.lock().push(connection);
            Ok(Connection::http2(
                session.ok_or(io::ErrorKind::ConnectionAborted)?,
                self.tls.is_some(),
            ))
        };
        tokio::time::timeout(within, connecting).await?
    }

    async fn open(&self, h2: bool, patience: Duration) -> io::Result<Stream> {
        let patience = h2.then_some(patience);
        let socket = match &self.address {
            Address::Unix(path) => {
                return Ok(wire::wrap(
                    UnixStream::connect(path).await?,
                    Bytes::new(),
                    patience,
                ));
            }
            Address::Tcp(address) => TcpStream::connect(address).await?,
        };
        socket.set_nodelay(true)?;
        Ok(match &self.tls {
            Some(tls) => wire::wrap(
                tls.connect(&self.endpoint.host, h2, socket).await?,
                Bytes::new(),
                patience,
            ),
            None => wire::wrap(socket, Bytes::new(), patience),
        })
    }

    /// Keeps a connection whose exchange is complete, if it can carry another.
    pub async fn release(&self, connection: Connection, now: Time) {
        if let Some(stream) = connection.into_reusable().await {
            let mut idle = self.idle.lock();
            if idle.len() < MAX_IDLE {
                idle.push((stream, now));
            }
        }
    }

    pub(super) fn close_stale(&self, now: Time) {
        self.idle
            .lock()
            .retain_mut(|(stream, since)| now < *since + KEEP_IDLE && is_quiet(stream));
        let mut spare = 0;
        self.multiplexed.lock().retain(|connection| {
            spare += usize::from(connection.is_idle());
            !connection.is_closed()
                && !connection.is_shutting_down()
                && (spare <= 1 || !connection.is_idle())
        });
    }

    pub fn is_ejected(&self, now: Time) -> bool {
        now.as_micros() < self.ejected_until.load(Relaxed)
    }

    /// Whether it has failed and not worked since.
    pub fn is_failing(&self) -> bool {
        self.failures() >= EJECT_AFTER
    }

    pub(super) fn failures(&self) -> u32 {
        self.failures.load(Relaxed)
    }

    /// Returns whether this failure is the one that ejects a server that was working.
    pub(super) fn failed(&self, fault: Fault, now: Time) -> bool {
        let weight = match fault {
            Fault::Unreachable => EJECT_AFTER,
            Fault::Unanswered => 1,
        };
        let before = self
            .failures
            .fetch_update(Relaxed, Relaxed, |count| Some(count.saturating_add(weight)))
            .unwrap_or(0);
        if self.is_failing() {
            self.ejected_until
                .store((now + EJECT_FOR).as_micros(), Relaxed);
        }
        before < EJECT_AFTER && self.is_failing()
    }

    /// Returns whether the server had been ejected.
    pub(super) fn succeeded(&self) -> bool {
        if self.failures() == 0 {
            return false;
        }
        self.ejected_until.store(0, Relaxed);
        self.failures.swap(0, Relaxed) >= EJECT_AFTER
    }

    pub(super) fn passes_checks(&self) -> bool {
        self.failed_checks.load(Relaxed) < UNHEALTHY_AFTER
    }

    /// Returns whether this check changes the server's health.
    pub(super) fn checked(&self, passed: bool) -> bool {
        let before = self.passes_checks();
        self.failed_checks.store(
            if passed {
                0
            } else {
                self.failed_checks.load(Relaxed).saturating_add(1)
            },
            Relaxed,
        );
        before != self.passes_checks()
    }
}

/// An idle connection with something to read has been closed, or is out of step.
fn is_quiet(stream: &mut Stream) -> bool {
    Pin::new(stream)
        .poll_read(
            &mut Context::from_waker(Waker::noop()),
            &mut ReadBuf::new(&mut [0]),
        )
        .is_pending()
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            Address::Tcp(address) if self.endpoint.host.parse() != Ok(address.ip()) => {
                write!(f, "{} ({})", self.endpoint, address.ip())
            }
            _ => self.endpoint.fmt(f),
        }
    }
}
