//! Who may use the admin API and the decision API.

use http::header::{AUTHORIZATION, ORIGIN};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::request::{Head, Invalid, parse_address};

/// With a token, it alone decides. Without one the listener is on loopback, where the danger is a
/// web page in the operator's browser: such a page gives itself away by its `Origin`, or after DNS
/// rebinding by its `Host`. `section` names the part of the config that has the token.
pub fn check(head: &Head<'_>, token: Option<&str>, section: &str) -> Result<(), Invalid> {
    if let Some(token) = token {
        let line = head
            .headers
            .get(AUTHORIZATION)
            .map(|line| line.as_bytes())
            .unwrap_or_default();
        let given = line
            .split_at_checked(7)
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
            .map(|(_, given)| given);
        // Digests are compared, so that not even the token's length shows in the time taken.
        let is_right = Sha256::digest(given.unwrap_or_default().trim_ascii())[..]
            .ct_eq(&Sha256::digest(token)[..]);
        return if is_right.into() {
            Ok(())
        } else {
            Err(Invalid::new(
                401,
                format!("the {section} token is missing or wrong"),
            ))
        };
    }
    let host = String::from_utf8_lossy(head.host());
    let is_local = host.eq_ignore_ascii_case("localhost")
        || parse_address(&host).is_some_and(|ip| ip.is_loopback());
    let is_own_origin = head
        .headers
        .get_all(ORIGIN)
        .iter()
        .all(|origin| origin.as_bytes().strip_prefix(b"http://") == Some(head.authority));
    if is_local && is_own_origin {
        Ok(())
    } else {
        Err(Invalid::new(
            403,
            format!(
                "without `{section}.token`, the API serves only its own page and programs that call it on loopback"
            ),
        ))
    }
}
