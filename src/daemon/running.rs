//! A gateway with its listeners: how it starts, and how it drains.

use std::fmt::Display;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::handover_protocol::Predecessor;
use super::open_state_dir::StateSlot;
use super::signals::notify;
use super::sockets::Sockets;
use super::state_dir_lock::{Claim, Owner};
use crate::admin::Admin;
use crate::clock;
use crate::config::{Config, Input};
use crate::gateway::{self, Gateway, Process, StateDir};
use crate::limit::Time;
use crate::policy::Secret;
use crate::server::{self, Listener, Role, Service, Workers};

const ADMIN: Role = Role::Private {
    max_connections: 256,
};

/// How long a drain waits for the holds of requests that it has cut off to be settled.
const LAST_CHARGES: std::time::Duration = std::time::Duration::from_secs(1);

/// What to run.
pub struct Start {
    pub config: Config,
    /// The config's file, and all that was read for it.
    pub source: Option<(PathBuf, Vec<Input>)>,
    /// Tells this config from others, so that each has its own default `state_dir`.
    pub config_id: String,
    /// Whether running the same command line again gives the same gateway, as an upgrade does.
    pub can_upgrade: bool,
}

/// A gateway that has just begun to serve.
pub struct Ready<'a> {
    pub gateway: &'a Gateway,
    pub listeners: Vec<SocketAddr>,
    pub admin: Option<SocketAddr>,
}

pub struct Daemon {
    pub gateway: Arc<Gateway>,
    pub sockets: Sockets,
    workers: Workers,
    pub proxy: Arc<Service<Arc<Gateway>>>,
    pub admin: Arc<Service<Admin>>,
    /// Shared with the admin listener, for `/readyz`.
    stopping: Arc<AtomicBool>,
    pub state: Arc<StateSlot>,
    pub can_upgrade: bool,
    /// Has a receiver while a predecessor's requests are counted through this process.
    predecessor: watch::Sender<()>,
}

pub fn cannot_start(error: impl Display) -> String {
    format!("cannot start: {error}")
}

/// The secret for a config that has none: the one that is kept in `state_dir`, or the
/// predecessor's, or a new one.
fn generated_secret(
    predecessor: Option<&Predecessor>,
    state_dir: Option<&StateDir>,
) -> Result<Secret, String> {
    let secret = match predecessor {
        Some(predecessor) => predecessor.secret.clone(),
        None => {
            let mut random = [0; 32];
            getrandom::fill(&mut random).map_err(cannot_start)?;
            Secret::new(&hex::encode(random))
        }
    };
    match state_dir {
        Some(folder) => folder.secret(secret),
        None => Ok(secret),
    }
}

impl Daemon {
    pub async fn start(
        start: Start,
        sockets: Sockets,
        workers: Workers,
        owner: Owner,
        claim: Claim,
    ) -> Result<Daemon, String> {
        let Start {
            config,
            source,
            can_upgrade,
            ..
        } = start;
        let mut predecessor = Predecessor::find().map_err(cannot_start)?;
        let state_dir = match &config.settings.state_dir {
            Some(folder) => Some(Arc::new(StateDir::open(folder)?)),
            None => None,
        };
        let secret = generated_secret(predecessor.as_ref(), state_dir.as_deref())?;
        let process = Process::start(secret).map_err(cannot_start)?;
        *process.telemetry.save_failure.lock() = claim.failure;
        let (path, inputs) = source.unzip();
        let gateway =
            Arc::new(Gateway::new(process, config, path, inputs.unwrap_or_default()).await?);

        let memory = &gateway.process.engine.memory;
        memory.follow_calendar(clock::measure_skew(), clock::now());
        if let Some(folder) = &state_dir {
            folder.restore_hints(&gateway.process);
        }
        gateway.process.telemetry.history.restore(
            gateway.snapshot().settings.state_dir.as_deref(),
            predecessor.is_some(),
            clock::wall_now(),
        );
        if let Some(predecessor) = &mut predecessor {
            if let Some(folder) = &state_dir {
                folder.spare_newer_file();
            }
            predecessor.take_counts(memory).map_err(cannot_start)?;
        } else if let Some(folder) = &state_dir {
            folder.restore(&gateway.process)?;
        }
        gateway::start(&gateway).await.map_err(cannot_start)?;
        if let Some(folder) = state_dir.clone() {
            folder
                .save_regularly(gateway.process.clone())
                .map_err(cannot_start)?;
        }

        let state = Arc::new(StateSlot::new(state_dir, claim.lock));
        let slot = state.clone();
        gateway.on_first_need_of_state(move |settings, process| {
            slot.open_default(settings, &owner, process)
        });

        let stopping = Arc::<AtomicBool>::default();
        let admin = gateway.service(
            Admin {
                gateway: gateway.clone(),
                stopping: stopping.clone(),
            },
            ADMIN,
        );
        let proxy = gateway.service(gateway.clone(), Role::Public);
        tokio::spawn(gateway::disconnect_blocked(gateway.clone(), proxy.clone()));
        let daemon = Daemon {
            gateway,
            sockets,
            workers,
            proxy,
            admin,
            stopping,
            state,
            can_upgrade,
            predecessor: watch::Sender::new(()),
        };
        daemon.note_https_port().map_err(cannot_start)?;
        daemon
            .accept_clients()
            .and_then(|()| daemon.accept_operators())
            .map_err(cannot_start)?;
        tokio::spawn(gateway::keep_certificates(
            daemon.gateway.clone(),
            daemon.proxy.clone(),
        ));
        if let Some(predecessor) = predecessor {
            predecessor
                .take_over(
                    daemon.gateway.process.clone(),
                    daemon.predecessor.subscribe(),
                )
                .map_err(cannot_start)?;
        }
        Ok(daemon)
    }

