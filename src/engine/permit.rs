//! Settles what a request holds, however it ends.

use std::ops::RangeFrom;
use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use smallvec::SmallVec;

use super::Admission;
use super::stage::Note;
use crate::clock;
use crate::limit::{Cause, MAX_COUNT, Quota, Reading, Time};
use crate::policy::{Judgement, Limit};
use crate::store::{Charge, Hold, Memory};

/// The answer that a forwarded request got: the upstream's, or Weir's own 502 or 504.
pub struct Answer<'a> {
    pub status: u16,
    pub headers: &'a HeaderMap,
    /// What a log says of a login, where it lacks the headers to judge by.
    pub judgement: Option<Judgement>,
}

/// What one limit made of a request.
#[derive(Clone, Copy)]
pub struct Verdict<'e> {
    pub index: usize,
    pub limit: &'e Limit,
    pub quota: &'e Quota,
    /// The id of `quota`.
    pub(super) numbers: u32,
    pub subject: u64,
    pub units: u64,
    pub reading: Reading,
}

/// Holds in Redis that are to be settled: each one's id, and the units to spend.
type Remote = SmallVec<[(u64, u64); 4]>;

impl Verdict<'_> {
    pub fn refuses(&self) -> bool {
        self.reading.refused.is_some() && !self.limit.shadow
    }

    /// Whether use has reached `warn_at`.
    pub fn warns(&self) -> bool {
        let used = self.quota.capacity.saturating_sub(self.reading.remaining);
        self.reading.refused.is_none()
            && self
                .limit
                .warn_at
                .is_some_and(|percent| used * 100 >= percent * self.quota.capacity)
    }

    /// For a refusal: the wait, a second where it cannot be known, or `None` if no wait will help.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.reading.refused {
            Some(Cause::Never) => None,
            Some(Cause::Held) => Some(Duration::from_secs(1)),
            Some(Cause::Queued) if self.reading.after.is_zero() => Some(Duration::from_secs(1)),
            _ => Some(self.reading.after).filter(|after| *after != Duration::MAX),
        }
    }
}

