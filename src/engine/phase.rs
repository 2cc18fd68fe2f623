//! The states of a request, from its head to its decision.
//!
//! ```text
//!                    Engine::admit
//!                          |
//!          retry           v           resume
//!  Waiting <----->  a pipeline pass   <-----> NeedsBody
//!     |               |         |                |
//!     | leave         v         v                | refuse
//!     v           Admitted   Refused <-----------+
//! DecisionInfo    (Permit)
//! ```
//!
//! Each state is a type that owns what the request holds in it, and each move consumes the state
//! before. So only a [`Permit`] can be told of a response, and a state that is dropped gives back
//! what it held.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::admission::{Admission, AssumedSignIn, Pass};
use super::api::take_request::TakeOrder;
use super::identity::identify;
use super::{DecisionInfo, Engine, LoggedRequest, Permit, Refusal};
use crate::boxed_futures::cold_boxed;
use crate::limit::Time;
use crate::policy::{BodyNeed, Claims, Credential, Disposition, Identity, Pipeline};
use crate::request::Request;

/// How much of a request its driver will see.
#[derive(Clone, Copy, PartialEq)]
pub enum Visibility {
    WholeExchange,
    /// Another proxy has the body, and forwards the request.
    HeadOnly,
}

/// The state that a request is in after a pass of its pipeline.
pub enum Phase<'e> {
    Waiting(Waiting<'e>),
    NeedsBody(NeedsBody<'e>),
    Admitted(Permit<'e>),
    Refused(Refused<'e>),
}

/// A request in the queue of its upstream, or of one limit or more. It holds its places there, and no units.
pub struct Waiting<'e> {
    admission: Box<Admission<'e>>,
    /// When to retry, unless [`Waiting::poll_woken`] is ready sooner.
    pub until: Time,
}

/// A request whose body must be read before it can go on. It holds only what its own address has
/// paid, and any places in queues.
pub struct NeedsBody<'e> {
    admission: Box<Admission<'e>>,
    pub need: BodyNeed,
}

/// A request that Weir responds to itself. It holds nothing.
pub struct Refused<'e> {
    pub refusal: Refusal,
    pub info: Box<DecisionInfo<'e>>,
}

/// Who a request is from, in a test that has no real credentials.
pub struct AssumedIdentity<'e> {
    pub key: Option<Credential<'e>>,
    pub claims: Option<Arc<Claims>>,
    /// The user as whom the client signs in, if its route has `auth`.
    pub user: Option<String>,
}

impl Engine {
    /// Takes a request that has just arrived as far as it can go. It waits only for Redis, for
    /// credentials to be checked, and for a file to be found.
    pub async fn admit(
        &self,
        request: &Request<'_>,
        visibility: Visibility,
        now: Time,
    ) -> Phase<'_> {
        let mut info = Box::<DecisionInfo>::default();
        let mut known = identify::check_address(self, request.ip, now);
        if known.is_ok() {
            known = identify::read_credentials(self, request, &mut info, now).await;
        }
        match known.and_then(|()| identify::pipeline(self, request, &mut info, now)) {
            Ok(pipeline) if visibility == Visibility::HeadOnly => {
                let admission =
                    Box::new(Admission::new(self, pipeline, info, None, now).for_head_only());
                cold_boxed(|| advance(admission, request, now)).await
            }
            Ok(pipeline) if pipeline.refuses_stranger(request, &info.identity) => {
                let refusal = Refusal::Stranger;
                Phase::Refused(Refused { refusal, info })
            }
            Ok(pipeline) => {
                advance(
                    Box::new(Admission::new(self, pipeline, info, None, now)),
                    request,
                    now,
                )
                .await
            }
            Err(refusal) => Phase::Refused(Refused { refusal, info }),
        }
    }

    /// Takes units from named limits for the decision API, all or nothing. `request` is the API's own call, and
    /// `api_route` the policy's route for it.
    pub async fn take<'e>(
        &'e self,
        request: &Request<'_>,
        api_route: usize,
        order: TakeOrder<'e>,
        now: Time,
    ) -> Phase<'e> {
        let pipeline = self.policy.longest_pipeline(api_route);
        let info = Box::new(DecisionInfo {
            route: Some(pipeline.found),
            ..DecisionInfo::default()
        });
        let admission = Admission::new(self, pipeline, info, None, now).for_order(order);
        advance(Box::new(admission), request, now).await
    }

    /// As [`Engine::admit`], for a request in a test of the policy. What is `assumed` of its sender replaces
    /// what its credentials give.
    pub async fn admit_assumed<'e>(
        &'e self,
        request: &Request<'_>,
        assumed: AssumedIdentity<'e>,
        now: Time,
    ) -> Phase<'e> {
        let mut info = Box::<DecisionInfo>::default();
        let known = identify::read_credentials(self, request, &mut info, now).await;
        if let Some(key) = assumed.key {
            info.identity.key = key;
        }
        info.identity.claims = assumed.claims.or(info.identity.claims);
        // A client that has signed in has passed the challenge, which comes first.
        let is_signed_in = |pipeline: &Pipeline<'_>| {
            assumed.user.is_some() && matches!(pipeline.disposition, Disposition::NeedsSignIn(_))
        };
        let refusal = match known.and_then(|()| identify::pipeline(self, request, &mut info, now)) {
            Ok(pipeline)
                if pipeline.refuses_stranger(request, &info.identity)
                    && !is_signed_in(&pipeline) =>
            {
                Refusal::Stranger
            }
            Ok(pipeline) => {
                let mut admission = Box::new(Admission::new(self, pipeline, info, None, now));
                admission.assume(AssumedSignIn { user: assumed.user });
                return advance(admission, request, now).await;
            }
            Err(refusal) => refusal,
        };
        Phase::Refused(Refused { refusal, info })
    }

    /// As [`Engine::admit`], for a request from a log. It is never asked for its body.
    pub async fn admit_recorded<'e>(
        &'e self,
        request: &Request<'_>,
        identity: Identity<'e>,
        recorded: LoggedRequest,
        now: Time,
    ) -> Phase<'e> {
        let mut info = Box::new(DecisionInfo {
            identity,
            ..DecisionInfo::default()
        });
        match identify::pipeline(self, request, &mut info, now).map(Pipeline::without_body) {
            Ok(pipeline) => {
                let admission = Admission::new(self, pipeline, info, Some(Box::new(recorded)), now);
                advance(Box::new(admission), request, now).await
            }
            Err(refusal) => Phase::Refused(Refused { refusal, info }),
        }
    }
}

