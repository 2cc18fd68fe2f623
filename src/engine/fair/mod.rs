//! Divides one limit, or one upstream's slots, fairly among its clients.
//!
//! Nothing is handed out in advance, so nothing is wasted. Instead each request is given a
//! *reserve*: what must still be left of the allowance after it. The more its client has had, the
//! larger that is. As the allowance runs low it closes to the heaviest client first, and what
//! refills goes to the others before it opens to that one again. The store still takes the units,
//! so the limit stays exact.
//!
//! `client_usage` remembers the clients. `rate_reserve`, `class_reserve` and `slot_reserve` turn that into
//! a reserve, which applies only during a `shortage`. Until it has built up, `early_waits` lets light clients
//! wait. `page_loads` lets a page's assets go first.

pub mod claims;
mod class_reserve;
mod client_usage;
mod early_waits;
pub mod page_loads;
mod rate_reserve;
mod shortage;
mod slot_reserve;

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

pub use rate_reserve::Reserve;

use crate::fair_cap::{ClientId, Ticket};
use crate::limit::{Quota, Time};
use crate::policy::{Class, Identity, VisitorSettings};
use class_reserve::Group;
use client_usage::{Scale, Usage, Usages};
use early_waits::EarlyWaits;
use shortage::Shortages;
use slot_reserve::{Bid, Slots};

/// Stands for all the clients that have not been seen before, while they come in a flood.
const NEWCOMERS: ClientId = 0;

/// Is added to a group's id for the entry that has its demand of the last few seconds.
const GROUP_ASKS: ClientId = 1 << 8;
/// How quickly a class's typical load follows the requests that it is given.
const TYPICAL_GAIN: f64 = 1.0 / 64.0;
/// A light client has lately had at most this part of a bucket.
const LIGHT_PART: f64 = 0.1;

/// What is known of the clients of one limit or upstream.
pub struct Shares {
    usages: Usages,
    pub shortages: Shortages,
    early_waits: EarlyWaits,
    /// For each class of visitors, a moving average of the load of the clients that it has served.
    typical: Mutex<[f64; Class::COUNT]>,
    /// By allowance, for those in which slots are held.
    slots: Mutex<HashMap<u64, Slots>>,
}

/// The shares of every limit and upstream, by name, so that they outlive a reload.
#[derive(Default)]
pub struct Registry(Mutex<HashMap<String, std::sync::Weak<Shares>>>);

/// A request's client, in one allowance.
#[derive(Clone, Copy)]
pub struct FairClient {
    /// The digest of whose allowance is shared.
    pub allowance: u64,
    own: ClientId,
    /// Itself, or [`NEWCOMERS`].
    pub competes_as: ClientId,
    pub weight: u64,
    /// Units a second that it was asking for when the request came, for each of its weight.
    demand: f64,
    /// Set under `fair: visitor`.
    group: Option<Group>,
    /// Set if the request follows a page: the number of requests that have done so.
    pub follow_ups: Option<u64>,
}

impl Registry {
    /// `salt` keeps clients from choosing where they are remembered.
    pub fn shares(&self, name: &str, salt: u64) -> Arc<Shares> {
        let mut all = self.0.lock();
        all.retain(|_, shares| shares.strong_count() > 0);
        let running = all.get(name).and_then(std::sync::Weak::upgrade);
        let shares = running.unwrap_or_else(|| {
            Arc::new(Shares {
                usages: Usages::new(salt),
                shortages: Shortages::default(),
                early_waits: EarlyWaits::default(),
                typical: Mutex::default(),
                slots: Mutex::default(),
            })
        });
        all.insert(name.to_owned(), Arc::downgrade(&shares));
        shares
    }
}

impl FairClient {
    pub fn new(allowance: u64, client: ClientId, weight: u64) -> FairClient {
        FairClient {
            allowance,
            own: client,
            competes_as: client,
            weight,
            demand: 0.0,
            group: None,
            follow_ups: None,
        }
    }

    /// The digest of the value that the limit is divided by.
    pub fn digest(&self) -> ClientId {
        self.own
    }

    /// Puts the client in its group of visitors. `shortage_began` is by the wall clock.
    pub fn join_group(
        &mut self,
        identity: &Identity<'_>,
        settings: &VisitorSettings,
        shortage_began: Time,
    ) {
        let visitor = identity.visitor.as_ref();
        let band = visitor.map_or(0, |visitor| visitor.band(shortage_began));
        self.group = Some(Group::new(identity, band, settings));
    }

