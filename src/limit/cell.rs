//! One key's state under a limit, and whether it has room for a request.

use std::time::Duration;

use super::{Ends, Lock, Lockout, Meter, Quota, Time, fixed_window};

/// A bucket refills by less than a unit at a time, so a reserve is finer than one.
pub(crate) const RESERVE_PARTS: u64 = 1_024;

/// All that is known of one key: settled use, units that await a response, and a lockout.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cell {
    pub meter: Meter,
    pub held: u64,
    pub lock: Lock,
}

/// What a request wants of one cell.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ask {
    pub units: u64,
    /// Units that earlier requests are waiting for. While there are any, this one does not overtake
    /// them.
    pub ahead: u64,
    /// What must be left afterwards, in [`RESERVE_PARTS`] of a unit. Only for a token bucket or
    /// slots.
    pub reserve: u64,
    /// How long the request may wait. A refusal that it can outwait starts no lockout.
    pub max_wait: Duration,
    pub lockout: Option<Lockout>,
    /// For a fixed window.
    pub ends: Ends,
}

/// Why a cell refuses. The discriminants are what the Lua script replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum Cause {
    /// Settled use leaves no room.
    Used = 1,
    /// There would be room but for holds, which may come back at any moment.
    Held = 2,
    Locked = 3,
    /// Others wait ahead.
    Queued = 4,
    /// The units exceed the capacity.
    Never = 5,
    /// Less than the ask's reserve would be left.
    Share = 6,
}

/// A cell's answer to an [`Ask`], or its state after a charge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reading {
    pub refused: Option<Cause>,
    pub remaining: u64,
    /// After a refusal, the time until the ask would be admitted: for [`Cause::Held`], if no hold
    /// is settled first. Otherwise the time until `remaining` grows. [`Duration::MAX`] if time
    /// alone will not do it.
    pub after: Duration,
}

impl Cause {
    /// The cause whose discriminant is `code`.
    pub fn from_code(code: i64) -> Option<Cause> {
        Cause::from_repr(code.try_into().ok()?)
    }
}

impl Cell {
    /// Lets the time up to `now` pass. Call it before any other method.
    #[inline]
    pub fn advance(&mut self, quota: &Quota, now: Time) {
        self.meter.advance(quota, now);
        self.lock.advance(self.meter.at);
    }

    /// Restates its times for a clock that is `micros` ahead.
    pub fn shift(&mut self, micros: i64) {
        self.meter.at = self.meter.at.shifted(micros);
        if self.lock.strikes > 0 {
            self.lock.until = self.lock.until.shifted(micros);
        }
        for (at, _) in &mut self.meter.log {
            *at = at.shifted(micros);
        }
    }

    /// Makes a cell that was counted on a fast clock count as of `now`. A fixed window that is only
    /// a little ahead is left so, or it could be given twice.
    pub fn rewind(&mut self, quota: &Quota, now: Time) {
        let ahead = self.meter.at.since(now);
        if !quota.is_fixed_window() || ahead > quota.period() / 2 {
            self.shift(-i64::try_from(ahead.as_micros()).unwrap_or(i64::MAX));
        }
    }

    /// The refusal, if `ask` cannot be admitted. It spends nothing, but may start a window or a
    /// lockout.
    pub fn refusal(&mut self, quota: &Quota, ask: &Ask, now: Time) -> Option<Reading> {
        if quota.is_fixed_window() {
            fixed_window::align(&mut self.meter, quota, ask.ends);
        }
        let (cause, until) = self.obstacle(quota, ask)?;
        let remaining = if matches!(cause, Cause::Locked | Cause::Queued | Cause::Share) {
            0
        } else {
            self.remaining(quota)
        };
        let after = if until == Time::NEVER {
            Duration::MAX
        } else {
            until.since(now)
        };
        Some(Reading {
            refused: Some(cause),
            remaining,
            after,
        })
    }

