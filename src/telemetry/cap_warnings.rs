//! Tells the operator when a cap is reached.

use std::time::Duration;

use prometheus::{IntCounter, IntCounterVec};
use strum::VariantArray;
use tracing::warn;

use super::log::Throttle;
use crate::clock;
use crate::fair_cap::Cap;

const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

/// A counter and a throttle on warnings for each [`Cap`], in the order of its variants.
pub struct Caps(Vec<(IntCounter, Throttle)>);

impl Caps {
    pub(super) fn new(counters: &IntCounterVec) -> Caps {
        let one = |cap: &Cap| (counters.with_label_values(&[cap.word()]), Throttle::new());
        Caps(Cap::VARIANTS.iter().map(one).collect())
    }

    /// Counts one connection or request that is turned away, or has given way.
    pub fn reached(&self, cap: Cap) {
        let (counter, warnings) = &self.0[cap as usize];
        counter.inc();
        if warnings.allows(BETWEEN_WARNINGS, clock::now()) {
            warn!(
                "the cap on {} is reached, so whoever holds the most is turned away",
                cap.things()
            );
        }
    }

    /// The caps that have been reached since the process started, and how often.
    pub fn counts(&self) -> impl Iterator<Item = (Cap, u64)> {
        let counts = self.0.iter().map(|(counter, _)| counter.get());
        Cap::VARIANTS
            .iter()
            .copied()
            .zip(counts)
            .filter(|(_, count)| *count > 0)
    }
}
