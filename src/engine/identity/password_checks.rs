//! Checks passwords against their hashes on other threads, and remembers the right ones.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Semaphore;

use crate::bounded_map::BoundedMap;
use crate::engine::capped_work::CappedWork;
use crate::fair_cap::ClientId;
use crate::keyed_lock::{KeyGuard, KeyedLock};
use crate::policy::PasswordHash;

const MAX_REMEMBERED: usize = 16_384;
/// The requests that wait behind another with the same credentials and address.
const MAX_WAITING_FOR_TURN: usize = 4_096;
/// How long a password may wait for a thread.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The state of Basic authentication. It outlives a reload.
pub struct PasswordChecks {
    /// Keyed digests of passwords that were right, each with its user's hash.
    right: BoundedMap<u128, (), MAX_REMEMBERED>,
    /// Makes requests with the same credentials and address take turns. A browser sends many at once, and each
    /// would otherwise hold a unit of the small budget for wrong passwords.
    turns: KeyedLock,
    waiting_for_turn: CappedWork<MAX_WAITING_FOR_TURN>,
    /// One thread for strangers and one for known clients, so that guesses cannot keep the latter waiting.
    threads: [Arc<Semaphore>; 2],
}

impl Default for PasswordChecks {
    fn default() -> PasswordChecks {
        PasswordChecks {
            right: BoundedMap::default(),
            turns: KeyedLock::default(),
            waiting_for_turn: CappedWork::default(),
            threads: [(); 2].map(|()| Arc::new(Semaphore::new(1))),
        }
    }
}

impl PasswordChecks {
    /// Waits until no other request from `address` is being checked with the credentials that have this `digest`.
    /// `None` if too many requests are waiting. The cap never refuses a request that need not wait.
    pub async fn take_turn(&self, digest: u128, address: ClientId) -> Option<KeyGuard<'_>> {
        let mut locking = pin!(self.turns.lock(digest ^ u128::from(address)));
        match locking.as_mut().now_or_never() {
            Some(turn) => Some(turn),
            None => self.waiting_for_turn.run(address, locking).await,
        }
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
