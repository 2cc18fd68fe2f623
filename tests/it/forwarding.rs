//! What reaches the upstream, and what comes back.

use crate::support::*;

#[test]
fn the_backend_gets_the_original_bytes() {
    let (weir, backend) = serve("routes: [{ path: /api/*, strip_prefix: true }, { path: /* }]");
    // A request from another client could arrive just before the backend's connection is free
    // again.
    let mut connection = Connection::open(weir.address);
    for (sent, arrives) in [
        ("/check/QUJD//REVG?a=%2f&b=+", "/check/QUJD//REVG?a=%2f&b=+"),
        ("//API/Users%2f1?x=/api", "/Users%2f1?x=/api"),
        ("/api?x", "/?x"),
    ] {
        connection.send(&get(sent).header("x-MiXed", 1));
        assert_eq!(backend.last().target(), arrives);
    }
    assert!(
        backend
            .last()
            .headers
            .contains(&("x-MiXed".into(), "1".into()))
    );
    let answer = connection.send(&get("/").header("X-Reply", "y-MiXed: 2"));
    assert!(
        answer.headers.contains(&("y-MiXed".into(), "2".into()))
            && answer.line == "HTTP/1.1 200 Fine"
    );
    assert_eq!((answer.all("date").len(), backend.connections()), (1, 1));
    assert_eq!(
        ["/a b", "/a#b"].map(|target| weir.status(&get(target))),
        [400; 2],
        "neither is mended"
    );
}

#[test]
fn a_client_can_neither_forge_nor_remove_the_forwarding_headers() {
    let names = [
        "X-Forwarded-For",
        "X-Forwarded-Proto",
        "X-Forwarded-Host",
        "X-Request-Id",
        "X-Api-Key-Id",
        "X_Api_Plan",
        "X-Real-IP",
        "Forwarded",
    ];
    let forged = names
        .iter()
        .fold(get("/").header("Host", "shop.test:8"), |request, name| {
            request.header(name, "192.0.2.1")
        });
    let (weir, backend) = serve("client_ip: {}");
    weir.send(
        &forged
            .clone()
            .header("Connection", format!("X-Hop, Host, {}", names.join(", ")))
            .header("X-Hop", 1),
    );
    let seen = backend.last();
    assert_eq!(
        names.map(|name| seen.all(name).join(",")),
        [
            "127.0.0.1",
            "http",
            "shop.test:8",
            seen.header("x-request-id").unwrap(),
            "",
            "",
            "",
            ""
        ]
    );
    assert_eq!(
        (
            seen.header("x-request-id").unwrap().len(),
            seen.header("x-hop"),
            seen.header("host")
        ),
        (32, None, Some("shop.test:8"))
    );

    weir.reload("client_ip: { trusted_proxies: 127.0.0.0/8, trust_forwarded_host: true }");
    weir.send(&forged);
    let kept = names.map(|name| backend.last().all(name).join(","));
    assert_eq!(
        kept[..3],
        ["192.0.2.1, 127.0.0.1", "192.0.2.1", "192.0.2.1"]
    );
    assert!(kept[3] == "192.0.2.1" && kept[4..6] == ["", ""]);
}

#[test]
fn an_outbound_upstream_hears_nothing_of_the_client() {
    let (weir, backend) = serve(
        "upstreams: { app: { servers: 'BACKEND', host: upstream, forwarded_headers: false, request_headers: { set: { Authorization: Bearer ours } } } }",
    );
    weir.send(&get("/").client(1).header("Authorization", "theirs"));
    assert_eq!(
        backend
            .last()
            .headers
            .iter()
            .map(|(name, value)| format!("{}: {value}", name.to_lowercase()))
            .collect::<std::collections::BTreeSet<_>>(),
        [
            "authorization: Bearer ours".to_owned(),
            format!("host: {}", backend.address)
        ]
        .into()
    );
    weir.reload("upstreams: { app: { servers: 'BACKEND', host: api.example.test } }");
    weir.send(&get("/"));
    assert_eq!(backend.last().header("host"), Some("api.example.test"));
}

#[test]
fn large_bodies_stream_both_ways_in_constant_memory() {
    let (weir, _) = serve("");
    let peak = || {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", weir.process.0.id())).unwrap();
        status
            .lines()
            .find_map(|line| {
                line.strip_prefix("VmHWM:")?
                    .trim()
                    .strip_suffix(" kB")?
                    .parse::<u64>()
                    .ok()
            })
            .unwrap()
    };
    let (socket, before) = (Connection::socket(weir.address), peak());
    let (mut up, mut down) = (
        Connection::over(socket.try_clone().unwrap()),
        Connection::over(socket),
    );
    up.write(
        get("/")
            .method("POST")
            .header("X-Do", "echo")
            .header("Transfer-Encoding", "chunked")
            .bytes(),
    )
    .write_chunk(b"early");
    down.head().unwrap();
    assert_eq!(
        down.chunk().unwrap(),
        b"early",
        "the answer flows before the request has ended"
    );
    let writer = std::thread::spawn(move || {
        for _ in 0..4_096 {
            up.write_chunk(&[7; 65_536]);
        }
        up.write_chunk(b"");
    });
    let received: usize =
        std::iter::from_fn(|| Some(down.chunk().unwrap().len()).filter(|length| *length > 0)).sum();
    writer.join().unwrap();
    assert_eq!(received, 256 << 20);
    assert!(peak() - before < 32 << 10, "grew by {} kB", peak() - before);
}

