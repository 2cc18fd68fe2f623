//! Pairs of features: neither may give a client a way around the other.

use std::fs::File;

use h2::client::ResponseFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::assert_has;
use crate::challenge::{as_visitor, challenge, challenges, page, redemption, solve, visitor};
use crate::crawlers::{RESOLVER, as_bot};
use crate::decisions::as_envoy;
use crate::events::await_events;
use crate::llm::{metered, prompt, total};
use crate::sign_in::{signed, with_users};
use crate::support::*;

const AUTH: &str = "auth: { staff: { basic: users }, sso: { forward: 'BACKEND' } }";

fn listed_key(key: &str) -> String {
    let digest = sha256(key);
    format!("api_keys: {{ keys: {{ acme: {{ sha256: '{digest}' }} }} }}")
}

#[test]
fn a_stranger_is_challenged_before_a_password_is_checked_or_a_service_is_asked() {
    let backend = Backend::start();
    let routes = "routes:
  - { path: /staff, auth: staff, challenge: always }
  - { name: rest, auth: sso, challenge: always }";
    let weir = with_users().serve(&backend, &format!("{AUTH}\n{routes}"));
    let requests = [
        page("/staff"),
        page("/"),
        signed("/staff", "ann:guess"),
        get("/"),
    ];
    assert_eq!(
        requests.map(|request| weir.status(&request)),
        [429, 429, 403, 403]
    );
    assert_eq!((challenges(&weir, "issued"), backend.count()), (2, 0));
    assert_has!(weir.files.run("explain /staff").out, "403");
    let test = "- name: only a user passes
  steps: [{ request: GET /staff, user: ann, expect: allowed }, { request: GET /staff, expect: 403 }]";
    weir.files.write("weir.test.yaml", test);
    weir.files.run("test").ok();

    let cookie = visitor(&weir.send(&redemption(&solve(&challenge(&weir))))).unwrap();
    let requests = [page("/staff"), signed("/staff", "ann:right"), page("/")];
    assert_eq!(
        requests.map(|request| weir.status(&as_visitor(request, &cookie))),
        [401, 200, 200]
    );
}

#[test]
fn a_challenged_file_is_challenged_under_its_other_urls() {
    let routes = "routes:
  - { path: /docs/, files: www, challenge: always }
  - { path: /a.txt, files: www, challenge: always }
  - { name: rest, files: www }";
    let names = ["docs/index.html", "a.txt", "a.txt.gz", "b.txt"];
    let files = (names.iter()).fold(Scratch::new(), |files, name| {
        files.file(&format!("www/{name}"), name)
    });
    let weir = files.serve(&Backend::start(), routes);
    assert_eq!(
        names.map(|name| weir.status(&page(&format!("/{name}")))),
        [429, 429, 429, 200]
    );
}

