//! Holds each step of the engine to the promises of docs/limits.md.
//!
//! The engine says what it did and why. The audit checks each reason against its own [`Ledger`],
//! and then books what the docs say is charged. A charge that the engine got wrong shows in the
//! next verdict on that allowance. Each failure starts with the name of the promise that is broken.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::ledger::{Allowance, Claim, Ledger, Obstacle, Place};
use super::setup::{Key, OnError, Rule, Setup, Stage, Store};
use super::visit::Visit;
use crate::engine::tests::Step;
use crate::engine::{Refusal, Verdict};
use crate::limit::{Cause, Quota, Time};
use crate::store::tests::SECOND;

const HOLD_WAIT: Duration = Duration::from_secs(5);
/// How late a waiter that was promised a turn may get it.
const SLACK: Duration = Duration::from_millis(100);

/// How a forwarded request ended.
#[derive(Clone, Copy, Debug)]
pub enum Reply {
    /// The client left before the upstream could have seen it.
    NeverSent,
    HungUp,
    Status(u16, Option<u64>),
}

/// Whether Redis was sure to be asked, or its last refusal may have been repeated.
#[derive(Clone, Copy, PartialEq)]
pub enum Knowledge {
    Fresh,
    Remembered,
}

/// One verdict, as the model sees it.
struct Judged {
    claim: Claim,
    rule: Rule,
    quota: Quota,
    cause: Option<Cause>,
    /// For a refusal, the wait that the client must be told. `None` where the model cannot know it.
    wait: Option<Duration>,
    /// How long the engine expects its queue to take, if time alone decides that.
    queue_time: Option<Duration>,
    remaining: u64,
}

pub struct Audit {
    pub setup: Setup,
    pub now: Time,
    pub is_redis_down: bool,
    ledger: Ledger,
    /// Holds that ended while Redis was down: each with its numbers, and the units to spend.
    debts: Vec<(Claim, Quota, u64)>,
    in_flight: u64,
    /// By their arrivals and tickets: each waiter's client, and the allowances that it waits for.
    waiters: BTreeMap<(Time, usize), (u32, Vec<Allowance>)>,
    tickets: usize,
    /// The kinds of thing that have happened, so that a run can show what it covered.
    pub seen: BTreeSet<&'static str>,
}

impl Judged {
    fn refuses(&self) -> bool {
        self.cause.is_some() && !self.rule.shadow
    }
}

/// A stage's memory, and then its Redis, are each taken all or nothing.
fn group(rule: &Rule) -> (Stage, bool) {
    (rule.stage(), rule.store != Store::Local)
}

impl Audit {
    pub fn new(setup: Setup, now: Time) -> Audit {
        Audit {
            setup,
            now,
            is_redis_down: false,
            ledger: Ledger::default(),
            debts: Vec::new(),
            in_flight: 0,
            waiters: BTreeMap::new(),
            tickets: 0,
            seen: BTreeSet::new(),
        }
    }

    /// Checks one pass of the engine, and books it.
    pub fn pass(
        &mut self,
        visit: &mut Visit,
        step: &Step,
        verdicts: &[Verdict<'_>],
        knowledge: Knowledge,
    ) {
        let index_of = |verdict: &Verdict<'_>| {
            visit
                .setup
                .rules
                .iter()
                .position(|rule| rule.name == verdict.limit.name)
        };
        let indexed = verdicts
            .iter()
            .map(|verdict| (index_of(verdict).unwrap(), verdict));
        let fresh: Vec<_> = indexed
            .filter(|(index, _)| !visit.paid.contains(index))
            .collect();
        let is_exact = |rule: &Rule| {
            let is_refused = fresh.iter().any(|(_, verdict)| verdict.refuses());
            rule.store == Store::Local || knowledge == Knowledge::Fresh || !is_refused
        };
        let judged: Vec<Judged> = fresh
            .iter()
            .map(|&(index, verdict)| {
                self.judge(visit, index, verdict, is_exact(&visit.setup.rules[index]))
            })
            .collect();
        self.check_order(visit, step, &judged);
        self.hold(visit, &judged);
        self.leave_queues(visit);
        match step {
            Step::Forward => self.forwarded(visit, &judged),
            Step::NeedBody(_) => self.asked_for_body(visit, &judged),
            Step::Wait(until) => self.waits(visit, &judged, *until),
            Step::Refuse(refusal) => self.refused(visit, &judged, refusal),
        }
    }

