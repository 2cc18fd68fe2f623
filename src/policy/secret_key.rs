//! The key that comes from the config's `secret`, and what is signed or encrypted with it.

use std::fmt;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const SEAL_VERSION: u8 = 1;

/// Keys the digests of account names, signs device cookies, and seals private keys in Redis.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret {
    text: String,
    digest_key: [u8; 16],
}

impl Secret {
    pub fn new(text: &str) -> Secret {
        let mut secret = Secret {
            text: text.to_owned(),
            digest_key: [0; 16],
        };
        secret.digest_key = secret.sign(&[b"digest key"]);
        secret
    }

    pub fn expose(&self) -> &str {
        &self.text
    }

    pub(super) fn digest_key(&self) -> &[u8; 16] {
        &self.digest_key
    }

    /// Encrypts `plain` so that it opens only with this secret and under this `name`: a version byte,
    /// a random nonce, and ChaCha20-Poly1305's output. `None` if the system has no randomness.
    pub fn seal(&self, name: &[u8], mut plain: Vec<u8>) -> Option<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        getrandom::fill(&mut nonce).ok()?;
        let key = self.sealing_key()?;
        key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(name),
            &mut plain,
        )
        .ok()?;
        Some([&[SEAL_VERSION][..], &nonce, &plain].concat())
    }

    pub fn unseal(&self, name: &[u8], sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.strip_prefix(&[SEAL_VERSION])?.split_first_chunk()?;
        let mut rest = rest.to_vec();
        let plain = self.sealing_key()?.open_in_place(
            Nonce::assume_unique_for_key(*nonce),
            Aad::from(name),
            &mut rest,
        );
        Some(plain.ok()?.to_vec())
    }

    fn sealing_key(&self) -> Option<LessSafeKey> {
        let bytes = [
            self.sign(&[b"sealing key", b"1"]),
            self.sign(&[b"sealing key", b"2"]),
        ];
        Some(LessSafeKey::new(
            UnboundKey::new(&CHACHA20_POLY1305, bytes.as_flattened()).ok()?,
        ))
    }

    /// The first half of an HMAC-SHA-256 over the pieces, each preceded by its length.
    pub fn sign(&self, pieces: &[&[u8]]) -> [u8; 16] {
        let mut mac = Hmac::<Sha256>::new_from_slice(self.text.as_bytes())
            .expect("HMAC takes a key of any length");
        for piece in pieces {
            mac.update(&(piece.len() as u64).to_le_bytes());
            mac.update(piece);
        }
        let tag = mac.finalize().into_bytes();
        std::array::from_fn(|index| tag[index])
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
