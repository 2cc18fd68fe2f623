//! The fields of one line of the access log.

use std::borrow::Cow;
use std::net::IpAddr;
use std::time::Duration;

use http::header::{REFERER, USER_AGENT};
use http::{HeaderMap, HeaderValue, Version};
use serde::Serialize;

use super::Record;
use crate::clock;
use crate::engine::Refusal;
use crate::policy::{Basis, Bill, LoginResult, Unit, show_digest};

/// Longer paths and hosts are cut.
const MAX_FIELD: usize = 2_048;

/// One line of the access log. It borrows from its request, unless the response is a long one.
#[derive(Serialize)]
pub(super) struct Line<'a> {
    time: String,
    request_id: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_id: Option<Text<'a>>,
    ip: IpAddr,
    method: Text<'a>,
    host: Text<'a>,
    path: Text<'a>,
    protocol: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_agent: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    referer: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    api_key: Option<Text<'a>>,
    /// A token always has all three, so a `user`, even a null one, shows that there was a token.
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<Option<Text<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<Option<Text<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<Option<Text<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    visitor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    class: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    crawler: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    asn: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    country: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    account: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    login: Option<&'static str>,
    #[serde(flatten)]
    bill: BillFields,
    /// Whether a limit counts the request's cost, so that even a cost of 1 is worth logging.
    #[serde(skip)]
    has_cost_limit: bool,
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grpc_status: Option<u8>,
    bytes: u64,
    duration_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    server: Option<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay_ms: Option<f64>,
    route: Option<Text<'a>>,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<Text<'a>>,
    /// What is wrong with an invalid request.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<Text<'a>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    fair_share: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shadow: Vec<Text<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unlogged: Option<u64>,
}

type Text<'a> = Cow<'a, str>;

/// The fields that say what a request was charged.
#[derive(Default, Serialize)]
struct BillFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<u64>,
    /// Whether the cost is the config's, and not one that the upstream gave.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    fixed_cost: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    estimated: bool,
    #[serde(flatten)]
    model: Option<ModelFields>,
}

#[derive(Serialize)]
struct ModelFields {
    #[serde(skip_serializing_if = "String::is_empty")]
    model: String,
    tokens: u64,
    input_tokens: u64,
    output_tokens: u64,
    #[serde(skip_serializing_if = "is_zero")]
    cached_tokens: u64,
    #[serde(skip_serializing_if = "is_zero")]
    cache_write_tokens: u64,
    #[serde(skip_serializing_if = "is_zero")]
    cache_write_1h_tokens: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl BillFields {
    fn new(bill: Option<&Bill>, has_cost_limit: bool) -> BillFields {
        let is_worth_logging =
            |bill: &&Bill| bill.basis != Basis::Fixed || bill.amounts.cost > 1 || has_cost_limit;
        let Some(bill) = bill.filter(is_worth_logging) else {
            return BillFields::default();
        };
        let model = bill.model.as_ref().map(|model| ModelFields {
            model: model.name.clone(),
            tokens: model.tokens.input + model.tokens.output,
            input_tokens: model.tokens.input,
            output_tokens: model.tokens.output,
            cached_tokens: model.tokens.cached,
            cache_write_tokens: model.tokens.cache_write,
            cache_write_1h_tokens: model.tokens.cache_write_1h,
        });
        BillFields {
            cost: Some(bill.charged().cost),
            fixed_cost: bill.basis != Basis::Reported && model.is_none(),
            estimated: bill.is_estimated(),
            model,
        }
    }
}

impl Line<'_> {
    pub fn into_owned(self) -> Line<'static> {
        let own = |text: Text<'_>| Cow::Owned(text.into_owned());
        let own_name = |name: Option<Option<Text<'_>>>| name.map(|name| name.map(own));
        Line {
            request_id: own(self.request_id),
            trace_id: self.trace_id.map(own),
            method: own(self.method),
            host: own(self.host),
            path: own(self.path),
            user_agent: self.user_agent.map(own),
            referer: self.referer.map(own),
            api_key: self.api_key.map(own),
            user: own_name(self.user),
            tenant: own_name(self.tenant),
            plan: own_name(self.plan),
            visitor: self.visitor,
            class: self.class,
            crawler: self.crawler.map(own),
            asn: self.asn,
            country: self.country.map(own),
            upstream: self.upstream.map(own),
            server: self.server.map(own),
            route: self.route.map(own),
            limit: self.limit.map(own),
            detail: self.detail.map(own),
            shadow: self.shadow.into_iter().map(own).collect(),
            time: self.time,
            ip: self.ip,
            protocol: self.protocol,
            account: self.account,
            login: self.login,
            bill: self.bill,
            has_cost_limit: self.has_cost_limit,
            status: self.status,
            grpc_status: self.grpc_status,
            bytes: self.bytes,
            duration_ms: self.duration_ms,
            upstream_ms: self.upstream_ms,
            delay_ms: self.delay_ms,
            outcome: self.outcome,
            fair_share: self.fair_share,
            unlogged: self.unlogged,
        }
    }

    /// Fills in what is known only when a long response has ended.
    pub fn complete(&mut self, bytes: u64, bill: Option<&Bill>, duration: Duration) {
        self.bytes = bytes;
        self.bill = BillFields::new(bill, self.has_cost_limit);
        self.duration_ms = millis(duration);
    }
}

