//! The usage of the last second. It is the only part of usage that requests touch.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::day_totals::Accounts;
use crate::store::usage_rows::{Day, Labels, Payer, Row, Selection, Totals};

/// The longest name of a payer or a route, in bytes. A token's claims can be longer.
const MAX_NAME: usize = 256;
/// The longest name of a model, in bytes.
const MAX_MODEL: usize = 128;

/// What one request adds to usage.
pub struct Entry<'a> {
    /// The API key, the tenant and the user, as in [`Payer::ALL`].
    pub payers: [Option<&'a str>; 3],
    /// The route's name, or "" for none.
    pub route: &'a str,
    pub model: Option<&'a str>,
    pub totals: Totals,
}

/// The rows that requests have added since usage was last stored, by day.
#[derive(Default)]
pub(super) struct Journal(Mutex<BTreeMap<Day, Accounts>>);

/// A payer's name as it is stored.
pub(super) fn stored_name(name: &str) -> &str {
    shortened(name, MAX_NAME)
}

fn shortened(text: &str, most: usize) -> &str {
    let end = (0..=most.min(text.len()))
        .rev()
        .find(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}

impl Journal {
    /// Adds a row for each payer. A request without a tenant is counted under the tenant "", so
    /// that the tenants' rows hold each request exactly once, which reports by route or model need.
    pub fn add(&self, day: Day, entry: &Entry<'_>) {
        let [api_key, tenant, user] = entry.payers.map(|name| name.map(stored_name));
        let tenant = tenant.unwrap_or_default();
        let route = stored_name(entry.route);
        let model = shortened(entry.model.unwrap_or_default(), MAX_MODEL);
        let payers = [
            (Payer::ApiKey, api_key, tenant),
            (Payer::Tenant, Some(tenant), ""),
            (Payer::User, user, tenant),
        ];
        let mut days = self.0.lock();
        let accounts = days.entry(day).or_default();
        for (payer, name, tenant) in payers {
            if let Some(name) = name {
                let labels = Labels {
                    route,
                    model,
                    tenant,
                };
                accounts.add_capped(
                    Row {
                        payer,
                        name,
                        labels,
                        totals: entry.totals,
                    },
                    None,
                    0,
                );
            }
        }
    }

    pub fn take(&self) -> BTreeMap<Day, Accounts> {
        std::mem::take(&mut *self.0.lock())
    }

    /// Passes the selected rows to `found`. Requests wait while this runs, so it is only for a selection of
    /// one name.
    pub fn read(&self, day: Day, selection: &Selection, found: &mut impl FnMut(Row<'_>)) {
        if let Some(accounts) = self.0.lock().get(&day) {
            accounts.read(selection, found);
        }
    }
}
