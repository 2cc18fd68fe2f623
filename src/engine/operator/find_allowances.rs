//! Finds the allowances that an operator's `why` or `reset` is about.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::blocks_and_grants::Names;
use super::key_index;
use super::key_index::IndexEntry;
use crate::engine::bound_limit::BoundTier;
use crate::engine::fair::FairClient;
use crate::engine::{Engine, Who};
use crate::limit::Time;
use crate::policy::{Claims, Identity, Key, Kind, Missing, Part, Subject, Value};
use crate::request::{Source, fold};

/// The most key index entries that are followed for one client. The latest are kept.
const MAX_INDEX_ENTRIES: usize = 200;
/// How long `why` goes on showing a client's last refusal.
const REFUSAL_MATTERS: Duration = Duration::from_secs(86_400);

/// A query that selects the allowances for `why` or `reset`.
#[derive(Default)]
pub struct AllowanceQuery {
    pub who: Option<Who>,
    /// The index of a limit, if the query is for that limit alone.
    pub limit: Option<usize>,
    /// Particular allowances in that limit, each as its digest and label, if the query is for those alone.
    pub subjects: Option<Vec<(u64, String)>>,
    /// The digest of one client of a fair limit, if the query is for its share of those allowances.
    pub share: Option<u64>,
    /// The plan in the client's JWT, if the operator has given it.
    pub plan: Option<String>,
}

/// An allowance that matches a query.
pub struct Found<'e> {
    pub limit: usize,
    /// The numbers that govern the allowance. `None` stands for `unlimited`.
    pub tier: Option<&'e BoundTier>,
    /// The numbers of the client's plan, if a grant has replaced them.
    pub tier_without_grant: Option<&'e BoundTier>,
    /// When the grant expires, if the numbers come from a grant.
    pub granted_until: Option<Time>,
    pub subject: u64,
    pub label: String,
    /// The digest of each part of a combined key, if the key index has them.
    pub parts: Vec<u64>,
    /// Whether it is the client's alone, not its tenant's, its network's or everyone's.
    pub own: bool,
    /// The client as fair sharing knows it, if the limit is fair and the queried name is enough to tell.
    pub member: Option<FairClient>,
}

/// The client that a query names, with all that is known of its identity.
#[derive(Default)]
struct Asked<'a> {
    who: Option<&'a Who>,
    identity: Identity<'a>,
    /// The address from which the client was last refused.
    refused_at: Option<IpAddr>,
    /// See [`AllowanceQuery::share`].
    share: Option<u64>,
}

impl Engine {
    /// Finds the allowances that match a query, in the order of the limits. Any others that last refused the
    /// client come after those.
    pub(in crate::engine) async fn search(
        &self,
        question: &AllowanceQuery,
        now: Time,
    ) -> Vec<Found<'_>> {
        let who = question.who.as_ref();
        let known = self.key_index_of(who, now).await;
        if let Some(token) = known.iter().find(|entry| entry.is_of_token()) {
            self.state
                .key_index
                .allowances
                .put(token.key, token.clone());
        }
        let mut identity = who.map(|who| self.identity_of(who)).unwrap_or_default();
        if let Some(plan) = question.plan.clone() {
            identity.claims = Some(Arc::new(Claims {
                user: None,
                tenant: identity.tenant().map(str::to_owned),
                plan: Some(plan),
                expires: Time::NEVER,
            }));
        }
        let refused = who.and_then(|who| self.last_refusal(who, now));
        let asked = Asked {
            who,
            identity,
            refused_at: refused.as_ref().map(|refused| refused.ip),
            share: question.share,
        };

        // Where two ways lead to one allowance, the first is kept.
        let mut all = Vec::new();
        let entry_for = |index: usize, subject: u64| {
            let stored = known.iter().find(|entry| {
                entry.subject == subject && entry.limit == self.policy.limits[index].name
            });
            self.state
                .key_index
                .allowances
                .get(key_index::key(&self.bound[index].table, subject))
                .or(stored.cloned())
        };
        if let (Some(index), Some(subjects)) = (question.limit, &question.subjects) {
            for (subject, label) in subjects {
                let entry = entry_for(index, *subject);
                let label = entry.as_ref().map_or(label, |entry| &entry.label).clone();
                all.push(self.found(index, (*subject, label), &asked, entry.as_ref(), now));
            }
            return all;
        }
        for index in 0..self.policy.limits.len() {
            if let Some(subject) = self.subject_of(index, &asked) {
                let digest = subject.digest(&self.secret);
                let named = (digest, subject.label(&self.secret));
                let found =
                    self.found(index, named, &asked, entry_for(index, digest).as_ref(), now);
                all.push(Found {
                    own: !self.is_wider(index, who) && !self.is_regional(index, &subject),
                    ..found
                });
            }
        }
        all.extend(
            known
                .iter()
                .filter_map(|entry| self.follow(entry, Some(&asked), now)),
        );
        all.sort_by_key(|found| (found.limit, found.subject));
        all.dedup_by_key(|found| (found.limit, found.subject));

