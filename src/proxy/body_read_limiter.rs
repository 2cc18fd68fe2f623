//! Reads the bodies that a decision needs, a bounded number at once.

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::engine::Refusal;
use crate::fair_cap::{Cap, ClientId, FairCap, Ticket};
use crate::policy::BodyNeed;
use crate::request::{Body, Invalid};
use crate::server::Downstream;

const MAX_BODIES_BEING_READ: usize = 1_024;

/// Each reader's sender is dropped when it must give way.
#[derive(Default)]
pub struct BodyReaders(Mutex<FairCap<oneshot::Sender<()>>>);

struct Reader<'a> {
    readers: &'a BodyReaders,
    ticket: Ticket,
    displaced: oneshot::Receiver<()>,
}

impl BodyReaders {
    /// As much of the body as `need` asks for.
    pub async fn read(
        &self,
        client: &mut Downstream,
        id: ClientId,
        need: BodyNeed,
    ) -> Result<Body, Refusal> {
        if need == BodyNeed::Unread || !client.has_body() {
            return Ok(Body::default());
        }
        // What is sure to be refused is not invited.
        if need > BodyNeed::IfReadable {
            Body::check_encoding(&client.request().headers)?;
        }
        if need == BodyNeed::Required && client.is_declared_too_large() {
            return Err(Body::too_large().into());
        }
        let body = match self.read_start(client, id).await {
            Some(read) => read?,
            // What has come of it is then watched with the rest.
            None if need == BodyNeed::IfReadable => client.body_so_far(Some(Body::too_large())),
            None => return Err(Refusal::Full(Cap::Bodies)),
        };
        need.check(&body)?;
        Ok(body)
    }

    /// `None` if it has had to give way.
    async fn read_start(
        &self,
        client: &mut Downstream,
        id: ClientId,
    ) -> Option<Result<Body, Invalid>> {
        let mut reader = self.enter(id)?;
        tokio::select! {
            biased;
            read = client.read_start() => Some(read),
            _ = &mut reader.displaced => None,
        }
    }

    fn enter(&self, id: ClientId) -> Option<Reader<'_>> {
        let mut readers = self.0.lock();
        if readers.len() >= MAX_BODIES_BEING_READ {
            readers.displace_oldest(id)?;
        }
        let (sender, displaced) = oneshot::channel();
        Some(Reader {
            readers: self,
            ticket: readers.enter(id, sender),
            displaced,
        })
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.readers.0.lock().leave(self.ticket);
    }
}
