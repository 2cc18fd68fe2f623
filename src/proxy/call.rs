//! One proxied request: its decision, its answer and its record.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Semaphore;
use tracing::warn;

use super::answer::Problem;
use super::{Client, Handler, Peer};
use crate::clock;
use crate::engine::{Admission, Refusal, Step};
use crate::gateway::{Gateway, Snapshot};
use crate::limit::Time;
use crate::policy::BodyNeed;
use crate::request::{Body, Request, Target, Via};
use crate::telemetry::{Finished, Outcome};

const MAX_BODIES_BEING_READ: usize = 1_024;

pub struct Proxy {
    pub(super) gateway: Arc<Gateway>,
    bodies: Semaphore,
    has_warned_of_proxy: AtomicBool,
    /// Keeps request ids apart between instances.
    id_salt: u64,
}

pub(super) struct Call<'a> {
    pub proxy: &'a Proxy,
    pub snapshot: &'a Snapshot,
    pub client: &'a mut Client,
    pub admission: Admission<'a>,
    pub peer: Peer,
    pub ip: IpAddr,
    pub via: Via,
    /// Hex digits.
    pub id: [u8; 32],
    /// The time of the latest step.
    pub now: Time,
    /// Of the answer, once there is one.
    pub status: Option<u16>,
}

impl Proxy {
    pub fn new(gateway: Arc<Gateway>) -> Proxy {
        let id_salt = getrandom::u64().unwrap_or_default();
        Proxy {
            gateway,
            bodies: Semaphore::new(MAX_BODIES_BEING_READ),
            has_warned_of_proxy: AtomicBool::new(false),
            id_salt,
        }
    }

    fn new_id(&self) -> [u8; 32] {
        let bits = [fastrand::u64(..) ^ self.id_salt, fastrand::u64(..)].map(u64::to_le_bytes);
        let mut id = [0; 32];
        hex::encode_to_slice(bits.as_flattened(), &mut id)
            .expect("there are two digits for each byte");
        id
    }

    /// A proxy that the config does not name makes all its clients look like one.
    fn warn_of_untrusted_proxy(&self, peer: IpAddr, client: &Client, snapshot: &Snapshot) {
        let is_private = match peer {
            IpAddr::V4(ip) => ip.is_private() || ip.is_loopback() || ip.is_link_local(),
            IpAddr::V6(ip) => {
                ip.is_unique_local() || ip.is_loopback() || ip.is_unicast_link_local()
            }
        };
        let names = [
            &snapshot.engine.policy.client_ip.header,
            &super::headers::X_FORWARDED_FOR,
            &http::header::FORWARDED,
        ];
        if is_private
            && !self.has_warned_of_proxy.load(Ordering::Relaxed)
            && let Some(name) = client
                .request()
                .headers
                .keys()
                .find(|name| names.contains(name))
            && !self.has_warned_of_proxy.swap(true, Ordering::Relaxed)
        {
            warn!(
                "{peer} sent {name}, which is ignored. If it is your proxy, add it to `client_ip.trusted_proxies`"
            );
        }
    }
}

impl Handler for Proxy {
    async fn handle(&self, client: &mut Client, peer: Peer) {
        let snapshot = self.gateway.snapshot();
        let started = clock::now();
        let (ip, via) = snapshot
            .engine
            .policy
            .client_ip
            .resolve(peer.ip, &client.request().headers);
        if via == Via::Peer {
            self.warn_of_untrusted_proxy(peer.ip, client, &snapshot);
        }
        let admission = Admission::new(&snapshot.engine, started);
        let id = self.new_id();
        let mut call = Call {
            proxy: self,
            snapshot: &snapshot,
            client,
            admission,
            peer,
            ip,
            via,
            id,
            now: started,
            status: None,
        };

        let decision = call.decide().await;
        let delay = call.now.since(started);
        let outcome = match decision {
            Some(Ok(())) => {
                call.forward().await;
                if call.admission.was_delayed() {
                    Outcome::Delayed
                } else {
                    Outcome::Allowed
                }
            }
            Some(Err(refusal)) => {
                call.answer(&Problem::of(&refusal)).await;
                Outcome::of(&refusal)
            }
            None => Outcome::Abandoned,
        };

        let ended = clock::now();
        call.admission.finish(ended).await;
        let (head, admission, status, duration) = (
            call.client.head(),
            &call.admission,
            call.status,
            ended.since(started),
        );
        snapshot.recorder.record(&Finished {
            id: call.id(),
            ip,
            head,
            admission,
            outcome,
            status,
            started,
            delay,
            duration,
        });
    }
}

impl Call<'_> {
    pub fn id(&self) -> &str {
        std::str::from_utf8(&self.id).unwrap_or_default()
    }

    /// Steps the engine until it forwards or refuses. `None` if the client leaves first.
    async fn decide(&mut self) -> Option<Result<(), Refusal>> {
        let target = match self
            .client
            .check_framing()
            .and_then(|()| Target::parse(self.client.head().path()))
        {
            Ok(target) => target,
            Err(invalid) => return Some(Err(Refusal::Invalid(invalid))),
        };
        let mut body = None;
        loop {
            let request = Request {
                head: self.client.head(),
                ip: self.ip,
                target: &target,
                body: body.as_ref(),
            };
            match self.admission.step(&request, self.now).await {
                Step::Forward => return Some(Ok(())),
                Step::Refuse(refusal) => return Some(Err(refusal)),
                Step::Wait(until) => Box::pin(self.wait(until.since(clock::now()))).await?,
                Step::NeedBody(need) => match Box::pin(self.read_body()).await {
                    Ok(read) => body = Some(read),
                    Err(_) if need == BodyNeed::IfReadable && !self.client.is_broken() => {
                        body = Some(Body::default())
                    }
                    Err(refusal) => {
                        Box::pin(self.admission.refuse(refusal.status(), clock::now())).await;
                        return Some(Err(refusal));
                    }
                },
            }
            self.now = clock::now();
        }
    }

    /// `None` if the client leaves.
    async fn wait(&mut self, span: Duration) -> Option<()> {
        tokio::select! {
            biased;
            () = self.client.gone_while_waiting() => None,
            () = std::future::poll_fn(|task| self.admission.poll_woken(task)) => Some(()),
            () = tokio::time::sleep(span) => Some(()),
        }
    }

    async fn read_body(&mut self) -> Result<Body, Refusal> {
        if !self.client.has_body() {
            return Ok(Body::default());
        }
        Body::check_encoding(&self.client.request().headers)?;
        let _place = self
            .proxy
            .bodies
            .try_acquire()
            .map_err(|_| Refusal::Full("bodies being read"))?;
        let bytes = self.client.read_whole().await?;
        Ok(Body::parse(&self.client.request().headers, bytes)?)
    }
}
