//! The stages that one request goes through.
//!
//! This is the only place that knows the pipeline's branches. The engine runs a plan, and `explain`
//! and `check` print one, so they cannot disagree. A plan depends on no count. It is made from the
//! request's head, and once more if the body could name another method.

use std::sync::Arc;

use http::HeaderMap;
use smallvec::{SmallVec, smallvec};

use super::alias::Aliases;
use super::{
    Amounts, BodyNeed, Context, Gauge, Guess, Guise, Handout, Identity, Limit, Llm, Login, Match,
    Placement, Policy, Route,
};
use crate::request::{Invalid, Lookout, Request};

/// In bytes, where there is no `max_body`.
const MAX_PROMPT: u64 = 32 << 20;

/// What is to be done with one request.
#[derive(Clone, Copy)]
pub struct Plan<'p> {
    policy: &'p Policy,
    pub route: &'p Route,
    pub found: Match,
    /// The guards of their routes apply too.
    aliases: Aliases<'p>,
    pub treatment: Treatment,
    body: Option<BodyNeed>,
    /// Whether it must be made again when the body has come.
    pub awaits_method: bool,
    /// The route whose login the request may be an attempt at. Only its body can say for sure.
    pub login_route: Option<usize>,
}

/// The branch of the pipeline that a request takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Ordinary,
    /// A browser asks leave for a cross-origin request. It has no identity.
    Preflight,
    /// The route has `require_auth`, and the request no identity.
    Unauthenticated,
    /// The route has `deny`, with this status.
    Denied(u16),
    /// The body's stated length is over this `max_body`.
    TooLarge(u64),
}

/// One step of a plan. A request that passes the last is forwarded.
#[derive(Clone, Copy)]
pub enum Stage<'p> {
    /// Charge, all or nothing, those of these limits that the plan [meets](Plan::meets), as they see
    /// the request in this guise. No allowance is charged twice.
    Limits(&'p [usize], Guise<'p>),
    /// Have the body before going on.
    ReadBody(BodyNeed),
    /// Charge the budgets of a login.
    Login(&'p Login),
    /// Answer 401. The limits by address stay charged.
    AskForCredentials,
    /// Answer with this status.
    Deny(u16),
    /// Answer 413, since the body is over so many bytes.
    RefuseBody(u64),
}

impl Policy {
    /// The plan for a request. `None` if no route matches it.
    pub fn plan(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Option<Plan<'_>>, Invalid> {
        let Some(found) = self.route(request, identity)? else {
            return Ok(None);
        };
        let mut plan = Plan {
            aliases: self.aliases(request, identity, found)?,
            ..self.bare_plan(found)
        };
        plan.treatment = plan.treat(request, identity);
        if plan.treatment != Treatment::Ordinary {
            return Ok(Some(plan));
        }

        plan.awaits_method = request.body.is_none() && self.awaits_method(request, identity, found);
        if plan.awaits_method {
            plan.body = Some(BodyNeed::IfReadable);
        } else if plan.is_buffered() && request.head.is_upload {
            plan.body = Some(BodyNeed::Unread);
        }
        for guise in plan.guises() {
            let route = &self.routes[guise.found.route];
            if route.body_limits.is_empty() && route.login.is_none() {
                continue;
            }
            let context = self.context(&guise.of(request), identity, guise.found);
            plan.body = plan.body.max(self.body_need(route, &context));
            if route
                .login
                .as_ref()
                .is_some_and(|login| login.scope.may_cover(&context))
                && plan
                    .login_route
                    .replace(guise.found.route)
                    .is_some_and(|other| other != guise.found.route)
            {
                return Err(Invalid::new(
                    400,
                    "the request could be meant for either of two logins",
                ));
            }
        }
        Ok(Some(plan))
    }

