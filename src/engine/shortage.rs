//! When a fair limit or an upstream has last had too little room, and since when.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limit::Time;

/// How long after a refusal there is still too little room.
const SHORT_FOR: Duration = Duration::from_secs(30);
/// A pause of less than this does not end a shortage. Otherwise a flood could stop for a minute, and its
/// cookies would then count as older than the shortage.
const LONGEST_PAUSE: Duration = Duration::from_secs(3_600);

/// The latest shortage. Times are microseconds on the steady clock, which an upgrade keeps.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Shortage {
    began: u64,
    last_refusal: Option<u64>,
}

impl Shortage {
    fn has_refused_within(&self, span: Duration, now: Time) -> bool {
        (self.last_refusal).is_some_and(|last| now < Time::from_micros(last) + span)
    }

    /// Whether a request has been refused in the last moments.
    pub fn is_short(&self, now: Time) -> bool {
        self.has_refused_within(SHORT_FOR, now)
    }

    /// When the present shortage began, or `now` if there is none.
    pub fn began(&self, now: Time) -> Time {
        if self.has_refused_within(LONGEST_PAUSE, now) {
            Time::from_micros(self.began)
        } else {
            now
        }
    }

    pub fn note_refusal(&mut self, now: Time) {
        self.began = self.began(now).as_micros();
        self.last_refusal = Some(now.as_micros());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_is_the_same_one_until_there_has_been_room_for_an_hour() {
        let at = |minutes: u64| Time::EPOCH + Duration::from_secs(60 * minutes);
        let mut shortage = Shortage::default();
        assert!(!shortage.is_short(at(0)));
        shortage.note_refusal(at(10));
        assert!(shortage.is_short(at(10)) && !shortage.is_short(at(11)));
        shortage.note_refusal(at(69));
        assert_eq!(shortage.began(at(128)), at(10));
        shortage.note_refusal(at(130));
        assert_eq!(shortage.began(at(131)), at(130));
    }
}
