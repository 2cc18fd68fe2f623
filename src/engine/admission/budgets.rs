//! The login stage of a pass.

use std::time::Duration;

use super::Admission;
use crate::engine::charges::{Entry, Hurdle};
use crate::engine::login::{Standing, Visitor};
use crate::engine::refusal::Stop;
use crate::engine::{Refusal, Verdict};
use crate::limit::Time;
use crate::policy::{Budget, EVERYONE, Guise, Kind, Limit, Login};
use crate::request::{Request, fold};

/// A known address may be a whole office or carrier. So one part in this many of what an account's
/// known clients share is kept for those that have its cookie.
const KEPT_FOR_DEVICES: u64 = 5;

/// How far from admitting a request some budgets are. The nearest is the one that it waits for, or
/// is told of.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Distance {
    cannot_wait: bool,
    wait: Duration,
}

impl<'e> Admission<'e> {
    /// Charges an attempt to each account that it names.
    pub(super) async fn take_budgets(
        &mut self,
        request: &Request<'_>,
        login: &'e Login,
        now: Time,
    ) -> Result<(), Stop> {
        if self.visitor.is_none() {
            self.visitor = self.meet_visitor(request, login, now).await?.map(Box::new);
        }
        let Some(visitor) = &self.visitor else {
            self.findings.is_no_attempt = true;
            return Ok(());
        };
        self.findings.login_route = self.plan.login_route;
        let is_repeat = visitor.is_repeat;
        let attempts = visitor.attempts.clone();
        if attempts.is_empty() {
            return self.take_as_best(request, login, now).await;
        }
        let engine = self.engine;
        for attempt in attempts.into_iter().rev() {
            let name = engine.policy.account_name(&attempt.spelling);
            let is_blocked = [&name, &fold(&attempt.spelling)]
                .iter()
                .any(|name| engine.block_on(Kind::Account, name, now).is_some());
            self.findings.account_digest = Some(engine.digest(Kind::Account, name.as_bytes()));
            self.findings.attempt = Some(attempt);
            if is_blocked {
                return Err(Refusal::Blocked.into());
            }
            if !is_repeat {
                self.take_as_best(request, login, now).await?;
            }
        }
        Ok(())
    }

    /// `None` if the request is no attempt.
    async fn meet_visitor(
        &self,
        request: &Request<'_>,
        login: &'e Login,
        now: Time,
    ) -> Result<Option<Visitor<'e>>, Stop> {
        if let Some(recorded) = &self.recorded {
            let spelling = recorded
                .account
                .clone()
                .or_else(|| login.account.is_empty().then(|| EVERYONE.to_vec()));
            return Ok(recorded
                .may_be_attempt
                .then(|| Visitor::new(self.engine, login, request, spelling.as_slice(), now)));
        }
        match self.plan.guess(request, &self.findings.identity)? {
            Some(guess) => Ok(Some(
                Visitor::of(self.engine, login, request, guess, now).await?,
            )),
            None => Ok(None),
        }
    }

    /// Draws on the budgets of the first of the client's standings that has room.
    async fn take_as_best(
        &mut self,
        request: &Request<'_>,
        login: &'e Login,
        now: Time,
    ) -> Result<(), Stop> {
        let start = self.charges.judged().len();
        let is_named = self.findings.attempt.is_some();
        let as_sent = Guise {
            found: self.plan.found,
            method: None,
        };
        let mut nearest: Option<(Distance, Vec<Entry<'e>>)> = None;
        for standing in Standing::ALL {
            let Some(visitor) = &self.visitor else {
                return Ok(());
            };
            if !visitor
                .try_as(standing, self.findings.attempt.as_mut(), now)
                .await
            {
                continue;
            }
            let is_known = standing != Standing::Stranger;
            let applies = |limit: &Limit| {
                limit
                    .budget
                    .is_some_and(|budget| budget.applies(is_named, is_known))
            };
            self.draw(request, as_sent, &login.budgets, applies, now)?;
            if let Err(Stop::Refused(refusal)) =
                self.charges.take(Hurdle::NotLast, request.ip, now).await
            {
                return Err(refusal.into());
            }
            let distance = self.distance(start, now);
            let takes_too_much =
                standing == Standing::Address && self.leaves_devices_too_little(start);
            if (distance.is_none() && !takes_too_much) || (login.shadow && !is_known) {
                return Ok(());
            }
            let withdrawn = self.charges.withdraw(start, now).await;
            if let Some(distance) = distance
                && nearest.as_ref().is_none_or(|(least, _)| distance <= *least)
            {
                nearest = Some((distance, withdrawn));
            }
        }
        if let Some((_, withdrawn)) = nearest {
            self.charges.restore(withdrawn);
        }
        Err(Stop::Limited)
    }

    fn leaves_devices_too_little(&self, start: usize) -> bool {
        let mut verdicts = self.charges.judged()[start..].iter().map(Entry::verdict);
        verdicts.any(|verdict| {
            verdict.limit.budget == Some(Budget::AccountKnown)
                && verdict.reading.remaining < verdict.quota.capacity / KEPT_FOR_DEVICES
        })
    }

    /// How far the charges from `start` on are from fitting. `None` if they all do.
    fn distance(&self, start: usize, now: Time) -> Option<Distance> {
        let verdicts = self.charges.judged()[start..].iter().map(Entry::verdict);
        let unfit: Vec<Verdict<'_>> = verdicts
            .filter(|verdict| verdict.reading.refused.is_some())
            .collect();
        Some(Distance {
            cannot_wait: unfit
                .iter()
                .any(|verdict| self.patience.deadline(verdict, now).is_none()),
            wait: unfit
                .iter()
                .map(|verdict| verdict.retry_after().unwrap_or(Duration::MAX))
                .max()?,
        })
    }
}
