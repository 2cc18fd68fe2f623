//! Sees to it that every host has a good certificate.
//!
//! ```text
//! look in storage --still due--> take the lock --look again--> order --> store, show, unlock
//!        ^                            | another instance has it    | it fails: keep the old one
//!        +----------------------------+----------- pause ----------+
//! ```
//!
//! With Redis the authority may ask any instance for the proof. So the one that orders posts its
//! challenge there, and waits until the others have had time to see it.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use instant_acme::{ChallengeType, Error};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::authority::{Authority, is_account_gone};
use super::records::{AccountRecord, CertificateRecord, Challenge};
use super::schedule::Schedule;
use super::vault::Filled;
use super::{Settings, Shelf, Vault};
use crate::clock;
use crate::limit::Time;
use crate::policy::describe_duration;
use crate::store::Unavailable;
use crate::text::printable;
use crate::wire::Certificate;

/// Between looks at what is due, and at another instance's challenge.
const TICK: Duration = Duration::from_millis(500);
const UNTIL_SEEN: Duration = Duration::from_millis(1_500);
/// Between comparisons of what is in use with what is stored.
const COMPARE_EVERY: Duration = Duration::from_secs(30);
/// The lock of an instance that has died is free after this.
const LOCK_LASTS: Duration = Duration::from_secs(15);
const CHALLENGE_LASTS: Duration = Duration::from_secs(120);

/// Names of records. No host can have one, since a host has no `_`.
const ACCOUNT: &str = "_account";
const CHALLENGE: &str = "_challenge";

/// It lasts as long as the process, so a reload neither interrupts an order nor ends a pause.
pub struct Keeper {
    shelf: Arc<Shelf>,
    job: ArcSwapOption<Job>,
    hosts: Mutex<HashMap<String, Host>>,
    /// Kept here too, in case it cannot be stored.
    account: Mutex<Option<Arc<AccountRecord>>>,
    /// Held by whoever changes the challenge on the shelf.
    showing: tokio::sync::Mutex<()>,
}

/// What one config asks for.
struct Job {
    settings: Settings,
    vault: Vault,
}

#[derive(Clone, Default)]
struct Host {
    schedule: Schedule,
    /// What the current authority has issued.
    issued: Option<(CertificateRecord, Certificate)>,
    next_comparison: Time,
}

fn now() -> Time {
    clock::wall(clock::now())
}

impl Keeper {
    pub fn new(shelf: Arc<Shelf>) -> Keeper {
        Keeper {
            shelf,
            job: ArcSwapOption::empty(),
            hosts: Mutex::default(),
            account: Mutex::default(),
            showing: tokio::sync::Mutex::default(),
        }
    }

    /// Puts a config in force, and what is stored for it on the shelf. It contacts no authority.
    pub async fn configure(&self, job: Option<(Settings, Vault)>) {
        let job = job.map(|(settings, vault)| Arc::new(Job { settings, vault }));
        let before = self.job.swap(job.clone());
        let wanted = job.as_ref().map_or(&[][..], |job| &job.settings.hosts);
        self.shelf.keep_only(wanted);
        self.hosts.lock().retain(|host, _| wanted.contains(host));
        let Some(job) = &job else { return };

        let account = &job.settings.account;
        match before.as_ref().map(|before| &before.settings.account) {
            Some(before) if before == account => {}
            Some(before) if before.directory == account.directory => {
                self.hosts
                    .lock()
                    .values_mut()
                    .for_each(|host| host.schedule.forgive());
            }
            // The old authority's certificates stay on the shelf until there are new ones.
            _ => {
                self.hosts.lock().clear();
                *self.account.lock() = None;
            }
        }
        for name in wanted {
            if !self.hosts.lock().contains_key(name) {
                let mut host = Host::default();
                self.compare(job, name, &mut host).await;
                self.hosts.lock().insert(name.clone(), host);
            }
        }
    }

    /// Orders what is due, for as long as it is polled.
    pub async fn run(&self) {
        loop {
            let hosts = self.job.load_full().map(|job| job.settings.hosts.clone());
            for name in hosts.unwrap_or_default() {
                self.tend(&name).await;
            }
            sleep(TICK).await;
        }
    }

