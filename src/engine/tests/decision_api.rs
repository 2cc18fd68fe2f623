//! The decision API against a model. Each seed takes, holds and settles at random, while time passes and the
//! config is reloaded. After every step, the engine and the model must agree on what is left.

use std::collections::BTreeMap;

use super::*;
use crate::engine::{HoldId, TakeOrder};

const QUOTA: u64 = 600;
const SLOTS: u64 = 3;
const TENANTS: [&str; 2] = ["a", "b"];

/// A hold that the model has given out.
struct ModelHold {
    id: HoldId,
    tenant: usize,
    units: u64,
    has_slot: bool,
    expires: Time,
    is_open: bool,
}

struct Model {
    engine: Engine,
    now: Time,
    spent: [u64; 2],
    holds: Vec<ModelHold>,
}

fn load(state: Arc<EngineState>, now: Time) -> Engine {
    let policy = format!(
        "limits:
  units: {{ key: tenant, rate: {QUOTA}/month, routes: none }}
  slots: {{ key: tenant, concurrency: {SLOTS}, routes: none }}"
    );
    let text = format!("listen: {{ address: '127.0.0.1:0', decide: api }}\n{policy}");
    let config = crate::config::parse("test", &text).unwrap_or_else(|errors| panic!("{errors}"));
    Engine::new(
        config.policy,
        &config.settings.capacities(),
        Secret::new("test"),
        state,
        None,
        now,
    )
}

impl Model {
    /// Makes one call. Returns its hold if it is allowed, or else what is left in the limit that refuses.
    fn call(
        &self,
        tenant: usize,
        takes: &[(&str, u64)],
        hold: Option<Duration>,
    ) -> Result<Option<HoldId>, u64> {
        let (engine, now, key) = (&self.engine, self.now, [TENANTS[tenant].to_owned()]);
        let takes = takes
            .iter()
            .map(|(limit, units)| engine.take_of(limit, &key, *units, None).unwrap());
        let order = TakeOrder {
            takes: takes.collect(),
            wait: Duration::ZERO,
            holds: hold.is_some(),
        };
        let (call, target) = (call("POST /v1/take"), &Target::parse(b"/v1/take").unwrap());
        let request = Request {
            head: call.head(),
            ip: call.ip,
            target,
            body: None,
        };
        let taking = engine.take(
            &request,
            engine.policy.api_route.unwrap(),
            order.clone(),
            now,
        );
        match taking.now_or_never().unwrap() {
            Phase::Admitted(mut permit) => {
                let id = hold.map(|span| {
                    engine
                        .keep_holds(&mut permit, &order, span, now)
                        .now_or_never()
                        .unwrap()
                });
                permit.finish(now).now_or_never().unwrap();
                Ok(id)
            }
            Phase::Refused(refused) => {
                Err(refused.info.verdicts.decisive().unwrap().reading.remaining)
            }
            Phase::Waiting(_) | Phase::NeedsBody(_) => {
                panic!("a call without `wait` is decided at once")
            }
        }
    }

    /// The units and the slots that the model has left.
    fn left(&self, tenant: usize) -> (u64, u64) {
        let open = || {
            self.holds
                .iter()
                .filter(|hold| hold.is_open && hold.tenant == tenant)
        };
        let used = self.spent[tenant] + open().map(|hold| hold.units).sum::<u64>();
        (
            QUOTA.saturating_sub(used),
            SLOTS - open().filter(|hold| hold.has_slot).count() as u64,
        )
    }

    fn take(&mut self, random: &mut fastrand::Rng) -> &'static str {
        let (tenant, units) = (random.usize(..2), random.u64(1..40));
        let span = random
            .bool()
            .then(|| Duration::from_secs(random.u64(1..60)));
        let has_slot = span.is_some() && random.bool();
        let takes = [("units", units), ("slots", 1)];
        let outcome = self.call(tenant, &takes[..1 + usize::from(has_slot)], span);
        let (units_left, slots_left) = self.left(tenant);
        assert_eq!(
            outcome.is_ok(),
            units <= units_left && (slots_left > 0 || !has_slot)
        );
        match outcome.map(|id| id.zip(span)) {
            Err(_) if units <= units_left => "refused for lack of a slot",
            Err(_) => "refused for lack of units",
            Ok(None) => {
                self.spent[tenant] += units;
                "taken"
            }
            Ok(Some((id, span))) => {
                self.holds.push(ModelHold {
                    id,
                    tenant,
                    units,
                    has_slot,
                    expires: self.now + span,
                    is_open: true,
                });
                "held"
            }
        }
    }

    /// Settles one of the last few holds, which may have ended already.
    fn settle(&mut self, random: &mut fastrand::Rng) -> &'static str {
        let Some(hold) = self.holds.iter_mut().rev().nth(random.usize(..4)) else {
            return "nothing to settle";
        };
        let units = random.bool().then(|| random.u64(..2 * hold.units));
        let outcome = self
            .engine
            .settle(hold.id, units.as_slice(), self.now)
            .now_or_never()
            .unwrap();
        assert_eq!(outcome.is_ok(), hold.is_open);
        if !std::mem::take(&mut hold.is_open) {
            return "settled too late or twice";
        }
        self.spent[hold.tenant] += units.unwrap_or(hold.units);
        "settled"
    }

    fn pass_time(&mut self, random: &mut fastrand::Rng) -> &'static str {
        self.now = self.now + Duration::from_secs(random.u64(1..10));
        self.engine
            .maintain_api_holds(self.now)
            .now_or_never()
            .unwrap();
        let mut event = "time passed";
        for hold in self
            .holds
            .iter_mut()
            .filter(|hold| hold.is_open && hold.expires <= self.now)
        {
            hold.is_open = false;
            self.spent[hold.tenant] += hold.units;
            event = "expired";
        }
        event
    }

    /// A call for one more than the model has left must be refused, and must report the model's figure.
    fn check(&self) {
        for tenant in 0..TENANTS.len() {
            let (units, slots) = self.left(tenant);
            for (limit, left) in [("units", units), ("slots", slots)] {
                assert_eq!(
                    self.call(tenant, &[(limit, left + 1)], Some(Duration::from_secs(1))),
                    Err(left),
                    "{limit}"
                );
                assert_eq!(
                    self.call(tenant, &[(limit, 0)], None).is_ok(),
                    left > 0,
                    "{limit}"
                );
            }
        }
        let open = self.holds.iter().filter(|hold| hold.is_open).count();
        assert_eq!(self.engine.state.api_holds.count(), open);
    }
}

#[test]
fn takes_holds_settlements_and_expiry_agree_with_a_model() {
    let mut seen = BTreeMap::<&str, usize>::new();
    for seed in 0..40 {
        println!("seed {seed}");
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut model = Model {
            engine: load(Arc::default(), START),
            now: START,
            spent: [0; 2],
            holds: Vec::new(),
        };
        for _ in 0..200 {
            let event = match random.u8(..40) {
                0..22 => model.take(random),
                22..30 => model.settle(random),
                30..39 => model.pass_time(random),
                _ => {
                    model.engine = load(model.engine.state.clone(), model.now);
                    "reloaded"
                }
            };
            *seen.entry(event).or_default() += 1;
            model.check();
        }
    }
    assert!(
        seen.len() == 10 && seen.values().all(|count| *count >= 10),
        "{seen:?}"
    );
}
