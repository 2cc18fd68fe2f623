//! The commands that read the history: `events`, `history`, and `top` with a span of time.

use std::cmp::Reverse;
use std::io;

use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::arguments::bad;
use super::json_types::{Events, TopReport, TopRow};
use crate::clock;
use crate::gateway::Gateway;
use crate::history::{Event, EventType, History, Point, Span, Summary};
use crate::limit::Time;
use crate::request::Invalid;
use crate::telemetry::{Sample, TopBy};
use crate::units::{parse_long_duration, parse_moment};

/// The most events in one response.
const MAX_EVENTS: usize = 10_000;
/// The routes, and clients of each kind, in a response to `history`.
const SUMMARY_ROWS: usize = 10;

/// The query of all three commands.
#[derive(Deserialize)]
pub struct Query {
    pub since: Option<String>,
    pub until: Option<String>,
    /// For `events`: types with commas between them, and the most events to list.
    #[serde(rename = "type")]
    types: Option<String>,
    most: Option<String>,
}

#[derive(Serialize)]
pub struct Chart {
    since: String,
    until: String,
    step_seconds: u64,
    points: Vec<Point>,
    #[serde(flatten)]
    summary: Summary,
}

impl Query {
    /// Without `since`, it is the day before `until`.
    fn span(&self) -> Result<Span, Invalid> {
        let wall = clock::wall_now();
        let until = moment("until", self.until.as_deref(), wall)?;
        let since = moment("since", self.since.as_deref(), wall)?;
        if since.zip(until).is_some_and(|(since, until)| until < since) {
            return Err(bad("`until` is before `since`"));
        }
        let until = until.unwrap_or(wall);
        Ok(Span::kept(
            since.unwrap_or(until.shifted(-86_400_000_000)),
            until,
            wall,
        ))
    }
}

/// A time, or a duration that stands for so long ago.
fn moment(name: &str, text: Option<&str>, wall: Time) -> Result<Option<Time>, Invalid> {
    let parse = |text: &str| {
        let ago =
            |span| Time::from_micros(wall.as_micros().saturating_sub(crate::limit::micros(span)));
        parse_moment(text).or_else(|_| parse_long_duration(text).map(ago))
    };
    text.map(parse).transpose().map_err(|_| {
        bad(format!(
            "`{name}` is not a time: write `12h` for 12 hours ago, or `2027-03-01T22:00:00Z`"
        ))
    })
}

/// Runs a read of the history's files on a thread that may block.
async fn read<T: Send + 'static>(
    gateway: &Gateway,
    work: impl FnOnce(&History) -> io::Result<T> + Send + 'static,
) -> Result<T, Invalid> {
    let telemetry = gateway.process.telemetry.clone();
    let reading = tokio::task::spawn_blocking(move || work(&telemetry.history));
    let outcome = reading
        .await
        .unwrap_or_else(|error| Err(io::Error::other(error)));
    outcome.map_err(|error| Invalid::new(503, format!("the history cannot be read: {error}")))
}

pub async fn events(gateway: &Gateway, query: Query) -> Result<Events, Invalid> {
    let span = query.span()?;
    let parse_type = |word: &str| {
        (word.trim().replace('-', "_").parse::<EventType>()).map_err(|_| {
            bad(format!(
                "`type` is one or more of {}",
                EventType::VARIANTS.join(", ")
            ))
        })
    };
    let words = query.types.iter().flat_map(|types| types.split(','));
    let types: Vec<EventType> = words.map(parse_type).collect::<Result<_, _>>()?;
    let most = match query.most.map(|most| most.parse()) {
        None => MAX_EVENTS,
        Some(Ok(most @ 1..=MAX_EVENTS)) => most,
        Some(_) => return Err(bad(format!("`most` is a number from 1 to {MAX_EVENTS}"))),
    };
    let is_wanted =
        move |event: &Event| types.is_empty() || types.iter().any(|kind| event.is(*kind));
    let (events, has_older) = read(gateway, move |history| {
        history.events(span, is_wanted, most)
    })
    .await?;
    Ok(Events {
        until: clock::format(span.until, 6),
        events,
        has_older,
    })
}

pub async fn chart(gateway: &Gateway, query: Query) -> Result<Chart, Invalid> {
    let span = query.span()?;
    let traffic = read(gateway, move |history| history.traffic(span)).await?;
    Ok(Chart {
        since: clock::format(span.since, 0),
        until: clock::format(span.until, 0),
        step_seconds: traffic.step.as_secs(),
        points: traffic.points,
        summary: traffic.totals.summary(SUMMARY_ROWS),
    })
}

/// As the live `top`, from the heaviest clients of each minute.
pub async fn top(
    gateway: &Gateway,
    query: Query,
    by: Option<TopBy>,
    most: usize,
) -> Result<TopReport, Invalid> {
    let span = query.span()?;
    let totals = read(gateway, move |history| history.traffic(span))
        .await?
        .totals;
    let mut rows = Vec::new();
    for kind in TopBy::chosen(by).into_iter().map(<&str>::from) {
        let clients = totals
            .clients
            .get(kind)
            .into_iter()
            .flat_map(|ranking| ranking.sorted());
        rows.extend(clients.map(|(client, counts)| TopRow {
            kind: kind.to_owned(),
            client: client.to_owned(),
            requests: counts.requests,
            refused: counts.refused,
            over_share: counts.over_share,
        }));
    }
    let mut leaders = |measure: fn(&TopRow) -> u64| {
        rows.sort_by_key(|row| Reverse(measure(row)));
        rows.iter()
            .filter(|row| measure(row) > 0)
            .take(most)
            .cloned()
            .collect()
    };
    Ok(TopReport {
        seconds: span.until.since(span.since).as_secs_f64(),
        since: Some(clock::format(span.since, 0)),
        until: Some(clock::format(span.until, 0)),
        busiest: leaders(|row| row.requests),
        most_refused: leaders(|row| row.refused),
    })
}

pub fn samples(gateway: &Gateway) -> [Sample; 3] {
    let history = &gateway.process.telemetry.history;
    let (waiting, dropped) = history.outbox_counts();
    let values = [
        (
            "weir_flood",
            "1 during a flood.",
            history.flood().is_some().into(),
        ),
        (
            "weir_webhook_pending_events",
            "Events that the webhook has not accepted yet.",
            waiting,
        ),
        (
            "weir_webhook_dropped_total",
            "Events that were dropped because too many waited for the webhook.",
            dropped,
        ),
    ];
    values.map(|(name, help, value)| Sample::new(name, help, value))
}
