//! Weir's own log, on standard error. Its level and format follow reloads.

use std::io::IsTerminal;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use tracing::{Level, Metadata};
use tracing_subscriber::filter::{LevelFilter, dynamic_filter_fn};
use tracing_subscriber::prelude::*;

use super::Settings;
use crate::limit::Time;

const LEVELS: [Level; 4] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG];

static LEVEL: AtomicU8 = AtomicU8::new(2);
static JSON: AtomicBool = AtomicBool::new(false);

/// Whether to use colour on `stream`.
pub fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Only Weir's own events are shown. Those of its libraries can quote whole requests, credentials
/// included.
pub fn start(settings: &Settings) {
    configure(settings);
    let filter = |json: bool| {
        let wanted = move |event: &Metadata<'_>| {
            *event.level() <= LEVELS[usize::from(LEVEL.load(Relaxed))] && JSON.load(Relaxed) == json
        };
        dynamic_filter_fn(move |event, _| wanted(event))
    };
    let layer = || {
        tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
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
