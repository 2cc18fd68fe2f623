//! The busiest and the most refused clients of the last minute, in fixed memory.
//!
//! Each bucket runs the Misra-Gries algorithm: a newcomer to a full bucket wears every count in it
//! down by one. A client that has more than a fifth of its bucket's traffic is sure to be there,
//! and counts are never too high.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Outcome, Record};
use crate::limit::Time;
use crate::policy::Value;

const BUCKETS: usize = 512;
const WAYS: usize = 4;
/// In microseconds. A report covers the current window and the one before.
const WINDOW: u64 = 30_000_000;
/// Longer names are cut.
const MAX_NAME: usize = 256;

pub struct Top {
    requests: Box<[Mutex<Bucket>]>,
    refusals: Box<[Mutex<Bucket>]>,
    over_share: Box<[Mutex<Bucket>]>,
    hasher: RandomState,
    started: Time,
}

#[derive(Default)]
struct Bucket {
    /// By the window's number, odd or even.
    windows: [(u64, [Counter; WAYS]); 2],
}

#[derive(Default)]
struct Counter {
    hash: u64,
    count: u64,
    client: Option<Client<String>>,
}

#[derive(Clone, Copy, Hash)]
enum Client<T> {
    Ip(ipnet::IpNet),
    ApiKey(T),
    User(T),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    /// `ip`, `api_key` or `user`.
    pub kind: String,
    pub client: String,
    pub requests: u64,
    pub refused: u64,
    /// Those of the refused that were over the client's fair share.
    #[serde(default)]
    pub over_share: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    /// The span that the counts cover.
    pub seconds: f64,
    pub busiest: Vec<Row>,
    pub most_refused: Vec<Row>,
}

impl Top {
    pub(super) fn new(now: Time) -> Top {
        let buckets = || (0..BUCKETS).map(|_| Mutex::default()).collect();
        Top {
            requests: buckets(),
            refusals: buckets(),
            over_share: buckets(),
            hasher: RandomState::default(),
            started: now,
        }
    }

    /// A request counts for its address, and for its key and its user if it has them.
    pub(super) fn count(&self, request: &Record<'_>) {
        let identity = &request.findings.identity;
        let address = Client::Ip(request.client);
        let window = (request.started + request.duration).as_micros() / WINDOW;
        for client in [
            Some(address),
            identity.api_key().map(Client::ApiKey),
            identity.user().map(Client::User),
        ]
        .into_iter()
        .flatten()
        {
            let hash = self.hasher.hash_one(client);
            self.requests[hash as usize % BUCKETS]
                .lock()
                .count(hash, client, window);
            if matches!(request.outcome, Outcome::Refused | Outcome::Blocked) {
                self.refusals[hash as usize % BUCKETS]
                    .lock()
                    .count(hash, client, window);
            }
            if request.is_over_share() {
                self.over_share[hash as usize % BUCKETS]
                    .lock()
                    .count(hash, client, window);
            }
        }
    }

    pub fn report(&self, most: usize, now: Time) -> Report {
        let window = now.as_micros() / WINDOW;
        let mut rows = HashMap::<u64, Row>::default();
        type Column = fn(&mut Row) -> &mut u64;
        let columns: [(_, Column); 3] = [
            (&self.requests, |row| &mut row.requests),
            (&self.refusals, |row| &mut row.refused),
            (&self.over_share, |row| &mut row.over_share),
        ];
        for (buckets, column) in columns {
            for bucket in buckets {
                let bucket = bucket.lock();
                let current = bucket
                    .windows
                    .iter()
                    .filter(|(number, _)| number + 1 >= window)
                    .flat_map(|(_, counters)| counters);
                for (counter, client) in
                    current.filter_map(|counter| Some((counter, counter.client.as_ref()?)))
                {
                    let row = rows.entry(counter.hash).or_insert_with(|| client.row());
                    *column(row) += counter.count;
                    row.refused = row.refused.max(row.over_share);
                    row.requests = row.requests.max(row.refused);
                }
            }
        }
        let leaders = |measure: fn(&Row) -> u64| {
            let mut leaders: Vec<&Row> = rows.values().filter(|row| measure(row) > 0).collect();
            leaders.sort_by_key(|row| (std::cmp::Reverse(measure(row)), &row.kind, &row.client));
            leaders.into_iter().take(most).cloned().collect()
        };
        let since = self
            .started
            .max(Time::from_micros(window.saturating_sub(1) * WINDOW));
        Report {
            seconds: now.since(since).as_secs_f64(),
            busiest: leaders(|row| row.requests),
            most_refused: leaders(|row| row.refused),
        }
    }
}

impl Bucket {
    fn count(&mut self, hash: u64, client: Client<&str>, window: u64) {
        let (number, counters) = &mut self.windows[window as usize % 2];
        if *number < window {
            (*number, *counters) = (window, Default::default());
        }
        if let Some(counter) = counters.iter_mut().find(|counter| counter.hash == hash) {
            counter.count += 1;
        } else if let Some(free) = counters.iter_mut().find(|counter| counter.count == 0) {
            let name = |name: &str| name.chars().take(MAX_NAME).collect();
            let client = match client {
                Client::Ip(network) => Client::Ip(network),
                Client::ApiKey(id) => Client::ApiKey(name(id)),
                Client::User(id) => Client::User(name(id)),
            };
            *free = Counter {
                hash,
                count: 1,
                client: Some(client),
            };
        } else {
            counters.iter_mut().for_each(|counter| counter.count -= 1);
        }
    }
}

impl Client<String> {
    fn row(&self) -> Row {
        let (kind, client) = match self {
            Client::Ip(network) => ("ip", Value::Network(*network).to_string()),
            Client::ApiKey(id) => ("api_key", id.clone()),
            Client::User(id) => ("user", id.clone()),
        };
        Row {
            kind: kind.to_owned(),
            client,
            requests: 0,
            refused: 0,
            over_share: 0,
        }
    }
}
