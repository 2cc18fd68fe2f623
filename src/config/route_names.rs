//! The names of routes that have no `name`.
//!
//! Such a route is named after its path. Where several would get the same name, each gains what
//! tells it apart: its host, then its methods, and last a number.

use foldhash::HashMap;

use super::file_reader::MAIN_FILE;
use super::yaml_entry::Fields;
use crate::policy::{Glob, Route, Test};

/// Its first path or expression. A route that only redirects or responds for a host has that host
/// before it. So has a route in an included file, whose name must not change when another site is added.
pub fn default_name(route: &Route, fields: &Fields<'_>) -> String {
    if let Some(regex) = route.regexes.first() {
        return regex.as_str().to_owned();
    }
    let path = route.paths.first().map_or("", |path| &path.text);
    let is_reply = fields.get("redirect").or(fields.get("respond")).is_some();
    let host = fields
        .get("host")
        .filter(|_| is_reply || fields.entry.file() != MAIN_FILE)
        .and_then(|hosts| hosts.list().first()?.text());
    host.unwrap_or_default() + path
}

/// Renames the unnamed routes whose default names are not their own. Gives the earlier name of each
/// route that it has renamed.
pub fn tell_apart(routes: &mut [(Route, Fields<'_>)]) -> Vec<Option<String>> {
    let before: Vec<String> = routes.iter().map(|(route, _)| route.name.clone()).collect();
    rename_duplicates(routes, |route, _| {
        let host = route.tests.iter().find_map(|test| match test {
            Test::Host(hosts) => hosts.first().map(Glob::as_str),
            _ => None,
        })?;
        let has_host = route
            .name
            .to_ascii_lowercase()
            .starts_with(&host.to_ascii_lowercase());
        (!has_host).then(|| format!("{host}{}", route.name))
    });
    rename_duplicates(routes, |route, _| {
        let method = route.tests.iter().find_map(|test| match test {
            Test::Method(methods) => methods.first().map(Glob::as_str),
            _ => None,
        })?;
        Some(format!("{} {}", method.to_ascii_uppercase(), route.name))
    });
    rename_duplicates(routes, |route, number| {
        (number > 1).then(|| format!("{} ({number})", route.name))
    });
    let pairs = before.into_iter().zip(routes);
    pairs
        .map(|(before, (route, _))| (before != route.name).then_some(before))
        .collect()
}

/// Offers `rename` each unnamed route whose name another route has too, with its number among the
/// routes of that name. A route with `name` is always the first of them.
fn rename_duplicates(
    routes: &mut [(Route, Fields<'_>)],
    rename: impl Fn(&Route, usize) -> Option<String>,
) {
    let is_named = |fields: &Fields<'_>| fields.get("name").is_some();
    let mut by_name = HashMap::<String, Vec<usize>>::default();
    // A route has an empty name if its path is wrong.
    for (index, (route, _)) in routes.iter().enumerate() {
        if !route.name.is_empty() {
            by_name.entry(route.name.clone()).or_default().push(index);
        }
    }
    for mut indexes in by_name.into_values().filter(|indexes| indexes.len() > 1) {
        indexes.sort_by_key(|&index| !is_named(&routes[index].1));
        for (index, number) in indexes.into_iter().zip(1..) {
            let (route, fields) = &mut routes[index];
            if !is_named(fields)
                && let Some(name) = rename(route, number)
            {
                route.name = name;
            }
        }
    }
}
