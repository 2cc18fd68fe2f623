//! The rest of a response that takes long, such as a download, a stream of events or a WebSocket.
//!
//! It may outlive any number of reloads. So it owns the little that it needs, and keeps no config in
//! memory.

use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::{BoxFuture, OptionFuture};

use super::file_body::FileBody;
use super::relay::{Relay, Reporter};
use super::upstream_failure::Failure;
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::engine::{self, Settlement};
use crate::server::Downstream;
use crate::telemetry::OpenRecord;
use crate::upstream::Upstream;

/// What is left to do of a response when the snapshot is released.
pub enum LongResponse {
    Relay(Box<LongRelay>),
    Download(Box<LongDownload>),
}

/// The rest of a file.
pub struct LongDownload {
    pub(super) body: FileBody,
    /// Ends when the client's credentials are no longer good. `None` if it has none.
    pub(super) revocation: Option<BoxFuture<'static, ()>>,
    pub(super) settlement: Settlement,
    pub(super) record: OpenRecord,
    pub(super) block: BlockWatch,
}

/// Ends a request when its client is blocked. A client's own connection is closed instead, so this is only
/// for one behind a trusted proxy.
pub struct BlockWatch {
    pub(super) state: Arc<engine::EngineState>,
    pub(super) proxied: Option<IpAddr>,
}

/// The rest of an upstream's response.
pub struct LongRelay {
    pub(super) relay: Relay,
    /// Set if the response has failed already. Its client may have left, and its usage still be due.
    pub(super) failure: Option<Failure>,
    pub(super) upstream: Arc<Upstream>,
    pub(super) record: OpenRecord,
    pub(super) block: BlockWatch,
}

/// Records the request when it is dropped. A request that is cut off, as at the end of a drain, is
/// then logged with the same bill that its limits and its usage get.
struct Unrecorded {
    relay: Option<Relay>,
    record: OpenRecord,
    bytes_sent: u64,
}

impl LongResponse {
    pub async fn run(self, client: &mut Downstream) {
        match self {
            LongResponse::Relay(relay) => relay.run(client).await,
            LongResponse::Download(download) => cold_boxed(|| download.run(client)).await,
        }
    }
}

impl BlockWatch {
    async fn until_blocked(&self) {
        match self.proxied {
            Some(ip) => self.state.memory.blocks.until_blocked(ip, clock::now).await,
            None => std::future::pending().await,
        }
    }
}

impl LongDownload {
    async fn run(mut self: Box<Self>, client: &mut Downstream) {
        tokio::select! {
            biased;
            () = self.block.until_blocked() => client.abort(),
            Some(()) = OptionFuture::from(self.revocation.take()) => client.abort(),
            () = self.body.send(client) => {}
        }
        let now = clock::now();
        self.settlement.finish(now).await;
        self.record
            .close(client.bytes_sent(), self.settlement.bill.as_ref(), now);
    }
}

impl LongRelay {
    async fn run(self: Box<Self>, client: &mut Downstream) {
        let mut request = Unrecorded {
            relay: None,
            record: self.record,
            bytes_sent: client.bytes_sent(),
        };
        let relay = request.relay.insert(self.relay);
        let outcome = match self.failure {
            Some(failure) => Err(failure),
            None => tokio::select! {
                biased;
                () = self.block.until_blocked() => Err(Failure::ClientGone),
                outcome = relay.run_to_end(client) => outcome,
            },
        };
        request.bytes_sent = client.bytes_sent();
        request.record.set_grpc_status(client.grpc_status());
        if let Err(failure) = outcome {
            let reporter = Reporter {
                upstream: &self.upstream,
                telemetry: request.record.telemetry(),
                request_id: request.record.request_id(),
            };
            cold_boxed(|| relay.fail(client, failure, reporter)).await;
            request.record.set_grpc_status(client.grpc_status());
        } else if let Some(relay) = request.record_now() {
            cold_boxed(|| relay.release(client, clock::now())).await;
        }
    }
}

impl Unrecorded {
    /// Records the request unless that has been done, and gives back its relay.
    fn record_now(&mut self) -> Option<Relay> {
        let (mut relay, now) = (self.relay.take()?, clock::now());
        relay.settlement.finish_later(now);
        self.record
            .close(self.bytes_sent, relay.settlement.bill.as_ref(), now);
        Some(relay)
    }
}

impl Drop for Unrecorded {
    fn drop(&mut self) {
        self.record_now();
    }
}
