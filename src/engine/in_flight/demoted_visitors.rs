//! Remembers the returning visitors that have lost the priority which their cookie's age gives them.
//!
//! Older cookies go strictly first among returning visitors. Without this, a botnet that copied one old
//! cookie would take that whole class from the people whose cookies are younger.

use std::time::Duration;

use crate::bounded_map::BoundedMap;
use crate::limit::Time;

/// How long a client stays demoted after it was last found to be heavy, or was last refused.
const DEMOTED_FOR: Duration = Duration::from_secs(30);
const MAX_CLIENTS: usize = 65_536;
/// The span over which a client's queued requests are counted, on all routes and with its assets.
const WINDOW: Duration = Duration::from_secs(10);
/// A client may always queue this many requests in a window. It is more than one whole page.
const LEAST_ALLOWED: u64 = 150;
/// On a large upstream it may queue one in this many of the requests that the upstream serves.
const PART_ALLOWED: u64 = 8;

/// The number of requests, waiting or running, that makes a client heavy at an upstream with `slots` slots. The
/// assets of its pages do not count. It is below the default share of returning visitors, so that a client
/// that stays under it leaves them some slots.
pub fn heavy_at(slots: u32) -> u64 {
    (slots / 4).clamp(3, 16).into()
}

/// The returning visitors of one upstream that have lately had to queue.
#[derive(Default)]
pub struct DemotedVisitors {
    clients: BoundedMap<u64, Client, MAX_CLIENTS>,
    /// The requests that the upstream has served in the current window, and in the one before.
    served: Count,
    served_before: u64,
}

#[derive(Clone, Copy, Default)]
struct Client {
    queued: Count,
    demoted_until: Time,
}

/// A count that starts again with each window.
#[derive(Clone, Copy, Default)]
struct Count {
    requests: u64,
    ends: Time,
}

impl Count {
    /// Adds one request. Returns the total of the last window, if that has just ended.
    fn add(&mut self, now: Time) -> Option<u64> {
        let ended = (now >= self.ends).then(|| {
            self.ends = now + WINDOW;
            std::mem::take(&mut self.requests)
        });
        self.requests += 1;
        ended
    }
}

impl DemotedVisitors {
    pub fn note_served(&mut self, now: Time) {
        self.served_before = self.served.add(now).unwrap_or(self.served_before);
    }

    /// Counts a request of `client` that has to queue, and returns whether the client is demoted.
    pub fn note_queued(&self, client: u64, now: Time) -> bool {
        let mut known = self.clients.get(client).unwrap_or_default();
        known.queued.add(now);
        if known.queued.requests > LEAST_ALLOWED.max(self.served_before / PART_ALLOWED) {
            known.demoted_until = now + DEMOTED_FOR;
        }
        self.clients.put(client, known);
        now < known.demoted_until
    }

    /// Demotes a client that [`DemotedVisitors::note_queued`] has counted.
    pub fn demote(&self, client: u64, now: Time) {
        self.clients
            .update(client, |known| known.demoted_until = now + DEMOTED_FOR);
    }
}
