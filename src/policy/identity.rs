//! API keys, and who a request is from.

use std::sync::Arc;

use foldhash::HashMap;
use sha2::{Digest, Sha256};

use super::Claims;
use crate::request::{Invalid, Request, Source};

#[derive(Debug)]
pub struct ApiKey {
    pub id: String,
    pub tenant: String,
    pub plan: Option<String>,
    /// The key's own numbers: the index of a limit, and of a tier in it.
    pub own: Vec<(usize, usize)>,
}

#[derive(Debug)]
pub struct ApiKeys {
    pub from: Vec<Source>,
    /// Whether there is a list. Without one, every key that is presented counts for itself.
    pub listed: bool,
    /// Whether keys matter only to shadow limits, which must refuse nothing.
    pub only_in_shadow: bool,
    /// Sorted by id.
    pub keys: Vec<ApiKey>,
    /// Indexes into `keys`.
    pub by_sha256: HashMap<[u8; 32], usize>,
}

#[derive(Clone, Debug, Default)]
pub enum Credential<'p> {
    #[default]
    None,
    Listed(&'p ApiKey),
    /// A key presented where there is no list, under an id made from its hash.
    Unlisted(String),
}

#[derive(Clone, Debug, Default)]
pub struct Identity<'p> {
    pub key: Credential<'p>,
    /// From a verified token.
    pub claims: Option<Arc<Claims>>,
}

impl ApiKeys {
    /// The request's key. With a list, other values are passed over, since `Authorization` may be
    /// meant for the application. Two keys in one request are refused, since either could be a
    /// decoy.
    pub fn find(&self, request: &Request<'_>) -> Result<Credential<'_>, Invalid> {
        let mut found: Option<([u8; 32], Option<usize>)> = None;
        for source in &self.from {
            let raw = if self.only_in_shadow {
                source.value(request).unwrap_or_default()
            } else {
                source.value(request)?
            };
            let Some(sha256) = raw.map(|raw| <[u8; 32]>::from(Sha256::digest(raw))) else {
                continue;
            };
            let index = self.by_sha256.get(&sha256).copied();
            if self.listed && index.is_none() {
                continue;
            }
            let first = *found.get_or_insert((sha256, index));
            if (first.1 != index || (!self.listed && first.0 != sha256)) && !self.only_in_shadow {
                return Err(Invalid::new(400, "the request has two different API keys"));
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

    /// The key that a log or an operator names.
    pub fn by_id(&self, id: &str) -> Credential<'_> {
        match self.keys.binary_search_by(|key| key.id.as_str().cmp(id)) {
            Ok(index) => Credential::Listed(&self.keys[index]),
            Err(_) if self.listed => Credential::None,
            Err(_) => Credential::Unlisted(id.to_owned()),
        }
    }
}

/// With both a listed key and a token, the tenant and the plan are the key's.
impl<'p> Identity<'p> {
    pub fn listed(&self) -> Option<&'p ApiKey> {
        if let Credential::Listed(key) = self.key {
            Some(key)
        } else {
            None
        }
    }

    pub fn is_authenticated(&self) -> bool {
        self.listed().is_some() || self.claims.is_some()
    }

    pub fn api_key(&self) -> Option<&str> {
        match &self.key {
            Credential::None => None,
            Credential::Listed(key) => Some(&key.id),
            Credential::Unlisted(id) => Some(id),
        }
    }

    pub fn tenant(&self) -> Option<&str> {
        self.listed()
            .map(|key| key.tenant.as_str())
            .or_else(|| self.claims.as_ref()?.tenant.as_deref())
    }

    pub fn user(&self) -> Option<&str> {
        self.claims.as_ref()?.user.as_deref()
    }

    pub fn plan(&self) -> Option<&str> {
        match self.listed() {
            Some(key) => key.plan.as_deref(),
            None => self.claims.as_ref()?.plan.as_deref(),
        }
    }
}
