//! The JSON of the decision API's calls. `decision_api.openapi.json` describes it.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::engine::HoldId;
use crate::limit::MAX_COUNT;
use crate::request::Invalid;
use crate::units::parse_duration;

const MAX_ENTRIES: usize = 32;
/// The longest `id`, plan or value of a key, in bytes.
const MAX_TEXT: usize = 512;
const MAX_WAIT: Duration = Duration::from_secs(3_600);
const MAX_HOLD: Duration = Duration::from_secs(86_400);

/// One entry of `POST /v1/take`. `wait`, `hold` and `id` are for the whole call.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct TakeEntry {
    pub limit: String,
    #[serde(default)]
    pub key: Value,
    pub units: Option<u64>,
    pub plan: Option<String>,
    pub wait: Option<String>,
    pub hold: Option<String>,
    pub id: Option<String>,
}

/// A whole `POST /v1/take`.
pub struct TakeCall {
    pub entries: Vec<TakeEntry>,
    pub wait: Duration,
    pub hold: Option<Duration>,
    pub id: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct TakeReply {
    pub allowed: bool,
    /// The least that any of the limits has left. `None` if the client is unlimited in all of them.
    pub remaining: Option<u64>,
    pub retry_after_ms: u64,
    /// The limit that refuses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SettleBody {
    hold_id: String,
    #[serde(default)]
    units: Value,
}

fn bad(detail: impl Into<String>) -> Invalid {
    Invalid::new(400, detail.into())
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Invalid> {
    serde_json::from_slice(body).map_err(|error| bad(format!("the body is not valid: {error}")))
}

/// The items of a list. A single value is a list of one, and `null` an empty one.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        single => std::slice::from_ref(single),
    }
}

impl TakeEntry {
    /// The values of `key`. A whole number stands for its digits.
    pub fn key_values(&self) -> Result<Vec<String>, Invalid> {
        let text = |value: &Value| match value {
            Value::String(text) if text.len() <= MAX_TEXT => Ok(text.clone()),
            Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
            _ => Err(bad(format!(
                "each value of `key` must be a string of up to {MAX_TEXT} bytes"
            ))),
        };
        items(&self.key).iter().map(text).collect()
    }
}

impl TakeCall {
    pub fn parse(body: &[u8]) -> Result<TakeCall, Invalid> {
        let entries: Vec<TakeEntry> = match body.trim_ascii_start().first() {
            Some(b'[') => parse(body)?,
            _ => vec![parse(body)?],
        };
        if !(1..=MAX_ENTRIES).contains(&entries.len()) {
            return Err(bad(format!(
                "a list must have from 1 to {MAX_ENTRIES} entries"
            )));
        }
        let shared = |name: &str, field: fn(&TakeEntry) -> &Option<String>| {
            let mut values = entries.iter().filter_map(|entry| field(entry).as_deref());
            match values.next() {
                Some(first) if !(1..=MAX_TEXT).contains(&first.len()) => Err(bad(format!(
                    "`{name}` must have from 1 to {MAX_TEXT} bytes"
                ))),
                Some(first) if values.any(|other| other != first) => Err(bad(format!(
                    "`{name}` is for the whole call, so the entries cannot differ in it"
                ))),
                first => Ok(first),
            }
        };
        let duration = |name: &str, text: Option<&str>, most: Duration| {
            let read = |text| parse_duration(text).ok().filter(|span| *span <= most);
            let error = || {
                bad(format!(
                    "`{name}` must be a duration such as `30s`, of at most {}h",
                    most.as_secs() / 3_600
                ))
            };
            text.map(|text| read(text).ok_or_else(error)).transpose()
        };
        let wait = shared("wait", |entry| &entry.wait)?.filter(|text| !matches!(*text, "0" | "0s"));
        Ok(TakeCall {
            wait: duration("wait", wait, MAX_WAIT)?.unwrap_or_default(),
            hold: duration("hold", shared("hold", |entry| &entry.hold)?, MAX_HOLD)?,
            id: shared("id", |entry| &entry.id)?.map(str::to_owned),
            entries,
        })
    }

    /// What it takes, as text that is the same for a retry.
    pub fn fingerprint(&self) -> String {
        let entries = self
            .entries
            .iter()
            .map(|entry| (&entry.limit, items(&entry.key), entry.units.unwrap_or(1)));
        serde_json::to_string(&(entries.collect::<Vec<_>>(), self.hold.is_some()))
            .unwrap_or_default()
    }
}

/// The hold and the units of `POST /v1/settle`.
pub fn parse_settlement(body: &[u8]) -> Result<(HoldId, Vec<u64>), Invalid> {
    let SettleBody { hold_id, units } = parse(body)?;
    let id = HoldId::from_str_radix(&hold_id, 16)
        .map_err(|_| bad("`hold_id` is not the id of a hold"))?;
    let count = |value: &Value| value.as_u64().filter(|units| *units <= MAX_COUNT);
    let units: Option<_> = items(&units).iter().map(count).collect();
    Ok((
        id,
        units.ok_or_else(|| {
            bad(format!(
                "`units` must be a whole number from 0 to {MAX_COUNT}, or a list of them"
            ))
        })?,
    ))
}
