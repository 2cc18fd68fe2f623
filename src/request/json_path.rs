//! Finds every value at a path in a request's JSON.
//!
//! A map type would keep only one of two equal member names, and backends differ in which.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::Invalid;
use super::body::malformed;
use super::name_folding::fold_up_to;

/// The values at `path`, which is folded member names. A list on the way is looked through, since
/// some backends run each of its items and others unwrap a list of one. A value inside a list of lists is
/// an error, since Weir cannot tell how many requests a backend makes of that.
pub(super) fn members<'a>(json: &'a [u8], path: &[String]) -> Result<Vec<&'a RawValue>, Invalid> {
    let mut found = Vec::new();
    if matches!(json.trim_ascii_start().first(), Some(b'{' | b'[')) {
        let walked = serde_json::from_slice(json).and_then(|whole| walk(whole, path, &mut found));
        walked.map_err(|_| malformed("JSON"))?;
    }
    Ok(found)
}

/// The number of items, if `json` is a list.
pub(super) fn batch_size(json: &[u8]) -> Option<usize> {
    let is_list = json.trim_ascii_start().starts_with(b"[");
    is_list.then(|| serde_json::from_slice::<Vec<&RawValue>>(json).map_or(0, |items| items.len()))
}

fn walk<'a>(
    value: &'a RawValue,
    path: &[String],
    found: &mut Vec<&'a RawValue>,
) -> serde_json::Result<()> {
    let [name, rest @ ..] = path else {
        found.push(value);
        return Ok(());
    };
    let items = if value.get().starts_with('[') {
        serde_json::from_str(value.get())?
    } else {
        vec![value]
    };
    for item in items {
        if item.get().starts_with('[') && has_member(item, name) {
            return Err(serde::de::Error::custom("a list of lists"));
        }
        if item.get().starts_with('{') {
            for member in item.deserialize_map(Named(name))? {
                walk(member, rest, found)?;
            }
        }
    }
    Ok(())
}

/// Whether an object inside these nested lists has a member with this folded name. Lists that are
/// nested too deeply to parse are taken to have one.
fn has_member(lists: &RawValue, name: &str) -> bool {
    fn is_in(value: &Value, name: &str) -> bool {
        match value {
            Value::Array(items) => items.iter().any(|item| is_in(item, name)),
            Value::Object(members) => members
                .keys()
                .any(|key| name == fold_up_to(key.as_bytes(), name.len() + 1)),
            _ => false,
        }
    }
    serde_json::from_str(lists.get()).map_or(true, |value| is_in(&value, name))
}

/// Collects an object's members that have this folded name.
struct Named<'n>(&'n str);

impl<'de> Visitor<'de> for Named<'_> {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = Vec::new();
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            if self.0 == fold_up_to(name.as_bytes(), self.0.len() + 1) {
                found.push(value);
            }
        }
        Ok(found)
    }
}
