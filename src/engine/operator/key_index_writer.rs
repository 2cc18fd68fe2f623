//! Writes the [key index](super::key_index) entries for a request that has been admitted or refused.

use std::time::Duration;

use super::blocks_and_grants::Names;
use super::key_index;
use super::key_index::{IndexEntry, Refusals, Refused};
use crate::engine::{DecisionInfo, Engine, Verdict};
use crate::limit::{Cause, Time};
use crate::policy::{Kind, Limit, Pipeline, Subject, Value};
use crate::request::Request;

/// The shortest time for which an entry is needed, however short its limit's period. An entry for a counted
/// allowance is written to last twice as long.
const LEAST_LIFE: Duration = Duration::from_secs(3_600);

const TOKEN_LIFE: Duration = Duration::from_secs(7 * 86_400);
/// The most bytes that a JWT's tenant and plan may have together, if they are to be indexed.
const MAX_NAMES: usize = 512;

/// Records one decided request in the key index.
pub struct IndexWriter<'a, 'e> {
    pub engine: &'e Engine,
    pub info: &'a DecisionInfo<'e>,
    pub request: &'a Request<'a>,
    pub now: Time,
}

impl IndexWriter<'_, '_> {
    pub fn admitted(&self) {
        self.note_allowances();
    }

    pub fn refused(&self) {
        self.note_allowances();
        let DecisionInfo {
            identity,
            account_digest,
            verdicts,
            ..
        } = self.info;
        let Some(decisive) = verdicts.decisive() else {
            return;
        };
        let key_index = &self.engine.state.key_index;
        let of_names = match identity.is_authenticated() {
            true => &key_index.refusals,
            false => &key_index.unverified_refusals,
        };
        if identity.is_anyone() {
            for client in self.engine.digests_of(identity) {
                self.note_refusal(of_names, client, decisive);
            }
        }
        if let Some(account) = account_digest {
            self.note_refusal(&key_index.refusals, *account, decisive);
        }
        // `why` finds a global or per-address allowance without help, so a flood of those leaves nothing here.
        if !decisive.limit.is_global() && !decisive.limit.is_per_address() {
            let address = self.engine.policy.address_subject(self.request.ip);
            let address = address.digest(&self.engine.secret);
            if address != decisive.subject {
                self.note_refusal(&key_index.unverified_refusals, address, decisive);
            }
        }
    }

    /// Records the request as the last refusal of the client that has this digest.
    fn note_refusal(&self, refusals: &Refusals, client: u64, decisive: &Verdict<'_>) {
        let (at, ip) = (self.now, self.request.ip);
        let others =
            (self.info.verdicts.refusing()).filter(|verdict| verdict.index != decisive.index);
        let refusing = [decisive].into_iter().chain(others);
        let renew = |last: &mut Refused| {
            (last.at, last.ip) = (at, ip);
            last.by
                .iter()
                .map(|entry| entry.key)
                .eq(refusing.clone().map(|verdict| self.key(verdict)))
        };
        if refusals.update(client, renew) != Some(true) {
            let by = refusing
                .filter_map(|verdict| self.index_entry(verdict))
                .collect();
            refusals.put(client, Refused { at, ip, by });
        }
    }

    /// Records a user's tenant and plan, which only the user's JWT states.
    fn note_token(&self) -> Option<()> {
        let identity = &self.info.identity;
        let claims = identity.claims.as_ref()?;
        let (tenant, plan) = (
            claims.tenant.as_deref()?,
            claims.plan.as_deref().unwrap_or_default(),
        );
        let user = self.engine.digest(Kind::User, identity.user()?.as_bytes());
        let key_index = &self.engine.state.key_index;
        let is_current = |entry: &mut IndexEntry| {
            entry.label == tenant
                && entry.tier == plan
                && entry.expires >= self.now + TOKEN_LIFE / 2
        };
        if tenant.len() + plan.len() > MAX_NAMES
            || key_index.allowances.update(user, is_current) == Some(true)
        {
            return None;
        }
        let entry = IndexEntry {
            key: user,
            limit: String::new(),
            tier: plan.to_owned(),
            subject: user,
            label: tenant.to_owned(),
            parts: vec![user],
            locked_until: Time::EPOCH,
            expires: self.now + TOKEN_LIFE,
        };
        if self.engine.redis.is_some() {
            key_index.share(entry);
        } else {
            key_index.add(entry);
        }
        Some(())
    }

    fn note_allowances(&self) {
        self.note_token();
        let key_index = &self.engine.state.key_index;
        for verdict in self
            .info
            .verdicts
            .iter()
            .filter(|verdict| self.needs_entry(verdict))
        {
            let (tier, locked_until) = (self.tier(verdict), self.locked_until(verdict));
            let needed_until = self.now.max(locked_until) + life(verdict);
            let is_current = |entry: &mut IndexEntry| {
                entry.tier == tier
                    && entry.limit == verdict.limit.name
                    && entry.expires >= needed_until
                    && entry.locked_until >= locked_until
            };
            if key_index.allowances.update(self.key(verdict), is_current) == Some(true) {
                continue;
            }
            let Some(entry) = self.index_entry(verdict) else {
                continue;
            };
            if self.engine.redis_for(verdict.limit).is_some() {
                key_index.share(entry);
            } else {
                key_index.add(entry);
            }
        }
    }

