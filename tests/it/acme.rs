//! Certificates from a real ACME server.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::assert_has;
use crate::layout::files_under;
use crate::support::*;

const HOUR: u64 = 3_600;

fn acme(pebble: &Pebble, hosts: &str) -> String {
    format!(
        "acme: {{ hosts: [{hosts}], agree_to_terms: true, email: ops@example.test, directory: '{}', ca: ca.pem }}\n",
        pebble.directory()
    )
}

/// With TLS alone, on the port that the authority checks.
fn tls_only(pebble: &Pebble, hosts: &str) -> String {
    format!(
        "listen: {{ address: '127.0.0.1:{}', tls: acme }}\nstate_dir: state\n{}",
        pebble.tls_port,
        acme(pebble, hosts)
    )
}

fn trusting(pebble: &Pebble) -> Scratch {
    Scratch::new().file("ca.pem", pebble.own.pem())
}

fn stored(files: &Scratch) -> Vec<PathBuf> {
    files_under(&files.path("state/acme"))
}

#[test]
fn a_challenge_by_http_is_not_limited_blocked_denied_or_redirected() {
    let mut pebble = Pebble::prepare(HOUR);
    let policy = |hosts| {
        format!(
            "listen: [{{ address: '127.0.0.1:0', tls: acme }}, {{ address: '127.0.0.1:{}', redirect_to_https: true }}]\n\
             state_dir: state\nclient_ip: {{}}\nlimits: {{ all: {{ key: global, rate: 1/h }} }}\n\
             routes: [{{ path: /.well-known/*, deny: 404 }}, {{ path: /* }}]\n{}",
            pebble.http_port,
            acme(&pebble, hosts)
        )
    };
    let (first, second) = (policy("a.test"), policy("a.test, b.test"));
    pebble.start();
    let weir = trusting(&pebble).serve(&Backend::start(), &first);
    pebble.client().await_certificate(weir.address, "a.test");
    let redirected = get("/a?b").header("Host", "a.test").to(weir.listeners[1]);
    let https = format!("https://a.test:{}/a?b", weir.address.port());
    assert_eq!(
        (redirected.status, redirected.header("location")),
        (308, Some(&*https))
    );

    assert_eq!(
        Connection::open(weir.listeners[1])
            .write("GET / HTTP/1.0\r\n\r\n")
            .message()
            .unwrap()
            .status,
        400
    );
    assert_has!(weir.files.run("explain http://a.test/").out, "308");

    // The limit is used up by now, and the authority's address is blocked too.
    weir.ctl("block --ip 127.0.0.1 --for 1h").ok();
    weir.reload(&second);
    weir.await_log("obtained a certificate for b.test", 1);
    assert_eq!(pebble.orders(), 2);
    assert!(!weir.log().contains("cannot obtain"), "{}", weir.log());
    assert_eq!(
        get("/.well-known/acme-challenge/other")
            .to(weir.listeners[1])
            .status,
        403
    );
}

#[test]
fn a_challenge_by_handshake_needs_no_plain_listener_and_a_clients_name_orders_nothing() {
    let pebble = Pebble::started(HOUR);
    let weir = trusting(&pebble).serve(&Backend::start(), &tls_only(&pebble, "a.test"));
    let client = pebble.client();
    client.await_certificate(weir.address, "a.test");
    assert!(client.visit(weir.address, "other.test").is_none());
    assert_eq!(client.visit(weir.address, "A.test").unwrap().0, 200);

    let listed = &weir.api("status")["certificates"];
    assert_eq!(
        (&listed[0]["hosts"][0], &listed[0]["source"]),
        (&"a.test".into(), &"acme".into())
    );
    assert!(
        (HOUR - 120..=HOUR)
            .contains(&weir.metric("weir_certificate_expiry_seconds{host=\"a.test\"}"))
    );
    assert_has!(weir.ctl("status").out, "a.test");

    let files = weir.stop(Signal::SIGTERM);
    assert_eq!(pebble.orders(), 1);
    assert_eq!(stored(&files).len(), 2);
    for path in stored(&files) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        let record: serde_json::Value =
            serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        assert_eq!(record["version"], 1);
    }
}

