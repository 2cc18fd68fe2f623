//! Tells whether a request follows a page that its client has just been given, as that page's assets do.

use super::Admission;
use crate::engine::fair::page_loads::PageLoads;
use crate::fair_cap::ClientId;
use crate::limit::Time;
use crate::policy::Class;
use crate::request::Request;

impl<'e> Admission<'e> {
    /// The pages that are loading, and the request's address among them.
    pub(super) fn page_loads(&self, request: &Request<'_>) -> (&'e PageLoads, ClientId) {
        let engine = self.engine;
        let address = engine.policy.client_ip.id(request.ip);
        // A page that a stranger was given must not buy a place ahead of the returning visitors. So a request
        // with an old cookie follows only a page that was asked for with the same cookie.
        let has_old_cookie = (self.info.identity.visitor.as_ref())
            .is_some_and(|visitor| matches!(visitor.class(), Class::Returning | Class::Known));
        let with_cookie = self.with_cookie(address).filter(|_| has_old_cookie);
        (&engine.state.page_loads, with_cookie.unwrap_or(address))
    }

    /// Combines `address` with the id of the request's visitor cookie, if it has one.
    fn with_cookie(&self, address: ClientId) -> Option<ClientId> {
        Some(!address ^ self.info.identity.visitor.as_ref()?.cookie?.id)
    }

    /// Notes an admitted page, so that its assets go first.
    pub(super) fn note_page(&self, request: &Request<'_>, now: Time) {
        let (pages, key) = self.page_loads(request);
        pages.note_page(key, now);
        // A new cookie may become an old one before the assets are asked for.
        let address = self.engine.policy.client_ip.id(request.ip);
        if let Some(with_cookie) = self.with_cookie(address).filter(|_| key == address) {
            pages.note_page(with_cookie, now);
        }
    }
}
