//! A login that is one field of a GraphQL API.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::assert_has;
use crate::support::*;

const POLICY: &str = "routes:
  - name: in
    path: /graphql
    login: { account: [graphql.login.email, graphql.signIn.input.email], success: { json.data.login.token: '*' }, per_account_ip: off, per_account: 100/h }";

const BY_VARIABLE: &str =
    "mutation In($e: String!) { login(email: $e, password: \"x\") { token } }";

fn sent(body: Value) -> Request {
    post("/graphql", body.to_string()).header("Content-Type", "application/json")
}

fn document(text: &str) -> Request {
    sent(json!({ "query": text }))
}

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

fn multipart(operations: &Value, file: &str) -> Request {
    let part = |name, value: &str| {
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    post(
        "/graphql",
        part("0", file) + &part("operations", &operations.to_string()) + "--b--\r\n",
    )
    .header("Content-Type", "multipart/form-data; boundary=b")
}

fn used(weir: &Weir) -> Value {
    let limits = weir.api("why?account=pat")["limits"].take();
    limits
        .as_array()
        .unwrap()
        .iter()
        .find(|usage| usage["limit"] == "in.per_account")
        .unwrap()["used"]
        .clone()
}

#[test]
fn every_spelling_of_the_call_counts_against_its_account() {
    let (weir, _backend) = serve(POLICY);
    let form = |body: String| {
        post("/graphql", body).header("Content-Type", "application/x-www-form-urlencoded")
    };
    let spellings = [
        document(r#"mutation { login(email: "pat") { token } }"#),
        document("mutation{x:login,# c\n(password:\"\",email:\"\"\"\n  PAT\n\"\"\"){token}}"),
        document(
            r#"mutation { ...F } fragment F on Mutation { ... on Mutation { auth { login(email: "p\u0061t") @include(if: true) { token } } } }"#,
        ),
        document(r#"mutation($e: String = "pat") { login(email: $e) { token } }"#),
        sent(json!({ "query": BY_VARIABLE, "variables": { "e": "pat" } })),
        sent(json!({ "query": BY_VARIABLE, "variables": r#"{"e":"pat"}"# })),
        sent(
            json!({ "query": format!("query Q {{ me }} {BY_VARIABLE}"), "operationName": "In", "variables": { "e": "pat" } }),
        ),
        sent(
            json!({ "query": "mutation($i: I) { signIn(input: $i) }", "variables": { "i": { "email": "pat" } } }),
        ),
        sent(
            json!({ "query": "mutation($e: E) { signIn(input: { email: $e }) }", "variables": { "e": "pat" } }),
        ),
        sent(
            json!([{ "query": "{ a }", "variables": { "e": "sam" } }, { "query": BY_VARIABLE, "variables": { "e": "pat" } }]),
        ),
        post(
            "/graphql",
            r#"{"query":"mutation{\u006cogin\u0028email:\"pat\")}"}"#,
        )
        .header("Content-Type", "application/json"),
        post("/graphql", r#"{ login(email: "pat") }"#)
            .header("Content-Type", "application/graphql"),
        get(&format!(
            "/graphql?query={}&variables={}",
            escaped(BY_VARIABLE),
            escaped(r#"{"e":"pat"}"#)
        )),
        Request {
            target: format!("/graphql?query={}", escaped(BY_VARIABLE)),
            ..sent(json!({ "variables": { "e": "pat" } }))
        },
        form(format!(
            "query={}&variables%5Be%5D=pat",
            escaped(BY_VARIABLE)
        )),
        multipart(
            &json!({ "query": BY_VARIABLE, "variables": { "e": "pat" } }),
            "x",
        ),
    ];
    for (index, request) in spellings.iter().enumerate() {
        let answer = weir.send(&request.clone().header("X-Status", 200));
        assert_eq!(
            (answer.status, used(&weir)),
            (200, json!(index + 1)),
            "{}",
            answer.text()
        );
    }
    weir.files.write("body", &spellings[1].body);
    assert_has!(
        weir.files
            .run("explain -d @body -H Content-Type:application/json /graphql")
            .out,
        "pat (from graphql.login.email, which has `PAT"
    );
}

#[test]
fn what_would_be_several_guesses_or_an_uncounted_one_gets_400() {
    let (weir, backend) = serve(POLICY);
    let call = r#"login(email: "pat") { token }"#;
    let one = format!("mutation {{ {call} }}");
    let padding = "x".repeat(200_000);
    let doubling: String = (0..40)
        .map(|n| {
            format!(
                "fragment F{n} on M {{ a {{ ...F{0} }} b {{ ...F{0} }} }} ",
                n + 1
            )
        })
        .collect();
    let http2 = Http2::open(weir.address, None);
    for request in [
        document(&format!(
            "mutation {{ {} }}",
            (0..100)
                .map(|n| format!("a{n}: {call} "))
                .collect::<String>()
        )),
        document(&format!(
            "mutation {{ a {{ ...F }} b {{ ...F }} }} fragment F on M {{ {call} }}"
        )),
        document(&format!(
            "mutation {{ {call} signIn(input: {{ email: \"pat\" }}) }}"
        )),
        sent(json!([{ "query": one }, { "query": one }])),
        document(r#"mutation { login(email: "pat") { token: __typename } }"#),
        document(r#"mutation { login(email: ["pat"]) }"#),
        document(BY_VARIABLE),
        sent(json!({ "query": one, "extensions": { "persistedQuery": { "sha256Hash": "a" } } })),
        post("/graphql", format!("/* */ {}", json!({ "query": one })))
            .header("Content-Type", "application/json"),
        document(&format!(
            "mutation {{ {call} {} {}",
            "a{".repeat(9_000),
            "}".repeat(9_001)
        )),
        document(&format!(
            "mutation {{ {call} ...F }} fragment F on M {{ ...F }}"
        )),
        document(&format!("mutation {{ {call} ...F0 }} {doubling}")),
        document(&format!("{one} {}", "fragment F on M { a } ".repeat(101))),
        sent(json!({ "query": one, "variables": { "padding": padding } })),
        sent(json!({ "variables": { "padding": padding }, "query": one })),
        multipart(&json!({ "query": one }), &padding),
    ] {
        let text =
            String::from_utf8_lossy(&request.body[..request.body.len().min(150)]).into_owned();
        assert_eq!(
            [weir.status(&request), http2.send(&request).status],
            [400, 400],
            "{text}"
        );
    }
    assert_eq!(backend.count(), 0);
}

#[test]
fn other_operations_pass_at_any_size() {
    let (weir, _backend) = serve(POLICY);
    let post = "How to call login(email) safely. ".repeat(100_000);
    for request in [
        document("{ viewer { login } }"),
        document("{ search(text: \"login(\") } # login(email: \"pat\")"),
        document("not GraphQL at all"),
        get("/graphql"),
        sent(json!({ "query": format!("query Q {{ me }} {BY_VARIABLE}"), "operationName": "Q" })),
        sent(
            json!({ "query": "mutation($t: String) { post(text: $t) { author { login } } }", "variables": { "t": post } }),
        ),
        multipart(
            &json!({ "query": "mutation { upload }" }),
            &"x".repeat(3_000_000),
        ),
    ] {
        let answer = weir.send(&request);
        assert!(
            answer.status == 200 && (answer.body == request.body || request.body.is_empty()),
            "{}",
            answer.text()
        );
    }
    assert_eq!(weir.api("status")["logins"][0]["failures"], 0);
}

#[test]
fn the_verdict_follows_the_calls_alias() {
    let (weir, backend) = serve(POLICY);
    for (name, answer, is_success) in [
        ("login", json!({ "login": { "token": "t" } }), true),
        ("login", json!({ "login": { "token": null } }), false),
        ("me: login", json!({ "me": { "token": "t" } }), true),
        (
            "me: login",
            json!({ "me": null, "login": { "token": "t" } }),
            false,
        ),
    ] {
        backend.always(200, &json!({ "data": answer }).to_string());
        let seen = weir.send(&document(&format!(
            "mutation {{ {name}(email: \"pat\") {{ token }} }}"
        )));
        assert_eq!(seen.header("set-cookie").is_some(), is_success, "{answer}");
    }
}

#[test]
fn the_verdict_follows_the_tested_fields_alias_unless_another_field_can_stand_there() {
    let (weir, backend) = serve(POLICY);
    backend.always(200, r#"{"data":{"login":{"jwt":"text"}}}"#);
    for (selection, is_success) in [
        ("jwt: token", true),
        (
            "... on Yes { jwt: token } ... on No { jwt: message }",
            false,
        ),
        ("... on Yes { jwt: token } ... on No { jwt }", false),
    ] {
        let seen = weir.send(&document(&format!(
            "mutation {{ login(email: \"pat\") {{ {selection} }} }}"
        )));
        assert_eq!(
            seen.header("set-cookie").is_some(),
            is_success,
            "{selection}"
        );
    }
}

#[test]
fn a_large_upload_may_mention_the_call_in_its_file_and_nowhere_else() {
    let (weir, _backend) = serve(POLICY);
    let source = format!("{}login(email: \"pat\")", " ".repeat(200_000));
    let harmless = multipart(&json!({ "query": "mutation { upload }" }), &source);
    let with_file = |request: &Request| {
        let body = String::from_utf8_lossy(&request.body)
            .replace("name=\"0\"", "name=\"0\"; filename=\"a.js\"");
        post("/graphql", body).header("Content-Type", "multipart/form-data; boundary=b")
    };
    let hidden = multipart(&json!({ "query": BY_VARIABLE }), &" ".repeat(200_000));
    let requests = [with_file(&harmless), harmless, with_file(&hidden)];
    assert_eq!(
        requests.map(|request| weir.status(&request)),
        [200, 400, 400]
    );
}

#[test]
fn an_alias_renames_only_its_own_place_in_the_answers_data() {
    let (weir, backend) = serve(
        "routes:
  - name: in
    login: { account: graphql.token.email, success: { json.data.token.token: '*' }, ignore: { json.errors.busy: '*' } }",
    );
    for (query, answer, is_failure) in [
        (
            "a: token(email: \"pat\") { a: __typename }",
            json!({ "data": { "a": { "a": "T" } } }),
            true,
        ),
        (
            "token(email: \"pat\") { code: busy }",
            json!({ "errors": [{ "code": "BAD" }] }),
            true,
        ),
        (
            "a: token(email: \"pat\") { token }",
            json!({ "data": { "a": { "token": "t" } } }),
            false,
        ),
    ] {
        backend.always(200, &answer.to_string());
        let before = used(&weir);
        weir.send(&document(&format!("mutation {{ {query} }}")));
        assert_eq!(used(&weir) != before, is_failure, "{query}");
    }
}
