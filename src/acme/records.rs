//! What is stored, as JSON. `docs/stored-data.md` describes it.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use crate::wire::{Certificate, cryptography};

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

#[derive(Serialize, Deserialize)]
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

impl CertificateRecord {
    /// `None` unless it is whole, and for `host`.
    pub fn open(&self, host: &str) -> Option<Certificate> {
        let chain = CertificateDer::pem_slice_iter(self.chain.as_bytes())
            .collect::<Result<_, _>>()
            .ok()?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).ok()?;
        let key = CertifiedKey::from_der(chain, key, &cryptography()).ok()?;
        Certificate::new(key).filter(|certificate| certificate.covers(host))
    }
}
