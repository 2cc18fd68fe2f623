//! The life of the process: start, signals, drain, and handing over to a new binary.

mod sockets;
mod takeover;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{error, info, warn};

use crate::admin::Admin;
use crate::clock;
use crate::config::{Config, Input};
use crate::gateway::{Gateway, Process, StateDir};
use crate::limit::Time;
use crate::policy::Secret;
use crate::proxy::{Proxy, Service};
use crate::telemetry::{Telemetry, log};
use sockets::Sockets;
use takeover::Predecessor;

const MAX_ADMIN_CONNECTIONS: usize = 256;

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
    pub gateway: &'a Arc<Gateway>,
    pub listeners: Vec<SocketAddr>,
    pub admin: Option<SocketAddr>,
}

struct Daemon {
    gateway: Arc<Gateway>,
    sockets: Sockets,
    proxy: Arc<Service<Proxy>>,
    admin: Arc<Service<Admin>>,
    stopping: Arc<AtomicBool>,
    state_dir: Option<Arc<StateDir>>,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
    upgrade: Signal,
}

/// Serves until a signal ends it. The error is one line that says why it could not start.
pub fn run(start: Start, on_ready: impl FnOnce(&Ready<'_>)) -> Result<(), String> {
    let settings = &start.config.settings;
    let sockets = Sockets::open(settings)?;
    log::start(&settings.log);
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 24), most);
    }
    let threads = settings
        .threads
        .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    let mut builder = if threads == 1 {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    builder
        .worker_threads(threads)
        .thread_name("worker")
        .on_thread_park(crate::wire::thread_rests);
    let runtime = builder.enable_all().build().map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        let mut signals = Signals::listen().map_err(cannot_start)?;
        let can_upgrade = start.can_upgrade;
        let daemon = Daemon::start(start, sockets).await?;
        on_ready(&daemon.announce()?);
        daemon.serve(&mut signals, can_upgrade).await;
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}

fn cannot_start(error: impl std::fmt::Display) -> String {
    format!("cannot start: {error}")
}

/// Does nothing unless systemd is listening.
fn notify(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        warn!("cannot notify systemd: {error}");
    }
}

impl Signals {
    fn listen() -> std::io::Result<Signals> {
        // A limit on file sizes is then a failed write, like a full disk, rather than the end of
        // the process.
        drop(signal(SignalKind::from_raw(nix::libc::SIGXFSZ))?);
        Ok(Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
            upgrade: signal(SignalKind::user_defined2())?,
        })
    }
}

impl Daemon {
    async fn start(
        Start { config, source, .. }: Start,
        sockets: Sockets,
    ) -> Result<Daemon, String> {
        let mut predecessor = Predecessor::find().map_err(cannot_start)?;
        let state_dir = config
            .settings
            .state_dir
            .as_deref()
            .map(StateDir::open)
            .transpose()?
            .map(Arc::new);
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(cannot_start)?;
        let secret = predecessor.as_ref().map_or_else(
            || Secret::new(&hex::encode(random)),
            |old| old.secret.clone(),
        );
        let process = Process {
            state: Arc::default(),
            telemetry: Arc::new(Telemetry::start().map_err(cannot_start)?),
            generated_secret: state_dir
                .iter()
                .try_fold(secret, |secret, folder| folder.secret(secret))?,
            started: clock::now(),
        };
        let (path, inputs) = source.unzip();
        let gateway =
            Arc::new(Gateway::new(process, config, path, inputs.unwrap_or_default()).await?);
        let memory = &gateway.process.state.memory;
        match &mut predecessor {
            Some(predecessor) => {
                state_dir
                    .iter()
                    .for_each(|folder| folder.spare_newer_file());
                predecessor.take_counts(memory).map_err(cannot_start)?;
            }
            None => state_dir
                .iter()
                .try_for_each(|folder| folder.restore(memory))?,
        }
        gateway.start().await.map_err(cannot_start)?;
        state_dir
            .iter()
            .try_for_each(|folder| folder.clone().save_regularly(gateway.clone()))
            .map_err(cannot_start)?;

        let stopping = Arc::<AtomicBool>::default();
        let admin = Service::new(
            Admin {
                gateway: gateway.clone(),
                stopping: stopping.clone(),
            },
            gateway.clone(),
            Some(MAX_ADMIN_CONNECTIONS),
        );
        let proxy = Service::new(Proxy::new(gateway.clone()), gateway.clone(), None);
        let daemon = Daemon {
            gateway,
            sockets,
            proxy,
            admin,
            stopping,
            state_dir,
        };
        daemon.accept().map_err(cannot_start)?;
        predecessor
            .map_or(Ok(()), Predecessor::dismiss)
            .map_err(cannot_start)?;
        Ok(daemon)
    }

