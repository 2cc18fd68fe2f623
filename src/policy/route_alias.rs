//! The other ways in which a backend may come to see a request.
//!
//! If `/v1/*` is rewritten to `/api/*`, then `/v1/login` reaches the same code as `/api/login`. The same
//! holds for `strip_prefix`. And a POST with `X-HTTP-Method-Override: DELETE` may reach the code for a
//! DELETE. So each such alias is routed too, and whatever guards its route guards the request as well.

use smallvec::SmallVec;

use super::{Identity, Limit, Match, MatchContext, Part, Policy, Route, Scope, TemplateVars, Test};
use crate::request::{Head, Invalid, Request, Target, method_override};

/// A request as it was sent, or one of its aliases, with the route that it then has.
#[derive(Clone, Copy)]
pub struct RouteAlias<'p> {
    pub found: Match,
    /// The alias's method, if that is not the request's own.
    pub method: Option<&'p str>,
    pub path: AliasPath,
}

/// Which path an alias has, and which of its route's rules apply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AliasPath {
    Sent,
    /// The path that the upstream gets.
    Forwarded,
    /// The same, where that path's route is a fallback such as `/*`. The file has put the rewriting route
    /// before it on purpose, so only limits that name a path apply, and logins that pick their attempts.
    ForwardedToFallback,
    /// The PHP script that the path runs, as `/login.php` for `/login.php/x`. Only logins apply.
    Script,
}

/// A request's aliases.
pub(super) struct Aliases<'p> {
    /// The aliases by the forwarded path, by the other method, and by both.
    pub route_aliases: SmallVec<[RouteAlias<'p>; 3]>,
    /// Set if the route changes the path.
    forwarded: Option<ForwardedTarget>,
}

/// The path and query that the upstream gets.
struct ForwardedTarget {
    text: Vec<u8>,
    target: Target,
}

impl<'p> RouteAlias<'p> {
    pub fn as_sent(found: Match) -> RouteAlias<'p> {
        RouteAlias {
            found,
            method: None,
            path: AliasPath::Sent,
        }
    }

    /// Whether all the rules of its route apply.
    pub fn has_whole_route(&self) -> bool {
        matches!(self.path, AliasPath::Sent | AliasPath::Forwarded)
    }

    /// Whether a limit of its route, which has this scope, applies.
    pub fn admits_rule(&self, scope: &Scope) -> bool {
        self.has_whole_route() || scope.names_path()
    }
}

impl<'p> Aliases<'p> {
    /// The request as `alias` sees it.
    pub fn view<'a>(&'a self, alias: RouteAlias<'p>, request: &Request<'a>) -> Request<'a> {
        let mut request = alias
            .method
            .map_or(*request, |method| request.with_method(method));
        if let Some(forwarded) = &self.forwarded
            && !matches!(alias.path, AliasPath::Sent | AliasPath::Script)
        {
            request.head = Head {
                target: &forwarded.text,
                ..request.head
            };
            request.target = &forwarded.target;
        }
        request
    }
}

