//! Logs as people have them.

use serde_json::{Value, json};

use crate::assert_has;
use crate::support::*;

/// In each, 192.0.2.7 posts to `/login?x=1` at 10:00:00 UTC, and gets 401.
const LINES: [&str; 17] = [
    r#"192.0.2.7 - - [05/Jan/2026:10:00:00 +0000] "POST /login?x=1 HTTP/1.1" 401 5 "-" "curl/8""#,
    r#"10.0.0.9 - - [05/Jan/2026:11:00:00 +0100] "POST /login?x=1 HTTP/1.1" 401 5 "-" "curl/8" "203.0.113.1, 192.0.2.7""#,
    r#"{"ClientAddr":"192.0.2.7:5000","ClientHost":"192.0.2.7","DownstreamStatus":401,"Duration":2000000000,"RequestMethod":"POST","RequestPath":"/login?x=1","StartUTC":"2026-01-05T10:00:00.000000001Z","level":"info","msg":"","time":"2026-01-05T10:00:02Z"}"#,
    r#"{"time_local":"05/Jan/2026:10:00:02 +0000","remote_addr":"192.0.2.7","request":"POST /login?x=1 HTTP/1.1","status":"401","request_time":"2.000"}"#,
    r#"{"time":"2026-01-05T10:00:00+00:00","ip":"192.0.2.7","method":"POST","uri":"/login","args":"x=1","status":401}"#,
    r#"192.0.2.7:33317 [05/Jan/2026:10:00:00.000] web~ app/one 0/0/1/2/3 401 275 - - ---- 1/1/1/1/0 0/0 {a.test} "POST https://a.test/login?x=1 HTTP/2.0""#,
    r#"h2 2026-01-05T10:00:01.000000Z app/lb/50dc 192.0.2.7:2817 10.0.0.1:80 0.000 1.000 0.000 401 401 34 366 "POST https://a.test:443/login?x=1 HTTP/2.0" "curl/8" - - arn "Root=1" "-" "-" 0"#,
    r#"{"ClientIP":"192.0.2.7","ClientRequestMethod":"POST","ClientRequestURI":"/login?x=1","EdgeResponseStatus":401,"EdgeStartTimestamp":1767607200000000000}"#,
    "#Fields: date time s-ip cs-method cs-uri-stem cs-uri-query c-ip cs(User-Agent) sc-status time-taken\n2026-01-05 10:00:01 10.0.0.1 POST /login x=1 192.0.2.7 curl/8+(x) 401 1000",
    r#"{"level":"error","ts":1767607200,"logger":"http.log.error","request":{"remote_ip":"192.0.2.7","method":"POST","uri":"/login?x=1"},"status":401}
{"level":"info","ts":1767607200,"logger":"http.log.access","request":{"remote_ip":"192.0.2.7","method":"POST","uri":"/login?x=1"},"status":401}"#,
    r#"192.0.2.7 - pat [2026-01-05T10:00:00+00:00] "POST /login?x=1 HTTP/1.1" 401 5 "-" "curl/8""#,
    r#"{"date":"2026-01-05","time":"10:00:02","x-edge-location":"FRA56-P1","c-ip":"192.0.2.7","cs-method":"POST","cs(Host)":"d1.cloudfront.net","cs-uri-stem":"/login","sc-status":"401","cs(User-Agent)":"curl/8%20(x)","cs-uri-query":"x=1","time-taken":"2.000","x-forwarded-for":"-"}"#,
    r#"{"timestamp(ms)":"1767607200000","c-ip":"192.0.2.7","cs-method":"POST","cs-uri-stem":"/login","sc-status":"401","cs-uri-query":"x=1"}"#,
    r#"[2026-01-05T10:00:00.310Z] "POST /login?x=1 HTTP/2" 401 - 154 0 226 100 "203.0.113.1,192.0.2.7" "curl/8 (x)" "cc21d9b0" "a.test" "10.0.2.1:80""#,
    r#"[2026-01-05T10:00:00.310Z] "POST /login?x=1 HTTP/1.1" 401 UAEX via_upstream - "-" 0 135 4 - "-" "curl/8" "84961386" "a.test" "10.44.1.27:80" outbound|80||app 10.44.1.23:37652 10.0.45.184:80 192.0.2.7:46520 - default"#,
    r#"{"start_time":"2026-01-05T10:00:00.310Z","method":"POST","path":"/login?x=1","response_code":401,"response_flags":"-","duration":226,"x_forwarded_for":"192.0.2.7"}"#,
    "2026/01/05 10:00:00.500\tINFO\thttp.log.access.log0\thandled request\t{\"request\": {\"remote_ip\": \"192.0.2.7\", \"method\": \"POST\", \"uri\": \"/login?x=1\"}, \"status\": 401}",
];

