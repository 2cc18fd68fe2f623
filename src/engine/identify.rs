//! Finds who sent a request and what its plan is, and turns away clients that are blocked.

use std::net::IpAddr;
use std::sync::Arc;

use super::charges::Entry;
use super::tokens::Lookup;
use super::{Engine, Findings, Refusal, Verdicts};
use crate::limit::{Ask, Time};
use crate::policy::{Claims, Context, Identity, Jwt, Kind, Limit, Plan};
use crate::request::{Invalid, Request, Source};
use crate::store::{Memory, Mode, Taken};

/// Turns an address's digest into that of its allowance of wrong signatures.
const FORGERIES: u64 = 0x6261_6420_746f_6b65;

/// An address's allowances of wrong signatures.
struct Forgeries<'e> {
    entries: Vec<Entry<'e>>,
    /// Whether they are of limits that cover the request. If not, those of other routes stand in,
    /// which may keep the token from being read but do not refuse the request.
    can_refuse: bool,
}

pub(super) fn check_address(engine: &Engine, ip: IpAddr, now: Time) -> Result<(), Refusal> {
    match engine.state.memory.blocks.find_address(ip, now) {
        Some(_) => Err(Refusal::Blocked),
        None => Ok(()),
    }
}

/// Reads the request's API key and token into `findings`.
pub(super) fn read_credentials<'e>(
    engine: &'e Engine,
    request: &Request<'_>,
    findings: &mut Findings<'e>,
    now: Time,
) -> Result<(), Refusal> {
    if let Some(keys) = &engine.policy.api_keys {
        findings.identity.key = keys.find(request)?;
    }
    if let Some(jwt) = &engine.policy.jwt {
        findings.identity.claims = read_token(engine, jwt, request, findings, now)?;
    }
    Ok(())
}

/// The plan for a request whose identity is in `findings`. Its route is noted there too.
pub(super) fn plan<'e>(
    engine: &'e Engine,
    request: &Request<'_>,
    findings: &mut Findings<'e>,
    now: Time,
) -> Result<Plan<'e>, Refusal> {
    let plan = engine.policy.plan(request, &findings.identity)?;
    findings.route = plan.map(|plan| plan.found);
    if is_blocked(engine, &findings.identity, now) {
        return Err(Refusal::Blocked);
    }
    let plan = plan.ok_or(Refusal::NoRoute)?;
    plan.discard_unused(&mut findings.identity);
    Ok(plan)
}

fn is_blocked(engine: &Engine, identity: &Identity<'_>, now: Time) -> bool {
    if engine.state.memory.blocks.is_empty() {
        return false;
    }
    let names = [
        (Kind::ApiKey, identity.api_key()),
        (Kind::Tenant, identity.tenant()),
        (Kind::User, identity.user()),
    ];
    names
        .into_iter()
        .any(|(kind, name)| name.is_some_and(|name| engine.block_on(kind, name, now).is_some()))
}

/// The claims of the request's token, if it is good.
///
/// Which limits apply can depend on the token, so they cannot simply run first. Instead each
/// address has a second allowance in each per-IP limit, spent by wrong signatures alone. When it is
/// empty, no signature is checked.
fn read_token<'e>(
    engine: &'e Engine,
    jwt: &Jwt,
    request: &Request<'_>,
    findings: &mut Findings<'e>,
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
    let mut forgeries = Forgeries::of(engine, request, &findings.identity)?;
    if forgeries.take(Mode::Peek, now) == Taken::Refused {
        if !forgeries.can_refuse {
            return Ok(None);
        }
        findings.verdicts = Verdicts(forgeries.entries.iter().map(Entry::verdict).collect());
        return Err(findings.verdicts.refusal());
    }
    let claims = unchecked.verify();
    if claims.is_none() {
        // The issuer may have put a new key under an old id.
        engine.state.unknown_key.notify_one();
        forgeries.take(Mode::Spend, now);
    }
    Ok(claims)
}

impl<'e> Forgeries<'e> {
    /// Those of the per-IP limits that the request would meet without a token.
    fn of(
        engine: &'e Engine,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Forgeries<'e>, Invalid> {
        let policy = &engine.policy;
        let is_plain = |index: &usize| counts_each_request_by_address(&policy.limits[*index]);
        let mut context = Context {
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
            let subject = draw.subject.digest(&engine.secret) ^ FORGERIES;
            let ask = Ask {
                units: 1,
                ..Ask::default()
            };
            entries.extend(Entry::new(engine, index, draw.tier, subject, ask));
        }
        Ok(Forgeries {
            entries,
            can_refuse,
        })
    }

    fn take(&mut self, mode: Mode, now: Time) -> Taken {
        for entry in &mut self.entries {
            entry.charge.mode = mode;
        }
        Memory::take(&mut self.entries, now)
    }
}

fn counts_each_request_by_address(limit: &Limit) -> bool {
    let counts_all =
        limit.count_if.is_none() && limit.budget.is_none() && !limit.shadow && !limit.by_cost;
    limit.is_per_address() && counts_all && !limit.quota().is_concurrency() && !limit.reads_body()
}
