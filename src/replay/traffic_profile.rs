//! What a log's traffic looks like, whatever the policy. Memory grows with the clients and the paths,
//! up to a cap, and not with the lines.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::fast::FixedState;
use ipnet::IpNet;
use serde::Serialize;

use super::log_file::Reading;
use super::logs::{Input, Logs};
use super::proxy_detection::{Sender, SuspectedProxy};
use super::record::Record;
use super::totals::{MAX_CLIENTS, make_room};
use crate::clock;
use crate::limit::Time;
use crate::policy::Value;
use crate::request::Target;
use crate::text::{counted, grouped, headed_table, row};

pub const MAX_PATHS: usize = 20_000;
/// The longest path that is kept, in bytes. Longer paths are counted by their start.
const MAX_PATH: usize = 200;
const ROWS: usize = 10;

/// The most events in any one span of the clock, of `SECONDS` each.
#[derive(Clone, Copy, Default)]
pub struct Peak<const SECONDS: u64> {
    span: u64,
    count: u64,
    pub most: u64,
}

impl<const SECONDS: u64> Peak<SECONDS> {
    pub fn count(&mut self, time: Time) {
        let span = time.as_secs() / SECONDS;
        if span != self.span {
            (self.span, self.count) = (span, 0);
        }
        self.count += 1;
        self.most = self.most.max(self.count);
    }
}

pub struct Client {
    pub address: IpNet,
    pub requests: u64,
    pub second: Peak<1>,
    pub minute: Peak<60>,
}

#[derive(Default)]
pub struct Traffic {
    pub requests: u64,
    pub span: Option<(Time, Time)>,
    pub second: Peak<1>,
    pub clients: HashMap<u64, Client>,
    pub paths: HashMap<u64, (String, u64)>,
    statuses: BTreeMap<u16, u64>,
    /// The requests whose lines name no client behind the proxy.
    hidden: BTreeMap<SuspectedProxy, u64>,
    /// The networks of the proxies that have named a client.
    pub proxies: BTreeSet<IpNet>,
}

/// A hash that is the same in every run, so that a report is too.
pub fn id(of: impl Hash) -> u64 {
    FixedState::default().hash_one(of)
}

/// The request's path as routes see it. `None` if the line has none, or a bad one.
pub fn clean_path(record: &Record) -> Option<String> {
    record.target.as_ref()?;
    let target = Target::parse(record.head().path()).ok()?;
    let segments = target.resolved().first()?.segments();
    let mut path = [b"/", &segments.collect::<Vec<_>>().join(&b'/')[..]].concat();
    path.truncate(MAX_PATH);
    Some(String::from_utf8_lossy(&path).into_owned())
}

impl Traffic {
    pub fn count(&mut self, record: &Record, sender: &Sender) {
        let time = record.time;
        self.requests += 1;
        self.span.get_or_insert((time, time)).1 = time;
        self.second.count(time);
        self.proxies.extend(&sender.through);
        if let Some(suspected_proxy) = sender.suspected_proxy {
            *self.hidden.entry(suspected_proxy).or_default() += 1;
        }
        if let Some(status) = record.status {
            *self.statuses.entry(status).or_default() += 1;
        }

        make_room(&mut self.clients, MAX_CLIENTS, |client| client.requests);
        let address = sender.client();
        let client = self.clients.entry(id(address)).or_insert(Client {
            address,
            requests: 0,
            second: Peak::default(),
            minute: Peak::default(),
        });
        client.requests += 1;
        client.second.count(time);
        client.minute.count(time);

        make_room(&mut self.paths, MAX_PATHS, |(_, requests)| *requests);
        if let Some(path) = clean_path(record) {
            self.paths.entry(id(&path)).or_insert((path, 0)).1 += 1;
        }
    }

    /// The proxy whose addresses stand for the clients' in much of the log, and in what
    /// percentage.
    pub fn suspected_proxy(&self) -> Option<(SuspectedProxy, u64)> {
        let (whose, requests) = self.hidden.iter().max_by_key(|(_, requests)| **requests)?;
        Some((*whose, 100 * requests / self.requests)).filter(|(_, percent)| *percent >= 25)
    }

