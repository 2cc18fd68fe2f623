//! The client of a login attempt: the accounts that it tries, whether they know it, and what is
//! remembered of it afterwards.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

use super::Engine;
use super::device::{Cookie, Owner};
use crate::limit::Time;
use crate::policy::{
    Alias, Answer, Attempt, Guess, Judgement, Kind, Login, Nameless, Subject, Value,
};
use crate::request::{Invalid, Request, Scheme};
use crate::store::{KnownAddress, Note, RedisStore};

/// How long a ticket is remembered, and a wrong password after it was last tried.
const REMEMBERED_FOR: Duration = Duration::from_secs(3_600);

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
    /// The digest of its address.
    address: u64,
    /// Each that a backend could take the request to name.
    pub attempts: Vec<Attempt>,
    /// A keyed digest of its account, address and password.
    password: Option<u128>,
    /// Whether it has just tried that password, and been told that it is wrong.
    pub is_repeat: bool,
    aliases: Vec<Alias>,
    is_overridden: bool,
    session: Option<Vec<u8>>,
}

impl Standing {
    /// In the order in which they are tried.
    pub const ALL: [Standing; 3] = [Standing::Device, Standing::Address, Standing::Stranger];
}

impl<'e> Visitor<'e> {
    /// One that tries the accounts of these `spellings`.
    pub fn new(
        engine: &'e Engine,
        login: &'e Login,
        request: &Request<'_>,
        spellings: &[Vec<u8>],
        now: Time,
    ) -> Visitor<'e> {
        Visitor {
            engine,
            login,
            cookie: Cookie::read(request.head.headers, engine.state.memory.wall(now)),
            address: address_digest(engine, request.ip),
            attempts: spellings
                .iter()
                .map(|spelling| Attempt::new(spelling, login.fold))
                .collect(),
            password: None,
            is_repeat: false,
            aliases: Vec::new(),
            is_overridden: false,
            session: None,
        }
    }

    /// The one that makes `guess`.
    pub async fn of(
        engine: &'e Engine,
        login: &'e Login,
        request: &Request<'_>,
        guess: Guess,
        now: Time,
    ) -> Result<Visitor<'e>, Invalid> {
        let mut spellings = Vec::new();
        for name in guess.names {
            let Some(step) = &login.after else {
                spellings.push(name.text);
                continue;
            };
            match accounts_of(
                engine,
                ticket_key(engine, &step.name, &name.text),
                request.ip,
                now,
            )
            .await
            {
                Some(accounts) => spellings.extend(accounts),
                None if login.missing == Some(Nameless::Ip) || login.shadow => {}
                None => {
                    return Err(Invalid::new(
                        400,
                        "the request's ticket is unknown or has expired; log in again",
                    ));
                }
            }
        }
        let mut visitor = Visitor {
            aliases: guess.aliases,
            is_overridden: guess.is_overridden,
            session: guess.session,
            ..Visitor::new(engine, login, request, &spellings, now)
        };
        if let (Some(parts), [spelling]) = (&guess.password, &spellings[..]) {
            let address = visitor.address.to_le_bytes();
            let mut pieces = vec![&b"password"[..], login.name.as_bytes(), spelling, &address];
            pieces.extend(parts.iter().map(Vec::as_slice));
            let digest = u128::from_le_bytes(engine.secret.sign(&pieces));
            visitor.password = Some(digest);
            visitor.is_repeat = engine.state.wrong_passwords.get(digest, now).is_some();
        }
        Ok(visitor)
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
                .is_address_known(attempt, now)
                .await
                .then_some(self.address.to_be_bytes()),
            Standing::Stranger => None,
        };
        is_stranger || attempt.known_as.is_some()
    }

    /// What the answer means for the budgets. A wrong password counts the first time only.
    pub fn judge(&self, answer: &Answer<'_>, now: Time) -> Judgement {
        let wall = self.engine.state.memory.wall(now);
        let judgement = self.login.judge(
            &Answer {
                aliases: &self.aliases,
                ..*answer
            },
            wall,
        );
        if judgement == Judgement::Success && self.is_overridden {
            return Judgement::Ignored;
        }
        let (Some(key), [attempt]) = (self.password, &self.attempts[..]) else {
            return judgement;
        };
        let wrong = &self.engine.state.wrong_passwords;
        let pair = self.pair(attempt);
        let note = Note {
            key,
            client: pair.account ^ pair.address,
            expires: now + REMEMBERED_FOR,
            value: (),
        };
        match judgement {
            Judgement::Success => wrong.remove(key),
            Judgement::Failure if wrong.put(note, now) => return Judgement::Ignored,
            Judgement::Failure | Judgement::Ignored => {}
        }
        judgement
    }

    /// Notes the tickets in an answer, and makes the client known after a success. Gives its cookie.
    pub async fn conclude(
        &self,
        answer: &Answer<'_>,
        judgement: Judgement,
        scheme: Scheme,
        now: Time,
    ) -> Option<HeaderValue> {
        let answer = Answer {
            aliases: &self.aliases,
            ..*answer
        };
        let wall = self.engine.state.memory.wall(now);
        let mut has_next_step = false;
        for (step, handout) in self.login.handouts(judgement) {
            let kept = || self.session.clone().filter(|_| step == self.login.name);
            if let Some(ticket) = handout.find(&answer, wall).or_else(kept) {
                has_next_step |= step == self.login.name;
                self.note_ticket(ticket_key(self.engine, step, &ticket), now)
                    .await;
            }
        }
        // Of two accounts, Weir cannot tell whose password was right.
        let [attempt] = &self.attempts[..] else {
            return None;
        };
        if judgement != Judgement::Success || !self.login.remember.unwrap_or(!has_next_step) {
            return None;
        }
        // Memory is told too, for when Redis is down.
        self.engine.state.memory.remember(self.pair(attempt), now);
        if let Some(redis) = redis_of(self.engine, self.login) {
            redis.remember(self.pair(attempt), now).await;
        }
        self.cookie.renewed(self.owner(attempt), scheme, wall)
    }

    async fn note_ticket(&self, key: u128, now: Time) {
        let spellings: Vec<String> = self
            .attempts
            .iter()
            .map(|attempt| hex::encode(&attempt.spelling))
            .collect();
        let sealed = self
            .engine
            .secret
            .seal(&key.to_le_bytes(), spellings.join(" ").into_bytes());
        let Some(value) = sealed.filter(|_| !spellings.is_empty()) else {
            return;
        };
        let note = Note {
            key,
            client: self.address,
            expires: now + REMEMBERED_FOR,
            value,
        };
        // The next step's budgets may be in Redis even if this one's are not.
        if let Some(redis) = &self.engine.redis {
            redis.note_ticket(&note, now).await;
        }
        self.engine.state.memory.note_ticket(note, now);
    }

    async fn is_address_known(&self, attempt: &Attempt, now: Time) -> bool {
        let pair = self.pair(attempt);
        if self.engine.state.memory.known.contains(pair, now) {
            return true;
        }
        match redis_of(self.engine, self.login) {
            Some(redis) => redis.is_known(pair, now).await,
            None => false,
        }
    }

    fn pair(&self, attempt: &Attempt) -> KnownAddress {
        let realm = Value::Text(Kind::Name, self.login.realm.as_bytes().into());
        let account = Value::Text(Kind::Account, attempt.spelling[..].into());
        KnownAddress {
            account: Subject([realm, account].into()).digest(&self.engine.secret),
            address: self.address,
        }
    }

    fn owner<'a>(&'a self, attempt: &'a Attempt) -> Owner<'a> {
        Owner {
            secret: &self.engine.secret,
            realm: &self.login.realm,
            spelling: &attempt.spelling,
        }
    }
}

