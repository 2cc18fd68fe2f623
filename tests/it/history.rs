//! The history of traffic: floods, and the heaviest clients of past minutes.

use std::fs;

use serde_json::json;

use crate::assert_has;
use crate::events::await_events;
use crate::layout::files_under;
use crate::login::attempt;
use crate::support::*;

/// Sends refused requests over many connections, as a flood does.
pub fn flood(weir: &Weir, request: &Request) {
    until("a flood begins", || {
        weir.admitted(request, 50);
        weir.api("status")["flood"].is_object()
    });
}

#[test]
fn a_flood_is_still_there_in_the_morning() {
    for state_dir in ["state", "off"] {
        let policy = format!(
            "state_dir: {state_dir}\n{}\nlimits: {{ each: {{ key: ip, rate: 5/h }} }}",
            crate::login::policy("per_account_ip: 1/h")
        );
        let mut weir = Scratch::new()
            .with_clock_ahead(0)
            .serve(&Backend::start(), &policy);
        weir.admitted(&attempt("pat@example.com", "wrong"), 2);
        flood(&weir, &get("/").client(66));
        assert_eq!(weir.metric("weir_flood"), 1);
        let sent = 2 + ["allowed", "refused"]
            .iter()
            .map(|outcome| {
                weir.metric(&format!(
                    "weir_requests_total{{outcome=\"{outcome}\",route=\"rest\"}}"
                ))
            })
            .sum::<u64>();
        if state_dir == "state" {
            weir = weir.stop(Signal::SIGTERM).start();
        }
        let _successor = weir.upgrade();
        until("the history is handed over", || {
            weir.api("history")["requests"] == sent
        });

        weir.files.step_clock(8 * 3_600);
        let [began, ended] = await_events(&weir, "flood_began,flood_ended");
        assert_eq!(
            (&ended["began"], &ended["routes"][0]["name"]),
            (&began["began"], &json!("rest"))
        );
        let address = ended["clients"]["ip"][0]["name"].as_str().unwrap();
        assert!(
            address.starts_with("10.0.66.") && ended["refused"].as_u64() >= Some(100),
            "{ended}"
        );
        let top = weir.ctl("top --since 12h --until 7h --json").ok().json();
        assert_eq!(
            [&top["busiest"][0]["client"], &top["busiest"][0]["requests"]],
            [&json!(address), &json!(sent - 2)]
        );
        assert_eq!(
            weir.ctl("top --since 1h --json").ok().json()["busiest"],
            json!([])
        );
        assert_has!(
            weir.ctl("top --since 12h --by network").ok().out,
            "10.0.66.0/24"
        );
        let text = weir.ctl("events --since 12h").ok().out;
        assert_has!(text, "has locked out `#");
        assert_has!(text, "flood_ended");
        let stored = files_under(&weir.files.path("state/history"))
            .into_iter()
            .filter_map(|file| fs::read_to_string(file).ok());
        assert!(!(text + &stored.collect::<String>()).contains("pat@"));
    }
}

#[test]
fn a_user_of_a_password_file_is_a_digest_in_the_history() {
    let users = format!("morgan:{}", bcrypt::hash("right", 4).unwrap());
    let policy = "auth: { staff: { basic: users } }\nroutes: [{ auth: staff }]";
    let weir = Scratch::new()
        .file("users", users)
        .serve(&Backend::start(), policy);
    assert_eq!(
        weir.status(&get("/").header("Authorization", "Basic bW9yZ2FuOnJpZ2h0")),
        200
    );
    let user = eventually("a sample", || {
        weir.api("history")["clients"]["user"][0]["name"]
            .as_str()
            .map(str::to_owned)
    });
    assert_eq!(
        json!(format!("account {user}")),
        weir.api("why?account=morgan")["who"]
    );
    assert!(!weir.api("history").to_string().contains("morgan"));
}
