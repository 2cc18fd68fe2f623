//! An upstream's queue: `wait`, `auto`, and the classes of `fair: visitor`.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::FutureExt;

use super::{Engine, Flight, Phase, Refusal, Step, build, call, engine, is_woken, response};
use crate::engine::{CapacityReport, LoggedRequest};
use crate::limit::Time;
use crate::policy::{Identity, Visitor, VisitorCookie};
use crate::request::{Request, Target};
use crate::store::tests::{HOUR, START, at};

fn upstream(fields: &str) -> String {
    format!("upstreams: {{ app: {{ servers: 'http://127.0.0.1:1', {fields} }} }}")
}

fn report(engine: &Engine) -> CapacityReport {
    engine.state.in_flight.report("app", START).unwrap()
}

/// Starts a request from the address `number`, with a cookie that was issued at `issued` or with none.
fn visit(engine: &Engine, number: u32, issued: Option<Time>, now: Time) -> Flight<'_> {
    visit_accepting("*/*", engine, number, issued, now)
}

fn visit_accepting<'e>(
    accept: &str,
    engine: &'e Engine,
    number: u32,
    issued: Option<Time>,
    now: Time,
) -> Flight<'e> {
    let visitor = issued.map(|issued| Visitor {
        cookie: Some(VisitorCookie {
            id: number.into(),
            issued,
            account: None,
            has_waited: false,
        }),
        is_returning: now >= issued + HOUR,
        ..Visitor::default()
    });
    visit_as(visitor, accept, engine, number, now)
}

fn visit_as<'e>(
    visitor: Option<Visitor>,
    accept: &str,
    engine: &'e Engine,
    number: u32,
    now: Time,
) -> Flight<'e> {
    let identity = Identity {
        visitor: visitor.map(Box::new),
        ..Identity::default()
    };
    let logged = LoggedRequest::default();
    let get = call("GET /").header("accept", accept).from(number);
    let request = Request {
        head: get.head(),
        ip: get.ip,
        target: &Target::parse(get.head().path()).unwrap(),
        body: None,
    };
    let phase = engine.admit_recorded(&request, identity, logged, now);
    Flight {
        phase: phase.now_or_never(),
        ..Flight::new(engine)
    }
}

/// Ends `running` and each request that follows it after 10 ms, and returns the order of the `waiting`.
fn serve_all<'e>(mut running: Flight<'e>, waiting: Vec<Flight<'e>>, mut now: Time) -> Vec<usize> {
    let mut waiting: Vec<_> = waiting.into_iter().enumerate().collect();
    let mut order = Vec::new();
    loop {
        now = now + Duration::from_millis(10);
        response(&mut running, 200, now);
        let Some(next) = waiting.iter().position(|(_, flight)| is_woken(flight)) else {
            return order;
        };
        let (position, flight) = waiting.remove(next);
        running = flight;
        assert_eq!(call("GET /").step(&mut running, now), Step::Forward);
        order.push(position);
    }
}

#[test]
fn a_request_waits_for_a_slot_holding_nothing_and_is_shed_at_its_deadline() {
    let limits = "limits: { all: { key: global, rate: 3/h } }";
    let engine = engine(&format!(
        "{}\n{limits}",
        upstream("max_in_flight: 1, wait: 2s")
    ));
    let get = call("GET /");
    let (mut first, _) = get.start(&engine, START);
    let mut waiting: Vec<_> = (0..5).map(|_| get.start(&engine, START).0).collect();
    assert!(
        waiting
            .iter()
            .all(|flight| flight.step() == Step::Wait(at(2_000)))
    );

    response(&mut first, 200, at(100));
    assert!(is_woken(&waiting[0]) && !is_woken(&waiting[1]));
    assert_eq!(get.step(&mut waiting[0], at(100)), Step::Forward);
    assert_eq!(get.step(&mut waiting[1], at(1_999)), Step::Wait(at(2_000)));
    assert_eq!(
        get.step(&mut waiting[1], at(2_000)),
        Step::Refuse(Refusal::Shed)
    );
    drop(waiting);
    assert_eq!((report(&engine).in_flight, report(&engine).waiting), (0, 0));
    assert_eq!(
        [(); 2].map(|()| get.responded(&engine, 200, at(2_000))),
        [200, 429]
    );
}

