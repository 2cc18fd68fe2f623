//! The busiest and the most refused of the last minute, in fixed memory.
//!
//! Each bucket runs the Misra-Gries algorithm: a newcomer to a full bucket wears every count in it
//! down. Whoever has more than a fifth of its bucket's traffic is sure to be there. In a flood only a
//! sample of the requests is counted, each for many.

use std::borrow::Cow;
use std::cell::Cell;
use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use http::header::USER_AGENT;
use ipnet::IpNet;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::{Outcome, Record};
use crate::history::Totals;
use crate::limit::Time;
use crate::policy::Value;
use crate::request::mask;

const BUCKETS: usize = 256;
const WAYS: usize = 4;
/// In microseconds. A report covers the current window and the one before.
const WINDOW: u64 = 30_000_000;
/// The longest name of a client, in bytes. Longer names are cut.
const MAX_NAME: usize = 256;
/// The longest name that the history stores, in characters.
const MAX_STORED_NAME: usize = 128;
/// How many clients of each kind the history takes each second, so that its work does not grow with their number.
const MAX_TAKEN: usize = 32;
/// Each thread counts this many requests a second exactly, and of the rest one in `SAMPLE`.
const EXACT: u64 = 2_000;
const SAMPLE: u64 = 32;

/// What requests are told apart by.
#[derive(
    Clone,
    Copy,
    Hash,
    PartialEq,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum By {
    Ip,
    Network,
    ApiKey,
    Tenant,
    User,
    UserAgent,
    Path,
    Host,
    Visitor,
    Class,
    Crawler,
    Asn,
    Country,
}

pub struct Top {
    /// One ranking for each [`By`].
    rankings: Vec<Ranking>,
    hasher: RandomState,
    started: Time,
}

/// Buckets for the requests, for the refusals, and for those that were over a fair share.
struct Ranking([Column; 3]);

struct Column {
    buckets: Box<[Mutex<Bucket>; BUCKETS]>,
    /// A bit for each bucket that has counts which the history has not taken. The history looks at no other
    /// bucket. A bit changes only under its bucket's lock.
    changed: [AtomicU64; BUCKETS / 64],
}

#[derive(Default)]
struct Bucket {
    /// By the window's number, odd or even.
    windows: [(u64, Vec<Counter>); 2],
}

struct Counter {
    hash: u64,
    count: u64,
    /// What has been counted since the history last took it. It is never worn down.
    new: u64,
    name: String,
}

#[derive(Hash)]
enum Name<'a> {
    Network(IpNet),
    Text(Cow<'a, [u8]>),
    Asn(u32),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    /// A [`By`].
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
    /// The start and the end of that span, if the counts are from the history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<String>,
    pub busiest: Vec<Row>,
    pub most_refused: Vec<Row>,
}

thread_local! {
    /// The current second, and the requests that this thread has seen in it.
    static SEEN: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

impl By {
    /// The kinds that a report covers. Without a choice: addresses, keys and users together.
    pub fn chosen(by: Option<By>) -> Vec<By> {
        by.map_or(vec![By::Ip, By::ApiKey, By::User], |by| vec![by])
    }

    fn name<'a>(self, request: &Record<'a>) -> Option<Name<'a>> {
        let identity = &request.info.identity;
        let text = match self {
            By::Ip => return Some(Name::Network(request.client)),
            By::Network => return Some(Name::Network(mask(request.ip, 24, 48))),
            By::ApiKey => identity.api_key()?.as_bytes(),
            By::Tenant => identity.tenant()?.as_bytes(),
            By::User => identity.user()?.as_bytes(),
            By::UserAgent => request
                .head
                .headers
                .get(USER_AGENT)
                .map_or(&b"(none)"[..], |agent| agent.as_bytes()),
            By::Path => request.head.path(),
            By::Host => request.head.host(),
            By::Visitor | By::Class if identity.visitor.is_none() => return None,
            By::Visitor => match identity.visitor_name() {
                Some(Value::Text(_, Cow::Borrowed(name))) => name,
                Some(Value::Text(_, cookie_id)) => return Some(Name::Text(cookie_id)),
                _ => return Some(Name::Network(request.client)),
            },
            By::Class => <&str>::from(identity.class()).as_bytes(),
            By::Crawler => identity.crawler()?.as_bytes(),
            By::Asn => return identity.asn().map(Name::Asn),
            By::Country => identity.country()?.as_bytes(),
        };
        Some(Name::Text(text[..text.len().min(MAX_NAME)].into()))
    }
}

