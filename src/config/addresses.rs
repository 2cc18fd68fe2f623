//! Reads lists of addresses, and files of them in the forms in which providers publish theirs.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use serde_json::Value;

use super::entry::{Entry, Fields};
use super::schema;
use crate::request::{AddressSet, parse_network};

const FORMS: &str = "write `192.0.2.1`, `10.0.0.0/8` or `192.0.2.1-192.0.2.9`";

const TWO_ADDRESSES: &str =
    "two addresses may be a range or a list; write `FIRST-LAST`, or give each a line";
const NO_ADDRESS: &str =
    "write `192.0.2.1`, `10.0.0.0/8` or `192.0.2.1-192.0.2.9`; put `#` before a heading";

/// A list of addresses, CIDR blocks, ranges and files of them.
pub fn read(entry: Entry<'_>) -> AddressSet {
    let mut all = Vec::new();
    for item in entry.list() {
        let found = if item.is_map() {
            item.fields(&schema::ADDRESS_FILE)
                .and_then(|fields| file(&fields))
        } else {
            item.parse("an address", |text| networks(text).ok_or(FORMS))
        };
        all.extend(found.unwrap_or_default());
    }
    AddressSet::new(all)
}

fn file(fields: &Fields<'_>) -> Option<Vec<IpNet>> {
    let place = fields.get("file")?;
    let file = place.text_file()?;
    let mut all = Vec::new();
    if !file.text.trim_start().starts_with(['{', '[']) {
        fields.forbid(&["only"], "for a file that is not JSON");
        place.each_line(&file, |entry| {
            all.extend(entry.parse("an address", line).unwrap_or_default())
        });
        return Some(all);
    }

    let only = fields.get("only");
    let words = only.map(|only| only.each(Entry::text)).unwrap_or_default();
    // One document, or one on each line.
    for document in serde_json::Deserializer::from_str(&file.text).into_iter() {
        match document {
            Ok(document) => collect(&document, &words, &mut all),
            Err(error) => return place.error(format!("this file is not valid JSON: {error}"), ""),
        }
    }
    match only {
        _ if !all.is_empty() => Some(all),
        Some(only) => only.error(
            "no address in the file is under this name",
            "it is a member's name, or a value beside the addresses, as `CLOUDFRONT`",
        ),
        None => place.error("this file has no address in it", ""),
    }
}

/// A line's addresses. A `;` starts a comment, and one address may be followed by columns about it.
fn line(text: &str) -> Result<Vec<IpNet>, &'static str> {
    let text = text.split(';').next().unwrap_or_default().trim();
    if let Some(only) = networks(text) {
        return Ok(only);
    }
    let words: Vec<&str> = text
        .split([',', ' ', '\t'])
        .filter(|word| !word.is_empty())
        .collect();
    let addresses: Vec<IpAddr> = words.iter().map_while(|word| word.parse().ok()).collect();
    if let [first, second] = addresses[..] {
        if let Some(network) = with_mask(first, second) {
            return Ok(vec![network]);
        }
        if first < second && first.is_ipv4() == second.is_ipv4() {
            return Err(TWO_ADDRESSES);
        }
    }
    let columns: Vec<_> = words.into_iter().map(networks).collect();
    match &columns[..] {
        [None, ..] => Err(NO_ADDRESS),
        _ if columns.iter().all(Option::is_some) => {
            Ok(columns.into_iter().flatten().flatten().collect())
        }
        [Some(first), rest @ ..] if rest.iter().all(Option::is_none) => Ok(first.clone()),
        _ => Err(FORMS),
    }
}

/// `None` unless `mask` is a netmask, as `255.255.255.0`.
fn with_mask(address: IpAddr, mask: IpAddr) -> Option<IpNet> {
    IpNet::with_netmask(address, mask)
        .ok()
        .filter(|network| network.prefix_len() >= 8)
}

/// An address, a CIDR block or a range.
fn networks(text: &str) -> Option<Vec<IpNet>> {
    let Some((first, last)) = text.split_once('-') else {
        return Some(vec![parse_network(text)?]);
    };
    match (first.trim().parse().ok()?, last.trim().parse().ok()?) {
        (IpAddr::V4(first), IpAddr::V4(last)) if first <= last => {
            Some(Ipv4Subnets::new(first, last, 0).map(IpNet::V4).collect())
        }
        (IpAddr::V6(first), IpAddr::V6(last)) if first <= last => {
            Some(Ipv6Subnets::new(first, last, 0).map(IpNet::V6).collect())
        }
        _ => None,
    }
}

/// Adds every address in `value`. With `only`, just those under a member of such a name, or in an
/// object that has such a value.
fn collect(value: &Value, only: &[String], all: &mut Vec<IpNet>) {
    let is_chosen = |text: &str| only.iter().any(|word| word.eq_ignore_ascii_case(text));
    match value {
        Value::String(text) if only.is_empty() => all.extend(networks(text).unwrap_or_default()),
        Value::Array(items) => items.iter().for_each(|item| collect(item, only, all)),
        Value::Object(members) => {
            let is_object_chosen = members.values().filter_map(Value::as_str).any(is_chosen);
            for (name, member) in members {
                collect(
                    member,
                    if is_object_chosen || is_chosen(name) {
                        &[]
                    } else {
                        only
                    },
                    all,
                );
            }
        }
        _ => {}
    }
}
