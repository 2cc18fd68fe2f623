//! The stages that one request goes through.
//!
//! This is the only place that knows the pipeline's branches. The engine runs a pipeline, and `explain`
//! and `check` print one, so they cannot disagree. A pipeline depends on no count. It is made from the
//! request's head, and once more if the body could name another method.

mod file_guards;
mod login_attempts;
mod metering;
mod needs_body_or_response;

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::llm::unmetered;
use super::route_alias::Aliases;
use super::{
    BodyNeed, Challenge, Class, Identity, Limit, Login, Match, MatchContext, Operation, Policy,
    Route, RouteAlias, StoreKind,
};
use crate::request::{Invalid, Request};

/// The largest prompt on a route without `max_body`, in bytes.
const MAX_PROMPT: u64 = 32 << 20;

/// What is to be done with one request.
#[derive(Clone)]
pub struct Pipeline<'p> {
    policy: &'p Policy,
    pub route: &'p Route,
    pub found: Match,
    /// The request's aliases. The guards of their routes apply too.
    aliases: Option<Arc<Aliases<'p>>>,
    /// Whether the request's file has another URL, whose route has `challenge: always`.
    is_file_challenged: bool,
    pub disposition: Disposition,
    /// Set on a route to a language model.
    pub operation: Option<Operation>,
    body: Option<BodyNeed>,
    /// Whether it must be made again when the body has come.
    pub awaits_method: bool,
    /// The aliases in which the request may be an attempt at the login of the alias's route. Only its
    /// body can say for sure.
    logins: Option<Arc<[RouteAlias<'p>]>>,
}

/// The branch of the pipeline that a request takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Ordinary,
    /// A browser asks permission for a cross-origin request. It has no identity.
    Preflight,
    /// The route has `require_auth`, and the request no identity.
    Unauthenticated,
    /// The route has the `auth` at this index, and the client has not signed in yet.
    NeedsSignIn(usize),
    /// The route has `deny`, with this status.
    Denied(u16),
    /// The body's stated length is over this `max_body`.
    TooLarge(u64),
    /// The route has `llm`, and the cost of this kind of call cannot be read.
    Unmetered(&'static str),
}

/// One step of a pipeline. A request that passes the last is forwarded.
#[derive(Clone, Copy)]
pub enum Stage<'p> {
    /// Charge, all or nothing, those of these limits that the pipeline [meets](Pipeline::meets), as they see
    /// the request in this alias. No allowance is charged twice.
    Limits(&'p [usize], RouteAlias<'p>),
    /// Have the body before going on.
    ReadBody(BodyNeed),
    /// Refuse a prompt whose response would not tell its cost.
    CheckPrompt,
    /// Charge the budgets of the login of the route at this index.
    Login(usize, &'p Login),
    /// Have the client sign in by the policy's [`Auth`](super::Auth) at this index, and then make the
    /// pipeline again. The limits by address stay charged.
    SignIn(usize),
    /// Look for a file, which would spare the request a slot at its upstream.
    FindFile,
    /// Respond with 401. The limits by address stay charged.
    AskForCredentials,
    /// Respond with this status.
    Deny(u16),
    /// Respond with 413, since the body is over so many bytes.
    RefuseBody(u64),
    /// Respond with 403, since this kind of call cannot be metered.
    RefuseCall(&'static str),
}

impl Stage<'_> {
    /// The error for [`Stage::RefuseCall`].
    pub fn call_refusal(kind: &str) -> Invalid {
        Invalid::new(403, unmetered(kind))
    }
}

impl Policy {
    /// The pipeline for a request. `None` if no route matches it.
    pub fn pipeline(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Option<Pipeline<'_>>, Invalid> {
        let Some(found) = self.route(request, identity)? else {
            return Ok(None);
        };
        let mut pipeline = Pipeline {
            aliases: self.aliases(request, identity, found)?.map(Arc::new),
            ..self.bare_pipeline(found)
        };
        pipeline.operation = pipeline.find_operation(request, identity)?;
        let file_guards = pipeline.file_guards(request, identity)?;
        pipeline.is_file_challenged =
            (file_guards.iter()).any(|route| self.always_challenges(route));
        pipeline.disposition = pipeline.find_disposition(request, identity, &file_guards);
        if pipeline.disposition != Disposition::Ordinary {
            return Ok(Some(pipeline));
        }

        pipeline.awaits_method = request.body.is_none()
            && self.awaits_method(pipeline.aliases.as_deref(), request, identity, found);
        if pipeline.awaits_method {
            pipeline.body = Some(BodyNeed::IfReadable);
        } else if pipeline.is_buffered() && request.head.is_upload {
            pipeline.body = Some(BodyNeed::Unread);
        }
        let (mut need, mut logins) = (pipeline.body, Vec::new());
        for alias in pipeline.route_aliases() {
            let route = &self.routes[alias.found.route];
            if route.body_limits.is_empty() && route.login.is_none() {
                continue;
            }
            let request = pipeline.view(alias, request);
            let context = self.context(&request, identity, alias.found);
            need = need.max(self.body_need(alias, &context, pipeline.operation));
            logins.extend(self.logins_met(alias, &request, identity)?);
        }
        if self.router.has_logins() {
            logins.append(&mut pipeline.script_logins(request, identity)?);
        }
        pipeline.logins = (!logins.is_empty()).then(|| logins.into());
        let of_logins = pipeline.logins().filter_map(|(_, login)| login.body_need());
        pipeline.body = need.max(of_logins.max());
        Ok(Some(pipeline))
    }

