//! The settings in force, which a reload replaces while connections stay open.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};

use super::{Acceptor, Settings};

/// Shared between whoever reloads the config and each service.
pub struct Configuration(ArcSwap<Configured>);

pub(super) struct Configured {
    pub settings: Settings,
    /// One for each of the listeners.
    pub acceptors: Vec<Acceptor>,
}

impl Configuration {
    pub fn new(settings: &Settings) -> Configuration {
        Configuration(ArcSwap::new(Configured::new(settings)))
    }

    /// `settings` must have the same listeners as before, apart from their certificates.
    pub fn replace(&self, settings: &Settings) {
        self.0.store(Configured::new(settings));
    }

    pub(super) fn current(&self) -> Guard<Arc<Configured>> {
        self.0.load()
    }
}

impl Configured {
    fn new(settings: &Settings) -> Arc<Configured> {
        let acceptors = settings.listeners.iter().map(Acceptor::new).collect();
        Arc::new(Configured {
            settings: settings.clone(),
            acceptors,
        })
    }
}
