//! The only reader of the system's time.
#![expect(clippy::disallowed_methods, reason = "this is the one place that may")]

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use crate::limit::Time;

static START: LazyLock<(Instant, Time)> = LazyLock::new(|| {
    let since_epoch = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (Instant::now(), Time::EPOCH + since_epoch)
});

/// The wall clock as it stood at the first call, plus the monotonic time since. Setting the system's clock does not
/// move it.
pub fn now() -> Time {
    let (instant, time) = *START;
    time + instant.elapsed()
}

/// RFC 3339 in UTC, with `digits` decimals.
pub fn format(time: Time, digits: usize) -> String {
    let stamp = i64::try_from(time.as_micros()).ok().and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
    format!("{:.digits$}", stamp.unwrap_or(jiff::Timestamp::MAX))
}
