//! The answers that Weir gives itself: a problem document, a page for a browser, or a gRPC status.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::ACCEPT;

use smallvec::SmallVec;

use super::caller::Caller;
use super::{Settings, edits, grpc, quota, sdk};
use crate::engine::{Findings, Refusal, Refused, Verdict};
use crate::limit::{Time, micros};
use crate::policy::{Facts, Policy};
use crate::server::{Client, Problem};
use crate::text::escape_html;
use crate::wire::Fields;

const PAGE: &str = include_str!("refusal.html");
const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
const EXPOSED: &str = "Retry-After, RateLimit, RateLimit-Policy, RateLimit-Limit, \
    RateLimit-Remaining, RateLimit-Reset, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset";
/// When a cap or a full upstream will have room cannot be known, so its refusal asks for this wait.
const UNAVAILABLE_FOR: Duration = Duration::from_secs(1);

/// Gives Weir's own answer to one request.
#[derive(Clone, Copy)]
pub struct Refuser<'a> {
    pub policy: &'a Policy,
    pub settings: &'a Settings,
    pub caller: &'a Caller,
}

/// An answer that is ready but for its body.
struct Draft<'a> {
    problem: Problem<'a>,
    /// `Retry-After`, before it is rounded.
    wait: Option<Duration>,
    fields: Fields,
}

impl<'r> Refuser<'r> {
    /// What a template can tell of the request.
    pub fn facts<'a>(self, client: &'a Client, findings: &'a Findings<'a>) -> Facts<'a>
    where
        'r: 'a,
    {
        Facts {
            head: client.head(),
            ip: self.caller.ip,
            identity: &findings.identity,
            route: findings
                .route
                .map(|found| (&self.policy.routes[found.route], found.reading)),
            request_id: self.caller.request_id(),
            status: None,
            retry_after: None,
        }
    }

    /// Answers a request that the engine has refused.
    pub async fn refuse(&self, client: &mut Client, refused: &Refused<'_>, now: Time) {
        let Refused { refusal, findings } = refused;
        let detail = refusal.detail().unwrap_or_default();
        let answer = match refusal {
            Refusal::Limited { retry_after } => self.limited(client, findings, *retry_after, now),
            Refusal::OverShare => {
                let mut draft = self.draft(429, &detail, Some(UNAVAILABLE_FOR));
                draft.problem.fair_share = true;
                self.finish(client, findings, draft)
            }
            _ => self.other(client, findings, refusal.status(), &detail),
        };
        send(client, refusal.status(), answer).await;
    }

    /// Answers a request that was admitted, and could not be forwarded.
    pub async fn fail(
        &self,
        client: &mut Client,
        findings: &Findings<'_>,
        status: u16,
        detail: &str,
    ) {
        let answer = self.other(client, findings, status, detail);
        send(client, status, answer).await;
    }

    fn limited(
        &self,
        client: &Client,
        findings: &Findings<'_>,
        wait: Option<Duration>,
        now: Time,
    ) -> (Fields, Bytes) {
        let verdicts = &findings.verdicts;
        let limit = verdicts
            .decisive()
            .map_or("", |verdict| &verdict.wording.detail);
        let is_over_share = verdicts.refusing().any(Verdict::is_over_share);
        let detail = match wait {
            Some(_) if is_over_share => {
                format!("the client is over its fair share: {limit}").into()
            }
            Some(_) => Cow::Borrowed(limit),
            None => format!("the request costs more than can ever be admitted: {limit}").into(),
        };
        let violated: SmallVec<[&str; 4]> = verdicts
            .refusing()
            .map(|verdict| verdict.limit.name.as_str())
            .collect();
        let mut draft = self.draft(429, &detail, wait);
        draft.problem.kind = QUOTA_EXCEEDED;
        draft.problem.title = "Quota Exceeded";
        draft.problem.violated = &violated;
        draft.problem.fair_share = is_over_share;
        if violated.len() == 1 && wait.is_some() && !is_over_share {
            draft.problem.shared = verdicts.decisive().map(|verdict| &verdict.wording.problem);
        }
        quota::add(
            &mut draft.fields,
            &HeaderMap::new(),
            verdicts,
            &self.settings.dialects,
            now,
        );
        self.finish(client, findings, draft)
    }

    fn other(
        &self,
        client: &Client,
        findings: &Findings<'_>,
        status: u16,
        detail: &str,
    ) -> (Fields, Bytes) {
        let wait = (status == 503).then_some(UNAVAILABLE_FOR);
        let mut draft = self.draft(status, detail, wait);
        if status == 401 {
            draft.fields.add("WWW-Authenticate", "Bearer");
        }
        self.finish(client, findings, draft)
    }

    fn draft<'a>(&'a self, status: u16, detail: &'a str, wait: Option<Duration>) -> Draft<'a> {
        let jitter = Duration::from_micros(fastrand::u64(..=micros(self.settings.retry_jitter)));
        let wait = wait.map(|wait| wait.saturating_add(jitter));
        let mut problem = Problem::new(status, detail);
        problem.own.retry_after = wait.map(|wait| quota::seconds(wait).max(1));
        problem.own.request_id = self.caller.request_id();

        let mut fields = Fields::default();
        if let Some(seconds) = problem.own.retry_after {
            fields.add_number("Retry-After", seconds);
        }
        fields.add("Cache-Control", "no-store");
        Draft {
            problem,
            wait,
            fields,
        }
    }

    /// Adds the body, in the form that suits the client.
    fn finish(
        &self,
        client: &Client,
        findings: &Findings<'_>,
        draft: Draft<'_>,
    ) -> (Fields, Bytes) {
        let Draft {
            mut problem,
            wait,
            mut fields,
        } = draft;
        if findings.is_llm
            || findings
                .route
                .is_some_and(|found| self.policy.routes[found.route].llm.is_some())
        {
            sdk::explain(&mut problem, wait, &mut fields);
        }
        let facts = || Facts {
            status: Some(problem.status),
            retry_after: problem.own.retry_after,
            ..self.facts(client, findings)
        };
        let headers = &client.request().headers;
        // Credentials are allowed too, since the answer holds nothing of the application's.
        if let Some(origin) = self.policy.allowed_origin(headers) {
            fields.add("Access-Control-Allow-Origin", origin);
            fields.add("Access-Control-Allow-Credentials", "true");
            fields.add("Access-Control-Expose-Headers", EXPOSED);
            fields.add("Vary", "Origin");
        }
        let (content_type, body) = if client.is_grpc() {
            grpc::add_status(&mut fields, &problem, wait);
            ("application/grpc", Vec::new())
        } else if accepts_html(headers) {
            ("text/html; charset=utf-8", self.page(&problem, &facts()))
        } else {
            (Problem::CONTENT_TYPE, problem.json())
        };
        fields.add("Content-Type", content_type);
        if !self.settings.headers.is_empty() {
            edits::apply(&self.settings.headers, &facts(), &mut fields);
        }
        (fields, body.into())
    }

    /// The page that is set for the narrowest range of statuses. `response.html` is one for 429.
    fn page(&self, problem: &Problem<'_>, facts: &Facts<'_>) -> Vec<u8> {
        let page = self
            .settings
            .pages
            .iter()
            .find(|(statuses, _)| statuses.contains(&problem.status));
        let html = self
            .settings
            .html
            .as_ref()
            .filter(|_| problem.status == 429);
        match (page, html) {
            (Some((statuses, page)), _) if html.is_none() || statuses.len() == 1 => {
                facts.fill(page)
            }
            (_, Some(html)) => fill_in(html, problem).into_bytes(),
            (_, None) => own_page(problem).into_bytes(),
        }
    }
}

