//! The headers that tell a client how much it has left.

use std::fmt::Write;
use std::time::Duration;

use http::HeaderValue;
use pingora::Result;
use pingora::http::ResponseHeader;

use crate::config::Dialect;
use crate::engine::{Admission, Verdict};
use crate::limit::{Quota, Time};

/// Rounded up.
pub fn seconds(span: Duration) -> u64 {
    span.as_secs().saturating_add(u64::from(span.subsec_nanos() > 0))
}

/// Describes the limit that refused, or for an admitted request the one with the least left.
pub fn add(head: &mut ResponseHeader, admission: &Admission<'_>, dialects: &[Dialect], now: Time) -> Result<()> {
    let advertised = admission.verdicts().filter(|verdict| verdict.limit.is_advertised());
    let verdict = match admission.decisive() {
        Some(refusing) => Some(refusing).filter(|verdict| verdict.limit.is_advertised()),
        None => {
            for verdict in admission.verdicts().filter(|verdict| verdict.warns() && !verdict.limit.shadow) {
                head.append_header("X-RateLimit-Warning", format!("\"{}\"", verdict.limit.name))?;
            }
            advertised.min_by_key(|verdict| verdict.reading.remaining)
        }
    };
    let Some(verdict) = verdict else { return Ok(()) };
    let reset = if verdict.refuses() {
        verdict.retry_after().map_or(0, |wait| seconds(wait).max(1))
    } else {
        seconds(verdict.reading.after)
    };
    let remaining = verdict.reading.remaining;
    for dialect in dialects {
        let [limit, left, resets] = match dialect {
            Dialect::Ietf => {
                ietf(head, &verdict, reset)?;
                continue;
            }
            Dialect::Legacy => ["RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset"],
            Dialect::XRateLimit => ["X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"],
        };
        if head
            .headers
            .get(left)
            .and_then(|theirs| number(theirs.to_str().ok()?))
            .is_none_or(|theirs| theirs >= remaining)
        {
            let epoch = if *dialect == Dialect::XRateLimit { seconds(now.since(Time::EPOCH)) } else { 0 };
            head.insert_header(limit, verdict.quota.capacity)?;
            head.insert_header(left, remaining)?;
            head.insert_header(resets, epoch.saturating_add(reset))?;
        }
    }
    Ok(())
}

/// Draft 11 spells the parameters `r` and `t`, and draft 12 `a` and `w`. Both are sent.
fn ietf(head: &mut ResponseHeader, verdict: &Verdict<'_>, reset: u64) -> Result<()> {
    let (name, remaining) = (&verdict.limit.name, verdict.reading.remaining);
    if head.headers.get_all("ratelimit").iter().filter_map(least_left).any(|theirs| theirs < remaining) {
        return Ok(());
    }
    let mut policy = String::with_capacity(name.len() + 48);
    let mut state = String::with_capacity(name.len() + 48);
    if verdict.quota.is_concurrency() {
        let _ = write!(policy, "\"{name}\";q={};qu=\"concurrent-requests\"", verdict.quota.count);
    } else {
        let (count, window) = per_whole_seconds(verdict.quota);
        let _ = write!(policy, "\"{name}\";q={count};w={window}");
    }
    let _ = write!(state, "\"{name}\";r={remaining};t={reset};a={remaining};w={reset}");
    head.insert_header("RateLimit-Policy", policy)?;
    head.insert_header("RateLimit", state)
}

/// The header's window is in whole seconds, so `1/90ms` is given as 11 in 1.
fn per_whole_seconds(quota: &Quota) -> (u128, u64) {
    let window = seconds(quota.period());
    (
        (u128::from(quota.count) * u128::from(window) * 1_000_000 / u128::from(quota.period)).min(999_999_999_999_999),
        window,
    )
}

/// The smallest remainder in an upstream's `RateLimit` field, in the spelling of any draft.
fn least_left(field: &HeaderValue) -> Option<u64> {
    let parameters = field.to_str().ok()?.split([';', ',']).filter_map(|parameter| parameter.trim().split_once('='));
    parameters.filter(|(name, _)| matches!(*name, "r" | "a" | "remaining")).filter_map(|(_, value)| number(value)).min()
}

fn number(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}
