//! What has happened on this instance in the last seven days: each minute's totals, and events.
//!
//! No request calls this module. A background task feeds it each second's traffic, and whatever else is worth
//! an event. Every function takes its time from the wall clock.

mod event;
mod flood_detector;
mod journal;
mod notice;
mod pending;
mod query;
mod recording;
mod settings;
mod storage;
#[cfg(test)]
mod tests;
mod throttle;
mod totals;

pub use event::{Event, EventType, quoted};
pub use notice::LimitNotice;
pub use query::{Point, Span};
pub use recording::History;
pub use settings::Webhook;
pub use totals::{Counts, Summary, Totals};
