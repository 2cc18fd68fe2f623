//! The answers that Weir gives itself: a problem document, a page for a browser, or a gRPC status.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::StatusCode;
use http::header::ACCEPT;

use super::call::Call;
use super::{Client, quota};
use crate::engine::{Refusal, Verdict};
use crate::wire::Fields;

const PAGE: &str = include_str!("answer.html");
const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
const PROBLEM_JSON: &str = "application/problem+json";
const EXPOSED: &str = "Retry-After, RateLimit, RateLimit-Policy, RateLimit-Limit, RateLimit-Remaining, RateLimit-Reset, \
    X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset";

pub struct Problem<'a> {
    pub status: u16,
    /// `None` for a refusal by limits, which they describe.
    detail: Option<Cow<'a, str>>,
    retry_after: Option<Duration>,
}

/// RFC 9457.
struct Document<'a> {
    /// This, the title and the id need no escaping.
    kind: &'static str,
    title: &'static str,
    status: u16,
    detail: &'a str,
    violated: &'a [&'a str],
    retry_after: Option<u64>,
    request_id: &'a str,
}

impl<'a> Problem<'a> {
    /// When a 503 will end cannot be known, so it asks for a second.
    pub fn new(status: u16, detail: impl Into<Cow<'a, str>>) -> Problem<'a> {
        Problem {
            status,
            detail: Some(detail.into()),
            retry_after: (status == 503).then_some(Duration::from_secs(1)),
        }
    }

    pub fn of(refusal: &'a Refusal) -> Problem<'a> {
        match refusal {
            Refusal::Limited { retry_after } => Problem {
                status: 429,
                detail: None,
                retry_after: *retry_after,
            },
            _ => Problem::new(refusal.status(), refusal.detail().unwrap_or_default()),
        }
    }
}

impl<'a> Document<'a> {
    fn new(status: u16, detail: &'a str) -> Document<'a> {
        let title = StatusCode::from_u16(status)
            .ok()
            .and_then(|status| status.canonical_reason())
            .unwrap_or("Error");
        Document {
            kind: "about:blank",
            title,
            status,
            detail,
            violated: &[],
            retry_after: None,
            request_id: "",
        }
    }

    /// Put together by hand, since a flood asks for it often and most of it is the same each time.
    fn json(&self) -> Vec<u8> {
        let mut text = Vec::with_capacity(320);
        let mut number = itoa::Buffer::new();
        let add = |text: &mut Vec<u8>, pieces: &[&str]| {
            pieces
                .iter()
                .for_each(|piece| text.extend_from_slice(piece.as_bytes()))
        };
        add(
            &mut text,
            &[
                "{\"type\":\"",
                self.kind,
                "\",\"title\":\"",
                self.title,
                "\",\"status\":",
                number.format(self.status),
                ",\"detail\":",
            ],
        );
        let _ = serde_json::to_writer(&mut text, self.detail);
        if !self.violated.is_empty() {
            add(&mut text, &[",\"violated-policies\":"]);
            let _ = serde_json::to_writer(&mut text, self.violated);
        }
        if let Some(seconds) = self.retry_after {
            add(&mut text, &[",\"retry_after\":", number.format(seconds)]);
        }
        if !self.request_id.is_empty() {
            add(&mut text, &[",\"request_id\":\"", self.request_id, "\""]);
        }
        add(&mut text, &["}\n"]);
        text
    }
}

impl Call<'_> {
    pub(super) async fn answer(&mut self, problem: &Problem<'_>) {
        let (fields, body) = self.compose(problem);
        self.status = Some(problem.status);
        self.client
            .respond(
                if self.client.is_grpc() {
                    200
                } else {
                    problem.status
                },
                fields,
                body,
            )
            .await;
    }

    fn compose(&self, problem: &Problem<'_>) -> (Fields, Bytes) {
        let settings = &self.snapshot.settings.response;
        let jitter = || {
            Duration::from_micros(fastrand::u64(
                ..=crate::limit::micros(settings.retry_jitter),
            ))
        };
        let wait = problem
            .retry_after
            .map(|wait| wait.saturating_add(jitter()));
        let decisive = || {
            self.admission
                .decisive()
                .map_or("", |verdict| &self.snapshot.engine.wording(&verdict).detail)
        };
        let detail = match &problem.detail {
            Some(detail) => Cow::Borrowed(&**detail),
            None if wait.is_none() => format!(
                "the request costs more than can ever be admitted: {}",
                decisive()
            )
            .into(),
            None => decisive().into(),
        };
        let mut document = Document::new(problem.status, &detail);
        (document.retry_after, document.request_id) =
            (wait.map(|wait| quota::seconds(wait).max(1)), self.id());

        let mut fields = Fields::default();
        document
            .retry_after
            .iter()
            .for_each(|&seconds| fields.add_number("Retry-After", seconds));
        fields.add("Cache-Control", "no-store");
        let violated: smallvec::SmallVec<[&str; 4]>;
        if problem.detail.is_none() {
            quota::add(
                &mut fields,
                &HeaderMap::new(),
                &self.admission,
                &settings.dialects,
                self.now,
            );
            violated = self
                .admission
                .verdicts()
                .filter(Verdict::refuses)
                .map(|verdict| verdict.limit.name.as_str())
                .collect();
            (document.kind, document.title, document.violated) =
                (QUOTA_EXCEEDED, "Quota Exceeded", &violated);
        } else if problem.status == 401 {
            fields.add("WWW-Authenticate", "Bearer");
        }
        self.add_cors(&mut fields);

        let accept = self
            .client
            .request()
            .headers
            .get(ACCEPT)
            .map(|accept| accept.as_bytes())
            .unwrap_or_default();
        let (kind, body) = if self.client.is_grpc() {
            add_grpc_status(&mut fields, &document, wait);
            ("application/grpc", Vec::new())
        } else if accept
            .windows(9)
            .any(|kind| kind.eq_ignore_ascii_case(b"text/html"))
        {
            let template = settings
                .html
                .as_deref()
                .filter(|_| problem.status == 429)
                .unwrap_or(PAGE);
            (
                "text/html; charset=utf-8",
                page(template, &document).into_bytes(),
            )
        } else {
            (PROBLEM_JSON, document.json())
        };
        fields.add("Content-Type", kind);
        (fields, body.into())
    }

    /// Credentials are allowed too, since the answer holds nothing of the application's.
    fn add_cors(&self, fields: &mut Fields) {
        let Some(origin) = self
            .snapshot
            .engine
            .policy
            .allowed_origin(&self.client.request().headers)
        else {
            return;
        };
        fields.add("Access-Control-Allow-Origin", origin);
        fields.add("Access-Control-Allow-Credentials", "true");
        fields.add("Access-Control-Expose-Headers", EXPOSED);
        fields.add("Vary", "Origin");
    }
}

fn page(template: &str, document: &Document<'_>) -> String {
    let title = Document::new(document.status, "").title;
    let seconds = document
        .retry_after
        .map(|seconds| seconds.to_string())
        .unwrap_or_default();
    let page = template
        .replace("{{retry_after}}", &seconds)
        .replace("{{request_id}}", document.request_id);
    if template != PAGE {
        return page;
    }
    let advice = match document.retry_after {
        Some(1) => "Please try again in a second.".to_owned(),
        Some(seconds @ ..120) => format!("Please try again in {seconds} seconds."),
        Some(seconds @ ..7_200) => format!("Please try again in {} minutes.", seconds.div_ceil(60)),
        Some(seconds) => format!("Please try again in {} hours.", seconds.div_ceil(3_600)),
        None => String::new(),
    };
    page.replace("{{title}}", title)
        .replace("{{advice}}", &advice)
        .replace("{{detail}}", &escape_html(document.detail))
}

/// Makes text safe to stand in a page, as content or as a quoted attribute.
fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

/// The gRPC status that stands for an HTTP one.
pub fn grpc_code(status: u16) -> u64 {
    match status {
        400 | 415 => 3,
        408 | 504 => 4,
        403 => 7,
        413 | 429 => 8,
        404 => 12,
        502 | 503 => 14,
        401 => 16,
        _ => 2,
    }
}

/// A trailers-only answer. A negative pushback tells the client not to retry.
fn add_grpc_status(fields: &mut Fields, document: &Document<'_>, wait: Option<Duration>) {
    fields.add_number("grpc-status", grpc_code(document.status));
    const ESCAPED: &percent_encoding::AsciiSet = &percent_encoding::CONTROLS.add(b'%');
    fields.add(
        "grpc-message",
        percent_encoding::utf8_percent_encode(document.detail, ESCAPED).to_string(),
    );
    match wait {
        Some(wait) => fields.add_number(
            "grpc-retry-pushback-ms",
            wait.as_micros().div_ceil(1_000).min(i32::MAX as u128) as u64,
        ),
        None if document.status == 429 => fields.add("grpc-retry-pushback-ms", "-1"),
        None => {}
    }
}

/// Answers a head that Pingora could not parse.
pub async fn malformed(mut client: Client) {
    let mut fields = Fields::default();
    fields.add("Content-Type", PROBLEM_JSON);
    client
        .respond_blind(
            fields,
            Document::new(400, "the request is not valid HTTP")
                .json()
                .into(),
        )
        .await;
}

/// A whole HTTP/1.1 answer, for a client that has not sent a whole head.
pub fn raw(status: u16, detail: &str) -> String {
    let document = Document::new(status, detail);
    let (title, body) = (
        document.title,
        String::from_utf8(document.json()).unwrap_or_default(),
    );
    format!(
        "HTTP/1.1 {status} {title}\r\nContent-Type: {PROBLEM_JSON}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    )
}
