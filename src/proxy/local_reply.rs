//! A whole response that Weir makes itself: an error, a redirect, or a route's `respond`.

use bytes::Bytes;

use super::context::{Decided, Origin, RequestContext};
use crate::engine::DecisionInfo;
use crate::limit::Time;
use crate::server::{Asker, Downstream};
use crate::wire::HeaderBuf;

pub struct Response {
    pub status: u16,
    pub headers: HeaderBuf,
    pub body: Bytes,
    pub origin: Origin<'static>,
    /// The value of its `Retry-After`, in seconds.
    pub retry_after: Option<u64>,
}

impl Response {
    pub fn new(status: u16, origin: Origin<'static>) -> Response {
        Response {
            status,
            headers: HeaderBuf::default(),
            body: Bytes::new(),
            origin,
            retry_after: None,
        }
    }

    pub fn with_body(mut self, content_type: &str, body: impl Into<Bytes>) -> Response {
        self.headers.add("Content-Type", content_type);
        self.body = body.into();
        self
    }
}

impl<'a> RequestContext<'a> {
    /// The request that `client` has sent, with what was decided about it.
    #[inline]
    pub fn decided(self, client: &'a Downstream, info: &'a DecisionInfo<'a>) -> Decided<'a> {
        Decided {
            context: self,
            head: client.head(),
            info,
            // A gRPC error has status 200, which a proxy that asks for a decision would take for permission.
            is_grpc: client.is_grpc() && self.caller.peer.decide.is_none(),
        }
    }

    /// Makes a response with `make`, adds Weir's own headers, and sends it.
    pub async fn respond(
        self,
        client: &mut Downstream,
        info: &DecisionInfo<'_>,
        make: impl FnOnce(&Decided<'_>) -> Response,
        now: Time,
    ) {
        let (status, headers, body) = {
            let request = self.decided(client, info);
            let Response {
                status,
                mut headers,
                body,
                origin,
                retry_after,
            } = make(&request);
            request.add_headers(&mut headers, origin, (status, retry_after), now);
            // nginx turns every status but 2xx, 401 and 403 into 500. It also drops a body, and with it the connection.
            let (status, body) = match self.caller.peer.decide {
                Some((Asker::Nginx, _)) if status >= 300 => {
                    headers.add_number("X-Weir-Status", status.into());
                    (403, Bytes::new())
                }
                _ => (status, body),
            };
            // gRPC has the status of an error in a header, under an HTTP status of 200.
            let is_grpc_error = request.is_grpc && headers.values("grpc-status").next().is_some();
            (if is_grpc_error { 200 } else { status }, headers, body)
        };
        client.respond(status, headers, body).await;
    }
}
