//! What lasts as long as the process.

use std::sync::Arc;

use crate::acme::Keeper;
use crate::limit::Time;
use crate::policy::Secret;
use crate::telemetry::Telemetry;
use crate::{clock, engine, proxy};

/// The parts that every snapshot shares.
#[derive(Clone)]
pub struct Process {
    pub engine: Arc<engine::State>,
    pub proxy: Arc<proxy::State>,
    pub keeper: Arc<Keeper>,
    pub telemetry: Arc<Telemetry>,
    /// Used while the config has no `secret`.
    pub generated_secret: Secret,
    pub started: Time,
}

impl Process {
    pub fn start(generated_secret: Secret) -> std::io::Result<Process> {
        let proxy = Arc::<proxy::State>::default();
        Ok(Process {
            engine: Arc::default(),
            keeper: Arc::new(Keeper::new(proxy.certificates.clone())),
            proxy,
            telemetry: Arc::new(Telemetry::start()?),
            generated_secret,
            started: clock::now(),
        })
    }
}
