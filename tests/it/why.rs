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

/// Runs `test` with the config line for each store.
fn in_both_stores(test: impl Fn(&str)) {
    test("");
    let redis = Redis::start("save ''", &[]);
    test(&format!(
        "redis: {{ url: '{}', timeout: 10s }}",
        redis.url()
    ));
}

#[test]
fn use_stays_true_when_the_numbers_change() {
    in_both_stores(|store| {
        let policy = |count: u64| {
            let limits = [
                "token_bucket",
                "fixed_window",
                "sliding_window",
                "sliding_log",
            ]
            .map(|name| format!("{name}: {{ key: ip, rate: {count}/300d, algorithm: {name} }}"));
            format!(
                "{store}\nlimits: {{ all: {{ key: global, rate: {count}/300d }}, {} }}",
                limits.join(", ")
            )
        };
        let (weir, _backend) = serve(&policy(5));
        assert_eq!(weir.admitted(&get("/"), 6), 5);
        for count in [2, 9, 1] {
            weir.reload(&policy(count));
            let why = weir.api("why?ip=127.0.0.1");
            let rows = why["limits"].as_array().unwrap();
            let used: Vec<_> = rows.iter().map(|row| &row["used"]).collect();
            assert_eq!(used, [5; 5], "{why}");
        }
    });
}

#[test]
fn use_stays_true_through_grants_and_a_lockout() {
    in_both_stores(|store| {
        let (weir, _backend) = serve(&format!(
            "{store}\nlimits: {{ l: {{ key: ip, rate: 2/d, lockout: 1h }} }}"
        ));
        let used = || row(&weir.api("why?ip=127.0.0.1"), "l")["used"].clone();
        let grant = |numbers| {
            weir.ctl(&format!(
                "grant --ip 127.0.0.1 --limit l {numbers} --for 1h"
            ))
            .ok()
        };
        grant("--rate 5/d");
        assert_eq!(weir.admitted(&get("/"), 5), 5);
        grant("--unlimited");
        assert_eq!(weir.admitted(&get("/"), 3), 3);
        assert_eq!(used(), 8);
        weir.ctl("ungrant --ip 127.0.0.1").ok();
        assert_eq!(used(), 5);
        assert_eq!(weir.status(&get("/")), 429);
        assert_has!(weir.ctl("why --ip 127.0.0.1").ok().out, "locked until");
        assert_eq!(used(), 5);
    });
}

#[test]
fn a_key_with_no_list_is_shown_the_per_ip_limit_that_refuses_it() {
    let (weir, _backend) = serve(
        "api_keys: {}\nlimits: { per-ip: { key: ip, rate: 2/h }, per-key: { key: api_key, rate: 9/h } }",
    );
    let request = get("/").key("raw");
    assert_eq!(weir.admitted(&request, 3), 2);
    let id = eventually("the refusal is logged", || {
        let line: Value = weir.files.read("stdout").parse().ok()?;
        line["api_key"].as_str().map(str::to_owned)
    });
    let why = weir.api(&format!("why?api_key={id}"));
    assert_eq!(why["last_refusal"]["limit"], "per-ip");
    let reset = weir.ctl(&format!("reset --api-key {id}")).ok();
    assert_has!(reset.err, "`per-ip` still refuses");
    assert_eq!(weir.status(&request), 429);
    run(&weir, row(&why, "per-ip")["lift"].as_str().unwrap()).ok();
    assert_eq!(weir.status(&request), 200);
}

#[test]
fn an_address_is_shown_the_limit_by_another_key_that_refuses_it() {
    let (weir, _backend) =
        serve("limits: { per-ip: { key: ip, rate: 9/h }, org: { key: header.x-org, rate: 1/h } }");
    let request = get("/").header("X-Org", "acme");
    assert_eq!(weir.admitted(&request, 2), 1);
    let why = weir.api("why?ip=127.0.0.1");
    assert_eq!(why["last_refusal"]["limit"], "org");
    assert_has!(
        weir.ctl("reset --ip 127.0.0.1").ok().err,
        "`org` still refuses"
    );
    assert_eq!(weir.status(&request), 429);
}

