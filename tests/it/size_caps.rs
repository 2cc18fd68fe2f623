//! Caps on the size of one input. Each is tried at the cap, just past it, and at ten times the cap.

use std::io::Write;

use serde_json::{Value, json};

use crate::assert_has;
use crate::support::*;

fn around(cap: usize) -> [usize; 3] {
    [cap, cap + 1, 10 * cap]
}

#[test]
fn each_field_of_a_decision_call_is_capped() {
    let (weir, _) = serve(
        "listen: { address: '127.0.0.1:0', decide: api }
limits: { jobs: { key: tenant, rate: 1000/h, routes: none } }",
    );
    let entry = |key: String| json!({ "limit": "jobs", "key": key });
    let with = |field: &str, value: String| {
        let mut call = entry("acme".to_owned());
        call[field] = value.into();
        call
    };
    let calls: [(usize, &dyn Fn(usize) -> Value); 5] = [
        (32, &|count| {
            (0..count).map(|n| entry(n.to_string())).collect()
        }),
        (512, &|length| with("key", "k".repeat(length))),
        (512, &|length| with("id", "i".repeat(length))),
        (3_600, &|seconds| with("wait", format!("{seconds}s"))),
        (86_400, &|seconds| with("hold", format!("{seconds}s"))),
    ];
    let status = |body: String| weir.status(&post("/v1/take", body));
    for (cap, call) in calls {
        let statuses = around(cap).map(|size| status(call(size).to_string()));
        assert_eq!(statuses, [200, 400, 400], "{}", call(cap));
    }
    let call = entry("acme".to_owned()).to_string();
    let padded = |length: usize| status(call.clone() + &" ".repeat(length - call.len()));
    assert_eq!(around(64 << 10).map(padded), [200, 413, 413]);
}

#[test]
fn too_many_ranges_get_the_whole_file() {
    let weir = Scratch::new()
        .file("site/a.txt", "x".repeat(2_000))
        .serve(&Backend::start(), "routes: [{ files: site }]");
    let status = |count| {
        let ranges: Vec<_> = (0..count).map(|n| format!("{0}-{0}", 2 * n)).collect();
        weir.status(&get("/a.txt").header("Range", format!("bytes={}", ranges.join(","))))
    };
    assert_eq!(around(64).map(status), [206, 200, 200]);
}

#[test]
fn a_crawlers_list_is_capped_in_bytes_and_in_redirects() {
    // The path `/R/L` redirects R times, and then gives a list of L bytes.
    let lists = scripted(|mut socket| {
        let request = Connection::over(socket.try_clone().ok()?).head()?;
        let (redirects, length) = request.target()[1..].split_once('/')?;
        let response = match redirects.parse::<usize>().ok()?.checked_sub(1) {
            Some(left) => {
                format!("302 Found\r\nLocation: /{left}/{length}\r\nContent-Length: 0\r\n\r\n")
            }
            None => {
                let list = r#"["192.0.2.0/28"]"#;
                let padding = " ".repeat(length.parse::<usize>().ok()? - list.len());
                format!("200 OK\r\nContent-Length: {length}\r\n\r\n{list}{padding}")
            }
        };
        write!(socket, "HTTP/1.1 {response}").ok()
    });
    let [at_cap, past, far_past] = around(4 << 20).map(|length| format!("0/{length}"));
    for (path, outcome) in [
        (&*at_cap, "1 network from"),
        (&past, "the response is too large"),
        (&far_past, "the response is too large"),
        ("5/100", "1 network from"),
        ("6/100", "more than 5 times"),
        ("50/100", "more than 5 times"),
    ] {
        let (weir, _) = serve(&format!(
            "crawlers: [{{ name: acme, user_agent: '*AcmeBot*', ranges: 'http://{lists}/{path}' }}]"
        ));
        until(&format!("the status of {path} has `{outcome}`"), || {
            weir.ctl("status").out.contains(outcome)
        });
    }
}

#[test]
fn numbers_in_a_config_are_capped() {
    let upstream = "upstreams: { app: { servers: [{ url: 'http://127.0.0.1:1'";
    for (cap, policy) in [
        (1_000, format!("{upstream}, weight: SIZE }}] }} }}")),
        (
            1_000_000_000,
            format!("{upstream} }}], max_in_flight: SIZE }} }}"),
        ),
        (
            1_000,
            format!(
                "{upstream} }}], max_in_flight: auto, fair: visitor }} }}\nvisitors: {{ shares: {{ new: SIZE }} }}"
            ),
        ),
    ] {
        let [at_cap, past, far_past] = around(cap)
            .map(|size| Scratch::with(&policy.replace("SIZE", &size.to_string())).run("check"));
        at_cap.ok();
        for output in [past, far_past] {
            assert_eq!(output.code, 1, "{policy}");
            assert_has!(output.err, &cap.to_string());
        }
    }
}

#[test]
fn a_bcrypt_hash_may_cost_17() {
    let check = |cost: usize| {
        Scratch::with("auth: { staff: { basic: users } }\nroutes: [{ auth: staff }]")
            .file("users", format!("ann:$2y${cost}${}\n", ".".repeat(53)))
            .run("check")
            .code
    };
    assert_eq!([17, 18, 31].map(check), [0, 1, 1]);
}
