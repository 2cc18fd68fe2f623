//! Routes with `redirect`.

use crate::support::*;

fn location(weir: &Weir, request: &Request) -> (u16, String) {
    let answer = weir.send(request);
    (
        answer.status,
        answer.header("location").unwrap_or_default().to_owned(),
    )
}

#[test]
fn a_redirect_keeps_the_clients_bytes_and_cannot_be_sent_to_another_host() {
    let (weir, backend) = serve(
        "routes:
  - { host: www.example.com, redirect: 'https://example.com{{uri}}' }
  - { path: /old/*, redirect: { to: '/{{rest}}', status: 301 } }
  - { path: '/u/{name}', redirect: '/search?name={{param.name}}&from={{header.X-From}}' }
  - { path: /* }",
    );
    let www = get("/A%20b/?x=%2F&y").header("Host", "www.example.com");
    assert_eq!(
        location(&weir, &www),
        (308, "https://example.com/A%20b/?x=%2F&y".into())
    );
    assert_eq!(
        location(&weir, &get("/OLD/Mixed/Case%2e")),
        (301, "/Mixed/Case%2e".into())
    );
    for target in [
        "/old//evil.test",
        "/old/%2Fevil.test",
        "/old/\\evil.test",
        "/old/%0d%0aX:%20y",
    ] {
        let (status, to) = location(&weir, &get(target));
        assert!(
            status == 400 || !(to.starts_with("//") || to.starts_with("/\\") || to.contains('\r')),
            "{target}: {to}"
        );
    }
    let asked = get("/u/a&b=c").header("X-From", "x y#z");
    assert_eq!(
        location(&weir, &asked).1,
        "/search?name=a%26b%3Dc&from=x%20y%23z"
    );
    assert_eq!(
        Http2::open(weir.address, None)
            .send(&www)
            .header("location"),
        Some("https://example.com/A%20b/?x=%2F&y")
    );
    assert_eq!(backend.count(), 0);
}

#[test]
fn a_redirect_leaves_the_request_for_its_own_target_to_later_routes() {
    let (weir, _backend) = serve(
        "routes:
  - { path: /app, redirect: { to: /app/, status: 301 } }
  - { path: /app/ }
  - { path: /docs, redirect: '{{path}}/?{{query}}' }
  - { path: /bare/, redirect: '{{scheme}}://{{host}}/bare' }
  - { path: /About, redirect: /about }
  - { path: /clean, when: { query.utm: '*' }, redirect: /clean }
  - { path: /form, methods: POST, redirect: { to: /form, status: 303 } }
  - { path: /* }",
    );
    weir.files.run("check --strict").ok();
    for (from, to) in [
        ("/app", "/app/"),
        ("/docs?a=1", "/docs/?a=1"),
        ("/bare/", "http://localhost/bare"),
        ("/About", "/about"),
        ("/clean?utm=1", "/clean"),
    ] {
        assert_eq!(weir.send(&get(from)).header("location"), Some(to));
        assert_eq!(weir.status(&get(to)), 200, "{to}");
    }
    let requests = [get("/app/?a=1"), post("/app/", "a"), post("/form", "a")];
    assert_eq!(
        requests.map(|request| weir.status(&request)),
        [200, 200, 303]
    );
}

#[test]
fn thousands_of_regex_redirects_load_in_linear_time() {
    let routes: String = (0..8_000)
        .map(|number| format!("  - {{ path_regex: '^/old-{number}$', redirect: /new-{number} }}\n"))
        .collect();
    // Routing each redirect's target past every expression would take minutes of CPU.
    let files = Scratch::with(&format!("routes:\n{routes}"));
    Scratch::output(&mut files.shell("ulimit -t 40; exec \"$0\" check")).ok();
}
