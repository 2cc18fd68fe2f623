//! What must hold of the decision API's calls, and of the requests that a `decide` listener rebuilds.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::limit::MAX_COUNT;
use crate::proxy::{TakeCall, parse_settlement, rebuild_request};
use crate::request::{ClientIp, Head, Scheme};
use crate::server::Asker;

/// The body of a call. A call that is accepted can be written down and read again as the same call.
pub fn api_call(input: &[u8]) {
    if let Ok((_, units)) = parse_settlement(input) {
        assert!(units.iter().all(|units| *units <= MAX_COUNT));
    }
    let Ok(call) = TakeCall::parse(input) else {
        return;
    };
    if call.entries.iter().any(|entry| entry.key_values().is_err()) {
        return;
    }
    let written = serde_json::to_vec(&call.entries).expect("entries can be written");
    let again = TakeCall::parse(&written).expect("what was written can be read");
    let terms = |call: &TakeCall| (call.fingerprint(), call.wait, call.hold, call.id.clone());
    assert_eq!(terms(&again), terms(&call));
}

/// A visitor's header lines, as `name:value`, before those that the proxy adds. They may make the decision fail,
/// but they never change the request or the address that is judged.
pub fn original_request(input: &[u8]) {
    let line = |line: &[u8]| {
        let (name, value) = line.split_at(memchr::memchr(b':', line)?);
        HeaderName::from_bytes(name)
            .ok()
            .zip(HeaderValue::from_bytes(&value[1..]).ok())
    };
    let mut headers: HeaderMap = input
        .split(|&byte| byte == b'\n')
        .filter_map(line)
        .take(100)
        .collect();
    for (name, value) in [
        ("x-original-method", "PUT"),
        ("x-forwarded-method", "PUT"),
        ("x-original-uri", "/a?b"),
        ("x-forwarded-uri", "/a?b"),
        ("x-forwarded-host", "a.test"),
        ("x-forwarded-proto", "https"),
        ("x-real-ip", "192.0.2.1"),
        ("x-forwarded-for", "192.0.2.1"),
        ("x-weir-request-id", "1"),
    ] {
        headers.append(name, HeaderValue::from_static(value));
    }
    let head = Head {
        method: "PUT",
        target: b"/a?b",
        authority: b"a.test",
        headers: &headers,
        scheme: Scheme::Http,
        port: 0,
        is_upload: false,
    };
    for asker in [Asker::Nginx, Asker::Caddy, Asker::Traefik, Asker::Envoy] {
        if let Ok((request, ip, scheme)) = rebuild_request(asker, &head, &ClientIp::default()) {
            assert_eq!(
                (
                    request.method.as_str(),
                    &request.target[..],
                    &request.authority[..]
                ),
                (head.method, head.target, head.authority)
            );
            assert!(ip == IpAddr::from([192, 0, 2, 1]) && scheme == Scheme::Https);
        }
    }
}
