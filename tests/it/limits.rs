//! Limits on live traffic.

use crate::support::*;

#[test]
fn a_hundred_requests_at_once_admit_exactly_five() {
    let (weir, backend) = serve("limits: { per-ip: { key: ip, rate: 5/h } }");
    let statuses = at_once(100, |_| weir.status(&get("/").header("X-Sleep", 300)));
    assert_eq!(
        (
            count(&statuses, 200),
            count(&statuses, 429),
            backend.count()
        ),
        (5, 95, 5)
    );
}

#[test]
fn a_noisy_client_does_not_drain_the_global_limit() {
    let (weir, _) =
        serve("limits: { all: { key: global, rate: 100/day }, per-ip: { key: ip, rate: 5/day } }");
    assert_eq!(weir.admitted(&get("/").client(0), 200), 5);
    assert_eq!(
        (1..=20)
            .map(|client| weir.admitted(&get("/").client(client), 5))
            .sum::<usize>(),
        95
    );
}

#[test]
fn respelling_an_address_buys_nothing() {
    let (weir, _) = serve("limits: { per-ip: { key: ip, rate: 1/h } }");
    for pair in [
        ["203.0.113.1, 192.0.2.1", "203.0.113.2, 192.0.2.1"],
        ["192.0.2.2:50001", "192.0.2.2:50002"],
        ["192.0.2.3", "::ffff:192.0.2.3"],
        ["2001:db8:0:1::1", "2001:db8:0:1::2"],
    ] {
        assert_eq!(
            pair.map(|chain| weir.status(&get("/").header("X-Forwarded-For", chain))),
            [200, 429],
            "{pair:?}"
        );
    }
    assert_eq!(
        [get("/"), get("/").header("X-Forwarded-For", "127.0.0.1")]
            .map(|request| weir.status(&request)),
        [200, 429]
    );
}

#[test]
fn an_untrusted_peers_header_is_ignored_with_one_warning() {
    let (weir, _) = serve("client_ip: {}\nlimits: { per-ip: { key: ip, rate: 1/h } }");
    assert_eq!(
        [1, 2, 3].map(|client| weir.status(&get("/").client(client))),
        [200, 429, 429]
    );
    assert_eq!(weir.log().matches("client_ip.trusted_proxies").count(), 1);
}

#[test]
fn respelling_a_path_buys_nothing() {
    let (weir, backend) = serve(
        "limits: { one: { key: global, rate: 1/h, routes: door } }\nroutes: [{ name: door, path: /door }, { path: /open }]",
    );
    let targets = [
        "/door",
        "/DOOR",
        "/door/",
        "//door",
        "/d%6For;x",
        "http://localhost/door",
        "/open/../door",
        "door",
        "/elsewhere",
    ];
    assert_eq!(
        targets.map(|target| weir.status(&get(target))),
        [200, 429, 429, 429, 429, 429, 400, 400, 404]
    );
    assert_eq!(backend.count(), 1);
}

#[test]
fn keys_come_from_a_file_and_made_up_ones_count_by_address() {
    let backend = Backend::start();
    let keys = format!("acme-ci: {{ sha256: '{}', plan: pro }}", sha256("real"));
    let policy = "api_keys: { file: keys.yaml }\nlimits: { per-key: { key: api_key, rate: 2/h, plans: { pro: { rate: 3/h } } } }";
    let weir = Scratch::new()
        .file("keys.yaml", keys)
        .serve(&backend, policy);
    assert_eq!(
        [
            get("/").key("a"),
            get("/").key("b"),
            get("/").key("c"),
            get("/")
        ]
        .map(|request| weir.status(&request)),
        [200, 200, 429, 429]
    );
    assert_eq!(
        weir.admitted(
            &get("/")
                .header("Authorization", "Bearer real")
                .header("X-Api-Plan", "top"),
            5
        ),
        3
    );
    assert_eq!(
        [
            backend.last().all("x-api-key-id"),
            backend.last().all("x-api-plan")
        ],
        [["acme-ci"], ["pro"]]
    );
}

#[test]
fn idle_keys_go_without_further_traffic() {
    let (weir, _) = serve("limits: { per-ip: { key: ip, rate: 1/2s, max_keys: 100 } }");
    (0..300).for_each(|client| drop(weir.send(&get("/").client(client))));
    assert!((1..=100).contains(&weir.metric("weir_limit_keys{limit=\"per-ip\"}")));
    weir.await_metric("weir_limit_keys{limit=\"per-ip\"}", 0);
}

#[test]
fn a_slot_comes_back_however_the_request_ends() {
    let policy = "upstreams: { app: { servers: 'BACKEND', timeouts: { response: 2s } } }\nlimits: { slots: { key: global, concurrency: 1 } }";
    let (weir, backend) = serve(policy);
    let mut streaming = Connection::open(weir.address);
    streaming
        .write(get("/").header("X-Do", "stream").bytes())
        .head()
        .unwrap();
    assert_eq!(streaming.chunk().unwrap(), b"data: first\n\n");
    weir.reload(&format!("{policy}\nroutes: [{{ name: renamed }}]"));
    assert_eq!(weir.send(&get("/")).retry_after(), 1);
    drop(streaming);
    until("the slot is back", || weir.status(&get("/")) == 200);

    assert_eq!(
        [
            get("/").header("X-Do", "drop"),
            get("/").header("X-Hold", 1),
            get("/")
        ]
        .map(|request| weir.status(&request)),
        [502, 504, 200]
    );

    let (http2, before) = (Http2::open(weir.address, None), backend.count());
    let reset = http2.start(&get("/").header("X-Do", "stream"));
    backend.await_count(before + 1);
    drop(reset);
    until("the reset stream's slot is back", || {
        weir.status(&get("/")) == 200
    });
}

