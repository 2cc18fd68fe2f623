//! Reloads the config: reads the files, builds the next snapshot, and swaps it in.

use super::{Gateway, Reload, Snapshot, log_diagnostics, release_memory};
use crate::clock;
use crate::config::{self, Diagnostic, Diagnostics, Input, StateChoice};
use crate::history::{EventType, quoted};
use crate::wire::CertificateFiles;
use std::sync::Arc;
use std::time::Duration;
use tracing::{error, info};

/// Freeing a large key list or table takes a while, so the last request to finish should not be the
/// one to do it.
async fn free_later(snapshot: Arc<Snapshot>, purge: release_memory::Purge) {
    tokio::time::sleep(Duration::from_millis(500)).await;
    tokio::task::spawn_blocking(move || {
        drop(snapshot);
        drop(purge);
    });
}

impl Gateway {
    /// Reads the files again, and swaps the snapshot if they are valid.
    pub async fn reload(&self) -> Reload {
        let mut tasks = self.tasks.lock().await;
        let purge = release_memory::Purge::begin();
        let diagnostics = match self.build().await {
            Ok((snapshot, warnings)) => {
                let snapshot = Arc::new(snapshot);
                self.server.replace(&snapshot.settings.server);
                let previous = self.current.swap(snapshot.clone());
                *tasks = snapshot.start_tasks();
                tasks.spawn(release_memory::collect_later());
                log_diagnostics(&warnings);
                snapshot.announce(&previous);
                tokio::spawn(free_later(previous, purge));
                warnings
            }
            Err(diagnostics) => {
                log_diagnostics(&diagnostics);
                error!(
                    "reload failed: config {} keeps serving",
                    self.snapshot().version
                );
                self.report_failure(&diagnostics);
                diagnostics
            }
        };
        // Listeners that were kept from an earlier config have not had their files read yet.
        if diagnostics.has_errors() || !self.snapshot().needs_restart.is_empty() {
            let inputs = self.reload_certificates().await;
            let mut watched = self.inputs.lock();
            for input in inputs {
                if !watched.contains(&input) {
                    watched.push(input);
                }
            }
        }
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
        let reload = Reload {
            at: clock::now(),
            diagnostics,
        };
        *self.last_reload.lock() = Some(reload.clone());
        reload
    }

    fn report_failure(&self, diagnostics: &Diagnostics) {
        let first = diagnostics.0.iter().find(|diagnostic| diagnostic.is_error);
        let error: String = first
            .map(Diagnostic::brief)
            .unwrap_or_default()
            .chars()
            .take(500)
            .collect();
        let config = self.snapshot().version.clone();
        let text = format!(
            "A reload has failed, so config {config} keeps serving: {}",
            quoted(&error)
        );
        let details = serde_json::json!({ "config": config, "error": error });
        self.report(Some("reload"), EventType::ReloadFailed, text, details);
    }

    pub(super) fn certificate_files(&self) -> Vec<Arc<CertificateFiles>> {
        let snapshot = self.snapshot();
        let listeners = snapshot.settings.server.listeners.iter();
        listeners
            .flat_map(|listener| listener.certificates.clone())
            .collect()
    }

    /// Serves each running listener's certificate as its files now have it, if they are valid.
    /// Returns the files as they were read.
    pub(super) async fn reload_certificates(&self) -> Vec<Input> {
        let all = self.certificate_files();
        let reload = |files: Arc<CertificateFiles>| {
            let (certificate, inputs) = config::reload_certificate(&files);
            if certificate.is_some_and(|certificate| files.replace(certificate)) {
                info!("the new certificate in {} is serving", files.cert.display());
            }
            inputs
        };
        let reading =
            tokio::task::spawn_blocking(move || all.into_iter().flat_map(reload).collect());
        reading.await.unwrap_or_default()
    }

    /// The next snapshot, and the warnings about its config.
    async fn build(&self) -> Result<(Snapshot, Diagnostics), Diagnostics> {
        let failure = |message: String| Diagnostics(vec![Diagnostic::error(message)]);
        let path = self
            .path
            .clone()
            .ok_or_else(|| failure("this gateway was started without a file".into()))?;
        let loading = tokio::task::spawn_blocking(move || config::load(&path));
        let loaded = loading.await.map_err(|error| failure(error.to_string()))?;
        *self.inputs.lock() = loaded.inputs;
        let mut config = loaded.config?;
        let warnings = std::mem::take(&mut config.warnings);
        if config.settings.state_choice == StateChoice::Default
            && self.snapshot().settings.state_choice == StateChoice::Unneeded
            && let Some(open) = self.open_state.get()
        {
            open(&mut config.settings, &self.process).map_err(failure)?;
        }
        let snapshot = Snapshot::build(config, &self.process, Some(&self.snapshot())).await;
        Ok((snapshot.map_err(failure)?, warnings))
    }
}
