//! Each limit's decision on a request.

use std::cmp::Reverse;
use std::time::Duration;

use super::Refusal;
use crate::limit::{Cause, Quota, Reading};
use crate::policy::{Limit, LimitText};
use crate::store::CellId;

/// The wait that is given when only the end of other requests can make room.
pub(super) const UNKNOWN_WAIT: Duration = Duration::from_secs(1);

/// One limit's decision on a request, with the numbers for response headers and logs.
#[derive(Clone, Copy)]
pub struct Verdict<'e> {
    /// The index of the limit in the policy.
    pub index: usize,
    pub limit: &'e Limit,
    /// The numbers that applied to the request. `wording` describes them to clients.
    pub quota: &'e Quota,
    pub wording: &'e LimitText,
    /// The digest of the subject whose allowance was charged.
    pub subject: u64,
    pub(super) cell: CellId,
    pub units: u64,
    pub reading: Reading,
}

/// A request's verdicts, in the order of its charges. Limits in stages that did not run have none.
#[derive(Clone, Default)]
pub struct Verdicts<'e>(pub(super) Vec<Verdict<'e>>);

impl Verdict<'_> {
    /// Whether the limit refuses the request, and is not in shadow mode.
    pub fn refuses(&self) -> bool {
        self.reading.refused.is_some() && !self.limit.shadow
    }

    /// Whether the limit is in shadow mode, and would otherwise refuse the request.
    pub fn refuses_in_shadow(&self) -> bool {
        self.reading.refused.is_some() && self.limit.shadow
    }

    /// Whether the limit refuses the request so that lighter clients can be served.
    pub fn is_over_share(&self) -> bool {
        self.limit.fair.is_some()
            && matches!(self.reading.refused, Some(Cause::Share | Cause::Queued))
    }

    /// The units that are spent or held, as far as the reading shows them.
    pub fn used(&self) -> u64 {
        self.quota.capacity.saturating_sub(self.reading.remaining)
    }

    /// Whether use has reached `warn_at`.
    pub fn warns(&self) -> bool {
        let Some(percent) = self.limit.warn_at else {
            return false;
        };
        self.reading.refused.is_none() && self.used() * 100 >= percent * self.quota.capacity
    }

    /// The wait to report with a refusal. It is one second if it cannot be known, and `None` if no wait will
    /// help.
    pub fn retry_after(&self) -> Option<Duration> {
        let after = self.reading.after;
        match self.reading.refused {
            Some(Cause::Never) => None,
            Some(Cause::Held) => Some(UNKNOWN_WAIT),
            Some(Cause::Share) if self.quota.is_concurrency() => Some(UNKNOWN_WAIT),
            Some(Cause::Queued) if after.is_zero() => Some(UNKNOWN_WAIT),
            _ if after == Duration::MAX => None,
            _ => Some(after),
        }
    }
}

impl<'e> Verdicts<'e> {
    pub fn iter(&self) -> std::slice::Iter<'_, Verdict<'e>> {
        self.0.iter()
    }

    /// The verdicts that refuse the request.
    pub fn refusing(&self) -> impl Iterator<Item = &Verdict<'e>> + Clone {
        self.iter().filter(|verdict| verdict.refuses())
    }

    /// Of the limits that refuse, the one with the longest wait. The first in the pipeline wins a
    /// tie.
    pub fn decisive(&self) -> Option<&Verdict<'e>> {
        self.refusing()
            .min_by_key(|verdict| Reverse(verdict.retry_after().unwrap_or(Duration::MAX)))
    }

    /// The 429 refusal for these verdicts, with the longest of their waits.
    pub(super) fn refusal(&self) -> Refusal {
        Refusal::Limited {
            retry_after: self.decisive().and_then(Verdict::retry_after),
        }
    }
}