#[test]
fn waiters_are_served_in_order_and_one_that_leaves_gives_up_its_place() {
    let (weir, backend) =
        serve("limits: { slots: { key: global, concurrency: 1, wait: 1min, queue: 3 } }");
    let depth = "weir_queue_depth{limit=\"slots\"}";
    let join = |request: Request, expected| {
        let mut connection = Connection::open(weir.address);
        connection.write(request.bytes());
        weir.await_metric(depth, expected);
        connection
    };
    let running = join(get("/0").header("X-Hold", 1), 0);
    backend.await_count(1);
    let (first, leaver, second) = (
        join(post("/1", "one"), 1),
        join(post("/left", "x"), 2),
        join(get("/2"), 3),
    );
    assert_eq!(weir.status(&get("/full")), 429);
    drop(leaver);
    weir.await_metric(depth, 2);
    let third = join(get("/3"), 3);
    backend.release();
    assert_eq!(
        [running, first, second, third].map(|mut connection| connection.message().unwrap().text()),
        ["ok", "one", "ok", "ok"]
    );
    assert_eq!(
        backend
            .requests()
            .iter()
            .map(Message::target)
            .collect::<Vec<_>>(),
        ["/0", "/1", "/2", "/3"]
    );
}

#[test]
fn a_paced_limit_delays_instead_of_refusing() {
    let (weir, _) = serve("limits: { pace: { key: global, rate: 10/s, burst: 1, wait: 1min } }");
    let started = std::time::Instant::now();
    assert_eq!(at_once(8, |_| weir.status(&get("/"))), [200; 8]);
    assert!(started.elapsed().as_millis() >= 700);
}

#[test]
fn a_cost_is_settled_by_the_upstream_and_zero_is_a_probe() {
    let (weir, _) = serve(
        "limits: { budget: { key: ip, rate: 100/month, unit: cost } }
routes: [{ path: /usage, cost: 0 }, { path: /*, cost: { estimate: 10, from: header.X-Cost } }]",
    );
    let left = |request: Request| {
        weir.send(&request)
            .header("ratelimit")
            .unwrap()
            .split(';')
            .nth(1)
            .unwrap()
            .to_owned()
    };
    let costing = |cost: &str| get("/").header("X-Reply", format!("X-Cost: {cost}"));
    assert_eq!(
        [
            costing("3"),
            get("/"),
            costing("many"),
            get("/usage"),
            costing("500")
        ]
        .map(left),
        ["r=97", "r=87", "r=77", "r=77", "r=0"]
    );
    assert_eq!(
        [get("/"), get("/usage")].map(|request| weir.status(&request)),
        [429, 200]
    );
}

#[test]
fn a_hang_up_counts_toward_count_if() {
    let (weir, backend) =
        serve("limits: { misses: { key: ip, rate: 1/h, count_if: { status: 404 } } }");
    let mut connection = Connection::open(weir.address);
    connection.write(get("/").header("X-Hold", 1).bytes());
    backend.await_count(1);
    drop(connection);
    assert!(weir.send(&get("/")).retry_after() > 3_000);
}

#[test]
fn a_shed_request_gets_503_with_a_wait() {
    let (weir, backend) = serve(
        "upstreams: { app: { servers: 'BACKEND', max_in_flight: 2 } }\nroutes: [{ path: /low, priority: low }, { path: /* }]",
    );
    let mut running = Connection::open(weir.address);
    running.write(get("/").header("X-Hold", 1).bytes());
    backend.await_count(1);
    let shed = weir.send(&get("/low"));
    assert_eq!(
        (shed.status, shed.retry_after(), weir.status(&get("/"))),
        (503, 1, 200)
    );
}

#[test]
fn shadow_limits_forward_what_they_cannot_read() {
    let (weir, _) = serve(
        "limits:
  by-body: { key: json.user, rate: 1/h, mode: shadow }
  by-key: { key: [api_key, header.X-Org], rate: 1/h, mode: shadow }
routes: [{ methods: POST, login: { account: json.user, success: { status: 200 }, mode: shadow } }]",
    );
    let large = "x".repeat(200_000);
    let doubled = post("/", "{}")
        .header("X-Org", 1)
        .header("X-Org", 2)
        .key("a")
        .key("b");
    for request in [
        post("/", &large),
        post("/", "{bad"),
        post("/", "zip").header("Content-Encoding", "gzip"),
        doubled,
    ] {
        assert_eq!(weir.send(&request).body, request.body);
    }
    let chunked = |body: &str| post("/", body).header("Transfer-Encoding", "chunked");
    assert_eq!(
        weir.send(&chunked(&format!("30d40\r\n{large}\r\n0\r\n\r\n")))
            .text(),
        large
    );
    assert_eq!(
        weir.status(&chunked("1\r\na\r\nzz\r\n")),
        400,
        "a broken body is never passed on as whole"
    );
}

#[test]
fn a_request_can_meet_the_most_limits_that_a_config_may_have() {
    let limits: String = (0..1_000)
        .map(|number| format!("  l{number}: {{ key: ip, rate: 2/h, max_keys: 9 }}\n"))
        .collect();
    assert_eq!(
        serve(&format!("limits:\n{limits}"))
            .0
            .admitted(&get("/"), 3),
        2
    );
}
