//! Reads a command's arguments, and checks the client that they name.

use serde::de::DeserializeOwned;

use super::json_types::Order;
use crate::engine::{Engine, Who};
use crate::policy::{ApiKey, Credential};
use crate::request::{Invalid, carried, parse_network, query_pairs};
use crate::server::Downstream;
use crate::units::parse_duration;

/// The longest name or reason, in bytes.
const MAX_TEXT: usize = 512;

pub fn bad(detail: impl Into<String>) -> Invalid {
    Invalid::new(400, detail)
}

pub fn from_query<T: DeserializeOwned>(query: &[u8]) -> Result<T, Invalid> {
    let (keys, others): (Vec<_>, Vec<_>) = query_pairs(query).partition(|(name, _)| name == "key");
    let mut fields: serde_json::Map<_, _> = others
        .into_iter()
        .map(|(name, value)| (name, value.into()))
        .collect();
    if !keys.is_empty() {
        fields.insert(
            "key".to_owned(),
            keys.into_iter().map(|(_, value)| value).collect(),
        );
    }
    serde_json::from_value(serde_json::Value::Object(fields))
        .map_err(|error| bad(error.to_string()))
}

pub async fn from_body(client: &mut Downstream) -> Result<Order, Invalid> {
    let body = client.read_whole().await?;
    serde_json::from_slice(&body)
        .map_err(|error| bad(format!("the body must be a JSON object: {error}")))
}

/// Refuses the options that are not among `takes`.
pub fn check_options(order: &Order, takes: &[&str]) -> Result<(), Invalid> {
    let options = [
        ("key", !order.key.is_empty()),
        ("plan", order.plan.is_some()),
        ("units", order.units.is_some()),
        ("limit", order.limit.is_some()),
        ("for", order.span.is_some()),
        ("reason", order.reason.is_some()),
        ("rate", order.rate.is_some()),
        ("concurrency", order.concurrency.is_some()),
        ("unlimited", order.unlimited),
    ];
    if let Some((name, _)) = options
        .iter()
        .find(|(name, is_given)| *is_given && !takes.contains(name))
    {
        return Err(bad(format!("this command takes no `{name}`")));
    }
    Ok(())
}

/// Also refuses the options that are not among `takes`.
pub fn who(order: &Order, takes: &[&str]) -> Result<Who, Invalid> {
    check_options(order, takes)?;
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
pub fn must_exist(engine: &Engine, who: &Who) -> Result<(), Invalid> {
    let keys = engine.policy.api_keys.as_ref();
    let has_service = keys.is_some_and(|keys| keys.verify.is_some());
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
        Who::ApiKey(_) | Who::Tenant(_) if has_service => return Ok(()),
        // A program can give the decision API any tenant or user.
        Who::Tenant(_) | Who::User(_) if engine.policy.api_route.is_some() => return Ok(()),
        Who::ApiKey(id) if !is_key(id) => {
            "no API key has this id; give the id from the config, or without a list the `sha256:…` from the access log, not the key"
        }
        Who::Tenant(id)
            if !from_tokens
                && !keys.is_some_and(|keys| keys.keys.iter().any(|key| key.tenant == *id)) =>
        {
            "no API key has this tenant"
        }
        Who::User(_) if engine.policy.jwt.is_none() && engine.policy.auth.is_empty() => {
            "there are no users, since the config has neither `jwt` nor `auth`"
        }
        _ => return Ok(()),
    };
    Err(Invalid::new(404, missing))
}

/// A warning for a key or a tenant that may be mistyped. With a key service, Weir cannot be sure.
pub fn typo_warning(engine: &Engine, who: &Who) -> Option<String> {
    let keys = engine.policy.api_keys.as_ref()?;
    keys.verify.as_ref()?;
    let is_meant = |key: &ApiKey| match who {
        Who::ApiKey(id) => key.id == *id,
        Who::Tenant(id) => key.tenant == *id,
        Who::Ip(_) | Who::User(_) | Who::Account(_) => true,
    };
    let is_seen = keys.keys.iter().any(is_meant) || engine.state.verified.find(is_meant).is_some();
    (!is_seen && matches!(who, Who::ApiKey(_) | Who::Tenant(_))).then(|| {
        "this instance has not seen a key with this id or tenant; check the spelling, and give the id, not the key"
            .to_owned()
    })
}

/// As [`who`], for the commands that work on one client's counts.
pub fn one_client(engine: &Engine, order: &Order, takes: &[&str]) -> Result<Who, Invalid> {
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

/// The index of the limit that the command names, if it names one.
pub fn limit(engine: &Engine, order: &Order) -> Result<Option<usize>, Invalid> {
    let find = |name: &String| {
        let index = engine.policy.limit_index(name);
        index.ok_or_else(|| Invalid::new(404, format!("no limit is named {name:?}")))
    };
    order.limit.as_ref().map(find).transpose()
}

/// `what` is the order, in an error.
pub fn span(order: &Order, what: &str) -> Result<std::time::Duration, Invalid> {
    let text = order
        .span
        .as_deref()
        .ok_or_else(|| bad(format!("{what} needs `for`")))?;
    parse_duration(text).map_err(|help| bad(format!("`for` is not a duration: {help}")))
}
