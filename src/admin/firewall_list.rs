//! The list of addresses for a firewall.

use ipnet::IpNet;

use super::arguments::{self, bad};
use super::json_types::{Addresses, Order};
use crate::engine::Engine;
use crate::limit::Time;
use crate::policy::{Limit, Part, Value};
use crate::request::Invalid;
use crate::store::Blocked;

/// The blocked addresses and networks, and those that the limit in `order` has locked out.
pub async fn list(engine: &Engine, order: &Order, now: Time) -> Result<Addresses, Invalid> {
    let mut networks = Vec::new();
    if let Some(index) = arguments::limit(engine, order)? {
        check(&engine.policy.limits[index])?;
        networks = engine.locked_out_networks(index, now).await;
    }
    for rule in engine.state.memory.blocks.records() {
        match rule.target {
            Blocked::Network(network) if rule.blocks_at(now) => networks.push(network),
            _ => {}
        }
    }
    let show = |network| Value::Network(network).to_string();
    Ok(Addresses {
        addresses: without_overlaps(networks).into_iter().map(show).collect(),
    })
}

/// A firewall must not drop an address that Weir itself would serve.
fn check(limit: &Limit) -> Result<(), Invalid> {
    let Limit { name, key, .. } = limit;
    let may_be_address = |part: &Part| matches!(part, Part::Ip | Part::Network | Part::Visitor);
    if limit.lockout.is_none() {
        Err(bad(format!(
            "`{name}` has no `lockout`, so it locks nobody out"
        )))
    } else if limit.shadow {
        Err(bad(format!(
            "`{name}` is in shadow mode, so it locks nobody out"
        )))
    } else if key.parts.len() != 1 || !key.leaves().any(may_be_address) {
        Err(bad(format!(
            "`{name}` counts by {key}, so it does not lock out whole addresses"
        )))
    } else {
        Ok(())
    }
}

/// Sorts the networks, and leaves out those that lie within another. An nftables set takes no overlaps.
fn without_overlaps(mut networks: Vec<IpNet>) -> Vec<IpNet> {
    networks.sort_unstable_by_key(|network| (network.addr(), network.prefix_len()));
    networks.dedup_by(|later, earlier| earlier.contains(&*later));
    networks
}
