//! The work that goes on for as long as the process does.

use std::sync::Arc;
use std::time::Duration;

use super::{Gateway, config_watch, jwks};
use crate::clock;
use crate::server::{Handler, Service};

/// The pause between rounds of background work. It also keeps the connection to Redis from looking idle.
const TICK: Duration = Duration::from_millis(250);

/// How often usage and the history are written to disk.
const STORE_EVERY: Duration = Duration::from_secs(1);

/// Starts the first snapshot's tasks, the exchange of blocks, the history and its events, the
/// sweeping of idle keys, and the watch on the files.
pub async fn start(gateway: &Arc<Gateway>) -> std::io::Result<()> {
    *gateway.tasks.lock().await = gateway.snapshot().start_tasks();
    tokio::spawn(sync_forever(gateway.clone()));
    tokio::spawn(refresh_keys(gateway.clone()));
    repeat(gateway, STORE_EVERY, |gateway| async move {
        // The usage ledger logs its own failures.
        let _ = gateway.process.engine.usage.store(clock::wall_now()).await;
    });
    repeat(gateway, TICK, |gateway| async move {
        let engine = &gateway.snapshot().proxy.engine;
        engine.share_key_index(clock::now()).await;
    });
    repeat(gateway, TICK, |gateway| async move {
        let engine = &gateway.snapshot().proxy.engine;
        engine.maintain_api_holds(clock::now()).await;
    });
    tokio::spawn(super::history_collector::sample_traffic(gateway.clone()));
    repeat(
        gateway,
        STORE_EVERY,
        super::history_collector::store_history,
    );
    tokio::spawn(super::history_collector::watch_health(gateway.clone()));
    tokio::spawn(super::limit_events::run(gateway.clone()));
    tokio::spawn(super::webhook::run(gateway.clone()));
    let sweeping = gateway.clone();
    std::thread::Builder::new()
        .name("sweep".into())
        .spawn(move || sweep_forever(&sweeping))?;
    if gateway.path.is_some() {
        config_watch::start(gateway.clone())?;
    }
    Ok(())
}

/// Ends an address's connections when it is blocked, here or on another instance.
pub async fn disconnect_blocked(gateway: Arc<Gateway>, service: Arc<Service<impl Handler>>) {
    let blocks = &gateway.process.engine.memory.blocks;
    let mut news = blocks.news();
    loop {
        news.await;
        news = blocks.news();
        let now = clock::now();
        service.disconnect(|peer| blocks.find_address(peer, now).is_some());
    }
}

/// Obtains certificates while `service` accepts connections. One that drains could answer no
/// challenge.
pub async fn keep_certificates(gateway: Arc<Gateway>, service: Arc<Service<impl Handler>>) {
    let manager = &gateway.process.manager;
    loop {
        tokio::select! {
            biased;
            () = service.drained() => tokio::time::sleep(TICK).await,
            () = manager.run() => {}
            () = manager.follow_challenges() => {}
        }
    }
}

/// Fetches the JWKS now and then, and when none of its keys verifies a token. Reloads do not put
/// that off.
async fn refresh_keys(gateway: Arc<Gateway>) {
    let url = || jwks::url(&gateway.snapshot().proxy.engine.policy).map(str::to_owned);
    loop {
        tokio::time::sleep(jwks::PAUSE).await;
        let _ =
            tokio::time::timeout(jwks::EVERY, gateway.process.engine.unknown_key.notified()).await;
        let Some(from) = url() else { continue };
        let Some(keys) = jwks::fetch_keys(&from).await else {
            continue;
        };
        let _no_reload = gateway.tasks.lock().await;
        if url() == Some(from) {
            gateway.snapshot().proxy.engine.tokens.set_keys(keys);
        }
    }
}

/// Starts a task that runs `work` for ever, with a pause before each run.
fn repeat<F>(gateway: &Arc<Gateway>, pause: Duration, work: fn(Arc<Gateway>) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let gateway = gateway.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(pause).await;
            work(gateway.clone()).await;
        }
    });
}

/// Exchanges blocks and resets with other instances. The first exchange starts at once.
async fn sync_forever(gateway: Arc<Gateway>) {
    loop {
        // The connection to Redis logs its own failures.
        let _ = gateway.snapshot().proxy.engine.sync(clock::now()).await;
        tokio::time::sleep(TICK).await;
    }
}

fn sweep_forever(gateway: &Gateway) {
    loop {
        std::thread::sleep(TICK);
        gateway
            .process
            .engine
            .memory
            .follow_calendar(clock::measure_skew(), clock::now());
        gateway.snapshot().proxy.engine.sweep(clock::now());
    }
}
