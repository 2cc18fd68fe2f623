//! The part of a pipeline that decides how a request is metered: in tokens, by a reported cost, or by a fixed one.

use super::{Disposition, Pipeline};
use crate::policy::llm::{Api, TokenMeter};
use crate::policy::{Amounts, Identity, Llm, Operation, ResponseField, UsageMeter};
use crate::request::{Body, Head, Invalid, Prompt, Request, Target, method_override};
use http::header::UPGRADE;
use std::sync::Arc;

impl<'p> Pipeline<'p> {
    /// The path that the upstream gets.
    fn upstream_path(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Target, Invalid> {
        let vars = self.policy.vars(request, identity, Some(self.found));
        let head = Head {
            target: &vars.upstream_target(self.route),
            ..request.head
        };
        Target::parse(head.path())
    }

    /// The operation that the request calls, if it goes to a language model. Every reading of its
    /// path must call the same one.
    pub(super) fn find_operation(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Option<Operation>, Invalid> {
        let Some((route, llm)) = self
            .routes()
            .find_map(|route| Some((route, route.llm.as_ref()?)))
        else {
            return Ok(None);
        };
        let head = &request.head;
        if head
            .headers
            .get_all(UPGRADE)
            .iter()
            .any(|protocol| protocol != "h2c")
        {
            return Ok(Some(Operation::Refused("a WebSocket")));
        }
        // Google's servers obey an override, and some servers generate for a GET that has a body.
        let may_be_post =
            method_override::has_override(head) || (head.is_upload && head.method != "DELETE");
        let method = if may_be_post { "POST" } else { head.method };
        let target = self.upstream_path(request, identity)?;
        let mut operations = target
            .readings()
            .iter()
            .map(|path| llm.operation(method, path, route.has_exact_paths()));
        let first = operations.next();
        Ok(first.map(|first| {
            if operations.all(|other| other == first) {
                first
            } else {
                Operation::Unknown
            }
        }))
    }

    /// The route's `llm` and the kind of call, if the request is metered in tokens.
    fn metered_call(&self) -> Option<(&'p Arc<Llm>, Api)> {
        match self.operation? {
            Operation::Metered(api) => Some((self.llm()?, api)),
            Operation::Free | Operation::Refused(_) | Operation::Unknown => None,
        }
    }

    /// Whether the body must be read as a prompt.
    pub fn has_prompt(&self) -> bool {
        self.metered_call().is_some()
    }

    /// Runs [`Stage::CheckPrompt`].
    pub fn check_prompt(&self, request: &Request<'_>) -> Result<(), Invalid> {
        let prompt = request.body.and_then(|body| body.prompt.as_deref());
        let Some(((llm, api), prompt)) = self.metered_call().zip(prompt) else {
            return Ok(());
        };
        Body::check_encoding(request.head.headers)?;
        llm.check(api, prompt, &request.head)
    }

    /// Set if the request goes to a language model, in any alias.
    pub fn llm(&self) -> Option<&'p Arc<Llm>> {
        self.routes().find_map(|route| route.llm.as_ref())
    }

    /// Where the response states the request's cost, in any alias.
    pub fn cost_source(&self) -> Option<&'p ResponseField> {
        self.routes().find_map(|route| route.cost.from.as_ref())
    }

    /// The meter that has the request's estimate, and that will work out its bill.
    pub fn meter(&self, request: &Request<'_>, identity: &Identity<'_>) -> UsageMeter {
        if let Some((llm, api)) = self
            .metered_call()
            .filter(|_| self.disposition == Disposition::Ordinary)
            && let Ok(target) = self.upstream_path(request, identity)
            && let Some(path) = target.readings().first()
        {
            let unread = Prompt::default();
            let prompt = request.body.and_then(|body| body.prompt.as_deref());
            let call = llm.call(api, path, prompt.unwrap_or(&unread), self.cost());
            return UsageMeter::of_tokens(TokenMeter::new(llm.clone(), call));
        }
        match self.cost_source() {
            _ if self.operation.is_some() => UsageMeter::fixed(Amounts::default()),
            Some(place) => UsageMeter::of_cost(place, self.cost()),
            None => UsageMeter::fixed(Amounts::costing(self.cost())),
        }
    }

    /// The route's cost or estimate. A preflight does none of the route's work, so it costs as
    /// little as any request.
    pub fn cost(&self) -> u64 {
        let units = self
            .routes()
            .map(|route| route.cost.units)
            .max()
            .unwrap_or(0);
        if self.disposition == Disposition::Preflight {
            units.min(1)
        } else {
            units
        }
    }
}
