//! Totals of use, and grants.

use serde_json::json;

use crate::assert_has;
use crate::llm::{metered, prompt, total};
use crate::redis::sharing;
use crate::support::*;

fn on_disk(limits: &str) -> String {
    format!("state_dir: state\n{}", metered(limits))
}

fn await_stored(files: &Scratch, text: &str) {
    let stored = || {
        crate::layout::files_under(&files.path("state/usage"))
            .into_iter()
            .filter_map(|path| std::fs::read_to_string(path).ok())
    };
    until("it is on disk", || stored().any(|file| file.contains(text)));
}

#[test]
fn totals_are_neither_lost_nor_doubled_by_a_kill_a_restart_or_an_upgrade_under_load() {
    let (weir, _) = serve(&on_disk(""));
    weir.send(&prompt());
    await_stored(&weir.files, "\"acme\"");
    let weir = weir.stop(Signal::SIGKILL).start();
    assert_eq!(weir.admitted(&prompt(), 2), 2);
    let mut weir = weir.stop(Signal::SIGTERM).start();
    assert_eq!(total(&weir, "tokens"), 360);

    let mut successor = None;
    let statuses = under_traffic(
        |(): &mut ()| weir.status(&prompt()),
        || successor = Some(weir.upgrade()),
    );
    assert!(weir.exit().success());
    assert_eq!(total(&weir, "tokens"), 360 + 120 * statuses.len() as u64);
}

#[test]
fn a_full_disk_is_shown_and_loses_nothing_once_there_is_room() {
    let files = Scratch::new().file("full", "");
    let flag = files.path("full");
    let files = files.preloading(&format!(
        "#include <errno.h>\n#include <unistd.h>\nint fdatasync(int file) {{ if (access({flag:?}, F_OK)) return 0; errno = ENOSPC; return -1; }}"
    ));
    let weir = files.serve(&Backend::start(), &on_disk(""));
    weir.send(&prompt());
    weir.await_metric("weir_usage_unstored", 1);
    assert_has!(
        weir.ctl("status").out,
        "cannot store usage",
        "No space left"
    );
    weir.send(&prompt());
    assert_eq!(total(&weir, "tokens"), 240);
    std::fs::remove_file(flag).unwrap();
    weir.await_metric("weir_usage_unstored", 0);
    assert_eq!(total(&weir.stop(Signal::SIGKILL).start(), "tokens"), 240);
}

#[test]
fn use_during_a_redis_outage_waits_on_disk_and_is_added_once() {
    let redis = Redis::start("save ''", &[]);
    let (weir, _) = serve(&sharing(&redis.url(), &on_disk("")).replace("10s", "200ms"));
    // A Redis that is frozen runs the calls that have timed out when it thaws.
    redis.process.signal(Signal::SIGSTOP);
    weir.send(&prompt());
    await_stored(&weir.files, "\"acme\"");
    assert_has!(weir.ctl("usage").err, "Redis is down");
    let files = weir.stop(Signal::SIGKILL);
    redis.process.signal(Signal::SIGCONT);
    let weir = files.start();
    weir.send(&prompt());
    until("it is delivered", || {
        !weir.files.path("state/usage/outbox.jsonl").exists()
    });
    assert_eq!(total(&weir, "tokens"), 240);
    for key in redis.query::<Vec<String>>("KEYS *usage*") {
        assert!(redis.query::<i64>(&format!("TTL {key}")) > 0, "{key}");
    }
}

