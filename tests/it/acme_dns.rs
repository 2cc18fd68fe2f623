//! Wildcard certificates by DNS challenges, from Pebble and its DNS server.

use crate::assert_has;
use crate::support::*;

/// `script` is the hook, and `more` are further fields of `dns`.
fn start(pebble: &Pebble, script: &str, more: &str) -> Weir {
    let hook = format!("echo \"$1 $2\" >>calls\n{script}");
    let files = Scratch::new()
        .file("ca.pem", pebble.own.pem())
        .program("hook", &hook);
    let policy = format!("listen: {{ address: '127.0.0.1:0', tls: acme }}\nstate_dir: state
routes: [{{ host: [www.a.test, '*.a.test', a.test] }}]
acme: {{ agree_to_terms: true, directory: '{}', ca: ca.pem, dns: {{ command: hook, resolver: '{}', {more} }} }}", pebble.directory(), pebble.resolver());
    files.serve(&Backend::start(), &policy)
}

#[test]
fn a_wildcard_is_obtained_once_its_record_shows_and_is_kept_through_a_restart() {
    let pebble = Pebble::started(3_600);
    // The record appears only after the hook has ended, as with a real provider.
    let script = format!(
        r#"call() {{ curl -s -d "{{\"host\":\"$2\",\"value\":\"$3\"}}" http://{}/$1-txt; }}
if [ "$1" = present ]; then (sleep 1; call set "$2" "$3") & else call clear "$2"; fi"#,
        pebble.dns_control()
    );
    let weir = start(&pebble, &script, "");
    for host in ["anything.a.test", "www.a.test", "a.test"] {
        pebble.client().await_certificate(weir.address, host);
    }
    assert_eq!(
        weir.files.read("calls"),
        "present _acme-challenge.a.test.\ncleanup _acme-challenge.a.test.\n".repeat(2)
    );
    assert!(!weir.log().contains("cannot obtain"), "{}", weir.log());
    let again = weir.stop(Signal::SIGTERM).start();
    assert!(
        pebble
            .client()
            .visit(again.address, "other.a.test")
            .is_some()
    );
}

#[test]
fn a_hook_that_fails_or_hangs_is_reported_without_its_output() {
    let pebble = Pebble::started(3_600);
    let failing = start(&pebble, "echo hunter2; echo hunter2 >&2; exit 3", "");
    let hanging = start(
        &pebble,
        "[ $1 = cleanup ] || { sleep 600 & echo $! >>sleepers; wait; }",
        "timeout: 1s",
    );
    for (weir, cause) in [
        (&failing, "exit status: 3"),
        (&hanging, "was stopped after 1s"),
    ] {
        let status = eventually("status has the cause", || {
            Some(weir.ctl("status").out).filter(|text| text.contains(cause))
        });
        assert_has!(weir.files.read("calls"), "cleanup");
        assert!(!(status + &weir.log() + &weir.files.read("stdout")).contains("hunter2"));
    }
    let files = hanging.stop(Signal::SIGTERM);
    let is_gone = |id: &str| {
        std::fs::read(format!("/proc/{id}/cmdline"))
            .unwrap_or_default()
            .is_empty()
    };
    until("the hook's own processes have ended", || {
        files.read("sleepers").lines().all(is_gone)
    });
}
