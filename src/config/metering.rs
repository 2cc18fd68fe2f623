//! Reads `llm`, `calendar` and `usage`.

use jiff::tz::TimeZone;

use super::did_you_mean::nearest;
use super::keywords::Weekday;
use super::schema;
use super::yaml_entry::{Entry, Fields};
use crate::limit::MAX_COUNT;
use crate::policy::{Calendar, Glob, Llm, Price, Prices};
use crate::units::{parse_long_duration, parse_millionths};

const KEEP_DAYS: u32 = 400;

/// `true`, or a map. `None` for `false` too.
pub fn llm(entry: Entry<'_>, route: &Fields<'_>) -> Option<Llm> {
    if let Some(cost) = route
        .get("cost")
        .filter(|cost| cost.is_map() || entry.member("prices").is_some())
    {
        cost.reject(
            "on this route the cost comes from the tokens",
            "remove `cost`",
        );
    }
    let defaults = Llm::default();
    if !entry.is_map() {
        return entry.flag()?.then_some(defaults);
    }
    let fields = entry.fields(&schema::LLM)?;
    let listed = fields.pairs("prices");
    let prices = listed
        .into_iter()
        .filter_map(|(model, entry)| Some((Glob::any_case(&model.text()?), price(entry)?)));
    let allowed = |item: Entry<'_>| Some(Glob::any_case(&item.text()?));
    Some(Llm {
        max_output: fields
            .count("max_output", 1, MAX_COUNT)
            .unwrap_or(defaults.max_output),
        prices: Prices::new(prices.collect()),
        ask_usage: fields.flag("ask_usage", defaults.ask_usage),
        allow: fields.each("allow", allowed),
    })
}

/// The defaults for writing to the cache are what Anthropic charges.
fn price(entry: Entry<'_>) -> Option<Price> {
    let fields = entry.fields(&schema::PRICE)?;
    let read = |name| fields.parse(name, "a price", parse_millionths);
    let [input, output, cached, cache_write, cache_write_1h] =
        ["input", "output", "cached", "cache_write", "cache_write_1h"].map(read);
    let input = input?;
    Some(Price {
        input,
        output: output.unwrap_or(input),
        cached: cached.unwrap_or(input),
        cache_write: cache_write.unwrap_or(input.saturating_add(input.div_ceil(4))),
        cache_write_1h: cache_write_1h.unwrap_or(input.saturating_mul(2)),
    })
}

/// A map, or a bare zone.
pub fn calendar(entry: Entry<'_>) -> Option<Calendar> {
    if !entry.is_map() {
        return Some(Calendar {
            zone: zone(entry)?,
            ..Calendar::UTC
        });
    }
    let fields = entry.fields(&schema::CALENDAR)?;
    let first = fields.word("week_starts").unwrap_or(Weekday::Monday);
    Some(Calendar {
        zone: fields.get("zone").map_or(Some(TimeZone::UTC), zone)?,
        week_starts: jiff::civil::Weekday::Monday.wrapping_add(first as i8),
    })
}

fn zone(entry: Entry<'_>) -> Option<TimeZone> {
    entry.parse("a time zone", |name| {
        TimeZone::get(name).map_err(|_| {
            let names: Vec<String> = jiff::tz::db()
                .available()
                .map(|name| name.to_string())
                .collect();
            match nearest(name, names.iter().map(String::as_str)) {
                Some(known) => format!("did you mean `{known}`?"),
                None => "write the time zone's IANA name, such as `Europe/Berlin`".to_owned(),
            }
        })
    })
}

/// `usage` is `true`, or a map.
pub fn usage_days(file: &Fields<'_>) -> Option<u32> {
    let entry = file
        .get("usage")
        .filter(|entry| entry.is_map() || entry.flag() == Some(true))?;
    if !["api_keys", "jwt", "auth"]
        .iter()
        .any(|name| file.mentions(name))
    {
        entry.warn(
            "no request can have an API key, tenant or user, so no usage will be counted",
            "add `api_keys` or `jwt`",
        );
    }
    let Some(keep) = entry
        .fields_if_map(&schema::USAGE)
        .and_then(|fields| fields.get("keep"))
    else {
        return Some(KEEP_DAYS);
    };
    keep.parse("a time to keep totals for", |text| {
        let days = parse_long_duration(text)?.as_secs() / 86_400;
        u32::try_from(days)
            .ok()
            .filter(|days| (1..=3_660).contains(days))
            .ok_or("write a duration from `1d` to `3660d`")
    })
}
