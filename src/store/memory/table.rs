//! One limit's counts in memory.

use std::hash::Hasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64, AtomicUsize};

use parking_lot::{Mutex, MutexGuard, RwLock};
use siphasher::sip::SipHasher13;

use super::handover_old_process::{Call, SuccessorClient};
use super::limit_changes::Tiers;
use super::shard::{Copied, Extent, Loaded, Shard, cell_key};
use crate::limit::{Cell, Ends, Quota, Time};
use crate::store::{BoundQuota, random_id};

/// Keys in a shard when the table is at `max_keys`. Growing, sweeping and saving lock one shard at
/// a time, so this bounds every pause.
const SHARD_KEYS: usize = 2_048;
/// Calls of [`Table::sweep`] that together visit every shard.
const SWEEPS_PER_PASS: usize = 32;

/// The most sliding log entries over all limits. An entry takes 16 bytes.
const MAX_LOG_ENTRIES: isize = 10_000_000;
/// Past that cap, each limit can still have an equal part of this many.
const SPARE_LOG_ENTRIES: isize = 1_000_000;

/// The counts of one limit: a cell for each key, in shards that are locked separately.
pub struct Table {
    identity: String,
    id: u64,
    shards: Box<[Padded]>,
    salt: u64,
    pub(super) tiers: RwLock<Tiers>,
    pub(super) max_keys: AtomicUsize,
    keys: AtomicIsize,
    /// The number of sliding log entries in all tables together.
    log_entries: Arc<AtomicIsize>,
    own_log_entries: AtomicIsize,
    pub(super) successor: Arc<SuccessorClient>,
    next_sweep: AtomicUsize,
    releases_lost_holds: AtomicBool,
    /// For a limit with one key: the time until which it is known to refuse, so that a flood takes no lock.
    /// See `take.rs`.
    pub(super) closed: Option<AtomicU64>,
    /// The number of keys in use that were evicted to make room.
    pub evictions: AtomicU64,
    /// Requests that were counted in an overflow allowance.
    pub overflows: AtomicU64,
}

/// A shard that is aligned so that no two shards' locks share a cache line.
#[repr(align(128))]
struct Padded(Mutex<Shard>);

impl Table {
    pub(super) fn new(
        identity: &str,
        max_keys: usize,
        one_key: bool,
        log_entries: Arc<AtomicIsize>,
        successor: Arc<SuccessorClient>,
    ) -> Table {
        let shards = if one_key {
            1
        } else {
            max_keys.div_ceil(SHARD_KEYS).min(1 << 16)
        };
        let mut id = SipHasher13::new_with_key(b"weir limit id v1");
        id.write(identity.as_bytes());
        let random = || random_id() | 1;
        let slot_salt = random();
        Table {
            identity: identity.to_owned(),
            id: id.finish(),
            shards: (0..shards)
                .map(|_| Padded(Mutex::new(Shard::new(slot_salt))))
                .collect(),
            salt: random(),
            tiers: RwLock::default(),
            max_keys: AtomicUsize::new(max_keys),
            keys: AtomicIsize::new(0),
            log_entries,
            own_log_entries: AtomicIsize::new(0),
            successor,
            next_sweep: AtomicUsize::new(0),
            releases_lost_holds: AtomicBool::new(false),
            closed: one_key.then(AtomicU64::default),
            evictions: AtomicU64::new(0),
            overflows: AtomicU64::new(0),
        }
    }

    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// A digest of the identity, the same on every instance.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// A random number that tells this table from an earlier one with the same identity.
    pub(super) fn serial(&self) -> u64 {
        self.salt
    }

    /// Whether a hold whose process has gone is given back. If not, it counts as spent.
    pub fn releases_lost_holds(&self) -> bool {
        self.releases_lost_holds.load(Relaxed)
    }

    pub fn set_releases_lost_holds(&self, releases: bool) {
        self.releases_lost_holds.store(releases, Relaxed);
    }

    /// The units that a hold of `held` spends if it can never be settled.
    pub(in crate::store) fn spent_if_lost(&self, held: u64) -> u64 {
        if self.releases_lost_holds() { 0 } else { held }
    }

    pub fn keys(&self) -> usize {
        self.keys.load(Relaxed).max(0) as usize
    }

    /// Puts `quota` in force for the tier called `name`. Use under its earlier numbers carries
    /// over.
    pub fn declare(&self, name: &str, quota: Quota, now: Time) -> BoundQuota {
        self.tiers.write().declare(name, quota, now)
    }

