//! Reads `limits`.

use std::time::Duration;

use super::conditions::{self, Owner};
use super::keywords::{AlgorithmWord, Mode, StoreError};
use super::yaml_entry::{Entry, Fields};
use super::{limit_keys, metering, schema};
use crate::limit::{Algorithm, Lockout, MAX_COUNT, Quota};
use crate::policy::{
    Calendar, Key, Limit, Missing, OnStoreError, Statuses, StoreKind, Tier, Unit, Wait,
};
use crate::units::{parse_count, parse_rate, parse_statuses};

const MAX_LIMITS: usize = 10_000;

/// A limit, with the place that declares it.
pub struct DeclaredLimit<'a> {
    pub limit: Limit,
    /// The limit's map, or for a login's budget the login's.
    pub fields: Fields<'a>,
    /// The algorithm that its plans and keys' own numbers use too.
    pub algorithm: Option<Algorithm>,
    /// The routes to which it is narrowed.
    pub routes: Option<Vec<String>>,
}

pub fn read<'a>(file: &Fields<'a>) -> Vec<DeclaredLimit<'a>> {
    let Some(section) = file.get("limits") else {
        return Vec::new();
    };
    let pairs = section.pairs();
    if pairs.len() > MAX_LIMITS {
        return section
            .error(format!("there are more than {MAX_LIMITS} limits"), "")
            .unwrap_or_default();
    }
    pairs
        .into_iter()
        .filter_map(|(name, entry)| limit(name.name(), entry, file))
        .collect()
}

fn limit<'a>(
    name: Option<String>,
    entry: Entry<'a>,
    file: &Fields<'a>,
) -> Option<DeclaredLimit<'a>> {
    let fields = entry.fields(&schema::LIMIT)?;
    let algorithm = match fields.word("algorithm") {
        _ if fields.get("concurrency").is_some() && fields.get("rate").is_none() => {
            Some(Algorithm::Concurrency)
        }
        Some(AlgorithmWord::TokenBucket) => Some(Algorithm::TokenBucket),
        Some(AlgorithmWord::SlidingWindow) => Some(Algorithm::SlidingWindow),
        Some(AlgorithmWord::SlidingLog) => Some(Algorithm::SlidingLog),
        Some(AlgorithmWord::FixedWindow) => Some(Algorithm::FixedWindow),
        None => fields.get("calendar").map(|_| Algorithm::FixedWindow),
    };
    if algorithm == Some(Algorithm::Concurrency) {
        fields.forbid(&["algorithm", "count_if", "lockout"], "with `concurrency`");
    }
    if fields.get("wait").is_none() {
        fields.forbid(&["queue"], "without `wait`");
    }
    // Stand-ins for what is wrong let the other fields, and references to this limit, still be
    // checked.
    let stand_in = Quota::new(
        algorithm.unwrap_or(Algorithm::TokenBucket),
        MAX_COUNT,
        Duration::from_secs(1),
        MAX_COUNT,
    );
    let quota = numbers(&fields, algorithm).or(stand_in.ok())?;
    let parts = fields.get("key").map(limit_keys::parts).unwrap_or_default();
    let key = Key {
        parts,
        fold: fields.get("fold").and_then(limit_keys::fold),
    };
    let queue = fields.count("queue", 1, 10_000).unwrap_or(100) as usize;
    let mut limit = Limit::new(name?, key, quota, StoreKind::Local);
    limit.unit = fields.word("unit").unwrap_or(Unit::Requests);
    if let Some(entry) = fields.get("calendar") {
        limit.calendar = metering::calendar(entry);
        if !Calendar::suits(&quota) && quota.count != MAX_COUNT {
            entry.reject(
                "a calendar works only with a fixed window of a day, a week or a month",
                "write a rate such as `1000/day`, and remove any `algorithm` other than `fixed_window`",
            );
        }
    }
    limit.scope = conditions::scope(&fields, Owner::Limit);
    limit.missing = fields.word("missing").unwrap_or(Missing::Ip);
    limit.wait = fields
        .get("wait")
        .and_then(Entry::duration)
        .map(|up_to| Wait { up_to, queue });
    limit.fair = fields.get("fair").and_then(limit_keys::fair);
    limit.warn_at = fields.get("warn_at").and_then(percentage);
    limit.count_if = fields
        .section("count_if", &schema::COUNT_IF)
        .and_then(|test| test.get("status"))
        .map(statuses);
    limit.lockout = fields.get("lockout").and_then(lockout);
    limit.max_keys = fields
        .count("max_keys", 1, 1_000_000_000)
        .map_or(limit.max_keys, |max| max as usize);
    for (plan, entry) in fields.pairs("plans") {
        if let (Some(plan), Some(quota)) = (plan.label(), tier(entry, algorithm)) {
            limit.plans.insert(plan.clone(), limit.tiers.len());
            limit.tiers.push(Tier {
                name: format!("plan {plan}"),
                quota,
            });
        }
    }
    read_enforcement(&mut limit, &fields, algorithm, file);
    let routes = fields.get("routes").map(|routes| routes.each(Entry::text));
    Some(DeclaredLimit {
        limit,
        fields,
        algorithm,
        routes,
    })
}

