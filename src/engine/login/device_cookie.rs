//! The cookie by which a device that has logged in is known. `docs/stored-data.md` gives its
//! format.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::{HeaderMap, HeaderValue};
use subtle::ConstantTimeEq;

use crate::limit::Time;
use crate::policy::{DEVICE_COOKIE, Secret, own_cookie};
use crate::request::{Scheme, cookies};

const VERSION: u8 = 1;
const LASTS: Duration = Duration::from_secs(365 * 86_400);
const MAX_ACCOUNTS: usize = 5;

/// An id (8 bytes), an expiry in epoch seconds (8) and a signature (16) that also covers the
/// account, which the cookie therefore need not hold.
type Entry = [u8; 32];

/// The entries that a request brought, whether or not they are genuine.
#[derive(Default)]
pub struct Cookie(Vec<Entry>);

/// Whose entries are of interest: one exact spelling of an account, in one application.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub secret: &'a Secret,
    pub realm: &'a str,
    pub spelling: &'a [u8],
}

impl Owner<'_> {
    fn entry(self, id: &[u8], expiry: &[u8]) -> Entry {
        let signature =
            self.secret
                .sign(&[b"device", self.realm.as_bytes(), self.spelling, id, expiry]);
        let whole = [id, expiry, &signature].concat();
        std::array::from_fn(|index| whole[index])
    }

    fn owns(self, entry: &Entry) -> bool {
        self.entry(&entry[..8], &entry[8..16]).ct_eq(entry).into()
    }
}

impl Cookie {
    /// Leaves out entries that have expired.
    pub fn read(headers: &HeaderMap, now: Time) -> Cookie {
        let values = cookies(headers).filter(|(name, _)| *name == DEVICE_COOKIE.as_bytes());
        let decoded = values.filter_map(|(_, value)| BASE64_URL_SAFE_NO_PAD.decode(value).ok());
        let entries = decoded.flat_map(|bytes| {
            bytes
                .strip_prefix(&[VERSION])
                .unwrap_or_default()
                .as_chunks()
                .0
                .to_vec()
        });
        let expiry =
            |entry: &Entry| u64::from_be_bytes(std::array::from_fn(|index| entry[8 + index]));
        Cookie(
            entries
                .filter(|entry| expiry(entry) > now.as_secs())
                .take(2 * MAX_ACCOUNTS)
                .collect(),
        )
    }

    /// The device's id, if it has logged in to this account.
    pub fn device(&self, owner: Owner<'_>) -> Option<[u8; 8]> {
        self.0
            .iter()
            .find(|entry| owner.owns(entry))
            .map(|entry| std::array::from_fn(|index| entry[index]))
    }

    /// A `Set-Cookie` value with the account's entry renewed or added. The oldest account makes
    /// room.
    pub fn renewed(
        &self,
        owner: Owner<'_>,
        id: [u8; 8],
        scheme: Scheme,
        now: Time,
    ) -> Option<HeaderValue> {
        let first = owner.entry(&id, &(now + LASTS).as_secs().to_be_bytes());
        let others = self
            .0
            .iter()
            .filter(|entry| !owner.owns(entry))
            .take(MAX_ACCOUNTS - 1)
            .flatten();
        let bytes: Vec<u8> = [VERSION]
            .iter()
            .chain(&first)
            .chain(others)
            .copied()
            .collect();
        let value = BASE64_URL_SAFE_NO_PAD.encode(bytes);
        own_cookie(DEVICE_COOKIE, &value, LASTS, scheme)
            .parse()
            .ok()
    }
}