    fn claim(&self, visit: &Visit, index: usize) -> Claim {
        let rule = &visit.setup.rules[index];
        let place = match rule.store {
            Store::Local => Place::Memory,
            _ if self.is_redis_down => Place::StandIn,
            _ => Place::Redis,
        };
        Claim {
            allowance: Allowance {
                rule: index,
                whose: visit.whose(rule),
                place,
            },
            units: visit.units(rule),
        }
    }

    /// Memory has the latest numbers. Redis is told those that the request arrived under.
    fn quota(&self, visit: &Visit, allowance: &Allowance) -> Quota {
        let setup = if allowance.place == Place::Redis {
            &visit.setup
        } else {
            &self.setup
        };
        let rule = &setup.rules[allowance.rule];
        let mut quota = rule.quota;
        if matches!(rule.store, Store::Leased(_)) && allowance.place == Place::Redis {
            quota.capacity += quota.capacity / 10;
        }
        quota
    }

    /// Checks that a verdict is the one that the ledger calls for.
    fn judge(
        &mut self,
        visit: &Visit,
        index: usize,
        verdict: &Verdict<'_>,
        is_exact: bool,
    ) -> Judged {
        let rule = visit.setup.rules[index].clone();
        let claim = self.claim(visit, index);
        let quota = self.quota(visit, &claim.allowance);
        let obstacle = self
            .ledger
            .book(&claim.allowance)
            .obstacle(&quota, claim.units, self.now);
        let cause = verdict.reading.refused;
        let is_leased = matches!(rule.store, Store::Leased(_));
        let has_queue = rule.wait.is_some() && !rule.shadow;
        let is_behind = has_queue && self.is_behind_a_waiter(visit, &claim.allowance);
        let must_yield = has_queue && self.must_yield(visit, &claim.allowance);
        let is_untouched = self
            .ledger
            .book(&claim.allowance)
            .remaining(&quota, self.now)
            == quota.capacity;
        let name = &rule.name;

        let wait = match (cause, obstacle) {
            (None, _) if !is_exact => None,
            (None, Some(obstacle)) => {
                panic!("exact: {name} admits, though it has no room: {obstacle:?}")
            }
            (None, None) => {
                assert!(!must_yield, "in order: {name} lets it overtake a waiter");
                None
            }
            // Batches that are out can make it refuse early.
            (Some(_), _) if is_leased => None,
            (Some(Cause::Queued), _) if is_behind => None,
            (Some(Cause::Share), _) if rule.fair && (!has_queue || quota.is_concurrency()) => {
                assert!(
                    !is_untouched || !is_exact,
                    "nothing is wasted: {name} is kept from its only client"
                );
                if let Some(Obstacle::Spent(wait)) = obstacle.filter(|_| is_exact) {
                    assert!(
                        verdict.reading.after >= wait,
                        "honest: {name} says too little"
                    );
                }
                self.seen.insert("a refusal over a share");
                None
            }
            // The wait allows for the reserve that the next try will have.
            (Some(Cause::Used), Some(Obstacle::Spent(wait))) if rule.fair && !has_queue => {
                assert!(
                    verdict.reading.after >= wait || !is_exact,
                    "honest: {name} says too little"
                );
                None
            }
            (Some(Cause::Held), Some(Obstacle::Holds)) => Some(SECOND),
            (
                Some(Cause::Used | Cause::Locked),
                Some(Obstacle::Spent(wait) | Obstacle::Locked(wait)),
            ) if !is_exact => {
                assert!(
                    verdict.reading.after <= wait || cause == Some(Cause::Locked),
                    "honest: {name} says too long"
                );
                self.note_lockout(visit, &rule, &claim, cause, obstacle);
                None
            }
            (Some(Cause::Locked), Some(Obstacle::Locked(wait))) => Some(wait),
            (Some(Cause::Used | Cause::Locked), Some(Obstacle::Spent(wait))) => {
                let must_lock = rule.lockout.is_some() && wait > visit.patience(&rule, self.now);
                assert_eq!(cause == Some(Cause::Locked), must_lock, "lockouts: {name}");
                Some(
                    self.note_lockout(visit, &rule, &claim, cause, obstacle)
                        .unwrap_or(wait),
                )
            }
            (Some(cause), obstacle) => {
                panic!("all or nothing: {name} refuses as {cause:?}, not {obstacle:?}")
            }
        };
        let is_by_time = matches!(cause, Some(Cause::Used | Cause::Queued));
        let queue_time = Some(verdict.reading.after).filter(|after| is_by_time && !after.is_zero());
        Judged {
            claim,
            rule,
            quota,
            cause,
            wait,
            queue_time,
            remaining: verdict.reading.remaining,
        }
    }

