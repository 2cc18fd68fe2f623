//! Checks of one route against the limits and the routes before it.

use super::{Lints, is_conditional};
use crate::config::routes::DeclaredRoute;
use crate::policy::{Limit, OnStoreError, describe_numbers};

impl Lints<'_, '_> {
    pub(super) fn cost(&self, DeclaredRoute { route, entry, .. }: &DeclaredRoute<'_>) {
        let Some(entry) = entry.member("cost") else {
            return;
        };
        let charging: Vec<&Limit> = route
            .limits()
            .map(|index| &self.limits[index].limit)
            .filter(|limit| limit.unit == crate::policy::Unit::Cost)
            .collect();
        if charging.is_empty() && !route.exempt && route.deny().is_none() && !self.has_usage {
            entry.warn(
                "no limit charges this cost",
                "give a limit that covers the route `unit: cost`",
            );
        }
        for limit in charging {
            if let OnStoreError::Local(Some(small)) = limit.on_store_error
                && small.capacity < route.cost.units
            {
                entry.warn(
                    format!("while Redis is down, this cost cannot fit `{}`", limit.name),
                    "raise its `on_store_error`",
                );
            }
            let mut quotas = limit.tiers.iter().filter_map(|tier| tier.quota);
            let Some(small) = quotas.find(|quota| quota.capacity < route.cost.units) else {
                continue;
            };
            let message = format!(
                "this cost can never fit `{}` at {}",
                limit.name,
                describe_numbers(&small)
            );
            let help = "lower the cost, raise the limit, or narrow the limit with `routes`";
            // Conditions may keep the two apart.
            if is_conditional(&limit.scope) || is_conditional(&route.scope) {
                entry.warn(message, help);
            } else {
                entry.reject(message, help);
            }
        }
    }

    pub(super) fn reachable(&self, index: usize, declared: &DeclaredRoute<'_>) {
        let paths = &declared.route.paths;
        let Some(one) = paths.first() else { return };
        let mut first = index;
        self.unconditional.around(one, |other| {
            let wider = &self.routes[other].route.paths;
            if other < first
                && paths
                    .iter()
                    .all(|path| wider.iter().any(|wide| wide.includes(path)))
            {
                first = other;
            }
        });
        if first == index {
            return;
        }
        let (earlier, hidden) = (&self.routes[first].route, &declared.route);
        let message = format!("the route `{}` takes these requests first", earlier.name);
        // An exempt route takes only its exact spelling, and leaves the others to later routes.
        let forwards_all = (earlier.forwards() || earlier.files.is_some()) && !earlier.exempt;
        let shares_url = earlier.shares_login_url(hidden);
        let lost_guards = [
            ("deny", hidden.deny().is_some()),
            (
                "require_auth",
                hidden.forwards() && hidden.require_auth && !earlier.require_auth,
            ),
            ("auth", hidden.auth.is_some() && earlier.auth != hidden.auth),
            ("login", hidden.login.is_some() && !shares_url),
        ];
        match lost_guards
            .into_iter()
            .find(|(_, is_lost)| forwards_all && *is_lost)
        {
            Some((guard, _)) => declared.entry.reject(
                format!("{message}, so this `{guard}` would never apply"),
                "move this route above it",
            ),
            None if shares_url => {}
            None => declared.entry.warn(message, "move this route above it"),
        }
    }
}
