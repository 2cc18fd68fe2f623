//! What each way of ending a pass, or a request, must have charged and told the client.

use std::time::Duration;

use super::{Audit, Judged, Reply};
use crate::engine::Refusal;
use crate::engine::tests::simulation::request::{Path, Visit};
use crate::engine::tests::simulation::rule::{Key, Stage, Store, Unit};
use crate::engine::tests::simulation::setup::Guessed;
use crate::limit::{Cause, Time};

const HOLD_WAIT: Duration = Duration::from_secs(5);
/// How long after a refusal an upstream keeps slots for light clients.
const SHORT_FOR: Duration = Duration::from_secs(30);

/// How long a light client may wait for `fair` to build up its reserve.
const EARLY_WAIT: Duration = Duration::from_secs(5);

/// How late a waiter that was promised a turn may get it.
const SLACK: Duration = Duration::from_millis(100);

impl Audit {
    fn all_in_flight(&self) -> u64 {
        self.in_flight.iter().sum()
    }

    pub(super) fn forwarded(&mut self, visit: &mut Visit, judged: &[Judged]) {
        assert!(
            !judged.iter().any(Judged::refuses),
            "exact: it is forwarded past a refusal"
        );
        assert_eq!(
            visit.has_body,
            visit.needs_body(),
            "exact: it is forwarded with its body unread"
        );
        visit.has_slot = visit.path != Path::File;
        self.in_flight[visit.client as usize] += u64::from(visit.has_slot);
        assert!(
            self.setup
                .max_in_flight
                .is_none_or(|cap| self.all_in_flight() <= cap),
            "exact: max_in_flight"
        );
        let own = self.in_flight[visit.client as usize];
        let has_every_place = visit.has_slot && own > 1 && Some(own) == self.setup.max_in_flight;
        let is_short = self
            .last_shed
            .is_some_and(|last| self.now < last + SHORT_FOR);
        let keeps_reserve = self.setup.is_upstream_fair && self.setup.slot_wait.is_none();
        assert!(
            !(has_every_place && keeps_reserve && is_short),
            "nobody is crowded out: one client has the whole upstream"
        );
        self.settle(visit, |visit, rule, units| {
            (!visit.awaits_response(rule)).then_some(units)
        });
        for one in judged {
            if one.cause.is_some() {
                self.seen.insert("a refusal in shadow");
            } else if matches!(one.rule.store, Store::Leased(_)) {
                self.seen.insert("a lease");
            } else {
                let remaining = self
                    .ledger
                    .book(&one.claim.allowance)
                    .remaining(&one.quota, self.now);
                assert_eq!(
                    one.remaining, remaining,
                    "all or nothing: what {} has left",
                    one.rule.name
                );
            }
        }
        self.seen.insert(if visit.waiting_since.is_some() {
            "a wait that is served"
        } else {
            "a forward"
        });
    }

    pub(super) fn asked_for_body(&mut self, visit: &mut Visit, judged: &[Judged]) {
        assert!(
            visit.needs_body() && !judged.iter().any(Judged::refuses),
            "cheapest first: it reads the body"
        );
        self.charge_address(visit, judged);
        visit.has_body = true;
        self.seen.insert("a body");
    }

    /// Makes the charges of the limits by address stand, and gives back the others.
    pub(super) fn charge_address(&mut self, visit: &mut Visit, judged: &[Judged]) {
        self.settle(visit, |visit, rule, units| match rule.key {
            Key::Ip => (!visit.awaits_response(rule)).then_some(units),
            _ => Some(0),
        });
        let is_paid = |one: &&Judged| {
            one.rule.key == Key::Ip && (one.cause.is_none() || !visit.awaits_response(&one.rule))
        };
        let paid: Vec<usize> = judged
            .iter()
            .filter(is_paid)
            .map(|one| one.claim.allowance.rule)
            .collect();
        visit.paid.extend(paid);
        visit.waiting_since = None;
    }

