//! A request's line and headers, and the ways in which backends read them.

use http::header::{
    ACCESS_CONTROL_REQUEST_METHOD, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, COOKIE, ORIGIN,
    TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderName, HeaderValue};

/// The head of a request, as it arrived.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub method: &'a str,
    /// The path and query, undecoded.
    pub target: &'a [u8],
    /// The `Host` header or HTTP/2 authority. Empty if there is none.
    pub authority: &'a [u8],
    pub headers: &'a HeaderMap,
    /// The scheme of the client's own connection.
    pub scheme: Scheme,
    /// The port of the listener that has received it, or 0 if that is not known.
    pub port: u16,
    /// Whether a body follows that has an end worth waiting for, as a gRPC stream has not.
    pub is_upload: bool,
}

impl<'a> Head<'a> {
    /// Whether the client would take HTML, as a browser that navigates says.
    pub fn accepts_html(&self) -> bool {
        let accept = self.headers.get(http::header::ACCEPT);
        let mut kinds = accept
            .map_or(&[][..], |accept| accept.as_bytes())
            .windows(9);
        kinds.any(|kind| kind.eq_ignore_ascii_case(b"text/html"))
    }

    /// Whether it asks for a page, and not for an asset or for data.
    pub fn is_page(&self) -> bool {
        self.method == "GET" && self.accepts_html()
    }

    /// The target up to its query, undecoded.
    pub fn path(&self) -> &'a [u8] {
        &self.target[..memchr::memchr(b'?', self.target).unwrap_or(self.target.len())]
    }

    pub fn query(&self) -> &'a [u8] {
        self.target.get(self.path().len() + 1..).unwrap_or_default()
    }

    /// The body's `Content-Length`.
    pub fn declared_length(&self) -> Option<u64> {
        self.headers
            .get(CONTENT_LENGTH)?
            .to_str()
            .ok()?
            .parse()
            .ok()
    }

    /// The header's values, under any spelling that a backend may take for it.
    pub fn header(&self, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> {
        let same = self
            .headers
            .iter()
            .filter(move |(found, _)| is_same_header(found.as_str(), name.as_str()));
        same.map(|(_, value)| value.as_bytes())
    }

    /// The host without its port and final dot. Letter case is as it came.
    pub fn host(&self) -> &'a [u8] {
        let end = match self.authority.first() {
            Some(b'[') => memchr::memchr(b']', self.authority).map(|at| at + 1),
            _ => memchr::memchr(b':', self.authority),
        };
        let host = &self.authority[..end.unwrap_or(self.authority.len())];
        host.strip_suffix(b".").unwrap_or(host)
    }

    /// Whether the authority is a name or an address, and at most a port. An empty one is.
    pub fn has_valid_authority(&self) -> bool {
        let (host, rest) = self.authority.split_at(self.host().len());
        let is_host = match host {
            [b'[', address @ .., b']'] => address
                .iter()
                .all(|byte| byte.is_ascii_hexdigit() || matches!(byte, b':' | b'.')),
            name => name
                .iter()
                .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'_')),
        };
        is_host
            && match rest.strip_prefix(b".").unwrap_or(rest) {
                [b':', port @ ..] => port.iter().all(u8::is_ascii_digit),
                rest => rest.is_empty(),
            }
    }

    /// Whether a browser is asking permission for a cross-origin request. A real preflight has no
    /// credentials and no body.
    pub fn is_preflight(&self) -> bool {
        self.method == "OPTIONS"
            && [ORIGIN, ACCESS_CONTROL_REQUEST_METHOD]
                .iter()
                .all(|name| self.headers.contains_key(name))
            && ![AUTHORIZATION, COOKIE, TRANSFER_ENCODING]
                .iter()
                .any(|name| self.headers.contains_key(name))
            && self
                .headers
                .get(CONTENT_LENGTH)
                .is_none_or(|length| length == "0")
    }
}

/// CGI-style servers read `X_Name` as `X-Name`. Both names are in lower case.
fn is_same_header(one: &str, other: &str) -> bool {
    let dashed = |byte| if byte == b'_' { b'-' } else { byte };
    one.len() == other.len() && one.bytes().map(dashed).eq(other.bytes().map(dashed))
}

/// The comma-separated items of a header, over all its lines.
pub fn list_items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    headers.get_all(name).iter().flat_map(items_of)
}

/// The comma-separated items of one header line.
pub fn items_of(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    let items = line.as_bytes().split(|&byte| byte == b',');
    items.map(<[u8]>::trim_ascii)
}

/// The names in `Connection`, which are of headers that go no further than Weir.
pub fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    list_items(headers, CONNECTION)
}

/// Whether a client's own connection is encrypted.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Scheme {
    Http,
    Https,
}

impl Scheme {
    pub fn word(self) -> &'static str {
        self.into()
    }
}
