//! What a config says about one upstream.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Uri};
use rustls::pki_types::{CertificateDer, ServerName};

use crate::engine::{Capacity, MaxInFlight};
use crate::policy::{Fair, Key};

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    pub servers: Vec<Endpoint>,
    /// The weight of each of `servers`. A server of weight 0 gets no new requests.
    pub weights: Vec<u32>,
    pub balance: Balance,
    pub health_check: Option<HealthCheck>,
    pub connect_timeout: Duration,
    pub response_timeout: Duration,
    /// The response timeout on an `llm` route, where a whole response begins only when it is complete.
    pub llm_response_timeout: Duration,
    pub idle_timeout: Duration,
    pub tls: UpstreamTls,
    pub host: HostHeader,
    /// `None` if the config does not say.
    pub forwarded_headers: Option<bool>,
    pub max_in_flight: Option<MaxInFlight>,
    /// How long a request may wait for a slot, if the config says.
    pub wait: Option<Duration>,
    pub fair: Option<Fair>,
}

/// How a server is chosen for a request.
#[derive(Clone, Debug)]
pub enum Balance {
    RoundRobin,
    LeastBusy,
    /// Requests with the same value for this key go to the same server.
    Hash(Key),
}

impl Balance {
    pub fn hash_key(&self) -> Option<&Key> {
        match self {
            Balance::Hash(key) => Some(key),
            Balance::RoundRobin | Balance::LeastBusy => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub scheme: Scheme,
    /// A name or an address, without brackets. `localhost` for a Unix socket.
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
    H2c,
    Unix(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub path: String,
    pub every: Duration,
    pub timeout: Duration,
    pub host: Option<HeaderValue>,
    /// Whether all servers are tried while none passes.
    pub fail_open: bool,
    /// The upstream's own `request_headers`, apart from those that need a client's request.
    pub headers: Vec<(HeaderName, HeaderValue)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UpstreamTls {
    /// Empty means the system's authorities.
    pub authorities: Vec<CertificateDer<'static>>,
    pub name: Option<ServerName<'static>>,
    pub skip_verify: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostHeader {
    Client,
    Upstream,
    Literal(HeaderValue),
}

impl Settings {
    /// What the engine must know of it.
    pub fn capacity(&self) -> Capacity {
        Capacity {
            upstream: self.name.clone(),
            max_in_flight: self.max_in_flight,
            wait: self.wait,
            fair: self.fair.clone(),
            hash_key: self.balance.hash_key().cloned(),
        }
    }
}

impl Endpoint {
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// The host and port as in a `Host` header: without the scheme's usual port.
    pub fn authority(&self) -> String {
        let host = if self.host.contains(':') {
            format!("[{}]", self.host)
        } else {
            self.host.clone()
        };
        if self.port == self.scheme.port() {
            host
        } else {
            format!("{host}:{}", self.port)
        }
    }
}

impl Scheme {
    fn port(&self) -> u16 {
        if *self == Scheme::Https { 443 } else { 80 }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scheme {
            Scheme::Http => write!(f, "http://{}", self.authority()),
            Scheme::Https => write!(f, "https://{}", self.authority()),
            Scheme::H2c => write!(f, "h2c://{}", self.authority()),
            Scheme::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// Splits a URL into its server and its path and query. The error is the likely fix.
pub fn parse_url(text: &str) -> Result<(Endpoint, String), &'static str> {
    const FORM: &str =
        "write `http://HOST:PORT`; the schemes are `http`, `https`, `h2c` and `unix:`";
    let url: Uri = text.parse().map_err(|_| FORM)?;
    let scheme = match url.scheme_str().map(str::to_ascii_lowercase).as_deref() {
        Some("http") => Scheme::Http,
        Some("https") => Scheme::Https,
        Some("h2c") => Scheme::H2c,
        _ => return Err(FORM),
    };
    let authority = url
        .authority()
        .filter(|authority| !authority.host().is_empty())
        .ok_or(FORM)?;
    if authority.as_str().contains('@') {
        return Err(
            "a URL here takes no credentials; an upstream can send them with `request_headers`",
        );
    }
    let port = match authority.port_u16() {
        Some(port @ 1..) => port,
        None if authority.as_str() == authority.host() => scheme.port(),
        _ => return Err("a port is from 1 to 65535"),
    };
    let host = authority
        .host()
        .trim_matches(['[', ']'])
        .to_ascii_lowercase();
    let query = url
        .query()
        .map(|query| format!("?{query}"))
        .unwrap_or_default();
    Ok((
        Endpoint { scheme, host, port },
        format!("{}{query}", url.path()),
    ))
}