#[test]
fn clearing_a_client_over_its_share_refills_nothing_for_the_others() {
    for is_by_id in [true, false] {
        let (weir, _backend) = serve(&format!(
            "api_keys: {{ keys: {{ acme: {{ sha256: {} }} }} }}\nlimits: {{ all: {{ key: global, rate: 200/h, fair: ip }} }}",
            sha256("raw")
        ));
        let heavy = get("/").client(1).key("raw");
        let share = |who: &str| row(&weir.api(&format!("why?{who}")), "all");
        weir.send(&get("/").client(2));
        until("the heavy client is over its share", || {
            weir.admitted(&heavy, 20) < 20 && share("ip=10.0.1.1")["fair_share"] == true
        });
        let before = share("ip=10.0.1.1");
        assert_eq!(share("api_key=acme")["id"], before["id"]);

        if is_by_id {
            assert_has!(
                before["lift"].as_str().unwrap(),
                before["id"].as_str().unwrap()
            );
            run(&weir, before["lift"].as_str().unwrap()).ok();
        } else {
            weir.ctl("reset --ip 10.0.1.1 --limit all").ok();
        }
        let after = share("ip=10.0.1.1");
        assert_eq!(after["fair_share"], false);
        // The bucket regains a unit every 18 seconds.
        assert!(after["used"].as_u64().unwrap() + 5 >= before["used"].as_u64().unwrap());

        weir.ctl("reset --limit all").ok();
        assert_eq!(share("ip=10.0.1.1")["used"], 0);
    }
}

#[test]
fn a_share_is_cleared_on_every_instance() {
    let redis = Redis::start("save ''", &[]);
    let policy = format!(
        "redis: {{ url: '{}', timeout: 10s }}\nlimits: {{ all: {{ key: global, rate: 200/h, fair: ip }} }}",
        redis.url()
    );
    let [(one, _backend), (other, _other_backend)] = [(); 2].map(|()| serve(&policy));
    let share = || row(&one.api("why?ip=10.0.1.1"), "all");
    one.send(&get("/").client(2));
    until("the heavy client is over its share", || {
        one.admitted(&get("/").client(1), 20) < 20 && share()["fair_share"] == true
    });
    run(&other, share()["lift"].as_str().unwrap()).ok();
    until("its share is clear", || share()["fair_share"] == false);
    assert!(share()["used"].as_u64().unwrap() > 100);
}

#[test]
fn a_quota_that_was_sold_is_lifted_by_a_grant_and_keeps_its_use() {
    for (key, rate, owner, topped_up) in [
        ("api_key", "20/month", "api_key ci", "22/month"),
        ("tenant", "20/month", "tenant acme", "22/month"),
        ("[tenant, route]", "20/7d", "tenant acme", "22/7d"),
    ] {
        let (weir, _backend) = serve(&format!(
            "api_keys: {{ keys: {{ ci: {{ sha256: {}, tenant: acme }} }} }}
limits: {{ quota: {{ key: {key}, rate: {rate} }} }}",
            sha256("raw")
        ));
        let request = get("/").key("raw");
        assert_eq!(weir.admitted(&request, 21), 20);
        for who in ["api_key=ci", "ip=127.0.0.1"] {
            // An address also has an allowance of its own, for its requests without a key.
            let why = weir.api(&format!("why?{who}"));
            let grant = &why["limits"].as_array().unwrap().last().unwrap()["grant"];
            assert_eq!([&grant["who"], &grant["rate"]], [owner, topped_up], "{who}");
        }
        let advice = weir.ctl("why --api-key ci").ok().out;
        assert!(!advice.contains("weir reset"), "{advice}");
        let quota = || row(&weir.api("why?api_key=ci"), "quota");
        run(&weir, quota()["lift"].as_str().unwrap()).ok();
        assert_eq!(weir.admitted(&request, 5), 2);
        assert_eq!(quota()["used"], 22);
    }

    // Those who have no key have bought nothing.
    let (weir, _backend) =
        serve("api_keys: {}\nlimits: { quota: { key: api_key, rate: 1/month } }");
    assert_eq!(weir.admitted(&get("/"), 2), 1);
    assert_has!(
        weir.ctl("why --ip 127.0.0.1").ok().out,
        "weir reset --ip 127.0.0.1"
    );
}
