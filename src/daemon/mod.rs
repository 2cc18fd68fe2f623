//! The life of the process.
//!
//! ```text
//! starting --> serving --SIGTERM, or a successor has taken over--> draining --> saved, and gone
//!               ^    |
//!               +----+ SIGHUP, or an upgrade that fails
//! ```
//!
//! The invariant: nothing is accepted before the counts are there, from the state file or from a
//! predecessor, and nothing is saved over them once a successor has them.

mod signals;
mod sockets;
mod takeover;

use std::fmt::Display;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::admin::Admin;
use crate::config::{Config, Input};
use crate::gateway::{self, Gateway, Process, StateDir};
use crate::limit::Time;
use crate::policy::Secret;
use crate::server::{self, Role, Service};
use crate::telemetry::log;
use crate::{clock, wire};
use signals::{Order, Signals, notify};
use sockets::Sockets;
use takeover::{Predecessor, Successor};

const ADMIN: Role = Role::Private {
    max_connections: 256,
};
/// A little longer than a draining connection waits for its last request.
const LAST_REQUESTS: Duration = Duration::from_millis(1_100);

/// What to run.
pub struct Start {
    pub config: Config,
    /// The config's file, and all that was read for it.
    pub source: Option<(PathBuf, Vec<Input>)>,
    /// Whether running the same command line again gives the same gateway, as an upgrade does.
    pub can_upgrade: bool,
}

/// A gateway that has just begun to serve.
pub struct Ready<'a> {
    pub gateway: &'a Gateway,
    pub listeners: Vec<SocketAddr>,
    pub admin: Option<SocketAddr>,
}

struct Daemon {
    gateway: Arc<Gateway>,
    sockets: Sockets,
    proxy: Arc<Service<Arc<Gateway>>>,
    admin: Arc<Service<Admin>>,
    /// Shared with the admin listener, for `/readyz`.
    stopping: Arc<AtomicBool>,
    state_dir: Option<Arc<StateDir>>,
    can_upgrade: bool,
}

/// Serves until a signal ends it. The error is one line that says why it could not start.
pub fn run(start: Start, on_ready: impl FnOnce(&Ready<'_>)) -> Result<(), String> {
    let settings = &start.config.settings;
    let sockets = Sockets::open(settings)?;
    log::start(&settings.log);
    raise_limit_on_open_files();
    let runtime = runtime(settings.threads).map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        let mut signals = Signals::listen().map_err(cannot_start)?;
        let mut daemon = Daemon::start(start, sockets).await?;
        on_ready(&daemon.announce().map_err(cannot_start)?);
        daemon.serve(&mut signals).await;
        daemon.drain(&mut signals).await;
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}

fn raise_limit_on_open_files() {
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 24), most);
    }
}

