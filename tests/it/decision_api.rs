//! The decision API and `weir take`. Every call and response is checked against the OpenAPI description.

use serde_json::{Value, json};

use crate::assert_has;
use crate::decisions::documented;
use crate::support::*;

const DESCRIPTION: &str = include_str!("../../src/proxy/decision_api.openapi.json");
const POLICY: &str = "listen: [{ address: '127.0.0.1:0', decide: api }, '127.0.0.1:0', { address: '127.0.0.1:0', decide: envoy }]
limits:
  exports: { key: tenant, rate: 10/h, plans: { pro: 50/h }, routes: none }
  monthly: { key: tenant, rate: 100/month, routes: none }
  renders: { key: global, concurrency: 1, routes: none }
  per-ip: { key: ip, rate: 6/h }";

fn fits(value: &Value, schema: &str) -> bool {
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler
        .add_resource("file:///api.json", DESCRIPTION.parse().unwrap())
        .unwrap();
    let schema = compiler.compile(
        &format!("file:///api.json#/components/schemas/{schema}"),
        &mut schemas,
    );
    schemas.validate(value, schema.unwrap()).is_ok()
}

/// `name` is `Take` or `Settle`.
#[track_caller]
fn call(weir: &Weir, name: &str, body: &Value) -> Result<Value, u16> {
    let path = format!("/v1/{}", name.to_lowercase());
    let response = weir.send(&post(&path, body.to_string()));
    let (status, reply) = (response.status, response.json());
    let description: Value = DESCRIPTION.parse().unwrap();
    assert!(
        description["paths"][path]["post"]["responses"][status.to_string()].is_object(),
        "{reply}"
    );
    if status != 200 {
        assert!(fits(&reply, "Problem"), "{reply}");
        return Err(status);
    }
    assert!(
        fits(body, &format!("{name}Call")) && fits(&reply, &format!("{name}Reply")),
        "{body} {reply}"
    );
    Ok(reply)
}

#[track_caller]
fn take(weir: &Weir, body: Value) -> Value {
    call(weir, "Take", &body).unwrap()
}

fn settle(weir: &Weir, taken: &Value, units: Value) -> Result<(), u16> {
    call(
        weir,
        "Settle",
        &json!({ "hold_id": taken["hold_id"], "units": units }),
    )
    .map(drop)
}

fn left(weir: &Weir, limit: &str) -> Value {
    take(weir, json!({ "limit": limit, "key": "acme", "units": 0 }))["remaining"].clone()
}

fn with_redis(redis: &Redis) -> String {
    format!("{POLICY}\nredis: {{ url: '{}', timeout: 5s }}", redis.url())
}

#[test]
fn units_are_taken_all_or_nothing_and_a_bad_call_charges_nothing() {
    let (weir, _) = serve(POLICY);
    let exports = |units: u64| json!({ "limit": "exports", "key": ["acme"], "units": units });
    assert_eq!(
        take(&weir, exports(4)),
        json!({ "allowed": true, "remaining": 6, "retry_after_ms": 0 })
    );
    let refused = take(
        &weir,
        json!([{ "limit": "monthly", "key": "acme", "units": 5 }, exports(7)]),
    );
    assert_eq!(
        (&refused["allowed"], &refused["limit"]),
        (&json!(false), &json!("exports"))
    );
    assert!(
        (300_000..=360_000).contains(&refused["retry_after_ms"].as_u64().unwrap()),
        "{refused}"
    );
    for (body, status) in [
        (json!({ "limit": "export", "key": "acme" }), 404),
        (json!({ "limit": "exports" }), 400),
        (json!({ "limit": "exports", "key": ["acme", "more"] }), 400),
        (json!({ "limit": "exports", "key": "acme", "unit": 2 }), 400),
        (
            json!({ "limit": "exports", "key": "acme", "units": -1 }),
            400,
        ),
        (
            json!({ "limit": "exports", "key": "acme", "wait": "soon" }),
            400,
        ),
        (json!({ "limit": "per-ip", "key": "acme" }), 400),
        (json!([exports(1), exports(1)]), 400),
        (json!([]), 400),
        (
            json!([{ "limit": "monthly", "key": "acme" }, exports(11)]),
            422,
        ),
        (exports(u64::MAX), 422),
        (json!({ "limit": "renders" }), 428),
    ] {
        assert_eq!(call(&weir, "Take", &body), Err(status), "{body}");
    }
    assert_eq!(weir.status(&post("/v1/take", "{")), 400);
    assert_eq!(
        weir.status(&post("/v1/take", exports(1).to_string()).header("Origin", "https://a.test")),
        403
    );
    assert_eq!([left(&weir, "exports"), left(&weir, "monthly")], [6, 100]);

    assert_eq!(
        take(
            &weir,
            json!({ "limit": "exports", "key": "big", "plan": "pro", "units": 20 })
        )["remaining"],
        30
    );
    weir.ctl("block --tenant acme --for 1h").ok();
    assert_eq!(call(&weir, "Take", &exports(1)), Err(403));
    assert_eq!(weir.send(&get("/v1/openapi.json")).text(), DESCRIPTION);
}

