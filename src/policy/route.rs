use http::HeaderName;

use super::{Context, Login, Scope, Test};
use crate::request::{CleanPath, Invalid, Target, clean_segment};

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
    pub strip_prefix: Option<CleanPath>,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// What `path` stands for, if this login route matches it only without its format suffix.
    pub(super) fn without_suffix(&self, path: &CleanPath) -> Option<CleanPath> {
        let is_suffixed =
            self.login.is_some() && !self.paths.iter().any(|pattern| pattern.matches(path));
        is_suffixed.then(|| path.without_suffix()).flatten()
    }

    /// The segment of `path` that stands where this route has `{name}`.
    pub fn param<'a>(&self, name: &str, path: &'a CleanPath) -> Option<&'a [u8]> {
        let bare = self.without_suffix(path);
        let pattern = self
            .paths
            .iter()
            .find(|pattern| pattern.matches(bare.as_ref().unwrap_or(path)))?;
        path.segments().nth(pattern.position(name)?)
    }
}

/// A path in which `{name}` is one segment, and a final `/*` is that path and all below it.
#[derive(Clone, Debug)]
pub struct PathPattern {
    pub text: String,
    pub(super) segments: Vec<Segment>,
    pub(super) below: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Segment {
    Literal(Vec<u8>),
    Param(String),
}

impl PathPattern {
    /// The pattern `/*`.
    pub fn everything() -> PathPattern {
        PathPattern {
            text: "/*".to_owned(),
            segments: Vec::new(),
            below: true,
        }
    }

    /// The error is the rule that `text` breaks.
    pub fn parse(text: &str) -> Result<PathPattern, &'static str> {
        if !text.starts_with('/') {
            return Err("a path starts with `/`");
        }
        let (fixed, below) = text
            .strip_suffix("/*")
            .map_or((text, false), |fixed| (fixed, true));
        let segments = fixed.split('/').filter(|raw| !raw.is_empty()).map(|raw| {
            match raw
                .strip_prefix('{')
                .and_then(|rest| rest.strip_suffix('}'))
            {
                Some(name) if !name.is_empty() && !name.contains(['{', '}', '*']) => {
                    Ok(Segment::Param(name.into()))
                }
                _ if raw.contains('*') => {
                    Err("`*` can only end a path, as `/*`; write `{name}` for any one segment")
                }
                _ if raw.contains(['{', '}']) => Err("`{name}` must be a whole segment"),
                _ if raw.starts_with(':') => {
                    Err("write a parameter as `{name}`, or a literal colon as `%3A`")
                }
                _ if raw.contains('?') => {
                    Err("a path has no query; test one with `when: { query.NAME: … }`")
                }
                _ => clean_segment(raw)
                    .map(Segment::Literal)
                    .ok_or("no valid request can have this path"),
            }
        });
        Ok(PathPattern {
            text: text.to_owned(),
            segments: segments.collect::<Result<_, _>>()?,
            below,
        })
    }

    pub fn matches(&self, path: &CleanPath) -> bool {
        let mut given = path.segments();
        let all = self
            .segments
            .iter()
            .all(|segment| match (segment, given.next()) {
                (Segment::Literal(literal), Some(found)) => literal == found,
                (_, found) => found.is_some(),
            });
        all && (self.below || given.next().is_none())
    }

    /// Whether every path that `other` matches is matched by this pattern.
    pub fn includes(&self, other: &PathPattern) -> bool {
        let reaches = self.segments.len() == other.segments.len() && !other.below;
        let reaches = reaches || (self.below && self.segments.len() <= other.segments.len());
        reaches
            && self
                .segments
                .iter()
                .zip(&other.segments)
                .all(|(a, b)| matches!(a, Segment::Param(_)) || a == b)
    }

    pub fn position(&self, param: &str) -> Option<usize> {
        self.segments
            .iter()
            .position(|segment| matches!(segment, Segment::Param(name) if name == param))
    }

    /// The segments before the first `{name}` or `*`, if there are any.
    pub fn literal_prefix(&self) -> Option<CleanPath> {
        let fixed = &self.text[..self.text.find(['{', '*']).unwrap_or(self.text.len())];
        let prefix = Target::parse(fixed.replace(' ', "%20").as_bytes())
            .ok()?
            .readings()[0]
            .clone();
        (!prefix.as_bytes().is_empty()).then_some(prefix)
    }

    /// Whether `raw` has this pattern's exact spelling, with no doubtful separator where the
    /// pattern has `{name}`.
    fn is_spelled(&self, raw: &[u8]) -> bool {
        let fixed = self.text.strip_suffix("/*").unwrap_or(&self.text);
        let mut given = raw.split(|&byte| byte == b'/');
        let plain = |found: &[u8]| {
            let alone = Target::parse(&[b"/", found].concat());
            alone.is_ok_and(
                |target| matches!(target.readings(), [only] if !only.as_bytes().is_empty()),
            )
        };
        let all = fixed.split('/').all(|wanted| {
            given.next().is_some_and(|found| {
                if wanted.starts_with('{') {
                    plain(found)
                } else {
                    found == wanted.as_bytes()
                }
            })
        });
        all && (self.below || given.next().is_none())
    }
}
