//! The request of a step in a test file, and the response that its upstream gives.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::schema;
use super::yaml_entry::{Entry, Fields};
use crate::policy::Policy;
use crate::request::{Head, Scheme, parse_address, split_absolute};

/// Stands for the number of a request within its step's `repeat`.
const COUNTER: &str = "{{n}}";
/// An address that is set aside for documentation, so no real config trusts or exempts it.
const DEFAULT_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// A step's request as it is written. Any of its texts may have `{{n}}`.
pub struct RequestTemplate {
    line: String,
    ip: Option<String>,
    headers: Vec<(HeaderName, String)>,
    body: String,
    names: ClientNames,
}

/// Who a request is from, in place of its credentials.
#[derive(Default)]
pub struct ClientNames {
    pub api_key: Option<String>,
    pub user: Option<String>,
    pub tenant: Option<String>,
    pub plan: Option<String>,
}

/// One request of a step.
pub struct TestRequest {
    method: String,
    target: Vec<u8>,
    authority: Vec<u8>,
    scheme: Scheme,
    port: u16,
    headers: HeaderMap,
    /// The address that connects to Weir.
    pub peer: IpAddr,
    pub body: Bytes,
    pub names: ClientNames,
}

/// What the upstream does with each request of a step that is admitted.
pub struct TestResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
    /// How long the request is in flight.
    pub takes: Duration,
}

impl RequestTemplate {
    pub(super) fn read(step: &Fields<'_>, policy: &Policy, repeat: u64) -> Option<RequestTemplate> {
        let text = |name| step.get(name).and_then(Entry::text);
        let headers = headers(step);
        let template = RequestTemplate {
            line: text("request")?,
            ip: text("ip"),
            body: body(step, &headers),
            headers,
            names: ClientNames {
                api_key: text("api_key"),
                user: text("user"),
                tenant: text("tenant"),
                plan: text("plan"),
            },
        };
        check_names(step, policy);
        for number in [1, repeat] {
            if let Err((field, message)) = template.fill(number) {
                return step.get(field).unwrap_or(step.entry).error(message, "");
            }
        }
        Some(template)
    }

    /// The request with this `number`, counted from 1. The error is the field that is wrong, and why.
    pub fn fill(&self, number: u64) -> Result<TestRequest, (&'static str, String)> {
        let number = number.to_string();
        let fill = |text: &String| text.replace(COUNTER, &number);
        let peer = self.ip.as_ref().map(fill).map(|text| {
            parse_address(&text).ok_or_else(|| ("ip", format!("`{text}` is not an address")))
        });
        let body = fill(&self.body);
        let headers = self.headers.iter();
        let headers = headers.map(|(name, value)| (name.clone(), fill(value)));
        let headers = header_map(headers, &body).map_err(|message| ("headers", message))?;

        let line = fill(&self.line);
        let bad_line = || {
            let forms = "`GET /path` or `POST https://example.com/path`, with `%20` for a space";
            ("request", format!("write the request as {forms}"))
        };
        let (method, url) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [url] if body.is_empty() => ("GET", url),
            [url] => ("POST", url),
            [method, url] | [method, url, "HTTP/1.1"] => (method, url),
            _ => return Err(bad_line()),
        };
        let url = url.split('#').next().unwrap_or_default();
        let url = match url.starts_with('/') {
            true => format!("http://localhost{url}"),
            false => url.to_owned(),
        };
        // The parsed URL has a cleaned path, but Weir must see the path as it is written.
        let parsed = url::Url::parse(&url).map_err(|_| bad_line())?;
        let (authority, target) = split_absolute(url.as_bytes()).ok_or_else(bad_line)?;
        let method: Method = method.to_uppercase().parse().map_err(|_| bad_line())?;
        let names = &self.names;
        Ok(TestRequest {
            method: method.to_string(),
            target: [b"/", target.strip_prefix(b"/").unwrap_or(target)].concat(),
            authority: headers
                .get(HOST)
                .map_or(authority, HeaderValue::as_bytes)
                .to_vec(),
            scheme: match parsed.scheme() {
                "https" => Scheme::Https,
                _ => Scheme::Http,
            },
            port: parsed.port_or_known_default().unwrap_or_default(),
            headers,
            peer: peer.transpose()?.unwrap_or(DEFAULT_IP.into()),
            body: body.into(),
            names: ClientNames {
                api_key: names.api_key.as_ref().map(fill),
                user: names.user.as_ref().map(fill),
                tenant: names.tenant.as_ref().map(fill),
                plan: names.plan.as_ref().map(fill),
            },
        })
    }
}

impl TestRequest {
    pub fn head(&self) -> Head<'_> {
        Head {
            method: &self.method,
            target: &self.target,
            authority: &self.authority,
            headers: &self.headers,
            scheme: self.scheme,
            port: self.port,
            is_upload: !self.body.is_empty(),
        }
    }
}

