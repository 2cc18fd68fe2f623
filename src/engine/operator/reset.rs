//! Clears a client's counts, here and on the other instances.

use serde::{Deserialize, Serialize};

use super::find_allowances::AllowanceQuery;
use crate::engine::Engine;
use crate::engine::fair::FairClient;
use crate::limit::{Ask, Time};
use crate::store::{BoundQuota, Charge, Mode, Unavailable};

/// A reset, in the form in which it goes to other instances through Redis.
#[derive(Serialize, Deserialize)]
struct Reset {
    /// The allowances to clear, each as its limit's name and its subject's digest.
    allowances: Vec<(String, u64)>,
    /// The fair shares to clear, each as its limit's name, its allowance's digest and its client's digest.
    #[serde(default)]
    shares: Vec<(String, u64, u64)>,
    /// The client's digest, for allowances with combined keys that only another instance has seen
    /// refuse.
    client: u64,
    limit: Option<String>,
}

/// What a reset has cleared.
#[derive(Default)]
pub struct Cleared {
    pub limits: Vec<String>,
    /// The allowances that the named client shares with others, each as its limit's name and whose it is.
    pub shared: Vec<(String, String)>,
}

/// Where counts are cleared.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Memory,
    Everywhere,
}

impl Engine {
    /// Clears the client's own allowances, or else whichever it has in the named limit. If Redis is down,
    /// memory is still cleared.
    ///
    /// For a client that is over its fair share of an allowance, only that share is cleared. Clearing the
    /// allowance would refill it for everyone.
    pub async fn reset(
        &self,
        question: &AllowanceQuery,
        now: Time,
    ) -> Result<Cleared, Unavailable> {
        let mut allowances = Vec::new();
        let mut shares = Vec::new();
        let mut cleared = Cleared::default();
        for found in self.search(question, now).await {
            let name = &self.policy.limits[found.limit].name;
            if let Some(member) = &found.member {
                shares.push((name.clone(), found.subject, member.digest()));
                cleared.limits.push(name.clone());
            }
            let is_wanted = match (question.share, found.own) {
                (Some(_), _) => false,
                (None, true) => true,
                (None, false) => question.limit.is_some() && !self.is_over_share(&found, now).await,
            };
            if is_wanted {
                self.state
                    .key_index
                    .forget_unlimited(&self.bound[found.limit].table, found.subject);
                allowances.push((name.clone(), found.subject));
                if !found.own && question.subjects.is_none() {
                    cleared.shared.push((name.clone(), found.label));
                }
                cleared.limits.push(name.clone());
            }
        }
        let whole_client = question
            .who
            .as_ref()
            .filter(|_| question.subjects.is_none());
        let reset = Reset {
            allowances,
            shares,
            client: whole_client.map_or(0, |who| self.client_digest(who)),
            limit: question
                .limit
                .map(|index| self.policy.limits[index].name.clone()),
        };
        self.clear_shares(&reset.shares);
        self.clear(&reset.allowances, Reach::Everywhere, now)
            .await?;
        if let Some(redis) = &self.redis {
            let notice = serde_json::to_value(&reset).unwrap_or_default();
            redis.broadcast.post(notice, now).await?;
        }
        cleared.limits.dedup();
        Ok(cleared)
    }

    /// Exchanges blocks and resets with the other instances.
    pub async fn sync(&self, now: Time) -> Result<(), Unavailable> {
        let Some(redis) = &self.redis else {
            return Ok(());
        };
        for notice in redis.broadcast.sync(&self.state.memory.blocks, now).await? {
            let Ok(reset) = serde_json::from_value::<Reset>(notice) else {
                continue;
            };
            self.clear_shares(&reset.shares);
            // What the sender knew of is already cleared in Redis, and may have been used again
            // since.
            self.clear(&reset.allowances, Reach::Memory, now).await?;
            let mut seen_only_here = Vec::new();
            for entry in self.state.key_index.of(reset.client, now) {
                let allowance = (entry.limit, entry.subject);
                let is_wanted = reset.limit.as_ref().is_none_or(|name| *name == allowance.0);
                if is_wanted && !reset.allowances.contains(&allowance) {
                    seen_only_here.push(allowance);
                }
            }
            self.clear(&seen_only_here, Reach::Everywhere, now).await?;
        }
        Ok(())
    }

    /// Forgets the recent use by which each client's fair share is judged. Every instance keeps its own.
    fn clear_shares(&self, clients: &[(String, u64, u64)]) {
        for (name, allowance, client) in clients {
            let index = self.policy.limit_index(name);
            if let Some(shares) = index.and_then(|index| self.bound[index].shares.as_ref()) {
                shares.forget(&FairClient::new(*allowance, *client, 1));
            }
        }
    }

    /// Clears each allowance under every window length that its limit's plans have, since the client's plan
    /// may not be known.
    async fn clear(
        &self,
        allowances: &[(String, u64)],
        reach: Reach,
        now: Time,
    ) -> Result<(), Unavailable> {
        let mut remote = Vec::new();
        for (name, subject) in allowances {
            let Some(index) = self.policy.limit_index(name) else {
                continue;
            };
            let bound = &self.bound[index];
            let is_in_redis = self.redis_for(&self.policy.limits[index]).is_some();
            let tiers = bound.all_tiers();
            let mut shapes: Vec<&BoundQuota> = tiers.map(|tier| &tier.numbers).collect();
            shapes.sort_by_key(|numbers| numbers.quota.shape());
            shapes.dedup_by_key(|numbers| numbers.quota.shape());
            for numbers in shapes {
                let charge = Charge {
                    is_long: self.policy.limits[index].is_long(&numbers.quota),
                    ..Charge::new(&bound.table, numbers, *subject, Ask::default(), Mode::Peek)
                };
                if let Some(redis) = &self.redis {
                    redis.forget_balance(&charge, now);
                }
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
