//! The listening sockets: inherited from systemd or a predecessor where possible, and otherwise
//! bound.

use std::io;
use std::net::{SocketAddr, TcpListener};

use listenfd::ListenFd;
use socket2::{Domain, Socket, Type};

use crate::config::Settings;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

pub struct Sockets {
    /// The sockets for clients, in the order of the config's `listen`.
    pub listeners: Vec<TcpListener>,
    pub admin: Option<TcpListener>,
}

impl Sockets {
    /// Must run before any thread is started, since it takes variables out of the environment.
    pub fn open(settings: &Settings) -> Result<Sockets, String> {
        let mut inherited = inherit()
            .map_err(|error| format!("cannot use a socket that was passed in: {error}"))?;
        let wanted: Vec<SocketAddr> = settings
            .server
            .listeners
            .iter()
            .map(|listener| listener.address)
            .collect();
        let mut open = |address| {
            open(address, &mut inherited, &wanted).map_err(|error| describe(address, &error))
        };
        let listeners = wanted
            .iter()
            .copied()
            .map(&mut open)
            .collect::<Result<_, _>>()?;
        let admin = settings
            .admin
            .as_ref()
            .map(|admin| open(admin.listen))
            .transpose()?;
        // A predecessor's spare socket is one that the config has dropped. systemd's would take
        // connections for no one.
        if let Some(Ok(spare)) = inherited.first().map(TcpListener::local_addr)
            && !super::handover_protocol::is_successor()
        {
            return Err(format!(
                "a socket on {spare} was passed in, but `listen` does not have that address"
            ));
        }
        Ok(Sockets { listeners, admin })
    }

    pub fn all(&self) -> impl Iterator<Item = &TcpListener> {
        self.listeners.iter().chain(&self.admin)
    }
}

fn inherit() -> io::Result<Vec<TcpListener>> {
    let mut passed = ListenFd::from_env();
    (0..passed.len())
        .filter_map(|index| passed.take_tcp_listener(index).transpose())
        .collect()
}

/// Takes the socket for `address` out of `inherited`, or else binds one. `wanted` are all the
/// listeners' addresses.
fn open(
    address: SocketAddr,
    inherited: &mut Vec<TcpListener>,
    wanted: &[SocketAddr],
) -> io::Result<TcpListener> {
    let is_same = |found: SocketAddr| {
        found.ip() == address.ip() && (found.port() == address.port() || address.port() == 0)
    };
    // systemd's `ListenStream=80` is a socket on `[::]` that takes IPv4 too.
    let is_as_wide = |found: SocketAddr| {
        found.port() == address.port()
            && found.ip().is_unspecified()
            && address.ip().is_unspecified()
    };
    let same = inherited
        .iter()
        .position(|socket| socket.local_addr().is_ok_and(is_same));
    let as_wide = inherited
        .iter()
        .position(|socket| socket.local_addr().is_ok_and(is_as_wide));
    let socket = match same.or(as_wide) {
        Some(index) => inherited.remove(index),
        None => {
            let beside_ipv4 = wanted
                .iter()
                .any(|other| other.is_ipv4() && other.port() == address.port());
            bind(address, beside_ipv4)?
        }
    };
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// `[::]` takes IPv4 too, unless IPv4 has a listener of its own on the port.
fn bind(address: SocketAddr, beside_ipv4: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(beside_ipv4)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

fn describe(address: SocketAddr, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::AddrInUse => {
            format!("cannot listen on {address}: the port is already in use")
        }
        io::ErrorKind::AddrNotAvailable => {
            format!("cannot listen on {address}: this machine has no such address")
        }
        io::ErrorKind::PermissionDenied => {
            format!(
                "cannot listen on {address}: a port below 1024 needs CAP_NET_BIND_SERVICE, \
                 or in a container the sysctl net.ipv4.ip_unprivileged_port_start=0"
            )
        }
        _ => format!("cannot listen on {address}: {error}"),
    }
}
