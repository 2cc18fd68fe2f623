//! Sees to it that every host has a good certificate.
//!
//! ```text
//! look in storage --still due--> take the lock --look again--> order --> store, show, unlock
//!        ^                            | another instance has it    | it fails: keep the old one
//!        +----------------------------+----------- pause ----------+
//! ```
//!
//! Hosts go through these steps in parallel, each under a lock of its own, so a slow or failing
//! host delays no other.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use foldhash::{HashMap, HashSet};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use instant_acme::{ChallengeType, Error};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{debug, info, warn};

use super::active_config::ActiveConfig;
use super::cert_storage::{Filled, LOCK_LASTS};
use super::issuance::{Issuer, Request};
use super::renewal_schedule::Schedule;
use super::stored_records::{CertificateRecord, PendingRecord, RetryAfter};
use super::{CertStorage, CertStore, Settings, challenges, errors};
use crate::clock;
use crate::limit::Time;
use crate::policy::describe_duration;
use crate::store::Unavailable;
use crate::text::printable;
use crate::wire::Certificate;

/// How often the manager looks for hosts that are due.
const TICK: Duration = Duration::from_millis(500);
/// How often the certificate in use is compared with the stored one.
const COMPARE_EVERY: Duration = Duration::from_secs(30);
/// The most orders that one instance has in progress.
const MAX_ORDERS: usize = 100;
/// How soon a request for renewal information is repeated after a temporary error.
const ADVICE_RETRY: Duration = Duration::from_secs(900);

/// It lasts as long as the process, so a reload neither interrupts an order nor ends a pause.
pub struct CertManager {
    cert_store: Arc<CertStore>,
    config: ArcSwapOption<ActiveConfig>,
    hosts: Mutex<HashMap<String, Host>>,
    issuer: Issuer,
    orders: Semaphore,
}

#[derive(Clone, Default)]
struct Host {
    schedule: Schedule,
    /// What the current authority has issued.
    issued: Option<(CertificateRecord, Certificate)>,
    /// Kept here too, in case it cannot be stored.
    pending: PendingRecord,
    next_comparison: Time,
}

/// The kind of challenge to try after so many failures. A firewall may pass only one kind, and a DNS hook may
/// know only some domains, so the kinds take turns.
fn challenge_type(settings: &Settings, host: &str, failures: usize) -> ChallengeType {
    let is_exact = !host.starts_with('*');
    let kinds = [
        (ChallengeType::Dns01, settings.dns.is_some()),
        (
            ChallengeType::Http01,
            is_exact && settings.has_plain_listener,
        ),
        (ChallengeType::TlsAlpn01, is_exact),
    ];
    let possible = kinds
        .into_iter()
        .filter_map(|(kind, is_possible)| is_possible.then_some(kind));
    possible
        .cycle()
        .nth(failures)
        .unwrap_or(ChallengeType::Dns01)
}

impl CertManager {
    pub fn new(cert_store: Arc<CertStore>) -> CertManager {
        CertManager {
            issuer: Issuer::new(cert_store.clone()),
            cert_store,
            config: ArcSwapOption::empty(),
            hosts: Mutex::default(),
            orders: Semaphore::new(MAX_ORDERS),
        }
    }

    /// Puts a config in force, and serves the certificates that are stored for it. It contacts no authority.
    pub async fn configure(&self, config: Option<(Settings, CertStorage)>) {
        let config = config.map(|(settings, storage)| Arc::new(ActiveConfig { settings, storage }));
        let before = self.config.swap(config.clone());
        let wanted = config
            .as_ref()
            .map_or(&[][..], |config| &config.settings.hosts);
        self.cert_store.keep_only(wanted);
        self.hosts.lock().retain(|host, _| wanted.contains(host));
        let Some(config) = &config else { return };

        let account = &config.settings.account;
        match before.as_ref().map(|before| &before.settings.account) {
            Some(before) if before == account => {}
            Some(before) if before.directory == account.directory => {
                self.hosts
                    .lock()
                    .values_mut()
                    .for_each(|host| host.schedule.reset_backoff());
            }
            // The old authority's certificates stay in use until there are new ones.
            _ => self.hosts.lock().clear(),
        }
        for name in wanted {
            if !self.hosts.lock().contains_key(name) {
                let mut host = Host::default();
                self.compare(config, name, &mut host).await;
                self.hosts.lock().insert(name.clone(), host);
            }
        }
    }

