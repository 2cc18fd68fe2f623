//! What a config says about events.

use std::fmt;

use super::event::EventType;

/// The `events` section.
#[derive(Clone, PartialEq)]
pub struct Webhook {
    pub url: String,
    /// The bytes of `secret`. Without them, events are not signed.
    pub key: Option<Vec<u8>>,
    /// The types of events that are sent.
    pub types: Vec<EventType>,
}

/// Leaves out the key, and the URL, which is often a secret too.
impl fmt::Debug for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Webhook")
            .field("types", &self.types)
            .finish_non_exhaustive()
    }
}
