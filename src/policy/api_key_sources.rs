//! The `api_keys` section, and how a request's API key is found.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use http::HeaderValue;
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use super::ApiKey;
use crate::limit::Time;
use crate::request::{Invalid, Request, Source};

#[derive(Debug, Default)]
pub struct ApiKeys {
    pub from: Vec<Source>,
    /// `from`, followed by the further places that count on an `llm` route.
    pub from_on_llm: Vec<Source>,
    /// Whether there is a list or a service. Without one, every key that is presented counts for
    /// itself.
    pub listed: bool,
    /// Whether keys matter only to shadow limits, which must refuse nothing.
    pub only_in_shadow: bool,
    /// By default a key is forwarded, unless it is a listed one on an `llm` route.
    pub forward: Option<bool>,
    pub verify: Option<Verify>,
    /// Sorted by id.
    pub keys: Vec<ApiKey>,
    /// Indexes into `keys`.
    pub by_sha256: HashMap<[u8; 32], usize>,
    /// Each tenant's billing day.
    pub billing_days: HashMap<String, i8>,
}

/// The service that knows the keys which are not listed.
#[derive(Clone, PartialEq)]
pub struct Verify {
    pub url: String,
    pub cache: Duration,
    /// How long a key stays good after its `cache`, while the service fails.
    pub stale: Duration,
    /// The whole `Authorization` header.
    pub authorization: Option<HeaderValue>,
}

#[derive(Clone, Debug, Default)]
pub enum Credential<'p> {
    #[default]
    None,
    Listed(&'p ApiKey),
    /// A key that the key service has confirmed. It counts as listed.
    Verified(Arc<ApiKey>),
    /// A key presented where there is no list, under an id made from its hash.
    Unlisted(String),
}

impl ApiKeys {
    /// The request's key. With a list, other values are passed over, since `Authorization` may be
    /// meant for the application. Two keys in one request are refused, since either could be a
    /// decoy.
    pub fn find(
        &self,
        places: &[Source],
        request: &Request<'_>,
        wall: Time,
    ) -> Result<Credential<'_>, Invalid> {
        let mut found: Option<([u8; 32], Option<usize>)> = None;
        for source in places {
            let Some(sha256) = self.value(source, request)?.map(digest) else {
                continue;
            };
            let index = self
                .by_sha256
                .get(&sha256)
                .copied()
                .filter(|&index| !self.keys[index].has_expired(wall));
            if self.listed && index.is_none() {
                continue;
            }
            let first = *found.get_or_insert((sha256, index));
            if (first.1 != index || (!self.listed && first.0 != sha256)) && !self.only_in_shadow {
                return Err(ApiKeys::doubled());
            }
        }
        Ok(match found {
            Some((_, Some(index))) => Credential::Listed(&self.keys[index]),
            Some((sha256, None)) => {
                Credential::Unlisted(format!("sha256:{}", hex::encode(&sha256[..8])))
            }
            None => Credential::None,
        })
    }

    pub fn doubled() -> Invalid {
        Invalid::new(400, "the request has two different API keys")
    }

    /// The digests of what the request presents that is not listed, and is no JWT.
    pub fn unlisted(
        &self,
        places: &[Source],
        request: &Request<'_>,
    ) -> Result<SmallVec<[[u8; 32]; 2]>, Invalid> {
        let is_token =
            |raw: &[u8]| raw.starts_with(b"eyJ") && memchr::memchr_iter(b'.', raw).count() == 2;
        let mut digests = SmallVec::new();
        for source in places {
            let raw = self
                .value(source, request)?
                .filter(|raw| *source != Source::Bearer || !is_token(raw));
            digests.extend(
                raw.map(digest)
                    .filter(|sha256| !self.by_sha256.contains_key(sha256)),
            );
        }
        digests.dedup();
        Ok(digests)
    }

    /// Each of `places` in which the request has a value, with the value's digest.
    pub fn presented<'p>(
        places: &'p [Source],
        request: &Request<'_>,
    ) -> impl Iterator<Item = (&'p Source, [u8; 32])> {
        let presented = |place: &'p Source| Some((place, digest(place.value(request).ok()??)));
        places.iter().filter_map(presented)
    }

    fn value<'a>(
        &self,
        source: &Source,
        request: &Request<'a>,
    ) -> Result<Option<Cow<'a, [u8]>>, Invalid> {
        match source.value(request) {
            Err(_) if self.only_in_shadow => Ok(None),
            value => value,
        }
    }

    /// The key that a log or an operator names.
    pub fn by_id(&self, id: &str) -> Credential<'_> {
        match self.keys.binary_search_by(|key| key.id.as_str().cmp(id)) {
            Ok(index) => Credential::Listed(&self.keys[index]),
            Err(_) if self.listed => Credential::None,
            Err(_) => Credential::Unlisted(id.to_owned()),
        }
    }
}

fn digest(raw: Cow<'_, [u8]>) -> [u8; 32] {
    Sha256::digest(raw).into()
}

impl fmt::Debug for Verify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Verify")
    }
}
