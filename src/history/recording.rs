//! Records minutes and events, and keeps the events that wait for the webhook.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::event::{Event, EventType, event_time};
use super::flood_detector::FloodDetector;
use super::journal::Journal;
use super::notice::LimitNotice;
use super::pending::{MAX_OUTBOX, Pending};
use super::throttle::Throttle;
use super::totals::Totals;
use crate::bounded_map::BoundedMap;
use crate::limit::Time;
use crate::store::usage::{Day, day_of};
use crate::text::counted;

/// The caps on one minute's record and on each day's files, in bytes. Eight days are kept at most, which
/// makes 64 MiB. A day has room for more than 1,440 records, since a restart splits a minute in two.
const MINUTE_BYTES: usize = 3 << 10;
pub(super) const DAY_OF_MINUTES_BYTES: usize = 5 << 20;
pub(super) const DAY_OF_EVENTS_BYTES: usize = 3 << 20;
/// The part of a day's events that lockouts and quotas may take, so that they cannot crowd out the others.
const DAY_OF_LIMIT_EVENTS_BYTES: usize = 5 << 19;

/// How many routes, and clients of each kind, are tracked during a minute and stored at its end.
const TRACKED: usize = 500;
const STORED: usize = 10;

/// How often a throttled source may make another event, usually and during a flood.
const REFILL: Duration = Duration::from_secs(60);
const REFILL_IN_FLOOD: Duration = Duration::from_secs(15 * 60);
/// Two views of one lockout agree on its end to within this many seconds.
const LOCKOUT_JITTER: u64 = 5;

pub struct History {
    pub(super) minutes: Journal,
    pub(super) events: Journal,
    pub(super) live: Mutex<Live>,
    /// Held while files are written.
    pub(super) storing: Mutex<()>,
    /// As [`Pending::reported`], for notices that the throttle has left out. These are not stored.
    omitted: BoundedMap<u64, u64, 65_536>,
    /// Notified when the outbox gets an event.
    pub outbox_filled: Notify,
}

/// One line of a day's minutes. Several lines for one minute add up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Minute {
    /// The start of the minute, in seconds since the epoch.
    pub start: u64,
    pub totals: Totals,
}

#[derive(Default)]
pub(super) struct Live {
    pub minute: Minute,
    pub detector: FloodDetector,
    throttle: Throttle,
    pub pending: Pending,
    /// Whether `pending` or the flood differs from its file.
    pub is_unsaved: bool,
    /// Set once another process has taken over. This one then only counts its last requests.
    pub is_retired: bool,
    /// The `state_dir` and the day for which the journals were last maintained.
    pub maintained: Option<(Option<std::path::PathBuf>, Day)>,
    /// The types that go to the webhook. It is empty if there is no webhook.
    sent_types: Vec<EventType>,
    pub dropped: u64,
    /// The last day on which an event found no room in the journal.
    full_day: Option<Day>,
    pub storage_failure: Option<String>,
    webhook_failure: Option<String>,
    /// The time of the latest event.
    latest: Time,
}

impl Live {
    /// Whether events of this type go to the webhook.
    pub fn is_sent(&self, event: &Event) -> bool {
        self.sent_types.iter().any(|kind| event.is(*kind))
    }
}

impl Default for History {
    fn default() -> History {
        History {
            minutes: Journal::new(".minutes.v1.jsonl"),
            events: Journal::new(".events.v1.jsonl"),
            live: Mutex::default(),
            storing: Mutex::default(),
            omitted: BoundedMap::default(),
            outbox_filled: Notify::new(),
        }
    }
}

impl History {
    /// Takes in the traffic of the second that ends at `wall`. Call it every second, also with no traffic.
    pub fn observe(&self, second: Totals, wall: Time) {
        let live = &mut *self.live.lock();
        let start = wall.as_micros().saturating_sub(500_000) / 60_000_000 * 60;
        if live.minute.start != start {
            self.close_minute(live);
            live.minute.start = start;
            let now = wall.as_secs();
            live.pending.reported.retain(|_, until| now < *until);
        }
        live.minute.totals.merge(&second);
        live.minute.totals.trim(TRACKED);
        if live.is_retired {
            return;
        }

        if let Some(event) = live.detector.observe(second, wall) {
            match event.is(EventType::FloodBegan) {
                true => warn!("{}", event.text),
                false => info!("{}", event.text),
            }
            live.is_unsaved = true;
            self.add(live, event, wall);
        }
        let is_flood = live.detector.flood.is_some();
        live.is_unsaved |= is_flood && wall.as_secs().is_multiple_of(5);
        let interval = if is_flood { REFILL_IN_FLOOD } else { REFILL };
        for event in live.throttle.refill(interval, wall) {
            self.add(live, event, wall);
        }
    }

