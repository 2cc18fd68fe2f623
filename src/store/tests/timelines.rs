use std::time::Duration;

use super::{HOUR, MINUTE, Rig, SECOND, START, at, on_both_stores, process, simulated};
use crate::limit::{Ask, Cause, Lockout, Quota, Time};
use crate::store::{Charge, Mode, Taken};

on_both_stores!(
    published_bursts,
    published_arrivals,
    a_bucket_refills_exactly,
    a_log_entry_one_period_old_is_gone,
    months_follow_the_calendar,
    a_refusal_charges_no_limit,
    holds_occupy_and_are_spent_when_settled,
    debt_stops_at_one_capacity,
    lockouts_double_and_are_not_extended,
    a_queue_is_predicted,
    use_carries_over_new_numbers,
);

fn bucket(count: u64, period: Duration, burst: u64) -> Quota {
    Quota::token_bucket(count, period, burst).unwrap()
}

fn published_bursts(rig: &Rig) {
    let edge = [(100, 59_000), (100, 60_000)];
    for (quota, traffic, expected) in [
        (
            bucket(5, SECOND, 5),
            &[(5, 900), (5, 1_000)][..],
            &[5, 0][..],
        ),
        (
            Quota::fixed_window(5, SECOND).unwrap(),
            &[(5, 900), (5, 1_000)],
            &[5, 5],
        ),
        (
            Quota::fixed_window(100, MINUTE).unwrap(),
            &edge,
            &[100, 100],
        ),
        (Quota::sliding_log(100, MINUTE).unwrap(), &edge, &[100, 0]),
        (
            Quota::sliding_window(100, MINUTE).unwrap(),
            &edge,
            &[100, 0],
        ),
        (
            bucket(5, SECOND, 10),
            &[(15, 0), (15, 1_000), (15, 3_000), (15, 63_000)],
            &[10, 5, 10, 10],
        ),
        (bucket(30, SECOND, 30), &[(5, 0)], &[5]),
        (
            bucket(1, 10 * SECOND, 1),
            &[(1, 0), (1, 5_000), (1, 10_000)],
            &[1, 0, 1],
        ),
    ] {
        let limit = rig.limit(quota);
        let admitted: Vec<_> = traffic
            .iter()
            .map(|&(requests, millis)| rig.admitted(&limit, requests, at(millis)))
            .collect();
        assert_eq!(admitted, expected, "{quota:?}");
    }
}

/// `java.util.Random(4).nextInt(bound)`, from which the published traffic was made.
fn java_random(bound: u64) -> impl Iterator<Item = u32> {
    let step = |seed: &u64| Some(seed.wrapping_mul(0x5_deec_e66d).wrapping_add(0xb) % (1 << 48));
    let bits = std::iter::successors(Some(4 ^ 0x5_deec_e66d), step)
        .skip(1)
        .map(|seed| seed >> 17);
    bits.map(move |bits| if bound.is_power_of_two() { (bits * bound) >> 31 } else { bits % bound } as u32)
}

fn published_arrivals(rig: &Rig) {
    for (quota, expected) in [
        (
            Quota::sliding_log(100, MINUTE).unwrap(),
            [308, 909, 993, 1_000],
        ),
        (
            Quota::sliding_window(100, MINUTE).unwrap(),
            [308, 911, 987, 990],
        ),
    ] {
        let total = |bound| {
            let limit = rig.limit(quota);
            (0..600)
                .zip(java_random(bound))
                .map(|(second, requests)| rig.admitted(&limit, requests, at(second * 1_000)))
                .sum::<usize>()
        };
        assert_eq!([2, 4, 6, 10].map(total), expected, "{quota:?}");
    }
}

fn a_bucket_refills_exactly(rig: &Rig) {
    for (count, pace) in [(10_000, 100), (1_000_000, 1)] {
        let limit = rig.limit(bucket(count, SECOND, 1));
        assert!(
            (0..300).all(|step| rig.admitted(
                &limit,
                2,
                START + Duration::from_micros(step * pace)
            ) == 1),
            "{count}/s"
        );
    }
    // A third of a second is no whole number of microseconds, yet a bucket that never fills gains
    // three each second.
    let limit = rig.limit(bucket(3, SECOND, 10));
    rig.spend(&limit, 10, START);
    assert_eq!(
        rig.spend(&limit, 1, START).after,
        Duration::from_micros(333_334)
    );
    assert_eq!(
        (1..=1_000)
            .map(|tenth| rig.admitted(&limit, 1, at(tenth * 100)))
            .sum::<usize>(),
        300
    );
}

fn a_log_entry_one_period_old_is_gone(rig: &Rig) {
    let limit = rig.limit(Quota::sliding_log(1, MINUTE).unwrap());
    rig.spend(&limit, 1, START);
    assert_eq!(
        rig.spend(&limit, 1, START + (MINUTE - Duration::from_micros(1)))
            .after,
        Duration::from_micros(1)
    );
    assert_eq!(rig.spend(&limit, 1, START + MINUTE).refused, None);
}

