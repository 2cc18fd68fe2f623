//! Reads the settings that may stand on the file, an upstream or a route: headers, bodies and
//! compression.

use std::sync::Arc;

use http::header::{CONNECTION, CONTENT_LENGTH, DATE, HOST, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderName, HeaderValue};

use super::yaml_entry::{Entry, Fields};
use super::{limits, schema, templates};
use crate::policy::{HeaderEdit, OutputContext, Route, RouteOptions, Statuses};
use crate::units::parse_size;
use crate::upstream;

/// The default of `max_spilled`, unless a body may be over half of it.
const MAX_SPILLED: u64 = 4 << 30;

/// What the top level of the file says.
pub fn of_file(file: &Fields<'_>) -> RouteOptions {
    refine(RouteOptions::default(), file.entry, None)
}

/// What holds for the routes of one upstream. `entry` is the upstream's. Its `request_headers` are
/// also given to its health check.
pub fn of_upstream(
    file: &RouteOptions,
    entry: Entry<'_>,
    settings: Option<&mut upstream::Settings>,
) -> RouteOptions {
    let mut options = file.clone();
    add_edits(&mut options, entry, None);
    if let Some(check) = settings.and_then(|settings| settings.health_check.as_mut()) {
        let own_edits = &options.request_headers[file.request_headers.len()..];
        check.headers = own_edits
            .iter()
            .filter_map(|edit| constant_header(edit))
            .collect();
    }
    options
}

/// The header that an edit writes, if its value has no variable and is not empty.
fn constant_header(edit: &HeaderEdit) -> Option<(HeaderName, HeaderValue)> {
    let template = edit.value.as_ref()?;
    let text = template.fill(|_| Default::default());
    let value = HeaderValue::from_bytes(text.trim_ascii()).ok()?;
    let is_constant = template.variables().next().is_none() && !value.is_empty();
    is_constant.then_some((edit.name.parse().ok()?, value))
}

/// What holds for one route. `outer` is what holds for its upstream, or else for the file.
pub fn of_route(outer: &RouteOptions, fields: &Fields<'_>, route: &Route) -> RouteOptions {
    let mut options = refine(outer.clone(), fields.entry, Some(route));
    options.cancel = fields.flag("cancel", false);
    if let Some(timeouts) = fields.section("timeouts", &schema::ROUTE_TIMEOUTS) {
        options.response_timeout = timeouts.get("response").and_then(Entry::duration);
        options.idle_timeout = timeouts.get("idle").and_then(Entry::duration);
    }
    // `max_body: off` on one route also lifts the file's `buffer_body` from it.
    let is_lifted =
        fields.get("buffer_body").is_none() && fields.get("max_body").is_some_and(Entry::is_off);
    if route.upstream().is_none() || is_lifted {
        options.buffer_body = false;
    }
    options
}

/// Checks that every body which is buffered has a bound, and gives the cap on all of them.
pub fn max_spilled<'r>(
    file: &Fields<'_>,
    routes: impl Iterator<Item = (&'r Route, Entry<'r>)>,
) -> u64 {
    let mut largest = 0;
    for (route, entry) in routes.filter(|(route, _)| route.options.buffer_body) {
        largest = largest.max(route.options.max_body.unwrap_or(0));
        let is_bounded = entry
            .member("max_body")
            .or(file.get("max_body"))
            .is_some_and(|most| !most.is_off());
        if !is_bounded && let Some(place) = entry.member("buffer_body").or(file.get("buffer_body"))
        {
            place.reject(
                "`buffer_body` needs `max_body`, or one upload could fill the disk",
                "add `max_body: 10MiB`",
            );
        }
    }
    let Some(entry) = file.get("max_spilled") else {
        return MAX_SPILLED.max(largest.saturating_mul(2));
    };
    let cap = entry.parse("a size", parse_size).unwrap_or(u64::MAX);
    if cap < largest {
        entry.reject(
            "this is too small to hold a body of the size `max_body`",
            "raise this value, or lower `max_body`",
        );
    }
    cap
}

fn refine(mut options: RouteOptions, map: Entry<'_>, route: Option<&Route>) -> RouteOptions {
    if let Some(entry) = map.member("max_body") {
        options.max_body = max_body(entry);
    }
    options.buffer_body = map
        .member("buffer_body")
        .and_then(Entry::flag)
        .unwrap_or(options.buffer_body);
    options.compress = map
        .member("compress")
        .and_then(Entry::flag)
        .unwrap_or(options.compress);
    add_edits(&mut options, map, route);
    options
}

fn max_body(entry: Entry<'_>) -> Option<u64> {
    if entry.is_off() {
        return None;
    }
    let most = entry.parse("a size", parse_size)?;
    if most == 0 {
        entry.warn(
            "every request with a body will get 413",
            "to allow any size, write `off` (in nginx, that is `0`)",
        );
    }
    Some(most)
}

fn add_edits(options: &mut RouteOptions, map: Entry<'_>, route: Option<&Route>) {
    let of_requests = map.member("request_headers");
    if let Some(fields) = of_requests.and_then(|entry| entry.fields(&schema::HEADERS)) {
        let edits = edits(&fields, None, route);
        options
            .request_headers
            .extend(edits.into_iter().map(Arc::new));
    }
    let Some(of_responses) = map.member("response_headers") else {
        return;
    };
    for fields in of_responses.each(|entry| entry.fields(&schema::RESPONSE_HEADERS)) {
        let statuses = fields.get("status").map(limits::statuses);
        let edits = edits(&fields, statuses, route);
        options
            .response_headers
            .extend(edits.into_iter().map(Arc::new));
    }
}

/// Reads header edits, in the order in which they apply: `remove`, `set`, `add`.
fn edits(
    fields: &Fields<'_>,
    statuses: Option<Statuses>,
    route: Option<&Route>,
) -> Vec<HeaderEdit> {
    let removal = |item| {
        Some(HeaderEdit {
            name: header_name(item)?,
            removes: true,
            value: None,
            statuses: statuses.clone(),
        })
    };
    let mut edits = fields.each("remove", removal);
    for (verb, replaces) in [("set", true), ("add", false)] {
        for (key, values) in fields.pairs(verb) {
            values.conceal();
            let Some(name) = header_name(key) else {
                continue;
            };
            let templates = values.each(|value| {
                templates::read(value, &value.text_or_empty()?, OutputContext::Header, route)
            });
            for (index, value) in templates.into_iter().enumerate() {
                edits.push(HeaderEdit {
                    name: name.clone(),
                    removes: replaces && index == 0,
                    value: Some(value),
                    statuses: statuses.clone(),
                });
            }
        }
    }
    edits
}

fn header_name(entry: Entry<'_>) -> Option<String> {
    let text = entry.text()?;
    let name = entry.header_name(&text)?;
    if text.contains('*') {
        return entry.error(
            "a header's name cannot contain a wildcard",
            "list each name",
        );
    }
    if name == HOST {
        return entry.error("Weir sets this header itself", "use the upstream's `host`");
    }
    if [CONNECTION, CONTENT_LENGTH, DATE, TRANSFER_ENCODING, UPGRADE].contains(&name) {
        return entry.error(
            "Weir sets this header itself",
            "remove it; WebSockets pass without it",
        );
    }
    Some(text)
}
