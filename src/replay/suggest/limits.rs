//! Chooses each limit's numbers, and explains them.

use super::clients::{Kind, Population};
use super::guessing::{Certainty, Counted, Finding};
use super::path_names::{Location, asset_pattern};
use crate::text::{counted, grouped};

const LEAST_PER_MINUTE: u64 = 150;
/// A log may not show a large page, since caches keep its assets. And not every asset has an extension.
/// So however quiet the log, an address may send this many requests at once.
const LEAST_BURST: u64 = 300;
const LEAST_ASSETS_PER_MINUTE: u64 = 1_000;
const LEAST_GLOBAL_PER_SECOND: u64 = 100;
const LEAST_GLOBAL_BURST: u64 = 1_000;
/// Responses of 404 in ten minutes.
const LEAST_MISSING: u64 = 20;
const LEAST_TRIES: u64 = 5;
/// The clients that no enforced limit may refuse.
pub const SPARED: [Kind; 2] = [Kind::Ordinary, Kind::Busy];

pub struct SuggestedLimit {
    pub name: String,
    /// The comment above it.
    pub evidence: String,
    /// Its settings in YAML, one for each line.
    pub fields: Vec<String>,
    pub is_shadow: bool,
    pub is_by_address: bool,
}

impl SuggestedLimit {
    fn by_address(
        name: &str,
        evidence: String,
        fields: impl IntoIterator<Item = String>,
    ) -> SuggestedLimit {
        SuggestedLimit {
            name: name.to_owned(),
            evidence,
            fields: ["key: ip".to_owned()].into_iter().chain(fields).collect(),
            is_shadow: false,
            is_by_address: true,
        }
    }

    fn shadow_if(self, is_shadow: bool) -> SuggestedLimit {
        SuggestedLimit { is_shadow, ..self }
    }
}

/// `field` is `when` or `except`.
fn assets_condition(field: &str) -> String {
    format!("{field}: {{ path_regex: '{}' }}", asset_pattern())
}

/// A bucket of twice the peak in a minute of the clock holds any burst that spans two such minutes.
fn request_rate(peak: u64) -> [String; 2] {
    let rate = round_up((2 * peak).max(LEAST_PER_MINUTE));
    [
        format!("rate: {rate}/min"),
        format!("burst: {}", rate.max(LEAST_BURST)),
    ]
}

/// The limits on each address's requests: for pages and API calls, and for assets if the log has paths.
pub fn per_address(population: &Population, has_paths: bool) -> Vec<SuggestedLimit> {
    let peak = |kinds: &[Kind]| population.highest(kinds, |client| client.minute.most);
    let count = |kind: Kind| population.of_kinds(&[kind]).count() as u64;
    let not_assets = || has_paths.then(|| assets_condition("except"));
    let mut peaks: Vec<u64> = population
        .of_kinds(&SPARED)
        .map(|client| client.minute.most)
        .filter(|peak| *peak > 0)
        .collect();
    peaks.sort_unstable();
    let mut evidence = format!(
        "Pages and API calls. In its busiest minute, the median client made {} and the heaviest made {}. These figures leave out assets, scanners and guesses. The rate is at least twice the higher number, and the burst has room for a large page. A request over the limit waits for its turn if that comes within 5 s.",
        counted(
            peaks.get(peaks.len() / 2).copied().unwrap_or_default(),
            "request"
        ),
        grouped(peak(&SPARED)),
    );
    if count(Kind::Flooder) > 0 {
        evidence += &format!(
            " The figures also leave out {} with up to {} requests in a minute, and with little sign of a browser or an account.",
            counted(count(Kind::Flooder), "client"),
            grouped(peak(&[Kind::Flooder])),
        );
    }
    let fields = request_rate(peak(&SPARED))
        .into_iter()
        .chain(["wait: 5s".to_owned()])
        .chain(not_assets());
    let mut limits = vec![SuggestedLimit::by_address("per-ip", evidence, fields)];

    if count(Kind::Busy) > 0 && request_rate(peak(&[Kind::Ordinary])) != request_rate(peak(&SPARED))
    {
        let evidence = format!(
            "Weir is unsure about {} with over {} requests in a minute, while no other client made more than {}. Such a client may be a webhook, a sync client or a whole office, so `per-ip` leaves room for it. This lower limit is in shadow mode. Add the clients that you know to `except`, and then enforce it.",
            counted(count(Kind::Busy), "client"),
            grouped(population.busy_above),
            grouped(peak(&[Kind::Ordinary])),
        );
        let fields = request_rate(peak(&[Kind::Ordinary]))
            .into_iter()
            .chain(not_assets());
        limits.push(SuggestedLimit::by_address("per-ip-strict", evidence, fields).shadow_if(true));
    }
    if has_paths {
        let peak = population.highest(&SPARED, |client| client.asset_minute.most);
        let evidence = format!(
            "Assets, such as images and scripts. A client loaded at most {} in a minute. This limit is at least twice that number, and lets several large pages load at once.",
            grouped(peak),
        );
        let rate = round_up((2 * peak).max(LEAST_ASSETS_PER_MINUTE));
        let fields = [
            format!("rate: {rate}/min"),
            "wait: 5s".to_owned(),
            assets_condition("when"),
        ];
        limits.push(SuggestedLimit::by_address(
            "per-ip-assets",
            evidence,
            fields,
        ));
    }
    limits
}

