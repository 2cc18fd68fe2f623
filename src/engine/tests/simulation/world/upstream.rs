//! What happens at the upstream in a run: its replies, its streams, and the handover of its slots.

use super::{Live, World};
use crate::engine::Phase;
use crate::engine::tests::simulation::audit::Reply;
use crate::engine::tests::simulation::setup::Metering;

impl World<'_> {
    /// The request at `index` turns out to be a stream or a tunnel. Under `auto` it goes on without its slot.
    pub(super) fn stream(&mut self, index: usize) {
        let Live { visit, flight, .. } = &mut self.live[index];
        if let Some(Phase::Admitted(permit)) = &mut flight.phase {
            permit.release_adaptive_slot(self.audit.now);
            if visit.has_slot && self.audit.setup.has_auto() {
                self.audit.free_slot(visit);
                self.audit.seen.insert("a stream that frees its slot");
            }
            let number = visit.number;
            self.note(move || format!("#{number} is a stream"));
        }
    }

    /// Exports and imports what `auto` has learned, as an upgrade does. No slot and no waiter may be lost.
    pub(super) fn hand_over_capacity(&mut self) {
        let (in_flight, now) = (&self.engine.state.in_flight, self.audit.now);
        let counts = || {
            in_flight
                .report("app", now)
                .map(|report| (report.limit, report.in_flight, report.waiting))
        };
        let (before, learned) = (counts(), in_flight.export());
        assert!(
            learned.is_some() || !self.audit.setup.has_auto(),
            "`auto` passes nothing on"
        );
        if let Some(learned) = learned {
            in_flight.import(&learned, now);
            assert_eq!(counts(), before, "exact: a handover changes the slots");
            self.audit.seen.insert("a handover of `auto`");
            self.note(move || format!("{learned} is handed over"));
        }
    }

    pub(super) fn any_reply(&mut self) -> Reply {
        // A prompt of no tokens is taken for one that is not reported.
        let least = u64::from(self.audit.setup.metering == Metering::Tokens);
        let cost = self.random.bool().then(|| self.random.u64(least..6));
        match self.random.u8(..10) {
            0 => Reply::NeverSent,
            1 => Reply::HungUp,
            2 => Reply::Status(502, None),
            3..7 => Reply::Status(401, cost),
            _ => Reply::Status(200, cost),
        }
    }
}
