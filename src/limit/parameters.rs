//! A limit's algorithm and numbers, and the checks on them.

use std::fmt;
use std::time::Duration;

use super::micros;

/// The largest count or burst. Twice this, a bucket in full debt, fits the 44 bits that a stored
/// key has for it.
pub(crate) const MAX_COUNT: u64 = 1_000_000_000_000;
const MAX_PERIOD: Duration = Duration::from_secs(366 * 86_400);
/// What a month is called where one length is needed: in a quota header, and to predict a long
/// queue.
const NOMINAL_MONTH: Duration = Duration::from_secs(30 * 86_400);

/// The numbers are part of the stored formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::FromRepr)]
pub(crate) enum Algorithm {
    TokenBucket = 1,
    SlidingWindow = 2,
    SlidingLog = 3,
    FixedWindow = 4,
    /// A fixed window that follows the UTC calendar.
    Month = 5,
    /// Counts holds only: nothing is ever spent.
    Concurrency = 6,
}

impl Algorithm {
    pub(crate) fn from_code(code: u8) -> Option<Algorithm> {
        Algorithm::from_repr(code.into())
    }
}

/// How much is allowed, and by which algorithm.
///
/// Counts and bursts run from 1 to 10¹², and periods from a microsecond to 366 days.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    pub(crate) algorithm: Algorithm,
    pub(crate) count: u64,
    /// The period, in microseconds.
    pub(crate) period: u64,
    /// The most that can be in use at once: a bucket's burst, otherwise the count.
    pub(crate) capacity: u64,
    /// For a fixed window: the microseconds by which the calendar is ahead of the times that are
    /// passed in.
    pub(crate) skew: i64,
}

/// Why a [`Quota`] could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuotaError {
    /// The count or the burst is zero or above 10¹².
    Count,
    /// The period is under a microsecond or over 366 days.
    Period,
}

impl Quota {
    /// A bucket of `burst` units that starts full and regains `count` units a period, continuously.
    pub fn token_bucket(count: u64, period: Duration, burst: u64) -> Result<Quota, QuotaError> {
        Quota::new(Algorithm::TokenBucket, count, period, burst)
    }

    /// About `count` units in any period, estimated from the totals of this window and the one
    /// before.
    pub fn sliding_window(count: u64, period: Duration) -> Result<Quota, QuotaError> {
        Quota::new(Algorithm::SlidingWindow, count, period, count)
    }

    /// At most `count` units in any span of one period. Keeps an entry for each admitted request.
    pub fn sliding_log(count: u64, period: Duration) -> Result<Quota, QuotaError> {
        Quota::new(Algorithm::SlidingLog, count, period, count)
    }

    /// At most `count` units in each window. Windows are counted off from the epoch.
    pub fn fixed_window(count: u64, period: Duration) -> Result<Quota, QuotaError> {
        Quota::new(Algorithm::FixedWindow, count, period, count)
    }

    /// At most `count` units in each month of the UTC calendar.
    pub fn calendar_month(count: u64) -> Result<Quota, QuotaError> {
        Quota::new(Algorithm::Month, count, NOMINAL_MONTH, count)
    }

    pub(crate) fn concurrency(slots: u64) -> Result<Quota, QuotaError> {
        Quota::new(Algorithm::Concurrency, slots, Duration::from_secs(1), slots)
    }

    pub(crate) fn new(
        algorithm: Algorithm,
        count: u64,
        period: Duration,
        capacity: u64,
    ) -> Result<Quota, QuotaError> {
        if !(1..=MAX_COUNT).contains(&count) || !(1..=MAX_COUNT).contains(&capacity) {
            return Err(QuotaError::Count);
        }
        if micros(period) == 0 || period > MAX_PERIOD {
            return Err(QuotaError::Period);
        }
        Ok(Quota {
            algorithm,
            count,
            period: micros(period),
            capacity,
            skew: 0,
        })
    }

    pub(crate) fn period(&self) -> Duration {
        Duration::from_micros(self.period)
    }

    /// Whether its windows turn by the calendar.
    pub(crate) fn is_fixed_window(&self) -> bool {
        matches!(self.algorithm, Algorithm::FixedWindow | Algorithm::Month)
    }

    /// The same numbers, on a calendar that is `skew` ahead.
    pub(crate) fn with_skew(self, skew: i64) -> Quota {
        if self.is_fixed_window() {
            Quota { skew, ..self }
        } else {
            self
        }
    }

    /// The quota as it is stored, and as it is sent to another process.
    pub(crate) fn to_numbers(self) -> [u64; 4] {
        [
            self.algorithm as u64,
            self.count,
            self.period,
            self.capacity,
        ]
    }

    pub(crate) fn from_numbers([algorithm, count, period, capacity]: [u64; 4]) -> Option<Quota> {
        let algorithm = Algorithm::from_code(u8::try_from(algorithm).ok()?)?;
        Quota::new(algorithm, count, Duration::from_micros(period), capacity).ok()
    }

    pub(crate) fn is_concurrency(&self) -> bool {
        self.algorithm == Algorithm::Concurrency
    }

    /// Equal for two quotas exactly when use counted under one can carry over to the other: the
    /// same algorithm and, for a window, the same length.
    pub(crate) fn shape(&self) -> u64 {
        let window = if self.algorithm == Algorithm::TokenBucket {
            0
        } else {
            self.period
        };
        window << 3 | self.algorithm as u64
    }
}

impl fmt::Display for QuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            QuotaError::Count => "a count must be from 1 to 1,000,000,000,000",
            QuotaError::Period => "a period must be longer than zero and at most 366 days",
        })
    }
}

impl std::error::Error for QuotaError {}
