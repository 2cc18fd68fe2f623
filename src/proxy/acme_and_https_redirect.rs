//! What is answered before any route or limit: an authority's challenge, and a plain listener's
//! redirect to HTTPS.

use super::context::Origin;
use super::local_reply::Response;
use crate::acme::CertStore;
use crate::request::{Head, Scheme};
use crate::server::Problem;

const CHALLENGES: &[u8] = b"/.well-known/acme-challenge/";
const HTTPS_PORT: u16 = 443;

/// `None` unless the request is for a challenge that is pending. Any other may be the backend's.
pub fn challenge(head: &Head<'_>, certificates: &CertStore) -> Option<Response> {
    let proof = certificates.proof(head.target.strip_prefix(CHALLENGES)?)?;
    Some(Response::new(200, Origin::Gateway).with_body("application/octet-stream", proof))
}

/// `None` if the client uses HTTPS already, to a trusted proxy.
pub fn redirect(head: &Head<'_>, port: Option<u16>) -> Option<Response> {
    if head.scheme == Scheme::Https {
        return None;
    }
    if head.host().is_empty() || !head.has_valid_authority() {
        let problem = Problem::new(
            400,
            "the request names no host to which it could be redirected",
        );
        return Some(
            Response::new(400, Origin::Gateway).with_body(Problem::CONTENT_TYPE, problem.json()),
        );
    }
    let port = port
        .filter(|port| *port != HTTPS_PORT)
        .map(|port| format!(":{port}"))
        .unwrap_or_default();
    let target = if head.target.starts_with(b"/") {
        head.target
    } else {
        b"/"
    };
    let mut response = Response::new(308, Origin::Gateway);
    let location = [b"https://", head.host(), port.as_bytes(), target];
    response.headers.add_chunks("Location", &location);
    Some(response)
}