#[test]
fn a_check_a_reload_a_restart_and_an_upgrade_order_nothing() {
    let pebble = Pebble::started(HOUR);
    let policy = tls_only(&pebble, "a.test");
    let files = trusting(&pebble).file(
        "weir.yaml",
        Scratch::config(&Backend::start().url(), &policy),
    );
    files.run("check").ok();
    assert_eq!(pebble.logged("GET /dir"), 0);
    let weir = files.start();
    let client = pebble.client();
    let issued = client.await_certificate(weir.address, "a.test");
    weir.ctl("reload").ok();

    let weir = weir.stop(Signal::SIGKILL).start();
    assert_eq!(
        client.visit(weir.address, "a.test"),
        Some((200, issued.clone()))
    );
    let mut successor = None;
    let visit = |(): &mut ()| {
        client
            .visit(weir.address, "a.test")
            .map_or(0, |(status, _)| status)
    };
    let statuses = under_traffic(visit, || successor = Some(weir.upgrade()));
    assert_eq!(count(&statuses, 200), statuses.len());
    assert_eq!(client.visit(weir.address, "a.test"), Some((200, issued)));
    assert_eq!(pebble.orders(), 1);
}

#[test]
fn a_renewal_under_load_fails_no_handshake() {
    let pebble = Pebble::started(24);
    let weir = trusting(&pebble).serve(&Backend::start(), &tls_only(&pebble, "a.test"));
    let client = pebble.client();
    let first = client.await_certificate(weir.address, "a.test");
    let visit = |(): &mut ()| {
        client
            .visit(weir.address, "a.test")
            .map_or(0, |(status, _)| status)
    };
    let statuses = under_traffic(visit, || weir.await_log("obtained a certificate", 2));
    assert_eq!(count(&statuses, 200), statuses.len());
    assert_ne!(client.await_certificate(weir.address, "a.test"), first);
}

