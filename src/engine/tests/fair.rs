//! Fair shares of 100 requests a second, however that is enforced.

use std::time::Duration;

use futures_util::FutureExt;
use sha2::{Digest, Sha256};

use super::traffic::{Group, Served, each, run};
use super::{Engine, Flight, Refusal, Step, build, call, engine};
use crate::engine::{Phase, Visibility};
use crate::limit::Time;
use crate::request::{Request, Target};
use crate::store::tests::{SECOND, START, at};

const BUCKET: &str = "limits: { all: { key: global, rate: 100/s, fair: FAIR } }";
const QUEUE: &str =
    "limits: { all: { key: global, rate: 100/s, burst: 1, wait: 500ms, queue: 20, fair: FAIR } }";
const SLOTS: &str = "limits: { all: { key: global, concurrency: 50, fair: FAIR } }";
const UPSTREAM: &str =
    "upstreams: { app: { servers: 'http://127.0.0.1:1', max_in_flight: 50, fair: FAIR } }";
/// At this, fifty slots serve 100 requests a second.
const SERVICE: Duration = Duration::from_millis(500);

/// Also checks that the limit is never exceeded, and is well used: but for slots, a tenth of which
/// may be kept free.
fn serve(policy: &str, groups: &[Group]) -> Vec<Served> {
    let keys = format!(
        "api_keys: {{ keys: {{ k: {{ sha256: '{}', plan: pro }} }} }}",
        hex::encode(Sha256::digest("pro"))
    );
    let yaml = format!(
        "{keys}\n{}",
        policy.replace("FAIR", "{ by: ip, weights: { pro: 3 } }")
    );
    let served = run(&engine(&yaml), groups, SERVICE);

    let mut times: Vec<Time> = served
        .iter()
        .flat_map(|group| group.times.clone())
        .collect();
    times.sort_unstable();
    let (at_once, least_used) = match policy {
        BUCKET => (100, 0.95),
        QUEUE => (1, 0.95),
        _ => (50, 0.85),
    };
    let mut full_at = START;
    for time in &times {
        full_at = full_at.max(*time) + SECOND / 100;
        assert!(
            full_at.since(*time) <= at_once * SECOND / 100,
            "{policy} is exceeded"
        );
    }
    let seconds = groups
        .iter()
        .map(|group| group.seconds.end - group.seconds.start)
        .fold(0.0, f64::max);
    assert!(
        times.len() as f64 >= least_used * 100.0 * seconds,
        "{policy} admits only {}",
        times.len()
    );
    served
}

/// Has another client use up the limit, so that `fair` keeps its reserves. Gives a time when all is free again.
fn run_short(engine: &Engine) -> Time {
    let flood = (0..200).map(|_| call("GET /").from(99).start(engine, START));
    drop(flood.collect::<Vec<_>>());
    at(2_000)
}

fn during(seconds: std::ops::Range<f64>, group: Group) -> Group {
    Group { seconds, ..group }
}

#[track_caller]
fn assert_near(ratio: f64, wanted: f64, policy: &str) {
    assert!(
        (0.9..=1.1).contains(&(ratio / wanted)),
        "{ratio} is not near {wanted} under {policy}"
    );
}

#[test]
fn modest_clients_get_what_they_ask_beside_a_flood() {
    let groups = [each(1, 2_000.0), each(9, 5.0)].map(|group| during(0.0..20.0, group));
    for policy in [BUCKET, QUEUE] {
        assert!(serve(policy, &groups)[1].share() >= 0.99, "{policy}");
    }
    // No slot is kept free until the flood's first requests have ended.
    let groups = [
        during(0.0..20.0, each(1, 2_000.0)),
        during(1.0..20.0, each(3, 1.0)),
    ];
    for policy in [SLOTS, UPSTREAM] {
        assert!(serve(policy, &groups)[1].share() >= 0.99, "{policy}");
    }
    let first_come = run(
        &engine(&BUCKET.replace(", fair: FAIR", "")),
        &groups,
        SERVICE,
    );
    assert!(first_come[1].share() < 0.2);
}

