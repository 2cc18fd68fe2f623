//! At each cap the heaviest client gives way, and a block ends what its client has open.

use crate::assert_has;
use crate::support::*;

const HEAVY: u8 = 2;
const MODEST: u8 = 3;

fn reached(cap: &str) -> String {
    format!("weir_cap_reached_total{{cap=\"{cap}\"}}")
}

fn status_from(last: u8, weir: &Weir) -> Option<u16> {
    let mut connection = Connection::open_from(last, weir.address);
    connection
        .write(get("/").bytes())
        .message()
        .map(|answer| answer.status)
}

#[test]
fn a_newcomer_takes_an_idle_or_dripping_connection_of_the_heaviest_before_an_active_one() {
    let (weir, backend) = serve("max_connections: 3\ntimeouts: { header: 2min }");
    // One at a time, or two threads could seat them in another order.
    let [mut active, mut dripping, mut idle] = [1, 2, 3].map(|count| {
        let connection = Connection::open_from(HEAVY, weir.address);
        weir.await_metric("weir_connections", count);
        connection
    });
    active.write(get("/").header("X-Hold", 1).bytes());
    dripping.write("GET / HT");
    backend.await_count(1);
    assert_eq!(status_from(HEAVY, &weir), None);

    let mut modest = Connection::open_from(MODEST, weir.address);
    assert_eq!(modest.send(&get("/")).status, 200);
    assert!(dripping.is_closed());
    assert_eq!(status_from(4, &weir), Some(200));
    assert!(idle.is_closed());
    backend.release();
    assert_eq!(active.message().unwrap().status, 200);
    assert_eq!(weir.metric(&reached("connections")), 3);
    assert_has!(weir.ctl("status").ok().out, "connections: 3 times");
}

#[test]
fn one_address_cannot_take_every_descriptor() {
    let backend = Backend::start();
    let files = Scratch::new().file(
        "weir.yaml",
        Scratch::config(&backend.url(), "timeouts: { header: 2min }"),
    );
    let command = files.shell("ulimit -n 128; exec \"$0\" run");
    let weir = files.launch(command);
    let _held: Vec<_> = (0..200)
        .map(|_| Connection::open_from(HEAVY, weir.address))
        .collect();
    until("the modest client is served", || {
        status_from(MODEST, &weir) == Some(200)
    });
}

#[test]
fn max_connections_per_ip_spares_a_proxy_and_counts_the_client_that_it_names() {
    let (weir, _) = serve(
        "max_connections: 8\nmax_connections_per_ip: 2\nlisten: ['127.0.0.1:0', { address: '127.0.0.4:0', proxy_protocol: true }]",
    );
    let _held = [HEAVY, HEAVY, 1, 1, 1].map(|last| Connection::open_from(last, weir.address));
    weir.await_metric("weir_connections", 5);
    assert_eq!(
        [HEAVY, MODEST, 1].map(|last| status_from(last, &weir)),
        [None, Some(200), Some(200)]
    );

    let through_proxy = |client: &str| {
        let mut connection = Connection::open_from(1, weir.listeners[1]);
        connection
            .write(format!("PROXY TCP4 {client} 127.0.0.4 1 2\r\n"))
            .write(get("/").bytes());
        (connection.message().is_some(), connection)
    };
    weir.await_metric("weir_connections", 5);
    let answers = ["192.0.2.1", "192.0.2.1", "192.0.2.2", "192.0.2.1"].map(through_proxy);
    assert_eq!(
        answers.each_ref().map(|(is_served, _)| *is_served),
        [true, true, true, false]
    );
    assert_eq!(
        ["connections_per_ip", "connections"].map(|cap| weir.metric(&reached(cap))),
        [2, 0]
    );
}

#[test]
fn the_owner_logs_in_while_one_address_has_every_body_slot() {
    let (weir, _) = serve(&format!(
        "{}\ntimeouts: {{ header: 1min }}",
        crate::login::policy("")
    ));
    let mut slow: Vec<_> = (0..1_024).map(|_| Connection::open(weir.address)).collect();
    let head = post("/login", "")
        .client(1)
        .header("Content-Length", 9)
        .header("Expect", "100-continue");
    assert!(
        slow.iter_mut()
            .all(|connection| connection.send(&head).status == 100)
    );
    assert_eq!(
        weir.status(&crate::login::attempt("pat", "right").client(2)),
        200
    );
    assert_eq!(slow[0].message().unwrap().status, 503);
}

