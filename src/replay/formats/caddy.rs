//! The parts of a line in Caddy's access log, with any `time_format` and in either encoder.

use std::collections::HashMap;
use std::time::Duration;

use http::header::{AUTHORIZATION, COOKIE};
use http::{HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::values::{CADDY_ERROR, Reading, address, any_time};
use crate::limit::{Time, micros};
use crate::replay::record::{Format, Record};

const MAX_HEADERS: usize = 256;
/// A whole number from here up is a duration in nanoseconds. Seconds have a fraction.
const LEAST_NANOS: u64 = 1_000;

#[derive(Deserialize)]
struct CaddyRequest {
    client_ip: Option<String>,
    #[serde(alias = "remote_addr")]
    remote_ip: Option<String>,
    method: Option<String>,
    host: Option<String>,
    uri: Option<String>,
    #[serde(default)]
    headers: HashMap<String, Vec<String>>,
}

/// The request, without its status. `stamp` is the time at which the request ended.
pub fn read(
    logger: Option<&str>,
    stamp: &Value,
    request: Value,
    duration: Option<&Value>,
) -> Reading<Record> {
    // A request that fails gets a line from the error logger, beside its access line.
    if logger.is_some_and(|name| !name.starts_with("http.log.access")) {
        return Err(CADDY_ERROR);
    }
    let request: CaddyRequest =
        serde_json::from_value(request).map_err(|_| "its `request` is not Caddy's")?;
    let ended = match stamp {
        Value::String(text) => any_time(text),
        number => any_time(&number.to_string()),
    };
    let ended = ended.ok_or("its time cannot be read")?;
    let duration = duration.and_then(read_duration);
    let arrived = ended
        .as_micros()
        .saturating_sub(micros(duration.unwrap_or_default()));
    let client = request.client_ip.or(request.remote_ip);
    let ip = address(client.as_deref().ok_or("it has no client address")?)?;

    let lines = request
        .headers
        .iter()
        .flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
    let headers = lines.filter_map(|(name, value)| {
        Some((
            name.parse::<HeaderName>().ok()?,
            value.parse::<HeaderValue>().ok()?,
        ))
    });
    // Caddy replaces their values.
    let headers = headers.filter(|(name, _)| ![AUTHORIZATION, COOKIE].contains(name));
    Ok(Record {
        method: request.method,
        host: request.host,
        target: request.uri.map(String::into_bytes),
        headers: headers.take(MAX_HEADERS).collect(),
        duration,
        ..Record::new(Format::Caddy, Time::from_micros(arrived), ip)
    })
}

/// Turns a line of the `console` encoder into the line that the `json` encoder would have written. Its
/// time, level, logger, message and other members are separated by tabs.
pub fn console_as_json(line: &str) -> Option<String> {
    let [time, _, logger, _, members] = line.splitn(5, '\t').collect::<Vec<_>>()[..] else {
        return None;
    };
    let mut members: Map<String, Value> = serde_json::from_str(members).ok()?;
    // The time has one or two words, and a collector may have put others before them.
    let starts: Vec<usize> = time
        .rmatch_indices(' ')
        .map(|(at, _)| at)
        .chain([0])
        .take(2)
        .collect();
    let mut candidates = starts.iter().rev().map(|start| &time[*start..]);
    let time = candidates.find(|text| any_time(text).is_some())?;
    members.insert("ts".into(), time.into());
    members.insert("logger".into(), logger.into());
    Some(Value::Object(members).to_string())
}

/// Seconds, nanoseconds, or Go's notation such as `1m2.5s`.
fn read_duration(value: &Value) -> Option<Duration> {
    if let Some(nanos) = value.as_u64().filter(|number| *number >= LEAST_NANOS) {
        return Some(Duration::from_nanos(nanos));
    }
    match value.as_f64().or_else(|| value.as_str()?.parse().ok()) {
        Some(seconds) if seconds >= 0.0 => {
            Some(Duration::from_micros((seconds * 1e6).round() as u64))
        }
        _ => value
            .as_str()?
            .parse::<jiff::SignedDuration>()
            .ok()?
            .try_into()
            .ok(),
    }
}
