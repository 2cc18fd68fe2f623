//! `weir test`: runs timelines of requests through the real engine, on a fake clock and with no network.

mod identity;
mod judge;
mod timeline;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use futures_util::FutureExt;

use super::{Failure, File, Outcome, block_on, complain, print};
use crate::config::{self, Config, PolicyTest};
use crate::engine::{Engine, Refusal};
use crate::limit::Time;
use crate::policy::{AuthResponse, Policy, Secret};
use crate::text::printable;

/// The name of the test file that is run if none is given. It is looked for beside the config.
const DEFAULT_FILE: &str = "weir.test.yaml";

#[derive(Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    config: File,
    /// Test files. Without -c, each runs against the weir.yaml beside it, if there is one [default:
    /// weir.test.yaml beside the config]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(options: &Options) -> Outcome {
    let mut results = Vec::new();
    if options.files.is_empty() {
        let config = options.config.path()?;
        results = run_file(&config.with_file_name(DEFAULT_FILE), &config)?;
    }
    for file in &options.files {
        results.extend(run_file(file, &options.config.path_for(file)?)?);
    }
    let passed = results.iter().filter(|has_passed| **has_passed).count();
    let failed = results.len() - passed;
    print(&format!("{passed} passed, {failed} failed\n"))?;
    match failed {
        0 => Ok(()),
        _ => Err(Failure::Reported),
    }
}

/// Runs and reports the tests in one file. Returns whether each has passed.
fn run_file(file: &Path, config_path: &Path) -> Result<Vec<bool>, Failure> {
    let (config, notes) = config::load_offline(config_path)?;
    for note in notes {
        complain(&printable(&format!("note: {note}")));
    }
    let tests = config::load_tests(file, &config.policy)?;
    let heading = format!("{}, against {}", file.display(), config_path.display());
    print(&(printable(&heading) + "\n"))?;

    // An engine owns its policy, and `config` is still needed to explain a failure.
    let mut policy = config::load_offline(config_path)?.0.policy;
    // With no service to ask, a key that is not listed is unknown.
    if let Some(keys) = policy.api_keys.as_mut().and_then(Arc::get_mut) {
        keys.verify = None;
    }
    let mut results = Vec::new();
    for test in &tests {
        let engine = new_engine(policy, &config, test.start);
        results.push(run_test(test, &engine, &config)?);
        policy = engine.policy;
    }
    print("\n")?;
    Ok(results)
}

fn run_test(test: &PolicyTest, engine: &Engine, config: &Config) -> Result<bool, Failure> {
    let result = block_on(timeline::run(test, engine, config))?;
    let name = printable(&test.name);
    print(&match &result {
        Ok(()) => format!("  ok      {name}\n"),
        Err(report) => format!("  FAILED  {name}\n\n{report}\n"),
    })?;
    Ok(result.is_ok())
}

/// An engine that has counted nothing, and keeps every count in memory.
fn new_engine(policy: Policy, config: &Config, start: Time) -> Engine {
    let settings = &config.settings;
    let secret = settings.secret.clone().unwrap_or_else(|| Secret::new(""));
    let mut engine = Engine::new(
        policy,
        &settings.capacities(),
        secret,
        Arc::default(),
        None,
        start,
    );
    // A sign-on service is asked only about a step that names no user.
    engine.auth_service = Some(Arc::new(|_, _| {
        let response = AuthResponse {
            status: 401,
            headers: Vec::new(),
            body: bytes::Bytes::new(),
        };
        std::future::ready(Err(Refusal::NotSignedIn(Arc::new(response)))).boxed()
    }));
    engine
}
