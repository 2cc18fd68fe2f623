//! `api_keys.forward: false`: takes the client's key off a request.

use http::header::AUTHORIZATION;

use crate::policy::{ApiKeys, Identity};
use crate::request::{Source, query_pairs};
use crate::wire::Fields;

/// A bearer stays if it is a verified token, or if the request has no key that it could be.
pub fn from_fields(keys: &ApiKeys, identity: &Identity<'_>, fields: &mut Fields) {
    for place in &keys.from {
        match place {
            Source::Header(name) => fields.remove(&[name.as_str()]),
            Source::Bearer if identity.api_key().is_some() && identity.claims.is_none() => {
                let is_bearer = |line: &[u8]| {
                    line.get(..6)
                        .is_some_and(|scheme| scheme.eq_ignore_ascii_case(b"bearer"))
                };
                if fields.values(AUTHORIZATION.as_str()).any(is_bearer) {
                    fields.remove(&[AUTHORIZATION.as_str()]);
                }
            }
            _ => {}
        }
    }
}

/// The rest of `target` keeps its bytes.
pub fn from_query(keys: &ApiKeys, target: &[u8]) -> Vec<u8> {
    let Some(mark) = memchr::memchr(b'?', target) else {
        return target.to_vec();
    };
    let is_place = |name: &str| {
        keys.from.iter().any(
            |place| matches!(place, Source::Query(wanted) if wanted.eq_ignore_ascii_case(name)),
        )
    };
    let pairs = target[mark + 1..].split(|&byte| byte == b'&');
    let kept: Vec<&[u8]> = pairs
        .filter(|pair| !query_pairs(pair).any(|(name, _)| is_place(&name)))
        .collect();
    let end = if kept.is_empty() { mark } else { mark + 1 };
    [&target[..end], &kept.join(&b'&')].concat()
}
