//! The body of every error that Weir itself answers with.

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
    /// In seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub request_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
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

    /// One that means no more than its status does.
    pub fn new(status: u16, detail: &'a str) -> Problem<'a> {
        let title = Problem::reason(status);
        Problem {
            kind: "about:blank",
            title,
            status,
            detail,
            violated: &[],
            fair_share: false,
            retry_after: None,
            request_id: "",
            error: None,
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
        let mut text = Vec::with_capacity(320);
        serde_json::to_writer(&mut text, self).expect("text and numbers can always be written");
        text.push(b'\n');
        text
    }
}
