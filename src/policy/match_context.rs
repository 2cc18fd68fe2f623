//! All that a condition or a key may look at.

use super::{Identity, PathPattern, PathRegex};
use crate::request::{CleanPath, Fold, Request};

/// A request, with what has been learnt about it so far.
#[derive(Clone, Copy)]
pub struct MatchContext<'a> {
    pub request: Request<'a>,
    pub identity: &'a Identity<'a>,
    pub route: Option<MatchedRoute<'a>>,
    pub attempt: Option<&'a Attempt>,
}

/// The route that a request takes, as far as conditions and keys see it.
#[derive(Clone, Copy)]
pub struct MatchedRoute<'a> {
    pub name: &'a str,
    pub patterns: &'a [PathPattern],
    pub regexes: &'a [PathRegex],
    /// A login also matches with a format suffix, as `/login.json`.
    pub is_login: bool,
    /// The reading of the request's path that matched.
    pub path: &'a CleanPath,
}

impl<'a> MatchedRoute<'a> {
    /// What `path` stands for, if the route matches it only without its format suffix.
    pub(super) fn without_suffix(&self, path: &CleanPath) -> Option<CleanPath> {
        if !self.is_login || self.patterns.iter().any(|pattern| pattern.matches(path)) {
            return None;
        }
        path.without_suffix()
    }

    /// The segments of the path that stand where the route has a `{name}`.
    pub(super) fn params(&self) -> Vec<&'a [u8]> {
        let pattern = self
            .patterns
            .iter()
            .find(|pattern| pattern.matches(self.path));
        pattern
            .map(|pattern| pattern.params(self.path).collect())
            .unwrap_or_default()
    }

    /// The one of the route's paths that matches.
    pub(super) fn pattern(&self) -> Option<&'a PathPattern> {
        let bare = self.without_suffix(self.path);
        let path = bare.as_ref().unwrap_or(self.path);
        self.patterns.iter().find(|pattern| pattern.matches(path))
    }

    /// The part of the path that stands where the route has `{name}`, or a group of that name.
    pub fn param(&self, name: &str) -> Option<&'a [u8]> {
        match self.pattern()?.position(name) {
            Some(position) => self.path.segments().nth(position),
            None => self
                .regexes
                .iter()
                .find_map(|regex| regex.group(name, self.path)),
        }
    }
}

/// The account that a request names.
#[derive(Clone)]
pub struct Attempt {
    pub spelling: Vec<u8>,
    pub folded: String,
    /// The known client whose budget is being tried.
    pub known_as: Option<[u8; 8]>,
}

impl Attempt {
    pub fn new(spelling: &[u8], fold: Fold) -> Attempt {
        Attempt {
            spelling: spelling.to_vec(),
            folded: fold.apply(spelling),
            known_as: None,
        }
    }
}
