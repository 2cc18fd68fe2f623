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

mod running;
mod signals;
mod sockets;
mod takeover;
mod upgrade;

use std::io;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::runtime::{Builder, Runtime};
use tracing::{error, info};

pub use running::{Ready, Start};

use crate::server::Workers;
use crate::telemetry::log;
use crate::{clock, wire};
use running::{Daemon, cannot_start};
use signals::{Order, Signals, notify};
use sockets::Sockets;

/// Serves until a signal ends it. The error is one line that says why it could not start, or save
/// its counts.
pub fn run(start: Start, on_ready: impl FnOnce(&Ready<'_>)) -> Result<(), String> {
    if let Some(origin) = takeover::predecessors_clock() {
        clock::adopt(origin);
    }
    let settings = &start.config.settings;
    let sockets = Sockets::open(settings)?;
    log::start(&settings.log).map_err(cannot_start)?;
    raise_limit_on_open_files();
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let threads = settings.threads.unwrap_or_else(cores);
    let runtime = runtime(threads).map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        let mut signals = Signals::listen().map_err(cannot_start)?;
        let workers = match threads {
            1 => Workers::here(),
            _ => Workers::start(threads).map_err(cannot_start)?,
        };
        let mut daemon = Daemon::start(start, sockets, workers).await?;
        on_ready(&daemon.announce().map_err(cannot_start)?);
        serve(&daemon, &mut signals).await;
        daemon.drain(&mut signals).await
    });
    runtime.shutdown_background();
    log::flush(Duration::from_secs(1));
    outcome
}

fn raise_limit_on_open_files() {
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 24), most);
    }
}

/// With one thread, it does everything. Beside workers it has the admin listener, Redis's link and
/// the background, on two threads so that a large reload does not hold up the link.
fn runtime(threads: usize) -> io::Result<Runtime> {
    let mut builder = if threads == 1 {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    builder
        .worker_threads(2)
        .thread_name("background")
        .on_thread_park(wire::thread_rests)
        .enable_all()
        .build()
}

/// Returns when it is time to drain.
async fn serve(daemon: &Daemon, signals: &mut Signals) {
    loop {
        match signals.next().await {
            Order::Stop => return notify(NotifyState::Stopping),
            Order::Reload => {
                let gateway = daemon.gateway.clone();
                tokio::spawn(async move { gateway.reload().await });
            }
            Order::Upgrade => match upgrade::upgrade(daemon).await {
                Ok(successor) => {
                    // Whoever reads the next line can count on reaching the new process.
                    daemon.proxy.drain();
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
