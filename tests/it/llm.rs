//! Routes to a language model, and costs in an answer's body.

use std::io::Read;
use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::assert_has;
use crate::support::*;

/// A model that writes `Hi` three times, and reports 100 tokens of input and `X-Output` (or 20) of
/// output. It pauses after its first event for `X-Pause` milliseconds, and dies there with `X-Die`.
pub fn model() -> SocketAddr {
    scripted(|socket| {
        let mut peer = Connection::over(socket);
        loop {
            let request = peer.message()?;
            let number = |name| {
                request
                    .header(name)
                    .map(|text| text.parse::<u64>().unwrap())
            };
            let output = number("x-output").unwrap_or(20);
            let events = if request.target().contains("/messages") {
                anthropic(output)
            } else {
                openai(output)
            };
            peer.write("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
            peer.write_chunk(events[0].as_bytes());
            if request.header("x-until-closed").is_some() {
                let _ = peer.0.read(&mut [0]);
            }
            std::thread::sleep(std::time::Duration::from_millis(
                number("x-pause").unwrap_or(0),
            ));
            if request.header("x-die").is_some() {
                return None;
            }
            for piece in events[1..].concat().as_bytes().chunks(61) {
                peer.write_chunk(piece);
            }
            peer.write_chunk(b"");
        }
    })
}

fn openai(output: u64) -> Vec<String> {
    let delta = json!({ "choices": [{ "index": 0, "delta": { "content": "Hi" } }] });
    let usage =
        json!({ "choices": [], "usage": { "prompt_tokens": 100, "completion_tokens": output } });
    let events = [&delta, &delta, &delta, &usage].map(|event| format!("data: {event}\n\n"));
    [&events[..], &["data: [DONE]\n\n".to_owned()]].concat()
}

fn anthropic(output: u64) -> Vec<String> {
    let delta = json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": "Hi" } });
    let events = [
        json!({ "type": "message_start", "message": { "id": "m", "type": "message", "role": "assistant", "model": "big-1", "content": [], "usage": { "input_tokens": 100, "output_tokens": 1 } } }),
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
        delta.clone(),
        delta.clone(),
        delta,
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": output } }),
        json!({ "type": "message_stop" }),
    ];
    events
        .map(|event| {
            format!(
                "event: {}\ndata: {event}\n\n",
                event["type"].as_str().unwrap()
            )
        })
        .into()
}

/// With the key `raw`, of the tenant `acme`, before a new [`model`].
pub fn metered(limits: &str) -> String {
    format!(
        "upstreams: {{ app: 'http://{}' }}\nlog: {{ access: all }}\nusage: true\nlimits: {{ {limits} }}
api_keys: {{ keys: {{ acme-ci: {{ sha256: '{}', tenant: acme }} }} }}
routes:
  - {{ name: mine, path: /usage, respond: usage }}
  - {{ name: chat, path: /v1/*, require_auth: true, llm: {{ prices: {{ 'big-*': {{ input: 3, output: 15 }} }} }} }}",
        model(),
        sha256("raw")
    )
}

/// Of 400 bytes, so that it holds 120 tokens.
pub fn prompt() -> Request {
    let text = format!("SECRET{}", "x".repeat(349));
    post(
        "/v1/chat/completions",
        json!({ "model": "big-1", "max_tokens": 20, "prompt": text }).to_string(),
    )
    .key("raw")
}

fn used(weir: &Weir) -> u64 {
    weir.api("why?tenant=acme")["limits"][0]["used"]
        .as_u64()
        .unwrap()
}

pub fn total(weir: &Weir, name: &str) -> u64 {
    weir.api("usage")[0][name].as_u64().unwrap_or(0)
}

#[test]
fn two_hundred_streams_on_three_instances_agree_to_the_token() {
    let (_redis, instances, _) = crate::redis::fleet::<3>(&metered(
        "budget: { key: tenant, rate: 12000/month, unit: tokens }",
    ));
    assert_eq!(prompt().body.len(), 400);
    let outputs = at_once(200, |number| {
        let output = 20 + number as u64 % 3;
        let request = prompt()
            .header("X-Output", output)
            .header("X-Pause", [300, 1_300][number % 2]);
        (instances[number % 3].status(&request) == 200).then_some(output)
    });
    let admitted = outputs.iter().flatten().count() as u64;
    let output: u64 = outputs.iter().flatten().sum();
    let tokens = 100 * admitted + output;
    assert!(
        admitted >= 98 && tokens <= 12_000 + (output - 20 * admitted),
        "{admitted} had {tokens}"
    );
    assert_eq!(used(&instances[0]), tokens);
    until("all have stored their use", || {
        total(&instances[1], "requests") + total(&instances[1], "refused") == 200
    });
    assert_eq!(
        ["requests", "tokens", "cost"].map(|name| total(&instances[2], name)),
        [admitted, tokens, 300 * admitted + 15 * output]
    );
    let counted = |weir: &Weir| weir.metric("weir_tokens_total{kind=\"output\",route=\"chat\"}");
    until("the metrics agree", || {
        instances.iter().map(counted).sum::<u64>() == output
    });

    let logs: String = instances
        .map(|weir| weir.stop(Signal::SIGTERM).read("stdout"))
        .concat();
    let logged = logs.lines().map(|line| {
        serde_json::from_str::<Value>(line).unwrap()["tokens"]
            .as_u64()
            .unwrap_or(0)
    });
    assert_eq!(logged.sum::<u64>(), tokens);
    assert!(!logs.contains("SECRET"));
}

#[test]
fn a_client_that_leaves_or_a_model_that_dies_is_charged_by_what_was_sent_and_leaks_no_hold() {
    let (weir, _) = serve(&format!(
        "state_dir: state\n{}",
        metered("budget: { key: tenant, rate: 9000/month, unit: tokens }")
    ));
    let mut expected = 0;
    for pause in [0, 1_200] {
        // The first event comes while the model is still at work.
        let mut leaving = Connection::open(weir.address);
        leaving
            .write(prompt().header("X-Until-Closed", 1).bytes())
            .head()
            .unwrap();
        assert_has!(String::from_utf8(leaving.chunk().unwrap()).unwrap(), "Hi");
        let stay = std::time::Duration::from_millis(300 + pause);
        throughout(stay, "the hold stays", || used(&weir) == expected + 120);
        drop(leaving);

        let dying = prompt().header("X-Die", 1).header("X-Pause", pause);
        assert!(
            Connection::open(weir.address)
                .write(dying.bytes())
                .message()
                .is_none()
        );
        let http2 = Http2::open(weir.address, None);
        assert_eq!(http2.status(http2.start(&dying)), None);
        expected += 3 * 101;
        until("all are settled", || {
            used(&weir) == expected && total(&weir, "tokens") == expected
        });
    }
}

#[test]
fn a_stream_is_settled_through_a_reload_an_upgrade_and_a_drain_that_cuts_it() {
    let policy = format!(
        "state_dir: state\n{}",
        metered("budget: { key: tenant, rate: 9000/month, unit: tokens }")
    );
    let (weir, _) = serve(&format!("timeouts: {{ drain: 100ms }}\n{policy}"));
    let mut cut = Connection::open(weir.address);
    cut.write(prompt().header("X-Until-Closed", 1).bytes())
        .head()
        .unwrap();
    cut.chunk().unwrap();
    let weir = weir
        .stop(Signal::SIGTERM)
        .file("weir.yaml", Scratch::config("", &policy))
        .start();
    assert_eq!([used(&weir), total(&weir, "tokens")], [101, 101]);

    let mut stream = Connection::open(weir.address);
    let head = stream
        .write(
            prompt()
                .header("X-Pause", 3_000)
                .header("X-Output", 500)
                .bytes(),
        )
        .head()
        .unwrap();
    weir.reload(&policy.replace("9000", "8000"));
    let _successor = weir.upgrade();
    stream.body(head).unwrap();
    until("it is settled", || {
        used(&weir) == 701 && total(&weir, "tokens") == 701
    });
}

#[test]
fn a_large_prompt_passes_and_its_hold_is_never_more_than_the_limit() {
    let (weir, backend) = serve(
        "response: { headers: [openai] }\nroutes: [{ llm: true }]
limits: { tpm: { key: ip, rate: 1000/h, unit: tokens, wait: 1s }, rpm: { key: ip, rate: 60/h } }",
    );
    backend.always(200, r#"{"usage":{"input_tokens":600,"output_tokens":100}}"#);
    let large = post(
        "/v1/responses",
        json!({ "input": "x".repeat(3_000_000) }).to_string(),
    )
    .header("Accept-Encoding", "gzip");
    let answer = Http2::open(weir.address, None).send(&large);
    assert_eq!(
        (
            answer.status,
            answer.header("x-ratelimit-remaining-requests")
        ),
        (200, Some("59"))
    );
    assert!(
        backend.last().body == large.body
            && backend.last().header("accept-encoding") == Some("identity")
    );
    assert_eq!(
        weir.send(&get("/v1/models"))
            .header("x-ratelimit-remaining-tokens"),
        Some("300")
    );

    let refusal = weir.send(&post("/v1/chat", r#"{"max_tokens":500}"#));
    assert_eq!(
        (refusal.status, refusal.header("x-should-retry")),
        (429, Some("false"))
    );
    assert_eq!(
        refusal
            .header("retry-after-ms")
            .unwrap()
            .parse::<u64>()
            .unwrap()
            .div_ceil(1_000),
        refusal.retry_after()
    );
    let said = refusal.json();
    assert_has!(
        said["error"]["message"].as_str().unwrap(),
        "1000 tokens per hour",
        "Try again in 13 min"
    );
    assert_eq!(
        weir.status(&post("/v1/chat", "").header("Content-Length", (32 << 20) + 1)),
        413
    );
    assert_has!(
        weir.files
            .run(r#"explain -d {"max_tokens":500} /v1/chat"#)
            .out,
        "this request holds 505"
    );
}

#[test]
fn a_cost_is_read_from_anywhere_in_a_json_answer() {
    let (weir, backend) = serve(
        "limits: { points: { key: ip, rate: 1000/month, unit: cost } }
routes: [{ cost: { estimate: 10, from: json.extensions.cost.actual } }]",
    );
    let used = || weir.api("why?ip=127.0.0.1")["limits"][0]["used"].clone();
    for (answer, total) in [
        (
            json!({ "data": "x".repeat(1_000_000), "extensions": { "cost": { "actual": 41.5 } } }),
            42,
        ),
        (
            json!({ "data": { "extensions": { "cost": { "actual": 0 } } } }),
            52,
        ),
        (
            json!([{ "extensions": { "cost": { "actual": 1 } } }, { "extensions": { "cost": { "actual": "2" } } }]),
            55,
        ),
    ] {
        backend.always(200, &answer.to_string());
        weir.send(&post("/graphql", "{}"));
        assert_eq!(used(), total);
    }
}

#[test]
fn replay_charges_the_tokens_in_weirs_own_log() {
    let policy = format!(
        "state_dir: state\n{}",
        metered("budget: { key: tenant, rate: 9000/month, unit: tokens }")
    );
    let (weir, _) = serve(&policy);
    assert_eq!(weir.admitted(&prompt(), 5), 5);
    let files = weir.stop(Signal::SIGTERM).file(
        "weir.yaml",
        Scratch::config("", &policy.replace("9000", "400")),
    );
    assert_eq!(files.run("replay stdout --json").ok().json()["allowed"], 3);
}

#[test]
fn the_official_sdks_stream_retry_a_short_refusal_and_fail_at_once_on_a_long_one() {
    let keys = [
        "openai-paced",
        "openai-monthly",
        "anthropic-paced",
        "anthropic-monthly",
    ]
    .map(|id| {
        format!(
            "{id}: {{ sha256: '{}', plan: {} }}",
            sha256(id),
            id.split('-').nth(1).unwrap()
        )
    });
    let (weir, _) = serve(&format!(
        "upstreams: {{ app: 'http://{}' }}\napi_keys: {{ forward: false, keys: {{ {} }} }}\nusage: true\nstate_dir: state
routes: [{{ require_auth: true, llm: true }}]
limits:
  pace: {{ key: api_key, rate: 1/3s, plans: {{ monthly: unlimited }} }}
  budget: {{ key: api_key, rate: 130/month, unit: tokens, plans: {{ paced: unlimited }} }}",
        model(),
        keys.join(", ")
    ));
    let line = format!(
        "env -i {ROOT}/target/llm-sdks/bin/python {ROOT}/tests/peers/llm_sdks.py {}",
        weir.address
    );
    let said = Scratch::output(&mut weir.files.shell(&line)).ok().out;
    for sdk in ["openai", "anthropic"] {
        assert_has!(
            said,
            format!("{sdk} paced: ['HiHiHi', 'HiHiHi']"),
            format!(
                "{sdk} monthly: Rate limit reached: 130 tokens per month per API key. Try again in"
            ),
            format!("{sdk} unknown: the request needs a valid API key")
        );
        let row = |plan| weir.api(&format!("usage?api_key={sdk}-{plan}"))[0].take();
        assert_eq!(
            ["requests", "refused", "tokens"].map(|name| row("monthly")[name].clone()),
            [1, 1, 120]
        );
        assert!(
            row("paced")["tokens"] == 240 && row("paced")["refused"] != 0,
            "{}",
            row("paced")
        );
    }
}