/// Makes one pass of the request's pipeline, and returns the state in which that pass ends.
async fn advance<'e>(
    mut admission: Box<Admission<'e>>,
    request: &Request<'_>,
    mut now: Time,
) -> Phase<'e> {
    loop {
        return match admission.pass(request, now).await {
            Pass::Admit => Phase::Admitted(admission.into_permit(now)),
            Pass::Wait(until) => Phase::Waiting(Waiting { admission, until }),
            Pass::ReadBody(need) => Phase::NeedsBody(NeedsBody { admission, need }),
            Pass::Refuse(refusal) => {
                admission.end_refused(&refusal, now).await;
                let info = admission.into_info();
                Phase::Refused(Refused { refusal, info })
            }
            Pass::Again(later) => {
                now = later;
                continue;
            }
        };
    }
}

impl<'e> Waiting<'e> {
    pub fn info(&self) -> &DecisionInfo<'e> {
        self.admission.info()
    }

    /// Ready when the request's turn may have come.
    pub fn poll_woken(&self, task: &mut Context<'_>) -> Poll<()> {
        self.admission.poll_woken(task)
    }

    /// Tries all the request's limits afresh.
    pub async fn retry(self, request: &Request<'_>, now: Time) -> Phase<'e> {
        advance(self.admission, request, now).await
    }

    /// Takes the request out of its queues, because its client has gone.
    pub async fn leave(mut self, now: Time) -> Box<DecisionInfo<'e>> {
        self.admission.end(None, now).await;
        self.admission.into_info()
    }
}

impl<'e> NeedsBody<'e> {
    #[cfg(test)]
    pub fn info(&self) -> &DecisionInfo<'e> {
        self.admission.info()
    }
    pub fn identity(&self) -> &Identity<'e> {
        &self.admission.info().identity
    }

    pub fn pipeline(&self) -> &Pipeline<'e> {
        self.admission.pipeline()
    }

    /// Leaves the queues while the request's body is slow to arrive, so that other waiters can pass. If the
    /// request queues again, it keeps its original arrival time.
    pub fn step_aside(&mut self) {
        self.admission.leave_queues();
    }

    /// Goes on with a `request` that now has its body.
    pub async fn resume(self, request: &Request<'_>, now: Time) -> Phase<'e> {
        advance(self.admission, request, now).await
    }

    /// Ends a request whose body could not be read.
    pub async fn refuse(mut self, refusal: Refusal, now: Time) -> Refused<'e> {
        self.admission.end_refused(&refusal, now).await;
        let info = self.admission.into_info();
        Refused { refusal, info }
    }
}

impl From<Refusal> for Refused<'_> {
    /// Wraps the refusal of a request that the engine has not seen.
    fn from(refusal: Refusal) -> Self {
        Refused {
            refusal,
            info: Box::default(),
        }
    }
}
