//! Limits how many events one source makes, such as one limit in a flood or one server that keeps failing.

use std::time::Duration;

use foldhash::HashMap;

use super::event::Event;
use crate::limit::Time;
use crate::text::grouped;

/// How many events a source may make at once.
const BURST: u32 = 20;

/// A token bucket for each source. Sources come from the config, so clients cannot add any.
#[derive(Default)]
pub struct Throttle(HashMap<String, Source>);

struct Source {
    tokens: u32,
    refilled: Time,
    /// The newest event that found no token. It goes out with the next one, so the last word is never lost.
    held: Option<Event>,
    /// How many events have been left out since the last one that went out.
    omitted: u64,
}

impl Throttle {
    /// Returns the event if it may go out now.
    pub fn pass(&mut self, source: &str, event: Event, wall: Time) -> Option<Event> {
        let source = self.0.entry(source.to_owned()).or_insert(Source {
            tokens: BURST,
            refilled: wall,
            held: None,
            omitted: 0,
        });
        source.omitted += u64::from(source.held.replace(event).is_some());
        source.release()
    }

    /// If the source has no token, counts one event as left out and returns true.
    pub fn omit_if_spent(&mut self, source: &str) -> bool {
        let spent = self.0.get_mut(source).filter(|source| source.tokens == 0);
        spent.map(|source| source.omitted += 1).is_some()
    }

    /// Gives each source a token for each `interval`, and returns the held events that may now go out.
    pub fn refill(&mut self, interval: Duration, wall: Time) -> Vec<Event> {
        let mut released = Vec::new();
        self.0.retain(|_, source| {
            source.refilled = source.refilled.min(wall);
            if wall.since(source.refilled) >= interval {
                source.tokens = BURST.min(source.tokens + 1);
                source.refilled = wall;
            }
            released.extend(source.release());
            source.tokens < BURST || source.omitted > 0
        });
        released
    }

    /// Returns every held event, with or without a token. It is for a process that ends.
    pub fn release_all(&mut self) -> Vec<Event> {
        let release = |mut source: Source| {
            source.tokens = 1;
            source.release()
        };
        std::mem::take(&mut self.0)
            .into_values()
            .filter_map(release)
            .collect()
    }
}

impl Source {
    fn release(&mut self) -> Option<Event> {
        let mut event = self.held.take_if(|_| self.tokens > 0)?;
        self.tokens -= 1;
        let omitted = std::mem::take(&mut self.omitted);
        if omitted > 0 {
            event.text += &format!(
                " Events like this one that were left out: {}.",
                grouped(omitted)
            );
            event.details.insert("omitted".to_owned(), omitted.into());
        }
        Some(event)
    }
}
