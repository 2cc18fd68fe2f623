//! Builds a snapshot from a config, keeping what it can of the one before.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::{Process, crawler_dns, crawler_lists, jwks, key_service};
use crate::acme::CertStorage;
use crate::clock;
use crate::config::{Config, Settings};
use crate::engine::Engine;
use crate::limit::Time;
use crate::policy::{KeySet, Policy, Secret};
use crate::proxy::{Proxy, auth_service};
use crate::server::Listener;
use crate::store::RedisStore;
use crate::store::usage::UsageStorage;
use crate::telemetry::{Destination, Recorder, log};
use crate::upstream::{self, Upstream};

/// All that one config decides.
pub struct Snapshot {
    pub proxy: Proxy,
    /// Those in force: a setting that needs a restart keeps its old value.
    pub settings: Settings,
    pub version: String,
    pub loaded: Time,
    /// The fields whose new values are not in force.
    pub needs_restart: Vec<&'static str>,
}

impl Snapshot {
    /// All that can fail comes before anything that changes the running gateway.
    pub(super) async fn build(
        config: Config,
        process: &Process,
        previous: Option<&Snapshot>,
    ) -> Result<Snapshot, String> {
        let Config {
            policy,
            mut settings,
            version,
            ..
        } = config;
        let needs_restart = match previous {
            Some(previous) => keep_fixed(&mut settings, &previous.settings),
            None => Vec::new(),
        };
        let previous = previous.map(|previous| &previous.proxy);
        let upstreams = upstreams(&settings, previous)?;
        let access_log = Destination::open(settings.log.file.as_deref())?;

        join_all(upstreams.iter().map(upstream::resolve_new)).await;
        let redis = redis(&settings, process, previous).await;
        let token_keys = token_keys(&policy, previous).await;

        let secret = secret(&settings, process);
        let storage = |acme| {
            CertStorage::new(
                acme,
                settings.state_dir.as_deref(),
                redis.clone(),
                secret.clone(),
            )
        };
        let acme_config = settings
            .acme
            .as_ref()
            .map(|acme| (acme.clone(), storage(acme)));
        process.manager.configure(acme_config).await;
        log::configure(&settings.log);
        process.telemetry.access.send_to(access_log);
        let capacities = settings.capacities();
        let sent_types = settings
            .webhook
            .as_ref()
            .map(|webhook| webhook.types.clone());
        process
            .telemetry
            .history
            .send_types(sent_types.unwrap_or_default());
        let recorder = Recorder::new(
            process.telemetry.clone(),
            &policy,
            &capacities,
            settings.log.access,
            settings.keeps_history(),
        );
        let loaded = clock::now();
        process
            .engine
            .usage
            .configure(settings.usage_days.map(|days| {
                UsageStorage {
                    days,
                    folder: settings
                        .state_dir
                        .as_ref()
                        .map(|folder| folder.join("usage")),
                    redis: redis.clone(),
                }
            }));
        prepare_crawlers(&policy, &settings, process, previous);
        let mut engine = Engine::new(
            policy,
            &capacities,
            secret,
            process.engine.clone(),
            redis,
            loaded,
        );
        let keys = engine.policy.api_keys.as_ref();
        let verify = keys.and_then(|keys| keys.verify.as_ref());
        engine.key_service = verify.map(|verify| key_service::key_service(verify, &engine.policy));
        engine.auth_service = Some(auth_service(&engine.policy));
        if let Some(keys) = token_keys {
            engine.tokens.set_keys(keys);
        }
        let proxy = Proxy {
            engine,
            upstreams,
            recorder,
            settings: settings.response.clone(),
            listeners: settings.server.listeners.clone(),
            state: process.proxy.clone(),
        };
        Ok(Snapshot {
            proxy,
            settings,
            version,
            loaded,
            needs_restart,
        })
    }

    /// Its work in the background, which ends when the set is dropped.
    pub(super) fn start_tasks(&self) -> JoinSet<()> {
        let upstreams = self.proxy.upstreams.iter().cloned();
        let mut tasks: JoinSet<()> = upstreams.map(upstream::maintain).collect();
        let Engine { policy, state, .. } = &self.proxy.engine;
        for url in crawler_lists::urls(&policy.crawlers) {
            let state_dir = self.settings.state_dir.clone();
            tasks.spawn(crawler_lists::refresh(
                state.clone(),
                url.clone(),
                state_dir,
            ));
        }
        if !crawler_domains(policy).is_empty() {
            tasks.spawn(crawler_dns::check_queued(
                state.clone(),
                policy.crawlers.clone().into(),
            ));
        }
        tasks
    }

    /// Logs that it is serving, and which counts it does not carry over from `previous`.
    pub(super) fn announce(&self, previous: &Snapshot) {
        let engine = &self.proxy.engine;
        let old_engine = &previous.proxy.engine;
        for index in 0..engine.policy.limits.len() {
            announce_limit(&engine.policy, index, &old_engine.policy);
        }
        if old_engine.secret != engine.secret {
            warn!(
                "the secret has changed: counts by account start afresh, and known devices and visitors are forgotten"
            );
        }
        if !self.needs_restart.is_empty() {
            warn!(
                "these changes need a restart, and are not in force: {}",
                self.needs_restart.join(", ")
            );
        }
        info!("reloaded: config {} is serving", self.version);
    }
}