/// Reads `mode`, `store` and `on_store_error`, which a login has too.
pub fn read_enforcement(
    limit: &mut Limit,
    fields: &Fields<'_>,
    algorithm: Option<Algorithm>,
    file: &Fields<'_>,
) {
    let has_redis = file.mentions("redis");
    limit.shadow = fields.word("mode") == Some(Mode::Shadow);
    let usual = if has_redis {
        StoreKind::Shared
    } else {
        StoreKind::Local
    };
    limit.placement = fields.word("store").unwrap_or(usual);
    if let Some(store) = fields.get("store") {
        let only_buckets = limit
            .tiers
            .iter()
            .flat_map(|tier| tier.quota)
            .all(|q| q.algorithm == Algorithm::TokenBucket);
        if limit.placement != StoreKind::Local && !has_redis {
            store.reject(
                "this store needs Redis",
                "add `redis: { url: redis://127.0.0.1:6379 }`, or write `local`",
            );
        } else if limit.placement == StoreKind::Leased && !only_buckets {
            store.reject("only a token bucket can be leased", "write `shared`");
        }
    }
    let Some(entry) = fields.get("on_store_error") else {
        return;
    };
    if limit.placement == StoreKind::Local {
        entry.warn(
            "`on_store_error` has no effect on a limit that is not in Redis",
            "",
        );
    }
    if entry.is_map() {
        let other = entry
            .fields(&schema::NUMBERS)
            .and_then(|other| numbers(&other, algorithm));
        limit.on_store_error = OnStoreError::Local(other);
        return;
    }
    limit.on_store_error = match entry.word() {
        Some(StoreError::Open) => OnStoreError::Open,
        Some(StoreError::Closed) => OnStoreError::Closed,
        Some(StoreError::Local) | None => OnStoreError::Local(None),
    };
}

/// A plan's or a key's numbers: a map, a bare rate or slot count, or `unlimited`, which is
/// `Some(None)`.
pub fn tier(entry: Entry<'_>, algorithm: Option<Algorithm>) -> Option<Option<Quota>> {
    if entry.is_one_of(&["unlimited"]) {
        Some(None)
    } else if entry.is_map() {
        numbers(&entry.fields(&schema::NUMBERS)?, algorithm).map(Some)
    } else {
        quota(entry, None, algorithm).map(Some)
    }
}

/// Reads `rate` and `burst`, or `concurrency`.
fn numbers(fields: &Fields<'_>, algorithm: Option<Algorithm>) -> Option<Quota> {
    let (wanted, other) = match algorithm {
        Some(Algorithm::Concurrency) => ("concurrency", "rate"),
        _ => ("rate", "concurrency"),
    };
    if let Some(entry) = fields.get(other) {
        return entry.error(
            "a limit has a `rate` or a `concurrency`, not both",
            "declare two limits",
        );
    }
    match fields.get(wanted) {
        Some(entry) => quota(entry, fields.get("burst"), algorithm),
        None if fields.mentions(wanted) || fields.mentions(other) => None,
        None => fields.entry.error(
            format!("this needs `{wanted}`"),
            "write `rate: 100/min` or `concurrency: 10`",
        ),
    }
}

/// With no `algorithm`, a month is a calendar window and any other period a token bucket.
pub fn quota(
    entry: Entry<'_>,
    burst: Option<Entry<'_>>,
    algorithm: Option<Algorithm>,
) -> Option<Quota> {
    let capacity = burst.and_then(|burst| burst.count(1, MAX_COUNT));
    let made = if algorithm == Some(Algorithm::Concurrency) {
        Quota::concurrency(entry.count(1, 1_000_000_000)?)
    } else {
        let rate = entry.parse("a rate", parse_rate)?;
        match (rate.period, algorithm) {
            (None, None | Some(Algorithm::FixedWindow)) => Quota::calendar_month(rate.count),
            (None, _) => {
                return entry.error(
                    "`/month` is a fixed calendar window",
                    "for another algorithm, write `/30d`",
                );
            }
            (Some(period), None | Some(Algorithm::TokenBucket)) => {
                Quota::token_bucket(rate.count, period, capacity.unwrap_or(rate.count))
            }
            (Some(period), Some(algorithm)) => {
                Quota::new(algorithm, rate.count, period, rate.count)
            }
        }
    };
    let quota = made.map_or_else(|error| entry.error(error.to_string(), ""), Some)?;
    if let Some(burst) = burst.filter(|_| quota.algorithm != Algorithm::TokenBucket) {
        burst.reject("only a token bucket has a `burst`", "remove `burst`");
    }
    if quota.algorithm == Algorithm::TokenBucket && quota.period() >= Duration::from_secs(86_400) {
        entry.warn(
            format!(
                "a token bucket starts full and refills, so one period can admit {}",
                quota.capacity + quota.count
            ),
            "for a hard quota, write `algorithm: fixed_window` or `algorithm: sliding_window`",
        );
    }
    Some(quota)
}

fn percentage(entry: Entry<'_>) -> Option<u64> {
    entry.parse("a percentage", |text| {
        let percent = text
            .strip_suffix('%')
            .and_then(|number| parse_count(number.trim()));
        percent
            .filter(|percent| (1..=100).contains(percent))
            .ok_or("write it as `80%`")
    })
}

pub fn statuses(entry: Entry<'_>) -> Statuses {
    Statuses(entry.each(|item| item.parse("a status", parse_statuses)))
}

/// A map, a bare term, or `off`.
pub fn lockout(entry: Entry<'_>) -> Option<Lockout> {
    if entry.is_off() {
        return None;
    }
    let fields = entry.fields_if_map(&schema::LOCKOUT);
    let term = fields
        .map_or(Some(entry), |fields| fields.get("for"))?
        .duration()?;
    let Some(max) = fields.and_then(|fields| fields.get("max")) else {
        return Some(Lockout {
            term,
            max: term.max(Duration::from_secs(86_400)),
        });
    };
    match max.duration()? {
        longest if longest < term => max.error(
            "`max` is shorter than `for`",
            "make `max` at least as long as `for`",
        ),
        max => Some(Lockout { term, max }),
    }
}
