//! Reads `upstreams`.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderName, HeaderValue, Uri};
use rustls::pki_types::{CertificateDer, ServerName};

use super::entry::{Entry, Fields};
use super::{network, schema};

#[derive(Clone, Debug)]
pub struct Upstream {
    pub name: String,
    pub servers: Vec<Endpoint>,
    pub health_check: Option<HealthCheck>,
    pub connect_timeout: Duration,
    pub response_timeout: Duration,
    pub idle_timeout: Duration,
    pub tls: UpstreamTls,
    pub host: HostHeader,
    pub set_headers: Vec<(HeaderName, HeaderValue)>,
    pub forwarded_headers: bool,
    pub max_in_flight: Option<u64>,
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

impl Endpoint {
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// As in a `Host` header: without the scheme's usual port.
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
            "a URL here takes no credentials; an upstream can send them with `set_headers`",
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

pub fn read(entry: Entry<'_>) -> Vec<Upstream> {
    let pairs = entry.pairs();
    if pairs.is_empty() && entry.is_map() {
        entry.reject(
            "there is no upstream",
            "add one, as `app: http://127.0.0.1:3000`",
        );
    }
    pairs
        .into_iter()
        .filter_map(|(name, entry)| upstream(name.name(), entry))
        .collect()
}

fn upstream(name: Option<String>, entry: Entry<'_>) -> Option<Upstream> {
    let fields = if entry.is_map() {
        entry.fields(&schema::UPSTREAM)
    } else {
        None
    };
    let get = |name| fields.and_then(|fields| fields.get(name));
    let servers = fields
        .map_or(Some(entry), |_| get("servers"))
        .map(|servers| servers.each(server))
        .unwrap_or_default();
    let timeouts = get("timeouts").and_then(|timeouts| timeouts.fields(&schema::UPSTREAM_TIMEOUTS));
    let timeout = |name, seconds| {
        let default = Duration::from_secs(seconds);
        timeouts.map_or(default, |timeouts| timeouts.duration(name, default))
    };
    if let Some(tls) = get("tls").filter(|_| {
        !servers.is_empty() && servers.iter().all(|server| server.scheme != Scheme::Https)
    }) {
        tls.reject(
            "`tls` has no meaning without an `https` server",
            "write the servers as `https://…`",
        );
    }
    Some(Upstream {
        servers,
        health_check: get("health_check")
            .and_then(|check| health_check(&check.fields(&schema::HEALTH_CHECK)?)),
        connect_timeout: timeout("connect", 5),
        response_timeout: timeout("response", 60),
        idle_timeout: timeout("idle", 300),
        tls: get("tls")
            .and_then(|tls| tls.fields(&schema::UPSTREAM_TLS))
            .map(|fields| tls(&fields))
            .unwrap_or_default(),
        host: get("host").and_then(host).unwrap_or(HostHeader::Client),
        set_headers: get("set_headers")
            .map(Entry::pairs)
            .unwrap_or_default()
            .into_iter()
            .filter_map(header)
            .collect(),
        forwarded_headers: get("forwarded_headers")
            .and_then(Entry::flag)
            .unwrap_or(true),
        max_in_flight: get("max_in_flight").and_then(|max| max.count(1, 1_000_000_000)),
        name: name?,
    })
}

fn server(entry: Entry<'_>) -> Option<Endpoint> {
    let text = entry.text()?;
    if let Some(path) = text
        .strip_prefix("unix:")
        .map(|path| path.strip_prefix("//").unwrap_or(path))
    {
        return Some(Endpoint {
            scheme: Scheme::Unix(entry.resolve(path)),
            host: "localhost".to_owned(),
            port: 80,
        });
    }
    match entry.parse("an upstream's URL", parse_url)? {
        (endpoint, path) if path == "/" => Some(endpoint),
        _ => entry.error(
            "an upstream's URL has no path",
            "remove it: requests keep their own path",
        ),
    }
}

fn health_check(fields: &Fields<'_>) -> Option<HealthCheck> {
    let every = fields.duration("every", Duration::from_secs(5));
    let path = fields
        .get("path")?
        .parse("a path", |path| match path.parse::<Uri>() {
            Ok(_) if path.starts_with('/') => Ok(path.to_owned()),
            _ => Err("write it as `/healthz`"),
        })?;
    Some(HealthCheck { path, every })
}

fn tls(fields: &Fields<'_>) -> UpstreamTls {
    let authorities = fields.get("ca").and_then(|entry| {
        let found = network::pem_certificates(entry)?;
        let usable = found.iter().all(|authority| {
            rustls::RootCertStore::empty()
                .add(authority.clone())
                .is_ok()
        });
        if usable {
            Some(found)
        } else {
            entry.error("a certificate in this file cannot be read", "")
        }
    });
    let name = |text: &str| {
        ServerName::try_from(text.to_owned()).map_err(|_| "write it as `api.example.com`")
    };
    let skip_verify = !fields.flag("verify", true);
    if let Some(verify) = fields.get("verify").filter(|_| skip_verify) {
        verify.warn(
            "any server can pose as this upstream",
            "give `ca` and `name` instead",
        );
    }
    let name = fields
        .get("name")
        .and_then(|entry| entry.parse("a server's name", name));
    UpstreamTls {
        authorities: authorities.unwrap_or_default(),
        name,
        skip_verify,
    }
}

fn host(entry: Entry<'_>) -> Option<HostHeader> {
    entry.parse("a host", |text| match text.to_ascii_lowercase().as_str() {
        "client" => Ok(HostHeader::Client),
        "upstream" => Ok(HostHeader::Upstream),
        _ => match (text.parse::<http::uri::Authority>(), text.parse()) {
            (Ok(_), Ok(value)) => Ok(HostHeader::Literal(value)),
            _ => Err("write `client`, `upstream`, or a name such as `api.example.com`"),
        },
    })
}

fn header((key, value): (Entry<'_>, Entry<'_>)) -> Option<(HeaderName, HeaderValue)> {
    value.conceal();
    let name = key.header_name(&key.text()?)?;
    if [HOST, CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE].contains(&name) {
        return key.error(
            "Weir sets this header itself",
            if name == HOST {
                "use the upstream's `host`"
            } else {
                ""
            },
        );
    }
    Some((
        name,
        value.parse("a header's value", |text| {
            text.parse().map_err(|_| "it may hold no line break")
        })?,
    ))
}
