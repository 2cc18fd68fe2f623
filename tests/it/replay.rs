//! `weir replay`.

use std::io::Write;

use serde_json::{Value, json};

use crate::assert_has;
use crate::support::*;

/// JSON lines from one address, unless a line has its own.
fn log(lines: impl IntoIterator<Item = Value>) -> String {
    let with_address = |mut line: Value| {
        line.as_object_mut()
            .unwrap()
            .entry("ip")
            .or_insert("192.0.2.1".into());
        format!("{line}\n")
    };
    lines.into_iter().map(with_address).collect()
}

fn decisions(policy: &str, log: &str) -> Vec<Value> {
    let printed = Scratch::with(policy)
        .file("log", log)
        .run("replay --decisions log")
        .ok()
        .out;
    printed
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn column(decisions: &[Value], name: &str) -> Value {
    decisions
        .iter()
        .map(|decision| decision[name].clone())
        .collect()
}

#[test]
fn decisions_are_made_in_order_of_time_and_printed_in_order_of_line() {
    let lines = log([
        json!({ "time": 10 }),
        json!({ "time": "1970-01-01T01:00:00+01:00" }),
        json!({ "time": 5.0004 }),
        json!({ "time": 99, "cost": 2 }),
    ]);
    assert_eq!(
        decisions(
            "limits: { one: { key: ip, rate: 1/10s, unit: cost } }",
            &lines
        ),
        [
            json!({ "line": 1, "outcome": "allowed", "limit": null, "retry_after_ms": 0, "delay_ms": 0, "remaining": 0 }),
            json!({ "line": 2, "outcome": "allowed", "limit": null, "retry_after_ms": 0, "delay_ms": 0, "remaining": 0 }),
            json!({ "line": 3, "outcome": "refused", "limit": "one", "retry_after_ms": 5_000, "delay_ms": 0, "remaining": 0 }),
            json!({ "line": 4, "outcome": "refused", "limit": "one", "retry_after_ms": null, "delay_ms": 0, "remaining": 1 }),
        ]
    );
}

#[test]
fn waits_slots_and_answers_run_on_the_logs_clock() {
    let paced = decisions(
        "limits: { pace: { key: ip, rate: 2/s, burst: 1, wait: 1s } }",
        &log(vec![json!({ "time": 0 }); 4]),
    );
    assert_eq!(
        column(&paced, "outcome"),
        json!(["allowed", "delayed", "delayed", "refused"])
    );
    assert_eq!(
        (column(&paced, "delay_ms"), &paced[3]["retry_after_ms"]),
        (json!([0, 500, 1_000, 0]), &json!(1_500))
    );

    let slots = decisions(
        "limits: { slots: { key: ip, concurrency: 1, wait: 500ms } }",
        &log(vec![json!({ "time": 0, "duration_ms": 300 }); 3]),
    );
    assert_eq!(
        (column(&slots, "delay_ms"), &slots[2]["outcome"]),
        (json!([0, 300, 500]), &json!("refused"))
    );

    let attempts = [200, 401, 401, 401].into_iter().zip(0..).map(|(status, time)| json!({ "time": time, "method": "POST", "account": "Pat", "status": status, "ip": format!("192.0.2.{time}") }));
    let login = "routes: [{ name: in, methods: POST, login: { account: form.user, success: { status: 200 }, per_account: 2/h } }]";
    assert_eq!(
        column(&decisions(login, &log(attempts)), "limit"),
        json!([null, null, null, "in.per_account"])
    );
}

#[test]
fn every_format_is_read_and_every_line_accounted_for() {
    let combined = r#"192.0.2.1 - - [05/Jan/2026:10:00:00 +0000] "POST //xmlrpc.php HTTP/1.1" 200 5 "-" "a \"quoted\" bot"
192.0.2.1 - pat [05/Jan/2026:11:00:01 +0100] "POST /xmlrpc.php?x HTTP/1.0" 200 -
192.0.2.9 - - [05/Jan/2026:10:00:02 +0000] "\x16\x03\x01" 400 5 "-" "-"

example.test:443 192.0.2.2 - - [05/Jan/2026:10:00:02 +0000] "GET /a/../b HTTP/2.0" 400 5 "-" "-"
192.0.2.1 - - [05/Jan/2026:10:00:03 +0000] "GET /cut"#;
    let caddy = json!({ "ts": 1_767_607_204.5, "duration": 0.5, "status": 200, "request": { "remote_ip": "10.0.0.1", "client_ip": "192.0.2.1", "method": "POST", "uri": "/XMLRPC.php" } });
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped
        .write_all(format!("\u{feff}{}", combined.replace('\n', "\r\n")).as_bytes())
        .unwrap();
    let policy = "limits:
  xmlrpc: { key: ip, rate: 1/h, routes: xmlrpc }
  sessions: { key: cookie.sid, rate: 1/h }
  bots: { key: global, rate: 1/h, when: { header.User-Agent: '*\"quoted\" bot' } }
routes: [{ name: xmlrpc, path: /xmlrpc.php }, { name: rest }]";
    let files = Scratch::with(policy)
        .file("old.gz", zipped.finish().unwrap())
        .file("caddy", caddy.to_string());
    let report = Scratch::output(&mut files.shell("\"$0\" replay --json - old.gz < caddy"))
        .ok()
        .json();
    assert_eq!(
        ["requests", "allowed", "refused", "skipped"].map(|name| report[name].clone()),
        [4, 1, 3, 3]
    );
    assert_eq!(
        (&report["turned_away"], &report["limits"][0]["requests"]),
        (&json!({ "invalid": 1 }), &json!(1))
    );
    assert_eq!(
        report["limits"][1]["hardest_hit"],
        json!([{ "client": "192.0.2.1", "requests": 3, "refused": 2, "peak_per_second": 1, "peak_per_period": 3 }])
    );
    assert_eq!(
        report["not_judged"][1],
        json!({ "kind": "limit", "name": "sessions", "missing": ["cookie.sid"], "left_out": true })
    );
    assert_has!(
        files.run("replay old.gz").ok().out,
        "refuses 1 of 2 requests",
        "old.gz:3: it holds no HTTP request",
        "old.gz:6: it is cut short",
        "limit sessions  left out"
    );
}

#[test]
fn against_shows_who_fares_differently() {
    let lines = (0..10).map(
        |time| json!({ "time": time, "api_key": if time < 6 { "busy\u{1b}[2J" } else { "calm" } }),
    );
    let files = Scratch::with("limits: { a: { key: api_key, rate: 5/h } }").file("log", log(lines));
    files.write("next.yaml", files.read("weir.yaml").replace("5/h", "3/h"));
    let against = &files
        .run("replay --json --against next.yaml log")
        .ok()
        .json()["against"];
    assert_eq!(
        [
            &against["refused"],
            &against["newly_refused"],
            &against["newly_allowed"],
            &against["clients"][1]["newly_refused"]
        ],
        [4, 3, 0, 1]
    );
    assert_has!(
        files.run("replay --against next.yaml log").ok().out,
        "4 refused instead of 1",
        "busy\\u{1b}[2J"
    );
}

#[test]
fn a_log_with_no_request_is_an_error_that_names_the_formats() {
    for (content, cause) in [
        ("", "Caddy"),
        ("{\"time\":1,\"ip\":\"::1\"}\r{}", "carriage return"),
        ("time,ip\n1,192.0.2.1\n", "Combined"),
        (r#"{"time":1767607204000,"ip":"::1"}"#, "not of seconds"),
        (&"x".repeat(2 << 20), "over 1 MiB"),
    ] {
        let output = Scratch::with("").file("log", content).run("replay log");
        assert_eq!((output.code, output.out.as_str()), (1, ""));
        assert_has!(output.err, cause);
    }
}

#[test]
fn weirs_own_log_replays_to_the_same_decisions() {
    let (weir, _) = serve(&format!(
        "log: {{ access: all, file: access.log }}
api_keys: {{ keys: {{ a: {{ sha256: '{}', plan: pro }} }} }}
limits:
  per-ip: {{ key: ip, rate: 1/35ms, burst: 2 }}
  budget: {{ key: api_key, rate: 9/200ms, algorithm: sliding_window, unit: cost, plans: {{ pro: 12/200ms }} }}
routes: [{{ path: /dear, cost: 3 }}, {{ path: /* }}]",
        sha256("a")
    ));
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..150 {
        weir.send(
            &get(random.choice(["/dear", "/"]).unwrap())
                .client(random.usize(..2))
                .key(random.choice(["a", "b"]).unwrap()),
        );
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let files = weir.stop(Signal::SIGTERM);
    let lines = |text: String| {
        text.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Value>>()
    };
    let (logged, replayed) = (
        lines(files.read("access.log")),
        lines(files.run("replay --decisions access.log").ok().out),
    );
    assert_eq!(
        (
            logged.len(),
            column(&logged, "outcome"),
            column(&logged, "limit")
        ),
        (
            150,
            column(&replayed, "outcome"),
            column(&replayed, "limit")
        )
    );
    assert!(logged.iter().any(|line| line["outcome"] == "refused"));
}

#[test]
fn challenge_always_is_judged_only_by_a_log_that_has_classes() {
    let policy = "routes: [{ name: search, path: /search, challenge: always }, { name: rest }]";
    let with_classes = log([
        json!({ "time": 0, "path": "/search", "class": "stranger" }),
        json!({ "time": 1, "path": "/search", "class": "new", "visitor": "00000000000000ab" }),
        json!({ "time": 2, "path": "/", "class": "stranger" }),
    ]);
    assert_eq!(
        column(&decisions(policy, &with_classes), "outcome"),
        json!(["refused", "allowed", "allowed"])
    );
    let files = Scratch::with(policy)
        .file("classes", with_classes)
        .file("plain", log([json!({ "time": 0, "path": "/search" })]));
    let report = files.run("replay --json classes").ok().json();
    assert_eq!(
        (&report["turned_away"], &report["not_judged"]),
        (&json!({ "stranger": 1 }), &json!([]))
    );

    assert_eq!(files.run("replay --json plain").ok().json()["refused"], 0);
    assert_has!(
        files.run("replay plain").ok().out,
        "route search",
        "`challenge: always`"
    );
    assert_has!(
        files.run("replay --decisions plain").ok().err,
        "cannot judge `challenge: always` on `search`"
    );
}

#[test]
fn slow_requests_in_a_log_are_not_taken_for_an_overload() {
    let lines = (0..3_000).map(|number| {
        let duration_ms = if number < 1_000 {
            10
        } else {
            [10, 300, 30_000][number % 3]
        };
        json!({ "time": number as f64 / 4.0, "status": 200, "duration_ms": duration_ms })
    });
    let files = Scratch::with("upstreams: { app: { servers: BACKEND, max_in_flight: auto } }")
        .file("log", log(lines));
    let report = files.run("replay --json log").ok().json();
    assert_eq!([&report["refused"], &report["delayed"]], [0, 0]);
    assert_has!(
        files.run("replay log").ok().out,
        "upstream app",
        "`max_in_flight: auto`"
    );
}

#[test]
fn a_line_is_an_attempt_only_if_the_log_shows_that_the_logins_condition_holds() {
    let refusals = |when: &str, line: Value| {
        let policy = format!(
            "routes: [{{ name: in, methods: POST, login: {{ when: {{ {when} }}, account: form.u, success: {{ status: 302 }}, per_ip: 2/h }} }}]"
        );
        let lines = (0..5).map(|time| {
            let mut line = line.clone();
            line["time"] = time.into();
            line
        });
        let decisions = decisions(&policy, &log(lines));
        let refused = decisions.iter().filter(|one| one["limit"] == "in.per_ip");
        refused.count()
    };
    let posted = |path: &str| json!({ "method": "POST", "path": path, "status": 200 });
    assert_eq!(refusals("form.u: '*'", posted("/")), 0);
    assert_eq!(refusals("query.do: login", posted("/?do=edit")), 0);
    assert_eq!(refusals("query.do: login", posted("/?do=login")), 3);
    let mut judged = posted("/");
    judged["login"] = "failure".into();
    assert_eq!(refusals("form.u: '*'", judged), 3);

    let two = "routes:
  - { name: code, methods: POST, login: { when: { form.code: '*' }, account: form.u, success: { status: 302 } } }
  - { name: in, methods: POST, login: { when: { query.do: login }, account: form.u, success: { status: 302 }, per_ip: 1/h } }";
    let lines = [0, 1]
        .map(|time| json!({ "time": time, "method": "POST", "path": "/?do=login", "status": 200 }));
    assert_eq!(
        column(&decisions(two, &log(lines)), "limit"),
        json!([null, "in.per_ip"])
    );
}
