//! A file for each site, through `include`.

use std::fs;

use crate::assert_has;
use crate::support::*;

const MAIN: &str = "routes: [{ include: sites/*.yaml }, { name: rest }]";

fn site(host: &str, status: u16) -> String {
    format!("routes: [{{ host: {host}, respond: {status} }}]\n")
}

#[test]
fn a_sites_file_has_its_own_upstream_limits_and_relative_paths() {
    let (main, own) = (Backend::start(), Backend::start());
    let text = format!(
        "upstreams: {{ a: '{}' }}\nlimits: {{ a: {{ key: global, rate: 2/h }} }}
routes: [{{ host: a.test, path: /note, respond: {{ file: note.txt }} }}, {{ host: A.test }}]",
        own.url()
    );
    let files = Scratch::new()
        .file("sites/a.yaml", text)
        .file("sites/note.txt", "beside it");
    let weir = files
        .file("sites/z.yaml", site("[a.test, z.test]", 201))
        .file("sites/.a.yaml", "[")
        .serve(&main, MAIN);
    let at = |host, path| get(path).header("Host", host);
    assert_eq!(weir.send(&at("a.test", "/note")).text(), "beside it");
    assert_eq!(weir.admitted(&at("a.TEST:80", "/"), 3), 1);
    assert_eq!(weir.status(&at("z.test", "/")), 201);
    assert_eq!(weir.admitted(&at("other.test", "/"), 3), 3);
    assert_eq!((own.count(), main.count()), (1, 3));
}

#[test]
fn adding_editing_and_removing_a_file_each_reload_and_a_broken_one_changes_nothing() {
    let files = Scratch::new();
    fs::create_dir(files.path("sites")).unwrap();
    let weir = files.serve(&Backend::start(), MAIN);
    let await_status = |status| {
        until("it has reloaded", || {
            weir.status(&get("/").header("Host", "a.test")) == status
        })
    };
    for status in [201, 202] {
        weir.files.write("sites/a.yaml", site("a.test", status));
        await_status(status);
    }
    weir.files
        .write("sites/b.yaml", "routes:\n  - { host: b.test, respnd: 200 }");
    weir.await_log("sites/b.yaml:2:", 1);
    await_status(202);
    for name in ["sites/a.yaml", "sites/b.yaml"] {
        fs::remove_file(weir.files.path(name)).unwrap();
    }
    await_status(200);
}

#[test]
fn errors_name_the_file_and_line_and_a_duplicate_names_both() {
    let first = "limits:\n  twice: { key: ip, rate: 1/s }\nroutes: [{ name: a, host: a.test }]";
    for (text, wanted) in [
        (
            "\n\nlimits: { twice: { key: ip, rate: 1/s } }",
            ["sites/a.yaml:2", "sites/b.yaml:3"],
        ),
        (
            "routes: [{ name: a, host: b.test }]",
            ["sites/a.yaml:3", "sites/b.yaml:1"],
        ),
        (
            "limits: { b: { key: ip, rate: 1/s, routes: a } }",
            ["is in another file", "sites/b.yaml:1"],
        ),
        (
            "\nlisten: 127.0.0.1:1",
            [
                "unknown field `listen` in an included file",
                "sites/b.yaml:2",
            ],
        ),
        (
            "routes: [{ include: c.yaml }]",
            ["cannot include others", "sites/b.yaml:1"],
        ),
    ] {
        let output = Scratch::with(MAIN)
            .file("sites/a.yaml", first)
            .file("sites/b.yaml", text)
            .run("check");
        assert_eq!(output.code, 1, "{text}");
        assert_has!(output.err, wanted[0], wanted[1]);
    }
    assert_has!(Scratch::with(MAIN).run("check").err, "cannot list sites");
}

#[test]
fn a_thousand_sites_load() {
    let files = Scratch::with(MAIN);
    for number in 0..1_000 {
        files.write(&format!("sites/{number}.yaml"), format!("upstreams: {{ u{number}: 'http://127.0.0.1:1' }}
limits: {{ a{number}: {{ key: ip, rate: 1/s }}, b{number}: {{ key: global, rate: 9/s }} }}\nroutes: [{{ host: s{number}.test }}]"));
    }
    let explained = files.run("explain --json http://s777.test/").ok().json();
    assert_eq!(
        (
            &explained["route"],
            explained["limits"].as_array().unwrap().len()
        ),
        (&"s777.test/*".into(), 2)
    );
}
