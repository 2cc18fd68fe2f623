//! Resolves the host names of an upstream's servers. Each name is refreshed separately, so that a slow one
//! holds up no other.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::server::Address;
use super::{Endpoint, Scheme, Server, Upstream};
use crate::clock;

const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

/// After a failure, a name is resolved again this soon.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// How long a start or a reload waits for new names. Later DNS results are used when they come.
const FIRST_LOOKUP_WAIT: Duration = Duration::from_secs(2);

/// Resolves one server's name. This takes as long as the system's resolver does, which has timeouts of its
/// own.
pub(super) async fn addresses(endpoint: &Endpoint) -> Result<Vec<Address>, String> {
    if let Scheme::Unix(path) = &endpoint.scheme {
        return Ok(vec![Address::Unix(path.clone())]);
    }
    if let Ok(ip) = endpoint.host.parse::<IpAddr>() {
        return Ok(vec![Address::Tcp(SocketAddr::new(ip, endpoint.port))]);
    }
    let found = tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port))
        .await
        .map_err(|error| format!("cannot resolve {}: {error}", endpoint.host))?;
    let mut found: Vec<SocketAddr> = found.collect();
    found.sort_unstable();
    found.dedup();
    Ok(found.into_iter().map(Address::Tcp).collect())
}

/// Looks up the names that have no address yet.
pub async fn resolve_new(upstream: &Arc<Upstream>) {
    let new: Vec<usize> = (0..upstream.settings.servers.len())
        .filter(|&index| upstream.servers_of(index).is_empty())
        .collect();
    let lookups = new.into_iter().map(|index| {
        let upstream = upstream.clone();
        tokio::spawn(async move { resolve(&upstream, index).await })
    });
    let _ = timeout(FIRST_LOOKUP_WAIT, join_all(lookups)).await;
}

/// Keeps the name at `index` resolved, until it is dropped.
pub(super) async fn follow(upstream: &Upstream, index: usize) {
    let mut trouble = upstream.trouble.subscribe();
    let mut last = *upstream.refreshed.lock();
    loop {
        sleep((last + RETRY_INTERVAL).since(clock::now())).await;
        if !upstream.servers_of(index).is_empty() {
            let _ = timeout(
                (last + REFRESH_INTERVAL).since(clock::now()),
                trouble.changed(),
            )
            .await;
        }
        resolve(upstream, index).await;
        last = clock::now();
        *upstream.refreshed.lock() = last;
    }
}

/// Resolves the name at `index` once, and updates its servers. If the lookup fails, the name keeps the
/// servers that it had.
async fn resolve(upstream: &Upstream, index: usize) {
    let endpoint = &upstream.settings.servers[index];
    match addresses(endpoint).await {
        Ok(addresses) => {
            let known = upstream.servers_of(index);
            let server = |address| match known.iter().find(|server| server.address == address) {
                Some(same) => same.clone(),
                None => Arc::new(Server::new(endpoint.clone(), address, upstream.tls.clone())),
            };
            upstream.set_servers_of(index, addresses.into_iter().map(server).collect());
        }
        Err(cause) => {
            if upstream
                .unresolved
                .allows(Duration::from_secs(60), clock::now())
            {
                warn!("upstream `{}`: {cause}", upstream.settings.name);
            }
        }
    }
}
