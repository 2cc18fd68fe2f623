//! Remembers the requests that nginx was told to forward, so that it is charged once for each.
//!
//! nginx asks again, with the same `$request_id`, after each internal redirect by `try_files`, `index` or
//! `error_page`.

use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use crate::bounded_map::BoundedMap;
use crate::limit::Time;
use crate::wire::HeaderBuf;

const MAX_REQUESTS: usize = 65_536;
/// An `error_page` may follow an upstream's timeout, which is a minute by default.
const LASTS: Duration = Duration::from_secs(120);
/// nginx's own cap on internal redirects.
const MAX_REPEATS: u8 = 10;

#[derive(Default)]
pub struct RepeatedAsks {
    admitted: BoundedMap<u64, Admitted, MAX_REQUESTS>,
    hasher: RandomState,
}

struct Admitted {
    headers: HeaderBuf,
    expires: Time,
    repeats: u8,
}

impl RepeatedAsks {
    pub fn key(&self, request: impl Hash) -> u64 {
        self.hasher.hash_one(request)
    }

    pub fn put(&self, key: u64, headers: &HeaderBuf, now: Time) {
        self.admitted.put(
            key,
            Admitted {
                headers: headers.clone(),
                expires: now + LASTS,
                repeats: 0,
            },
        );
    }

    /// The headers of the first response, if this is a repeat.
    pub fn take(&self, key: u64, now: Time) -> Option<HeaderBuf> {
        self.admitted.update(key, |first| {
            first.repeats = first.repeats.saturating_add(1);
            (now < first.expires && first.repeats <= MAX_REPEATS).then(|| first.headers.clone())
        })?
    }
}