    fn accept(&self) -> std::io::Result<()> {
        let adopt =
            |socket: &std::net::TcpListener| tokio::net::TcpListener::from_std(socket.try_clone()?);
        for (index, socket) in self.sockets.listeners.iter().enumerate() {
            tokio::spawn(self.proxy.clone().accept(adopt(socket)?, Some(index)));
        }
        if let Some(socket) = &self.sockets.admin {
            tokio::spawn(self.admin.clone().accept(adopt(socket)?, None));
        }
        Ok(())
    }

    fn announce(&self) -> Result<Ready<'_>, String> {
        let address = |socket: &std::net::TcpListener| socket.local_addr().map_err(cannot_start);
        let listeners = self
            .sockets
            .listeners
            .iter()
            .map(address)
            .collect::<Result<Vec<_>, _>>()?;
        let admin = self.sockets.admin.as_ref().map(address).transpose()?;
        let snapshot = self.gateway.snapshot();
        for (address, acceptor) in listeners.iter().zip(&snapshot.acceptors) {
            info!(
                "listening on {}://{address}",
                if acceptor.tls.is_some() {
                    "https"
                } else {
                    "http"
                }
            );
        }
        admin.inspect(|address| info!("status page on http://{address}"));
        info!(
            "weir {} is ready: process {}, config {}",
            env!("CARGO_PKG_VERSION"),
            std::process::id(),
            snapshot.version
        );
        notify(&[NotifyState::Ready]);
        Ok(Ready {
            gateway: &self.gateway,
            listeners,
            admin,
        })
    }

    async fn serve(mut self, signals: &mut Signals, can_upgrade: bool) {
        loop {
            tokio::select! {
                _ = signals.terminate.recv() => break notify(&[NotifyState::Stopping]),
                _ = signals.interrupt.recv() => break notify(&[NotifyState::Stopping]),
                _ = signals.hang_up.recv() => {
                    let gateway = self.gateway.clone();
                    tokio::spawn(async move { gateway.reload().await });
                }
                _ = signals.upgrade.recv() => match if can_upgrade { self.hand_over().await } else { Err("this gateway cannot be upgraded".into()) } {
                    Ok(successor) => {
                        info!("process {successor} has taken over");
                        break notify(&[NotifyState::MainPid(successor)]);
                    }
                    Err(cause) => error!("the upgrade failed, so this process keeps serving: {cause}"),
                },
            }
        }
        self.stopping.store(true, Ordering::Relaxed);
        self.proxy.drain();
        self.sockets.listeners.clear();
        self.finish(signals).await;
    }

    /// Waits for requests in flight, up to `timeouts.drain` or a second signal, and saves what must
    /// last.
    async fn finish(&self, signals: &mut Signals) {
        info!("draining");
        let snapshot = self.gateway.snapshot();
        tokio::select! {
            () = self.proxy.idle() => {}
            () = tokio::time::sleep(snapshot.settings.timeouts.drain) => warn!("`timeouts.drain` is over, so open connections are cut"),
            _ = signals.terminate.recv() => {}
            _ = signals.interrupt.recv() => {}
        }
        if let Some(redis) = &snapshot.engine.redis {
            redis.return_leases(Time::NEVER, clock::now()).await;
        }
        if let Some(folder) = &self.state_dir {
            folder.save(&self.gateway);
            folder.stop_saving();
        }
        self.gateway.process.telemetry.access.flush();
        info!("stopped");
    }
}
