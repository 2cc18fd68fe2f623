//! Decides when a flood begins and ends, from each second's totals. It is pure, and uses the wall clock, so
//! that a flood can be saved and go on in the next process.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::event::{Event, EventType, quoted};
use super::totals::Totals;
use crate::clock;
use crate::limit::Time;
use crate::text::{counted, grouped, roughly};

/// The span over which refusals are added up.
const WINDOW: Duration = Duration::from_secs(10);
/// A flood begins at this many refusals in a window, if they are one request in ten or more.
const BEGINS: Threshold = Threshold {
    refusals: 100,
    one_in: 10,
};
/// It goes on at a lower level, so that traffic near the first threshold is one flood.
const GOES_ON: Threshold = Threshold {
    refusals: 30,
    one_in: 20,
};
/// How long refusals must stay below [`GOES_ON`] for a flood to end. That time doubles, up to the maximum,
/// for a flood that soon follows another. So an attack in pulses becomes one flood.
const QUIET: Duration = Duration::from_secs(60);
const MAX_QUIET: Duration = Duration::from_secs(16 * 60);

/// How many routes, and clients of each kind, are tracked during a flood and shown in its events.
const TRACKED: usize = 100;
const SHOWN: usize = 5;
/// The kinds of clients that a flood's events list. Paths may hold secrets, and events leave the machine.
const KINDS: [&str; 9] = [
    "ip",
    "network",
    "api_key",
    "tenant",
    "user",
    "user_agent",
    "crawler",
    "asn",
    "country",
];

struct Threshold {
    refusals: u64,
    one_in: u64,
}

/// A flood that has not ended. Times are microseconds since the epoch.
#[derive(Clone, Serialize, Deserialize)]
pub struct Flood {
    began: u64,
    /// The last second that was a part of it.
    last: u64,
    quiet: Duration,
    totals: Totals,
}

#[derive(Default)]
pub struct FloodDetector {
    /// The seconds of the last [`WINDOW`] that had requests.
    recent: VecDeque<(Time, Totals)>,
    pub flood: Option<Flood>,
    /// The traffic since the flood's last second. It becomes a part of the flood if that goes on.
    pause: Totals,
    /// When the previous flood was found to be over, and the quiet time that it needed.
    previous: Option<(Time, Duration)>,
}

impl FloodDetector {
    /// Takes in the traffic of the second that ends at `wall`.
    pub fn observe(&mut self, mut second: Totals, wall: Time) -> Option<Event> {
        second
            .clients
            .retain(|kind, _| KINDS.contains(&kind.as_str()));
        second.trim(TRACKED);
        let has_refusals = second.refused > 0;
        if self.flood.is_some() {
            self.pause.merge(&second);
            self.pause.trim(TRACKED);
        }
        self.recent
            .retain(|(at, _)| *at <= wall && wall.since(*at) < WINDOW);
        if second.requests > 0 {
            self.recent.push_back((wall, second));
        }

        let goes_on = has_refusals && self.reaches(&GOES_ON);
        let Some(flood) = &mut self.flood else {
            return self.reaches(&BEGINS).then(|| self.begin(wall));
        };
        // The wall clock may have been set back.
        flood.last = flood.last.min(wall.as_micros());
        if wall.since(Time::from_micros(flood.last)) >= flood.quiet {
            self.previous = Some((wall, flood.quiet));
            self.pause = Totals::default();
            return self.flood.take().map(|flood| flood.ended(wall));
        }
        if goes_on {
            flood.last = wall.as_micros();
            flood.totals.merge(&std::mem::take(&mut self.pause));
            flood.totals.trim(TRACKED);
        }
        None
    }

    fn reaches(&self, threshold: &Threshold) -> bool {
        let sum = |count: fn(&Totals) -> u64| -> u64 {
            self.recent.iter().map(|(_, second)| count(second)).sum()
        };
        let refused = sum(|second| second.refused);
        refused >= threshold.refusals && refused * threshold.one_in >= sum(|second| second.requests)
    }

    fn begin(&mut self, wall: Time) -> Event {
        let quiet = match self.previous {
            Some((ended, quiet)) if wall.since(ended) < MAX_QUIET => MAX_QUIET.min(2 * quiet),
            _ => QUIET,
        };
        let mut flood = Flood {
            began: wall.as_micros(),
            last: wall.as_micros(),
            quiet,
            totals: Totals::default(),
        };
        for (at, second) in self
            .recent
            .iter()
            .skip_while(|(_, second)| second.refused == 0)
        {
            flood.began = flood.began.min(at.as_micros().saturating_sub(1_000_000));
            flood.totals.merge(second);
        }
        let text = format!("A flood has begun. {}", flood.describe("has refused"));
        let event = Event::new(EventType::FloodBegan, text, flood.details(), wall);
        self.flood = Some(flood);
        event
    }
}

impl Flood {
    /// When it began, and its totals so far, as a JSON object.
    pub fn details(&self) -> Value {
        let mut details = json!(self.totals.summary(SHOWN));
        details["began"] = clock::format(Time::from_micros(self.began), 0).into();
        details
    }

    fn ended(self, wall: Time) -> Event {
        let seconds = (self.last.saturating_sub(self.began) + 500_000) / 1_000_000;
        let mut details = self.details();
        details["ended"] = clock::format(Time::from_micros(self.last), 0).into();
        details["seconds"] = seconds.into();
        let text = format!(
            "A flood of {} has ended. {}",
            roughly(Duration::from_secs(seconds)),
            self.describe("refused")
        );
        Event::new(EventType::FloodEnded, text, details, wall)
    }

    fn describe(&self, refused: &str) -> String {
        let summary = self.totals.summary(1);
        let mut text = format!(
            "Weir {refused} {} of {}, which came at up to {} a second.",
            grouped(summary.refused),
            counted(summary.requests, "request"),
            grouped(summary.peak_per_second)
        );
        let addresses = summary.clients.get("ip");
        let heaviest = [
            ("route", summary.routes.first()),
            ("address", addresses.and_then(|list| list.first())),
        ];
        for (noun, first) in heaviest {
            if let Some(first) = first {
                let (name, requests) = (quoted(&first.name), grouped(first.requests));
                text += &format!(" Busiest {noun}: {name}, with {requests}.");
            }
        }
        for class in &summary.classes {
            if matches!(class.name.as_str(), "known" | "returning") {
                // Rounded down, so that 100% means all.
                let percent = (class.requests - class.refused) * 100 / class.requests.max(1);
                text += &format!(" Requests of {} visitors served: {percent}%.", class.name);
            }
        }
        text
    }
}
