//! Events, the webhook and the list for a firewall.

use serde_json::{Value, json};

use crate::assert_has;
use crate::support::*;

const SECRET: &str = "whsec_c2lnbnMgdGhlIGV2ZW50cyBvZiB0aGVzZSB0ZXN0cyE=";

fn hook(url: &str, more: &str) -> String {
    format!("events: {{ webhook: '{url}/hook', secret: '{SECRET}', {more} }}")
}

fn quota(more: &str) -> String {
    format!(
        "api_keys: {{ keys: {{ acme-ci: {{ sha256: '{}', tenant: acme }}, last: {{ sha256: '{}' }} }} }}
limits: {{ monthly: {{ key: tenant, rate: 10/month, warn_at: 80% }} }}\n{more}",
        sha256("raw"),
        sha256("last")
    )
}

fn listed(weir: &Weir, kind: &str) -> Vec<Value> {
    let mut response = weir.api(&format!("events?since=7d&type={kind}"));
    serde_json::from_value(response["events"].take()).unwrap()
}

#[track_caller]
pub fn await_events<const N: usize>(weir: &Weir, kind: &str) -> [Value; N] {
    let events = eventually(kind, || {
        Some(listed(weir, kind)).filter(|events| events.len() >= N)
    });
    events.try_into().unwrap()
}

/// The bodies that a receiver has had, each checked by the Standard Webhooks library.
fn received(receiver: &Backend) -> Vec<Value> {
    let verifier = standardwebhooks::Webhook::new(SECRET).unwrap();
    let check = |request: Message| {
        let names = ["webhook-id", "webhook-timestamp", "webhook-signature"];
        let headers = names.map(|name| {
            (
                http::HeaderName::from_static(name),
                request.header(name).unwrap().parse().unwrap(),
            )
        });
        let headers = http::HeaderMap::from_iter(headers);
        verifier.verify(&request.body, &headers).unwrap();
        assert!(verifier.verify(b"{}", &headers).is_err());
        assert_eq!(request.json()["id"], request.header("webhook-id").unwrap());
        request.json()
    };
    receiver.requests().into_iter().map(check).collect()
}

fn told(events: &[Value]) -> Vec<String> {
    let words = |event: &Value| {
        format!(
            "{} {}",
            event["type"].as_str().unwrap(),
            event["tenant"].as_str().unwrap()
        )
    };
    events.iter().map(words).collect()
}

#[test]
fn a_quota_is_told_once_a_period_through_an_upgrade_and_a_restart() {
    let receiver = Backend::start();
    let policy = quota(&hook(&receiver.url(), "only: [quota_warning, quota_spent]"));
    let (weir, _backend) = serve(&policy);
    let request = get("/").key("raw");
    weir.ctl("block --ip 192.0.2.1 --for 1h").ok();
    assert_eq!(weir.admitted(&request, 8), 8);
    receiver.await_count(1);
    let warning = &received(&receiver)[0];
    assert_eq!(
        ["type", "limit", "tenant", "used", "quota"].map(|name| &warning[name]),
        [
            &json!("quota_warning"),
            &json!("monthly"),
            &json!("acme"),
            &json!(8),
            &json!(10)
        ]
    );
    crate::assert_has!(
        warning["text"].as_str().unwrap(),
        "reached the 80% warning level",
        "By now, 8 of 10 are used."
    );
    assert!(
        warning["resets"]
            .as_str()
            .unwrap()
            .ends_with("-01T00:00:00Z"),
        "{warning}"
    );
    weir.await_metric("weir_webhook_pending_events", 0);

    let weir = weir.stop(Signal::SIGTERM).start();
    assert_eq!(weir.admitted(&request, 5), 2);
    receiver.await_count(2);
    weir.await_metric("weir_webhook_pending_events", 0);
    let _successor = weir.upgrade();
    assert_eq!(weir.admitted(&request, 5), 0);
    // Notices are taken in order, so these events show that the ones before have been dealt with.
    weir.admitted(&get("/").key("last"), 10);
    receiver.await_count(4);
    assert_eq!(
        told(&received(&receiver)),
        [
            "quota_warning acme",
            "quota_spent acme",
            "quota_warning last",
            "quota_spent last"
        ]
    );
    assert_eq!(
        listed(&weir, "quota_warning,quota_spent"),
        received(&receiver)
    );
}

