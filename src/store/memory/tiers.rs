//! The history of a limit's numbers.
//!
//! A reload touches no key. Each cell names the numbers that it was last counted under, and catches
//! up when it is next looked at: by the old numbers until the reload, and by the new ones since.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::limit::{Cell, Meter, Quota, Time};

#[derive(Default)]
pub struct Tiers {
    all: Vec<Tier>,
    /// Indexes into `all`, by name.
    current: foldhash::HashMap<String, u32>,
}

struct Tier {
    name: String,
    quota: Quota,
    /// What replaced these numbers, and when.
    next: Option<(u32, Time)>,
    /// Whether there is a `next`, for those who hold no lock.
    is_replaced: Arc<AtomicBool>,
}

impl Tiers {
    /// Makes `quota` the numbers of the tier called `name`.
    pub fn declare(&mut self, name: &str, quota: Quota, now: Time) -> BoundQuota {
        let earlier = self.current.get(name).copied();
        let id = match earlier {
            Some(id) if *self.quota(id) == quota => id,
            _ => self.add(name, quota),
        };
        if let Some(earlier) = earlier.filter(|earlier| *earlier != id) {
            self.link(earlier, id, now);
        }
        self.current.insert(name.to_owned(), id);
        BoundQuota {
            id,
            quota,
            since: now,
            is_replaced: self.all[id as usize].is_replaced.clone(),
        }
    }

    /// The id for cells that were saved under these numbers by an earlier process.
    pub fn adopt(&mut self, name: &str, quota: Quota, now: Time) -> u32 {
        let current = self.current.get(name).copied();
        current
            .filter(|&id| *self.quota(id) == quota)
            .unwrap_or_else(|| {
                let id = self.add(name, quota);
                current.inspect(|&current| self.link(id, current, now));
                id
            })
    }

    fn add(&mut self, name: &str, quota: Quota) -> u32 {
        self.all.push(Tier {
            name: name.to_owned(),
            quota,
            next: None,
            is_replaced: Arc::default(),
        });
        self.all.len() as u32 - 1
    }

    /// Cells of another shape have other keys, so they are left to run out under their old numbers.
    fn link(&mut self, old: u32, new: u32, now: Time) {
        if self.quota(old).shape() == self.quota(new).shape() {
            let old = &mut self.all[old as usize];
            old.next = Some((new, now));
            old.is_replaced.store(true, Ordering::Relaxed);
        }
    }

    pub fn quota(&self, id: u32) -> &Quota {
        &self.all[id as usize].quota
    }

    pub fn name(&self, id: u32) -> &str {
        &self.all[id as usize].name
    }

    pub fn latest(&self, mut id: u32) -> u32 {
        while let Some((next, _)) = self.all[id as usize].next {
            id = next;
        }
        id
    }

    /// Takes a cell through every reload that it has missed, and returns its tier after them.
    pub fn catch_up(&self, cell: &mut Cell, mut id: u32) -> u32 {
        while let Some((next, at)) = self.all[id as usize].next {
            self.switch(cell, id, next, at);
            id = next;
        }
        id
    }

    pub fn switch(&self, cell: &mut Cell, from: u32, to: u32, at: Time) {
        cell.advance(self.quota(from), at);
        // Only a forged state file can put a cell under the key of another shape.
        if self.quota(from).shape() == self.quota(to).shape() {
            cell.meter.convert(self.quota(from), self.quota(to));
        } else {
            cell.meter = Meter {
                at: cell.meter.at,
                ..Meter::default()
            };
        }
    }
}

/// A quota, as the table of one limit knows it.
#[derive(Clone, Debug)]
pub struct BoundQuota {
    /// Unique within the table.
    pub id: u32,
    pub quota: Quota,
    /// When the config that holds these numbers took effect.
    pub since: Time,
    is_replaced: Arc<AtomicBool>,
}

impl BoundQuota {
    /// Whether a reload has changed these numbers. A request that waited through it still names them.
    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced.load(Ordering::Relaxed)
    }
}
