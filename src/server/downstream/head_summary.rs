//! Notes in one pass which of the rarer headers a request has.
//!
//! Several steps of every request ask for these headers, and most requests lack them. Each lookup in the
//! header map costs more than this whole pass.

use http::header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderValue};

/// What one pass over a request's headers has found.
#[derive(Default)]
pub struct HeadSummary {
    /// The first `Host` header.
    pub host: Option<HeaderValue>,
    /// Whether there is a `Content-Length` or a `Transfer-Encoding`.
    pub has_framing: bool,
    pub has_connection: bool,
    pub has_upgrade: bool,
    pub has_authorization: bool,
}

impl HeadSummary {
    pub fn of(headers: &HeaderMap) -> HeadSummary {
        let mut summary = HeadSummary::default();
        for (name, value) in headers {
            match *name {
                HOST if summary.host.is_none() => summary.host = Some(value.clone()),
                CONTENT_LENGTH | TRANSFER_ENCODING => summary.has_framing = true,
                CONNECTION => summary.has_connection = true,
                UPGRADE => summary.has_upgrade = true,
                AUTHORIZATION => summary.has_authorization = true,
                _ => {}
            }
        }
        summary
    }
}
