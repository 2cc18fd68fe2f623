//! A connection that ignores `Retry-After` is paused. A slow machine only makes a pause longer.

use std::time::{Duration, Instant};

use crate::support::*;

const POLICY: &str = "client_ip: { trusted_proxies: 127.0.0.9 }
routes: [{ name: scarce, path: /scarce }, { name: denied, path: /denied, deny: 403 }, { name: rest }]
limits: { each: { key: ip, rate: 1/h, routes: scarce } }";
const PAUSES: &str = "weir_paced_refusals_total";
const PAUSE: Duration = Duration::from_secs(1);

/// Sends requests until `count` have been refused.
fn be_refused(connection: &mut Connection, count: usize) {
    let statuses = std::iter::repeat_with(|| connection.send(&get("/scarce")).status);
    assert!(
        statuses
            .filter(|status| *status != 200)
            .take(count)
            .all(|status| status == 429)
    );
}

#[test]
fn the_refusal_after_the_hundredth_pauses_only_its_own_connection() {
    let (weir, _) = serve(POLICY);
    let mut flood = Connection::open(weir.address);
    be_refused(&mut flood, 50);
    until("the count has outlasted parking", || {
        weir.metric("weir_connections_parked_total") > 0
    });
    be_refused(&mut flood, 50);
    assert_eq!(flood.send(&get("/")).status, 200);
    assert_eq!(weir.metric(PAUSES), 0);

    let began = Instant::now();
    flood.write([get("/scarce").bytes(), get("/").bytes()].concat());
    let statuses = [(); 2].map(|()| flood.message().unwrap().status);
    assert_eq!(statuses, [429, 200]);
    assert!(began.elapsed() >= PAUSE);

    be_refused(&mut Connection::open(weir.address), 1);
    assert_eq!(weir.metric(PAUSES), 1);

    // A request that is sent during a pause is not lost in an upgrade.
    be_refused(&mut flood, 1);
    flood.write(get("/").bytes());
    let _successor = weir.upgrade();
    assert_eq!(flood.message().unwrap().status, 200);
}

#[test]
fn a_trusted_proxy_and_a_denial_are_never_paused_and_pacing_can_be_turned_off() {
    let (weir, _) = serve(POLICY);
    be_refused(&mut Connection::open_from(9, weir.address), 150);
    let mut scanner = Connection::open(weir.address);
    assert!((0..150).all(|_| scanner.send(&get("/denied")).status == 403));
    assert_eq!(weir.metric(PAUSES), 0);

    let (weir, _) = serve(&format!("{POLICY}\npace_refusals: false"));
    be_refused(&mut Connection::open(weir.address), 150);
    assert_eq!(weir.metric(PAUSES), 0);
}

#[test]
fn over_http2_sixteen_streams_start_after_each_pause_and_an_open_stream_goes_on() {
    let (weir, backend) = serve(POLICY);
    let client = Http2::open(weir.address, None);
    let open = client.start(&get("/").header("x-hold", 1));
    backend.await_count(1);
    assert_eq!(count(&client.at_once(&get("/scarce"), 101), 429), 100);
    let began = Instant::now();
    assert_eq!(client.send(&get("/scarce")).status, 429);
    weir.await_metric(PAUSES, 1);

    let waiting: Vec<_> = (0..17).map(|_| client.start(&get("/scarce"))).collect();
    backend.release();
    assert_eq!(client.status(open), Some(200));
    assert!(
        waiting
            .into_iter()
            .all(|stream| client.status(stream) == Some(429))
    );
    assert!(began.elapsed() >= 2 * PAUSE);
    assert_eq!(count(&client.at_once(&get("/"), 40), 200), 40);
}

#[test]
fn over_http2_a_client_that_waits_after_each_burst_is_never_paused() {
    let (weir, _) = serve(POLICY);
    let client = Http2::open(weir.address, None);
    for _ in 0..3 {
        assert!(count(&client.at_once(&get("/scarce"), 80), 429) >= 79);
        throughout(2 * PAUSE, "nothing is paused", || weir.metric(PAUSES) == 0);
    }
}