impl Top {
    pub(super) fn new(now: Time) -> Top {
        let ranking = |_| Ranking([(); 3].map(|()| Column::new()));
        Top {
            rankings: By::VARIANTS.iter().map(ranking).collect(),
            hasher: RandomState::default(),
            started: now,
        }
    }

    pub(super) fn count(&self, request: &Record<'_>) {
        let ended = (request.started + request.duration).as_micros();
        let Some(weight) = self.weight(ended / 1_000_000) else {
            return;
        };
        let is_refused = matches!(
            request.outcome,
            Outcome::Refused | Outcome::Challenged | Outcome::Blocked
        );
        let is_over_share = request.is_over_share();
        let window = ended / WINDOW;
        for (by, Ranking([requests, refusals, over_share])) in
            By::VARIANTS.iter().zip(&self.rankings)
        {
            let Some(name) = by.name(request) else {
                continue;
            };
            let hash = self.hasher.hash_one((by, &name));
            requests.count(hash, &name, weight, window);
            if is_refused {
                refusals.count(hash, &name, weight, window);
            }
            if is_over_share {
                over_share.count(hash, &name, weight, window);
            }
        }
    }

    /// For how many requests this one counts. The sample is by a hash, since clients that take turns
    /// could always miss every n-th place.
    fn weight(&self, second: u64) -> Option<u64> {
        let (current, seen) = SEEN.get();
        let seen = if current == second { seen + 1 } else { 1 };
        SEEN.set((second, seen));
        if seen <= EXACT {
            return Some(1);
        }
        (self.hasher.hash_one((second, seen)) >> 32)
            .is_multiple_of(SAMPLE)
            .then_some(SAMPLE)
    }

    /// Adds to `totals` what has been counted since the last call, for the heaviest clients.
    pub(super) fn take_new_counts(&self, totals: &mut Totals) {
        for (by, Ranking(ranking)) in By::VARIANTS.iter().zip(&self.rankings) {
            for (place, column) in ranking.iter().enumerate() {
                column.take_heaviest(|name, count| {
                    let mut counts = [0; 3];
                    counts[place] = count;
                    let cut = name.char_indices().nth(MAX_STORED_NAME);
                    let name = &name[..cut.map_or(name.len(), |(at, _)| at)];
                    let ranking = totals.clients.entry(<&str>::from(by).to_owned());
                    ranking.or_default().add(name, counts.into());
                });
            }
        }
    }

    pub fn report(&self, by: Option<By>, most: usize, now: Time) -> Report {
        let window = now.as_micros() / WINDOW;
        let mut rows = HashMap::<u64, Row>::default();
        for by in By::chosen(by) {
            for (place, column) in self.rankings[by as usize].0.iter().enumerate() {
                for bucket in column.buckets.iter() {
                    for counter in bucket.lock().current(window) {
                        rows.entry(counter.hash)
                            .or_insert_with(|| Row::new(by, &counter.name))
                            .add(place, counter.count);
                    }
                }
            }
        }
        let leaders = |measure: fn(&Row) -> u64| {
            let mut leaders: Vec<&Row> = rows.values().filter(|row| measure(row) > 0).collect();
            leaders.sort_by_key(|row| (Reverse(measure(row)), &row.kind, &row.client));
            leaders.into_iter().take(most).cloned().collect()
        };
        let since = self
            .started
            .max(Time::from_micros(window.saturating_sub(1) * WINDOW));
        Report {
            seconds: now.since(since).as_secs_f64(),
            since: None,
            until: None,
            busiest: leaders(|row| row.requests),
            most_refused: leaders(|row| row.refused),
        }
    }
}

impl Column {
    fn new() -> Column {
        Column {
            buckets: Box::new(std::array::from_fn(|_| Mutex::default())),
            changed: Default::default(),
        }
    }

