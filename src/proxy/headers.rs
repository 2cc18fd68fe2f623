//! The heads that are forwarded, in both directions.

use std::borrow::Cow;
use std::net::IpAddr;

use http::header::{
    CONTENT_LENGTH, COOKIE, DATE, EXPECT, FORWARDED, HOST, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version};
use pingora::Result;
use pingora::http::{RequestHeader, ResponseHeader};
use smallvec::SmallVec;

use super::Client;
use super::call::Call;
use crate::config::{HostHeader, Upstream};
use crate::request::{Head, Target, Via, connection_options, is_same_header, list_items};
use crate::upstream::Server;
use crate::wire::Fields;

pub static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static CHUNKED: HeaderValue = HeaderValue::from_static("chunked");

/// Only Weir may set these.
const OWN: [&str; 3] = ["x-request-id", "x-api-key-id", "x-api-plan"];
/// Only Weir and the proxies that it trusts may set these. Weir writes the first three anew.
const PROXIES: [&str; 7] = [
    "x-forwarded-for",
    "x-forwarded-proto",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-scheme",
    "x-forwarded-ssl",
    "x-real-ip",
];

fn is_among(name: &HeaderName, names: &[&str]) -> bool {
    names
        .iter()
        .any(|other| is_same_header(name.as_str(), other))
}

/// Tells the headers that concern only the connection that they came on. Naming the framing in
/// `Connection` does not remove it.
fn hop_by_hop(headers: &HeaderMap) -> impl Fn(&HeaderName) -> bool {
    let named =
        connection_options(headers).filter(|option| !option.eq_ignore_ascii_case(b"keep-alive"));
    let named: SmallVec<[&[u8]; 2]> = named.collect();
    move |name| {
        let is_named = || {
            named
                .iter()
                .any(|option| option.eq_ignore_ascii_case(name.as_ref()))
        };
        matches!(
            name.as_str(),
            "connection"
                | "upgrade"
                | "te"
                | "proxy-authorization"
                | "keep-alive"
                | "proxy-connection"
        ) || (is_named() && name != CONTENT_LENGTH && name != TRANSFER_ENCODING)
    }
}

/// No other upgrade is passed on: a tunnel that spoke HTTP, as `h2c` does, would carry requests
/// past every limit.
fn is_websocket(client: &Client) -> bool {
    let request = client.request();
    let asks = request
        .headers
        .get(UPGRADE)
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
    asks && request.version == Version::HTTP_11 && request.method == Method::GET
}

pub fn takes_interim(client: &Client) -> bool {
    client.request().version == Version::HTTP_11
}

/// Whether the client's own connection, to Weir or to a trusted proxy, is encrypted.
pub fn is_https(call: &Call<'_>) -> bool {
    let stated = (call.via != Via::Peer)
        .then(|| call.client.request().headers.get(&X_FORWARDED_PROTO))
        .flatten();
    stated.map_or(call.peer.is_tls, |scheme| {
        scheme.as_bytes().starts_with(b"https")
    })
}

/// The request line and the fields for the upstream, as HTTP/1.1 has them.
pub fn request(
    call: &Call<'_>,
    has_body: bool,
    upstream: &Upstream,
    server: &Server,
    over_http2: bool,
) -> Result<(Box<RequestHeader>, Fields)> {
    let (original, facts) = (call.client.request(), call.client.head());
    let mut fields = Fields::default();
    let host = match &upstream.host {
        HostHeader::Literal(host) => host.as_bytes(),
        HostHeader::Client if !facts.authority.is_empty() => facts.authority,
        _ => server.authority.as_bytes(),
    };
    fields.add("Host", host);

    let believes_peer = call.via != Via::Peer && upstream.forwarded_headers;
    let address_header = &call.snapshot.engine.policy.client_ip.header;
    let is_forged = |name: &HeaderName| {
        let of_proxies = is_among(name, &PROXIES) || name == FORWARDED || name == address_header;
        let is_kept =
            || believes_peer && !name.as_str().contains('_') && !is_among(name, &PROXIES[..3]);
        is_among(name, &OWN) || (of_proxies && !is_kept())
    };
    let (is_hop_by_hop, is_http2) = (hop_by_hop(&original.headers), call.client.is_http2());
    let spellings = original.case_header_iter().map(|(name, _)| name.as_slice());
    fields.copy(&original.headers, spellings, |name| {
        !(name == HOST
            || name == EXPECT
            || (is_http2 && name == COOKIE)
            || is_hop_by_hop(name)
            || is_forged(name))
    });

    let is_upgrade = !over_http2 && is_websocket(call.client);
    if is_upgrade {
        fields.add("Connection", "Upgrade");
        fields
            .framing
            .insert(UPGRADE, HeaderValue::from_static("websocket"));
    } else if over_http2
        && original
            .headers
            .get(TE)
            .is_some_and(|codings| codings == "trailers")
    {
        fields.add("TE", "trailers");
    }
    if is_http2 {
        from_http2(&mut fields, original, has_body);
    }
    if upstream.forwarded_headers {
        forwarding(&mut fields, call, facts.authority);
    }
    upstream
        .set_headers
        .iter()
        .for_each(|(name, value)| fields.set(name, value));
    Ok((Box::new(request_line(call, &facts, is_upgrade)?), fields))
}