#[test]
fn the_next_period_has_its_own_warning() {
    let files = Scratch::new().with_clock_ahead(0);
    let weir = files.serve(&Backend::start(), &quota(""));
    weir.admitted(&get("/").key("raw"), 8);
    await_events::<1>(&weir, "quota_warning");
    weir.files.step_clock(32 * 86_400);
    until("the month is new", || {
        weir.api("why?tenant=acme")["limits"][0]["used"] == 0
    });
    weir.admitted(&get("/").key("raw"), 8);
    // The first is over a week old by now.
    let [warning] = await_events(&weir, "quota_warning");
    assert_eq!(warning["used"], 8);
}

#[test]
fn of_three_instances_one_sends_a_quotas_event() {
    let receiver = Backend::start();
    let (_redis, instances, _backend) =
        crate::redis::fleet::<3>(&quota(&hook(&receiver.url(), "")));
    at_once(3, |number| {
        instances[number].admitted(&get("/").key("raw"), 9)
    });
    receiver.await_count(2);
    for weir in &instances {
        weir.admitted(&get("/").key("last"), 11);
    }
    receiver.await_count(4);
    let stored = || {
        instances
            .iter()
            .flat_map(|weir| listed(weir, "quota_warning,quota_spent"))
            .count()
    };
    // Each instance has taken its notices by the time that it has sampled a later request.
    for weir in &instances {
        weir.send(&get("/").client(7));
        until("a sample", || {
            weir.api("top?since=1h").to_string().contains("10.0.7.")
        });
    }
    let mut events = told(&received(&receiver));
    events.sort();
    assert_eq!(
        events,
        [
            "quota_spent acme",
            "quota_spent last",
            "quota_warning acme",
            "quota_warning last"
        ]
    );
    assert_eq!(stored(), 4);
}

#[test]
fn the_share_that_stands_in_while_redis_is_down_is_not_taken_for_the_quota() {
    let (mut redis, [weir], _backend) =
        crate::redis::fleet(&quota("").replace("10/month", "100/month"));
    redis.process.signal(Signal::SIGKILL);
    weir.await_metric("weir_store_fallback", 1);
    let request = get("/").key("raw");
    assert_eq!(weir.admitted(&request, 15), 10);
    redis.restart();
    weir.await_metric("weir_store_fallback", 0);
    weir.await_metric("weir_store_pending_charges", 0);
    assert_eq!(weir.admitted(&request, 70), 70);
    let [warning] = await_events(&weir, "quota_warning,quota_spent");
    assert_eq!(
        (&warning["type"], &warning["used"]),
        (&json!("quota_warning"), &json!(80))
    );
}

#[test]
fn a_quota_that_is_taken_through_the_decision_api_names_its_tenant() {
    let (weir, _) = serve(
        "listen: [{ address: '127.0.0.1:0', decide: api }]
limits: { exports: { key: tenant, rate: 10/month, warn_at: 80%, routes: none } }",
    );
    for number in 0..30 {
        let call = json!({ "limit": "exports", "key": [format!("t{number}")], "units": 8 });
        assert_eq!(
            weir.send(&post("/v1/take", call.to_string())).json()["allowed"],
            true
        );
    }
    let warnings = await_events::<30>(&weir, "quota_warning");
    assert_eq!([&warnings[29]["key"], &warnings[29]["tenant"]], ["t29"; 2]);
}

