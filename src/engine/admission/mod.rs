//! Runs a request's pipeline.
//!
//! One run through the stages is a pass. A pass that stops for a wait or for the body gives back
//! what it took, and the next starts again from the first stage. So a request that is slow, or that
//! waits, keeps nothing from anyone else. The one exception is what its own address has paid.

mod login_budgets;
mod upstream_slot;

use std::task::{Context, Poll};

use super::billing::record_usage::payers;
use super::charges::{Charges, LimitCharge, StagePosition};
use super::fair::claims::{FairClaim, FairClaims, FairMode, FairPool};
use super::fair::page_loads::PageLoads;
use super::in_flight::{Slot, SlotWait};
use super::login::client::LoginClient;
use super::operator::blocks_and_grants::Names;
use super::queue::wait_state::WaitState;
use super::refusal::Stop;
use super::{DecisionInfo, Engine, LoggedRequest, Permit, Refusal};
use crate::cold_boxed::cold_boxed;
use crate::fair_cap::ClientId;
use crate::limit::{Ask, Time};
use crate::policy::{Amounts, BodyNeed, Class, Limit, Match, Pipeline, Stage, Unit, UsageMeter};
use crate::request::{Invalid, Request};

/// A request that has a pipeline, and no decision yet.
pub(super) struct Admission<'e> {
    engine: &'e Engine,
    pipeline: Pipeline<'e>,
    /// Set for a request from a log.
    recorded: Option<Box<LoggedRequest>>,
    info: DecisionInfo<'e>,
    charges: Charges<'e>,
    wait_state: WaitState,
    claims: FairClaims,
    /// Its place among the upstream's requests in flight.
    slot: Option<Box<Slot>>,
    /// Set once it has found no free slot at the upstream.
    slot_wait: Option<SlotWait>,
    /// One for each of `info.logins`, once the request is known to be a login attempt.
    login_clients: Vec<LoginClient<'e>>,
    meter: UsageMeter,
    /// Whether its client is `unlimited` in some limit that it has met.
    is_unlimited: bool,
    /// Whether a pass has begun. Only set where the config has `fair`.
    has_begun: bool,
}

/// How a pass ends.
pub(super) enum Pass {
    Admit,
    /// The next pass is due at this time, or when the waiter is woken.
    Wait(Time),
    ReadBody(BodyNeed),
    Refuse(Refusal),
}

