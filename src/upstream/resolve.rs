//! From a server's name to its addresses.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::time::timeout;

use super::server::Address;
use super::{Endpoint, Scheme};

pub(super) async fn addresses(endpoint: &Endpoint) -> Result<Vec<Address>, String> {
    if let Scheme::Unix(path) = &endpoint.scheme {
        return Ok(vec![Address::Unix(path.clone())]);
    }
    if let Ok(ip) = endpoint.host.parse::<IpAddr>() {
        return Ok(vec![Address::Tcp(SocketAddr::new(ip, endpoint.port))]);
    }
    let lookup = timeout(
        Duration::from_secs(2),
        tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port)),
    )
    .await;
    let found = lookup
        .map_err(std::io::Error::from)
        .flatten()
        .map_err(|error| format!("cannot resolve {}: {error}", endpoint.host))?;
    let mut found: Vec<SocketAddr> = found.collect();
    found.sort_unstable();
    found.dedup();
    Ok(found.into_iter().map(Address::Tcp).collect())
}
