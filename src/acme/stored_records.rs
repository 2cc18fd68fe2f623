//! What is stored, as JSON. `docs/stored-data.md` describes it.

use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use crate::wire::{Certificate, cryptography, pem};

pub const VERSION: u32 = 1;

/// Any record, with the version of its format.
#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    pub version: u32,
    #[serde(flatten)]
    pub record: T,
}

/// The fields of a record whose version is all that matters.
#[derive(Deserialize)]
pub struct Unread {}

#[derive(Clone, Serialize, Deserialize)]
pub struct AccountRecord {
    pub credentials: serde_json::Value,
    /// The one that the authority has been told.
    pub email: Option<String>,
}

/// A certificate and its key, in PEM. They are one record so that they are replaced together.
#[derive(Clone, Serialize, Deserialize)]
pub struct CertificateRecord {
    pub chain: String,
    pub key: String,
}

/// What the authority must be shown for one host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Challenge {
    pub host: String,
    pub token: String,
    /// The key authorization.
    pub proof: String,
}

/// The challenges that any instance may be asked for.
#[derive(Default, Serialize, Deserialize)]
pub struct ChallengeList {
    pub challenges: Vec<Challenge>,
}

/// What the next attempt for a host must know, even if another process makes it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PendingRecord {
    pub order: Option<UnfinishedOrder>,
    pub retry_after: Option<RetryAfter>,
}

/// A validated order whose certificate has not been downloaded yet.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnfinishedOrder {
    pub url: String,
    /// The certificate's private key, in PEM.
    pub key: String,
    /// When the order was placed, in microseconds since the epoch.
    pub placed: u64,
}

/// The authority's request to wait.
#[derive(Clone, Serialize, Deserialize)]
pub struct RetryAfter {
    /// The end of the wait, in microseconds since the epoch.
    pub until: u64,
    /// The error that came with it.
    pub cause: String,
}

impl CertificateRecord {
    /// `None` unless it is whole, and for `host`.
    pub fn open(&self, host: &str) -> Option<Certificate> {
        let chain = pem::certificates(&self.chain).ok()?;
        let key = pem::private_key(&self.key).ok()?;
        let key = CertifiedKey::from_der(chain, key, &cryptography()).ok()?;
        Certificate::new(key).filter(|certificate| certificate.covers(host))
    }
}
