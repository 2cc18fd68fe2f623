//! Calls of the one Lua script, and the names of the keys that it works on.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, ToRedisArgs};
use serde::{Deserialize, Serialize};

use crate::limit::{Algorithm, Ask, Cause, Quota, Reading, Time, micros};
use crate::store::{Charge, Mode};

/// The version of the format, which is part of every key. A change to what a key holds needs a new number,
/// and a migration.
const FORMAT: u32 = 1;

/// The number of fields in the charge of a limit that is not long.
const COMMON_FIELDS: usize = 18;
/// The index of the hold's id among a charge's fields. The id is negative if the hold is given back when it
/// expires.
const ID_FIELD: usize = 13;

const SOURCE: &str = concat!(
    include_str!("lua/buckets.lua"),
    include_str!("lua/meters.lua"),
    include_str!("lua/recovery.lua"),
    include_str!("lua/cells.lua"),
    include_str!("lua/operations.lua")
);
static SHA1: LazyLock<String> = LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// The name of a Redis key. The part in braces chooses the Cluster slot.
pub fn key(prefix: &str, subject: impl std::fmt::Display, name: impl std::fmt::Display) -> String {
    format!("{prefix}:{FORMAT}:{{{subject}}}:{name}")
}

/// The start of every key under `prefix`.
pub fn key_prefix(prefix: &str) -> String {
    format!("{prefix}:{FORMAT}:{{")
}

/// What the script can be asked to do. It is sent by its name.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Operation {
    /// Judge the items, and commit them all if none refuses.
    Take,
    /// End each hold, and spend its `amount`.
    Settle,
    /// Put off each hold's expiry.
    Renew,
    /// End each lease, and take back what was not used.
    Return,
    /// Undo each spend, for a request that another Cluster slot refused.
    Refund,
    /// Only put back what each cell of a long limit has lost. Any other operation does that too.
    Restore,
    /// Forget each cell's use and lockout.
    Reset,
    /// `Known` asks whether an account has logged in from an address, and `Remember` records that it has.
    Known,
    Remember,
    /// As `Remember`, but only if the set has room.
    Reserve,
    /// Prove that scripts can run and write.
    Probe,
}

/// A charge as the script takes it. It borrows nothing, so it can outlive its request.
#[derive(Clone)]
pub struct Item {
    pub key: String,
    pub quota: Quota,
    /// How long ago the caller put those numbers in force.
    pub age: Duration,
    pub ask: Ask,
    pub mode: Mode,
    pub shadow: bool,
    /// The id of the hold or lease.
    pub id: u64,
    /// The units to settle, the size of the batch that is wanted, or a refund's mark.
    pub amount: u64,
    /// The units of a batch that were not used.
    pub back: u64,
    /// Whether its hold is given back if it expires. If not, it then counts as spent.
    pub is_released_if_lost: bool,
    /// Whether its limit is a long one. The fields below matter only then.
    pub is_long: bool,
    /// The last known balance, in an item that the backlog keeps for that purpose.
    pub balance: Option<Balance>,
    /// The origin of the cell in which the hold was taken, or 0 if Redis has never seen the hold.
    pub held_in: u64,
    /// When the request ended, by the wall clock.
    pub ended: Time,
}

/// The settled use in a long limit's cell, as the script has reported it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Balance {
    /// Changes when the cell is made anew, so that the script can tell that it was lost. It is 0 for
    /// a cell that has nothing in it.
    pub origin: u64,
    /// The fields of the cell's meter, on Redis's clock.
    pub at: u64,
    pub used: u64,
    pub rest: u64,
}

impl Item {
    pub fn new(prefix: &str, charge: &Charge<'_>, now: Time) -> Item {
        let quota = charge.numbers.quota;
        let limit = charge.table.id() ^ quota.shape();
        Item {
            key: key(
                prefix,
                format_args!("{:016x}", charge.subject),
                format_args!("{limit:016x}"),
            ),
            quota,
            age: now.since(charge.numbers.since),
            ask: charge.ask,
            mode: charge.mode,
            shadow: charge.shadow,
            id: 0,
            amount: 0,
            back: 0,
            is_released_if_lost: charge.table.releases_lost_holds(),
            is_long: charge.is_long,
            balance: None,
            held_in: 0,
            ended: Time::EPOCH,
        }
    }

    /// Adds the keys of the cell and its log to a command. A cell that has no log is named twice, since
    /// Cluster refuses a call to a slot that is moving if only some of its keys exist.
    fn add_keys(&self, command: &mut Cmd) {
        command.arg(&self.key);
        if self.quota.algorithm == Algorithm::SlidingLog {
            command.arg([&self.key, ":log"].concat());
        } else {
            command.arg(&self.key);
        }
    }

