//! The promise of `challenge: always`: a stranger is turned away before anything is done for it.

use super::Audit;
use crate::engine::tests::Step;
use crate::engine::tests::simulation::request::{Path, Visit};
use crate::engine::tests::simulation::setup::Metering;
use crate::engine::{Refusal, Verdict};

impl Audit {
    /// Checks the first step of a stranger's request. Nothing is booked, so any charge shows in a later verdict.
    pub fn challenged(
        &mut self,
        visit: &Visit,
        step: &Step,
        verdicts: &[Verdict<'_>],
        has_met_service: bool,
    ) {
        assert_eq!(
            *step,
            Step::Refuse(Refusal::Stranger),
            "exact: a stranger gets past the challenge"
        );
        assert!(
            verdicts.is_empty() && !has_met_service,
            "cheapest first: a stranger meets a limit or the sign-on service before the challenge"
        );
        self.seen.insert(match visit.path {
            Path::File => "a challenge before a file",
            Path::Other if visit.setup.has_auth => "a challenge before a sign-in",
            Path::Dear if visit.setup.metering == Metering::Tokens => "a challenge before a model",
            _ => "a challenge",
        });
    }
}
