//! The `usage` command.

use jiff::civil::Date;

use super::order::bad;
use super::shapes::{UsageQuery, UsageRow};
use crate::clock;
use crate::engine::Engine;
use crate::request::Invalid;
use crate::store::usage::{Payer, Query, date_of, day_at, day_of};

pub async fn usage(engine: &Engine, asked: UsageQuery) -> Result<Vec<UsageRow>, Invalid> {
    if !engine.state.usage.is_on() {
        return Err(Invalid::new(
            404,
            "no totals are kept; add `usage: true` to the config",
        ));
    }
    let mut named = Payer::ALL
        .into_iter()
        .zip([asked.api_key, asked.tenant, asked.user])
        .filter_map(|(payer, name)| Some((payer, name?)));
    let (who, None) = (named.next(), named.next()) else {
        return Err(bad("name at most one of `api_key`, `tenant` and `user`"));
    };
    let payer = match asked.by {
        Some(word) => Payer::ALL
            .into_iter()
            .find(|payer| payer.word() == word.replace('-', "_"))
            .ok_or_else(|| bad("`by` is `tenant`, `api_key` or `user`"))?,
        None => who.as_ref().map_or(Payer::Tenant, |(payer, _)| *payer),
    };
    let keys = engine
        .policy
        .api_keys
        .as_ref()
        .filter(|keys| keys.verify.is_none());
    let (name, among) = match (who, keys) {
        (None, _) => (None, None),
        (Some((kind, name)), _) if kind == payer => (Some(name), None),
        (Some((Payer::Tenant, tenant)), Some(keys)) if payer == Payer::ApiKey => (
            None,
            Some(
                keys.keys
                    .iter()
                    .filter(|key| key.tenant == tenant)
                    .map(|key| &key.id)
                    .collect::<Vec<_>>(),
            ),
        ),
        (Some(_), _) => {
            return Err(bad(
                "`by` must be the kind of client that is named; only a tenant of listed keys can be divided",
            ));
        }
    };

    let wall = clock::wall(clock::now());
    let to = date("to", asked.to, Date::last_of_month)?;
    let from = date("from", asked.from, Date::first_of_month)?
        .unwrap_or(to.unwrap_or(date_of(day_of(wall))).first_of_month());
    if to.is_some_and(|to| to < from) {
        return Err(bad("`to` is before `from`"));
    }
    let is_daily = asked.daily.is_some_and(|flag| flag != "false");
    let query = Query {
        payer,
        name,
        days: day_at(from)..=to.map_or(day_of(wall), day_at),
        is_daily,
    };
    let answer = engine
        .state
        .usage
        .read(query, wall)
        .await
        .map_err(|cause| Invalid::new(503, format!("usage cannot be read: {cause}")))?;
    let wanted = answer
        .into_iter()
        .filter(|((name, _), _)| among.as_ref().is_none_or(|ids| ids.contains(&name)));
    let rows = wanted.map(|((name, day), totals)| {
        let [api_key, tenant, user] = Payer::ALL.map(|kind| (kind == payer).then(|| name.clone()));
        UsageRow {
            day: day.map(|day| date_of(day).to_string()),
            api_key,
            tenant,
            user,
            counts: totals.into(),
        }
    });
    Ok(rows.collect())
}

/// A day, or a month, of which `pick` then gives a day.
fn date(name: &str, text: Option<String>, pick: fn(Date) -> Date) -> Result<Option<Date>, Invalid> {
    let parse = |text: String| {
        text.parse()
            .or_else(|_| format!("{text}-01").parse().map(pick))
    };
    text.map(parse).transpose().map_err(|_: jiff::Error| {
        bad(format!(
            "`{name}` is not a date: write `2027-01-31`, or `2027-01` for a month"
        ))
    })
}