    fn bare_pipeline(&self, found: Match) -> Pipeline<'_> {
        Pipeline {
            policy: self,
            route: &self.routes[found.route],
            found,
            aliases: None,
            is_file_challenged: false,
            disposition: Disposition::Ordinary,
            operation: None,
            body: None,
            awaits_method: false,
            logins: None,
        }
    }

    /// The pipeline for a request that meets every limit of the route at `index`.
    pub fn longest_pipeline(&self, index: usize) -> Pipeline<'_> {
        let found = Match {
            route: index,
            reading: 0,
        };
        Pipeline {
            disposition: self.routes[index]
                .deny()
                .map_or(Disposition::Ordinary, Disposition::Denied),
            body: Some(BodyNeed::Required),
            logins: Some([RouteAlias::as_sent(found)].into()),
            ..self.bare_pipeline(found)
        }
    }

    /// `None` unless the limits of the alias's route may need this request's body.
    fn body_need(
        &self,
        alias: RouteAlias<'_>,
        context: &MatchContext<'_>,
        operation: Option<Operation>,
    ) -> Option<BodyNeed> {
        let route = &self.routes[alias.found.route];
        let limits = route.body_limits.iter().map(|&index| &self.limits[index]);
        // A prompt's model is read as the prompt arrives.
        let reads_body = |limit: &Limit| match operation {
            Some(_) => limit.reads_more_than_model(),
            None => limit.reads_body(),
        };
        let limits = limits.filter(|limit| {
            reads_body(limit) && alias.admits_rule(&limit.scope) && limit.scope.may_cover(context)
        });
        let need = |limit: &Limit| {
            if limit.shadow {
                BodyNeed::IfReadable
            } else {
                BodyNeed::Required
            }
        };
        limits.map(need).max()
    }
}

