//! What Pingora's sessions are given, toward clients and servers alike: a stream, and the fields of
//! a head.

mod fields;
mod stream;
mod turn;

pub use fields::Fields;
pub use stream::{Backlog, backlog, wrap};
pub use turn::thread_rests;
