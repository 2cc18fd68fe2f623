//! Takes a stage's charges from memory, all or nothing.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::shard::{Loaded, OWN, Shard, Victim};
use super::{Memory, cell_key, handover_charges};
use crate::fair_cap::Cap;
use crate::limit::{Algorithm, Ask, Cause, Quota, Reading, Time};
use crate::store::{Charge, Hold, Mode, Taken};

/// Roughly how many overflow cells a table has. New keys share these when the table is full and no key can be
/// evicted.
const OVERFLOW_CELLS: u64 = 1_024;
/// The number of low bits in a table's `closed` word that identify the refusing tier. The bits above them
/// hold the time until which it refuses.
const TIER_BITS: u32 = 11;

/// One charge's cell, with its shard locked.
struct Open<'a> {
    shard: MutexGuard<'a, Shard>,
    loaded: Loaded,
    quota: Quota,
    /// The key to evict if this new one is charged.
    victim: Option<Victim>,
}

impl Memory {
    /// Takes all the charges or none. They must be in the order of their limits, one for each.
    ///
    /// One shard of each limit is locked, last limit first, so that the global limit's lock is held the
    /// shortest. Every charge is then judged, and only if none refuses are all committed.
    pub fn take<'a>(charges: &mut [impl AsMut<Charge<'a>>], now: Time) -> Taken {
        loop {
            // The first attempt gives `None` if a shard has been handed over, and the second if the successor
            // has gone.
            if let Some(taken) =
                take_after(charges, Taken::All, now).or_else(|| handover_charges::take(charges))
            {
                return taken;
            }
        }
    }

    /// Ends a hold that [`Memory::take`] made in the cell `key`, and spends `actual`.
    pub fn settle(charge: &Charge<'_>, key: u64, actual: u64, now: Time) {
        charge
            .table
            .settle(charge.cell().key, key, charge.ask.units, actual, now);
    }
}

/// Judges the last charge, takes the others, and then commits the last or not. `taken` is the
/// outcome so far. Each cell stays in its own frame meanwhile, since moving it into a list and back
/// costs as much as the arithmetic. A config's cap on limits bounds the depth.
fn take_after<'a>(
    charges: &mut [impl AsMut<Charge<'a>>],
    mut taken: Taken,
    now: Time,
) -> Option<Taken> {
    let Some((charge, others)) = charges.split_last_mut() else {
        return Some(taken);
    };
    let charge = charge.as_mut();
    if let Some(refusal) = known_refusal(charge, now) {
        charge.reading = refusal;
        return take_after(
            others,
            if charge.refuses() {
                Taken::Refused
            } else {
                taken
            },
            now,
        );
    }
    let key = cell_key(charge.subject, &charge.numbers.quota);
    let (shard, loaded) = (charge.table.lock(key), Loaded::new(key, charge.numbers.id));
    if charge.table.is_handed_over(&shard) {
        return None;
    }
    let mut open = Open {
        shard,
        loaded,
        quota: charge.numbers.quota,
        victim: None,
    };
    open.load(charge, now);
    charge.reading = open.judge(charge, now);
    if charge.refuses() {
        taken = Taken::Refused;
    } else if taken == Taken::All && !charge.shadow && open.lacks_log_entries(charge) {
        taken = Taken::Full(Cap::LogEntries);
    }
    let taken = if others.is_empty() {
        Some(taken)
    } else {
        take_after(others, taken, now)
    };
    open.close(charge, taken == Some(Taken::All), now);
    taken
}

/// Whether the charge is so plain that a refusing limit with one key would treat every such charge alike.
fn is_plain(ask: &Ask) -> bool {
    ask.units == 1 && ask.ahead == 0 && ask.reserve == 0 && ask.lockout.is_none()
}

/// The refusal that a limit with one key has published, if it applies to this charge. It lets a flood on a
/// global limit be refused without the lock.
fn known_refusal(charge: &Charge<'_>, now: Time) -> Option<Reading> {
    let closed = charge.table.closed.as_ref()?.load(Relaxed);
    let until = Time::from_micros(closed >> TIER_BITS);
    let applies =
        until > now && (closed ^ u64::from(charge.numbers.id)).trailing_zeros() >= TIER_BITS;
    // A peek must see the cell, to report its use.
    let applies = applies && charge.mode != Mode::Peek;
    (applies && is_plain(&charge.ask) && !charge.numbers.is_replaced()).then(|| Reading {
        refused: Some(Cause::Used),
        remaining: 0,
        after: until.since(now),
    })
}

