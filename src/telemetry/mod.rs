//! What Weir tells its operator: its log, the access log, metrics and the heaviest clients.

mod access;
mod caps;
pub mod log;
mod metrics;
mod record;
mod recorder;
mod settings;
mod top;

pub use access::{AccessLog, Destination};
pub use metrics::{Metrics, Sample};
pub use record::{Outcome, Record};
pub use recorder::{Decision, Recorder};
pub use settings::{Access, Settings};
pub use top::{Report as TopReport, Row as TopRow, Top};

/// The parts that outlive a reload.
pub struct Telemetry {
    pub metrics: Metrics,
    pub access: AccessLog,
    pub top: Top,
    pub caps: caps::Caps,
}

impl Telemetry {
    pub fn start() -> std::io::Result<Telemetry> {
        let metrics = Metrics::new();
        Ok(Telemetry {
            caps: caps::Caps::new(&metrics.caps),
            access: AccessLog::start(metrics.access_dropped.clone())?,
            metrics,
            top: Top::new(crate::clock::now()),
        })
    }
}