fn millis(span: Duration) -> f64 {
    span.as_micros() as f64 / 1_000.0
}

/// The trace id in a request's `traceparent`. Returns `None` unless there is exactly one such header, and W3C
/// Trace Context calls it valid, since a tracer starts a new trace in any other case.
fn trace_id(headers: &HeaderMap) -> Option<&str> {
    let mut values = headers.get_all("traceparent").iter();
    let value = values.next().filter(|_| values.next().is_none())?;
    let mut fields = value.to_str().ok()?.split('-');
    let mut hex = |digits: usize| {
        let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        fields
            .next()
            .filter(|field| field.len() == digits && field.bytes().all(is_digit))
    };
    let (version, trace, parent, _flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    let is_zero = |id: &str| id.bytes().all(|digit| digit == b'0');
    // Only a later version may have more fields.
    let is_known_form = version != "ff" && (version != "00" || fields.next().is_none());
    (is_known_form && !is_zero(trace) && !is_zero(parent)).then_some(trace)
}

pub(super) fn line<'a>(request: &Record<'a>, route: Option<&'a str>) -> Line<'a> {
    let Record {
        info,
        head,
        outcome,
        ..
    } = *request;
    let text = |bytes: &'a [u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_FIELD)]);

    let identity = &info.identity;
    let shadowed = info
        .verdicts
        .iter()
        .filter(|verdict| verdict.refuses_in_shadow());
    let header = |name| head.headers.get(name).map(HeaderValue::as_bytes);
    let known = |name: Option<&'a str>| {
        (identity.claims.is_some() || name.is_some()).then_some(name.map(Cow::Borrowed))
    };
    let has_cost_limit = info
        .verdicts
        .iter()
        .any(|verdict| verdict.limit.unit == Unit::Cost);
    Line {
        time: clock::format(clock::wall(request.started), 6),
        request_id: request.id.into(),
        trace_id: trace_id(head.headers).map(Cow::Borrowed),
        ip: request.ip,
        method: text(head.method.as_bytes()),
        host: text(head.host()),
        path: text(head.path()),
        protocol: match request.version {
            Version::HTTP_2 => "HTTP/2",
            Version::HTTP_10 => "HTTP/1.0",
            _ => "HTTP/1.1",
        },
        user_agent: header(USER_AGENT).map(text),
        referer: header(REFERER)
            .and_then(|url| url.split(|byte| b"?#".contains(byte)).next())
            .map(text),
        api_key: identity.api_key().map(Cow::Borrowed),
        user: known(identity.user()),
        tenant: known(identity.tenant()),
        plan: known(identity.plan()),
        visitor: identity
            .visitor
            .as_ref()
            .and_then(|_| Some(identity.visitor_name()?.to_string())),
        class: identity.visitor.as_ref().map(|_| identity.class().into()),
        crawler: identity.crawler().map(Cow::Borrowed),
        asn: identity.asn(),
        country: identity.country().map(Cow::Borrowed),
        account: info.account_digest.map(show_digest),
        login: info
            .result()
            .map(LoginResult::word)
            .or(info.is_no_attempt.then_some("none")),
        bill: BillFields::new(info.bill.as_ref(), has_cost_limit),
        has_cost_limit,
        status: request.status,
        grpc_status: request.grpc_status,
        bytes: request.bytes,
        upstream: request.upstream.map(Cow::Borrowed),
        server: request.server.map(Cow::Borrowed),
        upstream_ms: request.upstream.and(request.upstream_time).map(millis),
        duration_ms: millis(request.duration),
        delay_ms: info.was_delayed.then(|| millis(request.delay)),
        route: route.map(Cow::Borrowed),
        outcome: outcome.word(),
        limit: info
            .verdicts
            .decisive()
            .filter(|_| outcome.is_refusal())
            .map(|verdict| verdict.limit.name.as_str().into()),
        detail: match request.refusal {
            Some(Refusal::Invalid(invalid)) => Some(invalid.detail.as_str().into()),
            _ => None,
        },
        fair_share: request.is_over_share(),
        shadow: shadowed
            .map(|verdict| verdict.limit.name.as_str().into())
            .collect(),
        unlogged: None,
    }
}
