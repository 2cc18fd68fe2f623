//! Reads the files that `include` names among the routes, and merges them into the main file's tree.
//!
//! Every node keeps the file and the position that it came from. So the rest of the reader sees one file,
//! and its messages still point to the right line.

use std::path::PathBuf;

use foldhash::HashMap;

use super::file_reader::{MAIN_FILE, Reader};
use super::limits::DeclaredLimit;
use super::routes::DeclaredRoute;
use super::schema;
use super::yaml::{Node, Span, Value};
use super::yaml_entry::Entry;

/// The sections of an included file that define things by name.
const NAMED_SECTIONS: [&str; 3] = ["upstreams", "limits", "auth"];

type Pairs = Vec<(Node, Node)>;

/// Replaces each `include` in `root` by the routes of its files, and adds their other sections.
pub fn expand(reader: &Reader, root: &mut Node) {
    let Value::Map(main) = &mut root.value else {
        return;
    };
    let Some(at) = position(main, "routes") else {
        return;
    };
    let has_include = |node: &Node| Entry::new(reader, node).member("include").is_some();
    let items = match &main[at].1.value {
        Value::List(items) if items.iter().any(has_include) => items.clone(),
        _ if has_include(&main[at].1) => vec![main[at].1.clone()],
        _ => return,
    };
    reader.has_includes.set(true);
    let mut routes = Vec::new();
    for item in items {
        if !has_include(&item) {
            routes.push(item);
            continue;
        }
        for path in paths(Entry::new(reader, &item)) {
            for (key, value) in read_file(reader, path, item.span).unwrap_or_default() {
                match key.as_str() {
                    Some("routes") => routes.extend(routes_of(reader, value)),
                    Some(name) if NAMED_SECTIONS.contains(&name) => merge(reader, main, key, value),
                    _ => {}
                }
            }
        }
    }
    main[at].1.value = Value::List(routes);
    for at in NAMED_SECTIONS
        .map(|name| position(main, name))
        .into_iter()
        .flatten()
    {
        remove_duplicates(reader, &mut main[at].1);
    }
}

fn position(pairs: &Pairs, name: &str) -> Option<usize> {
    pairs.iter().position(|(key, _)| key.as_str() == Some(name))
}

/// The files of one `include`, each pattern's in the order of their names.
fn paths(include: Entry<'_>) -> Vec<PathBuf> {
    let patterns = include
        .fields(&schema::INCLUDE)
        .and_then(|fields| fields.get("include"));
    let matches = |entry: Entry<'_>| {
        let text = entry.text()?;
        let (folder, name) = text.rsplit_once('/').unwrap_or((".", &text));
        if folder.contains('*') {
            return entry.error(
                "only the file's name can have a `*`",
                "write `sites/*.yaml`",
            );
        }
        if !name.contains('*') {
            return Some(vec![entry.resolve(&text)]);
        }
        let folder = entry.resolve(folder);
        let listed = entry.reader().list_folder(&folder, name);
        listed.map_or_else(
            |error| entry.error(format!("cannot list {}: {error}", folder.display()), ""),
            Some,
        )
    };
    patterns
        .map(|patterns| patterns.each(matches).concat())
        .unwrap_or_default()
}

/// The sections of one included file.
fn read_file(reader: &Reader, path: PathBuf, named_at: Span) -> Option<Pairs> {
    let root = reader.yaml(reader.open(&path, Some(named_at))?)?;
    Entry::new(reader, &root).fields(&schema::INCLUDED_FILE)?;
    match root.value {
        Value::Map(pairs) => Some(pairs),
        _ => None,
    }
}

fn routes_of(reader: &Reader, section: Node) -> Vec<Node> {
    let mut routes = match section.value {
        Value::List(routes) => routes,
        _ => vec![section],
    };
    routes.retain(|route| {
        let nested = Entry::new(reader, route).member("include");
        nested
            .inspect(|entry| {
                entry.reject(
                    "an included file cannot include others",
                    "move this `include` to the main file",
                )
            })
            .is_none()
    });
    routes
}

/// Adds the names in an included file's section to the main file's section.
fn merge(reader: &Reader, main: &mut Pairs, key: Node, section: Node) {
    let Value::Map(added) = section.value else {
        return Entry::new(reader, &section).reject("expected a map", "");
    };
    match key.as_str().and_then(|name| position(main, name)) {
        Some(at) => {
            if let Value::Map(pairs) = &mut main[at].1.value {
                pairs.extend(added);
            }
        }
        None => main.push((
            key,
            Node {
                span: section.span,
                value: Value::Map(added),
            },
        )),
    }
}

/// Reports and drops each name that an earlier file has defined too.
fn remove_duplicates(reader: &Reader, section: &mut Node) {
    let Value::Map(pairs) = &mut section.value else {
        return;
    };
    let mut first_places = HashMap::<String, Span>::default();
    pairs.retain(|(key, _)| {
        let name = key.as_str().unwrap_or_default();
        let first = *first_places.entry(name.to_owned()).or_insert(key.span);
        let is_duplicate = first.file != key.span.file;
        if is_duplicate {
            let message = format!(
                "`{name}` is defined twice: here, and at {}",
                reader.describe(first)
            );
            Entry::new(reader, key).reject(message, "rename one of them");
        }
        !is_duplicate
    });
}

/// Narrows each limit of an included file to the routes of that file.
pub fn scope_limits(limits: &mut [DeclaredLimit<'_>], routes: &[DeclaredRoute<'_>]) {
    let mut by_file = HashMap::<u32, Vec<String>>::default();
    let mut file_of = HashMap::default();
    for DeclaredRoute { route, entry, .. } in routes {
        by_file
            .entry(entry.file())
            .or_default()
            .push(route.name.clone());
        file_of.insert(&route.name, entry.file());
    }
    for declared in limits {
        let (entry, file) = (declared.fields.entry, declared.fields.entry.file());
        let is_elsewhere = |name: &&String| file_of.get(name).is_some_and(|other| *other != file);
        match &declared.routes {
            _ if file == MAIN_FILE => {}
            None => declared.routes = Some(by_file.get(&file).cloned().unwrap_or_default()),
            Some(names) => {
                if let Some(name) = names.iter().find(is_elsewhere) {
                    entry.member("routes").unwrap_or(entry).reject(
                        format!(
                            "the route `{name}` is in another file, which this limit cannot cover"
                        ),
                        "move the limit to the main file",
                    );
                }
            }
        }
    }
}
