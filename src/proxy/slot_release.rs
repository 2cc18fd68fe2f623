//! Under `max_in_flight: auto`, frees the slot of a request for which the backend is no longer working.

use std::pin::pin;
use std::time::Duration;

use crate::clock;
use crate::engine::Settlement;

/// A stream that has been quiet for this long gives up its slot. So does an upload that takes this long.
pub const QUIET: Duration = Duration::from_secs(5);
/// A response gives up its slot once it has waited this long in all for its client to read.
pub const SLOW_CLIENT: Duration = Duration::from_millis(250);

/// Runs a `write` to the client, and takes the time that it waits off `time_left`. When that is used up, the
/// slot is freed and the write goes on.
pub async fn write_or_release<T>(
    write: impl Future<Output = T>,
    settlement: &mut Settlement,
    time_left: &mut Duration,
) -> T {
    let mut write = pin!(write);
    let began = clock::now();
    if let Ok(written) = tokio::time::timeout(*time_left, &mut write).await {
        *time_left = time_left.saturating_sub(clock::now().since(began));
        return written;
    }
    settlement.release_adaptive_slot(clock::now());
    write.await
}
