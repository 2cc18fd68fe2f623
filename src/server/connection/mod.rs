//! Open client connections: their tasks, their timers, and the caps that they share.

pub mod descriptor_eviction;
pub mod handle;
pub mod pacing;
pub mod registry;
pub mod request_guard;
pub mod task;
pub mod timer;
