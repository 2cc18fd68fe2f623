//! Routes with `auth`: Basic authentication, and a sign-on service.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::assert_has;
use crate::support::*;

const BASIC: &str = "auth: { staff: { basic: users } }
request_headers: { set: { X-User: '{{user}}' } }
routes: [{ path: /admin, auth: staff, except: { user: ann }, deny: 403 }, { auth: staff }]";

/// Has the real `htpasswd` write `ann` with bcrypt, and `bob` and `zoë` with its default hash.
pub fn with_users() -> Scratch {
    let files = Scratch::new();
    let line = "htpasswd -cbB users ann right && htpasswd -b users bob 'a longer: password, of more than 32 bytes' && htpasswd -b users zoë é";
    Scratch::output(&mut files.shell(line)).ok();
    files
}

pub fn signed(path: &str, credentials: &str) -> Request {
    get(path).header(
        "Authorization",
        format!("Basic {}", BASE64_STANDARD.encode(credentials)),
    )
}

#[test]
fn a_stranger_meets_the_challenge_before_any_password_is_checked() {
    let backend = Backend::start();
    let policy = "auth: { staff: { basic: users } }
routes: [{ path: /open }, { auth: staff, challenge: always }]";
    let weir = with_users().serve(&backend, policy);
    let page = |request: Request| request.header("Accept", "text/html");
    for request in [get("/"), signed("/", "ann:right"), signed("/", "ann:wrong")] {
        assert_eq!(weir.status(&request), 403);
        let challenge = weir.send(&page(request));
        assert_eq!(challenge.status, 429);
        assert_has!(challenge.header("set-cookie").unwrap(), "weir_challenge=");
    }
    assert_eq!(backend.count(), 0);
    assert_has!(weir.files.run("explain /").out, "403");

    let open = weir.send(&page(get("/open")).header("X-Reply", "Content-Type: text/html"));
    let (cookie, _) = open.header("set-cookie").unwrap().split_once(';').unwrap();
    let statuses = ["ann:wrong", "ann:right"]
        .map(|credentials| weir.status(&signed("/", credentials).header("Cookie", cookie)));
    assert_eq!(statuses, [401, 200]);
}

#[test]
fn a_right_password_gives_the_user_and_never_reaches_the_backend() {
    let backend = Backend::start();
    let weir = with_users().serve(&backend, BASIC);
    let asked = weir.send(&get("/").header("X-User", "ann"));
    assert_eq!(
        (asked.status, asked.all("www-authenticate")),
        (401, vec!["Basic realm=\"staff\", charset=\"UTF-8\""])
    );
    for wrong in [
        "ann:wrong",
        "ann:",
        "Ann:right",
        "eve:right",
        "ann",
        "bob:right",
    ] {
        assert_eq!(weir.status(&signed("/", wrong)), 401, "{wrong}");
    }
    assert_eq!(backend.count(), 0);
    for right in [
        "ann:right",
        "bob:a longer: password, of more than 32 bytes",
        "zoë:é",
    ] {
        assert_eq!(
            weir.status(&signed("/", right).header("X-User", "root")),
            200,
            "{right}"
        );
        assert_eq!(
            (
                backend.last().all("x-user"),
                backend.last().header("authorization")
            ),
            (vec![right.split(':').next().unwrap()], None)
        );
    }
    assert_eq!(
        [
            signed("/admin", "ann:right"),
            signed("/admin", "zoë:é"),
            get("/admin")
        ]
        .map(|request| weir.status(&request)),
        [200, 403, 401]
    );

    Scratch::output(&mut weir.files.shell("htpasswd -bB users ann wrong")).ok();
    until("the password has changed", || {
        weir.status(&signed("/", "ann:wrong")) == 200
    });
    assert_eq!(weir.status(&signed("/", "ann:right")), 401);
    assert_has!(weir.files.run("explain /").ok().out, "needed, by staff");
}

