//! `weir take`: takes units from a limit through the decision API, and may run a command with them.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use clap::Args;
use http::header::AUTHORIZATION;
use serde::Serialize;
use serde_json::{Value, json};

use super::admin_client::base_url;
use super::{Failure, File, Outcome, block_on, complain, load, print_json};
use crate::proxy::{TakeEntry, TakeReply};
use crate::server::Asker;
use crate::text::printable;
use crate::units::parse_duration;
use crate::upstream::{HttpCall, HttpResponse};

/// `EX_TEMPFAIL` of sysexits.h.
const REFUSED: u8 = 75;
const NEEDS_HOLD: u16 = 428;
/// How much longer than its `--wait` a call may take.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    file: File,
    /// Use this address of a `decide: api` listener instead of the one in the config. The token is then read from $WEIR_DECIDE_TOKEN
    #[arg(long, value_name = "URL")]
    api: Option<String>,
    /// The limit's name
    limit: String,
    /// A value for each part of the limit's key
    key: Vec<String>,
    /// How many units to take. With 0, it only looks whether one would fit
    #[arg(long, value_name = "N", default_value_t = 1)]
    units: u64,
    /// The plan whose numbers apply
    #[arg(long)]
    plan: Option<String>,
    /// Wait up to this long for the units, such as 30s
    #[arg(long, value_name = "DURATION")]
    wait: Option<String>,
    /// For a concurrency limit: free the slot after this long, even if the command has not ended
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    hold: String,
    /// Print the API's reply
    #[arg(long)]
    json: bool,
    /// A command to run if the units are given
    #[arg(last = true)]
    command: Vec<String>,
}

/// A listener with `decide: api`.
struct Api {
    url: String,
    token: Option<String>,
    timeout: Duration,
}

pub fn run(options: Options) -> Outcome {
    let api = Api::find(&options)?;
    let mut entry = TakeEntry {
        limit: options.limit,
        key: options.key.into(),
        units: Some(options.units),
        plan: options.plan,
        wait: options.wait,
        hold: None,
        id: None,
    };
    let mut response = api.post("take", &entry)?;
    if response.status == NEEDS_HOLD {
        if options.command.is_empty() {
            return Err(
                "a concurrency limit needs a command to hold its slot for, after `--`"
                    .to_owned()
                    .into(),
            );
        }
        entry.hold = Some(options.hold);
        response = api.post("take", &entry)?;
    }
    let reply: TakeReply =
        serde_json::from_value(success(response)?).map_err(|error| error.to_string())?;
    if options.json {
        print_json(&reply)?;
    }
    if !reply.allowed {
        let seconds = reply.retry_after_ms.div_ceil(1_000);
        complain(&format!(
            "refused by `{}`; try again in {seconds}s",
            printable(&entry.limit)
        ));
        return Err(Failure::Status(REFUSED));
    }
    let outcome = run_command(&options.command);
    if let Some(id) = reply.hold_id
        && api
            .post("settle", &json!({ "hold_id": id }))
            .and_then(success)
            .is_err()
    {
        complain("warning: the slot could not be freed; it is free once --hold is over");
    }
    outcome
}

/// Ends with the command's own exit status.
fn run_command(words: &[String]) -> Outcome {
    let Some((program, arguments)) = words.split_first() else {
        return Ok(());
    };
    let mut child = Command::new(program)
        .args(arguments)
        .spawn()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    // Ctrl-C reaches the command too. This process must outlive it, in order to free the slot.
    let _ = nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGINT).thread_block();
    let status = child.wait()?;
    match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) => Ok(()),
        code => Err(Failure::Status(code.unwrap_or(1) as u8)),
    }
}

/// The JSON of a 200, or else the problem's `detail` as the error.
fn success(response: HttpResponse) -> Result<Value, Failure> {
    let body: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    match (response.status, body["detail"].as_str()) {
        (200, _) if body.is_object() => Ok(body),
        (_, Some(detail)) => Err(printable(detail).into()),
        (status, None) => {
            Err(format!("this is not Weir's decision API: it has responded with {status}").into())
        }
    }
}

impl Api {
    fn find(options: &Options) -> Result<Api, Failure> {
        let wait = options
            .wait
            .as_deref()
            .and_then(|wait| parse_duration(wait).ok());
        let timeout = TIMEOUT + wait.unwrap_or_default();
        if let Some(url) = &options.api {
            let token = std::env::var("WEIR_DECIDE_TOKEN").ok();
            return Ok(Api {
                url: base_url(url),
                token,
                timeout,
            });
        }
        let path = options.file.path()?;
        let mut listeners = load(&path)?.settings.server.listeners.into_iter();
        let listener =
            listeners.find(|listener| listener.decide == Some(Asker::Api) && !listener.is_tls());
        let listener = listener.ok_or_else(|| {
            format!(
                "{} has no plain listener with `decide: api`; add one, or use --api URL",
                path.display()
            )
        })?;
        let address = match listener.address.ip().is_unspecified() {
            true => SocketAddr::from((Ipv4Addr::LOCALHOST, listener.address.port())),
            false => listener.address,
        };
        Ok(Api {
            url: format!("http://{address}"),
            token: listener.token.map(|token| token.0),
            timeout,
        })
    }

    fn post(&self, name: &str, body: &impl Serialize) -> Result<HttpResponse, Failure> {
        let bearer = self
            .token
            .as_ref()
            .and_then(|token| format!("Bearer {}", token.trim()).parse().ok());
        let body = serde_json::to_vec(body).unwrap_or_default();
        let mut call = HttpCall::post_json(body, self.timeout);
        call.headers
            .extend(bearer.map(|value| (AUTHORIZATION, value)));
        let response = block_on(call.to(&format!("{}/v1/{name}", self.url)))?;
        Ok(response
            .map_err(|cause| format!("cannot reach the decision API at {}: {cause}", self.url))?)
    }
}
