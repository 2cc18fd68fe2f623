//! Admits requests under one policy. The proxy and `replay` both drive it, each with its own clock.
//!
//! [`Engine::admit`] runs a request's [`Pipeline`](crate::policy::Pipeline), and returns its [`Phase`].
//! `phase.rs` draws the states. Whatever a request holds is owned by the value that stands for its state, so
//! no exit can leak it.

mod admission;
mod api;
mod billing;
mod bound_limit;
mod capped_work;
mod charges;
mod decision_info;
mod event_lookups;
mod fair;
mod holds;
mod identity;
mod in_flight;
mod limit_verdict;
mod login;
mod operator;
mod permit;
mod phase;
mod queue;
mod refusal;
mod shortage;
mod simulated_requests;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use admission::AuthService;
pub use api::hold_table::HoldId;
pub use api::holds::SettleError;
pub use api::idempotency::IdLock;
pub use api::take_request::{Take, TakeOrder};
pub use billing::record_usage::payers;
pub use billing::settlement::Settlement;
pub use capped_work::CappedWork;
pub use decision_info::{DecisionInfo, LoggedRequest, LoginAttempt};
pub use event_lookups::{READS_AT_ONCE, UseCheck};
pub use identity::challenge_verifier::SolutionResult;
pub use identity::crawler_and_geo::{CrawlerAddresses, CrawlerList};
pub use identity::reverse_dns::HostCheck;
pub use identity::verified_keys::{KeyService, Verdict as KeyVerdict};
pub use identity::visitor_stats::ChallengeEvent;
pub use in_flight::{Capacity, CapacityReport, MaxInFlight};
pub use limit_verdict::{Verdict, Verdicts};
pub use operator::allowance_usage::Usage;
pub use operator::client_name::Who;
pub use operator::find_allowances::AllowanceQuery;
pub use permit::Permit;
pub use phase::{AssumedIdentity, NeedsBody, Phase, Refused, Visibility, Waiting};
pub use refusal::Refusal;
pub use simulated_requests::{Agenda, Pending};

use crate::limit::{Ends, Quota, Time};
use crate::policy::{
    ApiKeys, Fair, Identity, Kind, Limit, MatchContext, Policy, Secret, StoreKind, Subject, Value,
};
use crate::store::usage::Ledger;
use crate::store::{Blocked, ClientRule, Memory, RedisBacklog, RedisStore, Table};
use bound_limit::BoundLimit;
use fair::{FairClient, Shares};

/// The engine's state that outlives a reload. The engines of successive configs share it.
#[derive(Default)]
pub struct EngineState {
    pub memory: Memory,
    pub usage: Ledger,
    pub api_holds: api::hold_table::ApiHolds,
    pub api_replies: api::idempotency_table::ApiReplies,
    pub files: crate::static_files::StaticFiles,
    passwords: identity::password_checks::PasswordChecks,
    pub redis_backlog: Arc<RedisBacklog>,
    pub verified: Arc<identity::verified_keys::VerifiedKeys>,
    pub crawlers: CrawlerAddresses,
    pub solutions: identity::challenge_verifier::SolutionChecker,
    pub visitors: identity::visitor_stats::VisitorStats,
    keys: identity::current_keys::CurrentKeys,
    reasoning_models: billing::reasoning_models::ReasoningModels,
    /// Set at the end of a drain, so that requests which are still being metered are settled.
    pub shutdown: tokio::sync::SetOnce<()>,
    pub queues: Arc<queue::waiters::Queues>,
    shares: fair::Registry,
    page_loads: fair::page_loads::PageLoads,
    /// Notified when no key in the JWKS verifies a JWT.
    pub unknown_key: tokio::sync::Notify,
    pub key_index: operator::key_index::KeyIndex,
    /// Digests of the last four wrong passwords for each account and address, so that a repeat is not counted
    /// twice.
    wrong_passwords: crate::store::ExpiringMap<(), 100_000, 4>,
    /// Digests of the Basic credentials that an upstream has recently been shown to require.
    proved_passwords: crate::store::ExpiringMap<(), 100_000, 4>,
    pub in_flight: in_flight::InFlight,
}

/// A policy, joined to the stores that keep its counts.
pub struct Engine {
    pub policy: Policy,
    pub secret: Secret,
    pub state: Arc<EngineState>,
    /// The Redis store. Without one, every limit is counted in memory.
    pub redis: Option<Arc<RedisStore>>,
    pub tokens: identity::jwt_cache::JwtCache,
    /// The client of the key service. Without one, no API key is verified.
    pub key_service: Option<KeyService>,
    /// The client of the services in `auth`. Without one, their routes respond with 503.
    pub auth_service: Option<AuthService>,
    /// Whether any limit or upstream has `fair`.
    has_fair: bool,
    /// The table and tiers of each of the policy's limits, by index.
    bound: Vec<BoundLimit>,
    /// The `max_in_flight` limit, if any, of each of the policy's routes, by index.
    route_slots: Vec<Option<in_flight::RouteSlots>>,
}

