//! The part of a pipeline that finds a request's login attempts.

use super::Pipeline;
use crate::policy::route_alias::AliasPath;
use crate::policy::{Identity, Login, LoginGuess, Match, RouteAlias};
use crate::request::{BodyScanner, Invalid, Request, method_override};

impl<'p> Pipeline<'p> {
    /// The logins of the PHP script that the request's path runs, if the path goes on after the script. The
    /// request keeps its own route, so that it escapes none of that route's guards.
    pub(super) fn script_logins(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Vec<RouteAlias<'p>>, Invalid> {
        let (policy, mut aliases) = (self.policy, Vec::new());
        for (reading, path) in request.target.resolved().iter().enumerate() {
            let Some((script, routes)) = policy.router.script_logins(path) else {
                continue;
            };
            for index in routes {
                let (route, found) = (
                    &policy.routes[index],
                    Match {
                        route: index,
                        reading,
                    },
                );
                let context = policy.context(request, identity, found);
                let takes_whole_path = route.regexes.is_empty()
                    && route.paths.iter().any(|pattern| pattern.matches(path));
                if !takes_whole_path
                    && route.has_same_backend(self.route)
                    && route.accepts(&context, &script)?
                    && (route.login.iter()).any(|login| login.scope.may_cover(&context))
                {
                    let path = AliasPath::Script;
                    aliases.push(RouteAlias {
                        path,
                        ..RouteAlias::as_sent(found)
                    });
                }
            }
        }
        Ok(aliases)
    }

    fn login_aliases(&self) -> &[RouteAlias<'p>] {
        self.logins.as_deref().unwrap_or_default()
    }

    /// The logins that the request may be an attempt at, once each, with the index of the route.
    pub fn logins(&self) -> impl Iterator<Item = (usize, &'p Login)> {
        let (policy, route_aliases) = (self.policy, self.login_aliases());
        let routes = route_aliases
            .iter()
            .map(|alias| alias.found.route)
            .enumerate();
        routes
            .filter(|&(at, route)| {
                route_aliases[..at]
                    .iter()
                    .all(|other| other.found.route != route)
            })
            .filter_map(|(_, route)| Some((route, policy.routes[route].login.as_ref()?)))
    }

    /// The login at which a request from a log is an attempt, if the log does not say. It is the first whose
    /// `when` holds without the body. A later login in Basic also needs the log to show credentials.
    pub fn likely_login(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        has_basic: bool,
    ) -> Option<(usize, &'p Login)> {
        let mut aliases = self.login_aliases().iter().enumerate();
        aliases.find_map(|(position, alias)| {
            let login = self.policy.routes[alias.found.route].login.as_ref()?;
            let request = self.view(*alias, request);
            let context = self.policy.context(&request, identity, alias.found);
            let holds = login.scope.when.is_none() || login.scope.covers(&context) == Ok(true);
            let lacks_credentials = position > 0 && login.is_basic() && !has_basic;
            (holds && !lacks_credentials).then_some((alias.found.route, login))
        })
    }

    /// The attempts that the request makes, each with its login and the index of that one's route.
    pub fn guesses(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Vec<(usize, &'p Login, LoginGuess)>, Invalid> {
        let is_overridden = method_override::asked_for(request, &self.policy.methods) != Ok(None);
        let (mut guesses, mut lacks_account) = (Vec::new(), false);
        for (route, login) in self.logins() {
            let route_aliases = self.login_aliases().iter();
            let mut found = route_aliases
                .filter(|alias| alias.found.route == route)
                .map(|alias| {
                    let request = self.view(*alias, request);
                    let context = self.policy.context(&request, identity, alias.found);
                    match login.guess(&context, is_overridden) {
                        // The script may serve other pages by its path info.
                        Err(invalid)
                            if alias.path == AliasPath::Script
                                && invalid == Login::no_account() =>
                        {
                            Ok(None)
                        }
                        guess => guess,
                    }
                });
            match found.find_map(Result::transpose) {
                Some(Ok(guess)) => guesses.push((route, login, guess)),
                // A login that takes every request leaves those without its field to the others.
                Some(Err(invalid)) if invalid == Login::no_account() && !login.picks_attempts() => {
                    lacks_account = true;
                }
                Some(Err(invalid)) => return Err(invalid),
                None => {}
            }
        }
        // Basic credentials say nothing of the body, in which a name may be hidden from Weir.
        if lacks_account && guesses.iter().all(|(_, login, _)| login.is_basic()) {
            return Err(Login::no_account());
        }
        Ok(guesses)
    }

    /// What must watch the rest of a body of which only the start is read.
    pub fn scanners(&self, request: &Request<'_>, identity: &Identity<'_>) -> Vec<BodyScanner> {
        let mut scanners = Vec::new();
        for alias in self.login_aliases() {
            let login = self.policy.routes[alias.found.route].login.as_ref();
            let context = self
                .policy
                .context(&self.view(*alias, request), identity, alias.found);
            let login = login.filter(|login| !login.shadow);
            scanners.extend(login.into_iter().flat_map(|login| login.scanners(&context)));
        }
        let headers = request.head.headers;
        scanners.extend(self.awaits_method.then(|| BodyScanner::for_method(headers)));
        scanners
    }
}
