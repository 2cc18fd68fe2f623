//! The key index: what `why` needs to know of past requests, and cannot work out from a client's name.
//!
//! Counts are kept under digests. So a name is not enough to find an allowance with a combined key, the plan
//! in a user's JWT, or the address whose limit has refused an API key. Each request therefore leaves entries
//! that map its client's names to such allowances. No decision to admit a request depends on the index.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bounded_map::BoundedMap;
use crate::limit::Time;
use crate::policy::{Secret, show_digest};
use crate::store::Table;

const VERSION: u32 = 1;
/// The most entries that may wait to be sent to Redis. Any more are known to this instance only.
const MAX_UNSENT: usize = 10_000;

/// An entry of the key index: an allowance that a request has drawn on. An entry with an empty `limit`
/// describes a JWT instead: its `key` is the user's digest, its `label` the tenant, and its `tier` the plan.
#[derive(Clone)]
pub struct IndexEntry {
    /// [`key`] of the allowance.
    pub key: u64,
    pub limit: String,
    pub tier: String,
    pub subject: u64,
    pub label: String,
    /// The digest of each part of the subject by which an operator can name a client.
    pub parts: Vec<u64>,
    /// The end of the last lockout that was seen.
    pub locked_until: Time,
    /// When the entry can be dropped. By then the allowance has refilled, unless it is used again.
    pub expires: Time,
}

/// An [`IndexEntry`] as JSON, in a file or in Redis.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    key: u64,
    limit: String,
    tier: String,
    subject: u64,
    /// The label, encrypted with the secret and written in hex.
    label: String,
    parts: Vec<u64>,
    locked_until: u64,
    expires: u64,
}

/// The allowances that last refused one client, the decisive one first.
#[derive(Clone)]
pub struct Refused {
    pub at: Time,
    /// The address that the request came from.
    pub ip: IpAddr,
    pub by: Vec<IndexEntry>,
}

/// Clients' last refusals, by the client's digest.
pub type Refusals = BoundedMap<u64, Refused, 20_000>;

/// This instance's key index, with each client's last refusal and the usage of `unlimited` clients.
#[derive(Default)]
pub struct KeyIndex {
    pub(in crate::engine) allowances: BoundedMap<u64, IndexEntry, 100_000>,
    /// The last refusal of each authenticated client and each account, by its digest.
    pub(in crate::engine) refusals: Refusals,
    /// The same for addresses, and for API keys where there is no list. Anyone can make these up, so they are
    /// kept apart, where a flood of them cannot push out a customer's.
    pub(in crate::engine) unverified_refusals: Refusals,
    /// For each allowance that is `unlimited`: the end of its period, and the units in that.
    unlimited: BoundedMap<u64, (Time, u64), 20_000>,
    unsent: Mutex<Vec<IndexEntry>>,
    is_unsaved: AtomicBool,
    /// The secret of the config in force, which encrypts the labels of exported entries.
    pub(in crate::engine) secret: Mutex<Option<Secret>>,
}

/// An allowance's key in the index. It includes the table's id, to tell one limit's allowances from
/// another's.
pub fn key(table: &Table, subject: u64) -> u64 {
    table.id().rotate_left(17) ^ subject
}

impl IndexEntry {
    pub fn is_of_token(&self) -> bool {
        self.limit.is_empty()
    }
    pub fn encode(&self, secret: &Secret) -> String {
        let sealed = secret.seal(b"lead", self.label.clone().into_bytes());
        let stored = Stored {
            version: VERSION,
            key: self.key,
            limit: self.limit.clone(),
            tier: self.tier.clone(),
            subject: self.subject,
            label: hex::encode(sealed.unwrap_or_default()),
            parts: self.parts.clone(),
            locked_until: self.locked_until.as_micros(),
            expires: self.expires.as_micros(),
        };
        serde_json::to_string(&stored).unwrap_or_default()
    }