#[test]
fn the_api_a_decide_listener_and_the_proxy_draw_on_one_allowance() {
    let redis = Redis::start("save ''", &[]);
    for policy in [POLICY.to_owned(), with_redis(&redis)] {
        let (weir, _) = serve(&policy);
        let visit = |listener: usize| {
            get("/")
                .client(1)
                .header("X-Forwarded-Proto", "http")
                .to(weir.listeners[listener])
                .status
        };
        let by_api =
            || take(&weir, json!({ "limit": "per-ip", "key": "10.0.1.1" }))["allowed"] == true;
        for is_allowed in [true, true, false] {
            assert_eq!(
                [by_api(), visit(1) == 200, visit(2) == 200],
                [is_allowed; 3]
            );
            weir.reload(&policy);
        }
    }
}

#[test]
fn holds_and_ids_last_through_a_reload_and_an_upgrade() {
    let redis = Redis::start("save ''", &[]);
    for policy in [POLICY.to_owned(), with_redis(&redis)] {
        let (mut weir, _) = serve(&policy);
        let both = json!([{ "limit": "exports", "key": "acme", "units": 8, "hold": "1h", "id": "job-1" }, { "limit": "monthly", "key": "acme", "units": 50 }]);
        let slot = json!({ "limit": "renders", "hold": "1h" });
        let (held, held_slot) = (take(&weir, both.clone()), take(&weir, slot.clone()));
        weir.reload(&policy);
        let _successor = weir.upgrade();
        assert!(weir.exit().success());

        assert_eq!(take(&weir, both), held);
        assert_eq!(
            call(
                &weir,
                "Take",
                &json!({ "limit": "exports", "key": "acme", "id": "job-1" })
            ),
            Err(409)
        );
        assert_eq!([left(&weir, "exports"), left(&weir, "monthly")], [2, 50]);
        assert_eq!(take(&weir, slot.clone())["allowed"], false);
        assert_eq!(settle(&weir, &held, json!([1, 2, 3])), Err(400));
        assert_eq!(settle(&weir, &held, json!([3, 60])), Ok(()));
        assert_eq!(settle(&weir, &held, json!(0)), Err(404));
        assert_eq!([left(&weir, "exports"), left(&weir, "monthly")], [7, 40]);
        assert_eq!(settle(&weir, &held_slot, json!(0)), Ok(()));
        assert_eq!(take(&weir, slot)["allowed"], true);
    }
}

#[test]
fn a_hold_of_under_a_millisecond_does_not_make_redis_count_as_down() {
    let redis = Redis::start("save ''", &[]);
    let (weir, _) = serve(&with_redis(&redis));
    for _ in 0..6 {
        let body = json!({ "limit": "exports", "key": "acme", "hold": "0.5ms" });
        assert_eq!(take(&weir, body)["allowed"], true);
    }
    assert_eq!(weir.metric("weir_store_errors_total"), 0);
}

