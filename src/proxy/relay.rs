//! Passes an upstream's response on to the client, and settles the request when it ends.
//!
//! If the client leaves while the response is being metered, the relay reads on without it, so that
//! hanging up is no way to pay less. If the client leaves a request that holds a slot, the relay waits for
//! the response's head, so that hanging up is no way to run more requests at once.

use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode};
use tracing::warn;

use super::grpc;
use super::slot_release::{QUIET, SLOW_CLIENT, write_or_release};
use super::upstream_failure::Failure;
use super::upstream_io::Pipe;
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::engine::Settlement;
use crate::limit::Time;
use crate::policy::UpstreamResponse;
use crate::server::Downstream;
use crate::telemetry::Telemetry;
use crate::upstream::{Event, ServerInUse, Upstream};
use crate::wire::{Chunk, HeaderBuf};

/// How long a response is read after its client has left, in case its usage is about to come.
const USAGE_GRACE: Duration = Duration::from_secs(2);
/// How long it is read if its usage cannot be estimated.
const LONGEST_UNREAD: Duration = Duration::from_secs(3_600);

/// The final head of a response, ready to be sent.
pub struct ResponseHead {
    pub status: StatusCode,
    pub fields: HeaderBuf,
    /// Whether the response has no body.
    pub is_last: bool,
}

/// One response on its way from a server to the client. It borrows nothing from the config.
pub struct Relay {
    pub pipe: Box<Pipe>,
    pub server: ServerInUse,
    pub settlement: Settlement,
    /// When the server last sent something, as far as the relay has read the clock.
    last_heard: Time,
    /// How much longer the response may wait for its client before it gives up a slot under `auto`.
    time_left: Duration,
}

/// What a relay needs in order to report that its upstream has failed.
#[derive(Clone, Copy)]
pub struct Reporter<'a> {
    pub upstream: &'a Upstream,
    pub telemetry: &'a Telemetry,
    pub request_id: &'a str,
}

/// How far a relay has got.
pub enum Progress {
    Complete,
    /// The response goes on.
    Paused,
}

impl Relay {
    pub fn new(pipe: Box<Pipe>, server: ServerInUse, settlement: Settlement, now: Time) -> Relay {
        Relay {
            pipe,
            server,
            settlement,
            last_heard: now,
            time_left: SLOW_CLIENT,
        }
    }

    /// Sends the head, and then the body until it ends or `pause` has come. `head` is `None` if the
    /// client has left before there was one.
    pub async fn start(
        &mut self,
        client: &mut Downstream,
        head: Option<ResponseHead>,
        pause: Time,
        now: Time,
    ) -> Result<Progress, Failure> {
        let ResponseHead {
            status,
            fields,
            is_last,
        } = head.ok_or(Failure::ClientGone)?;
        if is_last {
            self.settlement.finish(now).await;
        }
        let reason = self.pipe.head()?.get_reason_phrase();
        let written = client.write_head(status, reason, fields, is_last).await;
        written.map_err(|_| Failure::ClientGone)?;
        match (is_last, self.pipe.is_tunnel) {
            (true, _) => Ok(Progress::Complete),
            (false, true) => {
                self.settlement.release_adaptive_slot(now);
                Ok(Progress::Paused)
            }
            (false, false) => self.run(client, pause, Some(now)).await,
        }
    }

    /// Relays the rest of a long body. A stream that falls quiet gives up its slot under `auto`.
    pub async fn run_to_end(&mut self, client: &mut Downstream) -> Result<Progress, Failure> {
        loop {
            let pause = match self.settlement.has_adaptive_slot() {
                true => self.last_heard + QUIET,
                false => Time::NEVER,
            };
            if let Progress::Complete = self.run(client, pause, None).await? {
                return Ok(Progress::Complete);
            }
            let now = clock::now();
            if now >= self.last_heard + QUIET {
                self.settlement.release_adaptive_slot(now);
            }
        }
    }

    /// Relays the body until it ends or `pause` has come. `began` is the time of the head, if that is
    /// so recent that the clock need not be read for a body which comes in one piece.
    async fn run(
        &mut self,
        client: &mut Downstream,
        pause: Time,
        mut began: Option<Time>,
    ) -> Result<Progress, Failure> {
        while let Some(event) = self.pipe.receive(client, pause).await? {
            self.meter(&event)?;
            let is_last = event.is_last();
            // Slots are freed before the last bytes go, so that the client's next request finds them.
            if is_last {
                self.settlement
                    .finish(began.unwrap_or_else(clock::now))
                    .await;
            }
            if self.settlement.has_adaptive_slot() {
                let Relay {
                    pipe,
                    settlement,
                    time_left,
                    ..
                } = self;
                cold_boxed(|| {
                    write_or_release(Relay::write(pipe, client, event), settlement, time_left)
                })
                .await?;
            } else {
                Relay::write(&mut self.pipe, client, event).await?;
            }
            if is_last {
                return Ok(Progress::Complete);
            }
            if pause != Time::NEVER {
                self.last_heard = *began.insert(clock::now());
                if self.last_heard >= pause {
                    break;
                }
            }
        }
        Ok(Progress::Paused)
    }

    fn meter(&mut self, event: &Event) -> Result<(), Failure> {
        match event {
            Event::Body(chunk) => self.settlement.read_chunk(&chunk.bytes),
            Event::Trailers(trailers) => self.settlement.read_trailers(trailers),
            Event::Head { .. } if self.pipe.is_responding => {
                return Err(Failure::Unusable("it sent a second head".into()));
            }
            Event::Head { status, .. } if status.is_informational() => {}
            Event::Head { status, .. } => {
                self.pipe.is_responding = true;
                let response = UpstreamResponse::new(status.as_u16(), &self.pipe.head()?.headers);
                self.settlement.read_head(&response);
            }
        }
        Ok(())
    }

