//! Drives the engine to a decision. The engine does no I/O with the client, so the waiting and the
//! reading are here.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;

use super::body_read_limiter::BodyReaders;
use super::buffer_body::Disk;
use super::client_info::Caller;
use crate::clock;
use crate::engine::{
    DecisionInfo, Engine, NeedsBody, Permit, Phase, Refusal, Refused, Visibility, Waiting,
};
use crate::fair_cap::ClientId;
use crate::limit::Time;

use crate::boxed_futures::cold_boxed;
use crate::request::{Body, Invalid, Request, Target};
use crate::server::Downstream;

pub enum Decision<'e> {
    Admitted(Permit<'e>),
    Refused(Refused<'e>),
    /// The client left while it waited.
    Abandoned(Box<DecisionInfo<'e>>),
}

/// All that it takes to receive a body.
#[derive(Clone, Copy)]
pub struct BodyIntake<'a> {
    pub readers: &'a BodyReaders,
    pub disk: &'a Disk,
    /// The cap on the bytes on disk.
    pub max_spilled: u64,
}

/// Why a wait is over.
enum Woken {
    ToRetry,
    ClientLeft,
}

/// The decision, and when it was made.
pub async fn decide<'e>(
    engine: &'e Engine,
    intake: BodyIntake<'_>,
    client: &mut Downstream,
    caller: &Caller,
) -> (Decision<'e>, Time) {
    let now = caller.arrived;
    let framing = client.check_framing();
    // Signing in can take seconds, so the request counts against `max_buffered` meanwhile.
    let signing_in = (!engine.policy.auth.is_empty()).then(|| client.hold_up(0));
    let head = client.head();
    let target = match framing.and_then(|()| Target::parse(head.path())) {
        Ok(target) => target,
        Err(invalid) => return (Decision::Refused(Refusal::Invalid(invalid).into()), now),
    };
    let request = Request {
        head,
        ip: caller.ip,
        target: &target,
        body: None,
    };
    let visibility = match caller.peer.decide {
        Some(_) => Visibility::HeadOnly,
        None => Visibility::WholeExchange,
    };
    let phase = engine.admit(&request, visibility, now).await;
    drop(signing_in);
    if !matches!(phase, Phase::Refused(_))
        && let Err(invalid) = client.leave_fast_path()
    {
        return (Decision::Refused(Refusal::Invalid(invalid).into()), now);
    }
    match phase {
        Phase::Admitted(permit) => (Decision::Admitted(permit), now),
        Phase::Refused(refused) => (Decision::Refused(refused), now),
        // Boxed, so that the many requests which are decided at once need no room for it.
        undecided => {
            let _held_up = client.hold_up(0);
            let id = engine.policy.client_ip.id(caller.ip);
            let decision =
                cold_boxed(|| wait_and_read(undecided, intake, client, (caller.ip, id), &target))
                    .await;
            (decision, clock::now())
        }
    }
}

/// Waits and reads, as often as the engine asks.
pub async fn wait_and_read<'e>(
    mut phase: Phase<'e>,
    intake: BodyIntake<'_>,
    client: &mut Downstream,
    (ip, id): (IpAddr, ClientId),
    target: &Target,
) -> Decision<'e> {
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
            Phase::NeedsBody(mut needing) => {
                match read_body(intake, client, (ip, id), target, &mut needing).await {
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
                }
            }
        };
    }
}

async fn wait(client: &mut Downstream, waiting: &Waiting<'_>) -> Woken {
    tokio::select! {
        biased;
        () = client.gone_while_waiting() => Woken::ClientLeft,
        () = poll_fn(|task| waiting.poll_woken(task)) => Woken::ToRetry,
        () = tokio::time::sleep(waiting.until.since(clock::now())) => Woken::ToRetry,
    }
}

/// A request whose body is at hand keeps its places in queues. One that has to wait for it lets
/// others pass.
async fn read_body(
    intake: BodyIntake<'_>,
    client: &mut Downstream,
    (ip, id): (IpAddr, ClientId),
    target: &Target,
    needing: &mut NeedsBody<'_>,
) -> Result<Body, Refusal> {
    let (need, pipeline) = (needing.need, needing.pipeline().clone());
    let identity = needing.identity().clone();
    client.upload_mut().set_max_body(pipeline.max_body());
    if pipeline.has_prompt() {
        client.upload_mut().size_prompt();
    }
    let mut reading = pin!(async {
        let mut body = intake.readers.read(client, id, need).await?;
        if !client.is_body_read() || body.is_partial() {
            let request = Request {
                head: client.head(),
                ip,
                target,
                body: None,
            };
            let scanners = pipeline.scanners(&request, &identity);
            client.upload_mut().watch(scanners).map_err(Invalid::from)?;
        }
        if pipeline.is_buffered() && client.head().is_upload {
            intake.disk.receive(client, id, intake.max_spilled).await?;
        }
        body.prompt = client.upload_mut().take_prompt();
        Ok(body)
    });
    poll_fn(|task| {
        let progress = reading.as_mut().poll(task);
        if progress.is_pending() {
            needing.step_aside();
        }
        progress
    })
    .await
}
