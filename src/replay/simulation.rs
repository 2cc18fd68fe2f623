//! Drives the engine through a log's requests, with their waits and their time in flight.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::FutureExt;
use http::HeaderMap;
use parking_lot::Mutex;

use super::gaps::Gaps;
use super::record::{Format, Record};
use crate::engine::{Admission, Answer, Engine, Recorded, Refusal, Step};
use crate::limit::Time;
use crate::policy::{Attempt, Identity};
use crate::request::{Request, Target};

/// A request whose fate is known.
pub struct Decided<'a, 'e> {
    pub record: &'a Record,
    /// `None` if its path is invalid.
    pub request: Option<Request<'a>>,
    pub admission: &'a Admission<'e>,
    /// `None` if it is forwarded.
    pub refusal: Option<&'a Refusal>,
    pub delay: Duration,
    /// The limit for which it last waited.
    pub waited_for: Option<usize>,
}

type Report<'r, 'e> = &'r mut dyn FnMut(Decided<'_, 'e>);

pub struct Simulation<'e> {
    engine: &'e Engine,
    pub gaps: Gaps<'e>,
    /// Requests that wait or are in flight, by number.
    live: HashMap<u64, Box<Live<'e>>>,
    /// At one moment, requests end before others try again, and those before new ones arrive.
    agenda: BTreeSet<(Time, Due, u64)>,
    /// Waiters whose turn may have come.
    woken: Arc<Mutex<Vec<u64>>>,
    arrivals: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    End,
    Retry,
}

struct Live<'e> {
    record: Rc<Record>,
    target: Target,
    admission: Admission<'e>,
    waited_for: Option<usize>,
    next: (Time, Due),
}

struct Alarm(u64, Arc<Mutex<Vec<u64>>>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.1.lock().push(self.0);
    }
}

/// Without Redis, nothing in the engine waits.
fn at_once<T>(work: impl Future<Output = T>) -> T {
    work.now_or_never()
        .expect("an engine in memory never waits")
}

impl<'e> Simulation<'e> {
    pub fn new(engine: &'e Engine) -> Simulation<'e> {
        let (live, agenda, woken) = Default::default();
        Simulation {
            engine,
            gaps: Gaps::new(&engine.policy),
            live,
            agenda,
            woken,
            arrivals: 0,
        }
    }

    /// Runs up to the record's time and then takes it in. `None` runs to the end.
    pub fn feed(&mut self, record: Option<Rc<Record>>, report: Report<'_, 'e>) {
        let until = record.as_ref().map_or(Time::NEVER, |record| record.time);
        while let Some(&(now, due, number)) =
            self.agenda.first().filter(|(time, ..)| *time <= until)
        {
            self.agenda.pop_first();
            match (self.live.remove(&number), due) {
                (Some(live), Due::Retry) => self.step(number, *live, now, report),
                (Some(mut live), Due::End) => live.end(now),
                (None, _) => {}
            }
            self.schedule_woken(now);
        }
        if let Some(record) = record {
            self.arrive(record, report);
            self.schedule_woken(until);
        }
    }

    fn arrive(&mut self, record: Rc<Record>, report: Report<'_, 'e>) {
        let target = match Target::parse(record.head().path()) {
            Ok(target) => target,
            Err(invalid) => {
                let (admission, refusal) = (
                    &Admission::new(self.engine, record.time),
                    Some(&Refusal::Invalid(invalid)),
                );
                return report(Decided {
                    record: &record,
                    request: None,
                    admission,
                    refusal,
                    delay: Duration::ZERO,
                    waited_for: None,
                });
            }
        };
        let key = self
            .engine
            .policy
            .api_keys
            .as_ref()
            .and_then(|keys| match &record.api_key {
                Some(id) => Some(keys.by_id(id)),
                None if record.format == Format::Weir => None,
                None => keys
                    .find(&Request {
                        head: record.head(),
                        ip: record.ip,
                        target: &target,
                        body: None,
                    })
                    .ok(),
            });
        let identity = Identity {
            key: key.unwrap_or_default(),
            claims: record.claims.as_deref().cloned().map(Arc::new),
        };
        let skip = self.gaps.skips(
            &record,
            record.api_key.is_some() || identity.api_key().is_some(),
        );
        let account = record
            .account
            .as_ref()
            .map(|name| Attempt::new(name.as_bytes()));
        let now = record.time;
        let admission = Admission::recorded(
            self.engine,
            Recorded {
                identity,
                account,
                cost: record.cost,
                skip,
            },
            now,
        );
        self.arrivals += 1;
        self.step(
            self.arrivals,
            Live {
                record,
                target,
                admission,
                waited_for: None,
                next: (now, Due::Retry),
            },
            now,
            report,
        );
    }

    fn step(&mut self, number: u64, mut live: Live<'e>, now: Time, report: Report<'_, 'e>) {
        let record = &*live.record;
        let request = Request {
            head: record.head(),
            ip: record.ip,
            target: &live.target,
            body: None,
        };
        let refusal = match at_once(live.admission.step(&request, now)) {
            Step::Forward => None,
            Step::Refuse(refusal) => Some(refusal),
            Step::NeedBody(_) => unreachable!("a recorded request is never asked for its body"),
            Step::Wait(until) => {
                live.waited_for = live.admission.decisive().map(|verdict| verdict.index);
                let alarm = Waker::from(Arc::new(Alarm(number, self.woken.clone())));
                let is_woken = live
                    .admission
                    .poll_woken(&mut Context::from_waker(&alarm))
                    .is_ready();
                return self.schedule(
                    number,
                    Box::new(live),
                    (if is_woken { now } else { until }, Due::Retry),
                );
            }
        };
        let Live {
            admission,
            waited_for,
            ..
        } = &live;
        let delay = now.since(record.time);
        report(Decided {
            record,
            request: Some(request),
            admission,
            refusal: refusal.as_ref(),
            delay,
            waited_for: *waited_for,
        });
        if refusal.is_none() && live.admission.is_holding() {
            let end = now + record.duration.unwrap_or_default();
            self.schedule(number, Box::new(live), (end, Due::End));
        }
    }

    fn schedule(&mut self, number: u64, mut live: Box<Live<'e>>, next: (Time, Due)) {
        live.next = next;
        self.agenda.insert((next.0, next.1, number));
        self.live.insert(number, live);
    }

    fn schedule_woken(&mut self, now: Time) {
        let woken = std::mem::take(&mut *self.woken.lock());
        for number in woken {
            if let Some(live) = self
                .live
                .get_mut(&number)
                .filter(|live| live.next.1 == Due::Retry)
            {
                self.agenda.remove(&(live.next.0, Due::Retry, number));
                live.next.0 = now;
                self.agenda.insert((now, Due::Retry, number));
            }
        }
    }
}

impl Live<'_> {
    /// A line with no status is a client that hung up.
    fn end(&mut self, now: Time) {
        let (record, admission) = (&self.record, &mut self.admission);
        let route = admission.route();
        admission.sent();
        if record.status.is_some() || record.cost.is_some() {
            let stated = route
                .and_then(|route| route.cost.from.clone())
                .zip(record.cost);
            let headers: HeaderMap = stated
                .into_iter()
                .map(|(name, cost)| (name, cost.into()))
                .collect();
            let status = record.status.unwrap_or_default();
            let judgement = record
                .login
                .or_else(|| Some(route?.login.as_ref()?.judge_by_status(status)));
            at_once(admission.answered(
                &Answer {
                    status,
                    headers: &headers,
                    judgement,
                },
                false,
                now,
            ));
        }
        at_once(admission.finish(now));
    }
}
