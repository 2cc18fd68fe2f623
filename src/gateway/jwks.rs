//! Fetches the keys that verify tokens, where they come from a URL.

use std::time::Duration;

use tracing::warn;

use crate::policy::{Jwt, KeySet, Policy};
use crate::upstream::{HttpCall, parse_url};

pub const EVERY: Duration = Duration::from_secs(300);

/// The least time between two fetches, since any client can send a token that no key verifies.
pub const PAUSE: Duration = Duration::from_secs(5);

pub fn url(policy: &Policy) -> Option<&str> {
    policy.jwt.as_ref()?.url.as_deref()
}

pub async fn fetch_keys(url: &str) -> Option<KeySet> {
    // The URL's query may hold a credential.
    let server = parse_url(url)
        .map(|(endpoint, _)| endpoint.to_string())
        .unwrap_or_default();
    let keys = download(url)
        .await
        .inspect_err(|cause| {
            warn!("cannot fetch the JWKS from {server}, so only keys that were fetched earlier verify tokens: {cause}")
        })
        .ok()?;
    for cause in &keys.damaged {
        warn!("in the JWKS from {server}, {cause}, and is not used");
    }
    if keys.is_empty() {
        warn!(
            "no token is accepted under the JWKS from {server}: {}",
            KeySet::NO_KEYS
        );
    }
    // A document for many tenants has a placeholder such as `{tenantid}` in its issuer.
    let names_issuer = keys
        .issuer
        .as_ref()
        .is_some_and(|issuer| !issuer.contains('{'));
    if Jwt::is_discovery_url(url) && !names_issuer {
        warn!(
            "the discovery document at {server} names no single issuer, so tokens need `jwt.issuer`"
        );
    }
    Some(keys)
}

/// Goes through redirects, and through an OpenID discovery document, to the keys.
async fn download(url: &str) -> Result<KeySet, String> {
    let text = |body: &[u8]| encoding_rs::UTF_8.decode(body).0.into_owned();
    let mut issuer = None;
    let find_keys = |body: &[u8]| {
        let document: serde_json::Value = serde_json::from_str(&text(body)).ok()?;
        let keys_url = document["jwks_uri"].as_str()?;
        issuer = issuer
            .take()
            .or(document["issuer"].as_str().map(str::to_owned));
        Some(keys_url.to_owned())
    };
    let call = HttpCall::get(Duration::from_secs(5));
    let body = call.follow(url, find_keys).await?;
    let mut keys = KeySet::from_jwks(&text(&body))?;
    keys.issuer = issuer;
    Ok(keys)
}
