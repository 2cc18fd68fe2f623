//! A listener with `decide: api`: `POST /v1/take` and `POST /v1/settle`.

use std::time::Duration;

use bytes::Bytes;

use super::admission_loop::{self, Decision};
use super::client_info::Caller;
use super::decision_api_calls::{TakeCall, TakeReply, parse_settlement};
use super::{End, Proxy};
use crate::clock;
use crate::engine::{DecisionInfo, IdLock, Refusal, Refused, SettleError, Take, TakeOrder};
use crate::fair_cap::Cap;
use crate::limit::MAX_COUNT;
use crate::request::{Invalid, Request, Target};
use crate::server::{Downstream, api_access};
use crate::telemetry::Outcome;
use crate::wire::HeaderBuf;

const OPENAPI: &str = include_str!("decision_api.openapi.json");

/// How often a call asks whether another instance has finished the call with the same `id`.
const LOCK_POLL: Duration = Duration::from_millis(100);

impl Proxy {
    /// `listener` is the index of the listener that has received the call.
    pub(super) async fn serve_api(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        listener: usize,
    ) {
        match self.run_call(client, caller, listener).await {
            Ok(Some(body)) => {
                let mut headers = HeaderBuf::default();
                headers.add_spelled("Content-Type", b"application/json");
                client.respond(200, headers, body).await;
            }
            Ok(None) => {}
            Err(refusal) => {
                let policy = &self.engine.policy;
                let info = DecisionInfo {
                    route: policy
                        .api_route
                        .map(|route| policy.longest_pipeline(route).found),
                    ..DecisionInfo::default()
                };
                self.refuse_with(client, caller, &info, refusal).await;
            }
        }
    }

