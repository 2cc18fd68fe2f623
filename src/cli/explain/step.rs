//! What one limit would make of the request.

use serde::Serialize;

use crate::admin::json_types::Usage;
use crate::cli::check::{describe_behaviour, describe_limit};
use crate::clock;
use crate::limit::Time;
use crate::policy::{
    Limit, MatchContext, Operation, Pipeline, Policy, Skip, Value, describe_numbers, show_digest,
};
use crate::request::Invalid;

#[derive(Default, Serialize)]
pub struct Step {
    pub name: String,
    pub applies: bool,
    pub key: Option<String>,
    pub numbers: Option<String>,
    pub units: Option<u64>,
    /// Set if the limit is fair.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fair: Option<Share>,
    /// With `--live`, the allowance as the running gateway has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<Usage>,
    /// The allowance, as `why` takes it for a key.
    #[serde(skip)]
    pub values: Vec<String>,
    /// Whether the address decides whose allowance or share it is.
    #[serde(skip)]
    pub is_by_address: bool,
    #[serde(skip)]
    pub words: String,
}

/// As whom a request shares a limit.
#[derive(Serialize)]
pub struct Share {
    pub client: String,
    pub weight: u64,
}

pub fn describe_skip(skip: Skip) -> &'static str {
    match skip {
        Skip::Unlimited => "unlimited for this client",
        Skip::OutOfScope => "its conditions leave this request out",
        Skip::LacksKey => "skipped, since the request lacks its key",
        Skip::Unreadable => "skipped, since it is in shadow and cannot read the request",
    }
}

impl Step {
    pub fn new(
        policy: &Policy,
        pipeline: &Pipeline<'_>,
        index: usize,
        context: &MatchContext<'_>,
        wall: Time,
    ) -> Result<Step, Invalid> {
        let limit = &policy.limits[index];
        let draw = match policy.draw(index, context)? {
            Ok(draw) => draw,
            Err(skip) => return Ok(Step::skipped(limit, describe_skip(skip))),
        };
        let tier = &limit.tiers[policy.tier(index, context.identity)];
        let stated = context
            .identity
            .listed()
            .and_then(|key| key.stated.iter().find(|(name, _)| *name == limit.name));
        let quota = &match stated.map(|(_, numbers)| limit.quota_for(numbers)) {
            Some(Ok(None)) => return Ok(Step::skipped(limit, describe_skip(Skip::Unlimited))),
            Some(Ok(Some(own))) => own,
            Some(Err(_)) | None => tier.quota.unwrap_or(*limit.quota()),
        };
        let mut units = limit.unit.of(pipeline
            .meter(&context.request, context.identity)
            .estimate());
        let mut words = vec![describe_limit(limit, quota, pipeline.route)];
        if !tier.name.is_empty() {
            words.push(tier.name.clone());
        }
        if pipeline.llm().is_some() && limit.unit != crate::policy::Unit::Requests {
            units = units.min(quota.capacity);
            words.push(match pipeline.operation {
                Some(Operation::Free) => "this call is free".to_owned(),
                _ => format!("this request holds {units}"),
            });
        }
        let ends = policy.window_ends(
            limit,
            quota,
            &draw.subject,
            |keys| keys.billing_day(context.identity).into(),
            wall,
        );
        if ends[0] > 0 {
            words.push(format!(
                "its window turns at {}",
                clock::format(Time::from_secs(u64::from(ends[0])), 0)
            ));
        }
        if draw.lacks_key {
            words.push("by address, since the request lacks the key".to_owned());
        }
        words.extend(draw.others.iter().map(|other| format!("also for {other}")));
        words.extend(describe_behaviour(limit));
        let sharer = (limit.fair.as_ref()).map(|fair| fair.client(context, &policy.client_ip));
        let fair = limit
            .fair
            .as_ref()
            .zip(sharer.as_ref())
            .map(|(fair, client)| Share {
                client: client.to_string(),
                weight: fair.weight(context.identity),
            });
        if let Some(Share { client, weight }) = &fair {
            words.push(format!(
                "this request shares as {client}, with weight {weight}"
            ));
        }
        // A digest that may name a person depends on a secret, which only the gateway may have.
        let is_private = draw
            .subject
            .0
            .iter()
            .any(|value| matches!(value, Value::Text(crate::policy::Kind::Account, _)));
        let values = if is_private {
            draw.subject.0.iter().map(Value::to_string).collect()
        } else {
            vec![show_digest(
                draw.subject.digest(&crate::policy::Secret::new("")),
            )]
        };
        let is_by_address = matches!(
            sharer.as_ref().unwrap_or(&draw.subject).0[..],
            [Value::Network(_)]
        );
        Ok(Step {
            live: None,
            values,
            is_by_address,
            name: limit.name.clone(),
            applies: true,
            key: Some(draw.subject.to_string()),
            numbers: Some(describe_numbers(quota)),
            units: Some(units),
            fair,
            words: words.join("; "),
        })
    }

    pub fn skipped(limit: &Limit, why: &str) -> Step {
        Step {
            name: limit.name.clone(),
            words: why.to_owned(),
            ..Step::default()
        }
    }
}