    /// Books a lockout that this refusal starts, and gives its length.
    fn note_lockout(
        &mut self,
        visit: &Visit,
        rule: &Rule,
        claim: &Claim,
        cause: Option<Cause>,
        obstacle: Option<Obstacle>,
    ) -> Option<Duration> {
        let (Some(Cause::Locked), Some(Obstacle::Spent(wait))) = (cause, obstacle) else {
            return None;
        };
        let quota = self.quota(visit, &claim.allowance);
        let book = self.ledger.book(&claim.allowance);
        book.lock(
            rule.lockout.expect("lockouts: a limit that has none locks"),
            wait,
            self.now,
        );
        self.seen.insert("a lockout");
        match book.obstacle(&quota, claim.units, self.now) {
            Some(Obstacle::Locked(wait)) => Some(wait),
            _ => None,
        }
    }

    /// Whether some waiter may be served before the visit. In a fair queue that can be one that
    /// came later.
    fn is_behind_a_waiter(&self, visit: &Visit, allowance: &Allowance) -> bool {
        let is_fair = visit.setup.rules[allowance.rule].fair;
        self.waiting_for(allowance)
            .any(|(order, _)| order < visit.order() || (is_fair && order != visit.order()))
    }

    /// Whether some waiter must be. In a fair queue a client's requests go in the order in which
    /// they joined it, which the model knows only for a request that has just come.
    fn must_yield(&self, visit: &Visit, allowance: &Allowance) -> bool {
        if !visit.setup.rules[allowance.rule].fair {
            return self.is_behind_a_waiter(visit, allowance);
        }
        visit.ticket.is_none()
            && self
                .waiting_for(allowance)
                .any(|(_, client)| client == visit.client)
    }

    /// The order and the client of each waiter for the allowance.
    fn waiting_for(&self, allowance: &Allowance) -> impl Iterator<Item = ((Time, usize), u32)> {
        let is_same =
            |other: &Allowance| other.rule == allowance.rule && other.whose == allowance.whose;
        let waiters = self
            .waiters
            .iter()
            .filter(move |(_, (_, allowances))| allowances.iter().any(is_same));
        waiters.map(|(order, (client, _))| (*order, *client))
    }

    fn leave_queues(&mut self, visit: &Visit) {
        self.waiters.remove(&visit.order());
    }

