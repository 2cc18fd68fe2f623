//! Admits requests under one policy. The proxy and `replay` both drive it, each with its own clock.

mod admission;
mod device;
mod inspect;
mod login;
mod permit;
mod queue;
mod recent;
mod shedding;
mod stage;
#[cfg(test)]
mod tests;
mod tokens;

use std::sync::Arc;

pub use admission::{Admission, Recorded, Refusal, Step};
pub use inspect::{Usage, Who};
pub use permit::{Answer, Verdict};

use crate::config::Upstream;
use crate::limit::Time;
use crate::policy::{Limit, OnStoreError, Placement, Policy, Secret, Wording};
use crate::store::{BoundQuota, Memory, RedisStore, Table};

/// What outlives a reload.
#[derive(Default)]
pub struct State {
    pub memory: Memory,
    pub queues: queue::Queues,
    recent: recent::Recent,
    in_flight: shedding::InFlight,
}

pub struct Engine {
    pub policy: Policy,
    pub secret: Secret,
    pub state: Arc<State>,
    /// Without it, every limit is counted in memory.
    pub redis: Option<Arc<RedisStore>>,
    pub tokens: tokens::Tokens,
    /// One for each of the policy's limits.
    bound: Vec<BoundLimit>,
    /// One for each of the policy's routes.
    gates: Vec<Option<shedding::Gate>>,
}

/// Where one limit's counts are, and its numbers as that table knows them.
struct BoundLimit {
    table: Arc<Table>,
    /// One for each of the limit's tiers.
    tiers: Vec<Option<BoundQuota>>,
    /// The numbers of `on_store_error`.
    fallback: Option<BoundQuota>,
    /// For each of the above, by its id.
    wordings: foldhash::HashMap<u32, Wording>,
}

impl Engine {
    /// Puts the policy's numbers in force in `state`, so the engine must then be used.
    pub fn new(
        policy: Policy,
        upstreams: &[Upstream],
        secret: Secret,
        state: Arc<State>,
        redis: Option<Arc<RedisStore>>,
        now: Time,
    ) -> Engine {
        let bound: Vec<_> = policy
            .limits
            .iter()
            .map(|limit| BoundLimit::new(limit, &state.memory, now))
            .collect();
        let identities: foldhash::HashSet<_> =
            bound.iter().map(|bound| bound.table.identity()).collect();
        state
            .memory
            .retain(|identity| identities.contains(identity));
        let gates = state.in_flight.gates(&policy.routes, upstreams);
        let tokens = tokens::Tokens::new(policy.jwt.as_ref());
        Engine {
            policy,
            secret,
            state,
            redis,
            tokens,
            bound,
            gates,
        }
    }

    /// Each limit, with its table.
    pub fn tables(&self) -> impl Iterator<Item = (&Limit, &Table)> {
        self.policy
            .limits
            .iter()
            .zip(self.bound.iter().map(|bound| &*bound.table))
    }

    pub fn wording(&self, verdict: &Verdict<'_>) -> &Wording {
        &self.bound[verdict.index].wordings[&verdict.numbers]
    }

    /// Sheds some idle keys. Thirty-two calls visit them all.
    pub fn sweep(&self, now: Time) {
        self.bound.iter().for_each(|bound| bound.table.sweep(now));
        self.state.memory.blocks.sweep(now);
    }

    /// Redis, if it holds this limit's counts.
    fn redis_for(&self, limit: &Limit) -> Option<&Arc<RedisStore>> {
        self.redis
            .as_ref()
            .filter(|_| limit.placement != Placement::Local)
    }
}

impl BoundLimit {
    fn new(limit: &Limit, memory: &Memory, now: Time) -> BoundLimit {
        let table = memory.table(&limit.identity(), limit.max_keys, limit.is_global());
        let tiers: Vec<_> = limit
            .tiers
            .iter()
            .map(|tier| Some(table.declare(&tier.name, tier.quota?, now)))
            .collect();
        let fallback = match limit.on_store_error {
            OnStoreError::Local(Some(quota)) => Some(table.declare("fallback", quota, now)),
            _ => None,
        };
        let all = tiers.iter().chain([&fallback]).flatten();
        let wordings = all
            .map(|numbers| (numbers.id, limit.wording(&numbers.quota)))
            .collect();
        BoundLimit {
            table,
            tiers,
            fallback,
            wordings,
        }
    }
}