#[test]
fn heavy_clients_get_equal_shares_however_hard_they_push() {
    let groups = [100.0, 300.0, 1_000.0].map(|rate| during(0.0..20.0, each(1, rate)));
    for policy in [BUCKET, QUEUE, SLOTS, UPSTREAM] {
        let got: Vec<f64> = serve(policy, &groups)
            .iter()
            .map(|group| group.times.len() as f64)
            .collect();
        for one in &got {
            assert_near(one / got.iter().sum::<f64>(), 1.0 / 3.0, policy);
        }
    }
}

#[test]
fn weights_divide_it_by_plan() {
    let pro = Group {
        api_key: Some("pro"),
        ..each(1, 300.0)
    };
    let groups = [each(1, 500.0), pro].map(|group| during(0.0..30.0, group));
    for policy in [BUCKET, QUEUE, SLOTS, UPSTREAM] {
        let served = serve(policy, &groups);
        assert_near(
            served[1].times.len() as f64 / served[0].times.len() as f64,
            3.0,
            policy,
        );
    }
}

#[test]
fn regulars_are_served_among_two_thousand_bots_that_each_ask_for_more() {
    // Regulars that ask for less than an equal share, and then for several times as much.
    for (bot, regular, since) in [(0.4, 0.03, 0.0), (1.0, 0.2, 70.0)] {
        let groups = [
            during(100.0..200.0, each(2_000, bot)),
            during(since..200.0, each(100, regular)),
        ];
        let served = run(&engine(&BUCKET.replace("FAIR", "ip")), &groups, SERVICE);
        let in_flood = served[1]
            .times
            .iter()
            .filter(|time| **time >= at(100_000))
            .count();
        let refused = served[1].asked - served[1].times.len();
        assert!(
            in_flood >= 19 * refused,
            "{bot} and {regular}: {refused} refused, {in_flood} served"
        );
        assert!(served[0].times.len() + in_flood >= 9_500);
    }
}

#[test]
fn a_flood_of_new_keys_competes_as_one_client() {
    let strangers = Group {
        clients: None,
        ..during(0.0..20.0, each(1, 5_000.0))
    };
    let groups = [strangers, during(0.0..20.0, each(5, 2.0))];
    for policy in [BUCKET, UPSTREAM] {
        assert!(serve(policy, &groups)[1].share() >= 0.95, "{policy}");
    }
}

#[test]
fn until_a_limit_has_been_short_fair_refuses_nothing_that_the_limit_would_admit() {
    for policy in [BUCKET, SLOTS] {
        let engine = engine(&policy.replace("FAIR", "ip"));
        let flights: Vec<_> = (0..50)
            .map(|_| call("GET /").start(&engine, START))
            .collect();
        assert!(
            flights.iter().all(|(_, step)| *step == Step::Forward),
            "{policy}"
        );
    }
}

/// Has one client take the whole limit at `START` and be refused. Returns its requests that were admitted.
fn sudden_flood(engine: &Engine) -> Vec<Flight<'_>> {
    let flood = (0..120).map(|_| call("GET /").from(99).start(engine, START));
    let admitted = flood.filter(|(_, step)| {
        assert!(!matches!(step, Step::Wait(_)), "a heavy client waits");
        *step == Step::Forward
    });
    admitted.map(|(flight, _)| flight).collect()
}

#[test]
fn light_clients_lose_no_request_at_the_start_of_a_flood() {
    // The second flood comes after the reserves of the first have ended.
    let groups = [
        during(5.0..7.0, each(1, 20_000.0)),
        during(45.0..47.0, each(1, 20_000.0)),
        during(0.0..50.0, each(30, 0.2)),
        during(5.0..5.05, each(200, 0.5)),
        during(45.0..45.05, each(200, 0.5)),
    ];
    let large_burst = BUCKET.replace("100/s", "100/s, burst: 1000");
    for policy in [BUCKET, &large_burst, SLOTS, UPSTREAM] {
        let served = run(&engine(&policy.replace("FAIR", "ip")), &groups, SERVICE);
        for light in &served[2..] {
            assert!(light.asked > 0);
            assert_eq!(light.times.len(), light.asked, "{policy}");
        }
    }
}

