//! The heads that are forwarded, in both directions.

use std::borrow::Cow;
use std::net::IpAddr;

use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, FORWARDED, HOST, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version};
use pingora::Result;
use pingora::http::{RequestHeader, ResponseHeader};
use smallvec::SmallVec;

use super::Client;
use super::call::Call;
use crate::config::{HostHeader, Upstream};
use crate::request::{Target, Via, connection_options, is_same_header};
use crate::upstream::Server;

pub static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");

/// Only Weir may set these.
const OWN: [&str; 3] = ["x-request-id", "x-api-key-id", "x-api-plan"];
/// Only Weir and the proxies that it trusts may set these.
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
    names.iter().any(|other| is_same_header(name.as_str(), other))
}

/// The headers that concern only the connection that they came on. Naming the framing or the host in `Connection`
/// does not remove them.
fn hop_by_hop(headers: &HeaderMap) -> SmallVec<[HeaderName; 4]> {
    let is_fixed = |name: &&HeaderName| {
        [CONNECTION, UPGRADE, TE, PROXY_AUTHORIZATION].contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    };
    let named = connection_options(headers).filter(|option| !option.eq_ignore_ascii_case(b"keep-alive"));
    let named = named.filter_map(|token| HeaderName::from_bytes(token).ok());
    headers
        .keys()
        .filter(is_fixed)
        .cloned()
        .chain(named.filter(|name| ![HOST, CONTENT_LENGTH, TRANSFER_ENCODING].contains(name)))
        .collect()
}

/// No other upgrade is passed on: a tunnel that spoke HTTP, as `h2c` does, would carry requests past every limit.
pub fn is_websocket(client: &Client) -> bool {
    let request = client.request();
    let asks =
        request.headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
    asks && request.version == Version::HTTP_11 && request.method == Method::GET
}

pub fn takes_interim(client: &Client) -> bool {
    client.request().version == Version::HTTP_11
}

/// Whether the client's own connection, to Weir or to a trusted proxy, is encrypted.
pub fn is_https(call: &Call<'_>) -> bool {
    let stated = (call.via != Via::Peer).then(|| call.client.request().headers.get(&X_FORWARDED_PROTO)).flatten();
    stated.map_or(call.peer.is_tls, |scheme| scheme.as_bytes().starts_with(b"https"))
}

/// The head for the upstream, in its HTTP/1.1 form.
pub fn request(
    call: &Call<'_>,
    has_body: bool,
    upstream: &Upstream,
    server: &Server,
    over_http2: bool,
) -> Result<Box<RequestHeader>> {
    let (original, facts) = (call.client.request(), call.client.head());
    let mut head = Box::new(original.clone());
    head.set_version(Version::HTTP_11);
    let target = match call.admission.route().and_then(|route| route.strip_prefix.as_ref()) {
        Some(prefix) => {
            Cow::Owned([&Target::strip(facts.path(), prefix), &facts.target[facts.path().len()..]].concat())
        }
        None => Cow::Borrowed(facts.target),
    };
    if *target != *original.raw_path() || original.uri.authority().is_some() {
        head.set_raw_path(&target)?;
    }

    let believes_peer = call.via != Via::Peer && upstream.forwarded_headers;
    let address_header = &call.gateway.engine.policy.client_ip.header;
    let is_forged = |name: &&HeaderName| {
        let of_proxies = is_among(name, &PROXIES) || *name == FORWARDED || *name == address_header;
        is_among(name, &OWN) || (of_proxies && (!believes_peer || name.as_str().contains('_'))) || *name == EXPECT
    };
    for name in hop_by_hop(&original.headers).iter().chain(original.headers.keys().filter(is_forged)) {
        head.remove_header(name);
    }

    if over_http2 && original.headers.get(TE).is_some_and(|codings| codings == "trailers") {
        head.insert_header(TE, "trailers")?;
    } else if !over_http2 && is_websocket(call.client) {
        head.insert_header(CONNECTION, "Upgrade")?;
        head.insert_header(UPGRADE, "websocket")?;
    }
    if call.client.is_http2() {
        from_http2(&mut head, has_body)?;
    }
    let client_host = match original.headers.get(HOST) {
        Some(host) if host.as_bytes() == facts.authority => Some(host.clone()),
        _ => HeaderValue::from_bytes(facts.authority).ok(),
    };
    let client_host = client_host.filter(|host| !host.is_empty());
    let host = match (&upstream.host, &client_host) {
        (HostHeader::Literal(host), _) | (HostHeader::Client, Some(host)) => host,
        _ => &server.authority,
    };
    if head.headers.get(HOST) != Some(host) {
        head.insert_header(HOST, host)?;
    }
    if upstream.forwarded_headers {
        forwarding(&mut head, call, client_host)?;
    }
    upstream.set_headers.iter().try_for_each(|(name, value)| head.insert_header(name, value))?;
    Ok(head)
}