impl<'e> Admission<'e> {
    pub fn new(
        engine: &'e Engine,
        pipeline: Pipeline<'e>,
        mut info: DecisionInfo<'e>,
        recorded: Option<Box<LoggedRequest>>,
        now: Time,
    ) -> Admission<'e> {
        info.is_llm = pipeline.llm().is_some();
        Admission {
            engine,
            pipeline,
            recorded,
            info,
            charges: Charges::new(engine),
            wait_state: WaitState::new(now),
            claims: FairClaims::default(),
            slot: None,
            slot_wait: None,
            login_clients: Vec::new(),
            meter: UsageMeter::default(),
            is_unlimited: false,
            has_begun: false,
        }
    }

    pub fn info(&self) -> &DecisionInfo<'e> {
        &self.info
    }

    pub fn pipeline(&self) -> &Pipeline<'e> {
        &self.pipeline
    }

    /// Ready when the request's turn may have come, at its upstream or in a limit's queue.
    pub fn poll_woken(&self, task: &mut Context<'_>) -> Poll<()> {
        match self.slot_wait.as_ref().and_then(SlotWait::place) {
            Some(place) => place.poll_turn(task),
            None => {
                (self.wait_state.waiter()).map_or(Poll::Pending, |waiter| waiter.poll_woken(task))
            }
        }
    }

    pub fn leave_queues(&mut self) {
        self.wait_state.leave_queues();
    }

    /// Takes the request as far as it can go at `now`. It waits only for Redis.
    pub async fn pass(&mut self, request: &Request<'_>, now: Time) -> Pass {
        if self.engine.has_fair && !std::mem::replace(&mut self.has_begun, true) {
            let (pages, address) = self.page_loads(request);
            self.info.is_follow_up = !request.head.is_page() && pages.take_follow_up(address, now);
        }
        self.charges.start_pass();
        let outcome = self.run_stages(request, now).await;
        self.info.verdicts = self.charges.verdicts();
        self.claims.judged(&self.info.verdicts, now);
        if !matches!(outcome, Ok(Pass::Admit)) {
            self.slot = None;
            self.claims.vacate();
            if let Some(wait) = self
                .slot_wait
                .as_mut()
                .filter(|_| !matches!(outcome, Ok(Pass::Wait(_))))
            {
                wait.leave_queue();
            }
        }
        let refusal = match outcome {
            Ok(Pass::Admit) => {
                if self.engine.has_fair && request.head.is_page() {
                    self.note_page(request, now);
                }
                if let Some(index_writer) = self.index_writer(request, now) {
                    index_writer.admitted();
                    if self.is_unlimited {
                        index_writer.count_unlimited(&self.pipeline);
                    }
                }
                return Pass::Admit;
            }
            Ok(pass) => return pass,
            Err(Stop::Refused(refusal)) => refusal,
            Err(Stop::Limited) => match self.wait_if_it_can(request, now).await {
                Ok(until) => return Pass::Wait(until),
                Err(refusal) => {
                    self.info.shortage = self.claims.shortage(&self.info.verdicts, now);
                    refusal
                }
            },
        };
        if let Some(index_writer) = self.index_writer(request, now) {
            index_writer.refused();
        }
        Pass::Refuse(refusal)
    }

    /// Ends the admission of a request that has passed every stage.
    pub fn into_permit(mut self, now: Time) -> Permit<'e> {
        self.start_slot(now);
        self.charges.commit(now);
        self.claims.admitted(&self.info.verdicts, now);
        Permit::new(
            &self.pipeline,
            self.info,
            self.charges,
            self.slot,
            self.claims,
            self.login_clients,
            self.meter,
        )
    }

    /// Ends the admission of a request that is answered with `status`, or with none since its
    /// client has left.
    pub async fn end(&mut self, status: Option<u16>, now: Time) {
        self.wait_state.leave_queues();
        self.slot_wait = None;
        if self.charges.is_holding() {
            self.charges.settle_unforwarded(status, now).await;
            self.info.verdicts = self.charges.verdicts();
        }
    }

    pub fn count_refusal(&self, now: Time) {
        let state = &self.engine.state;
        if state.usage.is_on() {
            let model = self
                .meter
                .llm_call()
                .map(|call| call.model())
                .filter(|model| !model.is_empty());
            state.count_refusal(
                payers(&self.info.identity),
                &self.pipeline.route.name,
                model,
                now,
            );
        }
    }

    pub fn into_info(self) -> DecisionInfo<'e> {
        self.info
    }

    async fn run_stages(&mut self, request: &Request<'_>, now: Time) -> Result<Pass, Stop> {
        if self.pipeline.awaits_method && request.body.is_some() {
            self.pipeline = self
                .engine
                .policy
                .pipeline(request, &self.info.identity)?
                .ok_or(Refusal::NoRoute)?;
        }
        self.estimate(request);
        let pipeline = self.pipeline.clone();
        let stages = pipeline.stages();
        for (position, stage) in stages.iter().enumerate() {
            match *stage {
                Stage::Limits(limits, alias) => {
                    // A place at the upstream comes first, since units that are spent outright
                    // cannot be given back.
                    let is_last = position + 1 == stages.len() && self.occupy(request, now);
                    let is_met =
                        |limit: &Limit| pipeline.meets(limit) && alias.admits_rule(&limit.scope);
                    let seen = pipeline.view(alias, request);
                    let others = self.draw(&seen, alias.found, limits, is_met, now)?;
                    let stage_position = if is_last && others.is_empty() {
                        StagePosition::Last
                    } else {
                        StagePosition::NotLast
                    };
                    self.charges.take(stage_position, request.ip, now).await?;
                    // A store takes one charge for each limit at a time.
                    for entry in others {
                        self.charges.add(entry);
                        cold_boxed(|| self.charges.take(StagePosition::NotLast, request.ip, now))
                            .await?;
                    }
                }
                Stage::ReadBody(need) => {
                    if let Some(body) = request.body {
                        need.check(body)?;
                        continue;
                    }
                    self.charges.commit_address(now);
                    self.charges.give_back_unpaid(now).await;
                    return Ok(Pass::ReadBody(need));
                }
                Stage::CheckPrompt => pipeline.check_prompt(request)?,
                Stage::RefuseCall(kind) => return Err(Stage::call_refusal(kind).into()),
                Stage::Login(route, _) => {
                    cold_boxed(|| self.take_budgets(request, route, now)).await?
                }
                Stage::AskForCredentials => {
                    self.charges.commit_address(now);
                    return Err(Refusal::Unauthenticated.into());
                }
                Stage::Deny(status) => return Err(Refusal::Denied(status).into()),
                Stage::RefuseBody(most) => return Err(Invalid::too_large(most).into()),
            }
        }
        if !self.occupy(request, now)
            && let Some(deadline) = self.queue_for_slot(request, now)?
        {
            self.info.was_delayed = true;
            self.wait_state.wait_elsewhere(&self.engine.state.queues);
            cold_boxed(|| self.charges.give_back_all(now)).await;
            return Ok(Pass::Wait(deadline));
        }
        Ok(Pass::Admit)
    }

    /// Adds a charge for each of `limits` that is wanted and covers the request. Returns the
    /// further charges of those in which it counts for several subjects.
    fn draw(
        &mut self,
        request: &Request<'_>,
        found: Match,
        limits: &[usize],
        is_wanted: impl Fn(&Limit) -> bool,
        now: Time,
    ) -> Result<Vec<LimitCharge<'e>>, Invalid> {
        let mut others = Vec::new();
        let engine = self.engine;
        let context = self.info.context(&engine.policy, request, found);
        let is_estimate = self.meter.is_variable();
        let account = self
            .info
            .attempt
            .as_ref()
            .map(|attempt| &attempt.spelling[..]);
        let names = Names {
            identity: context.identity,
            account,
            ip: Some(request.ip),
        };
        for &index in limits {
            let limit = &engine.policy.limits[index];
            if !is_wanted(limit) || self.log_lacks(index) || self.charges.has_paid(index) {
                continue;
            }
            let Some(tier) = engine.tier_for(index, names, now) else {
                self.is_unlimited = true;
                continue;
            };
            let Ok(draw) = engine.policy.draw_limited(index, &context)? else {
                continue;
            };
            let quota = &tier.numbers.quota;
            let mut ask = Ask {
                units: limit.unit.of(self.info.estimate),
                patience: self.wait_state.left(limit, now),
                lockout: limit.lockout,
                ..Ask::default()
            };
            // An estimate is no reason to refuse a prompt for ever.
            if self.info.is_llm && is_estimate {
                ask.units = ask.units.min(quota.capacity);
            }
            if quota.is_fixed_window() {
                ask.ends = engine.window_ends(limit, quota, &draw.subject, context.identity, now);
            }
            let subject = draw.subject.digest(&engine.secret);
            if self
                .charges
                .judged()
                .iter()
                .any(|entry| entry.index == index && entry.charge.subject == subject)
            {
                continue;
            }
            let mut entry = LimitCharge::new(engine, index, tier, subject, ask);
            let mut turns = None;
            if let (Some(fair), Some(shares)) = (&limit.fair, &engine.bound[index].shares) {
                let mut member = engine.limit_client((fair, shares), subject, &context, now);
                if self.info.is_follow_up {
                    let (pages, address) = self.page_loads(request);
                    member.follow_ups = Some(pages.used(address));
                }
                let claim = FairClaim::new(
                    FairPool::Limit(index),
                    shares,
                    member,
                    entry.charge.numbers.quota,
                    ask.units,
                );
                let terms = self.claims.claim(claim, FairMode::of(limit), now);
                entry.charge.ask.reserve = terms.reserve;
                entry.margin = terms.margin;
                turns = terms.turns;
            }
            entry.charge.ask.ahead =
                self.wait_state
                    .ahead(&engine.state.queues, limit, entry.charge.cell(), turns, now);
            entry.is_sold = entry.charge.is_long && limit.is_sold(quota, &draw.subject);
            entry.awaits_bill = entry.is_sold || (is_estimate && limit.unit != Unit::Requests);
            entry.awaits_response = limit.awaits_response() || entry.awaits_bill;
            self.charges.add(entry);

            for subject in &draw.others {
                let mut other = entry;
                other.charge.subject = subject.digest(&engine.secret);
                other.charge.ask.ahead = self.wait_state.ahead(
                    &engine.state.queues,
                    limit,
                    other.charge.cell(),
                    None,
                    now,
                );
                others.push(other);
            }
        }
        Ok(others)
    }

    /// Whether the request is from a log that lacks the fields to judge the limit at `index`.
    fn log_lacks(&self, index: usize) -> bool {
        self.recorded
            .as_ref()
            .is_some_and(|recorded| recorded.skip.get(index) == Some(&true))
    }

    /// Works out what the request is taken to use.
    fn estimate(&mut self, request: &Request<'_>) {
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

    /// The pages that are loading, and the request's address among them.
    fn page_loads(&self, request: &Request<'_>) -> (&'e PageLoads, ClientId) {
        let engine = self.engine;
        let address = engine.policy.client_ip.id(request.ip);
        // A page that a stranger was given must not buy a place ahead of the returning visitors. So a request
        // with an old cookie follows only a page that was asked for with the same cookie.
        let has_old_cookie = (self.info.identity.visitor.as_ref())
            .is_some_and(|visitor| matches!(visitor.class(), Class::Returning | Class::Known));
        let with_cookie = self.with_cookie(address).filter(|_| has_old_cookie);
        (&engine.state.page_loads, with_cookie.unwrap_or(address))
    }

    /// Combines `address` with the id of the request's visitor cookie, if it has one.
    fn with_cookie(&self, address: ClientId) -> Option<ClientId> {
        Some(!address ^ self.info.identity.visitor.as_ref()?.cookie?.id)
    }

    /// Notes an admitted page, so that its assets go first.
    fn note_page(&self, request: &Request<'_>, now: Time) {
        let (pages, key) = self.page_loads(request);
        pages.note_page(key, now);
        // A new cookie may become an old one before the assets are asked for.
        let address = self.engine.policy.client_ip.id(request.ip);
        if let Some(with_cookie) = self.with_cookie(address).filter(|_| key == address) {
            pages.note_page(with_cookie, now);
        }
    }

    /// Gives the time of the next pass.
    async fn wait_if_it_can(&mut self, request: &Request<'_>, now: Time) -> Result<Time, Refusal> {
        if self.engine.has_fair
            && let Some(next_try) = self.wait_state.next_try(&self.info, now)
        {
            let address = self.engine.policy.client_ip.id(request.ip);
            let waiter = self.wait_state.wait_unqueued(self.engine, address, now)?;
            self.info.was_delayed = true;
            cold_boxed(|| self.charges.give_back(waiter, now)).await;
            return Ok(next_try);
        }
        let deadline = self.wait_state.deadline_for_all(&self.info.verdicts, now)?;
        cold_boxed(|| self.queue_up(request, deadline, now)).await
    }

    /// Joins the queues of the limits that refuse, and gives back all that the request holds.
    async fn queue_up(
        &mut self,
        request: &Request<'_>,
        deadline: Time,
        now: Time,
    ) -> Result<Time, Refusal> {
        let address = self.engine.policy.client_ip.id(request.ip);
        let (waiter, next_turn) = self.wait_state.join_queues(
            self.engine,
            &self.info.verdicts,
            address,
            &self.claims,
            now,
        )?;
        let until = next_turn.min(deadline);
        self.info.was_delayed = true;
        self.charges.give_back(waiter, now).await;
        Ok(until)
    }

    /// `None` for a line of a log, after which nobody asks.
    fn index_writer<'a>(
        &'a self,
        request: &'a Request<'a>,
        now: Time,
    ) -> Option<super::operator::key_index_writer::IndexWriter<'a, 'e>> {
        let index_writer = super::operator::key_index_writer::IndexWriter {
            engine: self.engine,
            info: &self.info,
            request,
            now,
        };
        self.recorded.is_none().then_some(index_writer)
    }
}
