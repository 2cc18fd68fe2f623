//! The JSON logs of Weir and of Caddy.

use std::time::Duration;

use http::header::{REFERER, USER_AGENT};
use serde::Deserialize;
use serde_json::Value;

use super::caddy;
use super::values::{LAST_SECOND, Reading, address, from_stamp};
use crate::limit::{MAX_COUNT, Time};
use crate::policy::{
    API_ROUTE, Claims, Class, LoginResult, Tokens, Visitor, VisitorCookie, parse_asn, parse_country,
};
use crate::replay::record::{Format, Record};

/// Why a line for the decision API is skipped: it does not have the call's limits or units.
pub const API_CALL: &str = "it is a call of the decision API";

/// The fields of Weir's own log, and then of Caddy's.
#[derive(Deserialize)]
struct JsonLine {
    time: Option<Value>,
    ip: Option<String>,
    method: Option<String>,
    host: Option<String>,
    path: Option<String>,
    route: Option<Value>,
    api_key: Option<Value>,
    user: Option<Value>,
    tenant: Option<Value>,
    plan: Option<Value>,
    visitor: Option<Value>,
    class: Option<Value>,
    crawler: Option<Value>,
    asn: Option<Value>,
    country: Option<Value>,
    account: Option<Value>,
    login: Option<Value>,
    cost: Option<Value>,
    input_tokens: Option<Value>,
    output_tokens: Option<Value>,
    cached_tokens: Option<Value>,
    cache_write_tokens: Option<Value>,
    cache_write_1h_tokens: Option<Value>,
    model: Option<Value>,
    #[serde(default)]
    fixed_cost: bool,
    protocol: Option<Value>,
    user_agent: Option<Value>,
    referer: Option<Value>,
    status: Option<Value>,
    duration_ms: Option<Value>,
    delay_ms: Option<Value>,

    ts: Option<Value>,
    timestamp: Option<Value>,
    logger: Option<Value>,
    request: Option<Value>,
    duration: Option<Value>,
}

