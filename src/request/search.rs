//! Finds a field in a request's query and body.
//!
//! Backends differ in how they choose a parser, so a field is sought under every reading that one
//! of them could take, whatever the `Content-Type` says. Values that disagree make the request
//! ambiguous.

use std::borrow::Cow;
use std::fmt;

use http::header::CONTENT_TYPE;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::body::malformed;
use super::fold::{fold_unicode, fold_up_to};
use super::pairs::{decode, pairs};
use super::{Invalid, Request, Values, fold};

/// How JSON's `true` and `false` are read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flags {
    AsText,
    Refused,
}

/// The values of the field at `path`, which is folded member names. `field` names it in errors.
pub(super) fn values<'a>(
    field: &dyn fmt::Display,
    path: &[String],
    request: &Request<'a>,
    flags: Flags,
) -> Result<Values<'a>, Invalid> {
    let mut search = Search {
        field,
        path,
        flat: flatten(path),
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
        let claims_json =
            claim.is_some_and(|claim| memchr::memmem::find(&claim, b"json").is_some());
        search.json(&body.bytes, claims_json)?;
    }
    Ok(search.found)
}

struct Search<'s, 'a> {
    field: &'s dyn fmt::Display,
    /// Folded member names, outermost first.
    path: &'s [String],
    flat: String,
    flags: Flags,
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

    /// Whether a name starts as the one sought does. That rules nearly all others out, with nothing
    /// allocated.
    fn may_be_named(&self, name: &[u8]) -> bool {
        let mut wanted = self.flat.chars().filter(char::is_ascii_alphanumeric);
        if name.is_ascii() {
            let mut letters = name.iter().filter(|byte| byte.is_ascii_alphanumeric());
            return wanted
                .all(|wanted| letters.next().map(u8::to_ascii_lowercase) == Some(wanted as u8));
        }
        let name = String::from_utf8_lossy(name);
        let first = fold_unicode(&name).find(|letter| letter.is_alphanumeric());
        first == self.flat.chars().find(|letter| letter.is_alphanumeric())
    }

    /// As [`form_path`], but only as far as it takes to tell the name from the one sought.
    fn path_of(&self, name: &[u8]) -> Vec<String> {
        let most = self.flat.len() + 1;
        let parts = name.split(is_nesting).map(|part| fold_up_to(part, most));
        parts.filter(|part| !part.is_empty()).take(most).collect()
    }

    /// Whether a form field's name is the one sought. `name[]` and `name[x]` make it a list or a
    /// map, which is refused.
    fn is_named(&self, name: &[u8]) -> Result<bool, Invalid> {
        // PHP ends a name at a zero byte.
        let name = &name[..memchr::memchr(0, name).unwrap_or(name.len())];
        if !self.may_be_named(name) {
            return Ok(false);
        }
        let path = self.path_of(name);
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
            || (name.contains(&b' ') && flatten(&self.path_of(&spaced())) == self.flat))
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
                serde_json::Value::Bool(flag) if self.flags == Flags::AsText => {
                    flag.to_string().into_bytes()
                }
                _ => return Err(self.not_text()),
            }));
        }
        Ok(())
    }

    fn not_text(&self) -> Invalid {
        Invalid::new(400, format!("{} must be a string or a number", self.field))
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
pub(super) fn form_path(name: &[u8]) -> Vec<String> {
    name.split(is_nesting)
        .map(fold)
        .filter(|part| !part.is_empty())
        .collect()
}

fn is_nesting(byte: &u8) -> bool {
    b"[].".contains(byte)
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
            let folds_to =
                |wanted: &String| *wanted == fold_up_to(name.as_bytes(), wanted.len() + 1);
            match self.path {
                [last] if folds_to(last) => self.found.push(map.next_value()?),
                [next, path @ ..] if folds_to(next) => {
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