#[test]
fn clients_that_do_not_read_lose_their_connections_at_max_buffered() {
    let (weir, backend) = serve("max_buffered: 4m");
    let page = "x".repeat(1 << 20);
    backend.always(200, &page);
    let mut modest = Connection::open_from(MODEST, weir.address);
    assert_eq!(modest.send(&get("/")).body.len(), page.len());

    let mut deaf = Connection::open_from(HEAVY, weir.address);
    let no_window = frame(4, 0, 0, &[0, 4, 0, 0, 0, 0]);
    deaf.write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        .write(no_window);
    let requests = (0..100).map(|number| frame(1, 5, 2 * number + 1, b"\x82\x86\x84\x01\x01a"));
    deaf.write(requests.collect::<Vec<_>>().concat());
    weir.await_metric(&reached("buffered"), 1);
    assert!(deaf.is_closed());
    assert_eq!(modest.send(&get("/")).body.len(), page.len());
}

#[test]
fn behind_a_proxy_only_the_heavy_clients_streams_end_at_max_buffered() {
    let (weir, backend) =
        serve("max_buffered: 1MiB\nlimits: { one: { key: global, concurrency: 1, wait: 2min } }");
    backend.always(200, "ok");
    let proxy = Http2::open(weir.address, None);
    let running = proxy.start(&get("/").client(1).header("X-Hold", 1));
    backend.await_count(1);
    let modest = proxy.start(&get("/").client(2));
    let _heavy: Vec<_> = (0..20)
        .map(|_| proxy.start(&post("/", vec![0; 200_000]).client(3)))
        .collect();
    until("they are cut down to the cap", || {
        weir.metric(&reached("buffered")) >= 15
    });
    backend.release();
    assert_eq!(
        [proxy.status(running), proxy.status(modest)],
        [Some(200); 2]
    );
}

#[test]
fn unfinished_heads_count_against_max_buffered() {
    let (weir, _) = serve("max_buffered: 1MiB\ntimeouts: { header: 2min }");
    let mut modest = Connection::open_from(MODEST, weir.address);
    modest.write("GET / HTTP/1.1\r\nHost: a\r\n");
    let mut heavy: Vec<_> = (0..40)
        .map(|_| Connection::open_from(HEAVY, weir.address))
        .collect();
    for connection in &mut heavy {
        connection.write(format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(60_000)));
    }
    until("they are cut down to the cap", || {
        weir.metric(&reached("buffered")) >= 23
    });
    assert_eq!(modest.write("\r\n").message().unwrap().status, 200);
}

#[test]
fn a_block_ends_an_addresses_connections_and_each_new_one_after_its_403() {
    let (weir, backend) = serve("");
    let [mut idle, mut streaming] = [(); 2].map(|()| Connection::open_from(HEAVY, weir.address));
    let mut other = Connection::open_from(MODEST, weir.address);
    streaming
        .write(get("/").header("X-Do", "stream").bytes())
        .head()
        .unwrap();
    assert_eq!(
        [idle.send(&get("/")).status, other.send(&get("/")).status],
        [200, 200]
    );

    weir.ctl("block --ip 127.0.0.2 --for 1h").ok();
    assert!(idle.is_closed() && streaming.is_closed());
    let mut again = Connection::open_from(HEAVY, weir.address);
    assert_eq!(again.send(&get("/")).status, 403);
    let mut multiplexed = Connection::open_from(HEAVY, weir.address);
    multiplexed
        .write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        .write(frame(4, 0, 0, &[0, 4, 0, 0, 0, 0]));
    multiplexed.write(frame(1, 5, 1, b"\x82\x86\x84\x01\x01a"));
    assert!(again.is_closed() && multiplexed.is_closed());
    assert_eq!(other.send(&get("/")).status, 200);
    assert_eq!(backend.count(), 4);
}

