//! A valid, immutable set of rules, and what it says about a request: who sent it, which route it
//! takes and which allowances it draws on. Pure.

mod api_key;
mod api_key_sources;
mod auth;
mod bill;
mod body_need;
mod calendar;
mod challenge;
mod condition;
mod crawler;
mod fair;
mod files;
mod geo;
mod glob;
mod identity;
mod jwks;
mod jwt;
mod limit;
mod limit_key;
mod limit_subject;
mod limit_text;
mod llm;
mod login;
mod login_budget;
mod login_proof;
mod match_context;
mod password_hash;
mod path_pattern;
mod path_regex;
mod pipeline;
mod redirect_loop;
mod response_matcher;
mod route;
mod route_alias;
mod route_options;
mod router;
mod secret_key;
mod set_cookie;
mod sign_in;
mod template;
mod template_vars;
mod usage_amounts;
mod usage_meter;
mod visitor_classes;
mod visitor_cookie;

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

pub use api_key::{ApiKey, Numbers};
pub use api_key_sources::{ApiKeys, Credential, Verify};
pub use auth::{Auth, AuthKind, AuthResponse, BasicAuth, ForwardAuth};
pub use bill::{Basis, Bill, ModelUsage, Tokens};
pub use body_need::BodyNeed;
pub use calendar::{BillingDay, Calendar};
pub use challenge::{Challenge, Solution};
pub use condition::{Condition, Scope, Test};
pub use crawler::Crawler;
pub use fair::Fair;
pub use files::Files;
pub use geo::{Geo, GeoFile, parse_asn, parse_country};
pub use glob::Glob;
pub use identity::Identity;
pub use jwks::KeySet;
pub use jwt::{Claims, Jwt, Rejection, Unverified};
pub use limit::{Limit, OnStoreError, Statuses, StoreKind, Tier, Wait};
pub use limit_key::{Key, Missing, Part};
pub use limit_subject::{Kind, Subject, Value, parse_digest, show_digest};
pub use limit_text::{LimitText, describe_duration, describe_numbers};
#[cfg(any(test, feature = "internals"))]
pub use llm::{Api, TokenMeter};
pub use llm::{Llm, Operation, Price, Prices};
pub use login::{EVERYONE, EarlierStep, Login, LoginGuess, LoginResult, MissingAccount};
pub use login_budget::Budget;
pub use login_proof::{DEVICE_COOKIE, Proof};
pub use match_context::{Attempt, MatchContext, MatchedRoute};
pub use password_hash::PasswordHash;
pub use path_pattern::{PathPattern, Prefix};
pub use path_regex::PathRegex;
pub use pipeline::{Disposition, Pipeline, Stage};
pub use response_matcher::{GraphqlAlias, ResponseField, ResponseTest, UpstreamResponse};
pub use route::{Action, Cost, DotDot, Priority, Route};
pub use route_alias::RouteAlias;
pub use route_options::{HeaderEdit, Reply, ReplyBody, RouteOptions};
pub use router::Router;
pub use secret_key::Secret;
pub use set_cookie::own_cookie;
pub use sign_in::SignIn;
pub use template::{OutputContext, Template, TemplateError, Variable};
pub use template_vars::TemplateVars;
pub use usage_amounts::{Amounts, Unit};
pub use usage_meter::UsageMeter;
pub use visitor_classes::{ChallengeMode, Class, Visitor, VisitorCookie, VisitorSettings};
pub use visitor_cookie::{CHALLENGE_COOKIE, StoredCookie, is_visitor_cookie};

use crate::limit::{Algorithm, Ends, Quota, Time, provisional};
use crate::request::{ClientIp, Dots, Fold, Head, Invalid, Request, Source, Target, fold};

/// The name of the route under which the decision API's calls are logged and counted.
pub const API_ROUTE: &str = "decision API";

