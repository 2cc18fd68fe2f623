//! `respond: usage`: a caller's own limits, and its totals for this month.

use serde_json::{Value, json};

use super::quota::seconds;
use crate::engine::{Engine, Usage, payers};
use crate::limit::Time;
use crate::policy::{Identity, describe_numbers};
use crate::store::usage::{Counts, Payer, Query, date_of, day_at, day_of};

pub async fn of(engine: &Engine, identity: &Identity<'_>, now: Time) -> Value {
    let limits: Vec<Value> = engine
        .standing(identity, now)
        .await
        .iter()
        .map(describe)
        .collect();
    let mut statement = json!({
        "api_key": identity.api_key(),
        "tenant": identity.tenant(),
        "user": identity.user(),
        "plan": identity.plan(),
        "limits": limits,
    });
    if engine.state.usage.is_on() {
        statement["usage"] = this_month(engine, identity, engine.state.memory.wall(now))
            .await
            .unwrap_or_default();
    }
    statement
}

fn describe(usage: &Usage<'_>) -> Value {
    json!({
        "name": usage.limit.name,
        "unit": usage.limit.unit.word(),
        "allows": describe_numbers(usage.quota),
        "limit": usage.quota.capacity,
        "used": usage.used,
        "remaining": usage.reading.remaining,
        "reset": if usage.quota.is_concurrency() { 0 } else { seconds(usage.reading.after).min(400 * 86_400) },
    })
}

/// `None` if it cannot be read.
async fn this_month(engine: &Engine, identity: &Identity<'_>, wall: Time) -> Option<Value> {
    let first = date_of(day_of(wall)).first_of_month();
    let mut month = json!({ "from": first.to_string() });
    for (payer, name) in Payer::ALL.into_iter().zip(payers(identity)) {
        let Some(name) = name else { continue };
        let query = Query {
            payer,
            name: Some(name.to_owned()),
            days: day_at(first)..=day_of(wall),
            is_daily: false,
        };
        let totals = engine
            .state
            .usage
            .read(query, wall)
            .await
            .ok()?
            .into_values()
            .next()
            .unwrap_or_default();
        month[payer.word()] = json!(Counts::from(totals));
    }
    Some(month)
}
