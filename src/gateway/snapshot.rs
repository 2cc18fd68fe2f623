//! Builds a snapshot from a config, keeping what it can of the one before.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{Acceptor, Process, acceptors, chores};
use crate::clock;
use crate::config::{Config, Settings};
use crate::engine::Engine;
use crate::limit::Time;
use crate::policy::Secret;
use crate::store::RedisStore;
use crate::telemetry::{Destination, Recorder, log};
use crate::upstream::Upstream;

pub struct Snapshot {
    pub engine: Engine,
    /// Those in force: a setting that needs a restart keeps its old value.
    pub settings: Settings,
    /// In the order of the settings.
    pub upstreams: Vec<Arc<Upstream>>,
    /// One for each listener.
    pub acceptors: Vec<Acceptor>,
    pub recorder: Recorder,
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
        let needs_restart = previous
            .map(|previous| keep_fixed(&mut settings, &previous.settings))
            .unwrap_or_default();
        let acceptors = settings.listeners.iter().map(acceptors::build).collect();
        let earlier = |name: &str| {
            previous?
                .upstreams
                .iter()
                .find(|upstream| upstream.settings.name == name)
                .map(Arc::as_ref)
        };
        let upstreams = settings
            .upstreams
            .iter()
            .map(|upstream| Upstream::new(upstream.clone(), earlier(&upstream.name)).map(Arc::new));
        let upstreams = upstreams.collect::<Result<Vec<_>, _>>()?;
        let access_log = Destination::open(settings.log.file.as_deref())?;

        join_all(upstreams.iter().map(|upstream| upstream.resolve(false))).await;
        let kept = previous.and_then(|previous| previous.engine.redis.clone());
        let redis = match (&settings.redis, kept) {
            (Some(redis), Some(kept)) if kept.settings() == redis => Some(kept),
            (Some(redis), _) => Some(chores::connect(RedisStore::new(redis.clone())).await),
            (None, _) => None,
        };
        let jwks_url = policy.jwt.as_ref().and_then(|jwt| jwt.url.as_ref());
        let same_url = previous.filter(|previous| {
            previous
                .engine
                .policy
                .jwt
                .as_ref()
                .and_then(|jwt| jwt.url.as_ref())
                == jwks_url
        });
        let token_keys = match (jwks_url, same_url) {
            (Some(_), Some(previous)) => Some(previous.engine.tokens.keys()),
            (Some(url), None) => chores::fetch_keys(url).await,
            (None, _) => None,
        };
        // Instances that share Redis must make the same digests, so they cannot each use a secret
        // of their own.
        let unkeyed = || settings.redis.as_ref().map(|_| Secret::new(""));
        let secret = settings
            .secret
            .clone()
            .or_else(unkeyed)
            .unwrap_or_else(|| process.generated_secret.clone());

        log::configure(&settings.log);
        process.telemetry.access.send_to(access_log);
        let recorder = Recorder::new(process.telemetry.clone(), &policy, &settings);
        let loaded = clock::now();
        let engine = Engine::new(
            policy,
            &settings.upstreams,
            secret,
            process.state.clone(),
            redis,
            loaded,
        );
        if let Some(keys) = token_keys {
            engine.tokens.set_keys(keys);
        }
        Ok(Snapshot {
            engine,
            settings,
            upstreams,
            acceptors,
            recorder,
            version,
            loaded,
            needs_restart,
        })
    }
}

/// Puts back the settings that cannot change while the process runs, and names those that differed.
fn keep_fixed(new: &mut Settings, running: &Settings) -> Vec<&'static str> {
    let mut changed = Vec::new();
    let (listeners, listen_changed) =
        acceptors::keep_running(std::mem::take(&mut new.listeners), &running.listeners);
    new.listeners = listeners;
    changed.extend(listen_changed.then_some("listen"));
    // The token goes with the address: one that was removed for a move to loopback still guards the
    // old listener.
    if new.admin.as_ref().map(|admin| admin.listen)
        != running.admin.as_ref().map(|admin| admin.listen)
    {
        let token = new.admin.take().and_then(|admin| admin.token);
        new.admin = running.admin.clone();
        new.admin
            .iter_mut()
            .for_each(|admin| admin.token = token.clone().or(admin.token.take()));
        changed.push("admin.listen");
    }
    changed.extend(
        (std::mem::replace(&mut new.threads, running.threads) != running.threads)
            .then_some("threads"),
    );
    changed.extend(
        (std::mem::replace(&mut new.state_dir, running.state_dir.clone()) != running.state_dir)
            .then_some("state_dir"),
    );
    changed
}
