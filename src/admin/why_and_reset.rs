//! `why`, `reset` and the list of lockouts.

use std::time::Duration;

use tracing::info;

use super::arguments;
use super::arguments::bad;
use super::blocks_and_grants::show_block;
use super::json_types;
use super::json_types::Order;
use super::lift_advice;
use crate::clock;
use crate::engine::{AllowanceQuery, Engine, Usage, Who};
use crate::limit::{Cause, Time, micros};
use crate::policy::{
    Kind, Limit, Part, Subject, Value, describe_numbers, parse_digest, show_digest,
};
use crate::request::Invalid;
use crate::store::Unavailable;

const LOCKOUT_ROWS: usize = 200;

pub async fn why(engine: &Engine, order: &Order, now: Time) -> Result<json_types::Why, Invalid> {
    let question = question(engine, order, &["limit", "key", "plan", "units"])?;
    let units = order
        .units
        .as_deref()
        .map_or(Ok(1), str::parse)
        .map_err(|_| bad("`units` is not a whole number"))?;
    let usages = engine.why(&question, units, now).await;
    let who = question.who.as_ref();
    let last_refusal =
        who.and_then(|who| engine.last_refused(who, now))
            .and_then(|(at, limit, subject)| {
                let usage = usages
                    .iter()
                    .find(|usage| usage.limit.name == limit && usage.subject == subject)?;
                Some(json_types::LastRefusal {
                    at: clock::format(clock::wall(at), 0),
                    limit,
                    key: usage.key.clone(),
                })
            });
    let challenged = engine.policy.always_challenged_routes();
    Ok(json_types::Why {
        who: describe(engine, &question),
        block: who
            .and_then(|who| engine.block_against(who, now))
            .map(show_block),
        limits: usages.iter().map(|usage| show(usage, order, now)).collect(),
        store_error: engine.redis.as_ref().and_then(|redis| redis.outage()),
        last_refusal,
        short_upstreams: engine.state.in_flight.short_upstreams(now),
        challenged_routes: challenged.map(|route| route.name.clone()).collect(),
    })
}

pub async fn reset(engine: &Engine, order: &Order) -> Result<json_types::Reset, Invalid> {
    let question = question(engine, order, &["limit", "key"])?;
    let who = describe(engine, &question);
    let cleared = engine.reset(&question, clock::now()).await.map_err(|Unavailable| {
        info!("reset {who:?} on this instance only");
        Invalid::new(503, "Redis is down, so only this instance's counts were reset; repeat the reset when it is back")
    })?;
    info!("reset {who:?} in {:?}", cleared.limits);

    let afterwards = match question.subjects {
        Some(_) => question,
        None => AllowanceQuery {
            who: question.who,
            ..AllowanceQuery::default()
        },
    };
    let now = clock::now();
    let usages = engine.why(&afterwards, 1, now).await;
    let refusing = usages
        .iter()
        .filter(|usage| usage.reading.refused.is_some() && !usage.limit.shadow);
    Ok(json_types::Reset {
        who,
        limits: cleared.limits,
        shared: cleared.shared.into_iter().collect(),
        still_refusing: refusing.map(|usage| show(usage, order, now)).collect(),
    })
}

pub async fn lockouts(engine: &Engine, now: Time) -> Vec<json_types::Usage> {
    let usages = engine.lockouts(LOCKOUT_ROWS, now).await;
    usages
        .iter()
        .map(|usage| show(usage, &Order::default(), now))
        .collect()
}

fn question(engine: &Engine, order: &Order, takes: &[&str]) -> Result<AllowanceQuery, Invalid> {
    arguments::check_options(order, takes)?;
    let limit = arguments::limit(engine, order)?;
    let mut question = AllowanceQuery {
        limit,
        plan: order.plan.clone(),
        ..AllowanceQuery::default()
    };
    let is_named = order.flag().is_some();
    if is_named || (limit.is_none() && order.key.is_empty()) {
        question.who = Some(arguments::one_client(engine, order, takes)?);
    }
    if is_named && order.key.is_empty() {
        return Ok(question);
    }

    let limit = &engine.policy.limits[limit.ok_or_else(|| bad("`key` needs `limit`"))?];
    if let [id] = &order.key[..]
        && let Some((digest, share)) = parse_id(id)
    {
        let label = match share {
            Some(_) => "one client's share".to_owned(),
            None => id.clone(),
        };
        question.subjects = Some(vec![(digest, label)]);
        question.share = share;
        return Ok(question);
    }
    let subjects = subjects(engine, limit, &order.key)?;
    if let [only] = &subjects[..] {
        question.who = question.who.or_else(|| client_in(only));
    }
    let named = subjects.iter().map(|subject| {
        (
            subject.digest(&engine.secret),
            subject.label(&engine.secret),
        )
    });
    question.subjects = Some(named.collect());
    Ok(question)
}