#[test]
fn an_authority_that_is_down_or_refuses_is_shown_and_tried_again() {
    let mut pebble = Pebble::prepare(HOUR);
    let weir = trusting(&pebble).serve(
        &Backend::start(),
        &tls_only(&pebble, "a.test, blocked.test"),
    );
    let error = |index: usize| {
        weir.api("status")["certificates"][index]["error"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    until("the outage shows", || {
        error(0).contains("cannot be reached")
    });
    pebble.start();
    pebble.client().await_certificate(weir.address, "a.test");
    until("the refusal shows", || {
        error(1).contains("forbidden by policy")
    });
    assert_eq!(error(0), "");
    assert_has!(
        weir.log(),
        "cannot obtain a certificate for blocked.test, and will try again in"
    );
}

#[test]
fn a_damaged_record_is_replaced_and_one_from_a_later_release_is_left() {
    let pebble = Pebble::started(HOUR);
    let weir = trusting(&pebble).serve(&Backend::start(), &tls_only(&pebble, "a.test, b.test"));
    weir.await_log("obtained a certificate", 2);
    let files = weir.stop(Signal::SIGTERM);
    let record = |name: &str| {
        stored(&files)
            .into_iter()
            .find(|path| path.ends_with(name))
            .unwrap()
    };
    let (damaged, later) = (record("a.test.json"), record("b.test.json"));
    std::fs::write(&damaged, "{\"version\":1,\"key\":\"sec").unwrap();
    std::fs::write(&later, "{\"version\":2}").unwrap();
    let weir = files.start();
    weir.await_log("obtained a certificate", 2);
    assert_has!(weir.log(), "it is damaged", "from a later Weir");
    assert_has!(
        std::fs::read_to_string(damaged).unwrap(),
        "BEGIN CERTIFICATE"
    );
    assert_eq!(std::fs::read_to_string(later).unwrap(), "{\"version\":2}");
}

#[test]
fn three_instances_on_one_redis_make_one_order() {
    let (pebble, redis, backend) = (
        Pebble::started(HOUR),
        Redis::start("save ''", &[]),
        Backend::start(),
    );
    // The authority can reach only the last, which is not the first to order.
    let start = |port: u16| {
        let policy = format!(
            "listen: {{ address: '127.0.0.1:{port}', tls: acme }}\nsecret: 0123456789abcdef0123456789abcdef\n\
             redis: {{ url: '{}', timeout: 5s }}\n{}",
            redis.url(),
            acme(&pebble, "a.test")
        );
        trusting(&pebble).serve(&backend, &policy)
    };
    let ports = [0, 0, pebble.tls_port];
    let all = at_once(3, |index| start(ports[index]));
    let client = pebble.client();
    let shown: Vec<_> = all
        .iter()
        .map(|weir| client.await_certificate(weir.address, "a.test"))
        .collect();
    assert!(shown.iter().all(|certificate| *certificate == shown[0]));
    assert_eq!(pebble.orders(), 1);
    for key in redis.query::<Vec<String>>("KEYS *acme*") {
        let value: Option<Vec<u8>> = redis.query(&format!("GET {key}"));
        assert!(
            !String::from_utf8_lossy(&value.unwrap_or_default()).contains("BEGIN"),
            "{key}"
        );
        assert_ne!(redis.query::<i64>(&format!("TTL {key}")), -1, "{key}");
    }
}

#[test]
fn a_start_while_redis_is_down_shows_the_stored_certificate_and_does_not_call_it_unstored() {
    let (pebble, redis) = (Pebble::started(HOUR), Redis::start("save ''", &[]));
    let policy = format!(
        "{}secret: 0123456789abcdef0123456789abcdef\nredis: {{ url: '{}', timeout: 5s }}",
        tls_only(&pebble, "a.test"),
        redis.url()
    );
    let weir = trusting(&pebble).serve(&Backend::start(), &policy);
    let client = pebble.client();
    let first = client.await_certificate(weir.address, "a.test");
    let files = weir.stop(Signal::SIGTERM);
    redis.process.signal(Signal::SIGKILL);

    let weir = files.start();
    assert_eq!(client.await_certificate(weir.address, "a.test"), first);
    let said = weir.log() + &weir.ctl("status").out;
    assert_has!(said, "a.test");
    assert!(!said.contains("not stored"), "{said}");
}

#[test]
fn one_command_gives_a_limited_https_site() {
    let (pebble, backend) = (Pebble::started(HOUR), Backend::start());
    let files = trusting(&pebble);
    let command = files.shell(&format!(
        "unset XDG_STATE_HOME STATE_DIRECTORY; HOME=$PWD SSL_CERT_FILE=ca.pem exec \"$0\" run --upstream {} --domain a.test \
         --agree-to-terms --limit 2/h --listen 127.0.0.1:{} --acme-directory {}",
        backend.url(),
        pebble.tls_port,
        pebble.directory()
    ));
    let weir = files.launch(command);
    let client = pebble.client();
    client.await_certificate(weir.address, "a.test");
    assert_eq!(
        [(); 2].map(|()| client.visit(weir.address, "a.test").unwrap().0),
        [200, 429]
    );
    assert_has!(weir.log(), "state is kept in", ".local/state/weir");
    assert_eq!(
        files_under(&weir.files.path(".local/state/weir/acme")).len(),
        2
    );
    assert_has!(
        weir.files
            .run("run --upstream http://127.0.0.1:1 --domain a.test")
            .err,
        "--agree-to-terms"
    );
}

#[test]
fn a_certificate_in_a_file_that_will_soon_expire_is_a_warning() {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::new(["old.test".to_owned()]).unwrap();
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let files =
        Scratch::with("listen: { address: '127.0.0.1:0', tls: { cert: old.pem, key: old.key } }")
            .file("old.pem", params.self_signed(&key).unwrap().pem())
            .file("old.key", key.serialize_pem());
    assert_has!(files.run("check").ok().err, "warning", "expired");
    assert_eq!(
        files.start().api("status")["certificates"][0]["error"],
        "it has expired"
    );
}

#[test]
fn an_authority_that_wants_an_external_account_says_so_and_takes_the_right_one() {
    const KEY: &str = "b25seS1mb3ItdGhpcy10ZXN0LW9mLWFuLWV4dGVybmFsLWFjY291bnQ";
    let mut pebble = Pebble::prepare(HOUR);
    pebble.require_account("one", KEY);
    pebble.start();
    let without = tls_only(&pebble, "a.test");
    let weir = trusting(&pebble).serve(&Backend::start(), &without);
    weir.await_log("cannot obtain a certificate", 1);
    assert_has!(weir.log(), "externalAccountBinding");

    let eab = format!("eab: {{ key_id: one, hmac_key: {KEY} }}, ca:");
    weir.reload(&without.replace("ca:", &eab));
    pebble.client().await_certificate(weir.address, "a.test");
    assert!(!weir.log().contains(KEY));
}