    /// The id under which the group at `index` is remembered beside the clients.
    fn group_id(index: usize) -> ClientId {
        NEWCOMERS + 1 + index as u64
    }

    fn key(&self, client: ClientId) -> u64 {
        self.allowance.rotate_left(32) ^ client
    }
}

impl Shares {
    /// Counts a request's `units` as asked for, and finds as whom it competes.
    pub fn meet(&self, mut member: FairClient, quota: &Quota, units: u64, now: Time) -> FairClient {
        let scale = Scale::of(quota);
        let weight = member.weight as f64;

        if let Some(group) = member.group {
            let id = FairClient::group_id(group.index());
            self.usages
                .ask(member.key(id), units, f64::MAX, &scale, now);
            let id_of_asks = id + GROUP_ASKS;
            self.usages
                .ask(member.key(id_of_asks), units, f64::MAX, &scale.quick(), now);
            // Slots have no second level, so there the classes whose members cost nothing are one client each.
            if quota.is_concurrency() && matches!(group.class, Class::New | Class::Stranger) {
                member.competes_as = id;
            }
        }
        // A page and its assets count as one request in their client's demand.
        let units = member.follow_ups.map_or(units, |_| 0);
        let ceiling = 2.0 * scale.heavy * weight;
        if let Some(demand) = self
            .usages
            .ask(member.key(member.own), units, ceiling, &scale, now)
        {
            member.demand = demand / weight;
            return member;
        }
        if member.group.is_some() {
            return member;
        }
        // A few that come together are no flood, so their rate is taken over a longer time.
        let patient = Scale {
            least_watched: scale.memory,
            ..scale
        };
        let of_newcomers = self.usages.ask(
            member.key(NEWCOMERS),
            units,
            1.25 * scale.flood,
            &patient,
            now,
        );
        if let Some(demand) = of_newcomers.filter(|demand| *demand >= scale.flood) {
            member.competes_as = NEWCOMERS;
            member.weight = 1;
            member.demand = demand.max(ceiling);
        }
        member
    }

    /// As [`Shares::meet`], counting nothing.
    pub fn look_up(&self, mut member: FairClient, quota: &Quota, now: Time) -> FairClient {
        let scale = Scale::of(quota);
        member.demand =
            self.usage(&member, member.own, &scale, now).demand(&scale) / member.weight as f64;
        member
    }

    /// Counts `units` as had. They are negative where a cost was settled below its estimate.
    pub fn credit(&self, member: &FairClient, quota: &Quota, units: f64, now: Time) {
        let scale = Scale::of(quota);
        self.usages
            .credit(member.key(member.own), units, &scale, now);
        if let Some(group) = member.group {
            let id = FairClient::group_id(group.index());
            self.usages.credit(member.key(id), units, &scale, now);
            let load = self.load_in_group(member, quota, &scale, now);
            let typical = &mut self.typical.lock()[group.class as usize];
            *typical += TYPICAL_GAIN * (load - *typical);
        } else if member.competes_as != member.own {
            self.usages
                .credit(member.key(member.competes_as), units, &scale, now);
        }
    }

    pub fn forget(&self, member: &FairClient) {
        self.usages.clear(member.key(member.own));
    }

    /// What must be left in a token bucket after the member's `units`.
    pub fn bucket_reserve(
        &self,
        member: &FairClient,
        quota: &Quota,
        units: u64,
        now: Time,
    ) -> Reserve {
        let scale = Scale::of(quota);
        let reserve = match member.group {
            Some(group) => {
                let had = |index| {
                    self.usage(member, FairClient::group_id(index), &scale, now)
                        .had
                };
                let used = group.counted().map(had).sum::<f64>() / (scale.rate * scale.memory);
                let typical = self.typical.lock()[group.class as usize];
                let lead = self.load_in_group(member, quota, &scale, now) - typical;
                let part = group.reserve(self.asked(member, group, &scale, now), used, lead);
                Reserve::of_part(part, part, &scale, quota, units)
            }
            None => Reserve::new(
                self.had(member, &scale, now),
                member.demand,
                &scale,
                quota,
                units,
            ),
        };
        match member.follow_ups {
            Some(_) => reserve.for_follow_up(&scale, quota, units),
            None => reserve,
        }
    }

    /// The part of the rate that the group asks for now, with the groups that count against its share.
    fn asked(&self, member: &FairClient, group: Group, scale: &Scale, now: Time) -> f64 {
        let quick = scale.quick();
        let demand = |index| {
            let id = FairClient::group_id(index) + GROUP_ASKS;
            self.usage(member, id, &quick, now).demand(&quick)
        };
        group.counted().map(demand).sum::<f64>() / scale.rate
    }

