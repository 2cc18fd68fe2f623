//! What a report asks for, and the sums of its rows in a bounded amount of memory.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;

use super::write_buffer::stored_name;
use crate::store::usage_rows::{Day, Payer, Row, Selection, Totals};

/// A column that a report's rows are divided by.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Column {
    Tenant,
    ApiKey,
    User,
    Route,
    Model,
}

/// The totals that a report asks for. API keys and users are counted apart, so a query cannot mention both.
pub struct Query {
    pub by: Vec<Column>,
    /// Only this payer's usage.
    pub only: Option<(Payer, String)>,
    pub days: RangeInclusive<Day>,
    /// Whether the days are kept apart.
    pub is_daily: bool,
    /// The tenant of each key in the config, for version 1 rows, which did not record it.
    pub tenants_of_keys: HashMap<String, String>,
}

impl Column {
    /// Parses a list such as `tenant,model`. Without one, it is the kind of payer that is `named`.
    pub fn list(text: Option<&str>, named: Option<Payer>) -> Result<Vec<Column>, String> {
        let mut columns = Vec::new();
        for word in text
            .unwrap_or(named.unwrap_or(Payer::Tenant).word())
            .split(',')
        {
            let column = word.trim().replace('-', "_").parse().map_err(|_| {
                format!("`by` takes `tenant`, `api-key`, `user`, `route` and `model`, with commas between them, but not {word:?}")
            })?;
            if columns.contains(&column) {
                return Err(format!("`by` has {word:?} twice"));
            }
            columns.push(column);
        }
        let mentions = |column, payer| columns.contains(&column) || named == Some(payer);
        if mentions(Column::ApiKey, Payer::ApiKey) && mentions(Column::User, Payer::User) {
            return Err(
                "API keys and users are counted apart, so a report cannot have both".to_owned(),
            );
        }
        Ok(columns)
    }

    pub fn word(self) -> &'static str {
        self.into()
    }
}

impl Query {
    /// The stored rows that the query needs.
    pub(super) fn selection(&self) -> Selection {
        let payer = if self.by.contains(&Column::ApiKey) {
            Payer::ApiKey
        } else if self.by.contains(&Column::User) {
            Payer::User
        } else {
            self.only
                .as_ref()
                .map_or(Payer::Tenant, |(payer, _)| *payer)
        };
        let only = self.only.as_ref().filter(|(kind, _)| *kind == payer);
        Selection {
            payer,
            name: only.map(|(_, name)| stored_name(name).to_owned()),
        }
    }

    /// The values of a selected row's columns. `None` if the report leaves the row out.
    fn key(&self, row: Row<'_>) -> Option<Key> {
        let tenant = match row.payer {
            Payer::Tenant => row.name,
            Payer::ApiKey if row.labels.tenant.is_empty() => self
                .tenants_of_keys
                .get(row.name)
                .map_or("", |tenant| stored_name(tenant)),
            Payer::ApiKey | Payer::User => row.labels.tenant,
        };
        let is_other_tenant =
            matches!(&self.only, Some((Payer::Tenant, only)) if stored_name(only) != tenant);
        let is_no_tenant = row.payer == Payer::Tenant && tenant.is_empty();
        if is_other_tenant || is_no_tenant && self.by.contains(&Column::Tenant) {
            return None;
        }
        let value = |column: &Column| match column {
            Column::Tenant => tenant,
            Column::ApiKey | Column::User => row.name,
            Column::Route => row.labels.route,
            Column::Model => row.labels.model,
        };
        Some(self.by.iter().map(|column| value(column).into()).collect())
    }
}

/// The value of each column in [`Query::by`]. An empty one means none.
pub type Key = Box<[Box<str>]>;

/// The sums of the lowest keys after `after`, as many as fit. If some did not fit, the rows are
/// read again for the next keys.
pub(super) struct Groups {
    query: Arc<Query>,
    after: Option<Key>,
    /// The lowest key that did not fit.
    until: Option<Key>,
    sums: BTreeMap<Key, Totals>,
    bytes: usize,
    max_bytes: usize,
}

impl Groups {
    pub fn new(query: Arc<Query>, after: Option<Key>, max_bytes: usize) -> Groups {
        Groups {
            query,
            after,
            until: None,
            sums: BTreeMap::new(),
            bytes: 0,
            max_bytes,
        }
    }

    pub fn add(&mut self, row: Row<'_>) {
        let Some(key) = self.query.key(row) else {
            return;
        };
        if self.after.as_ref().is_some_and(|after| key <= *after)
            || self.until.as_ref().is_some_and(|until| key >= *until)
        {
            return;
        }
        let size = size_in_map(&key);
        let sum = self.sums.entry(key).or_insert_with(|| {
            self.bytes += size;
            Totals::default()
        });
        sum.add(row.totals);
        while self.bytes > self.max_bytes
            && self.sums.len() > 1
            && let Some((highest, _)) = self.sums.pop_last()
        {
            self.bytes -= size_in_map(&highest);
            self.until = Some(highest);
        }
    }

    /// The sums, and the key to go on after if there are more.
    pub fn finish(self) -> (BTreeMap<Key, Totals>, Option<Key>) {
        let last = self.until.and(self.sums.keys().next_back().cloned());
        (self.sums, last)
    }
}

/// About how many bytes a key and its sum take in a B-tree whose nodes are half full.
fn size_in_map(key: &Key) -> usize {
    let texts: usize = key
        .iter()
        .map(|text| size_of::<Box<str>>() + text.len().next_multiple_of(16))
        .sum();
    2 * size_of::<(Key, Totals)>() + texts
}