    fn obstacle(&mut self, quota: &Quota, ask: &Ask) -> Option<(Cause, Time)> {
        let at = self.meter.at;
        if ask.units > quota.capacity {
            return Some((Cause::Never, Time::NEVER));
        }
        if self.is_locked() {
            let free = if ask.units == 0 {
                at
            } else {
                self.meter.free_at(quota, ask.units)
            };
            return Some((Cause::Locked, self.lock.until.max(free)));
        }
        if ask.units == 0 {
            return None;
        }
        if ask.ahead > 0 {
            return Some((
                Cause::Queued,
                self.meter.free_at(quota, ask.ahead + ask.units),
            ));
        }
        if ask.reserve > 0
            && let Some(free) = self.reserve_free_at(quota, ask)
        {
            return Some((Cause::Share, free));
        }
        let occupied = self.meter.occupied(quota);
        if occupied + ask.units > quota.capacity {
            let free = self.meter.free_at(quota, ask.units);
            return Some(match &ask.lockout {
                Some(lockout) if free > at + ask.max_wait => {
                    self.lock.start(lockout, at, free);
                    (Cause::Locked, self.lock.until)
                }
                _ => (Cause::Used, free),
            });
        }
        let wanted = self.held + ask.units;
        (occupied + wanted > quota.capacity).then(|| {
            (
                Cause::Held,
                if wanted > quota.capacity {
                    Time::NEVER
                } else {
                    self.meter.free_at(quota, wanted)
                },
            )
        })
    }

    /// When the ask would leave its reserve, if it would not now. Holds count as spent.
    fn reserve_free_at(&self, quota: &Quota, ask: &Ask) -> Option<Time> {
        // What others may be using, in parts. No reserve keeps a request out of an allowance that
        // is unused.
        let spare = ((quota.capacity - ask.units) * RESERVE_PARTS).saturating_sub(ask.reserve);
        if quota.is_concurrency() {
            return (self.held.saturating_mul(RESERVE_PARTS) > spare).then_some(Time::NEVER);
        }
        // In floating point, so that the Lua script gets the same.
        let refill = spare as f64 / RESERVE_PARTS as f64 * quota.period as f64 / quota.count as f64;
        let full = self.meter.free_at(quota, quota.capacity + self.held);
        let free = Time::from_micros(full.as_micros().saturating_sub(refill as u64));
        (free > self.meter.at).then_some(free)
    }

    /// What is left, for a request that was admitted.
    pub fn standing(&self, quota: &Quota, now: Time) -> Reading {
        let remaining = self.remaining(quota);
        // As if the holds were spent now.
        let next = if remaining == quota.capacity {
            0
        } else {
            remaining + self.held + 1
        };
        Reading {
            refused: None,
            remaining,
            after: self.meter.free_at(quota, next).since(now),
        }
    }

    /// Replaces the settled use with `used` units, spent at `now`.
    pub fn restart(&mut self, quota: &Quota, ends: Ends, used: u64, now: Time) {
        self.meter = Meter {
            at: now,
            ..Meter::default()
        };
        if quota.is_fixed_window() {
            fixed_window::align(&mut self.meter, quota, ends);
        }
        self.meter.spend(quota, used);
    }

    /// Ends a hold of `held` units and spends `actual`.
    pub fn settle(&mut self, quota: &Quota, held: u64, actual: u64) {
        self.held = self.held.saturating_sub(held);
        self.meter.spend(quota, actual);
    }

    pub fn remaining(&self, quota: &Quota) -> u64 {
        quota
            .capacity
            .saturating_sub(self.meter.occupied(quota) + self.held)
    }

    pub fn is_locked(&self) -> bool {
        self.lock.until > self.meter.at
    }

    /// Whether forgetting this cell would change no later decision.
    pub fn is_idle(&self) -> bool {
        self.meter.is_idle() && self.held == 0 && self.lock.strikes == 0
    }
}
