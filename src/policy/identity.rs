//! Who a request is from, according to each source of identity that it has.

use std::sync::Arc;

use super::{ApiKey, ApiKeys, Claims, Class, Credential, SignIn, Visitor};

/// All that is known of a request's sender, apart from its address.
#[derive(Clone, Debug, Default)]
pub struct Identity<'p> {
    pub key: Credential<'p>,
    /// From a verified token.
    pub claims: Option<Arc<Claims>>,
    /// Set once the client has signed in by its route's `auth`.
    pub sign_in: Option<Arc<SignIn>>,
    /// `None` if nothing is known of the sender as a visitor, or the config does not ask.
    pub visitor: Option<Box<Visitor>>,
}

/// One source of identity. To add a kind, add a variant here and a field to [`Identity`].
#[derive(Clone, Copy)]
enum IdentitySource<'a> {
    /// A key that the file lists, or that the key service has vouched for.
    Key(&'a ApiKey),
    Token(&'a Claims),
    SignIn(&'a SignIn),
    /// The id of a key that was presented where there is no list.
    UnlistedKey(&'a str),
}

/// How far a source can be believed.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Trust {
    /// The client may have made it up. It tells clients apart, and opens nothing.
    Claimed,
    /// It satisfies `require_auth`.
    Authenticated,
}

/// The names that one source gives.
#[derive(Default)]
struct Names<'a> {
    api_key: Option<&'a str>,
    tenant: Option<&'a str>,
    user: Option<&'a str>,
}

impl<'a> IdentitySource<'a> {
    fn trust(self) -> Trust {
        match self {
            IdentitySource::Key(_) | IdentitySource::Token(_) | IdentitySource::SignIn(_) => {
                Trust::Authenticated
            }
            IdentitySource::UnlistedKey(_) => Trust::Claimed,
        }
    }

    fn names(self) -> Names<'a> {
        match self {
            IdentitySource::Key(key) => Names {
                api_key: Some(&key.id),
                tenant: Some(&key.tenant),
                user: None,
            },
            IdentitySource::Token(claims) => Names {
                api_key: None,
                tenant: claims.tenant.as_deref(),
                user: claims.user.as_deref(),
            },
            IdentitySource::SignIn(sign_in) => Names {
                user: sign_in.user.as_deref(),
                ..Names::default()
            },
            IdentitySource::UnlistedKey(id) => Names {
                api_key: Some(id),
                ..Names::default()
            },
        }
    }
}

impl Identity<'_> {
    /// The request's sources. Where two give the same kind of name, the first wins.
    #[inline]
    fn sources(&self) -> impl Iterator<Item = IdentitySource<'_>> {
        let key = match &self.key {
            Credential::Unlisted(id) => Some(IdentitySource::UnlistedKey(id)),
            _ => self.listed().map(IdentitySource::Key),
        };
        let token = self.claims.as_deref().map(IdentitySource::Token);
        let sign_in = self.sign_in.as_deref().map(IdentitySource::SignIn);
        [sign_in, key, token].into_iter().flatten()
    }

    /// The request's key, if the file lists it or the key service has vouched for it.
    pub fn listed(&self) -> Option<&ApiKey> {
        match &self.key {
            Credential::Listed(key) => Some(key),
            Credential::Verified(key) => Some(key),
            Credential::None | Credential::Unlisted(_) => None,
        }
    }

    pub fn is_authenticated(&self) -> bool {
        self.sources()
            .any(|source| source.trust() == Trust::Authenticated)
    }

    /// Whether the request has a key, listed or not, or a verified token, or has signed in.
    pub fn is_anyone(&self) -> bool {
        self.sources().next().is_some()
    }

    pub fn api_key(&self) -> Option<&str> {
        self.sources().find_map(|source| source.names().api_key)
    }

    pub fn tenant(&self) -> Option<&str> {
        self.sources().find_map(|source| source.names().tenant)
    }

    pub fn user(&self) -> Option<&str> {
        self.sources().find_map(|source| source.names().user)
    }

    pub fn class(&self) -> Class {
        match &self.visitor {
            _ if self.is_authenticated() => Class::Known,
            Some(visitor) => visitor.class(),
            None => Class::Stranger,
        }
    }

    /// The name of the crawler that the request has been verified to come from.
    pub fn crawler(&self) -> Option<&str> {
        self.visitor.as_ref()?.crawler.as_deref()
    }

    pub fn asn(&self) -> Option<u32> {
        self.visitor.as_ref()?.asn
    }

    pub fn country(&self) -> Option<&str> {
        std::str::from_utf8(self.visitor.as_ref()?.country.as_ref()?).ok()
    }

    /// The plan of the key if there is one, so that a token cannot raise a key's plan.
    pub fn plan(&self) -> Option<&str> {
        match self.listed() {
            Some(key) => key.plan.as_deref(),
            None => self.claims.as_ref()?.plan.as_deref(),
        }
    }
}

impl ApiKeys {
    /// The day on which the client's months start, if it has one.
    pub fn billing_day(&self, identity: &Identity<'_>) -> Option<i8> {
        let own = identity.listed().and_then(|key| key.billing_day);
        own.or_else(|| self.billing_days.get(identity.tenant()?).copied())
    }
}
