//! A request that has been admitted, until the head of its response.
//!
//! ```text
//! unsent --sent--> sent --responded--> the holds that the head decides are settled
//!                                        |
//!                                        +--detach--> a `Settlement`, which has the rest
//! ```
//!
//! A permit that is detached before a response ends as a hang-up. That counts against the client only
//! if the upstream may have seen the request.

use http::{HeaderMap, HeaderValue};

use super::billing::record_usage::payers;
use super::billing::settlement::{Metering, Open};
use super::charges::{Charges, Ending};
use super::fair::claims::FairClaims;
use super::holds::OpenHold;
use super::in_flight::Slot;
use super::login::client::LoginClient;
use super::{DecisionInfo, Engine, Settlement};
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::limit::Time;
use crate::policy::{
    Action, Key, Login, LoginResult, Pipeline, Reply, Route, Unit, UpstreamResponse, UsageMeter,
};
use crate::request::{Request, Scheme};

/// Proof that a request was admitted. It owns the request's holds and slots.
pub struct Permit<'e> {
    route: &'e Route,
    info: Box<DecisionInfo<'e>>,
    charges: Charges<'e>,
    slot: Option<Box<Slot>>,
    claims: FairClaims,
    /// The login client for each entry of `info.logins`.
    login_clients: Vec<LoginClient<'e>>,
    /// Measures what the request uses. Its bill moves to `info` once it is final.
    meter: UsageMeter,
    is_detached: bool,
}