    fn count(&self, hash: u64, name: &Name<'_>, weight: u64, window: u64) {
        let index = hash as usize % BUCKETS;
        let (changed, bit) = (&self.changed[index / 64], 1 << (index % 64));
        let mut bucket = self.buckets[index].lock();
        bucket.count(hash, name, weight, window);
        if changed.load(Relaxed) & bit == 0 {
            changed.fetch_or(bit, Relaxed);
        }
    }

    /// Gives `take` the name and the new count of the [`MAX_TAKEN`] counters whose new counts are highest. The
    /// others keep theirs, and so come first in a later call.
    fn take_heaviest(&self, mut take: impl FnMut(&str, u64)) {
        // Each new count, with its counter's hash and the index of its bucket.
        let mut found = Vec::new();
        for (word, changed) in self.changed.iter().enumerate() {
            let mut bits = changed.load(Relaxed);
            while bits != 0 {
                let place = bits.trailing_zeros() as usize;
                bits &= bits - 1;
                let (index, before) = (word * 64 + place, found.len());
                let mut bucket = self.buckets[index].lock();
                let new = bucket.counters().filter(|counter| counter.new > 0);
                found.extend(new.map(|counter| (Reverse(counter.new), counter.hash, index)));
                if found.len() == before {
                    changed.fetch_and(!(1 << place), Relaxed);
                }
            }
        }
        if found.len() > MAX_TAKEN {
            found.select_nth_unstable(MAX_TAKEN);
        }
        for (_, hash, index) in found.into_iter().take(MAX_TAKEN) {
            let mut bucket = self.buckets[index].lock();
            for counter in bucket
                .counters()
                .filter(|counter| counter.hash == hash && counter.new > 0)
            {
                take(&counter.name, std::mem::take(&mut counter.new));
            }
        }
    }
}

impl Row {
    fn new(by: By, name: &str) -> Row {
        Row {
            kind: <&str>::from(by).to_owned(),
            client: name.to_owned(),
            requests: 0,
            refused: 0,
            over_share: 0,
        }
    }

    /// `column` is as in a [`Ranking`]. Each is a part of the one before, which may have been worn down more.
    fn add(&mut self, column: usize, count: u64) {
        *[&mut self.requests, &mut self.refused, &mut self.over_share][column] += count;
        self.refused = self.refused.max(self.over_share);
        self.requests = self.requests.max(self.refused);
    }
}

impl Bucket {
    fn count(&mut self, hash: u64, name: &Name<'_>, weight: u64, window: u64) {
        let (number, counters) = &mut self.windows[window as usize % 2];
        if *number < window {
            *number = window;
            counters.clear();
        }
        if let Some(counter) = counters.iter_mut().find(|counter| counter.hash == hash) {
            counter.count += weight;
            counter.new += weight;
        } else if counters.len() < WAYS {
            let name = match name {
                Name::Network(network) => Value::Network(*network).to_string(),
                Name::Asn(number) => Value::of_asn(*number).to_string(),
                Name::Text(text) => String::from_utf8_lossy(text).into_owned(),
            };
            counters.push(Counter {
                hash,
                count: weight,
                new: weight,
                name,
            });
        } else {
            counters.retain_mut(|counter| {
                counter.count = counter.count.saturating_sub(weight);
                counter.count > 0
            });
        }
    }

    fn counters(&mut self) -> impl Iterator<Item = &mut Counter> {
        self.windows.iter_mut().flat_map(|(_, counters)| counters)
    }

    fn current(&self, window: u64) -> impl Iterator<Item = &Counter> {
        let recent = self
            .windows
            .iter()
            .filter(move |(number, _)| number + 1 >= window);
        recent.flat_map(|(_, counters)| counters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_gets_every_count_once_and_the_heaviest_first() {
        let column = Column::new();
        let count = |client: u64| {
            let name = Name::Text(client.to_string().into_bytes().into());
            column.count(client * 3, &name, client, 1);
        };
        let take = || {
            let mut taken = Vec::new();
            column.take_heaviest(|_, count| taken.push(count));
            taken.sort_unstable();
            taken
        };
        (1..=80).for_each(count);
        let rounds = [49..81, 17..49, 1..17, 0..0].map(Vec::from_iter);
        assert_eq!([(); 4].map(|()| take()), rounds);
        assert!(column.changed.iter().all(|bits| bits.load(Relaxed) == 0));
        count(80);
        assert_eq!(take(), [80]);
    }
}
