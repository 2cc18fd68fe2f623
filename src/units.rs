//! Counts, sizes, durations, rates and statuses, as people write them. An error is the likely fix.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::limit::Time;

const MAX_DURATION: Duration = Duration::from_secs(366 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u64,
    /// `None` is a calendar month.
    pub period: Option<Duration>,
}

/// Digits, which `_` may separate anywhere and `,` in thousands.
pub fn parse_count(text: &str) -> Option<u64> {
    let in_thousands = text.split(',').skip(1).all(|group| group.len() == 3);
    let digits = text.replace(['_', ','], "");
    let plain = text.starts_with(|first: char| first.is_ascii_digit()) && in_thousands;
    digits.parse().ok().filter(|_| plain)
}

/// `512KiB`, `10MB`, `1.5 gib`, or a number of bytes. A single letter is binary, as nginx has it:
/// `10m`.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    const FORM: &str = "write a number and a unit, as `512KiB`, `10MB` or `1GiB`";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: u128 = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        "t" | "tib" => 1 << 40,
        _ => return Err(FORM),
    };
    let (digits, divisor) = parse_decimal(number.trim()).ok_or(FORM)?;
    u64::try_from(digits * unit / divisor).map_err(|_| "it is too large")
}

/// A price, as `0.3`, in millionths.
pub fn parse_millionths(text: &str) -> Result<u64, &'static str> {
    let millionths = parse_decimal(text)
        .and_then(|(digits, divisor)| (digits * 1_000_000 / divisor).try_into().ok());
    millionths.ok_or("write a number with up to six decimals, as `0.3`")
}

/// RFC 3339, or a date for its start in UTC.
pub fn parse_moment(text: &str) -> Result<Time, &'static str> {
    let stamp = text
        .parse::<jiff::Timestamp>()
        .or_else(|_| format!("{text}T00:00:00Z").parse());
    let stamp =
        stamp.map_err(|_| "write `2027-03-01T00:00:00Z`, or `2027-03-01` for midnight in UTC")?;
    Ok(Time::from_micros(stamp.as_microsecond().max(0) as u64))
}

/// A number with up to six decimals, as its digits and what to divide them by.
fn parse_decimal(text: &str) -> Option<(u128, u128)> {
    let (whole, decimals) = text.split_once('.').unwrap_or((text, ""));
    if decimals.len() > 6 || decimals.contains('_') {
        return None;
    }
    let digits = parse_count(&format!("{whole}{decimals}"))?;
    Some((digits.into(), 10_u128.pow(decimals.len() as u32)))
}

/// `250ms`, `1.5s`, `5 minutes`, `1h30min`. Longer than zero, and at most 366 days.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    Some(parse_long_duration(text)?)
        .filter(|span| *span <= MAX_DURATION)
        .ok_or("the longest is `366d`")
}

/// As [`parse_duration`], of any length.
pub fn parse_long_duration(text: &str) -> Result<Duration, &'static str> {
    let mut micros = 0_u128;
    let mut rest = text.trim();
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(
            rest.find(|c: char| !c.is_ascii_digit() && !"._".contains(c))
                .unwrap_or(rest.len()),
        );
        let tail = tail.trim_start();
        let (unit, tail) = tail.split_at(
            tail.find(|c: char| !c.is_alphabetic())
                .unwrap_or(tail.len()),
        );
        let (digits, divisor) = parse_decimal(number)
            .ok_or("write a number and a unit, as `250ms`, `10s`, `5min`, `2h` or `30d`")?;
        micros = micros.saturating_add(digits * unit_micros(unit)? / divisor);
        rest = tail.trim_start();
    }
    match micros {
        0 => Err("it must be longer than zero"),
        _ => Ok(Duration::from_micros(micros.try_into().unwrap_or(u64::MAX))),
    }
}

fn unit_micros(unit: &str) -> Result<u128, &'static str> {
    if unit == "M" {
        return Err("`M` could be minutes or months: write `min` or `month`");
    }
    Ok(match unit.to_ascii_lowercase().as_str() {
        "ms" | "msec" | "millisecond" | "milliseconds" => 1_000,
        "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000,
        "m" | "min" | "mins" | "minute" | "minutes" => 60_000_000,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3_600_000_000,
        "d" | "day" | "days" => 86_400_000_000,
        "w" | "week" | "weeks" => 604_800_000_000,
        "" => return Err("add a unit: `ms`, `s`, `min`, `h` or `d`"),
        _ => {
            return Err(
                "the units are `ms`, `s`, `min`, `h` and `d`, and for a rate a single `month`",
            );
        }
    })
}

