//! The headers that tell a client how much it has left.

use std::time::Duration;

use http::{HeaderName, HeaderValue};
use pingora::Result;
use pingora::http::ResponseHeader;

use crate::config::Dialect;
use crate::engine::{Admission, Verdict};
use crate::limit::Time;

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
                ietf(head, &verdict, &admission.engine().wording(&verdict).field, reset)?;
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
fn ietf(head: &mut ResponseHeader, verdict: &Verdict<'_>, policy: &HeaderValue, reset: u64) -> Result<()> {
    static RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
    if head.headers.get_all(&RATELIMIT).iter().filter_map(least_left).any(|theirs| theirs < verdict.reading.remaining) {
        return Ok(());
    }
    let (mut left, mut seconds) = (itoa::Buffer::new(), itoa::Buffer::new());
    let (left, seconds) = (left.format(verdict.reading.remaining), seconds.format(reset));
    head.insert_header("RateLimit-Policy", policy)?;
    head.insert_header(
        "RateLimit",
        ["\"", &verdict.limit.name, "\";r=", left, ";t=", seconds, ";a=", left, ";w=", seconds].concat(),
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
