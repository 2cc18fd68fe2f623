//! Reads a listener's `decide`, and fits the routes and limits to such listeners.

use std::net::SocketAddr;

use super::limits::DeclaredLimit;
use super::routes::{self, DeclaredRoute};
use super::yaml_entry::{Entry, Fields};
use crate::policy::{API_ROUTE, Action, ChallengeMode, Policy, Route};
use crate::server::{Asker, Listener, Token};

/// The `decide` and the `token` of the listener with this `number` in the list.
pub fn of_listener(
    fields: &Fields<'_>,
    address: SocketAddr,
    number: usize,
) -> (Option<Asker>, Option<Token>) {
    let token = fields
        .get("token")
        .inspect(|token| token.conceal())
        .and_then(Entry::text);
    let asker = fields.word("decide");
    if asker.is_some() {
        fields.forbid(&["redirect_to_https", "proxy_protocol"], "with `decide`");
        if number > u8::MAX.into() {
            fields
                .entry
                .reject("a listener with `decide` must be among the first 255", "");
        }
    }
    if asker != Some(Asker::Api) {
        fields.forbid(&["token"], "without `decide: api`");
    } else if !address.ip().is_loopback() && !fields.mentions("token") {
        fields.entry.reject(
            "the decision API on an address other than loopback needs a `token`",
            "add `token: \"${WEIR_DECIDE_TOKEN}\"`",
        );
    }
    (asker, token.map(Token))
}

/// Whether the config has listeners, and none of them forwards.
pub fn only_decides(listeners: &[Listener]) -> bool {
    !listeners.is_empty() && listeners.iter().all(|listener| listener.decide.is_some())
}

/// In a config with no upstream, makes each route that would forward only admit.
pub fn forward_nothing(routes: &mut [DeclaredRoute<'_>]) {
    for DeclaredRoute { route, .. } in routes {
        if route.upstream().is_some() {
            route.action = Action::Allow;
        }
    }
}

/// Gives `routes: none` its meaning, unless a route has that name.
pub fn read_routes_none(
    limits: &mut [DeclaredLimit<'_>],
    routes: &[DeclaredRoute<'_>],
    listeners: &[Listener],
) {
    if routes.iter().any(|declared| declared.route.name == "none") {
        return;
    }
    for declared in limits {
        if declared
            .routes
            .as_deref()
            .is_some_and(|names| names == ["none"])
        {
            declared.routes = Some(Vec::new());
            if !has_api(listeners) {
                declared.fields.entry.warn(
                    "nothing uses this limit",
                    "add a listener with `decide: api`",
                );
            }
        }
    }
}

fn has_api(listeners: &[Listener]) -> bool {
    listeners
        .iter()
        .any(|listener| listener.decide == Some(Asker::Api))
}

/// Adds the route under which the decision API's calls are logged and counted. No request is routed to it.
pub fn add_api_route(policy: &mut Policy, listeners: &[Listener]) {
    if has_api(listeners) {
        policy.api_route = Some(policy.routes.len());
        policy.routes.push(Route {
            action: Action::Allow,
            challenge: Some(ChallengeMode::Never),
            ..routes::plain(API_ROUTE.to_owned())
        });
    }
}

/// Reports each rule that can never be applied, because every listener for a proxy sees only requests' heads.
pub fn check_rules(
    policy: &Policy,
    entries: &[Entry<'_>],
    listeners: &[Listener],
    upstreams: &[crate::upstream::Settings],
) {
    if !only_decides(listeners)
        || listeners
            .iter()
            .all(|listener| listener.decide == Some(Asker::Api))
    {
        return;
    }
    for (route, entry) in policy.routes.iter().zip(entries) {
        let of_limits = route
            .limits()
            .find_map(|index| policy.limits[index].needs_exchange());
        let has_slots = route
            .upstream()
            .and_then(|index| upstreams.get(index)?.max_in_flight)
            .is_some();
        let rule = policy
            .needs_exchange(route, true)
            .or(has_slots.then_some("`max_in_flight`"));
        if let Some(rule) = rule.map(str::to_owned).or(of_limits) {
            entry.reject(
                format!("{rule} needs a body or a response, and a `decide` listener sees neither"),
                "remove it, or keep it off this route with the limit's `routes`",
            );
        }
    }
}
