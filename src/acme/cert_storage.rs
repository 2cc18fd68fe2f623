//! Keeps the account and the certificates: in `state_dir`, in Redis, or in both.
//!
//! In the folder a record is a file that only its owner can read. In Redis it is sealed with
//! `secret`. A record in the format of a later release is neither read nor replaced.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::warn;

use super::Settings;
use super::stored_records::{PendingRecord, Unread, VERSION, Versioned};
use crate::atomic_file;
use crate::policy::Secret;
use crate::store::{RedisStore, Unavailable};

/// Every key in Redis expires. This is longer than a public certificate lives.
const KEPT_FOR: Duration = Duration::from_secs(400 * 86_400);

/// The lock of an instance that has died is free after this.
pub(super) const LOCK_LASTS: Duration = Duration::from_secs(15);
const LOCK_POLL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct CertStorage {
    authority: String,
    folder: Option<PathBuf>,
    pub(super) redis: Option<Arc<RedisStore>>,
    secret: Secret,
}

/// Where a record is known to be after [`CertStorage::fill_in`].
pub(super) enum Filled {
    Everywhere,
    /// Redis is down, and may well have it.
    RedisUnknown,
}

impl CertStorage {
    pub fn new(
        settings: &Settings,
        state_dir: Option<&Path>,
        redis: Option<Arc<RedisStore>>,
        secret: Secret,
    ) -> CertStorage {
        let authority = settings.account.authority_id();
        CertStorage {
            folder: state_dir.map(|folder| folder.join("acme").join(&authority)),
            authority,
            redis,
            secret,
        }
    }

    /// The name in Redis of something that concerns this authority.
    pub(super) fn shared_name(&self, name: &str) -> String {
        format!("{}:{name}", self.authority)
    }

    pub(super) async fn read_file<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let path = self.path(name)?;
        let read = tokio::fs::read(&path).await;
        if read
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            return None;
        }
        let record = read
            .map_err(|error| error.to_string())
            .and_then(|bytes| decode(&bytes));
        record
            .inspect_err(|cause| warn!("{} is not used: {cause}", path.display()))
            .ok()
    }

    pub(super) async fn read_shared<T: DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<Option<T>, Unavailable> {
        Ok(self
            .shared_bytes(name)
            .await?
            .and_then(|bytes| decode(&bytes).ok()))
    }

    /// The error says which place could not be written.
    pub(super) async fn write(&self, name: &str, record: &impl Serialize) -> Result<(), String> {
        let shared = self.write_shared(name, record, KEPT_FOR).await;
        self.write_file(name, record).await?;
        shared.map_err(|Unavailable| "Redis is down".to_owned())
    }

    /// As [`CertStorage::write`], but Redis is written only if it has nothing under that name.
    pub(super) async fn fill_in(
        &self,
        name: &str,
        record: &impl Serialize,
    ) -> Result<Filled, String> {
        let shared = match &self.redis {
            Some(redis) => redis.kv.get(&self.shared_name(name)).await,
            None => Ok(None),
        };
        match shared {
            Ok(None) => self.write(name, record).await?,
            Ok(Some(_)) => self.write_file(name, record).await?,
            Err(Unavailable) => {
                self.write_file(name, record).await?;
                return Ok(Filled::RedisUnknown);
            }
        }
        Ok(Filled::Everywhere)
    }

    pub(super) async fn write_shared(
        &self,
        name: &str,
        record: &impl Serialize,
        lasts: Duration,
    ) -> Result<(), Unavailable> {
        let Some(redis) = &self.redis else {
            return Ok(());
        };
        let bytes = encode(record);
        if self
            .shared_bytes(name)
            .await?
            .is_some_and(|old| old == bytes || is_newer(&old))
        {
            return Ok(());
        }
        let name = self.shared_name(name);
        let sealed = self
            .secret
            .seal(name.as_bytes(), bytes)
            .ok_or(Unavailable)?;
        redis.kv.put(&name, &sealed, lasts).await
    }

    /// What an earlier attempt for `host` has left, on this instance or another.
    pub(super) async fn read_pending(&self, host: &str) -> Option<PendingRecord> {
        let name = pending_name(host);
        match self.read_shared(&name).await {
            Ok(Some(record)) => Some(record),
            _ => self.read_file(&name).await,
        }
    }

    /// Stores `record`, or removes the stored one if `record` is empty. A failure is not reported:
    /// the caller keeps the record in memory, and reports when a certificate cannot be stored.
    pub(super) async fn write_pending(&self, host: &str, record: &PendingRecord) {
        let name = pending_name(host);
        if record.order.is_some() || record.retry_after.is_some() {
            let _ = self.write(&name, record).await;
            return;
        }
        if let Some(redis) = &self.redis
            && let Ok(Some(old)) = self.shared_bytes(&name).await
            && !is_newer(&old)
        {
            let _ = redis.kv.remove(&self.shared_name(&name)).await;
        }
        if let Some(path) = self.path(&name)
            && tokio::fs::read(&path)
                .await
                .is_ok_and(|old| !is_newer(&old))
        {
            let _ = tokio::fs::remove_file(path).await;
        }
    }

    /// Waits for the lock `name` in Redis, and runs `work` under it. Without Redis, just runs it.
    pub(super) async fn locked<T>(
        &self,
        name: &str,
        work: impl Future<Output = T>,
    ) -> Result<T, Unavailable> {
        let Some(redis) = &self.redis else {
            return Ok(work.await);
        };
        let name = self.shared_name(name);
        loop {
            if let Some(lock) = redis.kv.lock(&name, LOCK_LASTS).await? {
                return Ok(lock.hold_during(work).await);
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
    }

    async fn write_file(&self, name: &str, record: &impl Serialize) -> Result<(), String> {
        let Some(path) = self.path(name) else {
            return Ok(());
        };
        let (target, bytes) = (path.clone(), encode(record));
        let written = tokio::task::spawn_blocking(move || replace(&target, &bytes)).await;
        written
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))
    }

    async fn shared_bytes(&self, name: &str) -> Result<Option<Vec<u8>>, Unavailable> {
        let Some(redis) = &self.redis else {
            return Ok(None);
        };
        let name = self.shared_name(name);
        let sealed = redis.kv.get(&name).await?;
        Ok(sealed.and_then(|sealed| self.secret.unseal(name.as_bytes(), sealed)))
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{name}.json")))
    }
}

fn pending_name(host: &str) -> String {
    format!("pending/{host}")
}

fn encode(record: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned {
        version: VERSION,
        record,
    })
    .expect("a record is text and numbers")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    if is_newer(bytes) {
        return Err("it is from a later Weir, and is left untouched".to_owned());
    }
    // The parser's own words could quote a key.
    let whole: Versioned<T> = serde_json::from_slice(bytes).map_err(|_| "it is damaged")?;
    Ok(whole.record)
}

fn is_newer(bytes: &[u8]) -> bool {
    serde_json::from_slice::<Versioned<Unread>>(bytes).is_ok_and(|whole| whole.version > VERSION)
}

/// Writes a record's file, unless that is unchanged or is from a later release.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|old| old == bytes || is_newer(&old)) {
        return Ok(());
    }
    let folder = path.parent().ok_or(io::ErrorKind::NotFound)?;
    atomic_file::create_private_folder(folder)?;
    atomic_file::write(path, bytes)
}
