//! Who sends requests in the botnet's simulation, and what they carry.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use fastrand::Rng;

use super::world::ASSETS;
use crate::limit::Time;
use crate::policy::{Identity, Visitor, VisitorCookie};
use crate::store::tests::{HOUR, SECOND};

/// Stands for `returning_after`. It is short, so that a flood of a minute outlasts it.
const RETURNING_AFTER: Duration = Duration::from_secs(5);
const BOT_ADDRESSES: u32 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A person with a cookie from before the flood, which a login may have marked.
    Regular,
    /// A person with no cookie.
    Newcomer,
    Crawler,
    Bot,
}

/// What the bots do to be served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bots {
    None,
    KeepNoCookies,
    CopyOneCookie,
    /// As [`Bots::CopyOneCookie`], but few of the requests are pages, so that the cookie looks like one visitor.
    CopyOneCookieForAssets,
    SolveForEachPage,
    SolveAndKeepCookies,
    ClaimGooglebot,
}

pub struct Sender {
    pub kind: Kind,
    pub address: IpAddr,
    pub cookie: Option<VisitorCookie>,
    /// `None` if it keeps no cookie, and so cannot pass the challenge.
    pub time_to_solve: Option<Duration>,
    /// The assets that it asks for after its page.
    pub assets: usize,
    pub claims_googlebot: bool,
}

fn cookie(id: u64, issued: Time) -> VisitorCookie {
    VisitorCookie {
        id,
        issued,
        account: None,
        has_waited: false,
    }
}

impl Sender {
    /// `start` is when the simulation began.
    pub fn person(kind: Kind, assets: usize, start: Time, random: &mut Rng) -> Sender {
        let id = random.u64(..);
        let age = HOUR.mul_f64(1.5 * 1_000f64.powf(random.f64()));
        let regular = VisitorCookie {
            account: (random.u8(..4) == 0).then_some(id),
            ..cookie(id, Time::EPOCH + start.since(Time::EPOCH + age))
        };
        Sender {
            kind,
            address: Ipv4Addr::from_bits(1 << 24 | random.u32(..1 << 24)).into(),
            cookie: (kind == Kind::Regular).then_some(regular),
            time_to_solve: Some(SECOND.mul_f64(1.0 + 2.0 * random.f64())),
            assets,
            claims_googlebot: false,
        }
    }

    pub fn crawler() -> Sender {
        Sender {
            kind: Kind::Crawler,
            address: Ipv4Addr::from_bits(2 << 24).into(),
            cookie: None,
            time_to_solve: None,
            assets: 0,
            claims_googlebot: true,
        }
    }

    /// A bot at `now`, in a flood that has begun at `began`.
    pub fn bot(bots: Bots, began: Time, now: Time, random: &mut Rng) -> Sender {
        let number = random.u32(..BOT_ADDRESSES);
        // The fleet collects its cookies in the flood's first seconds.
        let collected = began + SECOND + RETURNING_AFTER * number / BOT_ADDRESSES;
        let cookie = match bots {
            Bots::CopyOneCookieForAssets if number.is_multiple_of(4_000) => {
                Some(cookie(1, Time::EPOCH))
            }
            Bots::CopyOneCookie => Some(cookie(1, Time::EPOCH)),
            Bots::SolveAndKeepCookies if collected < now => Some(cookie(number.into(), collected)),
            _ => None,
        };
        let solves = matches!(bots, Bots::SolveForEachPage | Bots::SolveAndKeepCookies);
        Sender {
            kind: Kind::Bot,
            // Some bots are headless browsers, which load the assets of each page that they get.
            assets: match bots {
                Bots::CopyOneCookieForAssets if cookie.is_some() => 2 * ASSETS,
                _ if number.is_multiple_of(100) => ASSETS,
                _ => 0,
            },
            claims_googlebot: bots == Bots::ClaimGooglebot,
            address: Ipv4Addr::from_bits(3 << 24 | number).into(),
            cookie,
            time_to_solve: solves.then_some(SECOND / 50),
        }
    }

    pub fn take_cookie(&mut self, id: u64, now: Time) {
        self.cookie = Some(cookie(id, now));
    }

    pub fn identity(&self, now: Time) -> Identity<'static> {
        let visitor = Visitor {
            cookie: self.cookie,
            is_returning: (self.cookie)
                .is_some_and(|cookie| cookie.issued + RETURNING_AFTER <= now),
            ..Visitor::default()
        };
        Identity {
            visitor: Some(Box::new(visitor)),
            ..Identity::default()
        }
    }
}
