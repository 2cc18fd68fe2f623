//! A botnet of 100,000 addresses asks for 20 times the backend's capacity, and people for a fifth of it.
//!
//! `WEIR_BOTNET_SECONDS` sets the length of the flood. With `--nocapture` the figures are printed.

mod senders;
mod world;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::build;
use crate::limit::Time;
use crate::store::tests::{HOUR, SECOND, START, process, runtime, simulated};
use senders::{Bots, Kind, Sender};
use world::{ASSETS, CAPACITY, SERVICE, Visit, World};

const LIMIT: &str = "limits: { all: { key: global, rate: 200/s, fair: visitor } }";
const AUTO: &str =
    "upstreams: { app: { servers: 'http://127.0.0.1:1', max_in_flight: auto, fair: visitor } }";
/// Slots are counted by each instance, so Redis has only the limit beside them.
const AUTO_WITH_REDIS: &str =
    "limits: { each: { key: ip, rate: 500/s, except: { ip: [3.0.128.0/17, 3.1.0.0/16] } } }
upstreams: { app: { servers: 'http://127.0.0.1:1', max_in_flight: auto, fair: visitor } }";
const GOOGLE: &str = "crawlers: [{ name: search, user_agent: '*Googlebot*', ranges: 2.0.0.0/8 }]";
/// How many people a second have the page's assets in their cache. They make the figures less rough.
const CACHED_VISITS: f64 = 3.0;
/// The crawler's part of the capacity. Its share is a tenth.
const CRAWLER: f64 = 0.08;
/// How long people browse before the flood.
const CALM: Duration = Duration::from_secs(20);

/// The parts of the visits that went well, from 0 to 1.
#[derive(Debug)]
struct Figures {
    regulars: f64,
    /// Those who had their page within 10 s.
    newcomers: f64,
    crawler: f64,
    /// Of the pages that were admitted, those that had all their assets.
    whole_pages: f64,
    challenged_people: usize,
    /// The part of the capacity that was used.
    used: f64,
}

struct Scenario {
    policy: &'static str,
    bots: Bots,
    has_redis: bool,
    /// Whether Weir is installed in the middle of the flood, so that nobody has a cookie.
    is_new_site: bool,
}

fn flood_length() -> Duration {
    let seconds = std::env::var("WEIR_BOTNET_SECONDS").map_or(15, |text| text.parse().unwrap());
    Duration::from_secs(seconds)
}

fn part(
    visits: &[Visit],
    is_counted: impl Fn(&Visit) -> bool,
    is_good: impl Fn(&Visit) -> bool,
) -> f64 {
    let counted: Vec<&Visit> = visits.iter().filter(|visit| is_counted(visit)).collect();
    let bad = counted.iter().filter(|visit| !is_good(visit)).count();
    1.0 - bad as f64 / counted.len().max(1) as f64
}

impl Scenario {
    fn new(policy: &'static str, bots: Bots) -> Scenario {
        Scenario {
            policy,
            bots,
            has_redis: false,
            is_new_site: false,
        }
    }

    fn run(&self) -> Figures {
        let server = self
            .has_redis
            .then(|| process::Redis::start("save ''", &[]));
        let redis = server.as_ref().map(|server| simulated(server, HOUR));
        let section = server
            .as_ref()
            .map(|server| format!("redis: {{ url: '{}' }}", server.url()));
        let config = format!(
            "secret: {}\n{GOOGLE}\n{}\n{}",
            "s".repeat(32),
            section.unwrap_or_default(),
            self.policy
        );
        let engine = build(&config, Arc::default(), redis, START);
        let began = if self.is_new_site {
            START
        } else {
            START + CALM
        };
        let end = began + flood_length();
        let mut world = World::new(&engine, START);
        runtime().block_on(async {
            self.send_visits(&mut world, began, end).await;
            world.run_until(Time::NEVER).await;
        });
        self.check_capacity(&world, began, end);
        let figures = Figures::of(&world, began, end);
        let store = if self.has_redis { "Redis" } else { "memory" };
        println!(
            "{}\n  {:?}, in {store}, new site: {}: {figures:.3?}",
            self.policy, self.bots, self.is_new_site
        );
        figures
    }

    async fn send_visits(&self, world: &mut World<'_>, began: Time, end: Time) {
        let mut random = Rng::with_seed(1);
        let whole_pages = (CAPACITY / 5.0 - CACHED_VISITS) / (1 + ASSETS) as f64;
        let pages = whole_pages + CACHED_VISITS;
        let mut now = START;
        while now < end {
            let is_flooded = now >= began && self.bots != Bots::None;
            let rates = [
                pages,
                CRAWLER * CAPACITY,
                if is_flooded { 20.0 * CAPACITY } else { 0.0 },
            ];
            let total: f64 = rates.iter().sum();
            now = now + SECOND.mul_f64(-(1.0 - random.f64()).ln() / total);
            let choice = random.f64() * total;
            let sender = if choice < rates[0] {
                let is_regular = !self.is_new_site && random.u8(..3) > 0;
                let kind = if is_regular {
                    Kind::Regular
                } else {
                    Kind::Newcomer
                };
                Sender::person(
                    kind,
                    if choice < whole_pages { ASSETS } else { 0 },
                    START,
                    &mut random,
                )
            } else if choice < rates[0] + rates[1] {
                Sender::crawler()
            } else {
                Sender::bot(self.bots, began, now, &mut random)
            };
            world.visit(sender, now).await;
        }
    }

