//! A request that has been admitted, until it ends.
//!
//! What is still held depends on what the upstream does:
//!
//! ```text
//! Unsent --sent--> Sent --answered--> counts are settled --finish--> slots are freed
//! ```
//!
//! A permit that is finished or dropped before an answer ends as a hang-up. That counts against the
//! client only if the upstream may have seen the request.

use http::{HeaderMap, HeaderValue};

use super::charges::{Charges, Ending};
use super::gates::Slot;
use super::login::Visitor;
use super::stakes::Stakes;
use super::{Findings, Retained};
use crate::clock;
use crate::limit::{MAX_COUNT, Time};
use crate::policy::{Answer, Judgement, Login, Route};
use crate::request::Scheme;

/// Leave to forward one request.
pub struct Permit<'e> {
    route: &'e Route,
    findings: Findings<'e>,
    charges: Charges<'e>,
    slot: Option<Slot>,
    stakes: Stakes,
    /// Set for a login attempt.
    visitor: Option<Box<Visitor<'e>>>,
    delivery: Delivery,
    /// Of the answer, once there is one.
    status: Option<u16>,
}

/// Whether the upstream may have seen the request.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Unsent,
    Sent,
}

impl<'e> Permit<'e> {
    pub(super) fn new(
        route: &'e Route,
        findings: Findings<'e>,
        charges: Charges<'e>,
        slot: Option<Slot>,
        stakes: Stakes,
        visitor: Option<Box<Visitor<'e>>>,
    ) -> Permit<'e> {
        Permit {
            route,
            findings,
            charges,
            slot,
            stakes,
            visitor,
            delivery: Delivery::Unsent,
            status: None,
        }
    }

    pub fn route(&self) -> &'e Route {
        self.route
    }

    pub fn findings(&self) -> &Findings<'e> {
        &self.findings
    }

    /// That of the answer, once [`Permit::answered`] has been told of one.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// Whether anything depends on how and when the request ends.
    pub fn is_holding(&self) -> bool {
        self.slot.is_some() || self.visitor.is_some() || self.charges.is_holding()
    }

    /// Set if the request is an attempt at it.
    pub fn login(&self) -> Option<&'e Login> {
        Some(self.visitor.as_ref()?.login)
    }

    /// Whether [`Permit::answered`] must be given the start of the answer's body.
    pub fn reads_answer(&self) -> bool {
        self.login().is_some_and(Login::reads_answer)
    }

    /// Has the answer to a login taken as a log says, which lacks the headers and body to judge by.
    pub fn prejudge(&mut self, judgement: Judgement) {
        self.findings.judgement = Some(judgement);
    }

    /// Says that the upstream may now have the request, so that a hang-up counts from here on.
    pub fn sent(&mut self) {
        self.delivery = Delivery::Sent;
    }

    /// Settles all but concurrency. Returns the `Set-Cookie` value by which a client that has
    /// logged in is known.
    pub async fn answered(
        &mut self,
        answer: &Answer<'_>,
        scheme: Scheme,
        now: Time,
    ) -> Option<HeaderValue> {
        self.status = Some(answer.status);
        self.findings.answered = Some(now);
        self.findings.settled_cost = self.stated_cost(answer.headers);
        self.findings.judgement = self.judge(answer, now);
        if let Some(cost) = self.findings.settled_cost {
            self.stakes.settled(&self.findings.verdicts, cost, now);
        }
        if self.charges.is_holding() {
            self.charges.settle_counts(self.ending(), now).await;
            self.findings.verdicts = self.charges.verdicts();
        }
        let judgement = self.findings.judgement?;
        Box::pin(
            self.visitor
                .as_ref()?
                .conclude(answer, judgement, scheme, now),
        )
        .await
    }

    /// Ends the request, and frees its slots. A second call does nothing.
    pub async fn finish(&mut self, now: Time) {
        self.close();
        self.charges.settle(self.ending(), now).await;
    }

    /// Takes its slots out of a request that has been answered, which is then finished as far as
    /// the permit goes.
    pub fn retain(&mut self) -> Retained {
        self.charges
            .retain(self.slot.take(), std::mem::take(&mut self.stakes))
    }

    /// The cost in the header that the route's `cost.from` names, rounded up.
    fn stated_cost(&self, headers: &HeaderMap) -> Option<u64> {
        let value = headers.get(self.route.cost.from.as_ref()?)?;
        let cost: f64 = value.to_str().ok()?.trim().parse().ok()?;
        let is_sane = cost.is_finite() && cost >= 0.0;
        is_sane.then(|| (cost.ceil() as u64).min(MAX_COUNT))
    }

    /// `None` unless the request is a login attempt.
    fn judge(&self, answer: &Answer<'_>, now: Time) -> Option<Judgement> {
        let visitor = self.visitor.as_ref()?;
        if self.delivery == Delivery::Unsent {
            return Some(Judgement::Ignored);
        }
        self.findings
            .judgement
            .or_else(|| Some(visitor.judge(answer, now)))
    }

    fn close(&mut self) {
        self.slot = None;
        self.stakes.vacate();
        // Whoever hangs up on a login may already have seen how it went.
        if self.visitor.is_some() && self.delivery == Delivery::Sent {
            self.findings.judgement.get_or_insert(Judgement::Failure);
        }
    }

    fn ending(&self) -> Ending {
        Ending::Forwarded {
            status: self.status,
            was_sent: self.delivery == Delivery::Sent,
            cost: self.findings.settled_cost,
            judgement: self.findings.judgement,
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        if self.charges.is_holding() {
            self.close();
            self.charges.settle_later(self.ending(), clock::now());
        }
    }
}