    /// Undoes the draining that a failed upgrade has begun.
    pub fn accept_again(&self) -> io::Result<()> {
        if self.admin.is_draining() {
            self.admin.resume();
            self.accept_operators()?;
        }
        Ok(())
    }

    /// Waits for a save that is under way, and says whether saving was on.
    pub async fn pause_saving(&self) -> bool {
        let Some(folder) = self.state.get() else {
            return false;
        };
        tokio::task::spawn_blocking(move || folder.stop_saving())
            .await
            .unwrap_or(false)
    }

    /// The config may say port 0, so only the socket knows where a redirect must lead.
    fn note_https_port(&self) -> io::Result<()> {
        let listeners = &self.gateway.snapshot().settings.server.listeners;
        if let Some(first) = listeners.iter().position(Listener::is_tls) {
            let port = self.sockets.listeners[first].local_addr()?.port();
            self.gateway.process.proxy.https_port.get_or_init(|| port);
        }
        Ok(())
    }

    fn accept_clients(&self) -> io::Result<()> {
        for (index, socket) in self.sockets.listeners.iter().enumerate() {
            server::accept(&self.proxy, socket, Some(index), &self.workers)?;
        }
        Ok(())
    }

    fn accept_operators(&self) -> io::Result<()> {
        if let Some(socket) = &self.sockets.admin {
            server::accept(&self.admin, socket, None, &Workers::here())?;
        }
        Ok(())
    }

    pub fn announce(&self) -> io::Result<Ready<'_>> {
        let snapshot = self.gateway.snapshot();
        let mut listeners = Vec::new();
        for (socket, listener) in self
            .sockets
            .listeners
            .iter()
            .zip(&snapshot.settings.server.listeners)
        {
            let address = socket.local_addr()?;
            let scheme = if listener.is_tls() { "https" } else { "http" };
            info!("listening on {scheme}://{address}");
            listeners.push(address);
        }
        let admin = self
            .sockets
            .admin
            .as_ref()
            .map(TcpListener::local_addr)
            .transpose()?;
        if let Some(address) = admin {
            info!("status page on http://{address}");
        }
        if let Some(folder) = &snapshot.settings.state_dir {
            let real = folder.canonicalize().unwrap_or_else(|_| folder.clone());
            info!("state is kept in {}", real.display());
        }
        let version = env!("CARGO_PKG_VERSION");
        info!(
            "weir {version} is ready: process {}, config {}",
            std::process::id(),
            snapshot.version
        );
        notify(NotifyState::Ready);
        Ok(Ready {
            gateway: &self.gateway,
            listeners,
            admin,
        })
    }

    fn close_ports(&mut self) {
        self.proxy.drain();
        self.sockets.listeners.clear();
    }

    /// Takes no more requests, and returns when the last has ended.
    async fn finish_requests(&mut self) {
        self.proxy.accept_held().await;
        self.close_ports();
        info!("draining");
        self.proxy.idle().await;
        // The requests of the process before this one are still counted here.
        self.predecessor.closed().await;
    }

    /// Waits for requests in flight, up to `timeouts.drain` or until `cut_short` returns, and saves
    /// what must last.
    pub async fn drain(&mut self, cut_short: impl Future<Output = ()>) -> Result<(), String> {
        self.stopping.store(true, Ordering::Relaxed);
        let snapshot = self.gateway.snapshot();
        tokio::select! {
            biased;
            () = self.finish_requests() => {}
            () = cut_short => {}
            () = sleep(snapshot.settings.server.timeouts.drain) => {
                warn!("`timeouts.drain` is over, so open connections are cut");
            }
        }
        // A second signal or the deadline may have come while the ports were still open.
        self.close_ports();
        // Requests that are cut are charged for what they have had.
        let _ = self.gateway.process.engine.shutdown.set(());
        self.proxy.disconnect_all();
        let _ = tokio::time::timeout(LAST_CHARGES, self.proxy.idle()).await;
        let snapshot = self.gateway.snapshot();
        let engine = &snapshot.proxy.engine;
        engine.take_in_holds(clock::now()).await;
        engine.state.hand_over_api_holds(clock::now());
        engine
            .state
            .expire_api_holds(Time::NEVER, clock::now())
            .await;
        if let Some(redis) = &self.gateway.snapshot().proxy.engine.redis {
            let _ = tokio::time::timeout(LAST_CHARGES, redis.quiet()).await;
            redis.return_leases(Time::NEVER, clock::now()).await;
            redis.send_pending_settlements(clock::now()).await;
        }
        let state = &self.gateway.process.engine;
        state.redis_backlog.hand_over_pending(&state.memory);
        let mut stored = state.usage.store(clock::wall_now()).await;
        if stored.is_err() {
            state.usage.hand_over(&state.memory).await;
            stored = state.usage.store(clock::wall_now()).await;
        }
        self.gateway.save_history();
        let mut saved = Ok(());
        if let Some(folder) = self.state.get() {
            saved = folder.save(&self.gateway.process);
            folder.stop_saving();
        }
        self.gateway.process.telemetry.access.flush();
        info!("stopped");
        saved.and(stored)
    }
}