    async fn write(pipe: &mut Pipe, client: &mut Downstream, event: Event) -> Result<(), Failure> {
        let outflow = &mut pipe.outflow;
        match event {
            Event::Body(Chunk { bytes, is_last }) => {
                // The end of a tunnel's direction leaves the other one open.
                let closes_tunnel = is_last && pipe.is_tunnel;
                let is_last = is_last && !closes_tunnel;
                let written = outflow.write_body(client, Chunk { bytes, is_last }).await;
                if closes_tunnel {
                    cold_boxed(|| client.close_sending()).await;
                }
                written
            }
            Event::Trailers(trailers) => {
                cold_boxed(|| outflow.write_trailers(client, trailers)).await
            }
            Event::Head { .. } => Ok(()),
        }
    }

    /// After the whole response: keeps the connection for another request, or finishes the tunnel.
    /// Returns the server, for the log.
    pub async fn release(self, client: &mut Downstream, now: Time) -> ServerInUse {
        if self.pipe.is_tunnel {
            cold_boxed(|| self.pipe.drain_tunnel(client)).await;
        } else {
            self.pipe.release(client, &self.server, now).await;
        }
        self.server
    }

    /// Ends a response that cannot be completed, and settles its request.
    pub async fn fail(
        &mut self,
        client: &mut Downstream,
        failure: Failure,
        reporter: Reporter<'_>,
    ) {
        if let Some(cause) = failure.cause() {
            self.settlement.note_upstream_failure();
            report(reporter, cause, clock::now());
        }
        let is_response_due = self.settlement.is_metering() || self.pipe.outlasts_client;
        let reads_on = failure.cause().is_none() && is_response_due && self.pipe.is_request_sent();
        if !reads_on {
            self.settlement.finish(clock::now()).await;
        }
        cut_short(client, failure.response().map(|(status, _)| status)).await;
        if reads_on {
            client.close_sending().await;
            let shutdown = self.settlement.until_shutdown();
            tokio::select! {
                () = self.read_without_client(reporter) => {}
                () = shutdown => {}
            }
            self.settlement.finish(clock::now()).await;
        }
    }

    /// Waits for the head of a response that no client wants, and returns it.
    async fn receive_late_head(&mut self) -> Result<(StatusCode, bool), Failure> {
        loop {
            let event = self.pipe.receive_without_client().await?;
            self.meter(&event)?;
            if let Event::Head { status, is_last } = event
                && self.pipe.is_responding
            {
                return Ok((status, is_last));
            }
        }
    }

    /// Keeps the request's slots until the response's head or the timeout. Returns whether a body follows.
    async fn hold_slots_until_head(&mut self, upstream: &Upstream) -> bool {
        let time_left = self.pipe.time_left_for_head(clock::now());
        let head = tokio::time::timeout(time_left, self.receive_late_head()).await;
        let Ok(Ok((status, is_last))) = head else {
            self.settlement.note_late_status(504, clock::now());
            self.settlement.note_upstream_failure();
            return false;
        };
        self.settlement
            .note_late_status(status.as_u16(), clock::now());
        if !status.is_server_error() {
            upstream.note_success(&self.server);
        }
        !is_last
    }

    /// Reads a response that no client wants, for as long as the request's slots and its bill need.
    async fn read_without_client(&mut self, reporter: Reporter<'_>) {
        if self.pipe.outlasts_client && !self.hold_slots_until_head(reporter.upstream).await {
            return;
        }
        let _ = tokio::time::timeout(USAGE_GRACE, self.read_to_end()).await;
        if !self.settlement.can_estimate() {
            let _ = tokio::time::timeout(LONGEST_UNREAD, self.read_to_end()).await;
        }
    }

    /// Safe to cancel. It settles the request when the response has ended.
    async fn read_to_end(&mut self) {
        while self.settlement.is_metering() {
            let event = self.pipe.receive_without_client().await;
            match event.and_then(|event| self.meter(&event).map(|()| event.is_last())) {
                Ok(false) => continue,
                Ok(true) => {}
                Err(_) => self.settlement.note_upstream_failure(),
            }
            self.settlement.finish_later(clock::now());
        }
    }
}

/// Counts and logs that an upstream has failed a request.
pub fn report(reporter: Reporter<'_>, cause: &str, now: Time) {
    let Reporter {
        upstream,
        telemetry,
        request_id,
    } = reporter;
    let name = &upstream.settings.name;
    telemetry
        .metrics
        .upstream_errors
        .with_label_values(&[name])
        .inc();
    if upstream.errors.allows(Duration::from_secs(1), now) {
        warn!("upstream `{name}` failed request {request_id}: {cause}");
    }
}

/// Ends a response that has begun and cannot be completed. A gRPC client that is still there is told
/// the `status`.
async fn cut_short(client: &mut Downstream, status: Option<u16>) {
    if let Some(status) = status.filter(|_| client.is_grpc()) {
        let trailer = (
            HeaderName::from_static("grpc-status"),
            grpc::code(status).into(),
        );
        if client
            .write_trailers(HeaderMap::from_iter([trailer]))
            .await
            .is_ok()
        {
            return;
        }
    }
    client.abort();
}
