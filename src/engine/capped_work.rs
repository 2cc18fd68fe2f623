//! Caps how many requests do one kind of slow work at once, such as reading a body or asking a service.

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::fair_cap::{ClientId, FairCap, Ticket};

/// The places of up to `CAP` requests. A request's sender is dropped when it must give way.
#[derive(Default)]
pub struct CappedWork<const CAP: usize>(Mutex<FairCap<oneshot::Sender<()>>>);

/// One request's place, which is freed when this is dropped.
struct Place<'a, const CAP: usize> {
    all: &'a CappedWork<CAP>,
    ticket: Ticket,
    displaced: oneshot::Receiver<()>,
}

impl<const CAP: usize> CappedWork<CAP> {
    /// Runs `work` for `client`. At the cap, the heaviest client's oldest work is cancelled to make room.
    /// Returns `None` if `work` is cancelled, or never starts because no client is heavier than `client`.
    pub async fn run<T>(&self, client: ClientId, work: impl Future<Output = T>) -> Option<T> {
        let mut place = self.enter(client)?;
        tokio::select! {
            biased;
            result = work => Some(result),
            _ = &mut place.displaced => None,
        }
    }

    fn enter(&self, client: ClientId) -> Option<Place<'_, CAP>> {
        let mut places = self.0.lock();
        if places.len() >= CAP {
            places.displace_oldest(client)?;
        }
        let (sender, displaced) = oneshot::channel();
        Some(Place {
            all: self,
            ticket: places.enter(client, sender),
            displaced,
        })
    }
}

impl<const CAP: usize> Drop for Place<'_, CAP> {
    fn drop(&mut self) {
        self.all.0.lock().leave(self.ticket);
    }
}
