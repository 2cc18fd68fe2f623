//! The routes under `/v1/`, one for each command.

use std::time::Duration;

use http::Method;
use serde::Serialize;
use tracing::info;

use super::shapes::{self, Order};
use super::status;
use crate::clock;
use crate::engine::{Engine, Usage, Who};
use crate::gateway::Gateway;
use crate::limit::{Cause, Time};
use crate::policy::{Credential, describe_numbers};
use crate::request::{Invalid, carried, parse_network, query_pairs};
use crate::server::Client;
use crate::store::{Block, Unavailable};
use crate::units::parse_duration;

const TOP_ROWS: usize = 20;
const LOCKOUT_ROWS: usize = 200;
/// Of a name or a reason, in bytes.
const MAX_TEXT: usize = 512;

/// `None` if there is no such command.
pub fn method(command: &[u8]) -> Option<Method> {
    match command {
        b"status" | b"top" | b"blocks" | b"why" | b"openapi.json" => Some(Method::GET),
        b"reload" | b"reset" | b"block" | b"unblock" => Some(Method::POST),
        _ => None,
    }
}

pub async fn run(gateway: &Gateway, command: &str, client: &mut Client) -> Result<String, Invalid> {
    let method =
        method(command.as_bytes()).ok_or_else(|| Invalid::new(404, "there is no such command"))?;
    if client.request().method != method {
        return Err(Invalid::new(405, format!("use {method}")));
    }
    let snapshot = gateway.snapshot();
    let engine = &snapshot.proxy.engine;
    let now = clock::now();
    match command {
        "status" => json(&status::status(gateway)),
        "top" => json(&gateway.process.telemetry.top.report(TOP_ROWS, now)),
        "blocks" => json(&blocks(engine, now).await),
        "why" => json(&why(engine, &from_query(client.head().query())?, now).await?),
        "reload" => json(&status::reloaded(
            &gateway.reload().await,
            &gateway.snapshot(),
        )),
        "reset" => json(&reset(engine, &from_body(client).await?).await?),
        "block" => json(&block(engine, from_body(client).await?).await?),
        "unblock" => json(&unblock(engine, &from_body(client).await?).await?),
        _ => Ok(include_str!("openapi.json").to_owned()),
    }
}

fn json(answer: &impl Serialize) -> Result<String, Invalid> {
    serde_json::to_string(answer).map_err(|error| Invalid::new(500, error.to_string()))
}

fn bad(detail: impl Into<String>) -> Invalid {
    Invalid::new(400, detail)
}

fn from_query(query: &[u8]) -> Result<Order, Invalid> {
    let fields = query_pairs(query)
        .map(|(name, value)| (name, value.into()))
        .collect();
    serde_json::from_value(serde_json::Value::Object(fields))
        .map_err(|error| bad(error.to_string()))
}

async fn from_body(client: &mut Client) -> Result<Order, Invalid> {
    let body = client.read_whole().await?;
    serde_json::from_slice(&body)
        .map_err(|error| bad(format!("the body must be a JSON object: {error}")))
}

/// Also refuses those of `limit`, `for` and `reason` that are not among `takes`.
fn who(order: &Order, takes: &[&str]) -> Result<Who, Invalid> {
    let options = [
        ("limit", &order.limit),
        ("for", &order.span),
        ("reason", &order.reason),
    ];
    if let Some((name, _)) = options
        .iter()
        .find(|(name, value)| value.is_some() && !takes.contains(name))
    {
        return Err(bad(format!("this command takes no `{name}`")));
    }
    let names = [
        &order.ip,
        &order.api_key,
        &order.tenant,
        &order.user,
        &order.account,
    ];
    let [name] = names.into_iter().flatten().collect::<Vec<_>>()[..] else {
        return Err(bad(
            "name the client by exactly one of `ip`, `api_key`, `tenant`, `user` and `account`",
        ));
    };
    if name.trim().is_empty()
        || name.len() > MAX_TEXT
        || order
            .reason
            .as_ref()
            .is_some_and(|reason| reason.len() > MAX_TEXT)
    {
        return Err(bad(format!(
            "a name or a reason has from 1 to {MAX_TEXT} bytes"
        )));
    }
    Ok(match names.map(Option::is_some) {
        [true, ..] => {
            let network =
                parse_network(name.trim()).ok_or_else(|| bad("`ip` is not an address"))?;
            let is_one = network.prefix_len() == network.max_prefix_len();
            Who::Ip(if is_one {
                carried(network.addr()).into()
            } else {
                network
            })
        }
        [_, true, ..] => Who::ApiKey(name.clone()),
        [_, _, true, ..] => Who::Tenant(name.clone()),
        [.., true, _] => Who::User(name.clone()),
        _ => Who::Account(name.clone()),
    })
}

/// Catches a slip that would otherwise report nothing used, or block nobody. The name is not
/// repeated, since it may be the key itself.
fn must_exist(engine: &Engine, who: &Who) -> Result<(), Invalid> {
    let keys = engine.policy.api_keys.as_ref();
    let from_tokens = engine
        .policy
        .jwt
        .as_ref()
        .is_some_and(|jwt| jwt.tenant_claim.is_some());
    let is_key = |id: &String| match keys.map(|keys| keys.by_id(id)) {
        Some(Credential::Unlisted(id)) => id.starts_with("sha256:"),
        found => matches!(found, Some(Credential::Listed(_))),
    };
    let missing = match who {
        Who::ApiKey(id) if !is_key(id) => {
            "no API key has this id; give the id from the config, or without a list the `sha256:…` from the access log, not the key"
        }
        Who::Tenant(id)
            if !from_tokens
                && !keys.is_some_and(|keys| keys.keys.iter().any(|key| key.tenant == *id)) =>
        {
            "no API key has this tenant"
        }
        Who::User(_) if engine.policy.jwt.is_none() => {
            "there are no users, since the config has no `jwt`"
        }
        _ => return Ok(()),
    };
    Err(Invalid::new(404, missing))
}

