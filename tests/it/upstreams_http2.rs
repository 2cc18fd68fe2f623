//! HTTP/2 servers that misbehave.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::support::*;

/// A server that speaks just enough HTTP/2. For the nth request of all, `act` is given n and the
/// stream's id, and returns the frames to send and whether to close. The result counts requests and
/// connections.
fn raw_http2(act: fn(usize, u32) -> (Vec<u8>, bool)) -> (Weir, Arc<[AtomicUsize; 2]>) {
    let (listener, counts) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        Arc::<[AtomicUsize; 2]>::default(),
    );
    let upstream = format!(
        "servers: 'h2c://{}', timeouts: {{ response: 2s }}",
        listener.local_addr().unwrap()
    );
    let serve_one = move |mut peer: Connection, counts: &[AtomicUsize; 2]| {
        counts[1].fetch_add(1, SeqCst);
        peer.write([frame(4, 0, 0, &[]), frame(4, 1, 0, &[])].concat())
            .exactly(24)?;
        loop {
            let head = peer.exactly(9)?;
            peer.exactly(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize)?;
            if head[3] <= 1 && head[4] & 1 == 1 {
                let (frames, closes) = act(counts[0].fetch_add(1, SeqCst), head[8].into());
                peer.write(frames);
                (!closes).then_some(())?;
            }
        }
    };
    let shared = counts.clone();
    std::thread::spawn(move || {
        for (socket, counts) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
            std::thread::spawn(move || -> Option<()> {
                serve_one(Connection::over(socket), &counts)
            });
        }
    });
    (
        serve(&format!("upstreams: {{ app: {{ {upstream} }} }}")).0,
        counts,
    )
}

/// A whole answer of 200.
fn fine(stream: u32) -> (Vec<u8>, bool) {
    (frame(1, 5, stream, &[0x88]), false)
}

#[test]
fn a_post_is_sent_again_only_if_an_http2_server_says_that_it_did_nothing() {
    let (weir, counts) = raw_http2(|number, stream| {
        let go_away = |last: u32| frame(7, 0, 0, &[last.to_be_bytes(), [0; 4]].concat());
        match number {
            0 => (go_away(0), false),
            1 => (frame(3, 0, stream, &[0, 0, 0, 7]), false),
            3 => (go_away(stream), true),
            _ => fine(stream),
        }
    });
    let outcome = || (weir.status(&post("/", "once")), counts[0].load(SeqCst));
    assert_eq!(
        [outcome(), outcome(), outcome()],
        [(200, 3), (502, 4), (200, 5)]
    );
    assert!(!weir.log().contains("is failing"));
}

#[test]
fn a_silent_http2_connection_is_replaced_and_a_bad_request_blames_no_server() {
    let (weir, counts) = raw_http2(|number, stream| {
        if number == 0 {
            (Vec::new(), false)
        } else {
            fine(stream)
        }
    });
    assert_eq!([weir.status(&get("/")), weir.status(&get("/"))], [504, 200]);
    for host in ["a:b:c", "[", "[::1]x", "a]"] {
        assert_eq!(weir.status(&get("/").header("Host", host)), 400, "{host}");
    }
    assert_eq!(
        ["[::1]:80", "a.:", "a_b.test."].map(|host| weir.status(&get("/").header("Host", host))),
        [200; 3]
    );
    assert_eq!(
        (counts[1].load(SeqCst), weir.log().contains("is failing")),
        (2, false)
    );
}

#[test]
fn a_grpc_stream_whose_server_dies_ends_as_unavailable() {
    let (weir, _) = raw_http2(|_, stream| (frame(1, 4, stream, &[0x88]), true));
    let answer = Http2::open(weir.address, None)
        .send(&post("/", "call").header("content-type", "application/grpc"));
    assert_eq!(
        answer
            .header("trailer:grpc-status")
            .or(answer.header("grpc-status")),
        Some("14")
    );
}