#[test]
fn behind_a_proxy_a_block_ends_only_that_clients_requests_on_every_instance() {
    let (_redis, [first, second], backend) =
        crate::redis::fleet("limits: { slots: { key: global, concurrency: 2 } }");
    let proxy = Http2::open(second.address, None);
    let [blocked, other] =
        [1, 2].map(|client| proxy.start(&get("/").client(client).header("X-Hold", 1)));
    backend.await_count(2);
    first.ctl("block --ip 10.0.1.1 --for 1h").ok();
    assert_eq!(proxy.status(blocked), None);
    until("its slot is free", || {
        proxy.send(&get("/").client(3)).status == 200
    });
    backend.release();
    assert_eq!(proxy.status(other), Some(200));
}

#[test]
fn a_burst_from_one_client_does_not_make_a_healthy_redis_count_as_down() {
    let (redis, backend) = (Redis::start("save ''", &[]), Backend::start());
    let weir = Weir::start(
        &backend,
        &format!(
            "redis: {{ url: '{}', timeout: 100ms }}\nlimits: {{ all: {{ key: global, rate: 100/h, on_store_error: open }} }}",
            redis.url()
        ),
    );
    let statuses = at_once(8, |_| {
        Http2::open(weir.address, None).at_once(&get("/"), 250)
    })
    .concat();
    let count = |status| statuses.iter().filter(|other| **other == status).count();
    assert_eq!(
        (
            count(200),
            count(429),
            weir.metric("weir_store_errors_total")
        ),
        (100, 1_900, 0)
    );
}

#[test]
fn uploads_that_wait_on_one_http2_connection_do_not_starve_the_admitted_one() {
    let (weir, backend) = serve("limits: { one: { key: global, concurrency: 1, wait: 2min } }");
    backend.always(200, "ok");
    let upload = post("/", vec![b'x'; 1 << 20]);
    assert_eq!(
        Http2::open(weir.address, None).at_once(&upload, 30),
        [200; 30]
    );
}

#[test]
fn when_descriptors_run_out_the_heaviest_gives_way_and_the_backend_is_not_blamed() {
    for is_active in [false, true] {
        let backend = Backend::start();
        let policy = "timeouts: { header: 2min }
upstreams: { app: { servers: 'BACKEND', health_check: { path: /, every: 100ms, fail_open: false } } }";
        let files = Scratch::new().file("weir.yaml", Scratch::config(&backend.url(), policy));
        let command = files.shell("ulimit -n 128; exec \"$0\" run");
        let weir = files.launch(command);
        let mut held = Vec::new();
        // Each visitor's backend connection is dropped, so the next needs a new descriptor.
        let visit = get("/").header("X-Do", "unframed");
        for visitor in 3..40 {
            for _ in 0..7 {
                let mut connection = Connection::open_from(HEAVY, weir.address);
                if is_active {
                    connection.write(get("/").header("X-Hold", 1).bytes());
                }
                held.push(connection);
            }
            let response = Connection::open_from(visitor, weir.address).send(&visit);
            assert_eq!(response.status, 200);
        }
        assert!(weir.metric(&reached("connections")) > 100);
        assert!(!weir.log().contains("upstream `app`"), "{}", weir.log());
        backend.release();
    }
}

#[test]
fn one_http2_connection_cannot_take_every_descriptor_with_its_streams() {
    let backend = Backend::start();
    let files = Scratch::new().file("weir.yaml", Scratch::config(&backend.url(), ""));
    let command = files.shell("ulimit -n 96; exec \"$0\" run");
    let weir = files.launch(command);
    let mut modest = [(); 3].map(|()| Connection::open_from(MODEST, weir.address));
    let mut heavy = Connection::open_from(HEAVY, weir.address);
    heavy
        .write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        .write(frame(4, 0, 0, &[]));
    // `GET /` for the host `a`, with `X-Hold: 1`.
    let head = b"\x82\x86\x84\x01\x01a\x00\x06x-hold\x011";
    for stream in 0..96 {
        heavy.write(frame(1, 5, 2 * stream + 1, head));
    }
    assert!(heavy.is_closed());
    assert!(
        modest
            .iter_mut()
            .all(|connection| connection.send(&get("/")).status == 200)
    );
    backend.release();
}
