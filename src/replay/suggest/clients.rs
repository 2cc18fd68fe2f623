//! What each client asks for, and from that, which clients the limits must leave alone.

use std::hash::Hash;

use foldhash::HashMap;
use http::header::REFERER;
use ipnet::IpNet;

use super::path_names::{is_asset, is_probed};
use crate::replay::proxy_detection::Sender;
use crate::replay::record::Record;
use crate::replay::totals::{MAX_CLIENTS, make_room};
use crate::replay::traffic_profile::{Peak, clean_path, id};

/// A client that is never served is a scanner from this many 404s, if they are at `PROBED_PATHS` paths or more.
const SCANNED: u64 = 10;
/// A scanner gets 404 at this many different paths or more.
const PROBED_PATHS: u32 = 3;
/// No client is far busier than the rest unless it makes more requests than this in a minute.
const LEAST_BUSY: u64 = 300;
/// More anonymous GETs than this in a minute are a flood, even if they are served.
const FLOOD: u64 = 1_200;
/// A light client makes at most this many requests in the whole log, apart from assets.
const LIGHT: u64 = 10;

/// Counts different values in eight bytes. The count is never too high, and is close up to about 20.
#[derive(Clone, Copy, Default)]
pub struct Distinct(u64);

impl Distinct {
    pub fn add(&mut self, value: impl Hash) {
        self.0 |= 1 << (id(value) >> 58);
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }
}

/// One client's requests. Only `assets` and `asset_minute` count its requests for assets.
#[derive(Default)]
pub struct Client {
    pub requests: u64,
    pub minute: Peak<60>,
    pub assets: u64,
    pub asset_minute: Peak<60>,
    /// Requests that got 2xx or 304, or whose status the log does not have.
    pub served: u64,
    /// Those of them that are for `/` or `/robots.txt`, which every site serves to scanners too.
    served_at_root: u64,
    /// Served requests that look like the use of an application: they have credentials or a `Referer`, or
    /// another method than GET and HEAD.
    interactive: u64,
    /// Requests that got 404.
    missing: u64,
    /// Their peak in ten minutes.
    pub missing_peak: Peak<600>,
    missing_paths: Distinct,
    /// The missing paths that scanners are known to ask for.
    probed_paths: Distinct,
    /// The paths at which it got 401.
    pub unauthorized_paths: Distinct,
    /// Whether the address is a CDN's or a load balancer's, and so stands for many visitors.
    is_proxy: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ordinary,
    /// Far busier than the rest, but it may be a webhook, a sync client or an office.
    Busy,
    /// Far busier than the rest, with no sign that it uses the site.
    Flooder,
    Scanner,
    /// It got nothing but 404, too seldom to be called a scanner.
    Stray,
}

#[derive(Default)]
pub struct Clients(HashMap<u64, Client>);

/// The clients, with the figure that is needed to tell their kinds apart.
pub struct Population {
    clients: Clients,
    /// A client with a higher peak in a minute is far busier than the rest.
    pub busy_above: u64,
}

pub fn is_served(record: &Record) -> bool {
    matches!(record.status, None | Some(101 | 200..=299 | 304))
}

impl Clients {
    pub fn count(&mut self, record: &Record, sender: &Sender) {
        make_room(&mut self.0, MAX_CLIENTS, |client| {
            client.requests + client.assets
        });
        let client = self.0.entry(id(sender.client())).or_default();
        client.is_proxy = sender.suspected_proxy.is_some();
        if is_asset(record) {
            client.assets += 1;
            client.asset_minute.count(record.time);
            return;
        }
        client.requests += 1;
        client.minute.count(record.time);
        match record.status {
            Some(401) => client.unauthorized_paths.add(record.head().path()),
            Some(404) => {
                let path = clean_path(record).unwrap_or_default();
                client.missing += 1;
                client.missing_peak.count(record.time);
                client.missing_paths.add(&path);
                if is_probed(&path) {
                    client.probed_paths.add(&path);
                }
            }
            _ if is_served(record) => {
                let is_interactive = !matches!(record.head().method, "GET" | "HEAD")
                    || record.api_key.is_some()
                    || record.claims.is_some()
                    || record.basic_user.is_some()
                    || record.headers.contains_key(REFERER);
                client.served += 1;
                client.served_at_root +=
                    u64::from(matches!(record.head().path(), b"/" | b"/robots.txt"));
                client.interactive += u64::from(is_interactive);
            }
            _ => {}
        }
    }

