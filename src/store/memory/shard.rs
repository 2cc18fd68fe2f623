//! A shard: the cells of one table that are behind one lock.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use super::hash_table::{Slot, Slots};
use super::limit_changes::Tiers;
use crate::limit::{Cell, Lock, Meter, Quota, Time};

/// How many keys are compared to choose one to evict. A smaller shard is searched whole.
const EVICTION_SAMPLE: usize = 128;

/// Set in the key of every client's own cell, and clear in those of the overflow cells.
pub const OWN: u64 = 1 << 63;

/// One part of a table's cells. The table locks each shard separately.
pub struct Shard {
    slots: Slots,
    /// The holds, lockouts and logs of the cells that have them, so that other cells need no room for them.
    extras: HashMap<u64, CellExtras>,
    /// The latest time at which an idle cell was forgotten. New cells start no earlier, so that a
    /// caller whose clock is behind cannot spend again what had already come back.
    forgotten: Time,
    /// Changes in the numbers of keys and log entries that the table has not yet been told of.
    pub new_keys: isize,
    pub new_log_entries: isize,
    pub copy: Copied,
}

/// How much of this shard has been copied to the new process in an upgrade.
pub enum Copied {
    No,
    /// Every key has been copied, but these have changed since.
    AllBut(Box<HashSet<u64>>),
    /// The new process owns the shard. The cells here no longer count.
    HandedOver,
}

/// Which cells to export.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    All,
    /// The cells that the new process lacks, or that have changed since they were copied.
    Changes,
    /// The same cells as `Changes`, and those with holds. The shard is then handed over.
    Rest,
}

/// The parts of a cell that do not fit its slot, and that most cells do not have.
#[derive(Clone, Default)]
struct CellExtras {
    held: u64,
    lock: Lock,
    log: VecDeque<(Time, u64)>,
}

/// A cell that is out of its shard, and must be put back with [`Shard::store`]. It is filled and
/// read where it stands: moving it just after its fields were written stalls the processor for
/// longer than the arithmetic takes.
#[derive(Clone)]
pub struct Loaded {
    pub key: u64,
    pub cell: Cell,
    pub tier: u32,
    /// The index of the cell's slot, or `None` if the key is not in the shard.
    index: Option<usize>,
    log_entries: usize,
}

/// A key that can be evicted to make room for a new one.
#[derive(Clone, Copy)]
pub struct Victim {
    pub key: u64,
    /// Whether the key has used units, which its eviction forgets.
    pub in_use: bool,
}

impl Loaded {
    /// An empty cell for `key`, which [`Shard::load`] fills in if the shard has the key.
    pub fn new(key: u64, tier: u32) -> Loaded {
        Loaded {
            key,
            cell: Cell::default(),
            tier,
            index: None,
            log_entries: 0,
        }
    }

    fn unpack(&mut self, slot: &Slot) {
        let meter = &mut self.cell.meter;
        (meter.at, meter.used, meter.rest, self.tier) =
            (slot.at, slot.used(), slot.rest(), slot.tier());
    }

    fn join(&mut self, CellExtras { held, lock, log }: CellExtras) {
        (
            self.log_entries,
            self.cell.held,
            self.cell.lock,
            self.cell.meter.log,
        ) = (log.len(), held, lock, log);
    }

    /// Brings the cell up to `now` under the latest numbers of its own tier.
    pub fn advance(&mut self, tiers: &Tiers, now: Time) {
        self.tier = tiers.catch_up(&mut self.cell, self.tier);
        self.cell.advance(tiers.quota(self.tier), now);
    }
}

impl Shard {
    pub fn new(salt: u64) -> Shard {
        Shard {
            slots: Slots::new(salt),
            extras: HashMap::default(),
            forgotten: Time::EPOCH,
            new_keys: 0,
            new_log_entries: 0,
            copy: Copied::No,
        }
    }

    /// Marks a key as changed, so that an upgrade that is under way copies it again.
    #[inline(always)]
    pub fn touch(&mut self, key: u64) {
        if let Copied::AllBut(changed) = &mut self.copy {
            changed.insert(key);
        }
    }

    /// Fills in a [new](Loaded::new) cell, and says whether its key is here.
    #[inline(always)]
    pub fn load(&mut self, loaded: &mut Loaded) -> bool {
        let Ok((index, slot)) = self.slots.find(loaded.key) else {
            loaded.cell.meter.at = self.forgotten;
            return false;
        };
        loaded.index = Some(index);
        loaded.unpack(slot);
        if slot.has_extras() {
            loaded.join(self.extras.remove(&loaded.key).unwrap_or_default());
        }
        true
    }

    /// Whether [`Shard::make_room`] must be called before `loaded` is stored.
    pub fn lacks_room_for(&self, loaded: &Loaded) -> bool {
        loaded.index.is_none() && self.slots.is_full() && !loaded.cell.is_idle()
    }

    /// Sheds idle keys, and grows only by what is still needed.
    pub fn make_room(&mut self, tiers: &Tiers, now: Time) {
        self.sweep(tiers, now);
        self.slots.fit(1);
    }

