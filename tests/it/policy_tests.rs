//! `weir test`.

use std::fs;

use crate::assert_has;
use crate::support::*;

const PER_KEY: &str = "api_keys: { keys: {} }\nlimits: { per-key: { key: api_key, rate: 2/min } }";

fn run(policy: &str, tests: &str) -> Output {
    Scratch::with(policy)
        .file("weir.test.yaml", tests)
        .run("test")
}

/// A file with one test that has these steps, the first on line 3.
fn one_test(steps: &[&str]) -> String {
    let steps = steps.iter().map(|step| format!("    - {{ {step} }}\n"));
    format!("- name: it\n  steps:\n{}", steps.collect::<String>())
}

#[track_caller]
fn passes(policy: &str, steps: &[&str]) {
    let output = run(policy, &one_test(steps));
    assert_eq!(output.code, 0, "{}{}", output.out, output.err);
    assert_has!(output.out, "1 passed, 0 failed");
}

#[test]
fn the_examples_tests_pass() {
    let files = ["api-plans", "llm-gateway", "login-json"]
        .map(|name| format!("{ROOT}/examples/{name}/weir.test.yaml"));
    let output = Scratch::new().run_with(&["test", &files[0], &files[1], &files[2]]);
    assert_eq!(
        (output.code, output.err.as_str()),
        (0, ""),
        "{}",
        output.out
    );
    assert_has!(output.out, "13 passed, 0 failed");
}

#[test]
fn the_manuals_test_passes() {
    let page = fs::read_to_string(format!("{ROOT}/docs/testing.md")).unwrap();
    let block = |start| {
        page.split(start)
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    };
    let files = Scratch::new()
        .file("weir.yaml", block("```yaml\n"))
        .file("weir.test.yaml", block("```yaml title=weir.test.yaml\n"));
    assert_has!(files.run("test").ok().out, "1 passed");
}

#[test]
fn a_failure_shows_its_line_and_the_explanation_and_later_tests_start_afresh() {
    let tests = one_test(&[
        "request: GET /a, api_key: acme, expect: allowed",
        "after: 1s, request: GET /b, api_key: acme, repeat: 3, expect: allowed",
    ]) + &one_test(&["request: GET /, api_key: acme, repeat: 2, expect: allowed"]);
    let output = run(PER_KEY, &tests);
    assert_eq!(output.code, 1);
    assert_has!(
        output.out,
        "expected `allowed`, but request 2 of 3 was refused by `per-key`",
        "weir.test.yaml:4:",
        "request: GET /b",
        "key acme",
        "limits, in order:",
        "1s into the test",
        "0 left",
        "refuses for 29 s",
        "1 passed, 1 failed"
    );
}

#[test]
fn each_expectation_fails_when_it_does_not_hold() {
    let policy = "limits:
  slow: { key: ip, rate: 1/min, routes: a }
  queue: { key: ip, rate: 1/s, wait: 5s, routes: b }
  trial: { key: ip, rate: 1/h, mode: shadow }
routes: [{ name: a, path: /a }, { name: b, path: /b }, { name: c, path: /c, deny: 451 }]";
    for (path, right, wrong, message) in [
        ("/a", "refused", "delayed", "was refused by `slow`"),
        (
            "/a",
            "{ refused: slow }",
            "{ refused: queue }",
            "a refusal by `queue`",
        ),
        (
            "/a",
            "{ retry_after: 1min }",
            "{ retry_after: 59s }",
            "got 1min",
        ),
        ("/a", "429", "200", "got 429"),
        ("/a", "{ route: a }", "{ route: b }", "took `a`"),
        ("/b", "delayed", "allowed", "was delayed by 1s"),
        (
            "/b",
            "{ shadow: trial }",
            "{ shadow: slow }",
            "no such refusal",
        ),
        (
            "/c",
            "{ outcome: denied, status: 451 }",
            "{ outcome: denied, status: 403 }",
            "got 451",
        ),
        ("/d", "no_route", "allowed", "no route matches"),
        ("/%zz%00", "invalid", "allowed", "was invalid"),
    ] {
        let first = format!("request: '{path}'");
        let [right, wrong] = [right, wrong].map(|expect| format!("{first}, expect: {expect}"));
        passes(policy, &[&first, &right]);
        let output = run(policy, &one_test(&[&first, &wrong]));
        assert_eq!(output.code, 1, "{wrong}");
        assert_has!(output.out, message);
    }
}

