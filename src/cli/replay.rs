//! `weir replay` and `weir suggest`.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;

use super::stored_crawler_lists::restore_lists;
use super::{Failure, File, Outcome, complain, load, print, print_json};
use crate::config::{self, Config};
use crate::daemon::existing_state_dir;
use crate::engine::{Engine, MaxInFlight};
use crate::limit::Time;
use crate::policy::Secret;
use crate::replay::{self, Error, Gap, Input, LogFormat, Suggestion};
use crate::text::counted;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    file: File,
    /// Also replay with this other config, and show which clients get a different result
    #[arg(long, value_name = "OTHER_FILE", conflicts_with = "decisions")]
    against: Option<PathBuf>,
    /// Print one JSON line for each request instead of the report
    #[arg(long)]
    decisions: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Args)]
pub struct Suggest {
    /// The backend to put in the config
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Args)]
struct Logs {
    /// The format of the logs, written like nginx's log_format. Weir detects common formats without this option
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// Access logs, plain or gzipped; - is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
}

impl Logs {
    fn input(&self) -> Input {
        Input {
            paths: self.logs.clone(),
            format: self.log_format.clone().map(Arc::new),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        match error {
            Error::Input(message) => message.into(),
            Error::Output(error) => error.into(),
        }
    }
}

pub fn suggest(options: &Suggest) -> Outcome {
    // The logs are read several times, which a pipe does not allow.
    let mut input = options.logs.input();
    let mut copies = Vec::new();
    for path in input.paths.iter_mut().filter(|path| is_pipe(path)) {
        let mut copy = tempfile::NamedTempFile::new()?;
        let source = if path == Path::new("-") {
            Path::new("/dev/stdin")
        } else {
            path.as_path()
        };
        std::io::copy(&mut std::fs::File::open(source)?, &mut copy)?;
        *path = copy.path().to_owned();
        copies.push(copy);
    }

    let suggestion = Suggestion::of(&input)?;
    let upstream = options.upstream.as_deref();
    let draft = config::parse("the suggestion", &suggestion.write(upstream, None))?;
    let report = replay::run(engine(draft), None, &input, None)?;
    print(&suggestion.write(upstream, Some(&report)))
}

fn is_pipe(path: &Path) -> bool {
    path == Path::new("-")
        || path
            .metadata()
            .is_ok_and(|file| !file.is_file() && !file.is_dir())
}

fn describe(options: &Options) -> Outcome {
    let description = replay::describe(&options.logs.input())?;
    if options.json {
        print_json(&description)
    } else {
        print(&description.render())
    }
}

pub fn run(options: &Options) -> Outcome {
    let path = match options.file.path() {
        Err(_) if !options.decisions && options.against.is_none() => return describe(options),
        path => path?,
    };
    let config = load(&path)?;
    let against = options.against.as_deref().map(load).transpose()?;
    // The other config is a draft for the same gateway, so its lists are in the same `state_dir`.
    let state_dir = existing_state_dir(&config.settings, &path);
    let with_lists = |config: Config| {
        let engine = engine(config);
        restore_lists(&engine.state.crawlers, &engine.policy, state_dir.as_deref());
        engine
    };
    let gaps = auto_gaps(&config);
    let other_gaps = against.as_ref().map(auto_gaps).unwrap_or_default();
    let mut out = BufWriter::new(std::io::stdout());
    let decisions = options.decisions.then_some(&mut out as &mut dyn Write);
    let mut report = replay::run(
        with_lists(config),
        against.map(with_lists),
        &options.logs.input(),
        decisions,
    )?;
    out.flush()?;
    report.not_judged.extend(gaps);
    if let Some(other) = &mut report.against {
        other.report.not_judged.extend(other_gaps);
    }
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
            "warning: the log lacks the fields that are needed to replay `{}`",
            gap.name
        ))
    });
    for gap in report.not_judged.iter().filter(|gap| gap.is_challenge()) {
        complain(&format!(
            "warning: the log does not show who had a visitor cookie, so it cannot judge `challenge: always` on `{}`",
            gap.name
        ));
    }
    if report.reading.skipped > 0 {
        complain(&format!(
            "warning: skipped {}",
            counted(report.reading.skipped, "line")
        ));
    }
    Ok(())
}

/// The upstreams with `max_in_flight: auto`, which a log cannot judge.
fn auto_gaps(config: &Config) -> Vec<Gap> {
    let upstreams = config.settings.capacities().into_iter();
    upstreams
        .filter(|upstream| matches!(upstream.max_in_flight, Some(MaxInFlight::Auto { .. })))
        .map(|upstream| Gap::of_auto(upstream.upstream))
        .collect()
}

/// All in memory, whatever the config's stores.
fn engine(
    Config {
        policy, settings, ..
    }: Config,
) -> Engine {
    let mut upstreams = settings.capacities();
    // A log's durations do not respond to a limit, so `auto` would take slow requests for an overload.
    for upstream in &mut upstreams {
        if let Some(MaxInFlight::Auto { min, max }) = &mut upstream.max_in_flight {
            *min = *max;
        }
    }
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
