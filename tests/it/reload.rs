//! Changing the config while it serves.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;

use crate::assert_has;
use crate::support::*;

/// Longer than the time between two looks of Weir at its config file.
const OVER_A_POLL: std::time::Duration = std::time::Duration::from_millis(1_500);
const RELOADS: &str = "weir_reloads_total{result=\"ok\"}";

/// Answers `/marker` with `status`, so that a test can tell which config serves.
fn marked(status: u16) -> String {
    format!(
        "limits: {{ per-ip: {{ key: ip, rate: 5/h, routes: rest }} }}\nroutes: [{{ path: /marker, deny: {status} }}, {{ path: /free }}, {{ name: rest }}]"
    )
}

#[track_caller]
fn await_marker(weir: &Weir, status: u16) {
    until("the new config serves", || {
        weir.status(&get("/marker")) == status
    });
}

#[test]
fn each_kind_of_save_is_one_reload_and_keeps_the_counts() {
    let (weir, _) = serve(&marked(400));
    assert_eq!(weir.admitted(&get("/"), 9), 5);
    for status in 401..=403 {
        weir.files.write("weir.yaml", weir.config(&marked(status)));
        await_marker(&weir, status);
    }
    fs::write(weir.files.path("weir.yaml"), weir.config(&marked(404))).unwrap();
    await_marker(&weir, 404);

    // As Kubernetes updates a ConfigMap: the file is a link through a link to a folder, and the
    // second is replaced.
    let link = |target: &str, name| {
        symlink(target, weir.files.path("link"))
            .and_then(|()| fs::rename(weir.files.path("link"), weir.files.path(name)))
    };
    for status in [405, 406] {
        weir.files.write(
            &format!("..{status}/weir.yaml"),
            weir.config(&marked(status)),
        );
        link(&format!("..{status}"), "..data").unwrap();
        if status == 405 {
            link("..data/weir.yaml", "weir.yaml").unwrap();
        }
        await_marker(&weir, status);
    }
    throughout(OVER_A_POLL, "nothing more follows", || {
        weir.metric(RELOADS) == 6
    });
    weir.process.signal(Signal::SIGHUP);
    weir.await_metric(RELOADS, 7);
    assert_eq!(weir.status(&get("/")), 429);
}

#[test]
fn a_broken_empty_or_half_written_file_changes_nothing() {
    let (weir, _) = serve(&marked(400));
    let path = weir.files.path("weir.yaml");
    let statuses = under_traffic(
        |(): &mut ()| weir.status(&get("/marker")),
        || {
            for (failures, content) in ["", "limits: { oops"].into_iter().enumerate() {
                fs::write(&path, content).unwrap();
                weir.await_log("reload failed", failures + 1);
            }
            fs::remove_file(&path).unwrap();
            weir.await_log("reload failed", 3);
        },
    );
    assert_eq!(count(&statuses, 400), statuses.len());
    assert_has!(
        weir.log(),
        "weir.yaml is empty",
        "weir.yaml:1:15:",
        "cannot read weir.yaml"
    );
    assert_eq!(weir.metric("weir_config_valid"), 0);

    weir.files.write("weir.yaml", weir.config(&marked(401)));
    await_marker(&weir, 401);
    // The first half is a valid config with no limits, and its writer is slow.
    let mut slow = fs::File::create(&path).unwrap();
    slow.write_all(weir.config("").as_bytes()).unwrap();
    throughout(OVER_A_POLL, "the old config serves", || {
        weir.status(&get("/marker")) == 401
    });
    slow.write_all(marked(402).as_bytes()).unwrap();
    drop(slow);
    await_marker(&weir, 402);
    weir.await_metric(RELOADS, 2);
}

