//! The errors that Weir responds with itself: a problem document, a page for a browser, or a gRPC status.

use std::borrow::Cow;
use std::time::Duration;

use smallvec::SmallVec;

use super::context::{Decided, Origin};
use super::local_reply::Response;
use super::{error_page, grpc, llm_sdk_errors, rate_limit_headers};
use crate::engine::{Refusal, Verdict};
use crate::limit::micros;
use crate::policy::AuthResponse;
use crate::server::Problem;

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
const EXPOSED: &str = "Retry-After, RateLimit, RateLimit-Policy, RateLimit-Limit, \
    RateLimit-Remaining, RateLimit-Reset, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset";
/// When a cap or a full upstream will have room cannot be known, so its refusal asks for this wait.
const UNAVAILABLE_FOR: Duration = Duration::from_secs(1);

/// The response to a request that the engine has refused.
pub fn of_refusal(request: &Decided<'_>, refusal: &Refusal) -> Response {
    let detail = refusal.detail().unwrap_or_default();
    match refusal {
        Refusal::Limited { retry_after } => of_limit(request, *retry_after),
        Refusal::OverShare => {
            let mut problem = Problem::new(429, &detail);
            problem.fair_share = true;
            render(request, problem, Some(UNAVAILABLE_FOR), Origin::Gateway)
        }
        Refusal::NotSignedIn(given) => of_sign_in(request, given, &detail),
        _ => of_status(request, refusal.status(), &detail),
    }
}

/// The response that asks a client to sign in.
fn of_sign_in(request: &Decided<'_>, given: &AuthResponse, detail: &str) -> Response {
    let mut response = Response::new(given.status, Origin::Gateway);
    if given.status >= 400 && given.body.is_empty() {
        response = render(
            request,
            Problem::new(given.status, detail),
            None,
            Origin::Gateway,
        );
    } else {
        response.headers.add("Cache-Control", "no-store");
        response.body = given.body.clone();
    }
    for (name, value) in &given.headers {
        response.headers.add_named(name, value.as_bytes());
    }
    response
}

/// An error that no limit has caused. `detail` says what is wrong.
pub fn of_status(request: &Decided<'_>, status: u16, detail: &str) -> Response {
    let wait = (status == 503).then_some(UNAVAILABLE_FOR);
    let mut response = render(request, Problem::new(status, detail), wait, Origin::Gateway);
    if status == 401 {
        response.headers.add("WWW-Authenticate", "Bearer");
    }
    response
}

/// `wait` is `None` if the request can never be admitted.
fn of_limit(request: &Decided<'_>, wait: Option<Duration>) -> Response {
    let verdicts = &request.info.verdicts;
    let decisive = verdicts.decisive();
    let limit = decisive.map_or("", |verdict| &verdict.wording.detail);
    let is_over_share = verdicts.refusing().any(Verdict::is_over_share);
    let detail = match wait {
        Some(_) if is_over_share => format!("the client is over its fair share: {limit}").into(),
        Some(_) => Cow::Borrowed(limit),
        None => format!("the request costs more than can ever be admitted: {limit}").into(),
    };
    let violated: SmallVec<[&str; 4]> = verdicts
        .refusing()
        .map(|verdict| verdict.limit.name.as_str())
        .collect();
    let mut problem = Problem::new(429, &detail);
    problem.kind = QUOTA_EXCEEDED;
    problem.title = "Quota Exceeded";
    problem.violated = &violated;
    problem.fair_share = is_over_share;
    if violated.len() == 1 && wait.is_some() && !is_over_share {
        problem.shared = decisive.map(|verdict| &verdict.wording.problem);
    }
    render(request, problem, wait, Origin::Limit)
}

/// Puts a problem in the form that suits the client. `wait` becomes its `Retry-After`.
fn render<'a>(
    request: &Decided<'a>,
    mut problem: Problem<'a>,
    wait: Option<Duration>,
    origin: Origin<'static>,
) -> Response {
    let Decided { context, info, .. } = *request;
    let jitter = Duration::from_micros(fastrand::u64(..=micros(context.settings.retry_jitter)));
    let wait = wait.map(|wait| wait.saturating_add(jitter));
    problem.own.retry_after = wait.map(|wait| rate_limit_headers::seconds(wait).max(1));
    problem.own.request_id = context.caller.request_id();

    let mut response = Response::new(problem.status, origin);
    response.retry_after = problem.own.retry_after;
    let headers = &mut response.headers;
    if let Some(seconds) = problem.own.retry_after {
        headers.add_number("Retry-After", seconds);
    }
    headers.add_spelled("Cache-Control", b"no-store");
    let routes = &context.policy().routes;
    if info.is_llm || (info.route).is_some_and(|found| routes[found.route].llm.is_some()) {
        llm_sdk_errors::explain(&mut problem, wait, headers);
    }
    // Credentials are allowed too, since the response holds nothing of the application's.
    if let Some(origin) = context.policy().allowed_origin(request.head.headers) {
        headers.add("Access-Control-Allow-Origin", origin);
        headers.add("Access-Control-Allow-Credentials", "true");
        headers.add("Access-Control-Expose-Headers", EXPOSED);
        headers.add("Vary", "Origin");
    }
    let (content_type, body) = if request.is_grpc {
        grpc::add_status(headers, &problem, wait);
        ("application/grpc", Vec::new())
    } else if request.head.accepts_html() {
        (
            "text/html; charset=utf-8",
            error_page::render(request, &problem, wait),
        )
    } else {
        (Problem::CONTENT_TYPE, problem.json())
    };
    headers.add_spelled("Content-Type", content_type.as_bytes());
    response.body = body.into();
    response
}
