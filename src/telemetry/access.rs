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

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;
use serde::Serialize;
use tracing::warn;

use super::log::Throttle;
use super::{Outcome, Record};
use crate::clock;
use crate::policy::Judgement;

/// Bytes that may wait for the disk. Further lines are dropped and counted.
const MAX_BACKLOG: usize = 8 << 20;
/// Under `access: refused`, lines in one second.
const SAMPLE: u64 = 100;
/// Longer paths and hosts are cut.
const MAX_FIELD: usize = 2_048;

pub struct AccessLog {
    writer: Arc<Writer>,
    /// The current second above 20 bits, and the lines written in it below.
    sampled: AtomicU64,
    unsampled: AtomicU64,
}

struct Writer {
    backlog: Mutex<Backlog>,
    changed: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct Backlog {
    lines: Vec<u8>,
    next_destination: Option<Destination>,
    is_writing: bool,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    api_key: Option<&'a str>,
    #[serde(flatten)]
    token: Option<Token<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    account: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    login: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<u64>,
    status: Option<u16>,
    duration_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay_ms: Option<f64>,
    route: Option<&'a str>,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    fair_share: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shadow: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unlogged: Option<u64>,
}

#[derive(Serialize)]
struct Token<'a> {
    user: Option<&'a str>,
    tenant: Option<&'a str>,
    plan: Option<&'a str>,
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
        let writer = Arc::new(Writer {
            backlog: Mutex::default(),
            changed: Condvar::new(),
            dropped,
        });
        let in_thread = writer.clone();
        std::thread::Builder::new()
            .name("access-log".into())
            .spawn(move || in_thread.write_forever())?;
        Ok(AccessLog {
            writer,
            sampled: AtomicU64::new(0),
            unsampled: AtomicU64::new(0),
        })
    }

    pub fn send_to(&self, destination: Destination) {
        self.writer.backlog.lock().next_destination = Some(destination);
    }

    /// Waits a moment for the backlog to be written.
    pub fn flush(&self) {
        let busy = |backlog: &mut Backlog| backlog.is_writing || !backlog.lines.is_empty();
        self.writer.changed.wait_while_for(
            &mut self.writer.backlog.lock(),
            busy,
            Duration::from_secs(2),
        );
    }

    /// Writes the first lines of each second, and counts the rest into the next line that is
    /// written.
    pub(super) fn sample(&self, request: &Record<'_>, route: Option<&str>) {
        let second = (request.started + request.duration).as_micros() / 1_000_000;
        let next = |state: u64| {
            if state >> 20 < second {
                Some(second << 20 | 1)
            } else {
                (state % (1 << 20) < SAMPLE).then_some(state + 1)
            }
        };
        match self.sampled.fetch_update(Relaxed, Relaxed, next) {
            Ok(_) => self.write(request, route),
            Err(_) => drop(self.unsampled.fetch_add(1, Relaxed)),
        }
    }

    pub(super) fn write(&self, request: &Record<'_>, route: Option<&str>) {
        let unlogged = (self.unsampled.load(Relaxed) > 0).then(|| self.unsampled.swap(0, Relaxed));
        let mut text = Vec::with_capacity(384);
        if serde_json::to_writer(
            &mut text,
            &Line {
                unlogged,
                ..line(request, route)
            },
        )
        .is_err()
        {
            return self.writer.dropped.inc();
        }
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
        let mut backlog = self.writer.backlog.lock();
        if backlog.lines.len() + text.len() > MAX_BACKLOG {
            return self.writer.dropped.inc();
        }
        backlog.lines.extend_from_slice(&text);
        self.writer.changed.notify_all();
    }
}

fn line<'a>(request: &Record<'a>, route: Option<&'a str>) -> Line<'a> {
    let Record {
        findings,
        head,
        outcome,
        ..
    } = *request;
    let text = |bytes: &'a [u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_FIELD)]);
    let millis = |span: Duration| span.as_micros() as f64 / 1_000.0;
    let identity = &findings.identity;
    let shadowed = findings
        .verdicts
        .iter()
        .filter(|verdict| verdict.refuses_in_shadow());
    Line {
        time: clock::format(request.started, 6),
        request_id: request.id,
        ip: request.ip,
        method: text(head.method.as_bytes()),
        host: text(head.host()),
        path: text(head.path()),
        api_key: identity.api_key(),
        token: identity.claims.as_ref().map(|_| Token {
            user: identity.user(),
            tenant: identity.tenant(),
            plan: identity.plan(),
        }),
        account: findings
            .account_digest
            .map(|digest| format!("#{digest:016x}")),
        login: findings.judgement.map(Judgement::word),
        cost: findings.settled_cost,
        status: request.status,
        duration_ms: millis(request.duration),
        delay_ms: findings.was_delayed.then(|| millis(request.delay)),
        route,
        outcome: outcome.word(),
        limit: findings
            .verdicts
            .decisive()
            .filter(|_| outcome == Outcome::Refused)
            .map(|verdict| verdict.limit.name.as_str()),
        fair_share: request.is_over_share(),
        shadow: shadowed
            .map(|verdict| verdict.limit.name.as_str())
            .collect(),
        unlogged: None,
    }
}

impl Writer {
    fn write_forever(&self) {
        let (mut destination, mut lines, throttle) =
            (Destination::default(), Vec::new(), Throttle::new());
        loop {
            let mut backlog = self.backlog.lock();
            backlog.is_writing = false;
            self.changed.notify_all();
            self.changed
                .wait_while(&mut backlog, |backlog| backlog.lines.is_empty());
            backlog.is_writing = true;
            std::mem::swap(&mut lines, &mut backlog.lines);
            let next = backlog.next_destination.take();
            drop(backlog);
            destination = next.unwrap_or(destination);
            if let Err(error) = destination.write(&lines) {
                self.dropped
                    .inc_by(memchr::memchr_iter(b'\n', &lines).count() as u64);
                if throttle.allows(Duration::from_secs(60), clock::now()) {
                    warn!("cannot write the access log, so lines are dropped: {error}");
                }
            }
            lines.clear();
            // Lets lines gather, so that a busy gateway makes few writes and few wake-ups.
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
