//! The running gateway: one snapshot of all that a config decides, swapped whole when the config
//! changes.
//!
//! This is where the other modules are put together, and so one of the few that know `config`. A
//! request keeps the snapshot that it started with, until its response turns out to be a long one. A
//! reload builds the next in full before it swaps, so a bad file changes nothing. The one exception
//! is a renewed certificate, which is served whatever is wrong with other files.

mod background;
mod certificate_states;
mod config_watch;
mod crawler_dns;
mod crawler_lists;
mod history_collector;
mod jwks;
mod key_service;
mod limit_events;
mod process_state;
mod release_memory;
mod reload;
mod snapshot;
mod state_dir;
mod webhook;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tracing::{error, warn};

pub use background::{disconnect_blocked, keep_certificates, start};
pub use certificate_states::certificate_states;
pub use crawler_dns::check_host;
pub use crawler_lists::{restore as restore_crawler_lists, shown_url};
pub use jwks::fetch_keys;
pub use key_service::key_service;
pub use process_state::Process;
pub use snapshot::Snapshot;
pub use state_dir::StateDir;

use crate::boxed_futures::{boxed, cold_boxed};
use crate::config::{Config, Diagnostics, Input, Settings};
use crate::limit::Time;
use crate::server::{self, Downstream, Handler, Peer, Role, Service};

/// Opens the default `state_dir`, and puts its path in the settings.
type OpenState = dyn Fn(&mut Settings, &Process) -> Result<(), String> + Send + Sync;

pub struct Gateway {
    pub process: Process,
    /// `None` when the config came from flags.
    pub path: Option<PathBuf>,
    current: ArcSwap<Snapshot>,
    /// What the current snapshot says about connections.
    server: Arc<server::LiveSettings>,
    /// The current snapshot's background tasks. Held for the whole of a reload, so that there is
    /// one at a time.
    tasks: tokio::sync::Mutex<JoinSet<()>>,
    /// The files as the last attempt read them.
    inputs: Mutex<Vec<Input>>,
    last_reload: Mutex<Option<Reload>>,
    open_state: OnceLock<Box<OpenState>>,
}

/// One attempt to reload.
#[derive(Clone)]
pub struct Reload {
    pub at: Time,
    /// With errors among them, nothing was changed.
    pub diagnostics: Diagnostics,
}

impl Handler for Arc<Gateway> {
    async fn handle(&self, client: &mut Downstream, peer: Peer) {
        let snapshot = self.snapshot();
        // Boxed, so that a stream which stays open for hours keeps no room for its admission.
        let rest = boxed(|| snapshot.proxy.handle(client, peer)).await;
        if let Some(stream) = rest {
            drop(snapshot);
            cold_boxed(|| stream.run(client)).await;
        }
    }
}

impl Gateway {
    /// The error says what could not be opened. Nothing runs in the background until [`start`].
    pub async fn new(
        process: Process,
        config: Config,
        path: Option<PathBuf>,
        inputs: Vec<Input>,
    ) -> Result<Gateway, String> {
        log_diagnostics(&config.warnings);
        let snapshot = Snapshot::build(config, &process, None).await?;
        Ok(Gateway {
            server: Arc::new(server::LiveSettings::new(
                &snapshot.settings.server,
                process.proxy.certificates.clone(),
            )),
            process,
            path,
            current: ArcSwap::from_pointee(snapshot),
            tasks: tokio::sync::Mutex::default(),
            inputs: Mutex::new(inputs),
            last_reload: Mutex::default(),
            open_state: OnceLock::new(),
        })
    }

    /// Has `open` called when a reload needs the default `state_dir`, and there was none before.
    pub fn on_first_need_of_state(
        &self,
        open: impl Fn(&mut Settings, &Process) -> Result<(), String> + Send + Sync + 'static,
    ) {
        let _ = self.open_state.set(Box::new(open));
    }

    /// A service for `handler`, whose connections follow this gateway's config.
    pub fn service<H: Handler>(&self, handler: H, role: Role) -> Arc<Service<H>> {
        Service::new(
            handler,
            role,
            self.server.clone(),
            self.process.telemetry.clone(),
        )
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    pub fn last_reload(&self) -> Option<Reload> {
        self.last_reload.lock().clone()
    }
}

fn log_diagnostics(diagnostics: &Diagnostics) {
    for diagnostic in &diagnostics.0 {
        if diagnostic.is_error {
            error!("{}", diagnostic.brief());
        } else {
            warn!("{}", diagnostic.brief());
        }
    }
}
