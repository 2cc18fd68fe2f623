//! A disk or a log that fails is shown, and stops no traffic. Neither do reloads, however many.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::assert_has;
use crate::support::*;

#[test]
fn a_log_that_nobody_reads_is_dropped_counted_and_shown() {
    let (backend, port, admin) = (Backend::start(), free_port(), free_port());
    let policy = format!("listen: 127.0.0.1:{port}\nadmin: {{ listen: '127.0.0.1:{admin}' }}");
    let files = Scratch::new().file("weir.yaml", Scratch::config(&backend.url(), &policy));
    let mut process = Process::spawn(files.shell("exec \"$0\" run").stderr(Stdio::piped()));
    let mut log = BufReader::new(process.0.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert!(log.any(|line| line.contains("is ready")));

    let [public, admin] =
        [port, admin].map(|port| std::net::SocketAddr::from(([127, 0, 0, 1], port)));
    let order = serde_json::json!({ "ip": "192.0.2.1", "for": "1h", "reason": "x".repeat(500) })
        .to_string();
    for _ in 0..800 {
        assert_eq!(post("/v1/block", &order).to(admin).status, 200);
    }
    assert_eq!(get("/").to(public).status, 200);
    assert_has!(
        files.run("status").ok().out,
        "nothing is reading the log",
        "lines of the log could not be written"
    );
    assert!(
        !get("/metrics")
            .to(admin)
            .text()
            .contains("\nweir_log_dropped_total 0\n")
    );

    process.signal(Signal::SIGTERM);
    assert!(eventually("it exits", || process.0.try_wait().unwrap()).success());
}

#[test]
fn a_disk_that_fails_shows_in_the_status_and_in_the_exit_code() {
    let (mut weir, _) = serve("state_dir: state\nlog: { access: all, file: /dev/full }");
    std::fs::create_dir(weir.files.path("state/state.new")).unwrap();
    assert_eq!(weir.status(&get("/")), 200);
    until("both are shown", || {
        weir.api("status")["problems"].as_array().unwrap().len() == 2
    });
    assert_has!(
        weir.ctl("status").out,
        "cannot save counts in state",
        "1 line of the access log"
    );
    weir.process.signal(Signal::SIGTERM);
    assert_eq!(weir.exit().code(), Some(1));
    assert_has!(weir.log(), "error: cannot save counts in state");
}

#[test]
fn a_long_stream_keeps_its_slot_through_reloads_and_is_recorded_at_its_end() {
    let limits = |slots| {
        format!("log: {{ access: all }}\nlimits: {{ l: {{ key: global, concurrency: {slots} }} }}")
    };
    let redis = Redis::start("save ''", &[]);
    for store in [String::new(), crate::redis::sharing(&redis.url(), "")] {
        let (weir, backend) = serve(&format!("{store}\n{}", limits(2)));
        let mut stream = Connection::open(weir.address);
        stream.write(get("/").header("X-Do", "stream").bytes());
        // Its decision is counted when it lets go of its config.
        weir.await_metric("weir_decisions_total{limit=\"l\",outcome=\"allowed\"}", 1);
        weir.reload(&format!("{store}\n{}", limits(1)));
        assert_eq!(weir.status(&get("/")), 429);

        backend.release();
        assert_eq!(
            stream.message().unwrap().text(),
            "data: first\n\ndata: last\n\n"
        );
        assert_eq!(weir.status(&get("/")), 200);
        weir.await_metric(
            "weir_requests_total{outcome=\"allowed\",route=\"default\"}",
            2,
        );
        let line = eventually("it is logged", || {
            let mut lines = weir
                .files
                .read("stdout")
                .lines()
                .flat_map(serde_json::from_str)
                .collect::<Vec<serde_json::Value>>()
                .into_iter();
            lines.find(|line| line["status"] == 200)
        });
        assert!(line["duration_ms"].as_f64().unwrap() >= 1_000.0);
    }
}

#[test]
fn lockouts_are_listed_among_any_number_of_refused_keys() {
    let (weir, _) = serve("limits: { l: { key: ip, rate: 1/h, lockout: 1h } }");
    for client in 0..250 {
        assert_eq!(weir.admitted(&get("/").client(client), 2), 1);
    }
    for client in 3..250 {
        post("/v1/reset", format!(r#"{{"ip":"10.0.{client}.1"}}"#)).to(weir.admin());
    }
    assert_eq!(weir.api("blocks")["lockouts"].as_array().unwrap().len(), 3);
}

#[test]
fn customers_and_plans_may_be_named_in_any_script() {
    let (weir, backend) = serve(&format!(
        "api_keys: {{ keys: {{ Müller: {{ sha256: '{}', tenant: 東京, plan: größer }} }} }}
limits: {{ l: {{ key: tenant, rate: 1/h, plans: {{ größer: 2/h }} }} }}",
        sha256("k")
    ));
    assert_eq!(weir.admitted(&get("/").key("k"), 3), 2);
    assert_eq!(backend.last().header("x-api-key-id"), Some("Müller"));
    assert_has!(weir.ctl("why --tenant 東京").ok().out, "東京", "refusing");
    assert_has!(weir.files.run("keygen Müller").ok().out, "Müller: {");
}
