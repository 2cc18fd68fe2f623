//! The keys that a service has vouched for, or has denied.
//!
//! The invariants: a key has at most one call under way, and one that was good stays good until the
//! service revokes it, or has failed to answer for `verify.stale`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tracing::{info, warn};

use crate::bounded_map::BoundedMap;
use crate::clock;
use crate::engine::billing::billing_day::BillingDays;
use crate::fair_cap::{ClientId, FairCap};
use crate::limit::Time;
use crate::policy::{ApiKey, Verify};

/// Good keys and unknown keys have separate caps, so made-up keys never push a good one out.
const MAX_GOOD: usize = 262_144;
const MAX_UNKNOWN: usize = 65_536;

/// Calls under way. Past half of them, an address that has this many gets no more.
const MAX_CALLS: usize = 512;
const CALLS_PER_CLIENT: u64 = 4;

/// How long a key is taken to be unknown, and how long the service is spared after a failure.
const PAUSE: Duration = Duration::from_secs(5);

/// The most failing keys that are remembered for `status`.
const MAX_FAILURES: usize = 1_024;

type Sha256 = [u8; 32];

/// The key, or `None` if it is unknown. The error says why the service could not tell.
pub type Verdict = Result<Option<Arc<ApiKey>>, String>;

/// Asks the service. The engine does no HTTP itself.
pub type KeyService = Arc<dyn Fn(Sha256) -> BoxFuture<'static, Verdict> + Send + Sync>;

/// A call under way.
pub type Call = Shared<BoxFuture<'static, Verdict>>;

/// It lasts as long as the process.
#[derive(Default)]
pub struct VerifiedKeys {
    good: BoundedMap<Sha256, GoodKey, MAX_GOOD>,
    /// Each with the time until which it is taken to be unknown.
    unknown: BoundedMap<Sha256, Time, MAX_UNKNOWN>,
    calls: Mutex<Calls>,
    /// The keys whose last call failed, each with the cause and the time until which that is shown.
    /// The lock ensures that the start and the end of an outage are each logged once.
    failures: Mutex<BoundedMap<Sha256, (String, Time), MAX_FAILURES>>,
    /// Whether the last call, for any key, failed.
    is_failing: AtomicBool,
    pub billing_days: BillingDays,
    /// The URL of the service whose responses these are.
    url: Mutex<String>,
}

#[derive(Clone)]
struct GoodKey {
    key: Arc<ApiKey>,
    /// When the service must be asked again.
    due: Time,
    /// When it stops being good, unless the service vouches for it again.
    lapses: Time,
}

#[derive(Default)]
struct Calls {
    by_key: HashMap<Sha256, Call>,
    per_client: FairCap<()>,
}

/// What is known of a key without asking.
pub enum Known {
    /// It need not be asked about before this time.
    Good(Arc<ApiKey>, Time),
    /// It was good, and is due to be asked about.
    Stale(Arc<ApiKey>),
    Unknown,
    Nothing,
}

impl VerifiedKeys {
    /// Forgets what another service has said.
    pub(in crate::engine) fn follow(&self, verify: Option<&Verify>) {
        let url = verify.map(|verify| verify.url.clone()).unwrap_or_default();
        if std::mem::replace(&mut *self.url.lock(), url.clone()) != url {
            self.good.clear();
            self.unknown.clear();
            self.failures.lock().clear();
            self.is_failing.store(false, Relaxed);
        }
    }

    /// The latest cause among the keys that could not be verified, and have not been since.
    pub fn failure(&self) -> Option<String> {
        let now = clock::now();
        let failures = self.failures.lock();
        failures.retain(|(_, until)| now < *until);
        let latest = failures
            .find(|_| true)
            .into_iter()
            .max_by_key(|(_, until)| *until);
        latest.map(|(cause, _)| cause)
    }

    pub(in crate::engine) fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// Whether the service has vouched for the key, and has not revoked it.
    pub(in crate::engine) fn has(&self, sha256: &Sha256) -> bool {
        self.good.get(*sha256).is_some()
    }

    pub fn count(&self) -> usize {
        self.good.count()
    }

    pub fn find(&self, is_wanted: impl Fn(&ApiKey) -> bool) -> Option<Arc<ApiKey>> {
        Some(self.good.find(|good| is_wanted(&good.key)).pop()?.key)
    }

    pub(in crate::engine) fn look_up(&self, sha256: &Sha256, now: Time) -> Known {
        match self.good.get(*sha256).filter(|good| now < good.lapses) {
            Some(good) if now < good.due => Known::Good(good.key, good.due),
            Some(good) => Known::Stale(good.key),
            None if self.unknown.get(*sha256).is_some_and(|until| now < until) => Known::Unknown,
            None => Known::Nothing,
        }
    }

