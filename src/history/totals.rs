//! The traffic of a span of time: a second, a minute, a flood or a whole report. Totals add up.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// The counts of one route, class or client. They are stored as a list of three numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
pub struct Counts {
    pub requests: u64,
    pub refused: u64,
    /// Those of the refused that were over a fair share. Only clients have this count.
    pub over_share: u64,
}

/// Counts by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ranking(HashMap<String, Counts>);

/// Its JSON form is a part of the stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub requests: u64,
    pub refused: u64,
    /// The most requests in one second.
    pub peak: u64,
    /// Requests by their outcome, as the access log names it.
    pub outcomes: BTreeMap<String, u64>,
    pub routes: Ranking,
    pub classes: Ranking,
    /// The heaviest clients of each kind, such as `ip` or `tenant`.
    pub clients: BTreeMap<String, Ranking>,
}

/// A line of a ranking, as the API and events show it.
#[derive(Serialize)]
pub struct Ranked {
    pub name: String,
    pub requests: u64,
    pub refused: u64,
}

/// [`Totals`] as the API and events show them. Each list has the most requests first.
#[derive(Serialize)]
pub struct Summary {
    pub requests: u64,
    pub refused: u64,
    pub peak_per_second: u64,
    pub outcomes: BTreeMap<String, u64>,
    pub routes: Vec<Ranked>,
    pub classes: Vec<Ranked>,
    pub clients: BTreeMap<String, Vec<Ranked>>,
}

impl From<[u64; 3]> for Counts {
    fn from([requests, refused, over_share]: [u64; 3]) -> Counts {
        Counts {
            requests,
            refused,
            over_share,
        }
    }
}

impl From<Counts> for [u64; 3] {
    fn from(counts: Counts) -> [u64; 3] {
        [counts.requests, counts.refused, counts.over_share]
    }
}

impl Counts {
    fn add(&mut self, more: Counts) {
        self.requests = self.requests.saturating_add(more.requests);
        self.refused = self.refused.saturating_add(more.refused);
        self.over_share = self.over_share.saturating_add(more.over_share);
    }

    /// Each count is a part of the one before it. A client's counts are taken apart from each other, and any
    /// of them can be too low, so this raises the larger ones to fit.
    fn consistent(self) -> Counts {
        let refused = self.refused.max(self.over_share);
        [self.requests.max(refused), refused, self.over_share].into()
    }
}

impl Ranking {
    pub fn add(&mut self, name: &str, counts: Counts) {
        match self.0.get_mut(name) {
            Some(known) => known.add(counts),
            None => drop(self.0.insert(name.to_owned(), counts)),
        }
    }

    /// Every entry, with the most requests first.
    pub fn sorted(&self) -> Vec<(&str, Counts)> {
        let mut entries: Vec<_> = (self.0.iter())
            .map(|(name, counts)| (name.as_str(), counts.consistent()))
            .collect();
        entries.sort_unstable_by_key(|(name, counts)| (Reverse(counts.requests), *name));
        entries
    }

    /// Replaces each name for which `other_name` has another.
    pub fn rename(&mut self, other_name: impl Fn(&str) -> Option<String>) {
        for (name, counts) in std::mem::take(&mut self.0) {
            self.add(&other_name(&name).unwrap_or(name), counts);
        }
    }

    fn merge(&mut self, other: &Ranking) {
        for (name, counts) in &other.0 {
            self.add(name, *counts);
        }
    }

    /// Keeps the `most` busiest entries, and the `most` most refused.
    fn trim(&mut self, most: usize) {
        if self.0.len() <= most {
            return;
        }
        let mut rest: Vec<(String, Counts)> = std::mem::take(&mut self.0).into_iter().collect();
        rest.select_nth_unstable_by_key(most, |(_, counts)| Reverse(counts.refused));
        let mut others = rest.split_off(most);
        // The most refused compete for the places of the busiest too, so that one client takes no two.
        let (refused, unrefused): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|(_, counts)| counts.refused > 0);
        others.extend(unrefused);
        others.extend(refused.iter().cloned());
        others
            .select_nth_unstable_by_key(most, |(_, counts)| Reverse(counts.consistent().requests));
        others.truncate(most);
        self.0 = others.into_iter().chain(refused).collect();
    }

    fn ranked(&self, most: usize) -> Vec<Ranked> {
        let show = |(name, counts): (&str, Counts)| Ranked {
            name: name.to_owned(),
            requests: counts.requests,
            refused: counts.refused,
        };
        self.sorted().into_iter().take(most).map(show).collect()
    }
}

impl Totals {
    pub fn merge(&mut self, other: &Totals) {
        self.requests = self.requests.saturating_add(other.requests);
        self.refused = self.refused.saturating_add(other.refused);
        self.peak = self.peak.max(other.peak);
        for (outcome, count) in &other.outcomes {
            let total = self.outcomes.entry(outcome.clone()).or_default();
            *total = total.saturating_add(*count);
        }
        self.routes.merge(&other.routes);
        self.classes.merge(&other.classes);
        for (kind, ranking) in &other.clients {
            self.clients.entry(kind.clone()).or_default().merge(ranking);
        }
    }

    /// Keeps the `most` busiest and the `most` most refused of the routes, and of each kind of client.
    pub fn trim(&mut self, most: usize) {
        for ranking in self.clients.values_mut().chain([&mut self.routes]) {
            ranking.trim(most);
        }
    }

    /// Shortens the longest lists until the JSON form has at most `max_bytes`. So a client that sends long
    /// paths or user agents crowds out only other paths or user agents.
    pub fn fit(&mut self, max_bytes: usize) {
        fn size(value: &impl Serialize) -> usize {
            serde_json::to_vec(value).map_or(0, |json| json.len())
        }
        while size(self) > max_bytes {
            let rankings = self.clients.values_mut().chain([&mut self.routes]);
            let filled = rankings.filter(|ranking| !ranking.0.is_empty());
            let Some(longest) = filled.max_by_key(|ranking| size(&ranking.0)) else {
                return;
            };
            if let Some(lightest) = longest.sorted().last().map(|(name, _)| (*name).to_owned()) {
                longest.0.remove(&lightest);
            }
        }
    }

    /// The totals, with at most `most` routes and `most` clients of each kind.
    pub fn summary(&self, most: usize) -> Summary {
        let clients = self.clients.iter();
        Summary {
            requests: self.requests,
            refused: self.refused,
            peak_per_second: self.peak,
            outcomes: self.outcomes.clone(),
            routes: self.routes.ranked(most),
            classes: self.classes.ranked(usize::MAX),
            clients: clients
                .map(|(kind, ranking)| (kind.clone(), ranking.ranked(most)))
                .collect(),
        }
    }
}
