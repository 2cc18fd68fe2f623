//! Weir is a rate-limiting reverse proxy and API gateway. Its arithmetic, [`limit`], is also a
//! library.

// Each module imports only from those above it. A test reads this list to hold them to that.

pub mod limit;

mod boxed_futures;

mod text;

mod units;

mod atomic_file;

mod bounded_map;

mod keyed_lock;

mod fair_cap;

mod capacity;

mod request;

mod policy;

mod clock;

mod static_files;

mod store;

mod engine;

mod history;

mod telemetry;

mod wire;

mod upstream;

mod acme;

mod server;

mod proxy;

mod config;

mod gateway;

mod admin;

mod daemon;

mod replay;

mod cli;

#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod internals;

/// The program's entry point, which the binary calls. It is no part of the library's interface.
#[doc(hidden)]
pub use cli::main as __main;
