//! Limits in words, for clients and for operators.

use std::time::Duration;

use super::{Key, Limit, Part};
use crate::limit::{Algorithm, Quota};

/// Microseconds, symbol and name, largest first.
const UNITS: [(u128, &str, &str); 6] = [
    (86_400_000_000, "d", "day"),
    (3_600_000_000, "h", "hour"),
    (60_000_000, "min", "minute"),
    (1_000_000, "s", "second"),
    (1_000, "ms", "millisecond"),
    (1, "us", "microsecond"),
];

fn in_largest_unit(span: Duration) -> (u128, &'static str, &'static str) {
    let micros = span.as_micros();
    let (size, symbol, name) =
        UNITS.into_iter().find(|unit| micros >= unit.0 && micros.is_multiple_of(unit.0)).unwrap_or(UNITS[3]);
    (micros / size, symbol, name)
}

/// As the file writes it: `15min`.
pub fn describe_duration(span: Duration) -> String {
    let (count, symbol, _) = in_largest_unit(span);
    format!("{count}{symbol}")
}

/// As the file writes them: `20/s, burst 40`.
pub fn describe_numbers(quota: &Quota) -> String {
    let Quota { count, capacity, .. } = *quota;
    let period = match (quota.algorithm, in_largest_unit(quota.period())) {
        (Algorithm::Concurrency, _) => return format!("{count} at once"),
        (Algorithm::Month, _) => "month".to_owned(),
        (_, (1, "d", name)) => name.to_owned(),
        (_, (1, symbol, _)) => symbol.to_owned(),
        _ => describe_duration(quota.period()),
    };
    if capacity == count { format!("{count}/{period}") } else { format!("{count}/{period}, burst {capacity}") }
}

impl Limit {
    /// For a client: `5 requests per minute per API key`.
    pub fn describe(&self, quota: &Quota) -> String {
        let thing = match (self.budget, self.by_cost) {
            (Some(_), _) => "failed login",
            (None, true) => "cost unit",
            (None, false) => "request",
        };
        let span = match (quota.algorithm, in_largest_unit(quota.period())) {
            (Algorithm::Concurrency, _) => "at once".to_owned(),
            (Algorithm::Month, _) => "per month".to_owned(),
            (_, (1, _, name)) => format!("per {name}"),
            (_, (count, _, name)) => format!("per {count} {name}s"),
        };
        format!("{} {thing}{} {span} {}", quota.count, if quota.count == 1 { "" } else { "s" }, whose(&self.key))
    }
}

fn whose(key: &Key) -> String {
    match &key.parts[..] {
        [] => "for all clients together".to_owned(),
        [Part::Spelling] => "per account, over its known clients".to_owned(),
        [Part::Spelling, Part::KnownClient] => "per known client".to_owned(),
        parts => format!("per {}", parts.iter().map(name).collect::<Vec<_>>().join(" and ")),
    }
}

fn name(part: &Part) -> String {
    match part {
        Part::Ip => "IP address".to_owned(),
        Part::ApiKey => "API key".to_owned(),
        Part::Any(choices) => choices.iter().map(name).collect::<Vec<_>>().join(" or "),
        other => other.to_string(),
    }
}