#[test]
fn a_hundred_reloads_under_traffic_lose_no_request_connection_or_count() {
    let (weir, _) = serve(&marked(400));
    let request = |connection: &mut Option<Connection>| {
        let connection = connection.get_or_insert_with(|| Connection::open(weir.address));
        assert_eq!(connection.send(&post("/free", "body")).text(), "body");
        connection.send(&get("/")).status
    };
    let mut statuses = under_traffic(request, || {
        (0..100).for_each(|round| {
            weir.reload(&marked(401 + round).replace("5/h", ["5/h", "5/2h"][round as usize % 2]))
        })
    });
    statuses.extend((0..5).map(|_| weir.status(&get("/"))));
    assert_eq!(
        (count(&statuses, 200), count(&statuses, 429)),
        (5, statuses.len() - 5)
    );
}

#[test]
fn files_that_the_config_names_are_watched_too() {
    let key = |name: &str| format!("{name}: {{ sha256: '{}' }}", sha256(name));
    let files = Scratch::new()
        .file("lists/keys.yaml", key("old"))
        .file("lists/bad.txt", "# nobody yet\n");
    let policy = "api_keys: { file: lists/keys.yaml }\nroutes: [{ name: bad, when: { ip: { file: lists/bad.txt } }, deny: 403 }, { require_auth: true }]";
    let weir = files.serve(&Backend::start(), policy);
    weir.files.write("lists/keys.yaml", key("new"));
    until("the key works", || weir.status(&get("/").key("new")) == 200);
    assert_eq!(weir.status(&get("/").key("old")), 401);
    weir.files
        .write("lists/bad.txt", "10.0.0.0/16 # a scraper\r\n");
    until("the network is denied", || {
        weir.status(&get("/").key("new").client(7)) == 403
    });
}

#[test]
fn the_log_names_what_starts_afresh_and_what_needs_a_restart() {
    let (weir, _) = serve("limits: { a: { key: ip, rate: 2/h } }");
    assert_eq!(weir.admitted(&get("/"), 9), 2);
    weir.reload("limits: { a: { key: ip, rate: 3/h } }\nlisten: '[::1]:0'\nthreads: 3");
    assert_eq!(weir.admitted(&get("/"), 9), 1);
    assert_has!(
        weir.log(),
        "need a restart, and are not in force: listen, threads"
    );
    assert_has!(weir.ctl("status").out, "needs restart  listen, threads");

    weir.reload("limits: { a: { key: network, rate: 3/h } }");
    assert_eq!(weir.admitted(&get("/"), 9), 3);
    assert_has!(weir.log(), "limit `a` starts afresh");
}

#[test]
fn a_slow_writer_is_waited_for_in_a_folder_that_was_made_anew() {
    let files = Scratch::new().file(
        "etc/weir.yaml",
        Scratch::config("http://127.0.0.1:1", &marked(400)),
    );
    let command = files.shell("exec \"$0\" run -c etc/weir.yaml");
    let weir = files.launch(command);
    weir.process.signal(Signal::SIGSTOP);
    fs::remove_dir_all(weir.files.path("etc"))
        .and_then(|()| fs::create_dir(weir.files.path("etc")))
        .unwrap();
    weir.process.signal(Signal::SIGCONT);
    weir.await_log("reload failed", 1);
    let mut slow = fs::File::create(weir.files.path("etc/weir.yaml")).unwrap();
    slow.write_all(Scratch::config("http://127.0.0.1:1", "").as_bytes())
        .unwrap();
    throughout(OVER_A_POLL, "the old config serves", || {
        weir.status(&get("/marker")) == 400
    });
    slow.write_all(marked(401).as_bytes()).unwrap();
    drop(slow);
    await_marker(&weir, 401);
}

#[test]
fn the_log_says_when_a_change_of_plan_changes_a_window() {
    let policy = |plan| {
        format!(
            "api_keys: {{ keys: {{ k: {{ sha256: '{}', plan: {plan} }} }} }}
limits: {{ l: {{ key: api_key, rate: 5/h, algorithm: sliding_log, plans: {{ more: 9/h, daily: 20/day }} }} }}",
            sha256("k")
        )
    };
    let (weir, _) = serve(&policy("free"));
    let told = ["more", "daily", "daily"].map(|plan| {
        weir.reload(&policy(plan));
        weir.log()
            .matches("limit `l` starts afresh for the clients")
            .count()
    });
    assert_eq!(told, [0, 1, 1]);
}
