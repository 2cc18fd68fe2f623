//! One upstream: its servers, and which of them a request is to try.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::{info, warn};

use super::selection::{self, Member};
use super::tls::Tls;
use super::{
    Balance, Connection, Endpoint, Fault, Needs, Repeatable, Scheme, Server, ServerInUse, Settings,
};
use crate::clock;
use crate::fair_cap::ClientId;
use crate::limit::Time;
use crate::telemetry::log::Throttle;
use crate::wire::descriptor_shortage;

const CLOSE_STALE_EVERY: Duration = Duration::from_secs(2);

/// The pause between two tries to get a file descriptor starts at the first, and doubles up to the
/// second.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);

pub struct Upstream {
    pub settings: Settings,
    pub(super) tls: Option<Arc<Tls>>,
    /// For each endpoint, a server for each of its addresses.
    by_endpoint: Mutex<Vec<Vec<Arc<Server>>>>,
    /// All of those, with their weights.
    members: ArcSwap<Vec<Member>>,
    turn: AtomicU64,
    /// Held while a server is ejected for its statuses, so that two are not ejected past the cap at once.
    ejecting: Mutex<()>,
    /// Changes when a server fails.
    pub(super) trouble: watch::Sender<()>,
    /// Carried through reloads, or frequent ones would put the next lookup off for ever.
    pub(super) refreshed: Mutex<Time>,
    pub(super) unresolved: Throttle,
    /// For what goes wrong with single requests.
    pub errors: Throttle,
}

/// The server that a request is to try.
pub struct Choice {
    pub server: ServerInUse,
    /// Whether it is ejected, and this request is to find out if it works again.
    pub is_trial: bool,
}

impl Upstream {
    /// Takes over the servers, with their connections and health, that `previous` has in common
    /// with `settings`.
    pub fn new(settings: Settings, previous: Option<&Upstream>) -> Result<Upstream, String> {
        let previous = previous.filter(|previous| previous.settings.tls == settings.tls);
        let needs_tls = settings
            .servers
            .iter()
            .any(|endpoint| endpoint.scheme == Scheme::Https);
        let tls = match previous.and_then(|previous| previous.tls.clone()) {
            _ if !needs_tls => None,
            Some(tls) => Some(tls),
            None => {
                let tls = Tls::new(&settings.tls)
                    .map_err(|cause| format!("upstream `{}`: {cause}", settings.name))?;
                Some(Arc::new(tls))
            }
        };
        let known = |endpoint: &Endpoint| {
            let index = previous?
                .settings
                .servers
                .iter()
                .position(|old| old == endpoint)?;
            Some(previous?.servers_of(index))
        };
        let by_endpoint: Vec<_> = settings
            .servers
            .iter()
            .map(|endpoint| known(endpoint).unwrap_or_default())
            .collect();
        Ok(Upstream {
            members: ArcSwap::from_pointee(members(&by_endpoint, &settings.weights)),
            settings,
            tls,
            by_endpoint: Mutex::new(by_endpoint),
            turn: AtomicU64::new(0),
            ejecting: Mutex::new(()),
            trouble: watch::Sender::new(()),
            refreshed: Mutex::new(
                previous.map_or_else(clock::now, |previous| *previous.refreshed.lock()),
            ),
            unresolved: Throttle::new(),
            errors: Throttle::new(),
        })
    }

    pub fn servers(&self) -> Vec<Arc<Server>> {
        let members = self.members.load();
        members.iter().map(|member| member.server.clone()).collect()
    }

    /// The weight of `server`. `None` if it is not one of this upstream's.
    pub fn weight_of(&self, server: &Arc<Server>) -> Option<u32> {
        let members = self.members.load();
        let own = members.iter().find(|own| Arc::ptr_eq(&own.server, server));
        own.map(|member| member.weight)
    }

    pub fn has(&self, server: &Arc<Server>) -> bool {
        self.weight_of(server).is_some()
    }

    pub fn is_healthy(&self, server: &Server) -> bool {
        self.settings.health_check.is_none() || server.passes_checks()
    }

    /// The server for a request, from those that are not among `tried`. One that is ejected gets a trial now
    /// and then, and is otherwise a last resort. `key` is the request's digest under `balance: { hash }`.
    pub fn pick(
        &self,
        tried: &[Arc<Server>],
        repeatable: Repeatable,
        key: Option<u64>,
        now: Time,
    ) -> Option<Choice> {
        let members = self.members.load();
        let in_use = members.iter().filter(|member| member.weight > 0);
        let fails_open = self
            .settings
            .health_check
            .as_ref()
            .is_some_and(|check| check.fail_open);
        let ignores_checks =
            fails_open && !in_use.clone().any(|member| member.server.passes_checks());
        let untried = in_use.filter(|Member { server, .. }| {
            (ignores_checks || self.is_healthy(server))
                && !tried.iter().any(|other| Arc::ptr_eq(other, server))
        });
        let mut working = untried.clone().filter(|member| !member.server.is_failing());
        let count = working.clone().count();

        if count > 0 && tried.is_empty() {
            let mut failing = untried.clone().filter(|member| member.server.is_failing());
            // A trial must not move a key that belongs to a working server.
            let owns_key = |member: &Member| {
                let owner = key.and_then(|key| selection::by_hash(untried.clone(), key));
                owner.is_none_or(|owner| std::ptr::eq(owner, member))
            };
            if let Some(member) = failing.find(|member| {
                owns_key(member) && member.server.passive_state.grants_trial(repeatable, now)
            }) {
                return Some(Choice {
                    server: ServerInUse::new(member.server.clone()),
                    is_trial: true,
                });
            }
        }
        let turn = || self.turn.fetch_add(1, Relaxed);
        let member = match (count, key, &self.settings.balance) {
            (0, ..) => None,
            (1, ..) => working.next(),
            (_, Some(key), _) => selection::by_hash(working, key),
            (_, None, Balance::LeastBusy) => selection::least_busy(working, turn()),
            (_, None, _) => selection::in_turn(working, turn()),
        };
        let member = member
            .or_else(|| untried.min_by_key(|member| member.server.passive_state.failures()))?;
        Some(Choice {
            server: ServerInUse::new(member.server.clone()),
            is_trial: false,
        })
    }