    /// Parses a stored entry. If it was written under another secret, the allowance is labelled by its
    /// digest.
    pub fn decode(text: &str, secret: &Secret) -> Option<IndexEntry> {
        let stored = serde_json::from_str::<Stored>(text)
            .ok()
            .filter(|stored| stored.version == VERSION)?;
        let label = secret
            .unseal(b"lead", hex::decode(stored.label).ok()?)
            .and_then(|label| String::from_utf8(label).ok());
        Some(IndexEntry {
            key: stored.key,
            limit: stored.limit,
            tier: stored.tier,
            subject: stored.subject,
            label: label.unwrap_or_else(|| show_digest(stored.subject)),
            parts: stored.parts,
            locked_until: Time::from_micros(stored.locked_until),
            expires: Time::from_micros(stored.expires),
        })
    }
}

impl KeyIndex {
    /// Adds an entry as [`KeyIndex::add`] does, and queues it for Redis too.
    pub(in crate::engine) fn share(&self, entry: IndexEntry) {
        self.queue_for_redis(&entry);
        self.add(entry);
    }

    pub(in crate::engine) fn add(&self, entry: IndexEntry) {
        self.allowances.put(entry.key, entry);
        self.is_unsaved.store(true, Ordering::Relaxed);
    }

    fn queue_for_redis(&self, entry: &IndexEntry) {
        let mut unsent = self.unsent.lock();
        if unsent.len() < MAX_UNSENT {
            unsent.push(entry.clone());
        }
    }

    pub(in crate::engine) fn take_unsent(&self) -> Vec<IndexEntry> {
        std::mem::take(&mut self.unsent.lock())
    }

    /// The last refusal of the client name that has this digest.
    pub(in crate::engine) fn last_refusal(&self, client: u64) -> Option<Refused> {
        let kept = [&self.refusals, &self.unverified_refusals].map(|map| map.get(client));
        kept.into_iter().flatten().max_by_key(|refused| refused.at)
    }

    /// The unexpired entries for the client name that has this digest.
    pub(in crate::engine) fn of(&self, part: u64, now: Time) -> Vec<IndexEntry> {
        self.allowances
            .find(|entry| now < entry.expires && entry.parts.contains(&part))
    }

    pub(in crate::engine) fn count_unlimited(
        &self,
        key: u64,
        units: u64,
        period: Duration,
        now: Time,
    ) {
        let add = |(ends, used): &mut (Time, u64)| {
            if *ends <= now {
                (*ends, *used) = (now + period, 0);
            }
            *used = used.saturating_add(units);
        };
        if self.unlimited.update(key, add).is_none() {
            self.unlimited.put(key, (now + period, units));
        }
    }

    pub(in crate::engine) fn unlimited_use(&self, table: &Table, subject: u64, now: Time) -> u64 {
        let period = self.unlimited.get(key(table, subject));
        period
            .filter(|(ends, _)| now < *ends)
            .map_or(0, |(_, used)| used)
    }

    pub(in crate::engine) fn forget_unlimited(&self, table: &Table, subject: u64) {
        self.unlimited
            .update(key(table, subject), |(_, used)| *used = 0);
    }

    /// The unexpired entries as JSON, one on each line. Returns `None` if none was added since the last call.
    pub fn export(&self, now: Time) -> Option<String> {
        if !self.is_unsaved.swap(false, Ordering::Relaxed) {
            return None;
        }
        let secret = self.secret.lock().clone()?;
        let key_index = self.allowances.find(|entry| now < entry.expires);
        Some(
            key_index
                .iter()
                .map(|entry| entry.encode(&secret) + "\n")
                .collect(),
        )
    }

    /// Takes in what [`KeyIndex::export`] gave. A line that cannot be read is passed over.
    pub fn import(&self, text: &str) {
        let Some(secret) = self.secret.lock().clone() else {
            return;
        };
        for entry in text
            .lines()
            .filter_map(|line| IndexEntry::decode(line, &secret))
        {
            self.allowances.put(entry.key, entry);
        }
    }
}
