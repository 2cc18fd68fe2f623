//! The headers that tell a client how much it has left.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use super::Dialect;
use crate::clock;
use crate::engine::{Verdict, Verdicts};
use crate::limit::Time;
use crate::wire::HeaderBuf;

/// A duration in whole seconds, rounded up.
pub fn seconds(span: Duration) -> u64 {
    span.as_secs()
        .saturating_add(u64::from(span.subsec_nanos() > 0))
}

/// Describes the limit that refused, or for an admitted request the one with the least left.
/// `theirs` are the upstream's, which `fields` has already; they are replaced unless they are the
/// stricter.
pub fn add(
    fields: &mut HeaderBuf,
    theirs: &HeaderMap,
    verdicts: &Verdicts<'_>,
    dialects: &[Dialect],
    now: Time,
) {
    if dialects.contains(&Dialect::OpenAi) {
        super::llm_sdk_errors::add_quota(fields, theirs, verdicts);
    }
    let described = match verdicts.decisive() {
        Some(refusing) => Some(refusing).filter(|verdict| verdict.limit.is_advertised()),
        None => {
            add_warnings(fields, verdicts);
            let advertised = verdicts
                .iter()
                .filter(|verdict| verdict.limit.is_advertised());
            advertised.min_by_key(|verdict| verdict.reading.remaining)
        }
    };
    let Some(verdict) = described else { return };
    let reset = if verdict.refuses() {
        verdict.retry_after().map_or(0, |wait| seconds(wait).max(1))
    } else {
        seconds(verdict.reading.after)
    };
    let has_theirs = theirs.keys().any(|name| {
        let name = name.as_str();
        name.starts_with("ratelimit") || name.starts_with("x-ratelimit")
    });
    for &dialect in dialects
        .iter()
        .filter(|dialect| **dialect != Dialect::OpenAi)
    {
        if has_theirs {
            if left_by(theirs, dialect).is_some_and(|left| left < verdict.reading.remaining) {
                continue;
            }
            fields.remove(names(dialect));
        }
        match dialect {
            Dialect::Ietf => add_ietf(fields, verdict, reset),
            Dialect::OpenAi => {}
            Dialect::Legacy => add_numbers(fields, dialect, verdict, reset),
            Dialect::XRateLimit => {
                let since_epoch =
                    seconds(clock::wall(now).since(Time::EPOCH)).saturating_add(reset);
                add_numbers(fields, dialect, verdict, since_epoch);
            }
        }
    }
}

/// A dialect's headers. The second says what is left.
fn names(dialect: Dialect) -> &'static [&'static str] {
    match dialect {
        Dialect::Ietf => &["RateLimit-Policy", "RateLimit"],
        Dialect::Legacy => &["RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset"],
        Dialect::XRateLimit | Dialect::OpenAi => &[
            "X-RateLimit-Limit",
            "X-RateLimit-Remaining",
            "X-RateLimit-Reset",
        ],
    }
}

/// The least that an upstream's headers say is left.
fn left_by(theirs: &HeaderMap, dialect: Dialect) -> Option<u64> {
    let left = |field: &HeaderValue| match dialect {
        Dialect::Ietf => least_left(field),
        Dialect::Legacy | Dialect::XRateLimit | Dialect::OpenAi => number(field.to_str().ok()?),
    };
    theirs
        .get_all(names(dialect)[1])
        .iter()
        .filter_map(left)
        .min()
}

fn add_warnings(fields: &mut HeaderBuf, verdicts: &Verdicts<'_>) {
    for verdict in verdicts
        .iter()
        .filter(|verdict| verdict.warns() && !verdict.limit.shadow)
    {
        fields.add_chunks(
            "X-RateLimit-Warning",
            &[b"\"", verdict.limit.name.as_bytes(), b"\""],
        );
    }
}

fn add_numbers(fields: &mut HeaderBuf, dialect: Dialect, verdict: &Verdict<'_>, reset: u64) {
    let numbers = [verdict.quota.capacity, verdict.reading.remaining, reset];
    for (name, number) in names(dialect).iter().zip(numbers) {
        fields.add_number(name, number);
    }
}

/// Draft 11 spells the parameters `r` and `t`, and draft 12 `a` and `w`. Both are sent.
fn add_ietf(fields: &mut HeaderBuf, verdict: &Verdict<'_>, reset: u64) {
    let mut buffers = [itoa::Buffer::new(); 2];
    let [left, seconds] = &mut buffers;
    let left = left.format(verdict.reading.remaining).as_bytes();
    let seconds = seconds.format(reset).as_bytes();
    let name = verdict.limit.name.as_bytes();
    fields.add_spelled("RateLimit-Policy", verdict.wording.field.as_ref());
    fields.line(
        b"RateLimit",
        &[
            b"\"", name, b"\";r=", left, b";t=", seconds, b";a=", left, b";w=", seconds,
        ],
    );
}

/// The smallest remainder in an upstream's `RateLimit` field, in the spelling of any draft.
fn least_left(field: &HeaderValue) -> Option<u64> {
    let parameters = field
        .to_str()
        .ok()?
        .split([';', ','])
        .filter_map(|parameter| parameter.trim().split_once('='));
    parameters
        .filter(|(name, _)| matches!(*name, "r" | "a" | "remaining"))
        .filter_map(|(_, value)| number(value))
        .min()
}

fn number(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}