        let refusing = refused.iter().flat_map(|refused| &refused.by);
        for found in refusing.filter_map(|entry| self.follow(entry, Some(&asked), now)) {
            if all
                .iter()
                .all(|known| (known.limit, known.subject) != (found.limit, found.subject))
            {
                all.push(Found {
                    own: false,
                    ..found
                });
            }
        }
        all.retain(|found| question.limit.is_none_or(|wanted| wanted == found.limit));
        all
    }

    pub(in crate::engine) fn last_refusal(
        &self,
        who: &Who,
        now: Time,
    ) -> Option<key_index::Refused> {
        let refused = self.state.key_index.last_refusal(self.client_digest(who))?;
        (now < refused.at + REFUSAL_MATTERS).then_some(refused)
    }

    /// The client's unexpired key index entries, from this instance and from Redis.
    async fn key_index_of(&self, who: Option<&Who>, now: Time) -> Vec<IndexEntry> {
        let mut parts: Vec<u64> = who.iter().map(|who| self.client_digest(who)).collect();
        if let Some(Who::Account(name)) = who {
            parts.push(self.digest(Kind::Account, name.as_bytes()));
            parts.dedup();
        }
        let mut entries = Vec::new();
        for part in parts {
            entries.extend(self.state.key_index.of(part, now));
            if let Some(redis) = &self.redis {
                let stored = redis.key_index.of(part).await.unwrap_or_default();
                entries.extend(
                    stored
                        .iter()
                        .filter_map(|text| IndexEntry::decode(text, &self.secret)),
                );
            }
        }
        entries.retain(|entry| now < entry.expires);
        entries.sort_by_key(|entry| Reverse(entry.expires));
        entries.truncate(MAX_INDEX_ENTRIES);
        entries
    }

    /// Sends new key index entries to Redis, so that they outlive this process. An entry that cannot be sent
    /// is still known to this instance.
    pub async fn share_key_index(&self, now: Time) {
        let unsent = self.state.key_index.take_unsent();
        let Some(redis) = &self.redis else { return };
        for entry in unsent {
            let text = entry.encode(&self.secret);
            for part in &entry.parts {
                if redis
                    .key_index
                    .add(*part, entry.key, &text, entry.expires.since(now))
                    .await
                    .is_err()
                {
                    return;
                }
            }
        }
    }

    /// The lockouts that this instance has enforced and that may be in force, the longest first.
    pub(in crate::engine) fn locked(&self, now: Time) -> impl Iterator<Item = Found<'_>> {
        let mut entries = self
            .state
            .key_index
            .allowances
            .find(|entry| entry.locked_until > now);
        entries.sort_by_key(|entry| Reverse(entry.locked_until));
        entries
            .into_iter()
            .filter_map(move |entry| self.follow(&entry, None, now))
    }

    /// The allowance that a key index entry points to. Returns `None` if the entry's limit is gone, or now
    /// has another key.
    fn follow(
        &self,
        entry: &IndexEntry,
        asked: Option<&Asked<'_>>,
        now: Time,
    ) -> Option<Found<'_>> {
        let is_its_table =
            |index: &usize| key_index::key(&self.bound[*index].table, entry.subject) == entry.key;
        let index = (0..self.policy.limits.len()).find(is_its_table)?;
        let nobody = Asked::default();
        Some(self.found(
            index,
            (entry.subject, entry.label.clone()),
            asked.unwrap_or(&nobody),
            Some(entry),
            now,
        ))
    }

    fn found(
        &self,
        index: usize,
        (subject, label): (u64, String),
        asked: &Asked<'_>,
        entry: Option<&IndexEntry>,
        now: Time,
    ) -> Found<'_> {
        let (limit, identity) = (&self.policy.limits[index], &asked.identity);
        let user = match asked.who {
            Some(Who::User(id)) => Some(id.clone()),
            _ => None,
        };
        let tenant = match asked.who {
            Some(Who::Tenant(id)) => Some(id.clone()),
            _ => identity.tenant().map(str::to_owned),
        };
        // A grant is found by the names that a token would have.
        let plan = identity.plan().map(str::to_owned);
        let claims = Claims {
            user,
            tenant,
            plan,
            expires: Time::NEVER,
        };
        let with_names = Identity {
            sign_in: None,
            visitor: None,
            key: identity.key.clone(),
            claims: Some(Arc::new(claims)),
        };
        let (account, ip) = match asked.who {
            Some(Who::Account(name)) => (Some(name.as_bytes()), None),
            Some(Who::Ip(network)) => (None, Some(network.addr())),
            _ => (None, None),
        };
        let names = Names {
            identity: &with_names,
            account,
            ip,
        };

        let is_plan_known = identity.listed().is_some() || identity.claims.is_some();
        let seen =
            entry.and_then(|entry| limit.tiers.iter().position(|tier| tier.name == entry.tier));
        // An allowance that is named by its digest alone is still its client's.
        let parts = entry.map_or(Vec::new(), |entry| entry.parts.clone());
        let by_digest = || self.granted_to(limit, parts.iter().copied().chain([subject]), now);
        let grant = self.granted(limit, names, now).or_else(by_digest);
        let granted_until = grant.as_ref().map(|grant| grant.until);
        let tier = match (grant, seen) {
            (Some(grant), _) => grant
                .quota
                .map(|quota| self.bound[index].special(limit, quota, now)),
            (None, Some(tier)) if !is_plan_known => self.bound[index].tiers[tier].as_ref(),
            (None, _) => self.tier_for(index, names, now),
        };
        let planned = seen
            .filter(|_| !is_plan_known)
            .unwrap_or_else(|| self.policy.tier(index, identity));
        let member = limit.fair.as_ref().and_then(|fair| {
            let client = asked.share.or_else(|| self.fair_client(&fair.by, asked))?;
            Some(FairClient::new(subject, client, fair.weight(identity)))
        });
        Found {
            limit: index,
            tier,
            tier_without_grant: granted_until.and(self.bound[index].tiers[planned].as_ref()),
            granted_until,
            subject,
            label,
            parts,
            own: true,
            member,
        }
    }

    /// The digest by which a limit that is divided `by` this key knows the client.
    fn fair_client(&self, by: &Key, asked: &Asked<'_>) -> Option<u64> {
        let value = |part: &Part| {
            let at_last_address = || part.of_address(asked.refused_at?, &self.policy.client_ip);
            self.value_of(part, asked).or_else(at_last_address)
        };
        let by_key = by.subject_from(|part| Ok(value(part))).ok().flatten();
        let client = by_key.or_else(|| self.value_of(&Part::Ip, asked).map(Subject::of))?;
        Some(client.digest(&self.secret))
    }

    /// The allowance in the limit at `index` that follows from the client's name alone.
    fn subject_of(&self, index: usize, asked: &Asked<'_>) -> Option<Subject<'static>> {
        let limit = &self.policy.limits[index];
        let by_key = limit
            .key
            .subject_from(|part| Ok(self.value_of(part, asked)))
            .ok()
            .flatten();
        let counts_by_address = limit.missing == Missing::Ip && limit.key.can_be_missing();
        by_key.or_else(|| {
            self.value_of(&Part::Ip, asked)
                .filter(|_| counts_by_address)
                .map(Subject::of)
        })
    }

    /// Whether the allowance is that of a whole country or autonomous system.
    fn is_regional(&self, index: usize, subject: &Subject<'_>) -> bool {
        let mut parts = self.policy.limits[index].key.leaves();
        parts.any(|part| matches!(part, Part::Asn | Part::Country))
            && subject
                .0
                .iter()
                .all(|value| matches!(value, Value::Text(Kind::Name, _)))
    }

    fn is_wider(&self, index: usize, who: Option<&Who>) -> bool {
        matches!(
            (&self.policy.limits[index].key.parts[..], who),
            ([] | [Part::Network], _) | ([Part::Tenant], Some(Who::ApiKey(_) | Who::User(_)))
        )
    }

    fn value_of(&self, part: &Part, asked: &Asked<'_>) -> Option<Value<'static>> {
        let text = |kind, text: &str| Some(Value::Text(kind, text.as_bytes().to_vec().into()));
        match (part, asked.who?) {
            (Part::Visitor, Who::Ip(_)) => self.value_of(&Part::Ip, asked),
            (Part::Visitor, Who::ApiKey(id)) => text(Kind::ApiKey, id),
            (Part::Visitor, Who::User(id)) => text(Kind::User, id),
            (Part::Asn, Who::Ip(network)) => {
                self.policy.geo.locate(network.addr()).0.map(Value::of_asn)
            }
            (Part::Country, Who::Ip(network)) => {
                let code = self.policy.geo.locate(network.addr()).1?;
                text(Kind::Name, &String::from_utf8_lossy(&code))
            }
            (_, Who::Ip(network)) => part.of_address(network.addr(), &self.policy.client_ip),
            (Part::ApiKey, Who::ApiKey(id)) => text(Kind::ApiKey, id),
            (Part::Tenant, Who::ApiKey(_) | Who::User(_)) => {
                text(Kind::Tenant, asked.identity.tenant()?)
            }
            (Part::Tenant, Who::Tenant(id)) => text(Kind::Tenant, id),
            (Part::User, Who::User(id)) => text(Kind::User, id),
            (Part::Account, Who::Account(name)) => text(Kind::Account, &fold(name.as_bytes())),
            (
                Part::Spelling | Part::Field(Source::Form(_) | Source::Json(_) | Source::BasicAuth),
                Who::Account(name),
            ) => text(Kind::Account, name),
            _ => None,
        }
    }
}
