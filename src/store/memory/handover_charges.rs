//! Converts charges to and from the messages that the old process sends to the new one in an upgrade.

use std::time::Duration;

use super::handover_old_process::{Call, ChargeReply, ChargeRequest, TakeReply};
use crate::fair_cap::Cap;
use crate::limit::{Ask, Cause, Lockout, Reading, micros};
use crate::store::{BoundQuota, Charge, Hold, Mode, Table, Taken};

/// Has the successor take the charges. `None` if there is no successor.
pub(super) fn take<'a>(charges: &mut [impl AsMut<Charge<'a>>]) -> Option<Taken> {
    let wanted = charges
        .iter_mut()
        .map(|charge| wanted(charge.as_mut()))
        .collect();
    let granted: TakeReply = charges
        .first_mut()?
        .as_mut()
        .table
        .successor
        .ask(&Call::Take(wanted))?;
    let mut taken = if granted.is_full {
        Taken::Full(Cap::LogEntries)
    } else {
        Taken::All
    };
    for (charge, answer) in charges.iter_mut().zip(granted.answers) {
        let charge = charge.as_mut();
        charge.reading = Reading {
            remaining: charge.numbers.quota.capacity,
            ..Reading::default()
        };
        if let Some(ChargeReply {
            cause,
            remaining,
            after,
            hold,
        }) = answer
        {
            let after = after.map_or(Duration::MAX, Duration::from_micros);
            charge.reading = Reading {
                refused: Cause::from_code(cause),
                remaining,
                after,
            };
            charge.hold = hold.map(Hold::Memory);
            // The successor's reply has only what is left.
            charge.used = charge.numbers.quota.capacity.saturating_sub(remaining);
        }
        if charge.refuses() {
            taken = Taken::Refused;
        }
    }
    Some(taken)
}

fn wanted(charge: &Charge<'_>) -> ChargeRequest {
    let Ask {
        units,
        ahead,
        reserve,
        max_wait,
        lockout,
        ends,
    } = charge.ask;
    ChargeRequest {
        table: charge.table.id(),
        tier: charge.table.tier(charge.numbers.id).0,
        quota: charge.numbers.quota.to_numbers(),
        subject: charge.subject,
        units,
        ahead,
        reserve,
        max_wait: micros(max_wait),
        lockout: lockout.map(|lockout| [lockout.term, lockout.max].map(micros)),
        ends,
        mode: charge.mode as u8,
        shadow: charge.shadow,
    }
}

/// Rebuilds a charge in the new process from the old process's request.
pub(super) fn charge<'a>(
    wanted: &ChargeRequest,
    table: &'a Table,
    numbers: &'a BoundQuota,
) -> Charge<'a> {
    let lockout = |[term, max]: [u64; 2]| Lockout {
        term: Duration::from_micros(term),
        max: Duration::from_micros(max),
    };
    let ask = Ask {
        units: wanted.units,
        ahead: wanted.ahead,
        reserve: wanted.reserve,
        max_wait: Duration::from_micros(wanted.max_wait),
        lockout: wanted.lockout.map(lockout),
        ends: wanted.ends,
    };
    let mode = [Mode::Peek, Mode::Hold]
        .into_iter()
        .find(|mode| *mode as u8 == wanted.mode)
        .unwrap_or(Mode::Spend);
    Charge {
        shadow: wanted.shadow,
        ..Charge::new(table, numbers, wanted.subject, ask, mode)
    }
}

pub(super) fn answer(charge: &Charge<'_>) -> ChargeReply {
    let Reading {
        refused,
        remaining,
        after,
    } = charge.reading;
    ChargeReply {
        cause: refused.map_or(0, |cause| cause as i64),
        remaining,
        after: (after != Duration::MAX).then(|| micros(after)),
        hold: match charge.hold {
            Some(Hold::Memory(key)) => Some(key),
            _ => None,
        },
    }
}
