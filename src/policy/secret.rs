use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Keys the digests of account names, and signs device cookies.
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
