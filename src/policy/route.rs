//! A route as the file declares it.

use http::HeaderName;

use super::{Context, Login, Matched, PathPattern, Prefix, Scope, Test};
use crate::request::{CleanPath, Invalid};

#[derive(Debug)]
pub struct Route {
    pub name: String,
    /// Never empty: a route without `path` has `/*`.
    pub paths: Vec<PathPattern>,
    /// The `host` and `methods` fields.
    pub tests: Vec<Test>,
    pub scope: Scope,
    /// An index into the configured upstreams. `None` only with `deny`.
    pub upstream: Option<usize>,
    pub strip_prefix: Option<Prefix>,
    /// The protocols, beside WebSocket, to which a connection may change.
    pub upgrades: Vec<String>,
    pub dot_dot: DotDot,
    pub cost: Cost,
    pub exempt: bool,
    pub deny: Option<u16>,
    pub require_auth: bool,
    pub priority: Priority,
    pub login: Option<Login>,
    /// Indexes of the limits that can be decided from the head, in order.
    pub head_limits: Vec<usize>,
    /// Indexes of the limits that need the body, in order. Login budgets are not among them.
    pub body_limits: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct Cost {
    /// The cost, or with `from` the estimate that is held.
    pub units: u64,
    /// The header of the upstream's answer that gives the true cost.
    pub from: Option<HeaderName>,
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
    /// Whether the route takes a request whose cleaned path it matches.
    pub(super) fn accepts(&self, context: &Context<'_>) -> Result<bool, Invalid> {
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

    /// The route, as conditions and keys see it for a request that matched by `path`.
    pub(super) fn matched<'a>(&'a self, path: &'a CleanPath) -> Matched<'a> {
        Matched {
            name: &self.name,
            patterns: &self.paths,
            is_login: self.login.is_some(),
            path,
        }
    }
}