#[test]
fn another_instance_settles_a_hold_once_and_knows_its_id() {
    let redis = Redis::start("save ''", &[]);
    let policy = with_redis(&redis).replace("concurrency: 1,", "concurrency: 1, store: local,");
    let [(first, _), (second, _)] = [serve(&policy), serve(&policy)];
    let body = json!([{ "limit": "monthly", "key": "acme", "units": 50, "hold": "1h", "id": "a" }, { "limit": "renders" }]);
    let held = take(&first, body.clone());
    assert_eq!(take(&second, body), held);
    assert_eq!(
        [
            settle(&second, &held, json!(7)),
            settle(&second, &held, json!(9))
        ],
        [Ok(()), Err(404)]
    );
    assert_eq!(
        take(
            &first,
            json!({ "limit": "renders", "hold": "1s", "wait": "30s" })
        )["allowed"],
        true
    );
    assert_eq!(left(&first, "monthly"), 93);
}

#[test]
fn calls_that_reach_two_instances_at_once_take_once_and_settle_once() {
    let redis = Redis::start("save ''", &[]);
    let instances = [serve(&with_redis(&redis)).0, serve(&with_redis(&redis)).0];
    for round in 0..10 {
        let body = json!({ "limit": "monthly", "key": "acme", "units": 9, "hold": "1h", "id": format!("job-{round}") });
        let replies = at_once(4, |caller| take(&instances[caller % 2], body.clone()));
        assert!(
            replies.iter().all(|reply| *reply == replies[0]),
            "{replies:?}"
        );
        let mut outcomes = at_once(4, |caller| {
            settle(&instances[caller % 2], &replies[0], json!(2))
        });
        outcomes.sort();
        assert_eq!(outcomes, [Ok(()), Err(404), Err(404), Err(404)]);
    }
    assert_eq!(left(&instances[0], "monthly"), 80);
}

#[test]
fn the_owner_of_a_hold_applies_another_instances_settlement_to_its_local_limits() {
    let redis = Redis::start("save ''", &[]);
    let policy = with_redis(&redis).replace("rate: 10/h,", "rate: 10/h, store: local,");
    let [(owner, _), (other, _)] = [serve(&policy), serve(&policy)];
    let held = take(
        &owner,
        json!([{ "limit": "monthly", "key": "acme", "units": 8, "hold": "1h" }, { "limit": "exports", "key": "acme", "units": 8 }]),
    );
    assert_eq!(
        [
            settle(&other, &held, json!(1)),
            settle(&owner, &held, json!(5))
        ],
        [Ok(()), Err(404)]
    );
    assert_eq!([left(&owner, "monthly"), left(&owner, "exports")], [99, 9]);
}

#[test]
fn a_full_queue_is_an_ordinary_refusal() {
    let (weir, _) = serve(&POLICY.replace("rate: 10/h,", "rate: 10/h, wait: 1s, queue: 1,"));
    let body = json!({ "limit": "exports", "key": "acme", "wait": "1h" });
    take(
        &weir,
        json!({ "limit": "exports", "key": "acme", "units": 10 }),
    );
    let mut waiting = Connection::open(weir.address);
    waiting.write(post("/v1/take", body.to_string()).bytes());
    weir.await_metric("weir_queue_depth{limit=\"exports\"}", 1);
    let reply = take(&weir, body);
    assert!(
        reply["allowed"] == false && reply["retry_after_ms"].as_u64() > Some(0),
        "{reply}"
    );
}

