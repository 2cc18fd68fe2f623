//! The reasons for which a request is not forwarded.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use crate::fair_cap::Cap;
use crate::policy::AuthResponse;
use crate::request::Invalid;

/// The reason for which a request is refused. It decides the status of the response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// One or more limits refuse the request. Its verdicts say which.
    Limited {
        /// `None` means that no wait will help.
        retry_after: Option<Duration>,
    },
    Invalid(Invalid),
    NoRoute,
    Denied(u16),
    Blocked,
    Unauthenticated,
    /// The route has `auth`, and the client gets this response in order to sign in.
    NotSignedIn(Arc<AuthResponse>),
    /// The sign-on service has failed, or too many passwords are waiting to be checked.
    SignInDown,
    /// The route has `challenge: always`, and the request is a stranger's. A page gets the challenge.
    Stranger,
    /// The upstream is at `max_in_flight`.
    Shed,
    /// The upstream gives what it has of `max_in_flight` to other clients, or to other classes of visitors.
    OverShare,
    /// A limit with `on_store_error: closed` could not reach Redis.
    StoreDown,
    /// The request's API key is not known, and the key service is down.
    Unverified,
    /// The named cap on this instance is reached.
    Full(Cap),
}

/// Why a request's pipeline stopped before its end.
pub(super) enum Stop {
    /// Some of the charges refuse. The request may yet wait for them.
    Limited,
    Refused(Refusal),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Stop {
        Stop::Refused(refusal)
    }
}

impl From<Invalid> for Stop {
    fn from(invalid: Invalid) -> Stop {
        Stop::Refused(Refusal::Invalid(invalid))
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Refusal {
        Refusal::Invalid(invalid)
    }
}

impl Refusal {
    /// The explanation in the error response. It is `None` for a refusal by limits, which have their own
    /// text.
    pub fn detail(&self) -> Option<Cow<'_, str>> {
        Some(match self {
            Refusal::Limited { .. } => return None,
            Refusal::Invalid(invalid) => invalid.detail.as_str().into(),
            Refusal::NoRoute => "no route matches the request".into(),
            Refusal::Denied(_) => "the request is not allowed".into(),
            Refusal::Blocked => "the client is blocked".into(),
            Refusal::Unauthenticated => "the request needs a valid API key or token".into(),
            Refusal::NotSignedIn(response) if response.status == 403 => {
                "this user may not open this".into()
            }
            Refusal::NotSignedIn(_) => "the client must sign in".into(),
            Refusal::SignInDown => "sign-in cannot be checked at the moment".into(),
            Refusal::Stranger => {
                "the request needs the cookie that a browser gets by opening a page of this site"
                    .into()
            }
            Refusal::Shed => "the upstream is at capacity".into(),
            Refusal::Unverified => "the API key cannot be checked at the moment".into(),
            Refusal::StoreDown => "limits cannot be checked at the moment".into(),
            Refusal::Full(cap) => format!("the gateway is at its cap on {}", cap.things()).into(),
            Refusal::OverShare => "the client is over its fair share of the upstream".into(),
        })
    }

    pub fn status(&self) -> u16 {
        match self {
            Refusal::Limited { .. } | Refusal::OverShare => 429,
            Refusal::Invalid(invalid) => invalid.status,
            Refusal::NoRoute => 404,
            Refusal::Denied(status) => *status,
            Refusal::Blocked | Refusal::Stranger => 403,
            Refusal::Unauthenticated => 401,
            Refusal::NotSignedIn(response) => response.status,
            Refusal::Shed
            | Refusal::SignInDown
            | Refusal::StoreDown
            | Refusal::Unverified
            | Refusal::Full(_) => 503,
        }
    }
}