impl Open<'_> {
    /// Brings the cell up to `now`, under the charge's numbers.
    fn load(&mut self, charge: &Charge<'_>, now: Time) {
        if !self.shard.load(&mut self.loaded)
            && charge.table.keys() >= charge.table.max_keys.load(Relaxed)
        {
            self.find_room(charge, now);
        }
        if charge.mode == Mode::Peek {
            self.shard.store(&mut self.loaded.clone());
        }
        if self.loaded.tier != charge.numbers.id || charge.numbers.is_replaced() {
            self.change_tier(charge, now);
        }
        self.loaded.cell.advance(&self.quota, now);
    }

    /// For a new key in a full table: picks the key to evict, or else turns to an overflow cell.
    #[cold]
    fn find_room(
        &mut self,
        &Charge {
            table,
            numbers,
            subject,
            ..
        }: &Charge<'_>,
        now: Time,
    ) {
        self.victim = self.shard.victim(self.loaded.key, &table.tiers.read(), now);
        if self.victim.is_none() {
            let choice = subject % OVERFLOW_CELLS.div_ceil(table.shard_count() as u64);
            self.loaded.key = (cell_key(choice << 1, &numbers.quota) & !OWN) | 1 << 62;
            self.shard.load(&mut self.loaded);
        }
    }

    #[cold]
    fn change_tier(&mut self, &Charge { table, numbers, .. }: &Charge<'_>, now: Time) {
        let (tiers, Loaded { cell, tier, .. }) = (table.tiers.read(), &mut self.loaded);
        let (from, to) = (tiers.catch_up(cell, *tier), tiers.latest(numbers.id));
        if from != to {
            // The key has changed plans: at the last reload if there was one since its last
            // request, or else now.
            let at = if numbers.since > cell.meter.at {
                numbers.since
            } else {
                now
            };
            tiers.switch(cell, from, to, at);
            table.reopen();
        }
        (*tier, self.quota) = (to, *tiers.quota(to));
    }

    fn is_overflow(&self) -> bool {
        self.loaded.key & OWN == 0
    }

    fn judge(&mut self, charge: &Charge<'_>, now: Time) -> Reading {
        // An overflow cell is shared by unrelated clients, so none of them may cause a lockout on it.
        let ask = Ask {
            lockout: charge.ask.lockout.filter(|_| !self.is_overflow()),
            ..charge.ask
        };
        let reading = self
            .loaded
            .cell
            .refusal(&self.quota, &ask, now)
            .unwrap_or_default();
        if charge.mode == Mode::Peek {
            return reading;
        }
        if self.is_overflow() {
            charge.table.overflows.fetch_add(1, Relaxed);
        }
        if let (Some(closed), Some(Cause::Used)) = (&charge.table.closed, reading.refused)
            && is_plain(&ask)
            && let Some(until) = (now + reading.after)
                .as_micros()
                .checked_mul(1 << TIER_BITS)
        {
            closed.store(
                until | u64::from(self.loaded.tier % (1 << TIER_BITS)),
                Relaxed,
            );
        }
        reading
    }

    fn lacks_log_entries(&self, charge: &Charge<'_>) -> bool {
        self.quota.algorithm == Algorithm::SlidingLog
            && charge.mode != Mode::Peek
            && charge.table.lacks_log_entries()
    }

    fn close(&mut self, charge: &mut Charge<'_>, commit: bool, now: Time) {
        let fits = charge.reading.refused.is_none();
        // A shadow limit cannot refuse at the cap on log entries, so it stops counting instead.
        let starved = charge.shadow && self.lacks_log_entries(charge);
        let cell = &mut self.loaded.cell;
        match charge.mode {
            _ if !commit || !fits || starved || charge.ask.units == 0 => {}
            Mode::Peek => {}
            Mode::Spend | Mode::Lease => cell.meter.spend(&self.quota, charge.ask.units),
            Mode::Hold => {
                cell.held += charge.ask.units;
                charge.hold = Some(Hold::Memory(self.loaded.key));
            }
        }
        if fits {
            charge.reading = cell.standing(&self.quota, now);
        }
        if charge.mode == Mode::Peek {
            charge.used = cell.meter.occupied(&self.quota) + cell.held;
            return;
        }
        if let Some(victim) = self.victim.filter(|_| !cell.is_idle()) {
            self.shard.clear(victim.key);
            charge
                .table
                .evictions
                .fetch_add(u64::from(victim.in_use), Relaxed);
        }
        charge.table.store(&mut self.shard, &mut self.loaded, now);
    }
}
