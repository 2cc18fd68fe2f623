//! The direction of imports.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::imports::{self, Segments};
use crate::support::{ROOT, Scratch};

pub fn files_under(path: &Path) -> Vec<PathBuf> {
    fs::read_dir(path).map_or_else(
        |_| vec![path.to_owned()],
        |entries| {
            entries
                .flat_map(|entry| files_under(&entry.unwrap().path()))
                .collect()
        },
    )
}

#[test]
fn each_module_imports_only_from_those_above_it() {
    let source = Path::new(ROOT).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let order: Vec<&str> = root
        .lines()
        .filter_map(|line| {
            line.trim_start_matches("pub ")
                .strip_prefix("mod ")?
                .strip_suffix(';')
        })
        .collect();
    assert_eq!((order[0], order.contains(&"proxy")), ("limit", true));
    let level = |module: &Segments| {
        order
            .iter()
            .position(|name| Some(*name) == module.first().map(String::as_str))
    };
    for (module, used) in imports::graph(&source)
        .iter()
        .filter(|(module, _)| !module.is_empty())
    {
        for other in used {
            assert!(
                level(other) <= level(module),
                "{module:?} imports {other:?}"
            );
        }
    }
}

#[test]
fn the_pure_modules_have_no_effects() {
    let source = Path::new(ROOT).join("src");
    for file in files_under(&source) {
        let module = file
            .strip_prefix(&source)
            .unwrap()
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap();
        let text = fs::read_to_string(&file).unwrap();
        let effects: &[&str] = match module {
            "limit" => &["std::fs", "std::io", "tokio", "serde", "Mutex", "async "],
            "fair_cap" | "capacity" | "request" | "policy" => {
                &["std::fs", "std::io", "tokio", "Mutex"]
            }
            _ => &[],
        };
        assert_eq!(
            effects.iter().find(|word| text.contains(**word)),
            None,
            "{} must be pure",
            file.display()
        );
    }
}

/// The modules that put the others together. Every other module owns its settings' type, and is
/// handed a value.
const COMPOSITION_ROOT: [&str; 4] = ["gateway", "daemon", "cli", "internals"];

#[test]
fn only_the_composition_root_knows_config() {
    let graph = imports::graph(&Path::new(ROOT).join("src"));
    let is_config = |module: &Segments| module.first().is_some_and(|top| top == "config");
    let users = graph
        .iter()
        .filter(|(module, used)| !is_config(module) && used.iter().any(is_config));
    let tops: BTreeSet<&str> = users.map(|(module, _)| module[0].as_str()).collect();
    assert_eq!(tops, BTreeSet::from(COMPOSITION_ROOT));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let graph = imports::graph(&Path::new(ROOT).join("src"));
    assert!(graph.len() > 100);
    assert_eq!(in_circles(&graph), Vec::<String>::new());
}

#[test]
fn a_circle_is_found_through_a_re_export() {
    let files = Scratch::new()
        .file("lib.rs", "mod a; mod b; mod c; pub use b::B;")
        .file("a.rs", "use crate::B; pub struct A;")
        .file("b.rs", "pub struct B(Option<super::a::A>);")
        .file("c.rs", "use crate::B;");
    assert_eq!(
        in_circles(&imports::graph(&files.path(""))),
        ["a uses b", "b uses a"]
    );
}

/// Each use from which a chain of uses leads back to the user.
fn in_circles(graph: &BTreeMap<Segments, BTreeSet<Segments>>) -> Vec<String> {
    let leads_to = |start: &Segments, goal: &Segments| {
        let mut seen = BTreeSet::new();
        let mut pending = vec![start];
        while let Some(module) = pending.pop() {
            if seen.insert(module) {
                pending.extend(&graph[module]);
            }
        }
        seen.contains(goal)
    };
    let uses = graph
        .iter()
        .flat_map(|(module, used)| used.iter().map(move |other| (module, other)));
    uses.filter(|(module, other)| leads_to(other, module))
        .map(|(module, other)| format!("{} uses {}", module.join("/"), other.join("/")))
        .collect()
}
