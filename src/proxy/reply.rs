//! The answers of routes that have no upstream: `redirect` and `respond`.

use bytes::Bytes;
use http::HeaderMap;

use super::refuse::Refuser;
use super::{edits, quota, statement};
use crate::engine::{Engine, Permit};
use crate::limit::Time;
use crate::policy::{Answer, Facts, Reply, ReplyBody};
use crate::server::Client;
use crate::wire::Fields;

/// Answers an admitted request, and finishes its permit.
pub async fn send(
    refuser: Refuser<'_>,
    engine: &Engine,
    client: &mut Client,
    permit: &mut Permit<'_>,
    reply: &Reply,
    now: Time,
) {
    let status = reply.status();
    let headers = &HeaderMap::new();
    permit.sent();
    permit
        .answered(&Answer::new(status, headers), refuser.caller.scheme, now)
        .await;
    permit.finish(now).await;

    let facts = Facts {
        status: Some(status),
        ..refuser.facts(client, permit.findings())
    };
    let mut fields = Fields::default();
    let body = match reply {
        Reply::Usage => {
            fields.add("Content-Type", "application/json");
            fields.add("Cache-Control", "no-store");
            statement::of(engine, facts.identity, now)
                .await
                .to_string()
                .into()
        }
        Reply::Redirect { to, .. } => {
            fields.add("Location", facts.location(to));
            Bytes::new()
        }
        Reply::Respond {
            content_type, body, ..
        } => {
            fields.add("Content-Type", content_type);
            match body {
                ReplyBody::Template(template) => facts.fill(template).into(),
                ReplyBody::Fixed(bytes) => bytes.clone(),
            }
        }
    };
    quota::add(
        &mut fields,
        headers,
        &permit.findings().verdicts,
        &refuser.settings.dialects,
        now,
    );
    edits::apply(
        &permit.route().handling.response_headers,
        &facts,
        &mut fields,
    );
    client.respond(status, fields, body).await;
}
