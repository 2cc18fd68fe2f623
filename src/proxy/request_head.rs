//! The head of a request, as the upstream gets it.

use std::sync::Arc;

use http::header::{AUTHORIZATION, COOKIE, EXPECT, HOST, TE, UPGRADE};
use http::{HeaderName, HeaderValue, Method, Version};
use pingora::http::RequestHeader;
use smallvec::SmallVec;

use super::compression::Encoders;
use super::context::RequestContext;
use super::forwarded_headers::Forwarding;
use super::hop_by_hop::HopByHop;
use super::{header_edits, strip_api_key, visitor_cookie};
use crate::engine::Permit;
use crate::policy::{AuthKind, Route};
use crate::request::{Head, list_items, query_pairs};
use crate::server::Downstream;
use crate::upstream::{Connection, HostHeader, Server, Upstream};
use crate::wire::{Framing, HeaderBuf};

/// Where a request is from, and where it is going.
#[derive(Clone, Copy)]
pub struct Outbound<'a> {
    pub context: RequestContext<'a>,
    pub encoders: &'a Arc<Encoders>,
    pub upstream: &'a Upstream,
    pub server: &'a Arc<Server>,
}

impl Outbound<'_> {
    /// The target and the fields, with the route's edits. The client's headers named in `dropped` are
    /// left out.
    pub fn head(
        &self,
        client: &mut Downstream,
        permit: &Permit<'_>,
        connection: &Connection,
        dropped: &[&str],
    ) -> (SmallVec<[u8; 128]>, HeaderBuf) {
        let withheld = strip_api_key::places(client, self.context.caller, permit);
        let has_body = client.has_body();
        let vars = self.context.decided(client, permit.info()).vars();
        let mut fields = self.fields(client, (&vars.head, has_body), permit, connection);
        strip_api_key::from_fields(&withheld, &mut fields);
        if self.context.policy().visitors.is_some() {
            visitor_cookie::strip_from_request(&mut fields);
        }
        if !dropped.is_empty() {
            fields.remove(dropped);
        }
        let route = permit.route();
        if !self.context.policy().auth.is_empty() {
            add_sign_in(&mut fields, permit);
        }
        let etags = &self.encoders.etags;
        etags.restore_if_match(&vars.head, route.options.compress, &mut fields);
        header_edits::apply(&route.options.request_headers, &vars, &mut fields);
        if permit.reads_response() {
            fields.remove(&["accept-encoding"]);
            fields.add("Accept-Encoding", "identity");
        }
        let mut target = vars.upstream_target(route);
        if !withheld.is_empty() {
            target = strip_api_key::from_query(&withheld, &target).into();
        }
        (SmallVec::from_slice(&target), fields)
    }

    /// The fields, as HTTP/1.1 has them.
    fn fields(
        &self,
        client: &Downstream,
        (head, has_body): (&Head<'_>, bool),
        permit: &Permit<'_>,
        connection: &Connection,
    ) -> HeaderBuf {
        let original = client.request();
        let settings = &self.upstream.settings;
        // A model's provider has no need to know who the operator's customers are.
        let is_provider = || permit.info().is_llm && self.server.is_public();
        let is_wanted = settings.forwarded_headers.unwrap_or_else(|| !is_provider());
        let forwarding = Forwarding {
            caller: self.context.caller,
            settings: &self.context.policy().client_ip,
            headers: head.headers,
            is_wanted,
        };

        let mut fields = HeaderBuf::default();
        fields.add_spelled("Host", self.host(head.authority));
        let hop_by_hop = match client.summary().has_connection {
            true => HopByHop::of(head.headers),
            false => HopByHop::default(),
        };
        let spellings = original.case_header_iter().map(|(name, _)| name.as_slice());
        fields.copy(head.headers, spellings, |name| {
            let is_replaced = name == HOST || (client.is_http2() && name == COOKIE);
            let is_handled_here = name == EXPECT && !signs_expect(head);
            !is_replaced
                && !is_handled_here
                && !hop_by_hop.contains(name)
                && forwarding.passes(name)
        });

        if let Some(protocol) = upgrade(client, permit.route()) {
            fields.add("Connection", "Upgrade");
            fields.upgrade = Some(protocol);
        } else if connection.is_http2()
            && list_items(head.headers, TE).any(|coding| coding == b"trailers")
        {
            fields.add("TE", "trailers");
        }
        if client.is_http2() {
            from_http2(&mut fields, original, has_body);
        }
        if is_wanted {
            let prefix = permit.route().strip_prefix.as_ref();
            forwarding.add(
                &mut fields,
                head.authority,
                prefix.map_or("", |prefix| &prefix.text),
            );
            add_key(&mut fields, permit);
        }
        // Many backends cannot read a chunked body.
        if client.upload().is_buffered() {
            fields.framing = Framing::of_length(client.upload().received());
        }
        fields
    }

    fn host<'a>(&'a self, authority: &'a [u8]) -> &'a [u8] {
        match &self.upstream.settings.host {
            HostHeader::Literal(host) => host.as_bytes(),
            HostHeader::Client if !authority.is_empty() => authority,
            HostHeader::Client | HostHeader::Upstream => self.server.authority.as_bytes(),
        }
    }
}

