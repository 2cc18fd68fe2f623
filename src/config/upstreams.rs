//! Reads `upstreams`.

use std::time::Duration;

use http::{HeaderValue, Uri};
use rustls::pki_types::ServerName;

use super::keywords::BalanceWord;
use super::yaml_entry::{Entry, Fields};
use super::{certificates, limit_keys, schema};
use crate::engine::MaxInFlight;
use crate::policy::{Fair, Key, Part};
use crate::upstream::{
    Balance, Endpoint, HealthCheck, HostHeader, Scheme, Settings, UpstreamTls, parse_url,
};

const MAX_WEIGHT: u64 = 1_000;
const MAX_SLOTS: u64 = 1_000_000_000;
/// The default range of `max_in_flight: auto`.
const AUTO_MIN: u32 = 2;
const AUTO_MAX: u32 = 10_000;

pub fn read(entry: Entry<'_>) -> Vec<Settings> {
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

pub fn upstream(name: Option<String>, entry: Entry<'_>) -> Option<Settings> {
    let fields = entry.fields_if_map(&schema::UPSTREAM);
    let get = |name| fields.and_then(|fields| fields.get(name));
    let list = fields.map_or(Some(entry), |_| get("servers"));
    let weighted = list.map(|list| list.each(weighted_server));
    let (servers, weights): (Vec<_>, Vec<_>) = weighted.into_iter().flatten().unzip();
    if let Some(list) = list.filter(|_| weights.iter().max() == Some(&0)) {
        list.warn(
            "every server has the weight 0, so every request will get 503",
            "give at least one server a weight of 1 or more",
        );
    }
    let max_in_flight = get("max_in_flight").and_then(max_in_flight);
    let fair_by_default = matches!(max_in_flight, Some(MaxInFlight::Auto { .. })).then(|| Fair {
        by: Key::of(&[Part::Ip]),
        weights: Default::default(),
    });
    let timeouts = get("timeouts").and_then(|timeouts| timeouts.fields(&schema::UPSTREAM_TIMEOUTS));
    let timeout = |name, seconds| {
        let default = Duration::from_secs(seconds);
        timeouts.map_or(default, |timeouts| timeouts.duration(name, default))
    };
    let stated_response_timeout =
        timeouts.and_then(|timeouts| timeouts.get("response")?.duration());
    let response_timeout = stated_response_timeout.unwrap_or(Duration::from_secs(60));
    if let Some(tls) = get("tls").filter(|_| {
        !servers.is_empty() && servers.iter().all(|server| server.scheme != Scheme::Https)
    }) {
        tls.reject(
            "`tls` has no meaning without an `https` server",
            "write the servers as `https://…`",
        );
    }
    Some(Settings {
        servers,
        weights,
        balance: get("balance")
            .and_then(balance)
            .unwrap_or(Balance::RoundRobin),
        health_check: get("health_check")
            .and_then(|check| health_check(&check.fields(&schema::HEALTH_CHECK)?)),
        connect_timeout: timeout("connect", 5),
        response_timeout,
        llm_response_timeout: stated_response_timeout.unwrap_or(Duration::from_secs(600)),
        idle_timeout: timeout("idle", 300),
        tls: get("tls")
            .and_then(|tls| tls.fields(&schema::UPSTREAM_TLS))
            .map(|fields| tls(&fields))
            .unwrap_or_default(),
        host: get("host").and_then(host).unwrap_or(HostHeader::Client),
        forwarded_headers: get("forwarded_headers").and_then(Entry::flag),
        max_in_flight,
        wait: get("wait").and_then(Entry::duration),
        fair: fields.and_then(|fields| fair(&fields)).or(fair_by_default),
        name: name?,
    })
}

fn fair(fields: &Fields<'_>) -> Option<Fair> {
    if !fields.mentions("max_in_flight") {
        fields.forbid(&["fair", "wait"], "without `max_in_flight`");
    }
    let entry = fields.get("fair")?;
    let fair = limit_keys::fair(entry)?;
    if fair.by.reads_body() {
        return entry.error(
            "an upstream's capacity cannot be shared by a field of the request body",
            "use a limit with `concurrency`",
        );
    }
    Some(fair)
}

fn max_in_flight(entry: Entry<'_>) -> Option<MaxInFlight> {
    let slots = |entry: Entry<'_>| entry.count(1, MAX_SLOTS).map(|slots| slots as u32);
    if entry.is_one_of(&["auto"]) {
        let (min, max) = (AUTO_MIN, AUTO_MAX);
        return Some(MaxInFlight::Auto { min, max });
    }
    if !entry.is_map() {
        if entry.text()?.starts_with(char::is_alphabetic) {
            return entry.error(
                "this is not a valid value for `max_in_flight`",
                "write a number, or `auto`",
            );
        }
        return slots(entry).map(MaxInFlight::Fixed);
    }
    let range = entry
        .fields(&schema::AUTO)?
        .section("auto", &schema::AUTO_RANGE)?;
    let max = range.get("max").map_or(Some(AUTO_MAX), slots)?;
    let min = range.get("min").map_or(Some(AUTO_MIN.min(max)), slots)?;
    if min > max {
        return range.entry.error(
            format!("`min` is above `max`, which is {max}"),
            "lower `min`, or raise `max`",
        );
    }
    Some(MaxInFlight::Auto { min, max })
}

fn balance(entry: Entry<'_>) -> Option<Balance> {
    if !entry.is_map() {
        return Some(match entry.word()? {
            BalanceWord::RoundRobin => Balance::RoundRobin,
            BalanceWord::LeastBusy => Balance::LeastBusy,
        });
    }
    let by = entry.fields(&schema::HASH)?.get("hash")?;
    let key = Key::of(&limit_keys::parts(by));
    let problem = if by.list().iter().any(|item| item.is_one_of(&["global"])) {
        "`global` would send every request to one server"
    } else if key.reads_body() {
        "a server cannot be chosen by a field of the request body"
    } else if key.leaves().any(|part| *part == Part::Visitor) {
        "a server cannot be chosen by `visitor`, because its value changes as a visitor's cookie gets older"
    } else {
        return Some(Balance::Hash(key));
    };
    by.error(
        problem,
        "use a key such as `ip`, `cookie.NAME` or `header.NAME`",
    )
}

/// A URL, or a map with a URL and a weight.
fn weighted_server(entry: Entry<'_>) -> Option<(Endpoint, u32)> {
    if !entry.is_map() {
        return Some((server(entry)?, 1));
    }
    let fields = entry.fields(&schema::SERVER)?;
    let weight = fields
        .get("weight")
        .map_or(Some(1), |weight| weight.count(0, MAX_WEIGHT));
    Some((server(fields.get("url")?)?, weight? as u32))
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
            "remove the path from the URL: requests keep their own path",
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
    Some(HealthCheck {
        path,
        every,
        timeout: fields.duration("timeout", every.max(Duration::from_secs(1))),
        host: fields.parse("host", "a host", |text| {
            literal_host(text).ok_or("write a name such as `api.example.com`")
        }),
        fail_open: fields.flag("fail_open", true),
        // They are read with the routes' options.
        headers: Vec::new(),
    })
}

fn tls(fields: &Fields<'_>) -> UpstreamTls {
    let authorities = fields.get("ca").and_then(|entry| {
        let found = certificates::pem_certificates(entry)?;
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
            "set `ca` and `name` instead, so that Weir can verify the server",
        );
    }
    let name = fields.parse("name", "a server's name", name);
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
        _ => literal_host(text)
            .map(HostHeader::Literal)
            .ok_or("write `client`, `upstream`, or a name such as `api.example.com`"),
    })
}

fn literal_host(text: &str) -> Option<HeaderValue> {
    text.parse::<http::uri::Authority>().ok()?;
    text.parse().ok()
}