impl Default for TestResponse {
    fn default() -> TestResponse {
        TestResponse {
            status: 200,
            headers: HeaderMap::new(),
            body: String::new(),
            takes: Duration::ZERO,
        }
    }
}

impl TestResponse {
    /// Reads a bare status, or a map.
    pub(super) fn read(entry: Entry<'_>) -> Option<TestResponse> {
        let status = |entry: Entry<'_>| Some(entry.count(200, 599)? as u16);
        if !entry.is_map() {
            return Some(TestResponse {
                status: status(entry)?,
                ..TestResponse::default()
            });
        }
        let fields = entry.fields(&schema::TEST_RESPONSE)?;
        let headers = headers(&fields);
        let body = body(&fields, &headers);
        Some(TestResponse {
            status: fields.get("status").map_or(Some(200), status)?,
            headers: header_map(headers, &body)
                .map_or_else(|cause| entry.error(cause, ""), Some)?,
            body,
            takes: fields.duration("takes", Duration::ZERO),
        })
    }
}

/// Reports each name that no real request could have under this config.
fn check_names(step: &Fields<'_>, policy: &Policy) {
    let has_list = policy.api_keys.as_ref().is_some_and(|keys| keys.listed);
    if let Some(key) = step.get("api_key").filter(|_| policy.api_keys.is_none()) {
        key.reject(
            "the config reads no API keys",
            "remove `api_key`, or add `api_keys` to the config",
        );
    }
    let has_users = policy.jwt.is_some() || !policy.auth.is_empty();
    if let Some(user) = step.get("user").filter(|_| !has_users) {
        user.reject(
            "the config has no users, since it has neither `jwt` nor `auth`",
            "to name the account of a login, put it in `body`",
        );
    }
    let jwt = policy.jwt.as_ref();
    for (field, claim) in [
        ("tenant", jwt.and_then(|jwt| jwt.tenant_claim.as_ref())),
        ("plan", jwt.and_then(|jwt| jwt.plan_claim.as_ref())),
    ] {
        let is_of_key = has_list && step.get("api_key").is_some();
        if let Some(entry) = step.get(field).filter(|_| !is_of_key && claim.is_none()) {
            let help = match has_list {
                true => "add `api_key` to this step".to_owned(),
                false => format!("the config needs a list of API keys, or `jwt.claims.{field}`"),
            };
            entry.reject(
                format!("this request has no key or token that gives a {field}"),
                help,
            );
        }
    }
}

/// The lines under `headers`. A list gives several lines with one name.
fn headers(fields: &Fields<'_>) -> Vec<(HeaderName, String)> {
    let mut lines = Vec::new();
    for (key, values) in fields.pairs("headers") {
        if let Some(name) = key.text().and_then(|name| key.header_name(&name)) {
            let values = values.each(Entry::text_or_empty).into_iter();
            lines.extend(values.map(|value| (name.clone(), value.trim().to_owned())));
        }
    }
    lines
}

/// The text under `body`. A map or a list becomes JSON.
fn body(fields: &Fields<'_>, headers: &[(HeaderName, String)]) -> String {
    let Some(entry) = fields.get("body") else {
        return String::new();
    };
    if !entry.is_collection() {
        return entry.text_or_empty().unwrap_or_default();
    }
    let is_other_type = |(name, value): &(HeaderName, String)| {
        name == CONTENT_TYPE && !value.to_ascii_lowercase().contains("json")
    };
    if headers.iter().any(is_other_type) {
        entry.reject(
            "this body becomes JSON, but its `Content-Type` is another",
            "write the body as text, such as `user=pat&password=x`",
        );
    }
    entry.json().to_string()
}

/// The headers of a message. One with a body also gets its length, and its type if it states none.
fn header_map(
    lines: impl IntoIterator<Item = (HeaderName, String)>,
    body: &str,
) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for (name, value) in lines {
        let value = HeaderValue::try_from(value)
            .map_err(|_| format!("the value of `{name}` has a control character"))?;
        let added = headers.try_append(name, value);
        added.map_err(|_| "there are too many headers")?;
    }
    let media_type = match body.trim_start().as_bytes() {
        [] => return Ok(headers),
        [b'{' | b'[', ..] => "application/json",
        _ => "application/x-www-form-urlencoded",
    };
    for (name, value) in [
        (CONTENT_TYPE, HeaderValue::from_static(media_type)),
        (CONTENT_LENGTH, body.len().into()),
    ] {
        let entry = headers.try_entry(name);
        entry
            .map_err(|_| "there are too many headers")?
            .or_insert(value);
    }
    Ok(headers)
}
