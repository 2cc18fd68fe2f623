//! What `why`, `reset`, `explain --live` and `top` say agrees with what requests get.

use serde_json::{Value, json};

use crate::assert_has;
use crate::login::{attempt, policy};
use crate::support::*;

const SECRET: &str = "0123456789abcdef0123456789abcdef";

fn bearer(user: &str, plan: &str) -> String {
    let key = jsonwebtoken::EncodingKey::from_secret(SECRET.as_bytes()).unwrap();
    let claims = json!({ "sub": user, "plan": plan, "exp": 4_000_000_000_u64 });
    format!(
        "Bearer {}",
        jsonwebtoken::encode(&jsonwebtoken::Header::default(), &claims, &key).unwrap()
    )
}

/// A command as a shell reads it.
fn run(weir: &Weir, command: &str) -> Output {
    let script = format!(
        "\"$0\" {} --admin {}",
        command.trim_start_matches("weir "),
        weir.admin()
    );
    Scratch::output(&mut weir.files.shell(&script))
}

fn row(why: &Value, limit: &str) -> Value {
    let mut rows = why["limits"].as_array().unwrap().iter();
    rows.find(|row| row["limit"] == limit)
        .cloned()
        .unwrap_or_default()
}

fn remembers_after_a_restart(store: &str, is_stored: impl Fn() -> bool) {
    let (weir, _backend) = serve(&format!(
        "{store}\nsecret: {SECRET}\njwt: {{ secret: {SECRET}, claims: {{ plan: plan }} }}\n{}
limits:
  planned: {{ key: user, rate: 2/d, plans: {{ pro: 7/d, staff: unlimited }}, routes: rest }}
  paired: {{ key: [user, header.x-app], rate: 5/d, routes: rest }}",
        policy("")
    ));
    let as_user = |user, plan| {
        get("/")
            .header("Authorization", bearer(user, plan))
            .header("X-App", "a")
    };
    assert_eq!(weir.admitted(&as_user("pat", "pro"), 3), 3);
    assert_eq!(weir.admitted(&as_user("sam", "staff"), 4), 4);
    assert_eq!(weir.status(&attempt("pat", "wrong")), 401);
    let unlimited = row(&weir.api("why?user=sam"), "planned");
    assert_eq!(
        (&unlimited["numbers"], &unlimited["used"]),
        (&json!("unlimited"), &json!(4))
    );
    until("it is stored", is_stored);

    let weir = weir.stop(Signal::SIGTERM).start();
    let why = weir.api("why?user=pat");
    assert_eq!(
        [&row(&why, "planned")["left"], &row(&why, "paired")["left"]],
        [4, 2]
    );
    assert_eq!(
        row(&weir.api("why?account=pat"), "login.per_account_ip")["used"],
        1
    );
    assert_has!(
        weir.ctl("reset --account pat").ok().out,
        "login.per_account_ip"
    );
    assert_eq!(
        row(&weir.api("why?account=pat"), "login.per_account_ip")["used"],
        0
    );
}

#[test]
fn plans_and_combined_keys_are_found_after_a_restart() {
    remembers_after_a_restart("state_dir: state", || true);
    let redis = Redis::start("save ''", &[]);
    let store = format!("redis: {{ url: '{}', timeout: 10s }}", redis.url());
    remembers_after_a_restart(&store, || {
        redis.query::<Vec<String>>("KEYS *leads").len() == 4
    });
}

#[test]
fn a_refusal_by_the_address_is_named_and_its_command_lifts_it() {
    let (weir, _) = serve(&format!(
        "api_keys: {{ keys: {{ acme: {{ sha256: {} }} }} }}\nlimits: {{ per-ip: {{ key: ip, rate: 2/h }}, per-key: {{ key: api_key, rate: 9/h }} }}",
        sha256("raw")
    ));
    let request = get("/").key("raw");
    assert_eq!(weir.admitted(&request, 3), 2);
    assert_has!(
        weir.ctl("why --api-key acme").ok().out,
        "last refused",
        "`per-ip`",
        "weir reset --api-key acme --limit per-ip"
    );
    assert_has!(
        weir.ctl("reset --api-key acme").ok().err,
        "`per-ip` still refuses",
        "weir reset --api-key acme --limit per-ip"
    );
    assert_eq!(weir.status(&request), 429);
    run(
        &weir,
        row(&weir.api("why?api_key=acme"), "per-ip")["lift"]
            .as_str()
            .unwrap(),
    )
    .ok();
    assert_eq!(weir.status(&request), 200);

    weir.ctl("block --api-key acme --for 1h").ok();
    assert_has!(
        weir.ctl("why --api-key acme").ok().out,
        "weir unblock --api-key acme"
    );
}

