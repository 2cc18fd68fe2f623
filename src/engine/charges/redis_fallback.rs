//! Takes a request's charges while Redis is down, as each limit's `on_store_error` says.

use super::{Charges, LimitCharge, outcome};
use crate::engine::Refusal;
use crate::engine::limit_verdict::UNKNOWN_WAIT;
use crate::engine::refusal::Stop;
use crate::limit::{Cause, Reading, Time};
use crate::policy::OnStoreError;
use crate::store::{Hold, Memory, Mode, RedisStore, Taken};

impl<'e> Charges<'e> {
    /// Takes the charges that Redis could not, each as its `on_store_error` says.
    /// What a long limit uses meanwhile is noted, to be added in Redis when it returns.
    #[cold]
    pub(super) fn fall_back(&mut self, redis: &RedisStore, now: Time) -> Result<(), Stop> {
        let start = self.judged;
        let stage = self.entries.split_off(start);
        let is_closed = |entry: &LimitCharge<'_>| {
            entry.limit.on_store_error == OnStoreError::Closed && !entry.limit.shadow
        };
        if stage.iter().any(is_closed) {
            return Err(Refusal::StoreDown.into());
        }
        let is_local =
            |entry: &LimitCharge<'_>| matches!(entry.limit.on_store_error, OnStoreError::Local(_));
        let (mut local, open): (Vec<_>, Vec<_>) = stage.iter().copied().partition(is_local);
        let is_guessed: Vec<bool> = local
            .iter_mut()
            .map(|entry| self.move_to_memory(entry, redis, now))
            .collect();
        let taken = Memory::take(&mut local, now);

        let in_redis = stage.iter().filter(|entry| is_local(entry));
        for ((entry, original), is_guessed) in local.iter_mut().zip(in_redis).zip(is_guessed) {
            let charge = &mut entry.charge;
            if is_guessed && charge.reading.refused == Some(Cause::Used) {
                charge.reading.after = charge.reading.after.min(UNKNOWN_WAIT);
            }
            if let Some(Hold::Memory(key)) = charge.hold.filter(|_| charge.is_long) {
                charge.hold = Some(redis.defer(&original.charge, Some(key), now));
            }
        }
        self.entries.extend(local);
        for mut entry in open.into_iter().filter(|entry| {
            entry.charge.is_long && entry.charge.mode != Mode::Peek && taken == Taken::All
        }) {
            entry.is_unchecked = true;
            entry.charge.hold = Some(redis.defer(&entry.charge, None, now));
            self.entries.push(entry);
        }
        self.judged = self.entries.len();
        outcome(taken)
    }

    /// Prepares a charge to be taken in memory while Redis is down. Returns whether its allowance is
    /// a guess, since this instance has never seen it in Redis.
    fn move_to_memory(&self, entry: &mut LimitCharge<'e>, redis: &RedisStore, now: Time) -> bool {
        let charge = &mut entry.charge;
        charge.reading = Reading::default();
        if charge.is_long && charge.mode != Mode::Peek {
            charge.mode = Mode::Hold;
        }
        let Some(fallback) = &self.engine.bound[entry.index].fallback else {
            let is_guessed = charge.is_long && !redis.copy_to_memory(charge, now);
            charge.ask.lockout = charge.ask.lockout.filter(|_| !is_guessed);
            return is_guessed;
        };
        let [before, after] =
            [charge.numbers, &fallback.numbers].map(|numbers| u128::from(numbers.quota.capacity));
        charge.ask.reserve = (u128::from(charge.ask.reserve) * after / before) as u64;
        if entry.awaits_bill {
            charge.ask.units = charge.ask.units.min(fallback.numbers.quota.capacity);
        }
        charge.numbers = &fallback.numbers;
        entry.wording = &fallback.wording;
        false
    }
}
