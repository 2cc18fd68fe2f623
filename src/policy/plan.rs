//! The stages that one request goes through.
//!
//! This is the only place that knows the pipeline's branches. The engine runs a plan, and `explain`
//! and `check` print one, so they cannot disagree. A plan depends on the request's head alone, and
//! on no count.

use smallvec::{SmallVec, smallvec};

use super::{Context, Identity, Limit, Login, Match, Placement, Policy, Route};
use crate::request::{Invalid, Request};

/// What is to be done with one request.
#[derive(Clone, Copy)]
pub struct Plan<'p> {
    pub route: &'p Route,
    pub found: Match,
    /// The route whose path the request has once it is rewritten. Its guards apply too.
    pub onward: Option<&'p Route>,
    pub treatment: Treatment,
    body: Option<BodyNeed>,
    /// Set if the request may be an attempt. Only its body can say for sure.
    login: Option<&'p Login>,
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
    /// Charge, all or nothing, those of these limits that the plan [meets](Plan::meets).
    Limits(&'p [usize]),
    /// The same for limits of the [onward](Plan::onward) route, but for those that the request's own
    /// route has.
    OnwardLimits(&'p [usize]),
    /// Have the whole body before going on.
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

/// How much a decision depends on the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyNeed {
    /// Nothing looks at it, but `buffer_body` has it received before any slot is taken.
    Unread,
    /// Only shadow limits want it, so a body that Weir cannot read is forwarded all the same.
    IfReadable,
    Required,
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
        let route = &self.routes[found.route];
        let onward = self.onward(request, identity, found)?;
        let routes = || [route].into_iter().chain(onward);
        let is_exceeded = |most: &u64| request.head.declared_length() > Some(*most);
        let treatment = if let Some(status) = routes().find_map(|route| route.deny) {
            Treatment::Denied(status)
        } else if let Some(most) = route.handling.max_body.filter(is_exceeded) {
            Treatment::TooLarge(most)
        } else if self.is_preflight(&request.head) {
            Treatment::Preflight
        } else if routes().any(|route| route.require_auth) && !identity.is_authenticated() {
            Treatment::Unauthenticated
        } else {
            Treatment::Ordinary
        };
        let mut plan = Plan {
            route,
            found,
            onward,
            treatment,
            body: None,
            login: None,
        };
        if treatment == Treatment::Ordinary {
            let context = self.context(request, identity, found);
            let is_buffered = route.handling.buffer_body && request.head.is_upload;
            let read = routes()
                .filter_map(|route| self.body_need(route, &context))
                .max();
            plan.body = read.or(is_buffered.then_some(BodyNeed::Unread));
            let mut logins = routes().filter_map(|route| route.login.as_ref());
            plan.login = logins.find(|login| login.scope.may_cover(&context));
        }
        Ok(Some(plan))
    }

    /// The plan for a request that meets every limit of the route at `index`.
    pub fn longest_plan(&self, index: usize) -> Plan<'_> {
        let route = &self.routes[index];
        Plan {
            route,
            found: Match {
                route: index,
                reading: 0,
            },
            onward: None,
            treatment: route.deny.map_or(Treatment::Ordinary, Treatment::Denied),
            body: Some(BodyNeed::Required),
            login: route.login.as_ref(),
        }
    }

    /// `None` unless the route's limits or login may need this request's body.
    fn body_need(&self, route: &Route, context: &Context<'_>) -> Option<BodyNeed> {
        let login = route.login.iter().filter(|login| login.reads_body());
        let login = login.map(|login| (&login.scope, login.shadow));
        let limits = route.body_limits.iter().map(|&index| &self.limits[index]);
        let limits = limits.map(|limit| (&limit.scope, limit.shadow));
        login
            .chain(limits)
            .filter(|(scope, _)| scope.may_cover(context))
            .map(|(_, shadow)| {
                if shadow {
                    BodyNeed::IfReadable
                } else {
                    BodyNeed::Required
                }
            })
            .max()
    }
}

impl<'p> Plan<'p> {
    /// The stages, cheapest first.
    pub fn stages(&self) -> SmallVec<[Stage<'p>; 4]> {
        let mut stages = smallvec![Stage::Limits(&self.route.head_limits)];
        if let Some(onward) = self.onward {
            stages.push(Stage::OnwardLimits(&onward.head_limits));
        }
        match self.treatment {
            Treatment::Denied(status) => return smallvec![Stage::Deny(status)],
            Treatment::TooLarge(most) => return smallvec![Stage::RefuseBody(most)],
            Treatment::Unauthenticated => stages.push(Stage::AskForCredentials),
            Treatment::Preflight | Treatment::Ordinary => {}
        }
        if let Some(need) = self.body {
            stages.push(Stage::ReadBody(need));
        }
        if self.body > Some(BodyNeed::Unread) {
            stages.push(Stage::Limits(&self.route.body_limits));
            if let Some(onward) = self.onward {
                stages.push(Stage::OnwardLimits(&onward.body_limits));
            }
        }
        if let Some(login) = self.login {
            stages.push(Stage::Login(login));
        }
        stages
    }

    /// Those of the onward route's `limits` that the request's own route lacks.
    pub fn further(&self, limits: &[usize]) -> SmallVec<[usize; 4]> {
        let is_own = |index: &usize| {
            self.route.head_limits.contains(index) || self.route.body_limits.contains(index)
        };
        limits
            .iter()
            .copied()
            .filter(|index| !is_own(index))
            .collect()
    }

    /// The route's cost or estimate. A preflight does none of the route's work, so it costs as
    /// little as any request.
    pub fn cost(&self) -> u64 {
        let onward = self.onward.map_or(0, |route| route.cost.units);
        let units = self.route.cost.units.max(onward);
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
    pub fn limits(&self, policy: &Policy) -> Vec<usize> {
        let mut all = Vec::new();
        for stage in self.stages() {
            let mut indexes = match stage {
                Stage::Limits(indexes) => indexes.to_vec(),
                Stage::Login(login) => login.budgets.clone(),
                Stage::OnwardLimits(indexes) => self.further(indexes).to_vec(),
                Stage::ReadBody(_)
                | Stage::AskForCredentials
                | Stage::Deny(_)
                | Stage::RefuseBody(_) => continue,
            };
            indexes.retain(|&index| self.meets(&policy.limits[index]));
            indexes.sort_by_key(|&index| policy.limits[index].placement != Placement::Local);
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
        Plan { body: None, ..self }
    }
}
