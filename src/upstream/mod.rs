//! The servers behind Weir: finding them, choosing one, and keeping connections to them.

mod balancer;
mod connection;
mod health_check;
mod http_call;
mod idle_pool;
mod passive_health;
mod pooled_client;
mod resolve;
mod selection;
mod server;
mod settings;
mod tls;

use std::sync::Arc;

use futures_util::future::join_all;

pub use balancer::{Choice, Upstream};
pub use connection::{Connection, Event, Sending, describe, is_declined};
pub use http_call::{Download, HttpCall, HttpResponse};
pub use idle_pool::Idle;
pub use passive_health::{Fault, Repeatable};
pub use pooled_client::Service;
pub use resolve::resolve_new;
pub use server::{Needs, Server, ServerInUse};
pub use settings::{
    Balance, Endpoint, HealthCheck, HostHeader, Scheme, Settings, UpstreamTls, parse_url,
};

/// Does an upstream's work in the background, until it is dropped.
pub async fn maintain(upstream: Arc<Upstream>) {
    let names = (0..upstream.settings.servers.len()).map(|index| resolve::follow(&upstream, index));
    tokio::join!(
        join_all(names),
        health_check::watch(&upstream),
        upstream.close_stale()
    );
}
