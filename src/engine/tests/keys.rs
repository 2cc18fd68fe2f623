//! Routes, conditions and keys.

use sha2::{Digest, Sha256};

use super::{Refusal, Step, build, call, engine, fill_log};
use crate::store::tests::{HOUR, START, at};

pub(super) fn sha256(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

#[test]
fn the_earliest_route_under_any_reading_wins() {
    let engine = engine(
        "routes:
  - { name: health, path: [/healthz, '/static/{file}'], exempt: true }
  - { name: admin, path: /admin/*, host: '*.example.test' }
  - { name: login, path: /login, methods: post, login: { account: query.user, success: { status: 200 } } }
  - { name: report, path: '/reports/{id}/export', methods: GET }
  - { name: bots, when: { header.User-Agent: '*bot*' }, except: { query.token: ok } }
  - { name: rest }",
    );
    let host = |line| call(line).header("host", "API.example.test.:8443");
    for (request, expected) in [
        (call("GET /healthz?x"), "health"),
        (call("GET /healthz/"), "rest"),
        (call("GET /HEALTHZ"), "rest"),
        (call("GET /static/a.css"), "health"),
        (call("GET /static/a%2Fb"), "rest"),
        (host("GET /admin"), "admin"),
        (host("GET /admin%2Fusers"), "admin"),
        (host("GET /administrator"), "rest"),
        (call("GET /admin"), "rest"),
        (call("POST //LOGIN/"), "login"),
        (call("POST /login.json"), "login"),
        (call("GET /login"), "rest"),
        (call("HEAD /reports/a%2Fb/export"), "report"),
        (call("GET /reports/7%5Cexport"), "report"),
        (call("GET /reports/7/export.json"), "rest"),
        (
            call("GET /")
                .header("user-agent", "a")
                .header("user-agent", "BingBot"),
            "bots",
        ),
        (call("GET /?token=ok").header("user-agent", "bot"), "rest"),
        (
            call("GET /?token=ok&token=decoy").header("user-agent", "bot"),
            "bots",
        ),
    ] {
        assert_eq!(
            request.start(&engine, START).0.route().unwrap().name,
            expected,
            "{}",
            request.target
        );
    }
}

#[test]
fn each_kind_of_key_tells_clients_apart_and_respellings_together() {
    let get = || call("GET /a/1");
    let basic = |encoded: &str| get().header("authorization", &format!("basic {encoded}"));
    for (key, first, same, other) in [
        (
            "network",
            get(),
            super::Call {
                ip: "10.0.1.99".parse().unwrap(),
                ..get()
            },
            get().from(2),
        ),
        ("route", get(), get().from(2), call("GET /b")),
        (
            "host",
            get().header("host", "a.test"),
            get().header("host", "A.test.:80"),
            get().header("host", "b.test"),
        ),
        ("method", get(), call("get /a/2"), call("PUT /a/1")),
        (
            "header.X-Org",
            get().header("x-org", "1"),
            get().from(2).header("x-org", "1").header("x-org", "1"),
            get().header("x-org", "2"),
        ),
        (
            "query.org",
            call("GET /b?org=a+b"),
            call("GET /b?x&%6Frg=a%20b").from(2),
            call("GET /b?org=a"),
        ),
        (
            "cookie.sid",
            get().header("cookie", "a=1; sid=x"),
            get().from(2).header("cookie", "sid=\"%78\""),
            get().header("cookie", "sid=y"),
        ),
        (
            "param.id",
            call("GET /a/x"),
            call("GET /A/%58;v=2/").from(2),
            call("GET /a/y"),
        ),
        (
            "basic_auth",
            basic("cGF0OjE="),
            basic("cGF0OjI").from(2),
            basic("c2FtOjE="),
        ),
        ("[ip, route]", get(), call("GET /a/2"), call("GET /b")),
        (
            "{ any: [header.X-Org, query.org] }",
            get().header("x-org", "1"),
            call("GET /b?org=1").from(2),
            call("GET /b?org=2"),
        ),
        (
            "{ any: [json.to, form.to] }, fold: true",
            get().body(r#"{"to":"Pat"}"#),
            get().from(2).body("to=+p%C3%A4t"),
            get().body("to=sam"),
        ),
        // Leaving the key out, or empty, buys one allowance per address.
        (
            "header.X-Org",
            get(),
            get().header("x-org", ""),
            get().from(2),
        ),
    ] {
        let engine = engine(&format!(
            "limits: {{ one: {{ key: {key}, rate: 1/h }} }}\nroutes: [{{ path: '/a/{{id}}' }}, {{ path: /b }}]"
        ));
        assert_eq!(
            [first, same, other].map(|request| request.status(&engine)),
            [200, 429, 200],
            "{key}"
        );
    }
}

#[test]
fn a_key_given_twice_is_refused_and_a_missing_one_can_be_skipped() {
    let engine = engine(
        "limits: { one: { key: { any: [query.org, header.X-Org] }, rate: 1/h, missing: skip } }",
    );
    let requests = [
        call("GET /?org=1&org=2"),
        call("GET /?org=&org=2"),
        call("GET /?org=1").header("x-org", "2"),
        call("GET /"),
        call("GET /"),
    ];
    assert_eq!(
        requests.map(|request| request.status(&engine)),
        [400, 400, 400, 200, 200]
    );
}

fn keyed(plan_of_a: &str) -> String {
    let [a, a2, b, c, d] = ["a", "a2", "b", "c", "d"].map(sha256);
    format!(
        "api_keys:
  from: [header.X-API-Key, bearer, query.key]
  keys:
    a: {{ sha256: ['{a}', '{a2}'], plan: {plan_of_a} }}
    b: {{ sha256: '{b}', plan: pro, limits: {{ per-key: {{ rate: 1/h }} }} }}
    c: {{ sha256: '{c}', tenant: acme, plan: top }}
    d: {{ sha256: '{d}', tenant: acme, plan: top }}
limits:
  per-key: {{ key: api_key, rate: 2/h, plans: {{ free: 2/h, pro: {{ rate: 4/h }}, top: unlimited }} }}
  budget: {{ key: tenant, rate: 10/h, unit: cost, routes: dear }}
routes: [{{ name: dear, path: /dear, cost: 4 }}, {{ name: private, path: /private, require_auth: true }}, {{ name: rest }}]"
    )
}

fn admitted(engine: &super::Engine, target: &str, key: &str) -> usize {
    (0..9)
        .filter(|_| {
            call(&format!("GET {target}"))
                .header("x-api-key", key)
                .status(engine)
                == 200
        })
        .count()
}

#[test]
fn listed_keys_count_by_id_under_their_own_or_their_plans_numbers() {
    let engine = engine(&keyed("pro"));
    assert_eq!(call("GET /?key=a").status(&engine), 200);
    assert_eq!(
        call("GET /")
            .header("authorization", "Bearer a2")
            .header("x-api-key", "made-up")
            .status(&engine),
        200
    );
    assert_eq!(
        ["a", "b", "c"].map(|key| admitted(&engine, "/", key)),
        [2, 1, 9]
    );
    assert_eq!(
        ["c", "d"].map(|key| admitted(&engine, "/dear", key)),
        [2, 0]
    );
    assert_eq!(
        ["x", "y"].map(|made_up| admitted(&engine, "/", made_up)),
        [2, 0]
    );
    assert_eq!(call("GET /").status(&engine), 429);
    assert_eq!(
        call("GET /?key=c").header("x-api-key", "d").status(&engine),
        400
    );
    assert_eq!(
        ["x", "c"].map(|key| call("GET /private")
            .header("x-api-key", key)
            .status(&engine)),
        [401, 200]
    );
}

#[test]
fn use_carries_over_a_change_of_plan_but_not_of_algorithm() {
    let free = engine(&keyed("free"));
    assert_eq!(admitted(&free, "/", "a"), 2);
    let pro = build(&keyed("pro"), free.state.clone(), None, START);
    assert_eq!(admitted(&pro, "/", "a"), 2);
    let other = build(
        &keyed("pro").replace("key: api_key,", "key: api_key, algorithm: sliding_log,"),
        free.state.clone(),
        None,
        START,
    );
    assert_eq!(admitted(&other, "/", "a"), 4);
}

#[test]
fn only_the_address_pays_for_a_401_or_a_body_that_was_read() {
    let engine = engine(&format!(
        "api_keys: {{ keys: {{ a: {{ sha256: '{}' }} }} }}
limits:
  all: {{ key: global, rate: 3/h }}
  per-ip: {{ key: ip, rate: 3/h }}
  per-email: {{ key: json.email, rate: 1/h, routes: reset }}
routes: [{{ name: private, path: /private, require_auth: true }}, {{ name: reset, path: /reset }}, {{ name: rest }}]",
        sha256("a")
    ));
    assert_eq!(
        [(); 4].map(|()| call("GET /private").status(&engine)),
        [401, 401, 401, 429]
    );
    let reset = |body| call("POST /reset").from(2).body(body).status(&engine);
    assert_eq!(
        [
            r#"{"email":"a"}"#,
            r#"{"email":"a"}"#,
            r#"{"email":[]}"#,
            r#"{"email":"b"}"#
        ]
        .map(reset),
        [200, 429, 400, 429]
    );
    assert_eq!(
        [3, 4, 5].map(|client| call("GET /").from(client).status(&engine)),
        [200, 200, 429]
    );
}

#[test]
fn a_shadow_limit_counts_as_if_enforcing_and_never_refuses() {
    let engine = engine("limits: { trial: { key: ip, rate: 2/2s, mode: shadow, wait: 1s } }");
    let would_refuse = |millis| {
        let (admission, step) = call("GET /").start(&engine, at(millis));
        assert_eq!(step, super::Step::Forward);
        admission
            .verdicts()
            .any(|verdict| verdict.reading.refused.is_some())
    };
    assert_eq!(
        [0, 0, 0, 0, 1_000, 1_000].map(would_refuse),
        [false, false, true, true, false, true]
    );
}

#[test]
fn count_if_counts_only_the_responses_that_it_names() {
    let engine = engine(
        "limits: { scanners: { key: ip, rate: 2/h, count_if: { status: [401, 404] }, lockout: { for: 2h } } }",
    );
    assert_eq!(
        [200, 404, 500, 200, 401, 200]
            .map(|status| call("GET /").responded(&engine, status, START)),
        [200, 404, 500, 200, 401, 429]
    );
    assert_eq!(
        [7_199_999, 7_200_000].map(|millis| call("GET /").responded(&engine, 200, at(millis))),
        [429, 200]
    );
}

#[test]
fn shedding_goes_by_priority_and_charges_nothing() {
    let engine = engine(
        "upstreams: { app: { servers: 'http://127.0.0.1:1', max_in_flight: 10 } }
limits: { all: { key: global, rate: 11/h } }
routes: [{ path: /low, priority: low }, { path: /normal }, { path: /critical, priority: critical }]",
    );
    let mut in_flight = Vec::new();
    for (path, level) in [("low", 7), ("normal", 9), ("critical", 10)] {
        let started = (0..20).map(|_| call(&format!("GET /{path}")).start(&engine, START));
        in_flight
            .extend(started.filter(|(_, step)| *step != super::Step::Refuse(super::Refusal::Shed)));
        assert_eq!(in_flight.len(), level, "{path}");
    }
    drop(in_flight);
    assert_eq!(
        [(); 2].map(|()| call("GET /low").status(&engine)),
        [200, 429]
    );
}

#[test]
fn a_slow_body_occupies_no_allowance_but_its_own_addresss() {
    let engine = engine(
        "limits:
  all: { key: global, rate: 2/h }
  slots: { key: ip, concurrency: 1 }
  per-email: { key: json.email, rate: 9/h, routes: reset }
routes: [{ name: reset, path: /reset }, { name: rest }]",
    );
    let slow = [1, 2, 3].map(|client| call("POST /reset").from(client).without_body(&engine));
    assert!(
        slow.iter()
            .all(|(_, step)| matches!(step, super::Step::NeedBody(_)))
    );
    assert_eq!(
        [1, 4, 5].map(|client| call("GET /").from(client).status(&engine)),
        [429, 200, 200]
    );
    let [(mut first, _), ..] = slow;
    assert!(matches!(
        call("POST /reset").body("{}").step(&mut first, START),
        super::Step::Refuse(_)
    ));
}

#[test]
fn a_decoy_buys_nothing() {
    let login = "routes: [{ path: '/u/{id}/login', methods: POST, login: { account: query.u, success: { status: 200 } } }]";
    let preflight = call("OPTIONS /")
        .header("origin", "https://a.test")
        .header("access-control-request-method", "GET");
    let bearer = call("GET /").header("authorization", "Bearer real");
    for (limit, more, honest, decoy, status) in [
        (
            "key: api_key",
            "",
            bearer.clone(),
            bearer.header("x-api-key", "decoy"),
            400,
        ),
        (
            "key: api_key",
            "response: { cors_origins: '*' }",
            call("GET /").header("x-api-key", "a"),
            preflight.header("x-api-key", "a"),
            429,
        ),
        (
            "key: header.X-Org",
            "",
            call("GET /").header("x-org", "a"),
            call("GET /").from(2).header("x_org", "a"),
            429,
        ),
        (
            "key: header.X-Org",
            "",
            call("GET /"),
            call("GET /")
                .header("x-org", "b")
                .header("connection", "X-Org"),
            400,
        ),
        (
            "key: ip, except: { json.dry: 'true' }",
            "",
            call("POST /"),
            call("POST /?dry=true").body("{}"),
            429,
        ),
        (
            "key: param.id, when: { path: '/u/{id}/login' }",
            login,
            call("POST /u/1/login?u=a"),
            call("POST /u/1/login.json?u=a").from(2),
            429,
        ),
    ] {
        let engine = engine(&format!(
            "limits: {{ one: {{ {limit}, rate: 1/h }} }}\n{more}"
        ));
        assert_eq!(
            [honest, decoy].map(|request| request.status(&engine)),
            [200, status],
            "{limit}"
        );
    }
}

#[test]
fn past_the_cap_on_log_entries_only_sliding_logs_respond_with_503_until_some_expire() {
    let engine = engine(
        "limits:
  log: { key: ip, rate: 10000000/h, algorithm: sliding_log, when: { path: /log } }
  trial: { key: ip, rate: 1/h, algorithm: sliding_log, mode: shadow }
  bucket: { key: ip, rate: 3/h }",
    );
    let (limit, table) = engine
        .tables()
        .find(|(limit, _)| limit.name == "log")
        .unwrap();
    fill_log(limit, table, 10_000_000 - 2);

    let (log, other) = (call("GET /log"), call("GET /"));
    assert_eq!(log.status(&engine), 200);
    assert_eq!(
        log.start(&engine, START).1,
        Step::Refuse(Refusal::Full(crate::fair_cap::Cap::LogEntries))
    );
    assert_eq!(
        [&log, &other, &other, &other].map(|call| call.status(&engine)),
        [503, 200, 200, 429]
    );
    (0..32).for_each(|_| engine.sweep(START + HOUR));
    assert_eq!(log.responded(&engine, 200, START + HOUR), 200);
}