    /// Moves the current minute's totals to the journal.
    pub(super) fn close_minute(&self, live: &mut Live) {
        let mut minute = Minute {
            start: live.minute.start,
            totals: std::mem::take(&mut live.minute.totals),
        };
        if minute.totals.requests == 0 && minute.totals.clients.is_empty() {
            return;
        }
        minute.totals.trim(STORED);
        minute.totals.fit(MINUTE_BYTES);
        let day = day_of(Time::from_secs(minute.start));
        self.minutes
            .append(day, &line(&minute), DAY_OF_MINUTES_BYTES);
    }

    /// Records an event, and queues it for the webhook.
    pub fn report(&self, event: Event, wall: Time) {
        self.add(&mut self.live.lock(), event, wall);
    }

    /// As [`History::report`], for a `source` that could otherwise make any number of events.
    pub fn report_throttled(&self, source: &str, event: Event, wall: Time) {
        let live = &mut *self.live.lock();
        if let Some(event) = live.throttle.pass(source, event, wall) {
            self.add(live, event, wall);
        }
    }

    /// Records the events that the throttle is holding back.
    pub(super) fn release_held(&self, live: &mut Live, wall: Time) {
        for event in live.throttle.release_all() {
            self.add(live, event, wall);
        }
    }

    fn add(&self, live: &mut Live, mut event: Event, wall: Time) {
        // Readers follow the list by time, so an event of a slower task must not get an earlier time. A
        // larger difference means that the clock was set back.
        let is_overtaken = wall <= live.latest && live.latest.since(wall) < Duration::from_secs(10);
        live.latest = if is_overtaken {
            live.latest.plus(1)
        } else {
            wall
        };
        event.time = event_time(live.latest);

        let of_limits = [
            EventType::Lockout,
            EventType::QuotaWarning,
            EventType::QuotaSpent,
        ];
        let max_bytes = match of_limits.into_iter().any(|kind| event.is(kind)) {
            true => DAY_OF_LIMIT_EVENTS_BYTES,
            false => DAY_OF_EVENTS_BYTES,
        };
        let day = day_of(live.latest);
        if !self.events.append(day, &line(&event), max_bytes) {
            live.full_day = Some(day);
        }
        if live.is_sent(&event) {
            let outbox = &mut live.pending.outbox;
            outbox.push_back(event);
            let excess = outbox.len().saturating_sub(MAX_OUTBOX);
            live.dropped += outbox.drain(..excess).count() as u64;
            live.is_unsaved = true;
            self.outbox_filled.notify_one();
        }
    }

    /// Returns true unless `id` was passed here before, with an `until` that has not come yet.
    pub fn is_first(&self, id: u64, until: Time, wall: Time) -> bool {
        let live = &mut *self.live.lock();
        let earlier = live.pending.reported.get(&id);
        let is_first = earlier.is_none_or(|until| wall.as_secs() >= *until);
        if is_first {
            live.pending.remember(id, until.as_secs());
            live.is_unsaved = true;
        }
        is_first
    }

    /// Adds notices to those that wait to be checked, and returns a copy of all that wait.
    pub fn queue_notices(&self, notices: Vec<LimitNotice>) -> Vec<LimitNotice> {
        let pending = &mut self.live.lock().pending;
        pending.add_notices(notices);
        pending.notices.clone()
    }

    /// Ends the wait of the notices with these ids.
    pub fn remove_notices(&self, ids: &foldhash::HashSet<u64>) {
        let notices = &mut self.live.lock().pending.notices;
        notices.retain(|notice| !ids.contains(&notice.id));
    }

    /// Whether a notice is worth checking: it has not been reported, and the throttle would not leave it out.
    pub fn is_news(&self, notice: &LimitNotice, wall: Time) -> bool {
        let live = &mut *self.live.lock();
        let is_lockout = notice.kind == EventType::Lockout;
        let reported = live.pending.reported.get(&notice.id).copied();
        let is_repeat = reported
            .max(self.omitted.get(notice.id))
            .is_some_and(|until| match is_lockout {
                true => notice.until <= until + LOCKOUT_JITTER,
                false => wall.as_secs() < until,
            });
        if is_repeat {
            return false;
        }
        // A quota's notice may need calls to Redis, which a flood must not cause.
        if !is_lockout && !notice.is_sold && live.throttle.omit_if_spent(&notice.source()) {
            self.omitted.put(notice.id, notice.until);
            return false;
        }
        true
    }

