//! The commands that make, lift and list blocks and grants.

use ipnet::IpNet;
use serde_json::json;
use tracing::info;

use super::arguments;
use super::arguments::bad;
use super::json_types;
use super::json_types::Order;
use crate::clock;
use crate::engine::{Engine, Who};
use crate::gateway::Gateway;
use crate::history::{EventType, quoted};
use crate::limit::{Quota, Time};
use crate::policy::{Numbers, describe_numbers};
use crate::request::{Invalid, parse_network};
use crate::store::{Blocked, ClientRule};

fn too_many() -> Invalid {
    Invalid::new(
        409,
        "there are 10,000 blocks and grants; deny a list of addresses, or give keys numbers, in the config instead",
    )
}

pub async fn block(
    gateway: &Gateway,
    engine: &Engine,
    order: Order,
) -> Result<json_types::Block, Invalid> {
    let who = arguments::who(&order, &["for", "reason"])?;
    arguments::must_exist(engine, &who)?;
    let span = arguments::span(&order, "a block")?;
    let block = show_block(
        engine
            .block(&who, span, order.reason, clock::now())
            .ok_or_else(too_many)?,
    );
    info!(
        "blocked {:?} until {}: {:?}",
        block.who,
        block.until,
        block.reason.as_deref().unwrap_or("no reason given")
    );
    let reason = block
        .reason
        .as_deref()
        .map(|reason| format!(": {}", quoted(reason)));
    let text = format!(
        "{} is blocked until {}{}.",
        quoted(&block.who),
        block.until,
        reason.unwrap_or_default()
    );
    let details = json!({ "who": block.who, "until": block.until, "reason": block.reason });
    gateway.report(None, EventType::Block, text, details);
    publish(engine).await;
    let warning = arguments::typo_warning(engine, &who);
    Ok(json_types::Block { warning, ..block })
}