/// `peak` is the most requests that the spared clients together made in a second.
pub fn global(peak: u64) -> SuggestedLimit {
    let rate = round_up((2 * peak).max(LEAST_GLOBAL_PER_SECOND));
    SuggestedLimit {
        name: "everyone".to_owned(),
        evidence: format!(
            "Ordinary clients together made at most {} in a second. This limit is at least twice that number. Raise it to what the backend can handle. At the limit, the heaviest clients are refused first.",
            counted(peak, "request"),
        ),
        fields: vec![
            "key: global".to_owned(),
            format!("rate: {rate}/s"),
            format!("burst: {}", (2 * rate).max(LEAST_GLOBAL_BURST)),
            "fair: ip".to_owned(),
        ],
        is_shadow: false,
        is_by_address: false,
    }
}

/// A ban by 404s, if the log has scanners. It is always in shadow mode, because a log cannot show the 404s
/// that visitors will get after a bad deployment.
pub fn scanners(population: &Population) -> Option<SuggestedLimit> {
    let count = population.of_kinds(&[Kind::Scanner]).count() as u64;
    if count == 0 {
        return None;
    }
    let peak = |kinds: &[Kind]| population.highest(kinds, |client| client.missing_peak.most);
    let evidence = format!(
        "The log has {}, with up to {} responses of 404 in 10 minutes. No ordinary client got more than {}. This limit locks out an address that causes many 404s, apart from missing assets. Broken links could lock out visitors too, so it is in shadow mode. Each request counts until its response arrives, so before you enforce it, raise the number if one client may have more requests open at once.",
        counted(count, "scanner"),
        grouped(peak(&[Kind::Scanner])),
        grouped(peak(&SPARED)),
    );
    let rate = round_up((2 * peak(&SPARED)).max(LEAST_MISSING));
    let fields = [
        format!("rate: {rate}/10min"),
        "count_if: { status: 404 }".to_owned(),
        "lockout: { for: 10min, max: 24h }".to_owned(),
        assets_condition("except"),
    ];
    Some(SuggestedLimit::by_address("scanners", evidence, fields).shadow_if(true))
}

