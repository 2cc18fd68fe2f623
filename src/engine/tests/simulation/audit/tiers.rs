//! Which numbers govern a client: a grant's, its key's, its plan's, or the rule's.

use super::Audit;
use crate::engine::Who;
use crate::engine::tests::simulation::ledger::{Allowance, Claim, Place};
use crate::engine::tests::simulation::request::Visit;
use crate::engine::tests::simulation::rule::{Store, Tier, resized};
use crate::limit::{Quota, Time};

pub struct Grant {
    pub who: Who,
    pub rule: usize,
    pub tier: Tier,
    pub until: Time,
}

impl Audit {
    /// The latest word on a client stands, even when it has run out.
    pub fn grant_of(&self, visit: &Visit, index: usize) -> Option<&Grant> {
        let who = visit.who(&visit.setup.rules[index])?;
        let latest = self
            .grants
            .iter()
            .rfind(|grant| grant.rule == index && grant.who == who);
        latest.filter(|grant| self.now < grant.until)
    }

    /// `None` if the rule's own numbers govern.
    pub fn tier(&self, visit: &Visit, index: usize) -> Option<Tier> {
        let granted = self.grant_of(visit, index).map(|grant| grant.tier);
        granted.or(visit.holder.tier(&visit.setup.rules[index]))
    }

    /// The units that count against the visit's allowance in a rule, whichever numbers they were counted
    /// under. The visit's client must not be unlimited there.
    pub fn used(&mut self, visit: &Visit, index: usize) -> u64 {
        let claim = self.claim(visit, index);
        let quota = self.quota(visit, &claim);
        self.ledger.book(&claim.allowance).used(&quota, self.now)
    }

    pub(super) fn claim(&self, visit: &Visit, index: usize) -> Claim {
        let rule = &visit.setup.rules[index];
        let place = match rule.store {
            Store::Local => Place::Memory,
            _ if self.is_redis_down => Place::StandIn,
            _ => Place::Redis,
        };
        let tier = self.tier(visit, index).map(|tier| {
            tier.of(rule)
                .expect("exact: it is counted, though unlimited")
        });
        Claim {
            allowance: Allowance {
                rule: index,
                whose: visit.whose(rule),
                place,
            },
            units: visit.units(rule),
            capacity: tier.map(|quota| quota.capacity),
        }
    }

    /// Memory has the latest numbers. Redis is told those that the request arrived under.
    pub(super) fn quota(&self, visit: &Visit, claim: &Claim) -> Quota {
        let is_in_redis = claim.allowance.place == Place::Redis;
        let setup = if is_in_redis {
            &visit.setup
        } else {
            &self.setup
        };
        let rule = &setup.rules[claim.allowance.rule];
        let mut quota = resized(rule.quota, claim.capacity.unwrap_or(rule.quota.capacity));
        if matches!(rule.store, Store::Leased(_)) && is_in_redis {
            quota.capacity += quota.capacity / 10;
        }
        quota
    }
}