#[derive(Debug)]
pub struct Policy {
    pub client_ip: ClientIp,
    /// `None` if nothing depends on API keys.
    pub api_keys: Option<Arc<ApiKeys>>,
    pub jwt: Option<Jwt>,
    pub auth: Vec<Auth>,
    /// `None` if nothing depends on the `weir_visitor` cookie.
    pub visitors: Option<VisitorSettings>,
    pub crawlers: Vec<Crawler>,
    pub geo: Geo,
    pub routes: Vec<Route>,
    pub router: Router,
    /// The index of the route that stands for the decision API, if a listener has that.
    pub api_route: Option<usize>,
    /// Every limit and login budget, in the order of [`Limit::order`].
    pub limits: Vec<Limit>,
    /// Origins whose scripts may read a refusal.
    pub cors_origins: Vec<Glob>,
    /// The methods with which a request's method override is compared.
    pub methods: Vec<String>,
}

/// Where a request goes: indexes into the policy's routes and the target's readings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub route: usize,
    pub reading: usize,
}

/// What one limit asks of one request.
#[derive(Debug)]
pub struct Draw<'a> {
    pub subject: Subject<'a>,
    /// Whom else it is charged to, since the request has a cookie of the key's more than once.
    pub others: Vec<Subject<'a>>,
    /// Whether the subject is the client's address, since the request lacks the limit's key.
    pub lacks_key: bool,
}

/// Why a limit asks nothing of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    Unlimited,
    OutOfScope,
    LacksKey,
    /// The limit is in shadow, so it may not refuse a request that it cannot read.
    Unreadable,
}