/// gRPC has its status in a header, under an HTTP status of 200.
async fn send(client: &mut Client, status: u16, (fields, body): (Fields, Bytes)) {
    let status = if client.is_grpc() { 200 } else { status };
    client.respond(status, fields, body).await;
}

fn accepts_html(headers: &HeaderMap) -> bool {
    let accept = headers
        .get(ACCEPT)
        .map(|accept| accept.as_bytes())
        .unwrap_or_default();
    accept
        .windows(9)
        .any(|kind| kind.eq_ignore_ascii_case(b"text/html"))
}

/// Replaces the two names that an operator's page may have.
fn fill_in(template: &str, problem: &Problem<'_>) -> String {
    let seconds = problem
        .own
        .retry_after
        .map(|seconds| seconds.to_string())
        .unwrap_or_default();
    template
        .replace("{{retry_after}}", &seconds)
        .replace("{{request_id}}", &escape_html(problem.own.request_id))
}

fn own_page(problem: &Problem<'_>) -> String {
    let advice = match problem.own.retry_after {
        Some(1) => "Please try again in a second.".to_owned(),
        Some(seconds @ ..120) => format!("Please try again in {seconds} seconds."),
        Some(seconds @ ..7_200) => format!("Please try again in {} minutes.", seconds.div_ceil(60)),
        Some(seconds) => format!("Please try again in {} hours.", seconds.div_ceil(3_600)),
        None => String::new(),
    };
    let page = PAGE
        .replace("{{title}}", Problem::reason(problem.status))
        .replace("{{advice}}", &advice)
        .replace("{{detail}}", &escape_html(problem.detail));
    fill_in(&page, problem)
}
