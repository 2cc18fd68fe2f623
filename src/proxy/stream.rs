//! The rest of an answer that takes long, such as a download, a stream of events or a WebSocket.
//!
//! It may outlive any number of reloads. So it owns the little that it needs, and keeps no config
//! in memory.

use std::net::IpAddr;
use std::sync::Arc;

use super::failure::Failure;
use super::forward::{Unfinished, cut_short, report};
use crate::clock;
use crate::engine::{self, Retained};
use crate::limit::Time;
use crate::server::Client;
use crate::telemetry::OpenRecord;
use crate::upstream::{Event, Upstream};
use crate::wire::Piece;

pub struct Stream {
    pub(super) unfinished: Unfinished,
    pub(super) upstream: Arc<Upstream>,
    pub(super) slots: Retained,
    pub(super) record: OpenRecord,
    pub(super) request_id: String,
    pub(super) state: Arc<engine::State>,
    /// The client, if it is behind a trusted proxy.
    pub(super) proxied: Option<IpAddr>,
}

impl Stream {
    pub async fn run(mut self: Box<Self>, client: &mut Client) {
        let state = self.state.clone();
        let proxied = self.proxied;
        let blocked = async {
            match proxied {
                Some(ip) => state.memory.blocks.until_blocked(ip, clock::now).await,
                None => std::future::pending().await,
            }
        };
        let outcome = tokio::select! {
            biased;
            () = blocked => Err(Failure::ClientGone),
            outcome = self.relay(client) => outcome,
        };

        let now = clock::now();
        self.slots.free(now).await;
        match outcome {
            Ok(()) if self.unfinished.pipe.is_tunnel => {
                self.record.close(client.bytes_sent(), self.slots.used, now);
                return self.unfinished.pipe.drain_tunnel(client).await;
            }
            Ok(()) => {
                self.unfinished
                    .pipe
                    .release(client, &self.unfinished.server, now)
                    .await
            }
            Err(failure) => {
                if let Some(cause) = failure.cause() {
                    report(
                        &self.upstream,
                        self.record.telemetry(),
                        &self.request_id,
                        cause,
                        now,
                    );
                }
                cut_short(client, failure.answer().map(|(status, _)| status)).await;
            }
        }
        self.record.close(client.bytes_sent(), self.slots.used, now);
    }

    async fn relay(&mut self, client: &mut Client) -> Result<(), Failure> {
        loop {
            let Some(event) = self.unfinished.pipe.receive(client, Time::NEVER).await? else {
                continue;
            };
            let is_last = event.is_last();
            if let Event::Body(piece) = &event {
                self.slots.observe(&piece.bytes);
            }
            // Before the last bytes go, so that the client's next request is sure to find the slots
            // free.
            if is_last {
                self.slots.free(clock::now()).await;
            }
            let pipe = &mut self.unfinished.pipe;
            match event {
                Event::Body(piece) if is_last && pipe.is_tunnel => {
                    let written = pipe
                        .outflow
                        .write_body(
                            client,
                            Piece {
                                is_last: false,
                                ..piece
                            },
                        )
                        .await;
                    client.close_sending().await;
                    written?;
                }
                Event::Body(piece) => pipe.outflow.write_body(client, piece).await?,
                Event::Trailers(trailers) => pipe.outflow.write_trailers(client, trailers).await?,
                Event::Head { .. } => {
                    return Err(Failure::Unusable("it sent a second head".into()));
                }
            }
            if is_last {
                return Ok(());
            }
        }
    }
}