#[test]
fn the_log_names_the_client_of_a_call_and_replay_skips_calls() {
    let (weir, _) = serve(&format!(
        "{POLICY}\nlog: {{ access: all, file: access.log }}"
    ));
    take(
        &weir,
        json!([{ "limit": "per-ip", "key": "10.0.0.1" }, { "limit": "exports", "key": "acme" }]),
    );
    assert_eq!(call(&weir, "Take", &json!({ "limit": "none" })), Err(404));
    assert_eq!(get("/").to(weir.listeners[1]).status, 200);
    let log = || std::fs::read_to_string(weir.files.path("access.log")).unwrap_or_default();
    until("all three are logged", || log().matches('\n').count() == 3);
    assert_has!(log(), r#""tenant":"acme""#);
    assert_eq!(log().matches(r#""route":"decision API""#).count(), 2);
    assert_has!(
        weir.files.run("replay access.log").ok().out,
        "1 request from",
        "it is a call of the decision API"
    );
}

#[test]
fn a_hold_that_is_not_settled_is_spent_and_a_waiter_that_leaves_takes_nothing() {
    let (weir, _) = serve(POLICY);
    let held = take(
        &weir,
        json!([{ "limit": "exports", "key": "acme", "units": 3, "hold": "100ms" }, { "limit": "renders" }]),
    );
    let slot = take(
        &weir,
        json!({ "limit": "renders", "hold": "1h", "wait": "30s" }),
    );
    assert_eq!(
        (settle(&weir, &held, json!(0)), left(&weir, "exports")),
        (Err(404), json!(7))
    );

    let mut leaving = Connection::open(weir.address);
    leaving.write(
        post(
            "/v1/take",
            r#"{"limit": "renders", "hold": "1h", "wait": "1h"}"#,
        )
        .bytes(),
    );
    let waiting = "weir_queue_depth{limit=\"renders\"}";
    weir.await_metric(waiting, 1);
    drop(leaving);
    weir.await_metric(waiting, 0);
    settle(&weir, &slot, json!(0)).unwrap();
    let reply = Http2::open(weir.address, None)
        .send(&post("/v1/take", r#"{"limit": "renders", "units": 0}"#));
    assert_eq!(reply.json()["remaining"], 1);
}

#[test]
fn a_token_is_needed_off_loopback_and_opens_only_the_api() {
    assert_has!(
        Scratch::with("listen: { address: '0.0.0.0:1', decide: api }")
            .run("check")
            .err,
        "needs a `token`"
    );
    let policy = POLICY.replacen("decide: api", "decide: api, token: hunter2", 1)
        + "\nadmin: { listen: '127.0.0.1:0', token: other }";
    let (weir, _) = serve(&policy);
    let call = post("/v1/take", r#"{"limit": "exports", "key": "a"}"#);
    assert_eq!(
        ["", "other", "hunter2"].map(|token| weir.status(
            &call
                .clone()
                .header("Authorization", format!("Bearer {token}"))
        )),
        [401, 401, 200]
    );
    assert_eq!(
        get("/v1/status")
            .header("Authorization", "Bearer hunter2")
            .to(weir.admin())
            .status,
        401
    );
}

#[test]
fn the_examples_in_the_docs_work() {
    let address = format!("127.0.0.1:{}", free_port());
    let example =
        |language| documented("decision-api.md", language).replace("127.0.0.1:8082", &address);
    let files = Scratch::new()
        .file("worker.py", example("python"))
        .file("export.mjs", example("js"));
    let weir = files.file("weir.yaml", example("yaml")).start();
    let run = |line: &str| Scratch::output(weir.files.shell(line).env("no_proxy", "*"));
    assert_eq!(
        run(&example("sh")).ok().json(),
        json!({ "allowed": true, "remaining": 95, "retry_after_ms": 0 })
    );
    run("node export.mjs").ok();
    assert_eq!(left(&weir, "exports"), 88);

    let began = std::time::Instant::now();
    let outputs = at_once(3, |_| run("python3 worker.py").ok().out);
    assert_eq!(outputs.concat().lines().count(), 15);
    assert!(
        began.elapsed().as_millis() >= 1_400,
        "15 calls cannot come sooner at ten a second"
    );

    assert_eq!(
        [
            "take exports acme --units 88",
            "take exports acme --units 50 -- touch ran",
            "take export acme"
        ]
        .map(|words| weir.files.run(words).code),
        [0, 75, 1]
    );
    assert!(!weir.files.path("ran").exists());
    let nested = "\"$0\" take renders a -- \"$0\" take renders a -- \"$0\" take renders a -- true";
    assert_eq!(
        [
            run(nested).code,
            run("\"$0\" take renders a -- sh -c 'exit 3'").code
        ],
        [75, 3]
    );
    assert_eq!(
        take(&weir, json!({ "limit": "renders", "key": "a", "units": 0 }))["remaining"],
        2
    );
}
