//! Finds the rules that cannot be applied from a request's head alone, as a `decide` listener must.

use super::Pipeline;
use crate::policy::{Action, Fair, Identity, Limit, Policy, Route};
use crate::request::Request;

impl Limit {
    /// The limit in words, if it needs a request's body or its response.
    pub fn needs_exchange(&self) -> Option<String> {
        let needs = self.reads_body()
            || self.count_if.is_some()
            || self.quota().is_concurrency()
            || self.fair.as_ref().is_some_and(Fair::is_by_visitor);
        needs.then(|| format!("the limit `{}`", self.name))
    }
}

impl Policy {
    /// A field of `route` that needs a request's body or its response. `may_have_body` is `false` for a GET.
    pub fn needs_exchange(&self, route: &Route, may_have_body: bool) -> Option<&'static str> {
        // The proxy would take a success for permission, and forward the request.
        let responds_with_success =
            matches!(&route.action, Action::Reply(reply) if reply.status() < 300);
        let fields = [
            ("`login`", route.login.is_some()),
            ("`llm`", route.llm.is_some()),
            ("`cost.from`", route.cost.from.is_some()),
            (
                "`max_body`",
                route.options.max_body.is_some() && may_have_body && route.forwards(),
            ),
            ("`files`", route.files.is_some()),
            ("`respond` with a 2xx status", responds_with_success),
            ("`challenge: always`", self.always_challenges(route)),
        ];
        fields
            .into_iter()
            .find_map(|(name, is_set)| is_set.then_some(name))
    }
}

impl Pipeline<'_> {
    /// A rule of this request, in words, that needs its body or its response.
    pub fn needs_exchange(&self, request: &Request<'_>, identity: &Identity<'_>) -> Option<String> {
        let policy = self.policy;
        let may_have_body = !matches!(request.head.method, "GET" | "HEAD" | "OPTIONS");
        let of_route = self
            .routes()
            .find_map(|route| policy.needs_exchange(route, may_have_body));
        let of_login = self.logins.is_some().then_some("`login`");
        of_route.or(of_login).map(str::to_owned).or_else(|| {
            self.route_aliases().find_map(|alias| {
                let context = || policy.context(&self.view(alias, request), identity, alias.found);
                let limits = policy.routes[alias.found.route]
                    .limits()
                    .map(|index| &policy.limits[index]);
                limits
                    .filter(|limit| alias.admits_rule(&limit.scope))
                    .find_map(|limit| {
                        limit
                            .needs_exchange()
                            .filter(|_| limit.scope.may_cover(&context()))
                    })
            })
        })
    }
}
