//! Templates in responses, rewrites, headers and pages. `redirects.rs` has those in redirects.

use crate::assert_has;
use crate::support::*;

#[test]
fn respond_needs_no_upstream_escapes_for_its_type_and_is_limited() {
    let files = Scratch::new().file("icon.png", b"\x89PNG{{ip}}").file(
        "weir.yaml",
        r#"listen: 127.0.0.1:0
limits: { few: { key: ip, rate: 2/h, routes: robots } }
routes:
  - { name: robots, path: /robots.txt, respond: { body: "User-agent: *\n" } }
  - { path: /icon.png, respond: { file: icon.png } }
  - { path: /page, respond: { body: "<p>{{header.X-Name}}", content_type: text/html } }
  - { path: /json, respond: { status: 201, body: '{"name":"{{header.X-Name}}"}', content_type: application/json } }
  - { path: /ping, respond: 204 }"#,
    );
    let weir = files.start();
    assert_eq!(weir.send(&get("/robots.txt")).text(), "User-agent: *\n");
    let head = weir.send(&get("/robots.txt").method("HEAD"));
    assert_eq!(
        (head.status, head.header("content-length")),
        (200, Some("14"))
    );
    assert_eq!(weir.status(&get("/robots.txt")), 429);
    let icon = weir.send(&get("/icon.png"));
    assert_eq!(
        (icon.header("content-type"), &icon.body[..]),
        (Some("image/png"), &b"\x89PNG{{ip}}"[..])
    );
    let name = r#"<b>"\"#;
    assert!(
        !weir
            .send(&get("/page").header("X-Name", name))
            .text()
            .contains("<b>")
    );
    assert_eq!(
        weir.send(&get("/json").header("X-Name", name)).json()["name"],
        name
    );
    let mut connection = Connection::open(weir.address);
    assert_eq!(
        [post("/ping", "unread"), get("/ping")].map(|request| connection.send(&request).status),
        [204, 204]
    );
}

