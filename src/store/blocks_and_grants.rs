//! Clients that an operator has shut out, or has granted other numbers.
//!
//! The latest word on each client wins, and lifting a block leaves a record of its own. Instances
//! can therefore merge their lists in any order, and put them back into a Redis that has lost them.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use tokio::sync::Notify;

use crate::limit::Time;

/// An operator's latest order about one client. Its JSON form is stored in the state file and in Redis.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientRule {
    pub target: Blocked,
    /// For people: `ip 192.0.2.1`. An account appears as its digest.
    pub who: String,
    pub reason: Option<String>,
    /// Microseconds since the epoch: when the rule was made or lifted, and when its record can go.
    pub stamp: u64,
    pub until: u64,
    #[serde(flatten)]
    pub effect: Effect,
}

/// What a rule does to its client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredEffect", into = "StoredEffect")]
pub enum Effect {
    Block,
    Grant(Grant),
    /// The block or grant was ended early. The record stays, so that a merge cannot bring it back.
    Lifted,
}

/// An [`Effect`] as the state file and Redis have it. `lifted` is false only for a block.
#[derive(Serialize, Deserialize)]
struct StoredEffect {
    lifted: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    grant: Option<Grant>,
}

impl From<StoredEffect> for Effect {
    fn from(stored: StoredEffect) -> Effect {
        match stored.grant {
            Some(grant) => Effect::Grant(grant),
            None if stored.lifted => Effect::Lifted,
            None => Effect::Block,
        }
    }
}

impl From<Effect> for StoredEffect {
    fn from(effect: Effect) -> StoredEffect {
        StoredEffect {
            lifted: effect != Effect::Block,
            grant: effect.grant().cloned(),
        }
    }
}

impl Effect {
    pub fn grant(&self) -> Option<&Grant> {
        match self {
            Effect::Grant(grant) => Some(grant),
            Effect::Block | Effect::Lifted => None,
        }
    }
}

/// Other numbers for one client in one limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub limit: String,
    /// As a quota is stored. `None` is `unlimited`.
    pub numbers: Option<[u64; 4]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Blocked {
    Network(IpNet),
    /// The digest of an API key's id, a tenant, a user or an account.
    Subject(u64),
}

#[derive(Default)]
pub struct Blocks {
    list: ArcSwap<List>,
    /// Whether the list has any record. Each request asks several times, and this is cheaper.
    has_any: AtomicBool,
    writing: Mutex<()>,
    /// Notified when any client is blocked.
    news: Notify,
}

#[derive(Default)]
struct List {
    by_target: HashMap<Blocked, ClientRule>,
    /// The prefix lengths that occur among the networks.
    prefix_lengths: Vec<u8>,
    /// The limits in which anyone has a grant.
    granted: HashSet<String>,
}

impl ClientRule {
    /// The rule, with its times restated for a clock that is `micros` ahead.
    pub(super) fn shifted(self, micros: i64) -> ClientRule {
        ClientRule {
            stamp: self.stamp.saturating_add_signed(micros),
            until: self.until.saturating_add_signed(micros),
            ..self
        }
    }

    pub fn grant_in_force(&self, now: Time) -> Option<&Grant> {
        self.effect.grant().filter(|_| now.as_micros() < self.until)
    }

    pub fn blocks_at(&self, now: Time) -> bool {
        self.effect == Effect::Block && now.as_micros() < self.until
    }
}

impl Blocks {
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(SeqCst)
    }

    pub fn find(&self, target: Blocked, now: Time) -> Option<ClientRule> {
        self.list
            .load()
            .by_target
            .get(&target)
            .filter(|block| block.blocks_at(now))
            .cloned()
    }

    /// The numbers and the end of the grant in `limit`, of the first of `targets` that has one.
    pub fn find_grant(
        &self,
        limit: &str,
        mut targets: impl Iterator<Item = Blocked>,
        now: Time,
    ) -> Option<(Option<[u64; 4]>, Time)> {
        let list = self.list.load();
        if !list.granted.contains(limit) {
            return None;
        }
        targets.find_map(|target| {
            let record = list.by_target.get(&target)?;
            Some((
                record.grant_in_force(now)?.numbers,
                Time::from_micros(record.until),
            ))
        })
    }

    /// A block on any network that holds `ip`.
    pub fn find_address(&self, ip: IpAddr, now: Time) -> Option<ClientRule> {
        if self.is_empty() {
            return None;
        }
        let list = self.list.load();
        let mut networks = list
            .prefix_lengths
            .iter()
            .filter_map(|&length| IpNet::new(ip, length).ok());
        networks.find_map(|network| self.find(Blocked::Network(network.trunc()), now))
    }

    /// Returns when anyone is next blocked. That counts from this call, not from the first poll.
    pub fn news(&self) -> impl Future<Output = ()> {
        self.news.notified()
    }

    /// Returns when a new block covers `ip`.
    pub async fn until_blocked(&self, ip: IpAddr, clock: fn() -> Time) {
        let mut news = self.news.notified();
        loop {
            news.await;
            news = self.news.notified();
            if self.find_address(ip, clock()).is_some() {
                return;
            }
        }
    }

    /// Every record, those of lifted blocks included.
    pub fn records(&self) -> Vec<ClientRule> {
        self.list.load().by_target.values().cloned().collect()
    }

    /// Takes in the records that are newer than those here, and drops those that have run out.
    pub fn merge(&self, records: impl IntoIterator<Item = ClientRule>, now: Time) {
        let _writing = self.writing.lock();
        let mut by_target = self.list.load().by_target.clone();
        let mut is_news = false;
        for record in records {
            if by_target
                .get(&record.target)
                .is_none_or(|known| known.stamp < record.stamp)
            {
                is_news |= record.blocks_at(now);
                by_target.insert(record.target, record);
            }
        }
        by_target.retain(|_, block| now.as_micros() < block.until);
        let length = |target: &Blocked| {
            if let Blocked::Network(network) = target {
                Some(network.prefix_len())
            } else {
                None
            }
        };
        let mut prefix_lengths: Vec<u8> = by_target.keys().filter_map(length).collect();
        prefix_lengths.sort_unstable();
        prefix_lengths.dedup();
        let granted = by_target
            .values()
            .filter_map(|record| Some(record.effect.grant()?.limit.clone()))
            .collect();
        self.has_any.store(!by_target.is_empty(), SeqCst);
        self.list.store(Arc::new(List {
            by_target,
            prefix_lengths,
            granted,
        }));
        if is_news {
            self.news.notify_waiters();
        }
    }

    pub fn sweep(&self, now: Time) {
        if self
            .list
            .load()
            .by_target
            .values()
            .any(|block| now.as_micros() >= block.until)
        {
            self.merge([], now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_effect_keeps_its_stored_form() {
        let grant = Grant {
            limit: "l".into(),
            numbers: Some([1, 2, 3, u64::MAX]),
        };
        let granted = r#"true,"grant":{"limit":"l","numbers":[1,2,3,18446744073709551615]}"#;
        for (effect, lifted) in [
            (Effect::Block, "false"),
            (Effect::Lifted, "true"),
            (Effect::Grant(grant), granted),
        ] {
            let stored = format!(
                r#"{{"target":{{"subject":7}},"who":"a","reason":null,"stamp":1,"until":2,"lifted":{lifted}}}"#
            );
            let rule: ClientRule = serde_json::from_str(&stored).unwrap();
            assert_eq!(rule.effect, effect);
            assert_eq!(serde_json::to_string(&rule).unwrap(), stored);
        }
    }
}
