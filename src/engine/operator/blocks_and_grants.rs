//! Blocks and grants, which an operator sets for one client. Both are records in one list, so they are stored
//! and sent to other instances in the same way.

use std::net::IpAddr;
use std::time::Duration;

use crate::engine::bound_limit::BoundTier;
use crate::engine::{Engine, Who};
use crate::limit::{Quota, Time};
use crate::policy::{Identity, Kind, Limit};
use crate::store::{Blocked, ClientRule, Effect, Grant};

/// The most records of blocks and grants that are kept, including those that have been lifted.
const MAX_RECORDS: usize = 10_000;

/// All the names by which a request's client could have a grant.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub identity: &'a Identity<'a>,
    /// The account's name, before it is normalized.
    pub account: Option<&'a [u8]>,
    pub ip: Option<IpAddr>,
}

/// A grant that is in force.
pub struct Granted {
    /// The granted numbers. `None` stands for `unlimited`.
    pub quota: Option<Quota>,
    pub until: Time,
}

impl Engine {
    /// Blocks a client for `span`. Returns the record, or `None` if there are too many records.
    pub fn block(
        &self,
        who: &Who,
        span: Duration,
        reason: Option<String>,
        now: Time,
    ) -> Option<ClientRule> {
        self.order(
            self.block_target(who),
            who,
            Effect::Block,
            now + span,
            reason,
            now,
        )
    }

    /// Lifts a client's block, and returns it. Returns `None` if there is no block on exactly this client.
    pub fn unblock(&self, who: &Who, now: Time) -> Option<ClientRule> {
        let block = self.state.memory.blocks.find(self.block_target(who), now)?;
        self.lift(block.clone(), now);
        Some(block)
    }

    /// The block that keeps the client out: its own, its network's or its tenant's.
    pub fn block_against(&self, who: &Who, now: Time) -> Option<ClientRule> {
        let blocks = &self.state.memory.blocks;
        let wider = || match who {
            Who::Ip(network) => blocks.find_address(network.addr(), now),
            _ => self.find_block(Kind::Tenant, self.identity_of(who).tenant()?, now),
        };
        blocks.find(self.block_target(who), now).or_else(wider)
    }

    /// Gives a client its own numbers in one limit for `span`. `quota` is `None` for `unlimited`. Returns the
    /// record, or `None` if there are too many records.
    pub fn grant(
        &self,
        who: &Who,
        limit: &Limit,
        quota: Option<Quota>,
        span: Duration,
        reason: Option<String>,
        now: Time,
    ) -> Option<ClientRule> {
        let grant = Grant {
            limit: limit.name.clone(),
            numbers: quota.map(Quota::to_numbers),
        };
        let granted = self.order(
            self.grant_target(self.client_digest(who), &limit.name),
            who,
            Effect::Grant(grant),
            now + span,
            reason,
            now,
        );
        self.state.queues.wake_all();
        granted
    }

    /// Ends the client's own grants, in the named limit or in all. Returns the grants that were ended.
    pub fn ungrant(&self, who: &Who, limit: Option<&str>, now: Time) -> Vec<ClientRule> {
        let client = self.client_digest(who);
        let is_meant = |target, grant: &Grant| {
            limit.is_none_or(|name| name == grant.limit)
                && target == self.grant_target(client, &grant.limit)
        };
        let mut records = self.state.memory.blocks.records();
        records.retain(|record| {
            record
                .grant_in_force(now)
                .is_some_and(|grant| is_meant(record.target, grant))
        });
        for record in &records {
            self.lift(record.clone(), now);
        }
        records
    }

    /// The numbers that govern the client in the limit at `index`: a grant's, its key's own, those of
    /// its plan, or the limit's. `None` is `unlimited`.
    pub(in crate::engine) fn tier_for(
        &self,
        index: usize,
        names: Names<'_>,
        now: Time,
    ) -> Option<&BoundTier> {
        let (limit, bound) = (&self.policy.limits[index], &self.bound[index]);
        let stated = || {
            let (_, numbers) = names
                .identity
                .listed()?
                .stated
                .iter()
                .find(|(name, _)| *name == limit.name)?;
            limit.quota_for(numbers).ok()
        };
        let planned = || bound.tiers[self.policy.tier(index, names.identity)].as_ref();
        let granted = self.granted(limit, names, now).map(|grant| grant.quota);
        match granted.or_else(stated) {
            Some(quota) => Some(bound.special(limit, quota?, now)),
            None => planned(),
        }
    }