    /// A warning, if the addresses are not the visitors'.
    pub fn caveat(&self) -> Option<String> {
        let whose = match self.suspected_proxy() {
            Some((SuspectedProxy::Cloudflare, percent)) => format!("{percent}% of the requests come from the addresses of Cloudflare, a CDN"),
            Some((SuspectedProxy::Balancer, percent)) => format!("{percent}% of the requests come from private addresses, which usually belong to a load balancer or proxy"),
            None if self.clients.len() <= 3 && self.requests >= 1_000 => "All the requests come from so few addresses that these may belong to a load balancer or a CDN".to_owned(),
            None => return None,
        };
        Some(format!(
            "{whose}. One such address stands for many visitors. For figures about the visitors themselves, log X-Forwarded-For."
        ))
    }
}

/// What `replay` reports without a config.
#[derive(Serialize)]
pub struct Description {
    requests: u64,
    #[serde(flatten)]
    reading: Reading,
    from: String,
    to: String,
    clients: usize,
    peak_per_second: u64,
    statuses: BTreeMap<u16, u64>,
    busiest: Vec<Busy>,
    paths: Vec<Path>,
    caveat: Option<String>,
}

#[derive(Serialize)]
struct Busy {
    client: String,
    requests: u64,
    peak_per_second: u64,
    peak_per_minute: u64,
}

#[derive(Serialize)]
struct Path {
    path: String,
    requests: u64,
}

pub fn describe(input: &Input) -> Result<Description, String> {
    let mut traffic = Traffic::default();
    let reading = Logs::for_each(input, |record| traffic.count(record, &Sender::of(record)))?;

    let mut clients: Vec<&Client> = traffic.clients.values().collect();
    clients.sort_by_key(|client| (Reverse(client.requests), client.address));
    let busiest = clients.iter().take(ROWS).map(|client| Busy {
        client: Value::Network(client.address).to_string(),
        requests: client.requests,
        peak_per_second: client.second.most,
        peak_per_minute: client.minute.most,
    });
    let mut paths: Vec<&(String, u64)> = traffic.paths.values().collect();
    paths.sort_by_key(|(path, requests)| (Reverse(*requests), path));
    let paths = paths
        .into_iter()
        .take(ROWS)
        .cloned()
        .map(|(path, requests)| Path { path, requests });
    let (from, to) = traffic.span.unwrap_or_default();
    Ok(Description {
        requests: traffic.requests,
        reading,
        from: clock::format(from, 0),
        to: clock::format(to, 0),
        clients: clients.len(),
        peak_per_second: traffic.second.most,
        statuses: traffic.statuses.clone(),
        busiest: busiest.collect(),
        paths: paths.collect(),
        caveat: traffic.caveat(),
    })
}

impl Description {
    pub fn render(&self) -> String {
        let mut text = format!(
            "{} from {} to {}\n  {}, at most {} a second; skipped {}\n",
            counted(self.requests, "request"),
            self.from,
            self.to,
            counted(self.clients as u64, "client"),
            grouped(self.peak_per_second),
            counted(self.reading.skipped, "line"),
        );
        let statuses: Vec<String> = self
            .statuses
            .iter()
            .map(|(status, count)| format!("{status} × {}", grouped(*count)))
            .collect();
        if !statuses.is_empty() {
            text += &format!("  responses: {}\n", statuses.join(", "));
        }
        let clients = self.busiest.iter().map(|busy| {
            row![
                busy.client,
                grouped(busy.requests),
                grouped(busy.peak_per_second),
                grouped(busy.peak_per_minute)
            ]
        });
        text += "\n";
        text += &headed_table(
            "",
            row!["BUSIEST", "REQUESTS", "PEAK A SECOND", "PEAK A MINUTE"],
            clients,
        );
        let paths = self
            .paths
            .iter()
            .map(|path| row![path.path, grouped(path.requests)]);
        text += "\n";
        text += &headed_table("", row!["PATH", "REQUESTS"], paths);
        if let Some(caveat) = &self.caveat {
            text += &format!("\n{caveat}\n");
        }
        text + "\nNo config was found, so no limits were tested. Name a config with -c, or run `weir suggest` to write one.\n"
    }
}
