//! A request that has ended, as plain data.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use crate::engine::{DecisionInfo, Engine, Refusal};
use crate::limit::Time;
use crate::request::Head;

/// All that is known of a request when it has ended.
pub struct Record<'a> {
    /// The engine that has decided it.
    pub engine: &'a Engine,
    pub id: &'a str,
    pub ip: IpAddr,
    /// The address, or for IPv6 the prefix, that counts as one client.
    pub client: IpNet,
    pub head: Head<'a>,
    pub version: http::Version,
    /// The size of the response's body, as it was sent.
    pub bytes: u64,
    /// The upstream to which it was forwarded, and the time until its response began.
    pub upstream: Option<&'a str>,
    pub upstream_time: Option<Duration>,
    /// The upstream's server that responded, or else the last one that was tried.
    pub server: Option<&'a str>,
    pub info: &'a DecisionInfo<'a>,
    pub outcome: Outcome,
    pub refusal: Option<&'a Refusal>,
    /// `None` if the client left before any response.
    pub status: Option<u16>,
    /// The status with which a gRPC call has ended.
    pub grpc_status: Option<u8>,
    /// Whether Weir itself has sent a 502, 503 or 504, since no server responded.
    pub is_gateway_error: bool,
    pub started: Time,
    /// From the start to the decision, and to the end.
    pub delay: Duration,
    pub duration: Duration,
}

impl Record<'_> {
    /// Whether it was refused for being over its client's fair share.
    pub fn is_over_share(&self) -> bool {
        self.refusal
            .is_some_and(|refusal| self.info.is_over_share(refusal))
    }
}

/// What became of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Allowed,
    Delayed,
    Refused,
    /// It got the challenge page.
    Challenged,
    /// It brought the solution of a challenge, and got its cookie.
    Solved,
    Blocked,
    Denied,
    Unauthenticated,
    Invalid,
    NoRoute,
    Shed,
    Unavailable,
    /// It was an ACME challenge, or was sent to HTTPS, so it met no route.
    Answered,
    /// The client left before there was a decision.
    Abandoned,
}

impl Outcome {
    pub fn word(self) -> &'static str {
        self.into()
    }

    pub fn is_forwarded(self) -> bool {
        matches!(self, Outcome::Allowed | Outcome::Delayed)
    }

    /// Whether a limit may be what has refused the request.
    pub fn is_refusal(self) -> bool {
        matches!(self, Outcome::Refused | Outcome::Challenged)
    }

    /// Whether the history counts the request as refused: Weir kept it away to protect the backend.
    pub fn is_turned_away(self) -> bool {
        self.is_refusal() || matches!(self, Outcome::Blocked | Outcome::Denied | Outcome::Shed)
    }

    pub fn of(refusal: &Refusal) -> Outcome {
        match refusal {
            Refusal::Limited { .. } | Refusal::OverShare => Outcome::Refused,
            Refusal::Invalid(_) => Outcome::Invalid,
            Refusal::NoRoute => Outcome::NoRoute,
            Refusal::Denied(_) | Refusal::Stranger => Outcome::Denied,
            Refusal::Blocked => Outcome::Blocked,
            Refusal::Unauthenticated | Refusal::NotSignedIn(_) => Outcome::Unauthenticated,
            Refusal::Shed => Outcome::Shed,
            Refusal::StoreDown | Refusal::SignInDown | Refusal::Unverified | Refusal::Full(_) => {
                Outcome::Unavailable
            }
        }
    }
}
