//! The headers by which a backend learns a client's address, scheme, host or prefix.
//!
//! Frameworks believe many such headers, in any spelling that CGI makes the same. The invariant:
//! each one that a backend gets was written by Weir or by a trusted proxy.

use std::net::IpAddr;

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::client_info::{Caller, X_FORWARDED_FOR};
use crate::request::{ClientIp, X_FORWARDED_PROTO, forwarded_for, forwarded_header};
use crate::wire::HeaderBuf;

static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static X_FORWARDED_PREFIX: HeaderName = HeaderName::from_static("x-forwarded-prefix");

/// What a backend may take a header to say.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    /// Weir writes it anew.
    Own,
    /// The client's one address. Balancers pass on what a client puts there.
    Address,
    /// The host or the path that the client asked for. Balancers pass these on too.
    Place,
    /// The scheme, the port, or a list of addresses.
    Route,
}

fn meaning(name: &str) -> Option<Meaning> {
    Some(match name {
        "x-request-id" | "x-api-key-id" | "x-api-plan" => Meaning::Own,
        "x-forwarded-for" | "x-forwarded-proto" | "x-forwarded-host" | "x-forwarded-prefix" => {
            Meaning::Own
        }
        "x-real-ip" | "x-client-ip" | "client-ip" | "true-client-ip" | "x-cluster-client-ip" => {
            Meaning::Address
        }
        "cf-connecting-ip" | "fastly-client-ip" | "fly-client-ip" | "do-connecting-ip" => {
            Meaning::Address
        }
        "x-envoy-external-address" | "x-azure-clientip" | "x-appengine-user-ip" => Meaning::Address,
        "x-originating-ip" | "x-remote-ip" | "x-remote-addr" | "proxy-client-ip"
        | "wl-proxy-client-ip" => Meaning::Address,
        "x-forwarded-server" | "x-forwarded-path" | "x-forwarded-uri" | "x-host"
        | "x-original-host" => Meaning::Place,
        "x-http-host-override" | "x-script-name" | "script-name" | "x-original-prefix" => {
            Meaning::Place
        }
        "x-original-forwarded-host" | "x-envoy-original-path" => Meaning::Place,
        "x-forwarded-pathbase" | "x-ingress-path" => Meaning::Place,
        "x-appengine-remote-addr" | "x-proxyuser-ip" | "incap-client-ip" => Meaning::Address,
        "x-original-url" | "x-original-uri" | "x-rewrite-url" => Meaning::Place,
        "forwarded"
        | "x-forwarded"
        | "forwarded-for"
        | "x-original-forwarded-for"
        | "x-original-for" => Meaning::Route,
        "cloudfront-viewer-address"
        | "cf-connecting-ipv6"
        | "cf-pseudo-ipv4"
        | "x-azure-socketip" => Meaning::Route,
        "x-forwarded-port" | "x-forwarded-scheme" | "x-forwarded-ssl" | "x-forwarded-protocol" => {
            Meaning::Route
        }
        "x-url-scheme" | "x-scheme" | "x-original-proto" | "front-end-https" | "x-arr-ssl" => {
            Meaning::Route
        }
        "cf-visitor" | "cloudfront-forwarded-proto" | "fastly-ssl" => Meaning::Route,
        _ => return None,
    })
}

/// Whether a header, in any spelling, tells of a client's address, scheme, host or path.
pub fn is_forwarding_header(name: &HeaderName) -> bool {
    meaning(&name.as_str().replace(['_', '.'], "-")).is_some()
}

/// One request's forwarding headers.
pub struct Forwarding<'a> {
    pub caller: &'a Caller,
    pub settings: &'a ClientIp,
    pub headers: &'a HeaderMap,
    /// Whether the upstream is to be told anything of the client.
    pub is_wanted: bool,
}