    /// Orders what is due, for as long as it is polled.
    pub async fn run(&self) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut running = FuturesUnordered::new();
        let mut busy = HashSet::<String>::default();
        loop {
            tokio::select! {
                Some(name) = running.next() => drop(busy.take::<String>(&name)),
                _ = ticks.tick() => {
                    let hosts = self.config.load_full().map(|config| config.settings.hosts.clone());
                    for name in hosts.unwrap_or_default() {
                        if busy.insert(name.clone()) {
                            running.push(async move {
                                self.check_host(&name).await;
                                name
                            });
                        }
                    }
                }
            }
        }
    }

    /// Answers the challenges of other instances' orders too, for as long as it is polled.
    pub async fn follow_challenges(&self) {
        loop {
            sleep(challenges::READ_EVERY).await;
            if let Some(config) = self.config.load_full() {
                self.issuer.challenges.refresh(&config.storage).await;
            }
        }
    }

    async fn check_host(&self, name: &str) {
        let Some(config) = self.config.load_full() else {
            return;
        };
        let Some(mut host) = self.hosts.lock().get(name).cloned() else {
            return;
        };
        let is_shared = config.storage.redis.is_some();
        if clock::wall_now() >= host.next_comparison
            || (is_shared && host.schedule.is_due(clock::wall_now()))
        {
            self.compare(&config, name, &mut host).await;
        }
        if host.schedule.wants_advice(clock::wall_now()) {
            self.ask_for_advice(&config, &mut host).await;
        }
        if host.schedule.is_due(clock::wall_now())
            && let Ok(_slot) = self.orders.try_acquire()
            && self.order_in_turn(&config, name, &mut host).await.is_err()
        {
            self.cert_store
                .note_failure(name, "Redis is down, so no instance may order");
        }
        // A reload may have changed the account meanwhile.
        let current = self.config.load_full();
        if let Some(kept) = self.hosts.lock().get_mut(name)
            && current.is_some_and(|current| current.settings.account == config.settings.account)
        {
            *kept = host;
        }
    }

    /// Takes a stored certificate that is newer, and stores the one in use where that is lacking.
    async fn compare(&self, config: &ActiveConfig, name: &str, host: &mut Host) {
        host.next_comparison = clock::wall_now() + COMPARE_EVERY;
        let mut places = Vec::new();
        if config.storage.redis.is_some() {
            places.extend(config.storage.read_shared::<CertificateRecord>(name).await);
        }
        if host.issued.is_none() {
            places.push(config.storage.read_file(name).await);
        }
        for record in places.into_iter().flatten() {
            let is_newer = |found: &Certificate| {
                host.issued
                    .as_ref()
                    .is_none_or(|(_, used)| found.starts > used.starts)
            };
            if let Some(certificate) = record.open(name).filter(is_newer) {
                host.schedule
                    .found((certificate.starts, certificate.expires));
                self.cert_store.put(name, certificate.clone());
                host.issued = Some((record, certificate));
            }
        }
        // Only the holder of the lock replaces what Redis has, or an old one could undo a renewal.
        if let Some((record, _)) = &host.issued {
            match config.storage.fill_in(name, record).await {
                Ok(Filled::Everywhere) => self.cert_store.note_storage(name, None),
                Ok(Filled::RedisUnknown) => {}
                Err(cause) => self.cert_store.note_storage(name, Some(cause)),
            }
        }
    }

    async fn ask_for_advice(&self, config: &ActiveConfig, host: &mut Host) {
        let mut after = None;
        if let Some((_, certificate)) = &host.issued {
            match self.issuer.advice(config, certificate).await {
                Ok(advice) => {
                    host.schedule.advise(advice.window, fastrand::f64());
                    after = Some(advice.ask_again_after);
                }
                Err(error) => {
                    debug!("the authority gives no time for renewal: {error}");
                    let soon = errors::is_temporary(&error).then_some(ADVICE_RETRY);
                    after = errors::retry_after(&error).or(soon);
                }
            }
        }
        host.schedule.ask_again(after, clock::wall_now());
    }

    /// Orders, unless another instance is ordering or has just failed to.
    async fn order_in_turn(
        &self,
        config: &ActiveConfig,
        name: &str,
        host: &mut Host,
    ) -> Result<(), Unavailable> {
        let Some(redis) = &config.storage.redis else {
            self.order(config, name, host).await;
            return Ok(());
        };
        let pause = config.storage.shared_name(&format!("{name}:pause"));
        // An instance's first try heeds no pause, so that a restart tries at once.
        if host.schedule.failures > 0 && redis.kv.get(&pause).await?.is_some() {
            return Ok(());
        }
        let Some(lock) = redis
            .kv
            .lock(
                &config.storage.shared_name(&format!("{name}:lock")),
                LOCK_LASTS,
            )
            .await?
        else {
            return Ok(());
        };
        let work = async {
            self.compare(config, name, host).await;
            if host.schedule.is_due(clock::wall_now())
                && let Some(wait) = self.order(config, name, host).await
            {
                let _ = redis.kv.put(&pause, b"", wait).await;
            }
        };
        lock.hold_during(work).await;
        Ok(())
    }

    /// Makes one attempt. Gives the schedule's pause before the next, if this one fails.
    async fn order(&self, config: &ActiveConfig, name: &str, host: &mut Host) -> Option<Duration> {
        if let Some(stored) = config.storage.read_pending(name).await {
            host.pending = stored;
        }
        if let Some(wait) = host.pending.retry_after.take()
            && let until = Time::from_micros(wait.until)
            && until > clock::wall_now()
        {
            let time = clock::format(until, 0);
            warn!(
                "the authority allows no order for {name} before {time}: {}",
                wait.cause
            );
            self.cert_store.note_failure(name, &wait.cause);
            host.schedule.wait_until(until);
            return None;
        }
        let pause = match self.obtain(config, name, host).await {
            Ok((record, certificate)) => {
                let stored = config.storage.write(name, &record).await;
                self.cert_store.put(name, certificate.clone());
                self.cert_store.note_storage(name, stored.err());
                info!(
                    "obtained a certificate for {name}, valid until {}",
                    clock::format(certificate.expires, 0)
                );
                host.schedule
                    .issued((certificate.starts, certificate.expires), clock::wall_now());
                host.issued = Some((record, certificate));
                None
            }
            Err(error) => Some(self.note_failure(name, host, &error)),
        };
        config.storage.write_pending(name, &host.pending).await;
        pause
    }

    async fn obtain(
        &self,
        config: &ActiveConfig,
        name: &str,
        host: &mut Host,
    ) -> Result<(CertificateRecord, Certificate), Error> {
        // Another instance may have finished the order that this one has stored.
        if let Some((record, _)) = &host.issued {
            host.pending.order.take_if(|order| order.key == record.key);
        }
        let request = Request {
            host: name,
            kind: challenge_type(&config.settings, name, host.schedule.failures),
            replaces: host.issued.as_ref().map(|(_, certificate)| certificate),
        };
        let record = self
            .issuer
            .obtain(config, &request, &mut host.pending)
            .await?;
        // If the download was damaged, the order stays, and the next attempt downloads it again.
        let certificate = record.open(name).ok_or_else(|| {
            errors::other("what the authority has issued is not valid for the host")
        })?;
        host.pending.order = None;
        Ok((record, certificate))
    }

    /// Reports a failed attempt, and puts the next one off. Gives the schedule's pause.
    fn note_failure(&self, name: &str, host: &mut Host, error: &Error) -> Duration {
        let cause = printable(&error.to_string());
        let pause = host.schedule.failed(clock::wall_now());
        let asked = errors::retry_after(error);
        if let Some(until) = asked.map(|wait| clock::wall_now() + wait) {
            host.schedule.wait_until(until);
            host.pending.retry_after = Some(RetryAfter {
                until: until.as_micros(),
                cause: cause.clone(),
            });
        }
        let seconds = pause.max(asked.unwrap_or_default()).as_secs();
        warn!(
            "cannot obtain a certificate for {name}, and will try again in {}: {cause}",
            describe_duration(Duration::from_secs(seconds))
        );
        self.cert_store.note_failure(name, &cause);
        pause
    }
}
