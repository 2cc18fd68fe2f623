//! Exact rate-limit arithmetic, with no I/O and no clock of its own.
//!
//! A [`Quota`] says what is allowed, and a [`Limiter`] counts one client's use of it. The caller
//! passes in the [`Time`], so the same code serves live traffic, a recorded log and a test. All
//! arithmetic is in integers, to the microsecond. Time that runs backwards counts as no time.
//!
//! ```
//! use std::time::Duration;
//! use weir::limit::{Limiter, Quota, Time, Verdict};
//!
//! let mut limiter = Limiter::new(Quota::token_bucket(1, Duration::from_secs(10), 2)?);
//! let now = Time::EPOCH;
//! assert_eq!(limiter.take(2, now), Verdict::Admit { remaining: 0 });
//! assert_eq!(limiter.take(1, now), Verdict::Later { after: Duration::from_secs(10) });
//! assert_eq!(limiter.take(3, now), Verdict::Never);
//! # Ok::<(), weir::limit::QuotaError>(())
//! ```

mod cell;
mod dispatch;
mod fixed_window;
mod lockout;
mod meter;
mod parameters;
mod sliding_log;
mod sliding_window;
mod standalone_limiter;
mod time;
mod token_bucket;

pub use parameters::{Quota, QuotaError};
pub use standalone_limiter::{Limiter, Verdict};
pub use time::Time;

pub(crate) use cell::{Ask, Cause, Cell, RESERVE_PARTS, Reading};
pub(crate) use fixed_window::{Ends, provisional};
pub(crate) use lockout::{Lock, Lockout};
pub(crate) use meter::Meter;
pub(crate) use parameters::{Algorithm, MAX_COUNT};
pub(crate) use time::micros;
