//! Reads how much of an allowance is used, for `why` and for the usage response that a client can ask for.

use super::blocks_and_grants::Names;
use super::find_allowances::{AllowanceQuery, Found};
use crate::engine::bound_limit::BoundTier;
use crate::engine::fair::claims::{FairClaim, FairMode, FairPool, FairTerms};
use crate::engine::{Engine, Who};
use crate::limit::{Ask, Cause, MAX_COUNT, Quota, Reading, Time};
use crate::policy::{Identity, Kind, Limit, Part, Value};
use crate::store::{BoundQuota, Charge, Memory, Mode};

/// One allowance that a client draws on.
pub struct Usage<'e> {
    pub limit: &'e Limit,
    pub quota: &'e Quota,
    /// Whose allowance it is, in words.
    pub key: String,
    pub subject: u64,
    /// Whether the client is `unlimited` in this limit. `quota` is then the limit's default.
    pub is_unlimited: bool,
    /// When the grant expires, if the numbers come from a grant.
    pub granted_until: Option<Time>,
    /// The units that are spent or held. This exceeds the capacity if requests were settled for more than was
    /// left, or if the numbers have been lowered since.
    pub used: u64,
    /// What the store would say to the client's next request.
    pub reading: Reading,
    /// The digest of the client, if the limit refuses it for being over its fair share. Lighter clients may
    /// still be admitted.
    pub over_share: Option<u64>,
    /// The customer whose quota this is, if it is one that is sold. Only `why` sets it.
    pub customer: Option<Who>,
}

