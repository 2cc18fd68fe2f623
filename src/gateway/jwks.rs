//! Fetches the keys that verify tokens, where they come from a URL.

use std::time::Duration;

use bytes::Bytes;
use http::Method;

use tracing::warn;

use crate::policy::{KeySet, Policy};
use crate::upstream::{fetch, parse_url};

pub const EVERY: Duration = Duration::from_secs(300);
/// The least time between two fetches, since any client can send a token with an unknown key.
pub const PAUSE: Duration = Duration::from_secs(5);

pub fn url(policy: &Policy) -> Option<&str> {
    policy.jwt.as_ref()?.url.as_deref()
}

pub async fn fetch_keys(url: &str) -> Option<KeySet> {
    let fetched = fetch(Method::GET, url, &[], Bytes::new(), Duration::from_secs(5)).await;
    let keys = fetched.and_then(|answer| match answer.status {
        200 => KeySet::from_jwks(&String::from_utf8_lossy(&answer.body)),
        status => Err(format!("it answered {status}")),
    });
    // The URL's query may hold a credential.
    let server = parse_url(url)
        .map(|(endpoint, _)| endpoint.to_string())
        .unwrap_or_default();
    keys.inspect_err(|cause| {
        warn!("cannot fetch the JWKS from {server}, so only keys that were fetched earlier verify tokens: {cause}")
    })
    .ok()
}
