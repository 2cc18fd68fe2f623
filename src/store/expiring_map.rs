//! A bounded map of small values that expire, under keyed digests.
//!
//! Clients cause the entries, so their number is capped. At the cap, the client that has the most loses its
//! oldest.

use std::collections::BTreeSet;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::fair_cap::{ClientId, FairCap, Ticket};
use crate::limit::Time;

/// A map of expiring entries, which holds at most `TOTAL` in all and `EACH` for one client.
pub struct ExpiringMap<V, const TOTAL: usize, const EACH: u64>(Mutex<Entries<V>>);

/// One entry of the map, with the client that it counts against.
#[derive(Clone)]
pub struct ExpiringEntry<V> {
    pub key: u128,
    pub client: ClientId,
    pub expires: Time,
    pub value: V,
}

/// The map's entries, indexed by client, by key and by expiry.
struct Entries<V> {
    per_client: FairCap<ExpiringEntry<V>>,
    by_key: HashMap<u128, Ticket>,
    by_expiry: BTreeSet<(Time, u128)>,
}

impl<V, const TOTAL: usize, const EACH: u64> Default for ExpiringMap<V, TOTAL, EACH> {
    fn default() -> Self {
        ExpiringMap(Mutex::new(Entries {
            per_client: FairCap::default(),
            by_key: HashMap::default(),
            by_expiry: BTreeSet::new(),
        }))
    }
}

impl<V: Clone, const TOTAL: usize, const EACH: u64> ExpiringMap<V, TOTAL, EACH> {
    pub fn get(&self, key: u128, now: Time) -> Option<V> {
        let maps = self.0.lock();
        let entry = maps.per_client.get(*maps.by_key.get(&key)?)?;
        (now < entry.expires).then(|| entry.value.clone())
    }

    /// Inserts an entry. Returns whether it replaces one that had not yet expired.
    pub fn put(&self, entry: ExpiringEntry<V>, now: Time) -> bool {
        let mut maps = self.0.lock();
        let was_there = maps
            .remove(entry.key)
            .is_some_and(|earlier| now < earlier.expires);
        // Each insert removes at most two expired entries, so that no call takes long.
        for _ in 0..2 {
            if let Some(&(_, key)) = maps
                .by_expiry
                .first()
                .filter(|(expires, _)| *expires <= now)
            {
                maps.remove(key);
            }
        }
        let held = maps.per_client.held_by(entry.client);
        if held >= EACH || maps.per_client.len() >= TOTAL {
            let heavier = maps
                .per_client
                .heavier_than(held)
                .next()
                .filter(|_| held < EACH);
            if let Some(key) = heavier
                .or_else(|| maps.per_client.places_of(entry.client).next())
                .map(|(_, oldest)| oldest.key)
            {
                maps.remove(key);
            }
        }
        let key = entry.key;
        maps.by_expiry.insert((entry.expires, key));
        let ticket = maps.per_client.enter(entry.client, entry);
        maps.by_key.insert(key, ticket);
        was_there
    }

    pub fn remove(&self, key: u128) {
        self.0.lock().remove(key);
    }

    pub fn all(&self, now: Time) -> Vec<ExpiringEntry<V>> {
        let maps = self.0.lock();
        maps.per_client
            .occupants()
            .map(|(_, entry)| entry)
            .filter(|entry| now < entry.expires)
            .cloned()
            .collect()
    }
}

impl<V> Entries<V> {
    fn remove(&mut self, key: u128) -> Option<ExpiringEntry<V>> {
        let entry = self.per_client.leave(self.by_key.remove(&key)?)?;
        self.by_expiry.remove(&(entry.expires, key));
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_notes_costs_only_its_maker_its_own() {
        let map = ExpiringMap::<(), 10, 8>::default();
        let put = |client, key| {
            map.put(
                ExpiringEntry {
                    key,
                    client,
                    expires: Time::from_micros(5),
                    value: (),
                },
                Time::EPOCH,
            )
        };
        put(1, 1);
        assert!(put(1, 1));
        assert!((100..200).all(|key| !put(2, key)));
        assert!((2..5).all(|key| !put(3, key)));
        let mut kept: Vec<u128> = map.all(Time::EPOCH).iter().map(|entry| entry.key).collect();
        kept.sort_unstable();
        assert_eq!(kept, [1, 2, 3, 4, 194, 195, 196, 197, 198, 199]);
        assert_eq!(
            [4, 5].map(|now| map.get(1, Time::from_micros(now))),
            [Some(()), None]
        );
    }
}
