//! Reads `jwt`.

use super::entry::Entry;
use super::schema;
use crate::policy::{Jwt, KeySet};
use crate::upstream::{Scheme, parse_url};

/// RFC 7518, section 3.2, asks for a key as long as the hash.
const MIN_SECRET: usize = 32;

pub fn read(entry: Entry<'_>) -> Option<Jwt> {
    let fields = entry.fields(&schema::JWT)?;
    let names = |field| {
        fields
            .get(field)
            .map(|names| names.each(Entry::text))
            .unwrap_or_default()
    };
    let (issuers, audiences) = (names("issuer"), names("audience"));
    let claims = fields.section("claims", &schema::CLAIMS);
    let claim = |field| {
        claims
            .and_then(|claims| claims.get(field))
            .and_then(Entry::text)
    };
    let (user_claim, tenant_claim, plan_claim) = (
        claim("user").unwrap_or("sub".into()),
        claim("tenant"),
        claim("plan"),
    );
    let list = |field| Some(claims?.get(field)?.each(Entry::text));
    if let Some(claims) = claims.filter(|claims| !claims.mentions("plan")) {
        claims.forbid(&["plan_order"], "without `plan`");
    }
    let (keys, url) = match (fields.get("jwks"), fields.get("secret")) {
        (Some(jwks), None) => {
            if audiences.is_empty() {
                entry.warn(
                    "tokens that this issuer made for any other service are accepted too",
                    "add `audience`",
                );
            }
            key_source(jwks)?
        }
        (None, Some(secret)) => (shared_secret(secret)?, None),
        _ => return entry.error("`jwt` needs either `jwks` or `secret`", ""),
    };
    Some(Jwt {
        keys,
        url,
        issuers,
        audiences,
        user_claim,
        tenant_claim,
        plan_claim,
        plan_order: list("plan_order").unwrap_or_default(),
        audience_claims: list("audience").unwrap_or(vec!["aud".to_owned()]),
    })
}

fn key_source(entry: Entry<'_>) -> Option<(KeySet, Option<String>)> {
    let text = entry.text()?;
    if text.contains("://") {
        let (endpoint, _) = entry.parse("a URL", parse_url)?;
        if endpoint.scheme != Scheme::Https && !endpoint.is_loopback() {
            entry.warn(
                "whoever can alter this connection can forge any token",
                "use `https`",
            );
        }
        return Some((KeySet::default(), Some(text)));
    }
    let keys = KeySet::from_jwks(&entry.file_text()?);
    keys.map_or_else(
        |cause| entry.error(format!("this file is no JWKS: {cause}"), ""),
        |keys| Some((keys, None)),
    )
}

fn shared_secret(entry: Entry<'_>) -> Option<KeySet> {
    let secret = entry.secret()?;
    if secret.len() < MIN_SECRET {
        entry.warn(
            "a short secret can be guessed from any one token",
            format!("use {MIN_SECRET} bytes or more"),
        );
    }
    KeySet::from_secret(&secret).map_or_else(
        |cause| entry.error(format!("this secret cannot be used: {cause}"), ""),
        Some,
    )
}
