//! Errors and warnings. Each case in `tests/configs` is a config, and beside it what `weir check`
//! prints for it. `WEIR_BLESS=1` rewrites the expectations.

use std::fs;

use crate::assert_has;
use crate::support::*;

#[test]
fn check_prints_what_each_case_expects() {
    let cases = fs::read_dir(format!("{ROOT}/tests/configs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let cases: Vec<_> = cases
        .filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == "yaml")
        })
        .collect();
    assert!(!cases.is_empty());
    for case in cases {
        let output = Scratch::new()
            .file("weir.yaml", fs::read(&case).unwrap())
            .run("check");
        let printed = format!("{}{}exit {}\n", output.err, output.out, output.code);
        assert!(
            !printed.contains("hunter2"),
            "a secret is shown:\n{printed}"
        );
        if std::env::var_os("WEIR_BLESS").is_some() {
            fs::write(case.with_extension("out"), &printed).unwrap();
        }
        assert_eq!(
            printed,
            fs::read_to_string(case.with_extension("out")).unwrap(),
            "{}",
            case.display()
        );
    }
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let clean = "listen: 127.0.0.1:0\nupstreams:\n  app: http://127.0.0.1:1\nlimits:\n  per-ip: { key: ip, rate: 20/s, burst: 40, mode: shadow }\n";
    let check = |bytes: &[u8]| {
        Scratch::new()
            .file("weir.yaml", bytes)
            .run("check")
            .ok()
            .out
    };
    let utf16: Vec<u8> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let json = r#"{"listen":["127.0.0.1:0"],"upstreams":{"app":"http://127.0.0.1:1"},"limits":{"per-ip":{"key":["ip"],"rate":"20/s","burst":40,"mode":"shadow"}}}"#;
    let merged = format!(
        "x-base: &base {{ key: ip, burst: 1 }}\n{}",
        clean.replace("key: ip", "<<: *base")
    );
    let variants = [
        format!("\u{feff}{}", clean.replace('\n', "  \r\n")),
        format!("---\n# a comment\n\n{}", clean.trim_end()),
        clean
            .replace("40", "'40'")
            .replace("shadow", "SHADOW")
            .replace("key: ip", "key:\tIP")
            .replace("20/s", "20 per Second"),
        json.to_owned(),
        merged,
    ];
    for variant in variants.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(
            check(&variant),
            check(clean.as_bytes()),
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
    for (bytes, cause) in [
        (&b"listen: caf\xe9"[..], "line 1 is not UTF-8"),
        (b"limits:\n\ta: 1", "spaces, not tabs"),
        (b"l\0i\0", "zero bytes"),
    ] {
        assert_has!(
            Scratch::new().file("weir.yaml", bytes).run("check").err,
            cause
        );
    }
}

#[test]
fn the_error_for_a_removed_field_says_what_to_write() {
    let files = Scratch::with(
        "upstreams: { app: { servers: 'http://127.0.0.1:1', set_headers: { A: hunter2 } } }
response: { html: 429.html }",
    );
    let output = files.run("check");
    assert_eq!(output.code, 1);
    assert_has!(
        output.err,
        "`set_headers` has been removed",
        "request_headers: { set:",
        "`html` has been removed",
        "pages: { 429:"
    );
    assert!(!output.err.contains("hunter2"), "{}", output.err);
}

#[test]
fn a_value_from_the_environment_stays_text() {
    let backend = Backend::start();
    let headers = "{ A: '${DIGITS}', B: '${YAML}', C: '${UNSET:-1.10}', D: 1.10, E: '$${DIGITS}' }";
    let files = Scratch::new()
        .variable("DIGITS", "007")
        .variable("YAML", "x, F: ${DIGITS} }");
    files
        .serve(
            &backend,
            &format!("upstreams: {{ app: {{ servers: 'BACKEND', request_headers: {{ set: {headers} }} }} }}"),
        )
        .send(&get("/"));
    assert_eq!(
        ["a", "b", "c", "d", "e"].map(|name| backend.last().all(name).join("")),
        ["007", "x, F: ${DIGITS} }", "1.10", "1.10", "${DIGITS}"]
    );
}

#[test]
fn input_past_a_size_limit_is_refused_within_a_cap_on_memory_and_time() {
    let aliases: String = (1..12)
        .map(|level| {
            format!(
                "x-{level}: &a{level} [{}]\n",
                format!("*a{},", level - 1).repeat(9)
            )
        })
        .collect();
    let many = |count: usize, item: fn(usize) -> String| {
        (0..count).map(item).collect::<Vec<_>>().join(",")
    };
    for (policy, cause) in [
        (format!("x-0: &a0 x\n{aliases}"), "aliases"),
        (
            format!(
                "x-0: &a {}\nx-1: [{}]",
                "x".repeat(1 << 20),
                "*a,".repeat(5_000)
            ),
            "too large",
        ),
        (
            format!("x-deep: {}", "[".repeat(1 << 20)),
            "nested too deeply",
        ),
        (
            format!("x-deep:\n{}", "- ".repeat(5_000)),
            "recursion limit",
        ),
        (format!("#{}", "x".repeat(65 << 20)), "larger than 64 MiB"),
        (
            format!(
                "routes: [{}]",
                many(10_001, |number| format!("{{ path: /{number} }}"))
            ),
            "more than 10000 routes",
        ),
        (
            format!(
                "limits: {{ {} }}",
                many(10_001, |number| format!(
                    "l{number}: {{ key: ip, rate: 1/s }}"
                ))
            ),
            "more than 10000 limits",
        ),
    ] {
        let output = Scratch::output(
            &mut Scratch::with(&policy).shell("ulimit -d 2000000; ulimit -t 60; exec \"$0\" check"),
        );
        assert_eq!(output.code, 1, "{cause}");
        assert_has!(output.err, cause);
    }
}

#[test]
fn a_hundred_thousand_keys_load() {
    let keys: String = (0..100_000)
        .map(|number| {
            format!(
                "k{number}: {{ sha256: \"{number:064x}\", tenant: t{} }}\n",
                number / 3
            )
        })
        .collect();
    assert_has!(
        Scratch::with("api_keys: { file: keys.yaml }")
            .file("keys.yaml", keys)
            .run("check")
            .ok()
            .out,
        "100,000 API keys"
    );
}

#[test]
fn a_misspelt_field_gets_the_nearest_choice_or_all_of_them() {
    let help = |field: &str| {
        Scratch::with(&format!("routes: [{{ {field}: true }}]"))
            .run("check")
            .err
    };
    assert_has!(help("logn"), "did you mean `login`?");
    assert_has!(help("something"), "`name`", "`login`");
}
