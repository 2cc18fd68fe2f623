//! Keeps small files in memory for a moment while they are requested very often.
//!
//! Passing a request to a disk thread costs more than sending a small file. Other files are read anew for
//! each request, so a change to them shows at once.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use siphasher::sip128::{Hasher128, SipHasher13};

use super::open::{Content, OpenFile};
use crate::bounded_map::BoundedMap;
use crate::limit::Time;

/// How old a copy may be when it is served.
const LASTS: Duration = Duration::from_millis(100);
/// The requests within that time after which the copy is used.
const HOT_AT: u32 = 50;
const MAX_FILES: usize = 256;

pub struct HotCache {
    copies: BoundedMap<u128, Copy, MAX_FILES>,
    hasher: SipHasher13,
}

struct Copy {
    file: Arc<OpenFile>,
    expires: Time,
    requests: u32,
    /// Whether the copy before this one was in use.
    was_hot: bool,
}

impl Default for HotCache {
    fn default() -> HotCache {
        HotCache {
            copies: BoundedMap::default(),
            hasher: SipHasher13::new_with_keys(fastrand::u64(..), fastrand::u64(..)),
        }
    }
}

impl HotCache {
    /// A digest of everything that a lookup depends on.
    pub fn key(&self, lookup: impl Hash) -> u128 {
        let mut hasher = self.hasher;
        lookup.hash(&mut hasher);
        hasher.finish128().as_u128()
    }

    /// Counts a request, and returns the copy if it is fresh and in demand.
    pub fn get(&self, key: u128, now: Time) -> Option<Arc<OpenFile>> {
        self.copies.update(key, |copy| {
            let is_fresh = now < copy.expires;
            copy.requests += u32::from(is_fresh);
            (is_fresh && (copy.was_hot || copy.requests > HOT_AT)).then(|| copy.file.clone())
        })?
    }

    /// Keeps a file that was read at `now`, unless it is large or there is a fresh copy.
    pub fn offer(&self, key: u128, file: &Arc<OpenFile>, now: Time) {
        let earlier = self
            .copies
            .update(key, |copy| (copy.expires, copy.requests));
        let (expired, requests) = earlier.unwrap_or_default();
        if matches!(file.content, Content::Memory(_)) && now >= expired {
            let copy = Copy {
                file: file.clone(),
                expires: now + LASTS,
                requests: 0,
                was_hot: requests > HOT_AT && now < expired + LASTS,
            };
            self.copies.put(key, copy);
        }
    }
}
