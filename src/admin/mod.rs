//! The admin listener: health, metrics, the JSON API and the status page. It is never limited.

mod api;
mod arguments;
mod blocks_and_grants;
mod certificates;
mod crawlers;
mod firewall_list;
mod history;
pub mod json_types;
mod lift_advice;
mod status;
mod usage;
mod why_and_reset;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http::Method;

use crate::gateway::Gateway;
use crate::request::Invalid;
use crate::server::{Downstream, Handler, Peer, Problem};
use crate::wire::HeaderBuf;

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
/// The page runs its own script and talks to its own origin, and nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    frame-ancestors 'none'; form-action 'none'; base-uri 'none'";

/// The page's modules.
const SCRIPTS: [(&str, &str); 11] = [
    ("/page.js", include_str!("page/page.js")),
    ("/api.js", include_str!("page/api.js")),
    ("/dom.js", include_str!("page/dom.js")),
    ("/actions.js", include_str!("page/actions.js")),
    ("/lookup.js", include_str!("page/lookup.js")),
    ("/overview.js", include_str!("page/overview.js")),
    ("/chart.js", include_str!("page/chart.js")),
    ("/clients.js", include_str!("page/clients.js")),
    ("/customers.js", include_str!("page/customers.js")),
    ("/limits.js", include_str!("page/limits.js")),
    ("/health.js", include_str!("page/health.js")),
];

pub struct Admin {
    pub gateway: Arc<Gateway>,
    /// Set once the gateway has been told to stop.
    pub stopping: Arc<AtomicBool>,
}

/// A status, a content type and a body.
type Reply = (u16, &'static str, Body);

enum Body {
    Whole(Bytes),
    Usage(Box<usage::Rows>),
}

impl<T: Into<Bytes>> From<T> for Body {
    fn from(content: T) -> Body {
        Body::Whole(content.into())
    }
}

impl Handler for Admin {
    async fn handle(&self, client: &mut Downstream, _: Peer) {
        let (status, kind, body) = self.reply(client).await.unwrap_or_else(problem);
        let mut fields = HeaderBuf::default();
        fields.add("Content-Type", kind);
        fields.add("Cache-Control", "no-store");
        fields.add("X-Content-Type-Options", "nosniff");
        fields.add("Content-Security-Policy", PAGE_POLICY);
        if status == 401 {
            fields.add("WWW-Authenticate", "Bearer");
        }
        if status == 405 {
            fields.add(
                "Allow",
                api::method(
                    client
                        .head()
                        .path()
                        .strip_prefix(b"/v1/")
                        .unwrap_or_default(),
                )
                .unwrap_or(Method::GET)
                .as_str(),
            );
        }
        match body {
            Body::Whole(bytes) => client.respond(status, fields, bytes).await,
            Body::Usage(rows) => rows.send(client, fields).await,
        }
    }
}

impl Admin {
    async fn reply(&self, client: &mut Downstream) -> Result<Reply, Invalid> {
        let path = String::from_utf8_lossy(client.head().path()).into_owned();
        if let Some(command) = path.strip_prefix("/v1/") {
            let token = self
                .gateway
                .snapshot()
                .settings
                .admin
                .as_ref()
                .and_then(|admin| admin.token.clone());
            crate::server::api_access::check(&client.head(), token.as_deref(), "admin")?;
            let body = match api::run(&self.gateway, command, client).await? {
                api::Json::Whole(text) => text.into(),
                api::Json::Streamed(rows) => Body::Usage(rows),
            };
            return Ok((200, JSON, body));
        }
        let fixed = |kind, text: &'static str| (200, kind, Body::from(text));
        let reply = match path.as_str() {
            "/readyz" if self.stopping.load(Ordering::Relaxed) => (503, TEXT, "stopping\n".into()),
            "/healthz" | "/readyz" => fixed(TEXT, "ok\n"),
            "/metrics" => (
                200,
                "text/plain; version=0.0.4; charset=utf-8",
                status::metrics(&self.gateway).into(),
            ),
            "/" => fixed("text/html; charset=utf-8", include_str!("page/index.html")),
            "/page.css" => fixed("text/css; charset=utf-8", include_str!("page/page.css")),
            _ => match SCRIPTS.iter().find(|(name, _)| *name == path) {
                Some((_, script)) => fixed("text/javascript; charset=utf-8", script),
                None => return Err(Invalid::new(404, "there is no such page")),
            },
        };
        if matches!(client.request().method, Method::GET | Method::HEAD) {
            Ok(reply)
        } else {
            Err(Invalid::new(405, "use GET"))
        }
    }
}

fn problem(Invalid { status, detail }: Invalid) -> Reply {
    (
        status,
        Problem::CONTENT_TYPE,
        Problem::new(status, &detail).json().into(),
    )
}