impl Policy {
    /// The methods that an override could matter for. None, if nothing depends on the method.
    pub fn methods_of(routes: &[Route], limits: &[Limit]) -> Vec<String> {
        let logins = routes.iter().filter_map(|route| route.login.as_ref());
        let scopes = routes
            .iter()
            .map(|route| &route.scope)
            .chain(logins.map(|login| &login.scope));
        let scopes = scopes.chain(limits.iter().map(|limit| &limit.scope));
        let tests = routes
            .iter()
            .flat_map(|route| &route.tests)
            .chain(scopes.flat_map(Scope::tests));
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

    /// What a template can tell of a request before it has an id or a response.
    pub fn vars<'a>(
        &'a self,
        request: &Request<'a>,
        identity: &'a Identity<'a>,
        found: Option<Match>,
    ) -> TemplateVars<'a> {
        TemplateVars {
            head: request.head,
            ip: request.ip,
            identity,
            route: found.map(|found| (&self.routes[found.route], found.reading)),
            request_id: "",
            status: None,
            retry_after: None,
        }
    }

    /// `None` if the request has no alias, as most have not.
    pub(super) fn aliases(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        own: Match,
    ) -> Result<Option<Aliases<'_>>, Invalid> {
        let route = &self.routes[own.route];
        let method = match route.forwards() {
            true if !self.methods.is_empty() => method_override::asked_for(request, &self.methods)?,
            _ => None,
        };
        if method.is_none() && route.rewrite.is_none() && route.strip_prefix.is_none() {
            return Ok(None);
        }
        let mut aliases = Aliases {
            route_aliases: SmallVec::new(),
            forwarded: self.forwarded_target(request, identity, own)?,
        };
        let onward = self.onward(&aliases, request, identity, own, None)?;
        aliases.route_aliases.extend(onward);
        if let Some(method) = method {
            let route_aliases = self.under_method(&aliases, request, identity, own, method)?;
            aliases
                .route_aliases
                .extend(route_aliases.into_iter().flatten());
        }
        Ok(Some(aliases))
    }

    /// `None` if the route forwards the path as it is.
    fn forwarded_target(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        own: Match,
    ) -> Result<Option<ForwardedTarget>, Invalid> {
        let route = &self.routes[own.route];
        let vars = self.vars(request, identity, Some(own));
        let text = match (&route.rewrite, &route.strip_prefix) {
            (Some(template), _) => vars.rewritten(template)?,
            (None, Some(_)) => vars.upstream_target(route).into_owned(),
            (None, None) => return Ok(None),
        };
        let head = Head {
            target: &text,
            ..request.head
        };
        let target = Target::parse(head.path())?;
        Ok(Some(ForwardedTarget { text, target }))
    }

    /// Under a method that no route takes, the request still meets its own route's limits.
    fn under_method<'p>(
        &self,
        aliases: &Aliases<'p>,
        request: &Request<'_>,
        identity: &Identity<'_>,
        own: Match,
        method: &'p str,
    ) -> Result<[Option<RouteAlias<'p>>; 2], Invalid> {
        let found = self.route(&request.with_method(method), identity)?;
        let with_own_path = RouteAlias {
            method: Some(method),
            ..RouteAlias::as_sent(found.unwrap_or(own))
        };
        let onward = self.onward(aliases, request, identity, own, Some(method))?;
        Ok([Some(with_own_path), onward])
    }

    /// Whether a `_method` in the body, which has not been read, could meet a guard that the
    /// request does not.
    pub(super) fn awaits_method<'p>(
        &'p self,
        aliases: Option<&Aliases<'p>>,
        request: &Request<'_>,
        identity: &Identity<'_>,
        own: Match,
    ) -> bool {
        if self.methods.is_empty()
            || !self.routes[own.route].forwards()
            || !method_override::may_be_in_body(request)
        {
            return false;
        }
        let none = Aliases {
            route_aliases: SmallVec::new(),
            forwarded: None,
        };
        let aliases = aliases.unwrap_or(&none);
        let others = self
            .methods
            .iter()
            .filter(|method| *method != request.head.method);
        let mut route_aliases = others
            .flat_map(|method| {
                self.under_method(aliases, request, identity, own, method)
                    .unwrap_or_default()
            })
            .flatten();
        // A request that is rewritten meets that route's guards anyway.
        let onward = aliases
            .route_aliases
            .iter()
            .filter(|alias| alias.method.is_none());
        let met = [RouteAlias::as_sent(own)]
            .into_iter()
            .chain(onward.copied());
        route_aliases.any(|alias| {
            met.clone()
                .all(|met| self.guards_more(aliases, request, identity, [met, alias]))
        })
    }

    /// Whether the alias `other` meets a guard that the alias `met` does not.
    fn guards_more<'p>(
        &'p self,
        aliases: &Aliases<'p>,
        request: &Request<'_>,
        identity: &Identity<'_>,
        [met, other]: [RouteAlias<'p>; 2],
    ) -> bool {
        let (mine, theirs) = (
            &self.routes[met.found.route],
            &self.routes[other.found.route],
        );
        let [now, otherwise] = [met, other]
            .map(|alias| self.context(&aliases.view(alias, request), identity, alias.found));
        let meets_now = |index: usize| {
            let scope = &self.limits[index].scope;
            mine.limits().any(|own| own == index) && met.admits_rule(scope) && scope.may_cover(&now)
        };
        let is_new = |index: usize| {
            let limit = &self.limits[index];
            other.admits_rule(&limit.scope)
                && limit.scope.may_cover(&otherwise)
                && (!meets_now(index) || is_by_method(limit))
        };
        let signed_in_by = identity.sign_in.as_ref().map(|sign_in| sign_in.auth);
        let is_stricter = theirs.error_status().is_some()
            || (theirs.auth.is_some() && theirs.auth != signed_in_by)
            || (theirs.require_auth && !identity.is_authenticated())
            || theirs.cost.units > mine.cost.units;
        (is_stricter && other.has_whole_route())
            || theirs.limits().any(is_new)
            || !self
                .logins_met(other, &otherwise.request, identity)
                .is_ok_and(|logins| logins.is_empty())
    }

    /// The logins that a request in this alias may be an attempt at: that of its route, and those of
    /// later routes that share the URL with it. `request` is as the alias sees it.
    pub(super) fn logins_met<'p>(
        &self,
        alias: RouteAlias<'p>,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Vec<RouteAlias<'p>>, Invalid> {
        let first = &self.routes[alias.found.route];
        if first.login.is_none() {
            return Ok(Vec::new());
        }
        let mut matches = self.matching(request, identity)?;
        matches.retain(|later| {
            later.route > alias.found.route && first.shares_login_url(&self.routes[later.route])
        });
        matches.insert(0, alias.found);
        matches.retain(|found| {
            let context = self.context(request, identity, *found);
            let login = self.routes[found.route].login.as_ref();
            login.is_some_and(|login| {
                (alias.has_whole_route() || login.picks_attempts())
                    && login.scope.may_cover(&context)
            })
        });
        let route_aliases = matches
            .into_iter()
            .map(|found| RouteAlias { found, ..alias });
        Ok(route_aliases.collect())
    }

    /// The alias with the path that the upstream gets. Its route is the earliest that matches that path,
    /// and that either denies or has the same upstream.
    fn onward<'p>(
        &self,
        aliases: &Aliases<'p>,
        request: &Request<'_>,
        identity: &Identity<'_>,
        own: Match,
        method: Option<&'p str>,
    ) -> Result<Option<RouteAlias<'p>>, Invalid> {
        let Some(ForwardedTarget { target, .. }) = &aliases.forwarded else {
            return Ok(None);
        };
        let [as_sent, forwarded] = [AliasPath::Sent, AliasPath::Forwarded].map(|path| {
            let found = own;
            let alias = RouteAlias {
                found,
                method,
                path,
            };
            self.matching(&aliases.view(alias, request), identity)
        });
        let (as_sent, mut owners) = (as_sent?, forwarded?);
        owners.retain(|found| {
            let route = &self.routes[found.route];
            route.error_status().is_some() || route.has_same_backend(&self.routes[own.route])
        });
        let other = owners.iter().find(|found| found.route != own.route);
        Ok(other.or(owners.first()).map(|&found| {
            let takes_both = |sent: &Match| {
                let paths = [
                    &request.target.readings()[sent.reading],
                    &target.readings()[found.reading],
                ];
                sent.route == found.route && self.routes[found.route].is_fallback_for(paths)
            };
            let is_fallback = found.route == own.route || as_sent.iter().any(takes_both);
            let path = if is_fallback {
                AliasPath::ForwardedToFallback
            } else {
                AliasPath::Forwarded
            };
            RouteAlias {
                found,
                method,
                path,
            }
        }))
    }

    /// Every route that matches, once each, in the file's order.
    fn matching(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<SmallVec<[Match; 8]>, Invalid> {
        let context = MatchContext {
            request: *request,
            identity,
            route: None,
            attempt: None,
        };
        let mut matching = SmallVec::<[Match; 8]>::new();
        for (reading, path) in request.target.resolved().iter().enumerate() {
            let mut candidates = SmallVec::<[usize; 8]>::new();
            self.router
                .candidates(&request.head, path, |route| candidates.push(route));
            for route in candidates {
                if self.routes[route].accepts(&context, path)? {
                    matching.push(Match { route, reading });
                }
            }
        }
        matching.sort_unstable_by_key(|found| (found.route, found.reading));
        matching.dedup_by_key(|found| found.route);
        Ok(matching)
    }
}

fn is_by_method(limit: &Limit) -> bool {
    limit.key.leaves().any(|part| *part == Part::Method)
}
