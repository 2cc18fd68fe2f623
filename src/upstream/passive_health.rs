//! Whether a server is fit for requests, judging by how they have gone.
//!
//! ```text
//! working --failures in a row--> ejected --its term is over--> one request tries it --a response-->
//! working
//!                                   ^                                  |
//!                                   +----------- a failure ------------+
//! ```
//!
//! A server that refuses costs a trial nothing. One that is silent costs it a whole timeout, so its
//! term doubles, and its trials go to requests that can be sent again elsewhere.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use crate::fair_cap::ClientId;
use crate::limit::Time;

/// Requests in a row that get no response before a server that still accepts connections is ejected.
const EJECT_AFTER: u32 = 3;
/// Clients that leave early count as one silence when there are this many in a row.
const ABANDONED_PER_SILENCE: u32 = 5;
/// Responses of 502, 503 or 504 in a row before a server is ejected, and the clients that must have got
/// them. One client could otherwise eject servers with a request that always fails.
const ERRORS_TO_EJECT: u32 = 10;
const CLIENTS_TO_EJECT: usize = 3;
const FIRST_TERM: Duration = Duration::from_secs(2);
const LONGEST_TERM: Duration = Duration::from_secs(30);

/// How a server has failed a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The request could not be sent, and that showed at once.
    Refused,
    /// Connecting timed out.
    Unreachable,
    /// It closed the connection without a response.
    Dropped,
    /// It took the request and said nothing.
    Silent,
    /// It has responded to many requests in a row with 502, 503 or 504.
    Unavailable,
}

/// Whether a request can be sent again after a server has had it.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeatable {
    Yes,
    No,
}

#[derive(Default)]
pub(super) struct PassiveHealth {
    /// Failures in a row. Requests check only this number to tell that a server works.
    failures: AtomicU32,
    /// Requests in a row whose clients left early.
    abandoned: AtomicU32,
    /// Responses of 502, 503 or 504 in a row, and the first few clients that got them.
    errors: AtomicU32,
    clients_with_errors: Mutex<Vec<ClientId>>,
    ejection: Mutex<Option<Ejection>>,
}

struct Ejection {
    until: Time,
    term: Duration,
    fault: Fault,
}

impl PassiveHealth {
    pub fn failures(&self) -> u32 {
        self.failures.load(Relaxed)
    }

    /// Whether it has been ejected, and has not worked since.
    pub fn is_failing(&self) -> bool {
        self.failures() >= EJECT_AFTER
    }

    /// Whether a request may be a failing server's trial. If so, the next term begins.
    pub fn grants_trial(&self, repeatable: Repeatable, now: Time) -> bool {
        let mut ejection = self.ejection.lock();
        let Some(Ejection { until, term, fault }) = &mut *ejection else {
            return false;
        };
        // With no request that can be repeated, one that cannot must do in the end.
        let is_at_risk = *fault == Fault::Silent && repeatable == Repeatable::No;
        let due = if is_at_risk {
            *until + LONGEST_TERM
        } else {
            *until
        };
        if now < due {
            return false;
        }
        *term = match fault {
            Fault::Refused | Fault::Dropped | Fault::Unavailable => FIRST_TERM,
            Fault::Unreachable | Fault::Silent => LONGEST_TERM.min(*term * 2),
        };
        *until = now + *term;
        true
    }

    /// Returns whether this failure is the one that ejects a server that was working.
    pub fn failed(&self, fault: Fault, now: Time) -> bool {
        let weight = match fault {
            Fault::Refused | Fault::Unreachable | Fault::Unavailable => EJECT_AFTER,
            Fault::Dropped | Fault::Silent => 1,
        };
        let mut ejection = self.ejection.lock();
        let before = self.failures();
        // A server that still responds is a better last resort than one that does not, so it counts no higher.
        let failures = match fault {
            Fault::Unavailable => weight,
            _ => before.saturating_add(weight),
        };
        self.failures.store(failures, Relaxed);
        if !self.is_failing() {
            return false;
        }
        let term = ejection
            .as_ref()
            .map_or(FIRST_TERM, |ejection| ejection.term);
        *ejection = Some(Ejection {
            until: now + term,
            term,
            fault,
        });
        before < EJECT_AFTER
    }

