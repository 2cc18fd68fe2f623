//! Gets a request its slot under its upstream's `max_in_flight`, or a place in the queue for one.
//!
//! A free slot is taken before the last limits are charged, since units that are spent outright cannot be
//! given back. A request joins the queue only after every limit has admitted it, so requests that a limit
//! refuses take no room there.

use std::time::Duration;

use super::Admission;
use crate::capacity::{self, Group};
use crate::engine::Refusal;
use crate::engine::fair::claims::{FairClaim, FairMode, FairPool};
use crate::engine::in_flight::{Conditions, Entry, RouteSlots, Sharing, SlotWait};
use crate::limit::{RESERVE_PARTS, Time};
use crate::policy::{Class, Fair, Identity, Priority};
use crate::request::{Head, Request};
use crate::static_files::Lookup;

/// How much longer than other requests an asset of an admitted page may wait. A late image is better than a
/// broken one.
const FOLLOW_UP_WAIT: Duration = Duration::from_secs(5);
/// How much longer than the default a verified crawler may wait. When a flood begins, no slot is free until the
/// backend has worked off its backlog, and meanwhile the crawler's steady requests pile up under one client.
const CRAWLER_WAIT: Duration = Duration::from_secs(10);
/// In a shortage, a stranger waits for this part of the usual wait. A challenge serves a person better
/// than a long wait does, but a class that never waited would lose its share.
const STRANGER_WAIT_DIVISOR: u32 = 4;
const LONGEST_STRANGER_WAIT: Duration = Duration::from_secs(1);
/// The weights within the class `new`: of ordinary cookies, and of those that were earned by waiting.
const NEW_WEIGHTS: [u32; 2] = [3, 1];

