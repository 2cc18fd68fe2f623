//! What events and firewalls need to know about allowances. No decision about a request depends on it.

use std::net::IpAddr;

use futures_util::future::join_all;
use ipnet::IpNet;

use super::operator::key_index;
use super::{DecisionInfo, Engine, Take, Verdict, Who};
use crate::limit::{Ask, Cause, Reading, Time};
use crate::policy::{Auth, AuthKind, Identity, Subject, Value, show_digest};
use crate::request::{Head, Request, Target, parse_network};
use crate::store::{BoundQuota, Charge, Memory, Mode};

/// How many allowances are read from Redis at once.
pub const READS_AT_ONCE: usize = 16;

/// Whether an allowance's use has reached some amount.
pub enum UseCheck {
    /// Settled use has. The reading is that of a refusal.
    Reached(Reading),
    /// It is too early to say: requests in flight hold the difference, or Redis is down.
    Unknown,
    Below,
}

impl Engine {
    /// The label of the allowance that a request has drawn on. It is the allowance's digest if the key is in
    /// the request's body, which is gone by now.
    pub fn allowance_label(
        &self,
        info: &DecisionInfo<'_>,
        verdict: &Verdict<'_>,
        (head, ip): (Head<'_>, IpAddr),
    ) -> String {
        if let Some(take) = self.take_behind(info, verdict) {
            return take.subject.label(&self.secret);
        }
        let key = key_index::key(&self.bound[verdict.index].table, verdict.subject);
        let indexed = (self.state.key_index.allowances).update(key, |entry| entry.label.clone());
        let from_head = || {
            let target = Target::parse(head.path()).ok()?;
            let request = Request {
                head,
                ip,
                target: &target,
                body: None,
            };
            let subject = info.subject(&self.policy, &request, verdict.index)?;
            (subject.digest(&self.secret) == verdict.subject).then(|| subject.label(&self.secret))
        };
        (indexed.or_else(from_head)).unwrap_or_else(|| show_digest(verdict.subject))
    }

    /// The client whose allowance a verdict is about. A call of the decision API names one for each entry.
    pub fn client_behind<'a>(
        &self,
        info: &'a DecisionInfo<'a>,
        verdict: &Verdict<'_>,
    ) -> &'a Identity<'a> {
        self.take_behind(info, verdict)
            .map_or(&info.identity, |take| &take.identity)
    }

    fn take_behind<'a>(
        &self,
        info: &'a DecisionInfo<'a>,
        verdict: &Verdict<'_>,
    ) -> Option<&'a Take<'a>> {
        let mut takes = info.order.as_ref()?.takes.iter();
        takes.find(|take| {
            take.index == verdict.index && take.subject.digest(&self.secret) == verdict.subject
        })
    }

    /// If `user` is in a password file it is an account's name, which is stored only as this digest.
    pub fn digest_if_account(&self, user: &str) -> Option<String> {
        let is_listed = |auth: &Auth| matches!(&auth.kind, AuthKind::Basic(basic) if basic.users.contains_key(user));
        let digest = || self.client_digest(&Who::Account(user.to_owned()));
        self.policy
            .auth
            .iter()
            .any(is_listed)
            .then(|| show_digest(digest()))
    }

    /// Whether the counts of the limit with this name are shared with other instances.
    pub fn is_shared(&self, limit: &str) -> bool {
        let mut limits = self.policy.limits.iter();
        limits.any(|other| other.name == limit && self.redis_for(other).is_some())
    }

    /// Whether `subject` has used `amount` units of a limit, under these `numbers`. Holds do not count, since
    /// an estimate of tokens can be far above what is charged in the end.
    pub async fn check_use(
        &self,
        (limit, numbers): (&str, [u64; 4]),
        subject: u64,
        amount: u64,
        now: Time,
    ) -> UseCheck {
        let index = self.policy.limit_index(limit);
        let tiers = index
            .into_iter()
            .flat_map(|index| self.bound[index].all_tiers());
        let found =
            (tiers.map(|tier| &tier.numbers)).find(|tier| tier.quota.to_numbers() == numbers);
        let (Some(index), Some(tier)) = (index, found) else {
            return UseCheck::Below;
        };
        // So many units fit only if less than `amount` is used.
        let units = tier.quota.capacity.saturating_sub(amount) + 1;
        let Some(reading) = self.read_store(index, tier, subject, units, now).await else {
            return UseCheck::Unknown;
        };
        match reading.refused {
            Some(Cause::Used | Cause::Locked) => UseCheck::Reached(reading),
            Some(Cause::Held) => UseCheck::Unknown,
            _ => UseCheck::Below,
        }
    }

    /// Every address or network that the limit at `index` has locked out, as far as this instance has seen.
    /// While Redis is down, a lockout is taken to last as long as it did when it was last seen.
    pub async fn locked_out_networks(&self, index: usize, now: Time) -> Vec<IpNet> {
        let mut candidates = Vec::new();
        for found in self.locked(now).filter(|found| found.limit == index) {
            // A client may choose a name that looks like an address. Its digest is another.
            let network = parse_network(&found.label).filter(|network| {
                Subject::of(Value::Network(*network)).digest(&self.secret) == found.subject
            });
            candidates.extend(network.zip(found.tier).map(|pair| (pair, found.subject)));
        }
        let mut locked = Vec::new();
        for some in candidates.chunks(READS_AT_ONCE) {
            let reads = some.iter().map(|&((network, tier), subject)| async move {
                let reading = self.read_store(index, &tier.numbers, subject, 1, now).await;
                let is_locked =
                    reading.is_none_or(|reading| reading.refused == Some(Cause::Locked));
                is_locked.then_some(network)
            });
            locked.extend(join_all(reads).await.into_iter().flatten());
            tokio::task::consume_budget().await;
        }
        locked
    }

    /// What the limit's own store would say to a request for `units`. `None` if that is Redis, and it is down.
    async fn read_store(
        &self,
        index: usize,
        numbers: &BoundQuota,
        subject: u64,
        units: u64,
        now: Time,
    ) -> Option<Reading> {
        let limit = &self.policy.limits[index];
        let ask = Ask {
            units,
            ..Ask::default()
        };
        let mut charge = [Charge::new(
            &self.bound[index].table,
            numbers,
            subject,
            ask,
            Mode::Peek,
        )];
        charge[0].is_long = limit.is_long(&numbers.quota);
        match self.redis_for(limit) {
            Some(redis) => redis.take(&mut charge, || subject, now).await.ok()?,
            None => Memory::take(&mut charge, now),
        };
        Some(charge[0].reading)
    }
}
