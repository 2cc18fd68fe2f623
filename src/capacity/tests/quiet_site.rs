//! A quiet site whose backend has been slow for a while, and which then gets a burst that it can serve.

use std::time::Duration;

use super::super::{Controller, Outcome};
use crate::limit::Time;

const MAX: u32 = 10_000;

struct Site {
    controller: Controller,
    now: Time,
}

impl Site {
    /// A site whose responses usually take 100 ms.
    fn new() -> Site {
        let mut site = Site {
            controller: Controller::new(2, MAX, ["pages".into()], Time::EPOCH),
            now: Time::EPOCH,
        };
        (0..200).for_each(|_| site.serve(1, 100));
        site
    }

    /// Starts so many requests at once, and ends them after `millis`.
    fn serve(&mut self, at_once: u32, millis: u64) {
        let flights: Vec<_> = (0..at_once)
            .map(|_| self.controller.started(0, self.now))
            .collect();
        self.now = self.now + Duration::from_millis(millis);
        for mut flight in flights {
            self.controller
                .answered(&mut flight, Outcome::Timed, self.now);
            self.controller.released(flight, self.now);
        }
    }

    /// A site that has set a limit, since a dozen requests at once were slow.
    fn limited() -> Site {
        let mut site = Site::new();
        (0..2).for_each(|_| site.serve(12, 500));
        assert!(site.controller.limit() < 50);
        site
    }
}

#[test]
fn slow_responses_to_one_request_at_a_time_set_no_limit() {
    let mut site = Site::new();
    for millis in [500, 100, 2_000, 100] {
        for _ in 0..200 {
            site.serve(1, millis);
            assert_eq!(site.controller.limit(), MAX);
        }
        let usual = site.controller.usual_time(0).unwrap().as_millis() as u64;
        assert!((millis / 3..2 * millis).contains(&usual), "{usual} ms");
    }
}

#[test]
fn a_queue_after_such_responses_still_sets_a_limit() {
    let mut site = Site::new();
    (0..10).for_each(|_| site.serve(1, 500));
    (0..3).for_each(|_| site.serve(40, 1_000));
    assert!(site.controller.limit() < 40);
}

#[test]
fn a_limit_that_nobody_has_met_for_a_while_is_lifted_by_the_next_request() {
    let mut site = Site::limited();
    site.now = site.now + Duration::from_secs(5);
    site.serve(1, 100);
    assert!(site.controller.limit() < 50);
    site.now = site.now + Duration::from_secs(5);
    let _first_of_a_burst = site.controller.started(0, site.now);
    assert_eq!(site.controller.limit(), MAX);
}

#[test]
fn a_limit_stays_while_requests_wait_or_the_backend_hangs() {
    let mut site = Site::limited();
    for _ in 0..4 {
        site.now = site.now + Duration::from_secs(5);
        site.serve(1, 100);
        site.controller.queued();
        assert!(site.controller.limit() < 50);
    }
    let limit = site.controller.limit();
    let _hanging: Vec<_> = (1..limit)
        .map(|_| site.controller.started(0, site.now))
        .collect();
    let _last = (site.controller).started(0, site.now + Duration::from_secs(60));
    assert_eq!(site.controller.limit(), limit);
}