impl Policy {
    /// The earliest route that matches under any reading of the path that resolves its dot
    /// segments.
    pub fn route(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Option<Match>, Invalid> {
        let found = self.earliest(request, identity, 0..request.target.resolved().len())?;
        match request.target.dots {
            Dots::None => {}
            Dots::Single => self.check_dot(request, identity)?,
            Dots::Double => self.check_dot_dot(request, identity, found)?,
        }
        Ok(found)
    }

    /// A backend that keeps `.` can take another route than one that resolves it only by having it
    /// as a parameter.
    fn check_dot(&self, request: &Request<'_>, identity: &Identity<'_>) -> Result<(), Invalid> {
        for reading in request.target.resolved().len()..request.target.readings().len() {
            let found = self.earliest(request, identity, reading..reading + 1)?;
            if found.is_some_and(|found| self.params(request, found).contains(&&b"."[..])) {
                return Err(Invalid::new(
                    400,
                    "the request's path has a `.` segment where a route has a parameter",
                ));
            }
        }
        Ok(())
    }

    /// A path with `..` passes only if its route allows that, and every reading of it ends up the
    /// same.
    fn check_dot_dot(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        found: Option<Match>,
    ) -> Result<(), Invalid> {
        let Some(found) = found.filter(|found| self.routes[found.route].dot_dot == DotDot::Allow)
        else {
            return Err(Invalid::new(400, "the request's path has a `..` segment"));
        };
        let strays = || {
            Invalid::new(
                400,
                "the request's path has a `..` segment that may lead out of its route",
            )
        };
        let params = self.params(request, found);
        for reading in 0..request.target.readings().len() {
            let other = self.earliest(request, identity, reading..reading + 1)?;
            if other.is_none_or(|other| {
                other.route != found.route || self.params(request, other) != params
            }) {
                return Err(strays());
            }
        }
        if let Some(prefix) = &self.routes[found.route].strip_prefix {
            Target::parse(&Target::strip(request.head.path(), &prefix.clean))
                .map_err(|_| strays())?;
        }
        Ok(())
    }

    fn params<'a>(&'a self, request: &Request<'a>, found: Match) -> Vec<&'a [u8]> {
        self.routes[found.route]
            .matched(&request.target.readings()[found.reading])
            .params()
    }

    /// The earliest route that matches under any of these readings.
    fn earliest(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        readings: Range<usize>,
    ) -> Result<Option<Match>, Invalid> {
        let mut candidates = SmallVec::<[(usize, usize); 8]>::new();
        for reading in readings {
            let path = &request.target.readings()[reading];
            self.router.candidates(&request.head, path, |route| {
                candidates.push((route, reading))
            });
        }
        candidates.sort_unstable();
        let context = MatchContext {
            request: *request,
            identity,
            route: None,
            attempt: None,
        };
        for (route, reading) in candidates {
            let found = Some(Match { route, reading });
            if self.routes[route].accepts(&context, &request.target.readings()[reading])?
                && !self.vars(request, identity, found).is_at_redirect_target()
            {
                return Ok(found);
            }
        }
        Ok(None)
    }

    pub fn context<'a>(
        &'a self,
        request: &Request<'a>,
        identity: &'a Identity<'a>,
        found: Match,
    ) -> MatchContext<'a> {
        let path = &request.target.readings()[found.reading];
        let route = Some(self.routes[found.route].matched(path));
        MatchContext {
            request: *request,
            identity,
            route,
            attempt: None,
        }
    }

    /// What the limit at `index` asks of the request, or why it asks nothing.
    pub fn draw<'a>(
        &self,
        index: usize,
        context: &MatchContext<'a>,
    ) -> Result<Result<Draw<'a>, Skip>, Invalid> {
        if self.limits[index].tiers[self.tier(index, context.identity)]
            .quota
            .is_none()
        {
            return Ok(Err(Skip::Unlimited));
        }
        self.draw_limited(index, context)
    }

    /// As [`Policy::draw`], for a client that has numbers there, whatever its plan says.
    pub fn draw_limited<'a>(
        &self,
        index: usize,
        context: &MatchContext<'a>,
    ) -> Result<Result<Draw<'a>, Skip>, Invalid> {
        match self.draw_strictly(index, context) {
            Err(_) if self.limits[index].shadow => Ok(Err(Skip::Unreadable)),
            drawn => drawn,
        }
    }

    fn draw_strictly<'a>(
        &self,
        index: usize,
        context: &MatchContext<'a>,
    ) -> Result<Result<Draw<'a>, Skip>, Invalid> {
        let limit = &self.limits[index];
        if !limit.scope.covers(context)? {
            return Ok(Err(Skip::OutOfScope));
        }
        let (subject, others) = limit.key.subjects(context, &self.client_ip)?;
        let lacks_key = subject.is_none();
        if lacks_key && limit.missing == Missing::Skip {
            return Ok(Err(Skip::LacksKey));
        }
        let subject = subject.unwrap_or_else(|| self.address_subject(context.request.ip));
        Ok(Ok(Draw {
            subject,
            others,
            lacks_key,
        }))
    }

    /// Where the windows of `subject` end, under these numbers of `limit`. The billing day is asked for
    /// only if the allowance is a month of a key's or of a tenant's.
    pub fn window_ends(
        &self,
        limit: &Limit,
        quota: &Quota,
        subject: &Subject<'_>,
        billing_day: impl FnOnce(&ApiKeys) -> BillingDay,
        wall: Time,
    ) -> Ends {
        let is_billed =
            |value: &Value<'_>| matches!(value, Value::Text(Kind::ApiKey | Kind::Tenant, _));
        let keys = self.api_keys.as_deref();
        let keys =
            keys.filter(|_| quota.algorithm == Algorithm::Month && subject.0.iter().any(is_billed));
        let utc = Calendar::UTC;
        let calendar = limit.calendar.as_ref().unwrap_or(&utc);
        let ends = match keys.map_or(BillingDay::First, billing_day) {
            BillingDay::First if limit.calendar.is_none() => None,
            BillingDay::First => calendar.ends(quota, 1, wall),
            BillingDay::On(day) => calendar.ends(quota, day, wall),
            BillingDay::Unknown => calendar.ends(quota, 1, wall).map(provisional),
        };
        ends.unwrap_or_default()
    }

    /// An account's name as operators' commands know it: folded in every way that a login here folds.
    pub fn account_name(&self, spelling: &[u8]) -> String {
        let logins = self.routes.iter().filter_map(|route| route.login.as_ref());
        logins
            .filter(|login| login.fold != Fold::Name)
            .fold(fold(spelling), |name, login| {
                login.fold.apply(name.as_bytes())
            })
    }

    /// The index of the limit that has this name.
    pub fn limit_index(&self, name: &str) -> Option<usize> {
        self.limits.iter().position(|limit| limit.name == name)
    }

    /// The client at `ip`, as `key: ip` counts it.
    pub fn address_subject<'a>(&self, ip: std::net::IpAddr) -> Subject<'a> {
        Subject::of(Value::Network(self.client_ip.client(ip)))
    }

    /// Which numbers of the limit at `index` govern: the key's own, its plan's, or the limit's.
    pub fn tier(&self, index: usize, identity: &Identity<'_>) -> usize {
        let own = identity
            .listed()
            .and_then(|key| key.own.iter().find(|(limit, _)| *limit == index));
        let planned = || self.limits[index].plans.get(identity.plan()?).copied();
        own.map(|&(_, tier)| tier).or_else(planned).unwrap_or(0)
    }

    /// Whether a plan or a listed key has a window of another length in the limit at `index` than
    /// it had in `old`, where that limit was at `was`.
    pub fn moves_windows(&self, index: usize, old: &Policy, was: usize) -> bool {
        let (new_tiers, old_tiers) = (&self.limits[index].tiers, &old.limits[was].tiers);
        let differ = |new: &Tier, old: &Tier| {
            new.quota
                .zip(old.quota)
                .is_some_and(|(new, old)| new.shape() != old.shape())
        };
        if !new_tiers
            .iter()
            .chain(old_tiers)
            .any(|tier| differ(tier, &new_tiers[0]))
        {
            return false;
        }
        let of_plan = |limit: &'_ Limit, plan| limit.plans.get(plan).copied().unwrap_or(0);
        let plans = self.limits[index]
            .plans
            .keys()
            .chain(old.limits[was].plans.keys());
        let by_plan = plans.map(|plan| {
            (
                of_plan(&self.limits[index], plan),
                of_plan(&old.limits[was], plan),
            )
        });
        let by_key = self
            .api_keys
            .iter()
            .flat_map(|list| &list.keys)
            .filter_map(|key| {
                let before = Identity {
                    key: old.api_keys.as_ref()?.by_id(&key.id),
                    ..Identity::default()
                };
                let now = Identity {
                    key: Credential::Listed(key),
                    ..Identity::default()
                };
                before
                    .listed()
                    .map(|_| (self.tier(index, &now), old.tier(was, &before)))
            });
        by_plan
            .chain(by_key)
            .any(|(new, old)| differ(&new_tiers[new], &old_tiers[old]))
    }

    /// The places in which the request's API key is sought. The SDKs of Google and Azure have headers
    /// of their own, which count on a path that an `llm` route may take.
    pub fn key_places<'k>(&self, keys: &'k ApiKeys, request: &Request<'_>) -> &'k [Source] {
        let has_value = |place: &Source| matches!(place, Source::Header(name) if request.head.header(name).next().is_some());
        let mut is_llm = false;
        if keys.from_on_llm.iter().skip(keys.from.len()).any(has_value) {
            for path in request.target.resolved() {
                self.router.candidates(&request.head, path, |route| {
                    is_llm |= self.routes[route].llm.is_some()
                });
            }
        }
        if is_llm {
            &keys.from_on_llm
        } else {
            &keys.from
        }
    }

    /// Whether the request is a preflight from an allowed origin. A real one cannot have an API key
    /// in a header.
    fn is_preflight(&self, head: &Head<'_>) -> bool {
        let mut places = self.api_keys.iter().flat_map(|keys| &keys.from);
        head.is_preflight()
            && self.allowed_origin(head.headers).is_some()
            && !places.any(
                |place| matches!(place, Source::Header(name) if head.header(name).next().is_some()),
            )
    }

    /// The request's `Origin`, if its scripts may read a refusal.
    pub fn allowed_origin<'a>(
        &self,
        headers: &'a http::HeaderMap,
    ) -> Option<&'a http::HeaderValue> {
        if self.cors_origins.is_empty() {
            return None;
        }
        let origin = headers.get(http::header::ORIGIN)?;
        self.cors_origins
            .iter()
            .any(|allowed| allowed.matches(origin.as_bytes()))
            .then_some(origin)
    }
}
