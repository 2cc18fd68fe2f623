//! Everything in the file that is not policy.

use std::path::PathBuf;
use std::time::Duration;

use tracing::Level;

use super::entry::{Entry, Fields};
use super::network::{self, Admin, Listener, Redis};
use super::schema;
use super::upstreams::{self, Upstream};
use crate::policy::{Glob, Secret};
use crate::request::ClientIp;

#[derive(Debug)]
pub struct Settings {
    pub listeners: Vec<Listener>,
    pub upstreams: Vec<Upstream>,
    pub admin: Option<Admin>,
    pub redis: Option<Redis>,
    pub secret: Option<Secret>,
    pub state_dir: Option<PathBuf>,
    pub response: Response,
    pub timeouts: Timeouts,
    pub max_connections: usize,
    pub threads: Option<usize>,
    pub log: Log,
}

#[derive(Debug)]
pub struct Response {
    pub dialects: Vec<Dialect>,
    pub retry_jitter: Duration,
    /// The page for a browser that gets 429.
    pub html: Option<String>,
}

/// A family of quota headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Ietf,
    Legacy,
    XRateLimit,
}

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub header: Duration,
    pub body: Duration,
    pub idle: Duration,
    pub drain: Duration,
}

#[derive(Clone, Debug)]
pub struct Log {
    pub level: Level,
    pub json: bool,
    pub access: Access,
    pub file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Off,
    Refused,
    All,
}

pub fn read(file: &Fields<'_>, client_ip: &ClientIp) -> Settings {
    let timeouts = file.section("timeouts", &schema::TIMEOUTS);
    let timeout = |name, seconds| {
        let default = Duration::from_secs(seconds);
        timeouts.map_or(default, |timeouts| timeouts.duration(name, default))
    };
    let count = |name, most| {
        file.get(name)
            .and_then(|entry| entry.count(1, most))
            .map(|count| count as usize)
    };
    Settings {
        listeners: file
            .get("listen")
            .map(|entry| network::listeners(entry, client_ip))
            .unwrap_or_default(),
        upstreams: file
            .get("upstreams")
            .map(upstreams::read)
            .unwrap_or_default(),
        admin: file.get("admin").and_then(network::admin),
        redis: file.get("redis").and_then(network::redis),
        secret: file.get("secret").and_then(secret),
        state_dir: file.get("state_dir").and_then(Entry::path),
        response: response(file.section("response", &schema::RESPONSE)),
        timeouts: Timeouts {
            header: timeout("header", 10),
            body: timeout("body", 60),
            idle: timeout("idle", 75),
            drain: timeout("drain", 30),
        },
        max_connections: count("max_connections", 100_000_000).unwrap_or(50_000),
        threads: count("threads", 1_024),
        log: log(file.section("log", &schema::LOG)),
    }
}

fn secret(entry: Entry<'_>) -> Option<Secret> {
    let text = entry.secret()?;
    if text.len() < 16 {
        entry.warn(
            "a short secret can be guessed, and device cookies forged",
            "make one with `openssl rand -hex 32`",
        );
    }
    Some(Secret::new(&text))
}

fn response(fields: Option<Fields<'_>>) -> Response {
    let get = |name| fields.and_then(|fields| fields.get(name));
    let dialect = |item: Entry<'_>| match item.word(schema::DIALECTS)? {
        "ietf" => Some(Dialect::Ietf),
        "legacy" => Some(Dialect::Legacy),
        "x-ratelimit" => Some(Dialect::XRateLimit),
        _ if get("headers")?.list().len() > 1 => {
            item.error("`none` stands alone", "remove it, or the others")
        }
        _ => None,
    };
    Response {
        dialects: get("headers").map_or(vec![Dialect::Ietf], |headers| headers.each(dialect)),
        retry_jitter: get("retry_jitter")
            .filter(|jitter| !jitter.is_one_of(&["0", "0s"]))
            .and_then(Entry::duration)
            .unwrap_or_default(),
        html: get("html").and_then(Entry::file_text),
    }
}

pub fn cors_origins(file: &Fields<'_>) -> Vec<Glob> {
    let origin = |text: &str| match text.trim_end_matches('/').split_once("://") {
        Some((_, host)) if !host.contains('/') => Ok(Glob::any_case(text.trim_end_matches('/'))),
        None if text == "*" => Ok(Glob::any_case(text)),
        _ => Err("write a scheme and a host, as `https://app.example.com`"),
    };
    let origins = file
        .get("response")
        .and_then(|response| response.member("cors_origins"));
    origins
        .map(Entry::list)
        .unwrap_or_default()
        .into_iter()
        .filter_map(|item| item.parse("an origin", origin))
        .collect()
}

fn log(fields: Option<Fields<'_>>) -> Log {
    let word = |name| fields.and_then(|fields| fields.word(name));
    let access = match fields.and_then(|fields| fields.get("access")) {
        Some(entry) if entry.is_one_of(&["off", "false"]) => Access::Off,
        _ if word("access") == Some("all") => Access::All,
        _ => Access::Refused,
    };
    Log {
        level: word("level")
            .and_then(|level| level.parse().ok())
            .unwrap_or(Level::INFO),
        json: word("format") == Some("json"),
        access,
        file: fields
            .and_then(|fields| fields.get("file"))
            .and_then(Entry::path),
    }
}
