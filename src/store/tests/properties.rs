use std::time::Duration;

use fastrand::Rng;

use super::model::Model;
use super::{Rig, START, on_both_stores};
use crate::limit::{Algorithm, Ask, Cause, Lockout, MAX_COUNT, Quota, Time};
use crate::store::{Charge, Mode};

on_both_stores!(
    decisions_and_retry_times_match_the_definition,
    a_clock_that_steps_back_mints_nothing
);

const RATES: [Algorithm; 4] = [
    Algorithm::TokenBucket,
    Algorithm::SlidingWindow,
    Algorithm::SlidingLog,
    Algorithm::FixedWindow,
];

/// Small numbers, where edges are met often, or huge ones, whose products overflow a double.
fn any_quota(algorithm: Algorithm, random: &mut Rng) -> Quota {
    let most = if random.u8(..4) == 0 { MAX_COUNT } else { 12 };
    let longest = [7, 1_000_000, 86_400_000_000][random.usize(..3)];
    let count = random.u64(most / 12..=most);
    let capacity = if algorithm == Algorithm::TokenBucket {
        random.u64(most / 12..=most)
    } else {
        count
    };
    Quota::new(
        algorithm,
        count,
        Duration::from_micros(random.u64(1..=longest)),
        capacity,
    )
    .unwrap()
}

fn any_units(quota: &Quota, random: &mut Rng) -> u64 {
    if random.bool() {
        1
    } else {
        random.u64(1..=quota.capacity)
    }
}

fn any_pause(quota: &Quota, random: &mut Rng) -> Duration {
    Duration::from_micros(
        [
            0,
            0,
            1,
            quota.period,
            random.u64(..=quota.period / 3),
            random.u64(..=quota.period),
        ][random.usize(..6)],
    )
}

/// The model hears only of what was admitted, so a refusal that changed a count would show as a
/// difference.
fn decisions_and_retry_times_match_the_definition(rig: &Rig) {
    let mut refusals = 0;
    for seed in 0..120 {
        let random = &mut Rng::with_seed(seed);
        let quota = any_quota(RATES[seed as usize % 4], random);
        let (limit, mut model, mut now) = (rig.limit(quota), Model::default(), START);
        for _ in 0..60 {
            let units = any_units(&quota, random);
            let reading = rig.spend(&limit, units, now);
            assert_eq!(
                reading.refused.is_none(),
                model.fits(&quota, units, now),
                "seed {seed}"
            );
            if reading.refused.is_some() {
                refusals += 1;
                assert_eq!(
                    now + reading.after,
                    model.free_at(&quota, units, now),
                    "seed {seed}"
                );
            } else {
                model.0.push((now, units));
            }
            assert!(
                model.fits(&quota, reading.remaining, now)
                    && !model.fits(&quota, reading.remaining + 1, now),
                "seed {seed}"
            );
            now = now
                + if reading.refused.is_some() && random.bool() {
                    reading.after
                } else {
                    any_pause(&quota, random)
                };
        }
    }
    assert!(refusals > 1_000, "only {refusals} refusals were tried");
}

fn a_clock_that_steps_back_mints_nothing(rig: &Rig) {
    for seed in 0..60 {
        let random = &mut Rng::with_seed(seed);
        let quota = any_quota(RATES[seed as usize % 4], random);
        let (limit, mut model, mut latest) = (rig.limit(quota), Model::default(), START);
        for _ in 0..30 {
            latest = latest + any_pause(&quota, random);
            let earlier = Time::from_micros(latest.as_micros() - random.u64(..=3 * quota.period));
            let units = any_units(&quota, random);
            if rig.spend(&limit, units, latest).refused.is_some() {
                continue;
            }
            model.0.push((latest, units));
            if rig.spend(&limit, units, earlier).refused.is_none() {
                assert!(model.fits(&quota, units, latest), "seed {seed}");
                model.0.push((latest, units));
            }
        }
    }
}

#[test]
#[ignore = "needs redis-server"]
fn redis_and_memory_agree_on_holds_queues_lockouts_and_shadows() {
    let rigs = [Rig::memory(), Rig::redis()];
    let mut causes = Vec::new();
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let quotas = [
            any_quota(RATES[seed as usize % 4], random),
            any_quota(RATES[random.usize(..4)], random),
            Quota::concurrency(3).unwrap(),
        ];
        let lockout = random.bool().then(|| Lockout {
            term: quotas[0].period(),
            max: 5 * quotas[0].period(),
        });
        let shadow = random.bool();
        let limits = rigs
            .each_ref()
            .map(|rig| quotas.map(|quota| rig.limit(quota)));
        let (mut held, mut now) = (Vec::new(), START);
        for _ in 0..60 {
            now = now + any_pause(&quotas[0], random);
            let subject = random.u64(1..=2);
            let asks = [0, 1, 2].map(|index| {
                let (units, ahead) = (
                    any_units(&quotas[index], random) - u64::from(random.u8(..9) == 0),
                    random.u64(..40).saturating_sub(35),
                );
                let Quota {
                    algorithm,
                    capacity,
                    ..
                } = quotas[index];
                let is_divisible =
                    matches!(algorithm, Algorithm::TokenBucket | Algorithm::Concurrency);
                let reserve = if is_divisible && random.bool() {
                    random.u64(..capacity * 1_100)
                } else {
                    0
                };
                // A calendar that is changed at every request.
                let second = now.as_secs() + random.u64(..4);
                let ends = [second, second + 1 + random.u64(..4)]
                    .map(|end| u32::try_from(end).unwrap_or(u32::MAX));
                let ask = Ask {
                    ends: if random.bool() { ends } else { [0; 2] },
                    units,
                    ahead,
                    reserve,
                    max_wait: any_pause(&quotas[index], random),
                    lockout: lockout.filter(|_| index == 0),
                };
                (
                    ask,
                    if index == 2 || random.bool() {
                        Mode::Hold
                    } else {
                        Mode::Spend
                    },
                )
            });
            let [ours, theirs] = [0, 1].map(|side| {
                let mut charges = [0, 1, 2].map(|index| Charge {
                    ask: asks[index].0,
                    shadow: shadow && index == 1,
                    ..limits[side][index].charge(subject, 0, asks[index].1)
                });
                (rigs[side].take(&mut charges, now), charges)
            });
            assert_eq!(
                (ours.0, ours.1.map(|charge| charge.reading)),
                (theirs.0, theirs.1.map(|charge| charge.reading)),
                "seed {seed}"
            );
            causes.extend(ours.1.iter().filter_map(|charge| charge.reading.refused));
            held.extend(
                ours.1
                    .into_iter()
                    .zip(theirs.1)
                    .filter(|(charge, _)| charge.hold.is_some()),
            );
            while !held.is_empty() && random.u8(..3) > 0 {
                let (ours, theirs) = held.swap_remove(random.usize(..held.len()));
                let actual = [0, ours.ask.units, 3 * ours.ask.units][random.usize(..3)];
                rigs[0].settle(&ours, actual, now);
                rigs[1].settle(&theirs, actual, now);
            }
        }
    }
    assert!(
        [
            Cause::Used,
            Cause::Held,
            Cause::Locked,
            Cause::Queued,
            Cause::Share
        ]
        .iter()
        .all(|cause| causes.contains(cause))
    );
}