const POLICY: &str = "client_ip: { trusted_proxies: 10.0.0.0/8 }
limits: { l: { key: [ip, method, query.x], rate: 5/h, when: { path: /login }, count_if: { status: 401 } } }";

fn report(files: &Scratch, flags: &[&str]) -> Value {
    let script = format!("\"$0\" replay --json {} log", flags.join(" "));
    serde_json::from_str(&Scratch::output(&mut files.shell(&script)).ok().out).unwrap()
}

#[track_caller]
fn assert_is_the_request(report: &Value, log: &str) {
    let client = &report["limits"][0]["busiest"][0]["client"];
    assert_eq!(
        json!([report["requests"], report["from"], client]),
        json!([1, "2026-01-05T10:00:00Z", "192.0.2.7 + POST + 1"]),
        "{log}"
    );
}

#[test]
fn every_format_is_read_behind_every_prefix() {
    let wrappings: [fn(&str) -> String; 7] = [
        |line| line.to_owned(),
        |line| format!("2026-01-06T00:00:00.1Z stdout F {line}"),
        |line| format!("Jan  6 00:00:00 10.1.1.1 proxy[7]: {line}"),
        |line| format!("<134>1 2026-01-06T00:00:00Z 10.1.1.1 proxy - - - {line}"),
        |line| format!("web-1  | {line}"),
        |line| format!("2026-01-06T00:00:00.1Z {line}"),
        |line| {
            json!({ "log": format!("{line}\n"), "stream": "stdout", "time": "2026-01-06T00:00:00Z" }).to_string()
        },
    ];
    let files = Scratch::with(POLICY);
    for lines in LINES {
        for wrap in wrappings {
            let log: String = lines.lines().map(|line| wrap(line) + "\r\n").collect();
            files.write("log", &log);
            assert_is_the_request(&report(&files, &[]), &log);
        }
    }
}

#[test]
fn a_log_that_cannot_be_read_names_its_line_and_the_flag_that_reads_it() {
    let log = "\npod/a 1767607200.000|192.0.2.7|POST|\"/login?x=1\"|401|a \\x22b\\x22\n";
    let files = Scratch::with(POLICY).file("log", log);
    assert_has!(
        files.run("replay log").err,
        "line 2",
        "pod/a",
        "--log-format"
    );
    for format in [
        r#"'$msec|$remote_addr|$request_method|"$uri$is_args$args"|$status|$other'"#,
        r#"'$msec|$remote_addr|$request_method|"$request_uri"|${status}|$http_user_agent'"#,
        r#""log_format own '\$msec|\$remote_addr|\$request_method' '|\"\$request_uri\"|\$status|\$other';""#,
    ] {
        assert_is_the_request(&report(&files, &["--log-format", format]), log);
    }
    assert_has!(
        files.run("replay --log-format $status log").err,
        "$remote_addr"
    );
}

#[test]
fn peaks_leave_out_what_the_limit_does_not_count() {
    let log = [LINES[0].replace(" 401 ", " 200 ").as_str(); 3].join("\n") + "\n" + LINES[0];
    let report = report(&Scratch::with(POLICY).file("log", log), &[]);
    assert_eq!(report["limits"][0]["busiest"][0]["peak_per_period"], 1);
}

#[test]
fn caddys_times_and_durations_are_read_in_every_notation() {
    let request = json!({ "remote_ip": "192.0.2.7", "method": "POST", "uri": "/login?x=1" });
    let times = [
        json!(1_767_607_262.5),
        json!(1_767_607_262_500.25),
        json!(1_767_607_262_500_000_000_u64),
        json!("2026-01-05T11:01:02.500+0100"),
        json!("2026-01-05T10:01:02Z"),
        json!("2026/01/05 10:01:02"),
        json!("2026/01/05 10:01:02.500000001"),
        json!("05/Jan/2026:10:01:02 +0000"),
    ];
    let files = Scratch::with(POLICY);
    let durations = [
        json!(62.0),
        json!(62_000_000_000_u64),
        json!("1m2s"),
        json!("61999999.5µs"),
    ];
    for (time, duration) in times.iter().zip(durations.iter().cycle()) {
        let logger = "http.log.access.log0";
        let mut logs = ["ts", "time"]
            .map(|key| json!({ key: time, "logger": logger, "request": request, "duration": duration, "status": 401 }).to_string())
            .to_vec();
        let members = json!({ "request": request, "duration": duration, "status": 401 });
        let bare_time = time.to_string().replace('"', "");
        logs.push(format!(
            "{bare_time}\t\x1b[34mINFO\x1b[0m\t{logger}\thandled request\t{members}"
        ));
        for log in logs {
            files.write("log", &log);
            assert_is_the_request(&report(&files, &[]), &log);
        }
    }
}

