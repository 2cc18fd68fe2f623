//! The part of a pipeline that finds a request's login attempts.

use super::Pipeline;
use crate::policy::{Identity, Login, LoginGuess, RouteAlias};
use crate::request::{BodyScanner, Invalid, Request, method_override};

impl<'p> Pipeline<'p> {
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

    /// Whether a request from a log, which has no body, fails the `when` of its first login.
    pub fn fails_login_condition(&self, request: &Request<'_>, identity: &Identity<'_>) -> bool {
        self.login_aliases().first().is_some_and(|alias| {
            let request = self.view(*alias, request);
            let context = self.policy.context(&request, identity, alias.found);
            let login = self.policy.routes[alias.found.route].login.as_ref();
            login.is_some_and(|login| {
                login.scope.when.is_some() && login.scope.covers(&context) != Ok(true)
            })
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
                    login.guess(
                        &self.policy.context(&request, identity, alias.found),
                        is_overridden,
                    )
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
