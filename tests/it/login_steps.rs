//! Verdicts in the body, second factors, and clients that repeat themselves.

use serde_json::json;

use crate::assert_has;
use crate::login::device_cookie;
use crate::support::*;

/// The backend echoes it, so it is its own answer.
fn echoed(path: &str, body: serde_json::Value) -> Request {
    post(path, body.to_string())
        .header("Content-Type", "application/json")
        .header("X-Status", 200)
}

fn judged(weir: &Weir, result: &str) -> u64 {
    weir.metric(&format!(
        "weir_logins_total{{result=\"{result}\",route=\"in\"}}"
    ))
}

#[test]
fn the_verdict_is_read_from_the_start_of_the_body() {
    let (weir, backend) = serve(
        "compress: true\nroutes:
  - { name: in, path: /in, methods: POST, login: { account: json.user, success: { status: 200, json.ok: true }, ignore: { body: '*try later*' }, per_account_ip: off } }",
    );
    let attempt = || echoed("/in", json!({ "user": "pat" })).header("Accept-Encoding", "gzip");
    let padding = "x".repeat(100_000);
    let http2 = Http2::open(weir.address, None);
    for (answer, result) in [
        (r#"{"ok":true}"#.to_owned(), "success"),
        (format!(r#"{{"ok":true,"more":"{padding}"}}"#), "success"),
        (r#"{"ok":false}"#.to_owned(), "failure"),
        (r#"{"inner":{"ok":true}}"#.to_owned(), "failure"),
        (format!(r#"{{"more":"{padding}","ok":true}}"#), "failure"),
        (r#"<p>No user is called {"ok":true}"#.to_owned(), "failure"),
        ("Please TRY LATER.".to_owned(), "ignored"),
    ] {
        backend.always(200, &answer);
        let before = judged(&weir, result);
        for seen in [weir.send(&attempt()), http2.send(&attempt())] {
            assert!(seen.text() == answer);
            assert_eq!(seen.header("set-cookie").is_some(), result == "success");
        }
        until(result, || judged(&weir, result) == before + 2);
    }
    assert_eq!(backend.last().all("accept-encoding"), ["identity"]);
    backend.always(200, r#"{"ok":true}"#);
    let before = judged(&weir, "failure");
    assert_eq!(
        weir.send(&attempt().header("X-Reply", "Content-Encoding: br"))
            .header("set-cookie"),
        None
    );
    until("a body that cannot be read is a failure", || {
        judged(&weir, "failure") == before + 1
    });

    // A client that leaves while the verdict is awaited has made a guess.
    let (before, seen) = (judged(&weir, "failure"), backend.count());
    let mut leaving = Connection::open(weir.address);
    leaving.write(attempt().header("X-Do", "stream").bytes());
    backend.await_count(seen + 1);
    let stay = std::time::Duration::from_millis(300);
    throughout(stay, "there is no verdict", || {
        judged(&weir, "failure") == before
    });
    drop(leaving);
    until("it is a failure", || judged(&weir, "failure") > before);
}

const TWO_STEPS: &str = "log: { access: all }
routes:
  - { name: in, path: /in, methods: POST, login: { account: json.user, password: json.password, fold: email, success: { json.ok: true }, ticket: json.issued } }
  - { name: code, path: /code, methods: POST, login: { after: in, account: json.ticket, success: { json.ok: true }, per_account: 7/h } }";

fn password(user: &str, ticket: &str) -> Request {
    echoed(
        "/in",
        json!({ "user": user, "password": "hunter2", "ok": true, "issued": ticket }),
    )
}

fn code(ticket: &str, is_right: bool) -> Request {
    echoed("/code", json!({ "ticket": ticket, "ok": is_right }))
}

#[test]
fn a_second_factor_has_one_budget_over_all_tickets_and_instances_and_the_owner_keeps_theirs() {
    let (redis, [one, other], _backend) = crate::redis::fleet(TWO_STEPS);
    assert_eq!(
        one.send(&password("pat@a.test", "TICKET-own"))
            .header("set-cookie"),
        None
    );
    let cookie = device_cookie(&other.send(&code("TICKET-own", true)));

    let mut reached = 0;
    for round in 1..10 {
        let ticket = format!("TICKET-{round}");
        assert_eq!(
            one.status(&password(&format!("Pat+{round}@a.test"), &ticket).client(round)),
            200
        );
        reached += other.admitted(&code(&ticket, false).client(round), 3);
    }
    assert_eq!(reached, 7);
    assert_eq!(one.status(&code("TICKET-made-up", false)), 400);
    one.send(&password("pat@a.test", "TICKET-again").client(50));
    assert_eq!(
        other.status(
            &code("TICKET-again", true)
                .client(50)
                .header("Cookie", cookie)
        ),
        200
    );
    assert_has!(
        one.ctl("why --account pat+x@a.test").out,
        "code.per_account"
    );
    assert_has!(
        one.files.run(r#"explain -d {"ticket":"x"} /code"#).out,
        "whichever in gave the ticket in json.ticket to"
    );

    let mut everything = one.api("top").to_string() + &other.api("blocks").to_string();
    for key in redis.query::<Vec<String>>("KEYS *") {
        everything +=
            &(String::from_utf8_lossy(&redis.query::<Vec<u8>>(&format!("DUMP {key}"))) + &key[..]);
    }
    for files in [one, other].map(|weir| weir.stop(Signal::SIGTERM)) {
        everything += &(files.read("stdout") + &files.read("stderr"));
    }
    for secret in ["TICKET", "hunter2", "a.test", &hex::encode("a.test")] {
        assert!(!everything.contains(secret), "{secret}");
    }
}

#[test]
fn a_ticket_lasts_through_a_reload_and_an_upgrade_and_reaches_no_file() {
    let policy = format!("state_dir: state\n{TWO_STEPS}");
    let (weir, backend) = serve(&policy);
    weir.send(&password("pat", "TICKET-early"));
    weir.reload(&policy.replace("7/h", "2/h"));
    let mut in_flight = Connection::open(weir.address);
    in_flight.write(password("pat", "TICKET-late").header("X-Hold", 1).bytes());
    backend.await_count(2);
    let _successor = weir.upgrade();
    backend.release();
    assert_eq!(in_flight.message().unwrap().status, 200);
    assert_eq!(
        ["TICKET-early", "TICKET-late", "TICKET-late"]
            .map(|ticket| weir.status(&code(ticket, false))),
        [200, 200, 429]
    );
    assert!(!weir.files.read("state/state").contains("TICKET"));
}

#[test]
fn a_session_cookie_that_changes_with_each_answer_still_leads_to_its_account() {
    let (weir, _backend) = serve(
        "routes:
  - { name: in, path: /in, methods: POST, login: { account: form.user, success: { status: 200 }, ticket: cookie.session } }
  - { name: code, path: /code, methods: POST, login: { after: in, account: cookie.session, success: { status: 200 }, per_account: 3/h } }",
    );
    weir.send(&post("/in", "user=pat").header("X-Reply", "Set-Cookie: session=s%3D0; Path=/"));
    let guess = |number: usize| {
        let request = post("/code", "code=1")
            .header("Cookie", format!("session=s%3D{number}"))
            .header("X-Status", 401);
        weir.status(
            &request
                .header("X-Reply", format!("Set-Cookie: session=s%3D{}", number + 1))
                .client(number),
        )
    };
    assert_eq!([0, 1, 2, 3].map(guess), [401, 401, 401, 429]);
}

#[test]
fn a_stale_password_counts_once_even_in_parallel_and_other_guesses_all_count() {
    let (weir, _backend) = serve(&crate::login::policy("password: [json.password, json.otp]"));
    let stale = crate::login::attempt("pat", "stale");
    assert_eq!(
        at_once(12, |_| weir.status(&stale.clone().header("X-Sleep", 100))),
        [401; 12]
    );
    assert_eq!([(); 20].map(|()| weir.status(&stale)), [401; 20]);
    let with_code = |otp| {
        weir.status(&post(
            "/login",
            json!({ "email": "pat", "password": "stale", "otp": otp }).to_string(),
        ))
    };
    assert_eq!([1, 2, 3, 4, 5].map(with_code), [401, 401, 401, 401, 429]);
}

#[test]
fn a_shared_password_is_one_account_and_makes_no_one_known_elsewhere() {
    let (weir, _backend) = serve(
        "routes:
  - { name: pin, path: /unlock, methods: POST, login: { account: none, success: { status: 200 }, per_account: 3/h } }
  - { name: in, path: /login, methods: POST, login: { account: form.user, success: { status: 200 }, per_account: 1/h } }",
    );
    let cookie = device_cookie(&weir.send(&post("/unlock", "pin=1")));
    let wrong = |client| {
        weir.status(
            &post("/unlock", "pin=2")
                .header("X-Status", 403)
                .client(client),
        )
    };
    assert_eq!([1, 2, 3, 4].map(wrong), [403, 403, 403, 429]);
    assert_eq!(
        weir.status(&post("/unlock", "pin=1").header("Cookie", &cookie).client(5)),
        200
    );
    assert_eq!(
        [(); 2].map(|()| weir.status(&post("/login", "user=none").header("Cookie", &cookie))),
        [401, 429]
    );
}

#[test]
fn a_mistake_in_a_login_is_named() {
    let route = |name: &str, login: &str| {
        format!(
            "  - {{ name: {name}, path: /{name}, methods: POST, login: {{ success: {{ status: 200 }}, {login} }} }}\n"
        )
    };
    for (login, words) in [
        ("account: json.t, after: frist", "did you mean `first`?"),
        ("account: json.t, after: first", "hands out no ticket"),
        (
            "account: json.t, after: first, password: json.code",
            "can be right now",
        ),
        ("account: json.t, fold: { phone: UK }", "two letters"),
        ("account: json.t, fold: mail", "`email`"),
        ("account: json.t, ticket: form.t", "cannot be used here"),
        ("account: graphql.login", "a field and its argument"),
        (
            "account: [graphql.login.email, json.email]",
            "cannot be combined",
        ),
    ] {
        let output = Scratch::with(&format!(
            "routes:\n{}{}",
            route("first", "account: json.user"),
            route("second", login)
        ))
        .run("check");
        assert_eq!(output.code, 1, "{login}");
        assert_has!(output.err, "weir.yaml:3:", words);
    }
}

#[test]
fn a_logout_by_an_override_passes_and_makes_nobody_known() {
    let (weir, _) = serve(&crate::login::policy(""));
    let form = |body| {
        post("/login", body)
            .header("Content-Type", "application/x-www-form-urlencoded")
            .header("X-Status", 200)
    };
    for logout in ["_method=delete&token=abc", "_method=delete&email=pat"] {
        let answer = weir.send(&form(logout));
        assert_eq!((answer.status, answer.header("set-cookie")), (200, None));
    }
    assert_has!(device_cookie(&weir.send(&form("email=pat"))), "weir_device");
}

#[test]
fn a_ticket_may_be_a_bearer_token_or_a_session_that_was_already_there() {
    for (ticket, place, handed, brought) in [
        (
            "header.Authorization",
            "bearer",
            ("X-Reply", "Authorization: Bearer t1"),
            ("Authorization", "Bearer t1"),
        ),
        (
            "cookie.sid",
            "cookie.sid",
            ("Cookie", "sid=t1"),
            ("Cookie", "sid=t1"),
        ),
    ] {
        let (weir, _) = serve(&format!(
            "routes:
  - {{ name: first, path: /first, methods: POST, login: {{ account: json.user, success: {{ status: 200 }}, ticket: {ticket} }} }}
  - {{ name: code, path: /code, methods: POST, login: {{ after: first, account: {place}, success: {{ status: 200 }} }} }}"
        ));
        let code = echoed("/code", json!({})).header(brought.0, brought.1);
        assert_eq!(weir.status(&code), 400);
        weir.send(&echoed("/first", json!({ "user": "pat" })).header(handed.0, handed.1));
        assert_eq!(weir.status(&code), 200);
    }
}
