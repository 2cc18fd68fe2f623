//! The engine among everything at once: each seed turns on a random mix of features, and drives it
//! with traffic, slow bodies, clients that leave, grants, reloads and Redis outages. `Audit` checks
//! the promises after every step.
//!
//! `WEIR_SIMULATION_SEEDS` makes it longer, as `20000` or `20000..40000`. With
//! `WEIR_SIMULATION_STORE=memory` no limit is in Redis, which is far quicker. A failure prints its
//! seed, config and history.

mod audit;
mod billing;
pub(super) mod credentials;
mod decide;
mod ledger;
mod request;
mod rule;
mod setup;
mod why;
mod world;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

use crate::engine::Engine;
use crate::store::tests::{process, runtime};
use setup::Stores;
use world::{STEPS, World};

/// How many kinds of event the audit notes, apart from the two that need Redis. Each must come up
/// often, or the run has not tested it.
const KINDS: usize = 27;

fn seeds(default_count: u64) -> Range<u64> {
    let text = std::env::var("WEIR_SIMULATION_SEEDS").unwrap_or(default_count.to_string());
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
#[ignore = "needs redis-server"]
fn the_promises_hold() {
    let (stores, kinds) = match std::env::var("WEIR_SIMULATION_STORE").as_deref() {
        Ok("memory") => (Stores::Memory, KINDS),
        _ => (Stores::Both, KINDS + 2),
    };
    let server = process::Redis::start("save ''", &[]);
    let server = (stores == Stores::Both).then_some(&server);
    let runtime = runtime();
    let mut seen = BTreeMap::<&str, usize>::new();
    let mut decisions = 0;
    let seeds = seeds(300);
    for seed in seeds.clone() {
        let engines: Vec<OnceCell<Engine>> = (0..=STEPS).map(|_| OnceCell::new()).collect();
        let mut world = runtime.block_on(World::new(seed, server, &engines));
        let outcome = runtime.block_on(AssertUnwindSafe(world.run()).catch_unwind());
        assert!(outcome.is_ok(), "seed {seed}:\n{}", world.history());
        decisions += world.audit.decisions;
        for kind in &world.audit.seen {
            *seen.entry(kind).or_default() += 1;
        }
    }
    let often = seen
        .values()
        .filter(|count| **count >= seeds.clone().count() / 20);
    assert_eq!(often.count(), kinds, "{seen:?}");
    println!("{decisions} decisions of limits have been checked");
}
