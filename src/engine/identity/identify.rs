//! Finds who sent a request and which pipeline it takes, and turns away clients that are blocked.

use std::net::IpAddr;
use std::sync::Arc;

use super::jwt_cache::Lookup;
use super::verified_keys::{Call, Known};
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::engine::charges::LimitCharge;
use crate::engine::operator::blocks_and_grants::Names;
use crate::engine::{DecisionInfo, Engine, Refusal, Verdicts};
use crate::fair_cap::Cap;
use crate::limit::{Ask, Time};
use crate::policy::{
    ApiKey, ApiKeys, Claims, Credential, Identity, Jwt, Limit, MatchContext, Pipeline, Unit, Verify,
};
use crate::request::{Invalid, Request, Source};
use crate::store::{Blocked, Hold, Memory, Mode, Taken};

/// Turns an address's digest into that of its allowance of wrong signatures.
const BAD_CREDENTIALS_SALT: u64 = 0x6261_6420_746f_6b65;

/// An address's allowances of wrong signatures.
struct BadCredentialBudget<'e> {
    entries: Vec<LimitCharge<'e>>,
    /// Whether they are of limits that cover the request. If not, those of other routes stand in,
    /// which may keep the token from being read but do not refuse the request.
    can_refuse: bool,
    /// Whether any holds are spent when it is dropped.
    is_spent: bool,
}

impl Drop for BadCredentialBudget<'_> {
    fn drop(&mut self) {
        for LimitCharge { charge, .. } in &self.entries {
            if let Some(Hold::Memory(key)) = charge.hold {
                Memory::settle(charge, key, self.is_spent.into(), clock::now());
            }
        }
    }
}

pub fn check_address(engine: &Engine, ip: IpAddr, now: Time) -> Result<(), Refusal> {
    match engine.state.memory.blocks.find_address(ip, now) {
        Some(_) => Err(Refusal::Blocked),
        None => Ok(()),
    }
}

/// Reads the request's visitor cookie, API key and token into `info`.
pub async fn read_credentials<'e>(
    engine: &'e Engine,
    request: &Request<'_>,
    info: &mut DecisionInfo<'e>,
    now: Time,
) -> Result<(), Refusal> {
    engine
        .state
        .crawlers
        .identify(&engine.policy, request, &mut info.identity, now);
    let wall = || engine.state.memory.wall(now);
    (engine.policy).read_visitor_cookie(
        request.head.headers,
        &engine.secret,
        &mut info.identity,
        wall,
    );
    if let Some(keys) = &engine.policy.api_keys {
        let places = engine.policy.key_places(keys, request);
        info.identity.key = keys.find(places, request, engine.state.memory.wall(now))?;
        if let Some(verify) = &keys.verify {
            for sha256 in keys.unlisted(places, request)? {
                cold_boxed(|| verify_key(engine, verify, sha256, request, info, now)).await?;
            }
        }
    }
    if let Some(jwt) = &engine.policy.jwt {
        info.identity.claims = read_token(engine, jwt, request, info, now)?;
    }
    Ok(())
}

/// Makes a key that is not listed the request's, if the service vouches for it.
async fn verify_key<'e>(
    engine: &'e Engine,
    verify: &Verify,
    sha256: [u8; 32],
    request: &Request<'_>,
    info: &mut DecisionInfo<'e>,
    now: Time,
) -> Result<(), Refusal> {
    let verified = &engine.state.verified;
    let call = || {
        verified.call(
            engine.key_service.as_ref()?,
            verify,
            sha256,
            engine.policy.client_ip.id(request.ip),
            now,
        )
    };
    let key = match verified.look_up(&sha256, now) {
        Known::Good(key, _) => Some(key),
        Known::Stale(key) => match call().filter(|_| !verified.is_failing()) {
            Some(call) => call.await.unwrap_or(Some(key)),
            None => Some(key),
        },
        Known::Unknown => None,
        // Beside a good key, another value is likely to be the application's own.
        Known::Nothing if info.identity.listed().is_some() => None,
        Known::Nothing => match verified.under_way(&sha256) {
            Some(call) => call.await.map_err(|_| Refusal::Unverified)?,
            None => ask_within_budget(engine, call, request, info, now).await?,
        },
    };
    let Some(key) = key.filter(|key| !key.has_expired(engine.state.memory.wall(now))) else {
        return Ok(());
    };
    if info.identity.api_key().is_some_and(|other| other != key.id) {
        return Err(ApiKeys::doubled().into());
    }
    info.identity.key = Credential::Verified(key);
    Ok(())
}

/// A call that finds no key is charged to the address as a wrong signature is. It is held while it
/// is under way, so that parallel ones cannot outrun the count.
async fn ask_within_budget<'e>(
    engine: &'e Engine,
    call: impl FnOnce() -> Option<Call>,
    request: &Request<'_>,
    info: &mut DecisionInfo<'e>,
    now: Time,
) -> Result<Option<Arc<ApiKey>>, Refusal> {
    let mut budget = BadCredentialBudget::of(engine, request, &info.identity, now)?;
    if budget.take(Mode::Hold, now) != Taken::All {
        return budget.refuse(info);
    }
    let key = call().ok_or(Refusal::Full(Cap::KeyChecks))?.await;
    budget.is_spent = matches!(key, Ok(None));
    key.map_err(|_| Refusal::Unverified)
}

