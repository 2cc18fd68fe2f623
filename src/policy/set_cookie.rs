//! `Set-Cookie` headers: reads those of a response, and writes Weir's own.

use std::time::Duration;

use http::HeaderMap;
use http::header::SET_COOKIE;
use jiff::civil::Date;

use crate::limit::Time;
use crate::request::Scheme;

/// The names and values of those that are set, and not deleted. The last line for a name decides.
pub fn live(headers: &HeaderMap, now: Time) -> Vec<(String, String)> {
    let mut cookies: Vec<(String, String)> = Vec::new();
    for line in headers.get_all(SET_COOKIE) {
        let line = String::from_utf8_lossy(line.as_bytes());
        let mut pairs = line
            .split(';')
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let (name, value) = pairs
            .next()
            .map_or(("", ""), |(name, value)| (name.trim(), value.trim()));
        let attribute = |wanted| {
            pairs
                .clone()
                .find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
        };
        let is_alive =
            match attribute("max-age").and_then(|(_, age)| age.trim().parse::<i64>().ok()) {
                Some(age) => age > 0,
                None => attribute("expires")
                    .and_then(|(_, date)| cookie_date(date))
                    .is_none_or(|end| end > now),
            };
        cookies.retain(|(earlier, _)| earlier != name);
        if is_alive && !matches!(value, "" | "\"\"") {
            cookies.push((name.to_owned(), value.to_owned()));
        }
    }
    cookies
}

/// Reads a date as RFC 6265, section 5.1.1 does: by the shape of its tokens, in any order.
fn cookie_date(text: &str) -> Option<Time> {
    const MONTHS: [&str; 12] = [
        "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
    ];
    let text = text.to_ascii_lowercase();
    let tokens = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != ':');
    let month = tokens
        .clone()
        .find_map(|token| MONTHS.iter().position(|month| token.starts_with(month)))?;
    let mut clock = tokens
        .clone()
        .find(|token| token.contains(':'))?
        .split(':')
        .map(|part| part.parse::<u8>().ok());
    let seconds = clock.try_fold(0_i64, |sum, part| {
        sum.checked_mul(60)?.checked_add(i64::from(part?))
    })?;
    let mut numbers = tokens.filter_map(|token| token.parse::<i16>().ok());
    let (day, year) = (i8::try_from(numbers.next()?).ok()?, numbers.next()?);
    let year = year
        + if year < 70 {
            2000
        } else if year < 100 {
            1900
        } else {
            0
        };
    let midnight = Date::new(year, month as i8 + 1, day)
        .ok()?
        .duration_since(Date::constant(1970, 1, 1));
    let seconds = midnight.as_secs().saturating_add(seconds);
    Some(Time::from_secs(seconds.max(0) as u64))
}

/// The `Set-Cookie` value for one of Weir's own cookies that scripts need not read.
pub fn own_cookie(name: &str, value: &str, lasts: Duration, scheme: Scheme) -> String {
    let secure = if scheme == Scheme::Https {
        "; Secure"
    } else {
        ""
    };
    let age = lasts.as_secs();
    format!("{name}={value}; Max-Age={age}; Path=/; HttpOnly; SameSite=Lax{secure}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_that_is_deleted_is_not_set() {
        let now = Time::from_micros(1_800_000_000_000_000);
        for (lines, set) in [
            (&["sessionid=abc; Path=/"][..], true),
            (
                &["sessionid=abc; expires=Fri, 01-Jan-2038 00:00:00 GMT"],
                true,
            ),
            (
                &["sessionid=abc; Max-Age=60; Expires=Thu, 01 Jan 1970 00:00:00 GMT"],
                true,
            ),
            (&["sessionid=; Max-Age=0", "sessionid=abc"], true),
            (&["sessionid=abc", "sessionid=gone; Max-Age=0"], false),
            (&["sessionid=\"\"; Path=/"], false),
            (
                &["sessionid=deleted; expires=Thu, 01-Jan-1970 00:00:01 GMT"],
                false,
            ),
            (
                &["sessionid=%20; expires=Sunday, 06-Nov-94 08:49:37 GMT"],
                false,
            ),
            (&["sessionid=abc; max-age=-1"], false),
            (&["csrf=abc"], false),
        ] {
            let headers = lines
                .iter()
                .map(|line| (SET_COOKIE, line.parse().unwrap()))
                .collect();
            assert_eq!(
                live(&headers, now)
                    .iter()
                    .any(|(name, _)| name == "sessionid"),
                set,
                "{lines:?}"
            );
        }
    }
}