    /// Checks that exactly the rules up to the first refusal were asked, and in the right order.
    fn check_order(&self, visit: &Visit, step: &Step, judged: &[Judged]) {
        let rules = &visit.setup.rules;
        let is_closed = |rule: &Rule| {
            self.is_redis_down && rule.store.on_error() == Some(OnError::Closed) && !rule.shadow
        };
        let mut due: Vec<usize> = visit.rules();
        due.retain(|index| {
            !visit.paid.contains(index) && (visit.has_body || rules[*index].stage() == Stage::Head)
        });

        let first_closed = due
            .iter()
            .map(|&index| &rules[index])
            .filter(|rule| is_closed(rule))
            .map(group)
            .min();
        let first_refusal = judged
            .iter()
            .filter(|one| one.refuses())
            .map(|one| group(&one.rule))
            .min();
        let is_store_down = first_closed.is_some() && first_refusal.is_none();
        assert_eq!(
            *step == Step::Refuse(Refusal::StoreDown),
            is_store_down,
            "on_store_error"
        );

        due.retain(|&index| {
            let rule = &rules[index];
            let is_passed_over =
                self.is_redis_down && rule.store.on_error().is_some_and(|on| on != OnError::Local);
            let is_reached = first_refusal.is_none_or(|last| group(rule) <= last)
                && first_closed.is_none_or(|closed| group(rule) < closed);
            is_reached && !is_passed_over
        });
        due.sort_by_key(|&index| {
            (
                group(&rules[index]),
                rules[index].rank(),
                &rules[index].name,
            )
        });
        let asked: Vec<usize> = judged.iter().map(|one| one.claim.allowance.rule).collect();
        assert_eq!(asked, due, "cheapest first");
    }

    /// Books a hold for each charge that was taken.
    fn hold(&mut self, visit: &mut Visit, judged: &[Judged]) {
        for together in judged.chunk_by(|a, b| group(&a.rule) == group(&b.rule)) {
            if together.iter().any(Judged::refuses) {
                continue;
            }
            for one in together.iter().filter(|one| one.cause.is_none()) {
                self.ledger.book(&one.claim.allowance).held += one.claim.units;
                visit.holds.push(one.claim.clone());
            }
        }
    }

    /// Ends each of the visit's holds for which `due` gives the units to spend.
    fn settle(&mut self, visit: &mut Visit, due: impl Fn(&Visit, &Rule, u64) -> Option<u64>) {
        for claim in std::mem::take(&mut visit.holds) {
            let Some(due) = due(visit, &visit.setup.rules[claim.allowance.rule], claim.units)
            else {
                visit.holds.push(claim);
                continue;
            };
            let quota = self.quota(visit, &claim.allowance);
            if claim.allowance.place == Place::Redis && self.is_redis_down {
                self.debts.push((claim, quota, due));
            } else {
                self.ledger
                    .book(&claim.allowance)
                    .settle(&quota, claim.units, due, self.now);
            }
        }
    }

    /// Starts or ends an outage. At its end, Redis is told of the holds that have ended meanwhile.
    pub fn toggle_outage(&mut self) {
        self.is_redis_down = !self.is_redis_down;
        for (claim, quota, due) in self.debts.drain(..) {
            self.ledger
                .book(&claim.allowance)
                .settle(&quota, claim.units, due, self.now);
        }
    }