/// The limit on the tries at the route of a finding.
pub fn tries(index: usize, finding: &Finding) -> SuggestedLimit {
    let Finding {
        location, counts, ..
    } = finding;
    let is_sure = finding.certainty == Certainty::Sure;
    let mut evidence = format!(
        "{} {location}: {} made {} tries. ",
        if is_sure {
            "Guessing at"
        } else {
            "Weir is unsure about"
        },
        counted(finding.suspects as u64, "client"),
        grouped(counts.tries),
    );
    evidence += &if finding.counted == Counted::Errors {
        format!(
            "Of these, {} got 400, 401, 403 or 422.",
            grouped(counts.unauthorized + counts.rejected)
        )
    } else if location.is_xmlrpc() {
        "This path takes WordPress's passwords, and its status does not show whether a try failed."
            .to_owned()
    } else if finding.ok_is_failure && counts.is_most(counts.ok) {
        format!(
            "Of these, {} got 200, while this form redirects after a success.",
            grouped(counts.ok)
        )
    } else if counts.is_most(counts.redirected) {
        format!(
            "Of these, {} got a redirect, but the log does not show whether this login also redirects after a failure.",
            grouped(counts.redirected)
        )
    } else {
        "The path's name says that it is a login, but the log does not show whether the tries failed.".to_owned()
    };
    if finding.guessers.is_empty() {
        evidence +=
            " Each address makes few tries, so a limit by address stops only a few of them.";
    }
    if !is_sure {
        evidence += " These may be tries at a password, or come from a monitor or a program with outdated credentials. So the limit is in shadow mode.";
    }
    if location.is_git() {
        evidence += " Git gets 401 before each success, so a limit at this path could refuse healthy clients. Keep it in shadow mode.";
    }
    let others = (finding.accepted_peak)
        .max(finding.unsure_peak)
        .max(finding.other_peak);
    if others > 0 && !finding.guessers.is_empty() {
        evidence += &format!(
            " The most {} that another client made in 15 minutes was {}.",
            match finding.counted {
                Counted::All => "tries",
                Counted::Errors | Counted::ErrorsAndOk => "failed tries",
            },
            grouped(others)
        );
    }

    let least = round_up(
        (2 * finding.accepted_peak)
            .max(finding.other_peak)
            .max(LEAST_TRIES),
    );
    let with_unsure = least.max(round_up(2 * finding.unsure_peak));
    // Room for the unsure clients must not be what lets even the fastest guesser through.
    let rate = if (least + 1..=with_unsure).contains(&finding.suspect_peak) {
        evidence += " Weir is unsure about another client here, which may be a monitor. Room for it would let all the guessing through, so the limit may refuse it. If you know that client, add it to `except`.";
        least
    } else {
        with_unsure
    };
    let route = route_name(index, finding);
    let mut fields = vec![format!("rate: {rate}/15min"), format!("routes: [{route}]")];
    let statuses = match finding.counted {
        Counted::All => None,
        Counted::Errors if finding.is_post => Some("[400, 401, 403, 422]"),
        Counted::Errors => Some("401"),
        Counted::ErrorsAndOk => Some("[200, 400, 401, 403, 422]"),
    };
    fields.extend(statuses.map(|statuses| format!("count_if: {{ status: {statuses} }}")));
    SuggestedLimit::by_address(&format!("{route}-tries"), evidence, fields)
        .shadow_if(!is_sure || location.is_git())
}

pub fn route_name(index: usize, finding: &Finding) -> String {
    let Location { path, query } = &finding.location;
    let text = query.as_ref().map_or(path, |(_, value)| value);
    let last = text
        .rsplit('/')
        .find(|segment| !segment.is_empty())
        .unwrap_or("root");
    let words = last
        .split(|letter: char| !letter.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let stem: String = words
        .take(2)
        .collect::<Vec<_>>()
        .join("-")
        .chars()
        .take(30)
        .collect();
    let prefix = match finding.certainty {
        Certainty::Sure => "guessed",
        Certainty::Unsure => "unsure",
    };
    format!("{prefix}-{}-{stem}", index + 1)
        .trim_end_matches('-')
        .to_owned()
}

/// To a number that a person would choose: 1, 1.5, 2, 3 or 5 times a power of ten.
fn round_up(number: u64) -> u64 {
    let power = 10_u64.pow(number.max(1).ilog10());
    let mut steps = [10, 15, 20, 30, 50, 100]
        .into_iter()
        .map(|tenths| tenths * power / 10);
    steps.find(|step| *step >= number).unwrap_or(number)
}
