//! Verifies JSON Web Tokens.

use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, DecodingKey};
use serde_json::Value;

use crate::limit::Time;

/// Allowed on `nbf` only, so that a token fresh from an issuer whose clock runs ahead is good at
/// once.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// The `jwt` settings.
#[derive(Debug)]
pub struct Jwt {
    /// Empty when the keys come from `url`.
    pub keys: KeySet,
    pub url: Option<String>,
    pub issuers: Vec<String>,
    pub audiences: Vec<String>,
    pub user_claim: String,
    pub tenant_claim: Option<String>,
    pub plan_claim: Option<String>,
    /// If the plan's claim is a list, the plan is the first of these that it holds.
    pub plan_order: Vec<String>,
    /// The claims of which one must name an audience.
    pub audience_claims: Vec<String>,
}

/// What a verified token says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claims {
    pub user: Option<String>,
    pub tenant: Option<String>,
    pub plan: Option<String>,
    pub expires: Time,
}

/// Why a token gives no identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    Malformed,
    Expired,
    NotYetValid,
    Issuer,
    Audience,
    UnknownKey,
    Signature,
}

/// Verification keys, each bound to one algorithm.
#[derive(Clone, Default)]
pub struct KeySet(Vec<(Option<String>, Algorithm, DecodingKey)>);

/// A token that has passed every check but the costly one.
pub struct Unverified<'a> {
    claims: Claims,
    message: &'a str,
    signature: &'a str,
    keys: Vec<(Algorithm, &'a DecodingKey)>,
}

impl KeySet {
    /// A shared secret, for HS256.
    pub fn from_secret(secret: &str) -> Result<KeySet, String> {
        let key = DecodingKey::from_secret(secret.as_bytes()).map_err(|error| error.to_string())?;
        Ok(KeySet(vec![(None, Algorithm::HS256, key)]))
    }

    /// Reads a JWKS document, passing over keys that are not for signatures or are of a kind that
    /// is not supported.
    pub fn from_jwks(json: &str) -> Result<KeySet, String> {
        let document: Value =
            serde_json::from_str(json).map_err(|error| format!("it is not JSON: {error}"))?;
        let listed = document["keys"].as_array().ok_or("it has no `keys` list")?;
        let keys: Vec<_> = listed.iter().filter_map(signing_keys).flatten().collect();
        if keys.is_empty() {
            Err("it has no RSA, P-256, P-384, Ed25519 or HMAC signing key".into())
        } else {
            Ok(KeySet(keys))
        }
    }
}

/// The key, once for each algorithm that it may be used with.
fn signing_keys(jwk: &Value) -> Option<Vec<(Option<String>, Algorithm, DecodingKey)>> {
    use Algorithm::{ES256, ES384, EdDSA, HS256, PS256, PS384, PS512, RS256, RS384, RS512};

    if jwk["use"].as_str().is_some_and(|purpose| purpose != "sig") {
        return None;
    }
    let algorithms = match (
        jwk["alg"].as_str(),
        jwk["kty"].as_str()?,
        jwk["crv"].as_str(),
    ) {
        (Some(stated), ..) => vec![stated.parse().ok()?],
        (_, "RSA", _) => vec![RS256, RS384, RS512, PS256, PS384, PS512],
        (_, "EC", Some("P-256")) => vec![ES256],
        (_, "EC", Some("P-384")) => vec![ES384],
        (_, "OKP", Some("Ed25519")) => vec![EdDSA],
        (_, "oct", _) => vec![HS256],
        _ => return None,
    };
    let key = DecodingKey::from_jwk(&serde_json::from_value::<Jwk>(jwk.clone()).ok()?).ok()?;
    let id = jwk["kid"].as_str().map(str::to_owned);
    Some(
        algorithms
            .into_iter()
            .map(|algorithm| (id.clone(), algorithm, key.clone()))
            .collect(),
    )
}

