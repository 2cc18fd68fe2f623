//! The history of a limit's numbers.
//!
//! A reload touches no key. Each cell names the numbers that it was last counted under, and catches
//! up when it is next looked at: by the old numbers until the reload, and by the new ones since. A
//! step of the wall clock is such a change too, for windows that follow the calendar.
//!
//! Catching up must not take longer with each reload. So numbers that follow each other with one
//! period form a *run*, which keeps a running total of what a bucket regains, and a cell crosses it
//! in one step.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::limit::{Cell, Meter, Quota, Time};

/// Every set of numbers that one limit's tiers have had since the process started.
#[derive(Default)]
pub struct Tiers {
    all: Vec<Tier>,
    /// The index in `all` of each tier's current numbers, by the tier's name.
    current: foldhash::HashMap<String, u32>,
    /// The last tier of each run.
    runs: Vec<u32>,
    /// By how many microseconds the calendar is ahead.
    skew: i64,
}

/// The numbers that one tier had from one time on.
struct Tier {
    name: String,
    quota: Quota,
    since: Time,
    /// What replaced these numbers, and when.
    next: Option<(u32, Time)>,
    /// Whether `next` is set. It is shared with each [`BoundQuota`], which can then tell without a lock.
    is_replaced: Arc<AtomicBool>,
    run: usize,
    /// What a bucket regains from the run's start to `since`, in `1 / period` of a unit.
    refill: u128,
}

/// A quota, as the table of one limit knows it.
#[derive(Clone, Debug)]
pub struct BoundQuota {
    /// The index of these numbers in the table's history.
    pub id: u32,
    pub quota: Quota,
    /// When the config that holds these numbers took effect.
    pub since: Time,
    is_replaced: Arc<AtomicBool>,
}

impl BoundQuota {
    /// Whether these numbers have been changed. A request that waited through a reload still names
    /// them.
    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced.load(Ordering::Relaxed)
    }
}

impl Tiers {
    /// Makes `quota` the numbers of the tier called `name`.
    pub fn declare(&mut self, name: &str, quota: Quota, now: Time) -> BoundQuota {
        let quota = quota.with_skew(self.skew);
        let earlier = self.current.get(name).copied();
        let id = match earlier {
            Some(id) if *self.quota(id) == quota => id,
            _ => self.add(name, quota, now),
        };
        if let Some(earlier) = earlier.filter(|earlier| *earlier != id) {
            self.link(earlier, id, now);
            self.extend_run(earlier, id);
        }
        self.current.insert(name.to_owned(), id);
        self.bound(id, now)
    }

    /// Registers numbers that an earlier process used, so that its cells and charges can catch up to the
    /// current ones.
    pub fn adopt(&mut self, name: &str, quota: Quota, now: Time) -> BoundQuota {
        let quota = quota.with_skew(self.skew);
        let current = self.current.get(name).copied();
        let id = match current {
            Some(id) if *self.quota(id) == quota => id,
            _ => self.add(name, quota, now),
        };
        if let Some(current) = current.filter(|current| *current != id) {
            self.link(id, current, now);
        }
        self.bound(id, now)
    }

    pub fn follow_calendar(&mut self, skew: i64, now: Time) {
        self.skew = skew;
        for (name, id) in self.current.clone() {
            self.declare(&name, *self.quota(id), now);
        }
    }

    pub fn quota(&self, id: u32) -> &Quota {
        &self.tier(id).quota
    }

    pub fn name(&self, id: u32) -> &str {
        &self.tier(id).name
    }

    pub fn is_replaced(&self, id: u32) -> bool {
        self.tier(id).next.is_some()
    }

    pub fn latest(&self, mut id: u32) -> u32 {
        while let Some((next, _)) = self.tier(id).next {
            id = self.runs[self.tier(next).run];
        }
        id
    }

    /// Takes a cell through every reload that it has missed, and returns its tier after them.
    pub fn catch_up(&self, cell: &mut Cell, mut id: u32) -> u32 {
        while let Some((next, at)) = self.tier(id).next {
            self.switch(cell, id, next, at);
            id = next;
            let first = self.tier(next);
            if cell.meter.at == first.since {
                id = self.runs[first.run];
                let last = self.tier(id);
                cell.meter
                    .skip_to(&last.quota, last.refill - first.refill, last.since);
            }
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

    fn tier(&self, id: u32) -> &Tier {
        &self.all[id as usize]
    }

    fn bound(&self, id: u32, since: Time) -> BoundQuota {
        let tier = self.tier(id);
        BoundQuota {
            id,
            quota: tier.quota,
            since,
            is_replaced: tier.is_replaced.clone(),
        }
    }

    /// Adds a tier in a run of its own, and returns its id.
    fn add(&mut self, name: &str, quota: Quota, since: Time) -> u32 {
        let id = self.all.len() as u32;
        let run = self.runs.len();
        self.runs.push(id);
        self.all.push(Tier {
            name: name.to_owned(),
            quota,
            since,
            next: None,
            is_replaced: Arc::default(),
            run,
            refill: 0,
        });
        id
    }

    /// Records that `new` replaces `old`, if both have the same shape. Cells of another shape have other
    /// keys, so they are left to run out under their old numbers.
    fn link(&mut self, old: u32, new: u32, now: Time) {
        if self.quota(old).shape() == self.quota(new).shape() {
            let old = &mut self.all[old as usize];
            old.next = Some((new, now));
            old.is_replaced.store(true, Ordering::Relaxed);
        }
    }

    /// Puts the tier that was just added in the run of the one that it replaces, if a cell needs no
    /// converting there.
    fn extend_run(&mut self, old: u32, new: u32) {
        let (before, after) = (self.tier(old), self.tier(new));
        let is_alike =
            before.quota.period == after.quota.period && before.quota.skew == after.quota.skew;
        if before.next.is_none() || !is_alike || after.since < before.since {
            return;
        }
        let run = before.run;
        let refill = before.refill
            + u128::from(before.quota.count) * after.since.since(before.since).as_micros();
        self.runs[run] = new;
        let after = &mut self.all[new as usize];
        after.run = run;
        after.refill = refill;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn crossing_a_run_gives_what_crossing_each_reload_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut tiers = Tiers::default();
        let mut now = Time::EPOCH;
        let mut stepped = Cell::default();
        stepped.meter.used = 1_000_000;
        let first = stepped.clone();
        let mut last = tiers
            .declare(
                "",
                Quota::token_bucket(1, Duration::from_secs(7), 9).unwrap(),
                now,
            )
            .id;
        for _ in 0..500 {
            now = now + Duration::from_micros(random.u64(..3_000_000));
            let period = Duration::from_secs(if random.u8(..20) == 0 { 3 } else { 7 });
            let id = tiers
                .declare(
                    "",
                    Quota::token_bucket(random.u64(1..50), period, 9).unwrap(),
                    now,
                )
                .id;
            tiers.switch(&mut stepped, last, id, now);
            last = id;

            let mut skipped = first.clone();
            assert_eq!([tiers.catch_up(&mut skipped, 0), tiers.latest(0)], [id; 2]);
            skipped.advance(tiers.quota(id), now);
            assert_eq!(skipped, stepped);
        }
    }
}
