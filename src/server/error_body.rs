//! The body of every error response that Weir itself sends.

use std::sync::OnceLock;

use http::StatusCode;
use serde::Serialize;

/// A problem document, as in RFC 9457.
#[derive(Serialize)]
pub struct Problem<'a> {
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub title: &'static str,
    pub status: u16,
    pub detail: &'a str,
    /// The names of the limits that refuse.
    #[serde(rename = "violated-policies", skip_serializing_if = "<[_]>::is_empty")]
    pub violated: &'a [&'a str],
    /// Whether the client is over its fair share of something that has room for others.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fair_share: bool,
    /// A cache for the JSON of the members above, if many responses have the same values.
    #[serde(skip)]
    pub shared: Option<&'a OnceLock<Vec<u8>>>,
    #[serde(skip)]
    pub own: ProblemDetails<'a>,
}

/// The members that differ from one request to the next.
#[derive(Default)]
pub struct ProblemDetails<'a> {
    /// The time to wait, in seconds.
    pub retry_after: Option<u64>,
    pub request_id: &'a str,
    pub error: Option<SdkError>,
}

/// The same problem, as the SDKs of language models read one.
#[derive(Serialize)]
pub struct SdkError {
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub code: &'static str,
    pub message: String,
}

impl<'a> Problem<'a> {
    pub const CONTENT_TYPE: &'static str = "application/problem+json";

    /// A problem of type `about:blank`, which means no more than its status does.
    pub fn new(status: u16, detail: &'a str) -> Problem<'a> {
        let title = Problem::reason(status);
        Problem {
            kind: "about:blank",
            title,
            status,
            detail,
            violated: &[],
            fair_share: false,
            shared: None,
            own: ProblemDetails::default(),
        }
    }

    /// The status in words, as `Too Many Requests`.
    pub fn reason(status: u16) -> &'static str {
        StatusCode::from_u16(status)
            .ok()
            .and_then(|status| status.canonical_reason())
            .unwrap_or("Error")
    }

    /// One line of JSON.
    pub fn json(&self) -> Vec<u8> {
        const INFALLIBLE: &str = "text and numbers can always be written";
        let common = || serde_json::to_vec(self).expect(INFALLIBLE);
        let mut text = Vec::with_capacity(320);
        match self.shared {
            Some(shared) => text.extend_from_slice(shared.get_or_init(common)),
            None => text.append(&mut common()),
        }
        // The object is opened again for the members that differ.
        text.pop();
        if let Some(seconds) = self.own.retry_after {
            text.extend_from_slice(br#","retry_after":"#);
            text.extend_from_slice(itoa::Buffer::new().format(seconds).as_bytes());
        }
        if !self.own.request_id.is_empty() {
            text.extend_from_slice(br#","request_id":"#);
            serde_json::to_writer(&mut text, self.own.request_id).expect(INFALLIBLE);
        }
        if let Some(error) = &self.own.error {
            text.extend_from_slice(br#","error":"#);
            serde_json::to_writer(&mut text, error).expect(INFALLIBLE);
        }
        text.extend_from_slice(b"}\n");
        text
    }
}
