//! Checks passwords against their hashes on other threads, and remembers the right ones.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore};

use crate::bounded_map::BoundedMap;
use crate::policy::PasswordHash;

const MAX_REMEMBERED: usize = 16_384;
/// How long a password may wait for a thread.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The state of Basic authentication. It outlives a reload.
pub struct PasswordChecks {
    /// Keyed digests of passwords that were right, each with its user's hash.
    right: BoundedMap<u128, (), MAX_REMEMBERED>,
    /// A lock for each digest that requests are presenting at this moment.
    in_progress: Mutex<HashMap<u128, Arc<tokio::sync::Mutex<()>>>>,
    /// One thread for strangers and one for known clients, so that guesses cannot keep the latter waiting.
    threads: [Arc<Semaphore>; 2],
}

/// The turn of one among the requests that present the same credentials.
pub struct Turn<'a> {
    checks: &'a PasswordChecks,
    key: u128,
    lock: Option<Arc<tokio::sync::Mutex<()>>>,
    guard: Option<OwnedMutexGuard<()>>,
}

impl Default for PasswordChecks {
    fn default() -> PasswordChecks {
        PasswordChecks {
            right: BoundedMap::default(),
            in_progress: Mutex::default(),
            threads: [(); 2].map(|()| Arc::new(Semaphore::new(1))),
        }
    }
}

impl PasswordChecks {
    /// Waits until no other request with this `key` is being checked. A browser sends many at once, and each
    /// would otherwise hold a unit of the small budget for wrong passwords.
    pub async fn take_turn(&self, key: u128) -> Turn<'_> {
        let lock = self.in_progress.lock().entry(key).or_default().clone();
        let mut turn = Turn {
            checks: self,
            key,
            lock: Some(lock.clone()),
            guard: None,
        };
        turn.guard = Some(lock.lock_owned().await);
        turn
    }

    /// Whether the password is right. `None` if too many others are waiting to be checked. `digest` is a keyed
    /// digest of the hash and the password.
    pub async fn check(
        &self,
        digest: u128,
        hash: &PasswordHash,
        password: Vec<u8>,
        is_known: bool,
    ) -> Option<bool> {
        if self.right.get(digest).is_some() {
            return Some(true);
        }
        let thread = self.threads[usize::from(is_known)].clone().acquire_owned();
        let thread = tokio::time::timeout(MAX_WAIT, thread).await.ok()?;
        let hash = hash.clone();
        let work = tokio::task::spawn_blocking(move || {
            let _thread = thread;
            hash.matches(&password)
        });
        let is_right = work.await.ok()?;
        if is_right {
            self.right.put(digest, ());
        }
        Some(is_right)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut in_progress = self.checks.in_progress.lock();
        (self.guard, self.lock) = (None, None);
        if in_progress
            .get(&self.key)
            .is_some_and(|lock| Arc::strong_count(lock) == 1)
        {
            in_progress.remove(&self.key);
        }
    }
}
