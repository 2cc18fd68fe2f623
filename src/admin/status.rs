//! The gateway's state, for `status` and `/metrics`.

use strum::IntoEnumIterator;

use super::certificates;
use super::json_types::{
    CapacityStatus, ConfigStatus, LimitStatus, LoginStatus, Reloaded, ServerStatus, Status,
    StoreStatus, UpstreamStatus,
};
use crate::clock;
use crate::engine::{CapacityReport, ChallengeEvent};
use crate::gateway::{Gateway, Reload, Snapshot};
use crate::policy::{LoginResult, describe_numbers};
use crate::proxy::Proxy;
use crate::telemetry::{Decision, Sample};

pub fn status(gateway: &Gateway) -> Status {
    let snapshot = gateway.snapshot();
    let Proxy {
        engine, recorder, ..
    } = &snapshot.proxy;
    let limits = engine.tables().enumerate().map(|(index, (limit, table))| {
        let count = |decisions: [Decision; 2]| {
            decisions
                .into_iter()
                .map(|decision| recorder.decisions(index, decision))
                .sum()
        };
        LimitStatus {
            name: limit.name.clone(),
            key: limit.key.to_string(),
            numbers: describe_numbers(limit.quota()),
            store: limit.placement.word().to_owned(),
            shadow: limit.shadow,
            keys: table.keys(),
            fair: limit.fair.as_ref().map(|fair| fair.by.to_string()),
            allowed: count([Decision::Allowed, Decision::Soft]),
            refused: count([Decision::Refused, Decision::ShadowRefused]),
        }
    });
    let logins = engine
        .policy
        .routes
        .iter()
        .enumerate()
        .filter(|(_, route)| route.login.is_some())
        .map(|(index, route)| LoginStatus {
            route: route.name.clone(),
            successes: recorder.logins(index, LoginResult::Success),
            failures: recorder.logins(index, LoginResult::Failure),
        });
    Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        started: clock::format(clock::wall(gateway.process.started), 0),
        connections: gateway.process.telemetry.metrics.connections.get(),
        config: ConfigStatus {
            version: snapshot.version.clone(),
            file: gateway.path.as_ref().map(|path| path.display().to_string()),
            loaded: clock::format(clock::wall(snapshot.loaded), 0),
            needs_restart: needs_restart(&snapshot),
            last_reload: gateway
                .last_reload()
                .map(|reload| reloaded(&reload, &snapshot)),
        },
        store: StoreStatus {
            kind: if engine.redis.is_some() {
                "redis"
            } else {
                "memory"
            }
            .to_owned(),
            address: engine
                .redis
                .as_ref()
                .map(|redis| redis.settings().to_string()),
            error: engine.redis.as_ref().and_then(|redis| redis.outage()),
        },
        upstreams: upstreams(&snapshot),
        limits: limits.collect(),
        logins: logins.collect(),
        certificates: certificates::statuses(&snapshot),
        crawlers: super::crawlers::statuses(engine),
        problems: problems(gateway),
        flood: gateway.process.telemetry.history.flood(),
        challenges: engine.policy.visitors.as_ref().map(|_| {
            let total = |event| {
                (
                    <&str>::from(event).to_owned(),
                    engine.state.visitors.total(event),
                )
            };
            ChallengeEvent::iter().map(total).collect()
        }),
        caps_reached: gateway
            .process
            .telemetry
            .caps
            .counts()
            .map(|(cap, count)| (cap.word().to_owned(), count))
            .collect(),
    }
}

fn problems(gateway: &Gateway) -> Vec<String> {
    let state = &gateway.process.engine;
    let mut problems = gateway.process.telemetry.problems();
    problems.extend(state.usage.failure());
    if gateway.snapshot().proxy.engine.policy.visitors.is_some() {
        problems.extend(state.visitors.problem());
    }
    let dropped = state.redis_backlog.dropped();
    if dropped > 0 {
        problems.push(format!(
            "{dropped} charges could not wait for Redis, so limits have counted too little"
        ));
    }
    problems.extend(
        state
            .verified
            .failure()
            .map(|cause| format!("API keys cannot be verified: {cause}")),
    );
    problems
}

pub fn reloaded(reload: &Reload, snapshot: &Snapshot) -> Reloaded {
    Reloaded {
        ok: !reload.diagnostics.has_errors(),
        at: clock::format(clock::wall(reload.at), 0),
        version: snapshot.version.clone(),
        needs_restart: needs_restart(snapshot),
        diagnostics: reload.diagnostics.to_string(),
    }
}

