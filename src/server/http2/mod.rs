//! HTTP/2 toward clients.

mod paced_streams;
pub mod session;
pub mod stream_loop;