impl Engine {
    /// Builds the engine for a policy. This puts the policy's numbers in force in the shared `state`, so the
    /// caller must go on to use the engine. `upstreams` are in the order in which routes name them.
    pub fn new(
        policy: Policy,
        upstreams: &[Capacity],
        secret: Secret,
        state: Arc<EngineState>,
        redis: Option<Arc<RedisStore>>,
        now: Time,
    ) -> Engine {
        let salt = Subject::of(Value::Text(Kind::Account, b"shares".into())).digest(&secret);
        let shares =
            |name: &str, fair: &Fair| state.shares.shares(&format!("{name} by {}", fair.by), salt);
        let bind = |limit: &Limit| {
            let shares = limit
                .fair
                .as_ref()
                .map(|fair| shares(&limit.identity(), fair));
            BoundLimit::new(limit, &state.memory, shares, now)
        };
        let bound: Vec<BoundLimit> = policy.limits.iter().map(bind).collect();
        let identities: foldhash::HashSet<&str> =
            bound.iter().map(|limit| limit.table.identity()).collect();
        state
            .memory
            .retain(|identity| identities.contains(identity));
        let route_slots = state
            .in_flight
            .route_slots(&policy.routes, upstreams, shares, now);
        *state.key_index.secret.lock() = Some(secret.clone());
        let tokens = identity::jwt_cache::JwtCache::new(policy.jwt.as_ref());
        state.verified.follow(
            policy
                .api_keys
                .as_ref()
                .and_then(|keys| keys.verify.as_ref()),
        );
        state.keys.replace(policy.api_keys.clone());
        Engine {
            has_fair: policy.limits.iter().any(|limit| limit.fair.is_some())
                || upstreams.iter().any(|upstream| upstream.fair.is_some()),
            key_service: None,
            auth_service: None,
            policy,
            secret,
            state,
            redis,
            tokens,
            bound,
            route_slots,
        }
    }

    /// Each limit, with its table.
    pub fn tables(&self) -> impl Iterator<Item = (&Limit, &Table)> {
        let tables = self.bound.iter().map(|limit| &*limit.table);
        self.policy.limits.iter().zip(tables)
    }

    /// Drops some idle keys from each table. Thirty-two calls visit every key.
    pub fn sweep(&self, now: Time) {
        for limit in &self.bound {
            limit.table.sweep(now);
        }
        self.state.memory.blocks.sweep(now);
    }

    /// Where the windows of `subject` end, for a limit that is a fixed window.
    fn window_ends(
        &self,
        limit: &Limit,
        quota: &Quota,
        subject: &Subject<'_>,
        identity: &Identity<'_>,
        now: Time,
    ) -> Ends {
        let billing_day = |keys: &ApiKeys| self.state.verified.billing_days.of(keys, identity);
        self.policy.window_ends(
            limit,
            quota,
            subject,
            billing_day,
            self.state.memory.wall(now),
        )
    }

    /// The Redis store, if it holds this limit's counts.
    fn redis_for(&self, limit: &Limit) -> Option<&Arc<RedisStore>> {
        self.redis
            .as_ref()
            .filter(|_| limit.placement != StoreKind::Local)
    }

    /// The request's client, among those that share `allowance`.
    fn member(&self, fair: &Fair, allowance: u64, context: &MatchContext<'_>) -> FairClient {
        let client = fair
            .client(context, &self.policy.client_ip)
            .digest(&self.secret);
        FairClient::new(allowance, client, fair.weight(context.identity))
    }

    /// The request's client in a fair limit, in its group if the limit is shared among visitors.
    fn limit_client(
        &self,
        (fair, shares): (&Fair, &Shares),
        allowance: u64,
        context: &MatchContext<'_>,
        now: Time,
    ) -> FairClient {
        let mut client = self.member(fair, allowance, context);
        if let Some(settings) = self
            .policy
            .visitors
            .as_ref()
            .filter(|_| fair.is_by_visitor())
        {
            let began = self
                .state
                .memory
                .wall(shares.shortages.began(allowance, now));
            client.join_group(context.identity, settings, began);
        }
        client
    }

    /// The digest under which a client with this name is counted and blocked.
    fn digest(&self, kind: Kind, name: &[u8]) -> u64 {
        Subject::of(Value::Text(kind, name.into())).digest(&self.secret)
    }

    /// The digests of the client's API key, user and tenant, the most specific first.
    fn digests_of(&self, identity: &Identity<'_>) -> impl Iterator<Item = u64> {
        let digest = |kind, name: &str| self.digest(kind, name.as_bytes());
        let [key, tenant] = match identity.listed() {
            Some(key) => {
                let both = || {
                    [
                        digest(Kind::ApiKey, &key.id),
                        digest(Kind::Tenant, &key.tenant),
                    ]
                };
                key.digests.get_or_init(both).map(Some)
            }
            None => [
                identity.api_key().map(|id| digest(Kind::ApiKey, id)),
                identity.tenant().map(|name| digest(Kind::Tenant, name)),
            ],
        };
        let user = identity.user().map(|name| digest(Kind::User, name));
        [key, user, tenant].into_iter().flatten()
    }

    fn find_block(&self, kind: Kind, name: &str, now: Time) -> Option<ClientRule> {
        let target = Blocked::Subject(self.digest(kind, name.as_bytes()));
        self.state.memory.blocks.find(target, now)
    }
}
