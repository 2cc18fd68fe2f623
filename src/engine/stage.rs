//! Turns limits into charges, and takes them a stage at a time.

use std::ops::Range;
use std::time::Duration;

use super::{Admission, Refusal};
use crate::limit::{Ask, Reading, Time};
use crate::policy::{Limit, OnStoreError, Placement};
use crate::request::{Invalid, Request};
use crate::store::{Charge, Memory, Mode, Taken, Unavailable};

/// Why the pipeline went no further.
pub(super) enum Stop {
    /// Some of the charges refuse. The request may yet wait for them.
    Limited,
    Refused(Refusal),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Stop {
        Stop::Refused(refusal)
    }
}

impl From<Invalid> for Stop {
    fn from(invalid: Invalid) -> Stop {
        Stop::Refused(Refusal::Invalid(invalid))
    }
}

/// What the engine knows of a charge, beyond what the store does.
#[derive(Clone, Copy)]
pub(super) struct Note {
    pub limit: usize,
    pub tier: usize,
    /// Whether the answer, or the request's end, decides what is spent. Any other hold is there
    /// only because a later stage may refuse.
    pub awaits_answer: bool,
    /// Whether the store has judged it.
    pub judged: bool,
    /// Stands from an earlier pass, and is not taken again.
    pub paid: bool,
}

impl<'e> Admission<'e> {
    /// Forgets the charges of an earlier try, which have all been given back, except those that
    /// stay paid.
    pub(super) fn start_pass(&mut self) {
        for (charge, note) in self.charges.iter().zip(&mut self.notes) {
            // A hold that was given back for a wait must be taken again.
            note.paid &= !note.awaits_answer || charge.hold.is_some();
        }
        let mut paid = self.notes.iter().map(|note| note.paid);
        self.charges.retain(|_| paid.next() == Some(true));
        self.notes.retain(|note| note.paid);
    }

    /// Takes those of `limits` that are `wanted`: first the ones in memory, then the ones in Redis.
    /// Unless this is the request's `last` hurdle, their units are only held.
    pub(super) async fn stages(
        &mut self,
        request: &Request<'_>,
        limits: &[usize],
        wanted: impl Fn(&Limit) -> bool,
        last: bool,
        now: Time,
    ) -> Result<(), Stop> {
        let engine = self.engine;
        let start = self.charges.len();
        self.draw(
            request,
            limits,
            |limit| wanted(limit) && engine.redis_for(limit).is_none(),
            now,
        )?;
        let middle = self.charges.len();
        if engine.redis.is_some() {
            self.draw(
                request,
                limits,
                |limit| wanted(limit) && engine.redis_for(limit).is_some(),
                now,
            )?;
        }
        let end = self.charges.len();
        if start < middle {
            self.prepare(start..middle, last && middle == end)?;
            outcome(Memory::take(&mut self.charges[start..middle], now))?;
        }
        if let Some(redis) = engine.redis.as_ref().filter(|_| middle < end) {
            self.prepare(middle..end, last)?;
            match redis.take(&mut self.charges[middle..], now).await {
                Ok(taken) => outcome(taken)?,
                Err(Unavailable) => self.fall_back(middle, now)?,
            }
        }
        Ok(())
    }

    fn draw(
        &mut self,
        request: &Request<'_>,
        limits: &[usize],
        wanted: impl Fn(&Limit) -> bool,
        now: Time,
    ) -> Result<(), Stop> {
        let engine = self.engine;
        for &index in limits {
            let limit = &engine.policy.limits[index];
            let skipped = self
                .recorded
                .as_ref()
                .is_some_and(|recorded| recorded.skip.get(index) == Some(&true));
            let paid = self.progress.address_pays
                && self
                    .notes
                    .iter()
                    .any(|note| note.paid && note.limit == index);
            if !wanted(limit) || skipped || paid {
                continue;
            }
            let context = self.context(request).ok_or(Refusal::NoRoute)?;
            let (tier, subject) = match engine.policy.draw(index, &context) {
                Ok(Some(draw)) => (draw.tier, draw.subject.digest(&engine.secret)),
                Err(invalid) if !limit.shadow => return Err(invalid.into()),
                _ => continue,
            };
            let bound = &engine.bound[index];
            let (Some(numbers), Some(route)) = (&bound.tiers[tier], self.route()) else {
                continue;
            };

            let logged_cost = self
                .recorded
                .as_ref()
                .and_then(|recorded| recorded.cost)
                .filter(|_| route.cost.from.is_none());
            let units = if limit.by_cost {
                logged_cost.unwrap_or(route.cost.units)
            } else {
                1
            };
            let patience = limit.wait.map_or(Duration::ZERO, |wait| {
                (self.started + wait.up_to).since(now)
            });
            let ask = Ask {
                units,
                ahead: 0,
                patience,
                lockout: limit.lockout,
            };
            let mut charge = Charge::new(&bound.table, numbers, subject, ask, Mode::Hold);
            charge.shadow = limit.shadow;
            if limit.wait.is_some() && !limit.shadow {
                charge.ask.ahead = engine
                    .state
                    .queues
                    .ahead(charge.cell(), self.waiter.as_ref());
            }
            let awaits_answer = numbers.quota.is_concurrency()
                || limit.count_if.is_some()
                || limit.budget.is_some()
                || (limit.by_cost && route.cost.from.is_some());
            self.charges.push(charge);
            self.notes.push(Note {
                limit: index,
                tier,
                awaits_answer,
                judged: false,
                paid: false,
            });
        }
        Ok(())
    }

    /// The last stage spends outright, so the request's place at the upstream is taken before it.
    fn prepare(&mut self, stage: Range<usize>, last: bool) -> Result<(), Stop> {
        if last {
            self.occupy()?;
        }
        for (charge, note) in self.charges[stage.clone()]
            .iter_mut()
            .zip(&mut self.notes[stage])
        {
            note.judged = true;
            if last && !note.awaits_answer {
                let leased = self.engine.policy.limits[note.limit].placement == Placement::Leased;
                charge.mode = if leased { Mode::Lease } else { Mode::Spend };
            }
        }
        Ok(())
    }

    /// Applies each limit's `on_store_error` to the charges from `start` on.
    fn fall_back(&mut self, start: usize, now: Time) -> Result<(), Stop> {
        let engine = self.engine;
        let stage: Vec<_> = self
            .charges
            .drain(start..)
            .zip(self.notes.drain(start..))
            .collect();
        let policy = |note: &Note| engine.policy.limits[note.limit].on_store_error;
        if stage
            .iter()
            .any(|(charge, note)| policy(note) == OnStoreError::Closed && !charge.shadow)
        {
            return Err(Refusal::StoreDown.into());
        }
        for (charge, note) in stage
            .into_iter()
            .filter(|(_, note)| matches!(policy(note), OnStoreError::Local(_)))
        {
            let numbers = engine.bound[note.limit]
                .fallback
                .as_ref()
                .unwrap_or(charge.numbers);
            self.charges.push(Charge {
                numbers,
                reading: Reading::default(),
                ..charge
            });
            self.notes.push(note);
        }
        outcome(Memory::take(&mut self.charges[start..], now))
    }
}

fn outcome(taken: Taken) -> Result<(), Stop> {
    match taken {
        Taken::All => Ok(()),
        Taken::Refused => Err(Stop::Limited),
        Taken::Full(cap) => Err(Refusal::Full(cap).into()),
    }
}
