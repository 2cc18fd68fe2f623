//! A wall clock that is wrong, or that steps, freezes no limit and gives no allowance twice.

use crate::support::*;

const DAY: i64 = 86_400;

/// Each limit covers the path of its name.
const LIMITS: &str = "limits:
  quick: { key: ip, rate: 2/200ms, when: { path: /quick } }
  log: { key: ip, rate: 2/200ms, algorithm: sliding_log, when: { path: /log } }
  slow: { key: ip, rate: 2/h, when: { path: /slow } }
  daily: { key: ip, rate: 2/day, algorithm: fixed_window, when: { path: /daily } }
  locking: { key: ip, rate: 2/h, lockout: 2h, when: { path: /locking } }";

/// How far ahead a clock must be to show `second` of the day after tomorrow.
fn at_second(second: i64) -> i64 {
    2 * DAY + second - jiff::Timestamp::now().as_second() % DAY
}

/// Returns when Weir has noticed.
fn step(weir: &Weir, ahead: i64) {
    let started = || weir.api("status")["started"].take();
    let before = started();
    weir.files.step_clock(ahead);
    until("the step is noticed", || started() != before);
}

fn exhaust(weir: &Weir) {
    for path in ["/quick", "/log", "/slow", "/daily", "/locking"] {
        assert!(weir.admitted(&get(path), 4) >= 2, "{path}");
    }
}

/// For a gateway whose clock has gone back a day since it was [exhausted](exhaust).
fn assert_neither_frozen_nor_refilled(weir: &Weir) {
    for path in ["/quick", "/log"] {
        until("it refills", || weir.status(&get(path)) == 200);
    }
    for (path, longest) in [("/slow", 1_800), ("/daily", 43_200), ("/locking", 7_200)] {
        let wait = weir.send(&get(path)).retry_after();
        assert!((longest - 120..=longest).contains(&wait), "{path}: {wait}");
    }
}

#[test]
fn a_step_forward_turns_the_calendar_and_refills_no_bucket() {
    let noon = at_second(DAY / 2);
    let weir = Scratch::new()
        .with_clock_ahead(noon)
        .serve(&Backend::start(), LIMITS);
    exhaust(&weir);
    step(&weir, noon + 3_600);
    until("the window follows", || {
        (39_500..=39_600).contains(&weir.send(&get("/daily")).retry_after())
    });
    step(&weir, noon + DAY);
    assert_eq!(
        ["/daily", "/slow"].map(|path| weir.admitted(&get(path), 3)),
        [2, 0]
    );

    let _new = weir.upgrade();
    assert_eq!(
        ["/daily", "/slow"].map(|path| weir.admitted(&get(path), 3)),
        [0, 0]
    );
}

#[test]
fn a_step_back_freezes_nothing() {
    let noon = at_second(DAY / 2);
    let weir = Scratch::new()
        .with_clock_ahead(noon)
        .serve(&Backend::start(), &format!("state_dir: state\n{LIMITS}"));
    exhaust(&weir);
    step(&weir, noon - DAY);
    assert_neither_frozen_nor_refilled(&weir);
    assert_neither_frozen_nor_refilled(&weir.stop(Signal::SIGTERM).start());
}

#[test]
fn a_step_back_across_midnight_does_not_give_the_new_day_twice() {
    let just_after = at_second(60);
    let weir = Scratch::new()
        .with_clock_ahead(just_after)
        .serve(&Backend::start(), LIMITS);
    exhaust(&weir);
    step(&weir, just_after - 600);
    assert!(weir.send(&get("/daily")).retry_after() > DAY as u64);
}

#[test]
fn state_that_was_saved_on_a_fast_clock_counts_as_of_now() {
    let noon = at_second(DAY / 2);
    let weir = Scratch::new()
        .with_clock_ahead(noon)
        .serve(&Backend::start(), &format!("state_dir: state\n{LIMITS}"));
    exhaust(&weir);
    weir.ctl("block --ip 10.0.9.1 --for 1h").ok();
    let files = weir.stop(Signal::SIGTERM);
    files.step_clock(noon - DAY);
    let weir = files.start();
    assert_neither_frozen_nor_refilled(&weir);
    let ends: jiff::Timestamp = weir.api("blocks")["blocks"][0]["until"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    let left = ends.as_second() - (jiff::Timestamp::now().as_second() + noon - DAY);
    assert!((3_400..=3_600).contains(&left), "{left}");
}

#[test]
fn a_step_back_of_rediss_clock_freezes_nothing() {
    let noon = at_second(DAY / 2);
    let clock = Scratch::new().with_clock_ahead(noon);
    let redis = Redis::preloading(&clock.path("preload.so"));
    let (weir, _) = serve(&crate::redis::sharing(&redis.url(), LIMITS));
    exhaust(&weir);
    clock.step_clock(noon - DAY);
    // Another instance, which remembers no refusals.
    let (other, _) = serve(&crate::redis::sharing(&redis.url(), LIMITS));
    assert_neither_frozen_nor_refilled(&other);
}
