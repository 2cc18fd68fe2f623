//! Finds a field in a request's query and body.
//!
//! Backends differ in how they choose a parser, so a field is sought under every reading that one
//! of them could take, whatever the `Content-Type` says. Values that disagree make the request
//! ambiguous.

use std::borrow::Cow;
use std::fmt;

use http::header::CONTENT_TYPE;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::body::malformed;
use super::json_path::batch_size;
pub(super) use super::json_path::members;
use super::name_folding::{as_text, fold_unicode, fold_up_to};
use super::urlencoded::{decode, pairs};
use super::{Invalid, Request, Values, fold};
use crate::text::without_byte_order_mark;

/// What a field is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// To count by.
    Key,
    /// To be tested by `except`. JSON's `true` and `false` then read as text.
    Exception,
    /// The same, for `when`.
    Condition,
    /// As a login's name or password.
    Credential,
}

impl Purpose {
    /// Whether a field is also sought under the prefixes that ASP.NET (`model.Email`) and Spring
    /// (`!email`) accept. That may only ever make a request count.
    fn takes_prefixes(self) -> bool {
        matches!(self, Purpose::Condition | Purpose::Credential)
    }
}

/// A field that is to be found.
pub(super) struct FieldQuery<'s> {
    /// Names it in errors.
    field: &'s dyn fmt::Display,
    /// Folded member names, outermost first.
    path: &'s [String],
    flat: String,
    purpose: Purpose,
}

/// The values in all places.
pub(super) fn values<'a>(
    sought: &FieldQuery<'_>,
    request: &Request<'a>,
) -> Result<Values<'a>, Invalid> {
    let mut found = in_forms(sought, request)?;
    let Some(body) = request.body else {
        return Ok(found);
    };
    let text = without_mark(&body.bytes);
    let is_json = text.starts_with(b"{") || serde_json::from_slice::<IgnoredAny>(text).is_ok();
    if is_json {
        found.extend(in_json(sought, text)?);
    } else if !text.is_empty() && claims_json(request) {
        // A lenient parser may find an object after a comment, where Weir finds none.
        return Err(malformed("JSON"));
    }
    Ok(found)
}

/// Whether the body is a JSON list of several requests.
pub(super) fn is_batch(request: &Request<'_>) -> bool {
    request
        .body
        .is_some_and(|body| batch_size(without_mark(&body.bytes)) > Some(1))
}

fn claims_json(request: &Request<'_>) -> bool {
    let claim = request
        .head
        .headers
        .get(CONTENT_TYPE)
        .map(|value| value.as_bytes().to_ascii_lowercase());
    claim.is_some_and(|claim| memchr::memmem::find(&claim, b"json").is_some())
}

/// The text without a byte order mark, and without white space at either end.
pub(super) fn without_mark(text: &[u8]) -> &[u8] {
    without_byte_order_mark(text).trim_ascii()
}

/// The values in the query, and in the body as a form.
pub(super) fn in_forms<'a>(
    sought: &FieldQuery<'_>,
    request: &Request<'a>,
) -> Result<Values<'a>, Invalid> {
    let mut found = Values::new();
    sought.url_encoded(request.head.query(), &mut found)?;
    if let Some(body) = request.body {
        sought.url_encoded(&body.bytes, &mut found)?;
        for (name, value) in &body.parts {
            if sought.is_named(name.as_bytes())? {
                found.push(Cow::Borrowed(value));
            }
        }
    }
    Ok(found)
}

/// In a batch, an empty value stands for the items that lack the field.
pub(super) fn in_json<'a>(sought: &FieldQuery<'_>, json: &[u8]) -> Result<Values<'a>, Invalid> {
    let mut found = Values::new();
    for member in members(json, sought.path)? {
        found.push(Cow::Owned(
            match serde_json::from_str(member.get()).map_err(|_| malformed("JSON"))? {
                Value::String(text) => text.into_bytes(),
                Value::Number(number) => number_text(&number).into_bytes(),
                Value::Null => Vec::new(),
                Value::Bool(flag)
                    if matches!(sought.purpose, Purpose::Exception | Purpose::Condition) =>
                {
                    flag.to_string().into_bytes()
                }
                _ => return Err(sought.not_text()),
            },
        ));
    }
    if !found.is_empty() && batch_size(json) > Some(found.len()) {
        found.push(Cow::Borrowed(b""));
    }
    Ok(found)
}

impl<'s> FieldQuery<'s> {
    pub fn new(
        field: &'s dyn fmt::Display,
        path: &'s [String],
        purpose: Purpose,
    ) -> FieldQuery<'s> {
        FieldQuery {
            field,
            path,
            flat: flatten(path),
            purpose,
        }
    }

    pub fn strictly(field: &'s dyn fmt::Display, path: &'s [String]) -> FieldQuery<'s> {
        FieldQuery::new(field, path, Purpose::Key)
    }

    fn url_encoded<'a>(&self, text: &'a [u8], found: &mut Values<'a>) -> Result<(), Invalid> {
        let readings: &[&[u8]] = if text.contains(&b';') {
            &[b"&", b"&;"]
        } else {
            &[b"&"]
        };
        for separators in readings {
            for (name, value) in pairs(text, separators) {
                if self.is_named(&name)? {
                    found.push(decode(value));
                }
            }
        }
        Ok(())
    }

    pub fn is_named(&self, name: &[u8]) -> Result<bool, Invalid> {
        if self.is_spelled(name)? {
            return Ok(true);
        }
        let Some(dot) = memchr::memchr(b'.', name).filter(|_| self.purpose.takes_prefixes()) else {
            return Ok(false);
        };
        match self.is_spelled(&name[dot + 1..]) {
            // A list of that name in another object is no reason to refuse an ordinary form.
            Err(_) if self.purpose == Purpose::Condition => Ok(false),
            found => found,
        }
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
        let name = as_text(name);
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
    fn is_spelled(&self, name: &[u8]) -> Result<bool, Invalid> {
        // PHP ends a name at a zero byte.
        let mut name = &name[..memchr::memchr(0, name).unwrap_or(name.len())];
        if self.purpose.takes_prefixes() {
            name = name.strip_prefix(b"!").unwrap_or(name);
        }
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

    fn not_text(&self) -> Invalid {
        Invalid::new(400, format!("{} must be a string or a number", self.field))
    }
}

/// `7`, `7.0` and `7e0` are one number.
pub(super) fn number_text(number: &serde_json::Number) -> String {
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
