//! The routes under `/v1/`, one for each command.

use super::arguments::{bad, from_body, from_query};
use super::json_types::{Blocks, BlocksQuery, TopQuery};
use super::{blocks_and_grants, firewall_list, history, status, usage, why_and_reset};
use crate::clock;
use crate::gateway::Gateway;
use crate::request::{Invalid, query_pairs};
use crate::server::Downstream;
use crate::telemetry::TopBy;
use http::Method;
use serde::Serialize;

const TOP_ROWS: usize = 20;

/// `None` if there is no such command.
pub fn method(command: &[u8]) -> Option<Method> {
    match command {
        b"status" | b"top" | b"blocks" | b"why" | b"usage" | b"grants" | b"events" | b"history"
        | b"addresses" | b"openapi.json" => Some(Method::GET),
        b"reload" | b"reset" | b"block" | b"unblock" | b"grant" | b"ungrant" => Some(Method::POST),
        _ => None,
    }
}

/// The JSON that a command responds with.
pub enum Json {
    Whole(String),
    Streamed(Box<usage::Rows>),
}

pub async fn run(
    gateway: &Gateway,
    command: &str,
    client: &mut Downstream,
) -> Result<Json, Invalid> {
    let method =
        method(command.as_bytes()).ok_or_else(|| Invalid::new(404, "there is no such command"))?;
    if client.request().method != method {
        return Err(Invalid::new(405, format!("use {method}")));
    }
    let snapshot = gateway.snapshot();
    let engine = &snapshot.proxy.engine;
    let now = clock::now();
    match command {
        "status" => {
            let mut status = status::status(gateway);
            if query_pairs(client.head().query()).any(|(name, _)| name == "probe") {
                status.upstreams = status::probed_upstreams(&snapshot).await;
            }
            json(&status)
        }
        "top" => {
            let by = top_by(&from_query(client.head().query())?)?;
            let span: history::Query = from_query(client.head().query())?;
            if span.since.is_some() || span.until.is_some() {
                return json(&history::top(gateway, span, by, TOP_ROWS).await?);
            }
            json(&gateway.process.telemetry.top.report(by, TOP_ROWS, now))
        }
        "events" => json(&history::events(gateway, from_query(client.head().query())?).await?),
        "history" => json(&history::chart(gateway, from_query(client.head().query())?).await?),
        "addresses" => {
            json(&firewall_list::list(engine, &from_query(client.head().query())?, now).await?)
        }
        "blocks" => {
            let BlocksQuery { covering } = from_query(client.head().query())?;
            json(&match covering {
                Some(network) => Blocks {
                    blocks: blocks_and_grants::blocks_covering(engine, &network, now)?,
                    lockouts: Vec::new(),
                },
                None => Blocks {
                    blocks: blocks_and_grants::blocks(engine, now),
                    lockouts: why_and_reset::lockouts(engine, now).await,
                },
            })
        }
        "why" => json(&why_and_reset::why(engine, &from_query(client.head().query())?, now).await?),
        "reload" => json(&status::reloaded(
            &gateway.reload().await,
            &gateway.snapshot(),
        )),
        "reset" => json(&why_and_reset::reset(engine, &from_body(client).await?).await?),
        "block" => {
            json(&blocks_and_grants::block(gateway, engine, from_body(client).await?).await?)
        }
        "unblock" => {
            json(&blocks_and_grants::unblock(gateway, engine, &from_body(client).await?).await?)
        }
        "grant" => json(&blocks_and_grants::grant(engine, from_body(client).await?).await?),
        "ungrant" => json(&blocks_and_grants::ungrant(engine, &from_body(client).await?).await?),
        "grants" => json(&blocks_and_grants::grants(engine, now)),
        "usage" => {
            let rows = usage::start(engine, from_query(client.head().query())?).await?;
            Ok(Json::Streamed(Box::new(rows)))
        }
        _ => Ok(Json::Whole(include_str!("openapi.json").to_owned())),
    }
}

fn json(response: &impl Serialize) -> Result<Json, Invalid> {
    serde_json::to_string(response)
        .map(Json::Whole)
        .map_err(|error| Invalid::new(500, error.to_string()))
}

fn top_by(query: &TopQuery) -> Result<Option<TopBy>, Invalid> {
    let unknown = |_| {
        bad(format!(
            "`by` is one of {}",
            <TopBy as strum::VariantNames>::VARIANTS.join(", ")
        ))
    };
    query
        .by
        .as_ref()
        .map(|by| by.replace('-', "_").parse().map_err(unknown))
        .transpose()
}
