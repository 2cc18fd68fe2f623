//! Tells the listeners of every instance which challenges to answer.
//!
//! With Redis the authority may ask any instance for the proof. So an instance that orders adds its
//! challenge to a list there, and waits until the others have had time to read it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::stored_records::{Challenge, ChallengeList};
use super::{CertStorage, CertStore};
use crate::store::Unavailable;

/// How often each instance reads the list in Redis.
pub const READ_EVERY: Duration = Duration::from_millis(500);
const UNTIL_SEEN: Duration = Duration::from_millis(1_500);
/// The list expires this long after its last change, in case an instance died during an order.
const LIST_LASTS: Duration = Duration::from_secs(600);
const RECORD: &str = "_challenges";

pub struct Challenges {
    cert_store: Arc<CertStore>,
    known: Mutex<Known>,
    /// Held while this process changes the list, so that its orders do not compete for the lock in
    /// Redis.
    writing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    /// The challenges of this instance's orders, by host.
    own: BTreeMap<String, Challenge>,
    /// The list in Redis, as it was last read.
    shared: Vec<Challenge>,
}

impl Challenges {
    pub fn new(cert_store: Arc<CertStore>) -> Challenges {
        Challenges {
            cert_store,
            known: Mutex::default(),
            writing: tokio::sync::Mutex::default(),
        }
    }

    /// Returns when every instance should be answering `challenge`.
    pub async fn publish(&self, storage: &CertStorage, challenge: Challenge) {
        let host = challenge.host.clone();
        self.change(|known| drop(known.own.insert(host.clone(), challenge.clone())));
        if storage.redis.is_some() {
            // If Redis is down, the authority may still happen to ask this instance.
            let _ = self.share(storage, &host, Some(challenge)).await;
            tokio::time::sleep(UNTIL_SEEN).await;
        }
    }

    pub async fn withdraw(&self, storage: &CertStorage, host: &str) {
        self.change(|known| drop(known.own.remove(host)));
        if storage.redis.is_some() {
            let _ = self.share(storage, host, None).await;
        }
    }

    /// Reads the other instances' challenges. While Redis is down, the last list stays.
    pub async fn refresh(&self, storage: &CertStorage) {
        if let Ok(list) = read(storage).await {
            self.change(|known| known.shared = list.challenges);
        }
    }

    fn change(&self, edit: impl FnOnce(&mut Known)) {
        let mut known = self.known.lock();
        edit(&mut known);
        let others = known.shared.iter();
        let others = others.filter(|challenge| !known.own.contains_key(&challenge.host));
        self.cert_store
            .set_challenges(known.own.values().chain(others));
    }

    /// Replaces the entry for `host` in the list in Redis.
    async fn share(
        &self,
        storage: &CertStorage,
        host: &str,
        challenge: Option<Challenge>,
    ) -> Result<(), Unavailable> {
        let _writing = self.writing.lock().await;
        let work = async {
            let mut list = read(storage).await?;
            list.challenges.retain(|other| other.host != host);
            list.challenges.extend(challenge);
            storage.write_shared(RECORD, &list, LIST_LASTS).await
        };
        storage.locked("_challenges:lock", work).await?
    }
}

async fn read(storage: &CertStorage) -> Result<ChallengeList, Unavailable> {
    Ok(storage.read_shared(RECORD).await?.unwrap_or_default())
}