fn needs_restart(snapshot: &Snapshot) -> Vec<String> {
    snapshot
        .needs_restart
        .iter()
        .map(ToString::to_string)
        .collect()
}

fn upstreams(snapshot: &Snapshot) -> Vec<UpstreamStatus> {
    let all = snapshot.proxy.upstreams.iter().map(|upstream| {
        let servers = upstream.servers();
        let resolved = servers.iter().map(|server| ServerStatus {
            server: server.to_string(),
            healthy: upstream.is_healthy(server) && !server.is_failing(),
            in_flight: server.in_flight(),
            weight: upstream.weight_of(server),
        });
        let unresolved = (upstream.settings.servers.iter())
            .filter(|endpoint| servers.iter().all(|server| server.endpoint != **endpoint))
            .map(|endpoint| ServerStatus {
                server: endpoint.to_string(),
                healthy: false,
                in_flight: 0,
                weight: None,
            });
        let name = upstream.settings.name.clone();
        let report = snapshot
            .proxy
            .engine
            .state
            .in_flight
            .report(&name, clock::now());
        UpstreamStatus {
            name,
            servers: resolved.chain(unresolved).collect(),
            capacity: report.as_ref().map(capacity),
        }
    });
    all.collect()
}

fn capacity(report: &CapacityReport) -> CapacityStatus {
    CapacityStatus {
        auto: report.is_auto(),
        limit: report.limit,
        in_flight: report.in_flight,
        waiting: report.waiting,
        short: report.is_short,
        reason: report.explanation(),
    }
}

fn upstream_samples(upstream: &UpstreamStatus) -> Vec<Sample> {
    let mut samples = Vec::new();
    let mut add = |name, help, server: Option<&ServerStatus>, value| {
        let sample = Sample::new(name, help, value).label("upstream", &upstream.name);
        samples.push(match server {
            Some(server) => sample.label("server", &server.server),
            None => sample,
        });
    };
    for server in &upstream.servers {
        let help = "1 if the server passes its checks and answers requests.";
        add(
            "weir_upstream_healthy",
            help,
            Some(server),
            server.healthy.into(),
        );
        let help = "Requests in flight at the server, with streams and tunnels.";
        add(
            "weir_server_in_flight",
            help,
            Some(server),
            server.in_flight.into(),
        );
    }
    if let Some(capacity) = &upstream.capacity {
        let help = "The present limit of max_in_flight.";
        add("weir_upstream_limit", help, None, capacity.limit.into());
        let help = "Requests that hold a slot under max_in_flight.";
        add(
            "weir_upstream_in_flight",
            help,
            None,
            capacity.in_flight.into(),
        );
        let help = "Requests that wait for a slot under max_in_flight.";
        add(
            "weir_upstream_queue_depth",
            help,
            None,
            capacity.waiting as u64,
        );
    }
    samples
}

/// A server without a health check is otherwise known to be down only once a request has failed.
pub async fn probed_upstreams(snapshot: &Snapshot) -> Vec<UpstreamStatus> {
    let mut statuses = upstreams(snapshot);
    let mut probes = Vec::new();
    for (upstream, status) in snapshot.proxy.upstreams.iter().zip(&mut statuses) {
        for (server, status) in upstream.servers().into_iter().zip(&mut status.servers) {
            probes.push(async move { status.healthy &= server.is_listening().await });
        }
    }
    futures_util::future::join_all(probes).await;
    statuses
}

pub fn metrics(gateway: &Gateway) -> String {
    let snapshot = gateway.snapshot();
    let is_valid = gateway
        .last_reload()
        .is_none_or(|reload| !reload.diagnostics.has_errors());
    let (engine, now) = (&snapshot.proxy.engine, clock::now());
    let records = engine.state.memory.blocks.records();
    let blocks = records
        .iter()
        .filter(|record| record.blocks_at(now))
        .count();
    let grants = super::blocks_and_grants::grants(engine, now).grants.len();
    let mut samples = vec![
        Sample::new(
            "weir_config_valid",
            "0 while the last reload has failed.",
            is_valid.into(),
        ),
        Sample::new("weir_blocks", "Blocks in force.", blocks as u64),
        Sample::new("weir_grants", "Grants in force.", grants as u64),
    ];
    samples.extend(super::history::samples(gateway));
    samples.extend(certificates::samples(&snapshot));
    samples.extend(upstreams(&snapshot).iter().flat_map(upstream_samples));
    gateway.process.telemetry.metrics.render(engine, samples)
}
