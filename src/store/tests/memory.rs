//! What only the memory store has: threads, `max_keys`, sweeping and the state file.

use std::sync::atomic::Ordering::Relaxed;

use super::{HOUR, Limit, MINUTE, Rig, SECOND, START, at};
use crate::limit::{Ask, Cause, Lockout, Quota, Time};
use crate::store::{Charge, KnownAddress, Memory, Mode, StateError, Taken};

fn per_hour(count: u64) -> Quota {
    Quota::token_bucket(count, HOUR, count).unwrap()
}

fn client(number: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(..)
}

fn admitted_by_threads(request: impl Fn(u64) -> Taken + Sync) -> usize {
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8)
            .map(|_| {
                scope.spawn(|| {
                    (0..5_000)
                        .filter(|&number| request(number) == Taken::All)
                        .count()
                })
            })
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    })
}

#[test]
fn threads_on_one_key_admit_exactly_the_allowance() {
    let limit = Rig::memory().limit(per_hour(12_345));
    assert_eq!(
        admitted_by_threads(|_| Memory::take(&mut [limit.charge(1, 1, Mode::Spend)], START)),
        12_345
    );
}

#[test]
fn threads_on_many_keys_admit_exactly_the_global_allowance() {
    let rig = Rig::memory();
    let table = rig.memory.table("global", 1, true);
    let global = Limit {
        numbers: table.declare("", per_hour(12_345), Time::EPOCH),
        table,
    };
    let own = rig.limit_of(per_hour(3), 100_000);
    let request = |number| {
        Memory::take(
            &mut [
                global.charge(0, 1, Mode::Spend),
                own.charge(client(number), 1, Mode::Spend),
            ],
            START,
        )
    };
    assert_eq!(admitted_by_threads(request), 12_345);
    let used = (0..5_000).map(|number| {
        3 - rig
            .one(own.charge(client(number), 0, Mode::Spend), START)
            .reading
            .remaining
    });
    assert_eq!(used.sum::<u64>(), 12_345);

    let keys = own.table.keys();
    assert_eq!(
        (request(9_999), own.table.keys()),
        (Taken::Refused, keys),
        "a refused request makes no key"
    );
    global.table.reset(0, &per_hour(1));
    assert_eq!(request(9_999), Taken::All);
}

#[test]
fn a_million_clients_stay_under_the_cap_and_go_when_idle() {
    let rig = Rig::memory();
    let limit = rig.limit_of(Quota::token_bucket(20, SECOND, 20).unwrap(), 100_000);
    for number in 0..1_000_000 {
        let now = START + std::time::Duration::from_micros(number * 2 / 5);
        assert_eq!(
            Memory::take(&mut [limit.charge(client(number), 1, Mode::Spend)], now),
            Taken::All
        );
        assert!(limit.table.keys() <= 100_000);
    }
    assert!(limit.table.keys() > 90_000);
    (0..32).for_each(|_| limit.table.sweep(at(2_000)));
    assert_eq!(limit.table.keys(), 0);
}

#[test]
fn locked_held_and_exhausted_keys_never_make_room() {
    let rig = Rig::memory();
    let limit = rig.limit_of(per_hour(5), 100);
    let ask = Ask {
        units: 5,
        lockout: Some(Lockout {
            term: 24 * HOUR,
            max: 24 * HOUR,
        }),
        ..Ask::default()
    };
    for _ in 0..2 {
        rig.one(
            Charge {
                ask,
                ..limit.charge(1, 5, Mode::Spend)
            },
            START,
        );
    }
    let now = START + 2 * HOUR;
    rig.one(limit.charge(2, 1, Mode::Hold), now);
    rig.one(limit.charge(3, 5, Mode::Spend), now);
    rig.one(limit.charge(4, 4, Mode::Spend), now);
    assert!((10..1_010).all(|number| {
        rig.one(limit.charge(client(number), 1, Mode::Spend), now)
            .reading
            .refused
            .is_none()
    }));

    let reading = |subject| rig.one(limit.charge(subject, 1, Mode::Peek), now).reading;
    assert_eq!(reading(1).refused, Some(Cause::Locked));
    assert_eq!(
        [2, 3, 4].map(|subject| reading(subject).remaining),
        [4, 0, 1]
    );
    assert_eq!(
        (limit.table.keys(), limit.table.evictions.load(Relaxed)),
        (100, 904)
    );
}

#[test]
fn when_nothing_can_go_new_keys_share_allowances_that_never_lock() {
    let rig = Rig::memory();
    let limit = rig.limit_of(per_hour(1), 10);
    let ask = Ask {
        units: 1,
        lockout: Some(Lockout {
            term: 24 * HOUR,
            max: 24 * HOUR,
        }),
        ..Ask::default()
    };
    let causes: Vec<_> = (0..20_000)
        .map(|number| {
            rig.one(
                Charge {
                    ask,
                    ..limit.charge(client(number), 1, Mode::Spend)
                },
                START,
            )
            .reading
            .refused
        })
        .collect();
    assert_eq!(
        causes.iter().filter(|cause| cause.is_none()).count(),
        10 + 1_024
    );
    assert!(!causes.contains(&Some(Cause::Locked)));
    assert_eq!(
        (limit.table.keys(), limit.table.overflows.load(Relaxed)),
        (10, 19_990)
    );
}

#[test]
fn a_sweep_follows_the_new_numbers() {
    let rig = Rig::memory();
    let fast = rig.limit(Quota::token_bucket(10, SECOND, 10).unwrap());
    rig.spend(&fast, 10, START);
    let slow = fast.reloaded(per_hour(10), START);
    slow.table.sweep(START + MINUTE);
    assert_eq!(rig.admitted(&slow, 10, START + MINUTE), 0);
}

#[test]
fn an_account_keeps_its_ten_latest_addresses_for_thirty_days() {
    let known = Memory::default().known;
    let pair = |address| KnownAddress {
        account: 1,
        address,
    };
    (0..11).for_each(|address| known.remember(pair(address), at(address)));
    assert_eq!(
        [0, 1, 10].map(|address| known.contains(pair(address), START + 719 * HOUR)),
        [false, true, true]
    );
    assert!(!known.contains(pair(10), START + 721 * HOUR));
}

#[test]
fn the_state_file_restores_all_or_nothing() {
    let quotas = [
        per_hour(5),
        Quota::sliding_log(5, HOUR).unwrap(),
        Quota::sliding_window(5, HOUR).unwrap(),
        Quota::calendar_month(5).unwrap(),
    ];
    let (old, mut bytes) = (Rig::memory(), Vec::new());
    for limit in quotas.map(|quota| old.limit(quota)) {
        old.spend(&limit, 2, START);
        old.one(limit.charge(1, 1, Mode::Hold), START);
    }
    old.memory.save(&mut bytes, at(1)).unwrap();
    let restored = |bytes: &[u8]| {
        let new = Rig::memory();
        let limits = quotas.map(|quota| new.limit(quota));
        (
            new.memory.restore(bytes, at(2)),
            limits.map(|limit| new.admitted(&limit, 9, at(3))),
        )
    };
    assert_eq!(restored(&bytes), (Ok(()), [2; 4]));
    for position in 9..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[position] ^= 0x10;
        assert_eq!(restored(&flipped), (Err(StateError::Damaged), [5; 4]));
        assert_eq!(
            restored(&bytes[..position]),
            (Err(StateError::Damaged), [5; 4])
        );
    }
    assert_eq!(
        restored(b"WEIRSTAT\x02anything").0,
        Err(StateError::Newer(2))
    );
}