/// A row's `id`: the allowance's digest, and then that of the client if it is over its fair share. So a reset
/// by the `id` clears what the row is about, and no more.
fn id_of(usage: &Usage<'_>) -> String {
    match usage.over_share {
        Some(client) => [usage.subject, client].map(show_digest).join("/"),
        None => show_digest(usage.subject),
    }
}

fn parse_id(id: &str) -> Option<(u64, Option<u64>)> {
    match id.split_once('/') {
        Some((allowance, client)) => Some((parse_digest(allowance)?, Some(parse_digest(client)?))),
        None => Some((parse_digest(id)?, None)),
    }
}

/// The allowances that `values` can mean. There are several if the key has an `any`.
fn subjects(
    engine: &Engine,
    limit: &Limit,
    values: &[String],
) -> Result<Vec<Subject<'static>>, Invalid> {
    let parts = &limit.key.parts;
    if values.len() != parts.len() {
        return Err(bad(format!(
            "`{}` counts by {}, so it takes {} as `key`, in that order",
            limit.name,
            limit.key,
            crate::text::counted(parts.len() as u64, "value")
        )));
    }
    let mut subjects: Vec<Subject<'static>> = Vec::new();
    for choice in 0..limit.key.leaves().count().max(1) {
        let is_chosen = |part: &Part, leaf: &Part| match part {
            Part::Any(choices) => choices.get(choice % choices.len()) == Some(leaf),
            _ => part == leaf,
        };
        let subject = limit.key.subject_from(|leaf| {
            let text = parts
                .iter()
                .position(|part| is_chosen(part, leaf))
                .map(|at| &values[at]);
            Ok(text.and_then(|text| leaf.spelled(text, &engine.policy.client_ip)))
        })?;
        subjects.extend(subject.filter(|new| subjects.iter().all(|known| known.0 != new.0)));
    }
    if subjects.is_empty() {
        return Err(bad(format!(
            "these values do not fit the key of `{}`, which is {}",
            limit.name, limit.key
        )));
    }
    Ok(subjects)
}

/// The client whose plan and grants govern an allowance.
fn client_in(subject: &Subject<'_>) -> Option<Who> {
    let named = subject.0.iter().find_map(|value| match value {
        Value::Text(Kind::ApiKey, _) => Some(Who::ApiKey(value.to_string())),
        Value::Text(Kind::Tenant, _) => Some(Who::Tenant(value.to_string())),
        Value::Text(Kind::User, _) => Some(Who::User(value.to_string())),
        Value::Text(Kind::Account, _) => Some(Who::Account(value.to_string())),
        _ => None,
    });
    named.or_else(|| {
        subject.0.iter().find_map(|value| match value {
            Value::Network(network) => Some(Who::Ip(network.addr().into())),
            Value::Text(..) => None,
        })
    })
}

fn describe(engine: &Engine, question: &AllowanceQuery) -> String {
    match (question.subjects.as_deref(), &question.who) {
        (Some([(_, label), ..]), _) => label.clone(),
        (_, Some(who)) => engine.describe(who),
        _ => String::new(),
    }
}

fn show(usage: &Usage<'_>, order: &Order, now: Time) -> json_types::Usage {
    let Usage {
        limit,
        quota,
        reading,
        ..
    } = *usage;
    let wait = |cause| {
        if cause == Cause::Held || quota.is_concurrency() {
            Duration::from_secs(1)
        } else {
            reading.after
        }
    };
    let id = id_of(usage);
    let cause = reading.refused.filter(|_| !limit.shadow);
    let grant = cause.and_then(|cause| lift_advice::grant(usage, cause, order));
    json_types::Usage {
        limit: limit.name.clone(),
        key: usage.key.clone(),
        numbers: if usage.is_unlimited {
            "unlimited".to_owned()
        } else {
            describe_numbers(quota)
        },
        granted_until: usage
            .granted_until
            .map(|until| clock::format(clock::wall(until), 0)),
        shadow: limit.shadow,
        used: usage.used,
        left: reading.remaining,
        fair_share: usage.over_share.is_some(),
        retry_after_ms: reading
            .refused
            .map(|cause| micros(wait(cause)).div_ceil(1_000)),
        locked_until: (reading.refused == Some(Cause::Locked))
            .then(|| clock::format(clock::wall(now + reading.after), 0)),
        lift: cause.map(|_| lift_advice::command(usage, grant.as_ref(), order, &id)),
        grant,
        id,
    }
}
