//! When one host's certificate is to be ordered. All times are by the wall clock.

use std::time::Duration;

use crate::limit::Time;

/// The pauses in seconds after one failure, two in a row, and so on.
///
/// Let's Encrypt allows a name five failed validations at once, and one more every 12 minutes. It
/// also suspends a name that keeps failing more often than once a day.
const PAUSES: [u64; 11] = [
    2, 10, 60, 300, 900, 1_800, 3_600, 7_200, 14_400, 28_800, 86_400,
];
const HOUR: Duration = Duration::from_secs(3_600);
/// No certificate is renewed sooner than this after it was had, whatever its dates or the advice
/// say. So a wrong clock cannot make Weir order without end.
const LEAST_AGE: Duration = Duration::from_secs(5);
const ADVICE_LASTS: (Duration, Duration) =
    (Duration::from_secs(60), Duration::from_secs(6 * 3_600));

#[derive(Clone, Default)]
pub struct Schedule {
    /// The start and end of the certificate that this authority has issued.
    pub life: Option<(Time, Time)>,
    /// The authority's window for renewing, and the moment in it that was drawn.
    advised: Option<((Time, Time), Time)>,
    next_advice: Time,
    /// Orders in a row that have failed, or have brought a certificate that was due at once.
    pub failures: usize,
    not_before: Time,
    /// The end of the authority's last `Retry-After`.
    retry_after: Time,
    /// When this process was last issued one, and how many in a row the authority has wanted
    /// renewed within two hours.
    issued: Time,
    early_renewals: usize,
}

fn pause_after(earlier: usize) -> Duration {
    Duration::from_secs(PAUSES[earlier.min(PAUSES.len() - 1)])
}

impl Schedule {
    /// When the authority says, or else at two thirds of the certificate's life.
    fn renewal(&self) -> Time {
        let Some((starts, expires)) = self.life else {
            return Time::default();
        };
        let usual = starts + expires.since(starts) * 2 / 3;
        self.advised.map_or(
            usual,
            |(_, moment)| if moment < expires { moment } else { usual },
        )
    }

    pub fn is_due(&self, now: Time) -> bool {
        now >= self.renewal().max(self.not_before).max(self.retry_after)
    }

    fn is_advised(&self) -> bool {
        self.advised.is_some()
    }

    pub fn wants_advice(&self, now: Time) -> bool {
        self.life.is_some() && now >= self.next_advice
    }

    /// Notes a certificate that was found in storage.
    pub fn found(&mut self, life: (Time, Time)) {
        *self = Schedule {
            life: Some(life),
            ..Schedule::default()
        };
    }

    /// Notes a certificate that has just been issued.
    pub fn issued(&mut self, life: (Time, Time), now: Time) {
        let failures = self.failures;
        let was_early = self.is_advised() && now < self.issued + 2 * HOUR;
        let early_renewals = if was_early {
            self.early_renewals + 1
        } else {
            0
        };
        self.found(life);
        (self.issued, self.early_renewals) = (now, early_renewals);
        self.not_before = now + pause_after(early_renewals).clamp(LEAST_AGE, HOUR);
        if self.renewal() <= now {
            self.failures = failures;
            self.failed(now);
        }
    }

    /// Gives the pause before the next try.
    pub fn failed(&mut self, now: Time) -> Duration {
        let mut pause = pause_after(self.failures);
        // A certificate that is about to expire gets several more tries while it is still valid.
        if let Some((_, expires)) = self.life.filter(|(_, expires)| *expires > now) {
            pause = pause.min(HOUR.max(expires.since(now) / 4));
        }
        self.failures += 1;
        self.not_before = self.not_before.max(now + pause);
        pause
    }

    /// Allows no order before `until`, as the authority has asked.
    pub fn wait_until(&mut self, until: Time) {
        self.retry_after = until;
    }

    /// `fraction`, from 0 to 1, picks the moment in a new window.
    pub fn advise(&mut self, window: (Time, Time), fraction: f64) {
        if window.0 <= window.1 && self.advised.is_none_or(|(before, _)| before != window) {
            self.advised = Some((
                window,
                window.0 + window.1.since(window.0).mul_f64(fraction),
            ));
        }
    }

