//! Keeps a `rewrite` from being a way round another route.
//!
//! If `/v1/*` is rewritten to `/api/*`, then `/v1/login` reaches the same code as `/api/login`. So
//! the rewritten request is routed too, and whatever guards that route guards this request as well.

use smallvec::SmallVec;

use super::{Context, Facts, Identity, Match, Policy, Route};
use crate::request::{Head, Invalid, Request, Target};

impl Policy {
    /// What a template can tell of a request before it has an id or an answer.
    pub fn facts<'a>(
        &'a self,
        request: &Request<'a>,
        identity: &'a Identity<'a>,
        found: Option<Match>,
    ) -> Facts<'a> {
        Facts {
            head: request.head,
            ip: request.ip,
            identity,
            route: found.map(|found| (&self.routes[found.route], found.reading)),
            request_id: "",
            status: None,
            retry_after: None,
        }
    }

    /// The route on whose ground a request lands once it is rewritten: the earliest that matches
    /// and either denies or has the same upstream. `None` if that one matches the request as it was
    /// sent too, since the file has then put the rewriting route before it on purpose.
    pub(super) fn onward(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
        found: Match,
    ) -> Result<Option<&Route>, Invalid> {
        let own = &self.routes[found.route];
        let Some(template) = &own.rewrite else {
            return Ok(None);
        };
        let text = self
            .facts(request, identity, Some(found))
            .rewritten(template)?;
        let head = Head {
            target: &text,
            ..request.head
        };
        let rewritten = Request {
            head,
            target: &Target::parse(head.path())?,
            ..*request
        };

        let as_sent = self.matching(request, identity)?;
        let mut others = self
            .matching(&rewritten, identity)?
            .into_iter()
            .filter(|&index| {
                let route = &self.routes[index];
                index != found.route && (route.deny.is_some() || route.upstream == own.upstream)
            });
        Ok(others
            .next()
            .filter(|index| !as_sent.contains(index))
            .map(|index| &self.routes[index]))
    }

    /// Every route that matches, in the file's order.
    fn matching(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<SmallVec<[usize; 8]>, Invalid> {
        let context = Context {
            request: *request,
            identity,
            route: None,
            attempt: None,
        };
        let mut matching = SmallVec::<[usize; 8]>::new();
        for path in request.target.resolved() {
            let mut candidates = SmallVec::<[usize; 8]>::new();
            self.router.candidates(path, |index| candidates.push(index));
            for index in candidates {
                if self.routes[index].accepts(&context, path)? {
                    matching.push(index);
                }
            }
        }
        matching.sort_unstable();
        Ok(matching)
    }
}
