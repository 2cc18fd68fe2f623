//! The responses of routes that have no upstream: `redirect` and `respond`.

use super::context::{Decided, Origin, RequestContext};
use super::local_reply::Response;
use super::usage_response;
use crate::engine::Permit;
use crate::limit::Time;
use crate::policy::{Reply, ReplyBody, TemplateVars};
use crate::server::Downstream;

/// Responds to an admitted request, and finishes its permit.
pub async fn send(
    context: RequestContext<'_>,
    client: &mut Downstream,
    permit: &mut Permit<'_>,
    reply: &Reply,
    now: Time,
) {
    let status = reply.status();
    permit
        .responded_locally(status, context.caller.scheme, now)
        .await;
    permit.finish(now).await;

    let mut usage = serde_json::Value::Null;
    if let Reply::Usage = reply {
        usage = usage_response::of(context.engine, &permit.info().identity, now).await;
    }
    let make = |request: &Decided<'_>| {
        let mut response = Response::new(status, Origin::Route(None));
        let vars = TemplateVars {
            status: Some(status),
            ..request.vars()
        };
        match reply {
            Reply::Usage => {
                response.headers.add("Cache-Control", "no-store");
                response.with_body("application/json", usage.to_string())
            }
            Reply::Redirect { to, .. } => {
                response.headers.add("Location", vars.location(to));
                response
            }
            Reply::Respond {
                content_type, body, ..
            } => match body {
                ReplyBody::Template(template) => {
                    response.with_body(content_type, vars.fill(template))
                }
                ReplyBody::Fixed(bytes) => response.with_body(content_type, bytes.clone()),
            },
        }
    };
    context.respond(client, permit.info(), make, now).await;
}
