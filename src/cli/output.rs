//! How commands print, and how they fail.

use std::io::Write;

use serde::Serialize;

use crate::config::Diagnostics;
use crate::telemetry::log::has_colour;

/// Why a command fails.
pub enum Failure {
    Message(String),
    Config(Diagnostics),
    /// The command has said all that there is to say.
    Reported,
    /// The command has reported its failure, and exits with this status in place of 1.
    Status(u8),
}

impl From<String> for Failure {
    fn from(message: String) -> Failure {
        Failure::Message(message)
    }
}

impl From<Diagnostics> for Failure {
    fn from(diagnostics: Diagnostics) -> Failure {
        Failure::Config(diagnostics)
    }
}

impl From<std::io::Error> for Failure {
    /// A reader that has had enough, such as `head`, needs no message.
    fn from(error: std::io::Error) -> Failure {
        if error.kind() == std::io::ErrorKind::BrokenPipe {
            Failure::Reported
        } else {
            Failure::Message(error.to_string())
        }
    }
}

pub type Outcome = Result<(), Failure>;

pub fn print(text: &str) -> Outcome {
    let mut out = std::io::stdout().lock();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

pub fn print_json(value: &impl Serialize) -> Outcome {
    print(&(serde_json::to_string_pretty(value).map_err(|error| error.to_string())? + "\n"))
}

pub fn complain(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn show(diagnostics: &Diagnostics) {
    if !diagnostics.0.is_empty() {
        complain(&(diagnostics.render(has_colour(&std::io::stderr())) + "\n"));
    }
}

/// A runtime on the command's own thread.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

/// Runs `work` to its end, for a command that makes a request or two.
pub fn block_on<T>(work: impl Future<Output = T>) -> Result<T, Failure> {
    Ok(runtime()?.block_on(work))
}
