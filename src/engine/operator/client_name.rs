//! A client as an operator names it.

use ipnet::IpNet;

use crate::engine::Engine;
use crate::policy::{Claims, Credential, Identity, Kind, Value, parse_digest, show_digest};

/// The client that an operator's command is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Who {
    /// One address, or for a block any network.
    Ip(IpNet),
    ApiKey(String),
    Tenant(String),
    User(String),
    Account(String),
}

impl Engine {
    /// The client's name for logs and lists. An account appears as its digest.
    pub fn describe(&self, who: &Who) -> String {
        match who {
            Who::Ip(one) if one.prefix_len() == one.max_prefix_len() => format!(
                "ip {}",
                Value::Network(self.policy.client_ip.client(one.addr()))
            ),
            Who::Ip(network) => format!("ip {}", Value::Network(*network)),
            Who::ApiKey(id) => format!("api_key {id}"),
            Who::Tenant(id) => format!("tenant {id}"),
            Who::User(id) => format!("user {id}"),
            Who::Account(_) => format!("account {}", show_digest(self.client_digest(who))),
        }
    }

    pub(in crate::engine) fn client_digest(&self, who: &Who) -> u64 {
        match who {
            Who::Ip(network) => self
                .policy
                .address_subject(network.addr())
                .digest(&self.secret),
            Who::ApiKey(id) => self.digest(Kind::ApiKey, id.as_bytes()),
            Who::Tenant(id) => self.digest(Kind::Tenant, id.as_bytes()),
            Who::User(id) => self.digest(Kind::User, id.as_bytes()),
            Who::Account(name) => parse_digest(name).unwrap_or_else(|| {
                self.digest(
                    Kind::Account,
                    self.policy.account_name(name.as_bytes()).as_bytes(),
                )
            }),
        }
    }

    /// The claims of a user's last JWT, as the key index remembers them.
    fn token_of(&self, who: &Who) -> Option<Claims> {
        let Who::User(id) = who else { return None };
        let entry = self
            .state
            .key_index
            .allowances
            .get(self.client_digest(who))?;
        Some(Claims {
            user: Some(id.clone()),
            tenant: Some(entry.label),
            plan: Some(entry.tier).filter(|plan| !plan.is_empty()),
            expires: entry.expires,
        })
    }

    /// The client's identity, as far as known API keys and JWTs give it: a key's or a user's tenant and plan,
    /// or a tenant's plan.
    pub(in crate::engine) fn identity_of(&self, who: &Who) -> Identity<'_> {
        let is_theirs = |key: &crate::policy::ApiKey| match who {
            Who::ApiKey(id) => key.id == *id,
            Who::Tenant(id) => key.tenant == *id,
            Who::Ip(_) | Who::User(_) | Who::Account(_) => false,
        };
        let key = self.policy.api_keys.as_ref().and_then(|keys| match who {
            Who::ApiKey(id) if !keys.listed => Some(keys.by_id(id)),
            Who::ApiKey(_) | Who::Tenant(_) => {
                let listed = keys
                    .keys
                    .iter()
                    .find(|key| is_theirs(key))
                    .map(Credential::Listed);
                listed.or_else(|| {
                    self.state
                        .verified
                        .find(is_theirs)
                        .map(Credential::Verified)
                })
            }
            Who::Ip(_) | Who::User(_) | Who::Account(_) => None,
        });
        Identity {
            sign_in: None,
            visitor: None,
            key: key.unwrap_or_default(),
            claims: self.token_of(who).map(Into::into),
        }
    }
}
