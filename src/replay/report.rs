//! What a replay found. These are the fields of `--json`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::log_file::Reading;
use super::missing_fields::Gap;

#[derive(Serialize)]
pub struct Report {
    pub requests: u64,
    /// The requests that were allowed, including those that were delayed.
    pub allowed: u64,
    pub delayed: u64,
    pub refused: u64,
    #[serde(flatten)]
    pub reading: Reading,
    /// Refusals that no limit made, by outcome.
    pub turned_away: BTreeMap<&'static str, u64>,
    pub from: String,
    pub to: String,
    pub limits: Vec<LimitReport>,
    pub not_judged: Vec<Gap>,
    pub timeline: Timeline,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<Box<Against>>,
}

#[derive(Serialize)]
pub struct LimitReport {
    pub name: String,
    pub numbers: String,
    pub key: String,
    /// If it is fair, the key that it is divided by. The clients below are then that key's values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fair: Option<String>,
    pub shadow: bool,
    /// The number of requests that the limit covers.
    pub requests: u64,
    /// The requests that it refused. For a shadow limit, those that it would refuse.
    pub refused: u64,
    pub delayed: u64,
    pub clients: usize,
    pub clients_refused: usize,
    /// If false, there were too many clients to follow, and the figures about them are lower
    /// bounds.
    pub exact: bool,
    /// The limit's period, over which `peak_per_period` is taken.
    pub period: String,
    pub hardest_hit: Vec<ClientReport>,
    pub busiest: Vec<ClientReport>,
}

/// Peaks are of the units asked for, admitted or not, in one second or period of the clock.
#[derive(Clone, Default, Serialize)]
pub struct ClientReport {
    pub client: String,
    pub requests: u64,
    pub refused: u64,
    pub peak_per_second: u64,
    pub peak_per_period: u64,
}

#[derive(Default, Serialize)]
pub struct Timeline {
    pub step_seconds: u64,
    pub requests: Vec<u64>,
    pub refused: Vec<u64>,
}

/// The same log under a second config.
#[derive(Serialize)]
pub struct Against {
    #[serde(flatten)]
    pub report: Report,
    /// Requests that the first config allows and the second refuses.
    pub newly_refused: u64,
    pub newly_allowed: u64,
    /// The clients whose outcomes differ most.
    pub clients: Vec<Change>,
}

#[derive(Clone, Default, Serialize)]
pub struct Change {
    pub client: String,
    pub newly_refused: u64,
    pub newly_allowed: u64,
}