fn months_follow_the_calendar(rig: &Rig) {
    let time = |text: &str| {
        Time::from_micros(text.parse::<jiff::Timestamp>().unwrap().as_microsecond() as u64)
    };
    for (now, turns) in [
        ("2026-01-01T00:00:00Z", "2026-02-01T00:00:00Z"),
        ("2026-02-28T23:59:59Z", "2026-03-01T00:00:00Z"),
        ("2026-12-31T12:00:00Z", "2027-01-01T00:00:00Z"),
        ("2028-02-28T23:59:59Z", "2028-03-01T00:00:00Z"),
        ("2100-02-10T00:00:00Z", "2100-03-01T00:00:00Z"),
    ] {
        let limit = rig.limit(Quota::calendar_month(2).unwrap());
        assert_eq!(rig.admitted(&limit, 3, time(now)), 2);
        assert_eq!(
            rig.spend(&limit, 1, time(now)).after,
            time(turns).since(time(now)),
            "{now}"
        );
        assert_eq!(rig.admitted(&limit, 3, time(turns)), 2);
    }
}

fn a_refusal_charges_no_limit(rig: &Rig) {
    let (global, own) = (
        rig.limit(bucket(100, MINUTE, 100)),
        rig.limit(bucket(5, MINUTE, 5)),
    );
    let request = |client| {
        rig.take(
            &mut [
                global.charge(1, 1, Mode::Spend),
                own.charge(client, 1, Mode::Spend),
            ],
            START,
        )
    };
    assert_eq!((0..200).filter(|_| request(7) == Taken::All).count(), 5);
    assert_eq!(request(8), Taken::All);
    assert_eq!(rig.spend(&global, 0, START).remaining, 94);
}

fn holds_occupy_and_are_spent_when_settled(rig: &Rig) {
    let limit = rig.limit(bucket(5, MINUTE, 5));
    let holds: Vec<_> = (0..5)
        .map(|_| rig.one(limit.charge(1, 1, Mode::Hold), START))
        .collect();
    assert_eq!(
        (holds[0].reading.remaining, holds[0].reading.after),
        (4, 12 * SECOND)
    );
    // Had they been spent at once, an hour's refill and then late refunds would let ten through.
    assert_eq!(
        rig.spend(&limit, 1, START + HOUR).refused,
        Some(Cause::Held)
    );
    rig.settle(&holds[0], 0, START + HOUR);
    holds[1..]
        .iter()
        .for_each(|hold| rig.settle(hold, 1, START + HOUR));
    assert_eq!(rig.admitted(&limit, 5, START + HOUR), 1);
}

fn debt_stops_at_one_capacity(rig: &Rig) {
    let limit = rig.limit(bucket(10, 10 * SECOND, 10));
    rig.settle(
        &rig.one(limit.charge(1, 2, Mode::Hold), START),
        1_000,
        START,
    );
    assert_eq!(rig.spend(&limit, 1, START).after, 11 * SECOND);
    let probe = rig.spend(&limit, 0, START);
    assert_eq!((probe.refused, probe.remaining), (None, 0));
    assert_eq!(
        rig.spend(&limit, 11, START + HOUR).refused,
        Some(Cause::Never)
    );
}

fn lockouts_double_and_are_not_extended(rig: &Rig) {
    let limit = rig.limit(bucket(1, MINUTE, 1));
    let ask = |units, now| {
        let ask = Ask {
            units,
            lockout: Some(Lockout {
                term: 10 * MINUTE,
                max: 30 * MINUTE,
            }),
            ..Ask::default()
        };
        let reading = rig
            .one(
                Charge {
                    ask,
                    ..limit.charge(1, units, Mode::Spend)
                },
                now,
            )
            .reading;
        reading.refused.map(|_| reading.after)
    };
    let mut now = START;
    for term in [10, 20, 30, 30].map(|minutes| minutes * MINUTE) {
        assert_eq!([ask(1, now), ask(1, now)], [None, Some(term)]);
        assert_eq!(ask(0, now + MINUTE), Some(term - MINUTE));
        assert_eq!(
            ask(1, now + (term - Duration::from_millis(400))),
            Some(Duration::from_millis(400))
        );
        now = now + term;
    }
    now = now + 24 * HOUR;
    assert_eq!([ask(1, now), ask(1, now)], [None, Some(10 * MINUTE)]);

    let slow = rig.limit(bucket(1, HOUR, 1));
    let ask = Ask {
        units: 1,
        lockout: Some(Lockout {
            term: MINUTE,
            max: MINUTE,
        }),
        ..Ask::default()
    };
    rig.spend(&slow, 1, START);
    assert_eq!(
        rig.one(
            Charge {
                ask,
                ..slow.charge(1, 1, Mode::Spend)
            },
            START
        )
        .reading
        .after,
        HOUR
    );
}

