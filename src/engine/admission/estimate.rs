//! Works out what a request is expected to use, before its limits are charged.

use super::Admission;
use crate::engine::LoggedRequest;
use crate::policy::{Amounts, UsageMeter};
use crate::request::Request;

impl Admission<'_> {
    /// Works out what the request is taken to use.
    pub(super) fn estimate(&mut self, request: &Request<'_>) {
        self.meter = match &self.recorded {
            Some(recorded) => self.recorded_meter(recorded),
            None => self.pipeline.meter(request, &self.info.identity),
        };
        self.info.estimate = self.meter.estimate();
    }

    /// The meter for a request from a log. Its tokens are priced anew, since the config that is being
    /// tried may have other prices.
    #[cold]
    fn recorded_meter(&self, recorded: &LoggedRequest) -> UsageMeter {
        let logged = recorded.cost.map(Amounts::costing);
        let of_route = Amounts::costing(self.pipeline.cost());
        let Some(llm) = self.pipeline.llm() else {
            return match self.pipeline.cost_source() {
                Some(_) => UsageMeter::of_log(of_route, logged),
                None => UsageMeter::fixed(logged.unwrap_or(of_route)),
            };
        };
        if !self.pipeline.has_prompt() {
            return UsageMeter::fixed(Amounts::default());
        }
        let tokens = recorded.tokens.unwrap_or_default();
        let price = llm
            .prices
            .find(recorded.model.as_deref().unwrap_or_default().as_bytes())
            .price;
        let priced = price.map(|price| price.of(&tokens));
        // Without the model's name, the cost in the log is the better figure.
        let cost = priced
            .filter(|_| recorded.model.is_some())
            .or(recorded.cost)
            .or(priced);
        let used = Amounts {
            cost: cost.unwrap_or(of_route.cost),
            input: tokens.input,
            output: tokens.output,
        };
        UsageMeter::of_log(used, Some(used))
    }
}
