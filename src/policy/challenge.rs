//! The challenge: its format, its puzzles, and the rules for who gets it. `docs/stored-data.md` describes the
//! format.
//!
//! A challenge is a signed value in the cookie `weir_challenge`, so issuing one keeps no state. A browser
//! turns it into a `weir_visitor` cookie by solving its puzzles, or by bringing it back after a wait.
//! Either way the visitor's id is the challenge's own.
//!
//! The puzzles use PBKDF2, because a browser's WebCrypto computes that as fast as native code does. There
//! are several, because the time for several small searches varies less than that for one large search.

use std::num::NonZeroU32;
use std::time::Duration;

use aws_lc_rs::pbkdf2;
use http::HeaderMap;

use super::visitor_cookie::{cookie_values, signed_value, verified_payload};
use super::{
    CHALLENGE_COOKIE, ChallengeMode, Identity, Policy, Route, Secret, StoredCookie, VisitorCookie,
};
use crate::limit::Time;
use crate::request::{CleanPath, Dots, Target};

const VERSION: u8 = 1;
const PAYLOAD_LENGTH: usize = 18;
const LASTS: Duration = Duration::from_secs(3_600);
/// The tries that one puzzle takes on average, with no shortage and with the worst.
const LEAST_TRIES: u32 = 16;
const MOST_TRIES: u32 = 64;

/// One challenge, whose signature is good.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Challenge {
    pub id: u64,
    /// When the challenge was issued, by the wall clock.
    pub issued: Time,
    /// The tries that each puzzle takes on average.
    tries: u8,
}

/// What a client sends in `Weir-Solution`: a challenge, and an answer to each puzzle, joined by dots.
pub struct Solution<'a> {
    pub challenge: Challenge,
    /// The challenge as it was sent, which is the password of every puzzle.
    text: &'a str,
    pub answers: [u32; Challenge::PUZZLES],
}

impl Challenge {
    pub const PUZZLES: usize = 16;
    /// The iterations of PBKDF2 in one try.
    pub const ITERATIONS: NonZeroU32 = NonZeroU32::new(500).unwrap();
    /// The wait that stands in for the work.
    pub const WAIT: Duration = Duration::from_secs(5);

    /// `shortage` is the percentage of strangers' requests that are being refused.
    pub fn new(id: u64, shortage: u8, wall: Time) -> Challenge {
        let extra = (MOST_TRIES - LEAST_TRIES) * u32::from(shortage.min(100)) / 100;
        Challenge {
            id,
            issued: wall,
            tries: (LEAST_TRIES + extra) as u8,
        }
    }

    /// The oldest valid challenge in the request's cookies.
    pub fn find(headers: &HeaderMap, secret: &Secret, wall: Time) -> Option<Challenge> {
        cookie_values(headers, CHALLENGE_COOKIE, PAYLOAD_LENGTH)
            .filter_map(|value| Challenge::decode(value, secret, wall))
            .min_by_key(|challenge| challenge.issued)
    }

    /// `None` if the value is forged, has expired, or is of another version.
    pub fn decode(value: &[u8], secret: &Secret, wall: Time) -> Option<Challenge> {
        let payload: [u8; PAYLOAD_LENGTH] = verified_payload(value, CHALLENGE_COOKIE, secret)?;
        let [version, tries, numbers @ ..] = payload;
        let number = |index: usize| u64::from_be_bytes(numbers.as_chunks().0[index]);
        let (id, issued) = (number(0), Time::from_micros(number(1)));
        (version == VERSION && tries > 0 && wall < issued + LASTS).then_some(Challenge {
            id,
            issued,
            tries,
        })
    }

    pub fn encode(&self, secret: &Secret) -> String {
        let mut payload = Vec::with_capacity(64);
        payload.extend([VERSION, self.tries]);
        payload.extend(self.id.to_be_bytes());
        payload.extend(self.issued.as_micros().to_be_bytes());
        signed_value(payload, CHALLENGE_COOKIE, secret)
    }