    /// Puts a cell back, or forgets it if it is idle. No key may have come or gone since it was
    /// loaded.
    #[inline(always)]
    pub fn store(&mut self, loaded: &mut Loaded) {
        let Loaded {
            key,
            ref mut cell,
            tier,
            index,
            log_entries,
        } = *loaded;
        self.new_log_entries += cell.meter.log.len() as isize - log_entries as isize;
        let own = isize::from(key & OWN != 0);
        if cell.is_idle() {
            if let Some(index) = index {
                self.slots.remove(index);
                self.forgotten = self.forgotten.max(cell.meter.at);
                self.new_keys -= own;
            }
            return;
        }
        let Cell {
            meter:
                Meter {
                    at,
                    used,
                    rest,
                    ref mut log,
                },
            held,
            lock,
        } = *cell;
        let has_extras = held > 0 || lock.strikes > 0 || !log.is_empty();
        if has_extras {
            if log.capacity() > 4 * log.len() + 4 {
                log.shrink_to(2 * log.len());
            }
            self.extras.insert(
                key,
                CellExtras {
                    held,
                    lock,
                    log: std::mem::take(log),
                },
            );
        }
        let slot = || Slot::new(key, at, used, rest, tier, has_extras);
        match index {
            Some(index) => self.slots.set(index, slot()),
            None => {
                self.slots.insert(slot());
                self.new_keys += own;
            }
        }
    }

    /// Forgets a key's use and lockout. Its holds stay, since their requests are still running.
    pub fn clear(&mut self, key: u64) {
        self.touch(key);
        let loaded = &mut Loaded::new(key, 0);
        if self.load(loaded) {
            loaded.cell = Cell {
                held: loaded.cell.held,
                ..Cell::default()
            };
            self.store(loaded);
        }
    }

    pub fn sweep(&mut self, tiers: &Tiers, now: Time) {
        // A cell under old numbers is stored again, so that it has to catch up only once.
        let due = |slot: &Slot| {
            slot.has_extras()
                || tiers.is_replaced(slot.tier())
                || self.copy(*slot, tiers, now).cell.is_idle()
        };
        for key in self
            .slots
            .starting_near(0)
            .filter(due)
            .map(|slot| slot.key)
            .collect::<Vec<_>>()
        {
            let loaded = &mut Loaded::new(key, 0);
            if self.load(loaded) {
                loaded.advance(tiers, now);
                self.store(loaded);
            }
        }
        if self.slots.is_sparse() {
            self.slots.fit(0);
        }
        if self.extras.capacity() > 4 * self.extras.len() {
            self.extras.shrink_to(2 * self.extras.len());
        }
    }

    /// Chooses a key to evict: an idle one near `near`, or else the least used one that is not locked, held
    /// or exhausted.
    pub fn victim(&self, near: u64, tiers: &Tiers, now: Time) -> Option<Victim> {
        let mut least: Option<(u128, u64)> = None;
        for slot in self
            .slots
            .starting_near(near)
            .filter(|slot| slot.key & OWN != 0)
            .take(EVICTION_SAMPLE)
        {
            let Loaded { cell, tier, .. } = self.copy(slot, tiers, now);
            if cell.is_idle() {
                return Some(Victim {
                    key: slot.key,
                    in_use: false,
                });
            }
            let quota = tiers.quota(tier);
            if cell.held == 0 && !cell.is_locked() && cell.remaining(quota) > 0 {
                let share =
                    (u128::from(cell.meter.occupied(quota)) << 64) / u128::from(quota.capacity);
                least = Some(least.map_or((share, slot.key), |least| least.min((share, slot.key))));
            }
        }
        least.map(|(_, key)| Victim { key, in_use: true })
    }

    /// Copies clients' cells as of `now`. A cell that was removed since it was last copied is returned as
    /// idle.
    pub fn export(&mut self, extent: Extent, tiers: &Tiers, now: Time) -> Vec<Loaded> {
        let before = match extent {
            Extent::All => Copied::No,
            Extent::Changes => std::mem::replace(&mut self.copy, Copied::AllBut(Box::default())),
            Extent::Rest => std::mem::replace(&mut self.copy, Copied::HandedOver),
        };
        let Copied::AllBut(mut changed) = before else {
            let own = self
                .slots
                .starting_near(0)
                .filter(|slot| slot.key & OWN != 0);
            return own.map(|slot| self.copy(slot, tiers, now)).collect();
        };
        if extent == Extent::Rest {
            changed.extend(
                self.extras
                    .iter()
                    .filter(|(_, extras)| extras.held > 0)
                    .map(|(key, _)| *key),
            );
        }
        let cell = |key| match self.slots.find(key) {
            Ok((_, slot)) => self.copy(*slot, tiers, now),
            Err(_) => Loaded::new(key, 0),
        };
        changed
            .into_iter()
            .filter(|key| key & OWN != 0)
            .map(cell)
            .collect()
    }

    fn copy(&self, slot: Slot, tiers: &Tiers, now: Time) -> Loaded {
        let mut loaded = Loaded::new(slot.key, 0);
        loaded.unpack(&slot);
        if slot.has_extras() {
            loaded.join(self.extras.get(&slot.key).cloned().unwrap_or_default());
        }
        loaded.advance(tiers, now);
        loaded
    }
}

/// The key of a subject's cell. Use under windows of different lengths cannot be added up, so each length has
/// its own cell. This is part of the state file's format.
pub fn cell_key(subject: u64, quota: &Quota) -> u64 {
    (subject ^ quota.shape().wrapping_mul(0x9e37_79b9_7f4a_7c15)) | OWN
}
