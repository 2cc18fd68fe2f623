//! The access log: one JSON object a line, written by a thread of its own.

use std::borrow::Cow;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::{REFERER, USER_AGENT};
use http::{HeaderValue, Version};
use parking_lot::Mutex;
use prometheus::IntCounter;
use serde::Serialize;
use tracing::warn;

use super::log::Throttle;
use super::spool::Spool;
use super::{Outcome, Record};
use crate::clock;
use crate::engine::Refusal;
use crate::policy::{Amounts, Judgement, Unit};

/// Bytes that may wait for the disk. Further lines are dropped and counted.
const MAX_BACKLOG: usize = 8 << 20;
/// Under `access: refused`, lines in one second.
const SAMPLE: u64 = 100;
/// Longer paths and hosts are cut.
const MAX_FIELD: usize = 2_048;

pub struct AccessLog {
    spool: Arc<Spool>,
    next_destination: Arc<Mutex<Option<Destination>>>,
    /// The current second above 20 bits, and the lines written in it below.
    sampled: AtomicU64,
    unsampled: AtomicU64,
}

/// A file, or else standard output.
#[derive(Default)]
pub struct Destination(Option<(PathBuf, File)>);

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    request_id: &'a str,
    ip: IpAddr,
    method: Cow<'a, str>,
    host: Cow<'a, str>,
    path: Cow<'a, str>,
    protocol: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_agent: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    referer: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    api_key: Option<&'a str>,
    /// A token always has all three, so a `user`, even a null one, shows that there was a token.
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    account: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    login: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<u64>,
    /// Whether the cost is the config's, and not one that the upstream gave.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    fixed_cost: bool,
    #[serde(flatten)]
    tokens: Option<Tokens>,
    status: Option<u16>,
    bytes: u64,
    duration_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay_ms: Option<f64>,
    route: Option<&'a str>,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<&'a str>,
    /// What is wrong with an invalid request.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    fair_share: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shadow: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unlogged: Option<u64>,
}

#[derive(Serialize)]
struct Tokens {
    tokens: u64,
    input_tokens: u64,
    output_tokens: u64,
}

impl From<Amounts> for Tokens {
    fn from(used: Amounts) -> Tokens {
        Tokens {
            tokens: Unit::Tokens.of(used),
            input_tokens: used.input,
            output_tokens: used.output,
        }
    }
}

impl Destination {
    pub fn open(path: Option<&Path>) -> Result<Destination, String> {
        let Some(path) = path else {
            return Ok(Destination(None));
        };
        let file = append(path)
            .map_err(|error| format!("cannot open the access log {}: {error}", path.display()))?;
        Ok(Destination(Some((path.to_owned(), file))))
    }

    /// Follows a rotation: a file that was renamed or removed is made anew.
    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        let Some((path, file)) = &mut self.0 else {
            return io::stdout().write_all(lines);
        };
        if path.metadata().map(|named| named.ino()).ok() != Some(file.metadata()?.ino()) {
            *file = append(path)?;
        }
        file.write_all(lines)
    }
}

fn append(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o640)
        .open(path)
}

impl AccessLog {
    pub(super) fn start(dropped: IntCounter) -> io::Result<AccessLog> {
        let next_destination = Arc::<Mutex<Option<Destination>>>::default();
        let next = next_destination.clone();
        let mut destination = Destination::default();
        let complaints = Throttle::new();
        let write = move |lines: &[u8]| {
            if let Some(next) = next.lock().take() {
                destination = next;
            }
            let written = destination.write(lines);
            if let Err(error) = &written
                && complaints.allows(Duration::from_secs(60), clock::now())
            {
                warn!("cannot write the access log, so lines are dropped: {error}");
            }
            // Lets lines gather, so that a busy gateway makes few writes and few wake-ups.
            std::thread::sleep(Duration::from_millis(10));
            written
        };
        let spool = Spool::start("access-log", MAX_BACKLOG, dropped, write)?;
        Ok(AccessLog {
            spool,
            next_destination,
            sampled: AtomicU64::new(0),
            unsampled: AtomicU64::new(0),
        })
    }

    pub fn send_to(&self, destination: Destination) {
        *self.next_destination.lock() = Some(destination);
    }

    /// Waits a moment for the backlog to be written.
    pub fn flush(&self) {
        self.spool.flush(Duration::from_secs(2));
    }

    /// True for the first requests of each second. The rest are counted into the next line that is
    /// written.
    pub(super) fn is_sampled(&self, request: &Record<'_>) -> bool {
        let second = (request.started + request.duration).as_micros() / 1_000_000;
        let next = |state: u64| {
            if state >> 20 < second {
                Some(second << 20 | 1)
            } else {
                (state % (1 << 20) < SAMPLE).then_some(state + 1)
            }
        };
        let is_sampled = self.sampled.fetch_update(Relaxed, Relaxed, next).is_ok();
        if !is_sampled {
            self.unsampled.fetch_add(1, Relaxed);
        }
        is_sampled
    }

