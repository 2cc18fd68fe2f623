//! One day's totals in memory, and the caps on how many rows a day can have.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use crate::store::random_id;
use crate::store::redis::usage::Changes;
use crate::store::usage_rows::{Day, Labels, OTHERS, Part, Payer, Row, Selection, Source};

/// The most model names for one payer in one day. Clients can invent them, so the cap is for each payer: one
/// customer cannot push another's models into `(others)`.
const MAX_MODELS: usize = 50;
/// Past this many rows, new rows keep their payer but lose their route and model.
const MAX_DETAILED_ROWS: usize = 1_000_000;
/// Past this many rows, new payers are counted as `(others)` too.
const MAX_ROWS: usize = 2_000_000;

/// Totals by kind of payer and name.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Accounts {
    by_payer: [HashMap<Box<str>, Account>; 3],
    rows: usize,
}

/// One payer's totals.
#[derive(Default, Serialize, Deserialize)]
struct Account {
    /// The version of the [`DayTotals`] in which this payer's totals last changed.
    changed: u64,
    parts: Vec<Part>,
}

/// All that one source has counted for one day.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct DayTotals {
    pub source: Source,
    /// A number that grows with each change, so that Redis can tell newer totals from older ones.
    pub version: u64,
    pub accounts: Accounts,
}

impl Accounts {
    pub fn row_count(&self) -> usize {
        self.rows
    }

    /// Adds a row as it is, and notes that `version` has changed its payer.
    pub fn add(&mut self, row: Row<'_>, version: u64) {
        let by_name = &mut self.by_payer[row.payer as usize];
        let account = match by_name.get_mut(row.name) {
            Some(account) => account,
            None => by_name.entry(row.name.into()).or_insert(Account {
                changed: 0,
                parts: Vec::with_capacity(1),
            }),
        };
        account.changed = version;
        match account
            .parts
            .iter_mut()
            .find(|part| part.labels() == row.labels)
        {
            Some(part) => part.3.add(row.totals),
            None => {
                account.parts.push(Part::new(row.labels, row.totals));
                self.rows += 1;
            }
        }
    }

    /// Adds a row, under `(others)` as far as it is past a cap. The caps also count `stored`, which
    /// is the same day's earlier totals, and `more_rows`.
    pub fn add_capped(&mut self, mut row: Row<'_>, stored: Option<&Accounts>, more_rows: usize) {
        let earlier = stored.map_or(&[][..], |stored| stored.parts(row.payer, row.name));
        let known = self
            .parts(row.payer, row.name)
            .iter()
            .chain(earlier)
            .map(Part::labels);
        if !known.clone().any(|labels| labels == row.labels) {
            let rows = self.rows + more_rows + stored.map_or(0, Accounts::row_count);
            let mut models: HashSet<&str> = known.clone().map(|labels| labels.model).collect();
            models.retain(|model| !["", OTHERS].contains(model));
            let model = row.labels.model;
            if models.len() >= MAX_MODELS && !model.is_empty() && !models.contains(model) {
                row.labels.model = OTHERS;
            }
            if rows >= MAX_DETAILED_ROWS {
                row.labels = Labels {
                    route: OTHERS,
                    model: OTHERS,
                    ..row.labels
                };
            }
            if rows >= MAX_ROWS && known.count() == 0 {
                (row.name, row.labels.tenant) = (OTHERS, "");
            }
        }
        self.add(row, 0);
    }

    /// These rows, as the caps allow them to be added to `stored`.
    pub fn capped_for(&self, stored: &Accounts) -> Accounts {
        let mut capped = Accounts::default();
        for row in self.rows() {
            capped.add_capped(row, Some(stored), 0);
        }
        capped
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.accounts().flat_map(|(payer, name, account)| {
            account.parts.iter().map(move |part| part.row(payer, name))
        })
    }

    pub fn read(&self, selection: &Selection, found: &mut impl FnMut(Row<'_>)) {
        let payer = selection.payer;
        match &selection.name {
            Some(name) => self
                .parts(payer, name)
                .iter()
                .for_each(|part| found(part.row(payer, name))),
            None => self.rows().filter(|row| row.payer == payer).for_each(found),
        }
    }

    fn parts(&self, payer: Payer, name: &str) -> &[Part] {
        self.by_payer[payer as usize]
            .get(name)
            .map_or(&[], |account| &account.parts)
    }

    fn accounts(&self) -> impl Iterator<Item = (Payer, &str, &Account)> {
        Payer::ALL
            .into_iter()
            .zip(&self.by_payer)
            .flat_map(|(payer, by_name)| {
                by_name
                    .iter()
                    .map(move |(name, account)| (payer, &**name, account))
            })
    }
}

impl DayTotals {
    /// The changes that Redis lacks if it has these totals up to version `since`. Returns `None` if it lacks
    /// nothing.
    pub fn changes(&self, day: Day, since: u64) -> Option<Changes> {
        if since >= self.version {
            return None;
        }
        let mut changes = Changes {
            day,
            source: self.source,
            since,
            version: self.version,
            fields: Vec::new(),
        };
        for (payer, name, account) in self.accounts.accounts() {
            if account.changed > since {
                changes.add(payer, name, &account.parts);
            }
        }
        Some(changes)
    }
}

/// A new source's id. It is never 0, and is small enough for any JSON reader to keep exact.
pub(super) fn new_source() -> Source {
    (random_id() >> 11).max(1)
}
