//! A service that Weir calls often for itself, such as the one that verifies API keys.
//!
//! It keeps its connections and its TLS settings, so that most calls need no lookup and no handshake.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::http_call::{HttpCall, HttpResponse};
use super::tls::Tls;
use super::{Connection, Server, parse_url};
use crate::clock;

pub struct Service {
    url: String,
    tls: OnceLock<Option<Arc<Tls>>>,
    /// The server that the URL's host led to last, with its idle connections.
    server: Mutex<Option<Arc<Server>>>,
}

impl Service {
    pub fn new(url: String) -> Service {
        Service {
            url,
            tls: OnceLock::new(),
            server: Mutex::default(),
        }
    }

    /// Makes one call. It must be safe to repeat, since a kept connection may turn out to be closed.
    pub async fn call(&self, call: &HttpCall) -> Result<HttpResponse, String> {
        let (endpoint, target) = parse_url(&self.url)?;
        let started = clock::now();
        let last = self.server.lock().clone();
        if let Some(server) = &last
            && let Some(connection) = server.reuse(call.needs(), started).await
        {
            let outcome = call_and_keep(call, server, connection, &target).await;
            if outcome.is_ok() || clock::now().since(started) >= call.timeout {
                return outcome;
            }
        }
        let tls = match self.tls.get() {
            Some(tls) => tls,
            None => {
                let tls = call.tls_for(&endpoint)?;
                self.tls.get_or_init(|| tls)
            }
        };
        let (server, connection) = call.connect(&endpoint, tls.clone()).await?;
        let server = match &mut *self.server.lock() {
            Some(same) if same.address == server.address => same.clone(),
            other => other.insert(Arc::new(server)).clone(),
        };
        call_and_keep(call, &server, connection, &target).await
    }
}

async fn call_and_keep(
    call: &HttpCall,
    server: &Server,
    mut connection: Connection,
    target: &str,
) -> Result<HttpResponse, String> {
    let response = call.over(server, &mut connection, target).await?;
    if let Some(idle) = connection.into_idle(clock::now()).await {
        server.keep(idle);
    }
    Ok(response)
}
