//! Reads what a login looks for in a response: `success`, `ignore` and `ticket`.

use super::yaml_entry::Entry;
use super::{conditions, limits, schema};
use crate::policy::{Glob, ResponseField, ResponseTest};
use crate::request::Source;

pub fn success(entry: Entry<'_>) -> Option<ResponseTest> {
    let test = read(entry)?;
    let redirects = test
        .status
        .as_ref()
        .is_some_and(|statuses| (300..400).any(|status| statuses.contains(status)));
    if redirects && test.needs_only_status() {
        entry.warn(
            "many applications redirect after a wrong password too",
            "add the `cookie` or `header` that only a right password gets",
        );
    }
    Some(test)
}

pub fn read(entry: Entry<'_>) -> Option<ResponseTest> {
    let fields = entry.fields(&schema::RESPONSE_TEST)?;
    if entry.pairs().is_empty() {
        return entry.error(
            "this tests nothing",
            "give it a `status`, a `header`, a `cookie`, a `body` or a `json.NAME`",
        );
    }
    let values = |entry: Entry<'_>| entry.each(|item| Some(Glob::any_case(&item.text()?)));
    let headers = match fields.get("header") {
        Some(map) if map.is_map() && map.pairs().is_empty() => {
            return map.error("no header is named here", "");
        }
        Some(map) if map.is_map() => map
            .pairs()
            .into_iter()
            .filter_map(|(name, value)| Some((name.header_name(&name.text()?)?, values(value))))
            .collect(),
        Some(names) => {
            names.each(|name| Some((name.header_name(&name.text()?)?, vec![Glob::any_case("*")])))
        }
        None => Vec::new(),
    };
    let cookies = fields
        .get("cookie")
        .map(|names| names.each(|name| Some(Glob::exact_case(&name.text()?))));
    let mut json = Vec::new();
    for (key, value) in entry.pairs() {
        if key.text().is_some_and(|name| name.starts_with("json.")) {
            json.extend(json_path(key).map(|path| (path, values(value))));
        }
    }
    Some(ResponseTest {
        status: fields.get("status").map(limits::statuses),
        headers,
        cookies: cookies.unwrap_or_default(),
        body: fields.get("body").map(values).unwrap_or_default(),
        json,
    })
}

pub fn field(entry: Entry<'_>) -> Option<ResponseField> {
    match conditions::source(
        entry,
        &entry.text()?,
        &["json.NAME", "cookie.NAME", "header.NAME"],
    )? {
        Source::Cookie(name) => Some(ResponseField::Cookie(name)),
        Source::Header(name) => Some(ResponseField::Header(name)),
        _ => json_path(entry).map(ResponseField::Json),
    }
}

/// `json.a.b`, as a path in a response.
pub fn json_path(entry: Entry<'_>) -> Option<String> {
    let Source::Json(names) = conditions::source(entry, &entry.text()?, &["json.NAME"])? else {
        return None;
    };
    if names
        .iter()
        .any(|name| name.contains('[') || name.parse::<u8>().is_ok())
    {
        entry.warn(
            "Weir reads this as the name of a JSON field, not as an index in a list",
            "Weir searches every item of a list, so leave the index out",
        );
    }
    Some(names.join("."))
}
