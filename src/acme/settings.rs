//! What a config says about `acme`.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256};

pub const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
pub const LETS_ENCRYPT_STAGING: &str = "https://acme-staging-v02.api.letsencrypt.org/directory";

#[derive(Clone, Debug)]
pub struct Settings {
    /// The hosts that get certificates, in lower case and without duplicates.
    pub hosts: Vec<String>,
    pub account: Account,
    /// Whether any listener could answer an HTTP-01 challenge.
    pub has_plain_listener: bool,
    pub dns: Option<DnsHook>,
}

/// `dns`: the operator's program that publishes the records of DNS challenges.
#[derive(Clone, Debug)]
pub struct DnsHook {
    pub command: PathBuf,
    /// How long one run of it may take.
    pub timeout: Duration,
    /// How long a record takes to appear. With `None`, the name's servers are asked.
    pub wait: Option<Duration>,
    /// The server that finds the name's servers. With `None`, the system's does.
    pub resolver: Option<SocketAddr>,
}

/// Which authority is asked, and as whom.
#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub directory: String,
    /// Empty means the system's authorities.
    pub ca: Vec<CertificateDer<'static>>,
    pub email: Option<String>,
    pub external: Option<ExternalAccount>,
}

/// `eab`: the credentials of an account that the authority already has.
#[derive(Clone, PartialEq)]
pub struct ExternalAccount {
    pub key_id: String,
    pub hmac_key: Vec<u8>,
}

impl Account {
    /// Tells what one authority has issued from what another has.
    pub(super) fn authority_id(&self) -> String {
        hex::encode(&Sha256::digest(&self.directory)[..6])
    }
}

impl fmt::Debug for ExternalAccount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.key_id)
    }
}
