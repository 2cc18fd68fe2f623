//! One request's way through the pipeline.

use std::borrow::Cow;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use smallvec::SmallVec;

use super::Engine;
use super::queue::Waiter;
use super::shedding::Slot;
use super::stage::{Note, Stop};
use crate::limit::Time;
use crate::policy::{
    Attempt, BodyNeed, Context, Identity, Judgement, Kind, Limit, Match, Route, Subject, Value,
};
use crate::request::{Invalid, Request};
use crate::store::{Block, Blocked, Charge};

/// What to do next with a request.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Forward it. The admission is now its permit, and must be told of the answer.
    Forward,
    Refuse(Refusal),
    /// Step again at this time, or sooner if [`Admission::poll_woken`] is ready.
    Wait(Time),
    /// Read the body, and step again with it.
    NeedBody(BodyNeed),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// [`Admission::verdicts`] says by which limits. `None` means that no wait will help.
    Limited {
        retry_after: Option<Duration>,
    },
    Invalid(Invalid),
    NoRoute,
    Denied(u16),
    Blocked,
    Unauthenticated,
    Shed,
    /// A limit with `on_store_error: closed` could not reach Redis.
    StoreDown,
    /// The named cap on this instance is reached.
    Full(&'static str),
}

/// What a log says of a request, in place of credentials and a body.
#[derive(Default)]
pub struct Recorded<'e> {
    pub identity: Identity<'e>,
    pub account: Option<Attempt>,
    pub cost: Option<u64>,
    /// For each limit, whether the log lacks the fields to judge it.
    pub skip: std::sync::Arc<[bool]>,
}

/// Owns whatever the request holds: units, slots and places in queues. Dropping it gives them all
/// back, or spends them if the request was sent.
pub struct Admission<'e> {
    pub(super) engine: &'e Engine,
    pub(super) started: Time,
    pub(super) identity: Identity<'e>,
    pub(super) found: Option<Match>,
    /// From a log. `None` for a live request.
    pub(super) recorded: Option<Box<Recorded<'e>>>,
    pub(super) charges: SmallVec<[Charge<'e>; 4]>,
    /// One for each charge.
    pub(super) notes: SmallVec<[Note; 4]>,
    pub(super) progress: Progress,
    pub(super) waiter: Option<Waiter>,
    pub(super) slot: Option<Slot<'e>>,
    pub(super) login: Option<Box<super::login::Progress>>,
}

#[derive(Default)]
pub(super) struct Progress {
    pub identified: bool,
    /// Per-address limits stay charged whatever happens next.
    pub address_pays: bool,
    pub forwarded: bool,
    /// The upstream may have seen the request.
    pub sent: bool,
    pub delayed: bool,
    pub settled_cost: Option<u64>,
    pub judgement: Option<Judgement>,
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Refusal {
        Refusal::Invalid(invalid)
    }
}

impl Refusal {
    /// For the client. `None` for a refusal by limits, which describe it themselves.
    pub fn detail(&self) -> Option<Cow<'_, str>> {
        Some(match self {
            Refusal::Limited { .. } => return None,
            Refusal::Invalid(invalid) => invalid.detail.as_str().into(),
            Refusal::NoRoute => "no route matches the request".into(),
            Refusal::Denied(_) => "the request is not allowed".into(),
            Refusal::Blocked => "the client is blocked".into(),
            Refusal::Unauthenticated => "the request needs a valid API key or token".into(),
            Refusal::Shed => "the upstream is at capacity".into(),
            Refusal::StoreDown => "limits cannot be checked at the moment".into(),
            Refusal::Full(cap) => format!("the gateway is at its cap on {cap}").into(),
        })
    }

    pub fn status(&self) -> u16 {
        match self {
            Refusal::Limited { .. } => 429,
            Refusal::Invalid(invalid) => invalid.status,
            Refusal::NoRoute => 404,
            Refusal::Denied(status) => *status,
            Refusal::Blocked => 403,
            Refusal::Unauthenticated => 401,
            Refusal::Shed | Refusal::StoreDown | Refusal::Full(_) => 503,
        }
    }
}

impl<'e> Admission<'e> {
    pub fn new(engine: &'e Engine, now: Time) -> Admission<'e> {
        Admission {
            engine,
            started: now,
            identity: Identity::default(),
            found: None,
            recorded: None,
            charges: SmallVec::new(),
            notes: SmallVec::new(),
            progress: Progress::default(),
            waiter: None,
            slot: None,
            login: None,
        }
    }

    pub fn recorded(engine: &'e Engine, recorded: Recorded<'e>, now: Time) -> Admission<'e> {
        let mut admission = Admission::new(engine, now);
        admission.identity = recorded.identity.clone();
        admission.recorded = Some(Box::new(recorded));
        admission
    }

    /// Takes the request as far as it can go at `now`. It waits only for Redis.
    pub async fn step(&mut self, request: &Request<'_>, now: Time) -> Step {
        let stop = match self.run(request, now).await {
            Ok(Step::Forward) => {
                self.commit(|_| true, now);
                (self.progress.forwarded, self.waiter) = (true, None);
                return Step::Forward;
            }
            Ok(step) => return step,
            Err(stop) => stop,
        };
        let refusal = match stop {
            Stop::Refused(refusal) => refusal,
            Stop::Limited => match self.queue_up(now) {
                Ok(until) => {
                    self.give_back(None, now).await;
                    return Step::Wait(until);
                }
                Err(refusal) => refusal,
            },
        };
        self.note_refused(request);
        self.refuse(refusal.status(), now).await;
        Step::Refuse(refusal)
    }

