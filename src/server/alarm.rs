//! One timer for all the deadlines of a connection.

use std::pin::Pin;

use tokio::time::Sleep;

use crate::clock;
use crate::limit::Time;

/// Nearly every deadline is met, and is followed by a later one. So the timer is left at the
/// earliest that it has been given, and only when it rings is it moved on to the current one: a
/// busy connection hardly ever sets it.
#[derive(Default)]
pub struct Alarm(Option<(Pin<Box<Sleep>>, Time)>);

impl Alarm {
    /// Returns at `deadline`. Safe to cancel.
    pub async fn at(&mut self, deadline: Time) {
        loop {
            let earlier = self.0.take().filter(|(_, set_for)| *set_for <= deadline);
            let set = || {
                (
                    Box::pin(tokio::time::sleep(deadline.since(clock::now()))),
                    deadline,
                )
            };
            let (timer, set_for) = self.0.insert(earlier.unwrap_or_else(set));
            timer.await;
            if *set_for == deadline {
                return;
            }
            self.0 = None;
        }
    }
}
