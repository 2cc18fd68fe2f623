//! A login route: whose account an attempt is on, and whether the answer means that it succeeded.

use http::header::SET_COOKIE;
use http::{HeaderMap, HeaderName};
use jiff::civil::Date;

use super::{Attempt, Context, Glob, Scope, Statuses};
use crate::limit::Time;
use crate::request::{Invalid, Request, Source};

/// In bytes. An email address has at most 254.
const MAX_NAME: usize = 256;

#[derive(Debug)]
pub struct Login {
    pub account: Vec<Source>,
    pub success: AnswerTest,
    pub ignore: AnswerTest,
    pub scope: Scope,
    pub remember: bool,
    pub shadow: bool,
    /// Whether a request without a name is counted by its address rather than refused.
    pub allow_nameless: bool,
    /// Indexes of the budgets among the policy's limits, in order.
    pub budgets: Vec<usize>,
    /// The upstream's name. A client is known to the logins of one application only.
    pub realm: String,
}

/// What a request to a login's route turns out to be.
pub enum Claim {
    /// The login's conditions leave it out.
    NoAttempt,
    /// An attempt on this account, or on none that is named.
    Attempt(Option<Attempt>),
}

/// What the answer to an attempt means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Judgement {
    Success,
    Ignored,
    Failure,
}

/// A test of an upstream's answer. All that is given must hold; within a field, any value will do.
#[derive(Clone, Debug, Default)]
pub struct AnswerTest {
    pub status: Option<Statuses>,
    pub headers: Vec<(HeaderName, Vec<Glob>)>,
    pub cookies: Vec<Glob>,
}

impl Judgement {
    pub const ALL: [Judgement; 3] = [Judgement::Success, Judgement::Ignored, Judgement::Failure];

    pub fn word(self) -> &'static str {
        match self {
            Judgement::Success => "success",
            Judgement::Ignored => "ignored",
            Judgement::Failure => "failure",
        }
    }
}

impl Login {
    pub fn reads_body(&self) -> bool {
        self.account.iter().any(Source::is_in_body) || self.scope.reads_body()
    }

    /// Whether the request is an attempt, and on whose account. In shadow, one that cannot be read
    /// is none.
    pub fn claim(&self, context: &Context<'_>) -> Result<Claim, Invalid> {
        let read = || {
            if !self.scope.covers(context)? {
                return Ok(Claim::NoAttempt);
            }
            self.attempt(&context.request).map(Claim::Attempt)
        };
        match read() {
            Err(_) if self.shadow => Ok(Claim::NoAttempt),
            claim => claim,
        }
    }

    /// The account that the request names. `None` if it names none and that is allowed.
    fn attempt(&self, request: &Request<'_>) -> Result<Option<Attempt>, Invalid> {
        let mut name = None;
        for source in &self.account {
            let Some(value) = source.value(request)? else {
                continue;
            };
            if value.len() > MAX_NAME {
                return Err(Invalid::new(
                    400,
                    format!("{source} is longer than {MAX_NAME} bytes"),
                ));
            }
            if name.get_or_insert_with(|| value.clone()) != &value {
                return Err(Invalid::new(
                    400,
                    "the request names two different accounts",
                ));
            }
        }
        match name
            .map(|name| Attempt::new(&name))
            .filter(|attempt| !attempt.folded.is_empty())
        {
            None if !self.allow_nameless => Err(Invalid::new(400, "the request names no account")),
            attempt => Ok(attempt),
        }
    }

    /// For a log that has no headers. A test that has no status then never holds.
    pub fn judge_by_status(&self, status: u16) -> Judgement {
        self.judge_by(|test| {
            test.status
                .as_ref()
                .is_some_and(|statuses| statuses.contains(status))
        })
    }

    pub fn judge(&self, status: u16, headers: &HeaderMap, now: Time) -> Judgement {
        self.judge_by(|test| test.holds(status, headers, now))
    }

    fn judge_by(&self, holds: impl Fn(&AnswerTest) -> bool) -> Judgement {
        if holds(&self.success) {
            Judgement::Success
        } else if holds(&self.ignore) {
            Judgement::Ignored
        } else {
            Judgement::Failure
        }
    }
}

impl AnswerTest {
    pub fn needs_only_status(&self) -> bool {
        self.headers.is_empty() && self.cookies.is_empty()
    }

    fn holds(&self, status: u16, headers: &HeaderMap, now: Time) -> bool {
        let has = |(name, globs): &(HeaderName, Vec<Glob>)| {
            headers
                .get_all(name)
                .iter()
                .any(|value| globs.iter().any(|glob| glob.matches(value.as_bytes())))
        };
        self.status
            .as_ref()
            .is_none_or(|statuses| statuses.contains(status))
            && self.headers.iter().all(has)
            && (self.cookies.is_empty() || self.sets_cookie(headers, now))
    }

    /// As in a browser, the last line for a name decides.
    fn sets_cookie(&self, headers: &HeaderMap, now: Time) -> bool {
        let mut decided = Vec::new();
        headers.get_all(SET_COOKIE).iter().rev().any(|line| {
            let line = String::from_utf8_lossy(line.as_bytes());
            let mut pairs = line
                .split(';')
                .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
            let (name, value) = pairs
                .next()
                .map_or(("", ""), |(name, value)| (name.trim(), value.trim()));
            if decided.iter().any(|earlier| earlier == name) {
                return false;
            }
            decided.push(name.to_owned());
            let attribute = |wanted| {
                pairs
                    .clone()
                    .find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
            };
            let alive =
                match attribute("max-age").and_then(|(_, age)| age.trim().parse::<i64>().ok()) {
                    Some(age) => age > 0,
                    None => attribute("expires")
                        .and_then(|(_, date)| cookie_date(date))
                        .is_none_or(|end| end > now),
                };
            alive
                && !matches!(value, "" | "\"\"")
                && self
                    .cookies
                    .iter()
                    .any(|glob| glob.matches(name.as_bytes()))
        })
    }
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
    Some(Time::from_micros(
        u64::try_from(midnight.as_secs().saturating_add(seconds))
            .unwrap_or(0)
            .saturating_mul(1_000_000),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_that_is_deleted_is_not_set() {
        let test = AnswerTest {
            cookies: vec![Glob::exact_case("session*")],
            ..AnswerTest::default()
        };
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
            assert_eq!(test.holds(302, &headers, now), set, "{lines:?}");
        }
    }
}
