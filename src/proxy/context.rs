//! What every step of one request shares: who sent it, and the config that it is served under.

use http::HeaderMap;

use super::client_info::Caller;
use super::{Settings, header_edits, rate_limit_headers, visitor_cookie};
use crate::engine::{DecisionInfo, Engine};
use crate::limit::Time;
use crate::policy::{Policy, TemplateVars};
use crate::request::Head;
use crate::wire::HeaderBuf;

/// One request, apart from its socket.
#[derive(Clone, Copy)]
pub struct RequestContext<'a> {
    pub engine: &'a Engine,
    pub settings: &'a Settings,
    pub caller: &'a Caller,
}

/// A request together with what was decided about it. A response is made from this alone.
#[derive(Clone, Copy)]
pub struct Decided<'a> {
    pub context: RequestContext<'a>,
    pub head: Head<'a>,
    pub info: &'a DecisionInfo<'a>,
    pub is_grpc: bool,
}

/// Who has made a response, which decides the headers that Weir adds to it.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// The route's action, with the upstream's own headers if it forwards. The response gets the
    /// rate-limit headers and the route's `response_headers`.
    Route(Option<&'a HeaderMap>),
    /// A limit. The response gets the rate-limit headers and the file's `response_headers`.
    Limit,
    /// Weir, for any other reason. The response gets the file's `response_headers`.
    Gateway,
}

impl<'a> RequestContext<'a> {
    pub fn policy(self) -> &'a Policy {
        &self.engine.policy
    }
}

impl<'a> Decided<'a> {
    /// The values for the names in a template.
    pub fn vars(&self) -> TemplateVars<'a> {
        let (routes, caller) = (&self.context.policy().routes, self.context.caller);
        TemplateVars {
            head: self.head,
            ip: caller.ip,
            identity: &self.info.identity,
            route: (self.info.route).map(|found| (&routes[found.route], found.reading)),
            request_id: caller.request_id(),
            status: None,
            retry_after: None,
        }
    }

    /// Adds Weir's own headers to a response. Every response passes through here.
    #[inline]
    pub fn add_headers(
        &self,
        headers: &mut HeaderBuf,
        origin: Origin<'_>,
        (status, retry_after): (u16, Option<u64>),
        now: Time,
    ) {
        let RequestContext {
            settings, engine, ..
        } = self.context;
        let mut edits = &settings.headers;
        let mut of_upstream = &HeaderMap::new();
        if let (Origin::Route(upstream), Some(found)) = (origin, self.info.route) {
            edits = &engine.policy.routes[found.route].options.response_headers;
            of_upstream = upstream.unwrap_or(of_upstream);
        }
        if !matches!(origin, Origin::Gateway) {
            let verdicts = &self.info.verdicts;
            rate_limit_headers::add(headers, of_upstream, verdicts, &settings.dialects, now);
        }
        if !edits.is_empty() {
            let vars = TemplateVars {
                status: Some(status),
                retry_after,
                ..self.vars()
            };
            header_edits::apply(edits, &vars, headers);
        }
        if let Some(sign_in) = &self.info.identity.sign_in
            && !sign_in.cookies.is_empty()
        {
            sign_in
                .cookies
                .iter()
                .for_each(|cookie| headers.add("Set-Cookie", cookie));
            // A shared cache must not give a renewed session to another client.
            headers.remove(&header_edits::CACHE_CONTROLS);
            headers.add("Cache-Control", "private, no-store");
        }
        if engine.policy.visitors.is_some() && matches!(origin, Origin::Route(_)) {
            visitor_cookie::add_to_response(
                engine,
                (&self.head, self.info),
                (status, headers),
                now,
            );
        }
    }
}
