//! The admin listener, and the commands that use it.

use serde_json::{Value, json};

use crate::assert_has;
use crate::login::attempt;
use crate::support::*;

pub fn customers() -> String {
    format!(
        "api_keys: {{ keys: {{ acme-ci: {{ sha256: '{}', tenant: acme }}, rival: {{ sha256: '{}' }} }} }}
limits:
  per-key: {{ key: api_key, rate: 3/h, lockout: {{ for: 2h }}, missing: skip }}
  here: {{ key: [api_key, route], rate: 1/h, store: local, when: {{ path: /here }} }}
  budget: {{ key: tenant, rate: 100/month }}
{}",
        sha256("raw"),
        sha256("other"),
        crate::login::policy("per_account_ip: 1/h")
    )
}

/// Traffic goes to `front`, and the operator works at `desk`.
fn incident(front: &Weir, desk: &Weir) {
    let (customer, rival) = (get("/").key("raw"), get("/").key("other").client(9));
    assert_eq!(
        [get("/here").key("raw"), customer.clone()].map(|request| front.admitted(&request, 5)),
        [1, 2]
    );
    assert_has!(front.ctl("top").ok().out, "acme-ci");
    let why = desk.ctl("why --api-key acme-ci --json").ok().json();
    assert_eq!(
        ["limit", "used", "left"].map(|name| why["limits"][0][name].clone()),
        [json!("per-key"), json!(3), json!(0)]
    );
    assert_has!(desk.ctl("why --api-key acme-ci").ok().out, "locked until");
    assert_has!(front.ctl("blocks").ok().out, "LOCKED OUT", "acme-ci");

    desk.ctl("reset --api-key acme-ci").ok();
    until("the customer is served", || {
        front.status(&get("/here").key("raw")) == 200
    });
    let budget = || desk.ctl("why --tenant acme --json").ok().json()["limits"][0]["used"].clone();
    assert_eq!(budget(), 4, "the tenant's budget is not the key's to lose");
    desk.ctl("reset --api-key acme-ci --limit budget").ok();
    assert_eq!(budget(), 0);

    assert_eq!(
        [(); 2].map(|()| front.status(&attempt("Pat", "wrong"))),
        [401, 429]
    );
    desk.ctl("reset --account pat").ok();
    until("the account is served", || {
        front.status(&attempt("Pat", "right")) == 200
    });

    for (who, request) in [
        ("--ip 10.0.0.0/16", get("/").client(9)),
        ("--api-key rival", rival.clone()),
        ("--tenant rival", rival),
        ("--account SAM", attempt("sam", "right")),
    ] {
        desk.ctl(&format!("block {who} --for 1h --reason scraping"))
            .ok();
        front.await_block("scraping");
        assert_eq!(front.status(&request), 403, "{who}");
        front.ctl(&format!("unblock {who}")).ok();
        until("the block is lifted", || desk.status(&request) != 403);
    }
    assert_has!(
        desk.log(),
        "reset \"api_key acme-ci\"",
        "blocked \"ip 10.0.0.0/16\""
    );
    assert_has!(front.log(), "unblocked \"tenant rival\"");
}

#[test]
fn an_incident_is_handled_on_one_instance() {
    let (weir, _) = serve(&customers());
    incident(&weir, &weir);
    assert_has!(
        weir.ctl("status").ok().out,
        "login: 2 succeeded, 1 failed",
        "is up",
        "memory"
    );
}

#[test]
fn an_incident_is_handled_from_another_instance() {
    let (_redis, [front, desk], _) = crate::redis::fleet(&customers());
    incident(&front, &desk);
}

#[test]
fn blocks_outlive_a_reload_and_expire() {
    let (weir, _) = serve("");
    let request = get("/").header("X-Forwarded-For", "2001:db8::2");
    weir.ctl("block --ip 2001:db8::1 --for 1h").ok();
    weir.reload("routes: [{ exempt: true }]");
    assert_eq!(weir.status(&request), 403);
    weir.ctl("block --ip 2001:db8::1 --for 200ms").ok();
    until("the block has expired", || weir.status(&request) == 200);
    assert_eq!(weir.ctl("blocks --json").json()["blocks"], json!([]));
}