impl<'e> Admission<'e> {
    /// In the order in which the limits were taken. Limits in stages that did not run have none.
    pub fn verdicts(&self) -> impl Iterator<Item = Verdict<'e>> + Clone {
        let limits = &self.engine.policy.limits;
        self.charges
            .iter()
            .zip(&self.notes)
            .filter(|(_, note)| note.judged)
            .map(|(charge, note)| Verdict {
                index: note.limit,
                limit: &limits[note.limit],
                quota: &charge.numbers.quota,
                numbers: charge.numbers.id,
                subject: charge.subject,
                units: charge.ask.units,
                reading: charge.reading,
            })
    }

    /// Of the limits that refuse, the one with the longest wait. The first in the pipeline wins a
    /// tie.
    pub fn decisive(&self) -> Option<Verdict<'e>> {
        let refusing = self.verdicts().filter(Verdict::refuses);
        refusing
            .min_by_key(|verdict| std::cmp::Reverse(verdict.retry_after().unwrap_or(Duration::MAX)))
    }

    /// The cost that the upstream gave.
    pub fn settled_cost(&self) -> Option<u64> {
        self.progress.settled_cost
    }

    pub fn judgement(&self) -> Option<Judgement> {
        self.progress.judgement
    }

    /// Whether anything depends on how and when the request ends.
    pub fn is_holding(&self) -> bool {
        self.slot.is_some()
            || self.login.is_some()
            || self.charges.iter().any(|charge| charge.hold.is_some())
    }

    /// Says that the upstream may now have the request, so that a hang-up counts from here on.
    pub fn sent(&mut self) {
        self.progress.sent = true;
    }

    /// Settles all but concurrency. Returns the `Set-Cookie` value by which a client that has
    /// logged in is known.
    pub async fn answered(
        &mut self,
        answer: &Answer<'_>,
        secure: bool,
        now: Time,
    ) -> Option<HeaderValue> {
        let route = self.route()?;
        let stated = route.cost.from.as_ref().and_then(|name| {
            answer
                .headers
                .get(name)?
                .to_str()
                .ok()?
                .trim()
                .parse::<f64>()
                .ok()
        });
        self.progress.settled_cost = stated
            .filter(|cost| cost.is_finite() && *cost >= 0.0)
            .map(|cost| (cost.ceil() as u64).min(MAX_COUNT));
        if let Some(login) = route.login.as_ref().filter(|_| self.login.is_some()) {
            let judged = || {
                answer
                    .judgement
                    .unwrap_or_else(|| login.judge(answer.status, answer.headers, now))
            };
            self.progress.judgement = Some(if self.progress.sent {
                judged()
            } else {
                Judgement::Ignored
            });
        }
        let remote = self.settle(0.., now, |this, charge, note| {
            (!charge.numbers.quota.is_concurrency())
                .then(|| this.due(charge, note, Some(answer.status)))
        });
        self.settle_remote(&remote, now).await;
        if self.progress.judgement != Some(Judgement::Success) {
            return None;
        }
        Box::pin(self.remember(secure, now)).await
    }

    /// Ends the request, and frees its slots.
    pub async fn finish(&mut self, now: Time) {
        let remote = self.close(now);
        self.settle_remote(&remote, now).await;
    }

    /// Spends what was held only in case a later stage refused, for the limits that are `wanted`.
    pub(super) fn commit(&mut self, wanted: impl Fn(&Limit) -> bool, now: Time) {
        let limits = &self.engine.policy.limits;
        let remote = self.settle(0.., now, |_, charge, note| {
            (!note.awaits_answer && wanted(&limits[note.limit])).then_some(charge.ask.units)
        });
        self.settle_remote_later(&remote, now);
    }

    /// Makes the per-address limits' charges stand, even if the request is refused.
    pub(super) fn charge_address(&mut self, now: Time) {
        self.commit(Limit::is_per_address, now);
        self.progress.address_pays = true;
        for note in &mut self.notes {
            note.paid = self.engine.policy.limits[note.limit].is_per_address();
        }
    }

    /// Ends every hold of a request that is answered with `status` instead of being forwarded, or
    /// that is to wait.
    pub(super) async fn give_back(&mut self, status: Option<u16>, now: Time) {
        self.slot = None;
        let remote = self.settle(0.., now, |this, charge, note| {
            Some(status.map_or(0, |_| this.due(charge, note, status)))
        });
        self.settle_remote(&remote, now).await;
    }

    /// Ends every hold but those that [`Admission::charge_address`] has made to stand.
    pub(super) async fn give_back_unpaid(&mut self, now: Time) {
        let remote = self.settle(0.., now, |_, _, note| (!note.paid).then_some(0));
        self.settle_remote(&remote, now).await;
    }

    /// Gives back the charges from `start` on, and takes them off the request.
    pub(super) async fn withdraw(&mut self, start: usize, now: Time) -> Vec<(Charge<'e>, Note)> {
        let remote = self.settle(start.., now, |_, _, _| Some(0));
        self.settle_remote(&remote, now).await;
        self.charges
            .drain(start..)
            .zip(self.notes.drain(start..))
            .collect()
    }

    fn close(&mut self, now: Time) -> Remote {
        (self.slot, self.waiter) = (None, None);
        if self.login.is_some() && self.progress.sent {
            self.progress.judgement.get_or_insert(Judgement::Failure);
        }
        self.settle(0.., now, |this, charge, note| {
            Some(this.due(charge, note, None))
        })
    }

    /// What a hold spends when the request ends with `status`, or with none because the client hung
    /// up.
    fn due(&self, charge: &Charge<'_>, note: &Note, status: Option<u16>) -> u64 {
        let limit = &self.engine.policy.limits[note.limit];
        let progress = &self.progress;
        let address_pays =
            progress.address_pays && limit.is_per_address() && limit.budget.is_none();
        let counts = match (&limit.count_if, status) {
            _ if !progress.forwarded && !address_pays => false,
            _ if limit.budget.is_some() => progress.judgement == Some(Judgement::Failure),
            (Some(statuses), Some(status)) => statuses.contains(status),
            (Some(_), None) => progress.sent || address_pays,
            (None, _) => true,
        };
        if counts {
            progress
                .settled_cost
                .filter(|_| limit.by_cost)
                .unwrap_or(charge.ask.units)
        } else {
            0
        }
    }

    /// Ends each hold for which `actual` gives the units to spend. Those in Redis are returned, to
    /// go in one call.
    fn settle(
        &mut self,
        range: RangeFrom<usize>,
        now: Time,
        actual: impl Fn(&Self, &Charge<'e>, &Note) -> Option<u64>,
    ) -> Remote {
        let mut remote = Remote::new();
        for position in range.start..self.charges.len() {
            let charge = &self.charges[position];
            let Some(hold) = charge.hold else { continue };
            let Some(actual) = actual(self, charge, &self.notes[position]) else {
                continue;
            };
            match hold {
                Hold::Memory(key) => {
                    Memory::settle(charge, key, actual, now);
                    self.engine
                        .state
                        .queues
                        .wake(charge.cell(), self.waiter.as_ref());
                }
                Hold::Redis(id) => remote.push((id, actual)),
            }
            let charge = &mut self.charges[position];
            charge.reading.remaining =
                (charge.reading.remaining + charge.ask.units).saturating_sub(actual);
            charge.hold = None;
        }
        remote
    }

    async fn settle_remote(&self, holds: &Remote, now: Time) {
        if let Some(redis) = self.engine.redis.as_ref().filter(|_| !holds.is_empty()) {
            Box::pin(redis.settle(holds, now)).await;
            self.charges.iter().for_each(|charge| {
                self.engine
                    .state
                    .queues
                    .wake(charge.cell(), self.waiter.as_ref())
            });
        }
    }

    fn settle_remote_later(&self, holds: &Remote, now: Time) {
        if let Some(redis) = self.engine.redis.as_ref().filter(|_| !holds.is_empty()) {
            redis.settle_later(holds, now);
        }
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        if self.charges.iter().any(|charge| charge.hold.is_some()) {
            let now = clock::now();
            let remote = self.close(now);
            self.settle_remote_later(&remote, now);
        }
    }
}