    pub(super) fn write(&self, request: &Record<'_>, route: Option<&str>) {
        let unlogged = (self.unsampled.load(Relaxed) > 0).then(|| self.unsampled.swap(0, Relaxed));
        self.push(&Line {
            unlogged,
            ..line(request, route)
        });
    }

    /// Puts in a draft what its answer has turned out to use.
    pub(super) fn restate(draft: &mut serde_json::Value, used: Amounts, is_llm: bool) {
        let Some(fields) = draft.as_object_mut() else {
            return;
        };
        fields.shift_remove("fixed_cost");
        fields.insert("cost".to_owned(), used.cost.into());
        if is_llm
            && let Ok(serde_json::Value::Object(tokens)) = serde_json::to_value(Tokens::from(used))
        {
            fields.extend(tokens);
        }
    }

    /// The line of a request that has not ended.
    pub(super) fn draft(request: &Record<'_>, route: Option<&str>) -> serde_json::Value {
        serde_json::to_value(line(request, route)).unwrap_or_default()
    }

    pub(super) fn write_draft(&self, mut draft: serde_json::Value, duration: Duration) {
        draft["duration_ms"] = millis(duration).into();
        self.push(&draft);
    }

    fn push(&self, line: &impl Serialize) {
        let mut text = Vec::with_capacity(384);
        serde_json::to_writer(&mut text, line).expect("text and numbers can always be written");
        // JSON leaves the C1 controls as they are, and some terminals obey them.
        if let Some(unescaped) = std::str::from_utf8(&text)
            .ok()
            .filter(|text| text.contains(char::is_control))
        {
            let escape = |letter: char| {
                if letter.is_control() {
                    format!("\\u{:04x}", u32::from(letter))
                } else {
                    letter.into()
                }
            };
            text = unescaped
                .chars()
                .map(escape)
                .collect::<String>()
                .into_bytes();
        }
        text.push(b'\n');
        self.spool.push(&text);
    }
}

fn millis(span: Duration) -> f64 {
    span.as_micros() as f64 / 1_000.0
}

fn line<'a>(request: &Record<'a>, route: Option<&'a str>) -> Line<'a> {
    let Record {
        findings,
        head,
        outcome,
        ..
    } = *request;
    let text = |bytes: &'a [u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_FIELD)]);

    let identity = &findings.identity;
    let shadowed = findings
        .verdicts
        .iter()
        .filter(|verdict| verdict.refuses_in_shadow());
    let header = |name| head.headers.get(name).map(HeaderValue::as_bytes);
    let known =
        |name: Option<&'a str>| (identity.claims.is_some() || name.is_some()).then_some(name);
    let has_cost = findings.estimate.cost > 1
        || findings
            .verdicts
            .iter()
            .any(|verdict| verdict.limit.unit == Unit::Cost);
    let fixed_cost = findings.used.is_none() && has_cost && outcome.is_forwarded();
    Line {
        time: clock::format(clock::wall(request.started), 6),
        request_id: request.id,
        ip: request.ip,
        method: text(head.method.as_bytes()),
        host: text(head.host()),
        path: text(head.path()),
        protocol: match request.version {
            Version::HTTP_2 => "HTTP/2",
            Version::HTTP_10 => "HTTP/1.0",
            _ => "HTTP/1.1",
        },
        user_agent: header(USER_AGENT).map(text),
        referer: header(REFERER)
            .and_then(|url| url.split(|byte| b"?#".contains(byte)).next())
            .map(text),
        api_key: identity.api_key(),
        user: known(identity.user()),
        tenant: known(identity.tenant()),
        plan: known(identity.plan()),
        account: findings
            .account_digest
            .map(|digest| format!("#{digest:016x}")),
        login: findings
            .judgement
            .map(Judgement::word)
            .or(findings.is_no_attempt.then_some("none")),
        cost: findings
            .used
            .or(fixed_cost.then_some(findings.estimate))
            .map(|used| used.cost),
        tokens: findings.used.filter(|_| findings.is_llm).map(Tokens::from),
        fixed_cost,
        status: request.status,
        bytes: request.bytes,
        upstream: request.upstream,
        upstream_ms: request.upstream.and(request.upstream_time).map(millis),
        duration_ms: millis(request.duration),
        delay_ms: findings.was_delayed.then(|| millis(request.delay)),
        route,
        outcome: outcome.word(),
        limit: findings
            .verdicts
            .decisive()
            .filter(|_| outcome == Outcome::Refused)
            .map(|verdict| verdict.limit.name.as_str()),
        detail: match request.refusal {
            Some(Refusal::Invalid(invalid)) => Some(&invalid.detail),
            _ => None,
        },
        fair_share: request.is_over_share(),
        shadow: shadowed
            .map(|verdict| verdict.limit.name.as_str())
            .collect(),
        unlogged: None,
    }
}