    /// Counts a request whose client left early, and says whether that makes a silence.
    pub fn abandoned(&self) -> bool {
        let before = self.abandoned.fetch_add(1, Relaxed);
        before % ABANDONED_PER_SILENCE == ABANDONED_PER_SILENCE - 1
    }

    /// Counts a 502, 503 or 504 that `client` got. Returns whether there have been enough to eject the server.
    pub fn answered_unavailable(&self, client: ClientId) -> bool {
        let mut clients = self.clients_with_errors.lock();
        let errors = self.errors.load(Relaxed).saturating_add(1);
        self.errors.store(errors, Relaxed);
        if errors == 1 {
            clients.clear();
        }
        if clients.len() < CLIENTS_TO_EJECT && !clients.contains(&client) {
            clients.push(client);
        }
        errors >= ERRORS_TO_EJECT && clients.len() >= CLIENTS_TO_EJECT
    }

    /// Counts a health check that has passed, and returns whether that ends an ejection. It does if the
    /// server could not be reached, or if the check before had failed. A server whose checks have passed all
    /// along, while its requests failed, must still pass a trial.
    pub fn check_passed(&self, had_failed: bool) -> bool {
        let fault = self.ejection.lock().as_ref().map(|ejection| ejection.fault);
        (had_failed || matches!(fault, Some(Fault::Refused | Fault::Unreachable)))
            && self.succeeded()
    }

    /// Counts a good response. Returns whether the server had been ejected.
    pub fn succeeded(&self) -> bool {
        if self.errors.load(Relaxed) > 0 {
            self.errors.store(0, Relaxed);
        }
        self.responded()
    }

    /// Counts a response of any status. Returns whether the server had been ejected.
    pub fn responded(&self) -> bool {
        if self.abandoned.load(Relaxed) > 0 {
            self.abandoned.store(0, Relaxed);
        }
        if self.failures() == 0 {
            return false;
        }
        let mut ejection = self.ejection.lock();
        self.failures.store(0, Relaxed);
        ejection.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds, in the first two minutes, at which a server that always fails so is tried.
    fn trials(fault: Fault, repeatable: Repeatable) -> Vec<u64> {
        let passive_state = PassiveHealth::default();
        while !passive_state.failed(fault, Time::EPOCH) {}
        let is_tried = |second: &u64| {
            let now = Time::EPOCH + Duration::from_secs(*second);
            passive_state.grants_trial(repeatable, now) && !passive_state.failed(fault, now)
        };
        (0..120).filter(is_tried).collect()
    }

    #[test]
    fn a_trial_is_the_rarer_the_more_it_costs() {
        assert_eq!(trials(Fault::Refused, Repeatable::No)[..4], [2, 4, 6, 8]);
        assert_eq!(
            trials(Fault::Unreachable, Repeatable::No),
            [2, 6, 14, 30, 60, 90]
        );
        assert_eq!(
            trials(Fault::Silent, Repeatable::Yes),
            [2, 6, 14, 30, 60, 90]
        );
        assert_eq!(trials(Fault::Silent, Repeatable::No), [32, 66, 104]);
    }

    #[test]
    fn a_response_ends_the_ejection_and_forgets_the_failures() {
        let passive_state = PassiveHealth::default();
        assert!(passive_state.failed(Fault::Refused, Time::EPOCH));
        assert!(passive_state.succeeded());
        assert!(!passive_state.failed(Fault::Silent, Time::EPOCH));
        assert!(!passive_state.is_failing() && !passive_state.succeeded());
    }
}
