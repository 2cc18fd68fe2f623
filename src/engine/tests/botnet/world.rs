//! People, bots and a crawler in front of one engine, on a fake clock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use http::HeaderMap;
use parking_lot::Mutex;

use super::senders::{Kind, Sender};
use crate::engine::tests::call;
use crate::engine::{Engine, LoggedRequest, Permit, Phase, Waiting};
use crate::limit::Time;
use crate::policy::UpstreamResponse;
use crate::request::{Request, Scheme, Target};
use crate::store::tests::SECOND;

/// The backend's workers, and the mean time of a request. Together they make [`CAPACITY`].
pub const WORKERS: usize = 20;
pub const SERVICE: Duration = Duration::from_millis(100);
/// In requests a second.
pub const CAPACITY: f64 = 200.0;
pub const ASSETS: usize = 50;

/// One visit of one sender: a page, and then its assets.
pub struct Visit {
    pub sender: Sender,
    pub began: Time,
    pub was_challenged: bool,
    /// When the page's response came.
    pub page_served: Option<Time>,
    pub assets_served: usize,
}

#[derive(Clone, Copy)]
struct Ask {
    visit: usize,
    is_page: bool,
}

enum Event<'e> {
    Send(Ask),
    /// The waiter with this number is due.
    Retry(usize),
    /// The backend responds.
    Respond(Ask, Box<Permit<'e>>),
}

/// Notes the number of a waiter that the engine has woken.
struct Wakeup(usize, Arc<Mutex<Vec<usize>>>);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.1.lock().push(self.0);
    }
}