pub fn read(line: &[u8]) -> Reading<Record> {
    let mut line: JsonLine =
        serde_json::from_str(&String::from_utf8_lossy(line)).map_err(|error| {
            if error.is_data() {
                "a field has the wrong type"
            } else {
                "it is not complete, valid JSON"
            }
        })?;
    if line.route.as_ref().is_some_and(|route| route == API_ROUTE) {
        return Err(API_CALL);
    }
    let status = number(&line.status)?
        .map(|status| status as u16)
        .filter(|status| *status > 0);
    // Caddy's `time_key` can give the time another name than `ts`.
    let renamed = line
        .time
        .as_ref()
        .or(line.timestamp.as_ref())
        .filter(|_| line.logger.is_some());
    if let (Some(stamp), Some(request)) = (line.ts.as_ref().or(renamed), line.request.take()) {
        let logger = line.logger.as_ref().and_then(Value::as_str);
        let record = caddy::read(logger, stamp, request, line.duration.as_ref())?;
        return Ok(Record { status, ..record });
    }
    let text = |value: Option<Value>| match value? {
        Value::String(text) => Some(text).filter(|text| !text.is_empty() && text != "-"),
        other => other.is_number().then(|| other.to_string()),
    };
    let (user, tenant, plan) = (text(line.user), text(line.tenant), text(line.plan));
    let api_key = text(line.api_key);
    // Beside a key, the tenant and the plan are the key's, which the config gives again.
    let is_keys_own = api_key.is_some() && line.protocol.is_some();
    let has_token = user.is_some() || (!is_keys_own && (tenant.is_some() || plan.is_some()));
    let class = text(line.class).and_then(|word| word.parse::<Class>().ok());
    // With a key or a token, `visitor` is that identity and not a cookie's id.
    let cookie_id = text(line.visitor)
        .filter(|_| class != Some(Class::Known) || (api_key.is_none() && !has_token));
    let visitor = Visitor {
        cookie: class
            .zip(cookie_id)
            .and_then(|(class, id)| cookie(class, &id)),
        is_returning: class == Some(Class::Returning),
        crawler: text(line.crawler).map(Into::into),
        asn: text(line.asn).and_then(|text| parse_asn(&text)),
        country: text(line.country).and_then(|text| parse_country(&text)),
    };
    let has_visitor = class.is_some()
        || visitor.crawler.is_some()
        || visitor.asn.is_some()
        || visitor.country.is_some();
    let headers = [(USER_AGENT, line.user_agent), (REFERER, line.referer)];
    let headers = headers
        .into_iter()
        .filter_map(|(name, value)| Some((name, text(value)?.parse().ok()?)));
    // The config that is being tried may give the route another cost.
    let cost = number(&line.cost)?.filter(|_| !line.fixed_cost);
    let count = |value| Reading::Ok((number(value)?.unwrap_or_default() as u64).min(MAX_COUNT));
    let tokens = Tokens {
        input: count(&line.input_tokens)?,
        output: count(&line.output_tokens)?,
        cached: count(&line.cached_tokens)?,
        cache_write: count(&line.cache_write_tokens)?,
        cache_write_1h: count(&line.cache_write_1h_tokens)?,
    };
    let has_tokens = line.input_tokens.is_some() || line.output_tokens.is_some();
    let key_terms = is_keys_own.then(|| Box::new([tenant.clone(), plan.clone()]));
    let delay = span(&line.delay_ms, 0.001)?.unwrap_or_default();
    Ok(Record {
        method: line.method,
        host: line.host,
        target: line.path.map(String::into_bytes),
        api_key,
        tokens: has_tokens.then(|| Box::new(tokens)),
        model: text(line.model),
        key_terms,
        visitor: has_visitor.then(|| Box::new(visitor)),
        has_class: class.is_some(),
        headers: headers.collect(),
        has_agent_field: line.protocol.is_some(),
        claims: has_token.then(|| {
            Box::new(Claims {
                user,
                tenant,
                plan,
                expires: Time::NEVER,
            })
        }),
        account: text(line.account),
        login: LoginResult::ALL.into_iter().find(|result| {
            line.login
                .as_ref()
                .is_some_and(|word| word == result.word())
        }),
        was_no_attempt: line.login.as_ref().is_some_and(|word| word == "none"),
        cost: cost.map(|cost| (cost.ceil() as u64).min(MAX_COUNT)),
        status,
        duration: span(&line.duration_ms, 0.001)?.map(|duration| duration.saturating_sub(delay)),
        ..Record::new(
            Format::Weir,
            time(&line.time.ok_or("it has no `time`")?)?,
            address(line.ip.as_deref().ok_or("it has no `ip`")?)?,
        )
    })
}

/// A cookie that gives a request this class and this `visitor`. The log does not have its age.
fn cookie(class: Class, visitor: &str) -> Option<VisitorCookie> {
    let id = u64::from_str_radix(visitor, 16).ok()?;
    matches!(class, Class::Known | Class::Returning | Class::New).then(|| VisitorCookie {
        id,
        issued: Time::EPOCH,
        account: (class == Class::Known).then_some(id),
        has_waited: false,
    })
}

/// A number that is not negative, with or without quotes. `-` and empty text are none.
fn number(value: &Option<Value>) -> Reading<Option<f64>> {
    let number = match value {
        None => return Ok(None),
        Some(Value::String(text)) if matches!(text.trim(), "" | "-") => return Ok(None),
        Some(Value::String(text)) => text.trim().parse().ok(),
        Some(value) => value.as_f64(),
    };
    number
        .filter(|number| *number >= 0.0 && number.is_finite())
        .map(Some)
        .ok_or("a status, cost or duration is not a number")
}

fn span(value: &Option<Value>, seconds_per_unit: f64) -> Reading<Option<Duration>> {
    Ok(number(value)?
        .map(|units| Duration::from_micros((units * seconds_per_unit * 1e6).round() as u64)))
}

fn time(value: &Value) -> Reading<Time> {
    match value.as_f64().or_else(|| value.as_str()?.parse().ok()) {
        Some(seconds) if (0.0..LAST_SECOND).contains(&seconds) => {
            Ok(Time::from_micros((seconds * 1e6).round() as u64))
        }
        Some(_) => Err("its time is a number, but not of seconds since 1970"),
        None => {
            let stamp = value.as_str().and_then(|text| text.trim().parse().ok());
            stamp
                .and_then(from_stamp)
                .ok_or("its time is not RFC 3339 with a zone")
        }
    }
}