/// Makes what is known of crawlers' addresses fit the new policy.
fn prepare_crawlers(
    policy: &Policy,
    settings: &Settings,
    process: &Process,
    previous: Option<&Proxy>,
) {
    let known = &process.engine.crawlers;
    crawler_lists::restore(known, &policy.crawlers, settings.state_dir.as_deref());
    if previous.is_some_and(|old| crawler_domains(&old.engine.policy) != crawler_domains(policy)) {
        known.reverse_dns.forget_failures();
    }
}

fn crawler_domains(policy: &Policy) -> Vec<&String> {
    policy
        .crawlers
        .iter()
        .flat_map(|crawler| &crawler.domains)
        .collect()
}

fn announce_limit(policy: &Policy, index: usize, old: &Policy) {
    let limit = &policy.limits[index];
    let name = &limit.name;
    let Some(was) = old.limit_index(name) else {
        return info!("limit `{name}` is new, and starts afresh");
    };
    if old.limits[was].identity() != limit.identity() {
        warn!(
            "limit `{name}` starts afresh: its key, algorithm, unit, store or window has changed"
        );
    } else if policy.moves_windows(index, old, was) {
        warn!(
            "limit `{name}` starts afresh for the clients whose plan now has a window of another length"
        );
    }
}

fn upstreams(settings: &Settings, previous: Option<&Proxy>) -> Result<Vec<Arc<Upstream>>, String> {
    let running = previous.map_or(&[][..], |previous| &previous.upstreams);
    let mut upstreams = Vec::new();
    for settings in &settings.upstreams {
        let same = running
            .iter()
            .find(|upstream| upstream.settings.name == settings.name);
        upstreams.push(Arc::new(Upstream::new(
            settings.clone(),
            same.map(Arc::as_ref),
        )?));
    }
    Ok(upstreams)
}

async fn redis(
    settings: &Settings,
    process: &Process,
    previous: Option<&Proxy>,
) -> Option<Arc<RedisStore>> {
    let wanted = settings.redis.as_ref()?;
    match previous.and_then(|previous| previous.engine.redis.as_ref()) {
        Some(running) if running.settings() == wanted => Some(running.clone()),
        _ => Some(RedisStore::start(wanted.clone(), process.engine.redis_backlog.clone()).await),
    }
}

/// `None` unless they come from a URL, and can be had.
async fn token_keys(policy: &Policy, previous: Option<&Proxy>) -> Option<KeySet> {
    let url = jwks::url(policy)?;
    match previous {
        Some(previous) if jwks::url(&previous.engine.policy) == Some(url) => {
            Some(previous.engine.tokens.keys())
        }
        _ => jwks::fetch_keys(url).await,
    }
}

fn secret(settings: &Settings, process: &Process) -> Secret {
    match &settings.secret {
        Some(secret) => secret.clone(),
        // Instances that share Redis must make the same digests, so they cannot each use a secret
        // of their own.
        None if settings.redis.is_some() => Secret::new(""),
        None => process.generated_secret.clone(),
    }
}

/// Puts back the settings that cannot change while the process runs, and names those that differed.
fn keep_fixed(new: &mut Settings, running: &Settings) -> Vec<&'static str> {
    let mut changed = Vec::new();
    if keep_listeners(&mut new.server.listeners, &running.server.listeners) {
        changed.push("listen");
    }
    let address = |settings: &Settings| settings.admin.as_ref().map(|admin| admin.listen);
    if address(new) != address(running) {
        let new_token = new.admin.take().and_then(|admin| admin.token);
        new.admin = running.admin.clone();
        // A token that was removed for a move to loopback must still guard the old listener.
        if let Some(admin) = new.admin.as_mut().filter(|_| new_token.is_some()) {
            admin.token = new_token;
        }
        changed.push("admin.listen");
    }
    if new.threads != running.threads {
        new.threads = running.threads;
        changed.push("threads");
    }
    if new.keep_state_dir(running) {
        changed.push("state_dir");
    }
    changed
}

/// Makes `new` the running listeners, with the certificates that it has for them. Says whether it
/// differed otherwise.
fn keep_listeners(new: &mut Vec<Listener>, running: &[Listener]) -> bool {
    let kind = |listener: &Listener| {
        (
            listener.address,
            listener.is_tls(),
            listener.proxy_protocol,
            listener.decide,
        )
    };
    let mut wanted = std::mem::take(new);
    let mut has_changed = wanted.len() != running.len();
    for listener in running {
        match wanted
            .iter()
            .position(|other| kind(other) == kind(listener))
        {
            Some(same) => new.push(wanted.remove(same)),
            None => {
                new.push(listener.clone());
                has_changed = true;
            }
        }
    }
    has_changed
}