impl Engine {
    /// Each allowance that matches the query, as a request for `units` would find it. An allowance in Redis
    /// is read from memory while Redis is down.
    pub async fn why(&self, question: &AllowanceQuery, units: u64, now: Time) -> Vec<Usage<'_>> {
        let mut usages = Vec::new();
        for found in self.search(question, now).await {
            let usage = self.usage(&found, units, now).await;
            let is_long = usage.limit.is_long(usage.quota);
            let customer = is_long
                .then(|| self.customer_of(&found, question.who.as_ref(), now))
                .flatten();
            usages.push(Usage { customer, ..usage });
        }
        usages
    }

    /// When this instance last refused the client, and the limit's name and the allowance's digest.
    pub fn last_refused(&self, who: &Who, now: Time) -> Option<(Time, String, u64)> {
        let refused = self.last_refusal(who, now)?;
        let decisive = refused.by.into_iter().next()?;
        Some((refused.at, decisive.limit, decisive.subject))
    }

    /// The API key, user or tenant to whom a grant must go, to enlarge the allowance. Returns `None` if it
    /// is no customer's, like that of an address.
    fn customer_of(&self, found: &Found<'_>, asked: Option<&Who>, now: Time) -> Option<Who> {
        let asked =
            asked.filter(|who| matches!(who, Who::ApiKey(_) | Who::User(_) | Who::Tenant(_)));
        let in_label = found.label.split(" + ").chain([found.label.as_str()]);
        let in_label = in_label.flat_map(|name| {
            [Who::ApiKey, Who::User, Who::Tenant].map(|kind| kind(name.to_owned()))
        });
        let owner = asked.cloned().into_iter().chain(in_label).find(|who| {
            let digest = self.client_digest(who);
            digest == found.subject || found.parts.contains(&digest)
        })?;
        // A key's or a user's own grant would override a new one for its tenant, so that one must be replaced.
        let limit = &self.policy.limits[found.limit];
        let has_grant = |who: &&Who| {
            let digests = std::iter::once(self.client_digest(who));
            self.granted_to(limit, digests, now).is_some()
        };
        match owner {
            Who::Tenant(_) => asked.filter(has_grant).cloned().or(Some(owner)),
            _ => Some(owner),
        }
    }

    /// Whether a fair limit refuses the client now, so that lighter clients can be served.
    pub(super) async fn is_over_share(&self, found: &Found<'_>, now: Time) -> bool {
        found.member.is_some() && self.usage(found, 1, now).await.over_share.is_some()
    }

    async fn usage<'e>(&'e self, found: &Found<'e>, units: u64, now: Time) -> Usage<'e> {
        let limit = &self.policy.limits[found.limit];
        let mut usage = Usage {
            limit,
            quota: limit.quota(),
            key: found.label.clone(),
            subject: found.subject,
            is_unlimited: found.tier.is_none(),
            granted_until: found.granted_until,
            used: 0,
            reading: Reading {
                remaining: MAX_COUNT,
                ..Reading::default()
            },
            over_share: None,
            customer: None,
        };
        let Some(BoundTier { numbers, .. }) = found.tier else {
            usage.used = self.state.key_index.unlimited_use(
                &self.bound[found.limit].table,
                found.subject,
                now,
            );
            // What was used before an `unlimited` grant still counts when the grant ends.
            if let Some(BoundTier { numbers, .. }) = found.tier_without_grant {
                let before = self.peek(found.limit, numbers, found.subject, Ask::default(), now);
                usage.used = usage.used.saturating_add(before.await.used);
            }
            return usage;
        };
        let terms = self.terms(found, &numbers.quota, now);
        let ask = Ask {
            units,
            reserve: terms.reserve,
            ..Ask::default()
        };
        let Charge {
            numbers,
            reading,
            used,
            ..
        } = self
            .peek(found.limit, numbers, found.subject, ask, now)
            .await;
        usage.quota = &numbers.quota;
        usage.reading = reading;
        usage.used = used;
        if reading.refused == Some(Cause::Share) {
            usage.over_share = found.member.map(|member| member.digest());
        }
        if reading.refused.is_some() {
            usage.reading.after = reading.after.saturating_add(terms.margin);
        }
        usage
    }

    /// The reserve and the extra wait that fair sharing would apply to the client's next request.
    fn terms(&self, found: &Found<'_>, quota: &Quota, now: Time) -> FairTerms {
        let (Some(member), Some(shares)) = (found.member, &self.bound[found.limit].shares) else {
            return FairTerms::default();
        };
        let claim = FairClaim::new(
            FairPool::Limit(found.limit),
            shares,
            shares.look_up(member, quota, now),
            *quota,
            1,
        );
        claim.terms(FairMode::of(&self.policy.limits[found.limit]), now)
    }

    /// Up to `most` of the lockouts in force that this instance has enforced, the longest first.
    pub async fn lockouts(&self, most: usize, now: Time) -> Vec<Usage<'_>> {
        let mut usages = Vec::new();
        for found in self.locked(now) {
            // A reset may have ended the lockout.
            let usage = self.usage(&found, 1, now).await;
            if usage.reading.refused == Some(Cause::Locked) {
                usages.push(usage);
            }
            if usages.len() == most {
                break;
            }
        }
        usages
    }

    /// The usage of the advertised allowances that belong to a request's own API key, user and tenant.
    pub async fn own_usage(&self, identity: &Identity<'_>, now: Time) -> Vec<Usage<'_>> {
        let text =
            |kind, name: Option<&str>| Some(Value::Text(kind, name?.as_bytes().to_vec().into()));
        let value = |part: &Part| match part {
            Part::ApiKey => text(Kind::ApiKey, identity.api_key()),
            Part::Tenant => text(Kind::Tenant, identity.tenant()),
            Part::User => text(Kind::User, identity.user()),
            _ => None,
        };
        let mut all = Vec::new();
        for (index, limit) in self
            .policy
            .limits
            .iter()
            .enumerate()
            .filter(|(_, limit)| limit.is_advertised())
        {
            if let Ok(Some(subject)) = limit.key.subject_from(|part| Ok(value(part))) {
                let tier = self.tier_for(
                    index,
                    Names {
                        identity,
                        account: None,
                        ip: None,
                    },
                    now,
                );
                let found = Found {
                    limit: index,
                    tier,
                    tier_without_grant: None,
                    granted_until: None,
                    parts: Vec::new(),
                    subject: subject.digest(&self.secret),
                    label: subject.label(&self.secret),
                    own: true,
                    member: None,
                };
                if tier.is_some() {
                    all.push(self.usage(&found, 1, now).await);
                }
            }
        }
        all
    }

    /// Reads an allowance from its store, and takes nothing.
    async fn peek<'e>(
        &'e self,
        limit: usize,
        numbers: &'e BoundQuota,
        subject: u64,
        ask: Ask,
        now: Time,
    ) -> Charge<'e> {
        let bound = &self.bound[limit];
        let mut charge = [Charge::new(&bound.table, numbers, subject, ask, Mode::Peek)];
        charge[0].is_long = self.policy.limits[limit].is_long(&numbers.quota);
        if let Some(redis) = self.redis_for(&self.policy.limits[limit]) {
            if redis.take(&mut charge, || subject, now).await.is_ok() {
                return charge[0];
            }
            match &bound.fallback {
                Some(fallback) => charge[0].numbers = &fallback.numbers,
                None if charge[0].is_long => drop(redis.copy_to_memory(&charge[0], now)),
                None => {}
            }
        }
        Memory::take(&mut charge, now);
        charge[0]
    }
}
