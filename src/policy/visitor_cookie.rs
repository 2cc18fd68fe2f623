//! The format of the `weir_visitor` cookie, and how a request's cookies are read. `docs/stored-data.md`
//! describes the format.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::HeaderMap;
use subtle::ConstantTimeEq;

use super::{Secret, VisitorCookie, own_cookie};
use crate::limit::Time;
use crate::request::{Scheme, cookies};

pub const VISITOR_COOKIE: &str = "weir_visitor";
/// The cookie that carries a challenge to the browser, and back when the wait is over.
pub const CHALLENGE_COOKIE: &str = "weir_challenge";

const VERSION: u8 = 1;
const LASTS: Duration = Duration::from_secs(365 * 86_400);
/// The age at which a cookie is sent again, so that it lasts a year from the latest visit.
const RENEWED_AFTER: Duration = Duration::from_secs(86_400);
/// The most values of one cookie whose signatures are checked for one request.
const MAX_CHECKED: usize = 8;
const SIGNATURE_LENGTH: usize = 16;
const PAYLOAD_LENGTH: usize = 34;
const HAS_WAITED: u8 = 1;
const HAS_ACCOUNT: u8 = 2;

/// A `weir_visitor` cookie as the browser keeps it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StoredCookie {
    pub contents: VisitorCookie,
    /// When it was last sent to the browser, by the wall clock.
    pub renewed: Time,
}

impl StoredCookie {
    /// The best of the request's valid cookies: one with an account, or else the oldest. A browser sends
    /// several if they were set for different domains or paths.
    pub fn find(headers: &HeaderMap, secret: &Secret, wall: Time) -> Option<StoredCookie> {
        cookie_values(headers, VISITOR_COOKIE, PAYLOAD_LENGTH)
            .filter_map(|value| StoredCookie::decode(value, secret))
            .filter(|cookie| wall < cookie.renewed + LASTS)
            .min_by_key(|cookie| (cookie.contents.account.is_none(), cookie.contents.issued))
    }

    pub fn decode(value: &[u8], secret: &Secret) -> Option<StoredCookie> {
        let payload: [u8; PAYLOAD_LENGTH] = verified_payload(value, VISITOR_COOKIE, secret)?;
        let [version, flags, numbers @ ..] = payload;
        let number = |index: usize| u64::from_be_bytes(numbers.as_chunks().0[index]);
        (version == VERSION).then(|| StoredCookie {
            contents: VisitorCookie {
                id: number(0),
                issued: Time::from_micros(number(1)),
                account: (flags & HAS_ACCOUNT != 0).then(|| number(3)),
                has_waited: flags & HAS_WAITED != 0,
            },
            renewed: Time::from_micros(number(2)),
        })
    }

    pub fn encode(&self, secret: &Secret) -> String {
        let cookie = self.contents;
        let flags = u8::from(cookie.has_waited) * HAS_WAITED
            + u8::from(cookie.account.is_some()) * HAS_ACCOUNT;
        let numbers = [
            cookie.id,
            cookie.issued.as_micros(),
            self.renewed.as_micros(),
            cookie.account.unwrap_or(0),
        ];
        let numbers = numbers.map(u64::to_be_bytes);
        let payload = [&[VERSION, flags], numbers.as_flattened()].concat();
        signed_value(payload, VISITOR_COOKIE, secret)
    }

    pub fn is_due_for_renewal(&self, wall: Time) -> bool {
        wall >= self.renewed + RENEWED_AFTER
    }

    /// The value of the `Set-Cookie` header that gives it to a browser.
    pub fn header(&self, secret: &Secret, scheme: Scheme) -> String {
        own_cookie(VISITOR_COOKIE, &self.encode(secret), LASTS, scheme)
    }
}

/// Whether a cookie of this name is for Weir alone, and so is not sent upstream.
pub fn is_visitor_cookie(name: &[u8]) -> bool {
    name == VISITOR_COOKIE.as_bytes() || name == CHALLENGE_COOKIE.as_bytes()
}

/// The first few values of the cookie `name` that have the right length for a signed payload.
pub(super) fn cookie_values<'a>(
    headers: &'a HeaderMap,
    name: &'a str,
    payload_length: usize,
) -> impl Iterator<Item = &'a [u8]> {
    let length = ((payload_length + SIGNATURE_LENGTH) * 4).div_ceil(3);
    cookies(headers)
        .filter(move |(found, value)| *found == name.as_bytes() && value.len() == length)
        .map(|(_, value)| value)
        .take(MAX_CHECKED)
}

/// The payload and its signature, in Base64. The signature covers the cookie's name, so that one kind of
/// value cannot pass for another.
pub(super) fn signed_value(mut payload: Vec<u8>, name: &str, secret: &Secret) -> String {
    payload.extend(secret.sign(&[name.as_bytes(), &payload]));
    BASE64_URL_SAFE_NO_PAD.encode(payload)
}

/// The payload of a value that [`signed_value`] has made.
pub(super) fn verified_payload<const LENGTH: usize>(
    value: &[u8],
    name: &str,
    secret: &Secret,
) -> Option<[u8; LENGTH]> {
    let mut bytes = [0; 64];
    let length = BASE64_URL_SAFE_NO_PAD
        .decode_slice(value, &mut bytes)
        .ok()?;
    let (payload, signature) = bytes[..length].split_first_chunk::<LENGTH>()?;
    let expected = secret.sign(&[name.as_bytes(), payload]);
    bool::from(expected[..].ct_eq(signature)).then_some(*payload)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_of_version_1_can_still_be_read() {
        let value = "AQIAAAAAAAAABwAGZRcomIAAAAZlFyiYgAAAAAAAAAAACafuddiMC3wLdO6NVLE-gGo";
        let issued = Time::from_micros(1_800_000_000_000_000);
        let contents = VisitorCookie {
            id: 7,
            issued,
            account: Some(9),
            has_waited: false,
        };
        let decode = |secret| StoredCookie::decode(value.as_bytes(), &Secret::new(secret));
        assert_eq!(
            decode("fuzz"),
            Some(StoredCookie {
                contents,
                renewed: issued
            })
        );
        assert_eq!(decode("another"), None);
    }
}
