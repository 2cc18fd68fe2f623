//! From a client's socket to the upstream's and back.
//!
//! Weir drives Pingora's HTTP sessions itself rather than through its `ProxyHttp` hooks. A request
//! is then one function with its permit on the stack, and every protocol shares the same headers,
//! timeouts and retries.
//!
//! The way through: `listener` accepts, `http1` or `http2` reads a head, `call` gets a decision
//! from the engine, and then either `answer` refuses or `forward` finds a server and `exchange`
//! relays.

mod alarm;
mod answer;
mod call;
mod client;
mod exchange;
mod forward;
mod headers;
mod http1;
mod http2;
mod listener;
mod proxy_protocol;
mod quota;

pub use call::Proxy;
pub use client::Client;
pub use listener::{Handler, Peer, Service};
pub use proxy_protocol::read_proxy_header;
