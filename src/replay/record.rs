//! One request, as any log has it.

use std::net::IpAddr;
use std::time::Duration;

use http::{HeaderMap, HeaderName};

use crate::limit::Time;
use crate::policy::{Claims, LoginResult, Tokens, Visitor};
use crate::request::{ClientIp, Head, Scheme};

pub const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// One request in a log.
pub struct Record {
    pub place: LinePosition,
    pub format: Format,
    /// When the request arrived.
    pub time: Time,
    pub ip: IpAddr,
    pub method: Option<String>,
    pub host: Option<String>,
    pub target: Option<Vec<u8>>,
    pub headers: HeaderMap,
    /// Whether its log has fields for the agent and the referrer, though they may be empty.
    pub has_agent_field: bool,
    /// The key's id.
    pub api_key: Option<String>,
    pub claims: Option<Box<Claims>>,
    /// What Weir's log says about its sender's cookie, crawler, network and country.
    pub visitor: Option<Box<Visitor>>,
    /// Whether the line has Weir's `class`, which tells a stranger from a visitor with a cookie.
    pub has_class: bool,
    /// The user name that the client sent for Basic authentication, whether or not it was accepted.
    pub basic_user: Option<String>,
    pub account: Option<String>,
    pub login: Option<LoginResult>,
    /// Whether Weir's log says that it went to a login's route, and was no attempt.
    pub was_no_attempt: bool,
    pub cost: Option<u64>,
    pub tokens: Option<Box<Tokens>>,
    pub model: Option<String>,
    /// The tenant and the plan that stand beside its key.
    pub key_terms: Option<Box<[Option<String>; 2]>>,
    pub status: Option<u16>,
    /// From forwarding to the response's end.
    pub duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinePosition {
    /// An index into the logs given.
    pub file: usize,
    /// The line's number, counted from 1.
    pub line: u64,
    /// How many requests come before it in its file.
    pub ordinal: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Weir,
    Common,
    Combined,
    Caddy,
    /// Any other. It has what its fields have.
    Fields,
}

impl Record {
    pub fn new(format: Format, time: Time, ip: IpAddr) -> Record {
        Record {
            place: LinePosition::default(),
            format,
            time,
            ip,
            method: None,
            host: None,
            target: None,
            headers: HeaderMap::new(),
            has_agent_field: false,
            api_key: None,
            claims: None,
            visitor: None,
            has_class: false,
            basic_user: None,
            account: None,
            login: None,
            was_no_attempt: false,
            cost: None,
            tokens: None,
            model: None,
            key_terms: None,
            status: None,
            duration: None,
        }
    }

    /// The client behind any trusted proxy. Most logs keep no other forwarding header than
    /// `X-Forwarded-For`, so that stands in for the one that the config names.
    pub fn client(&self, client_ip: &ClientIp) -> IpAddr {
        let is_stand_in =
            client_ip.trusted.contains(self.ip) && !self.headers.contains_key(&client_ip.header);
        match self.headers.get(FORWARDED_FOR).filter(|_| is_stand_in) {
            Some(list) => {
                let headers = HeaderMap::from_iter([(client_ip.header.clone(), list.clone())]);
                client_ip.resolve(self.ip, &headers).0
            }
            None => client_ip.resolve(self.ip, &self.headers).0,
        }
    }

    /// A line with no method or path is taken as `GET /`, and every line as HTTPS.
    pub fn head(&self) -> Head<'_> {
        Head {
            method: self.method.as_deref().unwrap_or("GET"),
            target: self.target.as_deref().unwrap_or(b"/"),
            authority: self.host.as_deref().unwrap_or_default().as_bytes(),
            headers: &self.headers,
            scheme: Scheme::Https,
            port: 0,
            is_upload: false,
        }
    }
}