    pub(super) fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub(super) fn lock(&self, key: u64) -> MutexGuard<'_, Shard> {
        self.shards
            [((u128::from(key.wrapping_mul(self.salt)) * self.shards.len() as u128) >> 64) as usize]
            .0
            .lock()
    }

    /// Puts a cell back into the shard that it came from.
    #[inline(always)]
    pub(super) fn store(&self, shard: &mut Shard, loaded: &mut Loaded, now: Time) {
        if shard.lacks_room_for(loaded) {
            shard.make_room(&self.tiers.read(), now);
        }
        shard.store(loaded);
        shard.touch(loaded.key);
        self.tally(shard);
    }

    /// Whether the sliding logs are full, and this limit is among those that have filled them.
    pub(super) fn lacks_log_entries(&self) -> bool {
        let tables = Arc::strong_count(&self.log_entries) as isize;
        self.log_entries.load(Relaxed) >= MAX_LOG_ENTRIES
            && self.own_log_entries.load(Relaxed) >= SPARE_LOG_ENTRIES / tables
    }

    fn tally(&self, shard: &mut Shard) {
        if shard.new_keys != 0 {
            self.keys
                .fetch_add(std::mem::take(&mut shard.new_keys), Relaxed);
        }
        if shard.new_log_entries != 0 {
            let change = std::mem::take(&mut shard.new_log_entries);
            self.log_entries.fetch_add(change, Relaxed);
            self.own_log_entries.fetch_add(change, Relaxed);
        }
    }

    pub(super) fn reopen(&self) {
        if let Some(closed) = self
            .closed
            .as_ref()
            .filter(|closed| closed.load(Relaxed) != 0)
        {
            closed.store(0, Relaxed);
        }
    }

    /// Whether calls on `shard` must go to the new process.
    #[inline(always)]
    pub(super) fn is_handed_over(&self, shard: &Shard) -> bool {
        matches!(shard.copy, Copied::HandedOver) && self.successor.is_present()
    }

    /// Locks the shard of `home`, unless it has been handed over and the successor has taken `call`.
    fn lock_or_send(&self, home: u64, call: &Call) -> Option<MutexGuard<'_, Shard>> {
        let shard = self.lock(home);
        if !self.is_handed_over(&shard) {
            return Some(shard);
        }
        drop(shard);
        self.successor
            .ask::<()>(call)
            .is_none()
            .then(|| self.lock(home))
    }

    /// Ends a hold of `held` units in the cell `key`, and spends `spent`. `home` is the key that
    /// was asked for, which differs for an overflow cell.
    pub fn settle(&self, home: u64, key: u64, held: u64, spent: u64, now: Time) {
        let call = Call::Settle {
            table: self.id,
            home,
            key,
            held,
            spent,
        };
        let Some(mut shard) = self.lock_or_send(home, &call) else {
            return;
        };
        let loaded = &mut Loaded::new(key, 0);
        if !shard.load(loaded) {
            return;
        }
        let tiers = self.tiers.read();
        loaded.advance(&tiers, now);
        loaded.cell.settle(tiers.quota(loaded.tier), held, spent);
        drop(tiers);
        self.store(&mut shard, loaded, now);
        self.reopen();
    }

    /// Replaces one subject's use with `used`. Its holds and its lockout stay.
    pub(in crate::store) fn set_used(
        &self,
        subject: u64,
        numbers: &BoundQuota,
        ends: Ends,
        used: u64,
        now: Time,
    ) {
        let key = cell_key(subject, &numbers.quota);
        let mut shard = self.lock(key);
        let loaded = &mut Loaded::new(key, numbers.id);
        if !shard.load(loaded) && self.keys() >= self.max_keys.load(Relaxed) {
            return;
        }
        loaded.tier = numbers.id;
        loaded.cell.restart(&numbers.quota, ends, used, now);
        self.store(&mut shard, loaded, now);
        self.reopen();
    }

    /// Forgets one subject's use and lockout.
    pub fn reset(&self, subject: u64, quota: &Quota) {
        self.clear(cell_key(subject, quota));
    }

    pub(super) fn clear(&self, key: u64) {
        let Some(mut shard) = self.lock_or_send(
            key,
            &Call::Reset {
                table: self.id,
                key,
            },
        ) else {
            return;
        };
        shard.clear(key);
        self.tally(&mut shard);
        self.reopen();
    }

    /// Sheds the idle keys of the next few shards.
    pub fn sweep(&self, now: Time) {
        for _ in 0..self.shards.len().div_ceil(SWEEPS_PER_PASS) {
            let mut shard = self.shards[self.next_sweep.fetch_add(1, Relaxed) % self.shards.len()]
                .0
                .lock();
            shard.sweep(&self.tiers.read(), now);
            self.tally(&mut shard);
        }
    }

    /// The cells of each shard in turn, with their keys and tiers. No lock is held between shards.
    pub fn export(&self, extent: Extent, now: Time) -> impl Iterator<Item = (u64, u32, Cell)> {
        let cells = self.shards.iter().flat_map(move |shard| {
            let mut shard = shard.0.lock();
            self.reopen();
            shard.export(extent, &self.tiers.read(), now)
        });
        cells.map(|copy| (copy.key, copy.tier, copy.cell))
    }

    /// Stops tracking changes for a new process, so that the table is as it was before the export.
    pub(in crate::store) fn stop_tracking(&self) {
        for shard in &self.shards {
            shard.0.lock().copy = Copied::No;
        }
    }

    /// The name and numbers of a tier that [`Table::export`] gave.
    pub fn tier(&self, id: u32) -> (String, Quota) {
        let tiers = self.tiers.read();
        (tiers.name(id).to_owned(), *tiers.quota(id))
    }

    /// The tier under which to [`Table::import`] cells that were saved with these numbers.
    pub fn adopt(&self, name: &str, quota: Quota, now: Time) -> BoundQuota {
        self.tiers.write().adopt(name, quota, now)
    }

    pub fn import(&self, key: u64, tier: u32, cell: Cell, now: Time) {
        let mut shard = self.lock(key);
        let loaded = &mut Loaded::new(key, tier);
        shard.load(loaded);
        loaded.cell = cell;
        loaded.tier = tier;
        self.store(&mut shard, loaded, now);
    }

    /// Adds a hold of the old process's to a cell that has been imported, or that has nothing else.
    pub(in crate::store) fn import_hold(&self, key: u64, tier: u32, units: u64, now: Time) {
        let mut shard = self.lock(key);
        let loaded = &mut Loaded::new(key, tier);
        shard.load(loaded);
        loaded.cell.held += units;
        self.store(&mut shard, loaded, now);
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.log_entries
            .fetch_sub(*self.own_log_entries.get_mut(), Relaxed);
    }
}
