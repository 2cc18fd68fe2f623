//! Weir is a rate-limiting reverse proxy and API gateway. Its arithmetic, [`limit`], is also a library.

pub mod limit;

mod admin;
mod clock;
mod config;
mod daemon;
mod engine;
mod policy;
mod proxy;
mod reload;
mod request;
mod store;
mod telemetry;
mod upstream;
mod wire;
