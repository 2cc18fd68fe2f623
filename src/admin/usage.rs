//! The `usage` command. Its response can be far larger than memory, so it is streamed.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{StatusCode, Version};
use jiff::civil::Date;
use serde::Serialize;
use tokio::sync::mpsc;
use tracing::warn;

use super::arguments::bad;
use super::json_types::{Counts, USAGE_INCOMPLETE, UsageQuery};
use crate::clock;
use crate::engine::Engine;
use crate::request::Invalid;
use crate::server::Downstream;
use crate::store::usage::{Column, Payer, Query, Report, ReportRow, date_of, day_at, day_of};
use crate::wire::{Chunk, Framing, HeaderBuf};

/// How many pieces of a response may wait for a slow client.
const PIECES_AHEAD: usize = 4;

/// A report that has been started, and can be sent.
pub struct Rows {
    by: Vec<Column>,
    report: Report,
}

/// A row as JSON.
#[derive(Serialize)]
struct Shown<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    day: Option<String>,
    #[serde(flatten)]
    columns: BTreeMap<&'static str, Option<&'a str>>,
    #[serde(flatten)]
    counts: Counts,
}

pub async fn start(engine: &Engine, asked: UsageQuery) -> Result<Rows, Invalid> {
    if !engine.state.usage.is_on() {
        return Err(Invalid::new(
            404,
            "no totals are kept; add `usage: true` to the config",
        ));
    }
    let mut named = Payer::ALL
        .into_iter()
        .zip([asked.api_key, asked.tenant, asked.user])
        .filter_map(|(payer, name)| Some((payer, name?)));
    let (only, None) = (named.next(), named.next()) else {
        return Err(bad("name at most one of `api_key`, `tenant` and `user`"));
    };
    let by =
        Column::list(asked.by.as_deref(), only.as_ref().map(|(payer, _)| *payer)).map_err(bad)?;

    let wall = clock::wall_now();
    let to = date("to", asked.to, Date::last_of_month)?;
    let from = date("from", asked.from, Date::first_of_month)?
        .unwrap_or(to.unwrap_or(date_of(day_of(wall))).first_of_month());
    if to.is_some_and(|to| to < from) {
        return Err(bad("`to` is before `from`"));
    }
    let is_of_keys = by.contains(&Column::ApiKey) || matches!(only, Some((Payer::ApiKey, _)));
    let keys = engine
        .policy
        .api_keys
        .iter()
        .filter(|_| is_of_keys)
        .flat_map(|keys| keys.keys.iter());
    let query = Query {
        by: by.clone(),
        only,
        days: day_at(from)..=to.map_or(day_of(wall), day_at),
        is_daily: asked.daily.is_some_and(|flag| flag != "false"),
        tenants_of_keys: keys
            .map(|key| (key.id.clone(), key.tenant.clone()))
            .collect(),
    };
    let report = engine.state.usage.report(query, wall).await;
    let report =
        report.map_err(|cause| Invalid::new(503, format!("usage cannot be read: {cause}")))?;
    Ok(Rows { by, report })
}

impl Rows {
    /// Sends the rows as one JSON array. After a failure the response is cut off and the array is
    /// not closed, so no client can take some of the rows for all.
    pub async fn send(self, client: &mut Downstream, mut fields: HeaderBuf) {
        if client.request().version == Version::HTTP_11 {
            fields.framing = Framing::chunked();
        } else {
            client.close_after();
        }
        if let Some(days) = self.incomplete_days() {
            fields.add(USAGE_INCOMPLETE, &days);
        }
        if client
            .write_head(StatusCode::OK, None, fields, Chunk::MORE)
            .await
            .is_err()
        {
            return;
        }
        let (sender, mut chunks) = mpsc::channel(PIECES_AHEAD);
        // On its own thread a report holds up neither Redis's connection nor the admin listener, and
        // the allocator reuses one day's memory for the next.
        let thread = std::thread::Builder::new().name("usage-report".to_owned());
        let started = thread.spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            let written = runtime
                .map_err(|error| error.to_string())
                .and_then(|runtime| runtime.block_on(self.write(&sender)));
            if let Err(cause) = written {
                warn!("a usage report is cut short: {cause}");
            }
        });
        if let Err(cause) = started {
            warn!("cannot start a thread for a usage report: {cause}");
        }
        while let Some(chunk) = chunks.recv().await {
            if client.write_body(chunk).await.is_err() {
                return;
            }
        }
        // This does nothing if the last piece has been sent.
        client.abort();
    }

    /// Writes the array a piece at a time. It stops early, with no error, if the client has left.
    async fn write(mut self, chunks: &mpsc::Sender<Chunk>) -> Result<(), String> {
        let (mut text, mut is_first) = (b"[".to_vec(), true);
        while let Some(rows) = self.report.step().await? {
            for row in &rows {
                if !std::mem::take(&mut is_first) {
                    text.push(b',');
                }
                serde_json::to_writer(&mut text, &self.shown(row))
                    .map_err(|error| error.to_string())?;
            }
            // White space keeps a client's read timeout from firing while days are being summed.
            if text.is_empty() {
                text.push(b' ');
            }
            let bytes = Bytes::from(std::mem::take(&mut text));
            if chunks
                .send(Chunk {
                    bytes,
                    is_last: Chunk::MORE,
                })
                .await
                .is_err()
            {
                return Ok(());
            }
        }
        text.push(b']');
        let _ = chunks.send(Chunk::last(text.into())).await;
        Ok(())
    }

    fn shown<'a>(&self, row: &'a ReportRow) -> Shown<'a> {
        let values = row
            .key
            .iter()
            .map(|value| Some(&**value).filter(|value| !value.is_empty()));
        Shown {
            day: row.day.map(|day| date_of(day).to_string()),
            columns: self
                .by
                .iter()
                .map(|column| column.word())
                .zip(values)
                .collect(),
            counts: row.totals.into(),
        }
    }

    /// The first and the last day that are incomplete, as `FIRST/LAST`.
    fn incomplete_days(&self) -> Option<String> {
        let days = &self.report.incomplete_days;
        Some(format!(
            "{}/{}",
            date_of(*days.first()?),
            date_of(*days.last()?)
        ))
    }
}

/// A day, or a month, of which `pick` then gives a day.
fn date(name: &str, text: Option<String>, pick: fn(Date) -> Date) -> Result<Option<Date>, Invalid> {
    let parse = |text: String| {
        text.parse()
            .or_else(|_| format!("{text}-01").parse().map(pick))
    };
    text.map(parse).transpose().map_err(|_: jiff::Error| {
        bad(format!(
            "`{name}` is not a date: write `2027-01-31`, or `2027-01` for a month"
        ))
    })
}
