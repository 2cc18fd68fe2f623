//! Finds, registers and replaces the one ACME account that all hosts and instances share.

use std::sync::Arc;
use std::time::Duration;

use instant_acme::Error;
use parking_lot::Mutex;
use tracing::warn;

use super::Account;
use super::active_config::ActiveConfig;
use super::ca_client::Authority;
use super::errors::{is_problem, other};
use super::stored_records::AccountRecord;
use crate::clock;
use crate::limit::Time;
use crate::store::Unavailable;
use crate::text::printable;

/// The name of the account's record. No host can have it, since a host has no `_`.
const RECORD: &str = "_account";
/// The least time between two replacements of the account. Let's Encrypt allows an address ten new
/// accounts in three hours.
const REPLACE_EVERY: Duration = Duration::from_secs(3_600);

#[derive(Default)]
pub struct Accounts {
    /// The account and its directory's URL. It is kept here too, in case it cannot be stored.
    known: Mutex<Option<(String, Arc<AccountRecord>)>>,
    /// The earliest time for the next replacement. It is locked during a registration, so that
    /// parallel orders register one account.
    next_replacement: tokio::sync::Mutex<Time>,
}

fn redis_is_down(_: Unavailable) -> Error {
    other("Redis is down")
}

impl Accounts {
    pub async fn stored(&self, config: &ActiveConfig) -> Result<Option<Arc<AccountRecord>>, Error> {
        if let Some(shared) = config
            .storage
            .read_shared(RECORD)
            .await
            .map_err(redis_is_down)?
        {
            return Ok(Some(Arc::new(shared)));
        }
        let known = self.known.lock().clone();
        match known {
            Some((directory, record)) if directory == config.settings.account.directory => {
                Ok(Some(record))
            }
            _ => Ok(config.storage.read_file(RECORD).await.map(Arc::new)),
        }
    }

    /// Opens the stored account, or registers the first one.
    pub async fn sign_in(
        &self,
        config: &ActiveConfig,
    ) -> Result<(Authority, Arc<AccountRecord>), Error> {
        let record = match self.stored(config).await? {
            Some(record) => record,
            None => self.register(config, None).await?,
        };
        let authority = Authority::resume(&config.settings.account, &record).await?;
        Ok((authority, record))
    }

    /// Gives the authority a changed `email`, and stores the account wherever it is missing. If the
    /// authority refuses the address, orders go on under the old one.
    pub async fn update(
        &self,
        config: &ActiveConfig,
        authority: &Authority,
        record: &AccountRecord,
    ) {
        let _registering = self.next_replacement.lock().await;
        let Ok(Some(current)) = self.stored(config).await else {
            return;
        };
        if current.credentials != record.credentials {
            return;
        }
        let mut updated = AccountRecord::clone(&current);
        let email = &config.settings.account.email;
        if updated.email != *email {
            match authority.set_contact(email.as_deref()).await {
                Ok(()) => updated.email = email.clone(),
                Err(error) => warn_of_email(&error),
            }
        }
        self.keep(config, updated).await;
    }

    /// Registers an account in place of `gone`, or the first one. If another order or instance has
    /// done so meanwhile, returns that account.
    pub async fn register(
        &self,
        config: &ActiveConfig,
        gone: Option<&AccountRecord>,
    ) -> Result<Arc<AccountRecord>, Error> {
        let mut next_replacement = self.next_replacement.lock().await;
        let work = async {
            if let Some(stored) = self.stored(config).await?
                && gone.is_none_or(|gone| gone.credentials != stored.credentials)
            {
                return Ok(stored);
            }
            if gone.is_some() && clock::now() < *next_replacement {
                return Err(other("the authority has closed the new account too"));
            }
            let record = register_with_fallback(&config.settings.account).await?;
            if gone.is_some() {
                warn!("the authority has closed the ACME account, so a new one is registered");
                *next_replacement = clock::now() + REPLACE_EVERY;
            }
            Ok(self.keep(config, record).await)
        };
        let registered = config.storage.locked("_lock", work).await;
        registered.map_err(redis_is_down)?
    }

    async fn keep(&self, config: &ActiveConfig, record: AccountRecord) -> Arc<AccountRecord> {
        if let Err(cause) = config.storage.write(RECORD, &record).await {
            warn!("the ACME account will not survive a restart: {cause}");
        }
        let record = Arc::new(record);
        *self.known.lock() = Some((config.settings.account.directory.clone(), record.clone()));
        record
    }
}

/// Registers without `email` if the authority refuses the address, since it is optional.
async fn register_with_fallback(account: &Account) -> Result<AccountRecord, Error> {
    match Authority::register(account, account.email.as_deref()).await {
        Err(error)
            if account.email.is_some()
                && (is_problem(&error, "invalidContact")
                    || is_problem(&error, "unsupportedContact")) =>
        {
            warn_of_email(&error);
            Authority::register(account, None).await
        }
        outcome => outcome,
    }
}

fn warn_of_email(error: &Error) {
    warn!(
        "the authority has not accepted `acme.email`, so orders go on without that address: {}",
        printable(&error.to_string())
    );
}
