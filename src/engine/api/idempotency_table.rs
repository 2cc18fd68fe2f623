//! The table of the decision API's remembered replies.

use serde::{Deserialize, Serialize};

use crate::bounded_map::BoundedMap;
use crate::keyed_lock::KeyedLock;

const MAX_REPLIES: usize = 131_072;

/// The replies by a digest of their `id`. They outlive a reload.
#[derive(Default)]
pub struct ApiReplies {
    pub(super) by_id: BoundedMap<u128, Remembered, MAX_REPLIES>,
    /// Makes a retry wait for the call that it repeats.
    pub turns: KeyedLock,
}

/// One reply. It is JSON in Redis and in the handover.
#[derive(Clone, Serialize, Deserialize)]
pub struct Remembered {
    pub(super) version: u32,
    pub(super) id: u128,
    /// When the reply is forgotten, in microseconds by the wall clock.
    pub(super) expires: u64,
    /// A digest of what the call took, by which another call with the same `id` is told from a retry.
    pub call: u64,
    pub body: String,
}

impl ApiReplies {
    /// Takes in replies from the process before this one.
    pub fn import(&self, text: &str) {
        for reply in serde_json::from_str::<Vec<Remembered>>(text).unwrap_or_default() {
            self.by_id.put(reply.id, reply);
        }
    }
}
