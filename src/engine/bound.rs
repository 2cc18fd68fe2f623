//! A limit of the policy, bound to the table that counts it.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::shares::Shares;
use crate::limit::{Quota, Time};
use crate::policy::{Limit, OnStoreError, Wording, describe_numbers};
use crate::store::{BoundQuota, Memory, Table};

/// The different numbers that grants and verified keys can give one limit, under one config.
const MAX_SPECIAL: usize = 1_024;

pub(super) struct BoundLimit {
    /// Tiers that the file does not have, made when they are first needed, and their places.
    special: OnceLock<Box<[OnceLock<BoundTier>]>>,
    places: Mutex<HashMap<Quota, usize>>,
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
            special: OnceLock::new(),
            places: Mutex::default(),
        }
    }

    /// The tier for numbers that the file does not have. `None` if there are too many such.
    pub fn special(&self, limit: &Limit, quota: Quota, now: Time) -> Option<&BoundTier> {
        let mut places = self.places.lock();
        let next = places.len();
        let place = if next < MAX_SPECIAL {
            *places.entry(quota).or_insert(next)
        } else {
            *places.get(&quota)?
        };
        drop(places);
        let all = self
            .special
            .get_or_init(|| (0..MAX_SPECIAL).map(|_| OnceLock::new()).collect());
        Some(all[place].get_or_init(|| {
            BoundTier {
                numbers: self.table.declare(
                    &format!("own {}", describe_numbers(&quota)),
                    quota,
                    now,
                ),
                wording: limit.wording(&quota),
            }
        }))
    }

    /// Every tier that is in use.
    pub fn all_tiers(&self) -> impl Iterator<Item = &BoundTier> {
        let special = self
            .special
            .get()
            .into_iter()
            .flatten()
            .map_while(OnceLock::get);
        self.tiers
            .iter()
            .chain([&self.fallback])
            .flatten()
            .chain(special)
    }
}
