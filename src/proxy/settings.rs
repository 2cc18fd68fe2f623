//! What a config says about the answers that clients get.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Settings {
    pub dialects: Vec<Dialect>,
    pub retry_jitter: Duration,
    /// The page for a browser that gets 429.
    pub html: Option<String>,
}

/// A family of quota headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Ietf,
    Legacy,
    XRateLimit,
}
