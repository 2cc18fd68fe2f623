//! Fair eviction at a cap: tracks how much of a capped resource each client holds, and so who gives way when
//! it runs out.
//!
//! A cap that turns away whoever comes last hands everything to whoever pushes hardest. So at each [`Cap`] a
//! newcomer takes a place from the client that holds the most, and is turned away only if no client holds
//! more than it does.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

/// A digest that tells one client from another.
pub type ClientId = u64;

/// A bound on what one instance holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Cap {
    Connections,
    ConnectionsPerIp,
    Buffered,
    Bodies,
    Spilled,
    Waiters,
    RedisCalls,
    LogEntries,
    KeyChecks,
    ApiHolds,
    SignIns,
}

/// Names one place in a [`FairCap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    client: ClientId,
    /// A sequence number, so that a client's places sort by age.
    number: u64,
}

/// The places that clients hold under one cap, with the clients ranked by how much they hold. Each place has
/// a size and a value, its occupant. Adding or removing a place takes logarithmic time.
pub struct FairCap<T> {
    places: BTreeMap<Ticket, (u64, T)>,
    /// The sum of each client's sizes, and the clients in order of that.
    totals: HashMap<ClientId, u64>,
    ranking: BTreeSet<(u64, ClientId)>,
    tickets: u64,
}

impl Ticket {
    pub fn client(self) -> ClientId {
        self.client
    }
}

impl Cap {
    /// The cap's name as a metric's label.
    pub fn word(self) -> &'static str {
        self.into()
    }

    /// What the cap limits, in words for messages.
    pub fn things(self) -> &'static str {
        match self {
            Cap::Connections => "connections",
            Cap::ConnectionsPerIp => "connections from one address",
            Cap::Buffered => "buffered bytes",
            Cap::Bodies => "bodies being read",
            Cap::Spilled => "uploads kept on disk",
            Cap::Waiters => "waiting requests",
            Cap::RedisCalls => "calls in flight to Redis",
            Cap::ApiHolds => "holds of the decision API",
            Cap::SignIns => "requests that are signing in",
            Cap::KeyChecks => "keys being verified",
            Cap::LogEntries => "sliding-log entries",
        }
    }
}

impl<T> Default for FairCap<T> {
    fn default() -> FairCap<T> {
        FairCap {
            places: BTreeMap::new(),
            totals: HashMap::default(),
            ranking: BTreeSet::new(),
            tickets: 0,
        }
    }
}

impl<T> FairCap<T> {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn held_by(&self, client: ClientId) -> u64 {
        self.totals.get(&client).copied().unwrap_or(0)
    }

    /// What the heaviest client holds.
    pub fn most(&self) -> u64 {
        self.ranking.last().map_or(0, |(total, _)| *total)
    }

    /// Takes a place of size 1.
    pub fn enter(&mut self, client: ClientId, occupant: T) -> Ticket {
        self.enter_sized(client, 1, occupant)
    }

    pub fn enter_sized(&mut self, client: ClientId, size: u64, occupant: T) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket {
            client,
            number: self.tickets,
        };
        self.places.insert(ticket, (size, occupant));
        self.set_total(client, self.held_by(client).saturating_add(size));
        ticket
    }

    /// Gives up a place, and returns its occupant. Returns `None` if it has been given up already.
    pub fn leave(&mut self, ticket: Ticket) -> Option<T> {
        let (size, occupant) = self.places.remove(&ticket)?;
        self.set_total(
            ticket.client,
            self.held_by(ticket.client).saturating_sub(size),
        );
        Some(occupant)
    }

    pub fn occupants(&self) -> impl Iterator<Item = (Ticket, &T)> {
        self.places
            .iter()
            .map(|(ticket, (_, occupant))| (*ticket, occupant))
    }

    /// The places that a newcomer which holds `held` may take: those of the heaviest clients, if
    /// they hold more. Each client's oldest comes first.
    pub fn heavier_than(&self, held: u64) -> impl DoubleEndedIterator<Item = (Ticket, &T)> {
        let least = self.most().max(held.saturating_add(1));
        self.ranking
            .range((least, 0)..)
            .flat_map(|(_, client)| self.places_of(*client))
    }

    /// The oldest place of a client that holds the least. Such clients take turns, going on from
    /// the one that had `last`.
    pub fn lightest(&self, last: Option<Ticket>) -> Option<Ticket> {
        let &(least, first) = self.ranking.first()?;
        let after = last.map_or(0, |last| last.client.wrapping_add(1));
        let next = self
            .ranking
            .range((least, after)..=(least, ClientId::MAX))
            .next();
        self.places_of(next.map_or(first, |(_, client)| *client))
            .next()
            .map(|(ticket, _)| ticket)
    }

    /// Evicts the newest place of the heaviest client, to make room for the client `accepted`. Returns `None`
    /// if `accepted` holds as much.
    pub fn displace_newest(&mut self, accepted: ClientId) -> Option<T> {
        let (ticket, _) = self.heavier_than(self.held_by(accepted)).next_back()?;
        self.leave(ticket)
    }

    /// As [`FairCap::displace_newest`], for things that are more suspect the longer they take.
    pub fn displace_oldest(&mut self, accepted: ClientId) -> Option<T> {
        let (ticket, _) = self.heavier_than(self.held_by(accepted)).next()?;
        self.leave(ticket)
    }

    pub fn get(&self, ticket: Ticket) -> Option<&T> {
        self.places.get(&ticket).map(|(_, occupant)| occupant)
    }

    /// A client's places, the oldest first.
    pub fn places_of(&self, client: ClientId) -> impl DoubleEndedIterator<Item = (Ticket, &T)> {
        let all = Ticket { client, number: 0 }..=Ticket {
            client,
            number: u64::MAX,
        };
        self.places
            .range(all)
            .map(|(ticket, (_, occupant))| (*ticket, occupant))
    }

    fn set_total(&mut self, client: ClientId, total: u64) {
        if let Some(before) = self.totals.remove(&client) {
            self.ranking.remove(&(before, client));
        }
        if total > 0 {
            self.totals.insert(client, total);
            self.ranking.insert((total, client));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_taken_only_from_a_client_that_holds_the_most_and_more_than_the_accepted() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut per_client = FairCap::default();
        let mut list: Vec<(ClientId, Ticket)> = Vec::new();
        let mut displaced = 0;
        for _ in 0..5_000 {
            let held = |client| list.iter().filter(|(owner, _)| *owner == client).count();
            let client = random.u64(..4) * random.u64(..3);
            let most = (0..7).map(held).max().unwrap();
            if list.len() == 20 {
                let loser = per_client.displace_newest(client);
                assert_eq!(loser.map(held), (held(client) < most).then_some(most));
                let Some(loser) = loser else { continue };
                list.remove(list.iter().rposition(|(owner, _)| *owner == loser).unwrap());
                displaced += 1;
            }
            list.push((client, per_client.enter(client, client)));
            if random.u8(..3) == 0 {
                let (owner, ticket) = list.remove(random.usize(..list.len()));
                assert_eq!(
                    [per_client.leave(ticket), per_client.leave(ticket)],
                    [Some(owner), None]
                );
            }
            assert_eq!(per_client.len(), list.len());
        }
        assert!(displaced > 100);
    }
}
