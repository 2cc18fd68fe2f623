//! The keys that verify tokens, read from a JWKS document (RFC 7517) or a shared secret.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey};
use serde_json::{Value, json};

use crate::text::printable;

/// The lengths of an RSA modulus that can be verified. RFC 7518 forbids a shorter one.
const RSA_BITS: std::ops::RangeInclusive<usize> = 2_048..=8_192;

/// Verification keys, each bound to one algorithm.
#[derive(Clone, Default)]
pub struct KeySet {
    pub(super) keys: Vec<Key>,
    /// The issuer that a discovery document named along with these keys.
    pub issuer: Option<String>,
    /// For each signing key of a supported type that could not be read, what is wrong with it.
    pub damaged: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Key {
    pub id: Option<String>,
    pub algorithm: Algorithm,
    pub key: DecodingKey,
}

impl KeySet {
    /// What to tell the operator about a set that [is empty](KeySet::is_empty).
    pub const NO_KEYS: &str = "it has no RSA, P-256, P-384, Ed25519 or HMAC signing key";

    /// A shared secret, for HS256.
    pub fn from_secret(secret: &str) -> Result<KeySet, String> {
        let key = Key {
            id: None,
            algorithm: Algorithm::HS256,
            key: DecodingKey::from_secret(secret.as_bytes()).map_err(|error| error.to_string())?,
        };
        Ok(KeySet {
            keys: vec![key],
            ..KeySet::default()
        })
    }

    /// Reads a JWKS document, passing over keys that are not for signatures or are of a kind that
    /// is not supported. The set may be empty: that is how an issuer withdraws its last key.
    pub fn from_jwks(json: &str) -> Result<KeySet, String> {
        let document: Value =
            serde_json::from_str(json).map_err(|error| format!("it is not JSON: {error}"))?;
        let listed = match document.get("keys") {
            Some(Value::Array(listed)) => listed.as_slice(),
            // Go writes an empty list this way.
            Some(Value::Null) => &[],
            _ => return Err("it has no `keys` list".into()),
        };
        let mut set = KeySet::default();
        for (index, jwk) in listed.iter().enumerate() {
            match signing_keys(jwk) {
                Ok(keys) => set.keys.extend(keys),
                Err(cause) => set.damaged.push(format!("key {} {cause}", index + 1)),
            }
        }
        Ok(set)
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }
}

/// The algorithm that an `alg` names. `Ed25519` is the newer name for EdDSA on that curve.
pub(super) fn parse_algorithm(name: &str) -> Option<Algorithm> {
    match name {
        "Ed25519" => Some(Algorithm::EdDSA),
        _ => name.parse().ok(),
    }
}

/// The key, once for each algorithm that it may be used with.
fn signing_keys(jwk: &Value) -> Result<Vec<Key>, String> {
    use Algorithm::{ES256, ES384, EdDSA, HS256, HS384, HS512};
    use Algorithm::{PS256, PS384, PS512, RS256, RS384, RS512};

    if jwk["use"]
        .as_str()
        .is_some_and(|purpose| !purpose.eq_ignore_ascii_case("sig"))
    {
        return Ok(Vec::new());
    }
    let kind = jwk["kty"].as_str().ok_or("has no `kty`")?;
    let stated = jwk["alg"].as_str().filter(|name| !name.is_empty());
    // The algorithms, the members that hold the key, and their length in bytes if that is fixed.
    let (algorithms, members, length): (&[_], &[_], _) = match (kind, jwk["crv"].as_str()) {
        ("RSA", _) => (
            &[RS256, RS384, RS512, PS256, PS384, PS512],
            &["n", "e"],
            None,
        ),
        ("EC", Some("P-256")) => (&[ES256], &["x", "y"], Some(32)),
        ("EC", Some("P-384")) => (&[ES384], &["x", "y"], Some(48)),
        ("OKP", Some("Ed25519")) => (&[EdDSA], &["x"], Some(32)),
        ("oct", _) if stated.is_some() => (&[HS256, HS384, HS512], &["k"], None),
        ("oct", _) => (&[HS256], &["k"], None),
        _ => return Ok(Vec::new()),
    };
    // The library is given only what it needs, since it refuses a key for any member that it
    // cannot parse.
    let mut plain = json!({ "kty": kind });
    if length.is_some() {
        plain["crv"] = jwk["crv"].clone();
    }
    for &name in members {
        let bytes = jwk[name].as_str().and_then(|text| decode(text, length));
        let bytes = bytes.ok_or_else(|| format!("has no valid `{name}`"))?;
        let digits = match kind {
            "RSA" => without_leading_zeros(&bytes),
            _ => &bytes,
        };
        let bits = 8 * digits.len()
            - digits
                .first()
                .map_or(0, |first| first.leading_zeros() as usize);
        if name == "n" && !RSA_BITS.contains(&bits) {
            return Err(format!(
                "is an RSA key of {bits} bits, and must have 2048 to 8192"
            ));
        }
        plain[name] = BASE64_URL_SAFE_NO_PAD.encode(digits).into();
    }
    let unreadable =
        |error: &dyn fmt::Display| format!("cannot be read: {}", printable(&error.to_string()));
    let parsed: Jwk = serde_json::from_value(plain).map_err(|error| unreadable(&error))?;
    let key = DecodingKey::from_jwk(&parsed).map_err(|error| unreadable(&error))?;
    let is_allowed = |algorithm: &&Algorithm| {
        stated.is_none_or(|name| parse_algorithm(name) == Some(**algorithm))
    };
    let keys = algorithms.iter().filter(is_allowed).map(|&algorithm| Key {
        id: jwk["kid"].as_str().map(str::to_owned),
        algorithm,
        key: key.clone(),
    });
    Ok(keys.collect())
}

/// Decodes a member of a key. A coordinate comes out at exactly `length` bytes. Against the RFC, publishers
/// also use padding and the other alphabet, and add or drop leading zeros.
fn decode(text: &str, length: Option<usize>) -> Option<Vec<u8>> {
    let mut text = text.replace('+', "-").replace('/', "_");
    text.retain(|letter| letter != '=' && !letter.is_ascii_whitespace());
    let mut bytes = BASE64_URL_SAFE_NO_PAD
        .decode(text)
        .ok()
        .filter(|bytes| !bytes.is_empty())?;
    if let Some(length) = length {
        let digits = without_leading_zeros(&bytes);
        // A key that lacks more than a few bytes was cut short.
        let zeros = length
            .checked_sub(digits.len())
            .filter(|zeros| *zeros <= 3)?;
        bytes = [&vec![0; zeros], digits].concat();
    }
    Some(bytes)
}

fn without_leading_zeros(number: &[u8]) -> &[u8] {
    &number[number.iter().take_while(|byte| **byte == 0).count()..]
}

impl fmt::Debug for KeySet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeySet of {}", self.keys.len())
    }
}
