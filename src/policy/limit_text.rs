//! Limits in words, for clients and for operators.

use std::sync::OnceLock;
use std::time::Duration;

use http::HeaderValue;

use super::{Key, Limit, Part, Unit};
use crate::limit::{Algorithm, Quota};
use crate::request::Source;
use crate::text::grouped;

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
    let (size, symbol, name) = UNITS
        .into_iter()
        .find(|unit| micros >= unit.0 && micros.is_multiple_of(unit.0))
        .unwrap_or(UNITS[3]);
    (micros / size, symbol, name)
}

/// As the file writes it: `15min`.
pub fn describe_duration(span: Duration) -> String {
    let (count, symbol, _) = in_largest_unit(span);
    format!("{count}{symbol}")
}

/// As the file writes them: `20/s, burst 40`.
pub fn describe_numbers(quota: &Quota) -> String {
    let Quota {
        count, capacity, ..
    } = *quota;
    let period = match (quota.algorithm, in_largest_unit(quota.period())) {
        (Algorithm::Concurrency, _) => return format!("{count} at once"),
        (Algorithm::Month, _) => "month".to_owned(),
        (_, (1, "d", name)) => name.to_owned(),
        (_, (1, symbol, _)) => symbol.to_owned(),
        _ => describe_duration(quota.period()),
    };
    if capacity == count {
        format!("{count}/{period}")
    } else {
        format!("{count}/{period}, burst {capacity}")
    }
}

/// What clients are told of one set of a limit's numbers. It is worked out once, since a flood asks
/// for it often.
pub struct LimitText {
    /// The `detail` of a refusal. The numbers of limits that are not advertised stay out of it.
    pub detail: String,
    /// The same for a person who reads the refusal in a browser, as a sentence with no name from the config.
    pub for_visitor: String,
    /// The `RateLimit-Policy` field.
    pub field: HeaderValue,
    /// How the problem document starts when only this limit refuses. The first refusal sets it.
    pub problem: OnceLock<Vec<u8>>,
}

impl Limit {
    pub fn wording(&self, quota: &Quota) -> LimitText {
        let detail = match self.budget {
            Some(_) => "too many failed logins".to_owned(),
            None if self.is_global() => "the service is receiving too many requests".to_owned(),
            None => self.describe(quota),
        };
        // The field's window is in whole seconds, so `1/90ms` is given as 11 in 1.
        let window = quota.period.div_ceil(1_000_000);
        let count = (u128::from(quota.count) * u128::from(window) * 1_000_000
            / u128::from(quota.period))
        .min(999_999_999_999_999);
        let unit = match (self.unit, quota.is_concurrency()) {
            (Unit::Requests, false) => format!("w={window}"),
            (unit, false) => format!("qu=\"{}\";w={window}", unit.word()),
            (unit, true) => format!("qu=\"concurrent-{}\"", unit.word()),
        };
        let field = format!("\"{}\";q={count};{unit}", self.name)
            .parse()
            .unwrap_or(HeaderValue::from_static(""));
        LimitText {
            detail,
            for_visitor: self.tell_visitor(quota),
            field,
            problem: OnceLock::new(),
        }
    }

    fn tell_visitor(&self, quota: &Quota) -> String {
        if self.budget.is_some() {
            return "There have been too many failed attempts to log in.".to_owned();
        }
        if self.is_global() {
            return "This site is very busy at the moment.".to_owned();
        }
        let limit = match self.unit {
            // What a unit of cost is worth is known only to the operator.
            Unit::Cost => "The usage limit".to_owned(),
            _ => format!("The limit of {}", self.amount(quota, &grouped(quota.count))),
        };
        match self.key.parts[..] {
            [Part::Ip | Part::Network | Part::Asn] => {
                format!("{limit} has been reached for your network.")
            }
            _ => format!("{limit} has been reached."),
        }
    }

    /// For a client: `5 requests per minute per API key`.
    pub fn describe(&self, quota: &Quota) -> String {
        let amount = self.amount(quota, &quota.count.to_string());
        format!("{amount} {}", whose(&self.key))
    }

    /// `5 requests per minute`. `count` is the quota's count, as it is to be written.
    fn amount(&self, quota: &Quota, count: &str) -> String {
        let thing = if self.budget.is_some() {
            "failed login"
        } else {
            self.unit.noun()
        };
        let span = match (quota.algorithm, in_largest_unit(quota.period())) {
            (Algorithm::Concurrency, _) => "at once".to_owned(),
            (Algorithm::Month, _) => "per month".to_owned(),
            (_, (1, _, name)) => format!("per {name}"),
            (_, (count, _, name)) => format!("per {count} {name}s"),
        };
        let plural = if quota.count == 1 { "" } else { "s" };
        format!("{count} {thing}{plural} {span}")
    }
}

fn whose(key: &Key) -> String {
    match &key.parts[..] {
        [] => "for all clients together".to_owned(),
        [Part::Spelling] => "per account, over its known clients".to_owned(),
        [Part::Spelling, Part::KnownClient] => "per known client".to_owned(),
        parts => format!(
            "per {}",
            parts.iter().map(name).collect::<Vec<_>>().join(" and ")
        ),
    }
}

fn name(part: &Part) -> String {
    match part {
        Part::Ip => "IP address".to_owned(),
        Part::Asn => "autonomous system".to_owned(),
        Part::ApiKey => "API key".to_owned(),
        Part::Field(Source::Form(field)) => field.clone(),
        Part::Field(Source::Json(path)) => path.join("."),
        Part::Any(choices) => {
            let mut names: Vec<_> = choices.iter().map(name).collect();
            names.dedup();
            names.join(" or ")
        }
        other => other.to_string(),
    }
}
