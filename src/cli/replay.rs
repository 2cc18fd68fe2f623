//! `weir replay`.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use clap::Args;

use super::{Failure, File, Outcome, complain, load, print, print_json};
use crate::config::Config;
use crate::engine::Engine;
use crate::limit::Time;
use crate::policy::Secret;
use crate::replay::{self, Error};
use crate::text::counted;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    file: File,
    /// Also replay under this config, and show who fares differently
    #[arg(long, value_name = "OTHER_FILE", conflicts_with = "decisions")]
    against: Option<PathBuf>,
    /// Print one JSON line for each request instead of the report
    #[arg(long)]
    decisions: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Access logs, plain or gzipped; - is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
}

pub fn run(options: &Options) -> Outcome {
    let config = load(&options.file.path()?)?;
    let against = options.against.as_deref().map(load).transpose()?;
    let mut out = BufWriter::new(std::io::stdout());
    let decisions = options.decisions.then_some(&mut out as &mut dyn Write);
    let report = replay::run(
        engine(config),
        against.map(engine),
        &options.logs,
        decisions,
    )
    .map_err(|error| match error {
        Error::Input(message) => Failure::from(message),
        Error::Output(error) => error.into(),
    })?;
    out.flush()?;
    if !options.decisions {
        let against = options
            .against
            .as_ref()
            .map(|path| path.display().to_string())
            .unwrap_or_default();
        return if options.json {
            print_json(&report)
        } else {
            print(&replay::render(&report, &against))
        };
    }
    let left_out = report.not_judged.iter().filter(|gap| gap.left_out);
    left_out.for_each(|gap| {
        complain(&format!(
            "warning: the log lacks the fields to judge `{}`",
            gap.name
        ))
    });
    if report.reading.skipped > 0 {
        complain(&format!(
            "warning: skipped {}",
            counted(report.reading.skipped, "line")
        ));
    }
    Ok(())
}

/// All in memory, whatever the config's stores.
fn engine(
    Config {
        policy, settings, ..
    }: Config,
) -> Engine {
    let upstreams = settings.capacities();
    let secret = settings.secret.unwrap_or_else(|| Secret::new(""));
    Engine::new(
        policy,
        &upstreams,
        secret,
        Default::default(),
        None,
        Time::EPOCH,
    )
}
