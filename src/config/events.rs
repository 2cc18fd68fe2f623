//! Reads `events`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use strum::VariantArray;

use super::schema;
use super::yaml_entry::{Entry, Fields};
use crate::history::{EventType, Webhook};
use crate::upstream::{Scheme, parse_url};

const MAKE_SECRET: &str = "make one with `echo whsec_$(openssl rand -base64 32)`";
/// The shortest key that the Standard Webhooks specification recommends, in bytes.
const MIN_KEY: usize = 24;

pub fn read(file: &Fields<'_>) -> Option<Webhook> {
    let fields = file.section("events", &schema::EVENTS)?;
    let url = fields.get("webhook").and_then(url);
    if !fields.mentions("secret") {
        fields.entry.warn(
            "without `secret`, events are not signed, so the receiver cannot tell who sent them",
            MAKE_SECRET,
        );
    }
    let key = fields.get("secret").and_then(key);
    let only = fields.get("only").map(|only| only.each(Entry::word));
    Some(Webhook {
        url: url?,
        key,
        types: only.unwrap_or_else(|| EventType::VARIANTS.to_vec()),
    })
}

/// Many services put a token in a webhook's URL, so no message shows it.
fn url(entry: Entry<'_>) -> Option<String> {
    let url = entry.secret()?.trim().to_owned();
    match parse_url(&url).map(|(endpoint, _)| endpoint.scheme) {
        Ok(Scheme::Http | Scheme::Https) => Some(url),
        _ => entry.error(
            "this is not a webhook's URL",
            "write `https://HOST/PATH` or `http://HOST:PORT/PATH`, with no user or password",
        ),
    }
}

fn key(entry: Entry<'_>) -> Option<Vec<u8>> {
    let secret = entry.secret()?;
    let key = (secret.trim().strip_prefix("whsec_")).and_then(|key| STANDARD.decode(key).ok());
    let Some(key) = key.filter(|key| !key.is_empty()) else {
        return entry.error("this is not `whsec_` followed by Base64", MAKE_SECRET);
    };
    if key.len() < MIN_KEY {
        entry.warn(
            "a short secret can be guessed, and events forged",
            MAKE_SECRET,
        );
    }
    Some(key)
}
