//! Accepts connections, and takes each through the PROXY header and TLS to its first request.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pingora::protocols::Stream;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::{Client, http1, read_proxy_header};
use crate::clock;
use crate::config::Timeouts;
use crate::gateway::{Acceptor, Gateway};
use crate::limit::Time;
use crate::telemetry::log::Throttle;
use crate::wire;

/// The other end of a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    /// The socket's peer, or the client that a PROXY header names.
    pub ip: IpAddr,
    pub is_tls: bool,
}

pub trait Handler: Send + Sync + 'static {
    /// Answers the request whose head `client` has read.
    fn handle(&self, client: &mut Client, peer: Peer) -> impl Future<Output = ()> + Send;
}

/// A handler, and the connections that it serves.
pub struct Service<H> {
    pub(super) handler: H,
    gateway: Arc<Gateway>,
    /// Since when the service has been draining.
    draining: watch::Sender<Option<Time>>,
    connections: watch::Sender<usize>,
    /// A cap in place of `max_connections`, for a service that is not the proxy.
    own_cap: Option<usize>,
    complaints: Throttle,
}

/// Counts one connection while it lives.
struct Open<H: Handler>(Arc<Service<H>>);

impl<H: Handler> Service<H> {
    pub fn new(handler: H, gateway: Arc<Gateway>, own_cap: Option<usize>) -> Arc<Service<H>> {
        let (draining, connections) = (watch::Sender::new(None), watch::Sender::new(0));
        Arc::new(Service {
            handler,
            gateway,
            draining,
            connections,
            own_cap,
            complaints: Throttle::new(),
        })
    }

    /// Accepts until the service drains. `front` is the listener's index in the config, if it has
    /// one.
    pub async fn accept(self: Arc<Self>, listener: TcpListener, acceptor: Option<usize>) {
        let mut drained = std::pin::pin!(self.drained());
        loop {
            let accepted = tokio::select! {
                biased;
                _ = &mut drained => return,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((socket, address)) => {
                    if let Some(open) = self.open() {
                        tokio::spawn(async move {
                            open.0
                                .serve(socket, address.ip().to_canonical(), acceptor)
                                .await
                        });
                    }
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                // Usually a lack of file descriptors. The connection waits in the kernel's queue
                // meanwhile.
                Err(error) => {
                    self.complain(|| {
                        warn!("cannot accept connections, and will keep trying: {error}")
                    });
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Stops accepting, and closes each connection after its current request.
    pub fn drain(&self) {
        self.draining.send_replace(Some(clock::now()));
    }

    /// Undoes [`Service::drain`]. The listeners must be given to [`Service::accept`] again.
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

    pub(super) fn timeouts(&self) -> Timeouts {
        self.gateway.peek().settings.timeouts
    }

    fn complain(&self, complaint: impl FnOnce()) {
        if self
            .complaints
            .allows(Duration::from_secs(10), clock::now())
        {
            complaint();
        }
    }

    fn open(self: &Arc<Self>) -> Option<Open<H>> {
        let cap = self
            .own_cap
            .unwrap_or_else(|| self.gateway.peek().settings.max_connections);
        let metrics = &self.gateway.process.telemetry.metrics;
        if !self
            .connections
            .send_if_modified(|open| (*open < cap).then(|| *open += 1).is_some())
        {
            metrics.connections_refused.inc();
            self.complain(|| {
                warn!("{cap} connections are open, which is the cap, so new ones are closed")
            });
            return None;
        }
        metrics.connections.add(self.own_cap.is_none().into());
        Some(Open(self.clone()))
    }

    async fn serve(self: &Arc<Self>, socket: TcpStream, ip: IpAddr, acceptor: Option<usize>) {
        let accepted = clock::now();
        let acceptor = acceptor
            .map(|index| self.gateway.peek().acceptors[index].clone())
            .unwrap_or_default();
        match timeout(
            self.timeouts().header,
            Box::pin(self.handshake(socket, ip, acceptor)),
        )
        .await
        {
            Ok(Ok((stream, peer))) => http1::serve(self, stream, peer, accepted).await,
            Ok(Err(error)) => debug!("{ip}: {error}"),
            Err(_) => debug!("{ip}: the handshake took too long"),
        }
    }

    async fn handshake(
        &self,
        mut socket: TcpStream,
        mut ip: IpAddr,
        acceptor: Acceptor,
    ) -> std::io::Result<(Stream, Peer)> {
        socket.set_nodelay(true)?;
        if acceptor.proxy_protocol {
            if !self
                .gateway
                .peek()
                .engine
                .policy
                .client_ip
                .trusted
                .contains(ip)
            {
                self.complain(|| {
                    warn!("{ip} is not in `client_ip.trusted_proxies`, so it cannot use a `proxy_protocol` listener")
                });
                return Err(std::io::ErrorKind::PermissionDenied.into());
            }
            ip = read_proxy_header(&mut socket)
                .await?
                .map_or(ip, |client| client.to_canonical());
        }
        let patience = Some(self.timeouts().body);
        let stream = match &acceptor.tls {
            Some(tls) => wire::wrap(tls.accept(socket).await?, Bytes::new(), patience),
            None => wire::wrap(socket, Bytes::new(), patience),
        };
        Ok((
            stream,
            Peer {
                ip,
                is_tls: acceptor.tls.is_some(),
            },
        ))
    }
}

impl<H: Handler> Drop for Open<H> {
    fn drop(&mut self) {
        let service = &self.0;
        service.connections.send_modify(|open| *open -= 1);
        service
            .gateway
            .process
            .telemetry
            .metrics
            .connections
            .sub(service.own_cap.is_none().into());
    }
}
