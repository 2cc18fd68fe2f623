//! Runs the real engine over an access log, on the log's clock.

mod comparison;
mod decisions;
mod formats;
mod log_file;
mod logs;
mod missing_fields;
mod proxy_detection;
mod record;
mod render;
mod report;
mod simulation;
mod suggest;
mod totals;
mod traffic_profile;

use std::io::{self, Write};

use std::rc::Rc;

pub use formats::LogFormat;
#[cfg(any(test, feature = "internals"))]
pub use formats::Parser;
pub use logs::Input;
pub use missing_fields::Gap;
pub use render::render;
pub use report::Report;
pub use suggest::Suggestion;
pub use traffic_profile::describe;

use crate::engine::Engine;

use comparison::Comparison;
use decisions::Decisions;
use logs::Logs;
use simulation::Simulation;
use totals::Tally;

pub enum Error {
    /// A log cannot be read, or has no request in it.
    Input(String),
    Output(io::Error),
}

/// Replays the logs through `engine`, and through `against` too if given. With `decisions`, writes
/// one line there for each request, in the order of its file.
pub fn run(
    engine: Engine,
    against: Option<Engine>,
    input: &Input,
    mut decisions: Option<&mut dyn Write>,
) -> Result<Report, Error> {
    let mut logs = Logs::open(input).map_err(Error::Input)?;
    let engines: Vec<Engine> = [engine].into_iter().chain(against).collect();
    let mut sides: Vec<_> = engines
        .iter()
        .map(|engine| (Simulation::new(engine), Tally::new(engine)))
        .collect();
    let mut comparison = Comparison::default();
    let mut printer = Decisions::new(&input.paths);
    loop {
        let record = logs.next().map_err(Error::Input)?.map(Rc::new);
        for (side, (simulation, tally)) in sides.iter_mut().enumerate() {
            let mut written = Ok(());
            simulation.feed(record.clone(), &mut |decided| {
                tally.count(&decided);
                if engines.len() > 1 {
                    comparison.count(side, &decided);
                }
                if let Some(out) = decisions.as_mut().filter(|_| side == 0 && written.is_ok()) {
                    written = printer.write(&decided, out);
                }
            });
            written.map_err(Error::Output)?;
        }
        if record.is_none() {
            break;
        }
    }
    let reading = logs.finish().map_err(Error::Input)?;
    let mut reports = sides
        .into_iter()
        .map(|(simulation, tally)| tally.report(&simulation.gaps, &reading));
    let mut report = reports
        .next()
        .ok_or_else(|| Error::Input("there is no config".into()))?;
    report.against = reports
        .next()
        .map(|other| Box::new(comparison.report(other)));
    Ok(report)
}
