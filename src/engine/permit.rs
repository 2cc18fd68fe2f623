//! A request that has been admitted, until it ends.
//!
//! What is still held depends on what the upstream does:
//!
//! ```text
//! Unsent --sent--> Sent --answered--> counts are settled --finish--> slots are freed, and what the
//!                                                                    body reports is settled
//! ```
//!
//! A permit that is finished or dropped before an answer ends as a hang-up. That counts against the
//! client only if the upstream may have seen the request.

use http::{HeaderMap, HeaderValue};

use super::charges::{Charges, Ending};
use super::gates::Slot;
use super::login::Visitor;
use super::stakes::Stakes;
use super::tab::{Tab, payers};
use super::{Findings, Retained};
use crate::clock;
use crate::limit::Time;
use crate::policy::{Amounts, Answer, Gauge, Handout, Judgement, Login, Plan, Reply, Route, Unit};
use crate::request::{Scheme, json};
use crate::seldom::seldom;

/// Leave to forward one request.
pub struct Permit<'e> {
    route: &'e Route,
    cost_source: Option<&'e Handout>,
    findings: Findings<'e>,
    charges: Charges<'e>,
    slot: Option<Slot>,
    stakes: Stakes,
    /// Set for a login attempt.
    visitor: Option<Box<Visitor<'e>>>,
    /// Set until the end, if the answer's body says what was used.
    gauge: Option<Box<Gauge>>,
    delivery: Delivery,
    /// Of the answer, once there is one.
    status: Option<u16>,
    /// Whether it has yet to be added to its client's usage.
    is_uncounted: bool,
}

/// Whether the upstream may have seen the request.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Unsent,
    Sent,
}

impl<'e> Permit<'e> {
    pub(super) fn new(
        plan: &Plan<'e>,
        findings: Findings<'e>,
        charges: Charges<'e>,
        slot: Option<Slot>,
        stakes: Stakes,
        visitor: Option<Box<Visitor<'e>>>,
        gauge: Option<Box<Gauge>>,
    ) -> Permit<'e> {
        // To ask for one's usage is no use.
        let is_uncounted =
            charges.engine().state.usage.is_on() && !matches!(plan.route.reply, Some(Reply::Usage));
        Permit {
            route: plan.route,
            cost_source: plan.cost_source(),
            findings,
            charges,
            slot,
            stakes,
            visitor,
            gauge,
            delivery: Delivery::Unsent,
            status: None,
            is_uncounted,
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
    pub fn needs_start(&self) -> bool {
        self.login().is_some_and(Login::reads_answer)
    }

    /// Whether anything is read from the answer's body, which must then not be compressed.
    pub fn reads_answer(&self) -> bool {
        self.gauge.is_some() || self.needs_start()
    }

    /// Has the answer to a login taken as a log says, which lacks the headers and body to judge by.
    pub fn prejudge(&mut self, judgement: Judgement) {
        self.findings.judgement = Some(judgement);
    }

    /// Has what was used taken as a log says.
    pub fn restate(&mut self, used: Amounts) {
        self.findings.used = Some(used);
    }

    /// Says that the upstream may now have the request, so that a hang-up counts from here on.
    pub fn sent(&mut self) {
        self.delivery = Delivery::Sent;
        if let Some(gauge) = &mut self.gauge {
            gauge.sent();
        }
    }

    /// Settles what the answer's head decides. Returns the `Set-Cookie` value by which a client that
    /// has logged in is known.
    pub async fn answered(
        &mut self,
        answer: &Answer<'_>,
        scheme: Scheme,
        now: Time,
    ) -> Option<HeaderValue> {
        self.status = Some(answer.status);
        self.findings.answered = Some(now);
        self.findings.judgement = self.judge(answer, now);
        if let Some(gauge) = &mut self.gauge {
            gauge.answered(answer);
        }
        if let Some(used) = self
            .findings
            .used
            .or_else(|| self.stated_cost(answer.headers))
        {
            self.note_use(used, now);
        }
        if self.charges.is_holding() {
            self.charges.settle_counts(self.ending(), now).await;
            self.findings.verdicts = self.charges.verdicts();
        }
        let judgement = self.findings.judgement?;
        let visitor = self.visitor.as_ref()?;
        seldom(|| visitor.conclude(answer, judgement, scheme, now)).await
    }

    /// Takes a piece of the answer's body.
    pub fn observe(&mut self, piece: &[u8]) {
        if let Some(gauge) = &mut self.gauge {
            gauge.feed(piece);
        }
    }

    /// Ends the request, and frees its slots. A second call does nothing.
    pub async fn finish(&mut self, now: Time) {
        self.close(now);
        if self.charges.is_holding() {
            self.charges.settle(self.ending(), now).await;
        }
    }

    /// Takes all that awaits the answer's end out of a request that has been answered, which is then
    /// finished as far as the permit goes.
    pub fn retain(&mut self) -> Retained {
        let payers = || payers(&self.findings.identity).map(|name| name.map(str::to_owned));
        let tab = self.gauge.take().map(|gauge| Tab {
            gauge,
            payers: payers(),
        });
        self.is_uncounted &= tab.is_none();
        self.charges.retain(
            self.slot.take(),
            std::mem::take(&mut self.stakes),
            tab,
            self.status.unwrap_or_default(),
        )
    }

    /// The cost in the header that the route's `cost.from` names.
    fn stated_cost(&self, headers: &HeaderMap) -> Option<Amounts> {
        let Some(Handout::Header(name)) = self.cost_source else {
            return None;
        };
        json::count(headers.get(name)?.as_bytes()).map(Amounts::costing)
    }

    fn note_use(&mut self, used: Amounts, now: Time) {
        self.findings.used = Some(used);
        let limits = &self.charges.engine().policy.limits;
        let spent = |index: usize| {
            Some(limits[index].unit)
                .filter(|unit| *unit != Unit::Requests)
                .map(|unit| unit.of(used))
        };
        self.stakes.settled(spent, now);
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

    fn close(&mut self, now: Time) {
        if let Some(gauge) = self.gauge.take() {
            self.note_use(gauge.read(), now);
        }
        if std::mem::take(&mut self.is_uncounted) {
            let used = self.findings.used.unwrap_or(self.findings.estimate);
            self.charges
                .engine()
                .state
                .count_use(payers(&self.findings.identity), used, now);
        }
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
            used: self.findings.used,
            judgement: self.findings.judgement,
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        if self.charges.is_holding() || self.is_uncounted {
            let now = clock::now();
            self.close(now);
            self.charges.settle_later(self.ending(), now);
        }
    }
}