fn a_queue_is_predicted(rig: &Rig) {
    for (quota, expected) in [
        (bucket(2, SECOND, 2), 2_500),
        (Quota::sliding_log(2, SECOND).unwrap(), 3_000),
        (Quota::fixed_window(2, SECOND).unwrap(), 2_750),
    ] {
        let limit = rig.limit(quota);
        rig.spend(&limit, 2, at(250));
        let behind_four = Charge {
            ask: Ask {
                units: 1,
                ahead: 4,
                ..Ask::default()
            },
            ..limit.charge(1, 1, Mode::Spend)
        };
        assert_eq!(
            rig.one(behind_four, at(250)).reading.after,
            Duration::from_millis(expected),
            "{quota:?}"
        );
    }
}

fn use_carries_over_new_numbers(rig: &Rig) {
    let fast = rig.limit(bucket(100, MINUTE, 100));
    rig.spend(&fast, 18, START);
    // Six seconds at the old rate give back 10, and six at the new one 1.
    let slow = fast.reloaded(bucket(10, MINUTE, 10), at(6_000));
    assert_eq!(rig.admitted(&slow, 10, at(12_000)), 3);

    let log = rig.limit(Quota::sliding_log(5, HOUR).unwrap());
    rig.spend(&log, 5, START);
    assert_eq!(
        rig.admitted(
            &log.reloaded(Quota::sliding_log(7, HOUR).unwrap(), at(1)),
            5,
            at(2)
        ),
        2
    );
}

#[test]
#[ignore = "needs redis-server"]
fn a_shared_hold_expires_unless_it_is_renewed() {
    let server = process::Redis::start("save ''", &[]);
    let rig = Rig {
        redis: Some((simulated(&server, 24 * SECOND), server)),
        ..Rig::memory()
    };
    let limit = rig.limit(Quota::concurrency(1).unwrap());
    let is_free = |now| {
        rig.one(limit.charge(1, 1, Mode::Peek), now)
            .reading
            .refused
            .is_none()
    };
    rig.one(limit.charge(1, 1, Mode::Hold), START);
    rig.runtime
        .block_on(rig.redis.as_ref().unwrap().0.maintain(at(20_000)));
    assert!(!is_free(at(43_000)));
    assert!(is_free(at(44_000)));
}

#[test]
#[ignore = "needs redis-server"]
fn leases_stay_within_a_tenth_of_the_burst_and_come_back() {
    let rig = Rig::redis();
    let instances: Vec<_> = (0..3)
        .map(|_| simulated(&rig.redis.as_ref().unwrap().1, HOUR))
        .collect();
    let limit = rig.limit(bucket(1_000, SECOND, 1_000));
    let admitted = |requests: usize, now| {
        let take = |request: usize| {
            rig.runtime.block_on(instances[request % 3].take(
                &mut [limit.charge(1, 1, Mode::Lease)],
                || 0,
                now,
            ))
        };
        (0..requests)
            .filter(|&request| take(request) == Ok(Taken::All))
            .count()
    };
    assert_eq!(admitted(300, START), 300);
    let out = 700 - rig.spend(&limit, 0, START).remaining;
    assert!((1..=100).contains(&out), "{out} units are out");
    // The worst case: the bucket is full again while the batches are still good.
    assert!((1_000..=1_100).contains(&admitted(3_000, at(999))));

    assert_eq!(admitted(300, at(10_000)), 300);
    instances.iter().for_each(|instance| {
        rig.runtime
            .block_on(instance.return_leases(Time::NEVER, at(10_000)))
    });
    assert_eq!(rig.spend(&limit, 0, at(10_000)).remaining, 700);
}

#[test]
#[ignore = "needs redis-server"]
fn redis_applies_the_late_charge_of_the_last_4096_expired_holds() {
    let server = process::Redis::start("save ''", &[]);
    let rig = Rig {
        redis: Some((simulated(&server, SECOND), server)),
        ..Rig::memory()
    };
    let limit = rig.limit(Quota::fixed_window(100, 24 * HOUR).unwrap());
    limit.table.set_releases_lost_holds(true);
    let holds: Vec<_> = (0..4_097)
        .map(|number| rig.one(limit.charge(1, 1, Mode::Hold), at(number * 2_000)))
        .collect();
    let now = START + 3 * HOUR;
    assert_eq!(rig.spend(&limit, 1, now).remaining, 99);
    rig.settle(&holds[0], 10, now);
    rig.settle(&holds[1], 20, now);
    assert_eq!(rig.spend(&limit, 1, now).remaining, 78);
}
