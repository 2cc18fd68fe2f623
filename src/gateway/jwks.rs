//! Fetches the keys that verify tokens, where they come from a URL.

use std::time::Duration;

use tracing::warn;

use crate::policy::{KeySet, Policy};
use crate::upstream::{Endpoint, Fetch, Scheme, parse_url};

pub const EVERY: Duration = Duration::from_secs(300);

/// The least time between two fetches, since any client can send a token that no key verifies.
pub const PAUSE: Duration = Duration::from_secs(5);

const MAX_REDIRECTS: usize = 5;

pub fn url(policy: &Policy) -> Option<&str> {
    policy.jwt.as_ref()?.url.as_deref()
}

pub async fn fetch_keys(url: &str) -> Option<KeySet> {
    // The URL's query may hold a credential.
    let server = parse_url(url)
        .map(|(endpoint, _)| endpoint.to_string())
        .unwrap_or_default();
    follow(url.to_owned())
        .await
        .inspect_err(|cause| {
            warn!("cannot fetch the JWKS from {server}, so only keys that were fetched earlier verify tokens: {cause}")
        })
        .ok()
}

/// Goes through redirects, and through an OpenID discovery document, to the keys.
async fn follow(mut url: String) -> Result<KeySet, String> {
    for _ in 0..=MAX_REDIRECTS {
        let answer = Fetch::get(Duration::from_secs(5)).to(&url).await?;
        let text = String::from_utf8_lossy(&answer.body);
        let document: serde_json::Value = serde_json::from_str(&text).unwrap_or_default();
        let next = match (
            answer.status,
            answer.header("location"),
            document["jwks_uri"].as_str(),
        ) {
            (200, _, Some(next)) | (301..=303 | 307 | 308, Some(next), _) => next,
            (200, _, None) => return KeySet::from_jwks(&text),
            (status, ..) => return Err(format!("it answered {status}")),
        };
        let (server, target) = parse_url(&url)?;
        url = join(&server, &target, next);
        if server.scheme == Scheme::Https && parse_url(&url)?.0.scheme != Scheme::Https {
            return Err("it redirects from `https` to a URL that is not".to_owned());
        }
    }
    Err(format!("it redirects more than {MAX_REDIRECTS} times"))
}

/// The URL that `reference` stands for, in the answer to `target`.
fn join(server: &Endpoint, target: &str, reference: &str) -> String {
    let origin = server.to_string();
    if parse_url(reference).is_ok() {
        reference.to_owned()
    } else if reference.starts_with("//") {
        format!(
            "{}:{reference}",
            origin.split(':').next().unwrap_or_default()
        )
    } else if reference.starts_with('/') {
        format!("{origin}{reference}")
    } else {
        let path = target.split('?').next().unwrap_or_default();
        let (folder, _) = path.rsplit_once('/').unwrap_or_default();
        format!("{origin}{folder}/{reference}")
    }
}
