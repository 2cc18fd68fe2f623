//! The order in which the waiters for one allowance are served.
//!
//! That is by arrival, unless the limit is fair. Then clients take turns, by start-time fair
//! queueing: each request is given the queue's current turn, or if its client already has that one,
//! the turn after that client's last. A turn is longer by the request's units and shorter by its
//! client's weight. Within a turn, the lightest client goes first.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::fair_cap::{ClientId, FairCap, Ticket};
use crate::limit::Time;

/// The length of a turn for one unit, at a weight of one.
const TURN: u64 = 1 << 12;
/// How many clients that have left the queue are remembered, so that coming back at once gains them no turn.
const MAX_DEPARTED: usize = 256;

/// When a request's head arrived, and its sequence number among all waiters.
pub type Arrival = (Time, u64);

/// A waiter's rank. The least is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order {
    turn: u64,
    load: u64,
    arrival: Arrival,
}

/// What a fair queue knows of a request's client.
#[derive(Clone, Copy)]
pub struct Turns {
    pub client: ClientId,
    pub weight: u64,
    /// A measure of what the client has recently used and asked for. Within a turn, the lowest goes first.
    pub load: u64,
}

/// What a queue needs to know of a request that joins it.
#[derive(Clone, Copy)]
pub struct QueuedRequest {
    pub address: ClientId,
    pub units: u64,
    pub turns: Option<Turns>,
}

/// One waiter's entry in a queue.
struct QueuePosition<T> {
    queued: QueuedRequest,
    ticket: Ticket,
    occupant: T,
}

/// The waiters for one allowance, in the order in which they are served.
pub struct Queue<T> {
    places: BTreeMap<Order, QueuePosition<T>>,
    /// The sum of the units that all the waiters ask for.
    units: u64,
    by_address: FairCap<Order>,
    /// The current turn: that of the last waiter to leave from the front.
    turn: u64,
    next_turns: HashMap<ClientId, u64>,
}

impl Order {
    /// The rank of a request that joins an empty queue, or one that is not fair.
    pub fn first_come(arrival: Arrival) -> Order {
        Order {
            turn: 0,
            load: 0,
            arrival,
        }
    }
}

impl QueuedRequest {
    /// The request's client, and that client's next turn if this request takes `turn`. Returns `None` if the
    /// queue is not fair.
    fn turn_after(&self, turn: u64) -> Option<(ClientId, u64)> {
        let Turns { client, weight, .. } = self.turns?;
        Some((
            client,
            turn.saturating_add((self.units.saturating_mul(TURN) / weight).max(1)),
        ))
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Queue<T> {
        Queue {
            places: BTreeMap::new(),
            units: 0,
            by_address: FairCap::default(),
            turn: 0,
            next_turns: HashMap::default(),
        }
    }
}

impl<T> Queue<T> {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn front(&self) -> Option<(Order, &T)> {
        self.places
            .first_key_value()
            .map(|(order, place)| (*order, &place.occupant))
    }

    /// The rank that a request would get if it joined now.
    pub fn order_for(&self, arrival: Arrival, turns: Option<Turns>) -> Order {
        let Some(Turns { client, load, .. }) = turns else {
            return Order::first_come(arrival);
        };
        let turn = self
            .next_turns
            .get(&client)
            .map_or(self.turn, |next| self.turn.max(*next));
        Order {
            turn,
            load,
            arrival,
        }
    }

    /// The units that are served before `order`.
    pub fn ahead(&self, order: Order) -> u64 {
        // A shortcut for floods, whose requests all rank last.
        if self
            .places
            .last_key_value()
            .is_none_or(|(last, _)| *last < order)
        {
            return self.units;
        }
        self.places
            .range(..order)
            .map(|(_, place)| place.queued.units)
            .sum()
    }

    /// The waiter that a full queue evicts to make room for `queued`, if any. A fair queue evicts its last
    /// waiter. Any other queue evicts the newest waiter of the address that has the most.
    pub fn loser_to(&self, queued: &QueuedRequest, order: Order) -> Option<Order> {
        let last = self
            .places
            .last_key_value()
            .map(|(last, _)| *last)
            .filter(|last| order < *last);
        if queued.turns.is_some() {
            return last;
        }
        let mut heaviest = self
            .by_address
            .heavier_than(self.by_address.held_by(queued.address));
        heaviest.next_back().map(|(_, order)| *order)
    }

    /// Whether fewer than `room` waiters are served before `order`.
    pub fn is_within(&self, order: Order, room: usize) -> bool {
        let is_last = self
            .places
            .last_key_value()
            .is_none_or(|(last, _)| *last < order);
        if is_last {
            self.len() < room
        } else {
            self.places.range(..order).nth(room - 1).is_none()
        }
    }

    pub fn insert(&mut self, order: Order, queued: QueuedRequest, occupant: T) {
        self.units += queued.units;
        let ticket = self.by_address.enter(queued.address, order);
        self.places.insert(
            order,
            QueuePosition {
                queued,
                ticket,
                occupant,
            },
        );
        if let Some((client, next)) = queued.turn_after(order.turn) {
            self.next_turns.insert(client, next);
            self.forget_departed();
        }
    }

    pub fn remove(&mut self, order: Order) -> Option<T> {
        let is_front = self.front()?.0 == order;
        let place = self.places.remove(&order)?;
        self.units -= place.queued.units;
        self.by_address.leave(place.ticket);
        if is_front {
            self.turn = self.turn.max(order.turn);
        } else if let Some((client, next)) = place.queued.turn_after(order.turn)
            && self.next_turns.get(&client) == Some(&next)
        {
            // The waiter was not served, so its client has not used that turn.
            self.next_turns.insert(client, order.turn);
        }
        Some(place.occupant)
    }

    /// Forgets the clients that have left, once there are too many, and moves to the next turn. Otherwise an
    /// endless stream of new clients would keep one turn from ever finishing.
    fn forget_departed(&mut self) {
        if self.next_turns.len() <= 2 * self.places.len() + MAX_DEPARTED {
            return;
        }
        let present: HashSet<ClientId> = self
            .places
            .values()
            .filter_map(|place| Some(place.queued.turns?.client))
            .collect();
        self.next_turns.retain(|client, _| present.contains(client));
        self.turn = self.turn.saturating_add(TURN);
    }
}
