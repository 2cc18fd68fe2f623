//! Pools, health, names and retries.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use crate::assert_has;
use crate::support::*;

#[test]
fn an_https_server_is_verified() {
    let authority = Authority::new();
    let backend = Backend::at("127.0.0.1:0", authority.issue("app.test").acceptor());
    let upstream = |tls: &str| {
        format!(
            "upstreams: {{ app: {{ servers: 'https://{}', tls: {{ {tls} }} }} }}",
            backend.address
        )
    };
    let weir = Scratch::new()
        .file("ca", authority.pem())
        .file("other", Authority::new().pem())
        .serve(&backend, &upstream("ca: ca, name: app.test"));
    assert_eq!(weir.send(&post("/", vec![7; 100_000])).body.len(), 100_000);
    // A kept connection must not outlive the settings that it was verified under.
    for (tls, status) in [
        ("ca: other, name: app.test", 502),
        ("ca: ca", 502),
        ("verify: false", 200),
    ] {
        weir.reload(&upstream(tls));
        assert_eq!(weir.status(&get("/")), status, "{tls}");
    }
    assert_has!(weir.log(), "invalid peer certificate");
}

#[test]
fn a_unix_socket_is_a_server() {
    let (files, backend) = (Scratch::new(), Backend::start());
    let listener = UnixListener::bind(files.path("app.sock")).unwrap();
    backend.accept(move || {
        listener
            .accept()
            .ok()
            .map(|(socket, _)| Connection::over(socket))
    });
    assert_eq!(
        files
            .serve(&backend, "upstreams: { app: 'unix:app.sock' }")
            .send(&post("/", "hello"))
            .text(),
        "hello"
    );
}

#[test]
fn health_checks_steer_traffic_and_outlive_a_reload_with_the_pools() {
    let servers = [Backend::start(), Backend::start()];
    let policy = |every| {
        format!(
            "upstreams: {{ app: {{ servers: ['{}', '{}'], health_check: {{ path: /healthz, every: {every}, fail_open: false }} }} }}",
            servers[0].url(),
            servers[1].url()
        )
    };
    let weir = Weir::start(&servers[0], &policy("50ms"));
    let served = || {
        servers.each_ref().map(|server| {
            server
                .requests()
                .iter()
                .filter(|request| request.target() == "/")
                .count()
        })
    };
    let healthy = |index: usize| {
        format!(
            "weir_upstream_healthy{{server=\"{}\",upstream=\"app\"}}",
            servers[index].url()
        )
    };
    assert_eq!(
        (
            weir.admitted(&get("/"), 10),
            served(),
            weir.metric(&healthy(0))
        ),
        (10, [5, 5], 1)
    );
    servers[0].always(500, "");
    weir.await_metric(&healthy(0), 0);
    weir.reload(&policy("1h"));
    assert_eq!((weir.admitted(&get("/"), 10), served()), (10, [5, 15]));
    until("only checks have opened further connections", || {
        servers[1].connections() == 1 + servers[1].count() - 15
    });

    weir.reload(&policy("50ms"));
    servers[1].always(503, "");
    weir.await_metric(&healthy(1), 0);
    assert_eq!(weir.send(&get("/")).retry_after(), 1);
    servers[0].always(200, "");
    until("the server is back", || weir.status(&get("/")) == 200);
}

#[test]
fn with_one_of_two_servers_killed_no_get_fails() {
    let (first, backend) = serve("");
    let second = Weir::start(&backend, "");
    let weir = Weir::start(
        &backend,
        &format!(
            "upstreams: {{ app: {{ servers: ['http://{}', 'http://{}'] }} }}",
            first.address, second.address
        ),
    );
    let statuses = under_traffic(
        |(): &mut ()| weir.status(&get("/").header("X-Sleep", 5)),
        || {
            backend.await_count(50);
            first.process.signal(Signal::SIGKILL);
            backend.await_count(backend.count() + 200);
        },
    );
    assert_eq!(count(&statuses, 200), statuses.len());
    assert_eq!(
        weir.admitted(&post("/", "a refused connection has had no effect"), 20),
        20
    );
    assert_has!(weir.ctl("status").out, "is DOWN");
}

