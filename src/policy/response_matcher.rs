//! What is read from an upstream's response to a login: whether it succeeded, and any ticket.

use std::fmt;

use http::{HeaderMap, HeaderName};
use serde::de::IgnoredAny;

use super::{Glob, Statuses, set_cookie};
use crate::limit::Time;
use crate::request::{MAX_BODY, json};
use crate::text::without_byte_order_mark;

/// The response that a forwarded request got: the upstream's, or Weir's own 502 or 504.
#[derive(Clone, Copy)]
pub struct UpstreamResponse<'a> {
    pub status: u16,
    pub headers: &'a HeaderMap,
    /// Its first 64 KiB, if they were wanted and could be read.
    pub body: Option<&'a [u8]>,
    pub aliases: &'a [GraphqlAlias],
    /// Whether repeating the request has shown that this response depended on its Basic credentials.
    pub needed_credentials: bool,
}

/// Where a GraphQL response has what is tested, given the aliases in its request.
pub struct GraphqlAlias {
    /// The path as the config has it.
    pub path: String,
    pub in_response: String,
}

/// A test of an upstream's response. All that is given must hold; within a field, any value will do.
#[derive(Clone, Debug, Default)]
pub struct ResponseTest {
    pub status: Option<Statuses>,
    pub headers: Vec<(HeaderName, Vec<Glob>)>,
    pub cookies: Vec<Glob>,
    pub body: Vec<Glob>,
    /// The patterns for each JSON path, such as `data.login.token`.
    pub json: Vec<(String, Vec<Glob>)>,
}

/// A place in a response that holds a ticket or a cost.
#[derive(Clone, Debug)]
pub enum ResponseField {
    Json(String),
    Cookie(String),
    Header(HeaderName),
}

impl<'a> UpstreamResponse<'a> {
    /// A response whose body is not looked at.
    pub fn new(status: u16, headers: &'a HeaderMap) -> UpstreamResponse<'a> {
        UpstreamResponse {
            status,
            headers,
            body: None,
            aliases: &[],
            needed_credentials: false,
        }
    }

    /// The values at `path`. There are none unless the body is JSON, since a page could quote some
    /// that the client has written.
    fn json(&self, path: &str) -> Vec<Vec<u8>> {
        let body = self.body.unwrap_or_default();
        let is_cut = body.len() >= MAX_BODY;
        let body = without_byte_order_mark(body);
        if serde_json::from_slice::<IgnoredAny>(body)
            .is_err_and(|error| !(error.is_eof() && is_cut))
        {
            return Vec::new();
        }
        let alias = self.aliases.iter().find(|alias| alias.path == path);
        json::values_at(body, alias.map_or(path, |alias| &alias.in_response))
    }
}

fn is_blank(value: &[u8]) -> bool {
    matches!(value, b"" | b"null")
}

impl ResponseTest {
    pub fn needs_only_status(&self) -> bool {
        self.headers.is_empty()
            && self.cookies.is_empty()
            && self.body.is_empty()
            && self.json.is_empty()
    }

    pub(super) fn holds(&self, response: &UpstreamResponse<'_>, now: Time) -> bool {
        let any = |globs: &[Glob], text: &[u8]| globs.iter().any(|glob| glob.matches(text));
        let has_header = |(name, globs): &(HeaderName, Vec<Glob>)| {
            response
                .headers
                .get_all(name)
                .iter()
                .any(|value| any(globs, value.as_bytes()))
        };
        // A wildcard stands for some value, and not for the lack of one.
        let fits = |glob: &Glob, value: &[u8]| {
            glob.matches(value) && !(is_blank(value) && glob.as_str().contains('*'))
        };
        let has_member = |(path, globs): &(String, Vec<Glob>)| {
            response
                .json(path)
                .iter()
                .any(|value| globs.iter().any(|glob| fits(glob, value)))
        };
        let has_cookie = || {
            set_cookie::live(response.headers, now)
                .iter()
                .any(|(name, _)| any(&self.cookies, name.as_bytes()))
        };
        self.status
            .as_ref()
            .is_none_or(|statuses| statuses.contains(response.status))
            && self.headers.iter().all(has_header)
            && (self.cookies.is_empty() || has_cookie())
            && (self.body.is_empty()
                || response
                    .body
                    .is_some_and(|body| any(&self.body, body.trim_ascii())))
            && self.json.iter().all(has_member)
    }
}

impl ResponseField {
    /// The ticket, as a request will bring it back.
    pub fn find(&self, response: &UpstreamResponse<'_>, now: Time) -> Option<Vec<u8>> {
        let value = match self {
            ResponseField::Json(path) => response.json(path).into_iter().next()?,
            ResponseField::Header(name) => response.headers.get(name)?.as_bytes().to_vec(),
            ResponseField::Cookie(wanted) => {
                let (_, value) = set_cookie::live(response.headers, now)
                    .into_iter()
                    .find(|(name, _)| name == wanted)?;
                percent_encoding::percent_decode_str(value.trim_matches('"')).collect()
            }
        };
        Some(value).filter(|value| !is_blank(value))
    }
}

impl fmt::Display for ResponseField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ResponseField::Json(path) => write!(f, "json.{path}"),
            ResponseField::Cookie(name) => write!(f, "cookie.{name}"),
            ResponseField::Header(name) => write!(f, "header.{name}"),
        }
    }
}
