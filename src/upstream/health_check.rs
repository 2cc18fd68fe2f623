//! Active health checks.

use futures_util::future::join_all;
use http::header::HOST;
use tracing::{info, warn};

use super::{HealthCheck, HostHeader, HttpCall, Needs, Server, Upstream};
use crate::wire::descriptor_shortage;

/// Checks every server until it is dropped. Returns at once if the upstream has no `health_check`.
pub(super) async fn watch(upstream: &Upstream) {
    let Some(settings) = &upstream.settings.health_check else {
        return;
    };
    let name = &upstream.settings.name;
    loop {
        let servers = upstream.servers();
        let checks = servers.iter().map(async |server| {
            let Some(outcome) = check(upstream, server, settings).await else {
                return;
            };
            match outcome {
                Ok(()) if server.check_passed() => info!("upstream `{name}`: {server} is healthy"),
                Err(cause) if server.check_failed() => {
                    warn!("upstream `{name}`: {server} is unhealthy: {cause}")
                }
                _ => {}
            }
        });
        tokio::join!(join_all(checks), tokio::time::sleep(settings.every));
    }
}

/// On a new connection, since a server that takes no more of them is not well. `None` if Weir has
/// no file descriptor for that, which says nothing about the server.
async fn check(
    upstream: &Upstream,
    server: &Server,
    settings: &HealthCheck,
) -> Option<Result<(), String>> {
    let upstream = &upstream.settings;
    let mut call = HttpCall::get(settings.timeout);
    call.headers = settings.headers.clone();
    if let Some(host) = &settings.host {
        call.headers.push((HOST, host.clone()));
    } else if let HostHeader::Literal(host) = &upstream.host {
        call.headers.push((HOST, host.clone()));
    }
    let connecting = server.connect(Needs::Any, settings.timeout, upstream.idle_timeout);
    let response = match connecting.await {
        Ok(mut connection) => call.over(server, &mut connection, &settings.path).await,
        Err(error) if descriptor_shortage::is_shortage(&error) => return None,
        Err(error) => Err(error.to_string()),
    };
    Some(response.and_then(|response| match response.status {
        200..400 => Ok(()),
        status => Err(format!("{} answered {status}", settings.path)),
    }))
}
