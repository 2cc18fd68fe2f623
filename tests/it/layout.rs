//! The direction of imports.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::ROOT;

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
    for file in files_under(&source)
        .into_iter()
        .filter(|file| file.extension().is_some_and(|extension| extension == "rs"))
    {
        let inside = file.strip_prefix(&source).unwrap().with_extension("");
        let module = inside.iter().next().unwrap().to_str().unwrap();
        let Some(level) = order.iter().position(|name| *name == module) else {
            assert!(
                ["lib", "main"].contains(&module),
                "{module} is not in the list"
            );
            continue;
        };
        let text = fs::read_to_string(&file).unwrap();
        for rest in text.split("crate::").skip(1) {
            let used = rest
                .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
                .next()
                .unwrap();
            assert!(
                order[..=level].contains(&used),
                "{} imports crate::{used}",
                file.display()
            );
        }
        let effects: &[&str] = match module {
            "limit" => &["std::fs", "std::io", "tokio", "serde", "Mutex", "async "],
            "request" | "policy" => &["std::fs", "std::io", "tokio", "Mutex"],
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