#[test]
fn a_request_that_got_no_response_is_still_a_request() {
    let log =
        ["-", "000", "009"].map(|status| LINES[0].replace(" 401 5 ", &format!(" {status} - ")));
    let files = Scratch::with("limits: { l: { key: ip, rate: 1/h } }").file("log", log.join("\n"));
    let report = report(&files, &[]);
    assert_eq!(
        ["requests", "refused", "skipped"].map(|name| report[name].clone()),
        [3, 2, 0]
    );
}

#[test]
fn an_envoy_line_without_an_address_says_which_setting_adds_it() {
    let log = r#"[2026-01-05T10:00:00.000Z] "GET / HTTP/1.1" 200 - 0 5 3 2 "-" "curl/8" "id" "a.test" "10.0.0.1:80""#;
    assert_has!(
        Scratch::with(POLICY).file("log", log).run("replay log").err,
        "use_remote_address"
    );
}

/// A line of an ALB's log, `second` seconds after midnight.
fn alb_line(second: usize) -> String {
    let time = format!(
        "T{:02}:{:02}:{:02}",
        second / 3_600,
        second / 60 % 60,
        second % 60
    );
    LINES[6].replace("T10:00:01", &time) + "\n"
}

#[test]
fn more_files_than_descriptors_are_merged_in_order() {
    let files = Scratch::with("limits: { l: { key: global, rate: 1000/s } }");
    // Four nodes each write a file every five minutes, and the names are not in order of time.
    for file in 0..1_152 {
        let lines: String = (0..5)
            .map(|minute| alb_line(file / 4 * 300 + minute * 60 + file % 4))
            .collect();
        files.write(&format!("{}.log", file * 7 % 1_152), lines);
    }
    // These all overlap, and are too long to be read at once.
    for file in 0..100 {
        let lines: String = (0..200).map(|step| alb_line(step * 400 + file)).collect();
        files.write(&format!("long-{file}.log"), lines);
    }
    files.write(
        "test.log",
        "Enable AccessLog for ELB: app/lb/50dc at 2026-01-05T00:00:00.000Z",
    );
    files.write("heading.log", "#Version: 1.0\n");
    let report = Scratch::output(&mut files.shell("ulimit -n 64; \"$0\" replay --json *.log"))
        .ok()
        .json();
    assert_eq!(
        ["requests", "late", "skipped"].map(|name| report[name].clone()),
        [25_760, 0, 2]
    );

    files.write("other.log", "time,ip\n");
    let output = Scratch::output(&mut files.shell("\"$0\" replay 1.log other.log"));
    assert_has!(output.err, "other.log has no line that is a request");
}

#[test]
fn memory_does_not_grow_with_the_number_of_files() {
    let files = Scratch::with("limits: { l: { key: global, rate: 1000/s } }");
    for file in 0..200 {
        let lines: String = (0..300)
            .map(|line| alb_line(file * 300 + line / 3))
            .collect();
        files.write(&format!("{file}.log"), lines);
    }
    // The command blocks on its full output pipe after its first decisions, and is measured there.
    let resident_kib = |names: &str| -> u64 {
        let mut command = files.shell(&format!("exec \"$0\" replay --decisions {names}"));
        let mut child = command
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))
            .unwrap();
        peak.trim_end_matches("kB").trim().parse().unwrap()
    };
    let (few, many) = (resident_kib("?.log"), resident_kib("*.log"));
    assert!(
        many < few + 16 * 1_024,
        "{few} KiB for 10 files, and {many} KiB for 200"
    );
}

#[test]
fn a_strict_check_fails_on_a_warning() {
    let files = Scratch::with("limits: { l: { key: api_key, rate: 5/s } }");
    assert_has!(files.run("check").ok().err, "warning");
    assert_eq!(files.run("check --strict").code, 1);
    assert_has!(files.run("check --strict --json").out, "\"ok\": false");
}
