//! Checks that need several sections: names that refer to nothing, and settings that defeat each
//! other.

mod routes;

use foldhash::{HashMap, HashSet};

use super::crawler_and_geo_lints::Origins;
use super::did_you_mean::suggest;
use super::limits::DeclaredLimit;
use super::routes::DeclaredRoute;
use super::yaml_entry::{Entry, Fields};
use crate::engine::Capacity;
use crate::limit::Algorithm;
use crate::policy::{
    Action, ApiKeys, Glob, Jwt, Key, OnStoreError, Part, Reply, Route, Router, Scope, StoreKind,
    Test,
};
use crate::request::{Target, split_absolute};

struct Lints<'w, 'a> {
    limits: &'w [DeclaredLimit<'a>],
    routes: &'w [DeclaredRoute<'a>],
    by_name: HashMap<&'w str, &'w Route>,
    /// For each limit, the routes that it covers.
    covered: Vec<Vec<&'w Route>>,
    /// The default names that several routes would have had.
    ambiguous_names: HashSet<&'w str>,
    /// The routes that take every request for their paths.
    unconditional: Router,
    /// The plans of the listed API keys.
    plans: HashSet<&'w str>,
    /// `None` unless keys are listed.
    keys: Option<&'w ApiKeys>,
    jwt: Option<&'w Jwt>,
    origins: Origins<'w>,
    has_jwt: bool,
    has_auth: bool,
    has_secret: bool,
    has_usage: bool,
}

