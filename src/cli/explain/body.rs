//! Reads a body that is all at hand, as the proxy would read it from a client.

use bytes::Bytes;

use crate::policy::{BodyNeed, Identity, Pipeline, Stage};
use crate::request::{Body, Invalid, MAX_BODY, PromptReader, Request};

/// The body as the pipeline needs it, with its prompt if it has one. `None` unless the pipeline reads it.
pub fn read_whole_body(
    pipeline: &Pipeline<'_>,
    request: &Request<'_>,
    identity: &Identity<'_>,
    bytes: Bytes,
) -> Result<Option<Body>, Invalid> {
    let mut body = read_fields(pipeline, request, identity, bytes.clone())?;
    if pipeline.has_prompt() {
        body.get_or_insert_default().prompt = Some(Box::new(PromptReader::read(&bytes)));
    }
    Ok(body)
}

fn read_fields(
    pipeline: &Pipeline<'_>,
    request: &Request<'_>,
    identity: &Identity<'_>,
    bytes: Bytes,
) -> Result<Option<Body>, Invalid> {
    let head = &request.head;
    if !pipeline
        .stages()
        .iter()
        .any(|stage| matches!(stage, Stage::ReadBody(need) if *need > BodyNeed::Unread))
    {
        return Ok(None);
    }
    if bytes.is_empty() {
        return Ok(Some(Body::default()));
    }
    if bytes.len() <= MAX_BODY {
        return Ok(Some(Body::new(head.headers, bytes, None)));
    }
    let (start, rest) = bytes.split_at(MAX_BODY);
    for mut scanner in pipeline.scanners(request, identity) {
        scanner
            .begin(start)
            .and_then(|()| scanner.feed(rest))
            .map_err(|detail| Invalid::new(400, detail))?;
    }
    Ok(Some(Body::new(
        head.headers,
        bytes.slice(..MAX_BODY),
        Some(Body::too_large()),
    )))
}