/// The first protocol that the client asks to change to, of those that the route passes. Not every
/// one can pass: a tunnel that spoke HTTP, as `h2c` does, would carry requests past every limit.
pub fn upgrade(client: &Downstream, route: &Route) -> Option<HeaderValue> {
    let request = client.request();
    if !client.summary().has_upgrade || request.version != Version::HTTP_11 {
        return None;
    }
    let passes = |protocol: &&[u8]| {
        let is = |name: &str| protocol.eq_ignore_ascii_case(name.as_bytes());
        (is("websocket") && request.method == Method::GET)
            || route.upgrades.iter().any(|name| is(name))
    };
    HeaderValue::from_bytes(list_items(&request.headers, UPGRADE).find(passes)?).ok()
}

/// Whether a signature covers `Expect`, as AWS's and those of RFC 9421 can. Weir responds to that
/// header itself, but taking it off would then break the request.
fn signs_expect(head: &Head<'_>) -> bool {
    let names_it = |text: &[u8]| {
        let mut words = text.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'-');
        words.any(|word| word.eq_ignore_ascii_case(b"expect"))
    };
    let in_header = [AUTHORIZATION.as_str(), "signature-input", "signature"]
        .iter()
        .flat_map(|name| head.headers.get_all(*name))
        .any(|value| names_it(value.as_bytes()));
    in_header
        || query_pairs(head.query()).any(|(name, value)| {
            name.to_ascii_lowercase().ends_with("signedheaders") && names_it(value.as_bytes())
        })
}

/// Replaces the client's own values of the headers that a sign-on service sets, and removes a password that
/// Weir has checked.
fn add_sign_in(fields: &mut HeaderBuf, permit: &Permit<'_>) {
    let names = permit.route().options.auth_headers.iter();
    fields.remove(&names.map(HeaderName::as_str).collect::<Vec<_>>());
    let Some(sign_in) = &permit.info().identity.sign_in else {
        return;
    };
    if let AuthKind::Basic(_) = permit.engine().policy.auth[sign_in.auth].kind {
        fields.remove(&["authorization"]);
    }
    for (name, _) in &sign_in.headers {
        fields.remove(&[name.as_str()]);
    }
    for (name, value) in &sign_in.headers {
        fields.add_named(name, value.as_bytes());
    }
}

fn add_key(fields: &mut HeaderBuf, permit: &Permit<'_>) {
    let Some(key) = permit.info().identity.listed() else {
        return;
    };
    fields.add("X-Api-Key-Id", &key.id);
    if let Some(plan) = &key.plan {
        fields.add("X-Api-Plan", plan);
    }
}

/// HTTP/2 frames a body by itself, and may split the cookies over several lines.
fn from_http2(fields: &mut HeaderBuf, original: &RequestHeader, has_body: bool) {
    let has_length = fields.framing.length.is_some();
    if !has_length && has_body {
        fields.framing = Framing::chunked();
    } else if !has_length && matches!(original.method, Method::POST | Method::PUT | Method::PATCH) {
        fields.framing = Framing::of_length(0);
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
