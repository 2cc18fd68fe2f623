//! The engine's side of the decision API, through which programs take units from limits by name.

pub mod find_allowance;
pub mod hold_table;
pub mod holds;
pub mod idempotency;
pub mod idempotency_table;
pub mod take_request;
