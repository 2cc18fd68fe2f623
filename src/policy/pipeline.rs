//! The stages that one request goes through.
//!
//! This is the only place that knows the pipeline's branches. The engine runs a pipeline, and `explain`
//! and `check` print one, so they cannot disagree. A pipeline depends on no count. It is made from the
//! request's head, and once more if the body could name another method.

use std::sync::Arc;

use http::header::UPGRADE;
use smallvec::{SmallVec, smallvec};

use super::llm::{Api, TokenMeter, unmetered};
use super::route_alias::Aliases;
use super::{
    Amounts, BodyNeed, Challenge, ChallengeMode, Class, Identity, Limit, Llm, Login, LoginGuess,
    Match, MatchContext, Operation, Policy, ResponseField, Route, RouteAlias, StoreKind,
    UsageMeter,
};
use crate::request::{Body, BodyScanner, Head, Invalid, Prompt, Request, Target, method_override};

/// In bytes, where there is no `max_body`.
const MAX_PROMPT: u64 = 32 << 20;

/// What is to be done with one request.
#[derive(Clone)]
pub struct Pipeline<'p> {
    policy: &'p Policy,
    pub route: &'p Route,
    pub found: Match,
    /// The guards of their routes apply too.
    aliases: Option<Arc<Aliases<'p>>>,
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
        pipeline.disposition = pipeline.find_disposition(request, identity);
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

    /// The status of a route that denies the request, or that keeps an alias's path from the upstream by
    /// responding with an error.
    fn denial(&self) -> Option<u16> {
        let mut of_aliases = self.routes().skip(1);
        let own = self.route.deny();
        own.or_else(|| of_aliases.find_map(Route::error_status))
    }

    /// Whether `challenge: always` turns the request away, before any limit.
    pub fn refuses_stranger(&self, request: &Request<'_>, identity: &Identity<'_>) -> bool {
        let is_always = |route| self.policy.challenge_mode(route) == ChallengeMode::Always;
        self.policy.visitors.is_some()
            && self.disposition == Disposition::Ordinary
            && identity.class() == Class::Stranger
            && self.routes().any(is_always)
            && !Challenge::spares(request.target)
    }

    fn find_disposition(&self, request: &Request<'_>, identity: &Identity<'_>) -> Disposition {
        let is_exceeded = |most: &u64| request.head.declared_length() > Some(*most);
        if let Some(status) = self.denial() {
            Disposition::Denied(status)
        } else if let Some(most) = self.max_body().filter(is_exceeded) {
            Disposition::TooLarge(most)
        } else if self.policy.is_preflight(&request.head)
            && self.route_aliases().all(|alias| alias.method.is_none())
        {
            Disposition::Preflight
        } else if self.routes().any(|route| route.require_auth) && !identity.is_authenticated() {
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
    fn find_operation(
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

    /// The stages, cheapest first.
    pub fn stages(&self) -> SmallVec<[Stage<'p>; 4]> {
        match self.disposition {
            Disposition::Denied(status) => return smallvec![Stage::Deny(status)],
            Disposition::TooLarge(most) => return smallvec![Stage::RefuseBody(most)],
            Disposition::Unmetered(kind) => return smallvec![Stage::RefuseCall(kind)],
            Disposition::Unauthenticated | Disposition::Preflight | Disposition::Ordinary => {}
        }
        let routes = &self.policy.routes;
        let mut stages = SmallVec::new();
        for alias in self.route_aliases() {
            stages.push(Stage::Limits(&routes[alias.found.route].head_limits, alias));
        }
        if self.disposition == Disposition::Unauthenticated {
            stages.push(Stage::AskForCredentials);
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
        stages
    }

    fn login_aliases(&self) -> &[RouteAlias<'p>] {
        self.logins.as_deref().unwrap_or_default()
    }

    /// The logins that the request may be an attempt at, once each, with the index of the route.
    pub fn logins(&self) -> impl Iterator<Item = (usize, &'p Login)> {
        let (policy, route_aliases) = (self.policy, self.login_aliases());
        let routes = route_aliases
            .iter()
            .map(|alias| alias.found.route)
            .enumerate();
        routes
            .filter(|&(at, route)| {
                route_aliases[..at]
                    .iter()
                    .all(|other| other.found.route != route)
            })
            .filter_map(|(_, route)| Some((route, policy.routes[route].login.as_ref()?)))
    }

    /// The attempts that the request makes, each with its login and the index of that one's route.
    pub fn guesses(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Vec<(usize, &'p Login, LoginGuess)>, Invalid> {
        let is_overridden = method_override::asked_for(request, &self.policy.methods) != Ok(None);
        let (mut guesses, mut lacks_account) = (Vec::new(), false);
        for (route, login) in self.logins() {
            let route_aliases = self.login_aliases().iter();
            let mut found = route_aliases
                .filter(|alias| alias.found.route == route)
                .map(|alias| {
                    let request = self.view(*alias, request);
                    login.guess(
                        &self.policy.context(&request, identity, alias.found),
                        is_overridden,
                    )
                });
            match found.find_map(Result::transpose) {
                Some(Ok(guess)) => guesses.push((route, login, guess)),
                // A login that takes every request leaves those without its field to the others.
                Some(Err(invalid)) if invalid == Login::no_account() && !login.picks_attempts() => {
                    lacks_account = true;
                }
                Some(Err(invalid)) => return Err(invalid),
                None => {}
            }
        }
        // Basic credentials say nothing of the body, in which a name may be hidden from Weir.
        if lacks_account && guesses.iter().all(|(_, login, _)| login.is_basic()) {
            return Err(Login::no_account());
        }
        Ok(guesses)
    }

    /// What must watch the rest of a body of which only the start is read.
    pub fn scanners(&self, request: &Request<'_>, identity: &Identity<'_>) -> Vec<BodyScanner> {
        let mut scanners = Vec::new();
        for alias in self.login_aliases() {
            let login = self.policy.routes[alias.found.route].login.as_ref();
            let context = self
                .policy
                .context(&self.view(*alias, request), identity, alias.found);
            let login = login.filter(|login| !login.shadow);
            scanners.extend(login.into_iter().flat_map(|login| login.scanners(&context)));
        }
        let headers = request.head.headers;
        scanners.extend(self.awaits_method.then(|| BodyScanner::for_method(headers)));
        scanners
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

    /// Whether a limit in one of the stages is charged under the pipeline's disposition.
    pub fn meets(&self, limit: &Limit) -> bool {
        match self.disposition {
            Disposition::Ordinary => true,
            Disposition::Preflight => limit.is_global() || limit.is_per_address(),
            Disposition::Unauthenticated => limit.is_per_address(),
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
