//! Adds up decisions, in memory that does not grow with the log.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;

use super::log_file::Reading;
use super::missing_fields::Gaps;
use super::report::{ClientReport, LimitReport, Report, Timeline};
use super::simulation::Decided;
use crate::clock;
use crate::engine::{Engine, Refusal, Verdict};
use crate::limit::Time;
use crate::policy::{Limit, LoginResult, describe_duration, describe_numbers};
use crate::telemetry::Outcome;

/// Clients followed for one limit. At the cap, the quieter half is forgotten.
pub const MAX_CLIENTS: usize = 200_000;
pub const ROWS: usize = 5;
const CHART_COLUMNS: usize = 60;

pub struct Tally<'e> {
    engine: &'e Engine,
    requests: u64,
    delayed: u64,
    refused: u64,
    turned_away: BTreeMap<&'static str, u64>,
    span: Option<(Time, Time)>,
    limits: Vec<LimitTally>,
    timeline: Timeline,
}

#[derive(Default)]
struct LimitTally {
    requests: u64,
    refused: u64,
    delayed: u64,
    clients: HashMap<u64, Client>,
    /// The most clients, and refused clients, that were followed before any were forgotten.
    floor: Option<(usize, usize)>,
}

#[derive(Default)]
struct Client {
    report: ClientReport,
    /// The number of the current second, and the units in it. Likewise for the period.
    second: (u64, u64),
    period: (u64, u64),
}

impl<'e> Tally<'e> {
    pub fn new(engine: &'e Engine) -> Tally<'e> {
        let limits = engine
            .policy
            .limits
            .iter()
            .map(|_| LimitTally::default())
            .collect();
        let timeline = Timeline {
            step_seconds: 1,
            ..Timeline::default()
        };
        Tally {
            engine,
            requests: 0,
            delayed: 0,
            refused: 0,
            turned_away: BTreeMap::new(),
            span: None,
            limits,
            timeline,
        }
    }

    pub fn count(&mut self, decided: &Decided<'_>) {
        let time = decided.record.time;
        let (from, to) = self.span.get_or_insert((time, time));
        *to = time.max(*to);
        self.timeline
            .count(time.since(*from).as_secs(), decided.refusal.is_some());
        self.requests += 1;
        match decided.refusal {
            None if decided.delay.is_zero() => {}
            None => {
                self.delayed += 1;
                decided
                    .waited_for
                    .inspect(|&index| self.limits[index].delayed += 1);
            }
            Some(Refusal::Limited { .. }) => {}
            Some(Refusal::OverShare) => *self.turned_away.entry("over_share").or_default() += 1,
            Some(Refusal::Stranger) => *self.turned_away.entry("stranger").or_default() += 1,
            Some(other) => {
                *self
                    .turned_away
                    .entry(Outcome::of(other).word())
                    .or_default() += 1
            }
        }
        self.refused += u64::from(decided.refusal.is_some());
        for verdict in decided.info.verdicts.iter() {
            let client = || {
                decided
                    .info
                    .client(decided.policy, &decided.request?, verdict.index)
            };
            // A fair limit is reported by the clients that share it.
            let sharer = verdict.limit.fair.as_ref().and_then(|_| client());
            let id = sharer.map_or(verdict.subject, |sharer| sharer.digest(&self.engine.secret));
            let label = || {
                client()
                    .map(|client| client.to_string())
                    .unwrap_or_default()
            };
            let units = if counts(verdict.limit, decided) {
                verdict.units
            } else {
                0
            };
            self.limits[verdict.index].count(verdict, units, id, time, label);
        }
    }

    pub fn report(self, gaps: &Gaps<'_>, reading: &Reading) -> Report {
        let (from, to) = self.span.unwrap_or_default();
        Report {
            requests: self.requests,
            allowed: self.requests - self.refused,
            delayed: self.delayed,
            refused: self.refused,
            reading: reading.clone(),
            turned_away: self.turned_away,
            from: clock::format(from, 0),
            to: clock::format(to, 0),
            limits: self
                .limits
                .iter()
                .zip(&self.engine.policy.limits)
                .map(|(tally, limit)| tally.report(limit))
                .collect(),
            not_judged: gaps.report(),
            timeline: self.timeline,
            against: None,
        }
    }
}

/// Whether the limit counts a request that has the log's response.
fn counts(limit: &Limit, decided: &Decided<'_>) -> bool {
    let record = decided.record;
    let Some(status) = record.status else {
        return true;
    };
    if let (Some(_), Some(attempt)) = (limit.budget, decided.info.logins.first()) {
        let by_status = || {
            Some(
                decided.policy.routes[attempt.route]
                    .login
                    .as_ref()?
                    .judge_by_status(status),
            )
        };
        return record.login.or_else(by_status) == Some(LoginResult::Failure);
    }
    limit
        .count_if
        .as_ref()
        .is_none_or(|statuses| statuses.contains(status))
}

impl LimitTally {
    fn count(
        &mut self,
        verdict: &Verdict<'_>,
        counted: u64,
        id: u64,
        time: Time,
        label: impl FnOnce() -> String,
    ) {
        if self.clients.len() >= MAX_CLIENTS {
            self.floor = Some(self.client_counts());
        }
        make_room(&mut self.clients, MAX_CLIENTS, |client| {
            (client.report.refused, client.report.requests)
        });
        let refused = u64::from(verdict.reading.refused.is_some());
        (self.requests, self.refused) = (self.requests + 1, self.refused + refused);
        let new = || Client {
            report: ClientReport {
                client: label(),
                ..ClientReport::default()
            },
            ..Client::default()
        };
        let Client {
            report,
            second,
            period,
        } = self.clients.entry(id).or_insert_with(new);
        (report.requests, report.refused) = (report.requests + 1, report.refused + refused);
        let spans = [
            (second, &mut report.peak_per_second, 1_000_000),
            (
                period,
                &mut report.peak_per_period,
                verdict.limit.quota().period,
            ),
        ];
        for ((current, units), peak, length) in spans {
            if *current < time.as_micros() / length {
                (*current, *units) = (time.as_micros() / length, 0);
            }
            *units = units.saturating_add(counted);
            *peak = (*peak).max(*units);
        }
    }

