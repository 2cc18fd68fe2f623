//! What a config says about connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::wire::CertificateFiles;

use crate::request::ClientIp;

/// The server's settings: its listeners, its timeouts and its caps.
#[derive(Clone, Debug)]
pub struct Settings {
    pub listeners: Vec<Listener>,
    pub timeouts: Timeouts,
    pub max_connections: usize,
    pub max_connections_per_ip: Option<u64>,
    /// The most bytes that may be buffered in memory for all connections together.
    pub max_buffered: usize,
    /// Whether a connection that ignores `Retry-After` is paused.
    pub pace_refusals: bool,
    /// Which peers are proxies, and which addresses are one client.
    pub client_ip: ClientIp,
}

/// The settings of one listening socket.
#[derive(Clone, Debug)]
pub struct Listener {
    pub address: SocketAddr,
    /// The certificates that come from files.
    pub certificates: Vec<Arc<CertificateFiles>>,
    /// Whether the listener also serves certificates that are obtained by ACME.
    pub acme: bool,
    pub redirect_to_https: bool,
    pub proxy_protocol: bool,
    /// Set if it only gives decisions, and forwards nothing.
    pub decide: Option<Asker>,
    /// The bearer token of a listener for [`Asker::Api`].
    pub token: Option<Token>,
}

/// Who asks a `decide` listener for decisions.
#[derive(
    Clone, Copy, Debug, PartialEq, strum::EnumString, strum::VariantNames, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Asker {
    Nginx,
    Traefik,
    Caddy,
    Envoy,
    /// Programs, through the decision API.
    Api,
}

/// A bearer token, which debug output does not show.
#[derive(Clone)]
pub struct Token(pub String);

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(a token)")
    }
}

/// The timeouts for client connections.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub header: Duration,
    pub body: Duration,
    pub idle: Duration,
    pub drain: Duration,
}

impl Listener {
    pub fn is_tls(&self) -> bool {
        self.acme || !self.certificates.is_empty()
    }
}
