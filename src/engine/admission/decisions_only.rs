//! The parts of a pass for requests that Weir does not forward: those of `decide` listeners and of the
//! decision API.

use super::{Admission, Pass};
use crate::engine::Refusal;
use crate::engine::api::take_request::TakeOrder;
use crate::engine::charges::StagePosition;
use crate::engine::identity::identify;
use crate::engine::refusal::Stop;
use crate::limit::Time;
use crate::request::{Invalid, Request};

impl<'e> Admission<'e> {
    pub fn for_head_only(mut self) -> Admission<'e> {
        self.is_head_only = true;
        self
    }

    pub fn for_order(mut self, order: TakeOrder<'e>) -> Admission<'e> {
        self.wait_state.own_wait = Some(order.wait);
        self.order = Some(Box::new(order));
        self
    }

    /// Fails if a rule of the request needs more than its head. Such a rule must not be skipped silently.
    pub(super) fn check_head_only(&self, request: &Request<'_>) -> Result<(), Invalid> {
        let of_upstream = || self.slots().map(|_| "`max_in_flight`".to_owned());
        match self
            .pipeline
            .needs_exchange(request, &self.info.identity)
            .or_else(of_upstream)
        {
            Some(rule) => Err(Invalid::new(
                500,
                format!(
                    "{rule} on the route `{}` needs a body or a response, and a `decide` listener sees neither",
                    self.pipeline.route.name
                ),
            )),
            None => Ok(()),
        }
    }

    /// The one stage of a call of the decision API.
    pub(super) async fn take_ordered(
        &mut self,
        request: &Request<'_>,
        now: Time,
    ) -> Result<Pass, Stop> {
        let Some(order) = self.order.clone() else {
            return Ok(Pass::Admit);
        };
        let mut pending = Vec::new();
        for take in &order.takes {
            if identify::is_blocked(self.engine, &take.identity, now)
                || take
                    .ip
                    .is_some_and(|ip| identify::check_address(self.engine, ip, now).is_err())
            {
                return Err(Refusal::Blocked.into());
            }
            // A store takes one charge for each limit at a time.
            if pending.contains(&take.index) {
                self.charges
                    .take(StagePosition::NotLast, request.ip, now)
                    .await?;
                pending.clear();
            }
            pending.push(take.index);
            self.draw(
                request,
                self.pipeline.found,
                &[take.index],
                |_| true,
                Some((take, order.holds)),
                now,
            )?;
        }
        self.charges
            .take(StagePosition::Last, request.ip, now)
            .await?;
        Ok(Pass::Admit)
    }
}
