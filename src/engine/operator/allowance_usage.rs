//! Reads how much of an allowance is used, for `why` and for the usage response that a client can ask for.

use super::blocks_and_grants::Names;
use super::find_allowances::{AllowanceQuery, Found};
use crate::engine::bound_limit::BoundTier;
use crate::engine::fair::claims::{FairClaim, FairMode, FairPool, FairTerms};
use crate::engine::{Engine, Who};
use crate::limit::{Algorithm, Ask, Cause, MAX_COUNT, Quota, Reading, Time};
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
    /// The units used. This exceeds the capacity if requests were settled for more than was left.
    pub used: u64,
    /// What the store would say to the client's next request.
    pub reading: Reading,
    /// Whether the limit refuses this client for being over its fair share. Lighter clients may still be
    /// admitted.
    pub is_over_share: bool,
}

impl Engine {
    /// Each allowance that matches the query, as a request for `units` would find it. An allowance in Redis
    /// is read from memory while Redis is down.
    pub async fn why(&self, question: &AllowanceQuery, units: u64, now: Time) -> Vec<Usage<'_>> {
        let mut usages = Vec::new();
        for found in self.search(question, now).await {
            usages.push(self.usage(found, units, now).await);
        }
        usages
    }

    /// When this instance last refused the client, and the limit's name and the allowance's digest.
    pub fn last_refused(&self, who: &Who, now: Time) -> Option<(Time, String, u64)> {
        let refused = self.last_refusal(who, now)?;
        let decisive = refused.by.into_iter().next()?;
        Some((refused.at, decisive.limit, decisive.subject))
    }

    async fn usage<'e>(&'e self, found: Found<'e>, units: u64, now: Time) -> Usage<'e> {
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
            is_over_share: false,
        };
        let Some(BoundTier { numbers, .. }) = found.tier else {
            usage.used = self.state.key_index.unlimited_use(
                &self.bound[found.limit].table,
                found.subject,
                now,
            );
            return usage;
        };
        let terms = self.terms(&found, &numbers.quota, now);
        let ask = Ask {
            units,
            reserve: terms.reserve,
            ..Ask::default()
        };
        let (numbers, reading) = self
            .peek(found.limit, numbers, found.subject, ask, now)
            .await;
        usage.quota = &numbers.quota;
        usage.reading = reading;
        usage.is_over_share = reading.refused == Some(Cause::Share);
        usage.used = numbers.quota.capacity.saturating_sub(reading.remaining);
        if reading.refused.is_some() {
            usage.reading.after = reading.after.saturating_add(terms.margin);
        }
        if reading.remaining == 0 && reading.refused != Some(Cause::Locked) {
            usage.used = self
                .true_use(&found, numbers, now)
                .await
                .unwrap_or(usage.used);
        }
        usage
    }

    /// The units used, including any beyond the capacity. A store reports only what is left, which is never
    /// below zero, so it is asked as if the allowance were far larger. Returns `None` if Redis fails
    /// meanwhile.
    async fn true_use(&self, found: &Found<'_>, numbers: &BoundQuota, now: Time) -> Option<u64> {
        let limit = &self.policy.limits[found.limit];
        // What stands in for a long limit during an outage is a share of its real capacity.
        if limit.is_long(&numbers.quota)
            && self
                .redis_for(limit)
                .is_some_and(|redis| redis.outage().is_some())
        {
            return None;
        }
        let mut wider = numbers.clone();
        wider.quota.capacity = (numbers.quota.capacity * 1_024).min(MAX_COUNT);
        if wider.quota.algorithm != Algorithm::TokenBucket {
            wider.quota.count = wider.quota.capacity;
        }
        let (asked, reading) = self
            .peek(found.limit, &wider, found.subject, Ask::default(), now)
            .await;
        (asked.quota == wider.quota).then(|| wider.quota.capacity - reading.remaining)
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
            let usage = self.usage(found, 1, now).await;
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
                    granted_until: None,
                    subject: subject.digest(&self.secret),
                    label: subject.label(&self.secret),
                    own: true,
                    member: None,
                };
                if tier.is_some() {
                    all.push(self.usage(found, 1, now).await);
                }
            }
        }
        all
    }

    async fn peek<'e>(
        &'e self,
        limit: usize,
        numbers: &'e BoundQuota,
        subject: u64,
        ask: Ask,
        now: Time,
    ) -> (&'e BoundQuota, Reading) {
        let bound = &self.bound[limit];
        let mut charge = [Charge::new(&bound.table, numbers, subject, ask, Mode::Peek)];
        charge[0].is_long = self.policy.limits[limit].is_long(&numbers.quota);
        if let Some(redis) = self.redis_for(&self.policy.limits[limit]) {
            if redis.take(&mut charge, || subject, now).await.is_ok() {
                return (numbers, charge[0].reading);
            }
            match &bound.fallback {
                Some(fallback) => charge[0].numbers = &fallback.numbers,
                None if charge[0].is_long => drop(redis.copy_to_memory(&charge[0], now)),
                None => {}
            }
        }
        Memory::take(&mut charge, now);
        (charge[0].numbers, charge[0].reading)
    }
}
