//! The part of `explain` that lists the limits which a request meets.

use super::report::Explanation;
use super::step::{Step, describe_skip};
use crate::cli::check::limits_in_order;
use crate::policy::{Attempt, Disposition, Limit, Login, MatchContext, Pipeline, Policy, Skip};
use crate::request::Invalid;

/// Why one of the route's limits is not asked at all. `is_met` says whether the pipeline has it.
fn skip_reason(
    pipeline: &Pipeline<'_>,
    limit: &Limit,
    is_met: bool,
    attempts: Option<&[Attempt]>,
) -> Option<&'static str> {
    let is_known = false;
    match (limit.budget, attempts) {
        (Some(budget), Some(_)) if budget.is_for_known_clients() => {
            Some("only for a client that has logged in before")
        }
        (Some(budget), Some(attempts)) if budget.applies(!attempts.is_empty(), is_known) => None,
        (Some(_), _) => Some("not for this request"),
        (None, _) if is_met => None,
        (None, _) => Some(match pipeline.disposition {
            Disposition::Preflight => "not for a preflight",
            Disposition::Unauthenticated | Disposition::NeedsSignIn(_) => {
                "not for a request that gets 401"
            }
            Disposition::Unmetered(_) => "not for a request that gets 403",
            Disposition::TooLarge(_) => "not for a request that gets 413",
            Disposition::Ordinary | Disposition::Denied(_) => describe_skip(Skip::OutOfScope),
        }),
    }
}

impl Explanation {
    /// `logins` are those that the request is an attempt at, each with the accounts that it names.
    pub(super) fn note_limits(
        &mut self,
        policy: &Policy,
        pipeline: &Pipeline<'_>,
        context: &MatchContext<'_>,
        logins: &[(&Login, Vec<Attempt>)],
    ) -> Result<(), Invalid> {
        let met = pipeline.limits();
        let mut indexes: Vec<usize> = limits_in_order(policy, pipeline.found.route)
            .map(|(index, _)| index)
            .collect();
        let of_aliases: Vec<usize> = met
            .iter()
            .copied()
            .filter(|index| !indexes.contains(index))
            .collect();
        indexes.extend(of_aliases);
        for index in indexes {
            let limit = &policy.limits[index];
            let login = logins
                .iter()
                .find(|(login, _)| login.budgets.contains(&index));
            let attempts = login.map(|(_, attempts)| &attempts[..]);
            if let Some(skip_reason) = skip_reason(pipeline, limit, met.contains(&index), attempts)
            {
                self.limits.push(Step::skipped(limit, skip_reason));
                continue;
            }
            // It has a line for each allowance that some alias or account draws on.
            let mut contexts = Vec::new();
            for alias in pipeline.route_aliases() {
                if policy.routes[alias.found.route]
                    .limits()
                    .any(|own| own == index)
                    && alias.admits_rule(&limit.scope)
                {
                    contexts.push(policy.context(
                        &pipeline.view(alias, &context.request),
                        context.identity,
                        alias.found,
                    ));
                }
            }
            contexts.extend(
                attempts
                    .iter()
                    .copied()
                    .flatten()
                    .filter(|_| limit.budget.is_some())
                    .map(|attempt| MatchContext {
                        attempt: Some(attempt),
                        ..*context
                    }),
            );
            if contexts.is_empty() {
                contexts.push(*context);
            }
            let mut steps = contexts
                .iter()
                .map(|context| Step::new(policy, pipeline, index, context, self.wall))
                .collect::<Result<Vec<_>, _>>()?;
            if steps.iter().any(|step| step.applies) {
                steps.retain(|step| step.applies);
            }
            steps.dedup_by(|one, other| one.key == other.key);
            self.limits.extend(steps);
        }
        Ok(())
    }
}
