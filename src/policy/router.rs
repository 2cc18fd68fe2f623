//! Finds the routes whose host and path may match a request.

use foldhash::HashMap;

use super::path_pattern::Segment;
use super::{PathPattern, Route, Test};
use crate::request::{CleanPath, Head};

/// The routes' paths as a tree of segments, so that finding a route does not slow with their
/// number.
#[derive(Debug, Default)]
pub struct Router {
    /// The routes that are not in `by_host`.
    all: Node,
    /// The routes whose `host` has no wildcard, under each of their hosts in lower case.
    by_host: HashMap<Vec<u8>, Node>,
    /// Login routes again, which also match with a format suffix.
    logins: Option<Node>,
}

#[derive(Debug, Default)]
struct Node {
    literals: HashMap<Vec<u8>, Node>,
    param: Option<Box<Node>>,
    here: Vec<usize>,
    here_and_below: Vec<usize>,
}

impl Router {
    /// Each route comes with its index.
    pub fn new<'r>(routes: impl Iterator<Item = (usize, &'r Route)>) -> Router {
        let mut router = Router::default();
        for (index, route) in routes {
            match exact_hosts(route) {
                Some(hosts) => {
                    hosts.for_each(|host| router.by_host.entry(host).or_default().add(index, route))
                }
                None => router.all.add(index, route),
            }
            if route.login.is_some() {
                router.logins.get_or_insert_default().add(index, route);
            }
        }
        router
    }

    /// Reports at least each route without `host` that has a path which [includes](PathPattern::includes)
    /// `pattern`.
    pub fn around(&self, pattern: &PathPattern, mut found: impl FnMut(usize)) {
        // No literal is empty.
        let segments = pattern.segments.iter().map(|segment| {
            if let Segment::Literal(literal) = segment {
                &literal[..]
            } else {
                &[]
            }
        });
        self.all.walk(segments, &mut found);
    }

    pub(super) fn has_logins(&self) -> bool {
        self.logins.is_some()
    }

    /// The login routes whose path matches the PHP script that `path` runs, with that script's path.
    pub(super) fn script_logins(&self, path: &CleanPath) -> Option<(CleanPath, Vec<usize>)> {
        let (logins, script) = (self.logins.as_ref()?, path.php_script()?);
        let mut routes = Vec::new();
        logins.walk(script.segments(), &mut |route| routes.push(route));
        routes.sort_unstable();
        Some((script, routes))
    }

    /// Reports the index of each route whose path matches and whose host may, in no particular order.
    pub(super) fn candidates(
        &self,
        head: &Head<'_>,
        path: &CleanPath,
        mut found: impl FnMut(usize),
    ) {
        if !self.by_host.is_empty()
            && let Some(node) = self.by_host.get(&head.host().to_ascii_lowercase())
        {
            node.walk(path.segments(), &mut found);
        }
        self.all.walk(path.segments(), &mut found);
        if let Some(logins) = &self.logins
            && let Some(bare) = path.without_suffix()
        {
            logins.walk(bare.segments(), &mut found);
        }
    }
}

/// `None` if the route takes any host, or has one with a wildcard.
fn exact_hosts(route: &Route) -> Option<impl Iterator<Item = Vec<u8>>> {
    let hosts = route.tests.iter().find_map(|test| match test {
        Test::Host(hosts) => Some(hosts.iter().map(|host| host.as_str())),
        _ => None,
    })?;
    let is_exact = hosts.clone().all(|host| !host.contains('*'));
    is_exact.then(|| hosts.map(|host| host.to_ascii_lowercase().into_bytes()))
}

impl Node {
    fn add(&mut self, index: usize, route: &Route) {
        for pattern in &route.paths {
            let node = pattern
                .segments
                .iter()
                .fold(&mut *self, |node, segment| match segment {
                    Segment::Literal(literal) => node.literals.entry(literal.clone()).or_default(),
                    Segment::Param(_) => node.param.get_or_insert_default(),
                });
            if pattern.below {
                &mut node.here_and_below
            } else {
                &mut node.here
            }
            .push(index);
        }
    }

    fn walk<'a>(
        &self,
        mut segments: impl Iterator<Item = &'a [u8]> + Clone,
        found: &mut impl FnMut(usize),
    ) {
        self.here_and_below.iter().copied().for_each(&mut *found);
        let Some(segment) = segments.next() else {
            return self.here.iter().copied().for_each(found);
        };
        if let Some(node) = self.literals.get(segment) {
            node.walk(segments.clone(), found);
        }
        if let Some(node) = &self.param {
            node.walk(segments, found);
        }
    }
}
