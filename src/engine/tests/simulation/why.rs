//! The promise that `why` tells the truth.

use std::net::IpAddr;

use crate::engine::{Engine, Question, Verdict, Who};
use crate::limit::{Cause, Time};
use crate::policy::{Part, Placement};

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
        if !is_current
            || !verdict.refuses()
            || verdict.limit.fair.is_some()
            || verdict.limit.placement == Placement::Leased
        {
            continue;
        }
        let question = Question {
            limit: Some(verdict.index),
            subjects: Some(vec![(verdict.subject, String::new())]),
            ..Question::default()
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

/// Whether `why --ip` shows a limit as refusing that every request from there meets.
pub async fn foresees_a_refusal(engine: &Engine, ip: IpAddr, now: Time) -> bool {
    let question = Question {
        who: Some(Who::Ip(ip.into())),
        ..Question::default()
    };
    engine.why(&question, 1, now).await.iter().any(|usage| {
        let limit = usage.limit;
        let meets_all = matches!(limit.key.parts[..], [] | [Part::Ip]) && limit.budget.is_none();
        meets_all
            && !limit.shadow
            && limit.placement != Placement::Leased
            && matches!(usage.reading.refused, Some(Cause::Used | Cause::Locked))
    })
}
