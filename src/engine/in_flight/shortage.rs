//! Remembers when an upstream has had too few slots, and how many strangers it has refused.

use serde::{Deserialize, Serialize};

use crate::engine::shortage::Shortage;

/// The weight of the latest request in the moving average of refusals.
const GAIN: f64 = 1.0 / 64.0;

/// An upstream's latest shortage. It is a part of the upgrade handover.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SlotShortage {
    #[serde(flatten)]
    pub times: Shortage,
    /// A moving average of the part of strangers' requests that were refused, from 0 to 1.
    strangers_refused: f64,
}

impl SlotShortage {
    pub fn note_stranger(&mut self, is_refused: bool) {
        self.strangers_refused += GAIN * (f64::from(is_refused) - self.strangers_refused);
    }

    /// The percentage of strangers' recent requests that were refused.
    pub fn percent_refused(&self) -> u8 {
        (100.0 * self.strangers_refused).round() as u8
    }

    /// Whether any stranger has been refused, so that classes of visitors are in use.
    pub fn has_refused_strangers(&self) -> bool {
        self.strangers_refused > 0.0
    }
}