    fn bare_plan(&self, found: Match) -> Plan<'_> {
        Plan {
            policy: self,
            route: &self.routes[found.route],
            found,
            aliases: Aliases::default(),
            treatment: Treatment::Ordinary,
            body: None,
            awaits_method: false,
            login_route: None,
        }
    }

    /// The plan for a request that meets every limit of the route at `index`.
    pub fn longest_plan(&self, index: usize) -> Plan<'_> {
        Plan {
            treatment: self.routes[index]
                .deny
                .map_or(Treatment::Ordinary, Treatment::Denied),
            body: Some(BodyNeed::Required),
            login_route: Some(index),
            ..self.bare_plan(Match {
                route: index,
                reading: 0,
            })
        }
    }

    /// `None` unless the route's limits or login may need this request's body.
    fn body_need(&self, route: &Route, context: &Context<'_>) -> Option<BodyNeed> {
        let login = route
            .login
            .iter()
            .filter(|login| login.scope.may_cover(context));
        let limits = route.body_limits.iter().map(|&index| &self.limits[index]);
        let limits = limits.filter(|limit| limit.reads_body() && limit.scope.may_cover(context));
        let need = |limit: &Limit| {
            if limit.shadow {
                BodyNeed::IfReadable
            } else {
                BodyNeed::Required
            }
        };
        login
            .filter_map(Login::body_need)
            .chain(limits.map(need))
            .max()
    }
}

impl<'p> Plan<'p> {
    /// The request as it was sent, and then its aliases.
    pub fn guises(&self) -> impl Iterator<Item = Guise<'p>> + use<'p> {
        let own = Guise {
            found: self.found,
            method: None,
        };
        [own].into_iter().chain(self.aliases.into_iter().flatten())
    }

    fn routes(&self) -> impl Iterator<Item = &'p Route> + use<'p> {
        let policy = self.policy;
        self.guises()
            .map(move |guise| &policy.routes[guise.found.route])
    }

    fn treat(&self, request: &Request<'_>, identity: &Identity<'_>) -> Treatment {
        let is_exceeded = |most: &u64| request.head.declared_length() > Some(*most);
        if let Some(status) = self.routes().find_map(|route| route.deny) {
            Treatment::Denied(status)
        } else if let Some(most) = self.max_body().filter(is_exceeded) {
            Treatment::TooLarge(most)
        } else if self.policy.is_preflight(&request.head)
            && self.guises().all(|guise| guise.method.is_none())
        {
            Treatment::Preflight
        } else if self.routes().any(|route| route.require_auth) && !identity.is_authenticated() {
            Treatment::Unauthenticated
        } else {
            Treatment::Ordinary
        }
    }