#[test]
fn tokens_that_are_only_held_give_no_warning_and_a_streams_bill_does() {
    let policy = crate::llm::metered(
        "budget: { key: tenant, rate: 1000/month, unit: tokens, warn_at: 80% }",
    );
    let (weir, _) = serve(&policy);
    let body = json!({ "model": "big-1", "max_tokens": 900, "prompt": "Hi" });
    let generous = post("/v1/chat/completions", body.to_string()).key("raw");
    assert_eq!(weir.status(&generous.header("X-Pause", 2_000)), 200);
    let long = crate::llm::prompt()
        .header("X-Output", 630)
        .header("X-Pause", 1_300);
    assert_eq!(weir.status(&long), 200);
    let [warning] = await_events(&weir, "quota_warning,quota_spent");
    assert_eq!(
        [&warning["used"], &warning["unit"]],
        [&json!(850), &json!("tokens")]
    );
}

#[test]
fn a_receiver_that_hangs_or_fails_delays_no_request_and_loses_no_event() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (weir, _backend) = serve(&hook(
        &format!("http://{}", silent.local_addr().unwrap()),
        "",
    ));
    for last in 1..=3 {
        weir.ctl(&format!("block --ip 192.0.2.{last} --for 1h"))
            .ok();
    }
    let _unanswered = silent.accept().unwrap();
    assert_eq!(weir.admitted(&get("/"), 20), 20);
    assert_eq!(weir.metric("weir_webhook_pending_events"), 3);

    let receiver = Backend::start();
    receiver.always(503, "");
    let config = weir.config(&hook(&receiver.url(), ""));
    let weir = weir.stop(Signal::SIGTERM).file("weir.yaml", config).start();
    receiver.await_count(2);
    assert_has!(
        weir.ctl("status").ok().out,
        "3 events could not be sent to the webhook yet: it responded with 503"
    );
    receiver.always(200, "");
    weir.await_metric("weir_webhook_pending_events", 0);
    let mut events = received(&receiver);
    events.dedup();
    assert_eq!((events.len(), &events), (3, &listed(&weir, "block")));
    assert_eq!(weir.api("status")["problems"], json!([]));
}

#[test]
fn an_event_that_the_receiver_rejects_holds_up_no_other() {
    let (accepted, taken) = std::sync::mpsc::channel();
    let receiver = scripted(move |socket| {
        let mut peer = Connection::over(socket);
        loop {
            let who = peer.message()?.json()["who"].take();
            let status = if who == "ip 192.0.2.1" { 422 } else { 200 };
            peer.write(format!("HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n"));
            accepted.send((who, status)).ok()?;
        }
    });
    let (weir, _) = serve(&hook(&format!("http://{receiver}"), ""));
    weir.ctl("block --ip 192.0.2.1 --for 1h").ok();
    weir.ctl("block --ip 192.0.2.2 --for 1h").ok();
    assert_eq!(
        eventually("one is accepted", || taken
            .try_iter()
            .find(|(_, status)| *status == 200))
        .0,
        "ip 192.0.2.2"
    );
    weir.await_metric("weir_webhook_pending_events", 1);
}

