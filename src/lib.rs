//! Weir is a rate-limiting reverse proxy and API gateway. Its arithmetic, [`limit`], is also a library.

pub mod limit;

mod clock;
mod config;
mod engine;
mod policy;
mod request;
mod store;
