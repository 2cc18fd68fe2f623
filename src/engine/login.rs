//! The login stage: an attempt draws on the first budget with room, of those that its client may
//! use.

use std::time::Duration;

use http::HeaderValue;

use super::device::{Cookie, Owner};
use super::stage::Stop;
use super::{Admission, Refusal, Verdict};
use crate::limit::Time;
use crate::policy::{Attempt, Kind, Limit, Login, Subject, Value};
use crate::request::Request;
use crate::store::KnownAddress;

/// What is known of a request that is a login attempt.
pub(super) struct Progress {
    /// `None` if the request names no account.
    attempt: Option<Attempt>,
    cookie: Cookie,
    pair: KnownAddress,
}

/// As whom a client may try, in order.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Device,
    Address,
    Stranger,
}

impl<'e> Admission<'e> {
    pub fn attempt(&self) -> Option<&Attempt> {
        self.login.as_ref()?.attempt.as_ref()
    }

    /// The digest by which logs name the account.
    pub fn account_digest(&self) -> Option<u64> {
        Some(
            self.engine
                .digest(Kind::Account, self.attempt()?.folded.as_bytes()),
        )
    }

    pub(super) async fn login_stage(
        &mut self,
        request: &Request<'_>,
        login: &'e Login,
        now: Time,
    ) -> Result<(), Stop> {
        if self.login.is_none() && !self.begin_login(request, login, now)? {
            return Ok(());
        }
        let start = self.charges.len();
        let named = self.attempt().is_some();
        // Of the budgets that refuse: whether the request must give up on it, its wait, and its
        // charges.
        let mut best = None;
        for standing in [Standing::Device, Standing::Address, Standing::Stranger] {
            if !self.try_as(standing, login, now).await {
                continue;
            }
            let wanted = |limit: &Limit| {
                limit
                    .budget
                    .is_some_and(|budget| budget.applies(named, standing != Standing::Stranger))
            };
            match self
                .stages(request, &login.budgets, wanted, true, now)
                .await
            {
                Ok(()) | Err(Stop::Limited) => {}
                Err(stop) => return Err(stop),
            }
            let refusing: Vec<Verdict<'_>> = self
                .verdicts()
                .filter(|v| v.limit.budget.is_some() && v.reading.refused.is_some())
                .collect();
            if refusing.is_empty() || (standing == Standing::Stranger && refusing[0].limit.shadow) {
                return Ok(());
            }
            let hopeless = refusing
                .iter()
                .any(|verdict| self.deadline(verdict, now).is_none());
            let wait = refusing
                .iter()
                .map(|verdict| verdict.retry_after().unwrap_or(Duration::MAX))
                .max();
            let charges = self.withdraw(start, now).await;
            if best
                .as_ref()
                .is_none_or(|(rank, _)| (hopeless, wait) <= *rank)
            {
                best = Some(((hopeless, wait), charges));
            }
        }
        for (charge, note) in best.into_iter().flat_map(|(_, charges)| charges) {
            self.charges.push(charge);
            self.notes.push(note);
        }
        Err(Stop::Limited)
    }

    /// Reads the account and the cookie. `false` if the request is no login attempt.
    fn begin_login(
        &mut self,
        request: &Request<'_>,
        login: &Login,
        now: Time,
    ) -> Result<bool, Stop> {
        let engine = self.engine;
        let context = self.context(request).ok_or(Refusal::NoRoute)?;
        let live = || {
            if login.scope.covers(&context)? {
                login.attempt(request).map(Some)
            } else {
                Ok(None)
            }
        };
        let attempt = match self
            .recorded
            .as_ref()
            .map_or_else(live, |recorded| Ok(Some(recorded.account.clone())))
        {
            Ok(Some(attempt)) => attempt,
            Err(invalid) if !login.shadow => return Err(invalid.into()),
            _ => return Ok(false),
        };
        let spelling = attempt
            .as_ref()
            .map_or(&[][..], |attempt| &attempt.spelling);
        let account = [
            (Kind::Name, login.realm.as_bytes()),
            (Kind::Account, spelling),
        ]
        .map(|(kind, text)| Value::Text(kind, text.into()));
        let address = Subject::of(Value::Network(engine.policy.client_ip.client(request.ip)));
        let pair = KnownAddress {
            account: Subject(account.into()).digest(&engine.secret),
            address: address.digest(&engine.secret),
        };
        let blocked = attempt.as_ref().is_some_and(|attempt| {
            engine
                .block_on(Kind::Account, &attempt.folded, now)
                .is_some()
        });
        self.login = Some(Box::new(Progress {
            attempt,
            cookie: Cookie::read(request.head.headers, now),
            pair,
        }));
        if blocked {
            Err(Refusal::Blocked.into())
        } else {
            Ok(true)
        }
    }

    /// Whether the client has this standing. If so, the attempt is set to draw on it.
    async fn try_as(&mut self, standing: Standing, login: &Login, now: Time) -> bool {
        let engine = self.engine;
        let redis = login
            .budgets
            .first()
            .and_then(|&index| engine.redis_for(&engine.policy.limits[index]));
        let Some(Progress {
            attempt: Some(attempt),
            cookie,
            pair,
        }) = self.login.as_deref_mut()
        else {
            return standing == Standing::Stranger;
        };
        attempt.known_as = match standing {
            Standing::Device => cookie.device(Owner {
                secret: &engine.secret,
                realm: &login.realm,
                spelling: &attempt.spelling,
            }),
            Standing::Address => {
                let known = match redis {
                    _ if engine.state.memory.known.contains(*pair, now) => true,
                    Some(redis) => redis.is_known(*pair, now).await,
                    None => false,
                };
                known.then_some(pair.address.to_be_bytes())
            }
            Standing::Stranger => None,
        };
        attempt.known_as.is_some() || standing == Standing::Stranger
    }

    /// Makes the client known after a success, and gives its cookie. Memory is told too, for when
    /// Redis is down.
    pub(super) async fn remember(&self, secure: bool, now: Time) -> Option<HeaderValue> {
        let engine = self.engine;
        let login = self
            .route()?
            .login
            .as_ref()
            .filter(|login| login.remember)?;
        let Progress {
            attempt,
            cookie,
            pair,
        } = self.login.as_deref()?;
        let owner = Owner {
            secret: &engine.secret,
            realm: &login.realm,
            spelling: &attempt.as_ref()?.spelling,
        };
        engine.state.memory.known.remember(*pair, now);
        if let Some(redis) = login
            .budgets
            .first()
            .and_then(|&index| engine.redis_for(&engine.policy.limits[index]))
        {
            redis.remember(*pair, now).await;
        }
        cookie.renewed(owner, secure, now)
    }
}
