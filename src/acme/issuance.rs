//! One attempt to obtain a certificate for a host, from the account to the download.

use std::sync::Arc;
use std::time::Duration;

use instant_acme::{ChallengeType, Error};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::CertStore;
use super::accounts::Accounts;
use super::active_config::ActiveConfig;
use super::ca_client::{Advice, Authority};
use super::challenges::Challenges;
use super::dns_hook::DnsChallenges;
use super::errors::{is_temporary, other};
use super::order::{Order, generate_key};
use super::stored_records::{CertificateRecord, PendingRecord, UnfinishedOrder};
use crate::clock;
use crate::limit::Time;
use crate::wire::Certificate;

/// The time between the starts of two attempts. It keeps a config with many hosts under Let's
/// Encrypt's limits on requests in a second.
const SPACING: Duration = Duration::from_millis(200);
/// An order whose certificate could not be downloaded for this long is given up for a new one.
const UNFINISHED_LASTS: Duration = Duration::from_secs(86_400);

pub struct Issuer {
    accounts: Accounts,
    pub challenges: Challenges,
    dns: DnsChallenges,
    next_start: Mutex<Instant>,
}

/// What is to be ordered, and how.
pub struct Request<'a> {
    pub host: &'a str,
    pub kind: ChallengeType,
    /// The certificate that is being renewed.
    pub replaces: Option<&'a Certificate>,
}

impl Issuer {
    pub fn new(cert_store: Arc<CertStore>) -> Issuer {
        Issuer {
            accounts: Accounts::default(),
            challenges: Challenges::new(cert_store),
            dns: DnsChallenges::default(),
            next_start: Mutex::new(Instant::now()),
        }
    }

    /// Asks the authority when `certificate` should be renewed.
    pub async fn advice(
        &self,
        config: &ActiveConfig,
        certificate: &Certificate,
    ) -> Result<Advice, Error> {
        let record = self.accounts.stored(config).await?;
        let record = record.ok_or_else(|| other("there is no account yet"))?;
        self.wait_for_turn().await;
        let authority = Authority::resume(&config.settings.account, &record).await?;
        authority.advice(certificate).await
    }

    /// Finishes the order in `pending` if it can, or else places a new one.
    ///
    /// An order is stored in `pending` before the authority is asked to issue. Whatever fails after
    /// that, the next attempt downloads the same certificate: Let's Encrypt issues only five a week
    /// for one name.
    pub async fn obtain(
        &self,
        config: &ActiveConfig,
        request: &Request<'_>,
        pending: &mut PendingRecord,
    ) -> Result<CertificateRecord, Error> {
        self.wait_for_turn().await;
        let (authority, account) = self.accounts.sign_in(config).await?;
        self.accounts.update(config, &authority, &account).await;

        let now = clock::wall_now();
        if let Some(unfinished) = &pending.order
            && now < Time::from_micros(unfinished.placed) + UNFINISHED_LASTS
            && let Some(mut order) = authority.reopen(request.host, &unfinished.url).await?
        {
            return order.finish(&unfinished.key).await;
        }
        pending.order = None;

        let mut order = match place(&authority, request).await {
            Err(error) if authority.is_account_gone(&error, &account).await => {
                let account = self.accounts.register(config, Some(&account)).await?;
                let authority = Authority::resume(&config.settings.account, &account).await?;
                place(&authority, request).await?
            }
            placed => placed?,
        };
        self.validate(config, &mut order, request).await?;

        let key = generate_key()?;
        pending.order = Some(UnfinishedOrder {
            url: order.url().to_owned(),
            key: key.clone(),
            placed: now.as_micros(),
        });
        config.storage.write_pending(request.host, pending).await;
        order.finish(&key).await
    }

    async fn validate(
        &self,
        config: &ActiveConfig,
        order: &mut Order,
        request: &Request<'_>,
    ) -> Result<(), Error> {
        if let Some(challenge) = order.challenge(&request.kind).await? {
            if let (ChallengeType::Dns01, Some(hook)) = (&request.kind, &config.settings.dns) {
                return self
                    .dns
                    .with_record(hook, &challenge, order.validate(&request.kind))
                    .await;
            }
            self.challenges.publish(&config.storage, challenge).await;
        }
        let outcome = order.validate(&request.kind).await;
        self.challenges
            .withdraw(&config.storage, request.host)
            .await;
        outcome
    }

    async fn wait_for_turn(&self) {
        let start = {
            let mut next_start = self.next_start.lock();
            let start = Instant::now().max(*next_start);
            *next_start = start + SPACING;
            start
        };
        sleep_until(start).await;
    }
}

/// Every attempt at a renewal names the certificate that it replaces, since that exempts it from
/// rate limits. Only if the authority refuses such an order is a plain one placed.
async fn place(authority: &Authority, request: &Request<'_>) -> Result<Order, Error> {
    match authority.place(request.host, request.replaces).await {
        Err(error) if request.replaces.is_some() && !is_temporary(&error) => {
            authority.place(request.host, None).await
        }
        placed => placed,
    }
}