impl<'e> Admission<'e> {
    pub(super) fn slots(&self) -> Option<&'e RouteSlots> {
        self.engine.route_slots[self.pipeline.found.route].as_ref()
    }

    /// Whether the request needs no slot, because its route has a file for it. The disk is not asked where
    /// the upstream has no `max_in_flight`.
    pub(super) async fn has_file(&self, request: &Request<'_>, now: Time) -> bool {
        let route = self.pipeline.route;
        let is_first_try =
            self.slots().is_some() && self.slot_wait.is_none() && self.recorded.is_none();
        let is_read = matches!(request.head.method, "GET" | "HEAD");
        let Some(files) = route.files.as_ref().filter(|_| is_first_try && is_read) else {
            return false;
        };
        let vars = self
            .engine
            .policy
            .vars(request, &self.info.identity, Some(self.pipeline.found));
        let target = vars.upstream_target(route);
        let path = Head {
            target: &target,
            ..request.head
        }
        .path();
        let found = self.engine.state.files.find(files, path, &[], now).await;
        matches!(found, Lookup::File(_) | Lookup::NeedsSlash)
    }

    /// Takes a slot if the request needs one and can have it now. Returns whether it may go on.
    #[inline]
    pub(super) fn occupy(&mut self, request: &Request<'_>, now: Time) -> bool {
        match self.slots() {
            Some(slots) if self.slot.is_none() => self.take_slot(slots, request, now),
            _ => true,
        }
    }

    fn take_slot(&mut self, slots: &RouteSlots, request: &Request<'_>, now: Time) -> bool {
        let [for_priority, for_fairness] = self.reserves(slots, request, now);
        let reserve = for_priority.saturating_add(for_fairness);
        let entry = match self.slot_wait.as_mut().and_then(|wait| wait.entry.take()) {
            Some(Entry::Queued(place)) => Some(place.check(now)),
            Some(decided) => Some(decided),
            None => slots.try_enter(reserve, now).map(Entry::Admitted),
        };
        if let Some(Entry::Admitted(slot)) = entry {
            self.slot = Some(slot);
            return true;
        }
        self.claims.refused(FairPool::Upstream, now);
        self.slot_wait = Some(SlotWait {
            since: self.slot_wait.as_ref().map_or(now, |wait| wait.since),
            entry,
            is_over_share: for_fairness > 0,
        });
        false
    }

    /// The slots that the request must leave free where requests do not wait: for routes of higher priority,
    /// and for lighter clients.
    fn reserves(&mut self, slots: &RouteSlots, request: &Request<'_>, now: Time) -> [u32; 2] {
        let Sharing::Reserve {
            level,
            for_priority,
            shares,
        } = &slots.sharing
        else {
            return [0, 0];
        };
        let Some((fair, shares)) = slots.fair.as_ref().zip(shares.as_ref()) else {
            return [*for_priority, 0];
        };
        let engine = self.engine;
        let context = (self.info).context(&engine.policy, request, self.pipeline.found);
        let mut client = engine.member(fair, 0, &context);
        if self.info.is_follow_up {
            let (pages, address) = self.page_loads(request);
            client.follow_ups = Some(pages.used(address));
        }
        let claim = FairClaim::new(FairPool::Upstream, shares, client, *level, 1);
        let reserved = self.claims.claim(claim, FairMode::Reserve, now).reserve / RESERVE_PARTS;
        [*for_priority, u32::try_from(reserved).unwrap_or(u32::MAX)]
    }

    /// For a request that [`Admission::occupy`] has found no slot for: puts it in the queue, or keeps it
    /// there. Returns the time of its next pass, or `None` if it has a slot after all.
    pub(super) fn queue_for_slot(
        &mut self,
        request: &Request<'_>,
        now: Time,
    ) -> Result<Option<Time>, Refusal> {
        let Some((slots, mut wait)) = self.slots().zip(self.slot_wait.take()) else {
            return Ok(None);
        };
        // A light client tries again instead of joining the queue, which would ignore its route's priority.
        if !self.info.is_follow_up
            && self.claims.may_wait_early_for_upstream(now)
            && let Some(next_try) = self.wait_state.next_early_try(Duration::ZERO, now)
        {
            self.slot_wait = Some(wait);
            return Ok(Some(next_try));
        }
        let entry = wait.entry.take();
        match entry.unwrap_or_else(|| self.join_queue(slots, request, now.since(wait.since), now)) {
            Entry::Admitted(slot) => {
                self.slot = Some(slot);
                Ok(None)
            }
            Entry::Queued(place) => {
                let deadline = place.deadline;
                wait.entry = Some(Entry::Queued(place));
                self.slot_wait = Some(wait);
                Ok(Some(deadline))
            }
            Entry::Refused { is_heavy } => {
                let percent = slots.note_refusal(self.is_stranger(slots), now);
                self.info.shortage = is_by_visitor(slots).then_some(percent);
                let is_over_share = is_heavy || wait.is_over_share || is_by_visitor(slots);
                Err(if is_over_share && slots.fair.is_some() {
                    Refusal::OverShare
                } else {
                    Refusal::Shed
                })
            }
        }
    }

    /// Joins the queue, for what is left of the request's wait after `waited`.
    fn join_queue(
        &self,
        slots: &RouteSlots,
        request: &Request<'_>,
        waited: Duration,
        now: Time,
    ) -> Entry {
        let follow_up = self.info.is_follow_up && slots.fair.is_some();
        let stated_wait = match slots.sharing {
            Sharing::Queue { wait } => wait,
            Sharing::Reserve { .. } if follow_up => Some(Duration::ZERO),
            Sharing::Reserve { .. } => return Entry::Refused { is_heavy: false },
        };
        let mut ask = capacity::Request {
            follow_up,
            route: slots.route,
            priority: match self.pipeline.route.priority {
                Priority::Critical => capacity::Priority::Critical,
                Priority::Normal => capacity::Priority::Normal,
                Priority::Low => capacity::Priority::Low,
            },
            ..capacity::Request::default()
        };
        let (engine, identity) = (self.engine, &self.info.identity);
        if let Some(fair) = &slots.fair {
            let context = (self.info).context(&engine.policy, request, self.pipeline.found);
            let client = fair.client(&context, &engine.policy.client_ip);
            ask.client = client.digest(&engine.secret);
            ask.client_weight = fair.weight(identity) as u32;
        }
        let visitors = (engine.policy.visitors.as_ref()).filter(|_| is_by_visitor(slots));
        let describe = |conditions: Conditions| {
            let mut wait = stated_wait.unwrap_or(conditions.default_wait);
            if follow_up {
                wait += FOLLOW_UP_WAIT;
            } else if stated_wait.is_none() && identity.class() == Class::Crawler {
                wait += CRAWLER_WAIT;
            } else if conditions.is_short && self.is_stranger(slots) && request.head.is_page() {
                // A browser does better to pass the challenge than to wait. Other clients can only wait.
                wait = LONGEST_STRANGER_WAIT.min(wait / STRANGER_WAIT_DIVISOR);
            }
            ask.wait = wait.saturating_sub(waited);
            if let Some(visitors) = visitors {
                let class = identity.class();
                ask.class = class as u8;
                ask.class_weight = visitors.shares[class as usize] as u32;
                ask.group = group(
                    identity,
                    engine.state.memory.wall(conditions.shortage_began),
                );
            }
            ask
        };
        slots.enqueue(describe, now)
    }

    /// Tells the upstream that the request is admitted with the slot that it has.
    #[inline]
    pub(super) fn start_slot(&mut self, now: Time) {
        if let Some(mut slot) = self.slot.take() {
            slot.start(
                self.slots().is_some_and(|slots| self.is_stranger(slots)),
                now,
            );
            self.slot = Some(slot);
        }
    }

    /// Whether the request is a stranger's, at an upstream with `fair: visitor`.
    fn is_stranger(&self, slots: &RouteSlots) -> bool {
        is_by_visitor(slots) && self.info.identity.class() == Class::Stranger
    }
}

fn is_by_visitor(slots: &RouteSlots) -> bool {
    slots.fair.as_ref().is_some_and(Fair::is_by_visitor)
}

/// The part of its class that a visitor belongs to. `shortage_began` is by the wall clock.
fn group(identity: &Identity<'_>, shortage_began: Time) -> Group {
    let band = (identity.visitor.as_ref()).map_or(0, |visitor| visitor.band(shortage_began));
    match identity.class() {
        Class::Returning => Group {
            id: band as u8,
            rank: band as u8,
            weight: 1,
        },
        Class::New => Group {
            id: band as u8,
            rank: 0,
            weight: NEW_WEIGHTS[band],
        },
        Class::Known | Class::Crawler | Class::Stranger => Group::default(),
    }
}
