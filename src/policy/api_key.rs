//! One API key, as the file lists it or a service describes it.

use std::sync::OnceLock;

use serde::Deserialize;

use crate::limit::Time;
use crate::units::parse_moment;

#[derive(Debug, Default)]
pub struct ApiKey {
    pub id: String,
    pub tenant: String,
    pub plan: Option<String>,
    /// When the key expires, by the wall clock.
    pub expires: Option<Time>,
    pub billing_day: Option<i8>,
    /// A listed key's own numbers: the index of a limit, and of a tier in it.
    pub own: Vec<(usize, usize)>,
    /// The same for a verified key, by the limit's name. It outlives any one config.
    pub stated: Vec<(String, Numbers)>,
    /// The digests of `id` and `tenant`, once a request has needed them. They do not depend on the secret.
    pub digests: OnceLock<[u64; 2]>,
}

/// A limit's numbers as an operator writes them, before it is known for which algorithm.
#[derive(Clone, Debug, PartialEq)]
pub struct Numbers {
    /// A rate, a count of slots, or `unlimited`.
    pub amount: String,
    pub burst: Option<u64>,
}

/// The one field that the service sends for a key which it has revoked.
#[derive(Deserialize)]
struct Activity {
    active: Option<bool>,
}

/// The key service's response. Other fields are passed over.
#[derive(Deserialize)]
struct Entry {
    id: Scalar,
    tenant: Option<Scalar>,
    plan: Option<Scalar>,
    expires: Option<String>,
    billing_day: Option<i8>,
    limits: Option<std::collections::BTreeMap<String, Stated>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Scalar {
    Text(String),
    Number(u64),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Stated {
    Bare(Scalar),
    Map {
        #[serde(alias = "concurrency")]
        rate: Scalar,
        burst: Option<u64>,
    },
}

impl Scalar {
    /// It will stand in headers and logs.
    fn label(self) -> Result<String, String> {
        let text = match self {
            Scalar::Text(text) => text,
            Scalar::Number(number) => number.to_string(),
        };
        if !(1..=128).contains(&text.trim().chars().count()) || text.contains(char::is_control) {
            return Err(
                "a name in it is empty, is over 128 characters or has a control character"
                    .to_owned(),
            );
        }
        Ok(text)
    }
}

impl ApiKey {
    /// Reads the service's response. `None` if that says `"active": false`. The error says what is
    /// wrong with it.
    pub fn from_json(json: &[u8]) -> Result<Option<ApiKey>, String> {
        let activity: Activity = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        if activity.active == Some(false) {
            return Ok(None);
        }
        let entry: Entry = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        if entry
            .billing_day
            .is_some_and(|day| !(1..=31).contains(&day))
        {
            return Err("its `billing_day` is not from 1 to 31".to_owned());
        }
        let mut stated = Vec::new();
        for (limit, numbers) in entry.limits.unwrap_or_default().into_iter().take(64) {
            let (amount, burst) = match numbers {
                Stated::Bare(amount) => (amount, None),
                Stated::Map { rate, burst } => (rate, burst),
            };
            stated.push((
                Scalar::Text(limit).label()?,
                Numbers {
                    amount: amount.label()?,
                    burst,
                },
            ));
        }
        let id = entry.id.label()?;
        Ok(Some(ApiKey {
            tenant: entry.tenant.map_or_else(|| Ok(id.clone()), Scalar::label)?,
            plan: entry.plan.map(Scalar::label).transpose()?,
            expires: entry
                .expires
                .as_deref()
                .map(parse_moment)
                .transpose()
                .map_err(|help| format!("its `expires`: {help}"))?,
            billing_day: entry.billing_day,
            id,
            own: Vec::new(),
            stated,
            digests: OnceLock::new(),
        }))
    }

    pub fn has_expired(&self, wall: Time) -> bool {
        self.expires.is_some_and(|expires| expires <= wall)
    }
}
