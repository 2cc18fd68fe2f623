//! Fields in a request's body.
//!
//! Backends differ in how they choose a parser, so a field is sought under every reading that one
//! of them could take, whatever the `Content-Type` says. Values that disagree make the request
//! ambiguous.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, TRANSFER_ENCODING};
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::source::{decode, pairs};
use super::{Invalid, Request, Source, Values, fold};

/// The largest body that is read for a decision, in bytes.
pub const MAX_BODY: usize = 64 * 1024;

/// A whole body that Weir can read.
#[derive(Debug, Default)]
pub struct Body {
    bytes: Bytes,
    /// The named parts of a multipart body.
    parts: Vec<(String, Bytes)>,
}

impl Body {
    /// Refuses encodings that would hide a field. Needs only the head, so it can run before the
    /// body is read.
    pub fn check_encoding(headers: &HeaderMap) -> Result<(), Invalid> {
        let only = |name, plain: &[u8]| {
            headers
                .get_all(name)
                .iter()
                .all(|v| v.as_bytes().eq_ignore_ascii_case(plain))
        };
        if !only(CONTENT_ENCODING, b"identity") || !only(TRANSFER_ENCODING, b"chunked") {
            return Err(Invalid::new(415, "a compressed body is not accepted here"));
        }
        let mut types = headers.get_all(CONTENT_TYPE).iter();
        let first = types.next();
        if types.any(|other| Some(other) != first) {
            return Err(Source::Header(CONTENT_TYPE).ambiguous());
        }
        first.map_or(Ok(()), |content_type| {
            check_charset(content_type.as_bytes())
        })
    }

    pub fn too_large() -> Invalid {
        Invalid::new(413, "the body is over 64 KiB")
    }

    pub fn parse(headers: &HeaderMap, bytes: Bytes) -> Result<Body, Invalid> {
        Body::check_encoding(headers)?;
        // Some JSON parsers detect UTF-16 and UTF-32 unprompted, by a byte order mark or by the
        // zero bytes.
        if bytes.starts_with(b"\xff\xfe")
            || bytes.starts_with(b"\xfe\xff")
            || bytes.iter().take(4).any(|&b| b == 0)
        {
            return Err(unreadable_charset());
        }
        let content_type = headers
            .get(CONTENT_TYPE)
            .map(|value| String::from_utf8_lossy(value.as_bytes()));
        let parts = match content_type {
            Some(claim)
                if claim
                    .trim_start()
                    .to_ascii_lowercase()
                    .starts_with("multipart/") =>
            {
                multipart(&claim, bytes.clone())
                    .now_or_never()
                    .unwrap_or_else(|| Err(malformed("multipart")))?
            }
            _ => Vec::new(),
        };
        Ok(Body { bytes, parts })
    }
}

/// The values of a `form.` or `json.` source, in the query and the body.
pub(super) fn values<'a>(
    source: &Source,
    request: &Request<'a>,
    flags: bool,
) -> Result<Values<'a>, Invalid> {
    let path: Vec<String> = match source {
        Source::Json(path) => path.iter().map(|name| fold(name.as_bytes())).collect(),
        Source::Form(name) => form_path(name.as_bytes()),
        _ => Vec::new(),
    };
    let mut search = Search {
        source,
        path: &path,
        flat: flatten(&path),
        flags,
        found: Values::new(),
    };
    search.url_encoded(request.head.query())?;
    if let Some(body) = request.body {
        search.url_encoded(&body.bytes)?;
        for (name, value) in &body.parts {
            if search.is_named(name.as_bytes())? {
                search.found.push(Cow::Borrowed(value));
            }
        }
        let claim = request
            .head
            .headers
            .get(CONTENT_TYPE)
            .map(|value| value.as_bytes().to_ascii_lowercase());
        search.json(
            &body.bytes,
            claim.is_some_and(|claim| memchr::memmem::find(&claim, b"json").is_some()),
        )?;
    }
    Ok(search.found)
}

struct Search<'s, 'a> {
    source: &'s Source,
    /// Folded member names, outermost first.
    path: &'s [String],
    flat: String,
    /// Whether `true` and `false` are values.
    flags: bool,
    found: Values<'a>,
}

impl<'a> Search<'_, 'a> {
    fn url_encoded(&mut self, text: &'a [u8]) -> Result<(), Invalid> {
        let readings: &[&[u8]] = if text.contains(&b';') {
            &[b"&", b"&;"]
        } else {
            &[b"&"]
        };
        for separators in readings {
            for (name, value) in pairs(text, separators) {
                if self.is_named(&name)? {
                    self.found.push(decode(value));
                }
            }
        }
        Ok(())
    }

    /// Whether a form field's name is the one sought. `name[]` and `name[x]` make it a list or a
    /// map, which is refused.
    fn is_named(&self, name: &[u8]) -> Result<bool, Invalid> {
        // PHP ends a name at a zero byte.
        let name = &name[..memchr::memchr(0, name).unwrap_or(name.len())];
        let path = form_path(name);
        if (path.len() > self.path.len() && path.starts_with(self.path))
            || (path == self.path && name.ends_with(b"[]"))
        {
            return Err(self.not_text());
        }
        // PHP also reads a space inside a name as `_`.
        let spaced = || {
            name.trim_ascii()
                .iter()
                .map(|&byte| if byte == b' ' { b'_' } else { byte })
                .collect::<Vec<_>>()
        };
        Ok(flatten(&path) == self.flat
            || (name.contains(&b' ') && flatten(&form_path(&spaced())) == self.flat))
    }

    fn json(&mut self, body: &[u8], claimed: bool) -> Result<(), Invalid> {
        let text = body
            .strip_prefix(b"\xef\xbb\xbf")
            .unwrap_or(body)
            .trim_ascii();
        if !text.starts_with(b"{") {
            // A lenient parser may find an object after a comment, where Weir finds none.
            let unreadable =
                claimed && !text.is_empty() && serde_json::from_slice::<IgnoredAny>(text).is_err();
            return if unreadable {
                Err(malformed("JSON"))
            } else {
                Ok(())
            };
        }
        let mut members = Vec::new();
        let mut parser = serde_json::Deserializer::from_slice(text);
        let walk = Members {
            path: self.path,
            found: &mut members,
        };
        walk.deserialize(&mut parser)
            .and_then(|()| parser.end())
            .map_err(|_| malformed("JSON"))?;
        for member in members {
            self.found.push(Cow::Owned(match member {
                serde_json::Value::String(text) => text.into_bytes(),
                serde_json::Value::Number(number) => number_text(&number).into_bytes(),
                serde_json::Value::Null => Vec::new(),
                serde_json::Value::Bool(flag) if self.flags => flag.to_string().into_bytes(),
                _ => return Err(self.not_text()),
            }));
        }
        Ok(())
    }

    fn not_text(&self) -> Invalid {
        Invalid::new(400, format!("{} must be a string or a number", self.source))
    }
}

