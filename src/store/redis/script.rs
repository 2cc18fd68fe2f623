//! Calls of the one Lua script, and the names of the keys that it works on.

use std::sync::LazyLock;
use std::time::Duration;

use redis::Cmd;

use crate::limit::{Algorithm, Cause, Reading, Time, micros};
use crate::store::{Charge, Mode};

/// In every key. A change to what a key holds needs a new number, and a migration.
const FORMAT: u32 = 1;

const SOURCE: &str = concat!(
    include_str!("lua/buckets.lua"),
    include_str!("lua/meters.lua"),
    include_str!("lua/cells.lua"),
    include_str!("lua/operations.lua")
);
static SHA1: LazyLock<String> = LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// The part in braces chooses the Cluster slot.
pub fn key(prefix: &str, subject: impl std::fmt::Display, name: impl std::fmt::Display) -> String {
    format!("{prefix}:{FORMAT}:{{{subject}}}:{name}")
}

/// A charge as the script takes it. It borrows nothing, so it can outlive its request.
#[derive(Clone)]
pub struct Item {
    pub key: String,
    /// In the order in which `load` in `cells.lua` unpacks them.
    fields: [u64; 15],
}

impl Item {
    pub fn new(prefix: &str, charge: &Charge<'_>, now: Time) -> Item {
        let Charge { numbers, ask, .. } = charge;
        let quota = &numbers.quota;
        let (term, longest) = ask.lockout.map_or((0, 0), |lockout| {
            (micros(lockout.term), micros(lockout.max))
        });
        let limit = charge.table.id() ^ quota.shape();
        Item {
            key: key(
                prefix,
                format_args!("{:016x}", charge.subject),
                format_args!("{limit:016x}"),
            ),
            fields: [
                quota.algorithm as u64,
                quota.count,
                quota.period,
                quota.capacity,
                micros(now.since(numbers.since)),
                ask.units,
                ask.ahead,
                micros(ask.patience),
                term,
                longest,
                charge.mode as u64,
                charge.shadow.into(),
                0,
                0,
                0,
            ],
        }
    }

    pub fn mode(mut self, mode: Mode) -> Item {
        self.fields[10] = mode as u64;
        self
    }

    /// The id of the hold or lease.
    pub fn id(mut self, id: u64) -> Item {
        self.fields[12] = id;
        self
    }

    /// The units to settle, the size of the batch that is wanted, or a refund's mark.
    pub fn amount(mut self, amount: u64) -> Item {
        self.fields[13] = amount;
        self
    }

    /// The units of a batch that were not used.
    pub fn back(mut self, units: u64) -> Item {
        self.fields[14] = units;
        self
    }

    /// The cell and its log. A cell that has none is named twice, since Cluster refuses a call to a
    /// slot that is moving if only some of its keys exist.
    fn add_keys<'a>(&self, command: &'a mut Cmd) -> &'a mut Cmd {
        let has_log = self.fields[0] == Algorithm::SlidingLog as u64;
        if has_log {
            command.arg(&self.key).arg([&self.key, ":log"].concat())
        } else {
            command.arg(&self.key).arg(&self.key)
        }
    }

    fn packed(&self) -> [u8; 120] {
        let mut packed = [0; 120];
        for (bytes, field) in packed.chunks_exact_mut(8).zip(self.fields) {
            bytes.copy_from_slice(&(field as f64).to_le_bytes());
        }
        packed
    }
}

/// One run of the script.
pub struct Call<'a> {
    pub operation: &'static str,
    /// Replaces Redis's clock. Only tests give it.
    pub clock: Option<Time>,
    pub hold_lasts: Duration,
    pub subject: Subject<'a>,
}

pub enum Subject<'a> {
    Cells(&'a [&'a Item]),
    /// One key, and the operation's own arguments.
    Key(&'a str, &'a [u64]),
}

impl Call<'_> {
    /// `with_source` is for a Redis that does not have the script yet.
    pub fn command(&self, with_source: bool) -> Cmd {
        let cells = if let Subject::Cells(items) = self.subject {
            items.len()
        } else {
            1
        };
        let mut command = Cmd::with_capacity(8 + 3 * cells, 128 + 256 * cells);
        if with_source {
            command.arg("EVAL").arg(SOURCE)
        } else {
            command.arg("EVALSHA").arg(&*SHA1)
        };
        match self.subject {
            Subject::Cells(items) => items.iter().fold(command.arg(2 * cells), |command, item| {
                item.add_keys(command)
            }),
            Subject::Key(key, _) => command.arg(1).arg(key),
        };
        let clock = self
            .clock
            .map(|now| now.as_micros().to_string())
            .unwrap_or_default();
        command
            .arg(self.operation)
            .arg(clock)
            .arg(micros(self.hold_lasts));
        match self.subject {
            Subject::Cells(items) => items.iter().fold(&mut command, |command, item| {
                command.arg(&item.packed()[..])
            }),
            Subject::Key(_, arguments) => command.arg(arguments),
        };
        command
    }
}

/// One charge's part of the reply to `take`: its reading, and a batch's size or a refund's mark.
pub fn reading([cause, remaining, after, extra]: [i64; 4]) -> (Reading, u64) {
    let causes = [
        Cause::Used,
        Cause::Held,
        Cause::Locked,
        Cause::Queued,
        Cause::Never,
    ];
    let refused = causes.into_iter().find(|known| *known as i64 == cause);
    let after = u64::try_from(after).map_or(Duration::MAX, Duration::from_micros);
    (
        Reading {
            refused,
            remaining: remaining as u64,
            after,
        },
        extra as u64,
    )
}
