//! Who fares differently under two configs.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::record::LinePosition;
use super::report::{Against, Change, Report};
use super::simulation::Decided;
use super::totals::{MAX_CLIENTS, ROWS, make_room};
use super::traffic_profile::id;
use crate::policy::Value;

#[derive(Default)]
pub struct Comparison {
    /// Whether each request was refused, until the other config has decided it too.
    unpaired: HashMap<LinePosition, bool>,
    clients: HashMap<u64, Change>,
    total: Change,
}

impl Comparison {
    /// `side` is 0 for the first config and 1 for the second.
    pub fn count(&mut self, side: usize, decided: &Decided<'_>) {
        let (record, refused) = (decided.record, decided.refusal.is_some());
        let Some(other) = self.unpaired.remove(&record.place) else {
            self.unpaired.insert(record.place, refused);
            return;
        };
        if other == refused {
            return;
        }
        make_room(&mut self.clients, MAX_CLIENTS, |change| {
            change.newly_refused + change.newly_allowed
        });
        let identity = &decided.info.identity;
        let client_ip = &decided.policy.client_ip;
        let address = || Value::Network(client_ip.client(record.client(client_ip))).to_string();
        let client = identity
            .user()
            .or(identity.api_key())
            .map_or_else(address, str::to_owned);
        let change = self.clients.entry(id(&client)).or_insert(Change {
            client,
            ..Change::default()
        });
        for change in [change, &mut self.total] {
            *(if refused == (side == 1) {
                &mut change.newly_refused
            } else {
                &mut change.newly_allowed
            }) += 1;
        }
    }

    pub fn report(self, report: Report) -> Against {
        let mut clients: Vec<Change> = self.clients.into_values().collect();
        clients.sort_unstable_by_key(|change| {
            (
                Reverse(change.newly_refused + change.newly_allowed),
                change.client.clone(),
            )
        });
        clients.truncate(2 * ROWS);
        Against {
            report,
            newly_refused: self.total.newly_refused,
            newly_allowed: self.total.newly_allowed,
            clients,
        }
    }
}