    /// Shows the challenge of whichever instance is ordering, for as long as it is polled.
    pub async fn follow_challenges(&self) {
        loop {
            sleep(TICK).await;
            if let Some(job) = self.job.load_full().filter(|job| job.vault.redis.is_some()) {
                let _showing = self.showing.lock().await;
                if let Ok(challenge) = job.vault.read_shared(CHALLENGE).await {
                    self.shelf.set_challenge(challenge);
                }
            }
        }
    }

    async fn tend(&self, name: &str) {
        let Some(job) = self.job.load_full() else {
            return;
        };
        let Some(mut host) = self.hosts.lock().get(name).cloned() else {
            return;
        };
        let is_shared = job.vault.redis.is_some();
        if now() >= host.next_comparison || (is_shared && host.schedule.is_due(now())) {
            self.compare(&job, name, &mut host).await;
        }
        if host.schedule.wants_advice(now()) {
            self.ask_for_advice(&job, &mut host).await;
        }
        if host.schedule.is_due(now()) && self.order_in_turn(&job, name, &mut host).await.is_err() {
            self.shelf
                .note_failure(name, "Redis is down, so no instance may order");
        }
        // A reload may have changed the account meanwhile.
        let current = self.job.load_full();
        if let Some(kept) = self.hosts.lock().get_mut(name)
            && current.is_some_and(|current| current.settings.account == job.settings.account)
        {
            *kept = host;
        }
    }

