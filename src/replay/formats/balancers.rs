//! The logs of HAProxy's `option httplog`, of AWS's load balancers, and of Envoy. Each may have any prefix.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::entry::Entry;
use super::values::Reading;

/// The client, the time of arrival, the frontend and server, five timers of which the last is the
/// whole in milliseconds, the status, and at the end the request.
static HAPROXY: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?<remote_addr>\S+):\d+ \[(?<start_time>[^\]]+)\] \S+ \S+ (?:-?\d+/){4}\+?(?<millis>-?\d+) (?<status>-?\d+) [^"]*"(?<request>[^"]*)"#,
    )
});

/// The time of the response, the balancer, the client, the target, three timers in seconds, two
/// statuses, two sizes, the request and the agent.
static ALB: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?<time>\d{4}-\S+Z) \S+ (?<remote_addr>\S+):\d+ \S+ (?<timers>(?:-?[\d.]+ ){3})(?<status>\S+) \S+ \d+ \d+ "(?<request>[^"]*)" "(?<user_agent>(?:[^"\\]|\\.)*)""#,
    )
});

/// The time of arrival, the request, the status, flags (to which Istio adds details), two sizes, the
/// duration in milliseconds, the upstream's time, and then `X-Forwarded-For`, the agent, the request's id
/// and the host. Istio goes on with the server, the cluster, two local addresses and the peer's.
static ENVOY: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"\[(?<start_time>\d{4}-[^\]]+)\] "(?<request>[^"]*)" (?<status>\d+|-) .+? \d+ \d+ (?<millis>\d+|-) (?:\d+|-) "(?<x_forwarded_for>[^"]*)" "(?<user_agent>.*?)" "[^"]*" "(?<authority>[^"]*)" "[^"]*"(?: \S+ \S+ \S+ (?<downstream_remote_address>\S+:\d+))?"#,
    )
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Each group is named as the field that it holds.
fn entry_of(pattern: &Regex, found: &Captures<'_>) -> Entry {
    let mut entry = Entry::default();
    for name in pattern.capture_names().flatten() {
        entry.set(name, found.name(name).map_or("", |value| value.as_str()));
    }
    entry
}

pub fn haproxy(line: &str) -> Option<Entry> {
    let found = HAPROXY.captures(line)?;
    let mut entry = entry_of(&HAPROXY, &found);
    // HAProxy escapes a byte as a URL does, but with a `#`.
    entry.set("request", found["request"].replace('#', "%"));
    entry.set("request_time", format!("{}e-3", &found["millis"]));
    Some(entry)
}

pub fn alb(line: &str) -> Option<Entry> {
    let found = ALB.captures(line)?;
    let mut entry = entry_of(&ALB, &found);
    // A stage that was never reached has -1.
    let timers = found["timers"]
        .split(' ')
        .filter_map(|timer| timer.parse::<f64>().ok());
    let seconds: f64 = timers.map(|seconds| seconds.max(0.0)).sum();
    entry.set("request_time", seconds.to_string());
    Some(entry)
}

pub fn envoy(line: &str) -> Option<Reading<Entry>> {
    let found = ENVOY.captures(line)?;
    let mut entry = entry_of(&ENVOY, &found);
    entry.set("request_time", format!("{}e-3", &found["millis"]));
    if entry
        .get(&["x_forwarded_for", "downstream_remote_address"])
        .is_none()
    {
        return Some(Err(
            "it has no client address, which Envoy logs only with `use_remote_address: true`",
        ));
    }
    Some(Ok(entry))
}

/// Whether this is the one line of the file that AWS writes to test its access to the bucket.
pub fn is_alb_test(line: &str) -> bool {
    line.starts_with("Enable AccessLog for ELB")
}
