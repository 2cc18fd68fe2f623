//! Runs a request's pipeline.
//!
//! One run through the stages is a pass. A pass that stops for a wait or for the body gives back
//! what it took, and the next starts again from the first stage. So a request that is slow, or that
//! waits, keeps nothing from anyone else. The one exception is what its own address has paid.

mod decisions_only;
mod estimate;
mod limit_charges;
mod login_budgets;
mod page_assets;
mod sign_in;
mod upstream_slot;

pub(super) use sign_in::AssumedSignIn;
pub use sign_in::AuthService;

use std::task::{Context, Poll};

use super::api::take_request::TakeOrder;
use super::billing::record_usage::payers;
use super::charges::{Charges, StagePosition};
use super::fair::claims::FairClaims;
use super::identity::identify;
use super::in_flight::{Slot, SlotWait};
use super::login::client::LoginClient;
use super::queue::wait_state::WaitState;
use super::refusal::Stop;
use super::{DecisionInfo, Engine, LoggedRequest, Permit, Refusal};
use crate::boxed_futures::cold_boxed;
use crate::limit::Time;
use crate::policy::{BodyNeed, Limit, Pipeline, Stage, UsageMeter};
use crate::request::{Invalid, Request};

/// A request that has a pipeline, and no decision yet.
pub(super) struct Admission<'e> {
    engine: &'e Engine,
    pipeline: Pipeline<'e>,
    /// Set for a request from a log.
    recorded: Option<Box<LoggedRequest>>,
    /// Set for a request in a test of the policy.
    assumed: Option<Box<AssumedSignIn>>,
    info: Box<DecisionInfo<'e>>,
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
    /// Whether Weir will see neither its body nor its response.
    is_head_only: bool,
    /// Set for a call of the decision API, which names its limits itself.
    order: Option<Box<TakeOrder<'e>>>,
}

/// How a pass ends.
pub(super) enum Pass {
    Admit,
    /// The next pass is due at this time, or when the waiter is woken.
    Wait(Time),
    ReadBody(BodyNeed),
    /// The client has signed in, so the request has a new pipeline. The next pass is due at once, at this time.
    Again(Time),
    Refuse(Refusal),
}

impl<'e> Admission<'e> {
    pub fn new(
        engine: &'e Engine,
        pipeline: Pipeline<'e>,
        mut info: Box<DecisionInfo<'e>>,
        recorded: Option<Box<LoggedRequest>>,
        now: Time,
    ) -> Admission<'e> {
        info.is_llm = pipeline.llm().is_some();
        Admission {
            engine,
            pipeline,
            recorded,
            assumed: None,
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
            is_head_only: false,
            order: None,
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
    pub fn into_permit(mut self: Box<Self>, now: Time) -> Permit<'e> {
        self.start_slot(now);
        self.info.order = self.order.take();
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

    /// Ends the admission of a request that is refused, and counts the refusal in its payer's usage.
    pub async fn end_refused(&mut self, refusal: &Refusal, now: Time) {
        self.end(Some(refusal.status()), now).await;
        if matches!(refusal, Refusal::Limited { .. } | Refusal::OverShare) {
            self.count_refusal(now);
        }
    }

    fn count_refusal(&self, now: Time) {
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

    pub fn into_info(mut self: Box<Self>) -> Box<DecisionInfo<'e>> {
        self.info.order = self.order.take();
        self.info
    }

    async fn run_stages(&mut self, request: &Request<'_>, now: Time) -> Result<Pass, Stop> {
        if self.order.is_some() {
            return cold_boxed(|| self.take_ordered(request, now)).await;
        }
        // The client may have been blocked while its request waited.
        if self.info.was_delayed && identify::is_blocked(self.engine, &self.info.identity, now) {
            return Err(Refusal::Blocked.into());
        }
        if self.is_head_only {
            self.check_head_only(request)?;
        }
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
                    let others = self.draw(&seen, alias.found, limits, is_met, None, now)?;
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
                Stage::SignIn(auth) => {
                    return cold_boxed(|| self.sign_in(request, auth, now)).await;
                }
                Stage::FindFile => {
                    self.info.has_file = cold_boxed(|| self.has_file(request, now)).await;
                    if self.info.has_file {
                        return Ok(Pass::Admit);
                    }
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

    /// Gives the time of the next pass.
    async fn wait_if_it_can(&mut self, request: &Request<'_>, now: Time) -> Result<Time, Refusal> {
        if self.engine.has_fair
            && let Some(next_try) = self.next_fair_try(now)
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

    /// The time of the next pass, for a request that may wait for fair limits outside any queue.
    fn next_fair_try(&mut self, now: Time) -> Option<Time> {
        let is_favoured = self.claims.deserves_wait(&self.info.verdicts, now);
        let next_try = self.wait_state.next_try(&self.info, is_favoured, now);
        // A call of the decision API says by itself how long it waits. A proxy that asks for a decision may
        // give up after a second, and then admit the request.
        if next_try.is_some() || self.order.is_some() || self.is_head_only {
            return next_try;
        }
        let after = self.claims.early_wait(&self.info.verdicts, now)?;
        self.wait_state.next_early_try(after, now)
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

    /// `None` for a line of a log, after which nobody asks, and for the decision API, whose keys are in no request.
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
        (self.recorded.is_none() && self.order.is_none()).then_some(index_writer)
    }
}
