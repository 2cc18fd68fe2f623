//! Reads the bodies that a decision needs, a bounded number at once.

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::crowd::{Cap, ClientId, Crowd, Ticket};
use crate::engine::Refusal;
use crate::policy::BodyNeed;
use crate::request::Body;
use crate::server::Client;

const MAX_BODIES_BEING_READ: usize = 1_024;

/// Each reader's sender is dropped when it must give way.
#[derive(Default)]
pub struct BodyReaders(Mutex<Crowd<oneshot::Sender<()>>>);

struct Reader<'a> {
    readers: &'a BodyReaders,
    ticket: Ticket,
    displaced: oneshot::Receiver<()>,
}

impl BodyReaders {
    /// The body, or an empty one if nothing looks at it, or only shadow limits want it and it cannot be read.
    pub async fn read(
        &self,
        client: &mut Client,
        id: ClientId,
        need: BodyNeed,
    ) -> Result<Body, Refusal> {
        if need == BodyNeed::Unread {
            return Ok(Body::default());
        }
        match self.read_strictly(client, id).await {
            Err(_) if need == BodyNeed::IfReadable && client.upload.fault().is_none() => {
                Ok(Body::default())
            }
            read => read,
        }
    }

    async fn read_strictly(&self, client: &mut Client, id: ClientId) -> Result<Body, Refusal> {
        if !client.has_body() {
            return Ok(Body::default());
        }
        Body::check_encoding(&client.request().headers)?;
        let mut reader = self.enter(id).ok_or(Refusal::Full(Cap::Bodies))?;
        let bytes = tokio::select! {
            biased;
            read = client.read_whole() => read?,
            _ = &mut reader.displaced => return Err(Refusal::Full(Cap::Bodies)),
        };
        Ok(Body::parse(&client.request().headers, bytes)?)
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