    fn forwarded(&mut self, visit: &mut Visit, judged: &[Judged]) {
        assert!(
            !judged.iter().any(Judged::refuses),
            "exact: it is forwarded past a refusal"
        );
        assert_eq!(
            visit.has_body,
            visit.needs_body(),
            "exact: it is forwarded with its body unread"
        );
        self.in_flight += 1;
        assert!(
            self.setup
                .max_in_flight
                .is_none_or(|cap| self.in_flight <= cap),
            "exact: max_in_flight"
        );
        self.settle(visit, |visit, rule, units| {
            (!visit.awaits_answer(rule)).then_some(units)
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

    fn asked_for_body(&mut self, visit: &mut Visit, judged: &[Judged]) {
        assert!(
            visit.needs_body() && !judged.iter().any(Judged::refuses),
            "cheapest first: it reads the body"
        );
        self.settle(visit, |visit, rule, units| match rule.key {
            Key::Ip => (!visit.awaits_answer(rule)).then_some(units),
            _ => Some(0),
        });
        let is_paid = |one: &&Judged| {
            one.rule.key == Key::Ip && (one.cause.is_none() || !visit.awaits_answer(&one.rule))
        };
        visit.paid = judged
            .iter()
            .filter(is_paid)
            .map(|one| one.claim.allowance.rule)
            .collect();
        visit.has_body = true;
        visit.waiting_since = None;

        self.seen.insert("a body");
    }

    fn waits(&mut self, visit: &mut Visit, judged: &[Judged], until: Time) {
        let since = *visit.waiting_since.get_or_insert(self.now);
        let refusing: Vec<&Judged> = judged.iter().filter(|one| one.refuses()).collect();
        assert!(!refusing.is_empty(), "waiting: it waits for nothing");
        for one in &refusing {
            let by_wait = one.rule.wait.map(|wait| visit.arrived + wait + SLACK);
            let for_holds = (one.cause == Some(Cause::Held) && !one.quota.is_concurrency())
                .then(|| since + HOLD_WAIT);
            assert!(
                Some(until) <= by_wait.max(for_holds),
                "waiting: it waits too long for {}",
                one.rule.name
            );
        }
        self.settle(visit, |_, _, _| Some(0));
        let stays_paid = |&index: &usize| !visit.awaits_answer(&visit.setup.rules[index]);
        visit.paid = visit.paid.iter().copied().filter(stays_paid).collect();
        self.tickets += 1;
        visit.ticket.get_or_insert(self.tickets);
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

    fn refused(&mut self, visit: &mut Visit, judged: &[Judged], refusal: &Refusal) {
        let refusing: Vec<&Judged> = judged.iter().filter(|one| one.refuses()).collect();
        match refusal {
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
                    let patience = visit.patience(&one.rule, self.now);
                    one.cause == Some(Cause::Used) && one.wait.is_some_and(|wait| wait <= patience)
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
                    Some(self.in_flight),
                    self.setup.max_in_flight,
                    "exact: it is shed below the cap"
                );
                self.seen.insert("shedding");
            }
            Refusal::OverShare => {
                assert!(
                    refusing.is_empty() && self.setup.is_upstream_fair && self.in_flight > 0,
                    "honest: it is within its share"
                );
                // One slot is kept for light clients, and the heaviest may owe as many as it has to
                // each of the two others.
                assert!(
                    Some(3 * self.in_flight + 1) >= self.setup.max_in_flight,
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
            Some(if visit.has_body && rule.key == Key::Ip && counts {
                units
            } else {
                0
            })
        });
    }

    /// Books the end of a forwarded request.
    pub fn ended(&mut self, visit: &mut Visit, reply: Reply) {
        self.in_flight -= 1;
        self.settle(visit, |visit, rule, units| {
            let is_owed = visit.has_body && rule.key == Key::Ip;
            let counts = match reply {
                Reply::NeverSent if rule.stage() == Stage::Login => false,
                Reply::NeverSent => !rule.counts_failures || is_owed,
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
                _ => units,
            };
            Some(if counts { units } else { 0 })
        });
    }

    /// Checks that a waiter which nothing is about to wake stands in no queue whose turn it could
    /// take. Others would be waiting for another client's limit.
    pub fn still_waits(&mut self, visit: &Visit) {
        let (_, allowances) = self.waiters[&visit.order()].clone();
        for allowance in &allowances {
            let rule = &visit.setup.rules[allowance.rule];
            // Nothing tells a waiter of room in Redis, or of room that a reload makes.
            if rule.store != Store::Local || visit.setup.reloads != self.setup.reloads {
                continue;
            }
            let obstacle =
                self.ledger
                    .book(allowance)
                    .obstacle(&rule.quota, visit.units(rule), self.now);
            let may_be_kept =
                rule.fair && rule.quota.is_concurrency() && self.ledger.book(allowance).held > 0;
            assert!(
                obstacle.is_some() || may_be_kept || self.is_behind_a_waiter(visit, allowance),
                "waiting: it holds up {}",
                rule.name
            );
        }
    }
}