impl Forwarding<'_> {
    /// Whether the request's own header of this name may go on as it is.
    pub fn passes(&self, name: &HeaderName) -> bool {
        // A proxy would not spell it with `_` or `.`, but may have passed that spelling on.
        if name
            .as_str()
            .bytes()
            .any(|byte| matches!(byte, b'_' | b'.'))
        {
            let dashed = name.as_str().replace(['_', '.'], "-");
            return meaning(&dashed).is_none()
                && self.settings.header != *dashed
                && self.settings.header != name;
        }
        let believes_peer = self.is_wanted && self.caller.is_peer_trusted();
        match meaning(name.as_str()) {
            Some(Meaning::Own) => false,
            _ if name == FORWARDED => {
                believes_peer && self.is_forwarded_believed() && !self.has_unbelieved_host()
            }
            _ if name == self.settings.header => believes_peer,
            Some(Meaning::Address) => false,
            Some(Meaning::Place) => believes_peer && self.settings.trust_forwarded_host,
            Some(Meaning::Route) => believes_peer,
            None => true,
        }
    }

    /// Tells the upstream who the client is, and what it asked for. `prefix` is what the route
    /// strips.
    pub fn add(&self, fields: &mut HeaderBuf, authority: &[u8], prefix: &str) {
        let caller = self.caller;
        let trusted = caller.is_peer_trusted().then_some(self.headers);
        let mut chain = SmallVec::<[u8; 64]>::new();
        for line in trusted
            .iter()
            .flat_map(|headers| headers.get_all(&X_FORWARDED_FOR))
        {
            chain.extend_from_slice(line.as_bytes());
            chain.extend_from_slice(b", ");
        }
        push_address(&mut chain, caller.peer.ip);
        fields.add_spelled("X-Forwarded-For", &chain);

        let scheme = trusted
            .and_then(|headers| headers.get(&X_FORWARDED_PROTO))
            .map(HeaderValue::as_bytes);
        fields.add_spelled(
            "X-Forwarded-Proto",
            scheme.unwrap_or(caller.scheme.word().as_bytes()),
        );

        let places = trusted.filter(|_| self.settings.trust_forwarded_host);
        let stated = |name| places?.get(name).map(HeaderValue::as_bytes);
        let host = stated(&X_FORWARDED_HOST).unwrap_or(authority);
        if !host.is_empty() {
            fields.add_spelled("X-Forwarded-Host", host);
        }
        let outer = stated(&X_FORWARDED_PREFIX).unwrap_or_default();
        if !prefix.is_empty() {
            fields.add_chunks(
                "X-Forwarded-Prefix",
                &[outer.strip_suffix(b"/").unwrap_or(outer), prefix.as_bytes()],
            );
        } else if !outer.is_empty() {
            fields.add("X-Forwarded-Prefix", outer);
        }

        for name in trusted.iter().flat_map(|headers| headers.keys()) {
            if meaning(name.as_str()) == Some(Meaning::Address) && name != self.settings.header {
                fields.add_named(name, caller.ip.to_string().as_bytes());
            }
        }
        if trusted.is_some() && self.has_unbelieved_host() && self.is_forwarded_believed() {
            let hops = forwarded_header::without_host(self.headers);
            if !hops.is_empty() {
                fields.add("Forwarded", hops);
            }
        }
        fields.add_spelled("X-Request-Id", caller.request_id().as_bytes());
    }

    fn has_unbelieved_host(&self) -> bool {
        !self.settings.trust_forwarded_host
            && forwarded_header::elements(self.headers)
                .any(|element| forwarded_header::parameter(element, "host").is_some())
    }

    /// A proxy that names the client in another header may have passed on the client's own
    /// `Forwarded`.
    fn is_forwarded_believed(&self) -> bool {
        let first = forwarded_header::elements(self.headers)
            .rev()
            .find(|element| forwarded_header::parameter(element, "for").is_some());
        self.settings.header == FORWARDED
            || first.is_none_or(|element| forwarded_for(element) == Some(self.caller.ip))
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
