//! A client's reserve among slots, as of a concurrency limit or `max_in_flight`.
//!
//! A slot cannot be taken back, so a tenth of them is kept free for the clients that hold little.
//! Beyond that, a client leaves free what it owes to any that hold less and are being refused, so
//! they even out as their requests end.

use std::time::Duration;

use crate::fair_cap::{ClientId, FairCap, Ticket};
use crate::limit::Time;

/// The size of one slot in the hands of a client that weighs 1.
const SLOT: u64 = 1 << 12;
/// How long after a refusal its client is taken to want more.
const STARVED_FOR: Duration = Duration::from_millis(500);
/// How many such clients are remembered. Those that hold the least are kept.
const MAX_STARVED: usize = 8;
/// A client that asks for less than this much of what is typical is light.
const LIGHT: f64 = 0.75;

/// A client holds little if the heaviest holds this many times as much.
const LITTLE: u64 = 2;

/// A request for slots.
#[derive(Clone, Copy)]
pub struct Bid {
    client: ClientId,
    units: u64,
    size: u64,
    demand: f64,
}

/// Who holds the slots of one allowance on this instance.
#[derive(Default)]
pub struct Slots {
    holders: FairCap<()>,
    starved: Vec<StarvedClient>,
    /// A moving average of the demand behind each request.
    typical_demand: f64,
}

/// A client that was lately refused.
struct StarvedClient {
    bid: Bid,
    refused: Time,
    /// Its refusals, less the requests that it has had since.
    wants: u64,
}

impl Bid {
    pub fn new(client: ClientId, units: u64, weight: u64, demand: f64) -> Bid {
        Bid {
            client,
            units,
            size: (units.saturating_mul(SLOT) / weight).max(1),
            demand,
        }
    }
}

impl Slots {
    pub fn is_empty(&self) -> bool {
        self.holders.is_empty()
    }

    pub fn reserve(&mut self, bid: &Bid, capacity: u64, now: Time) -> u64 {
        self.starved
            .retain(|other| now < other.refused + STARVED_FOR);
        let held = self.holders.held_by(bid.client);
        // With more clients than slots, nearly all hold none, and only their demand tells them
        // apart.
        let is_modest =
            held == 0 && (self.starved.is_empty() || bid.demand < LIGHT * self.typical_demand);
        if is_modest || capacity < 2 {
            return 0;
        }
        let kept = kept(capacity);
        if self.holds_little(bid) {
            // It may use what is kept, but not take all of that from the next newcomer.
            return (held / SLOT).min(kept / 2);
        }
        let owed = |other: &StarvedClient| {
            let theirs = self
                .holders
                .held_by(other.bid.client)
                .saturating_add(other.bid.size);
            let lead = held.saturating_add(bid.size).saturating_sub(theirs);
            lead.div_ceil(other.bid.size).min(other.wants) * other.bid.units
        };
        kept + self.starved.iter().map(owed).sum::<u64>()
    }

    /// Whether the bid's client would hold little, while another holds more slots than are kept for such clients.
    pub fn is_crowded_out(&self, bid: &Bid, capacity: u64) -> bool {
        self.holds_little(bid) && self.holders.most() / SLOT > kept(capacity)
    }

    fn holds_little(&self, bid: &Bid) -> bool {
        let held = self.holders.held_by(bid.client);
        held.saturating_add(bid.size) <= self.holders.most() / LITTLE
    }

    pub fn occupy(&mut self, bid: &Bid) -> Ticket {
        self.typical_demand += (bid.demand - self.typical_demand) / 32.0;
        if let Some(own) = self
            .starved
            .iter_mut()
            .find(|other| other.bid.client == bid.client)
        {
            own.wants = own.wants.saturating_sub(1);
        }
        self.holders.enter_sized(bid.client, bid.size, ())
    }

    pub fn vacate(&mut self, ticket: Ticket) {
        self.holders.leave(ticket);
    }

    /// For a bid that was counted by [`Slots::occupy`], and then did not get its slots.
    pub fn note_refusal(&mut self, bid: Bid, now: Time) {
        if let Some(own) = self
            .starved
            .iter_mut()
            .find(|other| other.bid.client == bid.client)
        {
            own.wants += 2;
            own.refused = now;
            return;
        }
        self.starved.push(StarvedClient {
            bid,
            refused: now,
            wants: 1,
        });
        self.starved
            .sort_by_key(|other| self.holders.held_by(other.bid.client));
        self.starved.truncate(MAX_STARVED);
    }
}

/// The slots that are kept for the clients that hold little.
fn kept(capacity: u64) -> u64 {
    (capacity / 10).max(1)
}
