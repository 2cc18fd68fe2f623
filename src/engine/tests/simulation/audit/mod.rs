//! Holds each step of the engine to the promises of docs/limits.md.
//!
//! The engine says what it did and why. The audit checks each reason against its own [`Ledger`],
//! and then books what the docs say is charged. A charge that the engine got wrong shows in the
//! next verdict on that allowance. Each failure starts with the name of the promise that is broken.

mod challenge;
mod outcomes;
mod sign_in;
mod tiers;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

pub use tiers::Grant;

use super::ledger::{Allowance, Claim, Ledger, Obstacle, Place};
use super::request::{CLIENTS, Path, Visit};
use super::rule::{Key, OnError, Rule, Stage, Store, Tier};
use super::setup::Setup;
use crate::engine::tests::Step;
use crate::engine::{Refusal, Verdict};
use crate::limit::{Cause, Quota, Time};
use crate::store::tests::SECOND;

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
    pub setup: Rc<Setup>,
    /// All that have been made, in order.
    pub grants: Vec<Grant>,
    /// Each [guess](Visit::guess) that is known to be wrong.
    wrong: BTreeSet<[u32; 3]>,
    /// How many verdicts have been checked.
    pub decisions: u64,
    pub now: Time,
    pub is_redis_down: bool,
    ledger: Ledger,
    /// Holds that ended while Redis was down: each with its numbers, and the units to spend.
    pending: Vec<(Claim, Quota, u64)>,
    /// By client.
    in_flight: [u64; CLIENTS as usize],
    /// When the upstream last refused a request.
    last_shed: Option<Time>,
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
            setup: Rc::new(setup),
            grants: Vec::new(),
            wrong: BTreeSet::new(),
            decisions: 0,
            now,
            is_redis_down: false,
            ledger: Ledger::default(),
            pending: Vec::new(),
            in_flight: Default::default(),
            last_shed: None,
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
        let judged = self.take_charges(visit, step, verdicts, knowledge);
        assert!(
            !visit.needs_sign_in() || matches!(step, Step::Wait(_) | Step::Refuse(_)),
            "exact: it goes on without a sign-in"
        );
        match step {
            Step::Forward => self.forwarded(visit, &judged),
            Step::NeedBody(_) => self.asked_for_body(visit, &judged),
            Step::Wait(until) => self.waits(visit, &judged, *until),
            Step::Refuse(refusal) => self.refused(visit, &judged, refusal),
        }
    }

    /// Checks the verdicts of a pass, and books its holds.
    fn take_charges(
        &mut self,
        visit: &mut Visit,
        step: &Step,
        verdicts: &[Verdict<'_>],
        knowledge: Knowledge,
    ) -> Vec<Judged> {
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
        self.decisions += judged.len() as u64;
        self.check_order(visit, step, &judged);
        self.hold(visit, &judged);
        self.leave_queues(visit);
        judged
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
        let quota = self.quota(visit, &claim);
        let obstacle = self
            .ledger
            .book(&claim.allowance)
            .obstacle(&quota, claim.units, self.now);
        self.ledger.book(&claim.allowance).last_capacity = claim.capacity;
        let cause = verdict.reading.refused;
        if claim.capacity.is_some() {
            self.seen.insert(if self.grant_of(visit, index).is_some() {
                "a grant"
            } else {
                "a plan"
            });
        }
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
                // A refusal that is repeated from memory starts no lockout.
                let next_term = rule
                    .lockout
                    .map(|term| self.ledger.book(&claim.allowance).next_term(term, wait));
                if next_term <= Some(verdict.reading.after) {
                    self.note_lockout(visit, &rule, &claim, cause, obstacle);
                }
                None
            }
            (Some(Cause::Locked), Some(Obstacle::Locked(wait))) => Some(wait),
            (Some(Cause::Used | Cause::Locked), Some(Obstacle::Spent(wait))) => {
                let must_lock = rule.lockout.is_some() && wait > visit.max_wait(&rule, self.now);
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
        let quota = self.quota(visit, claim);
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
    fn check_order(&mut self, visit: &mut Visit, step: &Step, judged: &[Judged]) {
        let rules = &visit.setup.clone().rules;
        let is_repeat = visit
            .is_repeat
            .unwrap_or(self.wrong.contains(&visit.guess()));
        let is_closed = |rule: &Rule| {
            self.is_redis_down && rule.store.on_error() == Some(OnError::Closed) && !rule.shadow
        };
        let mut due: Vec<usize> = visit.rules();
        due.retain(|index| {
            !visit.paid.contains(index) && (visit.has_body || rules[*index].stage() == Stage::Head)
        });
        due.retain(|&index| !visit.needs_sign_in() || rules[index].key == Key::Ip);
        due.retain(|&index| self.tier(visit, index) != Some(Tier::Unlimited));
        due.retain(|&index| !is_repeat || rules[index].stage() != Stage::Login);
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
        let is_stopped_before = [first_refusal, first_closed]
            .iter()
            .flatten()
            .any(|(stage, _)| *stage < Stage::Login);
        if visit.has_body && visit.path == Path::Login && !is_stopped_before {
            visit.is_repeat = Some(is_repeat);
        }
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
        for mut claim in std::mem::take(&mut visit.holds) {
            let Some(due) = due(visit, &visit.setup.rules[claim.allowance.rule], claim.units)
            else {
                visit.holds.push(claim);
                continue;
            };
            // In memory, a debt is capped by the numbers that the allowance has last met.
            if claim.allowance.place != Place::Redis {
                claim.capacity = self.ledger.book(&claim.allowance).last_capacity;
            }
            let quota = self.quota(visit, &claim);
            if claim.allowance.place == Place::Redis && self.is_redis_down {
                self.pending.push((claim, quota, due));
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
        for (claim, quota, due) in self.pending.drain(..) {
            self.ledger
                .book(&claim.allowance)
                .settle(&quota, claim.units, due, self.now);
        }
    }
}
