//! The client of a login attempt: the accounts that it tries, whether they know it, and what is
//! remembered of it afterwards.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

use super::device_cookie::{Cookie, Owner};
use crate::engine::Engine;
use crate::limit::Time;
use crate::policy::{
    Attempt, GraphqlAlias, Kind, Login, LoginGuess, LoginResult, MissingAccount, Proof, Subject,
    UpstreamResponse, Value,
};
use crate::request::{Invalid, Request, Scheme};
use crate::store::{ExpiringEntry, KnownAddress, KnownClients, RedisStore};

/// How long a ticket is remembered, and a wrong password after it was last tried.
const REMEMBERED_FOR: Duration = Duration::from_secs(3_600);

/// As whom a client may try an account. Each kind of recognition has budgets of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Recognition {
    /// It has the cookie of an earlier login.
    Device,
    /// The account has logged in from its address.
    Address,
    Stranger,
    /// It is one of the account's first devices. It draws on its own budget alone, so that later known
    /// clients cannot lock it out by using up the budget that all of them share.
    ProtectedDevice,
    /// The same, for one of the account's first addresses.
    ProtectedAddress,
}

/// Whoever is making a login attempt.
pub struct LoginClient<'e> {
    engine: &'e Engine,
    pub login: &'e Login,
    cookie: Cookie,
    /// The digest of its address.
    address: u64,
    /// One attempt for each account that a backend could take the request to name.
    pub attempts: Vec<Attempt>,
    /// A keyed digest of its account, address and password.
    password: Option<u128>,
    /// Whether it has just tried that password, and been told that it is wrong.
    pub is_repeat: bool,
    aliases: Vec<GraphqlAlias>,
    is_overridden: bool,
    session: Option<Vec<u8>>,
    proof: Proof,
}

impl Recognition {
    /// Every kind of recognition, in the order in which they are tried.
    pub const ALL: [Recognition; 5] = [
        Recognition::Device,
        Recognition::ProtectedDevice,
        Recognition::Address,
        Recognition::Stranger,
        Recognition::ProtectedAddress,
    ];

    pub fn is_protected(self) -> bool {
        matches!(
            self,
            Recognition::ProtectedDevice | Recognition::ProtectedAddress
        )
    }
}