    /// Takes a stored certificate that is newer, and stores the one in use where that is lacking.
    async fn compare(&self, job: &Job, name: &str, host: &mut Host) {
        host.next_comparison = now() + COMPARE_EVERY;
        let mut places = Vec::new();
        if job.vault.redis.is_some() {
            places.extend(job.vault.read_shared::<CertificateRecord>(name).await);
        }
        if host.issued.is_none() {
            places.push(job.vault.read_file(name).await);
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
                self.shelf.put(name, certificate.clone());
                host.issued = Some((record, certificate));
            }
        }
        // Only the holder of the lock replaces what Redis has, or an old one could undo a renewal.
        if let Some((record, _)) = &host.issued {
            match job.vault.fill_in(name, record).await {
                Ok(Filled::Everywhere) => self.shelf.note_storage(name, None),
                Ok(Filled::RedisUnknown) => {}
                Err(cause) => self.shelf.note_storage(name, Some(cause)),
            }
        }
    }

    async fn ask_for_advice(&self, job: &Job, host: &mut Host) {
        let mut after = None;
        if let Some((_, certificate)) = &host.issued
            && let Ok(Some(record)) = self.stored_account(job).await
            && let Ok(authority) = Authority::resume(&job.settings.account, &record).await
        {
            match authority.advice(certificate).await {
                Ok(advice) => {
                    host.schedule.advise(advice.window, fastrand::f64());
                    after = Some(advice.ask_again_after);
                }
                Err(error) => debug!("the authority gives no time for renewal: {error}"),
            }
        }
        host.schedule.ask_again(after, now());
    }

    /// Orders, unless another instance is ordering or has just failed to.
    async fn order_in_turn(
        &self,
        job: &Job,
        name: &str,
        host: &mut Host,
    ) -> Result<(), Unavailable> {
        let Some(redis) = &job.vault.redis else {
            self.order(job, name, host).await;
            return Ok(());
        };
        let pause = job.vault.shared_name(&format!("{name}:pause"));
        // An instance's first try heeds no pause, so that a restart tries at once.
        if host.schedule.failures > 0 && redis.lockers.get(&pause).await?.is_some() {
            return Ok(());
        }
        let Some(lock) = redis
            .lockers
            .lock(&job.vault.shared_name("_lock"), LOCK_LASTS)
            .await?
        else {
            return Ok(());
        };
        let work = async {
            self.compare(job, name, host).await;
            if host.schedule.is_due(now())
                && let Some(wait) = self.order(job, name, host).await
            {
                let _ = redis.lockers.put(&pause, b"", wait).await;
            }
        };
        lock.hold_during(work).await;
        Ok(())
    }

    /// Gives the pause before the next try, if this one fails.
    async fn order(&self, job: &Job, name: &str, host: &mut Host) -> Option<Duration> {
        let outcome = self.obtain(job, name, host).await;
        self.show(job, None).await;
        let outcome = outcome.and_then(|record| match record.open(name) {
            Some(certificate) => Ok((record, certificate)),
            None => Err(Error::Str(
                "what the authority has issued is not valid for the host",
            )),
        });
        match outcome {
            Ok((record, certificate)) => {
                let stored = job.vault.write(name, &record).await;
                self.shelf.put(name, certificate.clone());
                self.shelf.note_storage(name, stored.err());
                info!(
                    "obtained a certificate for {name}, valid until {}",
                    clock::format(certificate.expires, 0)
                );
                host.schedule
                    .issued((certificate.starts, certificate.expires), now());
                host.issued = Some((record, certificate));
                None
            }
            Err(error) => {
                let cause = printable(&error.to_string());
                let pause = host.schedule.failed(now());
                warn!(
                    "cannot obtain a certificate for {name}, and will try again in {}: {cause}",
                    describe_duration(pause)
                );
                self.shelf.note_failure(name, &cause);
                Some(pause)
            }
        }
    }

    async fn obtain(&self, job: &Job, name: &str, host: &Host) -> Result<CertificateRecord, Error> {
        // A firewall may pass only one kind, so they take turns.
        let by_http = job.settings.has_plain_listener && host.schedule.failures.is_multiple_of(2);
        let kind = if by_http {
            ChallengeType::Http01
        } else {
            ChallengeType::TlsAlpn01
        };
        // An authority takes only one order that replaces a certificate.
        let is_first_try = host.schedule.is_advised() && host.schedule.failures == 0;
        let replaces = host
            .issued
            .as_ref()
            .filter(|_| is_first_try)
            .map(|(_, certificate)| certificate);

        let place = async {
            self.sign_in(job)
                .await?
                .place(name, kind.clone(), replaces)
                .await
        };
        let placed = match place.await {
            Err(error) if is_account_gone(&error) => {
                self.register(job).await?.place(name, kind, None).await?
            }
            // Not every authority that gives advice takes `replaces`.
            Err(_) if replaces.is_some() => {
                self.sign_in(job).await?.place(name, kind, None).await?
            }
            placed => placed?,
        };
        self.show(job, placed.challenge.clone()).await;
        if placed.challenge.is_some() && job.vault.redis.is_some() {
            sleep(UNTIL_SEEN).await;
        }
        placed.complete().await
    }

    async fn show(&self, job: &Job, challenge: Option<Challenge>) {
        let _showing = self.showing.lock().await;
        // Without Redis, the authority may still happen to ask this instance.
        let _ = match (&challenge, &job.vault.redis) {
            (Some(challenge), _) => {
                job.vault
                    .write_shared(CHALLENGE, challenge, CHALLENGE_LASTS)
                    .await
            }
            (None, Some(redis)) => {
                redis
                    .lockers
                    .remove(&job.vault.shared_name(CHALLENGE))
                    .await
            }
            (None, None) => Ok(()),
        };
        self.shelf.set_challenge(challenge);
    }

    async fn stored_account(&self, job: &Job) -> Result<Option<Arc<AccountRecord>>, Unavailable> {
        if let Some(shared) = job.vault.read_shared(ACCOUNT).await? {
            return Ok(Some(Arc::new(shared)));
        }
        let known = self.account.lock().clone();
        if known.is_some() {
            return Ok(known);
        }
        Ok(job.vault.read_file(ACCOUNT).await.map(Arc::new))
    }

    async fn sign_in(&self, job: &Job) -> Result<Authority, Error> {
        let account = &job.settings.account;
        let Some(record) = self
            .stored_account(job)
            .await
            .map_err(|Unavailable| "Redis is down")?
        else {
            return self.register(job).await;
        };
        let authority = Authority::resume(account, &record).await?;
        if record.email != account.email {
            authority.tell_contact(account).await?;
        }
        self.keep_account(
            job,
            AccountRecord {
                credentials: record.credentials.clone(),
                email: account.email.clone(),
            },
        )
        .await;
        Ok(authority)
    }

    async fn register(&self, job: &Job) -> Result<Authority, Error> {
        let (authority, record) = Authority::register(&job.settings.account).await?;
        self.keep_account(job, record).await;
        Ok(authority)
    }

    async fn keep_account(&self, job: &Job, record: AccountRecord) {
        if let Err(cause) = job.vault.write(ACCOUNT, &record).await {
            warn!("the ACME account will not survive a restart: {cause}");
        }
        *self.account.lock() = Some(Arc::new(record));
    }
}
