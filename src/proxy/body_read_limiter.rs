//! Reads the bodies that a decision needs, a bounded number at once.

use crate::engine::{CappedWork, Refusal};
use crate::fair_cap::{Cap, ClientId};
use crate::policy::BodyNeed;
use crate::request::Body;
use crate::server::Downstream;

const MAX_BODIES_BEING_READ: usize = 1_024;

#[derive(Default)]
pub struct BodyReaders(CappedWork<MAX_BODIES_BEING_READ>);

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
        let body = match self.0.run(id, client.read_start()).await {
            Some(read) => read?,
            // What has come of it is then watched with the rest.
            None if need == BodyNeed::IfReadable => client.body_so_far(Some(Body::too_large())),
            None => return Err(Refusal::Full(Cap::Bodies)),
        };
        need.check(&body)?;
        Ok(body)
    }
}
