//! Visitors: what Weir knows of a client that has no key or token, and the classes that `fair: visitor`
//! divides capacity among.

use std::sync::Arc;
use std::time::Duration;

use crate::limit::Time;

const DAY: Duration = Duration::from_secs(86_400);
/// The ages, at the start of a shortage, that divide returning visitors into bands.
const BAND_AGES: [Duration; 4] = [
    DAY.saturating_mul(30),
    DAY.saturating_mul(7),
    DAY,
    Duration::ZERO,
];

/// How well Weir knows a request's sender. The order is that of [`VisitorSettings::shares`].
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Class {
    /// It has a listed key, a verified token, or a cookie that a login has marked.
    Known,
    /// Its cookie is at least `returning_after` old.
    Returning,
    /// It is a listed crawler, at one of that crawler's addresses.
    Crawler,
    /// It has any other valid cookie.
    New,
    Stranger,
}

/// When a stranger gets the challenge page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum ChallengeMode {
    /// In place of a refusal by `fair: visitor`.
    WhenBusy,
    Never,
    Always,
}

/// The `visitors` section.
#[derive(Clone, Debug)]
pub struct VisitorSettings {
    pub challenge: ChallengeMode,
    pub returning_after: Duration,
    /// The weight of each [`Class`].
    pub shares: [u64; Class::COUNT],
}

/// The contents of a `weir_visitor` cookie whose signature is good.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VisitorCookie {
    pub id: u64,
    /// When the cookie was first issued, by the wall clock.
    pub issued: Time,
    /// The digest of the account whose login has marked it.
    pub account: Option<u64>,
    /// Whether it was earned by waiting, in place of the challenge's work.
    pub has_waited: bool,
}

/// What a request's cookie, User-Agent and address say about its sender.
#[derive(Clone, Debug, Default)]
pub struct Visitor {
    pub cookie: Option<VisitorCookie>,
    /// Whether the cookie was at least `returning_after` old when the request came.
    pub is_returning: bool,
    /// The name of the crawler that it has been verified to be.
    pub crawler: Option<Arc<str>>,
    pub asn: Option<u32>,
    /// Two capital letters.
    pub country: Option<[u8; 2]>,
}

impl Class {
    pub const COUNT: usize = 5;
    /// The number of bands that a class can have. See [`Visitor::band`].
    pub const BANDS: usize = BAND_AGES.len() + 1;
}

impl Default for VisitorSettings {
    fn default() -> VisitorSettings {
        VisitorSettings {
            challenge: ChallengeMode::WhenBusy,
            returning_after: Duration::from_secs(3_600),
            shares: [30, 30, 10, 20, 10],
        }
    }
}

impl Visitor {
    /// Its class, if the request has no listed key and no verified token.
    pub fn class(&self) -> Class {
        match self.cookie {
            Some(VisitorCookie {
                account: Some(_), ..
            }) => Class::Known,
            Some(_) if self.is_returning => Class::Returning,
            _ if self.crawler.is_some() => Class::Crawler,
            Some(_) => Class::New,
            None => Class::Stranger,
        }
    }

    /// Its place within its class. Among returning visitors a lower band is served first: the oldest
    /// cookies have band 0, and those that were issued since `shortage_began` have the last. Among new
    /// ones, band 1 has the cookies that were earned by waiting, which together count as one part.
    pub fn band(&self, shortage_began: Time) -> usize {
        match (self.class(), self.cookie) {
            (Class::Returning, Some(cookie)) => {
                let is_younger = |age: &&Duration| cookie.issued + **age >= shortage_began;
                BAND_AGES.iter().filter(is_younger).count()
            }
            (Class::New, Some(cookie)) => cookie.has_waited.into(),
            _ => 0,
        }
    }
}
