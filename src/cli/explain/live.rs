//! `explain --live`: what the running gateway's counts make of the request.

use super::report::Explanation;
use crate::admin::json_types::{Order, Usage};
use crate::cli::Failure;
use crate::cli::admin_client::Options;
use crate::cli::why_and_reset::{state, unblock_command};
use crate::text::grouped;

/// Adds each allowance's use to its step, and the response that they come to.
pub fn add_counts(explanation: &mut Explanation, options: &Options) -> Result<(), Failure> {
    let gateway = options.connect()?;
    let Explanation {
        client,
        api_key,
        user,
        accounts,
        plan,
        ..
    } = &*explanation;
    let by_address = Order {
        ip: Some(client.clone()),
        ..Order::default()
    };
    let mut clients = Vec::new();
    clients.extend(api_key.clone().map(|id| Order {
        api_key: Some(id),
        ..Order::default()
    }));
    clients.extend(user.clone().map(|id| Order {
        user: Some(id),
        ..Order::default()
    }));
    clients.extend(accounts.iter().map(|account| Order {
        account: Some(account.name.clone()),
        ..Order::default()
    }));
    clients.push(by_address.clone());
    let plan = plan.clone();

    let mut lifts = Vec::new();
    let mut refusal = None;
    for client in &clients {
        if let Some(block) = gateway.why(client)?.block {
            lifts.push(unblock_command(&block));
            refusal = Some((
                403,
                format!("{} is blocked until {}", block.who, block.until),
            ));
        }
    }
    let mut longest = 0;
    for step in explanation.limits.iter_mut().filter(|step| step.applies) {
        let who = if step.is_by_address {
            &by_address
        } else {
            &clients[0]
        };
        let question = Order {
            limit: Some(step.name.clone()),
            key: step.values.clone(),
            plan: plan.clone(),
            units: step.units.map(|units| units.to_string()),
            ..who.clone()
        };
        // With `any`, the values can mean several allowances.
        let usages = gateway.why(&question)?.limits;
        let Some(usage) = usages.into_iter().max_by_key(|usage| usage.used) else {
            continue;
        };
        step.words = format!(
            "{}; {} used of {}; {}",
            state(&usage),
            grouped(usage.used),
            usage.numbers,
            step.words
        );
        if let Usage {
            retry_after_ms: Some(wait),
            lift: Some(lift),
            ..
        } = &usage
        {
            lifts.push(lift.clone());
            if *wait >= longest && refusal.as_ref().is_none_or(|(status, _)| *status == 429) {
                longest = *wait;
                refusal = Some((429, format!("`{}` is {}", usage.limit, state(&usage))));
            }
        }
        step.live = Some(usage);
    }
    if let Some((status, detail)) = refusal {
        explanation.status = Some(status);
        explanation.detail = Some(detail);
    }
    explanation.lifts = lifts
        .into_iter()
        .map(|lift| lift + &options.flags())
        .collect();
    Ok(())
}
