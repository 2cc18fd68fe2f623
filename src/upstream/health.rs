//! Active health checks.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::Method;
use http::header::HOST;
use tracing::{info, warn};

use super::{HealthCheck, HostHeader, Needs, Server, Upstream, fetch};

/// Does an upstream's work in the background, until it is dropped.
pub async fn maintain(upstream: std::sync::Arc<Upstream>) {
    tokio::join!(upstream.refresh(), watch(&upstream));
}

/// Checks every server until it is dropped. Returns at once if the upstream has no `health_check`.
async fn watch(upstream: &Upstream) {
    let Some(settings) = &upstream.settings.health_check else {
        return;
    };
    let name = &upstream.settings.name;
    loop {
        let servers = upstream.servers();
        let checks = servers.iter().map(async |server| {
            let outcome = check(upstream, server, settings).await;
            match (server.checked(outcome.is_ok()), outcome) {
                (true, Ok(())) => info!("upstream `{name}`: {server} is healthy"),
                (true, Err(cause)) => warn!("upstream `{name}`: {server} is unhealthy: {cause}"),
                (false, _) => {}
            }
        });
        tokio::join!(join_all(checks), tokio::time::sleep(settings.every));
    }
}

/// On a new connection, since a server that takes no more of them is not well.
async fn check(upstream: &Upstream, server: &Server, settings: &HealthCheck) -> Result<(), String> {
    let upstream = &upstream.settings;
    let within = settings
        .every
        .clamp(Duration::from_secs(1), Duration::from_secs(10));
    let mut headers = upstream.set_headers.clone();
    if let HostHeader::Literal(host) = &upstream.host {
        headers.push((HOST, host.clone()));
    }
    let connection = server
        .connect(Needs::Any, within, upstream.idle_timeout)
        .await
        .map_err(|error| error.to_string())?;
    match fetch::exchange(
        server,
        connection,
        Method::GET,
        &settings.path,
        &headers,
        Bytes::new(),
        within,
    )
    .await?
    .status
    {
        200..400 => Ok(()),
        status => Err(format!("{} answered {status}", settings.path)),
    }
}