pub fn check<'a>(
    file: &Fields<'a>,
    limits: &[DeclaredLimit<'a>],
    routes: &[DeclaredRoute<'a>],
    keys: Option<&ApiKeys>,
    jwt: Option<&Jwt>,
    origins: Origins<'_>,
    upstreams: &[Capacity],
) {
    let (all, keys) = (
        routes.iter().map(|declared| &declared.route),
        keys.filter(|keys| keys.listed),
    );
    let takes_all = |(_, route): &(usize, &Route)| {
        route.tests.is_empty()
            && route.regexes.is_empty()
            && !is_conditional(&route.scope)
            && !may_match_own_target(route)
    };
    let mut covered = vec![Vec::new(); limits.len()];
    for route in all.clone() {
        route.limits().for_each(|index| covered[index].push(route));
    }
    let lints = Lints {
        covered,
        limits,
        routes,
        by_name: all
            .clone()
            .map(|route| (route.name.as_str(), route))
            .collect(),
        ambiguous_names: routes
            .iter()
            .filter_map(|declared| declared.ambiguous_name.as_deref())
            .collect(),
        unconditional: Router::new(all.enumerate().filter(takes_all)),
        plans: keys
            .iter()
            .flat_map(|list| &list.keys)
            .filter_map(|key| key.plan.as_deref())
            .collect(),
        keys,
        jwt,
        origins,
        has_auth: file.mentions("auth"),
        has_jwt: file.mentions("jwt"),
        has_secret: file.mentions("secret"),
        has_usage: file.mentions("usage"),
    };
    for (index, declared) in limits
        .iter()
        .enumerate()
        .filter(|(_, declared)| declared.limit.budget.is_none())
    {
        // The decision API's callers supply the keys and plans of a limit that covers no route.
        if declared.routes.as_ref().is_some_and(Vec::is_empty) {
            continue;
        }
        lints.route_names(declared);
        lints.key(index, declared);
        if let Some(unit) = declared
            .fields
            .get("unit")
            .filter(|_| declared.limit.unit.is_tokens() && lints.covered[index].is_empty())
        {
            unit.reject(
                "this limit counts tokens, but no route that it covers counts tokens",
                "add `llm: true` to one of those routes",
            );
        }
        lints.plans(declared.fields.get("plans"));
        lints.fair(index, declared);
        lints.scope(&declared.limit.scope, declared.fields.entry);
    }
    let declared_upstreams = file
        .get("upstreams")
        .filter(|entry| entry.is_map())
        .map(Entry::pairs)
        .unwrap_or_default();
    for (name, entry) in declared_upstreams {
        if entry.member("fair").or(entry.member("balance")).is_none() {
            continue;
        }
        let upstream = upstreams
            .iter()
            .position(|upstream| name.is_one_of(&[&upstream.upstream]));
        let Some(index) = upstream else { continue };
        let own_routes: Vec<&Route> = (routes.iter().map(|declared| &declared.route))
            .filter(|route| route.upstream() == Some(index))
            .collect();
        if let Some((entry, fair)) = entry.member("fair").zip(upstreams[index].fair.as_ref()) {
            lints.parts(entry, &fair.by, &own_routes);
            lints.plans(entry.member("weights"));
        }
        if let Some((entry, key)) = entry
            .member("balance")
            .zip(upstreams[index].hash_key.as_ref())
        {
            // A client gains nothing by making up API keys here, so the warning about that does not apply.
            let parts: Vec<Part> = key
                .leaves()
                .filter(|part| **part != Part::ApiKey)
                .cloned()
                .collect();
            lints.parts(entry, &Key::of(&parts), &own_routes);
        }
    }
    for (index, declared) in routes
        .iter()
        .enumerate()
        .filter(|(_, declared)| !declared.is_implicit)
    {
        lints.scope(&declared.route.scope, declared.entry);
        lints.cost(declared);
        lints.reachable(index, declared);
        if let Some(entry) = declared
            .entry
            .member("require_auth")
            .or(declared.entry.member("respond"))
            .filter(|_| declared.route.require_auth)
            && lints.keys.is_none()
            && !lints.has_jwt
            && declared.route.auth.is_none()
        {
            entry.reject(
                "no request could be authenticated",
                "list keys under `api_keys`, or add `jwt`",
            );
        }
    }
}

fn is_conditional(scope: &Scope) -> bool {
    scope.when.is_some() || scope.except.is_some()
}

/// Whether the route is a redirect that may leave some of its paths to later routes, since it leads
/// there.
fn may_match_own_target(route: &Route) -> bool {
    let Action::Reply(Reply::Redirect { to, .. }) = &route.action else {
        return false;
    };
    let text = to.text.as_bytes();
    let target = split_absolute(text).map_or(text, |(_, target)| target);
    let path = target
        .split(|byte| b"?#".contains(byte))
        .next()
        .unwrap_or_default();
    let matches = |target: Target| {
        route
            .paths
            .iter()
            .any(|own| own.matches(&target.readings()[0]))
    };
    to.variables().next().is_some() || Target::parse(path).is_ok_and(matches)
}

impl Lints<'_, '_> {
    /// Reports a reference to a default name that does not say which of several routes is meant. A
    /// limit would otherwise move, unnoticed, to a route that was added later.
    fn is_ambiguous(&self, name: &str, entry: Entry<'_>) -> bool {
        let is_given = |declared: &DeclaredRoute<'_>| {
            declared.route.name == name && declared.entry.member("name").is_some()
        };
        let is_ambiguous = self.ambiguous_names.contains(name) && !self.routes.iter().any(is_given);
        if is_ambiguous {
            entry.reject(
                format!("`{name}` could mean several routes"),
                "give each route a `name`, and list the names that you mean",
            );
        }
        is_ambiguous
    }

    fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.routes
            .iter()
            .map(|declared| declared.route.name.as_str())
    }

    fn route_names(&self, declared: &DeclaredLimit<'_>) {
        for entry in declared.fields.list("routes") {
            let Some(name) = entry.text() else { continue };
            if self.is_ambiguous(&name, entry) {
                continue;
            }
            match self.by_name.get(name.as_str()) {
                None => entry.reject(
                    format!("no route is named `{name}`"),
                    suggest(&name, self.names()),
                ),
                Some(named) if named.exempt || named.deny().is_some() => {
                    entry.warn(
                        format!("no limit applies to `{name}`, which is exempt or denied"),
                        "",
                    );
                }
                Some(_) => {}
            }
        }
    }

    /// Checks that requests on `routes` can have each part of a key.
    fn parts(&self, entry: Entry<'_>, key: &Key, routes: &[&Route]) {
        let has_tenants = self.keys.is_some()
            || self
                .jwt
                .map_or(self.has_jwt, |jwt| jwt.tenant_claim.is_some());
        let per_address = |route: &Route| {
            route
                .limits()
                .map(|index| &self.limits[index].limit)
                .any(|limit| limit.is_per_address() && !limit.shadow)
        };

        for part in key.leaves() {
            self.origins.check_part(part, entry);
            match part {
                Part::User if !self.has_jwt && !self.has_auth => entry.reject("`user` comes from a token", "add `jwt`"),
                Part::Tenant if !has_tenants => {
                    entry.reject(
                        "no request could have a tenant",
                        "list keys under `api_keys`, or set `jwt.claims.tenant`",
                    );
                }
                Part::Param(name) if !routes.iter().any(|route| route.has_param(name)) => {
                    entry.reject(format!("no route that this limit covers has `{{{name}}}` in its path"), "");
                }
                Part::ApiKey if self.keys.is_none() && !routes.iter().copied().all(per_address) => entry.warn(
                    "keys are not listed, so a client gets a new allowance with each key that it makes up",
                    "list keys under `api_keys`, or add a per-IP limit on the same routes",
                ),
                _ => {}
            }
        }
    }

    fn fair(&self, index: usize, DeclaredLimit { limit, fields, .. }: &DeclaredLimit<'_>) {
        let (Some(entry), Some(fair)) = (fields.get("fair"), &limit.fair) else {
            return;
        };
        self.parts(entry, &fair.by, &self.covered[index]);
        self.plans(entry.member("weights"));
        fields.forbid(&["lockout"], "with `fair`");

        let fallback = if let OnStoreError::Local(quota) = limit.on_store_error {
            quota
        } else {
            None
        };
        let mut quotas = limit
            .tiers
            .iter()
            .filter_map(|tier| tier.quota)
            .chain(fallback);
        if quotas.any(|quota| quota.algorithm != Algorithm::TokenBucket && !quota.is_concurrency())
        {
            entry.reject(
                "a window cannot be shared fairly",
                "use a token bucket, or `concurrency`",
            );
        } else if fair.by == limit.key {
            entry.warn(
                "each allowance has only one client to divide it among",
                "write another key than `key` has",
            );
        } else if !limit.quota().is_concurrency()
            && limit.quota().capacity < 5
            && limit.wait.is_none()
        {
            entry.warn(
                "so small a burst leaves nothing to keep for lighter clients",
                "raise `burst`, or add `wait`",
            );
        }
    }

    fn key(&self, index: usize, declared: &DeclaredLimit<'_>) {
        let Some(entry) = declared.fields.get("key") else {
            return;
        };
        self.parts(entry, &declared.limit.key, &self.covered[index]);
        if declared.limit.placement != StoreKind::Local
            && declared.limit.key.is_private()
            && !self.has_secret
        {
            entry.warn(
                "without `secret`, whoever can read Redis can test a guess at these values",
                "add `secret: \"${WEIR_SECRET}\"`, the same on every instance",
            );
        }
        if declared.limit.reads_body()
            && declared.routes.is_none()
            && !is_conditional(&declared.limit.scope)
        {
            entry.warn(
                "every route will refuse a body over 64 KiB, since this limit must read it",
                "add `routes`",
            );
        }
    }

    fn has_plan(&self, plan: &Glob) -> bool {
        // An empty list may be one that could not be read.
        self.keys
            .is_some_and(|list| list.keys.is_empty() || list.verify.is_some())
            || self.jwt.is_some_and(|jwt| jwt.plan_claim.is_some())
            || self.plans.contains(plan.as_str())
            || (plan.as_str().contains('*')
                && self.plans.iter().any(|name| plan.matches(name.as_bytes())))
    }

    /// Only a warning, like the others about keys: an error here would stop a key from being
    /// revoked.
    fn plans(&self, by_plan: Option<Entry<'_>>) {
        for (entry, _) in by_plan
            .filter(|map| map.is_map())
            .map(Entry::pairs)
            .unwrap_or_default()
        {
            if let Some(plan) = entry
                .text()
                .filter(|plan| !self.has_plan(&Glob::exact_case(plan)))
            {
                entry.warn(format!("no API key has the plan `{plan}`"), "");
            }
        }
    }

    fn scope(&self, scope: &Scope, owner: Entry<'_>) {
        let place = |field| {
            let groups = ["when", "except"]
                .into_iter()
                .filter_map(|name| owner.member(name))
                .flat_map(Entry::list);
            groups
                .filter_map(|group| group.member(field))
                .next()
                .unwrap_or(owner)
        };
        let listed = |id: &Glob| {
            self.keys.is_none_or(|list| {
                list.verify.is_some() || list.keys.iter().any(|key| id.matches(key.id.as_bytes()))
            })
        };
        for test in scope.tests() {
            self.origins.check_test(test, place);
            match test {
                Test::Route(names) => {
                    for name in names
                        .iter()
                        .filter(|name| !self.is_ambiguous(name.as_str(), place("route")))
                        .filter(|name| !self.names().any(|known| name.matches(known.as_bytes())))
                    {
                        let name = name.as_str();
                        place("route").reject(
                            format!("no route is named `{name}`"),
                            suggest(name, self.names()),
                        );
                    }
                }
                Test::Plan(plans) => {
                    plans
                        .iter()
                        .filter(|plan| !self.has_plan(plan))
                        .for_each(|plan| {
                            place("plan")
                                .warn(format!("no API key has the plan `{}`", plan.as_str()), "");
                        })
                }
                Test::ApiKey(ids) if !ids.iter().all(listed) => {
                    place("api_key").warn("no listed API key has this id", "")
                }
                Test::User(_) if !self.has_jwt && !self.has_auth => {
                    place("user").reject("`user` comes from a token", "add `jwt`")
                }
                _ => {}
            }
        }
    }
}