/// `20/s`, `5/15min`, `100 per minute`, `10_000/day`, `10r/s`, `500/month`.
pub fn parse_rate(text: &str) -> Result<Rate, &'static str> {
    const FORM: &str = "write a count per period, as `20/s`, `100/min` or `5/15min`";
    let per = || {
        text.to_ascii_lowercase()
            .find(" per ")
            .map(|at| (&text[..at], &text[at + 5..]))
    };
    let (count, period) = text.split_once('/').or_else(per).ok_or(FORM)?;
    let count = count.trim().to_ascii_lowercase();
    let count = ["requests", "request", "req", "r"]
        .iter()
        .find_map(|noun| count.strip_suffix(noun))
        .unwrap_or(&count)
        .trim();
    let count = match parse_count(count) {
        Some(0) => {
            return Err(
                "the count must be at least 1; to refuse everything, give the route `deny: 403`",
            );
        }
        Some(count) => count,
        None if count.contains('.') => {
            return Err("the count is a whole number: write `0.5/s` as `1/2s`");
        }
        None => return Err(FORM),
    };
    let period = period.trim();
    if matches!(
        period.to_ascii_lowercase().trim_start_matches("1 "),
        "month" | "mo" | "1month"
    ) {
        return Ok(Rate {
            count,
            period: None,
        });
    }
    let one = if period.starts_with(char::is_alphabetic) {
        "1"
    } else {
        ""
    };
    Ok(Rate {
        count,
        period: Some(parse_duration(&format!("{one}{period}"))?),
    })
}

/// `401`, `4xx` or `500-504`.
pub fn parse_statuses(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let text = text.to_ascii_lowercase();
    let (low, high) = match text.strip_suffix("xx") {
        Some(class) => (format!("{class}00"), format!("{class}99")),
        None => text
            .split_once('-')
            .map_or((text.clone(), text.clone()), |(low, high)| {
                (low.into(), high.into())
            }),
    };
    let status = |text: &str| {
        text.trim()
            .parse()
            .ok()
            .filter(|status| (100..=599).contains(status))
    };
    let range = status(&low)
        .zip(status(&high))
        .filter(|(low, high)| low <= high);
    range
        .map(|(low, high)| low..=high)
        .ok_or("write `401`, `4xx` or `500-504`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_spellings_of_a_rate() {
        for (text, count, millis) in [
            ("20/s", 20, 1_000),
            ("100/m", 100, 60_000),
            ("100 Per Minute", 100, 60_000),
            ("100 requests per 2 hours", 100, 7_200_000),
            ("5 / 15MIN", 5, 900_000),
            ("1/90ms", 1, 90),
            ("10_000/day", 10_000, 86_400_000),
            ("1,000/1.5s", 1_000, 1_500),
            ("10r/s", 10, 1_000),
            ("1/1h30min", 1, 5_400_000),
        ] {
            assert_eq!(
                parse_rate(text),
                Ok(Rate {
                    count,
                    period: Some(Duration::from_millis(millis))
                }),
                "{text}"
            );
        }
        assert_eq!(
            parse_rate("5/Month"),
            Ok(Rate {
                count: 5,
                period: None
            })
        );
    }

    #[test]
    fn refuses_what_is_doubtful() {
        for text in [
            "100/M",
            "100",
            "0/s",
            "0.5/s",
            "1,5/s",
            "-1/s",
            "5/10",
            "5/0s",
            "5/",
            "/s",
            "5/2months",
            "1/367d",
            "1/1..5s",
        ] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn reads_sizes() {
        let sizes = [
            "512KiB", "10MB", "1GiB", "10 mb", "10m", "64k", "1,024", "1.5K",
        ]
        .map(parse_size);
        assert_eq!(
            sizes,
            [
                512 << 10,
                10_000_000,
                1 << 30,
                10_000_000,
                10 << 20,
                64 << 10,
                1_024,
                1_536
            ]
            .map(Ok)
        );
        for text in ["", "MiB", "-1k", "1 bit", "1k2", "1e3", "99999999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn reads_statuses() {
        assert_eq!(
            ["401", "4XX", "500-504"].map(parse_statuses),
            [Ok(401..=401), Ok(400..=499), Ok(500..=504)]
        );
        assert!(
            ["99", "6xx", "504-500", "xx", "ok"]
                .iter()
                .all(|text| parse_statuses(text).is_err())
        );
    }
}
