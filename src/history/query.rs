//! Reads the history. These functions block, since they read up to a week of files.

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::Serialize;

use super::event::{Event, event_time};
use super::journal::DAYS_KEPT;
use super::recording::{History, Minute};
use super::totals::Totals;
use crate::clock;
use crate::limit::Time;
use crate::store::usage::{Day, day_of};

const MINUTE: u64 = 60_000_000;
/// The lengths that a chart's steps can have, in minutes. The shortest that gives few enough points is used.
const STEPS: [u64; 6] = [1, 2, 5, 10, 30, 60];
const MAX_POINTS: u64 = 170;
/// How many routes, and clients of each kind, are tracked while minutes are added up.
const TRACKED: usize = 2_000;

/// A span of time that a reader asks about.
#[derive(Clone, Copy)]
pub struct Span {
    pub since: Time,
    pub until: Time,
}

/// One step of a chart.
#[derive(Serialize)]
pub struct Point {
    pub time: String,
    pub requests: u64,
    pub refused: u64,
}

/// The traffic of every minute that a span touches.
pub struct Traffic {
    pub totals: Totals,
    pub step: Duration,
    pub points: Vec<Point>,
}

impl Span {
    /// The part of a span that lies within the last seven days.
    pub fn kept(since: Time, until: Time, wall: Time) -> Span {
        let oldest = wall.shifted(-(DAYS_KEPT as i64) * 86_400_000_000);
        Span {
            since: since.clamp(oldest, wall),
            until: until.clamp(oldest, wall),
        }
    }

    fn days(&self) -> RangeInclusive<Day> {
        day_of(self.since)..=day_of(self.until)
    }
}

impl History {
    pub fn traffic(&self, span: Span) -> io::Result<Traffic> {
        let first = span.since.as_micros() / MINUTE;
        let last = first.max(span.until.as_micros().saturating_sub(1) / MINUTE);
        let fits = |step: &u64| last / step - first / step < MAX_POINTS;
        let step = STEPS.into_iter().find(fits).unwrap_or(60);
        let point = |index: u64| Point {
            time: clock::format(Time::from_micros(index * step * MINUTE), 0),
            requests: 0,
            refused: 0,
        };
        let mut traffic = Traffic {
            totals: Totals::default(),
            step: Duration::from_secs(60 * step),
            points: (first / step..=last / step).map(point).collect(),
        };
        let add = |traffic: &mut Traffic, Minute { start, totals }: Minute| {
            if (first..=last).contains(&(start / 60)) {
                let point = &mut traffic.points[(start / 60 / step - first / step) as usize];
                point.requests = point.requests.saturating_add(totals.requests);
                point.refused = point.refused.saturating_add(totals.refused);
                traffic.totals.merge(&totals);
            }
        };
        let current = self.live.lock().minute.clone();
        for day in span.days() {
            let text = self.minutes.read(day)?;
            let minutes = text
                .lines()
                .filter_map(|line| serde_json::from_str::<Minute>(line).ok());
            minutes.for_each(|minute| add(&mut traffic, minute));
            traffic.totals.trim(TRACKED);
        }
        // If that minute has been closed meanwhile, it may have been counted from the journal.
        if self.live.lock().minute.start == current.start {
            add(&mut traffic, current);
        }
        Ok(traffic)
    }

    /// The newest `most` of the wanted events in a span, oldest first, and whether there were more.
    pub fn events(
        &self,
        span: Span,
        is_wanted: impl Fn(&Event) -> bool,
        most: usize,
    ) -> io::Result<(Vec<Event>, bool)> {
        let times = event_time(span.since)..=event_time(span.until);
        let mut newest_first = Vec::new();
        for day in span.days().rev() {
            let text = self.events.read(day)?;
            let all = text
                .lines()
                .filter_map(|line| serde_json::from_str::<Event>(line).ok());
            let mut events: Vec<Event> = all
                .filter(|event| times.contains(&event.time) && is_wanted(event))
                .collect();
            events.sort_by(|a, b| b.time.cmp(&a.time));
            newest_first.extend(events);
            if newest_first.len() > most {
                break;
            }
        }
        let has_more = newest_first.len() > most;
        newest_first.truncate(most);
        newest_first.reverse();
        Ok((newest_first, has_more))
    }
}
