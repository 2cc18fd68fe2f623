//! What Pingora's sessions are given, toward clients and servers alike: a stream, and the fields of
//! a head.

#[cfg(test)]
mod assumptions;
mod batching;
mod certificate;
mod digests;
mod fields;
mod piece;
mod socket;
mod tls;

pub use batching::thread_rests;
pub use certificate::Certificate;
pub use fields::Fields;
pub use piece::Piece;
pub use socket::{AHEAD, Backlog, backlog, clear_backlog, send_ahead, wrap};
pub use tls::{cryptography, explain_tls};
