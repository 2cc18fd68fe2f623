//! Every config that is shipped or documented.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::layout::files_under;
use crate::support::*;

fn shipped(folder: &str, ending: &str) -> Vec<PathBuf> {
    files_under(&Path::new(ROOT).join(folder))
        .into_iter()
        .filter(|path| path.to_str().unwrap().ends_with(ending))
        .collect()
}

/// With every variable and file that the configs name.
fn furnished() -> Scratch {
    let authority = Authority::new();
    let identity = authority.issue("example.com");
    let variables = [
        "WEIR_SECRET",
        "WEIR_ADMIN_TOKEN",
        "JWT_SECRET",
        "REDIS_PASSWORD",
        "VENDOR_TOKEN",
    ];
    let files = variables.into_iter().fold(Scratch::new(), |files, name| {
        files.variable(name, "0123456789abcdef0123456789abcdef")
    });
    let files = files
        .variable(
            "HOOK_SECRET",
            "whsec_c2lnbnMgdGhlIGV2ZW50cyBvZiB0aGVzZSB0ZXN0cyE=",
        )
        .certificate("site", &identity)
        .file("ca.pem", authority.pem());
    files
        .file(
            "keys.yaml",
            format!("listed: {{ sha256: '{}', plan: pro }}", sha256("listed")),
        )
        .file(
            "GeoLite2-ASN.mmdb",
            mmdb(&[("192.0.2.0/24", serde_json::json!({ "asn": "AS64496" }))]),
        )
        .file(
            "GeoLite2-Country.mmdb",
            mmdb(&[("192.0.2.0/24", serde_json::json!({ "country": "DE" }))]),
        )
        .file("proxies.txt", "192.0.2.0/24")
        .file("public/index.html", "")
        .file("handbook/index.html", "")
        .file("dist/index.html", "")
        .file(
            "staff.htpasswd",
            format!("pat:$apr1$salt${}", "a".repeat(22)),
        )
        .file(
            "sites/a.yaml",
            "routes: [{ host: a.example.com, respond: 200 }]",
        )
        .program("dns-hook", "")
        .file("429.html", "Wait.")
        .file("error.html", "{{status}}")
}

#[track_caller]
fn assert_valid(files: &Scratch, name: &str) {
    let output = files.run("check");
    assert_eq!((output.code, output.err.as_str()), (0, ""), "{name}");
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    let schema = compiler
        .compile(&format!("{ROOT}/config/weir.schema.json"), &mut schemas)
        .unwrap();
    let mut config: serde_yaml::Value = serde_yaml::from_str(&files.read("weir.yaml")).unwrap();
    config.apply_merge().unwrap();
    let config: Value = serde_json::to_value(config).unwrap();
    assert_eq!(
        schemas
            .validate(&config, schema)
            .map_err(|error| format!("{error:#}")),
        Ok(()),
        "{name}"
    );
    assert!(
        schemas
            .validate(
                &serde_json::json!({ "listen": "a", "upstreams": {}, "limit": {} }),
                schema
            )
            .is_err()
    );
}

#[test]
fn every_shipped_config_passes_check_without_a_warning_and_passes_the_schema() {
    let configs = [
        shipped("config", "weir.yaml"),
        shipped("examples", "weir.yaml"),
        shipped("packaging", "weir.yaml"),
        shipped("tests/fixtures", "weir.yaml"),
    ]
    .concat();
    assert!(configs.len() > 10);
    for config in configs {
        let files = furnished();
        for file in fs::read_dir(config.parent().unwrap())
            .unwrap()
            .map(Result::unwrap)
            .filter(|file| file.path().is_file())
        {
            files.write(
                file.file_name().to_str().unwrap(),
                fs::read(file.path()).unwrap(),
            );
        }
        assert_valid(&files, config.to_str().unwrap());
    }
}

/// A block may leave out `listen` and `upstreams`.
#[test]
fn every_yaml_block_in_the_docs_is_a_valid_config() {
    let (files, mut blocks) = (furnished(), 0);
    for page in [
        shipped("docs", ".md"),
        shipped("examples", ".md"),
        shipped("README.md", ""),
    ]
    .concat()
    {
        for block in fs::read_to_string(&page)
            .unwrap()
            .split("```yaml\n")
            .skip(1)
        {
            files.write(
                "weir.yaml",
                Scratch::config("http://127.0.0.1:3000", block.split("```").next().unwrap()),
            );
            assert_valid(
                &files,
                &format!("{}:\n{}", page.display(), files.read("weir.yaml")),
            );
            blocks += 1;
        }
    }
    assert!(blocks > 10);
}

#[test]
fn the_shipped_schema_is_current_and_each_field_is_documented_and_in_a_fixture() {
    fn fields(schema: &Value, found: &mut Vec<String>) {
        found.extend(
            schema["properties"]
                .as_object()
                .into_iter()
                .flat_map(|properties| properties.keys().cloned()),
        );
        schema
            .as_object()
            .into_iter()
            .flat_map(|map| map.values())
            .chain(schema.as_array().into_iter().flatten())
            .for_each(|inner| fields(inner, found));
    }
    let printed = Scratch::new().run("schema").ok();
    assert_eq!(
        printed.out,
        fs::read_to_string(format!("{ROOT}/config/weir.schema.json")).unwrap(),
        "run `weir schema > config/weir.schema.json`"
    );
    let mut names = Vec::new();
    fields(&printed.json(), &mut names);
    let documented: BTreeSet<String> = shipped("docs", ".md")
        .iter()
        .flat_map(|page| words_in_code(page))
        .collect();
    let used: BTreeSet<String> = shipped("tests/fixtures", "weir.yaml")
        .iter()
        .flat_map(|path| keys(&serde_yaml::from_str(&fs::read_to_string(path).unwrap()).unwrap()))
        .collect();
    let lacking = |found: &BTreeSet<String>| -> Vec<&String> {
        names.iter().filter(|name| !found.contains(*name)).collect()
    };
    assert_eq!(
        lacking(&documented),
        Vec::<&String>::new(),
        "not in the docs"
    );
    assert_eq!(lacking(&used), Vec::<&String>::new(), "in no fixture");
}

/// The keys of every map in a YAML value.
fn keys(value: &serde_yaml::Value) -> Vec<String> {
    match value {
        serde_yaml::Value::Sequence(items) => items.iter().flat_map(keys).collect(),
        serde_yaml::Value::Mapping(map) => {
            let own = map.keys().filter_map(|key| Some(key.as_str()?.to_owned()));
            own.chain(map.values().flat_map(keys)).collect()
        }
        _ => Vec::new(),
    }
}

/// The fields that a page names: the keys in its YAML, and each code span that is a field or a path
/// of them.
fn words_in_code(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let mut words = Vec::new();
    for (index, part) in text.split("```").enumerate() {
        if let Some(block) = part.strip_prefix("yaml\n") {
            words.extend(keys(&serde_yaml::from_str(block).unwrap()));
        } else if index % 2 == 0 {
            for span in part.split('`').skip(1).step_by(2) {
                words.extend(span.split('.').map(str::to_owned));
                words.extend(serde_yaml::from_str(span).iter().flat_map(keys));
            }
        }
    }
    words
}