    /// The attributes of its cookie. The page's script reads the cookie, so it is not `HttpOnly`.
    pub const COOKIE_ATTRIBUTES: &str = "; Max-Age=3600; Path=/; SameSite=Lax";

    /// The visitor that a client becomes by passing it.
    pub fn visitor(&self, has_waited: bool) -> VisitorCookie {
        VisitorCookie {
            id: self.id,
            issued: self.issued,
            account: None,
            has_waited,
        }
    }

    /// Whether a path is one that programs must always be able to read: `/robots.txt`, or one under
    /// `/.well-known/`.
    pub fn spares(target: &Target) -> bool {
        let is_spared = |path: &CleanPath| {
            let mut segments = path.segments();
            matches!(
                (segments.next(), segments.next()),
                (Some(b"robots.txt"), None) | (Some(b".well-known"), _)
            )
        };
        target.dots != Dots::Double && target.readings().iter().all(is_spared)
    }
}

impl<'a> Solution<'a> {
    /// Checks the form and the signature, which is cheap. It does not check the answers.
    pub fn parse(header: &'a [u8], secret: &Secret, wall: Time) -> Option<Solution<'a>> {
        let mut fields = std::str::from_utf8(header).ok()?.split('.');
        let text = fields.next()?;
        let mut answers = [0; Challenge::PUZZLES];
        for answer in &mut answers {
            *answer = fields.next()?.parse().ok()?;
        }
        if fields.next().is_some() {
            return None;
        }
        Some(Solution {
            challenge: Challenge::decode(text.as_bytes(), secret, wall)?,
            text,
            answers,
        })
    }

    /// Whether the answer to one puzzle is right. This costs one try's CPU time.
    pub fn is_right(&self, puzzle: usize) -> bool {
        let salt = format!("{puzzle}.{}", self.answers[puzzle]);
        let mut output = [0; 4];
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            Challenge::ITERATIONS,
            salt.as_bytes(),
            self.text.as_bytes(),
            &mut output,
        );
        u32::from_be_bytes(output).is_multiple_of(self.challenge.tries.into())
    }
}

impl Policy {
    /// When strangers are challenged on `route`.
    pub fn challenge_mode(&self, route: &Route) -> ChallengeMode {
        match &self.visitors {
            Some(visitors) => route.challenge.unwrap_or(visitors.challenge),
            None => ChallengeMode::Never,
        }
    }

    /// Whether `route` has `challenge: always`, by itself or from `visitors`.
    pub fn always_challenges(&self, route: &Route) -> bool {
        self.challenge_mode(route) == ChallengeMode::Always
    }

    /// The routes on which every stranger is challenged, whatever the limits say.
    pub fn always_challenged_routes(&self) -> impl Iterator<Item = &Route> {
        (self.routes.iter()).filter(|route| route.deny().is_none() && self.always_challenges(route))
    }

    /// Notes in `identity` what the request's cookies say. A challenge whose wait is over counts as the
    /// `weir_visitor` cookie that it earns.
    #[inline]
    pub fn read_visitor_cookie(
        &self,
        headers: &HeaderMap,
        secret: &Secret,
        identity: &mut Identity<'_>,
        wall: impl FnOnce() -> Time,
    ) {
        let Some(settings) = &self.visitors else {
            return;
        };
        let wall = wall();
        let earned_by_waiting = || {
            let challenge = Challenge::find(headers, secret, wall)?;
            (wall >= challenge.issued + Challenge::WAIT).then(|| challenge.visitor(true))
        };
        let stored = StoredCookie::find(headers, secret, wall).map(|stored| stored.contents);
        if let Some(cookie) = stored.or_else(earned_by_waiting) {
            let visitor = identity.visitor.get_or_insert_default();
            visitor.cookie = Some(cookie);
            visitor.is_returning = wall >= cookie.issued + settings.returning_after;
        }
    }
}