#[test]
fn every_framing_is_carried() {
    let (weir, backend) = serve("");
    let mut connection = Connection::open(weir.address);
    assert_eq!(
        connection.send(&get("/").header("X-Do", "unframed")).text(),
        "to the end"
    );
    assert_eq!(
        connection
            .send(&get("/").method("HEAD"))
            .header("content-length"),
        Some("2")
    );
    assert_eq!(
        connection.send(&post("/", vec![1; 300_000])).body,
        vec![1; 300_000]
    );

    connection.write(
        get("/")
            .method("PUT")
            .header("Content-Length", 4)
            .header("Expect", "100-continue")
            .bytes(),
    );
    assert_eq!(connection.head().unwrap().status, 100);
    assert_eq!(connection.write("late").message().unwrap().text(), "late");

    connection.write(
        [
            post("/", "one").bytes(),
            post("/", "two").bytes(),
            get("/").bytes(),
        ]
        .concat(),
    );
    assert_eq!(
        [(); 3].map(|()| connection.message().unwrap().text()),
        ["one", "two", "ok"]
    );

    backend.release();
    let old = Connection::open(weir.address)
        .write("GET / HTTP/1.0\r\nX-Do: stream\r\n\r\n")
        .message()
        .unwrap();
    assert_eq!(
        (old.header("transfer-encoding"), old.text().as_str()),
        (None, "data: first\n\ndata: last\n\n")
    );
}

#[test]
fn a_websocket_holds_its_slot_until_it_ends() {
    let (weir, backend) = serve(
        "limits: { slots: { key: global, concurrency: 1 } }\ntimeouts: { body: 300ms, idle: 300ms }",
    );
    let upgrade = |protocol| {
        get("/")
            .header("Connection", "Upgrade")
            .header("Upgrade", protocol)
    };
    assert_eq!(
        (
            weir.status(&upgrade("h2c")),
            backend.last().header("upgrade")
        ),
        (200, None)
    );

    let mut socket = Connection::open(weir.address);
    assert_eq!(socket.send(&upgrade("websocket")).status, 101);
    for message in ["ping", "after a silence"] {
        assert_eq!(
            socket.write(message).exactly(message.len()).unwrap(),
            message.as_bytes()
        );
        let silence = std::time::Duration::from_millis(500);
        throughout(silence, "the socket has the slot", || {
            weir.status(&get("/")) == 429
        });
    }
    drop(socket);
    until("the slot is back", || weir.status(&get("/")) == 200);
}

#[test]
fn grpc_passes_with_its_trailers_and_is_refused_in_its_own_terms() {
    let (server, _running) = Http2::echo_server();
    let (weir, _) = serve(&format!(
        "upstreams: {{ app: 'h2c://{server}' }}\nlimits: {{ per-ip: {{ key: ip, rate: 2/h }} }}"
    ));
    let call = post("/pkg.Service/Method", vec![0; 2_000_000])
        .header("content-type", "application/grpc+proto")
        .header("te", "trailers");
    let client = Http2::open(weir.address, None);
    let answer = client.send(&call);
    assert_eq!(
        (
            answer.body.len(),
            answer.header("trailer:grpc-status"),
            answer.header("trailer:x-te")
        ),
        (2_000_000, Some("0"), Some("trailers"))
    );
    assert_eq!(weir.send(&post("/", "over HTTP/1")).text(), "over HTTP/1");

    let refusal = client.send(&call);
    assert_eq!(
        (
            refusal.status,
            refusal.line.as_str(),
            refusal.header("grpc-status")
        ),
        (200, "headers only", Some("8"))
    );
    assert!(
        (1_700_000..=1_800_000).contains(
            &refusal
                .header("grpc-retry-pushback-ms")
                .unwrap()
                .parse::<u64>()
                .unwrap()
        )
    );
}

#[test]
fn doubtful_framing_is_refused_or_closed_and_smuggles_nothing() {
    let (weir, backend) = serve("");
    let hidden = "GET /hidden HTTP/1.1\r\nHost: a\r\n\r\n";
    for (framing, body, expected) in [
        (
            "Content-Length: 99\r\nTransfer-Encoding: chunked",
            "0\r\n\r\n",
            200,
        ),
        ("Content-Length: 0\r\nContent-Length: 33", "", 400),
        ("Content-Length: 0, 0", "", 400),
        ("Content-Length: +0", "", 400),
        ("Content-Length : 33", "", 400),
        ("Transfer-Encoding: xchunked", "0\r\n\r\n", 400),
        ("Transfer-Encoding: identity, chunked", "0\r\n\r\n", 400),
        (
            "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
            "0\r\n\r\n",
            400,
        ),
        ("X: y\r\n Transfer-Encoding: chunked", "0\r\n\r\n", 400),
        ("Transfer-Encoding: chunked", "zz\r\n", 400),
        ("Transfer-Encoding: chunked", "1\r\nabc\r\n0\r\n\r\n", 400),
        ("Host: b", "", 400),
    ] {
        let mut connection = Connection::open(weir.address);
        let answer = connection
            .write(format!(
                "POST / HTTP/1.1\r\nHost: a\r\n{framing}\r\n\r\n{body}{hidden}"
            ))
            .message();
        assert_eq!(
            answer.map(|answer| answer.status),
            Some(expected),
            "{framing}"
        );
        assert!(connection.head().is_none(), "{framing}");
    }
    assert_eq!(
        weir.send(&post("/", hidden).header("Connection", "Content-Length"))
            .text(),
        hidden
    );
    assert!(
        backend
            .requests()
            .iter()
            .all(|request| request.target() == "/")
    );
    assert_eq!(
        [
            get("/").method("CONNECT"),
            get("/").header("Big", "x".repeat(70_000))
        ]
        .map(|request| weir.status(&request)),
        [400, 431]
    );
}