fn request_line(call: &Call<'_>, facts: &Head<'_>, is_upgrade: bool) -> Result<RequestHeader> {
    let original = call.client.request();
    let target = match call
        .admission
        .route()
        .and_then(|route| route.strip_prefix.as_ref())
    {
        Some(prefix) => Cow::Owned(
            [
                &Target::strip(facts.path(), prefix),
                &facts.target[facts.path().len()..],
            ]
            .concat(),
        ),
        None => Cow::Borrowed(facts.target),
    };
    // Only a head that is built this way keeps the letter case of `Upgrade`.
    if is_upgrade || *target != *original.raw_path() || !original.raw_path_is_utf8() {
        return RequestHeader::build(&original.method, &target, Some(0));
    }
    let (mut parts, ()) = http::Request::new(()).into_parts();
    (parts.method, parts.uri) = (original.method.clone(), original.uri.clone());
    Ok(parts.into())
}

/// HTTP/2 frames a body by itself, and may split the cookies over several lines.
fn from_http2(fields: &mut Fields, original: &RequestHeader, has_body: bool) {
    match fields.framing.contains_key(CONTENT_LENGTH) {
        false if has_body => drop(fields.framing.insert(TRANSFER_ENCODING, CHUNKED.clone())),
        false if [Method::POST, Method::PUT, Method::PATCH].contains(&original.method) => {
            fields.framing.insert(CONTENT_LENGTH, 0.into());
        }
        _ => {}
    }
    let cookies: Vec<&[u8]> = original
        .headers
        .get_all(COOKIE)
        .iter()
        .map(HeaderValue::as_bytes)
        .collect();
    if !cookies.is_empty() {
        fields.add("cookie", cookies.join(&b"; "[..]));
    }
}

fn forwarding(fields: &mut Fields, call: &Call<'_>, host: &[u8]) {
    let trusted = (call.via != Via::Peer).then(|| &call.client.request().headers);
    let mut chain = SmallVec::<[u8; 64]>::new();
    for line in trusted
        .iter()
        .flat_map(|headers| headers.get_all(&X_FORWARDED_FOR))
    {
        chain.extend_from_slice(line.as_bytes());
        chain.extend_from_slice(b", ");
    }
    match call.peer.ip {
        // `Display` is slow for something that every request needs.
        IpAddr::V4(ip) => {
            for octet in ip.octets() {
                itoa::Buffer::new()
                    .format(octet)
                    .bytes()
                    .chain([b'.'])
                    .for_each(|byte| chain.push(byte));
            }
            chain.pop();
        }
        IpAddr::V6(ip) => chain.extend_from_slice(ip.to_string().as_bytes()),
    }
    fields.add("X-Forwarded-For", chain);

    let stated = |name| {
        trusted
            .and_then(|headers| headers.get(name))
            .map(HeaderValue::as_bytes)
    };
    let scheme = if call.peer.is_tls { "https" } else { "http" };
    fields.add(
        "X-Forwarded-Proto",
        stated(&X_FORWARDED_PROTO).unwrap_or(scheme.as_bytes()),
    );
    if let Some(host) = stated(&X_FORWARDED_HOST).or((!host.is_empty()).then_some(host)) {
        fields.add("X-Forwarded-Host", host);
    }
    fields.add("X-Request-Id", call.id);
    if let Some(key) = call.admission.identity().listed() {
        fields.add("X-Api-Key-Id", &key.id);
        key.plan
            .iter()
            .for_each(|plan| fields.add("X-Api-Plan", plan));
    }
}

fn is_chunked(headers: &HeaderMap) -> bool {
    list_items(headers, TRANSFER_ENCODING)
        .last()
        .is_some_and(|last| last.eq_ignore_ascii_case(b"chunked"))
}

fn is_bodiless(client: &Client, head: &ResponseHeader) -> bool {
    head.status.is_informational()
        || matches!(
            head.status,
            StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED
        )
        || client.request().method == Method::HEAD
}

/// Pingora undoes only `chunked`, and only an HTTP/1.1 client can be told of another coding inside
/// it.
pub fn is_coding_relayable(client: &Client, head: &ResponseHeader) -> bool {
    list_items(&head.headers, TRANSFER_ENCODING).all(|coding| {
        coding.eq_ignore_ascii_case(b"chunked") || coding.eq_ignore_ascii_case(b"identity")
    }) || (client.request().version == Version::HTTP_11 && is_chunked(&head.headers))
        || is_bodiless(client, head)
}

/// The upstream's fields, fitted to the client's connection.
pub fn response(client: &Client, head: &ResponseHeader, is_last: bool) -> Fields {
    let (is_interim, is_hop_by_hop) = (head.status.is_informational(), hop_by_hop(&head.headers));
    let (mut fields, spellings) = (
        Fields::default(),
        head.case_header_iter().map(|(name, _)| name.as_slice()),
    );
    fields.copy(&head.headers, spellings, |name| {
        is_interim || (name != DATE && !is_hop_by_hop(name))
    });
    let framing = &mut fields.framing;
    // Pingora has seen to it that several lengths agree, but HTTP/2 clients take only one, and none
    // with 204.
    if is_interim || head.status == StatusCode::NO_CONTENT {
        framing.clear();
    } else if list_items(framing, CONTENT_LENGTH).nth(1).is_some() {
        let first = list_items(framing, CONTENT_LENGTH)
            .next()
            .and_then(|first| HeaderValue::from_bytes(first).ok());
        framing.extend(first.map(|first| (Some(CONTENT_LENGTH), first)));
    }
    if client.request().version != Version::HTTP_11 {
        framing.remove(TRANSFER_ENCODING);
    } else if !framing.contains_key(CONTENT_LENGTH)
        && !is_bodiless(client, head)
        && !is_chunked(framing)
    {
        let (name, value) = if is_last {
            (CONTENT_LENGTH, 0.into())
        } else {
            (TRANSFER_ENCODING, CHUNKED.clone())
        };
        framing.insert(name, value);
    }
    fields
}
