//! The registry of one service's connections, and the caps that they share: on their number, and on the bytes
//! that are buffered for them. At either cap, the heaviest client loses a connection.
//!
//! Buffered bytes are only added up, with no lock. Which clients hold them is worked out when the sum passes
//! the cap, and enough is then freed that this is seldom needed.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::descriptor_eviction;
use super::handle::{Carries, Connection};
use crate::fair_cap::{Cap, ClientId, FairCap, Ticket};
use crate::limit::Time;
use crate::server::{LiveSettings, Settings};
use crate::telemetry::Telemetry;

/// How many of the heaviest client's connections are searched for an idle one.
const IDLE_SEARCH: usize = 1_024;
/// How many connections may be accepted past the cap while their PROXY header is still to come.
const MAX_UNNAMED: usize = 1_024;
/// The value of a connection's `buffered` once it has been aborted at the cap, and its bytes no longer count.
const EVICTED: usize = usize::MAX;

/// Whom a service is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The gateway's clients. Their connections are capped by the settings, and shown in the
    /// metrics.
    Public,
    /// Anyone else, with a cap of its own.
    Private { max_connections: usize },
}

type Open = FairCap<Arc<Connection>>;

/// All the open connections of one service, by client.
pub struct Connections {
    role: Role,
    configuration: Arc<LiveSettings>,
    telemetry: Arc<Telemetry>,
    open: Mutex<Open>,
    /// The HTTP/2 streams of trusted proxies. Each is for a client of its own, and can be ended
    /// alone.
    streams: Mutex<Open>,
    /// The sum of the connections' buffered bytes. It lags theirs, and so can dip below zero.
    buffered: AtomicIsize,
}

/// A connection's place under the cap on connections. Dropping it frees the place.
pub struct ConnectionPermit {
    connections: Arc<Connections>,
    pub connection: Arc<Connection>,
    ticket: Ticket,
    kind: Kind,
}

/// Whether a permit is for a whole connection, or for one HTTP/2 stream of a trusted proxy.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Connection,
    Stream,
}

/// Whether the client of a new connection is known yet.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Peer,
    /// The PROXY header will name the client. No connection is evicted before that, since the client may be
    /// refused.
    Unnamed,
    /// The peer asks a `decide` listener from loopback, so it counts as a trusted proxy.
    LocalProxy,
}

/// A guard for bytes that count against `max_buffered` until it is dropped.
pub struct Buffered {
    permit: Arc<ConnectionPermit>,
    bytes: usize,
}

impl Connections {
    pub fn new(
        role: Role,
        configuration: Arc<LiveSettings>,
        telemetry: Arc<Telemetry>,
    ) -> Connections {
        Connections {
            role,
            configuration,
            telemetry,
            open: Mutex::default(),
            streams: Mutex::default(),
            buffered: AtomicIsize::new(0),
        }
    }

    /// Registers a new connection. Returns `None` if a cap refuses it, and it must be closed at once.
    pub fn permit(self: &Arc<Self>, peer: IpAddr, owner: Owner) -> Option<ConnectionPermit> {
        let connection = Arc::new(Connection::new(peer));
        let ticket = self.enter(peer, owner, &connection)?;
        if self.role == Role::Public {
            self.telemetry.metrics.connections.inc();
        }
        Some(ConnectionPermit {
            connections: self.clone(),
            connection,
            ticket,
            kind: Kind::Connection,
        })
    }

    pub fn is_public(&self) -> bool {
        self.role == Role::Public
    }

    /// Closes some of the heaviest clients' connections, to free their file descriptors.
    pub fn free_descriptors(&self) {
        let open = self.open.lock();
        let all = open.occupants();
        for connection in
            descriptor_eviction::choose(all.map(|(ticket, one)| (ticket.client(), &**one)))
        {
            connection.abort();
            self.telemetry.caps.reached(Cap::Connections);
        }
    }

    /// Ends the connections whose peers are picked. Those of a trusted proxy carry other clients
    /// too, and stay.
    pub fn abort_where(&self, is_picked: impl Fn(IpAddr) -> bool) {
        for (_, connection) in self.open.lock().occupants() {
            if connection.peer().is_some_and(&is_picked) {
                connection.abort();
            }
        }
    }

    /// Has each connection's task look at its state again.
    pub fn wake_all(&self) {
        for (_, connection) in self.open.lock().occupants() {
            connection.wake();
        }
    }

    pub fn wake_due(&self, now: Time) {
        for (_, connection) in self.open.lock().occupants() {
            connection.wake_if_due(now);
        }
    }

    pub fn abort_all(&self) {
        self.open
            .lock()
            .occupants()
            .for_each(|(_, connection)| connection.abort());
    }

