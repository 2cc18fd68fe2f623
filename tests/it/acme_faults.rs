//! Certificates from an authority that fails, rate limits or closes the account.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde_json::{Value, json};

use crate::assert_has;
use crate::layout::files_under;
use crate::support::*;

const DAY: u64 = 86_400;

// Pebble's paths.
const NEW_ACCOUNT: &str = "/sign-me-up";
const ACCOUNT: &str = "/my-account";
const NEW_ORDER: &str = "/order-plz";
const CHALLENGE: &str = "/chalZ";
const FINALIZE: &str = "/finalize-order";
const DOWNLOAD: &str = "/certZ";

struct Setup {
    pebble: Pebble,
    relay: AcmeRelay,
}

impl Setup {
    fn new() -> Setup {
        let mut pebble = Pebble::prepare(90 * DAY).accepting_every_nonce();
        pebble.start();
        let relay = AcmeRelay::before(&pebble);
        Setup { pebble, relay }
    }

    fn policy(&self, hosts: &str) -> String {
        format!(
            "listen: {{ address: '127.0.0.1:{}', tls: acme }}\nstate_dir: state\n\
             acme: {{ hosts: [{hosts}], agree_to_terms: true, email: ops@example.test, directory: '{}', ca: ca.pem }}\n",
            self.pebble.tls_port,
            self.relay.directory()
        )
    }

    fn files(&self) -> Scratch {
        Scratch::new().file("ca.pem", self.pebble.own.pem())
    }

    fn serve(&self, hosts: &str) -> Weir {
        self.files().serve(&Backend::start(), &self.policy(hosts))
    }

    /// The files of a stopped gateway whose certificate for `a.test` is now to be renewed.
    fn due_for_renewal(&self) -> Scratch {
        let weir = self.serve("a.test");
        until("it has asked when to renew", || {
            !self.relay.calls("/renewal-info").is_empty()
        });
        let files = weir.stop(Signal::SIGTERM);
        self.relay.advise_renewal();
        files
    }

    /// Deactivates the stored account at Pebble, as its owner could with another client.
    fn deactivate_account(&self, files: &Scratch) {
        let stored = files_under(&files.path("state/acme"));
        let path = stored
            .iter()
            .find(|path| path.ends_with("_account.json"))
            .unwrap();
        let record: Value = std::fs::read_to_string(path).unwrap().parse().unwrap();
        let [id, key] =
            ["id", "key_pkcs8"].map(|name| record["credentials"][name].as_str().unwrap());
        let random = SystemRandom::new();
        let key = BASE64.decode(key).unwrap();
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key).unwrap();

        let (mut pebble, _) = self.pebble.own.connect(self.pebble.address(), "localhost");
        let fresh = pebble.send(
            &get("/nonce-plz")
                .method("HEAD")
                .header("User-Agent", "test"),
        );
        let header =
            json!({ "alg": "ES256", "kid": id, "url": id, "nonce": fresh.header("replay-nonce") });
        let [protected, payload] = [header, json!({ "status": "deactivated" })]
            .map(|part| BASE64.encode(part.to_string()));
        let signature = key
            .sign(&random, format!("{protected}.{payload}").as_bytes())
            .unwrap();
        let body = json!({ "protected": protected, "payload": payload, "signature": BASE64.encode(signature) });
        let url: http::Uri = id.parse().unwrap();
        let request = post(url.path(), body.to_string())
            .header("Host", url.authority().unwrap())
            .header("User-Agent", "test")
            .header("Content-Type", "application/jose+json");
        assert_eq!(pebble.send(&request).json()["status"], "deactivated");
    }

    fn await_certificate(&self, weir: &Weir, name: &str) {
        self.pebble.client().await_certificate(weir.address, name);
    }

    fn orders_for(&self, name: &str) -> Vec<Call> {
        let mut orders = self.relay.calls(NEW_ORDER);
        orders.retain(|call| is_order_for(call, name));
        orders
    }
}

fn is_order_for(call: &Call, name: &str) -> bool {
    call.path == NEW_ORDER && call.payload["identifiers"][0]["value"] == name
}

fn add_hosts(files: &Scratch, hosts: &str) {
    let config = files.read("weir.yaml");
    files.write(
        "weir.yaml",
        config.replace("a.test", &format!("a.test, {hosts}")),
    );
}

fn await_pending_record(weir: &Weir, text: &str) {
    until("the record is stored", || {
        let stored = files_under(&weir.files.path("state/acme"));
        let mut pending = stored
            .iter()
            .filter(|path| path.ends_with("pending/a.test.json"));
        pending.any(|path| std::fs::read_to_string(path).is_ok_and(|record| record.contains(text)))
    });
}