#[test]
fn guesses_get_a_logins_budgets_and_a_browsers_parallel_requests_use_none() {
    let redis = Redis::start("save ''", &[]);
    let shared = format!(
        "redis: {{ url: '{}', timeout: 5s }}\nsecret: {}\n",
        redis.url(),
        "s".repeat(32)
    );
    for store in ["", &shared] {
        let weir = with_users().serve(&Backend::start(), &format!("{store}{BASIC}"));
        let owner = signed("/", "ann:right").client(0);
        assert_eq!(
            Http2::open(weir.address, None).at_once(&owner, 60),
            [200; 60]
        );
        let guess =
            |client, number| weir.status(&signed("/", &format!("ann:{number}")).client(client));
        assert_eq!(
            [0, 0, 0, 1, 2, 3, 4, 5].map(|number| guess(1, number)),
            [401, 401, 401, 401, 401, 401, 401, 429]
        );
        assert_eq!(
            weir.status(&signed("/", "ann:right").client(1)),
            429,
            "a lockout must not tell the right password"
        );
        let statuses: Vec<u16> = (2..40).map(|client| guess(client, client)).collect();
        assert_eq!(count(&statuses, 401), 15);
        assert_eq!(weir.status(&owner), 200);
        assert_has!(weir.ctl("why --account ann").out, "auth.staff.per_account");
    }
}

#[test]
fn neither_a_preflight_nor_a_method_in_the_body_avoids_the_sign_in() {
    let backend = Backend::start();
    let weir = with_users().serve(
        &backend,
        "auth: { staff: { basic: users } }
response: { cors_origins: ['https://app.test'] }
routes: [{ path: /posts, methods: DELETE, auth: staff }, { path: /posts }, { auth: staff }]",
    );
    let preflight = get("/")
        .method("OPTIONS")
        .header("Origin", "https://app.test")
        .header("Access-Control-Request-Method", "GET");
    let form = |body: &str| {
        post("/posts", body).header("Content-Type", "application/x-www-form-urlencoded")
    };
    let password = format!("Basic {}", BASE64_STANDARD.encode("ann:right"));
    for request in [preflight, form("_method=DELETE")] {
        assert_eq!(weir.status(&request), 401);
        assert_eq!(
            weir.status(&request.header("Authorization", &password)),
            200
        );
        assert_eq!(backend.last().header("authorization"), None);
    }
    assert_eq!(backend.count(), 2);
    assert_eq!(weir.status(&form("title=a")), 200);
    assert_has!(
        weir.files.run("explain -d _method=DELETE /posts").ok().out,
        "needed, by staff"
    );
}

#[test]
fn a_header_that_names_the_user_cannot_be_forged_on_a_public_route() {
    let backend = Backend::start();
    let weir = with_users().serve(
        &backend,
        "auth: { staff: { basic: users } }
routes: [{ path: /public }, { auth: staff, request_headers: { set: { X-User: '{{user}}' } } }]",
    );
    assert_eq!(weir.status(&get("/public").header("X-User", "ann")), 200);
    assert_eq!(backend.last().header("x-user"), None);
    assert_eq!(weir.status(&signed("/", "ann:right")), 200);
    assert_eq!(backend.last().header("x-user"), Some("ann"));
}

#[test]
fn an_operators_commands_know_a_user_who_has_signed_in() {
    let limits = "limits: { each: { key: user, rate: 2/h } }";
    let weir = with_users().serve(&Backend::start(), &format!("{BASIC}\n{limits}"));
    let ann = signed("/", "ann:right");
    assert_eq!(weir.admitted(&ann, 3), 2);
    assert_eq!(weir.api("why?user=ann")["limits"][0]["used"], 2);
    weir.ctl("reset --user ann").ok();
    assert_eq!(weir.admitted(&ann, 3), 2);
    weir.ctl("grant --user ann --limit each --unlimited --for 1h")
        .ok();
    assert_eq!(weir.admitted(&ann, 3), 3);
    weir.ctl("block --user ann --for 1h").ok();
    assert_eq!(weir.status(&ann), 403);
}

