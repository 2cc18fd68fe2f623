//! Serves HTTP: from a listening socket to one request at a time, for whichever [`Handler`] it is given.
//!
//! `listener` takes a connection through its handshakes, `http1` or `http2` reads its heads, and the handler
//! gets a [`Downstream`] for each. This module knows nothing of limits. The proxy, the admin listener and the
//! demo's backend all use it.

pub mod api_access;
mod body_temp_files;
mod connection;
mod downstream;
mod error_body;
mod framing_checks;
mod http1;
mod http2;
mod listener;
mod live_settings;
mod request_body;
mod service;
mod session;
mod settings;

pub use body_temp_files::{Spill, SpillError, Spills};
pub use connection::registry::{Buffered, Role};
pub use connection::request_guard::RequestGuard;
pub use downstream::Downstream;
pub use downstream::OriginalRequest;
pub use error_body::{Problem, SdkError};
#[cfg(any(test, feature = "internals"))]
pub use http1::fast_refusal::agrees_with_pingora;
pub use listener::accept::accept;
use listener::handshake_settings::Acceptor;
pub use listener::proxy_protocol::read_proxy_header;
pub use listener::workers::Workers;
pub use live_settings::LiveSettings;
pub use request_body::{BodyFault, Keep};
pub use service::{Handler, Peer, Service};
pub use settings::{Asker, Listener, Settings, Timeouts, Token};
