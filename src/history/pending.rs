//! What is unfinished, and must go on in the next process: after a restart from a file, and after an upgrade
//! from the handover.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::event::Event;
use super::flood_detector::Flood;
use super::notice::LimitNotice;

/// The most events that may wait for the webhook. Beyond that, the oldest is dropped.
pub const MAX_OUTBOX: usize = 10_000;
/// The most notices that may wait for their holds to be settled, or for Redis.
const MAX_NOTICES: usize = 20_000;
/// The most events that are remembered so as not to be repeated.
const MAX_REPORTED: usize = 200_000;

/// Its JSON form is a part of the stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pending {
    /// The events that the webhook has not accepted yet.
    pub outbox: VecDeque<Event>,
    /// For each thing that has been reported: until when it is not reported again, in seconds since the epoch.
    pub reported: HashMap<u64, u64>,
    pub notices: Vec<LimitNotice>,
    /// The servers that have been reported as down, each as its upstream's name and its own.
    pub servers_down: BTreeSet<(String, String)>,
    /// Set only in a copy that is stored or handed over. The detector has the live one.
    pub flood: Option<Flood>,
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.outbox.is_empty()
            && self.reported.is_empty()
            && self.notices.is_empty()
            && self.servers_down.is_empty()
            && self.flood.is_none()
    }

    /// Adds what an earlier process has left, apart from its flood.
    pub fn merge(&mut self, earlier: Pending) {
        let later = std::mem::replace(&mut self.outbox, earlier.outbox);
        self.outbox.extend(later);
        for (id, until) in earlier.reported {
            self.remember(id, until);
        }
        self.add_notices(earlier.notices);
        self.servers_down.extend(earlier.servers_down);
    }

    /// Adds the notices that are not waiting already.
    pub fn add_notices(&mut self, notices: Vec<LimitNotice>) {
        let mut ids: foldhash::HashSet<u64> = self.notices.iter().map(|notice| notice.id).collect();
        self.notices
            .extend(notices.into_iter().filter(|notice| ids.insert(notice.id)));
        self.notices.truncate(MAX_NOTICES);
    }

    /// When the map is full, the tenth of its entries that would expire first is dropped.
    pub fn remember(&mut self, id: u64, until: u64) {
        if self.reported.len() >= MAX_REPORTED {
            let mut entries: Vec<(u64, u64)> = self.reported.drain().collect();
            entries.select_nth_unstable_by_key(MAX_REPORTED / 10, |(_, until)| *until);
            self.reported.extend(entries.drain(MAX_REPORTED / 10..));
        }
        self.reported.insert(id, until);
    }
}
