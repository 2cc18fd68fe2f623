//! Compares what became of a request with what its step expects, and reports a difference.

use std::time::Duration;

use crate::cli::explain;
use crate::config::{
    Config, Diagnostic, Diagnostics, Expectation, PolicyTest, TestRequest, TestStep,
};
use crate::engine::{DecisionInfo, Refusal, Verdict};
use crate::limit::{Time, micros};
use crate::policy::{Policy, describe_duration, describe_numbers};
use crate::proxy::is_challenge_due;
use crate::request::Request;
use crate::telemetry::Outcome;
use crate::telemetry::log::has_colour;
use crate::text::{grouped, printable, roughly, row, table};

/// A request that the engine has admitted or refused.
pub struct Decision<'a> {
    pub request: Request<'a>,
    pub message: &'a TestRequest,
    /// Its number within its step, from 1.
    pub number: u64,
    pub info: &'a DecisionInfo<'a>,
    /// The status of its response if it is admitted, or else its refusal.
    pub result: Result<u16, &'a Refusal>,
    pub arrived: Time,
    pub decided: Time,
}

impl Decision<'_> {
    fn outcome(&self, policy: &Policy) -> Outcome {
        match self.result {
            Ok(_) if self.info.was_delayed => Outcome::Delayed,
            Ok(_) => Outcome::Allowed,
            Err(refusal) if is_challenge_due(policy, &self.request.head, self.info, refusal) => {
                Outcome::Challenged
            }
            Err(refusal) => Outcome::of(refusal),
        }
    }

    fn status(&self, outcome: Outcome) -> u16 {
        match outcome {
            Outcome::Challenged => 429,
            _ => self.result.unwrap_or_else(Refusal::status),
        }
    }

    /// The `Retry-After` of a refusal by limits, in whole seconds and without `retry_jitter`.
    fn retry_after(&self) -> Option<Duration> {
        let Err(Refusal::Limited { retry_after }) = self.result else {
            return None;
        };
        let seconds = micros((*retry_after)?).div_ceil(1_000_000);
        Some(Duration::from_secs(seconds.max(1)))
    }

    /// The names of the limits that have refused it.
    fn refused_by(&self, outcome: Outcome) -> Vec<&str> {
        let refusing = self
            .info
            .verdicts
            .refusing()
            .filter(|_| outcome.is_refusal());
        refusing
            .map(|verdict| verdict.limit.name.as_str())
            .collect()
    }

    /// What became of it, as in ``refused by `per-key` ``.
    fn describe(&self, outcome: Outcome) -> String {
        let word = outcome.word();
        match (self.result, &self.refused_by(outcome)[..]) {
            (Ok(_), _) if self.decided > self.arrived => {
                format!(
                    "{word} by {}",
                    describe_duration(self.decided.since(self.arrived))
                )
            }
            (Ok(_), _) => word.to_owned(),
            (Err(refusal), []) => format!("{word}: {}", refusal.detail().unwrap_or_default()),
            (Err(_), limits) => format!("{word} by `{}`", limits.join("` and `")),
        }
    }

    /// The first part of `expect` that does not hold: what was expected, and what the request did instead.
    fn difference(&self, expect: &Expectation, policy: &Policy) -> Option<(String, String)> {
        let outcome = self.outcome(policy);
        let was = || format!("was {}", self.describe(outcome));
        // The challenge is one form of a refusal.
        let is_outcome =
            |word| word == outcome.word() || (word == "refused" && outcome.is_refusal());
        if let Some(word) = expect
            .outcome
            .map(<&str>::from)
            .filter(|word| !is_outcome(*word))
        {
            return Some((format!("`{word}`"), was()));
        }
        if let Some(limit) = &expect.refused_by
            && !self.refused_by(outcome).contains(&limit.as_str())
        {
            return Some((format!("a refusal by `{limit}`"), was()));
        }
        let status = self.status(outcome);
        if let Some(wanted) = expect.status.filter(|wanted| *wanted != status) {
            return Some((
                format!("status {wanted}"),
                format!("got {status}, and {}", was()),
            ));
        }
        let route = self
            .info
            .route
            .map(|found| &policy.routes[found.route].name);
        if let Some(wanted) = expect
            .route
            .as_ref()
            .filter(|wanted| Some(*wanted) != route)
        {
            let took = route.map_or("took no route".to_owned(), |name| format!("took `{name}`"));
            return Some((format!("the route `{wanted}`"), took));
        }
        let mut in_shadow = self
            .info
            .verdicts
            .iter()
            .filter(|verdict| verdict.refuses_in_shadow());
        if let Some(limit) = &expect.shadow
            && !in_shadow.any(|verdict| verdict.limit.name == *limit)
        {
            let instead = format!("{} with no such refusal", was());
            return Some((format!("a refusal in shadow by `{limit}`"), instead));
        }
        let wait = self.retry_after();
        let wanted = expect.retry_after.filter(|wanted| Some(*wanted) != wait)?;
        let told = wait.map_or_else(
            || format!("got none, and {}", was()),
            |wait| format!("got {}", describe_duration(wait)),
        );
        Some((
            format!("a `Retry-After` of {}", describe_duration(wanted)),
            told,
        ))
    }
}

/// Checks a decision against its step. The error is the report for the operator.
pub fn check(
    decision: &Decision<'_>,
    step: &TestStep,
    test: &PolicyTest,
    config: &Config,
) -> Result<(), String> {
    let Some((expected, instead)) = decision.difference(&step.expect, &config.policy) else {
        return Ok(());
    };
    let which = match step.repeat {
        1 => "the request".to_owned(),
        all => format!("request {} of {}", grouped(decision.number), grouped(all)),
    };
    let Decision { message, info, .. } = decision;
    let mut report = at_step(step, format!("expected {expected}, but {which} {instead}")) + "\n";
    report += &explain::for_test(config, message, &info.identity, decision.decided);
    if info.verdicts.iter().next().is_some() {
        let moment = match decision.decided.since(test.start) {
            Duration::ZERO => "at the start of the test".to_owned(),
            elapsed => format!("{} into the test", describe_duration(elapsed)),
        };
        let rows = table("  ", info.verdicts.iter().map(describe_verdict));
        report += &format!("\ncounts when it was decided, {moment}:\n{rows}");
    }
    Err(report)
}

/// An error with the step's line.
pub fn at_step(step: &TestStep, message: String) -> String {
    let diagnostic = Diagnostic {
        place: Some(step.place.clone()),
        ..Diagnostic::error(printable(&message))
    };
    Diagnostics(vec![diagnostic]).render(has_colour(&std::io::stdout())) + "\n"
}

fn describe_verdict(verdict: &Verdict<'_>) -> Vec<String> {
    let refuses = if verdict.limit.shadow {
        "would refuse"
    } else {
        "refuses"
    };
    let state = match (verdict.reading.refused, verdict.retry_after()) {
        (None, _) => "admits".to_owned(),
        (Some(_), None) => format!("{refuses} for ever"),
        (Some(_), Some(wait)) => format!("{refuses} for {}", roughly(wait)),
    };
    let left = format!("{} left", grouped(verdict.reading.remaining));
    row![
        verdict.limit.name,
        describe_numbers(verdict.quota),
        left,
        state
    ]
}