/// As [`who`], for the commands that work on one client's counts.
fn one_client(engine: &Engine, order: &Order, takes: &[&str]) -> Result<Who, Invalid> {
    match who(order, takes)? {
        Who::Ip(network)
            if !engine
                .policy
                .client_ip
                .client(network.addr())
                .contains(&network) =>
        {
            Err(bad(
                "`ip` must be one client's address; only a block takes a whole network",
            ))
        }
        who => must_exist(engine, &who).map(|()| who),
    }
}

async fn why(engine: &Engine, order: &Order, now: Time) -> Result<shapes::Why, Invalid> {
    let who = one_client(engine, order, &[])?;
    Ok(shapes::Why {
        who: engine.describe(&who),
        block: engine.block_against(&who, now).map(show_block),
        limits: engine
            .why(&who, now)
            .await
            .into_iter()
            .map(|usage| show_usage(usage, now))
            .collect(),
        store_error: engine.redis.as_ref().and_then(|redis| redis.outage()),
    })
}

async fn reset(engine: &Engine, order: &Order) -> Result<shapes::Reset, Invalid> {
    let who = one_client(engine, order, &["limit"])?;
    if let Some(name) = order.limit.as_ref().filter(|name| {
        engine
            .policy
            .limits
            .iter()
            .all(|limit| limit.name != **name)
    }) {
        return Err(Invalid::new(404, format!("no limit is named {name:?}")));
    }
    let outcome = engine
        .reset(&who, order.limit.as_deref(), clock::now())
        .await;
    let who = engine.describe(&who);
    let limits = outcome.map_err(|Unavailable| {
        info!("reset {who:?} on this instance only");
        Invalid::new(503, "Redis is down, so only this instance's counts were reset; repeat the reset when it is back")
    })?;
    info!("reset {who:?} in {limits:?}");
    Ok(shapes::Reset { who, limits })
}

async fn block(engine: &Engine, order: Order) -> Result<shapes::Block, Invalid> {
    let who = who(&order, &["for", "reason"])?;
    must_exist(engine, &who)?;
    let span: Duration = parse_duration(
        order
            .span
            .as_deref()
            .ok_or_else(|| bad("a block needs `for`"))?,
    )
    .map_err(|help| bad(format!("`for` is not a duration: {help}")))?;
    let block = engine.block(&who, span, order.reason, clock::now());
    let block = show_block(block.ok_or_else(|| {
        Invalid::new(
            409,
            "there are 10,000 blocks; deny a list of addresses in the config instead",
        )
    })?);
    info!(
        "blocked {:?} until {}: {:?}",
        block.who,
        block.until,
        block.reason.as_deref().unwrap_or("no reason given")
    );
    publish(engine).await;
    Ok(block)
}

async fn unblock(engine: &Engine, order: &Order) -> Result<shapes::Block, Invalid> {
    let (who, now) = (who(order, &[])?, clock::now());
    let Some(block) = engine.unblock(&who, now) else {
        let wider = engine
            .block_against(&who, now)
            .map(|block| format!("; it falls under the block of {}", block.who));
        return Err(Invalid::new(
            404,
            format!(
                "{} has no block of its own{}",
                engine.describe(&who),
                wider.unwrap_or_default()
            ),
        ));
    };
    info!("unblocked {:?}", block.who);
    publish(engine).await;
    Ok(show_block(block))
}

/// If Redis is down, the change goes out when it is back.
async fn publish(engine: &Engine) {
    let _ = engine.sync(clock::now()).await;
}

async fn blocks(engine: &Engine, now: Time) -> shapes::Blocks {
    let mut blocks = engine.state.memory.blocks.records();
    blocks.retain(|block| block.is_in_force(now));
    blocks.sort_by_key(|block| std::cmp::Reverse(block.stamp));
    let lockouts = engine
        .lockouts(LOCKOUT_ROWS, now)
        .await
        .into_iter()
        .map(|usage| show_usage(usage, now))
        .collect();
    shapes::Blocks {
        blocks: blocks.into_iter().map(show_block).collect(),
        lockouts,
    }
}

fn show_block(block: Block) -> shapes::Block {
    shapes::Block {
        who: block.who,
        reason: block.reason,
        until: clock::format(clock::wall(Time::from_micros(block.until)), 0),
    }
}

fn show_usage(
    Usage {
        limit,
        quota,
        key,
        used,
        reading,
        is_over_share,
    }: Usage<'_>,
    now: Time,
) -> shapes::Usage {
    let wait = |cause| {
        if cause == Cause::Held || quota.is_concurrency() {
            Duration::from_secs(1)
        } else {
            reading.after
        }
    };
    shapes::Usage {
        limit: limit.name.clone(),
        key,
        numbers: describe_numbers(quota),
        shadow: limit.shadow,
        used,
        left: reading.remaining,
        fair_share: is_over_share,
        retry_after_ms: reading
            .refused
            .map(|cause| crate::limit::micros(wait(cause)).div_ceil(1_000)),
        locked_until: (reading.refused == Some(Cause::Locked))
            .then(|| clock::format(clock::wall(now + reading.after), 0)),
    }
}