#[test]
fn the_command_chooses_days_and_clients_and_its_csv_stays_text() {
    let today = jiff::tz::Offset::UTC
        .to_datetime(jiff::Timestamp::now())
        .date();
    let earlier = today.first_of_month().yesterday().unwrap();
    let day =
        "{\"version\":1}\n[\"tenant\",\"=1+1;@x\",[1,2,3,4,5]]\n[\"tenant\",\"acme\",[10,0,0,0,0]]";
    let files = Scratch::new().file(&format!("state/usage/{earlier}.jsonl"), day);
    let weir = files.serve(
        &Backend::start(),
        &on_disk("few: { key: tenant, rate: 2/h, routes: chat }"),
    );
    assert_eq!(weir.admitted(&prompt(), 3), 2);

    let row = json!({ "tenant": "acme", "requests": 2, "refused": 1, "cost": 1_200, "tokens": 240, "input_tokens": 200, "output_tokens": 40 });
    assert_eq!(weir.ctl("usage --json").json(), json!([row]));
    assert_has!(
        weir.ctl("usage --by api-key --tenant acme").ok().out,
        "API KEY",
        "acme-ci",
        "1,200"
    );
    assert_eq!(
        weir.ctl(&format!("usage --tenant acme --from {earlier} --json"))
            .json()[0]["requests"],
        12
    );
    assert_eq!(
        weir.ctl(&format!(
            "usage --daily --csv --to {}",
            earlier.strftime("%Y-%m")
        ))
        .ok()
        .out,
        format!(
            "day,tenant,requests,refused,cost,tokens,input_tokens,output_tokens\n{earlier},'=1+1;'@x,1,2,3,9,4,5\n{earlier},acme,10,0,0,0,0,0\n"
        )
    );
    assert_has!(
        weir.ctl("usage --from yesterday").err,
        "`from` is not a date"
    );

    let own = weir.send(&get("/usage").key("raw")).json();
    assert_eq!(
        (
            &own["limits"][0]["remaining"],
            &own["usage"]["tenant"]["tokens"]
        ),
        (&json!(0), &json!(240))
    );
    assert_eq!(weir.status(&get("/usage")), 401);
}

#[test]
fn a_grant_carries_use_over_spreads_survives_a_restart_and_ends() {
    let policy =
        metered("few: { key: api_key, rate: 2/h }, slots: { key: tenant, concurrency: 5 }");
    let (_redis, [front, desk], _) = crate::redis::fleet(&policy);
    assert_eq!(front.admitted(&prompt(), 3), 2);
    assert_has!(
        desk.ctl("grant --tenant acme --limit few --rate 5/h --for 2h --reason launch")
            .ok()
            .out,
        "granted tenant acme 5/h in few"
    );
    until("it has spread", || {
        front.ctl("grants").out.contains("launch")
    });
    assert_eq!(front.admitted(&prompt(), 5), 3);
    assert_has!(front.ctl("why --api-key acme-ci").out, "5/h");
    assert_eq!(front.api("blocks")["blocks"], json!([]));

    desk.ctl("grant --api-key acme-ci --limit few --unlimited --for 2h")
        .ok();
    let front = front.stop(Signal::SIGKILL).start();
    until("it is read from Redis", || front.metric("weir_grants") == 2);
    assert_eq!(front.admitted(&prompt(), 9), 9);
    front.ctl("ungrant --api-key acme-ci").ok();
    until("it has ended", || desk.status(&prompt()) == 429);

    for (words, error) in [
        (
            "grant --tenant acme --limit slots --rate 5/h --for 1h",
            "requests at once",
        ),
        (
            "grant --tenant acme --limit slots --rate 5 --for 1h",
            "requests at once",
        ),
        (
            "grant --tenant acme --limit few --concurrency 5 --for 1h",
            "has a rate",
        ),
        (
            "grant --tenant acme --limit none --unlimited --for 1h",
            "no limit is named",
        ),
        ("ungrant --api-key acme-ci", "no such grant"),
    ] {
        assert_has!(desk.ctl(words).err, error);
    }
}

#[test]
fn a_grant_is_saved_with_the_state_and_runs_out() {
    let (weir, _) = serve("state_dir: state\nlimits: { few: { key: ip, rate: 1/h } }");
    weir.ctl("grant --ip 10.0.1.1 --limit few --rate 3/h --for 1h")
        .ok();
    let weir = weir.stop(Signal::SIGTERM).start();
    assert_eq!(
        [1, 2].map(|client| weir.admitted(&get("/").client(client), 5)),
        [3, 1]
    );
    weir.ctl("grant --ip 10.0.1.1 --limit few --unlimited --for 300ms")
        .ok();
    until("it has run out", || weir.status(&get("/").client(1)) == 429);
}
