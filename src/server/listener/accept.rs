//! Accepts connections, and takes each through the PROXY header and TLS to its protocol.

use std::io;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use nix::sys::socket::SockFlag;
use pingora::protocols::Stream;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::lazy_socket::Socket;
use crate::acme;
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::request::Scheme;
use crate::server::connection::handle::Abortable;
use crate::server::connection::pacing::Pacer;
use crate::server::connection::registry::{ConnectionPermit, Owner};
use crate::server::connection::task::ConnectionTask;
use crate::server::http1::idle_parking;
use crate::server::http1::request_loop::Since;
use crate::server::{Acceptor, Handler, Peer, Service, Workers, read_proxy_header};
use crate::wire;
use crate::wire::descriptor_shortage;

/// The pause after a failed accept, and between two rounds of freeing file descriptors.
const RETRY_AFTER: Duration = Duration::from_millis(10);

/// A connection that has just been accepted. It is passed in a box, because a task keeps room for its
/// arguments for as long as it lives.
struct Accepted {
    socket: TcpStream,
    permit: ConnectionPermit,
    ip: IpAddr,
    index: Option<usize>,
}

/// Has each worker accept until the service drains. `index` is the listener's among the service's
/// settings, if it is one of those.
pub fn accept<H: Handler>(
    service: &Arc<Service<H>>,
    listener: &TcpListener,
    index: Option<usize>,
    workers: &Workers,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    // Each accepted connection inherits `TCP_NODELAY` from the listener.
    SockRef::from(listener).set_tcp_nodelay(true)?;
    service.deferral.add(listener)?;
    let is_first_listener = matches!(index, None | Some(0));
    if is_first_listener {
        start_rounds(service, workers);
    }
    for worker in workers.all() {
        let _on_its_reactor = worker.enter();
        #[expect(
            deprecated,
            reason = "it is sound for a type that owns its descriptor, and its successor is unsafe"
        )]
        let listener = AsyncFd::with_interest(listener.try_clone()?, Interest::READABLE)?;
        // Without this guard, the service could count as idle just as one more connection is accepted.
        let accepting = service.busy();
        let (service, workers) = (service.clone(), workers.clone());
        worker.spawn(async move {
            accept_all(service, listener, index, workers).await;
            drop(accepting);
        });
    }
    Ok(())
}

fn start_rounds<H: Handler>(service: &Arc<Service<H>>, workers: &Workers) {
    workers.all()[0].spawn(make_rounds(service.clone()));
    if service.connections.is_public() {
        workers.all()[0].spawn(keep_freeing_descriptors(service.clone()));
    }
    for worker in workers.all() {
        worker.spawn(keep_releasing_memory(service.clone()));
    }
}

/// Looks after the listeners and the [parked](idle_parking) connections until a drain, which wakes them all.
async fn make_rounds<H: Handler>(service: Arc<Service<H>>) {
    while timeout(idle_parking::ROUND, service.drained())
        .await
        .is_err()
    {
        service.connections.wake_due(clock::now());
        service.deferral.end_round();
    }
}

/// Has the heaviest client give way whenever the process lacks file descriptors, until a drain.
async fn keep_freeing_descriptors<H: Handler>(service: Arc<Service<H>>) {
    loop {
        tokio::select! {
            () = service.drained() => return,
            () = descriptor_shortage::shortage() => {}
        }
        service.complain(|| {
            warn!("file descriptors have run out, so the heaviest client loses connections; raise `ulimit -n`")
        });
        service.connections.free_descriptors();
        sleep(RETRY_AFTER).await;
    }
}

/// Periodically frees the memory that parking has left unused. Each worker thread must do this for itself.
async fn keep_releasing_memory<H: Handler>(service: Arc<Service<H>>) {
    while timeout(idle_parking::ROUND, service.drained())
        .await
        .is_err()
    {
        idle_parking::release_memory();
    }
}

/// Accepts one connection, without registering its socket with a reactor.
fn accept_one(listener: &TcpListener) -> io::Result<(TcpStream, IpAddr)> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let (socket, address) = SockRef::from(listener).accept4(flags.bits())?;
    let address = address
        .as_socket()
        .ok_or(io::ErrorKind::ConnectionAborted)?;
    Ok((socket.into(), address.ip().to_canonical()))
}

