//! Feeds the history once a second: with the traffic, and with events about servers and certificates.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use siphasher::sip::SipHasher13;

use super::certificate_states::{Condition, certificate_states};
use super::{Gateway, Snapshot};
use crate::clock;
use crate::history::{Event, EventType, History, quoted};
use crate::limit::Time;
use crate::store::Unsaved;

const SECOND: Duration = Duration::from_secs(1);
/// A certificate that stays in one bad condition is reported again after this long.
const REMIND_AFTER: Duration = Duration::from_secs(86_400);
/// A new process takes every server to be healthy. So for this long it does not believe that a server is up
/// which an earlier process has reported as down.
const LEARNING: Duration = Duration::from_secs(30);

pub(super) async fn sample_traffic(gateway: Arc<Gateway>) {
    loop {
        let into_second = clock::wall_now().as_micros() % 1_000_000;
        tokio::time::sleep(SECOND - Duration::from_micros(into_second)).await;
        gateway.sample();
    }
}

/// Writes the history to disk. It has a task of its own, so that a slow disk delays no sample.
pub(super) async fn store_history(gateway: Arc<Gateway>) {
    let (telemetry, wall) = (gateway.process.telemetry.clone(), clock::wall_now());
    let state_dir = gateway.snapshot().settings.state_dir.clone();
    if telemetry.history.needs_storing(state_dir.as_deref(), wall) {
        let store = move || telemetry.history.store(state_dir.as_deref(), wall);
        let _ = tokio::task::spawn_blocking(store).await;
    }
}

pub(super) async fn watch_health(gateway: Arc<Gateway>) {
    let history = &gateway.process.telemetry.history;
    let mut seen_down = Vec::new();
    loop {
        tokio::time::sleep(SECOND).await;
        let snapshot = gateway.snapshot();
        if snapshot.settings.keeps_history() && !history.is_retired() {
            let is_learning = clock::now().since(gateway.process.started) < LEARNING;
            check_servers(&snapshot, history, is_learning.then_some(&mut seen_down)).await;
            check_certificates(&snapshot, history, clock::wall_now());
        }
    }
}

impl Gateway {
    fn sample(&self) {
        let (telemetry, now) = (&self.process.telemetry, clock::now());
        let snapshot = self.snapshot();
        if !snapshot.settings.keeps_history() {
            return;
        }
        let mut second = telemetry.sampler.sample(&telemetry.top, now);
        for kind in ["user", "visitor"] {
            if let Some(ranking) = second.clients.get_mut(kind) {
                ranking.rename(|name| snapshot.proxy.engine.digest_if_account(name));
            }
        }
        telemetry.history.observe(second, clock::wall(now));
    }

    /// Saves the history up to this moment. After an upgrade, the new process gets what is in no file. It blocks.
    pub fn save_history(&self) {
        let (snapshot, wall) = (self.snapshot(), clock::wall_now());
        let (telemetry, memory) = (&self.process.telemetry, &self.process.engine.memory);
        let state_dir = snapshot.settings.state_dir.as_deref();
        if !snapshot.settings.keeps_history() {
            return;
        }
        self.sample();
        telemetry.history.queue_notices(telemetry.notices.take());
        if memory.is_handed_over() {
            let send = |part| {
                memory.hand_over(Unsaved::History(part));
            };
            telemetry.history.hand_over(state_dir, wall, send);
        } else {
            telemetry.history.store_all(state_dir, wall);
        }
    }

    /// Records an event that a command or a reload has caused. A `source` throttles it.
    pub fn report(
        &self,
        source: Option<&str>,
        kind: EventType,
        text: String,
        details: serde_json::Value,
    ) {
        let (history, wall) = (&self.process.telemetry.history, clock::wall_now());
        let event = Event::new(kind, text, details, wall);
        match source {
            _ if !self.snapshot().settings.keeps_history() => {}
            Some(source) => history.report_throttled(source, event, wall),
            None => history.report(event, wall),
        }
    }
}

/// Reports each server whose state differs from its last event. While this process is [learning](LEARNING),
/// `seen_down` has the servers that it has found down itself.
async fn check_servers(
    snapshot: &Snapshot,
    history: &History,
    mut seen_down: Option<&mut Vec<(String, String)>>,
) {
    let mut reported_down = history.servers_down();
    for upstream in &snapshot.proxy.upstreams {
        let servers = upstream.servers();
        // A name that has no address counts as a server that is down, until it has one.
        let mut states: Vec<_> = (servers.iter())
            .map(|server| {
                let is_up = upstream.is_healthy(server) && !server.is_failing();
                (server.to_string(), is_up, Some(server))
            })
            .collect();
        for endpoint in &upstream.settings.servers {
            let name = endpoint.to_string();
            if states.iter().all(|(other, ..)| *other != name) {
                let resolved = servers.iter().find(|server| server.endpoint == *endpoint);
                states.push((name, resolved.is_some(), resolved));
            }
        }
        for (name, is_up, server) in states {
            let id = (upstream.settings.name.clone(), name);
            if let Some(seen) = seen_down
                .as_mut()
                .filter(|seen| !is_up && !seen.contains(&id))
            {
                seen.push(id.clone());
            }
            let was_up = !reported_down.remove(&id);
            let is_news = match server {
                _ if is_up == was_up => false,
                Some(server) if is_up => {
                    seen_down.as_ref().is_none_or(|seen| seen.contains(&id))
                        && server.is_listening().await
                }
                _ => true,
            };
            if is_news {
                report_server(history, id, is_up);
            }
        }
    }
    // These are no longer in the config.
    for id in reported_down {
        history.set_server_down(id, false);
    }
}

fn report_server(history: &History, (upstream, server): (String, String), is_up: bool) {
    let (kind, state) = match is_up {
        true => (EventType::ServerUp, "up again"),
        false => (EventType::ServerDown, "down"),
    };
    let text = format!(
        "The server {} of {} is {state}.",
        quoted(&server),
        quoted(&upstream)
    );
    let wall = clock::wall_now();
    let event = Event::new(
        kind,
        text,
        json!({ "upstream": upstream, "server": server }),
        wall,
    );
    history.report_throttled(&format!("server {upstream} {server}"), event, wall);
    history.set_server_down((upstream, server), !is_up);
}

fn check_certificates(snapshot: &Snapshot, history: &History, wall: Time) {
    for state in certificate_states(snapshot, wall) {
        if matches!(state.condition, Condition::Valid | Condition::Pending) {
            continue;
        }
        let (hosts, condition) = (state.hosts.join(", "), <&str>::from(state.condition));
        let expires = state.expires.map(|time| clock::format(time, 0));
        let description = format!("certificate {hosts} {condition} {expires:?}");
        let id = SipHasher13::new().hash(description.as_bytes());
        if !history.is_first(id, wall + REMIND_AFTER, wall) {
            continue;
        }
        let trouble = match &state.error {
            Some(error) => format!("is failing: {}", quoted(error)),
            None => format!("expires at {}", expires.as_deref().unwrap_or_default()),
        };
        let details = json!({
            "hosts": state.hosts,
            "source": state.source,
            "state": condition,
            "expires": expires,
            "error": state.error,
        });
        let text = format!("The certificate for {} {trouble}.", quoted(&hosts));
        history.report(
            Event::new(EventType::CertificateFailing, text, details, wall),
            wall,
        );
    }
}