fn address_digest(engine: &Engine, ip: IpAddr) -> u64 {
    engine.policy.address_subject(ip).digest(&engine.secret)
}

/// Redis, if it holds the login's budgets.
fn redis_of<'e>(engine: &'e Engine, login: &Login) -> Option<&'e Arc<RedisStore>> {
    engine.redis_for(&engine.policy.limits[*login.budgets.first()?])
}

/// `step` is the login that has handed the ticket out.
fn ticket_key(engine: &Engine, step: &str, ticket: &[u8]) -> u128 {
    let ticket = ticket.strip_prefix(b"Bearer ").unwrap_or(ticket);
    u128::from_le_bytes(engine.secret.sign(&[b"ticket", step.as_bytes(), ticket]))
}

/// The accounts that got a ticket. A session's cookie can be handed out again for another account,
/// through another instance, so Redis has the last word.
async fn accounts_of(engine: &Engine, key: u128, ip: IpAddr, now: Time) -> Option<Vec<Vec<u8>>> {
    let mut sealed = None;
    if let Some(redis) = &engine.redis {
        sealed = redis.find_ticket(key, engine.policy.client_ip.id(ip)).await;
    }
    let sealed = sealed.or_else(|| engine.state.memory.tickets.get(key, now))?;
    let spellings = engine.secret.unseal(&key.to_le_bytes(), sealed)?;
    spellings
        .split(|&byte| byte == b' ')
        .map(|spelling| hex::decode(spelling).ok())
        .collect()
}
