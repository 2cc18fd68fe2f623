//! What Weir tells its operator: its log, the access log, metrics and the heaviest clients.

mod access_line;
mod access_log;
mod cap_warnings;
mod limit_event_detector;
pub mod log;
mod log_writer;
mod metrics;
mod per_second_totals;
mod record;
mod recorder;
mod settings;
mod top_clients;

pub use access_log::{AccessLog, Destination};
pub use metrics::{Metrics, Sample};
pub use record::{Outcome, Record};
pub use recorder::{Decision, OpenRecord, Recorder};
pub use settings::{Access, Settings};
pub use top_clients::{By as TopBy, Report as TopReport, Row as TopRow, Top};

/// The parts that outlive a reload.
pub struct Telemetry {
    pub metrics: Metrics,
    pub access: AccessLog,
    pub top: Top,
    pub sampler: per_second_totals::Sampler,
    pub notices: limit_event_detector::LimitNotices,
    pub history: crate::history::History,
    pub caps: cap_warnings::Caps,
    /// Why the last save of the counts failed, if it did.
    pub save_failure: parking_lot::Mutex<Option<String>>,
}

impl Telemetry {
    pub fn start() -> std::io::Result<Telemetry> {
        let metrics = Metrics::new();
        Ok(Telemetry {
            caps: cap_warnings::Caps::new(&metrics.caps),
            access: AccessLog::start(metrics.access_dropped.clone())?,
            metrics,
            top: Top::new(crate::clock::now()),
            sampler: Default::default(),
            notices: Default::default(),
            history: Default::default(),
            save_failure: parking_lot::Mutex::default(),
        })
    }

    /// What is wrong with the disk, the logs and the webhook, in words.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::from_iter(self.save_failure.lock().clone());
        problems.extend(self.history.problems(crate::clock::wall_now()));
        if log::is_stalled() {
            problems.push("nothing is reading the log on standard error".to_owned());
        }
        for (name, dropped) in [
            ("log", log::DROPPED.get()),
            ("access log", self.metrics.access_dropped.get()),
        ] {
            if dropped > 0 {
                problems.push(format!(
                    "{} of the {name} could not be written",
                    crate::text::counted(dropped, "line")
                ));
            }
        }
        problems
    }
}
