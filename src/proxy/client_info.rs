//! Who has sent a request, and by what way it came.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;
use tracing::warn;

use crate::clock;
use crate::limit::Time;
use crate::request::{ClientIp, Request, Scheme, Target, Via, is_private, stated_scheme};
use crate::server::{Downstream, Peer};

pub static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

static X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Of a request id that a trusted proxy gives.
const MAX_ID: usize = 128;

/// The sender of one request.
pub struct Caller {
    /// The other end of the connection, which may be a proxy.
    pub peer: Peer,
    /// The client's address, with trusted proxies seen through.
    pub ip: IpAddr,
    /// That of the client's own connection, to Weir or to a trusted proxy.
    pub scheme: Scheme,
    via: Via,
    pub arrived: Time,
    /// Printable ASCII.
    request_id: SmallVec<[u8; 32]>,
}

/// Makes a [`Caller`] of each request.
pub struct Callers {
    /// Keeps request ids apart between instances.
    id_salt: u64,
    has_warned_of_proxy: AtomicBool,
}

impl Caller {
    pub fn request_id(&self) -> &str {
        std::str::from_utf8(&self.request_id).unwrap_or_default()
    }

    /// Calls `read` with the request that `client` has sent. `None` if its path is invalid, which that
    /// of an admitted request never is.
    pub fn with_request<T>(
        &self,
        client: &Downstream,
        read: impl FnOnce(&Request<'_>) -> T,
    ) -> Option<T> {
        let head = client.head();
        let target = &Target::parse(head.path()).ok()?;
        Some(read(&Request {
            head,
            ip: self.ip,
            target,
            body: None,
        }))
    }

    pub fn is_peer_trusted(&self) -> bool {
        self.via != Via::Peer
    }
}

fn is_usable_id(id: &[u8]) -> bool {
    (1..=MAX_ID).contains(&id.len()) && id.iter().all(u8::is_ascii_graphic)
}

impl Default for Callers {
    fn default() -> Callers {
        Callers {
            id_salt: getrandom::u64().unwrap_or_default(),
            has_warned_of_proxy: AtomicBool::new(false),
        }
    }
}

impl Callers {
    pub fn identify(&self, settings: &ClientIp, client: &Downstream, peer: Peer) -> Caller {
        let headers = &client.request().headers;
        let (ip, via) = settings.resolve(peer.ip, headers);
        let mut scheme = peer.scheme;
        let mut stated_id = None;
        if via == Via::Peer {
            self.warn_of_untrusted_proxy(settings, peer.ip, headers);
        } else {
            scheme = stated_scheme(headers, ip).unwrap_or(scheme);
            stated_id = headers
                .get(&X_REQUEST_ID)
                .map(|id| id.as_bytes())
                .filter(|id| is_usable_id(id));
        }
        Caller {
            peer,
            ip,
            scheme,
            via,
            arrived: clock::now(),
            request_id: stated_id.map_or_else(|| self.new_id().into(), SmallVec::from_slice),
        }
    }

    /// The visitor whom the proxy at `peer` asks about, or for the decision API the peer itself.
    pub fn of_decision(&self, peer: Peer, ip: IpAddr, scheme: Scheme) -> Caller {
        Caller {
            peer,
            ip,
            scheme,
            via: Via::Header,
            arrived: clock::now(),
            request_id: self.new_id().into(),
        }
    }

    fn new_id(&self) -> [u8; 32] {
        let bits = [fastrand::u64(..) ^ self.id_salt, fastrand::u64(..)].map(u64::to_le_bytes);
        let mut id = [0; 32];
        hex::encode_to_slice(bits.as_flattened(), &mut id)
            .expect("there are two digits for each byte");
        id
    }

    /// A proxy that the config does not name makes all its clients look like one.
    fn warn_of_untrusted_proxy(&self, settings: &ClientIp, peer: IpAddr, headers: &HeaderMap) {
        let names = [&settings.header, &X_FORWARDED_FOR, &FORWARDED];
        if is_private(peer)
            && !self.has_warned_of_proxy.load(Ordering::Relaxed)
            && let Some(name) = headers.keys().find(|name| names.contains(name))
            && !self.has_warned_of_proxy.swap(true, Ordering::Relaxed)
        {
            warn!(
                "{peer} sent {name}, which is ignored. If it is your proxy, add it to `client_ip.trusted_proxies`"
            );
        }
    }
}