    pub(super) fn waits(&mut self, visit: &mut Visit, judged: &[Judged], until: Time) {
        let since = *visit.waiting_since.get_or_insert(self.now);
        let refusing: Vec<&Judged> = judged.iter().filter(|one| one.refuses()).collect();
        if refusing.is_empty() {
            assert!(visit.path != Path::File, "waiting: a file waits for a slot");
            let by_wait = self.setup.slot_wait.map(|wait| self.now + wait);
            let early = self
                .setup
                .is_upstream_fair
                .then(|| visit.arrived + EARLY_WAIT);
            let deadline = self.setup.max_in_flight.and(by_wait.or(early));
            assert!(
                until <= deadline.expect("waiting: it waits for nothing"),
                "waiting: it waits too long for a slot"
            );
            visit.waiting_since = None;
            self.seen.insert("a wait for a slot");
        }
        for one in &refusing {
            let by_wait = one.rule.wait.map(|wait| visit.arrived + wait + SLACK);
            let for_holds = (one.cause == Some(Cause::Held) && !one.quota.is_concurrency())
                .then(|| since + HOLD_WAIT);
            let early =
                (one.rule.fair && one.rule.wait.is_none()).then(|| visit.arrived + EARLY_WAIT);
            assert!(
                Some(until) <= by_wait.max(for_holds).max(early),
                "waiting: it waits too long for {}",
                one.rule.name
            );
        }
        self.settle(visit, |_, _, _| Some(0));
        let stays_paid = |&index: &usize| !visit.awaits_response(&visit.setup.rules[index]);
        visit.paid = visit.paid.iter().copied().filter(stays_paid).collect();
        self.tickets += 1;
        visit.ticket.get_or_insert(self.tickets);
        // A light client that waits for a reserve to build up is in no queue, and nothing wakes it.
        let has_no_queue = |one: &&Judged| {
            let awaits_holds = one.cause == Some(Cause::Held) && !one.quota.is_concurrency();
            one.rule.fair && one.rule.wait.is_none() && !awaits_holds
        };
        let awaits_slot_queue = refusing.is_empty() && self.setup.slot_wait.is_some();
        if !awaits_slot_queue && refusing.iter().all(has_no_queue) {
            return;
        }
        // It stands only in the queue that takes longest, and in those whose time cannot be told.
        let longest = refusing.iter().filter_map(|one| one.queue_time).max();
        let awaited = refusing
            .iter()
            .filter(|one| one.queue_time.is_none() || one.queue_time == longest);
        self.waiters.insert(
            visit.order(),
            (
                visit.client,
                awaited.map(|one| one.claim.allowance.clone()).collect(),
            ),
        );
    }

    pub(super) fn refused(&mut self, visit: &mut Visit, judged: &[Judged], refusal: &Refusal) {
        let refusing: Vec<&Judged> = judged.iter().filter(|one| one.refuses()).collect();
        if matches!(refusal, Refusal::Shed | Refusal::OverShare) {
            assert!(
                visit.path != Path::File,
                "nothing is wasted: a file needs no slot"
            );
            self.last_shed = Some(self.now);
        }
        match refusal {
            Refusal::Shed | Refusal::OverShare if self.setup.slot_wait.is_some() => {
                assert!(
                    refusing.is_empty(),
                    "honest: the upstream's refusal hides a limit's"
                );
                // A slot may have been given to a waiter that has not collected it yet.
                let for_slots = self
                    .waiters
                    .values()
                    .filter(|(_, allowances)| allowances.is_empty());
                assert!(
                    Some(self.all_in_flight() + for_slots.count() as u64)
                        >= self.setup.max_in_flight,
                    "nothing is wasted"
                );
            }
            Refusal::Limited { retry_after } => {
                assert!(
                    !refusing.is_empty() && retry_after.is_some(),
                    "honest: it is refused for nothing"
                );
                if let Some(waits) = refusing
                    .iter()
                    .map(|one| one.wait)
                    .collect::<Option<Vec<_>>>()
                {
                    assert_eq!(*retry_after, waits.into_iter().max(), "honest");
                }
                let can_outwait = |one: &&Judged| {
                    let max_wait = visit.max_wait(&one.rule, self.now);
                    one.cause == Some(Cause::Used) && one.wait.is_some_and(|wait| wait <= max_wait)
                };
                assert!(
                    !refusing.iter().all(can_outwait),
                    "waiting: it is refused, though it could wait"
                );
                self.seen.insert(if visit.has_body {
                    "a 429 after the body"
                } else {
                    "a 429"
                });
            }
            Refusal::Shed => {
                assert!(refusing.is_empty(), "honest: a 503 hides a 429");
                assert_eq!(
                    Some(self.all_in_flight()),
                    self.setup.max_in_flight,
                    "exact: it is shed below the cap"
                );
                self.seen.insert("shedding");
            }
            Refusal::OverShare => {
                assert!(
                    refusing.is_empty() && self.setup.is_upstream_fair && self.all_in_flight() > 0,
                    "honest: it is within its share"
                );
                // One slot is kept for light clients, and the heaviest may owe as many as it has to
                // each of the two others.
                assert!(
                    Some(3 * self.all_in_flight() + 1) >= self.setup.max_in_flight,
                    "nothing is wasted"
                );
            }
            Refusal::StoreDown => {
                self.seen.insert("a store that is down");
            }
            other => panic!("{other:?}"),
        }
        self.not_forwarded(visit, Some(refusal.status()));
    }

