//! Reads a file of tests for `weir test`: timelines of requests, each with the outcome that it should have.

use std::path::Path;
use std::time::Duration;

use super::diagnostic::{Diagnostics, Location};
use super::did_you_mean::suggest;
use super::file_reader::Reader;
use super::schema;
use super::test_request::{RequestTemplate, TestResponse};
use super::yaml_entry::Entry;
use crate::limit::Time;
use crate::policy::Policy;
use crate::units::{parse_duration, parse_moment};

/// Monday, 1 January 2024, at midnight in UTC. A day, a week and a month all begin then.
const DEFAULT_START: Time = Time::from_micros(1_704_067_200_000_000);
/// The start of the year 2100. Billing periods are counted in 32 bits of seconds, which end soon after.
const LATEST: Time = Time::from_micros(4_102_444_800_000_000);
const MAX_REPEAT: u64 = 10_000_000;
/// The fields of a step that describe its requests.
const REQUEST_FIELDS: [&str; 11] = [
    "repeat", "every", "ip", "headers", "body", "api_key", "user", "tenant", "plan", "response",
    "expect",
];

/// One timeline. It begins with nothing counted.
pub struct PolicyTest {
    pub name: String,
    pub start: Time,
    pub steps: Vec<TestStep>,
}

/// One request, which may be repeated.
pub struct TestStep {
    pub place: Location,
    /// When its first request arrives.
    pub at: Time,
    pub repeat: u64,
    /// The time from each of its requests to the next.
    pub every: Duration,
    pub request: RequestTemplate,
    pub response: TestResponse,
    pub expect: Expectation,
}

/// What must be true of each request of a step. A field that is `None` is not checked.
#[derive(Default)]
pub struct Expectation {
    pub outcome: Option<ExpectedOutcome>,
    /// The name of a limit that must be among those that refuse.
    pub refused_by: Option<String>,
    /// The name of a limit in shadow mode that would refuse.
    pub shadow: Option<String>,
    pub route: Option<String>,
    pub status: Option<u16>,
    pub retry_after: Option<Duration>,
}

/// The outcomes that a request can have in a test, in the words of the access log.
#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::VariantNames, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ExpectedOutcome {
    Allowed,
    Delayed,
    Refused,
    Challenged,
    Denied,
    Unauthenticated,
    Invalid,
    NoRoute,
    Shed,
    Unavailable,
}

/// Reads the tests in a file, and checks the names in them against `policy`.
pub fn load(path: &Path, policy: &Policy) -> Result<Vec<PolicyTest>, Diagnostics> {
    let reader = Reader::offline(path.parent().unwrap_or(Path::new("")));
    let root = reader.open(path, None).and_then(|file| reader.yaml(file));
    let tests = root.map(|root| Entry::new(&reader, &root).each(|entry| test(entry, policy)));
    let (diagnostics, _) = reader.finish();
    tests
        .filter(|_| !diagnostics.has_errors())
        .ok_or(diagnostics)
}

fn test(entry: Entry<'_>, policy: &Policy) -> Option<PolicyTest> {
    let fields = entry.fields(&schema::TEST)?;
    let start = fields.parse("start", "a time", parse_moment);
    let start = start.unwrap_or(DEFAULT_START);
    let (list, mut clock) = (fields.get("steps")?, start);
    let steps = list.each(|entry| step(entry, policy, &mut clock));
    if clock > LATEST {
        entry.reject("this test goes on past the year 2099", "");
    }
    // An unknown field has its own error, and may be a misspelt `expect`.
    let has_no_check = |step: &Entry<'_>| {
        let known = schema::TEST_STEP.fields.iter();
        let present = known.filter_map(|field| step.member(field.name));
        step.member("expect").is_none() && present.count() == step.pairs().len()
    };
    if steps.len() == list.list().len() && list.list().iter().all(has_no_check) {
        entry.reject("this test checks nothing", "add `expect` to a step");
    }
    Some(PolicyTest {
        name: fields.get("name")?.text()?,
        start,
        steps: steps.into_iter().flatten().collect(),
    })
}

/// Moves `clock` on to the step's last request. Returns `Some(None)` for a step that only lets time pass.
fn step(entry: Entry<'_>, policy: &Policy, clock: &mut Time) -> Option<Option<TestStep>> {
    let fields = entry.fields(&schema::TEST_STEP)?;
    let pause = |name| match fields.get(name) {
        Some(entry) if !entry.is_one_of(&["0", "0s"]) => entry.parse("a duration", parse_duration),
        _ => Some(Duration::ZERO),
    };
    *clock = *clock + pause("after")?;
    if !fields.mentions("request") {
        fields.forbid(&REQUEST_FIELDS, "in a step without `request`");
        return Some(None);
    }
    let repeat = fields
        .get("repeat")
        .map_or(Some(1), |entry| entry.count(1, MAX_REPEAT))?;
    if !fields.mentions("repeat") {
        fields.forbid(&["every"], "without `repeat`");
    }
    let (at, every) = (*clock, pause("every")?);
    *clock = at + every.saturating_mul(repeat as u32 - 1);
    let request = RequestTemplate::read(&fields, policy, repeat);
    let response = fields.get("response").map(TestResponse::read);
    let expect = fields.get("expect").map(|entry| expectation(entry, policy));
    Some(Some(TestStep {
        place: entry.location(),
        at,
        repeat,
        every,
        request: request?,
        response: response.unwrap_or_else(|| Some(TestResponse::default()))?,
        expect: expect.unwrap_or_else(|| Some(Expectation::default()))?,
    }))
}

/// Reads an outcome, a status, or a map.
fn expectation(entry: Entry<'_>, policy: &Policy) -> Option<Expectation> {
    let status = |entry: Entry<'_>| Some(entry.count(200, 599)? as u16);
    let mut expect = Expectation::default();
    if !entry.is_map() {
        match entry
            .text()?
            .starts_with(|first: char| first.is_ascii_digit())
        {
            true => expect.status = Some(status(entry)?),
            false => expect.outcome = Some(entry.word()?),
        }
        return Some(expect);
    }
    let fields = entry.fields(&schema::TEST_EXPECT)?;
    if entry.pairs().is_empty() {
        return entry.error(
            "this checks nothing",
            "write `allowed`, or `{ refused: LIMIT }`",
        );
    }
    let limit = |field| {
        let names = policy.limits.iter().map(|limit| limit.name.as_str());
        known_name(fields.get(field)?, "limit", names)
    };
    let routes = policy.routes.iter().map(|route| route.name.as_str());
    Some(Expectation {
        outcome: fields.word("outcome"),
        refused_by: limit("refused"),
        shadow: limit("shadow"),
        route: fields
            .get("route")
            .and_then(|entry| known_name(entry, "route", routes)),
        status: fields.get("status").and_then(status),
        retry_after: fields.get("retry_after").and_then(Entry::duration),
    })
}

fn known_name<'n>(
    entry: Entry<'_>,
    kind: &str,
    names: impl Iterator<Item = &'n str> + Clone,
) -> Option<String> {
    let name = entry.text()?;
    if names.clone().any(|known| known == name) {
        return Some(name);
    }
    entry.error(
        format!("the config has no {kind} named `{name}`"),
        suggest(&name, names),
    )
}
