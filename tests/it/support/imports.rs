//! Which source file uses which, read from the syntax tree.
//!
//! A name is followed through re-exports to the file that defines it. Declaring a module,
//! re-exporting a name and whatever is `#[cfg(test)]` are not uses.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemUse, UseTree, Visibility};

/// A path from the crate's root, such as `["engine", "queue"]`.
pub type Segments = Vec<String>;

/// What one file says of others. Its paths are as they are written.
#[derive(Default)]
struct Mentions {
    children: BTreeSet<String>,
    /// The path of each name that a `use` brings in.
    names: BTreeMap<String, Segments>,
    used: Vec<Segments>,
}

/// For each module of the library in `source`, those that it uses.
pub fn graph(source: &Path) -> BTreeMap<Segments, BTreeSet<Segments>> {
    let mut modules = BTreeMap::new();
    read(source, Vec::new(), &mut modules);
    let uses_of = |(module, mentions): (&Segments, &Mentions)| {
        let found = mentions
            .used
            .iter()
            .filter_map(|path| definer(&modules, module, path));
        (
            module.clone(),
            found.filter(|other| other != module).collect(),
        )
    };
    modules.iter().map(uses_of).collect()
}

fn read(source: &Path, module: Segments, modules: &mut BTreeMap<Segments, Mentions>) {
    let stem = source.join(module.join("/"));
    let candidates = [
        stem.join("lib.rs"),
        stem.join("mod.rs"),
        stem.with_extension("rs"),
    ];
    let file = candidates.iter().find(|file| file.is_file()).unwrap();
    let mut mentions = Mentions::default();
    mentions.visit_file(&syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap());
    for child in &mentions.children {
        read(
            source,
            [module.clone(), vec![child.clone()]].concat(),
            modules,
        );
    }
    modules.insert(module, mentions);
}

/// The module that defines what `path` names in `from`. `None` if that is in another crate.
fn definer(
    modules: &BTreeMap<Segments, Mentions>,
    from: &Segments,
    path: &[String],
) -> Option<Segments> {
    let first = path[0].as_str();
    if !["crate", "super", "self"].contains(&first) && !modules[from].children.contains(first) {
        return None;
    }
    let mut at = from.clone();
    for segment in path {
        match segment.as_str() {
            "crate" => at.clear(),
            "super" => at.truncate(at.len() - 1),
            "self" => {}
            child if modules[&at].children.contains(child) => at.push(child.to_owned()),
            name => match modules[&at].names.get(name) {
                Some(imported) => return definer(modules, &at, imported),
                None => break,
            },
        }
    }
    Some(at)
}

/// Each name in a `use`, with its whole path.
fn leaves(tree: &UseTree, prefix: &[String]) -> Vec<(String, Segments)> {
    let with = |last: &syn::Ident| [prefix, &[last.to_string()]].concat();
    match tree {
        UseTree::Path(path) => leaves(&path.tree, &with(&path.ident)),
        UseTree::Name(name) => vec![(name.ident.to_string(), with(&name.ident))],
        UseTree::Rename(rename) => vec![(rename.rename.to_string(), with(&rename.ident))],
        UseTree::Glob(_) => vec![("*".to_owned(), prefix.to_vec())],
        UseTree::Group(group) => group
            .items
            .iter()
            .flat_map(|item| leaves(item, prefix))
            .collect(),
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let condition = |attribute: &Attribute| attribute.parse_args::<syn::Ident>().ok();
    let mut conditions = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("cfg"))
        .filter_map(condition);
    conditions.any(|name| name == "test")
}

impl Visit<'_> for Mentions {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if is_for_tests(&module.attrs) => {}
            Item::Mod(module) if module.content.is_none() => {
                self.children.insert(module.ident.to_string());
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        for (name, path) in leaves(&item.tree, &[]) {
            if matches!(item.vis, Visibility::Inherited) && !is_for_tests(&item.attrs) {
                self.used.push(path.clone());
            }
            self.names.insert(name, path);
        }
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.used.push(
                path.segments
                    .iter()
                    .map(|segment| segment.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }
}