#[test]
fn a_replay_charges_only_the_address_for_a_request_that_did_not_sign_in() {
    let line = |status| {
        format!("192.0.2.1 - - [01/Jan/2024:00:00:00 +0000] \"GET / HTTP/1.1\" {status} 0\n")
    };
    let files = Scratch::with(&format!(
        "{BASIC}\nlimits: {{ all: {{ key: global, rate: 1/h }} }}"
    ))
    .file("users", "# none")
    .file("access.log", [401, 401, 200, 200].map(line).concat());
    assert_has!(
        files.run("replay access.log").ok().out,
        "refuses 1 of 2 requests"
    );
}

#[test]
fn a_bad_line_of_htpasswd_is_named_without_its_text() {
    let output = Scratch::with(BASIC)
        .file("users", "# staff\r\nann:hunter2\r\n")
        .run("check");
    assert_has!(output.err, "line 2 of users is not a name with a bcrypt");
    assert!(output.code == 1 && !output.err.contains("hunter2"));
}

/// The service is a [`Backend`], so each request's `X-Status` and `X-Reply` say what it responds with.
fn sign_on(preset: &str, more: &str) -> (Weir, Backend, Backend) {
    let service = Backend::start();
    let (weir, backend) = serve(&format!(
        "threads: 1\nauth: {{ sso: {{ forward: '{}', preset: {preset} }} }}
routes: [{{ path: /public }}, {{ auth: sso }}]\n{more}",
        service.url()
    ));
    (weir, backend, service)
}

#[test]
fn only_the_service_can_set_its_headers_and_its_failure_is_never_a_pass() {
    let (weir, backend, service) = sign_on("authelia", "");
    let forging = |path| {
        [
            "Remote-User",
            "remote_user",
            "Remote.Groups",
            "X-Forwarded-Uri",
        ]
        .iter()
        .fold(get(path), |request, name| request.header(name, "root"))
    };
    let has_forgery = |request: Message| request.headers.iter().any(|(_, value)| value == "root");
    for path in ["/public", "/a%20b?c"] {
        assert_eq!(weir.status(&forging(path)), 200);
        assert!(!has_forgery(backend.last()));
    }
    let asked = service.last();
    assert_eq!(
        (
            asked.target(),
            asked.all("x-forwarded-uri"),
            asked.header("x-forwarded-method")
        ),
        ("/api/authz/forward-auth", vec!["/a%20b?c"], Some("GET"))
    );
    assert!(!has_forgery(asked));

    let upload = post("/", "body")
        .header("X-Reply", "Remote-User: ann")
        .header("Connection", "Remote-User");
    assert_eq!(weir.send(&upload).text(), "body");
    assert_eq!(
        (backend.last().all("remote-user"), service.last().body.len()),
        (vec!["ann"], 0)
    );
    assert_eq!(service.connections(), 1);

    let redirect = weir.send(
        &get("/")
            .header("X-Status", 302)
            .header("X-Reply", "Location: https://sso.test/"),
    );
    assert_eq!(
        (redirect.status, redirect.header("location")),
        (302, Some("https://sso.test/"))
    );
    assert_eq!(
        [401, 403, 404, 500].map(|status| weir.status(&get("/").header("X-Status", status))),
        [401, 403, 503, 503]
    );
    assert_eq!(weir.status(&get("/").header("X-Do", "drop")), 503);
    assert_eq!(backend.count(), 3);
}

#[test]
fn the_service_is_asked_after_the_limits_by_address_and_before_those_by_user() {
    let limits = "limits: { address: { key: ip, rate: 3/h }, user: { key: user, rate: 2/h } }";
    let (weir, _, service) = sign_on("authentik", limits);
    assert_eq!(
        [(); 5].map(|()| weir.status(&get("/").client(1).header("X-Status", 401))),
        [401, 401, 401, 429, 429]
    );
    assert_eq!(service.count(), 3);
    let ann = |client| {
        weir.status(
            &get("/")
                .client(client)
                .header("X-Reply", "X-Authentik-Username: ann"),
        )
    };
    assert_eq!([2, 3, 4].map(ann), [200, 200, 429]);
    assert_eq!(weir.status(&get("/outpost.goauthentik.io/callback")), 200);
    assert_eq!(service.last().target(), "/outpost.goauthentik.io/callback");
}
