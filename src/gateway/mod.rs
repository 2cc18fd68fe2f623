//! The running gateway: one snapshot of all that a config decides, swapped whole when the config
//! changes.

mod acceptors;
mod chores;
mod snapshot;
mod state_dir;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tracing::{error, info, warn};

pub use acceptors::Acceptor;
pub use chores::fetch_keys;
pub use snapshot::Snapshot;
pub use state_dir::StateDir;

use crate::clock;
use crate::config::{self, Config, Diagnostic, Diagnostics, Input};
use crate::engine::State;
use crate::limit::Time;
use crate::policy::Secret;
use crate::telemetry::Telemetry;

/// What lasts as long as the process.
pub struct Process {
    pub state: Arc<State>,
    pub telemetry: Arc<Telemetry>,
    /// Used while the config has no `secret`.
    pub generated_secret: Secret,
    pub started: Time,
}

pub struct Gateway {
    pub process: Process,
    /// `None` when the config came from flags.
    pub path: Option<PathBuf>,
    current: ArcSwap<Snapshot>,
    /// The current snapshot's background tasks. Held for the whole of a reload, so that there is
    /// one at a time.
    tasks: tokio::sync::Mutex<JoinSet<()>>,
    /// The files as the last attempt read them.
    inputs: Mutex<Vec<Input>>,
    last_reload: Mutex<Option<Reload>>,
}

/// One attempt to reload.
#[derive(Clone)]
pub struct Reload {
    pub at: Time,
    /// With errors among them, nothing was changed.
    pub diagnostics: Diagnostics,
}

impl Gateway {
    /// The error says what could not be opened. Nothing runs in the background until
    /// [`Gateway::start`].
    pub async fn new(
        process: Process,
        config: Config,
        path: Option<PathBuf>,
        inputs: Vec<Input>,
    ) -> Result<Gateway, String> {
        log_diagnostics(&config.warnings);
        let snapshot = Snapshot::build(config, &process, None).await?;
        let (tasks, last_reload) = Default::default();
        Ok(Gateway {
            process,
            path,
            current: ArcSwap::from_pointee(snapshot),
            tasks,
            inputs: Mutex::new(inputs),
            last_reload,
        })
    }

    /// Starts the chores, and the watch on the config's files.
    pub async fn start(self: &Arc<Self>) -> std::io::Result<()> {
        *self.tasks.lock().await = chores::of_snapshot(&self.snapshot());
        chores::of_process(self)?;
        if self.path.is_some() {
            watch::start(self.clone())
        } else {
            Ok(())
        }
    }

    /// A request keeps the snapshot that it started with.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    /// As [`Gateway::snapshot`], more cheaply, for a use that does not wait.
    pub fn peek(&self) -> arc_swap::Guard<Arc<Snapshot>> {
        self.current.load()
    }

    pub fn last_reload(&self) -> Option<Reload> {
        self.last_reload.lock().clone()
    }

    /// Reads the files again, and swaps the snapshot if they are valid.
    pub async fn reload(&self) -> Reload {
        let mut tasks = self.tasks.lock().await;
        let diagnostics = match self.build().await {
            Ok((snapshot, warnings)) => {
                let previous = self.current.swap(Arc::new(snapshot));
                *tasks = chores::of_snapshot(&self.snapshot());
                log_diagnostics(&warnings);
                announce(&previous, &self.snapshot());
                // Freeing a large key list or table takes a while, so the last request to finish
                // should not do it.
                tokio::spawn(async move {
                    tokio::time::sleep(Duration::from_millis(500)).await;
                    tokio::task::spawn_blocking(move || drop(previous));
                });
                warnings
            }
            Err(diagnostics) => {
                log_diagnostics(&diagnostics);
                error!(
                    "reload failed: config {} keeps serving",
                    self.snapshot().version
                );
                diagnostics
            }
        };
        let result = if diagnostics.has_errors() {
            "error"
        } else {
            "ok"
        };
        self.process
            .telemetry
            .metrics
            .reloads
            .with_label_values(&[result])
            .inc();
        self.last_reload
            .lock()
            .insert(Reload {
                at: clock::now(),
                diagnostics,
            })
            .clone()
    }

    async fn build(&self) -> Result<(Snapshot, Diagnostics), Diagnostics> {
        let failure = |message: String| Diagnostics(vec![Diagnostic::error(message)]);
        let path = self
            .path
            .clone()
            .ok_or_else(|| failure("this gateway was started without a file".into()))?;
        let loaded = tokio::task::spawn_blocking(move || config::load(&path))
            .await
            .map_err(|error| failure(error.to_string()))?;
        *self.inputs.lock() = loaded.inputs;
        let mut config = loaded.config?;
        let warnings = std::mem::take(&mut config.warnings);
        Ok((
            Snapshot::build(config, &self.process, Some(&self.snapshot()))
                .await
                .map_err(failure)?,
            warnings,
        ))
    }
}

fn log_diagnostics(diagnostics: &Diagnostics) {
    for diagnostic in &diagnostics.0 {
        if diagnostic.is_error {
            error!("{}", diagnostic.brief())
        } else {
            warn!("{}", diagnostic.brief())
        }
    }
}

fn announce(previous: &Snapshot, current: &Snapshot) {
    let before = &previous.engine.policy.limits;
    for (index, limit) in current.engine.policy.limits.iter().enumerate() {
        match before
            .iter()
            .enumerate()
            .find(|(_, old)| old.name == limit.name)
        {
            None => info!("limit `{}` is new, and starts afresh", limit.name),
            Some((_, old)) if old.identity() != limit.identity() => {
                warn!(
                    "limit `{}` starts afresh: its key, algorithm, unit, store or window has changed",
                    limit.name
                );
            }
            Some((old, _))
                if current
                    .engine
                    .policy
                    .moves_windows(index, &previous.engine.policy, old) =>
            {
                warn!(
                    "limit `{}` starts afresh for the clients whose plan now has a window of another length",
                    limit.name
                );
            }
            Some(_) => {}
        }
    }
    if previous.engine.secret != current.engine.secret {
        warn!(
            "the secret has changed: counts by account start afresh, and known devices are forgotten"
        );
    }
    if !current.needs_restart.is_empty() {
        warn!(
            "these changes need a restart, and are not in force: {}",
            current.needs_restart.join(", ")
        );
    }
    info!("reloaded: config {} is serving", current.version);
}
