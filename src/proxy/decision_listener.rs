//! A listener with `decide`: tells another proxy whether to forward a request.
//!
//! The request is rebuilt, and then decided and refused by the same code as any other. Only an admitted one
//! differs, in that it gets 200 and is not forwarded.

use std::time::Duration;

use bytes::Bytes;
use tracing::warn;

use super::client_info::Caller;
use super::context::Origin;
use super::original_request::{self, NGINX_REQUEST_ID};
use super::{End, Proxy, error_response};
use crate::engine::{DecisionInfo, Permit, Refusal};
use crate::limit::Time;
use crate::policy::AuthKind;
use crate::request::Invalid;
use crate::server::{Asker, Downstream, Peer};
use crate::telemetry::{Outcome, Record};
use crate::wire::HeaderBuf;

impl Proxy {
    /// Prepares a request to a `decide` listener for [`Proxy::serve`], and returns its visitor. Returns `None`
    /// if it has responded already.
    pub(super) async fn prepare_decision(
        &self,
        client: &mut Downstream,
        peer: Peer,
        (asker, listener): (Asker, u8),
    ) -> Option<Caller> {
        let callers = &self.state.callers;
        if asker == Asker::Api {
            let caller = callers.of_decision(peer, peer.ip, peer.scheme);
            Box::pin(self.serve_api(client, &caller, listener.into())).await;
            return None;
        }
        let client_ip = &self.engine.policy.client_ip;
        let rebuilt =
            match peer.ip.to_canonical().is_loopback() || client_ip.trusted.contains(peer.ip) {
                true => original_request::rebuild(asker, &client.head(), client_ip),
                false => Err(Invalid::new(
                    403,
                    "only loopback and `client_ip.trusted_proxies` may ask for decisions",
                )),
            };
        let (original, ip, scheme) = match rebuilt {
            Ok(rebuilt) => rebuilt,
            Err(invalid) => {
                let caller = callers.of_decision(peer, peer.ip, peer.scheme);
                Box::pin(self.refuse_call(client, &caller, invalid.into())).await;
                return None;
            }
        };
        client.set_original(original);
        let caller = callers.of_decision(peer, ip, scheme);
        let key = self.repeat_key(client, &caller);
        if let Some(headers) = key.and_then(|key| self.state.repeats.take(key, caller.arrived)) {
            client.respond(200, headers, Bytes::new()).await;
            return None;
        }
        Some(caller)
    }

    /// Refuses a request that the engine has not seen.
    pub(super) async fn refuse_call(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        refusal: Refusal,
    ) {
        self.refuse_with(client, caller, &DecisionInfo::default(), refusal)
            .await;
    }

    /// As [`Proxy::refuse_call`], with `info` for the log and the metrics.
    pub(super) async fn refuse_with(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        info: &DecisionInfo<'_>,
        refusal: Refusal,
    ) {
        let now = caller.arrived;
        self.warn_of_wrong_setup(&refusal, now);
        // The response does not depend on the framing, but the next request on the connection would.
        let _ = client.check_framing();
        self.context(caller)
            .respond(
                client,
                info,
                |request| error_response::of_refusal(request, &refusal),
                now,
            )
            .await;
        let end = End {
            info,
            outcome: Outcome::of(&refusal),
            refusal: Some(&refusal),
            status: Some(refusal.status()),
            decided: now,
        };
        self.record(client, caller, end);
    }

    /// Logs why a decision has failed with 500, since the other proxy may not show the response's body.
    pub(super) fn warn_of_wrong_setup(&self, refusal: &Refusal, now: Time) {
        if let Refusal::Invalid(invalid) = refusal
            && invalid.status == 500
            && self
                .state
                .setup_warnings
                .allows(Duration::from_secs(10), now)
        {
            warn!("a decision has failed: {}", invalid.detail);
        }
    }

    /// Tells the proxy to forward the request. The decision is final, so the request is settled at once.
    pub(super) async fn allow(
        &self,
        client: &mut Downstream,
        caller: &Caller,
        permit: &mut Permit<'_>,
        now: Time,
    ) {
        permit.responded_locally(200, caller.scheme, now).await;
        permit.finish(now).await;
        let mut headers = self.identity_headers(permit.info());
        let request = self.context(caller).decided(client, permit.info());
        request.add_headers(&mut headers, Origin::Route(None), (200, None), now);
        if let Some(key) = self.repeat_key(client, caller) {
            self.state.repeats.put(key, &headers, now);
        }
        client.respond(200, headers, Bytes::new()).await;
        let record = self.describe(client, caller, End::admitted(permit, Some(200), now));
        self.recorder.record(&Record {
            upstream: None,
            ..record
        });
    }

    /// Each is sent even if it is empty, so that the proxy replaces any value that the visitor has sent.
    fn identity_headers(&self, info: &DecisionInfo<'_>) -> HeaderBuf {
        let mut headers = HeaderBuf::default();
        let (identity, key) = (&info.identity, info.identity.listed());
        let names = [
            ("X-Api-Key-Id", key.map(|key| key.id.as_str())),
            ("X-Api-Plan", key.and_then(|key| key.plan.as_deref())),
            ("X-Weir-Tenant", identity.tenant()),
            ("X-Weir-User", identity.user()),
        ];
        for (header, name) in names {
            match name {
                Some(name) => headers.add(header, name),
                None => headers.add_spelled(header, b""),
            }
        }
        if let Some(sign_in) = &identity.sign_in
            && let AuthKind::Forward(_) = self.engine.policy.auth[sign_in.auth].kind
        {
            sign_in
                .headers
                .iter()
                .for_each(|(name, value)| headers.add_named(name, value.as_bytes()));
        }
        headers
    }

    /// What tells nginx's repeats of one request from other requests. `None` for any other proxy.
    fn repeat_key(&self, client: &Downstream, caller: &Caller) -> Option<u64> {
        caller
            .peer
            .decide
            .filter(|(asker, _)| *asker == Asker::Nginx)?;
        let head = client.head();
        let id = head.headers.get(NGINX_REQUEST_ID)?.as_bytes();
        Some(self.state.repeats.key((id, caller.ip, head.target)))
    }
}