    /// `after` is what the authority suggests, if it has.
    pub fn ask_again(&mut self, after: Option<Duration>, now: Time) {
        let (least, most) = ADVICE_LASTS;
        self.next_advice = now + after.unwrap_or(most).clamp(least, most);
    }

    /// Lets a changed config be tried at once, unless the authority has asked Weir to wait.
    pub fn reset_backoff(&mut self) {
        self.failures = 0;
        self.not_before = Time::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(number: u64) -> Time {
        Time::from_micros(number * 86_400_000_000)
    }

    #[test]
    fn a_certificate_is_due_at_two_thirds_of_its_life_or_when_the_authority_says() {
        let mut schedule = Schedule::default();
        assert!(schedule.is_due(day(1)));
        schedule.issued((day(1), day(91)), day(1));
        assert_eq!(
            [60, 61].map(|number| schedule.is_due(day(number))),
            [false, true]
        );
        schedule.advise((day(10), day(12)), 0.5);
        schedule.advise((day(10), day(12)), 0.0);
        assert_eq!(
            [10, 11].map(|number| schedule.is_due(day(number))),
            [false, true]
        );
        schedule.advise((day(100), day(101)), 0.0);
        assert!(schedule.is_due(day(61)));
    }

    /// The times of the orders in `days`, if each one fails.
    fn failing(mut schedule: Schedule, days: std::ops::Range<u64>) -> Vec<Time> {
        let seconds = (days.start * 86_400..days.end * 86_400).step_by(2);
        let mut orders = Vec::new();
        for now in seconds.map(|second| day(0) + Duration::from_secs(second)) {
            if schedule.is_due(now) {
                schedule.failed(now);
                orders.push(now);
            }
        }
        orders
    }

    #[test]
    fn a_name_that_keeps_failing_stays_within_lets_encrypts_limits() {
        let orders = failing(Schedule::default(), 0..30);
        for (earlier, time) in orders.iter().enumerate() {
            let allowed = 5 + time.since(day(0)).as_secs() / 720;
            assert!((earlier as u64) < allowed, "order {earlier}");
        }
        assert_eq!(orders.iter().filter(|time| **time >= day(1)).count(), 29);
    }

    #[test]
    fn a_failing_renewal_is_tried_more_often_just_before_the_certificate_expires() {
        let mut schedule = Schedule::default();
        schedule.found((day(0), day(30)));
        let orders = failing(schedule, 20..35);
        let on = |number| {
            orders
                .iter()
                .filter(|time| (day(number)..day(number + 1)).contains(time))
                .count()
        };
        assert_eq!([on(23), on(33)], [1, 1]);
        assert!((5..=12).contains(&on(29)), "{}", on(29));
    }

    #[test]
    fn retry_after_outlasts_a_shorter_pause_and_a_changed_config() {
        let mut schedule = Schedule::default();
        schedule.failed(day(1));
        schedule.wait_until(day(3));
        schedule.reset_backoff();
        assert_eq!(
            [2, 3].map(|number| schedule.is_due(day(number))),
            [false, true]
        );
    }

    #[test]
    fn an_authority_that_always_advises_renewal_gets_few_orders() {
        let mut schedule = Schedule::default();
        let mut orders = 0;
        for second in 0..7_200 {
            let now = day(1) + Duration::from_secs(second);
            if schedule.is_due(now) {
                orders += 1;
                schedule.issued((now, day(91)), now);
                schedule.advise((day(0), day(0)), 0.0);
            }
        }
        assert_eq!(orders, 8);
    }

    #[test]
    fn neither_failures_nor_a_wrong_clock_make_more_than_a_few_orders_in_an_hour() {
        for is_issued in [false, true] {
            let mut schedule = Schedule::default();
            let mut orders = 0;
            for second in 0..3_600 {
                let now = day(500) + Duration::from_secs(second);
                if !schedule.is_due(now) {
                    continue;
                }
                orders += 1;
                if is_issued {
                    schedule.issued((day(1), day(91)), now);
                } else {
                    schedule.failed(now);
                }
            }
            assert_eq!(orders, 7);
        }
    }
}
