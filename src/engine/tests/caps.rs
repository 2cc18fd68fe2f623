//! Nobody waits for another client's limit, or loses a place to a client that has more.

use super::{Flight, Phase, Refusal, Step, call, engine, fill_log, is_woken};
use crate::fair_cap::Cap;
use crate::store::tests::{START, at};

#[test]
fn in_a_full_queue_the_heaviest_gives_way() {
    let engine =
        engine("limits: { all: { key: global, rate: 1/s, burst: 1, wait: 1min, queue: 3 } }");
    let (heavy, light) = (call("GET /"), call("GET /").from(2));
    assert_eq!(heavy.status(&engine), 200);
    let mut waiting = [(); 3].map(|()| heavy.start(&engine, START).0);
    assert_eq!(heavy.status(&engine), 429);

    let (_light, step) = light.start(&engine, START);
    assert!(matches!(step, Step::Wait(_)) && is_woken(&waiting[2]) && !is_woken(&waiting[1]));
    assert!(matches!(
        heavy.step(&mut waiting[2], START),
        Step::Refuse(Refusal::Limited { .. })
    ));
    assert_eq!(heavy.status(&engine), 429);
}

#[test]
fn among_ten_thousand_waiters_the_heaviest_gives_way() {
    let engine = engine("limits: { slots: { key: ip, concurrency: 1, wait: 1min, queue: 10000 } }");
    let (heavy, light) = (call("GET /"), call("GET /").from(2));
    let mut waiting: Vec<_> = (0..10_001).map(|_| heavy.start(&engine, START).0).collect();
    let lights = [(); 2].map(|()| light.start(&engine, START));
    assert!(matches!(lights[1].1, Step::Wait(_)));
    assert_eq!(
        heavy.step(&mut waiting[10_000], START),
        Step::Refuse(Refusal::Full(Cap::Waiters))
    );
}

#[test]
fn a_fair_queue_serves_clients_in_turn_and_each_in_order() {
    let engine =
        engine("limits: { all: { key: global, rate: 1/s, burst: 1, wait: 1min, fair: ip } }");
    assert_eq!(call("GET /").from(1).status(&engine), 200);
    let request = |client| call("GET /").from(client);
    let mut waiting: Vec<_> = [1, 1, 1, 1, 2, 2, 3]
        .into_iter()
        .enumerate()
        .map(|(number, client)| (number, client, request(client).start(&engine, START).0))
        .collect();
    let mut served = Vec::new();
    for second in 1..=7 {
        waiting.retain_mut(|(number, client, flight)| {
            let is_served = request(*client).step(flight, at(second * 1_000)) == Step::Forward;
            served.extend(is_served.then_some(*number));
            !is_served
        });
    }
    assert_eq!(served, [4, 6, 0, 5, 1, 2, 3]);
}

#[test]
fn nobody_waits_behind_another_clients_own_limit() {
    for own in ["rate: 1/6s, burst: 1", "concurrency: 1"] {
        let engine = engine(&format!(
            "limits: {{ all: {{ key: global, rate: 2/s, burst: 1, wait: 10s }}, own: {{ key: ip, {own}, wait: 10s }} }}"
        ));
        let (a, b) = (call("GET /"), call("GET /").from(2));
        let [_running, (mut second, _)] = [(); 2].map(|()| a.start(&engine, START));
        let (mut other, _) = b.start(&engine, START);
        if second.step() == Step::Wait(at(500)) {
            a.step(&mut second, at(500));
        }
        assert_eq!(b.step(&mut other, at(500)), Step::Forward, "{own}");
    }
}

#[test]
fn a_login_keeps_its_place_while_its_body_is_read() {
    let engine = engine(
        "limits: { all: { key: global, rate: 1/s, burst: 1, wait: 10s } }
routes:
  - { path: /login, methods: POST, login: { account: form.user, success: { status: 200 } } }
  - { path: /* }",
    );
    let (login, other) = (call("POST /login").body("user=pat"), call("GET /").from(2));
    assert_eq!(other.status(&engine), 200);
    let [(mut prompt, _), (mut slow, _)] = [(); 2].map(|()| login.start(&engine, START));
    let mut others = [(); 2].map(|()| other.start(&engine, START).0);
    let advance = |flight: &mut Flight<'_>, now| {
        futures_util::FutureExt::now_or_never(login.advance(flight, now)).unwrap()
    };

    assert!(matches!(advance(&mut prompt, at(1_000)), Step::NeedBody(_)));
    assert!(matches!(
        other.step(&mut others[0], at(1_000)),
        Step::Wait(_)
    ));
    assert_eq!(advance(&mut prompt, at(1_000)), Step::Forward);

    advance(&mut slow, at(2_000));
    let Some(Phase::NeedsBody(needing)) = &mut slow.phase else {
        panic!()
    };
    needing.step_aside();
    assert_eq!(other.step(&mut others[0], at(2_000)), Step::Forward);
    assert_eq!(advance(&mut slow, at(2_500)), Step::Wait(at(3_000)));
    assert!(matches!(
        other.step(&mut others[1], at(3_000)),
        Step::Wait(_)
    ));
    assert_eq!(advance(&mut slow, at(3_000)), Step::Forward);
}

#[test]
fn a_known_client_logs_in_when_made_up_names_have_filled_the_logs() {
    let engine = engine(
        "routes: [{ path: /*, methods: POST, login: { account: form.user, success: { status: 200 } } }]",
    );
    let owner = call("POST /").body("user=pat");
    assert_eq!(owner.status(&engine), 200);

    let (limit, table) = engine
        .tables()
        .find(|(limit, _)| limit.name.ends_with("per_account"))
        .unwrap();
    fill_log(limit, table, 10_000_000);
    assert_eq!(
        call("POST /").body("user=sam").start(&engine, START).1,
        Step::Refuse(Refusal::Full(Cap::LogEntries))
    );
    assert_eq!(owner.status(&engine), 200);
}

#[test]
fn a_preflight_costs_as_little_as_any_request() {
    let engine = engine(
        "response: { cors_origins: '*' }
limits: { budget: { key: ip, rate: 51/h, unit: cost } }
routes: [{ path: /*, cost: 50 }]",
    );
    let preflight = call("OPTIONS /")
        .header("origin", "https://a.test")
        .header("access-control-request-method", "GET");
    assert_eq!(
        [&preflight, &call("GET /"), &preflight].map(|call| call.status(&engine)),
        [200, 200, 429]
    );
}
