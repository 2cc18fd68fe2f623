//! The login stage of a pass.

use std::time::Duration;

use super::Admission;
use crate::engine::charges::{LimitCharge, StagePosition};
use crate::engine::login::client::{LoginClient, Recognition};
use crate::engine::refusal::Stop;
use crate::engine::{LoginAttempt, Refusal, Verdict};
use crate::limit::Time;
use crate::policy::{Budget, EVERYONE, Kind, Limit};
use crate::request::{Request, fold};

/// A known address may be a whole office or carrier. So one part in this many of what an account's
/// known clients share is kept for those that have its cookie.
const KEPT_FOR_DEVICES: u64 = 5;

/// How far from admitting a request some budgets are. The nearest is the one that it waits for, or
/// is told of.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Shortfall {
    cannot_wait: bool,
    wait: Duration,
}

impl<'e> Admission<'e> {
    /// Charges the attempt at the login of the route at index `route` to each account that it names.
    pub(super) async fn take_budgets(
        &mut self,
        request: &Request<'_>,
        route: usize,
        now: Time,
    ) -> Result<(), Stop> {
        if self.login_clients.is_empty() {
            self.find_attempts(request, now).await?;
        }
        let mut logins = self.info.logins.iter();
        let Some(login_client) = logins.position(|attempt| attempt.route == route) else {
            return Ok(());
        };
        let is_repeat = self.login_clients[login_client].is_repeat;
        let attempts = self.login_clients[login_client].attempts.clone();
        if attempts.is_empty() {
            let named = self.info.attempt.take();
            let outcome = self.take_as_best(request, login_client, now).await;
            self.info.attempt = named;
            return outcome;
        }
        let engine = self.engine;
        for attempt in attempts.into_iter().rev() {
            let name = engine.policy.account_name(&attempt.spelling);
            let is_blocked = [&name, &fold(&attempt.spelling)]
                .iter()
                .any(|name| engine.find_block(Kind::Account, name, now).is_some());
            self.info.account_digest = Some(engine.digest(Kind::Account, name.as_bytes()));
            self.info.attempt = Some(attempt);
            if is_blocked {
                return Err(Refusal::Blocked.into());
            }
            if !is_repeat {
                self.take_as_best(request, login_client, now).await?;
            }
        }
        Ok(())
    }

    /// Finds out which logins the request is an attempt at.
    async fn find_attempts(&mut self, request: &Request<'_>, now: Time) -> Result<(), Stop> {
        let engine = self.engine;
        let mut found = Vec::new();
        match &self.recorded {
            // A log does not say which of several logins a line was meant for.
            Some(recorded) => {
                let first = match recorded.is_attempt {
                    true => self.pipeline.logins().next(),
                    false => (self.pipeline).likely_login(
                        request,
                        &self.info.identity,
                        recorded.has_basic,
                    ),
                };
                found.extend(
                    first
                        .filter(|_| recorded.may_be_attempt)
                        .map(|(route, login)| {
                            let everyone = || login.account.is_empty().then(|| EVERYONE.to_vec());
                            let spelling = recorded.account.clone().or_else(everyone);
                            (
                                route,
                                LoginClient::new(engine, login, request, spelling.as_slice(), now),
                            )
                        }),
                );
            }
            None => {
                for (route, login, guess) in self.pipeline.guesses(request, &self.info.identity)? {
                    let login_client =
                        LoginClient::of(engine, route, login, request, guess, now).await?;
                    found.push((route, login_client));
                }
            }
        }
        self.info.is_no_attempt = found.is_empty();
        for (route, login_client) in found {
            let result = None;
            self.info.logins.push(LoginAttempt { route, result });
            self.login_clients.push(login_client);
        }
        Ok(())
    }

    /// Draws on the budgets of the first kind of recognition that has room, for the client at index `login_client`.
    async fn take_as_best(
        &mut self,
        request: &Request<'_>,
        login_client: usize,
        now: Time,
    ) -> Result<(), Stop> {
        let login = self.login_clients[login_client].login;
        let start = self.charges.judged().len();
        let is_named = self.info.attempt.is_some();
        let mut nearest: Option<(Shortfall, Vec<LimitCharge<'e>>)> = None;
        for recognition in Recognition::ALL {
            if !self.login_clients[login_client]
                .try_as(recognition, self.info.attempt.as_mut(), now)
                .await
            {
                continue;
            }
            let is_known = recognition != Recognition::Stranger;
            let applies = |limit: &Limit| {
                limit
                    .budget
                    .filter(|budget| !recognition.is_protected() || *budget == Budget::KnownClient)
                    .is_some_and(|budget| budget.applies(is_named, is_known))
            };
            self.draw(
                request,
                self.pipeline.found,
                &login.budgets,
                applies,
                None,
                now,
            )?;
            if let Err(Stop::Refused(refusal)) = self
                .charges
                .take(StagePosition::NotLast, request.ip, now)
                .await
            {
                return Err(refusal.into());
            }
            let distance = self.distance(start, now);
            let takes_too_much =
                recognition == Recognition::Address && self.leaves_devices_too_little(start);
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
        let mut verdicts = self.charges.judged()[start..]
            .iter()
            .map(LimitCharge::verdict);
        verdicts.any(|verdict| {
            verdict.limit.budget == Some(Budget::AccountKnown)
                && verdict.reading.remaining < verdict.quota.capacity / KEPT_FOR_DEVICES
        })
    }

    /// How far the charges from `start` on are from fitting. `None` if they all do.
    fn distance(&self, start: usize, now: Time) -> Option<Shortfall> {
        let verdicts = self.charges.judged()[start..]
            .iter()
            .map(LimitCharge::verdict);
        let unfit: Vec<Verdict<'_>> = verdicts
            .filter(|verdict| verdict.reading.refused.is_some())
            .collect();
        Some(Shortfall {
            cannot_wait: unfit
                .iter()
                .any(|verdict| self.wait_state.deadline(verdict, now).is_none()),
            wait: unfit
                .iter()
                .map(|verdict| verdict.retry_after().unwrap_or(Duration::MAX))
                .max()?,
        })
    }
}