    /// Adds the charge's fields to a command as little-endian doubles, in the order in which `cells.lua`
    /// unpacks them.
    fn add_fields(&self, known: Balance, wall: Time, command: &mut Cmd) {
        let Item { quota, ask, .. } = self;
        let fields = [
            quota.algorithm as u64,
            quota.count,
            quota.period,
            quota.capacity,
            micros(self.age),
            ask.units,
            ask.ahead,
            ask.reserve,
            micros(ask.max_wait),
            ask.lockout.map_or(0, |lockout| micros(lockout.term)),
            ask.lockout.map_or(0, |lockout| micros(lockout.max)),
            self.mode as u64,
            self.shadow.into(),
            self.id,
            self.amount,
            self.back,
            ask.ends[0].into(),
            ask.ends[1].into(),
            known.origin,
            known.at,
            known.used,
            known.rest,
            self.held_in,
            // An age means the same on Redis's clock as on this one.
            micros(wall.since(self.ended)),
        ];
        let mut fields = fields.map(|field| field as f64);
        if self.is_released_if_lost && self.mode == Mode::Hold {
            fields[ID_FIELD] = -fields[ID_FIELD];
        }
        let count = if self.is_long {
            fields.len()
        } else {
            COMMON_FIELDS
        };
        command.arg(fields.map(f64::to_le_bytes)[..count].as_flattened());
    }
}

/// One run of the script.
pub struct Call<'a> {
    pub operation: Operation,
    /// Replaces Redis's clock. Only tests give it.
    pub clock: Option<Time>,
    /// The time of the call, by this instance's wall clock.
    pub wall: Time,
    pub hold_lasts: Duration,
    pub operands: Operands<'a>,
}

/// What a call works on.
pub enum Operands<'a> {
    /// Items, and this instance's balance for each that is long.
    Cells(&'a [&'a Item], &'a [Balance]),
    /// Keys, and the operation's own arguments.
    Keys(&'a [String], &'a [u64]),
}

impl Call<'_> {
    /// The call as `EVALSHA`, for a Redis that has cached the script.
    pub fn by_digest(&self) -> Cmd {
        self.command("EVALSHA", &SHA1)
    }

    /// The call as `EVAL`, for a Redis that has not cached the script yet.
    pub fn with_source(&self) -> Cmd {
        self.command("EVAL", SOURCE)
    }

    fn command(&self, name: &str, script: &str) -> Cmd {
        let operation: &str = self.operation.into();
        let clock = self
            .clock
            .map(|now| now.as_micros().to_string())
            .unwrap_or_default();
        let common = (operation, clock, micros(self.hold_lasts));
        match self.operands {
            Operands::Keys(keys, arguments) => {
                let mut command = Cmd::new();
                command
                    .arg(name)
                    .arg(script)
                    .arg(keys.len())
                    .arg(keys)
                    .arg(common)
                    .arg(arguments);
                command
            }
            Operands::Cells(items, balances) => {
                let mut command = Cmd::with_capacity(8 + 3 * items.len(), 128 + 256 * items.len());
                command.arg(name).arg(script).arg(2 * items.len());
                items.iter().for_each(|item| item.add_keys(&mut command));
                command.arg(common);
                let mut balances = balances.iter();
                for item in items {
                    let known = item.is_long.then(|| balances.next()).flatten();
                    item.add_fields(known.copied().unwrap_or_default(), self.wall, &mut command);
                }
                command
            }
        }
    }
}

/// One charge's part of the reply to `take`: its reading, and a batch's size, a refund's mark or the use that
/// a peek has found.
pub fn reading([cause, remaining, after, extra]: [i64; 4]) -> (Reading, u64) {
    let refused = Cause::from_code(cause);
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

/// The `count` balances at the end of a reply. `None` if it is too short.
pub fn balances(reply: &[i64], count: usize) -> Option<impl Iterator<Item = Balance>> {
    let (balances, _) = reply[reply.len().checked_sub(4 * count)?..].as_chunks();
    Some(balances.iter().map(|numbers| {
        let [origin, at, used, rest] = numbers.map(|number| number as u64);
        Balance {
            origin,
            at,
            used,
            rest,
        }
    }))
}

/// A time to live in milliseconds. It is at least 1: Redis responds to 0 with an error, and errors count toward an
/// outage.
pub fn ttl_millis(lasts: Duration) -> u64 {
    (micros(lasts) / 1_000).max(1)
}

/// A `SET` of a value that expires after `lasts`.
pub fn set_expiring(key: &str, value: impl ToRedisArgs, lasts: Duration) -> Cmd {
    let mut command = redis::cmd("SET");
    command.arg(key).arg(value).arg("PX").arg(ttl_millis(lasts));
    command
}