pub struct World<'e> {
    engine: &'e Engine,
    random: Rng,
    now: Time,
    /// By time, and then by a number that is also a waiter's.
    events: BTreeMap<(Time, usize), Event<'e>>,
    numbers: usize,
    waiters: BTreeMap<usize, (Ask, Waiting<'e>)>,
    woken: Arc<Mutex<Vec<usize>>>,
    busy_workers: usize,
    backlog: VecDeque<(Time, Ask, Box<Permit<'e>>)>,
    /// The headers of a request for an asset, for a page, and for a page with Googlebot's User-Agent.
    calls: [crate::engine::tests::Call; 3],
    pub visits: Vec<Visit>,
    /// When each request was forwarded.
    pub forwarded: Vec<Time>,
    /// For each request, when a worker took it and how long it had waited inside the backend.
    pub backend_waits: Vec<(Time, Duration)>,
}

impl<'e> World<'e> {
    pub fn new(engine: &'e Engine, now: Time) -> World<'e> {
        let page = call("GET /").header("accept", "text/html");
        World {
            engine,
            random: Rng::with_seed(7),
            now,
            events: BTreeMap::new(),
            numbers: 0,
            waiters: BTreeMap::new(),
            woken: Arc::default(),
            busy_workers: 0,
            backlog: VecDeque::new(),
            calls: [
                call("GET /"),
                page.clone(),
                page.header("user-agent", "Googlebot/2.1"),
            ],
            visits: Vec::new(),
            forwarded: Vec::new(),
            backend_waits: Vec::new(),
        }
    }

    /// Runs up to `began`, and has `sender` ask for a page then.
    pub async fn visit(&mut self, sender: Sender, began: Time) {
        self.run_until(began).await;
        self.now = began;
        let visit = self.visits.len();
        self.visits.push(Visit {
            sender,
            began,
            was_challenged: false,
            page_served: None,
            assets_served: 0,
        });
        self.send(Ask {
            visit,
            is_page: true,
        })
        .await;
    }

    pub async fn run_until(&mut self, end: Time) {
        loop {
            let woken = self.woken.lock().pop();
            if let Some(number) = woken {
                self.retry(number).await;
                continue;
            }
            let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) else {
                return;
            };
            self.now = self.now.max(next.key().0);
            match next.remove() {
                Event::Send(ask) => self.send(ask).await,
                Event::Retry(number) => self.retry(number).await,
                Event::Respond(ask, permit) => self.respond(ask, permit).await,
            }
        }
    }

    fn schedule(&mut self, at: Time, event: Event<'e>) {
        self.numbers += 1;
        self.events.insert((at, self.numbers), event);
    }

    async fn send(&mut self, ask: Ask) {
        self.advance(ask, None).await;
    }

    async fn retry(&mut self, number: usize) {
        if let Some((ask, waiting)) = self.waiters.remove(&number) {
            self.advance(ask, Some(waiting)).await;
        }
    }

    /// One pass of the engine over a new request, or over one that was `waiting`.
    async fn advance(&mut self, ask: Ask, waiting: Option<Waiting<'e>>) {
        let (sender, now) = (&self.visits[ask.visit].sender, self.now);
        let request = Request {
            head: self.calls
                [usize::from(ask.is_page) + usize::from(ask.is_page && sender.claims_googlebot)]
            .head(),
            ip: sender.address,
            target: &Target::parse(b"/").unwrap(),
            body: None,
        };
        let phase = match waiting {
            Some(waiting) => waiting.retry(&request, now).await,
            None => {
                let logged = LoggedRequest::default();
                let mut identity = sender.identity(now);
                let crawlers = &self.engine.state.crawlers;
                crawlers.identify(&self.engine.policy, &request, &mut identity, now);
                self.engine
                    .admit_recorded(&request, identity, logged, now)
                    .await
            }
        };
        match phase {
            Phase::Admitted(mut permit) => {
                permit.sent();
                self.forwarded.push(now);
                self.backlog.push_back((now, ask, Box::new(permit)));
                self.work();
            }
            Phase::Waiting(waiting) => self.wait(ask, waiting),
            Phase::Refused(refused) if ask.is_page && refused.info.shortage.is_some() => {
                self.challenge(ask)
            }
            Phase::Refused(_) => {}
            Phase::NeedsBody(_) => unreachable!("no rule reads a body"),
        }
    }

    fn wait(&mut self, ask: Ask, waiting: Waiting<'e>) {
        let number = self.numbers + 1;
        self.schedule(waiting.until, Event::Retry(number));
        let waker = Waker::from(Arc::new(Wakeup(number, self.woken.clone())));
        if waiting
            .poll_woken(&mut Context::from_waker(&waker))
            .is_ready()
        {
            waker.wake();
        }
        self.waiters.insert(number, (ask, waiting));
    }

    /// A stranger is challenged. If it can solve that, it asks again with its new cookie.
    fn challenge(&mut self, ask: Ask) {
        let visit = &mut self.visits[ask.visit];
        if visit.sender.cookie.is_some() || visit.sender.kind == Kind::Crawler {
            return;
        }
        visit.was_challenged = true;
        if let Some(work) = visit.sender.time_to_solve {
            visit.sender.take_cookie(self.random.u64(..), self.now);
            self.schedule(self.now + work, Event::Send(ask));
        }
    }

    /// Gives requests from the backend's backlog to its free workers.
    fn work(&mut self) {
        while self.busy_workers < WORKERS
            && let Some((came, ask, permit)) = self.backlog.pop_front()
        {
            self.busy_workers += 1;
            self.backend_waits.push((self.now, self.now.since(came)));
            let service = SERVICE.mul_f64(0.5 + self.random.f64());
            self.schedule(self.now + service, Event::Respond(ask, permit));
        }
    }

    async fn respond(&mut self, ask: Ask, mut permit: Box<Permit<'e>>) {
        let headers = HeaderMap::new();
        let response = UpstreamResponse::new(200, &headers);
        permit.responded(&response, Scheme::Http, self.now).await;
        permit.finish(self.now).await;
        self.busy_workers -= 1;
        self.work();
        let visit = &mut self.visits[ask.visit];
        if !ask.is_page {
            visit.assets_served += 1;
            return;
        }
        visit.page_served = Some(self.now);
        if visit.sender.time_to_solve.is_some() && visit.sender.cookie.is_none() {
            visit.sender.take_cookie(self.random.u64(..), self.now);
        }
        // A browser finds the assets as it parses the page.
        for _ in 0..visit.sender.assets {
            let found = self.now + (SECOND / 5).mul_f64(self.random.f64());
            self.schedule(
                found,
                Event::Send(Ask {
                    is_page: false,
                    ..ask
                }),
            );
        }
    }
}
