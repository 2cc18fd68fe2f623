//! The product, through the real binary. Each test starts what it needs, on loopback and free
//! ports.
#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]
#![allow(
    clippy::disallowed_methods,
    reason = "the real binary runs on the real clock"
)]

mod admin;
mod answers;
mod browser;
mod clocks;
mod commands;
mod config;
mod crowding;
mod edge;
mod fair;
mod forwarding;
mod layout;
mod lifecycle;
mod limits;
mod login;
mod logs;
mod monitoring;
mod redis;
mod redis_failures;
mod redis_services;
mod reload;
mod replay;
mod shipped;
mod stored;
mod support;
mod surroundings;
mod tokens;
mod tutorial;
mod upgrade;
mod upstreams;
mod upstreams_http2;
