//! The promises of `auth`: the service is asked after the limits by address, and before all others.

use super::{Audit, Judged, Knowledge};
use crate::engine::tests::Step;
use crate::engine::tests::simulation::request::Visit;
use crate::engine::{Refusal, Verdict};

impl Audit {
    /// Checks and books a step in which the service was asked. It has one pass for the limits by address, and
    /// after a sign-in another for the rest.
    pub fn sign_in(
        &mut self,
        visit: &mut Visit,
        step: &Step,
        verdicts: &[Verdict<'_>],
        knowledge: Knowledge,
    ) {
        let (by_address, others): (Vec<_>, Vec<_>) = verdicts
            .iter()
            .copied()
            .partition(|verdict| verdict.limit.is_per_address());
        let judged = self.take_charges(visit, &Step::Forward, &by_address, knowledge);
        assert!(
            !judged.iter().any(Judged::refuses),
            "cheapest first: it asks the service"
        );
        self.charge_address(visit, &judged);
        visit.has_met_service = true;
        assert_eq!(
            matches!(step, Step::Refuse(Refusal::NotSignedIn(_))),
            !visit.has_session,
            "exact: the service decides who signs in"
        );
        if visit.has_session {
            self.seen.insert("a sign-in");
            self.pass(visit, step, &others, knowledge);
        } else {
            assert!(
                others.is_empty(),
                "only the address pays for a failed sign-in"
            );
            self.seen.insert("a failed sign-in");
            self.not_forwarded(visit, Some(403));
        }
    }
}
