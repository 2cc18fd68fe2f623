//! Tunnels, half-closes, cancellations and `Expect`.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::sync::mpsc;

use crate::assert_has;
use crate::support::*;

fn upgrading(request: Request, protocol: &str) -> Request {
    request
        .header("Connection", "Upgrade")
        .header("Upgrade", protocol)
}

/// Opens a tunnel, and gives its two ends as sockets.
fn tunnel(
    weir: SocketAddr,
    servers: &mpsc::Receiver<std::net::TcpStream>,
    request: &Request,
) -> [std::net::TcpStream; 2] {
    let client = Connection::socket(weir);
    let mut down = Connection::over(client.try_clone().unwrap());
    down.write(request.bytes());
    let server = servers.recv().unwrap();
    let mut up = Connection::over(server.try_clone().unwrap());
    let received = up.message().unwrap();
    assert_eq!(received.body, request.body);
    let protocol = received.header("upgrade").unwrap();
    up.write(format!(
        "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n"
    ));
    assert_eq!(down.head().unwrap().header("upgrade"), Some(protocol));
    [client, server]
}

#[test]
fn a_listed_upgrade_passes_and_either_side_may_close_first_while_the_other_goes_on() {
    let (sender, servers) = mpsc::channel();
    let address = scripted(move |socket| sender.send(socket).ok());
    let (weir, _) = serve(&format!(
        "upstreams: {{ app: 'h2c://{address}' }}\nroutes: [{{ upgrades: [tcp, SPDY/3.1] }}]
limits: {{ l: {{ key: ip, concurrency: 1, wait: 10s }} }}"
    ));
    let requests = [
        upgrading(post("/", "{}"), "tcp"),
        upgrading(get("/"), "h2c, spdy/3.1"),
        upgrading(get("/"), "websocket"),
    ];
    for (request, is_server_first) in requests
        .iter()
        .flat_map(|request| [(request, false), (request, true)])
    {
        let mut ends = tunnel(weir.address, &servers, request);
        if is_server_first {
            ends.reverse();
        }
        let [mut first, mut second] = ends;
        first.write_all(b"last words").unwrap();
        first.shutdown(Shutdown::Write).unwrap();
        assert_eq!(std::io::read_to_string(&second).unwrap(), "last words");

        let writer = std::thread::spawn(move || second.write_all(&vec![7; 8 << 20]).unwrap());
        assert_eq!(first.read_to_end(&mut Vec::new()).unwrap(), 8 << 20);
        writer.join().unwrap();
    }
}

#[test]
fn other_upgrades_are_not_passed_and_http_cannot_be_listed() {
    let (weir, backend) = serve("");
    assert_eq!(weir.status(&upgrading(get("/"), "tcp")), 200);
    assert_eq!(backend.last().header("upgrade"), None);
    assert_has!(
        Scratch::with("routes: [{ upgrades: H2C }]")
            .run("check")
            .err,
        "past every limit"
    );
}

#[test]
fn a_client_that_closes_its_sending_side_gets_its_answers() {
    let (weir, backend) = serve("limits: { l: { key: ip, rate: 3/s, burst: 1, wait: 5s } }");
    let requests = [
        get("/").header("X-Sleep", 300),
        post("/", "body"),
        get("/").header("X-Do", "stream"),
    ];
    for requests in [&requests[..1], &requests[..2], &requests[2..]] {
        let mut socket = Connection::socket(weir.address);
        socket
            .write_all(&requests.iter().flat_map(Request::bytes).collect::<Vec<_>>())
            .unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        let mut client = Connection::over(socket);
        for _ in requests {
            let head = client.head().unwrap();
            assert_eq!(head.status, 200, "{}", head.line);
            if head.header("transfer-encoding").is_some() {
                backend.release();
            }
            assert!(!client.body(head).unwrap().body.is_empty());
        }
        assert!(client.is_closed());
    }
}

/// An HTTP/2 connection on which frames are written by hand.
fn raw_http2(address: SocketAddr) -> Connection {
    let mut client = Connection::open(address);
    client.write(
        [
            &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
            &frame(4, 0, 0, &[]),
        ]
        .concat(),
    );
    client
}

/// `GET http://a/`, in HPACK.
const GET: &[u8] = &[0x82, 0x86, 0x84, 0x01, 1, b'a'];

/// The next frame's 9-byte head and its payload. `None` if the connection ends first.
fn next_frame(client: &mut Connection) -> Option<(Vec<u8>, Vec<u8>)> {
    let head = client.exactly(9)?;
    let payload = client.exactly(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize)?;
    Some((head, payload))
}

/// The header block of the next HEADERS frame on `stream`. `None` if the connection ends first.
fn next_head(client: &mut Connection, stream: u32) -> Option<Vec<u8>> {
    std::iter::from_fn(|| next_frame(client))
        .find(|(head, _)| head[3] == 1 && head[5..] == stream.to_be_bytes())
        .map(|(_, payload)| payload)
}

