//! Chooses limits for a log's traffic, and writes them as a config with the evidence.
//!
//! Weir first finds the guessing, and then sorts the remaining traffic into ordinary clients, scanners and
//! floods. Each enforced limit is set well above what ordinary clients have asked for. A limit that rests on
//! a doubtful judgement is written in shadow mode.

mod clients;
mod config_text;
mod guessing;
mod limits;
mod login_tries;
mod path_names;

use ipnet::IpNet;

use super::logs::{Input, Logs};
use super::proxy_detection::{Sender, SuspectedProxy};
use super::record::Record;
use super::report::Report;
use super::traffic_profile::{Peak, Traffic};
use crate::clock;
use crate::text::counted;

use clients::{Clients, Population};
use config_text::comment;
use guessing::{Certainty, Finding};
use limits::{SPARED, SuggestedLimit};
use login_tries::Candidates;
use path_names::Location;

const MIN_REQUESTS: u64 = 200;
const MIN_CLIENTS: usize = 10;

pub struct Suggestion {
    all: Traffic,
    /// The lines of the log that are not requests.
    skipped: u64,
    findings: Vec<Finding>,
    /// Further findings, whose URLs cannot be written as routes.
    odd_findings: Vec<Finding>,
    /// The number of addresses that each ask little, if there are many.
    light_clients: Option<usize>,
    limits: Vec<SuggestedLimit>,
}

impl Suggestion {
    /// Reads the logs up to four times.
    pub fn of(input: &Input) -> Result<Suggestion, String> {
        let (mut all, mut clients, mut candidates) = (
            Traffic::default(),
            Clients::default(),
            Candidates::default(),
        );
        let reading = Logs::for_each(input, |record| {
            let sender = Sender::of(record);
            all.count(record, &sender);
            clients.count(record, &sender);
            candidates.count(record);
        })?;
        let mut findings = Vec::new();
        if let Some(mut tries) = candidates.follow() {
            Logs::for_each(input, |record| {
                tries.count(record, Sender::of(record).client())
            })?;
            findings = guessing::find(&tries, &clients);
        }
        if findings
            .iter()
            .any(|finding| finding.certainty == Certainty::Sure && !finding.guessers.is_empty())
        {
            clients = Clients::default();
            Logs::for_each(input, |record| {
                let sender = Sender::of(record);
                if !is_guess(&findings, record, sender.client()) {
                    clients.count(record, &sender);
                }
            })?;
        }
        let population = Population::new(clients);
        if all.requests < MIN_REQUESTS || population.count() < MIN_CLIENTS {
            return Err(too_little(&all, &population));
        }

        let mut limits = limits::per_address(&population, !all.paths.is_empty());
        let light_clients = population.many_light_clients();
        // A global rate would refuse before the upstream could tell returning visitors from a botnet.
        if light_clients.is_none() {
            let mut second = Peak::<1>::default();
            Logs::for_each(input, |record| {
                let client = Sender::of(record).client();
                if SPARED.contains(&population.kind_of(client))
                    && !is_guess(&findings, record, client)
                {
                    second.count(record.time);
                }
            })?;
            limits.push(limits::global(second.most));
        }
        limits.extend(limits::scanners(&population));
        let (findings, odd_findings): (Vec<_>, Vec<_>) = findings
            .into_iter()
            .partition(|finding| finding.location.is_plain());
        limits.extend(
            findings
                .iter()
                .enumerate()
                .map(|(index, finding)| limits::tries(index, finding)),
        );
        // Behind a proxy that the config does not trust, one address stands for all visitors.
        if all.proxies.is_empty()
            && matches!(all.suspected_proxy(), Some((SuspectedProxy::Balancer, _)))
        {
            limits
                .iter_mut()
                .for_each(|limit| limit.is_shadow |= limit.is_by_address);
        }
        Ok(Suggestion {
            all,
            skipped: reading.skipped,
            findings,
            odd_findings,
            light_clients,
            limits,
        })
    }

    /// The file. With `replayed`, which is the log under that file, it says whom each limit refuses.
    pub fn write(&self, upstream: Option<&str>, replayed: Option<&Report>) -> String {
        let (from, to) = self.all.span.unwrap_or_default();
        let mut heading = format!(
            "Suggested for {} from {}, between {} and {}. A log covers only a limited time, so read the comments before you rely on a limit. A limit in shadow mode only reports what it would refuse.",
            counted(self.all.requests, "request"),
            counted(self.all.clients.len() as u64, "client"),
            clock::format(from, 0),
            clock::format(to, 0),
        );
        if self.skipped > 0 {
            heading += &format!(
                " Weir skipped {} of the log, and `weir replay` shows why.",
                counted(self.skipped, "line")
            );
        }
        let mut text = comment("", &heading);
        text += "\nlisten: 127.0.0.1:8080\n";
        text += &config_text::upstreams(upstream, self.light_clients);
        text += &config_text::client_ip(&self.all);
        text += &config_text::routes(&self.findings);
        text += "\nlimits:\n";
        for limit in &self.limits {
            text += &config_text::limit(limit, replayed);
        }
        for Finding {
            location,
            certainty,
            ..
        } in &self.odd_findings
        {
            let claim = match certainty {
                Certainty::Sure => "Guessing at",
                Certainty::Unsure => "Weir is unsure about repeated tries at",
            };
            text += &format!(
                "# {claim} {location}: you must write the route for this path yourself.\n"
            );
        }
        if self.all.paths.is_empty() {
            text += "# The log has no paths, so Weir could not look for password guessing.\n";
        } else if self.findings.is_empty() && self.odd_findings.is_empty() {
            text += "# No path shows signs of guessing.\n";
        }
        text.trim_end().to_owned() + "\n"
    }
}

/// Whether the request is a guesser's, at the URL where Weir is sure that it guesses.
fn is_guess(findings: &[Finding], record: &Record, client: IpNet) -> bool {
    findings.iter().any(|finding| {
        finding.certainty == Certainty::Sure
            && finding.guessers.contains(&client)
            && Location::of(record).as_ref() == Some(&finding.location)
    })
}

fn too_little(all: &Traffic, population: &Population) -> String {
    format!(
        "there is too little traffic to choose numbers from: the log has {}, and {} that may be ordinary. It takes at least \
         {MIN_REQUESTS} requests and {MIN_CLIENTS} such clients; a day's log is best. {}",
        counted(all.requests, "request"),
        counted(population.count() as u64, "client"),
        all.caveat().unwrap_or_default(),
    )
    .trim_end()
    .to_owned()
}
