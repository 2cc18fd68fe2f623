//! A limit of the policy, bound to the table that counts it.

use std::sync::Arc;

use super::shares::Shares;
use crate::limit::{Quota, Time};
use crate::policy::{Limit, OnStoreError, Wording};
use crate::store::{BoundQuota, Memory, Table};

pub(super) struct BoundLimit {
    pub table: Arc<Table>,
    /// One for each of the limit's tiers. `None` is `unlimited`.
    pub tiers: Vec<Option<BoundTier>>,
    /// The numbers of `on_store_error`.
    pub fallback: Option<BoundTier>,
    /// Set if the limit is fair.
    pub shares: Option<Arc<Shares>>,
}

/// One set of a limit's numbers: as its table knows them, and as clients are told of them.
pub(super) struct BoundTier {
    pub numbers: BoundQuota,
    pub wording: Wording,
}

impl BoundLimit {
    /// Finds or makes the limit's table, and puts its numbers in force there.
    pub fn new(
        limit: &Limit,
        memory: &Memory,
        shares: Option<Arc<Shares>>,
        now: Time,
    ) -> BoundLimit {
        let table = memory.table(&limit.identity(), limit.max_keys, limit.is_global());
        let bind = |name: &str, quota: Quota| BoundTier {
            numbers: table.declare(name, quota, now),
            wording: limit.wording(&quota),
        };
        let tiers = limit
            .tiers
            .iter()
            .map(|tier| Some(bind(&tier.name, tier.quota?)))
            .collect();
        let fallback = match limit.on_store_error {
            OnStoreError::Local(Some(quota)) => Some(bind("fallback", quota)),
            _ => None,
        };
        BoundLimit {
            table,
            tiers,
            fallback,
            shares,
        }
    }
}
