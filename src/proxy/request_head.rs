//! The head of a request, as the upstream gets it.

use std::borrow::Cow;
use std::net::IpAddr;

use http::header::{
    CONTENT_LENGTH, COOKIE, EXPECT, FORWARDED, HOST, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Version};
use pingora::Result;
use pingora::http::RequestHeader;
use smallvec::SmallVec;

use super::caller::{Caller, X_FORWARDED_FOR, X_FORWARDED_PROTO};
use super::hop::HopByHop;
use crate::engine::Permit;
use crate::policy::Route;
use crate::request::{Target, is_same_header};
use crate::server::Client;
use crate::upstream::{Connection, HostHeader, Server, Upstream};
use crate::wire::Fields;

static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");

/// Only Weir may set these.
const OWN: [&str; 3] = ["x-request-id", "x-api-key-id", "x-api-plan"];
/// Weir writes these anew, from what a trusted proxy has said in them.
const REWRITTEN: [&str; 3] = ["x-forwarded-for", "x-forwarded-proto", "x-forwarded-host"];
/// Only the proxies that Weir trusts may set these.
const OF_PROXIES: [&str; 4] = [
    "x-forwarded-port",
    "x-forwarded-scheme",
    "x-forwarded-ssl",
    "x-real-ip",
];

/// Where a request is from, and where it is going.
#[derive(Clone, Copy)]
pub struct Outbound<'a> {
    pub caller: &'a Caller,
    /// The header in which trusted proxies name the client.
    pub address_header: &'a HeaderName,
    pub upstream: &'a Upstream,
    pub server: &'a Server,
}

impl Outbound<'_> {
    /// The request line and the fields, as HTTP/1.1 has them.
    pub fn head(
        &self,
        client: &mut Client,
        permit: &Permit<'_>,
        connection: &Connection,
    ) -> Result<(Box<RequestHeader>, Fields)> {
        let has_body = client.has_body();
        let original = client.request();
        let authority = client.head().authority;
        let settings = &self.upstream.settings;
        let mut fields = Fields::default();
        fields.add("Host", self.host(authority));

        let hop_by_hop = HopByHop::of(&original.headers);
        let spellings = original.case_header_iter().map(|(name, _)| name.as_slice());
        fields.copy(&original.headers, spellings, |name| {
            let is_replaced =
                name == HOST || name == EXPECT || (client.is_http2() && name == COOKIE);
            !is_replaced && !hop_by_hop.contains(name) && !self.is_forged(name)
        });

        let is_upgrade = !connection.is_http2() && is_websocket(client);
        if is_upgrade {
            fields.add("Connection", "Upgrade");
            fields
                .framing
                .insert(UPGRADE, HeaderValue::from_static("websocket"));
        } else if connection.is_http2()
            && original
                .headers
                .get(TE)
                .is_some_and(|codings| codings == "trailers")
        {
            fields.add("TE", "trailers");
        }
        if client.is_http2() {
            from_http2(&mut fields, original, has_body);
        }
        if settings.forwarded_headers {
            self.add_forwarding(&mut fields, &original.headers, authority);
            add_key(&mut fields, permit);
        }
        for (name, value) in &settings.set_headers {
            fields.set(name, value);
        }
        let line = request_line(client, permit.route(), is_upgrade)?;
        Ok((Box::new(line), fields))
    }

    fn host<'a>(&'a self, authority: &'a [u8]) -> &'a [u8] {
        match &self.upstream.settings.host {
            HostHeader::Literal(host) => host.as_bytes(),
            HostHeader::Client if !authority.is_empty() => authority,
            HostHeader::Client | HostHeader::Upstream => self.server.authority.as_bytes(),
        }
    }

    /// Whether a backend would take this header for Weir's word or a trusted proxy's, when it is
    /// not.
    fn is_forged(&self, name: &HeaderName) -> bool {
        if is_among(name, &OWN) || is_among(name, &REWRITTEN) {
            return true;
        }
        let is_of_proxies =
            is_among(name, &OF_PROXIES) || name == FORWARDED || name == self.address_header;
        let believes_peer =
            self.caller.is_peer_trusted() && self.upstream.settings.forwarded_headers;
        // A proxy would not spell it with `_`, but may have passed that spelling on.
        is_of_proxies && (!believes_peer || name.as_str().contains('_'))
    }

    /// Tells the upstream who the client is, and what it asked for.
    fn add_forwarding(&self, fields: &mut Fields, headers: &HeaderMap, authority: &[u8]) {
        let caller = self.caller;
        let trusted = caller.is_peer_trusted().then_some(headers);
        let mut chain = SmallVec::<[u8; 64]>::new();
        for line in trusted
            .iter()
            .flat_map(|headers| headers.get_all(&X_FORWARDED_FOR))
        {
            chain.extend_from_slice(line.as_bytes());
            chain.extend_from_slice(b", ");
        }
        push_address(&mut chain, caller.peer.ip);
        fields.add("X-Forwarded-For", chain);

        let stated = |name| trusted?.get(name).map(HeaderValue::as_bytes);
        let scheme = stated(&X_FORWARDED_PROTO).unwrap_or(caller.peer.scheme.word().as_bytes());
        fields.add("X-Forwarded-Proto", scheme);
        if let Some(host) = stated(&X_FORWARDED_HOST) {
            fields.add("X-Forwarded-Host", host);
        } else if !authority.is_empty() {
            fields.add("X-Forwarded-Host", authority);
        }
        fields.add("X-Request-Id", caller.request_id());
    }
}

fn add_key(fields: &mut Fields, permit: &Permit<'_>) {
    let Some(key) = permit.findings().identity.listed() else {
        return;
    };
    fields.add("X-Api-Key-Id", &key.id);
    if let Some(plan) = &key.plan {
        fields.add("X-Api-Plan", plan);
    }
}

/// `Display` is slow for something that every request needs.
fn push_address(text: &mut SmallVec<[u8; 64]>, ip: IpAddr) {
    let IpAddr::V4(ip) = ip else {
        return text.extend_from_slice(ip.to_string().as_bytes());
    };
    for octet in ip.octets() {
        text.extend(itoa::Buffer::new().format(octet).bytes());
        text.push(b'.');
    }
    text.pop();
}

fn request_line(client: &Client, route: &Route, is_upgrade: bool) -> Result<RequestHeader> {
    let original = client.request();
    let head = client.head();
    let target = match &route.strip_prefix {
        Some(prefix) => {
            let query = &head.target[head.path().len()..];
            Cow::Owned([&Target::strip(head.path(), prefix), query].concat())
        }
        None => Cow::Borrowed(head.target),
    };
    // Only a head that is built this way keeps the letter case of `Upgrade`.
    if is_upgrade || *target != *original.raw_path() || !original.raw_path_is_utf8() {
        return RequestHeader::build(&original.method, &target, Some(0));
    }
    let (mut parts, ()) = http::Request::new(()).into_parts();
    parts.method = original.method.clone();
    parts.uri = original.uri.clone();
    Ok(parts.into())
}

fn is_among(name: &HeaderName, names: &[&str]) -> bool {
    names
        .iter()
        .any(|other| is_same_header(name.as_str(), other))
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

/// HTTP/2 frames a body by itself, and may split the cookies over several lines.
fn from_http2(fields: &mut Fields, original: &RequestHeader, has_body: bool) {
    let has_length = fields.framing.contains_key(CONTENT_LENGTH);
    if !has_length && has_body {
        fields
            .framing
            .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    } else if !has_length && matches!(original.method, Method::POST | Method::PUT | Method::PATCH) {
        fields.framing.insert(CONTENT_LENGTH, 0.into());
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
