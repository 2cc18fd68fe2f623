//! The promise that `why` tells the truth.

use std::net::IpAddr;

use super::audit::Audit;
use super::credentials::Holder;
use super::request::Visit;
use super::rule::{Key, Store, Tier};

use crate::engine::{AllowanceQuery, Engine, Usage, Verdict, Who};
use crate::limit::{Cause, Time};
use crate::policy::{Part, StoreKind};

/// Each allowance that has just refused for its use is shown as refusing, for as long.
pub async fn explains(engine: &Engine, verdicts: &[Verdict<'_>], now: Time) {
    for verdict in verdicts
        .iter()
        .filter(|verdict| matches!(verdict.reading.refused, Some(Cause::Used | Cause::Locked)))
    {
        // A request that has waited through a reload was judged by the config of its arrival.
        let is_current = engine
            .policy
            .limits
            .get(verdict.index)
            .is_some_and(|limit| std::ptr::eq(limit, verdict.limit));
        // A digest alone does not say which plan a key has. `foresee` covers those.
        let is_by_identity = matches!(
            verdict.limit.key.parts[..],
            [Part::ApiKey | Part::Tenant | Part::User]
        );
        if !is_current
            || is_by_identity
            || !verdict.refuses()
            || verdict.limit.fair.is_some()
            || verdict.limit.placement == StoreKind::Leased
        {
            continue;
        }
        let question = AllowanceQuery {
            limit: Some(verdict.index),
            subjects: Some(vec![(verdict.subject, String::new())]),
            ..AllowanceQuery::default()
        };
        let usages = engine.why(&question, verdict.units, now).await;
        let (said, got) = (usages[0].reading, verdict.reading);
        assert_eq!(
            (said.refused, said.after),
            (got.refused, got.after),
            "`why` on {}",
            verdict.limit.name
        );
    }
}

/// What `why` says of the visit's allowance in the rule at `index`, when it is asked by the address, the key
/// or the user. `None` if the allowance is not the client's own.
async fn ask<'e>(engine: &'e Engine, visit: &Visit, index: usize, now: Time) -> Option<Usage<'e>> {
    let rule = &visit.setup.rules[index];
    let who = match visit.holder {
        _ if !rule.is_personal() => return None,
        _ if rule.key == Key::Ip => visit.who(rule),
        Holder::Token(_) => visit.holder.name(Key::User),
        Holder::Key(_) | Holder::Nobody => visit.holder.name(Key::Api),
    };
    let question = AllowanceQuery {
        who,
        ..AllowanceQuery::default()
    };
    let usages = engine.why(&question, visit.units(rule), now).await;
    let usage = usages
        .into_iter()
        .find(|usage| usage.limit.name == rule.name);
    Some(usage.unwrap_or_else(|| panic!("`why` does not find {}", rule.name)))
}

/// The use that `why` shows is the ledger's, whatever reloads, plans and grants have done to the numbers.
pub async fn shows_true_use(engine: &Engine, audit: &mut Audit, visit: &Visit) {
    for index in visit.rules() {
        let rule = &visit.setup.rules[index];
        // The ledger knows neither the batches that are out, nor the requests that no store counts.
        if matches!(rule.store, Store::Leased(_))
            || audit.tier(visit, index) == Some(Tier::Unlimited)
        {
            continue;
        }
        let Some(usage) = ask(engine, visit, index, audit.now).await else {
            continue;
        };
        assert_eq!(
            usage.used,
            audit.used(visit, index),
            "`why` on the use of {}",
            rule.name
        );
        if usage.used > usage.quota.capacity {
            audit.seen.insert("use beyond the allowance in `why`");
        }
    }
}

/// What `why` says of the visit's own allowances.
pub async fn foresee<'e>(engine: &'e Engine, audit: &Audit, visit: &Visit) -> Vec<Usage<'e>> {
    let mut foreseen = Vec::new();
    for index in visit.rules() {
        let rule = &visit.setup.rules[index];
        let Some(usage) = ask(engine, visit, index, audit.now).await else {
            continue;
        };
        assert_eq!(
            usage.is_unlimited,
            audit.tier(visit, index) == Some(Tier::Unlimited),
            "`why` on {}",
            rule.name
        );
        assert_eq!(
            usage.granted_until,
            audit.grant_of(visit, index).map(|grant| grant.until),
            "`why` on {}",
            rule.name
        );
        foreseen.push(usage);
    }
    foreseen
}

/// The request that followed has met the same allowances and numbers, with the same outcome.
pub fn has_foreseen(foreseen: &[Usage<'_>], verdicts: &[Verdict<'_>]) {
    for verdict in verdicts {
        let Some(usage) = foreseen
            .iter()
            .find(|usage| usage.limit.name == verdict.limit.name)
        else {
            continue;
        };
        assert_eq!(
            (usage.subject, usage.quota, usage.reading.refused.is_some()),
            (
                verdict.subject,
                verdict.quota,
                verdict.reading.refused.is_some()
            ),
            "`why` on {}",
            verdict.limit.name
        );
    }
}

/// Whether `why --ip` shows a limit as refusing that every request from there meets.
pub async fn foresees_a_refusal(engine: &Engine, ip: IpAddr, now: Time) -> bool {
    let question = AllowanceQuery {
        who: Some(Who::Ip(ip.into())),
        ..AllowanceQuery::default()
    };
    engine.why(&question, 1, now).await.iter().any(|usage| {
        let limit = usage.limit;
        let meets_all = matches!(limit.key.parts[..], [] | [Part::Ip])
            && limit.budget.is_none()
            && !limit.unit.is_tokens();
        meets_all
            && !limit.shadow
            && limit.placement != StoreKind::Leased
            && matches!(usage.reading.refused, Some(Cause::Used | Cause::Locked))
    })
}