    fn client_counts(&self) -> (usize, usize) {
        let (all, refused) = self.floor.unwrap_or_default();
        (
            all.max(self.clients.len()),
            refused.max(
                self.clients
                    .values()
                    .filter(|client| client.report.refused > 0)
                    .count(),
            ),
        )
    }

    fn report(&self, limit: &Limit) -> LimitReport {
        let leaders = |measure: fn(&ClientReport) -> u64| {
            let mut all: Vec<_> = self
                .clients
                .values()
                .map(|client| &client.report)
                .filter(|client| measure(client) > 0)
                .collect();
            all.sort_unstable_by_key(|client| (Reverse(measure(client)), &client.client));
            all.into_iter().take(ROWS).cloned().collect()
        };
        let (clients, clients_refused) = self.client_counts();
        LimitReport {
            name: limit.name.clone(),
            numbers: describe_numbers(limit.quota()),
            key: limit.key.to_string(),
            fair: limit.fair.as_ref().map(|fair| fair.by.to_string()),
            shadow: limit.shadow,
            requests: self.requests,
            refused: self.refused,
            delayed: self.delayed,
            clients,
            clients_refused,
            exact: self.floor.is_none(),
            period: describe_duration(limit.quota().period()),
            hardest_hit: leaders(|client| client.refused),
            busiest: leaders(|client| client.peak_per_period),
        }
    }
}

/// Forgets the lighter half of `clients` if there are `cap` of them or more.
pub fn make_room<T, W: Ord + Copy>(
    clients: &mut HashMap<u64, T>,
    cap: usize,
    weight: impl Fn(&T) -> W,
) {
    if clients.len() < cap {
        return;
    }
    let mut weights: Vec<(W, u64)> = clients
        .iter()
        .map(|(key, client)| (weight(client), *key))
        .collect();
    let median = *weights.select_nth_unstable(clients.len() / 2).1;
    clients.retain(|key, client| (weight(client), *key) > median);
}

impl Timeline {
    /// The step doubles whenever the log outgrows the chart.
    fn count(&mut self, second: u64, refused: bool) {
        while second / self.step_seconds >= CHART_COLUMNS as u64 {
            self.step_seconds *= 2;
            for series in [&mut self.requests, &mut self.refused] {
                *series = series.chunks(2).map(|pair| pair.iter().sum()).collect();
            }
        }
        let column = (second / self.step_seconds) as usize;
        for (series, count) in [
            (&mut self.requests, 1),
            (&mut self.refused, u64::from(refused)),
        ] {
            series.resize(series.len().max(column + 1), 0);
            series[column] += count;
        }
    }
}
