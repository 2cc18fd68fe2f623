//! The certificates in use and the challenges that are pending, as listeners read them.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::RwLock;
use rcgen::{CertificateParams, CustomExtension, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use sha2::{Digest, Sha256};

use super::stored_records::Challenge;
use crate::wire::{Certificate, cryptography};

/// The ALPN name of a TLS-ALPN-01 challenge (RFC 8737).
pub const PROTOCOL: &[u8] = b"acme-tls/1";

/// It lasts as long as the process.
#[derive(Debug, Default)]
pub struct CertStore {
    /// Each host's certificate and errors.
    slots: RwLock<BTreeMap<String, Slot>>,
    /// At most one for each host.
    pending: ArcSwap<Vec<Arc<Pending>>>,
}

#[derive(Clone, Debug, Default)]
pub struct Slot {
    pub certificate: Option<Certificate>,
    /// Why the last order failed, if it did.
    pub failure: Option<String>,
    /// Why the certificate is not stored, if it is not.
    pub unstored: Option<String>,
}

#[derive(Debug)]
struct Pending {
    challenge: Challenge,
    by_handshake: Option<Arc<CertifiedKey>>,
}

impl CertStore {
    /// Every host that is to have a certificate.
    pub fn slots(&self) -> BTreeMap<String, Slot> {
        self.slots.read().clone()
    }

    /// The host's own certificate, and that of the wildcard which covers it.
    pub fn certificates_for(&self, host: &str) -> impl Iterator<Item = Certificate> {
        let slots = self.slots.read();
        let find = |name: &str| slots.get(name)?.certificate.clone();
        let wildcard = host
            .split_once('.')
            .and_then(|(_, parent)| find(&format!("*.{parent}")));
        find(host).into_iter().chain(wildcard)
    }

    /// For a client that asks for no name that is known.
    pub fn first_certificate(&self) -> Option<Certificate> {
        self.slots
            .read()
            .values()
            .find_map(|slot| slot.certificate.clone())
    }

    pub fn has_challenges(&self) -> bool {
        !self.pending.load().is_empty()
    }

    /// The response to an HTTP-01 challenge.
    pub fn proof(&self, token: &[u8]) -> Option<String> {
        let all = self.pending.load();
        let found = all
            .iter()
            .find(|pending| pending.challenge.token.as_bytes() == token)?;
        Some(found.challenge.proof.clone())
    }

    /// The response to a TLS-ALPN-01 challenge.
    pub fn proof_by_handshake(&self, host: &str) -> Option<Arc<CertifiedKey>> {
        let all = self.pending.load();
        let found = all.iter().find(|pending| pending.challenge.host == host)?;
        found.by_handshake.clone()
    }

    /// Makes these the hosts, and keeps what it has for them.
    pub(super) fn keep_only(&self, hosts: &[String]) {
        let mut slots = self.slots.write();
        let kept = hosts
            .iter()
            .map(|host| (host.clone(), slots.remove(host).unwrap_or_default()));
        *slots = kept.collect();
    }

    pub(super) fn put(&self, host: &str, certificate: Certificate) {
        if let Some(slot) = self.slots.write().get_mut(host) {
            slot.certificate = Some(certificate);
            slot.failure = None;
        }
    }

    pub(super) fn note_failure(&self, host: &str, cause: &str) {
        if let Some(slot) = self.slots.write().get_mut(host) {
            slot.failure = Some(cause.to_owned());
        }
    }

    pub(super) fn note_storage(&self, host: &str, failure: Option<String>) {
        if let Some(slot) = self.slots.write().get_mut(host) {
            if let (Some(cause), None) = (&failure, &slot.unstored) {
                tracing::warn!("the certificate for {host} is in use, but is not stored: {cause}");
            }
            slot.unstored = failure;
        }
    }

    /// Makes these the challenges that listeners answer.
    pub(super) fn set_challenges<'a>(&self, challenges: impl Iterator<Item = &'a Challenge>) {
        let before = self.pending.load_full();
        let prepare = |challenge: &Challenge| {
            let known = before
                .iter()
                .find(|pending| pending.challenge == *challenge);
            known.cloned().unwrap_or_else(|| {
                Arc::new(Pending {
                    by_handshake: handshake_key(challenge),
                    challenge: challenge.clone(),
                })
            })
        };
        self.pending
            .store(Arc::new(challenges.map(prepare).collect()));
    }
}

/// A certificate that Weir signs itself, with the proof's digest in it.
fn handshake_key(challenge: &Challenge) -> Option<Arc<CertifiedKey>> {
    let mut params = CertificateParams::new([challenge.host.clone()]).ok()?;
    params.custom_extensions = vec![CustomExtension::new_acme_identifier(&Sha256::digest(
        &challenge.proof,
    ))];
    let pair = KeyPair::generate().ok()?;
    let certificate = params.self_signed(&pair).ok()?;
    let key = PrivateKeyDer::Pkcs8(pair.serialize_der().into());
    // Not by `from_der`, which would refuse the extension as unknown.
    let key = cryptography().key_provider.load_private_key(key).ok()?;
    Some(Arc::new(CertifiedKey::new(
        vec![certificate.der().clone()],
        key,
    )))
}
