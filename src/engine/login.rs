//! The client of a login attempt, and whether the account knows it.

use std::sync::Arc;

use http::HeaderValue;

use super::Engine;
use super::device::{Cookie, Owner};
use crate::limit::Time;
use crate::policy::{Attempt, Kind, Login, Subject, Value};
use crate::request::{Request, Scheme};
use crate::store::{KnownAddress, RedisStore};

/// As whom a client may try an account. Each standing has budgets of its own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// It has the cookie of an earlier login.
    Device,
    /// The account has logged in from its address.
    Address,
    Stranger,
}

/// Whoever is making a login attempt.
pub(super) struct Visitor<'e> {
    engine: &'e Engine,
    pub login: &'e Login,
    cookie: Cookie,
    pair: KnownAddress,
}

impl Standing {
    /// In the order in which they are tried.
    pub const ALL: [Standing; 3] = [Standing::Device, Standing::Address, Standing::Stranger];
}

impl<'e> Visitor<'e> {
    pub fn new(
        engine: &'e Engine,
        login: &'e Login,
        request: &Request<'_>,
        attempt: Option<&Attempt>,
        now: Time,
    ) -> Visitor<'e> {
        let spelling = attempt.map_or(&[][..], |attempt| &attempt.spelling);
        let realm = Value::Text(Kind::Name, login.realm.as_bytes().into());
        let account = Value::Text(Kind::Account, spelling.into());
        let pair = KnownAddress {
            account: Subject([realm, account].into()).digest(&engine.secret),
            address: engine
                .policy
                .address_subject(request.ip)
                .digest(&engine.secret),
        };
        Visitor {
            engine,
            login,
            cookie: Cookie::read(request.head.headers, engine.state.memory.wall(now)),
            pair,
        }
    }

    /// Whether the client has this standing. If so, the attempt is set to draw on its budgets.
    pub async fn try_as(
        &self,
        standing: Standing,
        attempt: Option<&mut Attempt>,
        now: Time,
    ) -> bool {
        let is_stranger = standing == Standing::Stranger;
        let Some(attempt) = attempt else {
            return is_stranger;
        };
        attempt.known_as = match standing {
            Standing::Device => self.cookie.device(self.owner(attempt)),
            Standing::Address => self
                .is_address_known(now)
                .await
                .then_some(self.pair.address.to_be_bytes()),
            Standing::Stranger => None,
        };
        is_stranger || attempt.known_as.is_some()
    }

    /// Makes the client known after a success, and gives its cookie. Memory is told too, for when
    /// Redis is down.
    pub async fn remember(
        &self,
        attempt: &Attempt,
        scheme: Scheme,
        now: Time,
    ) -> Option<HeaderValue> {
        if !self.login.remember {
            return None;
        }
        self.engine.state.memory.remember(self.pair, now);
        if let Some(redis) = self.redis() {
            redis.remember(self.pair, now).await;
        }
        self.cookie.renewed(
            self.owner(attempt),
            scheme,
            self.engine.state.memory.wall(now),
        )
    }

    async fn is_address_known(&self, now: Time) -> bool {
        if self.engine.state.memory.known.contains(self.pair, now) {
            return true;
        }
        match self.redis() {
            Some(redis) => redis.is_known(self.pair, now).await,
            None => false,
        }
    }

    /// Redis, if it holds the login's budgets.
    fn redis(&self) -> Option<&'e Arc<RedisStore>> {
        let budget = &self.engine.policy.limits[*self.login.budgets.first()?];
        self.engine.redis_for(budget)
    }

    fn owner<'a>(&'a self, attempt: &'a Attempt) -> Owner<'a> {
        Owner {
            secret: &self.engine.secret,
            realm: &self.login.realm,
            spelling: &attempt.spelling,
        }
    }
}