impl<'p> Pipeline<'p> {
    /// The request as it was sent, and then its aliases.
    pub fn route_aliases(&self) -> impl Iterator<Item = RouteAlias<'p>> {
        let aliases = self
            .aliases
            .iter()
            .flat_map(|aliases| &aliases.route_aliases);
        std::iter::once(RouteAlias::as_sent(self.found)).chain(aliases.copied())
    }

    /// The request as `alias` sees it.
    pub fn view<'a>(&'a self, alias: RouteAlias<'p>, request: &Request<'a>) -> Request<'a> {
        match &self.aliases {
            Some(aliases) => aliases.view(alias, request),
            None => *request,
        }
    }

    /// The routes whose rules apply whole.
    fn routes(&self) -> impl Iterator<Item = &'p Route> {
        let policy = self.policy;
        let route_aliases = self.route_aliases().filter(RouteAlias::has_whole_route);
        route_aliases.map(move |alias| &policy.routes[alias.found.route])
    }

    /// Whether `challenge: always` turns the request away, before any limit and any sign-in.
    pub fn refuses_stranger(&self, request: &Request<'_>, identity: &Identity<'_>) -> bool {
        let is_always = |route| self.policy.always_challenges(route);
        self.policy.visitors.is_some()
            && matches!(
                self.disposition,
                Disposition::Ordinary | Disposition::NeedsSignIn(_)
            )
            && identity.class() == Class::Stranger
            && (self.is_file_challenged || self.routes().any(is_always))
            && !Challenge::spares(request.target)
    }

    /// `file_guards` are the routes that guard the request's file under its other URLs.
    fn find_disposition(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        file_guards: &[&'p Route],
    ) -> Disposition {
        let routes = || self.routes().chain(file_guards.iter().copied());
        let is_exceeded = |most: &u64| request.head.declared_length() > Some(*most);
        // A preflight must sign in like any request. Anyone can send one, and many backends respond to OPTIONS
        // as they do to GET.
        let is_preflight = || {
            self.policy.is_preflight(&request.head)
                && identity.sign_in.is_none()
                && self.route_aliases().all(|alias| alias.method.is_none())
        };
        // The route of an alias also denies the request if it responds with an error.
        let denial = || {
            let own = self.route.deny();
            own.or_else(|| routes().skip(1).find_map(Route::error_status))
        };
        if !self.policy.auth.is_empty()
            && let Some(disposition) = sign_in_disposition(routes(), identity)
        {
            disposition
        } else if let Some(status) = denial() {
            Disposition::Denied(status)
        } else if let Some(most) = self.max_body().filter(is_exceeded) {
            Disposition::TooLarge(most)
        } else if is_preflight() {
            Disposition::Preflight
        } else if routes().any(|route| route.require_auth) && !identity.is_authenticated() {
            Disposition::Unauthenticated
        } else {
            match self.operation {
                Some(Operation::Refused(kind)) => Disposition::Unmetered(kind),
                Some(Operation::Unknown) => {
                    Disposition::Unmetered("a call that Weir does not know")
                }
                _ => Disposition::Ordinary,
            }
        }
    }

    /// Whether the whole body is received before the request is admitted.
    pub fn is_buffered(&self) -> bool {
        self.route.options.buffer_body || self.has_prompt()
    }

    pub fn max_body(&self) -> Option<u64> {
        self.route
            .options
            .max_body
            .or_else(|| self.has_prompt().then_some(MAX_PROMPT))
    }

    /// The stages, cheapest first.
    pub fn stages(&self) -> SmallVec<[Stage<'p>; 4]> {
        match self.disposition {
            Disposition::Denied(status) => return smallvec![Stage::Deny(status)],
            Disposition::TooLarge(most) => return smallvec![Stage::RefuseBody(most)],
            Disposition::Unmetered(kind) => return smallvec![Stage::RefuseCall(kind)],
            Disposition::Unauthenticated
            | Disposition::NeedsSignIn(_)
            | Disposition::Preflight
            | Disposition::Ordinary => {}
        }
        let routes = &self.policy.routes;
        let mut stages = SmallVec::new();
        for alias in self.route_aliases() {
            stages.push(Stage::Limits(&routes[alias.found.route].head_limits, alias));
        }
        if self.disposition == Disposition::Unauthenticated {
            stages.push(Stage::AskForCredentials);
        }
        if let Disposition::NeedsSignIn(auth) = self.disposition {
            stages.push(Stage::SignIn(auth));
            return stages;
        }
        if let Some(need) = self.body {
            stages.push(Stage::ReadBody(need));
            stages.extend(self.has_prompt().then_some(Stage::CheckPrompt));
        }
        if self.body > Some(BodyNeed::Unread) || self.llm().is_some() {
            stages.extend(
                self.route_aliases()
                    .map(|alias| Stage::Limits(&routes[alias.found.route].body_limits, alias)),
            );
        }
        if self.logins.is_some() {
            stages.extend(
                self.logins()
                    .map(|(route, login)| Stage::Login(route, login)),
            );
        }
        if self.route.files.is_some() && self.route.upstream().is_some() {
            stages.push(Stage::FindFile);
        }
        stages
    }

    /// Whether a limit in one of the stages is charged under the pipeline's disposition.
    pub fn meets(&self, limit: &Limit) -> bool {
        match self.disposition {
            Disposition::Ordinary => true,
            Disposition::Preflight => limit.is_global() || limit.is_per_address(),
            Disposition::Unauthenticated | Disposition::NeedsSignIn(_) => limit.is_per_address(),
            Disposition::Denied(_) | Disposition::TooLarge(_) | Disposition::Unmetered(_) => false,
        }
    }

    /// The indexes of the limits that it meets, in the order of their charges: in each stage,
    /// memory before Redis.
    pub fn limits(&self) -> Vec<usize> {
        let limits = &self.policy.limits;
        let mut all = Vec::new();
        for stage in self.stages() {
            let mut indexes = match stage {
                Stage::Limits(indexes, alias) => {
                    let admitted = |index: &usize| alias.admits_rule(&limits[*index].scope);
                    indexes.iter().copied().filter(admitted).collect()
                }
                Stage::Login(_, login) => login.budgets.clone(),
                Stage::ReadBody(_)
                | Stage::SignIn(_)
                | Stage::FindFile
                | Stage::AskForCredentials
                | Stage::Deny(_)
                | Stage::CheckPrompt
                | Stage::RefuseCall(_)
                | Stage::RefuseBody(_) => continue,
            };
            indexes.retain(|index| self.meets(&limits[*index]) && !all.contains(index));
            indexes.sort_by_key(|&index| limits[index].placement != StoreKind::Local);
            all.extend(indexes);
        }
        all
    }

    /// Forgets an identity that may play no part in the stages: a preflight's, from a key in its
    /// query.
    pub fn discard_unused(&self, identity: &mut Identity<'_>) {
        if self.disposition == Disposition::Preflight {
            // Where it comes from is no credential, so rules by country or network still apply.
            let mut visitor = identity.visitor.take();
            visitor.iter_mut().for_each(|visitor| visitor.cookie = None);
            *identity = Identity {
                visitor,
                ..Identity::default()
            };
        }
    }

    /// For a request from a log, which has no body to read.
    pub fn without_body(self) -> Pipeline<'p> {
        Pipeline {
            body: None,
            awaits_method: false,
            ..self
        }
    }
}

/// `None` if the client has signed in as all of `routes` ask. It can do so in only one way.
fn sign_in_disposition<'p>(
    routes: impl Iterator<Item = &'p Route>,
    identity: &Identity<'_>,
) -> Option<Disposition> {
    let mut wanted = routes.filter_map(|route| route.auth);
    match &identity.sign_in {
        None => wanted.next().map(Disposition::NeedsSignIn),
        Some(done) => wanted
            .any(|auth| auth != done.auth)
            .then_some(Disposition::Denied(403)),
    }
}