pub async fn unblock(
    gateway: &Gateway,
    engine: &Engine,
    order: &Order,
) -> Result<json_types::Block, Invalid> {
    let (who, now) = (arguments::who(order, &[])?, clock::now());
    let Some(block) = engine.unblock(&who, now) else {
        let wider = wider_block(engine, &who, now)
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
    let wider = wider_block(engine, &who, now).map(|wider| wider.who);
    let warning = wider
        .as_ref()
        .map(|wider| format!("it is still blocked, under the block of {wider}"));
    let rest = wider
        .as_ref()
        .map(|wider| format!(", but it is still under the block of {}", quoted(wider)));
    let text = format!(
        "The block of {} is lifted{}.",
        quoted(&block.who),
        rest.unwrap_or_default()
    );
    let details = json!({ "who": block.who, "still_blocked_by": wider });
    gateway.report(None, EventType::Unblock, text, details);
    publish(engine).await;
    Ok(json_types::Block {
        warning,
        ..show_block(block)
    })
}

/// The block of a network or a tenant that keeps out a client which has no block of its own.
fn wider_block(engine: &Engine, who: &Who, now: Time) -> Option<ClientRule> {
    match who {
        Who::Ip(network) => covering(engine, *network, now).into_iter().next(),
        _ => engine.block_against(who, now),
    }
}

/// The blocks that cover all of `network`, the narrowest first.
fn covering(engine: &Engine, network: IpNet, now: Time) -> Vec<ClientRule> {
    let wider = std::iter::successors(Some(network), IpNet::supernet);
    let blocks = &engine.state.memory.blocks;
    wider
        .filter_map(|network| blocks.find(Blocked::Network(network), now))
        .collect()
}

pub fn blocks_covering(
    engine: &Engine,
    network: &str,
    now: Time,
) -> Result<Vec<json_types::Block>, Invalid> {
    let network = parse_network(network.trim())
        .ok_or_else(|| bad("`covering` is not an address or a network"))?;
    Ok(covering(engine, network, now)
        .into_iter()
        .map(show_block)
        .collect())
}

pub async fn grant(engine: &Engine, order: Order) -> Result<json_types::Grant, Invalid> {
    let who = arguments::one_client(
        engine,
        &order,
        &["limit", "for", "reason", "rate", "concurrency", "unlimited"],
    )?;
    let index = arguments::limit(engine, &order)?.ok_or_else(|| bad("a grant needs `limit`"))?;
    let limit = &engine.policy.limits[index];
    let span = arguments::span(&order, "a grant")?;
    let name = &limit.name;
    let is_concurrency = limit.quota().is_concurrency();
    if is_concurrency && order.rate.is_some() {
        return Err(bad(format!(
            "`{name}` counts requests at once, so a grant in it takes `concurrency` or `unlimited`"
        )));
    }
    if !is_concurrency && order.concurrency.is_some() {
        return Err(bad(format!(
            "`{name}` has a rate, so a grant in it takes `rate` or `unlimited`"
        )));
    }
    let amounts = [
        order.rate,
        order.concurrency.map(|slots| slots.to_string()),
        order.unlimited.then(|| "unlimited".to_owned()),
    ];
    let Ok([amount]) = <[String; 1]>::try_from(amounts.into_iter().flatten().collect::<Vec<_>>())
    else {
        return Err(bad(
            "give exactly one of `rate`, `concurrency` and `unlimited`",
        ));
    };
    let quota = limit
        .quota_for(&Numbers {
            amount,
            burst: None,
        })
        .map_err(bad)?;
    let record = engine.grant(&who, limit, quota, span, order.reason, clock::now());
    let grant = record.and_then(show_grant).ok_or_else(too_many)?;
    info!(
        "granted {:?} {} in {:?} until {}: {:?}",
        grant.who,
        grant.numbers,
        grant.limit,
        grant.until,
        grant.reason.as_deref().unwrap_or("no reason given")
    );
    publish(engine).await;
    Ok(grant)
}

pub async fn ungrant(engine: &Engine, order: &Order) -> Result<json_types::Grants, Invalid> {
    let who = arguments::who(order, &["limit"])?;
    let ended = engine.ungrant(&who, order.limit.as_deref(), clock::now());
    if ended.is_empty() {
        return Err(Invalid::new(
            404,
            format!("{} has no such grant of its own", engine.describe(&who)),
        ));
    }
    info!("ended the grants of {:?}", engine.describe(&who));
    publish(engine).await;
    Ok(json_types::Grants {
        grants: ended.into_iter().filter_map(show_grant).collect(),
    })
}

pub fn grants(engine: &Engine, now: Time) -> json_types::Grants {
    let in_force = newest_first(engine)
        .into_iter()
        .filter(|record| record.grant_in_force(now).is_some());
    json_types::Grants {
        grants: in_force.filter_map(show_grant).collect(),
    }
}

pub fn blocks(engine: &Engine, now: Time) -> Vec<json_types::Block> {
    newest_first(engine)
        .into_iter()
        .filter(|block| block.blocks_at(now))
        .map(show_block)
        .collect()
}

fn newest_first(engine: &Engine) -> Vec<ClientRule> {
    let mut records = engine.state.memory.blocks.records();
    records.sort_by_key(|record| std::cmp::Reverse(record.stamp));
    records
}

/// If Redis is down, the change goes out when it is back.
async fn publish(engine: &Engine) {
    let _ = engine.sync(clock::now()).await;
}

pub fn show_block(block: ClientRule) -> json_types::Block {
    json_types::Block {
        who: block.who,
        reason: block.reason,
        until: clock::format(clock::wall(Time::from_micros(block.until)), 0),
        warning: None,
    }
}

fn show_grant(record: ClientRule) -> Option<json_types::Grant> {
    let grant = record.effect.grant()?.clone();
    let numbers = grant
        .numbers
        .and_then(Quota::from_numbers)
        .map_or("unlimited".to_owned(), |quota| describe_numbers(&quota));
    let json_types::Block {
        who, reason, until, ..
    } = show_block(record);
    Some(json_types::Grant {
        who,
        limit: grant.limit,
        numbers,
        reason,
        until,
    })
}
