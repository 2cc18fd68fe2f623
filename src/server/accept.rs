//! Accepts connections, and takes each through the PROXY header and TLS to its protocol.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pingora::protocols::Stream;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::{Acceptor, Handler, Peer, Service, http1, http2, read_proxy_header};
use crate::clock;
use crate::request::Scheme;
use crate::wire;

/// Accepts until the service drains. `index` is the listener's among the service's settings, if it
/// is one of those.
pub async fn accept<H: Handler>(
    service: Arc<Service<H>>,
    listener: TcpListener,
    index: Option<usize>,
) {
    let mut drained = std::pin::pin!(service.drained());
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut drained => return,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((socket, address)) => {
                let Some(open) = service.open() else { continue };
                let ip = address.ip().to_canonical();
                tokio::spawn(async move { serve(&open.0, socket, ip, index).await });
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Usually a lack of file descriptors. The connection waits in the kernel's queue
            // meanwhile.
            Err(error) => {
                service
                    .complain(|| warn!("cannot accept connections, and will keep trying: {error}"));
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve<H: Handler>(
    service: &Arc<Service<H>>,
    socket: TcpStream,
    ip: IpAddr,
    index: Option<usize>,
) {
    let accepted = clock::now();
    let acceptor = index
        .map(|index| service.configured().acceptors[index].clone())
        .unwrap_or_default();
    let handshake = Box::pin(handshake(service, socket, ip, acceptor));
    let (stream, peer) = match timeout(service.timeouts().header, handshake).await {
        Ok(Ok(connection)) => connection,
        Ok(Err(error)) => return debug!("{ip}: {error}"),
        Err(_) => return debug!("{ip}: the handshake took too long"),
    };
    if let Some(stream) = http1::serve(service, stream, peer, accepted).await {
        Box::pin(http2::serve(service, stream, peer)).await;
    }
}

async fn handshake<H: Handler>(
    service: &Service<H>,
    mut socket: TcpStream,
    mut ip: IpAddr,
    acceptor: Acceptor,
) -> io::Result<(Stream, Peer)> {
    socket.set_nodelay(true)?;
    if acceptor.proxy_protocol {
        if !service.configured().settings.trusted_proxies.contains(ip) {
            service.complain(|| {
                warn!("{ip} is not in `client_ip.trusted_proxies`, so it cannot use a `proxy_protocol` listener")
            });
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if let Some(client) = read_proxy_header(&mut socket).await? {
            ip = client.to_canonical();
        }
    }
    let patience = Some(service.timeouts().body);
    let (stream, scheme) = match &acceptor.tls {
        Some(tls) => (
            wire::wrap(tls.accept(socket).await?, Bytes::new(), patience),
            Scheme::Https,
        ),
        None => (wire::wrap(socket, Bytes::new(), patience), Scheme::Http),
    };
    Ok((stream, Peer { ip, scheme }))
}
