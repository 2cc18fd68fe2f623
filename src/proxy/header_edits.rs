//! Applies `request_headers` and `response_headers`.

use std::sync::Arc;

use jiff::fmt::rfc2822::DateTimeParser;

use crate::clock;
use crate::policy::{HeaderEdit, TemplateVars};
use crate::wire::HeaderBuf;

/// `vars` has a status if `fields` are a response's.
pub fn apply(edits: &[Arc<HeaderEdit>], vars: &TemplateVars<'_>, fields: &mut HeaderBuf) {
    // The lines of one header apply together or not at all.
    let is_further_line = |first: &Arc<HeaderEdit>, next: &Arc<HeaderEdit>| {
        first.value.is_some()
            && !next.removes
            && first.name.eq_ignore_ascii_case(&next.name)
            && first.statuses == next.statuses
    };
    let headers = edits.chunk_by(is_further_line);
    for edit in headers.filter(|lines| suits_status(lines, vars)).flatten() {
        if edit.removes {
            fields.remove(&[&edit.name]);
        }
        let value = value_of(edit, vars);
        if !value.trim_ascii().is_empty() {
            fields.add_spelled(&edit.name, value.trim_ascii());
        }
    }
}

fn value_of(edit: &HeaderEdit, vars: &TemplateVars<'_>) -> Vec<u8> {
    let value = edit.value.as_ref();
    value.map(|value| vars.fill(value)).unwrap_or_default()
}

/// Whether the lines of one header apply to this message. Without a `status`, they do unless they
/// would let caches keep an error: an asset that is missing for a moment would stay so for a year.
fn suits_status(lines: &[Arc<HeaderEdit>], vars: &TemplateVars<'_>) -> bool {
    let Some(status) = vars.status else {
        return true;
    };
    if let Some(statuses) = &lines[0].statuses {
        return statuses.contains(status);
    }
    if status < 400 {
        return true;
    }
    let value = || {
        let values: Vec<_> = lines.iter().map(|line| value_of(line, vars)).collect();
        String::from_utf8_lossy(&values.join(&b',')).into_owned()
    };
    let is_one_of = |names: &[&str]| {
        let name = &lines[0].name;
        names.iter().any(|other| name.eq_ignore_ascii_case(other))
    };
    if is_one_of(&CACHE_CONTROLS) {
        !directives_allow_storing(&value())
    } else if is_one_of(&["expires", "x-accel-expires"]) {
        has_expired(value().trim())
    } else {
        true
    }
}

/// `Cache-Control`, and the headers of the same form that only CDNs read.
pub const CACHE_CONTROLS: [&str; 4] = [
    "cache-control",
    "cdn-cache-control",
    "cloudflare-cdn-cache-control",
    "surrogate-control",
];

/// Whether a `Cache-Control` invites caches to keep a response. One that only restricts them, as
/// `private` or `no-cache` does, is safe on an error.
pub fn directives_allow_storing(value: &str) -> bool {
    let value = value.to_ascii_lowercase();
    let mut directives = value.split(',').map(str::trim);
    if directives.clone().any(|directive| directive == "no-store") {
        return false;
    }
    directives.any(|directive| match directive.split_once('=') {
        Some((name, seconds)) => {
            let is_lifetime = matches!(name, "max-age" | "s-maxage") || name.starts_with("stale-");
            is_lifetime && seconds.trim_matches('"').parse() != Ok(0_u64)
        }
        None => matches!(directive, "public" | "immutable"),
    })
}

/// Whether an `Expires` is certain to be in the past. Caches differ about dates that are malformed.
pub fn has_expired(value: &str) -> bool {
    let now = clock::wall_now().as_micros() as i64;
    let date = DateTimeParser::new().parse_timestamp(value);
    matches!(value, "" | "0" | "-1" | "off") || date.is_ok_and(|date| date.as_microsecond() <= now)
}
