//! A line as named fields, and the names that each maker gives them.
//!
//! The lists have nginx's variables, the members that its JSON formats commonly have, and the names
//! of Traefik, Cloudflare, Envoy and the W3C format. All are in lower case, and the earliest wins.

use std::time::Duration;

use foldhash::HashMap;
use http::header::{REFERER, USER_AGENT};
use http::{HeaderName, HeaderValue};
use serde_json::{Map, Value};

use super::values::{NO_REQUEST, Reading, address, any_time};
use crate::limit::micros;
use crate::replay::record::{FORWARDED_FOR, Format, Record};
use crate::request::split_absolute;

pub const CLIENT: &[&str] = &[
    "remote_addr",
    "clienthost",
    "clientaddr",
    "clientip",
    "client_ip",
    "c-ip",
    "remote_ip",
    "remote_address",
    "downstream_remote_address",
    "realip_remote_addr",
    "ip",
    "client",
    "src_ip",
    "http_cf_connecting_ip",
    "http_x_real_ip",
    "http_x_forwarded_for",
    "x_forwarded_for",
    "x-forwarded-for",
];
/// When the request arrived.
const START: &[&str] = &["start_time", "startutc", "startlocal", "edgestarttimestamp"];
/// When the line was written, which is when the request ended.
pub const END: &[&str] = &[
    "msec",
    "timestamp(ms)",
    "time_iso8601",
    "time_local",
    "time",
    "timestamp",
    "@timestamp",
    "ts",
    "edgeendtimestamp",
    "datetime",
];
const METHOD: &[&str] = &[
    "request_method",
    "requestmethod",
    "clientrequestmethod",
    "cs-method",
    "method",
    "http_method",
];
const TARGET: &[&str] = &["request_uri", "requestpath", "clientrequesturi", "cs-uri"];
const PATH: &[&str] = &[
    "uri",
    "document_uri",
    "clientrequestpath",
    "cs-uri-stem",
    "path",
    "url",
];
const QUERY: &[&str] = &["args", "query_string", "cs-uri-query", "query"];
const HOST: &[&str] = &[
    "http_host",
    "requesthost",
    "clientrequesthost",
    "x-host-header",
    "cs-host",
    "cs(host)",
    "vhost",
    "host",
    "authority",
    "server_name",
];
const STATUS: &[&str] = &[
    "status",
    "downstreamstatus",
    "edgeresponsestatus",
    "sc-status",
    "status_code",
    "response_code",
];
const AGENT: &[&str] = &[
    "http_user_agent",
    "request_user-agent",
    "clientrequestuseragent",
    "cs(user-agent)",
    "user_agent",
    "agent",
];
const REFERRER: &[&str] = &[
    "http_referer",
    "http_referrer",
    "request_referer",
    "clientrequestreferer",
    "cs(referer)",
    "referer",
    "referrer",
];
const BASIC_USER: &[&str] = &["remote_user", "clientusername", "cs-username"];
const FORWARDED: &[&str] = &[
    "http_x_forwarded_for",
    "request_x-forwarded-for",
    "cs(x-forwarded-for)",
    "x-forwarded-for",
    "x_forwarded_for",
];

#[derive(Default)]
pub struct Entry(HashMap<String, String>);

impl Entry {
    pub fn of_json(members: Map<String, Value>) -> Entry {
        let mut entry = Entry::default();
        for (name, value) in members {
            match (name.as_str(), value) {
                // Traefik's, in nanoseconds.
                ("Duration", Value::Number(nanos)) => {
                    entry.set("request_time", format!("{nanos}e-9"))
                }
                (_, Value::String(text)) => entry.set(&name, text),
                (_, Value::Number(number)) => entry.set(&name, number.to_string()),
                _ => {}
            }
        }
        // Envoy's, in milliseconds.
        if entry.0.contains_key("response_flags")
            && let Some(millis) = entry.get(&["duration"])
        {
            entry.set("request_time", format!("{millis}e-3"));
        }
        entry
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.0.insert(name.to_ascii_lowercase(), value.into());
    }

