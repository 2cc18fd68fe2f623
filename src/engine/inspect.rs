//! What an operator can see and change of one client: `why`, `reset` and `block`.

use serde::{Deserialize, Serialize};

use super::bound::BoundTier;
use super::orders::Names;
use super::shares::Member;
use super::stakes::{Manner, Pool, Stake, Terms};
use super::{Engine, Who, recent};
use crate::limit::{Ask, Cause, Quota, Reading, Time};
use crate::policy::{Identity, Kind, Limit, Missing, Part, Subject, Value};
use crate::request::{Source, fold};
use crate::store::{BoundQuota, Charge, Memory, Mode, Unavailable};

/// One allowance that a client draws on.
pub struct Usage<'e> {
    pub limit: &'e Limit,
    pub quota: &'e Quota,
    /// Whose allowance it is, in words.
    pub key: String,
    pub used: u64,
    /// For one more unit.
    pub reading: Reading,
    /// Whether it refuses this client, and may not refuse lighter ones.
    pub is_over_share: bool,
}

/// An allowance, as a client's name leads to it.
struct Found<'e> {
    limit: usize,
    /// `None` is `unlimited`.
    tier: Option<&'e BoundTier>,
    subject: u64,
    label: String,
    /// Whether it is the client's alone, not its tenant's, its network's or everyone's.
    own: bool,
    /// The client, if the limit is fair and its name says as whom it shares.
    member: Option<Member>,
}

/// A reset, in the form in which it goes to other instances through Redis.
#[derive(Serialize, Deserialize)]
struct Reset {
    /// The limit's name and the subject's digest.
    allowances: Vec<(String, u64)>,
    /// The client's digest, for allowances with combined keys that only another instance has seen
    /// refuse.
    client: u64,
    limit: Option<String>,
}

/// Where counts are cleared.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Memory,
    Everywhere,
}

