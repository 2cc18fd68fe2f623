//! `buffer_body`: receives a whole body before the request takes anything of the upstream's.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use tokio::time::timeout;
use tracing::warn;

use crate::clock;
use crate::engine::Refusal;
use crate::fair_cap::{Cap, ClientId};
use crate::request::{Invalid, MAX_BODY};
use crate::server::{BodyFault, Downstream, Keep, Spill, SpillError, Spills};
use crate::telemetry::log::Throttle;
use crate::wire::Chunk;

/// Where large bodies wait.
#[derive(Default)]
pub struct Disk {
    spills: Arc<Spills>,
    warnings: Throttle,
}

impl Disk {
    /// Receives what is left of the body. `cap` is on the bytes that all requests have on disk.
    pub async fn receive(
        &self,
        client: &mut Downstream,
        id: ClientId,
        cap: u64,
    ) -> Result<(), Refusal> {
        client
            .invite_body()
            .await
            .map_err(|_| Invalid::from(BodyFault::Broken))?;
        while !client.is_body_read() && client.upload().received() <= MAX_BODY as u64 {
            if next_chunk(client, Keep::WhileSmall).await?.is_last {
                break;
            }
        }
        if !client.is_body_read() {
            let spilled = self.spill(client, id, cap).await;
            let spill = spilled.inspect_err(|_| client.close_after())?;
            client.upload_mut().spilled(spill);
        }
        client.upload_mut().note_buffered();
        Ok(())
    }

    /// Moves what is kept of the body to a file, and receives the rest into that.
    async fn spill(
        &self,
        client: &mut Downstream,
        id: ClientId,
        cap: u64,
    ) -> Result<Spill, Refusal> {
        let _held_up = client.hold_up(2 * MAX_BODY);
        let mut spill = Spill::create(&self.spills, id)
            .await
            .map_err(|error| self.refusal(error))?;
        let mut unwritten = BytesMut::from(client.upload().kept().unwrap_or_default());
        let mut is_whole = false;
        loop {
            if unwritten.len() >= MAX_BODY || is_whole {
                let written = spill.append(unwritten.split().freeze(), cap).await;
                written.map_err(|error| self.refusal(error))?;
            }
            if is_whole {
                return Ok(spill);
            }
            let chunk = tokio::select! {
                biased;
                () = spill.displaced() => return Err(Refusal::Full(Cap::Spilled)),
                chunk = next_chunk(client, Keep::No) => chunk?,
            };
            unwritten.extend_from_slice(&chunk.bytes);
            is_whole = chunk.is_last;
        }
    }

    fn refusal(&self, error: SpillError) -> Refusal {
        if let SpillError::Disk(error) = error
            && self.warnings.allows(Duration::from_secs(10), clock::now())
        {
            let folder = std::env::temp_dir();
            warn!(
                "cannot keep an upload in {}, so it gets 503: {error}",
                folder.display()
            );
        }
        Refusal::Full(Cap::Spilled)
    }
}

async fn next_chunk(client: &mut Downstream, keep: Keep) -> Result<Chunk, Invalid> {
    let Ok(chunk) = timeout(client.body_timeout(), client.read(keep)).await else {
        client.close_after();
        return Err(Invalid::new(408, "the body took too long"));
    };
    Ok(chunk?)
}