#[test]
fn servers_certificates_reloads_and_blocks_are_followed() {
    let backend = Backend::start();
    let policy =
        "listen: ['127.0.0.1:0', { address: '127.0.0.2:0', tls: { cert: a.pem, key: a.key } }]
upstreams: { app: { servers: BACKEND, health_check: { path: /, every: 100ms } } }";
    let weir = Scratch::new()
        .certificate("a", &expiring_certificate())
        .serve(&backend, policy);
    let [certificate] = await_events(&weir, "certificate_failing");
    assert_eq!(
        [&certificate["state"], &certificate["hosts"][0]],
        ["expiring", "a.test"]
    );
    let line = format!(
        "exec \"$0\" events --follow --since 1h --json --admin {} > followed",
        weir.admin()
    );
    let _follower = Process::spawn(&mut weir.files.shell(&line));

    backend.always(500, "");
    let [down] = await_events(&weir, "server_down");
    assert_eq!(down["upstream"], "app");
    backend.always(200, "");
    await_events::<1>(&weir, "server_up");
    weir.files.write("weir.yaml", weir.config("limitz: {}"));
    let [failure] = await_events(&weir, "reload_failed");
    assert_has!(failure["error"].as_str().unwrap(), "limitz");
    weir.ctl("block --ip 198.51.100.0/24 --for 1h").ok();
    weir.ctl("block --ip 198.51.100.7 --for 1h --reason scraping")
        .ok();
    assert_has!(
        weir.ctl("unblock --ip 198.51.100.7").ok().out,
        "still blocked, under the block of ip 198.51.100.0/24"
    );

    until("the last event is followed", || {
        weir.files.read("followed").contains("still_blocked_by")
    });
    let followed = weir.files.read("followed");
    let kind = |line| serde_json::from_str::<Value>(line).unwrap()["type"].take();
    assert_eq!(
        followed.lines().map(kind).collect::<Vec<_>>(),
        [
            "certificate_failing",
            "server_down",
            "server_up",
            "reload_failed",
            "block",
            "block",
            "unblock"
        ]
    );
    assert_eq!(weir.ctl("events --json").ok().out, followed);
    for (words, error) in [
        ("events --since soon", "`since` is not a time"),
        ("events --type flood", "`type` is one or more of"),
        ("top --since 1h --until 2h", "`until` is before `since`"),
    ] {
        assert_has!(weir.ctl(words).err, error);
    }
}

/// It is for `a.test`, and has one or two days left.
pub fn expiring_certificate() -> Identity {
    let day = jiff::tz::Offset::UTC
        .to_datetime(jiff::Timestamp::now() + jiff::SignedDuration::from_hours(48));
    Authority::new().issue_with("a.test", |certificate| {
        certificate.not_after =
            rcgen::date_time_ymd(day.year().into(), day.month() as u8, day.day() as u8);
    })
}

#[test]
fn a_firewall_gets_every_blocked_and_locked_out_address_and_nothing_else() {
    let (weir, _backend) = serve(
        "limits:
  scanners: { key: ip, rate: 1/h, lockout: { for: 1h }, when: { path: /scan } }
  plain: { key: ip, rate: 900/h }
  pairs: { key: [ip, route], rate: 900/h, lockout: { for: 1h } }",
    );
    for number in 0..250 {
        let request = get("/scan").header("X-Forwarded-For", format!("203.0.113.{number}"));
        assert_eq!(weir.admitted(&request, 2), 1);
    }
    weir.ctl("reset --ip 203.0.113.0").ok();
    for who in [
        "ip 198.51.100.7",
        "ip 198.51.100.0/24",
        "ip 2001:db8::1",
        "account pat",
    ] {
        weir.ctl(&format!("block --{who} --for 1h")).ok();
    }
    assert_eq!(
        weir.ctl("blocks --addresses").ok().out,
        "198.51.100.0/24\n2001:db8::/64\n"
    );
    let all = weir.ctl("blocks --addresses --limit scanners").ok().out;
    assert_eq!(
        (all.lines().count(), all.lines().nth(1)),
        (251, Some("203.0.113.1"))
    );
    for (limit, error) in [
        ("plain", "has no `lockout`"),
        ("pairs", "counts by ip+route"),
        ("none", "no limit is named"),
    ] {
        let output = weir.ctl(&format!("blocks --addresses --limit {limit}"));
        assert_eq!((output.code, output.out.as_str()), (1, ""));
        assert_has!(output.err, error);
    }
    assert_eq!(
        await_events::<20>(&weir, "lockout")[0]["key"],
        "203.0.113.0"
    );
}

#[test]
fn a_wrong_events_section_is_refused_without_showing_its_secrets() {
    let output = Scratch::with(
        "events: { webhook: 'ftp://hooks.test/T0KEN', secret: hunter2, only: [flood] }",
    )
    .run("check");
    assert_eq!(output.code, 1);
    for error in [
        "not a webhook's URL",
        "not `whsec_` followed by Base64",
        "not one of the choices",
    ] {
        assert_has!(output.err, error);
    }
    assert!(
        !output.err.contains("T0KEN") && !output.err.contains("hunter2"),
        "{}",
        output.err
    );
}