/// `7`, `7.0` and `7e0` are one number.
fn number_text(number: &serde_json::Number) -> String {
    number
        .as_f64()
        .filter(|_| number.is_f64())
        .map_or_else(|| number.to_string(), |float| float.to_string())
}

/// `user[email]` and `user.email` both name `email` inside `user`.
fn form_path(name: &[u8]) -> Vec<String> {
    name.split(|byte| b"[].".contains(byte))
        .map(fold)
        .filter(|part| !part.is_empty())
        .collect()
}

/// PHP reads `.` and an unclosed `[` in a name as `_`.
fn flatten(path: &[String]) -> String {
    path.join("_")
}

/// Collects every value at a path. A JSON map type would keep only the last of two equal member
/// names.
struct Members<'s> {
    path: &'s [String],
    found: &'s mut Vec<serde_json::Value>,
}

impl<'de> DeserializeSeed<'de> for Members<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Members<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            match self.path {
                [last] if *last == fold(name.as_bytes()) => self.found.push(map.next_value()?),
                [next, path @ ..] if *next == fold(name.as_bytes()) => {
                    let inner: &serde_json::value::RawValue = map.next_value()?;
                    if inner.get().starts_with('{') {
                        let walk = Members {
                            path,
                            found: self.found,
                        };
                        walk.deserialize(inner).map_err(serde::de::Error::custom)?;
                    }
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

/// Never waits: the whole body is at hand.
async fn multipart(content_type: &str, bytes: Bytes) -> Result<Vec<(String, Bytes)>, Invalid> {
    let broken = |_| malformed("multipart");
    if count(content_type.as_bytes(), b"boundary=") + count(content_type.as_bytes(), b"boundary*")
        != 1
    {
        return Err(malformed("multipart"));
    }
    let boundary = multer::parse_boundary(content_type).map_err(broken)?;
    let dispositions = count(&bytes, b"content-disposition");
    let stream = futures_util::stream::iter([Ok::<_, std::convert::Infallible>(bytes)]);
    let mut reader = multer::Multipart::new(stream, boundary);
    let mut parts = Vec::new();
    while let Some(field) = reader.next_field().await.map_err(broken)? {
        let header = |name: &str| {
            field
                .headers()
                .get(name)
                .map_or(&[][..], |value| value.as_bytes())
        };
        let transfer = header("content-transfer-encoding").to_ascii_lowercase();
        if !matches!(&transfer[..], b"" | b"7bit" | b"8bit" | b"binary") {
            return Err(Invalid::new(
                415,
                "an encoded multipart field is not accepted here",
            ));
        }
        check_charset(header("content-type"))?;
        let disposition: Vec<u8> = header("content-disposition")
            .iter()
            .copied()
            .filter(|&b| b > b' ')
            .collect();
        if count(&disposition, b";name") != 1 || disposition.contains(&b'\\') {
            return Err(malformed("multipart"));
        }
        let name = field
            .name()
            .ok_or_else(|| malformed("multipart"))?
            .to_owned();
        let value = field.bytes().await.map_err(broken)?;
        if name == "_charset_" {
            check_charset(&[b"charset=", &value[..]].concat())?;
        }
        parts.push((name, value));
    }
    // Parsers disagree about bare line feeds, preambles and epilogues. A part that this one passed
    // over shows here.
    if parts.len() == dispositions {
        Ok(parts)
    } else {
        Err(malformed("multipart"))
    }
}

/// Allows only character sets in which ASCII is itself.
fn check_charset(content_type: &[u8]) -> Result<(), Invalid> {
    let text = String::from_utf8_lossy(content_type).to_ascii_lowercase();
    let mut charsets = text
        .split(';')
        .filter_map(|parameter| parameter.trim().strip_prefix("charset"));
    let plain = charsets.all(|charset| {
        matches!(
            charset.trim_matches(['=', '"', ' ']),
            "utf-8" | "utf8" | "us-ascii" | "iso-8859-1" | "windows-1252"
        )
    });
    if plain {
        Ok(())
    } else {
        Err(unreadable_charset())
    }
}

fn count(text: &[u8], lower_case_word: &[u8]) -> usize {
    memchr::memmem::find_iter(&text.to_ascii_lowercase(), lower_case_word).count()
}

fn unreadable_charset() -> Invalid {
    Invalid::new(415, "the body must be in UTF-8")
}

fn malformed(format: &str) -> Invalid {
    Invalid::new(400, format!("the body is not well-formed {format}"))
}
