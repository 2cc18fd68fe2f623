//! The caps on what an instance keeps for Redis.

use super::ids::Ids;
use super::leases::{Leases, Source};
use super::pending_settlements::PendingSettlements;
use super::quota_balances::Balances;
use super::script::{Balance, Item};
use crate::limit::{Ask, Quota};
use crate::store::tests::{HOUR, SECOND, START};
use crate::store::{Charge, Memory, Mode};

/// One unit of a long limit, for an address or for a customer's quota.
fn item(number: usize, is_quota: bool) -> Item {
    Item {
        key: number.to_string(),
        quota: Quota::fixed_window(100, HOUR).unwrap(),
        age: HOUR,
        ask: Ask::default(),
        mode: Mode::Spend,
        shadow: false,
        id: number as u64,
        amount: 1,
        back: 0,
        is_released_if_lost: is_quota,
        is_long: true,
        balance: None,
        held_in: 0,
        ended: START,
    }
}

#[test]
fn addresses_get_half_of_the_pending_settlements_and_a_dropped_one_is_counted() {
    const HALF: usize = 131_072;
    let mut pending = PendingSettlements::default();
    (0..=HALF).for_each(|number| pending.add_unsent(item(number, false)));
    assert_eq!((pending.len(), pending.dropped), (HALF, 1));
    (HALF..=2 * HALF).for_each(|number| pending.add_unsent(item(number, true)));
    assert_eq!((pending.len(), pending.dropped), (2 * HALF, 2));

    pending.add_unsent(item(HALF, true));
    assert_eq!(pending.unapplied_units(&HALF.to_string()), 2);
    pending.responded(&item(0, false), START);
    pending.add_unsent(item(2 * HALF, true));
    assert_eq!((pending.len(), pending.dropped), (2 * HALF, 2));
}

#[test]
fn addresses_get_half_of_the_balances_and_a_kept_one_stays_up_to_date() {
    const HALF: usize = 262_144;
    let mut balances = Balances::default();
    let mut learn = |number: usize, is_quota, used| {
        let balance = Balance {
            used,
            ..Balance::default()
        };
        balances.learn(&item(number, is_quota), balance, START);
        balances.get(&number.to_string()).map(|kept| kept.used)
    };
    assert!((0..HALF).all(|number| learn(number, false, 1) == Some(1)));
    assert_eq!(learn(HALF, false, 1), None);
    assert!((HALF..2 * HALF).all(|number| learn(number, true, 1) == Some(1)));
    assert_eq!(learn(2 * HALF, true, 1), None);
    assert_eq!(learn(0, false, 2), Some(2));
}

#[test]
fn a_key_past_the_cap_on_leases_asks_redis_until_others_have_gone_idle() {
    let table = Memory::default().table("leased", 1, false);
    let numbers = table.declare("", Quota::token_bucket(100, SECOND, 100).unwrap(), START);
    let (leases, ids) = (Leases::default(), Ids::new());
    let ask = Ask {
        units: 1,
        ..Ask::default()
    };
    let draw = |key, now| {
        let mut charge = Charge::new(&table, &numbers, key, ask, Mode::Spend);
        leases.draw(&mut charge, &ids, now)
    };
    // A key's second request within a second is worth a batch.
    let gets_a_batch = |key, now| {
        draw(key, now);
        matches!(draw(key, now), Source::Checkout { .. })
    };
    let leased = (0..150_000).filter(|key| gets_a_batch(*key, START));
    assert_eq!(leased.count(), 131_072);
    leases.expire(&ids, START + HOUR);
    assert!(gets_a_batch(150_000, START + HOUR));
}