#[test]
fn retry_after_is_obeyed_through_a_reload_and_a_restart_until_it_ends() {
    let setup = Setup::new();
    setup.relay.inject(|call| {
        let fault = Fault::problem(429, "Retry-After: 86400\r\n", "rateLimited", "too many");
        is_order_for(call, "a.test").then_some(fault)
    });
    let files = setup.files().with_clock_ahead(0);
    let weir = files.serve(&Backend::start(), &setup.policy("a.test"));
    await_pending_record(&weir, "too many");
    assert_has!(weir.log(), "will try again in 1d", "too many");

    // A changed account ends Weir's own pauses, but not the authority's.
    weir.reload(&setup.policy("a.test, b.test").replace("ops@", "new@"));
    setup.await_certificate(&weir, "b.test");
    let weir = weir.stop(Signal::SIGKILL).start();
    weir.await_log("allows no order for a.test before", 1);
    assert_has!(weir.ctl("status").out, "too many");
    assert_eq!(setup.orders_for("a.test").len(), 1);

    setup.relay.inject(|_| None);
    weir.files.step_clock(DAY as i64 + 60);
    setup.await_certificate(&weir, "a.test");
}

#[test]
fn retry_after_is_obeyed_by_every_instance() {
    let (setup, redis) = (Setup::new(), Redis::start("save ''", &[]));
    setup.relay.inject(|call| {
        (call.path == NEW_ORDER).then(|| Fault::unavailable("Retry-After: 7200\r\n"))
    });
    let policy = format!(
        "{}secret: 0123456789abcdef0123456789abcdef\nredis: {{ url: '{}', timeout: 5s }}",
        setup
            .policy("a.test")
            .replace(&format!(":{}'", setup.pebble.tls_port), ":0'"),
        redis.url()
    );
    let start = || setup.files().serve(&Backend::start(), &policy);
    let first = start();
    first.await_log(
        "try again in 2h: the authority responded with status 503",
        1,
    );
    start().await_log("allows no order for a.test before", 1);
    assert_eq!(setup.orders_for("a.test").len(), 1);
}

#[test]
fn one_error_or_lost_response_at_each_step_of_an_order_costs_no_new_order() {
    let faults: [fn() -> Fault; 2] = [|| Fault::unavailable(""), || Fault::LoseResponse];
    for fault in faults {
        let setup = Setup::new();
        let mut steps = vec!["/authZ", CHALLENGE, "/my-order", FINALIZE, DOWNLOAD];
        setup.relay.inject(move |call| {
            let step = steps.iter().position(|step| call.path.starts_with(step))?;
            steps.remove(step);
            Some(fault())
        });
        let weir = setup.serve("a.test");
        setup.await_certificate(&weir, "a.test");
        assert_eq!(
            (setup.pebble.orders(), setup.relay.calls(DOWNLOAD).len()),
            (1, 2)
        );
        assert!(!weir.log().contains("cannot obtain"), "{}", weir.log());
    }
}

#[test]
fn a_download_that_keeps_failing_is_taken_up_again_after_a_restart() {
    let setup = Setup::new();
    let mut bodies = [(404, json!({ "detail": "not yet" }).to_string())].into_iter();
    setup.relay.inject(move |call| {
        call.path.starts_with(DOWNLOAD).then(|| {
            let (status, body) = bodies.next().unwrap_or((200, "cut short".to_owned()));
            Fault::Respond(status, "", body)
        })
    });
    let weir = setup.serve("a.test");
    weir.await_log("cannot obtain a certificate", 2);
    let files = weir.stop(Signal::SIGKILL);
    setup.relay.inject(|_| None);
    let weir = files.start();
    setup.await_certificate(&weir, "a.test");
    assert_eq!(
        (setup.pebble.orders(), setup.relay.calls(FINALIZE).len()),
        (1, 1)
    );
    until("only the account and the certificate are stored", || {
        files_under(&weir.files.path("state/acme")).len() == 2
    });
}

