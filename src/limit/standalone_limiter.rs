//! A limiter for one client, for programs that use Weir as a library.

use std::time::Duration;

use super::{Ask, Cause, Cell, Quota, Time};

/// One client's use of a [`Quota`]. It starts with the whole allowance.
#[derive(Clone, Debug)]
pub struct Limiter {
    quota: Quota,
    cell: Cell,
}

/// The response of [`Limiter::take`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// The units were spent.
    Admit {
        /// Whole units that could still be taken at this moment.
        remaining: u64,
    },
    /// Nothing was spent.
    Later {
        /// The shortest wait after which the same units fit, if nothing else is taken meanwhile.
        after: Duration,
    },
    /// Nothing was spent, and no wait will help: the units exceed the burst, or the window's count.
    Never,
}

impl Limiter {
    /// A limiter with nothing used.
    pub fn new(quota: Quota) -> Limiter {
        Limiter {
            quota,
            cell: Cell::default(),
        }
    }

    /// Spends `units` if all of them fit at `now`. Zero units always fit, which reads what remains.
    pub fn take(&mut self, units: u64, now: Time) -> Verdict {
        self.cell.advance(&self.quota, now);
        match self.cell.refusal(
            &self.quota,
            &Ask {
                units,
                ..Ask::default()
            },
            now,
        ) {
            Some(refusal) if refusal.refused == Some(Cause::Never) => Verdict::Never,
            Some(refusal) => Verdict::Later {
                after: refusal.after,
            },
            None => {
                self.cell.meter.spend(&self.quota, units);
                Verdict::Admit {
                    remaining: self.cell.remaining(&self.quota),
                }
            }
        }
    }
}