#[test]
fn a_light_client_waits_only_until_a_flood_has_left_room_for_it() {
    // The bucket regains a unit in 10 ms, and the flood's requests end after 500 ms.
    for (policy, served_by) in [(BUCKET, 50), (SLOTS, 600), (UPSTREAM, 600)] {
        let engine = engine(&policy.replace("FAIR", "ip"));
        let mut flood = sudden_flood(&engine);
        let (light, mut now) = (call("GET /").from(2), at(1));
        let (mut flight, mut step) = light.start(&engine, now);
        assert!(matches!(step, Step::Wait(_)), "{policy}: {step:?}");
        while let Step::Wait(until) = step {
            now = until;
            if now >= START + SERVICE {
                flood.clear();
            }
            step = light.step(&mut flight, now);
        }
        assert_eq!(step, Step::Forward, "{policy}");
        assert!(now <= at(served_by), "{policy}: {:?}", now.since(START));
    }
}

#[test]
fn another_proxy_gets_its_decision_at_once_at_the_start_of_a_flood() {
    let engine = engine(&BUCKET.replace("FAIR", "ip"));
    let _flood = sudden_flood(&engine);
    let light = call("GET /");
    let request = Request {
        head: light.head(),
        ip: "192.0.2.7".parse().unwrap(),
        target: &Target::parse(b"/").unwrap(),
        body: None,
    };
    let admit = |visibility| engine.admit(&request, visibility, at(1)).now_or_never();
    assert!(matches!(
        admit(Visibility::HeadOnly),
        Some(Phase::Refused(_))
    ));
    assert!(matches!(
        admit(Visibility::WholeExchange),
        Some(Phase::Waiting(_))
    ));
}

#[test]
fn waits_at_the_start_of_a_flood_are_few_and_short() {
    for policy in [SLOTS, UPSTREAM] {
        let engine = engine(&policy.replace("FAIR", "ip"));
        let _never_end = sudden_flood(&engine);
        let light = call("GET /").from(2);
        let (mut flight, mut step) = light.start(&engine, START);
        let mut now = START;
        while let Step::Wait(until) = step {
            now = until;
            step = light.step(&mut flight, now);
        }
        assert!(matches!(step, Step::Refuse(_)), "{policy}");
        assert_eq!(now, at(5_000), "{policy}");
        let (_, late) = call("GET /").from(3).start(&engine, now);
        assert!(matches!(late, Step::Refuse(_)), "{policy}");
    }
    for policy in [BUCKET, SLOTS, UPSTREAM] {
        let engine = engine(&policy.replace("FAIR", "ip"));
        let _flood = sudden_flood(&engine);
        let botnet = (0..3).flat_map(|_| 1_000..2_000);
        let steps = botnet.map(|bot| call("GET /").from(bot).start(&engine, START).1);
        let waits = steps.filter(|step| matches!(step, Step::Wait(_))).count();
        assert_eq!(waits, 200, "{policy}");
    }
    let slow = engine(&BUCKET.replace("100/s", "100/h").replace("FAIR", "ip"));
    sudden_flood(&slow);
    assert_eq!(call("GET /").from(2).status(&slow), 429);
}

#[test]
fn a_light_client_that_waits_takes_no_slot_from_a_higher_priority() {
    let routes = "routes: [{ path: /low, priority: low }, { name: rest }]";
    let engine = engine(&format!("{}\n{routes}", UPSTREAM.replace("FAIR", "ip")));
    let mut flood = sudden_flood(&engine);
    let low = call("GET /low").from(2);
    let (mut flight, _) = low.start(&engine, START);
    flood.truncate(35);
    assert!(matches!(low.step(&mut flight, at(100)), Step::Wait(_)));
    flood.truncate(34);
    assert_eq!(low.step(&mut flight, at(200)), Step::Forward);
}