    /// The client's most specific grant in `limit`: by API key, then user, tenant, account and address.
    pub(in crate::engine) fn granted(
        &self,
        limit: &Limit,
        names: Names<'_>,
        now: Time,
    ) -> Option<Granted> {
        if self.state.memory.blocks.is_empty() {
            return None;
        }
        let Names {
            identity,
            account,
            ip,
        } = names;
        let named = self.digests_of(identity);
        let account = account
            .into_iter()
            .map(|name| self.digest(Kind::Account, self.policy.account_name(name).as_bytes()));
        let address = ip
            .into_iter()
            .map(|ip| self.policy.address_subject(ip).digest(&self.secret));
        self.granted_to(limit, named.chain(account).chain(address), now)
    }

    /// The grant of the first of these digests that has one.
    pub(in crate::engine) fn granted_to(
        &self,
        limit: &Limit,
        clients: impl Iterator<Item = u64>,
        now: Time,
    ) -> Option<Granted> {
        let blocks = &self.state.memory.blocks;
        let targets = clients.map(|client| self.grant_target(client, &limit.name));
        let (numbers, until) = blocks.find_grant(&limit.name, targets, now)?;
        let Some(numbers) = numbers else {
            return Some(Granted { quota: None, until });
        };
        // A reload may have given the limit another algorithm.
        let own = limit.quota();
        let fits = |quota: &Quota| {
            quota.algorithm == own.algorithm || (quota.is_fixed_window() && own.is_fixed_window())
        };
        let quota = Quota::from_numbers(numbers).filter(fits)?;
        Some(Granted {
            quota: Some(quota),
            until,
        })
    }

    fn order(
        &self,
        target: Blocked,
        who: &Who,
        effect: Effect,
        until: Time,
        reason: Option<String>,
        now: Time,
    ) -> Option<ClientRule> {
        let records = self.state.memory.blocks.records();
        let earlier = records.iter().find(|record| record.target == target);
        if earlier.is_none() && records.len() >= MAX_RECORDS {
            return None;
        }
        let stamp = now
            .as_micros()
            .max(earlier.map_or(0, |record| record.stamp + 1));
        let record = ClientRule {
            target,
            who: self.describe(who),
            reason,
            stamp,
            until: until.as_micros(),
            effect,
        };
        self.record(record.clone(), now);
        Some(record)
    }

    fn lift(&self, record: ClientRule, now: Time) {
        self.record(
            ClientRule {
                stamp: now.as_micros().max(record.stamp + 1),
                effect: Effect::Lifted,
                ..record
            },
            now,
        );
    }

    fn record(&self, record: ClientRule, now: Time) {
        self.state.memory.blocks.merge([record], now);
        if let Some(redis) = &self.redis {
            redis.broadcast.blocks_changed();
        }
    }

    /// The target under which a block on `who` is stored. A single address stands for the client that it
    /// belongs to, which for IPv6 is a prefix.
    fn block_target(&self, who: &Who) -> Blocked {
        match who {
            Who::Ip(one) if one.prefix_len() == one.max_prefix_len() => {
                Blocked::Network(self.policy.client_ip.client(one.addr()))
            }
            Who::Ip(network) => Blocked::Network(*network),
            _ => Blocked::Subject(self.client_digest(who)),
        }
    }

    /// The target under which a grant is stored: a digest that no client has. It is part of the stored
    /// formats.
    fn grant_target(&self, client: u64, limit: &str) -> Blocked {
        Blocked::Subject(self.digest(
            Kind::Name,
            &[b"grant", &client.to_le_bytes()[..], limit.as_bytes()].concat(),
        ))
    }
}
