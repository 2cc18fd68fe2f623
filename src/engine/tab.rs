//! Adds requests to the usage of whoever has sent them.

use super::State;
use crate::limit::Time;
use crate::policy::{Amounts, Gauge, Identity};
use crate::store::usage::Totals;

/// A long answer whose use is still being read. It borrows nothing.
pub(super) struct Tab {
    pub gauge: Box<Gauge>,
    pub payers: [Option<String>; 3],
}

/// A key counts only if it is listed, since a client can make up any number of others.
pub fn payers<'a>(identity: &'a Identity<'_>) -> [Option<&'a str>; 3] {
    [
        identity.listed().map(|key| key.id.as_str()),
        identity.tenant(),
        identity.user(),
    ]
}

impl State {
    pub(super) fn count_use(&self, payers: [Option<&str>; 3], used: Amounts, now: Time) {
        self.usage.add(
            payers,
            Totals([1, 0, used.cost, used.input, used.output]),
            self.memory.wall(now),
        );
    }

    pub(super) fn count_refusal(&self, payers: [Option<&str>; 3], now: Time) {
        self.usage
            .add(payers, Totals([0, 1, 0, 0, 0]), self.memory.wall(now));
    }
}
