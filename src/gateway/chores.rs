//! Background work.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Gateway, Snapshot};
use crate::clock;
use crate::config::parse_url;
use crate::policy::KeySet;
use crate::store::RedisStore;
use crate::upstream::fetch;

/// Also keeps the connection to Redis from looking idle.
const TICK: Duration = Duration::from_millis(250);
const JWKS_EVERY: Duration = Duration::from_secs(300);
/// The least time between two fetches, since any client can send a token with an unknown key.
const JWKS_PAUSE: Duration = Duration::from_secs(5);

/// Tasks that end when the set is dropped.
pub fn of_snapshot(snapshot: &Arc<Snapshot>) -> JoinSet<()> {
    let mut tasks: JoinSet<()> = snapshot
        .upstreams
        .iter()
        .map(|upstream| upstream.clone().maintain())
        .collect();
    if let Some(url) = snapshot
        .engine
        .policy
        .jwt
        .as_ref()
        .and_then(|jwt| jwt.url.clone())
    {
        let snapshot = snapshot.clone();
        tasks.spawn(async move {
            loop {
                sleep(JWKS_PAUSE).await;
                let _ = timeout(JWKS_EVERY, snapshot.engine.tokens.unknown_key.notified()).await;
                if let Some(keys) = fetch_keys(&url).await {
                    snapshot.engine.tokens.set_keys(keys);
                }
            }
        });
    }
    tasks
}

pub fn of_process(gateway: &Arc<Gateway>) -> std::io::Result<()> {
    let syncing = gateway.clone();
    tokio::spawn(async move {
        loop {
            // A failure is the link's to report.
            let _ = syncing.snapshot().engine.sync(clock::now()).await;
            sleep(TICK).await;
        }
    });
    let sweeping = gateway.clone();
    let sweep = move || loop {
        std::thread::sleep(TICK);
        sweeping.snapshot().engine.sweep(clock::now());
    };
    std::thread::Builder::new()
        .name("sweep".into())
        .spawn(sweep)
        .map(drop)
}

/// Tries Redis once, and then maintains it for as long as any snapshot or request uses it.
pub async fn connect(redis: RedisStore) -> Arc<RedisStore> {
    let redis = Arc::new(redis);
    redis.probe(clock::now()).await;
    let weak = Arc::downgrade(&redis);
    tokio::spawn(async move {
        while let Some(redis) = weak.upgrade() {
            sleep(TICK).await;
            redis.maintain(clock::now()).await;
        }
    });
    redis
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
