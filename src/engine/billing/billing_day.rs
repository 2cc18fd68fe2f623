//! Finds the day on which a customer's months start.
//!
//! The key service states a billing day for a key, and it holds for the key's whole tenant. A user of
//! that tenant who has only a token must get the same months, so the tenants' days are remembered.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::policy::{ApiKey, ApiKeys, BillingDay, Identity};

const VERSION: u32 = 1;
/// The most tenants that are remembered.
const MAX_TENANTS: usize = 262_144;

/// The billing days that the key service has stated, by tenant.
#[derive(Default)]
pub struct BillingDays {
    days: RwLock<HashMap<String, i8>>,
    has_changed: AtomicBool,
}

/// The JSON form in which the billing days are kept in `state_dir`.
#[derive(Serialize, Deserialize)]
struct Stored<D> {
    version: u32,
    days: D,
}

impl BillingDays {
    pub(in crate::engine) fn learn(&self, key: &ApiKey) {
        let Some(day) = key.billing_day else { return };
        let mut days = self.days.write();
        if days.len() < MAX_TENANTS || days.contains_key(&key.tenant) {
            let is_new = days.insert(key.tenant.clone(), day) != Some(day);
            self.has_changed.fetch_or(is_new, Relaxed);
        }
    }

    /// The billing day of the client's API key, or else that of its tenant.
    pub fn of(&self, keys: &ApiKeys, identity: &Identity<'_>) -> BillingDay {
        let of_tenant = || self.days.read().get(identity.tenant()?).copied();
        match keys.billing_day(identity).or_else(of_tenant) {
            None if keys.verify.is_some() && identity.listed().is_none() => BillingDay::Unknown,
            day => day.into(),
        }
    }

    /// Marks the billing days as changed, so that they are saved again.
    pub fn note_change(&self) {
        self.has_changed.store(true, Relaxed);
    }

    /// The days as JSON, if they have changed since the last call.
    pub fn export(&self) -> Option<String> {
        let days = self
            .has_changed
            .swap(false, Relaxed)
            .then(|| self.days.read())?;
        serde_json::to_string(&Stored {
            version: VERSION,
            days: &*days,
        })
        .ok()
    }

    pub fn import(&self, text: &str) {
        if let Ok(Stored {
            version: VERSION,
            days,
        }) = serde_json::from_str::<Stored<HashMap<String, i8>>>(text)
        {
            self.days
                .write()
                .extend(days.into_iter().filter(|(_, day)| (1..=31).contains(day)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_the_cap_no_tenant_is_added_and_a_known_one_can_change_its_day() {
        let days = BillingDays::default();
        let learn = |tenant: usize, day| {
            days.learn(&ApiKey {
                tenant: tenant.to_string(),
                billing_day: Some(day),
                ..ApiKey::default()
            });
            days.days.read().get(&tenant.to_string()).copied()
        };
        assert!((0..262_144).all(|tenant| learn(tenant, 5) == Some(5)));
        assert_eq!([learn(262_144, 5), learn(0, 17)], [None, Some(17)]);
    }
}
