//! Requests that Weir makes for itself: health checks, JWKS, and commands to a running gateway.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue, Method};
use pingora::http::RequestHeader;

use super::resolve::addresses;
use super::tls::Tls;
use super::{Connection, Event, Needs, Scheme, Server, UpstreamTls, describe, parse_url};
use crate::wire::{Fields, Piece};

const MAX_ANSWER: usize = 16 << 20;

pub struct Fetched {
    pub status: u16,
    pub body: Vec<u8>,
}

/// One whole exchange within `within`, trying each of the host's addresses. The error is the cause,
/// in words.
pub async fn fetch(
    method: Method,
    url: &str,
    headers: &[(HeaderName, HeaderValue)],
    body: Bytes,
    within: Duration,
) -> Result<Fetched, String> {
    let (endpoint, target) = parse_url(url)?;
    let tls = (endpoint.scheme == Scheme::Https)
        .then(|| Tls::new(&UpstreamTls::default()))
        .transpose()?
        .map(Arc::new);
    let mut cause = "its name has no address".to_owned();
    for address in addresses(&endpoint).await? {
        let server = Server::new(endpoint.clone(), address, tls.clone());
        match server.connect(Needs::Any, within, within).await {
            Ok(connection) => {
                return exchange(&server, connection, method, &target, headers, body, within).await;
            }
            Err(error) => cause = error.to_string(),
        }
    }
    Err(cause)
}

pub(super) async fn exchange(
    server: &Server,
    mut connection: Connection,
    method: Method,
    target: &str,
    headers: &[(HeaderName, HeaderValue)],
    body: Bytes,
    within: Duration,
) -> Result<Fetched, String> {
    let exchange = async {
        let mut fields = Fields::default();
        fields.add("Host", &server.authority);
        fields.add("user-agent", "weir");
        headers
            .iter()
            .for_each(|(name, value)| fields.set(name, value));
        if method != Method::GET {
            fields.framing.insert(CONTENT_LENGTH, body.len().into());
        }
        let head = Box::new(RequestHeader::build_no_case(
            method,
            target.as_bytes(),
            None,
        )?);
        connection.send_head(head, fields, body.is_empty()).await?;
        // A body is sent only over HTTP/1, where it goes out as the answer is awaited.
        if !body.is_empty() {
            connection.send_body(Piece::last(body)).await?;
        }
        let mut fetched = Fetched {
            status: 0,
            body: Vec::new(),
        };
        while fetched.body.len() <= MAX_ANSWER {
            let event = connection.receive().await?;
            match &event {
                Event::Head { status, .. } => fetched.status = status.as_u16(),
                Event::Body(piece) => fetched.body.extend_from_slice(&piece.bytes),
                Event::Trailers(_) => {}
            }
            if event.is_last() {
                return Ok(fetched);
            }
        }
        Err(pingora::Error::new_str("the answer is over 16 MiB"))
    };
    let outcome = tokio::time::timeout(within, exchange)
        .await
        .map_err(|_| format!("no answer within {within:?}"))?;
    outcome.map_err(|error| describe(&error))
}