/// The pipeline for a request whose identity is in `info`. Its route is noted there too.
pub fn pipeline<'e>(
    engine: &'e Engine,
    request: &Request<'_>,
    info: &mut DecisionInfo<'e>,
    now: Time,
) -> Result<Pipeline<'e>, Refusal> {
    let pipeline = engine.policy.pipeline(request, &info.identity)?;
    info.route = pipeline.as_ref().map(|pipeline| pipeline.found);
    if is_blocked(engine, &info.identity, now) {
        return Err(Refusal::Blocked);
    }
    let pipeline = pipeline.ok_or(Refusal::NoRoute)?;
    pipeline.discard_unused(&mut info.identity);
    Ok(pipeline)
}

pub fn is_blocked(engine: &Engine, identity: &Identity<'_>, now: Time) -> bool {
    if engine.state.memory.blocks.is_empty() {
        return false;
    }
    let blocks = &engine.state.memory.blocks;
    let mut clients = engine.digests_of(identity);
    clients.any(|client| blocks.find(Blocked::Subject(client), now).is_some())
}

/// The claims of the request's token, if it is good.
///
/// Which limits apply can depend on the token, so they cannot simply run first. Instead each
/// address has a second allowance in each per-IP limit, spent by wrong signatures alone. When it is
/// empty, no signature is checked.
#[inline(never)]
fn read_token<'e>(
    engine: &'e Engine,
    jwt: &Jwt,
    request: &Request<'_>,
    info: &mut DecisionInfo<'e>,
    now: Time,
) -> Result<Option<Arc<Claims>>, Refusal> {
    let Some(token) = Source::Bearer.value(request)? else {
        return Ok(None);
    };
    let keys = engine.tokens.current();
    let unchecked = match engine
        .tokens
        .look_up(&keys, jwt, &token, engine.state.memory.wall(now))
    {
        Lookup::UnknownKey => {
            engine.state.unknown_key.notify_one();
            return Ok(None);
        }
        Lookup::Good(claims) => return Ok(Some(claims)),
        Lookup::Bad => return Ok(None),
        Lookup::Unchecked(unchecked) => unchecked,
    };
    let mut budget = BadCredentialBudget::of(engine, request, &info.identity, now)?;
    if budget.take(Mode::Peek, now) == Taken::Refused {
        return budget.refuse(info);
    }
    let claims = unchecked.verify();
    if claims.is_none() {
        // The issuer may have put a new key under an old id.
        engine.state.unknown_key.notify_one();
        budget.take(Mode::Spend, now);
    }
    Ok(claims)
}

impl<'e> BadCredentialBudget<'e> {
    /// Those of the per-IP limits that the request would meet without a token.
    fn of(
        engine: &'e Engine,
        request: &Request<'_>,
        identity: &Identity<'_>,
        now: Time,
    ) -> Result<BadCredentialBudget<'e>, Invalid> {
        let policy = &engine.policy;
        let is_plain = |index: &usize| counts_each_request_by_address(&policy.limits[*index]);
        let mut context = MatchContext {
            request: *request,
            identity,
            route: None,
            attempt: None,
        };
        let mut limits = Vec::new();
        if let Some(found) = policy.route(request, identity)? {
            context = policy.context(request, identity, found);
            limits.extend(
                policy.routes[found.route]
                    .head_limits
                    .iter()
                    .copied()
                    .filter(is_plain),
            );
        }
        let can_refuse = !limits.is_empty();
        if !can_refuse {
            limits.extend((0..policy.limits.len()).filter(is_plain));
        }

        let mut entries = Vec::new();
        for index in limits {
            let Ok(draw) = policy.draw(index, &context)? else {
                continue;
            };
            let subject = draw.subject.digest(&engine.secret) ^ BAD_CREDENTIALS_SALT;
            let ask = Ask {
                units: 1,
                ..Ask::default()
            };
            let tier = engine.tier_for(
                index,
                Names {
                    identity,
                    account: None,
                    ip: Some(request.ip),
                },
                now,
            );
            entries.extend(tier.map(|tier| LimitCharge::new(engine, index, tier, subject, ask)));
        }
        Ok(BadCredentialBudget {
            entries,
            can_refuse,
            is_spent: true,
        })
    }

    /// For an address that has none left: 429, or else the request goes on with no identity.
    fn refuse<T>(&self, info: &mut DecisionInfo<'e>) -> Result<Option<T>, Refusal> {
        if !self.can_refuse {
            return Ok(None);
        }
        info.verdicts = Verdicts(self.entries.iter().map(LimitCharge::verdict).collect());
        Err(info.verdicts.refusal())
    }

    fn take(&mut self, mode: Mode, now: Time) -> Taken {
        for entry in &mut self.entries {
            entry.charge.mode = mode;
        }
        Memory::take(&mut self.entries, now)
    }
}

fn counts_each_request_by_address(limit: &Limit) -> bool {
    let counts_all = limit.count_if.is_none()
        && limit.budget.is_none()
        && !limit.shadow
        && limit.unit == Unit::Requests;
    limit.is_per_address() && counts_all && !limit.quota().is_concurrency() && !limit.reads_body()
}