    pub fn get(&self, address: IpNet) -> Option<&Client> {
        self.0.get(&id(address))
    }
}

impl Client {
    /// A package manager or a crawler also gets many 404s, but it is served too, and its paths are ordinary.
    fn is_scanner(&self) -> bool {
        let is_probing = self.probed_paths.count() >= PROBED_PATHS && self.missing > self.served;
        let is_never_served =
            50 * (self.served - self.served_at_root + self.assets) <= self.missing;
        let is_searching = self.missing >= SCANNED && self.missing_paths.count() >= PROBED_PATHS;
        is_probing || (is_never_served && is_searching)
    }

    /// Whether a client that is far busier than the rest could have a good reason.
    fn may_be_legitimate(&self) -> bool {
        let uses_the_site = 4 * (self.interactive + self.assets) >= self.requests;
        let may_be_api_client = self.minute.most <= FLOOD && 2 * self.served >= self.requests;
        self.is_proxy || uses_the_site || may_be_api_client
    }

    fn is_stray(&self) -> bool {
        self.missing > 0 && self.missing == self.requests && self.assets == 0
    }
}

impl Population {
    pub fn new(clients: Clients) -> Population {
        let visitors = clients
            .0
            .values()
            .filter(|client| client.requests > 0 && !client.is_scanner() && !client.is_stray());
        let mut peaks: Vec<u64> = visitors.map(|client| client.minute.most).collect();
        peaks.sort_unstable();
        let ninth_decile = peaks
            .get(peaks.len().saturating_sub(1) * 9 / 10)
            .copied()
            .unwrap_or_default();
        Population {
            clients,
            busy_above: (10 * ninth_decile).max(LEAST_BUSY),
        }
    }

    pub fn count(&self) -> usize {
        self.clients.0.len()
    }

    fn kind(&self, client: &Client) -> Kind {
        if client.is_scanner() {
            Kind::Scanner
        } else if client.is_stray() {
            Kind::Stray
        } else if client.minute.most <= self.busy_above {
            Kind::Ordinary
        } else if client.may_be_legitimate() {
            Kind::Busy
        } else {
            Kind::Flooder
        }
    }

    /// A client that was forgotten at the cap was a quiet one, and so is ordinary.
    pub fn kind_of(&self, address: IpNet) -> Kind {
        self.clients
            .get(address)
            .map_or(Kind::Ordinary, |client| self.kind(client))
    }

    pub fn of_kinds<'p>(&'p self, kinds: &'p [Kind]) -> impl Iterator<Item = &'p Client> {
        self.clients
            .0
            .values()
            .filter(|client| kinds.contains(&self.kind(client)))
    }

    /// The highest value of `figure` among the clients of these kinds, or 0.
    pub fn highest(&self, kinds: &[Kind], figure: impl Fn(&Client) -> u64) -> u64 {
        self.of_kinds(kinds).map(figure).max().unwrap_or_default()
    }

    /// The number of light clients, if they are many and at least half of all clients. No limit by address
    /// can hold such traffic down.
    pub fn many_light_clients(&self) -> Option<usize> {
        let light = self
            .of_kinds(&[Kind::Ordinary])
            .filter(|client| client.requests <= LIGHT)
            .count();
        (light >= 100 && 2 * light >= self.of_kinds(&[Kind::Ordinary]).count()).then_some(light)
    }
}
