//! Holds that Redis may not have been told to end.
//!
//! Left alone such a hold expires and counts as spent, so a right password could count as a wrong
//! one. It comes about when the call that settles it fails, and when the call that takes it times
//! out and is run all the same. That may happen even after the first try to end it, so each is sent
//! a few times. Ending a hold twice does no harm.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

use super::script::Item;
use crate::limit::Time;

/// Past this, a hold is left to expire.
const MAX_DEBTS: usize = 16_384;
/// For one round of paying.
const AT_ONCE: usize = 256;
/// Between the tries that Redis has answered.
const PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(8)];
/// After this, the hold has long expired.
const LASTS: Duration = Duration::from_secs(600);

pub struct Debt {
    pub item: Item,
    since: Time,
    due: Time,
    answered: usize,
}

#[derive(Default)]
pub struct Debts(Mutex<VecDeque<Debt>>);

impl Debts {
    pub fn add(&self, items: impl IntoIterator<Item = Item>, now: Time) {
        let mut debts = self.0.lock();
        let room = MAX_DEBTS.saturating_sub(debts.len());
        debts.extend(items.into_iter().take(room).map(|item| Debt {
            item,
            since: now,
            due: now,
            answered: 0,
        }));
    }

    /// Takes out some that are due. They must be [put back](Debts::put_back).
    pub fn take_due(&self, now: Time) -> Vec<Debt> {
        let mut debts = self.0.lock();
        let mut due = Vec::new();
        for debt in std::mem::take(&mut *debts)
            .into_iter()
            .filter(|debt| now < debt.since + LASTS)
        {
            if debt.due <= now && due.len() < AT_ONCE {
                due.push(debt);
            } else {
                debts.push_back(debt);
            }
        }
        due
    }

    /// `answered` is when Redis took them, if it did.
    pub fn put_back(&self, tried: Vec<Debt>, answered: Option<Time>) {
        let again = |debt: Debt| match answered {
            Some(now) => Some(Debt {
                due: now + *PAUSES.get(debt.answered)?,
                answered: debt.answered + 1,
                ..debt
            }),
            None => Some(debt),
        };
        self.0.lock().extend(tried.into_iter().filter_map(again));
    }
}
