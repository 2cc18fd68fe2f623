//! What gRPC has in place of HTTP's statuses and timeouts.

use std::time::Duration;

use http::HeaderMap;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::limit::{Time, micros};
use crate::server::Problem;
use crate::wire::HeaderBuf;

/// The gRPC status that stands for an HTTP one.
pub fn code(status: u16) -> u64 {
    match status {
        400 | 415 => 3,  // INVALID_ARGUMENT
        408 | 504 => 4,  // DEADLINE_EXCEEDED
        403 => 7,        // PERMISSION_DENIED
        413 | 429 => 8,  // RESOURCE_EXHAUSTED
        404 => 12,       // UNIMPLEMENTED
        502 | 503 => 14, // UNAVAILABLE
        401 => 16,       // UNAUTHENTICATED
        _ => 2,          // UNKNOWN
    }
}

/// A trailers-only response. A negative pushback tells the client not to retry.
pub fn add_status(fields: &mut HeaderBuf, problem: &Problem<'_>, wait: Option<Duration>) {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    fields.add_number("grpc-status", code(problem.status));
    fields.add(
        "grpc-message",
        utf8_percent_encode(problem.detail, ESCAPED).to_string(),
    );
    if let Some(wait) = wait {
        let millis = micros(wait).div_ceil(1_000).min(i32::MAX as u64);
        fields.add_number("grpc-retry-pushback-ms", millis);
    } else if problem.status == 429 {
        fields.add("grpc-retry-pushback-ms", "-1");
    }
}

/// When a call that came at `arrived` is of no more use to its client.
pub fn deadline(headers: &HeaderMap, arrived: Time) -> Time {
    timeout(headers).map_or(Time::NEVER, |timeout| arrived + timeout)
}

fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3_600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