#[test]
fn past_ten_thousand_waiters_for_an_upstream_the_heaviest_client_gives_way() {
    let engine = engine(&upstream("max_in_flight: 1, wait: 1min, fair: ip"));
    let (heavy, light) = (call("GET /"), call("GET /").from(2));
    let _running = heavy.start(&engine, START);
    let mut waiting: Vec<_> = (0..10_000).map(|_| heavy.start(&engine, START).0).collect();
    assert_eq!(report(&engine).waiting, 10_000);
    let refused = Step::Refuse(Refusal::OverShare);
    assert_eq!(heavy.start(&engine, START).1, refused);

    let (_light, step) = light.start(&engine, START);
    assert_eq!(step, Step::Wait(at(60_000)));
    assert_eq!(heavy.step(&mut waiting[9_999], START), refused);
    assert_eq!(report(&engine).waiting, 10_000);
}

#[test]
fn a_slot_that_its_waiter_cannot_use_goes_to_the_next() {
    let limits = "limits: { each: { key: ip, rate: 1/h } }";
    let engine = engine(&format!(
        "{}\n{limits}",
        upstream("max_in_flight: 1, wait: 2s")
    ));
    let from = |client| call("GET /").from(client);
    let [mut first, leaving, mut served, mut limited, last] =
        [1, 2, 3, 3, 4].map(|client| from(client).start(&engine, START).0);
    assert_eq!(
        from(1).status(&engine),
        429,
        "a request that a limit refuses does not queue"
    );

    response(&mut first, 200, at(10));
    let Some(Phase::Waiting(leaving)) = leaving.phase else {
        panic!("it should wait")
    };
    leaving.leave(at(10)).now_or_never().unwrap();
    assert_eq!(from(3).step(&mut served, at(10)), Step::Forward);
    response(&mut served, 200, at(20));
    assert!(matches!(
        from(3).step(&mut limited, at(20)),
        Step::Refuse(Refusal::Limited { .. })
    ));
    assert!(is_woken(&last));
}

#[test]
fn a_client_that_gives_up_on_its_waiting_requests_is_served_newest_first() {
    for (abandoned, order) in [(2, [0, 1, 2]), (3, [2, 1, 0])] {
        let engine = engine(&upstream("max_in_flight: 1, wait: 2s, fair: ip"));
        let start = |_| call("GET /").start(&engine, START).0;
        let running = start(0);
        let mut waiting: Vec<_> = (0..abandoned + 3).map(start).collect();
        waiting.drain(..abandoned);
        assert_eq!(serve_all(running, waiting, START), order);
    }
}

#[test]
fn a_reload_keeps_the_queue_and_a_higher_limit_serves_it() {
    let before = engine(&upstream("max_in_flight: 1, wait: 2s"));
    let flights = [(); 3].map(|()| call("GET /").start(&before, START).0);
    let policy = upstream("max_in_flight: { auto: { min: 2, max: 2 } }")
        + "\nroutes: [{ path: /a }, { path: /* }]";
    let after = build(&policy, before.state.clone(), None, START);
    assert!(is_woken(&flights[1]) && !is_woken(&flights[2]));
    assert_eq!((report(&after).in_flight, report(&after).waiting), (2, 1));
}

#[test]
fn until_an_upstream_has_been_short_fair_refuses_nothing_that_it_would_admit() {
    let engine = engine(&upstream("max_in_flight: 20, fair: ip"));
    let admitted = |now| {
        let flights: Vec<_> = (0..21).map(|_| call("GET /").start(&engine, now)).collect();
        flights
            .iter()
            .filter(|(_, step)| *step == Step::Forward)
            .count()
    };
    assert_eq!([START, at(1_000), at(60_000)].map(admitted), [20, 18, 20]);
}

