//! Decides when a connection that ignores `Retry-After` is paused.
//!
//! A refusal cannot cost much less than the kernel's share of it. So a flood on kept connections is made cheap by
//! taking fewer of its requests.

use std::time::Duration;

use crate::limit::Time;

/// How long a refusal pauses its connection. No `Retry-After` is shorter, so a client that obeys it is not delayed.
pub const PAUSE: Duration = Duration::from_secs(1);
/// A connection may have this many refusals within [`SPAN`] before it is paused.
const FREE_REFUSALS: u8 = 100;
const SPAN: Duration = Duration::from_secs(10);

/// A count of one connection's recent refusals.
#[derive(Default)]
pub struct Pacer {
    refusals: u8,
    /// The time of the first refusal in the count or, once the count is full, of the latest.
    since: Time,
}

impl Pacer {
    /// Counts a refusal, and returns whether it pauses the connection.
    pub fn count_refusal(&mut self, now: Time) -> bool {
        if now >= self.since + SPAN {
            (self.refusals, self.since) = (0, now);
        }
        let was_full = self.refusals == FREE_REFUSALS;
        self.refusals += u8::from(!was_full);
        if self.refusals == FREE_REFUSALS {
            self.since = now;
        }
        was_full
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::tests::START;

    /// How many of `count` refusals, `gap` milliseconds apart, pause the connection.
    fn pauses(pacer: &mut Pacer, now: &mut Time, count: usize, gap: u64) -> usize {
        let mut refuse = || {
            *now = *now + Duration::from_millis(gap);
            pacer.count_refusal(*now)
        };
        (0..count).filter(|_| refuse()).count()
    }

    #[test]
    fn pauses_begin_after_a_hundred_refusals_and_end_after_ten_quiet_seconds() {
        let (pacer, now) = (&mut Pacer::default(), &mut { START });
        assert_eq!(pauses(pacer, now, 100, 100), 0);
        assert_eq!(pauses(pacer, now, 50, 9_999), 50);
        assert_eq!(pauses(pacer, now, 1, 10_000), 0);
        assert_eq!(pauses(pacer, now, 102, 1), 3);
    }

    #[test]
    fn fewer_than_ten_refusals_a_second_never_pause() {
        assert_eq!(
            pauses(&mut Pacer::default(), &mut { START }, 10_000, 102),
            0
        );
    }
}
