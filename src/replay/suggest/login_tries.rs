//! Counts the tries at each URL where someone could be guessing passwords.
//!
//! A *try* is a POST that the application has looked at, or another request that got 401. The first reading
//! of the log finds the URLs that have many tries. The second follows each client at those URLs.

use foldhash::HashMap;
use http::header::{REFERER, USER_AGENT};
use ipnet::IpNet;

use super::clients::{Distinct, is_served};
use super::path_names::Location;
use crate::replay::record::{Format, Record};
use crate::replay::totals::{MAX_CLIENTS, make_room};
use crate::replay::traffic_profile::{MAX_PATHS, Peak, id};

/// Fewer tries at a URL show nothing.
pub const MIN_TRIES: u64 = 20;
/// The agents of the programs that use WordPress's `xmlrpc.php` for its purpose.
const WORDPRESS_APPS: [&str; 4] = ["Jetpack", "wp-android", "wp-iphone", "WordPress"];

/// One client's tries at one URL, or several clients' tries together.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub tries: u64,
    /// Tries that got 401.
    pub unauthorized: u64,
    /// Tries that got 400, 403 or 422.
    pub rejected: u64,
    /// Tries that got 200, which can mean success or failure.
    pub ok: u64,
    /// Tries that got 302 or 303.
    pub redirected: u64,
    /// Tries that got another 2xx, such as 201 or 204.
    pub accepted: u64,
    /// Tries that claim to come from a browser, but lack the `Referer` that a browser would send.
    pub false_browser: u64,
    pub with_query: u64,
    /// Tries with a user name for Basic authentication.
    pub with_user: u64,
    /// Tries by one of [`WORDPRESS_APPS`].
    pub by_wordpress_app: u64,
}

/// One client at one URL, with either its POSTs or its other requests.
#[derive(Default)]
pub struct Caller {
    location: u64,
    pub is_post: bool,
    pub address: IpNet,
    pub counts: Counts,
    /// Its peak of tries in a quarter of an hour.
    pub quarter: Peak<900>,
    /// The same for the tries that got a 4xx.
    pub error_quarter: Peak<900>,
    /// The same for the tries that got a 4xx or 200.
    pub error_or_ok_quarter: Peak<900>,
    /// The user names that got 401.
    pub users: Distinct,
    /// Its requests at the URL that were served and are not tries.
    pub served: u64,
}

/// The number of tries at each URL.
#[derive(Default)]
pub struct Candidates(HashMap<u64, (Location, u64)>);

pub struct Tries {
    locations: HashMap<u64, Location>,
    callers: HashMap<u64, Caller>,
}

/// A POST that gets 404, 301 or 502 has never reached a check of its password.
fn is_try(record: &Record) -> bool {
    let is_known = record.api_key.is_some() || record.claims.is_some();
    !is_known
        && match record.status {
            Some(401) => true,
            None | Some(200..=299 | 302 | 303 | 400 | 403 | 422) => record.head().method == "POST",
            Some(_) => false,
        }
}

impl Counts {
    fn of(record: &Record) -> Counts {
        let has_headers =
            record.has_agent_field || matches!(record.format, Format::Combined | Format::Caddy);
        let agent = record
            .headers
            .get(USER_AGENT)
            .and_then(|agent| agent.to_str().ok())
            .unwrap_or_default();
        let status = record.status.unwrap_or_default();
        Counts {
            tries: 1,
            unauthorized: (status == 401).into(),
            rejected: matches!(status, 400 | 403 | 422).into(),
            ok: (status == 200).into(),
            redirected: matches!(status, 302 | 303).into(),
            accepted: matches!(status, 201..=299).into(),
            false_browser: (has_headers
                && agent.starts_with("Mozilla")
                && !record.headers.contains_key(REFERER))
            .into(),
            with_query: (!record.head().query().is_empty()).into(),
            with_user: record.basic_user.is_some().into(),
            by_wordpress_app: WORDPRESS_APPS.iter().any(|app| agent.contains(app)).into(),
        }
    }

    fn plus(self, other: Counts) -> Counts {
        Counts {
            tries: self.tries + other.tries,
            unauthorized: self.unauthorized + other.unauthorized,
            rejected: self.rejected + other.rejected,
            ok: self.ok + other.ok,
            redirected: self.redirected + other.redirected,
            accepted: self.accepted + other.accepted,
            false_browser: self.false_browser + other.false_browser,
            with_query: self.with_query + other.with_query,
            with_user: self.with_user + other.with_user,
            by_wordpress_app: self.by_wordpress_app + other.by_wordpress_app,
        }
    }

    pub fn total(callers: &[&Caller]) -> Counts {
        callers
            .iter()
            .fold(Counts::default(), |sum, caller| sum.plus(caller.counts))
    }

    /// Whether `part` is more than half of the tries.
    pub fn is_most(&self, part: u64) -> bool {
        2 * part > self.tries
    }
}

impl Candidates {
    pub fn count(&mut self, record: &Record) {
        if is_try(record)
            && let Some(location) = Location::of(record)
        {
            make_room(&mut self.0, MAX_PATHS, |(_, tries)| *tries);
            self.0.entry(id(&location)).or_insert((location, 0)).1 += 1;
        }
    }

    /// `None` if no URL has enough tries to be worth a second reading.
    pub fn follow(self) -> Option<Tries> {
        let busy = self
            .0
            .into_iter()
            .filter(|(_, (_, tries))| *tries >= MIN_TRIES);
        let locations: HashMap<_, _> = busy.map(|(key, (location, _))| (key, location)).collect();
        (!locations.is_empty()).then(|| Tries {
            locations,
            callers: HashMap::default(),
        })
    }
}

impl Tries {
    pub fn count(&mut self, record: &Record, address: IpNet) {
        let is_try = is_try(record);
        if !is_try && !is_served(record) {
            return;
        }
        let Some(location) = Location::of(record)
            .map(id)
            .filter(|key| self.locations.contains_key(key))
        else {
            return;
        };
        make_room(&mut self.callers, MAX_CLIENTS, |caller| {
            (caller.counts.tries, caller.served)
        });
        let is_post = record.head().method == "POST";
        let caller = self
            .callers
            .entry(id((location, is_post, address)))
            .or_insert(Caller {
                location,
                is_post,
                address,
                ..Caller::default()
            });
        if !is_try {
            caller.served += 1;
            return;
        }
        caller.counts = caller.counts.plus(Counts::of(record));
        caller.quarter.count(record.time);
        if record.status >= Some(400) {
            caller.error_quarter.count(record.time);
        }
        if matches!(record.status, Some(200 | 400..)) {
            caller.error_or_ok_quarter.count(record.time);
        }
        if let (Some(401), Some(user)) = (record.status, &record.basic_user) {
            caller.users.add(user);
        }
    }

    /// Each URL with its callers.
    pub fn by_location(&self) -> impl Iterator<Item = (&Location, Vec<&Caller>)> {
        let mut groups = HashMap::<u64, Vec<&Caller>>::default();
        for caller in self.callers.values() {
            groups.entry(caller.location).or_default().push(caller);
        }
        groups
            .into_iter()
            .map(|(key, callers)| (&self.locations[&key], callers))
    }
}
