//! The rows that usage is made of, wherever it is kept.

use serde::{Deserialize, Serialize};

use crate::limit::Time;

/// Stands for the clients that are past a cap.
pub const OTHERS: &str = "(others)";

/// Of one day, over all kinds of payer.
pub const MAX_ROWS: usize = 1_000_000;

/// Days since the epoch, in UTC.
pub type Day = u32;

/// Whose total it is. The words are stored.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Payer {
    ApiKey,
    Tenant,
    User,
}

/// Requests that were admitted, requests that were refused, cost, input tokens and output tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals(pub [u64; 5]);

/// [`Totals`] as people are shown them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Counts {
    pub requests: u64,
    pub refused: u64,
    pub cost: u64,
    pub tokens: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

impl From<Totals> for Counts {
    fn from(Totals([requests, refused, cost, input_tokens, output_tokens]): Totals) -> Counts {
        Counts {
            requests,
            refused,
            cost,
            tokens: input_tokens.saturating_add(output_tokens),
            input_tokens,
            output_tokens,
        }
    }
}

pub type Row = (Payer, String, Totals);

/// Some of one day's use, which is added to the stored totals once.
#[derive(Clone, Serialize, Deserialize)]
pub struct Batch {
    pub id: u64,
    pub day: Day,
    pub rows: Vec<Row>,
}

impl Payer {
    pub const ALL: [Payer; 3] = [Payer::ApiKey, Payer::Tenant, Payer::User];

    pub fn word(self) -> &'static str {
        self.into()
    }
}

impl Totals {
    pub fn add(&mut self, more: Totals) {
        for (sum, more) in self.0.iter_mut().zip(more.0) {
            *sum = sum.saturating_add(more);
        }
    }
}

pub fn day_of(wall: Time) -> Day {
    (wall.as_micros() / 86_400_000_000) as Day
}

pub fn date_of(day: Day) -> jiff::civil::Date {
    EPOCH.saturating_add(jiff::SignedDuration::from_hours(24 * i64::from(day)))
}

/// A date before the epoch is its first day.
pub fn day_at(date: jiff::civil::Date) -> Day {
    (date.duration_since(EPOCH).as_hours() / 24).max(0) as Day
}

const EPOCH: jiff::civil::Date = jiff::civil::date(1970, 1, 1);