#[test]
fn connections_closed_as_they_are_reused_fail_no_idempotent_request_and_repeat_none() {
    let (weir, backend) = serve("limits: { l: { key: global, rate: 600/day } }");
    let send = |number: usize| {
        let request =
            [get(""), post("", "body").method("PUT"), post("", "body")][number % 3].clone();
        (
            request.method.clone(),
            weir.status(
                &Request {
                    target: format!("/{number}"),
                    ..request
                }
                .header("X-Do", "close"),
            ),
        )
    };
    let outcomes = at_once(4, |thread| {
        (0..150)
            .map(|turn| send(thread * 150 + turn))
            .collect::<Vec<_>>()
    })
    .concat();
    assert!(
        outcomes
            .iter()
            .all(|(method, status)| *status == 200 || (method == "POST" && *status == 502)),
        "a retry is not charged either"
    );
    let targets: std::collections::BTreeSet<_> = backend
        .requests()
        .iter()
        .map(|request| request.target().to_owned())
        .collect();
    assert_eq!(targets.len(), backend.count());
}

#[test]
fn a_request_that_may_have_had_an_effect_is_not_sent_again() {
    let (weir, backend) = serve("");
    for (method, arrivals) in [("POST", 1), ("PATCH", 1), ("DELETE", 1), ("GET", 2)] {
        // On one connection, the second request comes after the first has left its server's one idle.
        let mut client = Connection::open(weir.address);
        client.send(&get("/"));
        let before = backend.count();
        let dropped = post("/", "x")
            .method(method)
            .header("X-Sleep", 600)
            .header("X-Do", "drop");
        assert_eq!(
            (client.send(&dropped).status, backend.count() - before),
            (502, arrivals),
            "{method}"
        );
    }
}

#[test]
fn answers_that_are_cut_short_or_malformed_do_not_pass_as_whole() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (weir, _) = serve(&format!(
        "upstreams: {{ app: 'http://{}' }}",
        listener.local_addr().unwrap()
    ));
    for (reply, expected) in [
        ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", vec![]),
        (
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
            vec![],
        ),
        ("nonsense\r\n\r\n", vec![502]),
        (
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\nunlabelled",
            vec![502],
        ),
        (
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: xchunked\r\n\r\n0\r\n\r\n",
            vec![502],
        ),
        (
            "HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n",
            vec![502],
        ),
        (
            "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
            vec![103, 204],
        ),
    ] {
        let mut client = Connection::open(weir.address);
        client.write(get("/").header("Connection", "close").bytes());
        let mut socket = listener.accept().unwrap().0;
        Connection::over(socket.try_clone().unwrap())
            .head()
            .unwrap();
        socket.write_all(reply.as_bytes()).unwrap();
        drop(socket);
        assert_eq!(
            std::iter::from_fn(|| Some(client.message()?.status)).collect::<Vec<_>>(),
            expected,
            "{reply}"
        );
    }
}

#[test]
fn the_head_of_an_answer_whose_body_never_comes_reaches_the_client() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (weir, _) = serve(&format!(
        "upstreams: {{ app: 'http://{}' }}",
        listener.local_addr().unwrap()
    ));
    // With the fault right behind the head, Weir has no pause in which to send that.
    for rest in [
        "Content-Length: 9\r\n\r\n",
        "Content-Length: 90000\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\nnonsense\r\n",
    ]
    .repeat(10)
    {
        let mut client = Connection::open(weir.address);
        client.write(get("/").bytes());
        let mut socket = listener.accept().unwrap().0;
        Connection::over(socket.try_clone().unwrap())
            .head()
            .unwrap();
        let reply = format!("HTTP/1.1 200 OK\r\n{rest}");
        socket.write_all(reply.as_bytes()).unwrap();
        drop(socket);
        assert_eq!(client.head().map(|head| head.status), Some(200), "{rest}");
    }
}

#[test]
fn an_http2_client_gets_one_length_and_none_with_204() {
    let (weir, _) = serve("");
    let client = Http2::open(weir.address, None);
    let twice = client.send(&get("/").header("X-Reply", "Content-Length: 2, 2"));
    assert_eq!(
        (twice.all("content-length"), twice.text().as_str()),
        (vec!["2"], "ok")
    );
    let empty = client.send(&get("/").header("X-Status", 204));
    assert_eq!((empty.status, empty.header("content-length")), (204, None));
}