    fn enter(&self, peer: IpAddr, owner: Owner, connection: &Arc<Connection>) -> Option<Ticket> {
        let configured = self.configuration.current();
        let Settings { client_ip, .. } = &configured.settings;
        let is_proxy = owner == Owner::LocalProxy || client_ip.trusted.contains(peer);
        let (most, most_each) = match self.role {
            Role::Public => (
                configured.settings.max_connections,
                configured.settings.max_connections_per_ip,
            ),
            Role::Private { max_connections } => (max_connections, None),
        };
        let most = if is_proxy && owner == Owner::Unnamed {
            most + MAX_UNNAMED
        } else {
            most
        };
        let client = client_ip.id(peer);
        connection.set_peer(
            peer,
            if is_proxy {
                Carries::Others
            } else {
                Carries::Itself
            },
        );

        let mut open = self.open.lock();
        let held = open.held_by(client);
        let (reached, has_room) = if !is_proxy && most_each.is_some_and(|most| held >= most) {
            (Some(Cap::ConnectionsPerIp), false)
        } else if open.len() >= most {
            (Some(Cap::Connections), displace(&mut open, held))
        } else {
            (None, true)
        };
        let ticket = has_room.then(|| open.enter(client, connection.clone()));
        drop(open);

        if let Some(cap) = reached {
            self.telemetry.metrics.connections_refused.inc();
            self.telemetry.caps.reached(cap);
        }
        ticket
    }

    /// Closes the heaviest clients' largest connections, until a tenth of `most` is free.
    fn evict_over_cap(&self, most: usize) {
        let configured = self.configuration.current();
        let open = self.open.lock();
        if self.buffered.load(Relaxed) <= most as isize {
            return;
        }
        let mut by_client = HashMap::<ClientId, Vec<(usize, &Connection)>>::default();
        let streams = self.streams.lock();
        for (_, connection) in open.occupants().chain(streams.occupants()) {
            let bytes = connection.buffered.load(Relaxed);
            if bytes > 0 && bytes != EVICTED {
                let client = configured.settings.client_ip.id(connection.client());
                by_client
                    .entry(client)
                    .or_default()
                    .push((bytes, connection));
            }
        }
        // Each connection, with what its client will hold when the larger ones have gone.
        let mut candidates = Vec::new();
        for mut connections in by_client.into_values() {
            connections.sort_unstable_by_key(|(bytes, _)| *bytes);
            let mut held = 0;
            for (bytes, connection) in connections {
                held += bytes;
                candidates.push((held, connection));
            }
        }
        candidates.sort_unstable_by_key(|(held, _)| *held);

        while self.buffered.load(Relaxed) > (most - most / 10) as isize
            && let Some((_, connection)) = candidates.pop()
        {
            connection.abort();
            let bytes = connection.buffered.swap(EVICTED, Relaxed);
            self.buffered.fetch_sub(bytes as isize, Relaxed);
            self.telemetry.caps.reached(Cap::Buffered);
        }
    }
}

/// Aborts a connection of the heaviest client, an idle one if possible. Returns `false` if there is none to
/// abort, as when no client has more connections than `held`.
fn displace(open: &mut Open, held: u64) -> bool {
    let idle = open
        .heavier_than(held)
        .take(IDLE_SEARCH)
        .find(|(_, connection)| connection.is_idle());
    // Each request of a trusted proxy is some client's only one.
    let active = || {
        open.heavier_than(held)
            .next()
            .filter(|(_, connection)| held == 0 || connection.peer().is_some())
    };
    let Some((ticket, connection)) = idle.or_else(active) else {
        return false;
    };
    connection.abort();
    open.leave(ticket);
    true
}

impl ConnectionPermit {
    /// Counts the connection for the client that its PROXY header names. Returns `false` if a cap refuses
    /// that client, and the connection must be closed.
    pub fn pass_to(&mut self, client: IpAddr) -> bool {
        self.connections.open.lock().leave(self.ticket);
        let Some(ticket) = self
            .connections
            .enter(client, Owner::Peer, &self.connection)
        else {
            return false;
        };
        self.ticket = ticket;
        true
    }

    /// A permit for one HTTP/2 stream, if the connection is a trusted proxy's.
    pub fn for_stream(&self) -> Option<ConnectionPermit> {
        if self.connection.peer().is_some() {
            return None;
        }
        let connection = Arc::new(Connection::new(self.connection.client()));
        let ticket = self.connections.streams.lock().enter(0, connection.clone());
        Some(ConnectionPermit {
            connections: self.connections.clone(),
            connection,
            ticket,
            kind: Kind::Stream,
        })
    }

    pub fn max_buffered(&self) -> usize {
        let configured = self.connections.configuration.current();
        configured.settings.max_buffered
    }

    /// The bytes that all connections together have buffered.
    pub fn total_buffered(&self) -> usize {
        self.connections.buffered.load(Relaxed).max(0) as usize
    }

    /// Counts `bytes`. Past the cap some connection is aborted, which may be this one.
    pub fn buffer(self: &Arc<Self>, bytes: usize) -> Buffered {
        self.add(bytes as isize);
        let most = self.max_buffered();
        if self.connections.buffered.load(Relaxed) > most as isize {
            self.connections.evict_over_cap(most);
        }
        Buffered {
            permit: self.clone(),
            bytes,
        }
    }

    fn add(&self, change: isize) {
        let changed =
            |bytes: usize| (bytes != EVICTED).then(|| bytes.saturating_add_signed(change));
        if self
            .connection
            .buffered
            .fetch_update(Relaxed, Relaxed, changed)
            .is_ok()
        {
            self.connections.buffered.fetch_add(change, Relaxed);
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if self.kind == Kind::Stream {
            self.connections.streams.lock().leave(self.ticket);
            return;
        }
        self.connections.open.lock().leave(self.ticket);
        if self.connections.role == Role::Public {
            self.connections.telemetry.metrics.connections.dec();
        }
    }
}

impl Drop for Buffered {
    fn drop(&mut self) {
        self.permit.add(-(self.bytes as isize));
    }
}
