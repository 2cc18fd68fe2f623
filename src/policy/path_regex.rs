//! `path_regex`: a regular expression over a cleaned path.

use std::ops::Range;

use regex::bytes::{Regex, RegexBuilder};

use crate::request::{CleanPath, RawPath};

/// The largest compiled expression, in bytes. With the path's length, it bounds the time of a match.
const MAX_SIZE: usize = 256 << 10;

/// It runs in linear time, on bytes, so that no odd character can hide from `.`.
#[derive(Clone, Debug)]
pub struct PathRegex(Regex);

impl PathRegex {
    /// The error is what is wrong with `text`.
    pub fn parse(text: &str) -> Result<PathRegex, String> {
        let built = RegexBuilder::new(text)
            .unicode(false)
            .case_insensitive(true)
            .dot_matches_new_line(true)
            .size_limit(MAX_SIZE)
            .build();
        built.map(PathRegex).map_err(|error| {
            // The lines before the last quote the expression.
            let whole = error.to_string();
            let cause = whole.lines().last().unwrap_or_default();
            cause.trim_start_matches("error: ").to_owned()
        })
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    pub fn has_group(&self, name: &str) -> bool {
        self.0.capture_names().any(|group| group == Some(name))
    }

    /// `raw` is the path as the client wrote it. If that ends in a slash, the cleaned path is
    /// tried with one too, so that `^/admin/` matches `/admin/`.
    pub fn matches(&self, path: &CleanPath, raw: &[u8]) -> bool {
        let clean = path.as_bytes();
        if !clean.is_empty() && self.0.is_match(clean) {
            return true;
        }
        let has_final_slash = clean.is_empty() || raw.ends_with(b"/");
        has_final_slash && self.0.is_match(&[clean, b"/"].concat())
    }

    /// The cleaned text of a named group.
    pub(super) fn group<'a>(&self, name: &str, path: &'a CleanPath) -> Option<&'a [u8]> {
        let clean = path.as_bytes();
        let slashed = || self.find(name, &[clean, b"/"].concat());
        let found = self.find(name, clean).or_else(slashed)?;
        clean.get(found.start..found.end.min(clean.len()))
    }

    /// The client's own bytes for a named group.
    pub(super) fn spelled_group<'a>(&self, name: &str, path: &RawPath<'a>) -> Option<&'a [u8]> {
        let mut found = None;
        if path.has_final_slash() {
            found = self.find(name, &[path.clean(), b"/"].concat());
        }
        found
            .or_else(|| self.find(name, path.clean()))
            .map(|found| path.part(found))
    }

    fn find(&self, name: &str, text: &[u8]) -> Option<Range<usize>> {
        Some(self.0.captures(text)?.name(name)?.range())
    }
}