#[test]
fn a_browsers_cancellations_keep_its_connection_and_a_rapid_reset_loses_it() {
    let (weir, _) = serve("");
    for (cancelled, survives) in [(250, true), (20_000, false)] {
        let mut client = raw_http2(weir.address);
        let cancel = |number| {
            [
                frame(1, 5, 2 * number + 1, GET),
                frame(3, 0, 2 * number + 1, &[0, 0, 0, 8]),
            ]
            .concat()
        };
        client.write((0..cancelled).flat_map(cancel).collect::<Vec<_>>());
        client.write(frame(1, 5, 2 * cancelled + 1, GET));
        assert_eq!(
            next_head(&mut client, 2 * cancelled + 1).is_some(),
            survives,
            "{cancelled}"
        );
    }
    weir.await_log("is not served", 1);
}

/// Sends a PING, and returns whether its acknowledgement arrives before the connection ends.
fn is_alive(client: &mut Connection) -> bool {
    client.write(frame(6, 0, 0, &[0; 8]));
    std::iter::from_fn(|| next_frame(client)).any(|(head, _)| head[3] == 6)
}

#[test]
fn a_paused_connection_is_closed_once_1024_streams_wait_on_it() {
    let (weir, _) = serve(
        "client_ip: { trusted_proxies: 127.0.0.9 }\nlimits: { each: { key: ip, rate: 1/h } }",
    );
    let mut client = raw_http2(weir.address);
    let mut streams = (1..).step_by(2);
    for stream in streams.by_ref().take(102) {
        client.write(frame(1, 5, stream, GET));
        assert!(next_head(&mut client, stream).is_some());
    }
    weir.await_metric("weir_paced_refusals_total", 1);

    // Every tenth stream stays open, so that its refusal starts the next pause.
    let survives_a_hundred_more = |_: &u32| {
        let opened: Vec<u32> = streams.by_ref().take(100).collect();
        for stream in &opened {
            client.write(frame(1, 5, *stream, GET));
        }
        let is_open = is_alive(&mut client);
        for stream in opened.iter().filter(|stream| *stream % 20 != 1) {
            client.write(frame(3, 0, *stream, &[0, 0, 0, 8]));
        }
        is_open
    };
    let hundreds = (0..20).take_while(survives_a_hundred_more).count();
    assert!((10..20).contains(&hundreds), "{hundreds}");
    weir.await_log("cancels requests too quickly", 1);
}

#[test]
fn an_http2_client_is_told_to_continue_and_a_signed_expect_reaches_the_backend() {
    let (weir, backend) = serve("");
    let mut client = raw_http2(weir.address);
    let expect = [
        &[0x83, 0x86, 0x84, 0x01, 1, b'a', 0, 6][..],
        b"expect",
        &[12],
        b"100-continue",
    ]
    .concat();
    client.write(frame(1, 4, 1, &expect));
    assert!(
        next_head(&mut client, 1).is_some_and(|interim| interim.len() < 8),
        "only a status"
    );
    client.write(frame(0, 1, 1, b"body"));
    assert_eq!(next_head(&mut client, 1).unwrap()[0], 0x88, "200");
    assert_eq!(
        (
            backend.last().text().as_str(),
            backend.last().header("expect")
        ),
        ("body", None)
    );

    for signed in [
        post("/", "x").header(
            "Authorization",
            "AWS4-HMAC-SHA256 Credential=a, SignedHeaders=expect;host, Signature=b",
        ),
        post("/?X-Amz-SignedHeaders=expect%3Bhost", "x"),
        post("/", "x").header("Signature-Input", "a=(\"@method\" \"expect\")"),
    ] {
        let mut client = Connection::open(weir.address);
        assert_eq!(
            client.send(&signed.header("Expect", "100-continue")).status,
            100
        );
        assert_eq!(client.message().unwrap().status, 200);
        assert_eq!(backend.last().header("expect"), Some("100-continue"));
    }
}

#[test]
fn an_http2_request_may_name_only_one_host() {
    let (weir, backend) = serve("");
    let mut client = raw_http2(weir.address);
    client.write(frame(
        1,
        5,
        1,
        &[GET, &[0, 4], b"host", &[1, b'b']].concat(),
    ));
    assert_eq!(
        (next_head(&mut client, 1).unwrap()[0], backend.count()),
        (0x8c, 0),
        "400"
    );
}

#[test]
fn a_target_that_http2_cannot_hold_is_escaped_for_an_http2_server() {
    let (address, _runtime) = Http2::echo_server();
    let (weir, _) = serve(&format!("upstreams: {{ app: 'h2c://{address}' }}"));
    assert_eq!(weir.send(&post("/<a>?q=\"b\"", "echo")).text(), "echo");
}
