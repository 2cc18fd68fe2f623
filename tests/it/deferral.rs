//! In a flood of refusals on new connections, the kernel holds a connection back until it speaks.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::assert_has;
use crate::support::*;

const POLICY: &str = "timeouts: { header: 20s }
routes: [{ name: open, path: /open }, { name: rest }]
limits: { l: { key: ip, rate: 1/300d, routes: rest } }";

/// Some refused requests, each on a connection of its own.
fn burst(address: SocketAddr) -> u16 {
    let send = |_| {
        let mut connection = Connection::open(address);
        connection.write(get("/").header("Connection", "close").bytes());
        connection
    };
    let connections: Vec<Connection> = (0..50).map(send).collect();
    for mut connection in connections {
        assert_eq!(connection.message().unwrap().status, 429);
    }
    429
}

/// A connection that has sent nothing, if the kernel has kept it from the gateway.
fn held_connection(address: SocketAddr) -> Option<TcpStream> {
    const SYN_RECEIVED: &str = "03";
    let socket = TcpStream::connect(address).ok()?;
    socket
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    let (theirs, ours) = (address.port(), socket.local_addr().unwrap().port());
    let entry = format!("0100007F:{theirs:04X} 0100007F:{ours:04X} {SYN_RECEIVED}");
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    table.contains(&entry).then_some(socket)
}

fn flood_until_held(address: SocketAddr) -> Connection {
    Connection::over(eventually("a connection is held", || {
        for _ in 0..5 {
            burst(address);
        }
        held_connection(address)
    }))
}

fn flooded() -> (Weir, Backend) {
    let (weir, backend) = serve(POLICY);
    assert_eq!(weir.status(&get("/")), 200);
    flood_until_held(weir.address);
    (weir, backend)
}

#[test]
fn a_held_connection_is_served_when_it_speaks_and_closed_if_it_never_does() {
    let (weir, _backend) = flooded();
    let mut visitor = flood_until_held(weir.address);
    assert_eq!(visitor.send(&get("/open")).status, 200);
    weir.reload(&POLICY.replace("20s", "1s"));
    assert!(flood_until_held(weir.address).is_closed());

    until("connections are accepted at once again", || {
        held_connection(weir.address).is_none()
    });
}

#[test]
fn an_upgrade_in_the_flood_loses_no_connection() {
    let (mut weir, _backend) = flooded();
    let address = weir.address;
    let mut successor = None;
    under_traffic(
        |(): &mut ()| burst(address),
        || {
            let mut visitor = flood_until_held(address);
            successor = Some(weir.upgrade());
            assert_eq!(visitor.send(&get("/open")).status, 200);
            assert!(weir.exit().success());
        },
    );
    let mut visitor = flood_until_held(address);
    assert_eq!(visitor.send(&get("/open")).status, 200);
    until("connections are accepted at once again", || {
        held_connection(address).is_none()
    });
}

#[test]
fn a_stop_in_the_flood_serves_what_is_held_and_then_closes_the_port() {
    let (weir, backend) = flooded();
    let mut visitor = flood_until_held(weir.address);
    weir.process.signal(Signal::SIGTERM);
    until("the stop has begun", || {
        held_connection(weir.address).is_none()
    });
    visitor.write(get("/open").header("X-Hold", 1).bytes());
    backend.await_count(2);
    until("the port is closed", || {
        TcpStream::connect(weir.address).is_err()
    });
    backend.release();
    assert_eq!(visitor.message().unwrap().status, 200);
}

/// The log of a gateway that got `signals` while connections were held. On a busy machine the
/// flood can be over before they come, and it is then tried again.
fn log_of_a_stop(policy: &str, signals: &[Signal]) -> String {
    for _ in 0..5 {
        let (mut weir, _backend) = flooded();
        weir.reload(policy);
        flood_until_held(weir.address);
        for signal in signals {
            weir.process.signal(*signal);
        }
        assert!(weir.exit().success());
        weir.await_log("stopped", 1);
        if weir.log().contains("held back") {
            return weir.log();
        }
    }
    panic!("no stop began while connections were held");
}

#[test]
fn a_second_signal_ends_the_wait_for_held_connections() {
    // Both orders are there when it wakes.
    let signals = [
        Signal::SIGSTOP,
        Signal::SIGTERM,
        Signal::SIGINT,
        Signal::SIGCONT,
    ];
    let log = log_of_a_stop(POLICY, &signals);
    assert!(!log.contains("draining"), "{log}");
}

#[test]
fn a_short_drain_is_not_all_spent_on_held_connections() {
    let policy = POLICY.replace("header: 20s", "header: 20s, drain: 1s");
    assert_has!(log_of_a_stop(&policy, &[Signal::SIGTERM]), "draining");
}

#[test]
fn tls_and_http2_are_served_while_connections_are_held() {
    let (authority, backend) = (Authority::new(), Backend::start());
    let site = authority.issue("localhost");
    let listen = "listen: ['127.0.0.1:0', { address: '127.0.0.1:0', tls: { cert: site.pem, key: site.key } }]";
    let weir = Scratch::new()
        .certificate("site", &site)
        .serve(&backend, &format!("{listen}\n{POLICY}"));
    let (plain, tls) = (weir.listeners[0], weir.listeners[1]);
    assert_eq!(weir.status(&get("/")), 200);
    assert_eq!(weir.metric("weir_accepts_deferred"), 0);

    under_traffic(
        |(): &mut ()| burst(plain),
        || {
            eventually("a connection is held", || held_connection(tls));
            weir.await_metric("weir_accepts_deferred", 1);
            for (path, status) in [("/open", 200), ("/", 429)] {
                let request = get(path);
                let (mut http1, _) = authority.connect(tls, "localhost");
                assert_eq!(http1.send(&request).status, status);
                let http2 = Http2::open(tls, Some(&authority));
                assert_eq!(http2.send(&request).status, status);
                let in_the_clear = Http2::open(plain, None);
                assert_eq!(in_the_clear.send(&request).status, status);
            }
        },
    );
    weir.await_metric("weir_accepts_deferred", 0);
}
