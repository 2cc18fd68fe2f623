//! The other ways in which a backend may come to see a request.
//!
//! If `/v1/*` is rewritten to `/api/*`, then `/v1/login` reaches the same code as `/api/login`. And a
//! POST with `X-HTTP-Method-Override: DELETE` may reach the code for a DELETE. So each such alias is
//! routed too, and whatever guards its route guards the request as well.

use smallvec::SmallVec;

use super::{Context, Facts, Identity, Match, Part, Policy, Route, Test};
use crate::request::{Head, Invalid, Request, Target, method};

/// A request as it was sent, or one of its aliases.
#[derive(Clone, Copy)]
pub struct Guise<'p> {
    pub found: Match,
    /// Set if it is not the request's own.
    pub method: Option<&'p str>,
}

/// By its rewritten path, by its other method, and by both.
pub type Aliases<'p> = [Option<Guise<'p>>; 3];

impl<'p> Guise<'p> {
    pub fn of<'a>(&self, request: &Request<'a>) -> Request<'a>
    where
        'p: 'a,
    {
        self.method
            .map_or(*request, |method| request.with_method(method))
    }
}

impl Policy {
    /// The methods that an override could matter for. None, if nothing depends on the method.
    pub fn methods_of(routes: &[Route], limits: &[super::Limit]) -> Vec<String> {
        let logins = routes.iter().filter_map(|route| route.login.as_ref());
        let scopes = routes
            .iter()
            .map(|route| &route.scope)
            .chain(logins.map(|login| &login.scope));
        let scopes = scopes.chain(limits.iter().map(|limit| &limit.scope));
        let tests = routes
            .iter()
            .flat_map(|route| &route.tests)
            .chain(scopes.flat_map(super::Scope::tests));
        let mut methods = Vec::new();
        for test in tests {
            if let Test::Method(globs) = test {
                methods.extend(globs.iter().map(|glob| glob.as_str().to_owned()));
            }
        }
        if !methods.is_empty() || limits.iter().any(is_by_method) {
            methods.extend(["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"].map(str::to_owned));
        }
        methods.sort();
        methods.dedup();
        methods
    }

    /// What a template can tell of a request before it has an id or an answer.
    pub fn facts<'a>(
        &'a self,
        request: &Request<'a>,
        identity: &'a Identity<'a>,
        found: Option<Match>,
    ) -> Facts<'a> {
        Facts {
            head: request.head,
            ip: request.ip,
            identity,
            route: found.map(|found| (&self.routes[found.route], found.reading)),
            request_id: "",
            status: None,
            retry_after: None,
        }
    }

    pub(super) fn aliases(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        found: Match,
    ) -> Result<Aliases<'_>, Invalid> {
        let method = match self.routes[found.route].upstream {
            Some(_) if !self.methods.is_empty() => method::asked_for(request, &self.methods)?,
            _ => None,
        };
        let mut aliases = [
            self.onward(request, identity, found)?.map(|found| Guise {
                found,
                method: None,
            }),
            None,
            None,
        ];
        if let Some(method) = method {
            aliases[1..].copy_from_slice(&self.under_method(request, identity, found, method)?);
        }
        Ok(aliases)
    }

    /// Under a method that no route takes, the request still meets its own route's limits.
    fn under_method<'p>(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        own: Match,
        method: &'p str,
    ) -> Result<[Option<Guise<'p>>; 2], Invalid> {
        let request = request.with_method(method);
        let found = self.route(&request, identity)?.unwrap_or(own);
        let onward = self.onward(&request, identity, own)?;
        Ok([Some(found), onward].map(|found| {
            Some(Guise {
                found: found?,
                method: Some(method),
            })
        }))
    }

    /// Whether a `_method` in the body, which has not been read, could meet a guard that the
    /// request does not.
    pub(super) fn awaits_method(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        own: Match,
    ) -> bool {
        if self.methods.is_empty()
            || self.routes[own.route].upstream.is_none()
            || !method::may_be_in_body(request)
        {
            return false;
        }
        let others = self
            .methods
            .iter()
            .filter(|method| *method != request.head.method);
        let mut guises = others
            .flat_map(|method| {
                self.under_method(request, identity, own, method)
                    .unwrap_or_default()
            })
            .flatten();
        // A request that is rewritten meets that route's guards anyway.
        let onward = self.onward(request, identity, own).unwrap_or_default();
        let met = [own].into_iter().chain(onward);
        guises.any(|guise| {
            met.clone()
                .all(|met| self.guards_more(request, identity, met, guise))
        })
    }

    fn guards_more(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        own: Match,
        guise: Guise<'_>,
    ) -> bool {
        let (mine, theirs) = (&self.routes[own.route], &self.routes[guise.found.route]);
        let as_sent = self.context(request, identity, own);
        let otherwise = self.context(&guise.of(request), identity, guise.found);
        let meets_now = |index: usize| {
            mine.limits().any(|own| own == index) && self.limits[index].scope.may_cover(&as_sent)
        };
        let is_new = |index: usize| {
            let limit = &self.limits[index];
            limit.scope.may_cover(&otherwise) && (!meets_now(index) || is_by_method(limit))
        };
        theirs.deny.is_some()
            || (theirs.require_auth && !identity.is_authenticated())
            || theirs
                .login
                .as_ref()
                .is_some_and(|login| login.scope.may_cover(&otherwise))
            || theirs.cost.units > mine.cost.units
            || theirs.limits().any(is_new)
    }

    /// The route on whose ground a request lands once it is rewritten: the earliest that matches
    /// and either denies or has the same upstream. `None` if that one matches the request as it was
    /// sent too, since the file has then put the rewriting route before it on purpose.
    fn onward(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        found: Match,
    ) -> Result<Option<Match>, Invalid> {
        let own = &self.routes[found.route];
        let Some(template) = &own.rewrite else {
            return Ok(None);
        };
        let text = self
            .facts(request, identity, Some(found))
            .rewritten(template)?;
        let head = Head {
            target: &text,
            ..request.head
        };
        let rewritten = Request {
            head,
            target: &Target::parse(head.path())?,
            ..*request
        };
        let as_sent = self.matching(request, identity)?;
        let mut others = self
            .matching(&rewritten, identity)?
            .into_iter()
            .filter(|&index| {
                let route = &self.routes[index];
                index != found.route && (route.deny.is_some() || route.upstream == own.upstream)
            });
        Ok(others
            .next()
            .filter(|index| !as_sent.contains(index))
            .map(|route| Match { route, ..found }))
    }

    /// Every route that matches, in the file's order.
    fn matching(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<SmallVec<[usize; 8]>, Invalid> {
        let context = Context {
            request: *request,
            identity,
            route: None,
            attempt: None,
        };
        let mut matching = SmallVec::<[usize; 8]>::new();
        for path in request.target.resolved() {
            let mut candidates = SmallVec::<[usize; 8]>::new();
            self.router.candidates(path, |index| candidates.push(index));
            for index in candidates {
                if self.routes[index].accepts(&context, path)? {
                    matching.push(index);
                }
            }
        }
        matching.sort_unstable();
        Ok(matching)
    }
}

fn is_by_method(limit: &super::Limit) -> bool {
    limit.key.leaves().any(|part| *part == Part::Method)
}
