//! An event, in the one JSON form in which it is stored, listed and sent.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::clock;
use crate::limit::Time;
use crate::text::printable;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
    strum::VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum EventType {
    FloodBegan,
    FloodEnded,
    Lockout,
    Block,
    Unblock,
    QuotaWarning,
    QuotaSpent,
    ServerDown,
    ServerUp,
    CertificateFailing,
    ReloadFailed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub id: String,
    /// An [`EventType`]. It is text here, so that the types of a later release can be read.
    #[serde(rename = "type")]
    pub kind: String,
    /// RFC 3339 in UTC with six decimals, so that times sort as text.
    pub time: String,
    /// What has happened, for people.
    pub text: String,
    /// The fields that depend on the type.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl Event {
    /// `details` is a JSON object. Its members that are null are left out.
    pub fn new(kind: EventType, text: String, details: Value, wall: Time) -> Event {
        let mut details = match details {
            Value::Object(members) => members,
            _ => Map::new(),
        };
        details.retain(|_, value| !value.is_null());
        Event {
            id: format!(
                "evt_{:032x}",
                fastrand::u128(..) ^ u128::from(wall.as_micros())
            ),
            kind: <&str>::from(kind).to_owned(),
            time: event_time(wall),
            text,
            details,
        }
    }

    pub fn is(&self, kind: EventType) -> bool {
        self.kind == <&str>::from(kind)
    }
}

/// A time in the form of [`Event::time`].
pub fn event_time(wall: Time) -> String {
    clock::format(wall, 6)
}

/// A name or a cause, for an event's `text`. That text is often posted to a chat, so whatever a client may
/// have chosen goes in a code span, without the characters that could end the span or mention a channel.
pub fn quoted(text: &str) -> String {
    let inert = printable(text)
        .replace('`', "'")
        .replace('<', "‹")
        .replace('>', "›");
    format!("`{inert}`")
}