    /// The body of the response. `None` if the caller has left.
    async fn run_call(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        listener: usize,
    ) -> Result<Option<Bytes>, Refusal> {
        client.leave_fast_path()?;
        client.check_framing()?;
        let token = self
            .listeners
            .get(listener)
            .and_then(|listener| listener.token.as_ref());
        api_access::check(
            &client.head(),
            token.map(|token| token.0.as_str()),
            "listen",
        )?;
        let head = client.head();
        match (head.method, head.path()) {
            ("GET", b"/v1/openapi.json") => Ok(Some(OPENAPI.into())),
            ("POST", b"/v1/take") => {
                let call = TakeCall::parse(&client.read_whole().await?)?;
                Ok(self
                    .take_once(client, caller, &call)
                    .await?
                    .map(Bytes::from))
            }
            ("POST", b"/v1/settle") => {
                let (id, units) = parse_settlement(&client.read_whole().await?)?;
                self.engine
                    .settle(id, &units, clock::now())
                    .await
                    .map_err(of_settling)?;
                Ok(Some(r#"{"settled":true}"#.into()))
            }
            (_, b"/v1/take" | b"/v1/settle") => Err(Invalid::new(405, "use POST").into()),
            _ => Err(Invalid::new(404, "the decision API has only /v1/take and /v1/settle").into()),
        }
    }

    /// Runs the call, unless one with its `id` has been allowed.
    async fn take_once(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        call: &TakeCall,
    ) -> Result<Option<String>, Refusal> {
        let engine = &self.engine;
        let Some(id) = &call.id else {
            return Ok(self.take(client, caller, call).await?.as_ref().map(to_json));
        };
        let digest = |text: &str| {
            u128::from_le_bytes(engine.secret.sign(&[b"decision API", text.as_bytes()]))
        };
        let (id, fingerprint) = (digest(id), digest(&call.fingerprint()) as u64);
        let _turn = tokio::select! {
            biased;
            turn = engine.state.api_replies.turns.lock(id) => turn,
            () = client.gone_while_waiting() => return Ok(None),
        };
        let lock = loop {
            match engine.lock_call_id(id).await {
                IdLock::Held(lock) => break Some(lock),
                IdLock::Unshared => break None,
                IdLock::Busy => tokio::select! {
                    () = tokio::time::sleep(LOCK_POLL) => {}
                    () = client.gone_while_waiting() => return Ok(None),
                },
            }
        };
        let taking = self.take_or_repeat(client, caller, call, (id, fingerprint));
        match lock {
            Some(lock) => lock.hold_during(taking).await,
            None => taking.await,
        }
    }

    /// Repeats the reply that is remembered for `id`, or else runs the call. The caller has locked the `id`.
    async fn take_or_repeat(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        call: &TakeCall,
        (id, fingerprint): (u128, u64),
    ) -> Result<Option<String>, Refusal> {
        let engine = &self.engine;
        match engine.remembered_reply(id, clock::now()).await {
            Some(first) if first.call == fingerprint => return Ok(Some(first.body)),
            Some(_) => {
                return Err(Invalid::new(409, "this `id` has been used for another call").into());
            }
            None => {}
        }
        let reply = self.take(client, caller, call).await?;
        if let Some(reply) = reply.as_ref().filter(|reply| reply.allowed) {
            engine
                .remember_reply(id, fingerprint, to_json(reply), clock::now())
                .await;
        }
        Ok(reply.as_ref().map(to_json))
    }

    async fn take(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        call: &TakeCall,
    ) -> Result<Option<TakeReply>, Refusal> {
        let engine = &self.engine;
        let (route, order) = (
            engine.policy.api_route.ok_or(Refusal::NoRoute)?,
            self.order(call)?,
        );
        let target = &Target::parse(client.head().path())?;
        let request = Request {
            head: client.head(),
            ip: caller.ip,
            target,
            body: None,
        };
        let phase = engine
            .take(&request, route, order.clone(), clock::now())
            .await;
        let (_held_up, id) = (client.hold_up(0), engine.policy.client_ip.id(caller.ip));
        let decision = admission_loop::wait_and_read(
            phase,
            self.body_intake(),
            client,
            (caller.ip, id),
            target,
        )
        .await;
        let decided = clock::now();
        match decision {
            Decision::Admitted(mut permit) => {
                let mut reply = reply(permit.info(), None);
                if let Some(span) = call.hold {
                    let id = engine.keep_holds(&mut permit, &order, span, decided).await;
                    reply.hold_id = Some(format!("{id:032x}"));
                }
                permit.finish(decided).await;
                self.record_take(
                    client,
                    caller,
                    &order,
                    End::admitted(&permit, Some(200), decided),
                );
                Ok(Some(reply))
            }
            Decision::Refused(Refused {
                refusal:
                    ref refusal @ Refusal::Limited {
                        retry_after: Some(wait),
                    },
                ref info,
            }) => {
                let end = End {
                    info,
                    outcome: Outcome::Refused,
                    refusal: Some(refusal),
                    status: Some(200),
                    decided,
                };
                self.record_take(client, caller, &order, end);
                Ok(Some(reply(info, Some(wait))))
            }
            Decision::Refused(Refused {
                refusal: Refusal::Limited { .. },
                info,
            }) => {
                let limit = info
                    .verdicts
                    .decisive()
                    .map_or("", |verdict| &verdict.wording.detail);
                Err(Invalid::new(422, format!("these units can never fit: {limit}")).into())
            }
            Decision::Refused(refused) => Err(refused.refusal),
            Decision::Abandoned(info) => {
                let end = End::abandoned(&info, decided);
                self.record_take(client, caller, &order, end);
                Ok(None)
            }
        }
    }

    /// Records a call under the first API key, tenant or user that it names.
    fn record_take(
        &self,
        client: &Downstream,
        caller: &Caller,
        order: &TakeOrder<'_>,
        end: End<'_>,
    ) {
        let mut identities = order.takes.iter().map(|take| &take.identity);
        let named = identities.find(|identity| {
            identity
                .api_key()
                .or(identity.tenant())
                .or(identity.user())
                .is_some()
        });
        let info = &DecisionInfo {
            identity: named.cloned().unwrap_or_default(),
            route: end.info.route,
            verdicts: end.info.verdicts.clone(),
            was_delayed: end.info.was_delayed,
            order: end.info.order.clone(),
            ..DecisionInfo::default()
        };
        self.record(client, caller, End { info, ..end });
    }

    /// Looks up the call's limits and keys, and checks that they can be taken.
    fn order(&self, call: &TakeCall) -> Result<TakeOrder<'_>, Refusal> {
        let engine = &self.engine;
        let mut takes: Vec<Take<'_>> = Vec::new();
        for entry in &call.entries {
            let (name, units) = (&entry.limit, entry.units.unwrap_or(1));
            let take = engine.take_of(name, &entry.key_values()?, units, entry.plan.clone())?;
            let needs_hold = engine.policy.limits[take.index].quota().is_concurrency() && units > 0;
            if units > MAX_COUNT {
                return Err(Invalid::new(422, "these units can never fit any limit").into());
            } else if needs_hold && call.hold.is_none() {
                return Err(Invalid::new(
                    428,
                    format!("`{name}` is a concurrency limit, so the call needs `hold`"),
                )
                .into());
            } else if takes
                .iter()
                .any(|other| other.index == take.index && other.subject.0 == take.subject.0)
            {
                return Err(Invalid::new(
                    400,
                    format!("the list has `{name}` twice for one key; add up their units"),
                )
                .into());
            }
            takes.push(take);
        }
        if call.hold.is_some() && engine.state.api_holds.is_full() {
            return Err(Refusal::Full(Cap::ApiHolds));
        }
        Ok(TakeOrder {
            takes,
            wait: call.wait,
            holds: call.hold.is_some(),
        })
    }
}

fn to_json(reply: &TakeReply) -> String {
    serde_json::to_string(reply).unwrap_or_default()
}

/// `wait` is set if the call is refused.
fn reply(info: &DecisionInfo<'_>, wait: Option<Duration>) -> TakeReply {
    let enforced = info.verdicts.iter().filter(|verdict| !verdict.limit.shadow);
    TakeReply {
        allowed: wait.is_none(),
        remaining: enforced.map(|verdict| verdict.reading.remaining).min(),
        retry_after_ms: wait.map_or(0, |wait| crate::limit::micros(wait).div_ceil(1_000).max(1)),
        limit: info
            .verdicts
            .decisive()
            .map(|verdict| verdict.limit.name.clone()),
        hold_id: None,
    }
}

fn of_settling(error: SettleError) -> Refusal {
    match error {
        SettleError::Unknown => Invalid::new(
            404,
            "no such hold is open: it has been settled, or its time was up and it counts as spent",
        )
        .into(),
        SettleError::WrongCount(entries) => Invalid::new(
            400,
            format!("`units` must be one number, or a list of {entries}"),
        )
        .into(),
        SettleError::RedisDown => Refusal::StoreDown,
    }
}