async fn accept_all<H: Handler>(
    service: Arc<Service<H>>,
    listener: AsyncFd<TcpListener>,
    index: Option<usize>,
    workers: Workers,
) {
    let own = Handle::current();
    let is_proxied =
        index.is_some_and(|index| service.configured().acceptors[index].proxy_protocol);
    let decides = index.is_some_and(|index| service.configured().acceptors[index].decide.is_some());
    let owner = |ip: IpAddr| {
        if is_proxied {
            Owner::Unnamed
        } else if decides && ip.is_loopback() {
            Owner::LocalProxy
        } else {
            Owner::Peer
        }
    };
    let mut drained = std::pin::pin!(service.drained());
    loop {
        // Without this pause, new connections would take every descriptor that is freed for an admitted
        // request.
        if descriptor_shortage::is_awaited() {
            sleep(RETRY_AFTER).await;
        }
        let accepted = tokio::select! {
            biased;
            () = &mut drained => return,
            accepted = listener.async_io(Interest::READABLE, accept_one) => accepted,
        };
        match accepted {
            Ok((socket, ip)) => {
                // A PROXY header has yet to say who the client is.
                if !is_proxied && service.refused_addresses.place(ip).load(Relaxed) {
                    service.deferral.count_suspect();
                }
                let Some(permit) = service.connections.permit(ip, owner(ip)) else {
                    continue;
                };
                let accepted = Box::new(Accepted {
                    socket,
                    permit,
                    ip,
                    index,
                });
                workers
                    .choose(&own)
                    .spawn(serve(service.clone(), accepted, service.busy()));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Usually a lack of file descriptors, which is a cap like any other. The connection
            // waits in the kernel's queue meanwhile.
            Err(error) => {
                service
                    .complain(|| warn!("cannot accept connections, and will keep trying: {error}"));
                if descriptor_shortage::is_shortage(&error) {
                    descriptor_shortage::report_shortage();
                }
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

async fn serve<H: Handler>(
    service: Arc<Service<H>>,
    socket: Box<Accepted>,
    busy: watch::Receiver<()>,
) {
    let accepted = clock::now();
    let Some((stream, permit, peer)) =
        crate::boxed_futures::boxed(|| open(&service, *socket)).await
    else {
        return;
    };
    let task = ConnectionTask {
        service,
        permit,
        peer,
        pacer: Pacer::default(),
        _busy: busy,
    };
    task.serve(stream, Since::Accepted(accepted)).await;
}

/// Runs the PROXY and TLS handshakes under the header timeout. Returns `None` if they fail.
async fn open<H: Handler>(
    service: &Service<H>,
    accepted: Accepted,
) -> Option<(Stream, Arc<ConnectionPermit>, Peer)> {
    let Accepted {
        socket,
        mut permit,
        ip,
        index,
    } = accepted;
    let acceptor = index.map(|index| service.configured().acceptors[index].clone());
    let connection = permit.connection.clone();
    let handshake = handshake(
        service,
        socket,
        &mut permit,
        ip,
        acceptor.unwrap_or_default(),
    );
    // In a block, so that the timer is made only if the handshake has to wait.
    let late = async { sleep(service.timeouts().header).await };
    let outcome = tokio::select! {
        biased;
        outcome = handshake => outcome,
        () = connection.ending() => Err(io::Error::other("its connection has had to give way")),
        () = late => Err(io::Error::other("the handshake took too long")),
    };
    match outcome {
        Ok((stream, peer)) => return Some((stream, Arc::new(permit), peer)),
        Err(error) => debug!("{ip}: {error}"),
    }
    None
}

async fn handshake<H: Handler>(
    service: &Service<H>,
    socket: TcpStream,
    permit: &mut ConnectionPermit,
    ip: IpAddr,
    acceptor: Acceptor,
) -> io::Result<(Stream, Peer)> {
    let mut socket = Abortable {
        socket: Socket::Unread(socket),
        connection: permit.connection.clone(),
    };
    let mut peer = Peer::new(ip, Scheme::Http);
    if acceptor.proxy_protocol {
        if !service.configured().settings.client_ip.trusted.contains(ip) {
            service.complain(|| {
                warn!("{ip} is not in `client_ip.trusted_proxies`, so it cannot use a `proxy_protocol` listener")
            });
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let header = read_proxy_header(&mut socket).await.inspect_err(|error| {
            if error.kind() == io::ErrorKind::InvalidData {
                service.note_unserved(ip, &error.to_string());
            }
        });
        if let Some(client) = header? {
            peer = client;
            if !permit.pass_to(peer.ip) {
                return Err(io::Error::other("its client is at a cap on connections"));
            }
        }
    }
    (peer.port, peer.decide) = (acceptor.port, acceptor.decide);
    peer.is_sent_to_https = acceptor.redirect_to_https;
    let timeout = Some(service.timeouts().body);
    let Some(tls) = &acceptor.tls else {
        return Ok((wire::wrap(Box::new(socket), Bytes::new(), timeout), peer));
    };
    peer.scheme = Scheme::Https;
    let socket = cold_boxed(|| tls.accept(socket)).await?;
    if socket.get_ref().1.alpn_protocol() == Some(acme::PROTOCOL) {
        return Err(io::Error::other(
            "the handshake was an authority's challenge",
        ));
    }
    Ok((wire::wrap(Box::new(socket), Bytes::new(), timeout), peer))
}
