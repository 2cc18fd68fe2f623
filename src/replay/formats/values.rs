//! The times, addresses and quoted texts that all formats are made of.

use std::net::IpAddr;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use crate::limit::Time;
use crate::request::{carried, parse_address};

/// An error says why a line is no request.
pub type Reading<T> = Result<T, &'static str>;

pub const UNKNOWN: &str = "it is in no known format";

/// Why a line of a known format is no request. A file may well have only such lines.
pub const NO_REQUEST: &str = "it holds no HTTP request";
pub const DIRECTIVE: &str = "it is a directive";
pub const CADDY_ERROR: &str = "it is one of Caddy's error lines";

/// The start of the year 5000, in seconds. A larger number is in milliseconds or finer.
pub const LAST_SECOND: f64 = 95_617_584_000.0;

/// RFC 3339, Apache's notation, Go's `2026/01/05 10:00:00`, or a count since 1970 in any unit from seconds to nanoseconds. A
/// time without a zone is in UTC.
pub fn any_time(text: &str) -> Option<Time> {
    let text = text.trim().trim_matches(['[', ']']);
    if let Ok(number) = text.parse::<f64>() {
        let mut readings = [1.0, 1e3, 1e6, 1e9].into_iter().map(|unit| number / unit);
        let seconds = readings.find(|seconds| (0.0..LAST_SECOND).contains(seconds))?;
        return Some(Time::from_micros((seconds * 1e6).round() as u64));
    }
    let stamp = text
        .parse::<Timestamp>()
        .or_else(|_| Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text))
        .or_else(|_| {
            let civil = DateTime::strptime("%d/%b/%Y:%H:%M:%S%.f", text)
                .or_else(|_| DateTime::strptime("%Y/%m/%d %H:%M:%S%.f", text))
                .or_else(|_| text.parse())?;
            Offset::UTC.to_timestamp(civil)
        });
    from_stamp(stamp.ok()?)
}

pub fn from_stamp(stamp: Timestamp) -> Option<Time> {
    u64::try_from(stamp.as_microsecond())
        .ok()
        .map(Time::from_micros)
}

pub fn address(text: &str) -> Reading<IpAddr> {
    parse_address(text.trim())
        .map(carried)
        .ok_or("its client is not an IP address")
}

/// The quoted text at the start, with the escapes of Apache and nginx undone, and what follows it.
pub fn quoted(text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let (mut value, mut rest) = (Vec::new(), text.strip_prefix(b"\"")?);
    loop {
        let at = memchr::memchr2(b'"', b'\\', rest)?;
        value.extend_from_slice(&rest[..at]);
        let mut byte = [0];
        rest = match &rest[at..] {
            [b'"', after @ ..] => return Some((value, after)),
            [_, b'x', high, low, after @ ..]
                if hex::decode_to_slice([*high, *low], &mut byte).is_ok() =>
            {
                after
            }
            [_, escaped, after @ ..] => {
                byte[0] = match escaped {
                    b'n' => b'\n',
                    b'r' => b'\r',
                    b't' => b'\t',
                    other => *other,
                };
                after
            }
            _ => return None,
        };
        value.extend(byte);
    }
}