#[test]
fn a_config_needs_none_of_its_secrets_or_services() {
    let service = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = service.local_addr().unwrap();
    let config = r#"
listen: [{ address: "${T_LISTEN}", tls: { cert: missing.pem, key: missing.key } }, { address: "0.0.0.0:${T_PORT}", redirect_to_https: true }]
admin: { listen: "${T_ADMIN}", token: "${T_TOKEN}" }
secret: "${T_SECRET}"
state_dir: state
threads: "${T_THREADS}"
client_ip: { trusted_proxies: "${T_PROXIES}" }
redis: { url: "redis://:${T_PASSWORD}@SERVICE" }
upstreams:
  app: { servers: ["${T_APP}"], tls: { ca: missing.pem }, request_headers: { set: { Authorization: "Bearer ${T_VENDOR}" } } }
api_keys:
  file: missing.yaml
  keys: { ci: { sha256: "${T_HASH}", plan: pro }, cd: { sha256: "${T_OTHER_HASH}" } }
  verify: { url: "http://SERVICE/key", token: "${T_TOKEN}" }
jwt: { jwks: "http://SERVICE/jwks", issuer: "${T_ISSUER}", audience: "${T_AUDIENCE}", claims: { plan: tier, tenant: org } }
auth: { staff: { basic: missing.htpasswd }, sso: { forward: "http://SERVICE", user_header: X-User } }
limits:
  each: { key: { any: [api_key, user] }, rate: 1/h, plans: { pro: 2/h }, store: shared, missing: skip, except: { header.x-bypass: "${T_BYPASS}" } }
routes:
  - { path: /staff, auth: staff }
  - { path: /sso, auth: sso }
  - { host: "${T_DOMAIN}", deny: 403 }
  - { path: /*, require_auth: true }
"#;
    let tests = one_test(&[
        "request: /, api_key: ci, repeat: 2, expect: allowed",
        "request: /, api_key: ci, expect: { refused: each }",
        "request: /, api_key: ci, headers: { X-Bypass: '${T_BYPASS}' }, expect: allowed",
        "request: /, api_key: from-the-service, expect: allowed",
        "request: /, headers: { X-API-Key: unknown }, expect: 401",
        "request: /, user: pat, tenant: acme, plan: pro, repeat: 2, expect: allowed",
        "request: /, user: pat, plan: pro, expect: { refused: each }",
        "request: /staff, expect: 401",
        "request: /staff, user: sam, expect: allowed",
        "request: /staff, user: sam, expect: { refused: each }",
        "request: /sso, expect: 401",
        "request: /sso, user: kim, expect: allowed",
        "request: /sso, user: kim, expect: { refused: each }",
        "request: 'GET https://${T_DOMAIN}/', expect: denied",
    ]);
    let files = Scratch::new()
        .file("weir.yaml", config.replace("SERVICE", &address.to_string()))
        .file("weir.test.yaml", tests);
    let output = files.run("test");
    assert_eq!(output.code, 0, "{}{}", output.out, output.err);
    assert_has!(
        output.err,
        "missing.yaml is missing",
        "missing.htpasswd is missing"
    );
    service.set_nonblocking(true).unwrap();
    assert!(service.accept().is_err() && !files.path("state").exists());
    assert_has!(files.run("check").err, "T_SECRET is not set");
}

#[test]
fn a_variable_that_the_policy_needs_must_be_set() {
    let files = Scratch::with("limits: { l: { key: ip, rate: '${T_RATE}' } }").file(
        "weir.test.yaml",
        one_test(&[
            "request: /, repeat: 3, expect: allowed",
            "request: /, expect: refused",
        ]),
    );
    assert_has!(files.run("test").err, "T_RATE is not set");
    files.variable("T_RATE", "3/s").run("test").ok();
}

#[test]
fn a_test_agrees_with_the_running_gateway() {
    let policy = "limits:
  org: { key: json.org, rate: 2/h, missing: skip }
  missing: { key: ip, rate: 2/h, count_if: { status: 404 } }";
    let (weir, _backend) = serve(policy);
    let requests = [
        (1, "a", 200),
        (2, "a", 200),
        (3, "a", 200),
        (1, "b", 404),
        (1, "c", 404),
        (1, "d", 200),
        (2, "d", 200),
    ];
    let steps = requests.map(|(client, org, status)| {
        let request = post("/", format!(r#"{{"org":"{org}"}}"#))
            .header("Content-Type", "application/json")
            .header("X-Status", status);
        let got = weir.status(&request.client(client));
        let step = format!("request: POST /, ip: 10.0.{client}.1, body: {{ org: {org} }}");
        (got, format!("{step}, response: {status}, expect: {got}"))
    });
    assert_eq!(
        steps.each_ref().map(|step| step.0),
        [200, 200, 429, 404, 404, 429, 200]
    );
    passes(policy, &steps.each_ref().map(|step| step.1.as_str()));
}

#[test]
fn the_clock_follows_the_calendar_and_keys_expire() {
    let policy = format!(
        "api_keys: {{ keys: {{ acme: {{ sha256: {}, billing_day: 17, expires: 2024-02-01 }} }} }}
limits: {{ quota: {{ key: api_key, rate: 1/month }} }}\nroutes: [{{ require_auth: true }}]",
        sha256("raw")
    );
    passes(
        &policy,
        &[
            "request: /, api_key: acme, expect: allowed",
            "request: /, headers: { X-API-Key: raw }, expect: { retry_after: 16d }",
            "after: 16d",
            "request: /, api_key: acme, expect: allowed",
            "after: 15d, request: /, api_key: acme, expect: unauthenticated",
        ],
    );
}

#[test]
fn hosts_ports_proxies_slots_and_challenges_are_as_in_the_gateway() {
    passes(
        "upstreams: { app: { servers: 'http://127.0.0.1:1', max_in_flight: 1, wait: 2s } }
limits: { each: { key: ip, rate: 1/h, routes: counted } }
routes:
  - { host: a.test, port: 8443, respond: 204 }
  - { path: /guarded, challenge: always }
  - { name: counted, path: /counted, respond: 200 }
  - { path: /* }",
        &[
            "request: 'GET https://a.test:8443', expect: 204",
            "request: 'GET https://a.test/', expect: 200",
            "request: /guarded, headers: { Accept: text/html }, expect: challenged",
            "request: /guarded, expect: denied",
            "request: /counted, ip: 127.0.0.1, headers: { X-Forwarded-For: '10.0.0.{{n}}' }, repeat: 3, expect: allowed",
            "request: /counted, ip: 10.0.0.2, expect: refused",
            "request: /, response: { takes: 1s }, expect: allowed",
            "request: /, response: { takes: 1min }, expect: delayed",
            "after: 2s, request: /, expect: shed",
        ],
    );
}

#[test]
fn a_body_that_is_a_map_is_sent_as_json() {
    let policy = "limits: { l: { key: json.id, rate: 10/h, unit: cost } }
routes: [{ cost: { estimate: 1, from: json.cost } }]";
    passes(
        policy,
        &[
            "request: /, body: { id: 007 }, response: { body: { cost: 10 } }, expect: allowed",
            r#"request: /, body: '{"id": "007"}', expect: refused"#,
            "request: /, body: { id: 7 }, response: { body: { cost: ten } }, repeat: 10, expect: allowed",
            r#"request: /, body: '{"id": 7}', expect: refused"#,
        ],
    );
}

#[test]
fn a_mistake_in_a_test_file_is_an_error_with_its_line() {
    for (step, message) in [
        ("request: /, expct: allowed", "unknown field `expct`"),
        ("request: /, expect: alowed", "`allowed`"),
        (
            "request: /, expect: { refused: per-kye }",
            "no limit named `per-kye`",
        ),
        ("request: /, expect: {}", "checks nothing"),
        ("request: GET search, expect: 200", "write the request as"),
        ("request: GET /a b, expect: 200", "write the request as"),
        (
            "request: /, ip: '10.0.0.{{n}}', repeat: 300, expect: 200",
            "`10.0.0.300` is not an address",
        ),
        (
            "request: /, repeat: 0, expect: 200",
            "a whole number from 1",
        ),
        ("request: /, every: 1s, expect: 200", "without `repeat`"),
        ("request: /, after: 5, expect: 200", "not a duration"),
        ("request: /, plan: pro, expect: 200", "add `api_key`"),
        ("request: /, user: pat, expect: 200", "no users"),
        ("request: /, response: 99, expect: 200", "from 200 to 599"),
        ("after: 1s, expect: allowed", "without `request`"),
    ] {
        let output = run(PER_KEY, &one_test(&[step]));
        assert_eq!((output.code, output.out.as_str()), (1, ""), "{step}");
        assert_has!(output.err, message, "weir.test.yaml:3:");
        assert!(!output.err.contains("this test checks nothing"), "{step}");
    }
    for (tests, message) in [
        (one_test(&["request: /"]), "checks nothing"),
        (
            one_test(&["request: /, repeat: 9999, every: 366d, expect: 200"]),
            "past the year",
        ),
        ("[]".to_owned(), "empty"),
        (String::new(), "empty"),
    ] {
        assert_has!(run(PER_KEY, &tests).err, message);
    }
    assert_has!(
        Scratch::with(PER_KEY).run("test").err,
        "cannot read",
        "weir.test.yaml"
    );
}
