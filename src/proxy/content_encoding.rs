//! Whether a response is compressed, with what, and what its head must then say.

use http::header::{ACCEPT_ENCODING, CACHE_CONTROL, IF_NONE_MATCH};
use http::{HeaderMap, StatusCode, Version};
use pingora::http::RequestHeader;

use crate::request::list_items;
use crate::static_files::Precompressed;
use crate::wire::{Framing, HeaderBuf};

/// A smaller body is not worth compressing, in bytes.
pub const LEAST: u64 = 1_024;

/// In Weir's order of preference.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Coding {
    Zstd,
    Br,
    Gzip,
}

impl Coding {
    /// The one that the client likes best (RFC 9110, section 12.5.3). `None` if that is none.
    pub fn wanted_by(request: &RequestHeader) -> Option<Coding> {
        let headers = &request.headers;
        let forbids = list_items(headers, CACHE_CONTROL)
            .any(|item| item.eq_ignore_ascii_case(b"no-transform"));
        // It has no chunks, so the response's end could not be told from a failure.
        if request.version == Version::HTTP_10 || forbids {
            return None;
        }
        let any = weight(headers, "*");
        let mut best = None;
        let mut best_weight = 0.0;
        for &coding in <Coding as strum::VariantArray>::VARIANTS {
            let weight = weight(headers, coding.into()).or(any).unwrap_or(0.0);
            if weight > best_weight {
                (best, best_weight) = (Some(coding), weight);
            }
        }
        best.filter(|_| weight(headers, "identity").is_none_or(|plain| plain <= best_weight))
    }

    /// Makes `fields` those of the compressed body. `version` is the client's.
    pub fn announce(self, fields: &mut HeaderBuf, version: Version) {
        // The upstream may have said `Content-Encoding: identity`.
        fields.remove(&["accept-ranges", "content-encoding"]);
        fields.add("Content-Encoding", <&str>::from(self));
        weaken_tag(fields);
        fields.framing = match version {
            Version::HTTP_11 => Framing::chunked(),
            _ => Framing::default(),
        };
    }
}

/// The precompressed copies of a file that a request accepts, the best first.
pub fn accepted_precompressed(headers: &HeaderMap) -> Vec<Precompressed> {
    let weight_of = |variant: &Precompressed| {
        weight(headers, variant.coding)
            .or_else(|| weight(headers, "*"))
            .unwrap_or(0.0)
    };
    let mut accepted: Vec<Precompressed> = Precompressed::ALL
        .into_iter()
        .filter(|variant| weight_of(variant) > 0.0)
        .collect();
    accepted.sort_by(|one, other| weight_of(other).total_cmp(&weight_of(one)));
    accepted
}

/// The `q` that `Accept-Encoding` gives `name`, if it names it.
fn weight(headers: &HeaderMap, name: &str) -> Option<f32> {
    list_items(headers, ACCEPT_ENCODING).find_map(|item| {
        let item = std::str::from_utf8(item).ok()?;
        let (coding, parameter) = item.split_once(';').unwrap_or((item, "q=1"));
        if !coding.trim().eq_ignore_ascii_case(name) {
            return None;
        }
        let (_, number) = parameter.split_once('=')?;
        Some(number.trim().parse().unwrap_or(0.0))
    })
}

/// Whether a response with this head may be compressed, if it is large enough.
pub fn is_compressible(status: StatusCode, fields: &HeaderBuf) -> bool {
    let has = |name| fields.values(name).next().is_some();
    let says = |name, word: &str| {
        let mut items = fields
            .values(name)
            .flat_map(|line| line.split(|&byte| byte == b','));
        items.any(|item| item.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
    };
    let has_digest = ["content-md5", "digest", "content-digest", "repr-digest"]
        .into_iter()
        .any(has);
    let is_whole = !matches!(status.as_u16(), ..200 | 204..=206) && !has("content-range");
    // A 304 need not repeat the type.
    let is_text = fields
        .values("content-type")
        .next()
        .map_or(status == StatusCode::NOT_MODIFIED, is_text);
    is_text
        && is_whole
        && !is_encoded(fields)
        && !has_digest
        && !says("cache-control", "no-transform")
        && !says("x-accel-buffering", "no")
}

pub fn is_encoded(fields: &HeaderBuf) -> bool {
    fields
        .values("content-encoding")
        .any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
        || fields
            .framing
            .coding_names()
            .any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
}

/// Types that are streams by nature are not counted as text.
fn is_text(content_type: &[u8]) -> bool {
    let whole = String::from_utf8_lossy(content_type).to_ascii_lowercase();
    let kind = whole.split(';').next().unwrap_or_default().trim();
    if kind.contains("stream") || kind.contains("grpc") || kind.contains("connect+") {
        return false;
    }
    kind.starts_with("text/")
        || kind.ends_with("+json")
        || kind.ends_with("+xml")
        || matches!(
            kind.strip_prefix("application/"),
            Some("json" | "javascript" | "x-javascript" | "xml" | "yaml" | "wasm")
        )
}

/// Tells caches that the response depends on `Accept-Encoding`.
pub fn vary(fields: &mut HeaderBuf) {
    let mut names = fields
        .values("vary")
        .flat_map(|line| line.split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii);
    let is_said = names.any(|name| name == b"*" || name.eq_ignore_ascii_case(b"accept-encoding"));
    drop(names);
    if !is_said {
        fields.add("Vary", "Accept-Encoding");
    }
}

/// A 304 must have the tag of the copy that the client has, which is weak if it was compressed.
pub fn confirm_copy(fields: &mut HeaderBuf, request: &RequestHeader) {
    let is_weak_copy = fields.values("etag").next().is_some_and(|tag| {
        list_items(&request.headers, IF_NONE_MATCH)
            .any(|copy| copy.strip_prefix(b"W/") == Some(tag))
    });
    if is_weak_copy {
        weaken_tag(fields);
        fields.framing = Framing::default();
    }
}

/// A strong tag promises the very same bytes.
fn weaken_tag(fields: &mut HeaderBuf) {
    let strong = fields
        .values("etag")
        .next()
        .filter(|tag| !tag.starts_with(b"W/"))
        .map(<[u8]>::to_vec);
    if let Some(tag) = strong {
        fields.remove(&["etag"]);
        fields.add_chunks("ETag", &[b"W/", &tag]);
    }
}