    /// A new connection to one of its servers. If the process has no file descriptor left, this asks
    /// for some to be freed, and waits up to the connect timeout for one.
    pub async fn connect(&self, server: &Server, needs: Needs) -> io::Result<Connection> {
        let Settings {
            connect_timeout,
            response_timeout,
            ..
        } = self.settings;
        let deadline = clock::now() + connect_timeout;
        let mut pause = FIRST_PAUSE;
        loop {
            let outcome = server
                .connect(needs, connect_timeout, response_timeout)
                .await;
            if !outcome
                .as_ref()
                .is_err_and(descriptor_shortage::is_shortage)
                || clock::now() >= deadline
            {
                return outcome;
            }
            let _waiter = descriptor_shortage::Waiter::begin();
            descriptor_shortage::report_shortage();
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Counts a failure against `server`. Its name may have moved, so that is resolved again soon.
    pub fn note_failure(&self, server: &Server, fault: Fault, cause: &str, now: Time) {
        if server.passive_state.failed(fault, now) {
            let name = &self.settings.name;
            warn!(
                "upstream `{name}`: {server} is failing, and is passed over while others work: {cause}"
            );
        }
        self.trouble.send_replace(());
    }

    /// Counts a request whose client left early. Only many in a row say anything of `server`.
    pub fn note_abandoned(&self, server: &Server, now: Time) {
        if server.passive_state.abandoned() {
            self.note_failure(
                server,
                Fault::Silent,
                "clients give up before it answers",
                now,
            );
        }
    }

    /// Counts a 502, 503 or 504 that `server` has sent to `client`. Many in a row eject the server, unless
    /// that would leave fewer than half of the servers in use. Returns whether it is ejected now.
    #[cold]
    pub fn note_unavailable(&self, server: &Server, client: ClientId, now: Time) -> bool {
        let _ejecting = self.ejecting.lock();
        let members = self.members.load();
        let in_use = members.iter().filter(|member| member.weight > 0);
        let is_other_working = |member: &&Member| {
            let other = &*member.server;
            !std::ptr::eq(other, server) && self.is_healthy(other) && !other.is_failing()
        };
        let can_be_spared = 2 * in_use.clone().filter(is_other_working).count() >= in_use.count();
        let ejects = server.passive_state.answered_unavailable(client) && can_be_spared;
        if ejects {
            self.note_failure(
                server,
                Fault::Unavailable,
                "it responds with 502, 503 or 504",
                now,
            );
        } else {
            server.passive_state.responded();
        }
        ejects
    }

    /// Counts a response that shows `server` to work.
    pub fn note_success(&self, server: &Server) {
        if server.passive_state.succeeded() {
            info!("upstream `{}`: {server} works again", self.settings.name);
        }
    }

    pub(super) fn servers_of(&self, endpoint: usize) -> Vec<Arc<Server>> {
        self.by_endpoint.lock()[endpoint].clone()
    }

    pub(super) fn set_servers_of(&self, endpoint: usize, servers: Vec<Arc<Server>>) {
        let mut by_endpoint = self.by_endpoint.lock();
        by_endpoint[endpoint] = servers;
        self.members
            .store(Arc::new(members(&by_endpoint, &self.settings.weights)));
    }

    pub(super) async fn close_stale(&self) {
        loop {
            for server in self.servers().iter() {
                server.close_stale(clock::now());
            }
            if tokio::time::timeout(CLOSE_STALE_EVERY, descriptor_shortage::shortage())
                .await
                .is_ok()
            {
                self.servers().iter().for_each(|server| server.close_idle());
                tokio::time::sleep(LONGEST_PAUSE).await;
            }
        }
    }
}

/// Every server of every endpoint, each with its endpoint's weight.
fn members(by_endpoint: &[Vec<Arc<Server>>], weights: &[u32]) -> Vec<Member> {
    let mut members = Vec::new();
    for (servers, &weight) in by_endpoint.iter().zip(weights) {
        members.extend(
            servers
                .iter()
                .cloned()
                .map(|server| Member { server, weight }),
        );
    }
    members
}
