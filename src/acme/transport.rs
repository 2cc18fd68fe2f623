//! Sends the ACME crate's requests through Weir's own HTTP client.

use std::pin::Pin;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use http_body_util::BodyExt;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient, Problem};

use super::Account;
use super::errors::Temporary;
use crate::clock;
use crate::limit::Time;
use crate::upstream::{HttpCall, UpstreamTls};

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Transport(UpstreamTls);

impl Transport {
    pub fn to(account: &Account) -> Box<Transport> {
        Box::new(Transport(UpstreamTls {
            authorities: account.ca.clone(),
            ..UpstreamTls::default()
        }))
    }
}

impl HttpClient for Transport {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let tls = self.0.clone();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let Ok(body) = body.collect().await;
            let headers = head
                .headers
                .iter()
                .map(|(name, value)| (name.clone(), value.clone()));
            let call = HttpCall {
                method: head.method,
                headers: headers.collect(),
                body: body.to_bytes(),
                tls,
                ..HttpCall::get(TIMEOUT)
            };
            let response = call.to(&head.uri.to_string()).await;
            let response = response.map_err(|cause| Temporary {
                cause: format!("the authority cannot be reached: {cause}"),
                retry_after: None,
            })?;
            let retry_after = response.header("retry-after");
            if let Some(failure) = temporary_failure(response.status, retry_after, &response.body) {
                return Err(failure.into());
            }

            let (mut parts, ()) = http::Response::builder()
                .status(response.status)
                .body(())?
                .into_parts();
            parts.headers = response.headers;
            Ok(BytesResponse {
                parts,
                body: Box::new(Bytes::from(response.body)),
            })
        })
    }
}

/// The error for a response that says to try later. It is made here because the ACME crate drops
/// `Retry-After`, and takes a load balancer's HTML error page for damaged JSON.
fn temporary_failure(status: u16, retry_after: Option<&str>, body: &[u8]) -> Option<Temporary> {
    if status < 400 {
        return None;
    }
    let problem = serde_json::from_slice::<Problem>(body).ok();
    let problem = problem.filter(|problem| problem.r#type.is_some());
    let kind = problem
        .as_ref()
        .and_then(|problem| problem.r#type.as_deref());
    let is_rate_limit = kind.is_some_and(|kind| kind.ends_with(":rateLimited"));
    if !is_rate_limit && !matches!(status, 408 | 429 | 500..) {
        return None;
    }
    let detail = problem
        .map(|problem| format!(": {problem}"))
        .unwrap_or_default();
    let now = clock::wall_now();
    Some(Temporary {
        cause: format!("the authority responded with status {status}{detail}"),
        retry_after: retry_after.and_then(|value| parse_retry_after(value, now)),
    })
}

/// `Retry-After` is a number of seconds or a date.
fn parse_retry_after(value: &str, now: Time) -> Option<Duration> {
    if let Ok(seconds) = value.trim().parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(value).ok()?;
    Some((Time::EPOCH + date.duration_since(UNIX_EPOCH).ok()?).since(now))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = Time::EPOCH + Duration::from_secs(60);
        let values = [
            "86400",
            "Thu, 01 Jan 1970 01:01:00 GMT",
            "Thu, 01 Jan 1970 00:00:01 GMT",
            "soon",
        ];
        assert_eq!(
            values.map(|value| parse_retry_after(value, now).map(|wait| wait.as_secs())),
            [Some(86_400), Some(3_600), Some(0), None]
        );
    }
}
