//! Reads what a limit counts by, and what `fair` divides by.

use super::yaml_entry::Entry;
use super::{conditions, schema};
use crate::policy::{Fair, Key, Part};
use crate::request::Fold;

const MAX_WEIGHT: u64 = 1_000;

const KEYS: [&str; 21] = [
    "global",
    "ip",
    "network",
    "api_key",
    "tenant",
    "user",
    "visitor",
    "class",
    "crawler",
    "asn",
    "country",
    "route",
    "host",
    "method",
    "header.NAME",
    "query.NAME",
    "cookie.NAME",
    "param.NAME",
    "form.NAME",
    "json.NAME",
    "basic_auth",
];

/// A key, or a map with the key under `by` and weights.
pub fn fair(entry: Entry<'_>) -> Option<Fair> {
    let is_bare = !entry.is_map() || entry.member("any").is_some();
    let fields = if is_bare {
        None
    } else {
        Some(entry.fields(&schema::FAIR)?)
    };
    let by = fields.map_or(Some(entry), |fields| fields.get("by"))?;
    if by
        .list()
        .iter()
        .any(|item| item.is_one_of(&["global", "true", "false"]))
    {
        return by.error(
            "`fair` takes the key whose values are to share",
            "write `fair: ip`",
        );
    }
    let pairs = fields
        .and_then(|fields| fields.get("weights"))
        .map(Entry::pairs)
        .unwrap_or_default();
    let weight =
        |(plan, weight): (Entry<'_>, Entry<'_>)| plan.label().zip(weight.count(1, MAX_WEIGHT));
    Some(Fair {
        by: Key::of(&parts(by)),
        weights: pairs.into_iter().filter_map(weight).collect(),
    })
}

/// Reads `fold`. Returns `None` for `false`, and after an error.
pub fn fold(entry: Entry<'_>) -> Option<Fold> {
    if entry.is_map() {
        let region = |text: &str| {
            text.to_ascii_uppercase()
                .parse()
                .map_err(|_| "write the country's code of two letters, such as `GB` or `US`")
        };
        return entry
            .fields(&schema::FOLD)?
            .get("phone")?
            .parse("a region", region)
            .map(Fold::Phone);
    }
    if entry.is_one_of(&["email"]) {
        return Some(Fold::Email);
    }
    if entry.is_one_of(&["wiki"]) {
        return Some(Fold::Wiki);
    }
    if !entry.is_one_of(&["true", "yes", "on", "false", "no", "off"]) {
        return entry.error(
            "this is not a valid value for `fold`",
            "write `true`, `email`, `wiki` or `{ phone: GB }`",
        );
    }
    entry.flag()?.then_some(Fold::Name)
}

/// Reads the parts of a key. `global` has none.
pub fn parts(entry: Entry<'_>) -> Vec<Part> {
    if entry.is_one_of(&["global"])
        || matches!(entry.list()[..], [only] if only.is_one_of(&["global"]))
    {
        return Vec::new();
    }
    entry.each(|item| match item.is_map() {
        true => Some(Part::Any(
            item.fields(&schema::ANY)?.get("any")?.each(key_part),
        )),
        false => key_part(item),
    })
}

fn key_part(entry: Entry<'_>) -> Option<Part> {
    let text = entry.text()?;
    Some(match text.to_ascii_lowercase().as_str() {
        "global" => {
            return entry.error(
                "`global` cannot be combined with another key",
                "remove `global`",
            );
        }
        "ip" => Part::Ip,
        "network" => Part::Network,
        "api_key" => Part::ApiKey,
        "tenant" => Part::Tenant,
        "user" => Part::User,
        "visitor" => Part::Visitor,
        "class" => Part::Class,
        "crawler" => Part::Crawler,
        "asn" => Part::Asn,
        "country" => Part::Country,
        "route" => Part::Route,
        "host" => Part::Host,
        "method" => Part::Method,
        word if word.len() > 6 && word.starts_with("param.") => Part::Param(text[6..].to_owned()),
        _ => Part::Field(conditions::source(entry, &text, &KEYS)?),
    })
}
