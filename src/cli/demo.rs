//! `weir demo`.

use std::fs::Permissions;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use clap::Args;
use sha2::{Digest, Sha256};

use super::{Outcome, complain, print};
use crate::config::{self, parse_listen};
use crate::daemon::{self, Ready, Start};
use crate::request::query_pairs;
use crate::server::{self, Downstream, Handler, Peer, Role};
use crate::wire::HeaderBuf;

const PASSWORD: &str = "sesame";
const SITE: &str = "<!doctype html><title>Sample site</title><h1>Welcome to the sample site</h1>\n";

#[derive(Args)]
pub struct Options {
    /// Where to listen [default: 127.0.0.1:8080, or a free port if that is taken]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
}

pub fn run(options: Options) -> Outcome {
    let listen = options
        .listen
        .map(|text| parse_listen(&text).map_err(|help| format!("--listen: {help}")))
        .transpose()?;
    let backend = TcpListener::bind("127.0.0.1:0")?;
    backend.set_nonblocking(true)?;
    let digest = |key| hex::encode(Sha256::digest(key));
    let policy = include_str!("demo.yaml")
        .replace(
            "@LISTEN@",
            &listen.map_or_else(|| free_address(8080), Ok)?.to_string(),
        )
        .replace("@ADMIN@", &free_address(9090)?.to_string())
        .replace("@BACKEND@", &backend.local_addr()?.to_string())
        .replace("@FREE@", &digest("demo-free"))
        .replace("@PRO@", &digest("demo-pro"));
    let folder = tempfile::Builder::new()
        .prefix("weir-demo-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .map_err(|error| format!("cannot write the demo's config: {error}"))?;
    let path = folder.path().join("weir.yaml");
    std::fs::write(&path, policy)
        .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    serve(&path, backend)
}

fn serve(path: &Path, backend: TcpListener) -> Outcome {
    let loaded = config::load(path);
    let start = Start {
        config: loaded.config?,
        source: Some((path.to_owned(), loaded.inputs)),
        config_id: daemon::config_id(path),
        can_upgrade: false,
    };
    Ok(daemon::run(start, |ready| {
        let service = ready.gateway.service(
            Sample,
            Role::Private {
                max_connections: 10_000,
            },
        );
        if let Err(error) = server::accept(&service, &backend, None, &server::Workers::here()) {
            complain(&format!("error: the sample backend cannot start: {error}"));
        }
        let _ = print(&guide(ready, path));
    })?)
}

/// On loopback: `port` if it is free, and otherwise any.
fn free_address(port: u16) -> std::io::Result<SocketAddr> {
    TcpListener::bind(("127.0.0.1", port))
        .or_else(|_| TcpListener::bind("127.0.0.1:0"))?
        .local_addr()
}

fn guide(ready: &Ready<'_>, path: &Path) -> String {
    let url = format!("http://{}", ready.listeners[0]);
    let admin = ready
        .admin
        .map(|address| address.to_string())
        .unwrap_or_default();
    let path = path.display();
    format!(
        "
Weir is on {url}, in front of a sample backend. Try these in another terminal.

A request that passes, with its quota headers:
  curl -i {url}/
The limit per address, 5 a minute:
  curl -s '{url}/?n=[1-5]'
The limit per API key, 8 a minute:
  curl -s -H 'X-API-Key: demo-free' '{url}/?n=[1-9]'
The budget by cost, where an export takes 40 of 100:
  curl -s -H 'X-API-Key: demo-pro' '{url}/export?n=[1-3]'
A right password, then wrong ones until strangers are locked out, then the owner's device again:
  curl -s -c {path}.cookies -d 'user=pat&password={PASSWORD}' {url}/login
  curl -s -d 'user=pat&password=guess' '{url}/login?n=[1-16]'
  curl -s -b {path}.cookies -d 'user=pat&password={PASSWORD}' {url}/login
A visit to a site, and then a flood. Strangers are challenged, while that visitor and a real crawler are served:
  curl -s -c {path}.visitor -H 'Accept: text/html' {url}/site
  curl -s -i -H 'Accept: text/html' '{url}/site?n=[1-200]' | grep -i -m 1 weir_challenge
  curl -s --retry 2 -b {path}.visitor -H 'Accept: text/html' {url}/site
  curl -s --retry 2 -A DemoBot -H 'X-Forwarded-For: 192.0.2.7' {url}/site
To see it in a browser, open {url}/site and start this flood, which lasts two minutes.
Your page still reloads at once, and a private window gets the challenge first:
    for n in $(seq 240); do curl -s '{url}/site?n=[1-30]' >/dev/null; sleep 0.5; done

Status page:    http://{admin}
Edit and save:  {path}
Ask about you:  weir why --ip 127.0.0.1 --admin {admin}
Ctrl-C stops it.

"
    )
}

/// Responds with 200 to everything but a wrong password.
struct Sample;

impl Handler for Sample {
    async fn handle(&self, client: &mut Downstream, _: Peer) {
        let mut fields = HeaderBuf::default();
        if client.head().path() == b"/site" {
            fields.add("Content-Type", "text/html; charset=utf-8");
            return client.respond(200, fields, SITE.into()).await;
        }
        let (status, message) = if client.head().path() == b"/login" {
            let body = client.read_whole().await.unwrap_or_default();
            let in_json = serde_json::from_slice::<serde_json::Value>(&body)
                .is_ok_and(|json| json["password"] == PASSWORD);
            let is_right = in_json
                || query_pairs(&body).any(|(name, value)| name == "password" && value == PASSWORD);
            if is_right {
                (200, "welcome")
            } else {
                (401, "wrong password")
            }
        } else {
            (200, "hello from the sample backend")
        };
        fields.add("Content-Type", "application/json");
        client
            .respond(
                status,
                fields,
                format!("{{\"status\":{status},\"message\":\"{message}\"}}\n").into(),
            )
            .await;
    }
}