    fn needs_entry(&self, verdict: &Verdict<'_>) -> bool {
        let limit = verdict.limit;
        let has_plan_from_token = || !limit.plans.is_empty() && self.info.identity.claims.is_some();
        limit.key.parts.len() > 1
            || verdict.reading.refused == Some(Cause::Locked)
            || has_plan_from_token()
    }

    /// Counts the request for each limit in which its client is `unlimited`, since no store counts those.
    pub fn count_unlimited(&self, pipeline: &Pipeline<'_>) {
        let Engine {
            policy,
            bound,
            state,
            ..
        } = self.engine;
        let identity = &self.info.identity;
        let names = Names {
            identity,
            account: None,
            ip: Some(self.request.ip),
        };
        for index in pipeline.route.limits() {
            let limit = &policy.limits[index];
            let has_verdict = self
                .info
                .verdicts
                .iter()
                .any(|verdict| verdict.index == index);
            if has_verdict
                || !pipeline.meets(limit)
                || self.engine.tier_for(index, names, self.now).is_some()
            {
                continue;
            }
            let Some(subject) = self.info.subject(policy, self.request, index) else {
                continue;
            };
            let key = key_index::key(&bound[index].table, subject.digest(&self.engine.secret));
            let units = limit.unit.of(self.info.estimate);
            state
                .key_index
                .count_unlimited(key, units, limit.quota().period(), self.now);
            if identity.claims.is_some()
                && state
                    .key_index
                    .allowances
                    .update(key, |entry| entry.tier == self.tier_in(index))
                    != Some(true)
            {
                state.key_index.add(self.entry_for(
                    index,
                    &subject,
                    self.now + LEAST_LIFE.max(limit.quota().period()),
                ));
            }
        }
    }

    fn key(&self, verdict: &Verdict<'_>) -> u64 {
        key_index::key(&self.engine.bound[verdict.index].table, verdict.subject)
    }

    fn tier(&self, verdict: &Verdict<'_>) -> &str {
        self.tier_in(verdict.index)
    }

    fn tier_in(&self, index: usize) -> &str {
        let policy = &self.engine.policy;
        &policy.limits[index].tiers[policy.tier(index, &self.info.identity)].name
    }

    /// The end of the verdict's lockout, rounded up to a second so that each refusal under one lockout gives
    /// the same time.
    fn locked_until(&self, verdict: &Verdict<'_>) -> Time {
        if verdict.reading.refused != Some(Cause::Locked) {
            return Time::EPOCH;
        }
        let seconds = (self.now + verdict.reading.after)
            .as_micros()
            .div_ceil(1_000_000);
        Time::from_secs(seconds)
    }

    fn index_entry(&self, verdict: &Verdict<'_>) -> Option<IndexEntry> {
        let subject = self
            .info
            .subject(&self.engine.policy, self.request, verdict.index)?;
        let locked_until = self.locked_until(verdict);
        let expires = self.now.max(locked_until) + life(verdict) + life(verdict);
        Some(IndexEntry {
            key: self.key(verdict),
            subject: verdict.subject,
            locked_until,
            ..self.entry_for(verdict.index, &subject, expires)
        })
    }

    fn entry_for(&self, index: usize, subject: &Subject<'_>, expires: Time) -> IndexEntry {
        let secret = &self.engine.secret;
        let limit: &Limit = &self.engine.policy.limits[index];
        let digest = subject.digest(secret);
        let is_nameable = |value: &&Value<'_>| {
            !matches!(
                value,
                Value::Text(Kind::Name | Kind::Field | Kind::KnownClient, _)
            )
        };
        let parts = subject
            .0
            .iter()
            .filter(is_nameable)
            .map(|value| Subject::of(value.clone()).digest(secret));
        IndexEntry {
            key: key_index::key(&self.engine.bound[index].table, digest),
            limit: limit.name.clone(),
            tier: self.tier_in(index).to_owned(),
            subject: digest,
            label: subject.label(secret),
            parts: parts.collect(),
            locked_until: Time::EPOCH,
            expires,
        }
    }
}

/// How long an entry is needed: long enough for its allowance to refill, even if it was overdrawn.
fn life(verdict: &Verdict<'_>) -> Duration {
    let quota = verdict.quota;
    let periods = 2 * quota.capacity.div_ceil(quota.count.max(1)).min(1_000) as u32;
    LEAST_LIFE.max(quota.period().saturating_mul(periods))
}