#[test]
fn the_assets_of_an_admitted_page_wait_for_a_fixed_limit_and_go_before_new_pages() {
    for (fields, deadline) in [("", None), (", wait: 2s", Some(at(2_000)))] {
        let engine = engine(&upstream(&format!("max_in_flight: 1, fair: ip{fields}")));
        let page = |client| call("GET /").header("accept", "text/html").from(client);
        let (running, _) = page(1).start(&engine, START);
        let (other_page, step) = page(2).start(&engine, START);
        assert_eq!(
            step,
            deadline.map_or(Step::Refuse(Refusal::Shed), Step::Wait)
        );
        let mut waiting: Vec<_> = (0..50)
            .map(|_| call("GET /image").start(&engine, START).0)
            .collect();
        waiting.push(other_page);
        let served = 50 + usize::from(deadline.is_some());
        assert_eq!(
            serve_all(running, waiting, START),
            (0..served).collect::<Vec<_>>()
        );
    }
}

#[test]
fn classes_get_their_shares_and_older_cookies_go_first() {
    let engine = engine(&upstream("max_in_flight: 1, fair: visitor, wait: 1min"));
    let now = START + 1_000 * HOUR;
    response(
        &mut visit(&engine, 0, None, now),
        200,
        now + Duration::from_millis(10),
    );
    let running = visit(&engine, 0, None, now);
    // Sixty each of strangers, new visitors, and returning visitors whose cookies are a few hours old.
    let cookies = [None, Some(now), Some(START + 995 * HOUR)];
    let mut waiting: Vec<_> = (0..180)
        .map(|number| visit(&engine, number, cookies[number as usize / 60], now))
        .collect();
    waiting.push(visit(&engine, 180, Some(START), now));

    let order = serve_all(running, waiting, now);
    assert_eq!(order.iter().find(|position| **position >= 120), Some(&180));
    let served = |class: usize| {
        order[..60]
            .iter()
            .filter(|position| (**position / 60).min(2) == class)
            .count()
    };
    for (class, share) in [10, 20, 30].into_iter().enumerate() {
        assert!(served(class).abs_diff(share) <= 1, "{order:?}");
    }
}

#[test]
fn a_stranger_waits_briefly_once_the_upstream_is_short() {
    let engine = engine(&upstream(
        "max_in_flight: { auto: { min: 1, max: 1 } }, fair: visitor",
    ));
    let _running = visit(&engine, 0, None, START);
    let mut first = visit(&engine, 1, None, START);
    assert_eq!(first.step(), Step::Wait(at(3_000)));
    assert_eq!(
        call("GET /").step(&mut first, at(3_000)),
        Step::Refuse(Refusal::OverShare)
    );

    assert_eq!(
        visit(&engine, 2, Some(START), at(3_000)).step(),
        Step::Wait(at(6_000))
    );
    // A program cannot pass the challenge, so it keeps its whole wait.
    assert_eq!(
        visit(&engine, 3, None, at(3_000)).step(),
        Step::Wait(at(6_000))
    );
    let strangers: Vec<_> = (0..1_000)
        .map(|number| visit_accepting("text/html", &engine, number, None, at(3_000)))
        .collect();
    assert_eq!(strangers[0].step(), Step::Wait(at(3_750)));
    assert_eq!(strangers[999].step(), Step::Refuse(Refusal::OverShare));
    assert!(first.info().shortage.unwrap() < 10 && strangers[999].info().shortage.unwrap() > 90);
}

#[test]
fn a_crawler_waits_ten_seconds_longer_unless_the_wait_is_stated() {
    for (wait, deadline) in [("", 13_000), (", wait: 2s", 2_000)] {
        let engine = engine(&upstream(&format!(
            "max_in_flight: {{ auto: {{ min: 1, max: 1 }} }}, fair: visitor{wait}"
        )));
        let _running = visit(&engine, 0, None, START);
        let crawler = Visitor {
            crawler: Some("acme".into()),
            ..Visitor::default()
        };
        let waiting = visit_as(Some(crawler), "text/html", &engine, 1, START);
        assert_eq!(waiting.step(), Step::Wait(at(deadline)));
    }
}

