//! Use that has not been stored yet.

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::store::totals::{Batch, Day, OTHERS, Payer, Totals};

/// Over all days. Storing empties it each second, so this is reached only while that fails.
const MAX_PENDING: usize = 500_000;

/// Of a name, in bytes. A token's claims can be longer.
const MAX_NAME: usize = 256;

#[derive(Default)]
pub(super) struct Journal(Mutex<Pending>);

#[derive(Default)]
struct Pending {
    rows: HashMap<(Day, Payer), HashMap<String, Totals>>,
    count: usize,
}

/// As it is stored.
pub(super) fn shortened(name: &str) -> &str {
    let end = (0..=MAX_NAME.min(name.len()))
        .rev()
        .find(|&end| name.is_char_boundary(end));
    &name[..end.unwrap_or(0)]
}

impl Journal {
    /// `names` are in the order of [`Payer::ALL`].
    pub fn add(&self, day: Day, names: [Option<&str>; 3], totals: Totals) {
        let Pending { rows, count } = &mut *self.0.lock();
        for (payer, name) in Payer::ALL.into_iter().zip(names) {
            let Some(name) = name.map(shortened) else {
                continue;
            };
            let by_name = rows.entry((day, payer)).or_default();
            if let Some(sum) = by_name.get_mut(name) {
                sum.add(totals);
                continue;
            }
            *count += 1;
            let name = if *count > MAX_PENDING { OTHERS } else { name };
            by_name.entry(name.to_owned()).or_default().add(totals);
        }
    }

    /// Empties it into batches of up to `most` rows.
    pub fn take(&self, most: usize) -> Vec<Batch> {
        let taken = std::mem::take(&mut *self.0.lock()).rows;
        let mut batches: Vec<Batch> = Vec::new();
        for ((day, payer), by_name) in taken {
            for (name, totals) in by_name {
                match batches
                    .last_mut()
                    .filter(|batch| batch.day == day && batch.rows.len() < most)
                {
                    Some(batch) => batch.rows.push((payer, name, totals)),
                    None => batches.push(Batch {
                        id: getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)),
                        day,
                        rows: vec![(payer, name, totals)],
                    }),
                }
            }
        }
        batches
    }

    pub fn read(&self, day: Day, payer: Payer, name: Option<&str>) -> Vec<(String, Totals)> {
        let pending = self.0.lock();
        let Some(by_name) = pending.rows.get(&(day, payer)) else {
            return Vec::new();
        };
        let owned = |(name, totals): (&String, &Totals)| (name.clone(), *totals);
        match name {
            Some(name) => by_name.get_key_value(name).map(owned).into_iter().collect(),
            None => by_name.iter().map(owned).collect(),
        }
    }
}
