//! Where counts are kept: in this process's memory, or in Redis.
//!
//! Both take a stage's [`Charge`]s all or nothing, and later settle those that were holds.

mod blocks_and_grants;
mod charge;
mod expiring_map;
mod handover;
mod known_addresses;
mod known_clients;
mod memory;
mod random_id;
mod redis;
mod state_file;
#[cfg(test)]
pub mod tests;
pub mod usage;
mod usage_rows;

pub use self::redis::{RedisBacklog, RedisLock, RedisSettings, RedisStore, Topology, Unavailable};
pub use blocks_and_grants::{Blocked, Blocks, ClientRule, Effect, Grant};
pub use charge::{CellId, Charge, Hold, Mode, Taken};
pub use expiring_map::{ExpiringEntry, ExpiringMap};
pub use known_addresses::KnownAddress;
pub use known_clients::KnownClients;
#[cfg(any(test, feature = "internals"))]
pub use memory::Extent;
pub use memory::{BoundQuota, Memory, PredecessorEvent, PredecessorServer, Table, Unsaved};
pub use random_id::random_id;
pub use state_file::StateError;