#[test]
fn a_strangers_page_gives_no_priority_to_requests_with_an_old_cookie() {
    let engine = engine(&upstream("max_in_flight: 1, fair: visitor"));
    let now = START + 1_000 * HOUR;
    let _page = visit_accepting("text/html", &engine, 1, None, now);
    let is_follow_up = |issued| visit(&engine, 1, issued, now).info().is_follow_up;
    assert_eq!(
        [None, Some(now), Some(START)].map(is_follow_up),
        [true, true, false]
    );
}

#[test]
fn an_old_cookie_with_a_few_requests_cannot_take_a_small_upstream() {
    let engine = engine(&upstream("max_in_flight: 1, fair: visitor, wait: 1min"));
    let now = START + 1_000 * HOUR;
    let running = visit(&engine, 0, None, now);
    let mut waiting: Vec<_> = (0..10)
        .map(|_| visit(&engine, 1, Some(START), now))
        .collect();
    waiting.push(visit(&engine, 2, Some(START + 995 * HOUR), now));
    assert_eq!(serve_all(running, waiting, now)[..4], [0, 1, 2, 10]);
}

/// A backend with ten workers and a backlog.
struct Workers<'e> {
    free_at: [Time; 10],
    /// In the order in which they end.
    running: VecDeque<(Time, Flight<'e>)>,
}

impl<'e> Workers<'e> {
    /// Takes a request, and returns how long it waits for a worker.
    fn take(&mut self, flight: Flight<'e>, service: Duration, now: Time) -> Duration {
        let worker = self.free_at.iter_mut().min().unwrap();
        let backlog = worker.since(now);
        *worker = now + backlog + service;
        self.running.push_back((*worker, flight));
        backlog
    }
}

#[test]
fn auto_keeps_modest_clients_served_when_the_backend_slows_fivefold() {
    let engine = engine(&upstream("max_in_flight: auto"));
    let mut backend = Workers {
        free_at: [START; 10],
        running: VecDeque::new(),
    };
    let mut waiting: Vec<(u32, Flight<'_>)> = Vec::new();
    let (mut refused, mut backlogs) = ([0; 2], Vec::new());
    // Sixty requests a second, of which a sixth are from modest clients. Capacity falls from 100 to 20.
    for tick in 0..60 * 90_u32 {
        let now = at(u64::from(tick) * 1_000 / 60);
        let service = Duration::from_millis(if tick < 60 * 10 { 100 } else { 500 });
        while backend.running.front().is_some_and(|(end, _)| *end <= now) {
            let (end, mut flight) = backend.running.pop_front().unwrap();
            response(&mut flight, 200, end);
        }
        let client = if tick % 6 == 0 { 1 + tick / 6 % 20 } else { 0 };
        waiting.push((client, Flight::new(&engine)));
        for (client, mut flight) in std::mem::take(&mut waiting) {
            let is_due = flight.phase.is_none()
                || is_woken(&flight)
                || matches!(flight.step(), Step::Wait(until) if until <= now);
            match is_due.then(|| call("GET /").from(client).step(&mut flight, now)) {
                Some(Step::Forward) => backlogs.push(backend.take(flight, service, now)),
                Some(Step::Refuse(_)) => refused[usize::from(client > 0)] += 1,
                _ => waiting.push((client, flight)),
            }
        }
    }
    assert!(refused[0] > 2_000 && refused[1] <= 9, "{refused:?}");
    assert!(backlogs.len() >= 600 + 80 * 18, "{}", backlogs.len());
    assert!(
        backlogs
            .iter()
            .rev()
            .take(1_000)
            .all(|backlog| *backlog < Duration::from_secs(1))
    );
}