    /// Set if the request goes to a language model, in any guise.
    pub fn llm(&self) -> Option<&'p Arc<Llm>> {
        self.routes().find_map(|route| route.llm.as_ref())
    }

    /// Where the answer states the request's cost, in any guise.
    pub fn cost_source(&self) -> Option<&'p Handout> {
        self.routes().find_map(|route| route.cost.from.as_ref())
    }

    /// Whether the whole body is received before the request is admitted.
    pub fn is_buffered(&self) -> bool {
        self.route.handling.buffer_body || self.llm().is_some()
    }

    pub fn max_body(&self) -> Option<u64> {
        self.route
            .handling
            .max_body
            .or_else(|| self.llm().map(|_| MAX_PROMPT))
    }

    /// What the request is taken to use, and what will read the true figure from its answer's body.
    /// A request that only fetches something uses no tokens.
    pub fn estimate(&self, request: &Request<'_>) -> (Amounts, Option<Box<Gauge>>) {
        let cost = self.cost();
        let is_prompt = request.head.is_upload || request.head.method == "POST";
        match (self.llm(), self.cost_source()) {
            (Some(llm), _) if is_prompt => {
                let estimate = llm.estimate(request, cost);
                (
                    estimate.amounts,
                    Some(Box::new(Gauge::of_tokens(llm.clone(), estimate))),
                )
            }
            (Some(llm), _) if !llm.prices.is_empty() => (Amounts::default(), None),
            (_, Some(Handout::Json(path))) => (
                Amounts::costing(cost),
                Some(Box::new(Gauge::of_cost(path, cost))),
            ),
            _ => (Amounts::costing(cost), None),
        }
    }

    /// The stages, cheapest first.
    pub fn stages(&self) -> SmallVec<[Stage<'p>; 4]> {
        match self.treatment {
            Treatment::Denied(status) => return smallvec![Stage::Deny(status)],
            Treatment::TooLarge(most) => return smallvec![Stage::RefuseBody(most)],
            Treatment::Unauthenticated | Treatment::Preflight | Treatment::Ordinary => {}
        }
        let routes = &self.policy.routes;
        let mut stages = SmallVec::new();
        for guise in self.guises() {
            stages.push(Stage::Limits(&routes[guise.found.route].head_limits, guise));
        }
        if self.treatment == Treatment::Unauthenticated {
            stages.push(Stage::AskForCredentials);
        }
        if let Some(need) = self.body {
            stages.push(Stage::ReadBody(need));
        }
        if self.body > Some(BodyNeed::Unread) || self.llm().is_some() {
            stages.extend(
                self.guises()
                    .map(|guise| Stage::Limits(&routes[guise.found.route].body_limits, guise)),
            );
        }
        if let Some(login) = self.login() {
            stages.push(Stage::Login(login));
        }
        stages
    }

    fn login(&self) -> Option<&'p Login> {
        self.policy.routes[self.login_route?].login.as_ref()
    }

    /// The attempt that the request makes at the login, in any of its guises.
    pub fn guess(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Option<Guess>, Invalid> {
        let is_overridden =
            crate::request::method::asked_for(request, &self.policy.methods) != Ok(None);
        for guise in self
            .guises()
            .filter(|guise| Some(guise.found.route) == self.login_route)
        {
            let context = self
                .policy
                .context(&guise.of(request), identity, guise.found);
            if let Some(guess) = self
                .login()
                .map(|login| login.guess(&context, is_overridden))
                .transpose()?
                .flatten()
            {
                return Ok(Some(guess));
            }
        }
        Ok(None)
    }

    /// What must watch the rest of a body of which only the start is read.
    pub fn lookouts(&self, headers: &HeaderMap) -> Vec<Lookout> {
        let calls = self
            .login()
            .filter(|login| !login.shadow)
            .into_iter()
            .flat_map(Login::graphql);
        let calls = calls.map(|argument| Lookout::for_call(&argument.field, headers));
        calls
            .chain(self.awaits_method.then(|| Lookout::for_method(headers)))
            .collect()
    }

    /// The route's cost or estimate. A preflight does none of the route's work, so it costs as
    /// little as any request.
    pub fn cost(&self) -> u64 {
        let units = self
            .routes()
            .map(|route| route.cost.units)
            .max()
            .unwrap_or(0);
        if self.treatment == Treatment::Preflight {
            units.min(1)
        } else {
            units
        }
    }

    /// Whether a limit in one of the stages is charged under this treatment.
    pub fn meets(&self, limit: &Limit) -> bool {
        match self.treatment {
            Treatment::Ordinary => true,
            Treatment::Preflight => limit.is_global() || limit.is_per_address(),
            Treatment::Unauthenticated => limit.is_per_address(),
            Treatment::Denied(_) | Treatment::TooLarge(_) => false,
        }
    }

    /// The indexes of the limits that it meets, in the order of their charges: in each stage,
    /// memory before Redis.
    pub fn limits(&self) -> Vec<usize> {
        let limits = &self.policy.limits;
        let mut all = Vec::new();
        for stage in self.stages() {
            let mut indexes = match stage {
                Stage::Limits(indexes, _) => indexes.to_vec(),
                Stage::Login(login) => login.budgets.clone(),
                Stage::ReadBody(_)
                | Stage::AskForCredentials
                | Stage::Deny(_)
                | Stage::RefuseBody(_) => continue,
            };
            indexes.retain(|index| self.meets(&limits[*index]) && !all.contains(index));
            indexes.sort_by_key(|&index| limits[index].placement != Placement::Local);
            all.extend(indexes);
        }
        all
    }

    /// Forgets an identity that may play no part in the stages: a preflight's, from a key in its
    /// query.
    pub fn discard_unused(&self, identity: &mut Identity<'_>) {
        if self.treatment == Treatment::Preflight {
            *identity = Identity::default();
        }
    }

    /// For a request from a log, which has no body to read.
    pub fn without_body(self) -> Plan<'p> {
        Plan {
            body: None,
            awaits_method: false,
            ..self
        }
    }
}
