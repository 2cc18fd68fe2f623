//! Remembers the clients that have lost the place which their cookie's age gives them.
//!
//! Older cookies go strictly first among returning visitors. Without this, a botnet that copied one old
//! cookie would take that whole class from the people whose cookies are younger.

use std::time::Duration;

use crate::bounded_map::BoundedMap;
use crate::limit::Time;

/// How long a client stays heavy after it was last found to be, or was last refused.
const HEAVY_FOR: Duration = Duration::from_secs(30);
const MAX_CLIENTS: usize = 65_536;

/// The number of requests, waiting or running, that makes a client heavy at an upstream with `slots` slots. The
/// assets of its pages do not count. It is below the default share of returning visitors, so that a client
/// that stays under it leaves them some slots.
pub fn heavy_at(slots: u32) -> u64 {
    (slots / 4).clamp(3, 16).into()
}

/// For each heavy client, the time at which it gets its place back.
#[derive(Default)]
pub struct HeavyClients(BoundedMap<u64, Time, MAX_CLIENTS>);

impl HeavyClients {
    pub fn contains(&self, client: u64, now: Time) -> bool {
        self.0.get(client).is_some_and(|until| now < until)
    }

    pub fn add(&self, client: u64, now: Time) {
        self.0.put(client, now + HEAVY_FOR);
    }
}
