//! Allowances that have refused lately, and that could not be found again from one name.
//!
//! Only digests of keys are stored, so `why --account pat` cannot work out the addresses at which
//! Pat is locked out, nor `why --user` which plan the user's token has. This list lets them, and
//! lets lockouts be listed.

use std::collections::VecDeque;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::limit::{Cause, Time};
use crate::policy::{Limit, Secret, Subject};
use crate::store::{CellId, Charge};

/// Past this, the oldest is forgotten.
const MAX_ENTRIES: usize = 50_000;

#[derive(Clone)]
pub(super) struct Entry {
    pub limit: String,
    pub tier: String,
    pub subject: u64,
    pub label: String,
    /// The end of the last lockout that was seen.
    pub locked_until: Time,
    /// The digest of each part of the subject, taken alone.
    pub parts: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Recent(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_cell: HashMap<CellId, Entry>,
    order: VecDeque<CellId>,
}

impl Recent {
    /// Notes a charge that refused. `subject` is called only if its allowance is not noted yet.
    pub fn note<'a>(
        &self,
        charge: &Charge<'_>,
        limit: &Limit,
        tier: usize,
        subject: impl FnOnce() -> Option<Subject<'a>>,
        secret: &Secret,
        now: Time,
    ) {
        let is_locked = charge.reading.refused == Some(Cause::Locked);
        let locked_until = if is_locked {
            now + charge.reading.after
        } else {
            Time::EPOCH
        };
        let mut entries = self.0.lock();
        if let Some(entry) = entries.by_cell.get_mut(&charge.cell()) {
            entry.locked_until = locked_until;
            return;
        }
        let Some(subject) = subject() else { return };
        let entry = Entry {
            limit: limit.name.clone(),
            tier: limit.tiers[tier].name.clone(),
            subject: charge.subject,
            label: subject.label(secret),
            locked_until,
            parts: subject
                .0
                .iter()
                .map(|value| Subject::of(value.clone()).digest(secret))
                .collect(),
        };
        entries.by_cell.insert(charge.cell(), entry);
        entries.order.push_back(charge.cell());
        if entries.order.len() > MAX_ENTRIES
            && let Some(oldest) = entries.order.pop_front()
        {
            entries.by_cell.remove(&oldest);
        }
    }

    /// The entries that are `wanted`, oldest first.
    pub fn find(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let entries = self.0.lock();
        let in_order = entries
            .order
            .iter()
            .filter_map(|cell| entries.by_cell.get(cell));
        in_order.filter(|entry| is_wanted(entry)).cloned().collect()
    }
}
