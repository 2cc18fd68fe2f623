//! Weir's own log, on standard error. Its level and format follow reloads.
//!
//! Whoever logs waits a moment for the line to be written, so that it is there before what it tells
//! of is seen. Once that has taken too long nobody waits, until the log is read again.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use prometheus::IntCounter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{LevelFilter, dynamic_filter_fn};
use tracing_subscriber::prelude::*;

use super::Settings;
use super::log_writer::LogWriter;
use crate::limit::Time;

const LEVELS: [Level; 4] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG];

static LEVEL: AtomicU8 = AtomicU8::new(2);
static JSON: AtomicBool = AtomicBool::new(false);

/// Bytes that may wait for standard error.
const MAX_BACKLOG: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_millis(100);

static WRITER: OnceLock<Arc<LogWriter>> = OnceLock::new();
static IS_STALLED: AtomicBool = AtomicBool::new(false);
pub(super) static DROPPED: LazyLock<IntCounter> = LazyLock::new(|| {
    IntCounter::new(
        "weir_log_dropped_total",
        "Lines of Weir's own log that could not be written.",
    )
    .expect("the name is valid")
});

/// Takes one event at a time.
struct EventWriter(&'static LogWriter);

impl Write for EventWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(line);
        if !IS_STALLED.load(Relaxed) && !self.0.flush(TIMEOUT) {
            IS_STALLED.store(true, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits up to `max_wait` for the log to be written, and says whether it is.
pub fn flush(max_wait: Duration) -> bool {
    let is_written = WRITER.get().is_none_or(|writer| writer.flush(max_wait));
    if is_written {
        IS_STALLED.store(false, Relaxed);
    }
    is_written
}

/// Whether nobody is reading standard error.
pub fn is_stalled() -> bool {
    IS_STALLED.load(Relaxed) && !flush(Duration::ZERO)
}

/// Whether to use colour on `stream`.
pub fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Only Weir's own events are shown. Those of its libraries can quote whole requests, credentials
/// included.
pub fn start(settings: &Settings) -> io::Result<()> {
    configure(settings);
    let writer = LogWriter::start("log", MAX_BACKLOG, DROPPED.clone(), |lines| {
        io::stderr().write_all(lines)
    })?;
    let writer = WRITER.get_or_init(|| writer);
    let filter = |json: bool| {
        let wanted = move |event: &Metadata<'_>| {
            *event.level() <= LEVELS[usize::from(LEVEL.load(Relaxed))] && JSON.load(Relaxed) == json
        };
        dynamic_filter_fn(move |event, _| wanted(event))
    };
    let layer = || {
        tracing_subscriber::fmt::layer()
            .with_writer(move || EventWriter(writer))
            .with_target(false)
            .log_internal_errors(false)
    };
    let subscriber = tracing_subscriber::registry()
        .with(
            layer()
                .with_ansi(has_colour(&std::io::stderr()))
                .with_filter(filter(false))
                .boxed()
                .and_then(layer().json().flatten_event(true).with_filter(filter(true))),
        )
        .with(tracing_subscriber::filter::Targets::new().with_target("weir", LevelFilter::DEBUG));
    // Fails only if a subscriber is already set, which then serves as well.
    let _ = tracing::subscriber::set_global_default(subscriber);
    Ok(())
}

pub fn configure(settings: &Settings) {
    LEVEL.store(
        LEVELS
            .iter()
            .position(|level| *level == settings.level)
            .unwrap_or(2) as u8,
        Relaxed,
    );
    JSON.store(settings.json, Relaxed);
}

/// Keeps a message that traffic can cause from flooding the log.
#[derive(Default)]
pub struct Throttle(AtomicU64);

impl Throttle {
    pub const fn new() -> Throttle {
        Throttle(AtomicU64::new(0))
    }

    /// True at most once in each `pause`.
    pub fn allows(&self, pause: Duration, now: Time) -> bool {
        self.0
            .fetch_update(Relaxed, Relaxed, |next| {
                (now.as_micros() >= next).then(|| (now + pause).as_micros())
            })
            .is_ok()
    }
}