    /// Books the end of a request that Weir answered with `status`, or whose client left first.
    pub fn not_forwarded(&mut self, visit: &mut Visit, status: Option<u16>) {
        self.leave_queues(visit);
        self.settle(visit, |visit, rule, units| {
            let counts = !rule.counts_failures || status.is_none();
            Some(
                if visit.has_caused_work() && rule.key == Key::Ip && counts {
                    units
                } else {
                    0
                },
            )
        });
    }

    /// Books that a forwarded request no longer has a slot at the upstream, if it had one.
    pub fn free_slot(&mut self, visit: &mut Visit) {
        self.in_flight[visit.client as usize] -= u64::from(std::mem::take(&mut visit.has_slot));
    }

    /// Books the end of a forwarded request.
    pub fn ended(&mut self, visit: &mut Visit, reply: Reply) {
        self.free_slot(visit);
        let mut is_known_wrong = false;
        if visit.path == Path::Login && visit.setup.guessed == Guessed::Password {
            match reply {
                Reply::Status(401, _) => is_known_wrong = !self.wrong.insert(visit.guess()),
                Reply::Status(200, _) if !visit.is_disguised => {
                    self.wrong.remove(&visit.guess());
                }
                _ => {}
            }
        }
        if visit.is_repeat == Some(true) {
            self.seen.insert("a repeated password");
        }
        if visit
            .holds
            .iter()
            .any(|claim| visit.setup.rules[claim.allowance.rule].unit == Unit::Tokens)
        {
            self.seen.insert("tokens");
        }
        self.settle(visit, |visit, rule, units| {
            let is_owed = visit.has_caused_work() && rule.key == Key::Ip;
            let counts = match reply {
                Reply::NeverSent if rule.stage() == Stage::Login => false,
                Reply::NeverSent => !rule.counts_failures || is_owed,
                _ if is_known_wrong && rule.stage() == Stage::Login => false,
                Reply::HungUp => true,
                Reply::Status(status, _)
                    if rule.counts_failures || rule.stage() == Stage::Login =>
                {
                    status == 401
                }
                Reply::Status(..) => true,
            };
            let units = match reply {
                Reply::Status(_, Some(cost)) if visit.is_cost_settled(rule) => cost,
                // With no usage reported, the prompt is charged unless the upstream has not seen it or
                // has refused it.
                Reply::HungUp | Reply::Status(200, None) if rule.unit == Unit::Tokens => 1,
                _ if rule.unit == Unit::Tokens => 0,
                _ => units,
            };
            Some(if counts { units } else { 0 })
        });
    }

    /// Checks that a waiter which nothing is about to wake stands in no queue whose turn it could
    /// take. Others would be waiting for another client's limit.
    pub fn still_waits(&mut self, visit: &Visit) {
        let Some((_, allowances)) = self.waiters.get(&visit.order()).cloned() else {
            return;
        };
        if allowances.is_empty() {
            assert_eq!(
                Some(self.all_in_flight()),
                self.setup.max_in_flight,
                "waiting: it waits beside a free slot"
            );
        }
        for allowance in &allowances {
            let rule = &visit.setup.rules[allowance.rule];
            // Nothing tells a waiter of room in Redis, or of room that a reload or a grant's end makes.
            let has_had_grant = self.grants.iter().any(|grant| grant.rule == allowance.rule);
            if rule.store != Store::Local
                || visit.setup.reloads != self.setup.reloads
                || has_had_grant
            {
                continue;
            }
            let quota = self.quota(visit, &self.claim(visit, allowance.rule));
            let obstacle =
                self.ledger
                    .book(allowance)
                    .obstacle(&quota, visit.units(rule), self.now);
            // What it must leave for lighter clients can keep it from slots, and from a bucket that has
            // no queue of its own.
            let has_reserve = rule.fair && (rule.quota.is_concurrency() || rule.wait.is_none());
            let may_be_kept = has_reserve
                && self.ledger.book(allowance).remaining(&quota, self.now) < quota.capacity;
            assert!(
                obstacle.is_some() || may_be_kept || self.is_behind_a_waiter(visit, allowance),
                "waiting: it holds up {}",
                rule.name
            );
        }
    }
}
