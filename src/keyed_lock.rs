//! A lock for each key, so that requests which are the same run one after another.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

type Lock = Arc<tokio::sync::Mutex<()>>;

/// It keeps a lock only while a task holds it or waits for it.
#[derive(Default)]
pub struct KeyedLock(Mutex<HashMap<u128, Lock>>);

/// Holds the lock of one key until it is dropped.
pub struct KeyGuard<'a> {
    locks: &'a KeyedLock,
    key: u128,
    guard: Option<OwnedMutexGuard<()>>,
}

impl KeyedLock {
    pub async fn lock(&self, key: u128) -> KeyGuard<'_> {
        // It is made first, so that it also cleans up after a wait that is cancelled.
        let mut held = KeyGuard {
            locks: self,
            key,
            guard: None,
        };
        let lock = self.0.lock().entry(key).or_default().clone();
        held.guard = Some(lock.lock_owned().await);
        held
    }
}

impl Drop for KeyGuard<'_> {
    fn drop(&mut self) {
        let mut locks = self.locks.0.lock();
        self.guard = None;
        if locks
            .get(&self.key)
            .is_some_and(|lock| Arc::strong_count(lock) == 1)
        {
            locks.remove(&self.key);
        }
    }
}
