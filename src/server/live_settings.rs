//! The settings in force, which a reload replaces while connections stay open.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};

use super::{Acceptor, Settings};
use crate::acme::CertStore;

/// The current settings, shared between the code that reloads the config and each service.
pub struct LiveSettings {
    current: ArcSwap<Configured>,
    cert_store: Arc<CertStore>,
}

/// One version of the settings, with the acceptors that are built from it.
pub(super) struct Configured {
    pub settings: Settings,
    /// One acceptor for each listener.
    pub acceptors: Vec<Acceptor>,
}

impl LiveSettings {
    /// Builds the first settings. The [`CertStore`] has the certificates of listeners with `tls: acme`.
    pub fn new(settings: &Settings, cert_store: Arc<CertStore>) -> LiveSettings {
        LiveSettings {
            current: ArcSwap::new(Configured::new(settings, &cert_store)),
            cert_store,
        }
    }

    /// `settings` must have the same listeners as before, apart from their certificates.
    pub fn replace(&self, settings: &Settings) {
        self.current
            .store(Configured::new(settings, &self.cert_store));
    }

    pub(super) fn current(&self) -> Guard<Arc<Configured>> {
        self.current.load()
    }
}

impl Configured {
    fn new(settings: &Settings, cert_store: &Arc<CertStore>) -> Arc<Configured> {
        let acceptors = settings
            .listeners
            .iter()
            .enumerate()
            .map(|(index, listener)| Acceptor::new(index, listener, cert_store))
            .collect();
        Arc::new(Configured {
            settings: settings.clone(),
            acceptors,
        })
    }
}
