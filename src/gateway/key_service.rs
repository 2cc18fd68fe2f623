//! Asks the operator's service about a key that is not listed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::FutureExt;
use http::HeaderValue;
use http::header::AUTHORIZATION;
use parking_lot::Mutex;
use tracing::warn;

use crate::engine::{KeyService, KeyVerdict};
use crate::policy::{ApiKey, Glob, Policy, Verify};
use crate::upstream::{HttpCall, Service};

/// The timeout for each of resolving, connecting and the exchange.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The most plans that are warned of under one config.
const MAX_WARNINGS: usize = 100;

struct KeyClient {
    service: Service,
    authorization: Option<HeaderValue>,
    /// The plans that some limit mentions.
    known_plans: Vec<Glob>,
    /// The other plans that the service has given, each of which has had its warning.
    unknown_plans: Mutex<HashSet<String>>,
}

/// The client for the service in `verify`.
pub fn key_service(verify: &Verify, policy: &Policy) -> KeyService {
    let client = Arc::new(KeyClient {
        service: Service::new(verify.url.clone()),
        authorization: verify.authorization.clone(),
        known_plans: policy
            .limits
            .iter()
            .flat_map(|limit| limit.named_plans())
            .collect(),
        unknown_plans: Mutex::default(),
    });
    Arc::new(move |sha256| {
        let client = client.clone();
        async move { client.ask(sha256).await }.boxed()
    })
}

impl KeyClient {
    async fn ask(&self, sha256: [u8; 32]) -> KeyVerdict {
        let body = serde_json::json!({ "sha256": hex::encode(sha256) });
        let mut call = HttpCall::post_json(body.to_string(), TIMEOUT);
        if let Some(value) = &self.authorization {
            call.headers.push((AUTHORIZATION, value.clone()));
        }
        let response = self.service.call(&call).await?;
        let key = match response.status {
            200 => ApiKey::from_json(&response.body)
                .map_err(|cause| format!("its response does not describe a key: {cause}"))?,
            404 | 410 => None,
            status => return Err(format!("it answered {status}")),
        };
        if let Some(plan) = key.as_ref().and_then(|key| key.plan.as_deref()) {
            self.warn_if_unknown(plan);
        }
        Ok(key.map(Arc::new))
    }

    /// A misspelt plan would otherwise give a customer the default numbers unnoticed.
    fn warn_if_unknown(&self, plan: &str) {
        if self
            .known_plans
            .iter()
            .any(|known| known.matches(plan.as_bytes()))
        {
            return;
        }
        let mut warned = self.unknown_plans.lock();
        if warned.len() < MAX_WARNINGS && warned.insert(plan.to_owned()) {
            warn!(
                "the key service gave the plan {plan:?}, which no limit mentions, so its keys get the default numbers"
            );
        }
    }
}
