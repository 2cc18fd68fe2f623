//! Reads the sections that name addresses: `listen`, `admin`, `client_ip` and `redis`.

use std::fmt;
use std::net::SocketAddr;

use std::time::Duration;

use redis::IntoConnectionInfo;

use super::yaml_entry::Entry;
use super::{addresses, certificates, schema};
use crate::request::ClientIp;
use crate::server::Listener;
use crate::store::{RedisSettings, Topology};

const NAME_THE_HTTPS: &str = "add a listener with `tls`, or list the load balancer that handles TLS in `client_ip.trusted_proxies`";

#[derive(Clone)]
pub struct Admin {
    pub listen: SocketAddr,
    pub token: Option<String>,
}

pub fn parse_listen(text: &str) -> Result<SocketAddr, &'static str> {
    let help = "write an address and a port: `127.0.0.1:8080` for this machine alone, `0.0.0.0:8080` or `[::]:8080` for all";
    text.to_ascii_lowercase()
        .replace("localhost:", "127.0.0.1:")
        .parse()
        .map_err(|_| help)
}

pub fn listeners(entry: Entry<'_>, client_ip: &ClientIp) -> Vec<Listener> {
    let mut taken = Vec::new();
    let has_tls = entry
        .list()
        .into_iter()
        .any(|item| item.member("tls").is_some());
    entry.each(|item| {
        let fields = item.fields_if_map(&schema::LISTENER);
        let tls = fields.and_then(|fields| fields.get("tls"));
        let is_acme = |item: Entry<'_>| item.is_one_of(&["acme"]);
        let acme = tls.is_some_and(|tls| tls.list().into_iter().any(is_acme));
        let file = |item| {
            if is_acme(item) {
                None
            } else {
                certificates::read(item)
            }
        };
        let certificates = tls.map(|tls| tls.each(file)).unwrap_or_default();
        let redirect = fields
            .and_then(|fields| fields.get("redirect_to_https"))
            .filter(|entry| entry.flag() == Some(true));
        if let Some(redirect) = redirect {
            if tls.is_some() {
                redirect.reject(
                    "this listener has TLS already",
                    "move `redirect_to_https` to a listener without `tls`",
                );
            } else if !has_tls && client_ip.trusted.is_empty() {
                redirect.reject("there is no HTTPS to redirect to", NAME_THE_HTTPS);
            }
        }
        let proxy_protocol = fields.is_some_and(|fields| fields.flag("proxy_protocol", false));
        if proxy_protocol && client_ip.trusted.is_empty() {
            item.reject(
                "Weir accepts the PROXY protocol from trusted proxies only, and there are none",
                "set `client_ip.trusted_proxies`",
            );
        }
        let place = fields.map_or(Some(item), |fields| fields.get("address"))?;
        let address = place.parse("an address to listen on", parse_listen)?;
        if address.port() != 0 && taken.contains(&address) {
            return place.error("this address is listed twice", "");
        }
        taken.push(address);
        let (decide, token) = fields
            .map(|fields| super::decide::of_listener(&fields, address, taken.len()))
            .unwrap_or_default();
        Some(Listener {
            address,
            certificates,
            acme,
            redirect_to_https: redirect.is_some(),
            proxy_protocol,
            decide,
            token,
        })
    })
}

pub fn admin(entry: Entry<'_>) -> Option<Admin> {
    let fields = entry.fields(&schema::ADMIN)?;
    let token = fields
        .get("token")
        .inspect(|token| token.conceal())
        .and_then(Entry::text);
    let place = fields.get("listen")?;
    let listen = place.parse("an address to listen on", parse_listen)?;
    if !listen.ip().is_loopback() && !fields.mentions("token") {
        return place.error(
            "an admin address other than loopback needs a `token`",
            "add `token: \"${WEIR_ADMIN_TOKEN}\"`",
        );
    }
    Some(Admin { listen, token })
}

pub fn client_ip(entry: Entry<'_>) -> Option<ClientIp> {
    let fields = entry.fields(&schema::CLIENT_IP)?;
    let mut settings = ClientIp::default();
    if let Some(proxies) = fields.get("trusted_proxies") {
        settings.trusted = addresses::read(proxies);
        if settings
            .trusted
            .networks()
            .any(|network| network.prefix_len() == 0)
        {
            proxies.warn(
                "every peer is trusted, so any client can choose its own address",
                "list only your proxies",
            );
        }
    }
    if let Some(header) = fields.get("header") {
        settings.header = header
            .text()
            .and_then(|name| header.header_name(&name))
            .unwrap_or(settings.header);
        if !fields.mentions("trusted_proxies") {
            header.warn(
                "this header is read from trusted proxies only, and there are none",
                "add `trusted_proxies`",
            );
        }
    }
    let prefix = fields.count("ipv6_prefix", 1, 128);
    Some(ClientIp {
        ipv6_prefix: prefix.map_or(settings.ipv6_prefix, |prefix| prefix as u8),
        trust_forwarded_host: fields.flag("trust_forwarded_host", settings.trust_forwarded_host),
        ..settings
    })
}

pub fn redis(entry: Entry<'_>) -> Option<RedisSettings> {
    let fields = entry.fields(&schema::REDIS)?;
    let timeout = fields.duration("timeout", Duration::from_millis(50));
    let prefix = fields.get("prefix").and_then(|prefix| {
        let plain = |text: &str| {
            text.bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte))
        };
        prefix.parse("a prefix", |text| {
            if plain(text) {
                Ok(text.to_owned())
            } else {
                Err("use letters, digits and `_-.:/`")
            }
        })
    });
    let topology = match (
        fields.get("url"),
        fields.get("sentinel"),
        fields.get("cluster"),
    ) {
        (Some(url), None, None) => Topology::Single(redis_url(url)?),
        (None, None, Some(nodes)) => Topology::Cluster(nodes.each(redis_url)),
        (None, Some(sentinel), None) => {
            let fields = sentinel.fields(&schema::SENTINEL)?;
            let (username, password) = (
                fields.get("username").and_then(Entry::text),
                fields.get("password").and_then(Entry::secret),
            );
            let urls = fields.get("urls")?.each(redis_url);
            Topology::Sentinel {
                master: fields.get("master")?.text()?,
                urls,
                username,
                password,
            }
        }
        _ => {
            return entry.error(
                "`redis` needs exactly one of `url`, `sentinel` and `cluster`",
                "",
            );
        }
    };
    Some(RedisSettings {
        topology,
        prefix: prefix.unwrap_or_else(|| "weir".to_owned()),
        timeout,
    })
}

fn redis_url(entry: Entry<'_>) -> Option<String> {
    entry.parse("a Redis URL", |url| match url.into_connection_info() {
        Ok(_) => Ok(url.to_owned()),
        Err(_) => Err("write `redis://[USER:PASSWORD@]HOST:PORT[/DB]`, `rediss://…` or `unix:///PATH`, with the password %-encoded"),
    })
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Admin on {}", self.listen)
    }
}
