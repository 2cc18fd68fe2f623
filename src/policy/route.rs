//! A route as the file declares it.

use std::sync::Arc;

use super::{
    ChallengeMode, Files, Llm, Login, MatchContext, MatchedRoute, PathPattern, PathRegex, Prefix,
    Reply, ResponseField, RouteOptions, Scope, Template, Test,
};
use crate::request::{CleanPath, Invalid};

#[derive(Debug)]
pub struct Route {
    pub name: String,
    /// Never empty: a route without `path` has `/*`.
    pub paths: Vec<PathPattern>,
    /// Unless it is empty, one of these must match as well.
    pub regexes: Vec<PathRegex>,
    /// The `host` and `methods` fields.
    pub tests: Vec<Test>,
    pub scope: Scope,
    pub action: Action,
    /// A route that forwards may have these too, and then looks among them first.
    pub files: Option<Arc<Files>>,
    /// The index of the policy's [`Auth`](super::Auth) by which its clients must sign in.
    pub auth: Option<usize>,
    pub options: RouteOptions,
    pub strip_prefix: Option<Prefix>,
    pub rewrite: Option<Template>,
    /// The protocols, beside WebSocket, to which a connection may change.
    pub upgrades: Vec<String>,
    pub dot_dot: DotDot,
    pub cost: Cost,
    pub llm: Option<Arc<Llm>>,
    pub exempt: bool,
    pub require_auth: bool,
    /// The route's own mode, in place of `visitors.challenge`.
    pub challenge: Option<ChallengeMode>,
    pub priority: Priority,
    pub login: Option<Login>,
    /// Indexes of the limits that can be decided from the head, in order.
    pub head_limits: Vec<usize>,
    /// Indexes of the limits that need the body, in order. Login budgets are not among them.
    pub body_limits: Vec<usize>,
}

/// What a route does with its requests.
#[derive(Debug)]
pub enum Action {
    /// Forwards those that are admitted to the upstream with this index.
    Forward(usize),
    /// Responds itself to those that are admitted.
    Reply(Reply),
    /// Responds to those that are admitted with one of its [`Route::files`].
    ServeFiles,
    /// Only admits them. The config has no upstream, since another proxy forwards the requests.
    Allow,
    /// Refuses all of them with this status, before any limit.
    Deny(u16),
}

#[derive(Clone, Debug)]
pub struct Cost {
    /// The cost, or with `from` the estimate that is held.
    pub units: u64,
    /// The header or the member of the upstream's response that gives the true cost.
    pub from: Option<ResponseField>,
}

/// What a route does with a path that has a `..` segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum DotDot {
    Reject,
    Allow,
}

/// The order in which routes are shed, lowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Priority {
    Low,
    Normal,
    Critical,
}

impl Route {
    /// The index of its upstream, if it forwards.
    pub fn upstream(&self) -> Option<usize> {
        match self.action {
            Action::Forward(index) => Some(index),
            Action::Reply(_) | Action::ServeFiles | Action::Allow | Action::Deny(_) => None,
        }
    }

    /// Whether its requests go on to a backend, through Weir or through the proxy that has asked.
    pub fn forwards(&self) -> bool {
        matches!(self.action, Action::Forward(_) | Action::Allow)
    }

    /// Whether both routes lead to the same upstream, or to the same folder of files.
    pub fn has_same_backend(&self, other: &Route) -> bool {
        match (&self.files, &other.files) {
            (Some(own), Some(other)) if own.root == other.root => true,
            (None, None) => self.upstream() == other.upstream(),
            _ => self.upstream().is_some() && self.upstream() == other.upstream(),
        }
    }

    /// The status of its `deny`.
    pub fn deny(&self) -> Option<u16> {
        match self.action {
            Action::Deny(status) => Some(status),
            Action::Forward(_) | Action::Reply(_) | Action::ServeFiles | Action::Allow => None,
        }
    }

    /// The status with which it turns every request away, by `deny` or by `respond`.
    pub(super) fn error_status(&self) -> Option<u16> {
        match &self.action {
            Action::Deny(status) => Some(*status),
            Action::Reply(reply) => Some(reply.status()).filter(|status| *status >= 400),
            Action::Forward(_) | Action::ServeFiles | Action::Allow => None,
        }
    }

    /// Whether it takes both paths for one reason, as `/*` does, and so does not single out either.
    pub(super) fn is_fallback_for(&self, paths: [&CleanPath; 2]) -> bool {
        let root = &CleanPath::default();
        let takes_both = |pattern: &PathPattern| paths.iter().all(|path| pattern.matches(path));
        self.paths.iter().any(takes_both)
            && (self.regexes.is_empty()
                || self.regexes.iter().any(|regex| regex.matches(root, b"/")))
    }

    /// The indexes of its limits, apart from a login's budgets.
    pub fn limits(&self) -> impl Iterator<Item = usize> {
        self.head_limits.iter().chain(&self.body_limits).copied()
    }

    /// Whether it lists whole paths, with no wildcard or parameter.
    pub fn has_exact_paths(&self) -> bool {
        self.paths
            .iter()
            .all(|path| !path.text.contains(['*', '{']))
    }

    /// Whether a request that this login route takes may also be an attempt at the login of `later`,
    /// which matches it too. If both take every request for an attempt, a wider `later` is only a fallback.
    pub fn shares_login_url(&self, later: &Route) -> bool {
        let is_within = |path| self.paths.iter().any(|own| own.includes(path));
        let Some(own) = &self.login else { return false };
        self.upstream() == later.upstream()
            && later.login.as_ref().is_some_and(|login| {
                own.picks_attempts() || login.picks_attempts() || later.paths.iter().all(is_within)
            })
    }

    /// Whether its path has a `{name}`, or one of its expressions a group of that name.
    pub fn has_param(&self, name: &str) -> bool {
        self.paths.iter().any(|path| path.position(name).is_some())
            || self.regexes.iter().any(|regex| regex.has_group(name))
    }

    /// Whether the route takes a request, of whose path its `path` matches this reading.
    pub(super) fn accepts(
        &self,
        context: &MatchContext<'_>,
        path: &CleanPath,
    ) -> Result<bool, Invalid> {
        if !self.regexes.is_empty() && !self.matches_regex(path, context.request.head.path()) {
            return Ok(false);
        }
        for test in &self.tests {
            if !test.holds_for_route(context)? {
                return Ok(false);
            }
        }
        let spelled = !self.exempt
            || self
                .paths
                .iter()
                .any(|path| path.is_spelled(context.request.head.path()));
        Ok(spelled && self.scope.covers(context)?)
    }

    fn matches_regex(&self, path: &CleanPath, raw: &[u8]) -> bool {
        // No other path may pose as an exempt one.
        let is_plain = || {
            raw.strip_suffix(b"/")
                .unwrap_or(raw)
                .eq_ignore_ascii_case(path.as_bytes())
        };
        if self.exempt && !is_plain() {
            return false;
        }
        let matches = |path: &CleanPath| self.regexes.iter().any(|regex| regex.matches(path, raw));
        matches(path)
            || (self.login.is_some() && path.without_suffix().is_some_and(|bare| matches(&bare)))
    }

    /// The route, as conditions and keys see it for a request that matched by `path`.
    pub(super) fn matched<'a>(&'a self, path: &'a CleanPath) -> MatchedRoute<'a> {
        MatchedRoute {
            name: &self.name,
            patterns: &self.paths,
            regexes: &self.regexes,
            is_login: self.login.is_some(),
            path,
        }
    }
}