impl Jwt {
    /// Makes every check that needs no cryptography. A token must have `exp`.
    pub fn inspect<'a>(
        &self,
        token: &'a [u8],
        keys: &'a KeySet,
        now: Time,
    ) -> Result<Unverified<'a>, Rejection> {
        let token = std::str::from_utf8(token).map_err(|_| Rejection::Malformed)?;
        let (message, signature) = token.rsplit_once('.').ok_or(Rejection::Malformed)?;
        let (header, payload) = message.split_once('.').ok_or(Rejection::Malformed)?;
        let (header, payload) = (json(header)?, json(payload)?);
        let moment = |name: &str| {
            payload[name]
                .as_f64()
                .map(|seconds| Time::from_micros((seconds * 1e6) as u64))
        };
        let expires = moment("exp")
            .filter(|_| header.get("crit").is_none())
            .ok_or(Rejection::Malformed)?;
        if expires <= now {
            return Err(Rejection::Expired);
        }
        if moment("nbf").is_some_and(|start| start > now + CLOCK_SKEW) {
            return Err(Rejection::NotYetValid);
        }
        if !names_one_of(&payload["iss"], &self.issuers) {
            return Err(Rejection::Issuer);
        }
        if !self
            .audience_claims
            .iter()
            .any(|name| names_one_of(&payload[name], &self.audiences))
        {
            return Err(Rejection::Audience);
        }
        // The token's `alg` only narrows the choice of keys: each key verifies with its own
        // algorithm.
        let claimed = header["alg"]
            .as_str()
            .and_then(|name| name.parse::<Algorithm>().ok());
        let fits = |id: &Option<String>| {
            id.as_deref()
                .zip(header["kid"].as_str())
                .is_none_or(|(id, kid)| id == kid)
        };
        let keys = keys
            .0
            .iter()
            .filter(|(id, algorithm, _)| Some(*algorithm) == claimed && fits(id));
        let keys: Vec<_> = keys.map(|(_, algorithm, key)| (*algorithm, key)).collect();
        if keys.is_empty() {
            return Err(Rejection::UnknownKey);
        }
        let tenant = self
            .tenant_claim
            .as_ref()
            .and_then(|name| text(claim(&payload, name)?));
        let plan = self
            .plan_claim
            .as_ref()
            .and_then(|name| self.plan(claim(&payload, name)?));
        let claims = Claims {
            user: claim(&payload, &self.user_claim).and_then(text),
            tenant,
            plan,
            expires,
        };
        Ok(Unverified {
            claims,
            message,
            signature,
            keys,
        })
    }

    fn plan(&self, claim: &Value) -> Option<String> {
        let Value::Array(held) = claim else {
            return text(claim);
        };
        self.plan_order
            .iter()
            .find(|plan| held.iter().any(|item| item == *plan))
            .cloned()
    }
}

impl Unverified<'_> {
    pub fn verify(self) -> Result<Claims, Rejection> {
        let signed = |&(algorithm, key): &(Algorithm, &DecodingKey)| {
            jsonwebtoken::crypto::verify(self.signature, self.message.as_bytes(), key, algorithm)
                .unwrap_or(false)
        };
        if self.keys.iter().any(signed) {
            Ok(self.claims)
        } else {
            Err(Rejection::Signature)
        }
    }
}

fn json(encoded: &str) -> Result<Value, Rejection> {
    let bytes = BASE64_URL_SAFE_NO_PAD
        .decode(encoded)
        .map_err(|_| Rejection::Malformed)?;
    serde_json::from_slice(&bytes).map_err(|_| Rejection::Malformed)
}

fn names_one_of(claim: &Value, wanted: &[String]) -> bool {
    let given = claim
        .as_array()
        .map_or(std::slice::from_ref(claim), Vec::as_slice);
    wanted.is_empty()
        || given
            .iter()
            .any(|name| wanted.iter().any(|wanted| name == wanted))
}

/// A claim by its whole name, which may be a URL, or else by a dotted path.
fn claim<'a>(payload: &'a Value, name: &str) -> Option<&'a Value> {
    let by_path = || {
        name.split('.')
            .try_fold(payload, |value, member| value.get(member))
    };
    payload.get(name).or_else(by_path)
}

fn text(claim: &Value) -> Option<String> {
    match claim {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

impl fmt::Debug for KeySet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeySet of {}", self.0.len())
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Rejection::Malformed => "it is not a JWT with an `exp` claim",
            Rejection::Expired => "it has expired",
            Rejection::NotYetValid => "it is not valid yet",
            Rejection::Issuer => "it is from another issuer",
            Rejection::Audience => "it is for another audience",
            Rejection::UnknownKey => "no key has its id and algorithm",
            Rejection::Signature => "its signature is wrong",
        })
    }
}
