//! Rewrites a config's tree so that `weir test` can load it without the secrets and hosts of a deployment.
//!
//! Only what decides no request is removed or replaced. A variable that is not set gets a stand-in anywhere
//! else, from [`substitute`](super::env_variables::substitute).

use super::file_reader::Reader;
use super::yaml::{Node, Value};
use super::yaml_entry::Entry;

/// The sections that have no part in any decision.
const UNUSED_SECTIONS: [&str; 10] = [
    "admin",
    "acme",
    "events",
    "log",
    "threads",
    "timeouts",
    "max_connections",
    "max_connections_per_ip",
    "max_buffered",
    "pace_refusals",
];
/// Stands in for the URL of a server, which is never contacted.
const SERVER: &str = "http://unset.invalid";

/// Rewrites `root`. Returns a note for each file of credentials that is missing, and is taken as empty.
pub fn prepare(reader: &Reader, root: &mut Node) -> Vec<String> {
    let mut notes = Vec::new();
    let mut is_missing = |node: &Node| {
        let path = Entry::new(reader, node)
            .path()
            .filter(|path| !path.exists());
        path.inspect(|path| {
            let path = path.display();
            notes.push(format!("{path} is missing, so it is taken as empty"));
        })
        .is_some()
    };
    let replace_if_unset = |node: &mut Node, stand_in: &str| {
        if Entry::new(reader, node).unset_variable().is_some() {
            node.value = Value::Text(stand_in.to_owned());
        }
    };

    remove(root, &UNUSED_SECTIONS);
    for listener in member(root, "listen").into_iter().flat_map(items) {
        remove(listener, &["tls", "redirect_to_https"]);
        replace_if_unset(or_member(listener, "address"), "127.0.0.1:0");
    }
    for upstream in member(root, "upstreams").into_iter().flat_map(values) {
        remove(upstream, &["tls"]);
        for server in items(or_member(upstream, "servers")) {
            replace_if_unset(or_member(server, "url"), SERVER);
        }
    }
    let proxies = member(root, "client_ip").and_then(|section| member(section, "trusted_proxies"));
    for proxy in proxies.into_iter().flat_map(items) {
        replace_if_unset(proxy, "127.0.0.1");
    }
    // The section stays, since limits may name it as their store.
    if let Some(redis) = member(root, "redis") {
        redis.value = Value::Map(Vec::new());
        insert(
            redis,
            "url",
            Value::Text("redis://unset.invalid".to_owned()),
        );
    }
    if let Some(keys) = member(root, "api_keys") {
        if let Some(verify) = member(keys, "verify") {
            replace_if_unset(or_member(verify, "url"), SERVER);
        }
        if member(keys, "file").is_some_and(|file| is_missing(file)) {
            remove(keys, &["file"]);
            insert(keys, "keys", Value::Map(Vec::new()));
        }
    }
    if let Some(jwt) = member(root, "jwt")
        && let Some(jwks) = member(jwt, "jwks")
    {
        let is_url = Entry::new(reader, jwks)
            .text()
            .is_some_and(|text| text.contains("://"));
        if Entry::new(reader, jwks).unset_variable().is_some() || (!is_url && is_missing(jwks)) {
            remove(jwt, &["jwks"]);
            insert(jwt, "secret", Value::Text(SERVER.to_owned()));
        }
    }
    for auth in member(root, "auth").into_iter().flat_map(values) {
        if let Some(url) = member(auth, "forward") {
            replace_if_unset(url, SERVER);
        }
        if let Some(users) = member(auth, "basic").filter(|users| is_missing(users)) {
            users.value = Value::Text("/dev/null".to_owned());
        }
    }
    notes
}

fn position(node: &Node, name: &str) -> Option<usize> {
    let Value::Map(pairs) = &node.value else {
        return None;
    };
    pairs.iter().position(|(key, _)| key.as_str() == Some(name))
}

fn member<'n>(node: &'n mut Node, name: &str) -> Option<&'n mut Node> {
    let at = position(node, name)?;
    values(node).nth(at)
}

/// The member `name` of a map, or else the node itself, which is then the short form of that map.
fn or_member<'n>(node: &'n mut Node, name: &str) -> &'n mut Node {
    match position(node, name) {
        Some(at) => values(node).nth(at).expect("the map has that position"),
        None => node,
    }
}

/// The values of a map.
fn values(node: &mut Node) -> impl Iterator<Item = &mut Node> {
    let pairs = match &mut node.value {
        Value::Map(pairs) => &mut pairs[..],
        _ => &mut [],
    };
    pairs.iter_mut().map(|(_, value)| value)
}

/// The items of a list. A single value is a list of one.
fn items(node: &mut Node) -> &mut [Node] {
    match node {
        Node {
            value: Value::List(items),
            ..
        } => items,
        single => std::slice::from_mut(single),
    }
}

fn remove(node: &mut Node, names: &[&str]) {
    if let Value::Map(pairs) = &mut node.value {
        pairs.retain(|(key, _)| !key.as_str().is_some_and(|name| names.contains(&name)));
    }
}

/// Adds a member to a map, unless it has one of that name.
fn insert(node: &mut Node, name: &str, value: Value) {
    let (span, is_new) = (node.span, position(node, name).is_none());
    if let Value::Map(pairs) = &mut node.value
        && is_new
    {
        let key = Value::Text(name.to_owned());
        pairs.push((Node { span, value: key }, Node { span, value }));
    }
}