    /// Makes the event for a notice that has proved true.
    pub fn report_notice(&self, notice: &LimitNotice, wall: Time) {
        let live = &mut *self.live.lock();
        let event = match notice.is_sold {
            true => Some(notice.event(wall)),
            false => live
                .throttle
                .pass(&notice.source(), notice.event(wall), wall),
        };
        let Some(event) = event else {
            return self.omitted.put(notice.id, notice.until);
        };
        live.pending.remember(notice.id, notice.until);
        live.is_unsaved = true;
        self.add(live, event, wall);
    }

    /// The servers whose last event is `server_down`, each as its upstream's name and its own.
    pub fn servers_down(&self) -> BTreeSet<(String, String)> {
        self.live.lock().pending.servers_down.clone()
    }

    pub fn set_server_down(&self, server: (String, String), is_down: bool) {
        let live = &mut *self.live.lock();
        live.is_unsaved |= match is_down {
            true => live.pending.servers_down.insert(server),
            false => live.pending.servers_down.remove(&server),
        };
    }

    /// The flood that is going on, as a JSON object.
    pub fn flood(&self) -> Option<Value> {
        Some(self.live.lock().detector.flood.as_ref()?.details())
    }

    pub fn is_retired(&self) -> bool {
        self.live.lock().is_retired
    }

    /// Sets the types of events that go to the webhook. Waiting events of other types are dropped.
    pub fn send_types(&self, types: Vec<EventType>) {
        let live = &mut *self.live.lock();
        let waiting = live.pending.outbox.len();
        let is_wanted = |event: &Event| types.iter().any(|kind| event.is(*kind));
        live.pending.outbox.retain(is_wanted);
        live.is_unsaved |= live.pending.outbox.len() != waiting;
        live.webhook_failure
            .take_if(|_| live.pending.outbox.is_empty());
        live.sent_types = types;
    }

    /// The event whose turn it is to be sent. It stays in the outbox until it is [delivered](Self::delivered).
    pub fn next_to_send(&self) -> Option<Event> {
        let live = self.live.lock();
        live.pending
            .outbox
            .front()
            .filter(|_| !live.is_retired)
            .cloned()
    }

    /// Notes that the webhook has accepted an event.
    pub fn delivered(&self, id: &str) {
        let live = &mut *self.live.lock();
        live.pending.outbox.retain(|event| event.id != id);
        live.is_unsaved = true;
        if live.webhook_failure.take().is_some() {
            info!("the webhook accepts events again");
        }
    }

    /// Notes a failed attempt. With `steps_aside` the event goes behind the others, so that one event which
    /// the receiver never accepts holds up no other.
    pub fn delivery_failed(&self, id: &str, cause: String, steps_aside: bool) {
        let live = &mut *self.live.lock();
        let outbox = &mut live.pending.outbox;
        if steps_aside && outbox.front().is_some_and(|event| event.id == id) {
            outbox.rotate_left(1);
        }
        if live.webhook_failure.is_none() {
            warn!("events cannot be sent to the webhook, and will be tried again: {cause}");
        }
        live.webhook_failure = Some(cause);
    }

    /// How many events wait for the webhook, and how many have been dropped at the cap.
    pub fn outbox_counts(&self) -> (u64, u64) {
        let live = self.live.lock();
        (live.pending.outbox.len() as u64, live.dropped)
    }

    /// What is wrong with storing or sending, in words.
    pub fn problems(&self, wall: Time) -> Vec<String> {
        let live = self.live.lock();
        let mut problems = Vec::from_iter(live.storage_failure.clone());
        if let Some(cause) = &live.webhook_failure {
            let waiting = counted(live.pending.outbox.len() as u64, "event");
            problems.push(format!(
                "{waiting} could not be sent to the webhook yet: {cause}"
            ));
        }
        if live.dropped > 0 {
            let dropped = counted(live.dropped, "event");
            problems.push(format!(
                "{dropped} never reached the webhook, since too many were waiting"
            ));
        }
        if live.full_day == Some(day_of(wall)) {
            problems.push("today has too many events, so the list of events lacks some".to_owned());
        }
        problems
    }
}

fn line(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default() + "\n"
}