#[test]
fn a_file_that_another_route_protects_is_private() {
    let routes = "routes:
  - { path: /docs/, files: www, require_auth: true }
  - { path: /a.txt, except: { api_key: acme }, deny: 403 }
  - { path: /old/*, strip_prefix: true, files: www }
  - { name: rest, files: www }";
    let files = Scratch::new()
        .file("www/docs/index.html", "paid")
        .file("www/a.txt", "paid");
    let weir = files.serve(
        &Backend::start(),
        &format!("{}\n{routes}", listed_key("key")),
    );
    for (path, refusal) in [
        ("/docs/index.html", 401),
        ("/old/docs/", 401),
        ("/a.txt", 403),
    ] {
        assert_eq!(weir.status(&get(path)), refusal, "{path}");
        let response = weir.send(&get(path).key("key"));
        assert_eq!(
            (response.status, response.header("cache-control")),
            (200, Some("private")),
            "{path}"
        );
    }
}

#[test]
fn a_download_ends_when_its_user_is_blocked_or_its_key_is_removed() {
    let routes = "limits: { one: { key: global, concurrency: 1 } }
routes: [{ host: staff, auth: staff, files: www }, { name: rest, files: www }]";
    let policy = |key| format!("{AUTH}\n{}\n{routes}", listed_key(key));
    let files = with_users().file("www/small", "small");
    let huge = File::create(files.path("www/huge")).unwrap();
    huge.set_len(64 << 20).unwrap();
    let weir = files.serve(&Backend::start(), &policy("key"));
    let is_cut_off = |request: Request, revoke: &dyn Fn()| {
        let mut connection = Connection::open(weir.address);
        let head = connection.write(request.bytes()).head().unwrap();
        assert_eq!((head.status, weir.status(&get("/small"))), (200, 429));
        revoke();
        until("the download has freed its slot", || {
            weir.status(&get("/small")) == 200
        });
        connection.body(head).is_none()
    };
    let of_ann = signed("/huge", "ann:right").header("Host", "staff");
    assert!(is_cut_off(of_ann, &|| drop(
        weir.ctl("block --user ann --for 1h").ok()
    )));
    weir.await_metric("weir_connections", 0);
    assert!(is_cut_off(get("/huge").key("key"), &|| weir
        .reload(&policy("another key"))));
}

#[test]
fn a_request_whose_user_is_blocked_while_it_waits_is_not_forwarded() {
    let backend = Backend::start();
    let rest = "upstreams: { app: { servers: 'BACKEND', max_in_flight: 1, wait: 60s } }
routes: [{ auth: staff }]";
    let weir = with_users().serve(&backend, &format!("{AUTH}\n{rest}"));
    let [mut first, mut second] = [(); 2].map(|()| Connection::open(weir.address));
    first.write(signed("/", "zoë:é").header("X-Hold", 1).bytes());
    backend.await_count(1);
    second.write(signed("/", "ann:right").bytes());
    weir.await_metric("weir_upstream_queue_depth{upstream=\"app\"}", 1);
    weir.ctl("block --user ann --for 1h").ok();
    backend.release();
    assert_eq!(
        [first, second].map(|mut each| each.message().unwrap().status),
        [200, 403]
    );
    assert_eq!(backend.count(), 1);
    assert_eq!(weir.status(&signed("/", "zoë:é")), 200, "the slot is free");
}

#[test]
fn a_connection_that_goes_on_sending_solutions_after_429_is_paused() {
    let (weir, _) =
        serve("client_ip: { trusted_proxies: 127.0.0.9 }\nroutes: [{ challenge: always }]");
    let wrong = || redemption(&(challenge(&weir) + &".0".repeat(16)));
    let mut flood = Connection::open(weir.address);
    until("the flood is paused", || {
        let statuses: Vec<u16> = (0..10).map(|_| flood.send(&wrong()).status).collect();
        assert!(statuses.iter().all(|status| [403, 429].contains(status)));
        weir.metric("weir_paced_refusals_total") > 0
    });
}

#[test]
fn a_paused_connections_stream_is_finished_and_billed_over_tls() {
    let authority = Authority::new();
    let policy = metered("calls: { key: tenant, rate: 1/h, routes: chat }")
        + "\nclient_ip: {}\nlisten: { address: '127.0.0.1:0', tls: { cert: site.pem, key: site.key } }";
    let weir = Scratch::new()
        .certificate("site", &authority.issue("localhost"))
        .serve(&Backend::start(), &policy);
    let client = Http2::open(weir.address, Some(&authority));
    let stream = prompt().header("X-Pause", 3_000);
    let (response, refused) = std::thread::scope(|scope| {
        let streaming = scope.spawn(|| client.send(&stream));
        until("the stream is admitted", || {
            weir.api("why?tenant=acme")["limits"][0]["used"] == 1
        });
        let mut refused = 0;
        until("the connection is paused", || {
            refused += count(&client.at_once(&prompt(), 16), 429);
            weir.metric("weir_paced_refusals_total") > 0
        });
        (streaming.join().unwrap(), refused)
    });
    assert_has!(response.text(), "[DONE]");
    until("every call is in the usage", || {
        ["input_tokens", "output_tokens", "refused"].map(|name| total(&weir, name))
            == [100, 20, refused as u64]
    });
}

#[test]
fn callers_that_ask_for_decisions_are_never_paused() {
    let (weir, _) = serve(
        "listen: [{ address: '127.0.0.1:0', decide: api }, { address: '127.0.0.1:0', decide: envoy }]
client_ip: {}\nlimits: { all: { key: global, rate: 1/h } }",
    );
    let mut api = Connection::open(weir.listeners[0]);
    let take = post("/v1/take", r#"{"limit":"all"}"#);
    let allowed = (0..150).filter(|_| api.send(&take).json()["allowed"] == true);
    assert_eq!(allowed.count(), 1);
    let mut proxy = Connection::open(weir.listeners[1]);
    assert!((0..150).all(|_| proxy.send(&as_envoy(get("/"))).status == 429));
    assert_eq!(weir.metric("weir_paced_refusals_total"), 0);
}

#[test]
fn a_verified_crawler_skips_the_challenge_but_no_sign_in_key_or_quota() {
    let policy = metered("monthly: { key: tenant, rate: 120/month, unit: tokens }")
        + "
  - { name: staff, path: /staff, auth: staff }
  - { name: site, files: site, challenge: always }
crawlers: [{ name: acme, user_agent: '*AcmeBot*', reverse_dns: .crawl.acme.test }]
auth: { staff: { basic: users } }";
    let weir = with_users()
        .file("site/index.html", "Welcome")
        .preloading(RESOLVER)
        .serve(&Backend::start(), &policy);
    let status = |request| weir.status(&as_bot(request, "192.0.2.1"));
    until("the crawler is verified", || status(page("/")) == 200);
    assert_eq!(weir.status(&as_bot(page("/"), "192.0.2.2")), 429);

    let without_key = post("/v1/chat/completions", prompt().body);
    assert_eq!([page("/staff"), without_key].map(status), [401, 401]);
    assert_eq!([prompt(), prompt()].map(status), [200, 429]);
    until("the call is billed", || total(&weir, "output_tokens") == 20);
    let [spent] = await_events(&weir, "quota_spent");
    assert_eq!(spent["tenant"], "acme");
}

#[test]
fn one_client_cannot_take_every_call_to_a_sign_on_service() {
    let most = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
    setrlimit(Resource::RLIMIT_NOFILE, most.min(65_536), most).unwrap();
    // The service accepts every connection, and responds only to `X-Quick`.
    let service = scripted(|socket| {
        let mut connection = Connection::over(socket);
        if connection.head()?.header("x-quick").is_some() {
            connection.write("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");
        }
        connection.head().map(drop)
    });
    let (weir, _) = serve(&format!(
        "auth: {{ sso: {{ forward: 'http://{service}' }} }}\nroutes: [{{ auth: sso }}]"
    ));
    let _flood = flood_to_cap(&weir, &get("/").client(1), "sign_ins");
    assert_eq!(weir.status(&get("/").header("X-Quick", 1).client(2)), 200);
}

#[test]
fn a_sign_on_services_response_is_capped_to_the_byte() {
    let backend = Backend::start();
    let weir = with_users().serve(&backend, &format!("{AUTH}\nroutes: [{{ auth: sso }}]"));
    for (length, status) in [(256 << 10, 200), ((256 << 10) + 1, 503)] {
        backend.always(200, &"x".repeat(length));
        assert_eq!(weir.status(&get("/")), status);
    }
}

#[test]
fn requests_that_wait_for_a_password_check_are_capped_and_count_as_buffered() {
    // A bcrypt hash at the highest cost, so that its check takes many seconds.
    let slow = format!("slow:$2y$17${}\n", ".".repeat(53));
    for (setting, cap) in [("", "sign_ins"), ("max_buffered: 2MiB", "buffered")] {
        let policy = format!("{setting}\n{AUTH}\nroutes: [{{ auth: staff }}]");
        let weir = Scratch::new()
            .file("users", &slow)
            .serve(&Backend::start(), &policy);
        let _flood = flood_to_cap(&weir, &signed("/", "slow:guess").client(1), cap);
        assert_eq!(weir.status(&signed("/", "nobody:guess").client(2)), 401);
    }
}

/// Sends `request` over HTTP/2, without waiting for responses, until Weir has reached `cap`. The requests stay
/// open until the result is dropped.
fn flood_to_cap(weir: &Weir, request: &Request, cap: &str) -> Vec<(Vec<ResponseFuture>, Http2)> {
    let mut connections = Vec::new();
    until("the cap is reached", || {
        if connections.len() < 30 {
            let connection = Http2::open(weir.address, None);
            connections.push((
                (0..200).map(|_| connection.start(request)).collect(),
                connection,
            ));
        }
        weir.metric(&format!("weir_cap_reached_total{{cap=\"{cap}\"}}")) > 0
    });
    connections
}