    pub(in crate::engine) fn under_way(&self, sha256: &Sha256) -> Option<Call> {
        self.calls.lock().by_key.get(sha256).cloned()
    }

    /// Joins the key's call, or starts one. That goes on whether or not anyone waits for it. `None`
    /// if there are too many.
    pub(in crate::engine) fn call(
        self: &Arc<Self>,
        service: &KeyService,
        verify: &Verify,
        sha256: Sha256,
        client: ClientId,
        now: Time,
    ) -> Option<Call> {
        let mut calls = self.calls.lock();
        if let Some(call) = calls.by_key.get(&sha256) {
            return Some(call.clone());
        }
        // A call may have ended on another thread since the caller looked the key up.
        let response = |key| Some(std::future::ready(Ok(key)).boxed().shared());
        match self.look_up(&sha256, now) {
            Known::Good(key, _) => return response(Some(key)),
            Known::Unknown => return response(None),
            Known::Stale(_) | Known::Nothing => {}
        }
        let count = calls.per_client.len();
        if count >= MAX_CALLS
            || (count >= MAX_CALLS / 2 && calls.per_client.held_by(client) >= CALLS_PER_CLIENT)
        {
            return None;
        }
        let (verified, verify, asked) = (self.clone(), verify.clone(), service(sha256));
        let ticket = calls.per_client.enter(client, ());
        let work = async move {
            let verdict = asked.await;
            verified.learn(sha256, &verdict, &verify, clock::now());
            let mut calls = verified.calls.lock();
            calls.by_key.remove(&sha256);
            calls.per_client.leave(ticket);
            verdict
        };
        let call = work.boxed().shared();
        calls.by_key.insert(sha256, call.clone());
        tokio::spawn(call.clone());
        Some(call)
    }

    fn learn(&self, sha256: Sha256, verdict: &Verdict, verify: &Verify, now: Time) {
        self.note_failure(sha256, verdict.as_ref().err(), now + verify.stale);
        let pause = PAUSE.min(verify.cache);
        match verdict {
            Ok(Some(key)) => {
                self.billing_days.learn(key);
                let (key, due) = (key.clone(), now + verify.cache);
                let lapses = due + verify.stale;
                self.good.put(sha256, GoodKey { key, due, lapses });
            }
            Ok(None) => {
                // In this order, a lookup on another thread finds the key in one of the two.
                self.unknown.put(sha256, now + pause);
                self.good.remove(sha256);
            }
            Err(_) => {
                self.good
                    .update(sha256, |good| good.due = good.lapses.min(now + pause));
            }
        }
    }

    /// Notes whether a key's call has failed. A failure is shown `until` then at most, since the key
    /// may never be presented again.
    fn note_failure(&self, sha256: Sha256, cause: Option<&String>, until: Time) {
        self.is_failing.store(cause.is_some(), Relaxed);
        let failures = self.failures.lock();
        let Some(cause) = cause else {
            if failures.remove(sha256).is_some() && failures.count() == 0 {
                info!("keys are verified again");
            }
            return;
        };
        if failures.count() == 0 {
            warn!("cannot verify keys, so only those that were good before are served: {cause}");
        }
        failures.put(sha256, (cause.clone(), until));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERIFY: Verify = Verify {
        url: String::new(),
        cache: PAUSE,
        stale: PAUSE,
        authorization: None,
    };

    #[test]
    fn a_key_whose_call_has_just_ended_is_not_asked_about_again() {
        let verified = Arc::new(VerifiedKeys::default());
        let verify = VERIFY;
        let service: KeyService = Arc::new(|_| panic!("the service was asked"));
        for (sha256, key) in [([1; 32], Some(Arc::default())), ([2; 32], None)] {
            verified.learn(sha256, &Ok(key.clone()), &verify, Time::EPOCH);
            let call = verified
                .call(&service, &verify, sha256, 0, Time::EPOCH)
                .unwrap();
            assert_eq!(
                call.now_or_never().unwrap().unwrap().is_some(),
                key.is_some()
            );
        }
    }

    #[test]
    fn a_million_keys_stay_within_the_cap_and_unknown_ones_push_no_good_one_out() {
        let verified = VerifiedKeys::default();
        let digest = |number: u64| std::array::from_fn(|index| number.to_le_bytes()[index % 8]);
        let learn = |number, verdict: &Verdict| {
            verified.learn(digest(number), verdict, &VERIFY, Time::from_micros(number))
        };
        let good = Ok(Some(Arc::default()));
        (0..1_000_000).for_each(|number| learn(number, &good));
        (1_000_000..1_100_000).for_each(|number| learn(number, &Ok(None)));
        assert!((220_000..=262_144).contains(&verified.count()));
        assert!(verified.unknown.count() <= MAX_UNKNOWN);
        assert!(matches!(
            verified.look_up(&digest(999_999), Time::EPOCH),
            Known::Good(..)
        ));
    }
}
