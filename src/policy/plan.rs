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
}

/// One step of a plan. A request that passes the last is forwarded.
#[derive(Clone, Copy)]
pub enum Stage<'p> {
    /// Charge, all or nothing, those of these limits that the plan [meets](Plan::meets).
    Limits(&'p [usize]),
    /// Have the whole body before going on.
    ReadBody(BodyNeed),
    /// Charge the budgets of a login.
    Login(&'p Login),
    /// Answer 401. The limits by address stay charged.
    AskForCredentials,
    /// Answer with this status.
    Deny(u16),
}

/// How much a decision depends on the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyNeed {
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
        let treatment = if let Some(status) = route.deny {
            Treatment::Denied(status)
        } else if self.is_preflight(&request.head) {
            Treatment::Preflight
        } else if route.require_auth && !identity.is_authenticated() {
            Treatment::Unauthenticated
        } else {
            Treatment::Ordinary
        };
        let mut plan = Plan {
            route,
            found,
            treatment,
            body: None,
            login: None,
        };
        if treatment == Treatment::Ordinary {
            let context = self.context(request, identity, found);
            plan.body = self.body_need(route, &context);
            plan.login = route
                .login
                .as_ref()
                .filter(|login| login.scope.may_cover(&context));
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
        let head = Stage::Limits(&self.route.head_limits);
        match self.treatment {
            Treatment::Denied(status) => smallvec![Stage::Deny(status)],
            Treatment::Unauthenticated => smallvec![head, Stage::AskForCredentials],
            Treatment::Preflight => smallvec![head],
            Treatment::Ordinary => {
                let mut stages = smallvec![head];
                if let Some(need) = self.body {
                    stages.extend([
                        Stage::ReadBody(need),
                        Stage::Limits(&self.route.body_limits),
                    ]);
                }
                if let Some(login) = self.login {
                    stages.push(Stage::Login(login));
                }
                stages
            }
        }
    }

    /// The route's cost or estimate. A preflight does none of the route's work, so it costs as
    /// little as any request.
    pub fn cost(&self) -> u64 {
        match self.treatment {
            Treatment::Preflight => self.route.cost.units.min(1),
            _ => self.route.cost.units,
        }
    }

    /// Whether a limit in one of the stages is charged under this treatment.
    pub fn meets(&self, limit: &Limit) -> bool {
        match self.treatment {
            Treatment::Ordinary => true,
            Treatment::Preflight => limit.is_global() || limit.is_per_address(),
            Treatment::Unauthenticated => limit.is_per_address(),
            Treatment::Denied(_) => false,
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
                Stage::ReadBody(_) | Stage::AskForCredentials | Stage::Deny(_) => continue,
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
