//! `weir run`.

use clap::Args;

use super::{File, Outcome};
use crate::config;
use crate::daemon::{self, Start};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    file: File,
    /// Run without a file, with one per-IP limit in front of this backend
    #[arg(long, value_name = "URL", conflicts_with = "config")]
    upstream: Option<String>,
    /// With --upstream: where to listen
    #[arg(
        long,
        value_name = "ADDR",
        requires = "upstream",
        conflicts_with = "config",
        default_value = "127.0.0.1:8080"
    )]
    listen: String,
    /// With --upstream: the rate for each client address
    #[arg(
        long,
        value_name = "RATE",
        requires = "upstream",
        conflicts_with = "config",
        default_value = "20/s"
    )]
    limit: String,
}

pub fn run(options: Options) -> Outcome {
    let Options {
        file,
        upstream,
        listen,
        limit,
    } = options;
    let start = match upstream {
        None => {
            let path = file.path()?;
            let loaded = config::load(&path);
            Start {
                config: loaded.config?,
                source: Some((path, loaded.inputs)),
                can_upgrade: true,
            }
        }
        Some(upstream) => {
            // Each flag has a line of its own, so that an error's line says which flag it is about.
            let [listen, upstream, limit] = [listen, upstream, limit].map(serde_json::Value::from);
            let text = format!(
                "listen: {listen}\nupstreams: {{ app: {upstream} }}\nlimits: {{ per-ip: {{ key: ip, rate: {limit} }} }}\n"
            );
            let mut config = config::parse("flags", &text).map_err(|mut diagnostics| {
                for diagnostic in &mut diagnostics.0 {
                    let flag = ["--listen", "--upstream", "--limit"][diagnostic
                        .place
                        .take()
                        .map_or(0, |place| place.line - 1)
                        .min(2)];
                    diagnostic.message = format!("{flag}: {}", diagnostic.message);
                }
                diagnostics
            })?;
            config
                .warnings
                .0
                .iter_mut()
                .for_each(|warning| warning.place = None);
            Start {
                config,
                source: None,
                can_upgrade: true,
            }
        }
    };
    Ok(daemon::run(start, |_| {})?)
}