#[test]
fn names_whose_validation_hangs_delay_no_other() {
    let setup = Setup::new();
    // The authority never learns that these challenges are ready, so their orders stay pending.
    let processing =
        json!({ "type": "tls-alpn-01", "url": "", "token": "", "status": "processing" });
    let hang = move || Fault::Respond(200, "", processing.to_string());
    setup
        .relay
        .inject(move |call| call.path.starts_with(CHALLENGE).then(&hang));
    let hanging = "a.test, b.test, c.test, d.test, e.test, f.test";
    let weir = setup.serve(hanging);
    until("all of them hang", || {
        setup.relay.calls(CHALLENGE).len() == 6
    });

    setup.relay.inject(|_| None);
    weir.reload(&setup.policy(&format!("{hanging}, good.test")));
    setup.await_certificate(&weir, "good.test");
    assert!(!weir.log().contains("cannot obtain"), "{}", weir.log());
    assert_eq!(setup.relay.calls(NEW_ACCOUNT).len(), 1);
}

#[test]
fn a_deactivated_account_is_replaced_once_for_all_names() {
    let setup = Setup::new();
    let files = setup.due_for_renewal();
    setup.deactivate_account(&files);
    add_hosts(&files, "b.test");
    let weir = files.start();
    weir.await_log("obtained a certificate", 2);
    assert_has!(weir.log(), "a new one is registered");
    assert_eq!(setup.relay.calls(NEW_ACCOUNT).len(), 2);
}

#[test]
fn an_account_that_is_refused_in_other_words_is_replaced_too() {
    for kind in ["unauthorized", "accountDoesNotExist"] {
        let setup = Setup::new();
        let files = setup.due_for_renewal();
        let closed = setup.orders_for("a.test")[0].account.clone();
        setup.relay.inject(move |call| {
            (call.account == closed).then(|| Fault::problem(403, "", kind, "no"))
        });
        files.start().await_log("obtained a certificate", 1);
        assert_eq!(setup.relay.calls(NEW_ACCOUNT).len(), 2, "{kind}");
    }
}

#[test]
fn a_name_that_is_unauthorized_does_not_cost_the_account() {
    let setup = Setup::new();
    setup.relay.inject(|call| {
        (call.path == NEW_ORDER).then(|| Fault::problem(403, "", "unauthorized", "not your name"))
    });
    setup.serve("a.test").await_log("not your name", 2);
    assert_eq!(setup.relay.calls(NEW_ACCOUNT).len(), 1);
}

#[test]
fn an_email_address_that_is_refused_stops_no_order() {
    let setup = Setup::new();
    setup.relay.inject(|call| {
        let has_address = call.payload["contact"].get(0).is_some();
        has_address.then(|| Fault::problem(400, "", "invalidContact", "forbidden domain"))
    });
    let weir = setup.due_for_renewal().start();
    weir.await_log("obtained a certificate", 1);
    assert_has!(
        weir.log(),
        "has not accepted `acme.email`",
        "forbidden domain"
    );

    setup.relay.inject(|_| None);
    let refused = setup.relay.calls(ACCOUNT).len();
    add_hosts(&weir.files, "b.test, c.test");
    weir.await_log("obtained a certificate", 3);
    assert_eq!(setup.relay.calls(ACCOUNT).len(), refused + 1);
}

#[test]
fn a_renewal_names_what_it_replaces_until_the_authority_refuses_that() {
    let setup = Setup::new();
    let files = setup.due_for_renewal();
    let conflict = Fault::problem(409, "", "alreadyReplaced", "it has a replacement");
    let mut faults = [Fault::unavailable(""), conflict].into_iter();
    setup
        .relay
        .inject(move |call| (call.path == NEW_ORDER).then(|| faults.next())?);
    files.start().await_log("obtained a certificate", 1);
    let orders = setup.orders_for("a.test");
    let replaces = orders
        .iter()
        .map(|call| call.payload["replaces"].is_string());
    assert_eq!(Vec::from_iter(replaces), [false, true, true, false]);
}

#[test]
fn at_most_a_hundred_orders_are_in_progress() {
    let setup = Setup::new();
    // An order that never becomes ready stays in progress for 90 s.
    let pending = json!({ "status": "pending", "authorizations": [], "finalize": "" });
    setup.relay.inject(move |call| {
        let is_poll = call.path.starts_with("/my-order");
        is_poll.then(|| Fault::Respond(200, "Replay-Nonce: a\r\n", pending.to_string()))
    });
    let hosts: Vec<_> = (0..1_000).map(|number| format!("h{number}.test")).collect();
    let _weir = setup.serve(&hosts.join(", "));
    let placed = || setup.relay.calls(NEW_ORDER).len();
    // Five orders start in a second.
    for count in [25, 50, 75, 100] {
        until("more orders are placed", || placed() >= count);
    }
    let ten_turns = std::time::Duration::from_secs(2);
    throughout(ten_turns, "the others wait", || placed() == 100);
}