    /// The values under `names`. A dash stands for none.
    fn all<'a>(&'a self, names: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let values = names.iter().filter_map(|name| self.0.get(*name));
        values
            .map(|value| value.trim())
            .filter(|value| !matches!(*value, "" | "-"))
    }

    pub fn get<'a>(&'a self, names: &'a [&str]) -> Option<&'a str> {
        self.all(names).next()
    }

    pub fn has_request(&self) -> bool {
        let has_path = [&["request"], TARGET, PATH]
            .iter()
            .any(|names| self.get(names).is_some());
        let has_start = self.get(START).is_some();
        self.get(CLIENT).is_some() && (has_path || has_start)
    }

    pub fn into_record(self) -> Reading<Record> {
        // Of a list of addresses, the last is the one that a proxy has vouched for.
        let client = self.get(CLIENT).and_then(|list| list.rsplit(',').next());
        let ip = address(client.ok_or("it has no client address")?)?;
        let duration = self.duration();
        let before_end = -(micros(duration.unwrap_or_default()).min(i64::MAX as u64) as i64);
        let time = match self.all(START).find_map(any_time) {
            Some(start) => start,
            None => self
                .all(END)
                .find_map(any_time)
                .ok_or("its time cannot be read")?
                .shifted(before_end),
        };
        let mut record = Record::new(Format::Fields, time, ip);
        record.duration = duration;
        record.status = self
            .get(STATUS)
            .and_then(|status| status.parse().ok())
            .filter(|status| (100..1_000).contains(status));
        record.host = self.get(HOST).map(str::to_owned);
        record.basic_user = self.get(BASIC_USER).map(str::to_owned);
        record.has_agent_field = AGENT.iter().any(|name| self.0.contains_key(*name));
        for (name, names) in [
            (USER_AGENT, AGENT),
            (REFERER, REFERRER),
            (FORWARDED_FOR, FORWARDED),
        ] {
            add_header(&mut record, name, self.get(names));
        }

        let (method, target) = self.method_and_target()?;
        record.method = method.map(str::to_owned);
        if let Some(target) = target {
            let absolute = split_absolute(target.as_bytes());
            record.target = Some(
                absolute
                    .map_or(target.as_bytes(), |(_, path)| path)
                    .to_vec(),
            );
            if let Some((host, _)) = absolute {
                record.host = Some(String::from_utf8_lossy(host).into_owned());
            }
        }
        Ok(record)
    }

    fn duration(&self) -> Option<Duration> {
        if let Some(seconds) = self.get(&["request_time"]) {
            return Duration::try_from_secs_f64(seconds.parse().ok()?).ok();
        }
        let ended = any_time(self.get(&["edgeendtimestamp"])?)?;
        Some(ended.since(any_time(self.get(START)?)?))
    }

    fn method_and_target(&self) -> Reading<(Option<&str>, Option<String>)> {
        let (mut method, mut target) = (self.get(METHOD), self.get(TARGET).map(str::to_owned));
        match self.get(&["request"]) {
            Some(path) if path.starts_with('/') => target = target.or(Some(path.to_owned())),
            Some(line) => {
                let mut words = line.split(' ');
                method = words.next();
                target = Some(words.next().ok_or(NO_REQUEST)?.to_owned());
            }
            None if self.0.contains_key("request") && target.is_none() => return Err(NO_REQUEST),
            None => {}
        }
        if method.is_some_and(|method| {
            method == "-" || http::Method::from_bytes(method.as_bytes()).is_err()
        }) {
            return Err(NO_REQUEST);
        }
        let in_parts = self.get(PATH).map(|path| match self.get(QUERY) {
            Some(query) if !path.contains('?') => format!("{path}?{query}"),
            _ => path.to_owned(),
        });
        Ok((method, target.or(in_parts)))
    }
}

fn add_header(record: &mut Record, name: HeaderName, value: Option<&str>) {
    if let Some(value) = value.and_then(|value| HeaderValue::from_bytes(value.as_bytes()).ok()) {
        record.headers.insert(name, value);
    }
}
