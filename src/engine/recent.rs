//! Allowances that have refused lately, and that could not be found again from one name.
//!
//! Only digests of keys are stored, so `why --account pat` cannot work out the addresses at which
//! Pat is locked out, nor `why --user` which plan the user's token has. This list lets them, and
//! lets lockouts be listed.

use std::collections::VecDeque;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::Admission;
use crate::policy::Subject;
use crate::request::Request;

/// Past this, the oldest is forgotten.
const MAX_ENTRIES: usize = 50_000;

#[derive(Clone)]
pub(super) struct Entry {
    pub limit: String,
    pub tier: String,
    pub subject: u64,
    pub label: String,
    /// The digest of each part of the subject, taken alone.
    pub parts: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Recent(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_cell: HashMap<(u64, u64), Entry>,
    order: VecDeque<(u64, u64)>,
}

impl Recent {
    /// The entries whose subjects have all of `parts`.
    pub fn with_parts(&self, parts: &[u64]) -> Vec<Entry> {
        let entries = self.0.lock();
        let in_order = entries
            .order
            .iter()
            .filter_map(|cell| entries.by_cell.get(cell));
        in_order
            .filter(|entry| parts.iter().all(|part| entry.parts.contains(part)))
            .cloned()
            .collect()
    }
}

impl Admission<'_> {
    pub(super) fn note_refused(&self, request: &Request<'_>) {
        let engine = self.engine;
        for (charge, note) in self
            .charges
            .iter()
            .zip(&self.notes)
            .filter(|(charge, _)| charge.refuses())
        {
            let limit = &engine.policy.limits[note.limit];
            let plan_from_token = note.tier != 0 && self.identity.listed().is_none();
            let worth_noting =
                limit.key.parts.len() > 1 || plan_from_token || limit.lockout.is_some();
            if !worth_noting || self.recorded.is_some() {
                continue;
            }
            let mut entries = engine.state.recent.0.lock();
            if entries.by_cell.contains_key(&charge.cell()) {
                continue;
            }
            let Some(subject) = self.subject(request, note.limit) else {
                continue;
            };
            let entry = Entry {
                limit: limit.name.clone(),
                tier: limit.tiers[note.tier].name.clone(),
                subject: charge.subject,
                label: subject.label(&engine.secret),
                parts: subject
                    .0
                    .iter()
                    .map(|value| Subject::of(value.clone()).digest(&engine.secret))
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
    }
}
