//! Names for what this instance keeps in Redis beside others: holds, leases and notices.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::store::random_id;

/// A generator of ids. It counts up from a random start, so that two instances almost never use the same id.
pub struct Ids(AtomicU64);

impl Ids {
    pub fn new() -> Ids {
        Ids(AtomicU64::new(random_id()))
    }

    /// The next id. It is nonzero, and small enough to be exact as a Lua number.
    pub fn next(&self) -> u64 {
        self.0.fetch_add(1, Relaxed) % (1 << 52) + 1
    }
}