#[test]
fn commands_find_the_gateway_by_its_file_and_name_what_is_wrong() {
    let admin = format!(
        "admin: {{ listen: '127.0.0.1:{}', token: '${{TOKEN}}' }}\n{}",
        free_port(),
        customers()
    );
    let weir = Scratch::new()
        .variable("TOKEN", "open sesame")
        .serve(&Backend::start(), &admin);
    assert_has!(weir.files.run("reload").ok().out, "reloaded");
    for (words, cause) in [
        ("why --api-key raw", "give the id"),
        ("why --ip 10.0.0.0/8", "one client's address"),
        ("why --ip nonsense", "not an address"),
        ("reset --ip ::1 --limit none", "no limit is named"),
        ("block --ip ::1 --for 10", "add a unit"),
        ("unblock --ip ::1", "no block"),
        (
            &format!("status --admin {}", weir.admin()),
            "WEIR_ADMIN_TOKEN",
        ),
        (
            &format!("status --admin 127.0.0.1:{}", free_port()),
            "cannot reach the gateway",
        ),
    ] {
        let output = weir.files.run(words);
        assert_eq!(output.code, 1, "{words}");
        assert_has!(output.err, cause);
    }
    weir.files.write(
        "weir.yaml",
        weir.config(&admin.replace("lockout", "lokout")),
    );
    let refused = weir.files.run("reload");
    assert_eq!(refused.code, 1);
    assert_has!(refused.err, "weir.yaml:4:", "did you mean `lockout`?");
    assert_has!(
        weir.files.run("status").ok().out,
        "FAILED",
        "did you mean `lockout`?"
    );
}

/// A request for each route of the API's own description, with the schema of its answer.
fn described_requests() -> Vec<(Request, String)> {
    let description: Value =
        serde_json::from_str(include_str!("../../src/admin/openapi.json")).unwrap();
    let request = |(path, methods): (&String, &Value)| {
        let method = methods.as_object().unwrap().keys().next().unwrap();
        let body = if path.ends_with("/block") {
            r#"{"ip":"10.0.1.1","for":"1h"}"#
        } else if path.ends_with("/grant") {
            r#"{"ip":"10.0.1.1","for":"1h","limit":"per-key","rate":"9/h"}"#
        } else {
            r#"{"ip":"10.0.1.1"}"#
        };
        let request = if path.ends_with("/usage") {
            get(&format!("{path}?daily=true"))
        } else if method == "get" {
            get(&format!("{path}?ip=127.0.0.1"))
        } else {
            post(path, body)
        };
        (
            request,
            format!(
                "/paths/{}/{method}/responses/200/content/application~1json/schema",
                path.replace('/', "~1")
            ),
        )
    };
    description["paths"]
        .as_object()
        .unwrap()
        .iter()
        .map(request)
        .collect()
}

#[test]
fn every_route_needs_the_token_matches_its_description_and_is_not_on_the_proxy() {
    let (weir, backend) = serve(&format!(
        "admin: {{ listen: '127.0.0.1:0', token: sesame }}\nusage: true\nstate_dir: state\n{}",
        customers()
    ));
    weir.admitted(&get("/").key("raw"), 5);
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler
        .add_resource(
            "urn:api",
            get("/v1/openapi.json")
                .header("Authorization", "Bearer sesame")
                .to(weir.admin())
                .json(),
        )
        .unwrap();
    for (request, schema) in described_requests() {
        let with = |credentials| request.clone().header("Authorization", credentials);
        assert_eq!(
            [
                request.clone(),
                with("Bearer sesam"),
                with("Bearer "),
                with("Basic sesame")
            ]
            .map(|request| request.to(weir.admin()).status),
            [401; 4]
        );
        let (answer, schema) = (
            with("bearer sesame").to(weir.admin()),
            compiler
                .compile(&format!("urn:api#{schema}"), &mut schemas)
                .unwrap(),
        );
        assert_eq!(
            (
                answer.status,
                schemas
                    .validate(&answer.json(), schema)
                    .map_err(|error| format!("{error:#}"))
            ),
            (200, Ok(())),
            "{}",
            request.target
        );
        weir.send(&with("Bearer sesame"));
        assert_eq!(backend.last().target(), request.target);
    }
    assert_eq!(
        ["/healthz", "/readyz", "/metrics", "/", "/v1/none"]
            .map(|path| get(path).to(weir.admin()).status),
        [200, 200, 200, 200, 401]
    );
}