    /// A limit is never exceeded. Under `auto`, the backend's own queue stays short once the capacity is found.
    fn check_capacity(&self, world: &World<'_>, began: Time, end: Time) {
        if self.policy != LIMIT {
            let settled = began + end.since(began) * 2 / 3;
            let waits = world
                .backend_waits
                .iter()
                .filter(|(at, _)| (settled..end).contains(at));
            let mut waits: Vec<Duration> = waits.map(|(_, wait)| *wait).collect();
            waits.sort_unstable();
            let slowest = waits[waits.len() * 95 / 100];
            assert!(
                self.bots == Bots::None || slowest < 2 * SERVICE,
                "{slowest:?} inside the backend"
            );
            return;
        }
        let mut full_at = START;
        for time in &world.forwarded {
            full_at = full_at.max(*time) + SECOND.div_f64(CAPACITY);
            assert!(full_at.since(*time) <= SECOND, "the limit is exceeded");
        }
    }
}

impl Figures {
    fn of(world: &World<'_>, began: Time, end: Time) -> Figures {
        let visits = &world.visits;
        let of_kind = |kind| move |visit: &Visit| visit.sender.kind == kind && visit.began >= began;
        let is_served = |visit: &Visit| visit.page_served.is_some();
        let is_in_time = |visit: &Visit| {
            visit
                .page_served
                .is_some_and(|at| at <= visit.began + 10 * SECOND)
        };
        let is_challenged = |visit: &&Visit| {
            visit.was_challenged && matches!(visit.sender.kind, Kind::Regular | Kind::Newcomer)
        };
        let started = world
            .backend_waits
            .iter()
            .filter(|(at, _)| (began..end).contains(at));
        Figures {
            regulars: part(visits, of_kind(Kind::Regular), is_served),
            newcomers: part(visits, of_kind(Kind::Newcomer), is_in_time),
            crawler: part(visits, of_kind(Kind::Crawler), is_served),
            whole_pages: part(
                visits,
                |visit| is_served(visit) && visit.sender.assets == ASSETS,
                |visit| visit.assets_served == ASSETS,
            ),
            challenged_people: visits.iter().filter(is_challenged).count(),
            used: started.count() as f64 / CAPACITY / end.since(began).as_secs_f64(),
        }
    }

    /// `newcomers` is 0 where nothing is promised to them.
    #[track_caller]
    fn assert_at_least(&self, regulars: f64, newcomers: f64) {
        let holds = self.regulars >= regulars
            && self.newcomers >= newcomers
            && self.crawler >= 0.99
            && self.whole_pages >= 0.99
            && self.used >= 0.9;
        assert!(holds, "{self:?}");
    }
}

/// Runs every kind of flood against one way of enforcing the capacity.
fn check_every_flood(scenario: impl Fn(Bots) -> Scenario) {
    let calm = scenario(Bots::None).run();
    let served = [
        calm.regulars,
        calm.newcomers,
        calm.crawler,
        calm.whole_pages,
    ];
    assert_eq!((served, calm.challenged_people), ([1.0; 4], 0));
    let new_site = Scenario {
        is_new_site: true,
        ..scenario(Bots::KeepNoCookies)
    };
    let floods = [
        (scenario(Bots::KeepNoCookies), 0.99, 0.95),
        (scenario(Bots::CopyOneCookie), 0.99, 0.95),
        (scenario(Bots::SolveForEachPage), 0.99, 0.0),
        (scenario(Bots::SolveAndKeepCookies), 0.95, 0.0),
        (scenario(Bots::ClaimGooglebot), 0.99, 0.95),
        (scenario(Bots::CopyOneCookieForAssets), 0.99, 0.95),
        (new_site, 1.0, 0.95),
    ];
    for (figures, regulars, newcomers) in
        floods.map(|(flood, regulars, newcomers)| (flood.run(), regulars, newcomers))
    {
        figures.assert_at_least(regulars, newcomers);
    }
}

#[test]
fn people_are_served_under_a_fair_limit() {
    check_every_flood(|bots| Scenario::new(LIMIT, bots));
}

#[test]
#[ignore = "needs redis-server"]
fn people_are_served_under_a_fair_limit_in_redis() {
    check_every_flood(|bots| Scenario {
        has_redis: true,
        ..Scenario::new(LIMIT, bots)
    });
}

#[test]
fn people_are_served_under_auto() {
    check_every_flood(|bots| Scenario::new(AUTO, bots));
}

#[test]
#[ignore = "needs redis-server"]
fn people_are_served_under_auto_with_a_limit_in_redis() {
    check_every_flood(|bots| Scenario {
        has_redis: true,
        ..Scenario::new(AUTO_WITH_REDIS, bots)
    });
}