#[test]
fn any_allowance_is_named_by_its_key_and_explained_live() {
    let (weir, _) = serve(
        "limits: { org: { key: [header.x-org, ip], rate: 2/h }, all: { key: global, rate: 50/h } }",
    );
    let request = get("/").header("X-Org", "it's");
    let explain = || {
        run(&weir, "explain --live --json -H \"X-Org: it's\" /")
            .ok()
            .out
            .parse::<Value>()
            .unwrap()
    };
    assert_eq!(weir.admitted(&request, 1), 1);
    for _ in 0..3 {
        assert_eq!(explain()["status"], Value::Null);
    }
    assert_eq!(weir.admitted(&request, 2), 1);
    assert_eq!(explain()["status"], 429);

    let named = "--limit org --key \"it's\" 127.0.0.1";
    assert_has!(
        run(&weir, &format!("why {named}")).ok().out,
        "refusing for 30 min",
        "weir reset --limit org --key 'it'"
    );
    assert_has!(
        weir.ctl("why --limit org --key one").err,
        "header.x-org+ip",
        "2 values"
    );
    assert_eq!(weir.api("why?limit=all")["limits"][0]["used"], 2);
    run(&weir, &format!("reset {named}")).ok();
    assert_eq!(weir.status(&request), 200);
}

#[test]
fn a_debt_shows_as_use_in_both_stores() {
    let redis = Redis::start("save ''", &[]);
    for store in [
        String::new(),
        format!("redis: {{ url: '{}', timeout: 10s }}", redis.url()),
    ] {
        let limits = [
            "token_bucket",
            "fixed_window",
            "sliding_window",
            "sliding_log",
        ]
        .map(|name| format!("{name}: {{ key: ip, rate: 10/300d, algorithm: {name}, unit: cost }}"));
        let (weir, _) = serve(&format!(
            "{store}\nroutes: [{{ name: all, cost: {{ from: header.x-cost, estimate: 1 }} }}]\nlimits: {{ {} }}",
            limits.join(", ")
        ));
        weir.send(&get("/").header("X-Reply", "X-Cost: 17"));
        until("each shows the debt", || {
            weir.api("why?ip=127.0.0.1")["limits"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|row| row["used"] == 17)
                .count()
                == 4
        });
        assert_eq!(weir.status(&get("/")), 429);
    }
}

#[test]
fn top_tells_requests_apart_in_each_way() {
    let (weir, _) = serve("limits: { each: { key: ip, rate: 2/h } }");
    weir.admitted(
        &get("/a?secret")
            .header("User-Agent", "bot/1")
            .header("Host", "a.test"),
        5,
    );
    for (by, name) in [
        ("ip", "127.0.0.1"),
        ("network", "127.0.0.0/24"),
        ("user-agent", "bot/1"),
        ("path", "/a"),
        ("host", "a.test"),
    ] {
        until(by, || {
            let top: Value = weir
                .ctl(&format!("top --json --by {by}"))
                .ok()
                .out
                .parse()
                .unwrap();
            let row = &top["busiest"][0];
            json!([row["client"], row["requests"], row["refused"]]) == json!([name, 5, 3])
        });
    }
}

#[test]
fn a_user_is_shown_what_applies_to_its_tokens_tenant() {
    let (weir, _backend) = serve(&format!(
        "state_dir: state\njwt: {{ secret: {SECRET}, claims: {{ tenant: plan }} }}
limits: {{ own: {{ key: user, rate: 2/h }}, org: {{ key: tenant, rate: 2/h }} }}"
    ));
    assert_eq!(
        weir.admitted(&get("/").header("Authorization", bearer("pat", "big")), 2),
        2
    );
    let weir = weir.stop(Signal::SIGTERM).start();
    weir.ctl("grant --tenant big --limit own --rate 9/h --for 1h")
        .ok();
    weir.ctl("block --tenant big --for 1h").ok();
    let why = weir.api("why?user=pat");
    assert_eq!(
        [&row(&why, "own")["left"], &row(&why, "org")["left"]],
        [7, 0]
    );
    assert_eq!(why["block"]["who"], "tenant big");
}