/// HTTP/2 frames a body by itself, and may split the cookies over several lines.
fn from_http2(head: &mut RequestHeader, has_body: bool) -> Result<()> {
    match head.headers.contains_key(CONTENT_LENGTH) {
        false if has_body => head.insert_header(TRANSFER_ENCODING, "chunked")?,
        false if [Method::POST, Method::PUT, Method::PATCH].contains(&head.method) => {
            head.insert_header(CONTENT_LENGTH, 0)?
        }
        _ => {}
    }
    let cookies: Vec<&[u8]> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1 { head.insert_header(COOKIE, cookies.join(&b"; "[..])) } else { Ok(()) }
}

fn forwarding(head: &mut RequestHeader, call: &Call<'_>, host: Option<HeaderValue>) -> Result<()> {
    let trusted = (call.via != Via::Peer).then(|| &call.client.request().headers);
    let mut chain = Vec::with_capacity(64);
    for line in trusted.iter().flat_map(|headers| headers.get_all(&X_FORWARDED_FOR)) {
        chain.extend_from_slice(line.as_bytes());
        chain.extend_from_slice(b", ");
    }
    match call.peer.ip {
        // `Display` is slow for something that every request needs.
        IpAddr::V4(ip) => {
            for (separator, octet) in ["", ".", ".", "."].into_iter().zip(ip.octets()) {
                chain.extend(separator.bytes().chain(itoa::Buffer::new().format(octet).bytes()));
            }
        }
        IpAddr::V6(ip) => chain.extend(ip.to_string().bytes()),
    }
    head.insert_header("X-Forwarded-For", chain)?;

    let stated = |name| trusted.and_then(|headers| headers.get(name)).cloned();
    let scheme = HeaderValue::from_static(if call.peer.is_tls { "https" } else { "http" });
    head.insert_header("X-Forwarded-Proto", stated(&X_FORWARDED_PROTO).unwrap_or(scheme))?;
    if let Some(host) = stated(&X_FORWARDED_HOST).or(host) {
        head.insert_header("X-Forwarded-Host", host)?;
    }
    head.insert_header("X-Request-Id", &call.id[..])?;
    if let Some(key) = call.admission.identity().listed() {
        head.insert_header("X-Api-Key-Id", &key.id)?;
        key.plan.iter().try_for_each(|plan| head.insert_header("X-Api-Plan", plan))?;
    }
    Ok(())
}

/// Fits the upstream's head to the client's connection.
pub fn response(client: &Client, head: &mut ResponseHeader, is_last: bool) -> Result<()> {
    head.set_version(Version::HTTP_11);
    if head.status.is_informational() {
        return Ok(());
    }
    // Over HTTP/1 Pingora overwrites `Connection`, and over HTTP/2 it removes it.
    for name in hop_by_hop(&head.headers).iter().filter(|name| *name != CONNECTION) {
        head.remove_header(name);
    }
    let is_chunked =
        head.headers.get(TRANSFER_ENCODING).is_some_and(|codings| codings.as_bytes().ends_with(b"chunked"));
    let is_bodiless = matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
        || client.request().method == Method::HEAD;
    if client.request().version != Version::HTTP_11 {
        head.remove_header(&TRANSFER_ENCODING);
    } else if !is_chunked && !is_bodiless && !head.headers.contains_key(CONTENT_LENGTH) {
        if is_last { head.insert_header(CONTENT_LENGTH, 0)? } else { head.insert_header(TRANSFER_ENCODING, "chunked")? }
    }
    Ok(())
}
