//! The headers that tell a client how much it has left.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use crate::config::Dialect;
use crate::engine::{Admission, Verdict};
use crate::limit::Time;
use crate::wire::Fields;

/// Rounded up.
pub fn seconds(span: Duration) -> u64 {
    span.as_secs()
        .saturating_add(u64::from(span.subsec_nanos() > 0))
}

/// Describes the limit that refused, or for an admitted request the one with the least left.
/// `theirs` are the upstream's, which `fields` has already; they are replaced unless they are the
/// stricter.
pub fn add(
    fields: &mut Fields,
    theirs: &HeaderMap,
    admission: &Admission<'_>,
    dialects: &[Dialect],
    now: Time,
) {
    let advertised = admission
        .verdicts()
        .filter(|verdict| verdict.limit.is_advertised());
    let verdict = match admission.decisive() {
        Some(refusing) => Some(refusing).filter(|verdict| verdict.limit.is_advertised()),
        None => {
            for verdict in admission
                .verdicts()
                .filter(|verdict| verdict.warns() && !verdict.limit.shadow)
            {
                fields.add_pieces(
                    "X-RateLimit-Warning",
                    &[b"\"", verdict.limit.name.as_bytes(), b"\""],
                );
            }
            advertised.min_by_key(|verdict| verdict.reading.remaining)
        }
    };
    let Some(verdict) = verdict else { return };
    let reset = if verdict.refuses() {
        verdict.retry_after().map_or(0, |wait| seconds(wait).max(1))
    } else {
        seconds(verdict.reading.after)
    };
    let remaining = verdict.reading.remaining;
    let has_theirs = theirs.keys().any(|name| {
        ["ratelimit", "x-ratelimit"]
            .iter()
            .any(|start| name.as_str().starts_with(start))
    });
    for dialect in dialects {
        let names: &[&str] = match dialect {
            Dialect::Ietf => &["RateLimit-Policy", "RateLimit"],
            Dialect::Legacy => &["RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset"],
            Dialect::XRateLimit => &[
                "X-RateLimit-Limit",
                "X-RateLimit-Remaining",
                "X-RateLimit-Reset",
            ],
        };
        if has_theirs {
            let left = |field: &HeaderValue| {
                if *dialect == Dialect::Ietf {
                    least_left(field)
                } else {
                    number(field.to_str().ok()?)
                }
            };
            if theirs
                .get_all(names[1])
                .iter()
                .filter_map(left)
                .any(|left| left < remaining)
            {
                continue;
            }
            fields.remove(names);
        }
        if *dialect == Dialect::Ietf {
            ietf(
                fields,
                &verdict,
                &admission.engine().wording(&verdict).field,
                reset,
            );
        } else {
            let epoch = if *dialect == Dialect::XRateLimit {
                seconds(now.since(Time::EPOCH))
            } else {
                0
            };
            let numbers = [
                verdict.quota.capacity,
                remaining,
                epoch.saturating_add(reset),
            ];
            names
                .iter()
                .zip(numbers)
                .for_each(|(name, number)| fields.add_number(name, number));
        }
    }
}

/// Draft 11 spells the parameters `r` and `t`, and draft 12 `a` and `w`. Both are sent.
fn ietf(fields: &mut Fields, verdict: &Verdict<'_>, policy: &HeaderValue, reset: u64) {
    let (mut left, mut seconds) = (itoa::Buffer::new(), itoa::Buffer::new());
    let (left, seconds) = (
        left.format(verdict.reading.remaining).as_bytes(),
        seconds.format(reset).as_bytes(),
    );
    let name = verdict.limit.name.as_bytes();
    fields.add("RateLimit-Policy", policy);
    fields.add_pieces(
        "RateLimit",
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
