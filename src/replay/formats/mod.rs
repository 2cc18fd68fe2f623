//! Reads one line of an access log, in whichever format it is.

mod balancers;
mod caddy;
mod common;
mod entry;
mod json;
mod nginx;
mod values;
mod w3c;

use std::sync::Arc;

use serde_json::{Map, Value};

pub use nginx::LogFormat;

use super::record::Record;
use entry::Entry;
use values::{CADDY_ERROR, DIRECTIVE, NO_REQUEST, Reading, any_time};

/// The members under which Docker, journald and collectors keep the line that they were given.
const WRAPPED_IN: [&str; 5] = ["log", "message", "MESSAGE", "textPayload", "line"];
/// A runtime's wrapping inside a collector's.
const MAX_WRAPPINGS: usize = 2;

/// Reads the lines of one file.
#[derive(Default)]
pub struct Parser {
    /// If it is set, no other format is tried.
    format: Option<Arc<LogFormat>>,
    columns: w3c::Columns,
}

impl Parser {
    pub fn new(format: Option<Arc<LogFormat>>) -> Parser {
        Parser {
            format,
            ..Parser::default()
        }
    }

    /// An error says why the line is no request.
    pub fn read(&mut self, line: &[u8]) -> Reading<Record> {
        self.read_wrapped(line, MAX_WRAPPINGS)
    }

    fn read_wrapped(&mut self, line: &[u8], wrappings: usize) -> Reading<Record> {
        let reason = match self.read_bare(line) {
            Ok(record) => return Ok(record),
            Err(reason) => reason,
        };
        let members = json_in(line)
            .filter(|_| wrappings > 0)
            .and_then(members)
            .ok_or(reason)?;
        let inner = WRAPPED_IN
            .iter()
            .find_map(|name| members.get(*name)?.as_str());
        self.read_wrapped(inner.ok_or(reason)?.trim().as_bytes(), wrappings - 1)
    }

    fn read_bare(&mut self, line: &[u8]) -> Reading<Record> {
        if let Some(format) = &self.format {
            return format.read(line);
        }
        if line.starts_with(b"{") {
            return any_json(line);
        }
        let reason = match common::read(line, common::usual_time) {
            Ok(record) => return Ok(record),
            Err(reason) => reason,
        };
        let text = String::from_utf8_lossy(line);
        if let Some(entry) = balancers::haproxy(&text).or_else(|| balancers::alb(&text)) {
            return entry.into_record();
        }
        if let Some(entry) = balancers::envoy(&text).or_else(|| self.columns.read(&text)) {
            return entry?.into_record();
        }
        if balancers::is_alb_test(&text) {
            return Err(NO_REQUEST);
        }
        if let Some(json) = caddy::console_as_json(&text) {
            return any_json(json.as_bytes());
        }
        // This comes after Envoy's format, whose time is also in brackets before a quoted request.
        if let Ok(record) = common::read(line, |time| any_time(std::str::from_utf8(time).ok()?)) {
            return Ok(record);
        }
        match json_in(line) {
            Some(json) => any_json(json),
            None => Err(reason),
        }
    }
}

/// Whether a line that was skipped for this reason is a usual part of a log in a known format.
pub fn is_usual_reason(reason: &str) -> bool {
    [NO_REQUEST, DIRECTIVE, CADDY_ERROR, json::API_CALL].contains(&reason)
}

/// The object that a line ends with, after any prefix.
fn json_in(line: &[u8]) -> Option<&[u8]> {
    let start = memchr::memchr(b'{', line).filter(|_| line.ends_with(b"}"))?;
    Some(&line[start..])
}

fn members(json: &[u8]) -> Option<Map<String, Value>> {
    serde_json::from_str(&String::from_utf8_lossy(json)).ok()
}

/// Weir's and Caddy's names are tried first, and then the names that others use.
fn any_json(line: &[u8]) -> Reading<Record> {
    let own = json::read(line);
    if own.as_ref().is_ok_and(|record| record.target.is_some()) {
        return own;
    }
    let Some(members) = members(line) else {
        return own;
    };
    let is_weirs = ["time", "ip", "path"]
        .iter()
        .all(|name| members.contains_key(*name));
    let is_caddys =
        members.contains_key("ts") && members.get("request").is_some_and(Value::is_object);
    let mut entry = Entry::of_json(members);
    if entry.get(&["c-ip"]).is_some() {
        w3c::normalize(&mut entry);
    }
    if is_weirs || is_caddys || !entry.has_request() {
        return own;
    }
    entry.into_record()
}