#[test]
fn a_client_alone_gets_the_whole_rate() {
    for policy in [BUCKET, QUEUE] {
        assert!(
            serve(policy, &[during(0.0..20.0, each(1, 500.0))])[0]
                .times
                .len()
                >= 1_990,
            "{policy}"
        );
    }
    let below = run(
        &engine(&BUCKET.replace("FAIR", "ip")),
        &[each(1, 70.0)],
        SERVICE,
    );
    assert_eq!(below[0].share(), 1.0);
}

#[test]
fn a_heavy_client_that_stops_has_its_standing_back_within_a_minute() {
    let engine = engine(&BUCKET.replace("FAIR", "ip"));
    let burst = |client, now| {
        (0..100)
            .filter(|_| call("GET /").from(client).responded(&engine, 200, now) == 200)
            .count()
    };
    let at_first = burst(1, START);
    for millis in 0..20_000 {
        call("GET /").from(1).responded(&engine, 200, at(millis));
    }
    assert!(burst(1, at(22_000)) < at_first - 10);
    assert!(burst(1, at(82_000)) >= at_first - 1);
}

#[test]
fn the_wait_that_an_over_share_client_is_told_is_enough() {
    for numbers in ["rate: 100/s", "rate: 10/min", "rate: 5/h, burst: 20"] {
        let engine = engine(&format!(
            "limits: {{ all: {{ key: global, {numbers}, fair: ip }} }}"
        ));
        let mut now = START;
        let mut refusals = 0;
        for number in 0..600 {
            let get = call("GET /").from(number % 7 * (number % 3));
            if let (_, Step::Refuse(Refusal::Limited { retry_after })) = get.start(&engine, now) {
                now = now + retry_after.unwrap();
                assert_eq!(get.responded(&engine, 200, now), 200, "{numbers}");
                refusals += 1;
            }
        }
        assert!(refusals > 5, "{numbers}");
    }
}

#[test]
fn a_reload_keeps_each_clients_standing_and_slots() {
    for policy in [BUCKET, SLOTS, UPSTREAM] {
        let yaml = policy.replace("FAIR", "ip");
        let before = engine(&yaml);
        let now = run_short(&before);
        let flights: Vec<_> = (0..200)
            .map(|_| call("GET /").start(&before, now))
            .collect();
        let after = build(&yaml, before.state.clone(), None, now);
        let (heavy, step) = call("GET /").start(&after, now);
        assert!(
            matches!(&step, Step::Refuse(refusal) if heavy.info().is_over_share(refusal)),
            "{policy}"
        );
        assert_eq!(
            call("GET /").from(2).responded(&after, 200, now),
            200,
            "{policy}"
        );
        drop(flights);
    }
}

#[test]
fn two_clients_with_slow_requests_leave_a_slot_for_a_third_even_where_requests_may_wait() {
    for policy in [SLOTS, UPSTREAM, &SLOTS.replace("fair:", "wait: 1s, fair:")] {
        let engine = engine(&policy.replace("FAIR", "ip"));
        let now = run_short(&engine);
        let _slow: Vec<_> = (0..120)
            .map(|number| call("GET /").from(number / 60).start(&engine, now))
            .collect();
        assert_eq!(
            call("GET /").from(2).start(&engine, now).1,
            Step::Forward,
            "{policy}"
        );
    }
}

#[test]
fn slots_are_all_used_by_clients_that_hold_one_each() {
    for policy in [SLOTS, UPSTREAM] {
        let engine = engine(&policy.replace("FAIR", "ip"));
        let flights: Vec<_> = (0..50)
            .map(|client| call("GET /").from(client).start(&engine, START))
            .collect();
        assert!(
            flights.iter().all(|(_, step)| *step == Step::Forward),
            "{policy}"
        );
    }
}