impl<'e> Permit<'e> {
    pub(super) fn new(
        pipeline: &Pipeline<'e>,
        info: Box<DecisionInfo<'e>>,
        charges: Charges<'e>,
        slot: Option<Box<Slot>>,
        claims: FairClaims,
        login_clients: Vec<LoginClient<'e>>,
        meter: UsageMeter,
    ) -> Permit<'e> {
        Permit {
            route: pipeline.route,
            info,
            charges,
            slot,
            claims,
            login_clients,
            meter,
            is_detached: false,
        }
    }

    pub fn engine(&self) -> &'e Engine {
        self.charges.engine()
    }

    pub fn route(&self) -> &'e Route {
        self.route
    }

    pub fn info(&self) -> &DecisionInfo<'e> {
        &self.info
    }

    pub fn meter(&self) -> &UsageMeter {
        &self.meter
    }

    /// Whether anything depends on how and when the request ends.
    pub fn is_holding(&self) -> bool {
        self.slot.is_some() || !self.login_clients.is_empty() || self.charges.is_holding()
    }

    /// Whether the request keeps its slots until the response's head, if its client leaves before that. Most
    /// backends work on without a client, so freeing the slots would let more requests run than they allow.
    pub fn outlasts_client(&self) -> bool {
        !self.route.options.cancel && (self.slot.is_some() || self.charges.holds_slot())
    }

    /// Whether the request has a slot under `max_in_flight`.
    pub fn has_slot(&self) -> bool {
        self.slot.is_some()
    }

    /// Whether the request has a slot under `max_in_flight: auto`.
    pub fn has_adaptive_slot(&self) -> bool {
        self.slot.as_ref().is_some_and(|slot| slot.is_adaptive())
    }

    /// Notes that the request's body is still on its way, so that this time is not taken for the backend's.
    pub fn upload_began(&mut self, now: Time) {
        if let Some(slot) = &mut self.slot {
            slot.stop_timing(now);
        }
    }

    /// Notes that the backend has the whole body, after [`Permit::upload_began`].
    pub fn upload_ended(&mut self, now: Time) {
        if let Some(slot) = &mut self.slot {
            slot.restart_timing(now);
        }
    }

    /// Frees the request's slot under `max_in_flight: auto`, while the request goes on.
    pub fn release_adaptive_slot(&mut self, now: Time) {
        if let Some(mut slot) = self.slot.take_if(|slot| slot.is_adaptive()) {
            slot.release(now);
        }
    }

    /// The digest of the request's value for `key`. A request that lacks the key counts by its address.
    pub fn digest_of(&self, key: &Key, request: &Request<'_>) -> Option<u64> {
        let Engine { policy, secret, .. } = self.engine();
        let context = self.info.context(policy, request, self.info.route?);
        let subject = key.subject(&context, &policy.client_ip).ok().flatten();
        let by_address = || policy.address_subject(request.ip);
        Some(subject.unwrap_or_else(by_address).digest(secret))
    }

    /// Whether [`Permit::responded`] must be given the start of the response's body.
    pub fn needs_start(&self) -> bool {
        let mut login_clients = self.login_clients.iter();
        login_clients.any(|login_client| login_client.login.reads_response())
    }

    /// Whether the request must be repeated without its credentials, for [`UpstreamResponse::needed_credentials`].
    pub fn needs_probe(&self, response: &UpstreamResponse<'_>, now: Time) -> bool {
        let mut login_clients = self.login_clients.iter();
        login_clients.any(|login_client| login_client.needs_probe(response, now))
    }

    /// Whether anything is read from the response's body, which must then not be compressed.
    pub fn reads_response(&self) -> bool {
        self.meter.reads_body() || self.needs_start()
    }

    /// Sets the outcome of a login as a log has it. A log lacks the headers and body to judge by.
    pub fn set_login_results(&mut self, judge: impl Fn(&Login) -> LoginResult) {
        for (attempt, login_client) in self.info.logins.iter_mut().zip(&self.login_clients) {
            attempt.result = Some(judge(login_client.login));
        }
    }

    /// Records that the upstream may now have the request, so that a client's hang-up counts from here on.
    pub fn sent(&mut self) {
        self.meter.note_sent();
    }

    /// Settles what the response's head decides. Returns the `Set-Cookie` value by which a client
    /// that has logged in is known.
    pub async fn responded(
        &mut self,
        response: &UpstreamResponse<'_>,
        scheme: Scheme,
        now: Time,
    ) -> Option<HeaderValue> {
        self.info.responded = Some(now);
        if let Some(slot) = &mut self.slot {
            slot.responded(response.status, now);
        }
        self.judge(response, now);
        self.meter.read_head(response);
        if !self.meter.awaits_body() {
            self.close_bill(now);
        }
        if self.charges.is_holding() {
            let (ending, bill) = (self.ending(), self.info.bill.as_ref());
            self.charges.settle_at_head(&ending, bill, now).await;
            self.info.verdicts = self.charges.verdicts();
        }
        if self.login_clients.is_empty() {
            return None;
        }
        cold_boxed(|| self.conclude_logins(response, scheme, now)).await
    }

    /// As [`Permit::responded`], for a response that Weir makes itself. Only its status can matter to a limit.
    pub async fn responded_locally(&mut self, status: u16, scheme: Scheme, now: Time) {
        self.sent();
        let no_headers = HeaderMap::new();
        self.responded(&UpstreamResponse::new(status, &no_headers), scheme, now)
            .await;
    }

    async fn conclude_logins(
        &mut self,
        response: &UpstreamResponse<'_>,
        scheme: Scheme,
        now: Time,
    ) -> Option<HeaderValue> {
        let mut cookie = None;
        for (login_client, attempt) in self.login_clients.iter().zip(&self.info.logins) {
            let result = attempt.result?;
            let has_next_step = login_client.note_tickets(response, result, now).await;
            if result == LoginResult::Success
                && login_client.login.remember.unwrap_or(!has_next_step)
                && login_client.has_proved_password(&self.login_clients, response, now)
            {
                cookie = cookie.or(login_client.make_known(scheme, now).await);
                self.info.proved_account =
                    self.info.proved_account.or(login_client.account_digest());
            }
        }
        cookie
    }

    /// Moves everything that lasts until the response ends into a [`Settlement`]. The permit keeps only its
    /// decision info.
    pub fn detach(&mut self, now: Time) -> Settlement {
        let was_detached = std::mem::replace(&mut self.is_detached, true);
        // A client that hangs up on a login may already have seen the result, so the attempt counts as a
        // failure.
        for attempt in &mut self.info.logins {
            if self.meter.is_sent() {
                attempt.result.get_or_insert(LoginResult::Failure);
            }
        }
        if !was_detached && self.info.bill.is_none() && !self.meter.awaits_body() {
            self.close_bill(now);
        }
        let is_metering = !was_detached && self.info.bill.is_none();
        let has_more = is_metering || self.slot.is_some() || self.charges.is_holding();
        Settlement {
            open: has_more.then(|| self.take_open(is_metering)),
            bill: self.info.bill.take(),
        }
    }

    /// Takes out what a call of the decision API holds, so that it outlasts the call.
    pub(super) fn take_holds(&mut self) -> (Vec<OpenHold>, FairClaims) {
        (
            self.charges.take_holds(&self.ending()),
            std::mem::take(&mut self.claims),
        )
    }

    /// Ends the request, and leaves its bill in the decision info.
    pub async fn finish(&mut self, now: Time) {
        let mut settlement = self.detach(now);
        settlement.finish(now).await;
        self.note_end(&mut settlement);
    }

    /// Takes back the bill of a settlement that is finished.
    pub fn note_end(&mut self, settlement: &mut Settlement) {
        self.info.bill = settlement.bill.take();
    }

    fn take_open(&mut self, is_metering: bool) -> Box<Open> {
        let engine = self.engine();
        let holds = self.charges.take_holds(&self.ending());
        let metering = is_metering.then(|| Metering {
            meter: std::mem::take(&mut self.meter),
            payers: payers(&self.info.identity).map(|name| name.map(str::to_owned)),
            route: self.route.name.clone(),
        });
        Box::new(Open {
            state: engine.state.clone(),
            redis: engine.redis.clone(),
            holds,
            slot: self.slot.take(),
            claims: std::mem::take(&mut self.claims),
            metering,
        })
    }

    /// Makes the meter's bill final, and adds it to the client's usage.
    fn close_bill(&mut self, now: Time) {
        let (engine, bill) = (self.engine(), self.meter.bill());
        // A client is not billed for asking about its usage.
        if !matches!(self.route.action, Action::Reply(Reply::Usage)) {
            let payers = payers(&self.info.identity);
            engine
                .state
                .count_bill(payers, &self.route.name, &bill, now);
        }
        if self.meter.is_variable() {
            let unit = |index: usize| {
                Some(engine.policy.limits[index].unit).filter(|unit| *unit != Unit::Requests)
            };
            self.claims
                .settled(|index| Some(unit(index)?.of(bill.amounts)), now);
        }
        self.info.bill = Some(bill);
    }

    /// Judges each login attempt that has no result yet.
    fn judge(&mut self, response: &UpstreamResponse<'_>, now: Time) {
        for (attempt, login_client) in self.info.logins.iter_mut().zip(&self.login_clients) {
            attempt.result = match self.meter.is_sent() {
                true => attempt
                    .result
                    .or_else(|| Some(login_client.judge(response, now))),
                false => Some(LoginResult::Ignored),
            };
        }
    }

    fn ending(&self) -> Ending {
        let mut failed_budgets = Vec::new();
        for (attempt, login_client) in self.info.logins.iter().zip(&self.login_clients) {
            if attempt.result == Some(LoginResult::Failure) {
                failed_budgets.extend(&login_client.login.budgets);
            }
        }
        Ending {
            status: self.meter.status(),
            was_sent: self.meter.is_sent(),
            failed_budgets,
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        if !self.is_detached {
            // Weir itself has cut the request off, as at the end of a drain.
            self.meter.note_upstream_failure();
            drop(self.detach(clock::now()));
        }
    }
}
