//! Keeps this instance from sending Redis more calls at once than it can answer in time.
//!
//! Otherwise one client's burst would make calls late, and a healthy Redis would count as down. The
//! calls beyond the window wait here, where their deadline has not begun. The client with the
//! fewest waiting goes first.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::fair_cap::{ClientId, FairCap, Ticket};

/// The most calls that may be in flight or queued, together.
const MAX_CALLS: usize = 4_096;
/// The longest that a call waits in the queue, unless the Redis timeout is longer.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// The size of the window for each millisecond of the timeout. Redis runs some fifty calls in a millisecond,
/// so a full window uses a small part of the timeout.
const CALLS_PER_MILLISECOND: u128 = 4;

/// A semaphore on calls to Redis, with a queue that is fair between clients.
pub struct CallLimiter {
    window: usize,
    longest_wait: Duration,
    state: Mutex<LimiterState>,
}

/// The number of calls in flight, and the queue of those that wait.
#[derive(Default)]
struct LimiterState {
    sent: usize,
    last_called: Option<Ticket>,
    /// The queued calls. A call's sender fires when its turn comes, and is dropped if the call is evicted.
    waiting: FairCap<oneshot::Sender<()>>,
}

/// A permit to make one call. When it is dropped, it passes to the next call in the queue.
pub struct CallPermit<'a>(&'a CallLimiter);

/// A call's place in the queue. Dropping it gives the place up.
struct QueuedCall<'a> {
    limiter: &'a CallLimiter,
    ticket: Ticket,
    called: oneshot::Receiver<()>,
}

impl CallLimiter {
    /// A limiter whose window suits calls that time out after `deadline`.
    pub fn new(deadline: Duration) -> CallLimiter {
        let window = (deadline.as_millis() * CALLS_PER_MILLISECOND).clamp(32, MAX_CALLS as u128 / 2)
            as usize;
        CallLimiter {
            window,
            longest_wait: LONGEST_WAIT.max(deadline),
            state: Mutex::default(),
        }
    }

    /// Waits for a permit. Returns `None` if the queue is full of lighter clients' calls, or if the call is
    /// evicted or waits too long.
    pub async fn turn(&self, client: impl FnOnce() -> ClientId) -> Option<CallPermit<'_>> {
        let mut place = {
            let mut state = self.state.lock();
            if state.sent < self.window {
                state.sent += 1;
                return Some(CallPermit(self));
            }
            let client = client();
            if state.sent + state.waiting.len() >= MAX_CALLS {
                state.waiting.displace_newest(client)?;
            }
            let (sender, called) = oneshot::channel();
            QueuedCall {
                limiter: self,
                ticket: state.waiting.enter(client, sender),
                called,
            }
        };
        Box::pin(tokio::time::timeout(self.longest_wait, &mut place.called))
            .await
            .ok()?
            .ok()?;
        Some(CallPermit(self))
    }
}

impl Drop for CallPermit<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.last_called = state.waiting.lightest(state.last_called);
        let next = state
            .last_called
            .and_then(|ticket| state.waiting.leave(ticket));
        if next.is_none_or(|next| next.send(()).is_err()) {
            state.sent -= 1;
        }
    }
}

impl Drop for QueuedCall<'_> {
    fn drop(&mut self) {
        self.limiter.state.lock().waiting.leave(self.ticket);
        // The call was given a permit just as its request went away, so the permit is passed on.
        if self.called.try_recv().is_ok() {
            drop(CallPermit(self.limiter));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_light_client_goes_first_and_no_turn_is_lost() {
        let limiter = CallLimiter::new(Duration::ZERO);
        let ask = |client| {
            let mut asking = Box::pin(limiter.turn(move || client));
            assert!((&mut asking).now_or_never().is_none());
            asking
        };
        let mut turns: Vec<_> = (0..32)
            .map(|_| limiter.turn(|| 1).now_or_never().unwrap())
            .collect();
        let mut heavy: Vec<_> = (32..MAX_CALLS).map(|_| ask(1)).collect();
        assert!(limiter.turn(|| 1).await.is_none());
        let light = ask(2);
        assert!(heavy.pop().unwrap().await.is_none());

        turns.pop();
        assert!(light.await.is_some());
        drop((turns, heavy));
        assert_eq!(limiter.state.lock().sent, 0);
    }
}