impl Engine {
    /// Every allowance of the client's. An allowance in Redis is read from memory while Redis is
    /// down.
    pub async fn why(&self, who: &Who, now: Time) -> Vec<Usage<'_>> {
        self.usages(self.allowances(who, now), now).await
    }

    async fn usages<'e>(&'e self, allowances: Vec<Found<'e>>, now: Time) -> Vec<Usage<'e>> {
        let mut usages = Vec::new();
        for found in allowances {
            if let Some(BoundTier { numbers, .. }) = found.tier {
                let limit = &self.policy.limits[found.limit];
                let terms = self.terms(&found, &numbers.quota, now);
                let ask = Ask {
                    units: 1,
                    reserve: terms.reserve,
                    ..Ask::default()
                };
                let (quota, mut reading) = self
                    .peek(found.limit, numbers, found.subject, ask, now)
                    .await;
                if reading.refused.is_some() {
                    reading.after = reading.after.saturating_add(terms.margin);
                }
                let is_over_share = reading.refused == Some(Cause::Share);
                let mut left_for_others = reading.remaining;
                if is_over_share {
                    left_for_others = self
                        .peek(found.limit, numbers, found.subject, Ask::default(), now)
                        .await
                        .1
                        .remaining;
                }
                let used = quota.capacity.saturating_sub(left_for_others);
                usages.push(Usage {
                    limit,
                    quota,
                    key: found.label,
                    used,
                    reading,
                    is_over_share,
                });
            }
        }
        usages
    }

    /// What the client's share would add to its next request.
    fn terms(&self, found: &Found<'_>, quota: &Quota, now: Time) -> Terms {
        let (Some(member), Some(shares)) = (found.member, &self.bound[found.limit].shares) else {
            return Terms::default();
        };
        let stake = Stake::new(
            Pool::Limit(found.limit),
            shares,
            shares.look_up(member, quota, now),
            *quota,
            1,
        );
        stake.terms(Manner::of(&self.policy.limits[found.limit]), now)
    }

    /// Up to `most` of the lockouts in force that this instance has lately seen refuse, newest
    /// first.
    pub async fn lockouts(&self, most: usize, now: Time) -> Vec<Usage<'_>> {
        let mut usages = Vec::new();
        for found in self
            .recent_where(|entry| entry.locked_until > now)
            .into_iter()
            .rev()
        {
            // A reset may have ended it.
            let current = self.usages(vec![found], now).await;
            usages.extend(
                current
                    .into_iter()
                    .filter(|usage| usage.reading.refused == Some(Cause::Locked)),
            );
            if usages.len() == most {
                break;
            }
        }
        usages
    }

    /// Clears the client's own allowances, or else whichever it has in the named limit. Returns the
    /// limits' names. If Redis is down, memory is still cleared.
    pub async fn reset(
        &self,
        who: &Who,
        limit: Option<&str>,
        now: Time,
    ) -> Result<Vec<String>, Unavailable> {
        let mut allowances = Vec::new();
        let mut names = Vec::new();
        for found in self.allowances(who, now) {
            let name = &self.policy.limits[found.limit].name;
            if let (Some(member), Some(shares)) = (&found.member, &self.bound[found.limit].shares)
                && limit.is_none_or(|wanted| wanted == name)
            {
                shares.forget(member);
                names.push(name.clone());
            }
            if limit.map_or(found.own, |wanted| wanted == name) {
                allowances.push((name.clone(), found.subject));
                names.push(name.clone());
            }
        }
        let reset = Reset {
            allowances,
            client: self.client_digest(who),
            limit: limit.map(str::to_owned),
        };
        self.clear(&reset.allowances, Reach::Everywhere, now)
            .await?;
        if let Some(redis) = &self.redis {
            redis
                .board
                .post(serde_json::to_value(&reset).unwrap_or_default(), now)
                .await?;
        }

        names.dedup();
        Ok(names)
    }

    /// Exchanges blocks and resets with the other instances.
    pub async fn sync(&self, now: Time) -> Result<(), Unavailable> {
        let Some(redis) = &self.redis else {
            return Ok(());
        };
        for notice in redis.board.sync(&self.state.memory.blocks, now).await? {
            let Ok(reset) = serde_json::from_value::<Reset>(notice) else {
                continue;
            };
            // What the sender knew of is already cleared in Redis, and may have been used again
            // since.
            self.clear(&reset.allowances, Reach::Memory, now).await?;
            let mut seen_only_here = Vec::new();
            for found in self.recent(reset.client) {
                let allowance = (self.policy.limits[found.limit].name.clone(), found.subject);
                let is_wanted = reset.limit.as_ref().is_none_or(|name| *name == allowance.0);
                if is_wanted && !reset.allowances.contains(&allowance) {
                    seen_only_here.push(allowance);
                }
            }
            self.clear(&seen_only_here, Reach::Everywhere, now).await?;
        }
        Ok(())
    }

    /// The allowances that a request's own identity has, as it may be told of them.
    pub async fn standing(&self, identity: &Identity<'_>, now: Time) -> Vec<Usage<'_>> {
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
                all.push(Found {
                    limit: index,
                    tier,
                    subject: subject.digest(&self.secret),
                    label: subject.label(&self.secret),
                    own: true,
                    member: None,
                });
            }
        }
        self.usages(all, now).await
    }

    fn allowances(&self, who: &Who, now: Time) -> Vec<Found<'_>> {
        let identity = self.identity_of(who);
        let text = |kind, text: &str| Some(Value::Text(kind, text.as_bytes().to_vec().into()));
        let value = |part: &Part| match (part, who) {
            (_, Who::Ip(network)) => part.of_address(network.addr(), &self.policy.client_ip),
            (Part::ApiKey, Who::ApiKey(id)) => text(Kind::ApiKey, id),
            (Part::Tenant, Who::ApiKey(_)) => text(Kind::Tenant, identity.tenant()?),
            (Part::Tenant, Who::Tenant(id)) => text(Kind::Tenant, id),
            (Part::User, Who::User(id)) => text(Kind::User, id),
            (Part::Account, Who::Account(name)) => text(Kind::Account, &fold(name.as_bytes())),
            (
                Part::Spelling | Part::Field(Source::Form(_) | Source::Json(_) | Source::BasicAuth),
                Who::Account(name),
            ) => text(Kind::Account, name),
            _ => None,
        };
        let mut all = self.recent(self.client_digest(who));
        if let Who::Account(name) = who {
            all.extend(self.recent(self.digest(Kind::Account, name.as_bytes())));
        }
        for (index, limit) in self.policy.limits.iter().enumerate() {
            let by_key = limit
                .key
                .subject_from(|part| Ok(value(part)))
                .ok()
                .flatten();
            let by_address = || {
                value(&Part::Ip)
                    .filter(|_| limit.missing == Missing::Ip && limit.key.can_be_missing())
                    .map(Subject::of)
            };
            let Some(subject) = by_key.or_else(by_address) else {
                continue;
            };
            let wider = matches!(
                (&limit.key.parts[..], who),
                ([] | [Part::Network], _) | ([Part::Tenant], Who::ApiKey(_))
            );
            let (account, ip) = match who {
                Who::Account(name) => (Some(name.as_bytes()), None),
                Who::Ip(network) => (None, Some(network.addr())),
                _ => (None, None),
            };
            let tier = self.tier_for(
                index,
                Names {
                    identity: &identity,
                    account,
                    ip,
                },
                now,
            );
            let label = subject.label(&self.secret);
            let subject = subject.digest(&self.secret);
            let member = limit.fair.as_ref().and_then(|fair| {
                let by_key = fair.by.subject_from(|part| Ok(value(part))).ok().flatten();
                let client = by_key.or_else(|| value(&Part::Ip).map(Subject::of))?;
                Some(Member::new(
                    subject,
                    client.digest(&self.secret),
                    fair.weight(&identity),
                ))
            });
            all.push(Found {
                limit: index,
                tier,
                subject,
                label,
                own: !wider,
                member,
            });
        }
        all.sort_by_key(|found| (found.limit, found.subject));
        all.dedup_by_key(|found| (found.limit, found.subject));
        all
    }

    /// The allowances that have lately refused, and whose subjects have this part.
    fn recent(&self, part: u64) -> Vec<Found<'_>> {
        self.recent_where(|entry| entry.parts.contains(&part))
    }

    fn recent_where(&self, is_wanted: impl Fn(&recent::Entry) -> bool) -> Vec<Found<'_>> {
        self.state
            .recent
            .find(is_wanted)
            .into_iter()
            .filter_map(|entry| {
                let limit = self
                    .policy
                    .limits
                    .iter()
                    .position(|limit| limit.name == entry.limit)?;
                let tier = self.policy.limits[limit]
                    .tiers
                    .iter()
                    .position(|tier| tier.name == entry.tier)
                    .unwrap_or(0);
                let tier = self.bound[limit].tiers[tier].as_ref();
                Some(Found {
                    limit,
                    tier,
                    subject: entry.subject,
                    label: entry.label,
                    own: true,
                    member: None,
                })
            })
            .collect()
    }

    async fn peek<'e>(
        &'e self,
        limit: usize,
        numbers: &'e BoundQuota,
        subject: u64,
        ask: Ask,
        now: Time,
    ) -> (&'e Quota, Reading) {
        let bound = &self.bound[limit];
        let mut charge = [Charge::new(&bound.table, numbers, subject, ask, Mode::Peek)];
        if let Some(redis) = self.redis_for(&self.policy.limits[limit]) {
            if redis.take(&mut charge, || subject, now).await.is_ok() {
                return (&numbers.quota, charge[0].reading);
            }
            charge[0].numbers = bound
                .fallback
                .as_ref()
                .map_or(numbers, |fallback| &fallback.numbers);
        }
        Memory::take(&mut charge, now);
        (&charge[0].numbers.quota, charge[0].reading)
    }

    /// Under every window length that the limit's plans have, since the client's plan may not be
    /// known.
    async fn clear(
        &self,
        allowances: &[(String, u64)],
        reach: Reach,
        now: Time,
    ) -> Result<(), Unavailable> {
        let mut remote = Vec::new();
        for (name, subject) in allowances {
            let Some(index) = self
                .policy
                .limits
                .iter()
                .position(|limit| limit.name == *name)
            else {
                continue;
            };
            let bound = &self.bound[index];
            let is_in_redis = self.redis_for(&self.policy.limits[index]).is_some();
            let tiers = bound.all_tiers();
            let mut shapes: Vec<&BoundQuota> = tiers.map(|tier| &tier.numbers).collect();
            shapes.sort_by_key(|numbers| numbers.quota.shape());
            shapes.dedup_by_key(|numbers| numbers.quota.shape());
            for numbers in shapes {
                let charge =
                    Charge::new(&bound.table, numbers, *subject, Ask::default(), Mode::Peek);
                bound.table.reset(*subject, &numbers.quota);
                self.state.queues.wake(charge.cell(), None);
                if is_in_redis && reach == Reach::Everywhere {
                    remote.push(charge);
                }
            }
        }
        match &self.redis {
            Some(redis) => redis.reset(&remote, now).await,
            None => Ok(()),
        }
    }
}
