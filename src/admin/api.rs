//! The routes under `/v1/`, one for each command.

use std::time::Duration;

use http::Method;
use serde::Serialize;
use tracing::info;

use super::order::{self, from_body, from_query, one_client};
use super::shapes::{self, Order};
use super::standing::{self, show_block};
use super::{status, usage};
use crate::clock;
use crate::engine::{Engine, Usage};
use crate::gateway::Gateway;
use crate::limit::{Cause, Time};
use crate::policy::describe_numbers;
use crate::request::Invalid;
use crate::server::Client;
use crate::store::Unavailable;

const TOP_ROWS: usize = 20;
const LOCKOUT_ROWS: usize = 200;

/// `None` if there is no such command.
pub fn method(command: &[u8]) -> Option<Method> {
    match command {
        b"status" | b"top" | b"blocks" | b"why" | b"usage" | b"grants" | b"openapi.json" => {
            Some(Method::GET)
        }
        b"reload" | b"reset" | b"block" | b"unblock" | b"grant" | b"ungrant" => Some(Method::POST),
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
        "block" => json(&standing::block(engine, from_body(client).await?).await?),
        "unblock" => json(&standing::unblock(engine, &from_body(client).await?).await?),
        "grant" => json(&standing::grant(engine, from_body(client).await?).await?),
        "ungrant" => json(&standing::ungrant(engine, &from_body(client).await?).await?),
        "grants" => json(&standing::grants(engine, now)),
        "usage" => json(&usage::usage(engine, from_query(client.head().query())?).await?),
        _ => Ok(include_str!("openapi.json").to_owned()),
    }
}

fn json(answer: &impl Serialize) -> Result<String, Invalid> {
    serde_json::to_string(answer).map_err(|error| Invalid::new(500, error.to_string()))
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
    order::limit(engine, order)?;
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

async fn blocks(engine: &Engine, now: Time) -> shapes::Blocks {
    let lockouts = engine
        .lockouts(LOCKOUT_ROWS, now)
        .await
        .into_iter()
        .map(|usage| show_usage(usage, now))
        .collect();
    shapes::Blocks {
        blocks: standing::blocks(engine, now),
        lockouts,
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