#[test]
fn a_rewrite_keeps_the_query_unless_it_has_its_own() {
    let (weir, backend) = serve(
        r"routes:
  - { path: /v1/*, rewrite: '/api/v2/{{rest}}' }
  - { path_regex: '^/item-(?<id>[a-z0-9]+)\.html$', rewrite: '/show?id={{param.id}}' }
  - { path: /bare, rewrite: '/clean?' }
  - { path_regex: '\.php$', deny: 404 }
  - { path: /* }",
    );
    for (sent, forwarded) in [
        ("/v1/A%2Fb/?x=1", "/api/v2/A%2Fb/?x=1"),
        ("/ITEM-Ab7.html?x=1", "/show?id=Ab7"),
        ("/bare?x=1", "/clean"),
    ] {
        assert_eq!(weir.status(&get(sent)), 200);
        assert_eq!(backend.last().target(), forwarded);
        assert_has!(
            weir.files.run(&format!("explain {sent}")).ok().out,
            forwarded
        );
    }
    for target in ["/a.php", "/a.PHP/", "/a.ph%70", "/a.php;x"] {
        assert_eq!(weir.status(&get(target)), 404, "{target}");
    }
}

#[test]
fn a_rewrite_carries_nothing_past_limits_a_login_or_deny() {
    let (weir, backend) = serve(
        "limits: { dear: { key: ip, rate: 2/h, routes: dear } }
api_keys: { keys: {} }
routes:
  - { path: /v1/*, rewrite: '/api/{{rest}}' }
  - { path: /api/admin/*, deny: 403 }
  - { path: /api/private, require_auth: true }
  - { name: dear, path: /api/dear }
  - { name: login, path: /api/login, methods: POST, login: { account: form.user, success: { status: 200 }, per_account: 2/h } }
  - { path: /* }",
    );
    assert_eq!(
        [
            "/v1/admin/x",
            "/v1/ADMIN",
            "/v1/private",
            "/v1/%2e%2e/secret"
        ]
        .map(|path| weir.status(&get(path))),
        [403, 403, 401, 400]
    );
    assert_eq!(
        ["/v1/dear", "/api/dear", "/v1/dear"].map(|path| weir.status(&get(path))),
        [200, 200, 429]
    );
    let guess = |(client, path)| weir.status(&post(path, "user=pat").client(client));
    assert_eq!(
        [(1, "/v1/login"), (2, "/api/login"), (3, "/v1/login")].map(guess),
        [401, 401, 429]
    );
    assert_eq!(backend.count(), 4);
}

#[test]
fn headers_apply_from_the_file_to_the_route_and_a_client_cannot_supply_an_empty_one() {
    let (weir, backend) = serve(
        "request_headers: { set: { X-Order: file, X-User: '{{user}}', X-Real-IP: '{{ip}}' }, remove: [X-Debug] }
response_headers: { set: { Strict-Transport-Security: max-age=1 }, add: { Link: '</a.css>' }, remove: [Server] }
upstreams: { app: { servers: 'BACKEND', request_headers: { set: { X-Order: upstream }, add: { X-Trail: upstream } } } }
routes:
  - { path: /own, request_headers: { set: { X-Order: '{{route}} {{method}}' }, add: { X-Trail: route } }, response_headers: { set: { X-Was: '{{status}}' } } }
  - { path: /no, deny: 403 }
  - { path: /* }",
    );
    let request = get("/own")
        .client(7)
        .header("X-User", "admin")
        .header("X_User", "admin")
        .header("x-debug", 1);
    let request = request
        .header("X-Reply", "Server: app")
        .header("X-Reply", "Link: </b.css>");
    for answer in [
        weir.send(&request),
        Http2::open(weir.address, None).send(&request),
    ] {
        let seen = backend.last();
        assert_eq!(
            [
                "x-order",
                "x-trail",
                "x-real-ip",
                "x-user",
                "x_user",
                "x-debug"
            ]
            .map(|name| seen.all(name).join("|")),
            ["/own GET", "upstream|route", "10.0.7.1", "", "", ""]
        );
        assert_eq!(
            ["server", "link", "x-was"].map(|name| answer.all(name).join("|")),
            ["", "</b.css>|</a.css>", "200"]
        );
    }
    weir.send(&get("/"));
    assert_eq!(backend.last().all("x-order"), ["upstream"]);
    assert_eq!(
        weir.send(&get("/no")).header("strict-transport-security"),
        Some("max-age=1")
    );
}

#[test]
fn the_narrowest_page_is_shown_to_browsers_alone() {
    let weir = Scratch::with(
        "response: { pages: { 502: down.html, 4xx: error.html } }\nroutes: [{ path: /app/* }]",
    )
    .file("down.html", "Down: {{request_id}}")
    .file("error.html", "{{status}} for {{uri}}")
    .start();
    let browser = |target| {
        get(target)
            .header("Accept", "text/html")
            .header("X-Request-Id", "<id>")
    };
    assert_eq!(weir.send(&browser("/app")).text(), "Down: &lt;id&gt;");
    assert_eq!(weir.send(&browser("/x?<b>")).text(), "404 for /x?&lt;b&gt;");
    assert_eq!(weir.send(&get("/app")).json()["status"], 502);
}

#[test]
fn a_routes_timeout_replaces_its_upstreams() {
    let (weir, _backend) = serve(
        "upstreams: { app: { servers: 'BACKEND', timeouts: { response: 50ms } } }
routes: [{ path: /slow, timeouts: { response: 1min } }, { path: /* }]",
    );
    assert_eq!(
        ["/slow", "/"].map(|path| weir.status(&post(path, "x").header("X-Sleep", 600))),
        [200, 504]
    );
}

#[test]
fn conditions_know_the_scheme_and_patterns() {
    let (weir, _backend) = serve(
        r"limits: { plain: { key: ip, rate: 1/h, when: { scheme: http, path_regex: '\.pdf$' } } }",
    );
    assert_eq!(
        weir.admitted(
            &get("/a.pdf").header("X-Forwarded-Proto", "https").client(1),
            3
        ),
        3
    );
    assert_eq!(weir.admitted(&get("/a.txt"), 3), 3);
    assert_eq!(weir.admitted(&get("/a.PDF"), 3), 1);
}

#[test]
fn the_log_and_the_metrics_tell_of_the_answer() {
    let (weir, _backend) =
        serve("log: { access: all }\nroutes: [{ name: all, path: /*, cost: 3 }]");
    let request = post("/a", "four")
        .header("User-Agent", "probe/1")
        .header("Referer", "https://a.test/p?token=1");
    weir.send(&request);
    weir.await_metric("weir_responses_total{route=\"all\",status=\"2xx\"}", 1);
    let line: serde_json::Value =
        serde_json::from_str(&weir.stop(Signal::SIGTERM).read("stdout")).unwrap();
    assert_eq!(
        [
            "user_agent",
            "referer",
            "bytes",
            "upstream",
            "protocol",
            "cost"
        ]
        .map(|name| line[name].to_string()),
        [
            "\"probe/1\"",
            "\"https://a.test/p\"",
            "4",
            "\"app\"",
            "\"HTTP/1.1\"",
            "3"
        ]
    );
    assert!(line["upstream_ms"].is_number());
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (mistake, code, words) in [
        ("routes: [{ path_regex: '(' }]", 1, "unclosed group"),
        ("routes: [{ path: /a, redirect: '/{{pth}}' }]", 1, "`path`"),
        (
            "routes: [{ path: /a, redirect: '/{{path' }]",
            1,
            "not a template",
        ),
        (
            "routes: [{ path: /a, redirect: 'https://a.test{{query}}' }]",
            1,
            "host",
        ),
        (
            "routes: [{ path: /a, redirect: { to: /b, status: 200 } }]",
            1,
            "301",
        ),
        (
            "routes: [{ path: /a, rewrite: '/{{rest}}' }]",
            1,
            "final `/*`",
        ),
        (
            "routes: [{ path: /a, rewrite: '/{{param.id}}' }]",
            1,
            "no parameter `id`",
        ),
        ("routes: [{ path: /a, respond: 99 }]", 1, "200"),
        (
            "routes: [{ path_regex: '^admin/' }]",
            0,
            "starts with a slash",
        ),
        ("max_body: 10 parsecs", 1, "size"),
        ("buffer_body: true", 1, "needs `max_body`"),
        ("response: { pages: { 200: weir.yaml } }", 1, "400"),
        (
            "request_headers: { set: { Host: a } }",
            1,
            "upstream's `host`",
        ),
        (
            "request_headers: { set: { X-Ip: $remote_addr } }",
            0,
            "{{ip}}",
        ),
        ("routes: [{ path: /*, redirect: '{{uri}}' }]", 0, "itself"),
        (
            "listen: { address: '127.0.0.1:0', tls: acme }",
            1,
            "`acme` section",
        ),
        (
            "listen: { address: '127.0.0.1:0', redirect_to_https: true }\nclient_ip: {}",
            1,
            "tls",
        ),
    ] {
        let output = Scratch::with(&format!("# One\n{mistake}")).run("check");
        assert_eq!(output.code, code, "{mistake}: {}", output.err);
        assert_has!(output.err, "weir.yaml:2:", words);
    }
}

#[test]
fn response_headers_follow_the_status_and_never_make_an_error_cacheable() {
    let (weir, _backend) = serve(
        "routes:
  - path: /assets
    response_headers:
      set:
        Cache-Control: [no-transform, 'max-age=60']
        CDN-Cache-Control: public
        Expires: 'Thu, 31 Dec 2099 23:55:55 GMT'
        X-Always: a
  - path: /private
    response_headers: { set: { Cache-Control: 'private, max-age=0', Expires: 'Thu, 01 Jan 1970 00:00:01 GMT' } }
  - path: /listed
    response_headers:
      - { status: [2xx, 304], set: { Cache-Control: 'max-age=60' } }
      - { status: 404, set: { Cache-Control: 'max-age=5' } }
      - { status: 500-503, remove: Cache-Control }
      - { add: { X-Always: b } }",
    );
    let headers = |path: &str, status: u16| {
        let request = get(path)
            .header("X-Status", status)
            .header("X-Reply", "Cache-Control: own");
        let response = weir.send(&request);
        ["cache-control", "cdn-cache-control", "expires", "x-always"]
            .map(|name| response.all(name).join(", "))
    };
    let future = "Thu, 31 Dec 2099 23:55:55 GMT";
    assert_eq!(
        headers("/assets", 200),
        ["no-transform, max-age=60", "public", future, "a"]
    );
    for status in [404, 500] {
        assert_eq!(headers("/assets", status), ["own", "", "", "a"]);
        assert_eq!(
            headers("/private", status),
            [
                "private, max-age=0",
                "",
                "Thu, 01 Jan 1970 00:00:01 GMT",
                ""
            ]
        );
    }
    for (status, caching) in [
        (200, "max-age=60"),
        (404, "max-age=5"),
        (403, "own"),
        (502, ""),
    ] {
        assert_eq!(headers("/listed", status), [caching, "", "", "b"]);
    }
    let on_request = Scratch::with("request_headers: { status: 200, remove: X-A }").run("check");
    assert_has!(on_request.err, "unknown field `status`");
}

#[test]
fn unnamed_routes_with_one_path_are_named_by_what_tells_them_apart() {
    let routes = "response_headers: { set: { X-Route: '{{route}}' } }
routes:
  - { host: a.example }
  - { host: b.example, methods: POST }
  - { host: b.example, when: { query.beta: '*' } }
  - { host: b.example }
  - { path: /* }";
    let (weir, _backend) = serve(routes);
    weir.files.run("check --strict").ok();
    for (request, host, name) in [
        (get("/"), "a.example", "a.example/*"),
        (post("/", "a"), "b.example", "POST b.example/*"),
        (get("/?beta=1"), "b.example", "b.example/*"),
        (get("/"), "b.example", "b.example/* (2)"),
        (get("/"), "c.example", "/*"),
    ] {
        assert_eq!(
            weir.send(&request.header("Host", host)).header("x-route"),
            Some(name)
        );
    }
    let limited = format!("{routes}\nlimits: {{ l: {{ key: ip, rate: 1/s, routes: /* }} }}");
    assert_has!(
        Scratch::with(&limited).run("check").err,
        "`/*` could mean several routes"
    );
}

#[test]
fn a_guard_that_an_earlier_route_hides_is_an_error() {
    let check = |first: &str| {
        Scratch::with(&format!(
            "routes: [{first}, {{ path: /admin/*, deny: 403 }}]"
        ))
        .run("check")
    };
    let hidden = check("{ path: /* }");
    assert_eq!(hidden.code, 1);
    assert_has!(hidden.err, "this `deny` would never apply");
    // A maintenance page lets nothing through.
    assert_has!(
        check("{ path: /*, respond: 503 }").ok().err,
        "takes these requests first"
    );
}
