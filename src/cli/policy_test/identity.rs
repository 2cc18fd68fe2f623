//! Turns the names in a step into the identity that real credentials would give.

use std::sync::Arc;

use crate::config::ClientNames;
use crate::engine::AssumedIdentity;
use crate::limit::Time;
use crate::policy::{ApiKey, ApiKeys, Claims, Credential, Disposition, Identity, Policy};
use crate::request::Request;

pub fn assume<'p>(
    policy: &'p Policy,
    names: &ClientNames,
    request: &Request<'_>,
    now: Time,
) -> AssumedIdentity<'p> {
    let keys = policy.api_keys.as_deref().zip(names.api_key.as_ref());
    let has_listed_key = keys.is_some_and(|(keys, _)| keys.listed);
    let has_terms = !has_listed_key && (names.tenant.is_some() || names.plan.is_some());
    // On a route with `auth`, a user signs in, and has no token before that.
    let signs_in = || {
        let pipeline = policy
            .pipeline(request, &Identity::default())
            .ok()
            .flatten();
        pipeline.is_some_and(|pipeline| matches!(pipeline.disposition, Disposition::NeedsSignIn(_)))
    };
    let has_token = policy.jwt.is_some() && (has_terms || (names.user.is_some() && !signs_in()));
    let claims = has_token.then(|| Claims {
        user: names.user.clone(),
        tenant: names.tenant.clone().filter(|_| has_terms),
        plan: names.plan.clone().filter(|_| has_terms),
        expires: Time::NEVER,
    });
    AssumedIdentity {
        key: keys.map(|(keys, id)| key(keys, id, names, now)),
        claims: claims.map(Arc::new),
        user: names.user.clone(),
    }
}

/// The key with this id. One that the config does not list is made up, so that a test needs no real key.
fn key<'p>(keys: &'p ApiKeys, id: &str, names: &ClientNames, now: Time) -> Credential<'p> {
    let listed = match keys.by_id(id) {
        Credential::Listed(key) if key.has_expired(now) => return Credential::None,
        Credential::Listed(key) => Some(key),
        Credential::None => None,
        unlisted => return unlisted,
    };
    let tenant = names.tenant.as_deref();
    let tenant = tenant.unwrap_or(listed.map_or(id, |key| &key.tenant));
    // All the keys of a tenant have the same plan.
    let of_tenant = || match listed {
        Some(key) if key.tenant == tenant => key.plan.clone(),
        _ => keys
            .keys
            .iter()
            .find(|key| key.tenant == tenant)?
            .plan
            .clone(),
    };
    Credential::Verified(Arc::new(ApiKey {
        id: id.to_owned(),
        tenant: tenant.to_owned(),
        plan: names.plan.clone().or_else(of_tenant),
        own: listed.map(|key| key.own.clone()).unwrap_or_default(),
        ..ApiKey::default()
    }))
}