#[test]
fn without_a_token_other_origins_and_hosts_are_refused() {
    let (weir, _) = serve(&format!("usage: true\nstate_dir: state\n{}", customers()));
    for (request, _) in described_requests() {
        let with = |name, value| request.clone().header(name, value).to(weir.admin()).status;
        assert_eq!(
            [
                with("Origin", "http://evil.test"),
                with("Origin", "null"),
                with("Host", "rebound.test"),
                with("Origin", "http://localhost")
            ],
            [403, 403, 403, 200]
        );
    }
}

#[test]
fn a_hundred_thousand_clients_add_no_series_and_hide_no_heavy_one() {
    let (weir, _) = serve(
        "log: { access: off }\nlimits: { all: { key: global, rate: 1/day }, per-ip: { key: ip, rate: 1/day } }",
    );
    let series = || get("/metrics").to(weir.admin()).text().lines().count();
    // A request is recorded after its answer, but before the next on its connection is read.
    let mut connection = Connection::open(weir.address);
    for _ in 0..3 {
        connection.send(&get("/"));
    }
    let before = series();
    for batch in 0..1_000 {
        let client = |number: u32| {
            get(&format!("/{number}"))
                .header(
                    "X-Forwarded-For",
                    std::net::Ipv4Addr::from_bits((10 << 24) + number),
                )
                .bytes()
        };
        connection.write(
            (0..100)
                .map(|number| client(batch * 100 + number))
                .chain([client(999_999)])
                .collect::<Vec<_>>()
                .concat(),
        );
        (0..101).for_each(|_| assert_eq!(connection.message().unwrap().status, 429));
    }
    assert_eq!(
        (series(), &weir.api("top")["most_refused"][0]["client"]),
        (before, &json!("10.15.66.63"))
    );
}

#[test]
fn commands_say_what_they_could_not_do() {
    let keys = format!(
        "api_keys: {{ keys: {{ k: {{ sha256: '{}', tenant: t }} }} }}",
        sha256("k")
    );
    let (weir, _) = serve(&format!(
        "{keys}\nlimits: {{ all: {{ key: tenant, rate: 1/h }}, pair: {{ key: [ip, route], rate: 9/h }} }}"
    ));
    assert_eq!(weir.admitted(&get("/").key("k"), 2), 1);
    assert_has!(
        weir.ctl("reset --api-key k").ok().err,
        "`all` still refuses, counted as t; to lift it: weir reset --api-key k --limit all"
    );
    let reset = weir.ctl("reset --api-key k --limit all").ok();
    assert_eq!(reset.err, "");
    assert_has!(
        reset.out,
        "`all` is counted as t, so it was reset for every client that shares this count"
    );
    let pairs = weir.api("why?ip=127.0.0.1&limit=pair")["limits"].take();
    assert_eq!(
        (pairs.as_array().unwrap().len(), &pairs[0]["used"]),
        (1, &json!(1)),
        "an allowance that is never used is not shown"
    );

    assert_eq!(
        [get("/v1/reset"), post("/metrics", "")]
            .map(|wrong| wrong.to(weir.admin()).all("allow").concat()),
        ["POST", "GET"]
    );
    weir.files.write("weir.yaml", "limits: { oops");
    assert_has!(weir.files.run("status").err, "`--admin ADDR` reaches it");
}
