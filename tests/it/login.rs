//! Login protection on live traffic.

use crate::assert_has;
use crate::support::*;

pub fn policy(settings: &str) -> String {
    format!(
        "routes: [{{ name: login, path: /login, methods: POST, login: {{ account: [json.email, form.email], success: {{ status: 200 }}, {settings} }} }}, {{ name: rest }}]"
    )
}

pub fn attempt(account: &str, password: &str) -> Request {
    post(
        "/login",
        format!(r#"{{"email":"{account}","password":"{password}"}}"#),
    )
    .header("Content-Type", "application/json")
}

/// As the client would send it back.
pub fn device_cookie(answer: &Message) -> String {
    answer
        .all("set-cookie")
        .into_iter()
        .find(|line| line.starts_with("weir_device="))
        .unwrap()
        .split(';')
        .next()
        .unwrap()
        .to_owned()
}

fn padded(form: &str, length: usize) -> String {
    format!("{form}&{}", "x".repeat(length - form.len() - 1))
}

#[test]
fn parallel_guesses_stay_within_the_budget_and_parallel_right_logins_all_succeed() {
    let (weir, backend) = serve(&policy(""));
    let guesses = at_once(50, |_| {
        weir.status(&attempt("pat", "wrong").header("X-Sleep", 300))
    });
    assert_eq!(
        (count(&guesses, 401), count(&guesses, 429), backend.count()),
        (5, 45, 5)
    );
    assert_eq!(
        at_once(10, |_| weir
            .status(&attempt("sam", "right").header("X-Sleep", 300))),
        [200; 10]
    );
}

#[test]
fn the_owner_gets_in_during_an_attack_from_many_addresses() {
    let (weir, backend) = serve(&policy(""));
    let first = weir.send(
        &attempt("pat", "right")
            .header("X-Reply", "Set-Cookie: session=abc")
            .header("X-Forwarded-Proto", "https"),
    );
    assert_eq!(first.all("set-cookie")[0], "session=abc");
    assert_has!(
        first.all("set-cookie")[1],
        "HttpOnly",
        "Max-Age=31536000",
        "Secure"
    );
    let cookie = format!("session=abc; {}", device_cookie(&first));
    let statuses = at_once(8, |thread| {
        let request = |turn| {
            if thread == 0 {
                attempt("pat", "right")
                    .header("Cookie", &cookie)
                    .client(60_000 + turn)
            } else {
                attempt("pat", "wrong").client(thread * 1_000 + turn)
            }
        };
        (0..300)
            .map(|turn| weir.status(&request(turn)))
            .collect::<Vec<_>>()
    });
    assert_eq!(
        (count(&statuses[0], 200), count(&statuses.concat(), 401)),
        (300, 20)
    );
    assert!(
        backend
            .requests()
            .iter()
            .filter_map(|request| request.header("cookie"))
            .all(|seen| seen == cookie)
    );

    let refusal = |account| {
        weir.send(&attempt(account, "right").client(1))
            .headers
            .into_iter()
            .map(|(name, _)| name)
            .collect::<Vec<_>>()
    };
    (0..20).for_each(|client| drop(weir.send(&attempt("nobody", "wrong").client(100 + client))));
    assert_eq!(refusal("pat"), refusal("nobody"));
}

#[test]
fn every_way_of_sending_a_body_counts_as_one_account_and_arrives_unchanged() {
    let (weir, backend) = serve(&policy("per_account_ip: 6/h"));
    let parts = "--X\r\nContent-Disposition: form-data; name=\"email\"\r\n\r\npat@example.test\r\n--X--\r\n";
    let largest = padded("email=PAT%40example.test", 65_536);
    for request in [
        attempt(" pat@example.test", "é"),
        post("/login", largest),
        post("/login.json", parts).header("Content-Type", "multipart/form-data; boundary=X"),
    ] {
        assert_eq!(
            (weir.status(&request), backend.last().body),
            (401, request.body)
        );
    }
    let mut connection = Connection::open(weir.address);
    connection
        .write(
            post("/login", "")
                .header("Transfer-Encoding", "chunked")
                .bytes(),
        )
        .write_chunk(b"email=pat@exa")
        .write_chunk(b"mple.test")
        .write_chunk(b"");
    assert_eq!(
        connection.message().unwrap().text(),
        "email=pat@example.test"
    );
    connection.write(
        post("/login", "")
            .header("Content-Length", 22)
            .header("Expect", "100-continue")
            .bytes(),
    );
    assert_eq!(connection.head().unwrap().status, 100);
    assert_eq!(
        connection
            .write("email=pat@example.test")
            .message()
            .unwrap()
            .status,
        401
    );
    let http2 = Http2::open(weir.address, None);
    assert_eq!(
        [(); 2].map(|()| http2.send(&attempt("pat@example.test", "x")).status),
        [401, 429]
    );
    assert_eq!(backend.last().body, attempt("pat@example.test", "x").body);
}

#[test]
fn a_body_that_cannot_be_counted_is_never_forwarded() {
    let (weir, backend) = serve(&policy(""));
    let mut stalled = Connection::open(weir.address);
    stalled.write(
        post("/login", "email=")
            .header("Content-Length", 100)
            .bytes(),
    );
    let large = padded("email=pat", 65_537);
    for (request, status) in [
        (post("/login", r#"{"email":["pat@example.test"]}"#), 400),
        (post("/login", "email=pat&email=sam"), 400),
        (post("/login", "password=x"), 400),
        (attempt("pat", "x").header("Content-Encoding", "gzip"), 415),
        (post("/login", &large), 413),
        (
            post("/login", format!("10001\r\n{large}\r\n0\r\n\r\n"))
                .header("Transfer-Encoding", "chunked"),
            413,
        ),
    ] {
        assert_eq!(weir.status(&request), status);
    }
    assert_eq!(
        Http2::open(weir.address, None)
            .send(&post("/login", large))
            .status,
        413
    );
    assert_eq!(
        (stalled.message().unwrap().status, backend.count()),
        (408, 0)
    );
}

#[test]
fn the_body_is_not_asked_for_until_the_cheaper_limits_pass() {
    let (weir, _) = serve(&format!(
        "{}\nlimits: {{ per-ip: {{ key: ip, rate: 1/h }} }}",
        policy("")
    ));
    weir.send(&get("/"));
    assert_eq!(
        weir.status(
            &post("/login", "")
                .header("Content-Length", 9)
                .header("Expect", "100-continue")
        ),
        429
    );
}

#[test]
fn a_redirect_that_deletes_the_cookie_is_a_failure() {
    let (weir, _) = serve(&policy("per_account_ip: 2/h").replace(
        "status: 200",
        "status: 302, cookie: 'session*', header: { Location: /home* }",
    ));
    let redirect = |cookie: &str| {
        attempt("pat", "x")
            .header("X-Status", 302)
            .header("X-Reply", "Location: /home")
            .header("X-Reply", format!("Set-Cookie: {cookie}"))
    };
    assert_eq!(
        [(); 3].map(|()| weir.send(&redirect("sessionid=a")).all("set-cookie").len()),
        [2; 3]
    );
    assert_eq!(
        [(); 3].map(|()| weir.status(&redirect("sessionid=a; Max-Age=0").client(1))),
        [302, 302, 429]
    );
}

#[test]
fn a_hang_up_is_a_failure_and_an_unreachable_upstream_is_not() {
    let (weir, backend) = serve(&policy("per_account_ip: 1/h"));
    let mut connection = Connection::open(weir.address);
    connection.write(attempt("pat", "right").header("X-Hold", 1).bytes());
    backend.await_count(1);
    drop(connection);
    assert!(weir.send(&attempt("pat", "right")).retry_after() > 3_000);

    weir.reload(&format!(
        "upstreams: {{ app: 'http://127.0.0.1:{}' }}\n{}",
        free_port(),
        policy("per_account_ip: 1/h, ignore: { status: 418 }")
    ));
    assert_eq!(
        [(); 3].map(|()| weir.status(&attempt("sam", "x"))),
        [502; 3]
    );
}

#[test]
fn logs_warn_of_a_success_that_never_or_always_matches_and_name_nobody() {
    let (weir, _) = serve(&format!(
        "{}\nlog: {{ level: debug, access: all }}",
        policy("")
    ));
    let secretive = |number: usize, password| {
        attempt(&format!("marmoset{}", number / 8), password).client(number / 8)
    };
    (0..80).for_each(|number| drop(weir.send(&secretive(number, "hunter2"))));
    weir.await_log(
        "none of 30 logins on the route `login` matched `success`",
        1,
    );
    weir.reload(&format!(
        "{}\nlog: {{ level: debug, access: all, format: json }}",
        policy("per_ip: 99/h")
    ));
    (100..200).for_each(|number| drop(weir.send(&secretive(number, "hunter2 right"))));
    weir.await_log("all 100 logins on the route `login` matched `success`", 1);
    weir.send(&post(
        "/login?email=marmoset&password=hunter2",
        r#"{"email":"marmoset1", hunter2"#,
    ));
    weir.ctl("block --account marmoset1 --for 1h").ok();
    weir.ctl("reset --account marmoset2").ok();
    let listed = weir.ctl("blocks").out;
    let files = weir.stop(Signal::SIGTERM);
    let logs = files.read("stdout") + &files.read("stderr") + &listed;
    assert_has!(logs, "\"account\":\"#", "\"level\":\"WARN\"");
    assert!(
        !logs.contains("marmoset") && !logs.contains("hunter2"),
        "{logs}"
    );
}

#[test]
fn a_name_in_the_query_is_no_decoy_for_one_in_the_body() {
    let (weir, _) = serve(
        "routes: [{ methods: POST, login: { account: query.u, success: { status: 200 }, per_account: 2/h } }]",
    );
    let attempts = [
        post("/login?u=pat", ""),
        post("/login?u=pat", "u=pat"),
        post("/login?u=decoy", "u=pat"),
    ];
    assert_eq!(
        attempts.map(|attempt| weir.status(&attempt)),
        [401, 401, 429]
    );
}
