//! Drives the engine to a decision. The engine does no I/O with the client, so the waiting and the
//! reading are here.

use std::future::poll_fn;

use tokio::sync::Semaphore;

use super::caller::Caller;
use crate::clock;
use crate::engine::{Engine, Findings, Permit, Phase, Refusal, Refused, Waiting};
use crate::limit::Time;
use crate::policy::BodyNeed;
use crate::request::{Body, Request, Target};
use crate::server::Client;

const MAX_BODIES_BEING_READ: usize = 1_024;

pub enum Decision<'e> {
    Admitted(Permit<'e>),
    Refused(Refused<'e>),
    /// The client left while it waited.
    Abandoned(Findings<'e>),
}

/// Bounds the bodies that are being read for a decision.
pub struct BodyReaders(Semaphore);

/// Why a wait is over.
enum Woken {
    ToRetry,
    ClientLeft,
}

/// The decision, and when it was made.
pub async fn decide<'e>(
    engine: &'e Engine,
    readers: &BodyReaders,
    client: &mut Client,
    caller: &Caller,
) -> (Decision<'e>, Time) {
    let now = caller.arrived;
    let target = match client
        .check_framing()
        .and_then(|()| Target::parse(client.head().path()))
    {
        Ok(target) => target,
        Err(invalid) => return (Decision::Refused(Refusal::Invalid(invalid).into()), now),
    };
    let request = Request {
        head: client.head(),
        ip: caller.ip,
        target: &target,
        body: None,
    };
    match engine.admit(&request, now).await {
        Phase::Admitted(permit) => (Decision::Admitted(permit), now),
        Phase::Refused(refused) => (Decision::Refused(refused), now),
        // Boxed, so that the many requests which are decided at once need no room for it.
        undecided => {
            let decision = Box::pin(see_through(undecided, readers, client, caller, &target)).await;
            (decision, clock::now())
        }
    }
}

/// Waits and reads, as often as the engine asks.
async fn see_through<'e>(
    mut phase: Phase<'e>,
    readers: &BodyReaders,
    client: &mut Client,
    caller: &Caller,
    target: &Target,
) -> Decision<'e> {
    let ip = caller.ip;
    let mut body = None;
    loop {
        phase = match phase {
            Phase::Admitted(permit) => return Decision::Admitted(permit),
            Phase::Refused(refused) => return Decision::Refused(refused),
            Phase::Waiting(waiting) => match wait(client, &waiting).await {
                Woken::ToRetry => {
                    let request = Request {
                        head: client.head(),
                        ip,
                        target,
                        body: body.as_ref(),
                    };
                    waiting.retry(&request, clock::now()).await
                }
                Woken::ClientLeft => return Decision::Abandoned(waiting.leave(clock::now()).await),
            },
            Phase::NeedsBody(needing) => match readers.read(client, needing.need).await {
                Ok(read) => {
                    let request = Request {
                        head: client.head(),
                        ip,
                        target,
                        body: Some(body.insert(read)),
                    };
                    needing.resume(&request, clock::now()).await
                }
                Err(refusal) => Phase::Refused(needing.refuse(refusal, clock::now()).await),
            },
        };
    }
}

async fn wait(client: &mut Client, waiting: &Waiting<'_>) -> Woken {
    tokio::select! {
        biased;
        () = client.gone_while_waiting() => Woken::ClientLeft,
        () = poll_fn(|task| waiting.poll_woken(task)) => Woken::ToRetry,
        () = tokio::time::sleep(waiting.until.since(clock::now())) => Woken::ToRetry,
    }
}

impl Default for BodyReaders {
    fn default() -> BodyReaders {
        BodyReaders(Semaphore::new(MAX_BODIES_BEING_READ))
    }
}

impl BodyReaders {
    /// The body, or an empty one if only shadow limits want it and it cannot be read.
    async fn read(&self, client: &mut Client, need: BodyNeed) -> Result<Body, Refusal> {
        match self.read_strictly(client).await {
            Err(_) if need == BodyNeed::IfReadable && !client.is_broken() => Ok(Body::default()),
            read => read,
        }
    }

    async fn read_strictly(&self, client: &mut Client) -> Result<Body, Refusal> {
        if !client.has_body() {
            return Ok(Body::default());
        }
        Body::check_encoding(&client.request().headers)?;
        let _place = self
            .0
            .try_acquire()
            .map_err(|_| Refusal::Full("bodies being read"))?;
        let bytes = client.read_whole().await?;
        Ok(Body::parse(&client.request().headers, bytes)?)
    }
}