    /// What the client has lately had, for each of its weight. A page that is loading and its assets count
    /// only from its next page on, or the later ones would be refused for the earlier ones.
    fn had(&self, member: &FairClient, scale: &Scale, now: Time) -> f64 {
        let had = self.usage(member, member.competes_as, scale, now).had;
        (had - member.follow_ups.map_or(0, |assets| 1 + assets) as f64).max(0.0)
            / member.weight as f64
    }

    fn load_in_group(&self, member: &FairClient, quota: &Quota, scale: &Scale, now: Time) -> f64 {
        rate_reserve::load(self.had(member, scale, now), 0.0, scale, quota)
    }

    /// Whether the client is an established visitor that asks for little, or one of a group that is near
    /// its share. The assets of others' pages can empty the bucket for a moment, and such a client waits that out.
    pub fn deserves_wait(&self, member: &FairClient, quota: &Quota, now: Time) -> bool {
        let scale = Scale::of(quota);
        member.group.is_some_and(|group| {
            group.is_established()
                && (member.demand <= scale.heavy
                    || self.asked(member, group, &scale, now) <= 2.0 * group.share)
        })
    }

    /// Whether a request that does not fit may wait for the reserve to build up. If so, it is counted.
    fn grant_early_wait(&self, member: &FairClient, quota: &Quota, units: u64, now: Time) -> bool {
        let short_since = self.shortages.short_since(member.allowance, now);
        short_since.is_some_and(|since| {
            self.is_light(member, quota, units, now)
                && self.early_waits.take(member.allowance, since, now)
        })
    }

    /// Whether the client asks for little, and it is others who have used up the allowance.
    fn is_light(&self, member: &FairClient, quota: &Quota, units: u64, now: Time) -> bool {
        let scale = Scale::of(quota);
        // Classes of visitors have their own rules for waiting, and a flood of new keys is one heavy client.
        if member.group.is_some() || member.competes_as != member.own || member.demand > scale.heavy
        {
            return false;
        }
        if quota.is_concurrency() {
            let all = self.slots.lock();
            all.get(&member.allowance)
                .is_some_and(|slots| slots.is_crowded_out(&bid(member, units), quota.capacity))
        } else {
            self.had(member, &scale, now) <= LIGHT_PART * quota.capacity as f64
        }
    }

    /// The part of its group's recent requests that a client's allowance has refused, in percent.
    pub fn refused_percent(&self, member: &FairClient, quota: &Quota, now: Time) -> Option<u8> {
        let scale = Scale::of(quota);
        let group = member.group?;
        let had = self
            .usage(member, FairClient::group_id(group.index()), &scale, now)
            .had;
        let asked = self.asked(member, group, &scale, now) * scale.rate * scale.memory;
        let served = had / asked.max(f64::MIN_POSITIVE);
        Some((100.0 * (1.0 - served)).clamp(0.0, 100.0) as u8)
    }

    /// How many slots must stay free after the member's `units`.
    pub fn slot_reserve(&self, member: &FairClient, capacity: u64, units: u64, now: Time) -> u64 {
        let mut all = self.slots.lock();
        all.get_mut(&member.allowance)
            .map_or(0, |slots| slots.reserve(&bid(member, units), capacity, now))
    }

    /// Counts the member as holding `units` slots, until the ticket is [vacated](Shares::vacate).
    pub fn occupy(&self, member: &FairClient, units: u64) -> Ticket {
        self.slots
            .lock()
            .entry(member.allowance)
            .or_default()
            .occupy(&bid(member, units))
    }

    /// `refused` is the time, if the member did not get the slots after all.
    pub fn vacate(&self, member: &FairClient, units: u64, ticket: Ticket, refused: Option<Time>) {
        let mut all = self.slots.lock();
        let Some(slots) = all.get_mut(&member.allowance) else {
            return;
        };
        slots.vacate(ticket);
        if let Some(now) = refused {
            slots.note_refusal(bid(member, units), now);
        }
        if slots.is_empty() {
            all.remove(&member.allowance);
        }
    }

    fn usage(&self, member: &FairClient, client: ClientId, scale: &Scale, now: Time) -> Usage {
        self.usages.read(member.key(client), scale, now)
    }
}

fn bid(member: &FairClient, units: u64) -> Bid {
    Bid::new(member.competes_as, units, member.weight, member.demand)
}
