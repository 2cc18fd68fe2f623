//! `respond: usage`: a caller's own limits, and its totals for its billing period.

use jiff::civil::Date;
use serde_json::{Value, json};

use super::rate_limit_headers::seconds;
use crate::engine::{Engine, Usage, payers};
use crate::limit::Time;
use crate::policy::{BillingDay, Identity, describe_numbers};
use crate::store::usage::{Counts, Payer, date_of, day_at, day_of};

pub async fn of(engine: &Engine, identity: &Identity<'_>, now: Time) -> Value {
    let limits: Vec<Value> = engine
        .own_usage(identity, now)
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
        statement["usage"] = this_period(engine, identity, engine.state.memory.wall(now))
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
async fn this_period(engine: &Engine, identity: &Identity<'_>, wall: Time) -> Option<Value> {
    let keys = engine.policy.api_keys.as_ref();
    let billing_day = match keys.map(|keys| engine.state.verified.billing_days.of(keys, identity)) {
        Some(BillingDay::On(day)) => day,
        _ => 1,
    };
    let first = period_start(date_of(day_of(wall)), billing_day)?;
    let mut period = json!({ "from": first.to_string() });
    for (payer, name) in Payer::ALL.into_iter().zip(payers(identity)) {
        let Some(name) = name else { continue };
        let totals = engine.state.usage.period(payer, name, day_at(first), wall);
        period[payer.word()] = json!(Counts::from(totals.await.ok()?));
    }
    Some(period)
}

/// The last billing day on or before `today`. In a month that is too short, it is the last day.
fn period_start(today: Date, billing_day: i8) -> Option<Date> {
    let in_month_of = |date: Date| {
        date.with()
            .day(billing_day.min(date.days_in_month()))
            .build()
            .ok()
    };
    in_month_of(today)
        .filter(|start| *start <= today)
        .or_else(|| in_month_of(today.first_of_month().yesterday().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_starts_on_the_last_billing_day() {
        for (today, billing_day, start) in [
            ("2027-01-01", 1, "2027-01-01"),
            ("2027-01-16", 17, "2026-12-17"),
            ("2027-01-17", 17, "2027-01-17"),
            ("2027-02-27", 31, "2027-01-31"),
            ("2027-02-28", 31, "2027-02-28"),
            ("2027-03-30", 31, "2027-02-28"),
        ] {
            assert_eq!(
                period_start(today.parse().unwrap(), billing_day),
                start.parse().ok()
            );
        }
    }
}
