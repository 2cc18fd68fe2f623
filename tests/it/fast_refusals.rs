//! Requests from an address that is being refused are read by a cheaper parser. Only a metric
//! shows it.

use std::io::Read;

use regex::Regex;

use crate::support::*;

const POLICY: &str = "log: { access: all }
response: { cors_origins: 'https://a.test' }
routes: [{ name: open, path: /open }, { name: denied, path: /denied, deny: 403 }, { name: rest }]
limits: { l: { key: ip, rate: 1/300d, routes: rest } }";

const FAST_REFUSALS: &str = "weir_fast_refusals_total";

const HEADS: [&str; 14] = [
    "GET /x?y=1 HTTP/1.1\r\nHost: a\r\nUser-Agent: b\r\n\r\n",
    "HEAD /x HTTP/1.1\r\nhost: a\r\nConnection: Keep-Alive\r\n\r\n",
    "GET /x HTTP/1.1\nHost: a\nAccept: text/html\nOrigin: https://a.test\n\n",
    "GET /denied HTTP/1.1\r\nHost: a\r\nX-Empty:\r\nX-Two: 1\r\nX-Two: 2\r\n\r\n",
    "GET /open?a=%20 HTTP/1.1\r\nHost: a\r\nX-CaSe: Kept\r\n\r\n",
    "GET /%zz HTTP/1.1\r\nHost: a\r\n\r\n",
    "GET /x HTTP/1.1\r\nHost: a b\r\n\r\n",
    "GET /x HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
    "GET /x HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
    "GET /x HTTP/1.0\r\n\r\n",
    "GET http://b/x HTTP/1.1\r\nHost: a\r\n\r\n",
    "POST /x HTTP/1.1\r\nHost: a\r\nContent-Length: 31\r\n\r\nGET /open HTTP/1.1\r\nHost: a\r\n\r\n",
    "POST /open HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
    "GET /x HTTP/1.1\r\nHost: a\r\n\r\nGET /open HTTP/1.1\r\nHost: a\r\n\r\nGET /x HTTP/1.1\r\nHost: a\r\n\r\n",
];

/// Without what differs from one request to the next.
fn steady(text: &str) -> String {
    let varying =
        r#"[0-9a-f]{32}|Date: .*|<time .*</time>|\d{7,}|"(time|server)":"[^"]*"|_ms":[\d.]+"#;
    Regex::new(varying)
        .unwrap()
        .replace_all(text, "~")
        .into_owned()
}

/// Sends `requests`, and reads until Weir closes the connection. Weir notes a refusal after it has written the
/// response, so a request on a new connection could otherwise overtake that note.
fn send_until_closed(weir: &Weir, requests: String) -> Vec<u8> {
    let mut connection = Connection::open(weir.address);
    connection.write(requests);
    let mut bytes = Vec::new();
    let _ = connection.0.read_to_end(&mut bytes);
    bytes
}

/// The answers, the log and the counts, when each head comes right after a request for `before`.
/// The last value is how many requests on the heads' connections were refused on the fast path.
fn outcome(before: [&str; 2]) -> (Vec<String>, Vec<String>, [u64; 2], u64) {
    let (weir, backend) = serve(POLICY);
    assert_eq!(weir.status(&get("/x")), 200);
    let (mut answers, mut fast_refusals) = (Vec::new(), 0);
    for head in HEADS {
        for path in before {
            let fields = "Host: a\r\nUser-Agent: before\r\nConnection: close";
            send_until_closed(&weir, format!("GET {path} HTTP/1.1\r\n{fields}\r\n\r\n"));
        }
        let (seen, fast_before) = (backend.count(), weir.metric(FAST_REFUSALS));
        let last = "GET /denied HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
        let bytes = send_until_closed(&weir, format!("{head}{last}"));
        assert!(bytes.starts_with(b"HTTP/1.1 "), "{head}");
        fast_refusals += weir.metric(FAST_REFUSALS) - fast_before;
        answers.push(format!(
            "{} forwarded; {}",
            backend.count() - seen,
            steady(&String::from_utf8_lossy(&bytes))
        ));
    }
    let limit = &weir.api("status")["limits"][0];
    let counts = ["allowed", "refused"].map(|name| limit[name].as_u64().unwrap());
    let log = weir.stop(Signal::SIGTERM).read("stdout");
    let mut lines: Vec<String> = log
        .lines()
        .filter(|line| !line.contains("before"))
        .map(steady)
        .collect();
    lines.sort();
    (answers, lines, counts, fast_refusals)
}

#[test]
fn a_request_fares_alike_after_a_refusal_and_after_an_admission() {
    let (general, shortcut) = (outcome(["/x", "/open"]), outcome(["/open", "/x"]));
    for (general, shortcut) in general.0.iter().zip(&shortcut.0) {
        assert_eq!(general, shortcut);
    }
    assert_eq!((general.1, general.2), (shortcut.1, shortcut.2));
    assert!(shortcut.3 > general.3, "{} and {}", shortcut.3, general.3);
}

#[test]
fn the_fast_path_is_taken_from_a_refusal_until_an_admission() {
    let (weir, _) = serve(POLICY);
    let mut connection = Connection::open(weir.address);
    let statuses = ["/x", "/x", "/x", "/x", "/open", "/x", "/open"]
        .map(|path| connection.send(&get(path)).status);
    assert_eq!(statuses, [200, 429, 429, 429, 200, 429, 200]);
    assert_eq!(weir.metric(FAST_REFUSALS), 2);
}
