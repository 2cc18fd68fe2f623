//! Requests that a framework takes for another method, or for several requests.

use crate::assert_has;
use crate::support::*;

const FORM: &str = "application/x-www-form-urlencoded";

fn typed(body: impl AsRef<[u8]>, kind: &str) -> Request {
    post("/item/1", body).header("Content-Type", kind)
}

fn multipart(parts: &[(&str, &str)]) -> Request {
    let part = |(name, value): &(&str, &str)| {
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    typed(
        parts.iter().map(part).collect::<String>() + "--b--\r\n",
        "multipart/form-data; boundary=b",
    )
}

fn deletions() -> Vec<Request> {
    vec![
        post("/item/1", "").header("X-HTTP-Method-Override", "DELETE"),
        post("/item/1", "").header("x_http_method", "delete"),
        post("/item/1", "").header("X-Method-Override", "DELETE, NONSENSE"),
        get("/item/1?_method=DELETE"),
        post("/item/1", "_method=delete"),
        typed("a=1&%5Fmeth%6fd=%44ELETE", FORM),
        typed("a=1&.method=DELETE", FORM),
        typed(r#"{"a":1, "\u005fmethod" : "DELETE"}"#, "application/json"),
        multipart(&[("_method", "delete"), ("file", &"x".repeat(300_000))]),
    ]
}

#[test]
fn an_override_meets_the_guards_of_its_method_too() {
    for (policy, second) in [
        (
            "limits: { l: { key: ip, rate: 1/h, when: { method: DELETE } } }",
            429,
        ),
        (
            "limits: { l: { key: [ip, method], rate: 1/h, except: { method: [GET, POST] } } }",
            429,
        ),
        (
            "limits: { l: { key: [ip, param.id], rate: 1/h, routes: d } }\nroutes: [{ name: d, path: '/item/{id}', methods: DELETE }, { path: /* }]",
            429,
        ),
        (
            "routes: [{ name: d, methods: DELETE, deny: 405 }, { path: /* }]",
            405,
        ),
        (
            "api_keys: { keys: {} }\nroutes: [{ name: d, methods: DELETE, require_auth: true }, { path: /* }]",
            401,
        ),
    ] {
        let (weir, _backend) = serve(policy);
        for (client, request) in deletions().into_iter().enumerate() {
            weir.send(&get("/item/1").method("DELETE").client(client));
            assert_eq!(
                weir.status(&request.clone().client(client)),
                second,
                "{policy}: {client}"
            );
            assert_eq!(
                weir.status(&typed("payment_method=DELETE", FORM).client(client)),
                200
            );
        }
        assert_has!(
            weir.files.run("explain -d _method=delete /item/1").out,
            "DELETE, by its override"
        );
    }
}

#[test]
fn an_override_earns_no_exemption_and_is_charged_once_to_a_limit_of_both() {
    let (weir, backend) = serve(
        "limits: { l: { key: ip, rate: 3/h } }\nroutes: [{ name: free, methods: GET, exempt: true }, { name: d, methods: DELETE }, { path: /* }]",
    );
    assert_eq!(
        weir.admitted(
            &post("/", "")
                .header("X-HTTP-Method-Override", "GET")
                .client(1),
            5
        ),
        3
    );
    assert_eq!(weir.admitted(&post("/", "_method=DELETE").client(2), 5), 3);
    assert_eq!(
        (backend.last().line, backend.last().text()),
        ("POST / HTTP/1.1".into(), "_method=DELETE".into())
    );
    assert_eq!(
        weir.status(
            &post("/?_method=PUT", "")
                .header("X-HTTP-Method", "DELETE")
                .client(3)
        ),
        400
    );
}

#[test]
fn a_large_upload_passes_unless_it_names_a_method_late() {
    for buffering in ["", "max_body: 1MiB\nbuffer_body: true\n"] {
        let (weir, backend) = serve(&format!(
            "{buffering}routes: [{{ name: d, methods: DELETE, deny: 405 }}, {{ path: /* }}]"
        ));
        let page = "<input type=hidden name=\"_method\" value=delete>".repeat(6_000);
        let plain = multipart(&[("file", &page)]);
        assert!(weir.send(&plain).body == plain.body);
        let http2 = Http2::open(weir.address, None);
        for late in [
            multipart(&[("file", &page), ("_method", "delete")]),
            typed(format!("a={}&_method=delete", "x".repeat(300_000)), FORM),
        ] {
            assert_eq!([weir.status(&late), http2.send(&late).status], [400, 400]);
        }
        assert_eq!(backend.count(), 1);
    }
}

#[test]
fn a_login_on_another_method_is_reached_by_an_override_with_redis_and_wait() {
    let (_redis, [weir], backend) = crate::redis::fleet(
        "limits: { pace: { key: global, rate: 50/s, burst: 1, wait: 10s } }
routes: [{ name: change, path: /login, methods: PUT, login: { account: form.user, success: { status: 200 }, per_account: 3/h } }, { name: rest }]",
    );
    let guesses = at_once(8, |client| {
        weir.status(&post("/login", "_method=put&user=pat").client(client))
    });
    assert_eq!((count(&guesses, 429), backend.count()), (5, 3));
    until("the failures are counted", || {
        weir.api("status")["logins"][0]["failures"] == 3
    });
}

#[test]
fn a_call_in_a_batch_is_counted_and_two_are_refused() {
    let (weir, _backend) = serve(
        "routes: [{ name: rpc, path: /login, methods: POST, login: { account: json.params.user, success: { status: 200 }, per_account: 2/h, when: { json.method: login } } }]",
    );
    let call = r#"{"method":"login","params":{"user":"pat"}}"#;
    let send = |body: String| {
        weir.status(&post("/login", body).header("Content-Type", "application/json"))
    };
    assert_eq!(send(format!("[{call},{call}]")), 400);
    assert_eq!(
        send(r#"[{"method":"a"},{"method":"b","right":1}]"#.into()),
        200
    );
    assert_eq!(
        [
            format!("[{call}]"),
            call.replace(":{", ":[{").replace("}}", "}]}"),
            call.into()
        ]
        .map(send),
        [401, 401, 429]
    );
}