    /// Ends an admission that will not be forwarded, because it is answered with `status`.
    pub async fn refuse(&mut self, status: u16, now: Time) {
        self.waiter = None;
        self.give_back(Some(status), now).await;
    }

    /// Ready when the request's turn may have come.
    pub fn poll_woken(&self, task: &mut TaskContext<'_>) -> Poll<()> {
        self.waiter
            .as_ref()
            .map_or(Poll::Pending, |waiter| waiter.poll_woken(task))
    }

    async fn run(&mut self, request: &Request<'_>, now: Time) -> Result<Step, Stop> {
        let policy = &self.engine.policy;
        if !self.progress.identified {
            self.identify(request, now)?;
        }
        let route = self.route().ok_or(Refusal::NoRoute)?;
        if let Some(status) = route.deny {
            return Err(Refusal::Denied(status).into());
        }
        if policy.is_preflight(&request.head) {
            self.identity = Identity::default();
            self.start_pass();
            self.stages(
                request,
                &route.head_limits,
                Limit::charges_preflights,
                true,
                now,
            )
            .await?;
            return self.occupy().map(|()| Step::Forward);
        }
        if route.require_auth && !self.identity.is_authenticated() {
            self.start_pass();
            self.stages(
                request,
                &route.head_limits,
                Limit::is_per_address,
                false,
                now,
            )
            .await?;
            self.charge_address(now);
            return Err(Refusal::Unauthenticated.into());
        }

        let context = self.context(request).ok_or(Refusal::NoRoute)?;
        let login = route
            .login
            .as_ref()
            .filter(|login| login.scope.may_cover(&context));
        let need = policy
            .body_need(route, &context)
            .filter(|_| self.recorded.is_none());
        let reads_body = need.is_some();
        self.start_pass();
        self.stages(
            request,
            &route.head_limits,
            |_| true,
            !reads_body && login.is_none(),
            now,
        )
        .await?;
        if let Some(need) = need.filter(|_| request.body.is_none()) {
            // A client that is slow with its body must occupy no allowance but its own address's.
            // The others are taken again when the body is here.
            self.charge_address(now);
            self.give_back_unpaid(now).await;
            self.waiter = None;
            return Ok(Step::NeedBody(need));
        }
        if reads_body {
            Box::pin(self.stages(request, &route.body_limits, |_| true, login.is_none(), now))
                .await?;
        }
        if let Some(login) = login {
            Box::pin(self.login_stage(request, login, now)).await?;
        }
        self.occupy().map(|()| Step::Forward)
    }

    /// Finds who sent the request and its route, and turns away clients that are blocked.
    fn identify(&mut self, request: &Request<'_>, now: Time) -> Result<(), Stop> {
        let policy = &self.engine.policy;
        let blocks = &self.engine.state.memory.blocks;
        let any_blocks = !blocks.is_empty();
        self.progress.identified = true;
        if any_blocks && blocks.find_address(request.ip, now).is_some() {
            return Err(Refusal::Blocked.into());
        }
        if self.recorded.is_none() {
            if let Some(keys) = &policy.api_keys {
                self.identity.key = keys.find(request)?;
            }
            if let Some(jwt) = &policy.jwt {
                self.identity.claims = self.read_token(request, jwt, now)?;
            }
        }
        self.found = policy.route(request, &self.identity)?;
        let names = [
            (Kind::ApiKey, self.identity.api_key()),
            (Kind::Tenant, self.identity.tenant()),
            (Kind::User, self.identity.user()),
        ];
        let blocked = |(kind, name): (Kind, Option<&str>)| {
            name.and_then(|name| self.engine.block_on(kind, name, now))
                .is_some()
        };
        if any_blocks && names.into_iter().any(blocked) {
            Err(Refusal::Blocked.into())
        } else {
            Ok(())
        }
    }

    /// Takes a place among the upstream's requests in flight, unless the request has one.
    pub(super) fn occupy(&mut self) -> Result<(), Stop> {
        if let Some(gate) = self
            .found
            .and_then(|found| self.engine.gates[found.route].as_ref())
            && self.slot.is_none()
        {
            self.slot = Some(gate.enter().ok_or(Refusal::Shed)?);
        }
        Ok(())
    }

    pub(super) fn context<'a>(&'a self, request: &Request<'a>) -> Option<Context<'a>> {
        let context = self
            .engine
            .policy
            .context(request, &self.identity, self.found?);
        Some(Context {
            attempt: self.attempt(),
            ..context
        })
    }

    pub fn engine(&self) -> &'e Engine {
        self.engine
    }

    pub fn route_index(&self) -> Option<usize> {
        self.found.map(|found| found.route)
    }

    pub fn route(&self) -> Option<&'e Route> {
        Some(&self.engine.policy.routes[self.route_index()?])
    }

    pub fn identity(&self) -> &Identity<'e> {
        &self.identity
    }

    /// Whether the request has had to wait.
    pub fn was_delayed(&self) -> bool {
        self.progress.delayed
    }

    /// Whose allowance the request draws on in the limit at `index`.
    pub fn subject<'a>(&'a self, request: &Request<'a>, index: usize) -> Option<Subject<'a>> {
        Some(
            self.engine
                .policy
                .draw(index, &self.context(request)?)
                .ok()??
                .subject,
        )
    }
}

impl Engine {
    pub(super) fn digest(&self, kind: Kind, name: &[u8]) -> u64 {
        Subject::of(Value::Text(kind, name.into())).digest(&self.secret)
    }

    pub(super) fn block_on(&self, kind: Kind, name: &str, now: Time) -> Option<Block> {
        self.state
            .memory
            .blocks
            .find(Blocked::Subject(self.digest(kind, name.as_bytes())), now)
    }
}
