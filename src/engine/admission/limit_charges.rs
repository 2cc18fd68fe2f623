//! Makes the charge that each limit asks of a request.

use super::Admission;
use crate::engine::api::take_request::Take;
use crate::engine::charges::LimitCharge;
use crate::engine::fair::claims::{FairClaim, FairMode, FairPool};
use crate::engine::operator::blocks_and_grants::Names;
use crate::limit::{Ask, Time};
use crate::policy::{Draw, Subject};
use crate::policy::{Limit, Match, Unit};
use crate::request::{Invalid, Request};
use crate::store::Mode;

impl<'e> Admission<'e> {
    /// Adds a charge for each of `limits` that is wanted and covers the request. Returns the
    /// further charges of those in which it counts for several subjects.
    ///
    /// For the decision API, `given` has the client and the units in place of the request, and says whether
    /// they are held.
    pub(super) fn draw(
        &mut self,
        request: &Request<'_>,
        found: Match,
        limits: &[usize],
        is_wanted: impl Fn(&Limit) -> bool,
        given: Option<(&Take<'e>, bool)>,
        now: Time,
    ) -> Result<Vec<LimitCharge<'e>>, Invalid> {
        let mut others = Vec::new();
        let engine = self.engine;
        let mut context = self.info.context(&engine.policy, request, found);
        let mut ip = Some(request.ip);
        if let Some((take, _)) = given {
            (context.identity, ip) = (&take.identity, take.ip);
        }
        let is_estimate = self.meter.is_variable();
        let account = self
            .info
            .attempt
            .as_ref()
            .map(|attempt| &attempt.spelling[..]);
        let names = Names {
            identity: context.identity,
            account,
            ip,
        };
        for &index in limits {
            let limit = &engine.policy.limits[index];
            if !is_wanted(limit) || self.log_lacks(index) || self.charges.has_paid(index) {
                continue;
            }
            let Some(tier) = engine.tier_for(index, names, now) else {
                self.is_unlimited = true;
                continue;
            };
            let draw = match given {
                Some((take, _)) => Ok(Draw {
                    subject: Subject(take.subject.0.iter().cloned().collect()),
                    others: Vec::new(),
                    lacks_key: false,
                }),
                None => engine.policy.draw_limited(index, &context)?,
            };
            let Ok(draw) = draw else { continue };
            let quota = &tier.numbers.quota;
            let mut ask = Ask {
                units: given.map_or_else(
                    || limit.unit.of(self.info.estimate),
                    |(take, _)| take.units.max(1),
                ),
                max_wait: self.wait_state.left(limit, now),
                lockout: limit.lockout,
                ..Ask::default()
            };
            // An estimate is no reason to refuse a prompt for ever.
            if self.info.is_llm && is_estimate {
                ask.units = ask.units.min(quota.capacity);
            }
            if quota.is_fixed_window() {
                ask.ends = engine.window_ends(limit, quota, &draw.subject, context.identity, now);
            }
            let subject = draw.subject.digest(&engine.secret);
            if self
                .charges
                .judged()
                .iter()
                .any(|entry| entry.index == index && entry.charge.subject == subject)
            {
                continue;
            }
            let mut entry = LimitCharge::new(engine, index, tier, subject, ask);
            if given.is_some_and(|(take, _)| take.units == 0) {
                (entry.charge.mode, entry.charge.ask.lockout) = (Mode::Peek, None);
                self.charges.add(entry);
                continue;
            }
            let mut turns = None;
            if let (Some(fair), Some(shares)) = (&limit.fair, &engine.bound[index].shares) {
                let mut member = engine.limit_client((fair, shares), subject, &context, now);
                if self.info.is_follow_up {
                    let (pages, address) = self.page_loads(request);
                    member.follow_ups = Some(pages.used(address));
                }
                let claim = FairClaim::new(
                    FairPool::Limit(index),
                    shares,
                    member,
                    entry.charge.numbers.quota,
                    ask.units,
                );
                let terms = self.claims.claim(claim, FairMode::of(limit), now);
                entry.charge.ask.reserve = terms.reserve;
                entry.margin = terms.margin;
                turns = terms.turns;
            }
            entry.charge.ask.ahead =
                self.wait_state
                    .ahead(&engine.state.queues, limit, entry.charge.cell(), turns, now);
            entry.is_sold = entry.charge.is_long && limit.is_sold(quota, &draw.subject);
            entry.awaits_bill = entry.is_sold || (is_estimate && limit.unit != Unit::Requests);
            entry.awaits_response = limit.awaits_response() || entry.awaits_bill;
            if let Some((_, holds)) = given {
                (entry.awaits_bill, entry.awaits_response) = (false, holds);
            }
            self.charges.add(entry);

            for subject in &draw.others {
                let mut other = entry;
                other.charge.subject = subject.digest(&engine.secret);
                other.charge.ask.ahead = self.wait_state.ahead(
                    &engine.state.queues,
                    limit,
                    other.charge.cell(),
                    None,
                    now,
                );
                others.push(other);
            }
        }
        Ok(others)
    }

    /// Whether the request is from a log that lacks the fields to judge the limit at `index`.
    fn log_lacks(&self, index: usize) -> bool {
        self.recorded
            .as_ref()
            .is_some_and(|recorded| recorded.skip.get(index) == Some(&true))
    }
}
