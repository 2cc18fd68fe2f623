//! A hash table of 32-byte slots.
//!
//! A table that doubles is on average a third empty, and would cost up to 75 bytes a key. This one
//! can have any size, so it grows by a sixth. Its slots stay sorted by hash, which ends a failed
//! search early even when it is 7/8 full.
//!
//! The slots are in chunks of one size. What one table frees then fits the next that grows, where
//! arrays of every size would leave the allocator with gaps that add half as much again.

use crate::limit::Time;

/// The part of a cell that every key has.
#[derive(Clone, Copy, Default)]
pub struct Slot {
    /// Zero marks an empty slot.
    pub key: u64,
    pub at: Time,
    /// From the low end: `used` (44 bits), `rest` (52), the tier (31), and whether the shard has extras for
    /// the cell (1).
    packed: [u64; 2],
}

impl Slot {
    pub fn new(key: u64, at: Time, used: u64, rest: u64, tier: u32, has_extras: bool) -> Slot {
        let used = used.min((1 << 44) - 1);
        Slot {
            key,
            at,
            packed: [
                used | rest << 44,
                rest >> 20 | u64::from(tier) << 32 | u64::from(has_extras) << 63,
            ],
        }
    }

    pub fn used(&self) -> u64 {
        self.packed[0] & ((1 << 44) - 1)
    }

    pub fn rest(&self) -> u64 {
        self.packed[0] >> 44 | (self.packed[1] & 0xffff_ffff) << 20
    }

    pub fn tier(&self) -> u32 {
        (self.packed[1] >> 32) as u32 & 0x7fff_ffff
    }

    pub fn has_extras(&self) -> bool {
        self.packed[1] >> 63 == 1
    }
}

/// The number of slots in a chunk. Fewer would push the list of chunks out of the CPU's cache, and more would
/// waste memory in a small table.
const CHUNK: usize = 64;

/// An open-addressing hash table with linear probing, whose slots are sorted by hash.
pub struct Slots {
    /// The slots. A probe sequence at the end spills past `homes` instead of wrapping round.
    #[expect(
        clippy::vec_box,
        reason = "each chunk is to be an allocation of its own"
    )]
    chunks: Vec<Box<[Slot; CHUNK]>>,
    homes: usize,
    len: usize,
    /// The hash's multiplier, which is odd and random. Digests are the same on every instance, so a client
    /// could otherwise choose keys that collide.
    salt: u64,
}

impl Slots {
    pub fn new(salt: u64) -> Slots {
        Slots {
            chunks: Vec::new(),
            homes: 0,
            len: 0,
            salt: salt | 1,
        }
    }

    fn hash(&self, key: u64) -> u64 {
        key.wrapping_mul(self.salt)
    }

    fn home(&self, key: u64) -> usize {
        ((u128::from(self.hash(key)) * self.homes as u128) >> 64) as usize
    }

    /// The slot at `index`, or `None` if it is empty or past the end.
    fn get(&self, index: usize) -> Option<&Slot> {
        Some(&self.chunks.get(index / CHUNK)?[index % CHUNK]).filter(|slot| slot.key != 0)
    }

    fn slot_mut(&mut self, index: usize) -> &mut Slot {
        while index / CHUNK >= self.chunks.len() {
            self.grow();
        }
        &mut self.chunks[index / CHUNK][index % CHUNK]
    }

    #[cold]
    fn grow(&mut self) {
        self.chunks.push(Box::new([Slot::default(); CHUNK]));
    }

    /// Finds a key's index and slot. If the key is absent, the error is the index at which it belongs.
    #[inline]
    pub fn find(&self, key: u64) -> Result<(usize, &Slot), usize> {
        let (hash, mut index) = (self.hash(key), self.home(key));
        while let Some(slot) = self.get(index).filter(|slot| self.hash(slot.key) <= hash) {
            if slot.key == key {
                return Ok((index, slot));
            }
            index += 1;
        }
        Err(index)
    }

    /// Overwrites the slot at `index`. The caller must keep the slots sorted by hash.
    #[inline(always)]
    pub fn set(&mut self, index: usize, slot: Slot) {
        *self.slot_mut(index) = slot;
    }

    pub fn is_full(&self) -> bool {
        self.len * 8 >= self.homes * 7
    }

    pub fn is_sparse(&self) -> bool {
        self.len * 3 < self.homes && (self.homes > CHUNK || self.len == 0)
    }

    /// Inserts a slot, or replaces the one with its key. The table must not be [full](Slots::is_full).
    pub fn insert(&mut self, mut slot: Slot) {
        let mut index = match self.find(slot.key) {
            Ok((index, _)) => return self.set(index, slot),
            Err(index) => index,
        };
        while slot.key != 0 {
            slot = std::mem::replace(self.slot_mut(index), slot);
            index += 1;
        }
        self.len += 1;
    }

    pub fn remove(&mut self, mut index: usize) {
        while let Some(&next) = self
            .get(index + 1)
            .filter(|next| self.home(next.key) <= index)
        {
            self.set(index, next);
            index += 1;
        }
        self.set(index, Slot::default());
        self.len -= 1;
    }

    /// Rebuilds the table three quarters full, counting `more` keys that are about to come.
    pub fn fit(&mut self, more: usize) {
        self.homes = if self.len + more == 0 {
            0
        } else {
            ((self.len + more) * 4 / 3 + 2).max(CHUNK * 3 / 4)
        };
        let old = std::mem::replace(
            &mut self.chunks,
            Vec::with_capacity(self.homes.div_ceil(CHUNK)),
        );
        let mut free = 0;
        for chunk in old {
            for slot in chunk.iter().filter(|slot| slot.key != 0) {
                let index = self.home(slot.key).max(free);
                self.set(index, *slot);
                free = index + 1;
            }
        }
    }

    /// The occupied slots, starting from the chunk where `key` would be and wrapping round.
    pub fn starting_near(&self, key: u64) -> impl Iterator<Item = Slot> {
        let (before, after) = self
            .chunks
            .split_at((self.home(key) / CHUNK).min(self.chunks.len()));
        after
            .iter()
            .chain(before)
            .flat_map(|chunk| chunk.iter().copied())
            .filter(|slot| slot.key != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_32_bytes_and_keeps_its_fields() {
        assert_eq!(size_of::<Slot>(), 32);
        let slot = Slot::new(
            9,
            Time::EPOCH,
            (1 << 44) - 2,
            (1 << 52) - 3,
            (1 << 31) - 4,
            true,
        );
        assert_eq!(
            (slot.used(), slot.rest(), slot.tier()),
            ((1 << 44) - 2, (1 << 52) - 3, (1 << 31) - 4)
        );
        assert!(
            slot.has_extras()
                && !Slot::new(9, Time::EPOCH, 1, 1, (1 << 31) - 1, false).has_extras()
        );
    }

    #[test]
    fn agrees_with_a_standard_set_under_churn() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut slots, mut model) = (Slots::new(random.u64(..)), std::collections::HashSet::new());
        let keys: Vec<u64> = (0..700).map(|_| random.u64(1..)).collect();
        for _ in 0..50_000 {
            let key = keys[random.usize(..keys.len())];
            assert_eq!(slots.find(key).is_ok(), model.contains(&key));
            match slots.find(key) {
                Ok((index, _)) if random.bool() => {
                    slots.remove(index);
                    model.remove(&key);
                }
                _ => {
                    if slots.is_full() {
                        slots.fit(1);
                    }
                    slots.insert(Slot {
                        key,
                        ..Slot::default()
                    });
                    model.insert(key);
                }
            }
        }
        assert_eq!(slots.starting_near(7).count(), model.len());
    }
}