#[test]
fn a_server_is_heard_while_it_does_not_read_and_then_gets_every_byte() {
    const SIZE: usize = 32 << 20;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (weir, _) = serve(&format!(
        "upstreams: {{ app: {{ servers: 'http://{}', timeouts: {{ response: 1h }} }} }}",
        listener.local_addr().unwrap()
    ));
    let socket = Connection::socket(weir.address);
    let mut up = socket.try_clone().unwrap();
    let mut down = Connection::over(socket);
    down.write(
        get("/")
            .header("Connection", "Upgrade")
            .header("Upgrade", "websocket")
            .bytes(),
    );
    let mut server = Connection::over(listener.accept().unwrap().0);
    assert!(
        server
            .head()
            .unwrap()
            .headers
            .contains(&("Upgrade".into(), "websocket".into()))
    );
    server.write(
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n",
    );
    assert_eq!(down.head().unwrap().status, 101);

    let bytes: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(SIZE / 251);
    let mut rest = &bytes[..];
    up.set_write_timeout(Some(std::time::Duration::from_millis(500)))
        .unwrap();
    while let Ok(sent @ 1..) = up.write(rest) {
        rest = &rest[sent..];
    }
    assert!(!rest.is_empty(), "every buffer on the way is full");
    server.write("hello");
    assert_eq!(down.exactly(5).unwrap(), b"hello");
    up.set_write_timeout(None).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| up.write_all(rest).unwrap());
        assert!(server.exactly(bytes.len()).unwrap() == bytes);
    });
}

#[test]
fn a_busy_gateway_holds_back_no_part_of_an_answer() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (weir, _) = serve(&format!(
        "threads: 1\nupstreams: {{ app: 'http://{}' }}",
        listener.local_addr().unwrap()
    ));
    let mut clients = [(); 30].map(|()| Connection::open(weir.address));
    clients
        .iter_mut()
        .for_each(|client| _ = client.write(get("/").bytes()));
    let mut servers = [(); 30].map(|()| Connection::over(listener.accept().unwrap().0));
    servers
        .iter_mut()
        .for_each(|server| _ = server.head().unwrap());
    // It wakes to all the answers at once, and each is cut short.
    weir.process.signal(Signal::SIGSTOP);
    servers.into_iter().for_each(|mut server| {
        _ = server.write("HTTP/1.1 200 OK\r\nX: y\r\nContent-Length: 9\r\n\r\nhalf")
    });
    weir.process.signal(Signal::SIGCONT);
    for mut client in clients {
        assert_eq!(
            (client.head().map(|head| head.status), client.exactly(4)),
            (Some(200), Some(b"half".to_vec()))
        );
    }
}

#[test]
fn an_upload_that_stalls_after_the_answer_has_begun_ends_with_the_response_timeout() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let upstream = format!(
        "servers: 'http://{}', timeouts: {{ response: 1s, idle: 1h }}",
        listener.local_addr().unwrap()
    );
    let (weir, _) = serve(&format!("upstreams: {{ app: {{ {upstream} }} }}"));
    let address = weir.address;
    std::thread::spawn(move || {
        _ = Connection::open(address).write(post("/", vec![0; 32 << 20]).bytes())
    });
    let mut server = Connection::over(listener.accept().unwrap().0);
    server.write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    weir.await_log("silent for 1s", 1);
}

#[test]
fn a_name_is_followed_to_a_new_address() {
    let port = free_port();
    let servers =
        ["127.0.0.2", "127.0.0.3"].map(|ip| Backend::at(&format!("{ip}:{port}"), Connection::over));
    let files = Scratch::with(&format!(
        "upstreams: {{ app: 'http://moving.test:{port}' }}"
    ))
    .file("hosts", "127.0.0.2 moving.test\n");
    let command = files
        .shell("LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_DISABLE_DEEPBIND=1 NSS_WRAPPER_HOSTS=hosts exec \"$0\" run");
    let weir = files.launch(command);
    assert_eq!((weir.status(&get("/")), servers[0].count()), (200, 1));
    until("requests reach the new address", || {
        // The resolver notices a change by the file's time, in whole seconds.
        std::fs::OpenOptions::new()
            .write(true)
            .open(weir.files.path("hosts"))
            .unwrap()
            .write_all(b"127.0.0.3")
            .unwrap();
        assert_eq!(weir.status(&get("/")), 200);
        servers[1].count() > 0
    });
}
