//! The access log.

use serde_json::{Value, json};

use crate::support::*;

fn lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn by_default_only_refusals_are_logged_and_without_secrets() {
    let (weir, _) = serve(&format!(
        "api_keys: {{ keys: {{ acme: {{ sha256: '{}' }} }} }}\nlimits: {{ per-key: {{ key: api_key, rate: 1/h }} }}",
        sha256("hunter2")
    ));
    let request = get("/a\"b\u{9b}?password=hunter2")
        .key("hunter2")
        .header("Host", "api.test:80")
        .client(1);
    let id = [(); 2].map(|()| weir.send(&request))[1].json()["request_id"].clone();
    let text = weir.stop(Signal::SIGTERM).read("stdout");
    let [line] = &lines(&text)[..] else {
        panic!("{text}")
    };
    assert_eq!(
        *line,
        json!({
            "time": line["time"], "request_id": id, "ip": "10.0.1.1", "method": "GET", "host": "api.test", "path": "/a\"b\u{9b}", "api_key": "acme",
            "protocol": "HTTP/1.1", "tenant": "acme", "bytes": line["bytes"],
            "status": 429, "duration_ms": line["duration_ms"], "route": "default", "outcome": "refused", "limit": "per-key",
        })
    );
    assert!(text.is_ascii() && !text.contains("hunter2"));
}

#[test]
fn a_flood_is_sampled_and_the_lines_say_how_many_are_missing() {
    let (weir, _) = serve("limits: { l: { key: ip, rate: 1/h } }");
    let mut connection = Connection::open(weir.address);
    for _ in 0..10 {
        connection.write(get("/").bytes().repeat(200));
        (0..200).for_each(|_| drop(connection.message().unwrap()));
    }
    // The first line of a later second tells of the refusals that had no line.
    let mut refused = 1_999;
    let told = |line: &Value| 1 + line["unlogged"].as_u64().unwrap_or(0);
    let logged = eventually("every refusal is accounted for", || {
        let text = weir.files.read("stdout");
        let logged = lines(&text[..text.rfind('\n').unwrap_or(0)]);
        let last = logged.last().map(|line| line["path"].clone());
        if let Some(number) = last.and_then(|path| path.as_str()?[1..].parse::<u64>().ok()) {
            assert_eq!(logged.iter().map(told).sum::<u64>(), number);
            return Some(logged);
        }
        refused += 1;
        weir.send(&get(&format!("/{refused}")));
        None
    });
    assert!(logged.len() < 2_000);
}

#[test]
fn the_file_can_be_rotated() {
    let (weir, _) = serve("log: { access: all, file: access.log }");
    for (path, rotated) in [("/old", "access.log.1"), ("/new", "access.log.2")] {
        weir.send(&get(path));
        until("the line is written", || {
            weir.files.read("access.log").ends_with('\n')
        });
        std::fs::rename(weir.files.path("access.log"), weir.files.path(rotated)).unwrap();
        assert_eq!(lines(&weir.files.read(rotated))[0]["path"], path);
    }
}

#[test]
fn a_full_or_stalled_disk_drops_lines_and_not_requests() {
    let dropped = "weir_access_log_dropped_total";
    let (weir, _) = serve("log: { access: all, file: /dev/full }");
    assert_eq!(weir.admitted(&get("/"), 10), 10);
    weir.await_metric(dropped, 10);

    // Standard output is a pipe that nobody reads.
    let files = Scratch::with("log: { access: all }\nroutes: [{ deny: 403 }]");
    let command = files.shell("mkfifo pipe; exec \"$0\" run 1<>pipe");
    let weir = files.launch(command);
    let mut connection = Connection::open(weir.address);
    assert!((0..8_000).all(|_| connection.send(&get(&format!("/{:x<2000}", ""))).status == 403));
    assert!(weir.metric(dropped) > 0);
}

#[test]
fn a_valid_traceparent_gives_the_trace_id() {
    const TRACE: &str = "7d1c0e5a9b3f4c2d8e6a1b0c9d8e7f60";
    const PARENT: &str = "1a2b3c4d5e6f7081";
    let valid = format!("00-{TRACE}-{PARENT}-01");
    let cases = [
        (vec![valid.clone()], true),
        (vec![format!("01-{TRACE}-{PARENT}-00-later")], true),
        (vec![], false),
        (vec![valid.clone(), valid.clone()], false),
        (vec![valid.to_uppercase()], false),
        (vec![format!("{valid}-more")], false),
        (vec![format!("ff-{TRACE}-{PARENT}-01")], false),
        (vec![format!("00-{:032}-{PARENT}-01", 0)], false),
        (vec![format!("00-{TRACE}-{:016}-01", 0)], false),
        (vec![format!("00-{TRACE}0-{PARENT}-01")], false),
        (vec![format!("00-{TRACE}-{PARENT}")], false),
    ];
    // Each case is sent once to be forwarded, and once to be refused.
    let (weir, _backend) = serve(&format!(
        "log: {{ access: all }}\nlimits: {{ l: {{ key: ip, rate: {}/h }} }}",
        cases.len()
    ));
    for (number, (values, _)) in cases.iter().chain(&cases).enumerate() {
        let add = |request: Request, value| request.header("traceparent", value);
        weir.send(&values.iter().fold(get(&format!("/{number}")), add));
    }
    let lines = lines(&weir.stop(Signal::SIGTERM).read("stdout"));
    assert_eq!(lines.len(), 2 * cases.len());
    for line in lines {
        let number: usize = line["path"].as_str().unwrap()[1..].parse().unwrap();
        let (values, is_valid) = &cases[number % cases.len()];
        assert_eq!(
            line["trace_id"].as_str(),
            is_valid.then_some(TRACE),
            "{values:?}"
        );
    }
}

#[test]
fn a_grpc_calls_status_is_logged_whether_it_is_the_servers_or_weirs() {
    let (server, _running) = Http2::echo_server();
    let (weir, _) = serve(&format!(
        "log: {{ access: all }}\nupstreams: {{ app: 'h2c://{server}' }}\nlimits: {{ l: {{ key: ip, rate: 2/h }} }}"
    ));
    let client = Http2::open(weir.address, None);
    let call = |path| post(path, "message").header("content-type", "application/grpc");
    client.send(&post("/plain", "no call"));
    client.send(&call("/served"));
    client.send(&call("/refused"));
    let lines = eventually("all are logged", || {
        let text = weir.files.read("stdout");
        (text.matches('\n').count() == 3).then(|| lines(&text))
    });
    let statuses = ["/plain", "/served", "/refused"].map(|path| {
        let line = lines.iter().find(|line| line["path"] == path).unwrap();
        line["grpc_status"].as_u64()
    });
    assert_eq!(statuses, [None, Some(0), Some(8)]);
}
