//! Chooses the command that lets a refused client in again: a grant or a reset.

use std::time::Duration;

use super::json_types::{AdvisedGrant, Order, client_flag};
use crate::engine::{Usage, Who};
use crate::limit::{Cause, MAX_COUNT, Quota, micros};
use crate::policy::{describe_duration, describe_numbers};
use crate::text::shell_word;

const HOUR_SECONDS: u64 = 3_600;

/// The grant that would end the refusal, if a reset is the wrong tool.
///
/// A reset gives back all that was spent, which for a quota that was sold is a whole period for nothing. And
/// it cannot free what running requests hold, nor make an allowance larger. But only a reset ends a lockout,
/// or clears a fair share.
pub fn grant(usage: &Usage<'_>, cause: Cause, order: &Order) -> Option<AdvisedGrant> {
    if matches!(cause, Cause::Locked | Cause::Share) {
        return None;
    }
    if let Some(customer) = &usage.customer {
        let units = order.units.as_deref().and_then(|units| units.parse().ok());
        return top_up(usage, customer, units.unwrap_or(1));
    }
    let needs_room = usage.quota.is_concurrency() || matches!(cause, Cause::Held | Cause::Never);
    let mut names = order.names().into_iter();
    let who = names.find_map(|(kind, name)| Some(format!("{kind} {}", name.as_ref()?)))?;
    needs_room.then(|| AdvisedGrant {
        who,
        rate: "unlimited".to_owned(),
        span: "1h".to_owned(),
    })
}

/// A grant of a tenth more than the quota, or of the request's `units` if that is more, until the period ends.
fn top_up(usage: &Usage<'_>, customer: &Who, units: u64) -> Option<AdvisedGrant> {
    let quota = usage.quota;
    let allowed = quota.count.max(quota.capacity);
    let extra = allowed.div_ceil(10).max(units);
    let count = allowed.max(usage.used).saturating_add(extra).min(MAX_COUNT);
    // For a fixed window whose quota is spent, the wait is the rest of the period.
    let span = match usage.reading.refused {
        Some(Cause::Used) if quota.is_fixed_window() => usage.reading.after,
        _ => quota.period(),
    };
    let hours = micros(span).div_ceil(HOUR_SECONDS * 1_000_000);
    Some(AdvisedGrant {
        who: match customer {
            Who::ApiKey(id) => format!("api_key {id}"),
            Who::Tenant(id) => format!("tenant {id}"),
            Who::User(id) => format!("user {id}"),
            Who::Ip(_) | Who::Account(_) => return None,
        },
        rate: describe_numbers(&Quota {
            count,
            capacity: count,
            ..*quota
        }),
        span: describe_duration(Duration::from_secs(hours * HOUR_SECONDS)),
    })
}

/// The command line that gives `grant`, or else resets the allowance. `id` is that of its row.
pub fn command(usage: &Usage<'_>, grant: Option<&AdvisedGrant>, order: &Order, id: &str) -> String {
    let limit = shell_word(&usage.limit.name);
    if let Some(AdvisedGrant { who, rate, span }) = grant {
        let (kind, name) = who.split_once(' ').unwrap_or_default();
        let who = client_flag(kind, name);
        let numbers = match rate.as_str() {
            "unlimited" => "--unlimited".to_owned(),
            rate => format!("--rate {rate}"),
        };
        return format!("weir grant {who} --limit {limit} {numbers} --for {span}");
    }
    // Only the id names a share. By the client's name, the command would refill the limit for everyone if it
    // were run after the client has fallen back within its share.
    let is_share = usage.over_share.is_some();
    // A value that starts with a dash would be taken for a flag.
    let has_dash = order.key.iter().any(|value| value.starts_with('-'));
    match order.flag() {
        Some(who) if order.key.is_empty() && !is_share => {
            format!("weir reset {who} --limit {limit}")
        }
        _ if order.key.is_empty() || is_share || has_dash => {
            format!("weir reset --limit {limit} --key {}", shell_word(id))
        }
        _ => {
            let values: Vec<_> = order.key.iter().map(|value| shell_word(value)).collect();
            format!("weir reset --limit {limit} --key {}", values.join(" "))
        }
    }
}
