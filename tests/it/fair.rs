//! `fair`, as clients and each of the operator's tools see it.

use serde_json::json;

use crate::assert_has;
use crate::support::*;

/// Sends requests until one is refused.
fn first_refusal(weir: &Weir, request: &Request) -> Message {
    eventually("a request is refused", || {
        (0..200)
            .map(|_| weir.send(request))
            .find(|response| response.status != 200)
    })
}

#[test]
fn a_client_over_its_share_is_told_so_and_every_tool_knows() {
    let (weir, _) = serve("limits: { all: { key: global, rate: 10/s, fair: ip } }");
    let heavy = get("/").client(1);
    // Until the limit has been short, one client may use all of it.
    assert_eq!(weir.admitted(&heavy, 10), 10);
    let (mut refused, mut others_refused) = (0_u64, 0_u64);
    let refusal = eventually(
        "the heavy client is held to its share, and another is served",
        || {
            let refusal = first_refusal(&weir, &heavy);
            (refusal.json()["fair_share"] == true).then_some(())?;
            refused += 1;
            let why = weir.ctl("why --ip 10.0.1.1").ok().out;
            why.contains("over its fair share").then_some(())?;
            let other = weir.send(&get("/").client(2));
            others_refused += u64::from(other.status == 429 && other.json()["fair_share"] == true);
            (other.status == 200).then_some(refusal)
        },
    );
    assert_eq!(refusal.status, 429);
    assert_has!(refusal.text(), "over its fair share");
    assert!(refusal.retry_after() >= 1);

    weir.await_metric(
        "weir_over_share_total{limit=\"all\",upstream=\"\"}",
        refused + others_refused,
    );
    until("top has them all", || {
        weir.api("top")["most_refused"][0]["over_share"] == refused
    });
    until("it is logged", || {
        weir.files.read("stdout").contains("\"fair_share\":true")
    });
    until("the other client may go on", || {
        weir.ctl("why --ip 10.0.2.1").ok().out.contains("open")
    });
    assert_has!(weir.files.run("check").ok().out, "shared fairly by ip");
    let explained = weir
        .files
        .run("explain --json --ip 192.0.2.1 /")
        .ok()
        .json();
    assert_eq!(
        explained["limits"][0]["fair"],
        json!({ "client": "192.0.2.1", "weight": 1 })
    );

    weir.ctl("reset --ip 10.0.1.1").ok();
    assert_eq!(weir.status(&heavy), 200);
}

#[test]
fn a_light_client_waits_for_a_slot_that_a_flood_took_before_any_was_kept() {
    let (weir, backend) =
        serve("upstreams: { app: { servers: BACKEND, max_in_flight: 10, fair: header.X-Tenant } }");
    let http2 = Http2::open(weir.address, None);
    let slow = get("/").header("X-Tenant", "a").header("X-Hold", 1);
    let _held: Vec<_> = (0..10).map(|_| http2.start(&slow)).collect();
    backend.await_count(10);
    let mut light = Connection::open(weir.address);
    light.write(get("/").header("X-Tenant", "b").bytes());
    assert_eq!(first_refusal(&weir, &slow).header("retry-after"), Some("1"));
    assert_eq!(backend.count(), 10);
    backend.release();
    assert_eq!(light.message().unwrap().status, 200);
}

#[test]
fn a_tenant_cannot_keep_a_slow_upstream_to_itself() {
    let (weir, backend) =
        serve("upstreams: { app: { servers: BACKEND, max_in_flight: 10, fair: header.X-Tenant } }");
    let http2 = Http2::open(weir.address, None);
    let slow = get("/").header("X-Tenant", "a").header("X-Hold", 1);
    // Until the upstream has been short, the tenant may have every slot. The last one is a short request.
    let _held: Vec<_> = (0..9).map(|_| http2.start(&slow)).collect();
    backend.await_count(9);
    let mut last = Connection::open(weir.address);
    last.write(
        post("/", "")
            .header("X-Tenant", "a")
            .header("Content-Length", 1)
            .bytes(),
    );
    weir.await_metric("weir_upstream_in_flight{upstream=\"app\"}", 10);
    assert_ne!(weir.status(&slow), 200);
    assert_eq!(last.write("x").message().unwrap().status, 200);
    let refusal = weir.send(&slow);
    assert_eq!(
        (
            refusal.status,
            refusal.retry_after(),
            &refusal.json()["fair_share"]
        ),
        (429, 1, &json!(true))
    );
    assert_eq!(weir.status(&get("/").header("X-Tenant", "b")), 200);
    until("it is counted", || {
        weir.metric("weir_over_share_total{limit=\"\",upstream=\"app\"}") >= 1
    });

    backend.release();
    until("those that have ended have given their share back", || {
        weir.status(&get("/").header("X-Tenant", "a")) == 200
    });
}

#[test]
fn instances_share_the_total_and_each_keeps_room_for_the_modest() {
    for store in ["shared", "leased"] {
        let (_redis, instances, _) = crate::redis::fleet::<2>(&format!(
            "limits: {{ all: {{ key: global, rate: 30/s, fair: ip, store: {store} }} }}"
        ));
        let heavy = get("/").client(1);
        let modest = get("/").client(2);
        until(
            &format!("each {store} instance refuses the heavy client and serves another"),
            || {
                instances.iter().all(|weir| {
                    weir.admitted(&heavy, 20);
                    first_refusal(weir, &heavy).json()["fair_share"] == true
                        && weir.status(&modest) == 200
                })
            },
        );
    }
}

#[test]
fn replay_divides_a_log_and_reports_the_clients_that_share() {
    let mut log = String::new();
    for millis in 0..10_000 {
        let mut line = |client: usize| {
            let time = format!(
                "2026-01-01T00:00:{:02}.{:03}Z",
                millis / 1_000,
                millis % 1_000
            );
            log += &format!(
                "{}\n",
                json!({ "time": time, "ip": format!("192.0.2.{client}"), "method": "GET", "path": "/" })
            );
        };
        line(100);
        line(100);
        if millis % 200 == 0 {
            (1..=9).for_each(&mut line);
        }
    }
    let files =
        Scratch::with("limits: { all: { key: global, rate: 100/s, fair: ip } }").file("log", &log);
    let report = files.run("replay --json log").ok().json();
    let limit = &report["limits"][0];
    assert_eq!(
        (&limit["clients"], &limit["hardest_hit"][0]["client"]),
        (&json!(10), &json!("192.0.2.100"))
    );
    assert!((1_000..=1_100).contains(&report["allowed"].as_u64().unwrap()));
    let decisions = files.run("replay --decisions log").ok().out;
    assert_has!(decisions, "\"fair_share\":true");
    // The shortage starts with an empty bucket, so the modest clients have room only once a reserve has grown.
    let modest_refused = (log.lines().zip(decisions.lines()))
        .skip_while(|(request, _)| !request.contains("00:00:02."))
        .filter(|(request, decision)| {
            !request.contains("192.0.2.100") && decision.contains("refused")
        });
    assert_eq!(modest_refused.count(), 0);
}