impl<'e> LoginClient<'e> {
    /// A client that tries the accounts with these `spellings`.
    pub fn new(
        engine: &'e Engine,
        login: &'e Login,
        request: &Request<'_>,
        spellings: &[Vec<u8>],
        now: Time,
    ) -> LoginClient<'e> {
        LoginClient {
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
            proof: Proof::Success,
        }
    }

    /// The client that makes `guess` at `login`, which belongs to the route at index `route`.
    pub async fn of(
        engine: &'e Engine,
        route: usize,
        login: &'e Login,
        request: &Request<'_>,
        guess: LoginGuess,
        now: Time,
    ) -> Result<LoginClient<'e>, Invalid> {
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
                None if login.missing == Some(MissingAccount::Ip) || login.shadow => {}
                None => {
                    return Err(Invalid::new(
                        400,
                        "the request's ticket is unknown or has expired; log in again",
                    ));
                }
            }
        }
        let mut login_client = LoginClient {
            aliases: guess.aliases,
            is_overridden: guess.is_overridden,
            session: guess.session,
            proof: Proof::needed(&engine.policy.routes[route], login, &request.head),
            ..LoginClient::new(engine, login, request, &spellings, now)
        };
        if let (Some(parts), [spelling]) = (&guess.password, &spellings[..]) {
            let address = login_client.address.to_le_bytes();
            let mut pieces = vec![&b"password"[..], login.name.as_bytes(), spelling, &address];
            pieces.extend(parts.iter().map(Vec::as_slice));
            let digest = u128::from_le_bytes(engine.secret.sign(&pieces));
            login_client.password = Some(digest);
            login_client.is_repeat = engine.state.wrong_passwords.get(digest, now).is_some();
        }
        Ok(login_client)
    }

    /// Whether the client has this kind of recognition. If so, the attempt is set to draw on its budgets.
    pub async fn try_as(
        &self,
        recognition: Recognition,
        attempt: Option<&mut Attempt>,
        now: Time,
    ) -> bool {
        let is_stranger = recognition == Recognition::Stranger;
        let Some(attempt) = attempt else {
            return is_stranger;
        };
        let device = self.cookie.device(self.owner(attempt));
        let client = match recognition {
            Recognition::Device | Recognition::ProtectedDevice => device.map(u64::from_be_bytes),
            Recognition::Address | Recognition::ProtectedAddress => Some(self.address),
            Recognition::Stranger => None,
        };
        let is_known = match client {
            Some(_) if recognition.is_protected() && !self.can_be(recognition) => false,
            Some(client) if recognition != Recognition::Device => {
                let entry = self.entry(attempt, recognition, client);
                self.known_clients().contains(entry, now).await
            }
            client => client.is_some(),
        };
        attempt.known_as = client.filter(|_| is_known).map(u64::to_be_bytes);
        is_stranger || attempt.known_as.is_some()
    }

    /// What the response means for the budgets. A wrong password counts the first time only.
    pub fn judge(&self, response: &UpstreamResponse<'_>, now: Time) -> LoginResult {
        let wall = self.engine.state.memory.wall(now);
        let result = self.login.judge(
            &UpstreamResponse {
                aliases: &self.aliases,
                ..*response
            },
            wall,
        );
        if result == LoginResult::Success && self.is_overridden {
            return LoginResult::Ignored;
        }
        let (Some(key), [attempt]) = (self.password, &self.attempts[..]) else {
            return result;
        };
        let wrong = &self.engine.state.wrong_passwords;
        let note = self.note(key, attempt, now);
        match result {
            LoginResult::Success => wrong.remove(key),
            LoginResult::Failure if wrong.put(note, now) => return LoginResult::Ignored,
            LoginResult::Failure | LoginResult::Ignored => {}
        }
        result
    }

    /// Notes the tickets in a response, and says whether one of them leads to a further step.
    pub async fn note_tickets(
        &self,
        response: &UpstreamResponse<'_>,
        result: LoginResult,
        now: Time,
    ) -> bool {
        let response = UpstreamResponse {
            aliases: &self.aliases,
            ..*response
        };
        let wall = self.engine.state.memory.wall(now);
        let mut has_next_step = false;
        for (step, field) in self.login.ticket_fields(result) {
            let kept = || self.session.clone().filter(|_| step == self.login.name);
            if let Some(ticket) = field.find(&response, wall).or_else(kept) {
                has_next_step |= step == self.login.name;
                self.note_ticket(ticket_key(self.engine, step, &ticket), now)
                    .await;
            }
        }
        has_next_step
    }

    /// Whether the response is a success that can be believed only if the request fails without its
    /// credentials.
    pub fn needs_probe(&self, response: &UpstreamResponse<'_>, now: Time) -> bool {
        self.proof == Proof::FailureWithoutCredentials
            && self.login.remember != Some(false)
            && !self.was_proved_lately(now)
            && self
                .login
                .judge(response, self.engine.state.memory.wall(now))
                == LoginResult::Success
    }

    fn was_proved_lately(&self, now: Time) -> bool {
        let proved = &self.engine.state.proved_passwords;
        self.password
            .is_some_and(|key| proved.get(key, now).is_some())
    }

    /// Whether a successful response shows that the client has the account's password. `all` are the
    /// request's attempts at every login, this one among them.
    pub fn has_proved_password(
        &self,
        all: &[LoginClient<'_>],
        response: &UpstreamResponse<'_>,
        now: Time,
    ) -> bool {
        // Of two accounts or two steps, Weir cannot tell which one the backend has accepted.
        let [attempt] = &self.attempts[..] else {
            return false;
        };
        let is_rival = |other: &LoginClient<'_>| {
            !other.login.is_basic()
                && (other.login.after.is_some() != self.login.after.is_some()
                    || (other.attempts.iter()).any(|other| other.spelling != attempt.spelling))
        };
        let wall = self.engine.state.memory.wall(now);
        if all.iter().any(is_rival) || !self.login.confirms(&attempt.spelling, response, wall) {
            return false;
        }
        if self.was_proved_lately(now) {
            return true;
        }
        let is_proved = self.proof.is_in(self.login, response, wall);
        if let Some(key) = self.password
            && is_proved
            && self.proof == Proof::FailureWithoutCredentials
        {
            let proved = &self.engine.state.proved_passwords;
            proved.put(self.note(key, attempt, now), now);
        }
        is_proved
    }

    /// Remembers the client as one that has logged in to the account, and gives its cookie.
    pub async fn make_known(&self, scheme: Scheme, now: Time) -> Option<HeaderValue> {
        let attempt = self.attempts.first()?;
        let (known, owner) = (self.known_clients(), self.owner(attempt));
        let address = self.entry(attempt, Recognition::Address, self.address);
        let is_new_address = !self.engine.state.memory.known.contains(address, now);
        known.add(address, now).await;
        if self.can_be(Recognition::ProtectedAddress) {
            let protected = self.entry(attempt, Recognition::ProtectedAddress, self.address);
            known.add_if_room(protected, now).await;
        }
        let presented = self.cookie.device(owner);
        let device = presented.or_else(|| getrandom::u64().ok().map(u64::to_be_bytes))?;
        // A client that keeps no cookies gets a new id each time, and would take all the places.
        if self.can_be(Recognition::ProtectedDevice) && (presented.is_some() || is_new_address) {
            let id = u64::from_be_bytes(device);
            let protected = self.entry(attempt, Recognition::ProtectedDevice, id);
            known.add_if_room(protected, now).await;
        }
        let wall = self.engine.state.memory.wall(now);
        self.cookie.renewed(owner, device, scheme, wall)
    }

    /// A digest of the account that is the same for all of its spellings.
    pub fn account_digest(&self) -> Option<u64> {
        let realm = Value::Text(Kind::Name, self.login.realm.as_bytes().into());
        let account = Value::Text(
            Kind::Account,
            self.attempts.first()?.folded.as_bytes().into(),
        );
        Some(Subject([realm, account].into()).digest(&self.engine.secret))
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
        let note = ExpiringEntry {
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

    /// A note about the password with the digest `key`. Its client is the account and address together.
    fn note(&self, key: u128, attempt: &Attempt, now: Time) -> ExpiringEntry<()> {
        let entry = self.entry(attempt, Recognition::Address, self.address);
        ExpiringEntry {
            key,
            client: entry.account ^ entry.address,
            expires: now + REMEMBERED_FOR,
            value: (),
        }
    }

    /// Whether the login has this protected kind of recognition. Each protected client adds to the guesses that an
    /// account can get, and strangers may share an address. So addresses are protected only for Basic,
    /// whose clients keep no cookies.
    fn can_be(&self, recognition: Recognition) -> bool {
        if recognition == Recognition::ProtectedAddress && !self.login.is_basic() {
            return false;
        }
        let budgets = self.login.budgets.iter();
        let budgets = budgets.filter_map(|&index| self.engine.policy.limits[index].budget);
        budgets
            .filter(|budget| budget.is_for_known_clients())
            .count()
            == 2
    }

    fn known_clients(&self) -> KnownClients<'_> {
        KnownClients {
            memory: &self.engine.state.memory,
            redis: redis_of(self.engine, self.login).map(Arc::as_ref),
        }
    }

    /// The entry for `client` in the account's set of those who have this kind of recognition.
    fn entry(&self, attempt: &Attempt, recognition: Recognition, client: u64) -> KnownAddress {
        let realm = Value::Text(Kind::Name, self.login.realm.as_bytes().into());
        let account = Value::Text(Kind::Account, attempt.spelling[..].into());
        let set = match recognition {
            Recognition::ProtectedDevice => 1,
            Recognition::ProtectedAddress => 2,
            Recognition::Device | Recognition::Address | Recognition::Stranger => 0,
        };
        KnownAddress {
            account: Subject([realm, account].into()).digest(&self.engine.secret) ^ set,
            address: client,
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