fn runtime(threads: Option<usize>) -> io::Result<Runtime> {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let threads = threads.unwrap_or_else(cores);
    let mut builder = if threads == 1 {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    builder
        .worker_threads(threads)
        .thread_name("worker")
        .on_thread_park(wire::thread_rests)
        .enable_all()
        .build()
}

fn cannot_start(error: impl Display) -> String {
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
    async fn start(start: Start, sockets: Sockets) -> Result<Daemon, String> {
        let Start {
            config,
            source,
            can_upgrade,
        } = start;
        let mut predecessor = Predecessor::find().map_err(cannot_start)?;
        let state_dir = match &config.settings.state_dir {
            Some(folder) => Some(Arc::new(StateDir::open(folder)?)),
            None => None,
        };
        let secret = generated_secret(predecessor.as_ref(), state_dir.as_deref())?;
        let process = Process::start(secret).map_err(cannot_start)?;
        let (path, inputs) = source.unzip();
        let gateway =
            Arc::new(Gateway::new(process, config, path, inputs.unwrap_or_default()).await?);

        let memory = &gateway.process.engine.memory;
        if let Some(predecessor) = &mut predecessor {
            if let Some(folder) = &state_dir {
                folder.spare_newer_file();
            }
            predecessor.take_counts(memory).map_err(cannot_start)?;
        } else if let Some(folder) = &state_dir {
            folder.restore(memory)?;
        }
        gateway::start(&gateway).await.map_err(cannot_start)?;
        if let Some(folder) = state_dir.clone() {
            folder
                .save_regularly(gateway.process.clone())
                .map_err(cannot_start)?;
        }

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
            proxy,
            admin,
            stopping,
            state_dir,
            can_upgrade,
        };
        daemon.accept().map_err(cannot_start)?;
        if let Some(predecessor) = predecessor {
            predecessor.dismiss().map_err(cannot_start)?;
        }
        Ok(daemon)
    }

    fn accept(&self) -> io::Result<()> {
        let adopt = |socket: &TcpListener| tokio::net::TcpListener::from_std(socket.try_clone()?);
        for (index, socket) in self.sockets.listeners.iter().enumerate() {
            tokio::spawn(server::accept(
                self.proxy.clone(),
                adopt(socket)?,
                Some(index),
            ));
        }
        if let Some(socket) = &self.sockets.admin {
            tokio::spawn(server::accept(self.admin.clone(), adopt(socket)?, None));
        }
        Ok(())
    }

    fn announce(&self) -> io::Result<Ready<'_>> {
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

    /// Returns when it is time to drain.
    async fn serve(&self, signals: &mut Signals) {
        loop {
            match signals.next().await {
                Order::Stop => return notify(NotifyState::Stopping),
                Order::Reload => {
                    let gateway = self.gateway.clone();
                    tokio::spawn(async move { gateway.reload().await });
                }
                Order::Upgrade => match self.upgrade().await {
                    Ok(successor) => {
                        info!("process {successor} has taken over");
                        return notify(NotifyState::MainPid(successor));
                    }
                    Err(cause) => {
                        error!("the upgrade failed, so this process keeps serving: {cause}")
                    }
                },
            }
        }
    }

    /// Returns the id of the process that now serves.
    async fn upgrade(&self) -> Result<u32, String> {
        if !self.can_upgrade {
            return Err("this gateway cannot be upgraded".into());
        }
        info!("upgrading: starting a new process");
        let secret = &self.gateway.process.generated_secret;
        let successor = Successor::start(self.sockets.all(), secret);
        let successor =
            successor.map_err(|error| format!("cannot start the new process: {error}"))?;
        match self.hand_over(&successor).await {
            Ok(()) => Ok(successor.id()),
            Err(error) => Err(successor.abandon(&error)),
        }
    }

    /// If it fails, this process serves as before.
    async fn hand_over(&self, successor: &Successor) -> io::Result<()> {
        successor.ready().await?;
        self.proxy.drain();
        self.admin.drain();
        let _ = timeout(LAST_REQUESTS, self.proxy.idle()).await;
        let folder = self.state_dir.clone();
        let paused =
            tokio::task::spawn_blocking(move || folder.filter(|folder| folder.stop_saving()))
                .await?;
        let outcome = successor
            .give_counts(self.gateway.process.engine.clone())
            .await;
        if outcome.is_err() {
            if let Some(folder) = paused {
                folder.resume_saving();
            }
            self.proxy.resume();
            self.admin.resume();
            self.accept()?;
        }
        outcome
    }

    /// Waits for requests in flight, up to `timeouts.drain` or a second signal, and saves what must
    /// last.
    async fn drain(&mut self, signals: &mut Signals) {
        self.stopping.store(true, Ordering::Relaxed);
        self.proxy.drain();
        self.sockets.listeners.clear();
        info!("draining");
        let snapshot = self.gateway.snapshot();
        tokio::select! {
            () = self.proxy.idle() => {}
            () = signals.stop() => {}
            () = sleep(snapshot.settings.server.timeouts.drain) => {
                warn!("`timeouts.drain` is over, so open connections are cut");
            }
        }
        if let Some(redis) = &snapshot.proxy.engine.redis {
            redis.return_leases(Time::NEVER, clock::now()).await;
        }
        if let Some(folder) = &self.state_dir {
            folder.save(&self.gateway.process);
            folder.stop_saving();
        }
        self.gateway.process.telemetry.access.flush();
        info!("stopped");
    }
}
