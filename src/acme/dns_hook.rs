//! Publishes the record of a DNS challenge through the operator's program.
//!
//! The program is called as lego's `exec` provider calls its own, so existing hooks work:
//! `COMMAND present|cleanup _acme-challenge.example.com. VALUE`.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use instant_acme::Error;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use sha2::{Digest, Sha256};
use siphasher::sip128::SipHasher13;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::dns_lookup::Resolver;
use super::errors::other;
use super::settings::DnsHook;
use super::stored_records::Challenge;
use crate::keyed_lock::KeyedLock;
use crate::policy::describe_duration;

const POLL_PROGRAM: Duration = Duration::from_millis(20);
const POLL_DNS: Duration = Duration::from_secs(1);
/// How long a record may take to appear at its name's servers.
const MAX_PROPAGATION: Duration = Duration::from_secs(300);

/// A lock for each record's name. A domain and its wildcard use the same name, and a simple hook would replace
/// the one's value with the other's.
#[derive(Default)]
pub struct DnsChallenges(KeyedLock);

impl DnsChallenges {
    /// Publishes the record, runs `validate` once it can be seen, and then removes it.
    pub async fn with_record(
        &self,
        hook: &DnsHook,
        challenge: &Challenge,
        validate: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        let resolver = Resolver::new(hook.resolver);
        let name = format!(
            "_acme-challenge.{}",
            challenge.host.trim_start_matches("*.")
        );
        let name = resolver.follow_aliases(name).await;
        let value = BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&challenge.proof));
        let _only_one = self
            .0
            .lock(SipHasher13::new().hash(name.as_bytes()).as_u128())
            .await;
        let outcome = async {
            run(hook, "present", &name, &value)
                .await
                .map_err(|cause| other(&cause))?;
            match hook.wait {
                Some(wait) => sleep(wait).await,
                None => until_visible(&resolver, &name, &value).await?,
            }
            validate.await
        }
        .await;
        // A program that has failed may still have made the record.
        if let Err(cause) = run(hook, "cleanup", &name, &value).await {
            warn!("the record {name} may be left behind: {cause}");
        }
        outcome
    }
}

async fn until_visible(resolver: &Resolver, name: &str, value: &str) -> Result<(), Error> {
    let polling = async {
        while !resolver.is_published(name, value).await {
            sleep(POLL_DNS).await;
        }
    };
    timeout(MAX_PROPAGATION, polling).await.map_err(|_| {
        other(&format!("the name servers do not show the record {name} after 5 minutes; if Weir cannot reach them, set `acme.dns.wait`"))
    })
}

/// A program that is running. Dropping this ends it, with all the processes that it has started.
struct Running(Option<Child>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take()
            && !matches!(child.try_wait(), Ok(Some(_)))
        {
            let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
            std::thread::spawn(move || child.wait());
        }
    }
}

/// Runs the program once. Its output is discarded, since it may hold the DNS provider's credentials.
async fn run(hook: &DnsHook, verb: &str, name: &str, value: &str) -> Result<(), String> {
    let call = format!("the DNS hook `{} {verb}`", hook.command.display());
    let mut command = Command::new(&hook.command);
    command
        .args([verb, &format!("{name}."), value])
        .env_remove("NOTIFY_SOCKET")
        .process_group(0);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let child = command
        .spawn()
        .map_err(|error| format!("{call} cannot be started: {error}"))?;
    let mut running = Running(Some(child));
    let exit = async {
        loop {
            match running
                .0
                .as_mut()
                .and_then(|child| child.try_wait().transpose())
            {
                Some(status) => return status,
                None => sleep(POLL_PROGRAM).await,
            }
        }
    };
    match timeout(hook.timeout, exit).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(format!(
            "{call} has failed ({status}); run it yourself to see its output"
        )),
        Ok(Err(error)) => Err(format!("{call} has failed: {error}")),
        Err(_) => Err(format!(
            "{call} was stopped after {}",
            describe_duration(hook.timeout)
        )),
    }
}
